/// The order of a grid's blocks, and of a block's warps between two barriers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Schedule {
    /// By ascending index.
    #[default]
    InOrder,
    /// By descending index.
    Reversed,
    /// Shuffled anew each time, from this seed.
    Random(u64),
}

impl Schedule {
    /// The next order of `count` items.
    pub(crate) fn order(&mut self, count: u32) -> Vec<u32> {
        let mut order: Vec<u32> = (0..count).collect();
        match self {
            Self::InOrder => {}
            Self::Reversed => order.reverse(),
            Self::Random(state) => {
                for last in (1..order.len()).rev() {
                    order.swap(last, (split_mix(state) % (last as u64 + 1)) as usize);
                }
            }
        }
        order
    }
}

fn split_mix(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ mixed >> 31
}
