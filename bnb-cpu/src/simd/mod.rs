//! Vectors of 16 lanes on every instruction set. Kernels are written once, against [`Simd`].
//!
//! Code that uses a vector must be inlined into [`Simd::enter`], or each intrinsic becomes a call.
//! Hence `#[inline(always)]` throughout the kernels, and plain loops in place of closures. A loop
//! that is not unrolled must borrow an array of vectors: moving one into an iterator copies it often.

/// Defines methods whose bodies use the intrinsics that `self` vouches for.
#[allow(unused_macros, reason = "some targets have only the portable kernels")]
macro_rules! intrinsics {
    ($(fn $name:ident $(<const $n:ident: $kind:ty>)? ($($args:tt)*) $(-> $ret:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<const $n: $kind>)? ($($args)*) $(-> $ret)? {
            // SAFETY: `self` exists only on a CPU with these instructions, and every pointer comes
            // from a reference to an array that covers the access.
            unsafe { $body }
        }
    )*};
}

mod arithmetic;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod bytes;
#[cfg(target_arch = "x86_64")]
mod folded;
mod lane;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod saturating;
#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86_bytes;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub use arithmetic::Quads;
pub use arithmetic::{Arithmetic, GROUP, Halves, Sums, WORDS};
pub use bytes::{ByteProduct, Widening};
use half::{bf16, f16};
pub(crate) use lane::with_floats;
pub use lane::{Lane, load_padded, store_clipped};
#[cfg(target_arch = "aarch64")]
pub use neon::{Dotprod, LongMultiply, MatrixMultiply, Neon};
pub use portable::Portable;
pub use vector::Vector;
#[cfg(target_arch = "x86_64")]
pub use {
    avx2::Avx2,
    avx512::Avx512,
    saturating::Saturating,
    x86_bytes::{AvxVnni, Vnni},
};

/// Lanes in a vector.
pub const LANES: usize = 16;

/// One vector of floats in memory.
pub type Line = [f32; LANES];

/// One vector in memory whose lanes each hold two `i16`s.
pub type Pairs = [i32; LANES];

/// 256 floats, arranged for [`Simd::lookup_bytes`].
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct ByteTable {
    pub values: [f32; 256],
    /// Byte `i` of every value.
    #[cfg(target_arch = "x86_64")]
    planes: [[u8; 256]; 4],
}

impl ByteTable {
    pub fn new(values: &[f32; 256]) -> Self {
        Self {
            values: *values,
            #[cfg(target_arch = "x86_64")]
            planes: [0, 8, 16, 24]
                .map(|shift| values.map(|value| (value.to_bits() >> shift) as u8)),
        }
    }
}

/// Proof that the CPU has an instruction set, and the operations built from it.
///
/// Except for `mul_add` and the partial sums, each operation gives the same bits on every set.
pub trait Simd: Copy + Send + Sync + 'static {
    type F32: Copy;
    type I32: Copy + Sync;
    type Mask: Copy;
    /// A 16-entry table, arranged for `decode_f32`.
    type TableF32: Copy + Send + Sync;
    /// A 16-entry table, arranged for `decode_i16`.
    type TableI16: Copy + Send + Sync;
    /// A running sum of `accumulate`, in as few registers as suit the set.
    type Partial: Copy;
    /// The arithmetic of `Precision::Fast`.
    type Fast: Arithmetic<Self, 4> + Default;

    /// Whether a vector is one register of 32, with permutes across all of it.
    const WIDE: bool;
    /// Whether a register tile multiplies `i16`s faster than floats.
    const INTEGER_TILES: bool = true;

    /// Runs an `#[inline(always)]` closure with the instruction set enabled.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Hints that this address, which may be invalid, will be read soon.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Like [`prefetch`](Self::prefetch), for an address that is read too late to be kept in the L1
    /// cache.
    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        self.prefetch(address);
    }

    fn splat(self, value: f32) -> Self::F32;
    fn load(self, from: &Line) -> Self::F32;
    fn store(self, to: &mut Line, a: Self::F32);
    fn load_f16(self, from: &[f16; LANES]) -> Self::F32;
    fn store_f16(self, to: &mut [f16; LANES], a: Self::F32);
    fn load_bf16(self, from: &[bf16; LANES]) -> Self::F32;
    /// Stores the low half of each lane, which must hold nothing else.
    fn store_u16(self, to: &mut [u16; LANES], a: Self::I32);

    fn add(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn sub(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn sqrt(self, a: Self::F32) -> Self::F32;
    fn mul(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn div(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a * b + c`, fused where that is fast. Not for operations that must give the same bits.
    fn mul_add(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;
    /// `a` if it is less than `b`, else `b`.
    fn min(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a` if it is greater than `b`, else `b`.
    fn max(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn less(self, a: Self::F32, b: Self::F32) -> Self::Mask;
    /// Adds the upper half of the lanes to the lower until one is left.
    fn sum(self, a: Self::F32) -> f32;
    /// The nearest integers, ties to even. They must fit.
    fn round(self, a: Self::F32) -> Self::I32;
    fn float(self, a: Self::I32) -> Self::F32;
    fn bits(self, a: Self::F32) -> Self::I32;
    fn with_bits(self, a: Self::I32) -> Self::F32;

    fn splat_int(self, value: i32) -> Self::I32;
    fn load_int(self, from: &Pairs) -> Self::I32;
    fn store_int(self, to: &mut Pairs, a: Self::I32);
    fn load_u8(self, from: &[u8; LANES]) -> Self::I32;
    fn load_i8(self, from: &[i8; LANES]) -> Self::I32;
    fn load_i8_pairs(self, from: &[i8; 2 * LANES]) -> Self::I32;
    /// Stores lanes that are all below 256.
    fn store_u8(self, to: &mut [u8; LANES], a: Self::I32);
    /// Stores lanes that are all below 16, the first of each two in the high nibble.
    fn store_nibbles(self, to: &mut [u8; LANES / 2], a: Self::I32);

    fn add_int(self, a: Self::I32, b: Self::I32) -> Self::I32;
    fn and(self, a: Self::I32, b: Self::I32) -> Self::I32;
    fn xor(self, a: Self::I32, b: Self::I32) -> Self::I32;
    fn max_int(self, a: Self::I32, b: Self::I32) -> Self::I32;
    /// An arithmetic shift.
    fn shift_right(self, a: Self::I32, bits: i32) -> Self::I32;
    fn shift_left(self, a: Self::I32, bits: i32) -> Self::I32;
    fn select(self, mask: Self::Mask, yes: Self::I32, no: Self::I32) -> Self::I32;
    fn largest_int(self, a: Self::I32) -> i32;

    /// `table[index % N]` in each lane. `N` is a power of two, at least 16.
    fn lookup<const N: usize>(self, table: &[f32; N], index: Self::I32) -> Self::F32;
    /// Transposes a square of 16 by 16 floats.
    fn transpose(self, rows: [Self::F32; LANES]) -> [Self::F32; LANES];

    fn table_f32(self, table: &[f32; 16]) -> Self::TableF32;
    /// The values of 32 packed codes, in order.
    fn decode_f32(self, table: Self::TableF32, packed: &[u8; 16]) -> [Self::F32; 2];
    fn table_i16(self, table: &[i16; 16]) -> Self::TableI16;
    /// The values of 64 packed codes as pairs, in whatever order is cheapest.
    fn decode_i16(self, table: Self::TableI16, packed: &[u8; 32]) -> [Self::I32; 2];
    /// Narrows 64 integers to pairs, in the order of `decode_i16`.
    fn arrange_i16(self, values: [Self::I32; 4]) -> [Self::I32; 2];
    /// The values of each lane's 8 packed codes, as four pairs: value `i` and value `i + 4`.
    fn decode_lanes_i16(self, table: Self::TableI16, packed: Self::I32) -> [Self::I32; 4];
    /// Narrows 32 integers to pairs, in the order of `decode_lanes_i16`.
    #[inline(always)]
    fn arrange_lanes_i16(self, values: [Self::I32; 2]) -> Self::I32 {
        let mut lanes = [[0; LANES]; 2];
        self.store_int(&mut lanes[0], values[0]);
        self.store_int(&mut lanes[1], values[1]);
        let eights: [[i32; 8]; 4] = bytemuck::cast(lanes);
        self.load_int(&std::array::from_fn(|i| {
            eights[i / 4][i % 4] & 0xffff | eights[i / 4][i % 4 + 4] << 16
        }))
    }
    /// Each `i16` of `a` times that of `fractions`, which counts in 1/32768s, to the nearest integer.
    /// No fraction may be -32768.
    #[inline(always)]
    fn scale_pairs(self, a: Self::I32, fractions: Self::I32) -> Self::I32 {
        let mut lanes = [[0; LANES]; 2];
        self.store_int(&mut lanes[0], a);
        self.store_int(&mut lanes[1], fractions);
        let [a, fractions]: [[i16; 2 * LANES]; 2] = bytemuck::cast(lanes);
        let scale =
            |i: usize| ((i32::from(a[i]) * i32::from(fractions[i]) + (1 << 14)) >> 15) as i16;
        self.load_int(&bytemuck::cast(std::array::from_fn::<i16, { 2 * LANES }, _>(scale)))
    }
    /// Adds the dot product of each lane's two pairs to `sum`.
    fn dot_pairs(self, sum: Self::I32, a: Self::I32, b: Self::I32) -> Self::I32;

    fn zero_partial(self) -> Self::Partial;
    /// Adds the dot product of 64 `i16`s, times both scales.
    fn accumulate(
        self,
        sum: Self::Partial,
        a: [Self::I32; 2],
        b: [Self::I32; 2],
        scales: [f32; 2],
    ) -> Self::Partial;
    /// Adds the first 8 lanes, times both scales.
    fn accumulate_half(self, sum: Self::Partial, a: Self::I32, scales: [f32; 2]) -> Self::Partial;
    /// Adds up what a running sum holds.
    fn total(self, sum: Self::Partial) -> f32;

    /// Fills the first 8 lanes. Work on the others, whose values are of no use, is optimized away.
    #[inline(always)]
    fn load_half(self, from: &[u8; 32]) -> Self::I32 {
        self.load_int(&bytemuck::cast([*from; 2]))
    }

    /// The bytes that each lane's high nibbles index, and those that its low ones do. Every 16
    /// bytes of `table` are the same.
    #[inline(always)]
    fn decode_lanes_u8(self, table: Self::I32, packed: Self::I32) -> [Self::I32; 2] {
        let mut lanes = [[0; LANES]; 2];
        self.store_int(&mut lanes[0], table);
        self.store_int(&mut lanes[1], packed);
        let [table, packed]: [[u8; 64]; 2] = bytemuck::cast(lanes);
        let look_up = |shift| packed.map(|byte| table[usize::from(byte >> shift & 15u8)]);
        [self.load_int(&bytemuck::cast(look_up(4))), self.load_int(&bytemuck::cast(look_up(0)))]
    }

    /// Transposes the first 32 bytes of 16 rows that start `stride` bytes apart, as lanes of 4.
    #[inline(always)]
    fn transpose_group(self, rows: &[u8], stride: usize) -> [Self::I32; 8] {
        let mut square = [self.splat(0.0); LANES];
        for (row, vector) in square.iter_mut().enumerate() {
            let half: [f32; 8] = bytemuck::pod_read_unaligned(&rows[row * stride..][..32]);
            *vector = self.load(&bytemuck::cast([half; 2]));
        }
        let square = self.transpose(square);
        let mut words = [self.splat_int(0); 8];
        for (word, &vector) in words.iter_mut().zip(&square) {
            *word = self.bits(vector);
        }
        words
    }

    /// Transposes the first 64 bytes of 16 rows that start `stride` bytes apart, as lanes of 4.
    #[inline(always)]
    fn transpose_rows(self, rows: &[u8], stride: usize, columns: &mut [Pairs; LANES]) {
        let mut square = [self.splat(0.0); LANES];
        for (row, vector) in square.iter_mut().enumerate() {
            *vector = self.load(&bytemuck::pod_read_unaligned(&rows[row * stride..][..64]));
        }
        for (line, &vector) in columns.iter_mut().zip(&self.transpose(square)) {
            self.store_int(line, self.bits(vector));
        }
    }

    /// The `total` of each, in any order of additions.
    #[inline(always)]
    fn totals(self, [a, b, c, d]: [Self::Partial; 4]) -> [f32; 4] {
        [self.total(a), self.total(b), self.total(c), self.total(d)]
    }

    /// Narrows 64 lanes, which must all be below 256, to bytes.
    #[inline(always)]
    fn narrow_u8(self, a: [Self::I32; 4]) -> [u8; 64] {
        let mut bytes = [[0; LANES]; 4];
        for (bytes, &a) in bytes.iter_mut().zip(&a) {
            self.store_u8(bytes, a);
        }
        bytemuck::cast(bytes)
    }

    /// Adds 1 to each code whose lane is set. None of those may be 255.
    #[inline(always)]
    fn increment_u8(self, codes: &mut [u8; 64], masks: [Self::Mask; 4]) {
        for (codes, &mask) in codes.as_chunks_mut().0.iter_mut().zip(&masks) {
            let wide = self.load_u8(codes);
            self.store_u8(codes, self.select(mask, self.add_int(wide, self.splat_int(1)), wide));
        }
    }

    /// The table's value for each of 64 codes.
    #[inline(always)]
    fn lookup_bytes(self, table: &ByteTable, codes: &[u8; 64]) -> [Self::F32; 4] {
        let mut values = [self.splat(0.0); 4];
        for (values, codes) in values.iter_mut().zip(codes.as_chunks().0) {
            *values = self.lookup_line(&table.values, codes);
        }
        values
    }

    /// The bits of each lane's absolute value, which order NaN above infinity.
    #[inline(always)]
    fn magnitude(self, a: Self::F32) -> Self::I32 {
        self.and(self.bits(a), self.splat_int(i32::MAX))
    }

    #[inline(always)]
    fn abs(self, a: Self::F32) -> Self::F32 {
        self.with_bits(self.magnitude(a))
    }

    #[inline(always)]
    fn finite_or_zero(self, a: Self::F32) -> Self::F32 {
        let finite = self.less(self.abs(a), self.splat(f32::INFINITY));
        self.with_bits(self.select(finite, self.bits(a), self.splat_int(0)))
    }

    /// Whether [`lookup_8`](Self::lookup_8) is one permute for each register, and `mul_add` is fused.
    const PERMUTES_8: bool = false;

    /// `table[index % 8]` in each lane.
    #[inline(always)]
    fn lookup_8(self, table: &[f32; 8], index: Self::I32) -> Self::F32 {
        self.lookup::<LANES>(&bytemuck::cast([*table; 2]), index)
    }

    /// The table's value for each of 16 codes.
    #[inline(always)]
    fn lookup_line(self, table: &[f32; 256], codes: &[u8; LANES]) -> Self::F32 {
        self.load(&std::array::from_fn(|i| table[usize::from(codes[i])]))
    }

    /// `a` times -1, 0 or 1, as `sign` is negative, zero or positive.
    #[inline(always)]
    fn times_sign(self, a: Self::I32, sign: Self::I32) -> Self::I32 {
        let negative = self.shift_right(sign, 31);
        let signed = self.xor(self.add_int(a, negative), negative);
        let is_nonzero = self.less(self.splat(0.0), self.abs(self.float(sign)));
        self.select(is_nonzero, signed, self.splat_int(0))
    }

    /// Like [`narrow_u8`](Self::narrow_u8), with negative lanes raised to 0.
    #[inline(always)]
    fn narrow_u8_from_zero(self, mut a: [Self::I32; 4]) -> [u8; 64] {
        for a in &mut a {
            *a = self.max_int(*a, self.splat_int(0));
        }
        self.narrow_u8(a)
    }

    /// The lesser of the low 16 bits of each lane. The upper bits of the result are of no use.
    #[inline(always)]
    fn min_low_halves(self, a: Self::I32, b: Self::I32) -> Self::I32 {
        let a = self.float(self.and(a, self.splat_int(0xffff)));
        let b = self.float(self.and(b, self.splat_int(0xffff)));
        self.round(self.min(a, b))
    }

    /// Whether the low 16 bits of any lane are under `limit`.
    #[inline(always)]
    fn any_low_half_under(self, a: Self::I32, limit: u16) -> bool {
        let mut lanes = [0; LANES];
        self.store_int(&mut lanes, a);
        lanes.iter().any(|&lane| (lane as u16) < limit)
    }
}
