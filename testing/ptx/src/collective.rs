//! Instructions in which the lanes of a warp exchange registers.

use crate::FaultKind;
use crate::error::LaneFault;
use crate::registers::{LANES, Registers, Row, Slot, Slots, Value, lanes, vectorized};

#[derive(Clone, Copy)]
pub(crate) enum ShuffleMode {
    Up,
    Down,
    Butterfly,
    Index,
}

/// The operands of `mma`: `d = a * b + c`.
pub(crate) struct Fragments {
    pub d: [Slot; 4],
    pub a: [Slot; 4],
    pub b: [Slot; 2],
    pub c: [Slot; 4],
}

pub(crate) enum Collective {
    Shuffle(ShuffleMode, Slots),
    MultiplyBf16(Fragments),
    MultiplyInt8(Fragments),
}

impl Collective {
    /// The lanes that those which have `arrived` wait for, given the ones that have not exited.
    pub fn awaited(&self, registers: &Registers, arrived: u32, live: u32) -> u32 {
        match self {
            _ if arrived == u32::MAX => arrived,
            Self::Shuffle(_, [.., members]) => {
                let members = registers.row(*members);
                lanes(arrived).fold(0, |all, lane| all | members[lane]) & live
            }
            Self::MultiplyBf16(_) | Self::MultiplyInt8(_) => u32::MAX,
        }
    }

    pub fn execute(&self, registers: &mut Registers) -> Result<(), LaneFault> {
        match self {
            Self::Shuffle(mode, slots) => return shuffle(registers, *mode, *slots),
            // The ISA leaves the order and the rounding of the sum open.
            Self::MultiplyBf16(fragments) => multiply::<f32, 16>(
                registers,
                fragments,
                |word, index| f32::from_bits(word >> (16 * index) << 16),
                f32::mul_add,
            ),
            Self::MultiplyInt8(fragments) => multiply::<i32, 32>(
                registers,
                fragments,
                |word, index| i32::from((word >> (8 * index)) as i8),
                |a, b, sum| sum.wrapping_add(a * b),
            ),
        }
        Ok(())
    }
}

fn shuffle(registers: &mut Registers, mode: ShuffleMode, slots: Slots) -> Result<(), LaneFault> {
    let [destination, sources @ ..] = slots;
    let [values, selectors, bounds, members] = sources.map(|slot| registers.row(slot));
    let mut shuffled = [0; LANES];
    for lane in lanes(registers.active) {
        let own = lane as i32;
        let selector = selectors[lane] as i32 & 31;
        let (clamp, segment) = (bounds[lane] as i32 & 31, bounds[lane] as i32 >> 8 & 31);
        let bound = own & segment | clamp & !segment;
        let source = match mode {
            ShuffleMode::Up => Some(own - selector).filter(|&source| source >= bound),
            ShuffleMode::Down => Some(own + selector).filter(|&source| source <= bound),
            ShuffleMode::Butterfly => Some(own ^ selector).filter(|&source| source <= bound),
            ShuffleMode::Index => {
                Some(own & segment | selector & !segment).filter(|&source| source <= bound)
            }
        };
        let source = source.unwrap_or(own) as usize;
        let pair = 1 << lane | 1 << source;
        if members[lane] & registers.active & pair != pair {
            let detail = format!("a shuffle from lane {source}, but not both lanes take part");
            return Err(LaneFault::new(FaultKind::Undefined, lane, detail));
        }
        shuffled[lane] = values[source];
    }
    registers.set(destination, &shuffled);
    Ok(())
}

/// Multiplies 16 x K by K x 8, laid out as in the ISA's "Matrix Fragments for mma.m16n8k16" and
/// "mma.m16n8k32". Lane `4 * group + member` holds a run of consecutive k in each register.
fn multiply<T: Value, const K: usize>(
    registers: &mut Registers,
    fragments: &Fragments,
    element: impl Fn(u32, usize) -> T,
    multiply_add: impl Fn(T, T, T) -> T,
) {
    vectorized(
        #[inline(always)]
        || {
            let run = K / 8;
            let at = |row: &Row, group: usize, k: usize| {
                element(row[4 * group + k % (K / 2) / run], k % run)
            };
            // Sum `index` of a lane is in row `group + 8 * (index / 2)`, column `2 * member + index % 2`.
            let place =
                |index: usize, lane: usize| (lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2);
            let mut sums = [[T::decode(0); 8]; 16];
            for (index, &slot) in fragments.c.iter().enumerate() {
                for (lane, &bits) in registers.row(slot).iter().enumerate() {
                    let (row, column) = place(index, lane);
                    sums[row][column] = T::decode(bits.into());
                }
            }
            let a = fragments.a.map(|slot| registers.row(slot));
            let b = fragments.b.map(|slot| registers.row(slot));
            for k in 0..K {
                let half = k / (K / 2);
                let right: [T; 8] = std::array::from_fn(|column| at(b[half], column, k));
                for (row, sums) in sums.iter_mut().enumerate() {
                    let left = at(a[2 * half + row / 8], row % 8, k);
                    for (sum, &right) in sums.iter_mut().zip(&right) {
                        *sum = multiply_add(left, right, *sum);
                    }
                }
            }
            for (index, &slot) in fragments.d.iter().enumerate() {
                let bits = std::array::from_fn(|lane| {
                    let (row, column) = place(index, lane);
                    sums[row][column].encode() as u32
                });
                registers.set(slot, &bits);
            }
        },
    )
}
