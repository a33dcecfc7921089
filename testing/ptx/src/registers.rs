//! A warp's registers, and the loops that compute on all of its lanes at once.

pub(crate) const LANES: usize = 32;

/// In the order of the first rows of every warp.
pub(crate) const SPECIAL_REGISTERS: [&str; 5] =
    ["%tid.x", "%laneid", "%ntid.x", "%ctaid.x", "%nctaid.x"];

/// One 32-bit register in every lane. A 64-bit register takes two rows, the low half first.
/// In a narrower one, the bits above its width mean nothing.
pub(crate) type Row = [u32; LANES];

/// The index of a row: in the warp's own registers, or in the kernel's pool of immediates.
#[derive(Clone, Copy, Default)]
pub(crate) struct Slot(pub u32);

impl Slot {
    pub const IMMEDIATE: u32 = 1 << 31;

    #[inline(always)]
    pub fn high(self) -> Self {
        Self(self.0 + 1)
    }
}

/// The lanes of a mask, in ascending order.
#[inline(always)]
pub(crate) fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The mask of the lanes for which `test` holds.
#[inline(always)]
pub(crate) fn mask_where(test: impl Fn(usize) -> bool) -> u32 {
    let mut mask = 0;
    for lane in 0..LANES {
        mask |= u32::from(test(lane)) << lane;
    }
    mask
}

/// Runs `work` with AVX2 and FMA where the CPU has them. Only code inlined into it benefits.
#[inline(always)]
pub(crate) fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: both features have just been detected.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}

pub(crate) struct Registers<'a> {
    pub rows: &'a mut [Row],
    pub immediates: &'a [Row],
    /// The lanes that execute the current instruction.
    pub active: u32,
}

impl Registers<'_> {
    #[inline(always)]
    pub fn row(&self, slot: Slot) -> &Row {
        let rows = if slot.0 & Slot::IMMEDIATE == 0 { &*self.rows } else { self.immediates };
        &rows[(slot.0 & !Slot::IMMEDIATE) as usize]
    }

    /// Reads a register as a function from the lane to its value.
    #[inline(always)]
    pub fn values<T: Value>(&self, slot: Slot) -> impl Fn(usize) -> T {
        let low = if T::BITS > 0 { self.row(slot) } else { &[0; LANES] };
        let high = if T::BITS > 32 { self.row(slot.high()) } else { &[0; LANES] };
        #[inline(always)]
        move |lane| T::decode(u64::from(low[lane]) | u64::from(high[lane]) << 32)
    }

    /// Writes the active lanes.
    #[inline(always)]
    pub fn set(&mut self, slot: Slot, values: &Row) {
        let row = &mut self.rows[slot.0 as usize];
        if self.active == u32::MAX {
            *row = *values;
            return;
        }
        for lane in 0..LANES {
            let keep = u32::from(self.active & (1 << lane) == 0).wrapping_neg();
            row[lane] = row[lane] & keep | values[lane] & !keep;
        }
    }
}

/// A type that an instruction sees in a register. `()` stands for an absent operand.
pub(crate) trait Value: Copy + Send + Sync + 'static {
    const BITS: u32;
    fn decode(bits: u64) -> Self;
    fn encode(self) -> u64;
}

macro_rules! value {
    ($type:ty, $bits:expr, $decode:expr, $encode:expr) => {
        impl Value for $type {
            const BITS: u32 = $bits;
            #[inline(always)]
            fn decode(bits: u64) -> Self {
                $decode(bits)
            }
            #[inline(always)]
            fn encode(self) -> u64 {
                $encode(self)
            }
        }
    };
    ($($type:ty),*) => {
        $(value!($type, <$type>::BITS, |bits| bits as $type, |value| value as u64);)*
    };
}

value!((), 0, |_| (), |()| 0);
value!(bool, 1, |bits| bits & 1 != 0, u64::from);
value!(f32, 32, |bits| f32::from_bits(bits as u32), |value: f32| value.to_bits().into());
value!(u16, i16, u32, i32, u64, i64);

/// The destination of an instruction, then its sources.
pub(crate) type Slots = [Slot; 5];

/// An instruction in which each lane computes one register from its own others.
pub(crate) type Compute = Box<dyn Fn(&mut Registers) + Send + Sync>;

/// `function` also sees the stale values of inactive lanes, so it must accept any input.
pub(crate) fn quaternary<A: Value, B: Value, C: Value, D: Value, R: Value>(
    slots: Slots,
    function: impl Fn(A, B, C, D) -> R + Copy + Send + Sync + 'static,
) -> Compute {
    Box::new(move |registers| {
        vectorized(
            #[inline(always)]
            || apply(registers, &slots, function),
        )
    })
}

#[inline(always)]
fn apply<A: Value, B: Value, C: Value, D: Value, R: Value>(
    registers: &mut Registers,
    slots: &Slots,
    function: impl Fn(A, B, C, D) -> R,
) {
    let (mut low, mut high) = ([0; LANES], [0; LANES]);
    {
        let (a, b) = (registers.values(slots[1]), registers.values(slots[2]));
        let (c, d) = (registers.values(slots[3]), registers.values(slots[4]));
        for lane in 0..LANES {
            let bits = function(a(lane), b(lane), c(lane), d(lane)).encode();
            (low[lane], high[lane]) = (bits as u32, (bits >> 32) as u32);
        }
    }
    registers.set(slots[0], &low);
    if R::BITS > 32 {
        registers.set(slots[0].high(), &high);
    }
}

pub(crate) fn ternary<A: Value, B: Value, C: Value, R: Value>(
    slots: Slots,
    function: impl Fn(A, B, C) -> R + Copy + Send + Sync + 'static,
) -> Compute {
    quaternary(slots, move |a, b, c, ()| function(a, b, c))
}

pub(crate) fn binary<A: Value, B: Value, R: Value>(
    slots: Slots,
    function: impl Fn(A, B) -> R + Copy + Send + Sync + 'static,
) -> Compute {
    quaternary(slots, move |a, b, (), ()| function(a, b))
}

pub(crate) fn unary<A: Value, R: Value>(
    slots: Slots,
    function: impl Fn(A) -> R + Copy + Send + Sync + 'static,
) -> Compute {
    quaternary(slots, move |a, (), (), ()| function(a))
}
