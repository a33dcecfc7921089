//! The inner loops of the exact int8 product.

use super::{LANES, Pairs, Simd};

/// A way to multiply int8 codes, `RUN` of which fill a vector.
pub trait ByteProduct<S: Simd, const RUN: usize>: Copy + Sync {
    fn load(self, s: S, codes: &[i8; RUN]) -> S::I32;

    /// Adds the dot product of `a` and `b` to `sum`, spread over its lanes in any way.
    fn dot(self, s: S, sum: S::I32, a: S::I32, b: S::I32) -> S::I32;

    /// As [`Simd::multiply_pairs`], for lanes that [`load`](Self::load) filled.
    fn multiply<const R: usize, const V: usize, const WIDTH: usize>(
        self,
        s: S,
        panel: &[[i32; WIDTH]],
        strips: [&[Pairs]; V],
        len: usize,
    ) -> [[S::I32; V]; R];
}

/// Widens the codes to pairs of `i16`, whose multipliers cannot saturate.
#[derive(Clone, Copy)]
pub struct Widening;

impl<S: Simd> ByteProduct<S, { 2 * LANES }> for Widening {
    #[inline(always)]
    fn load(self, s: S, codes: &[i8; 2 * LANES]) -> S::I32 {
        s.load_i8_pairs(codes)
    }

    #[inline(always)]
    fn dot(self, s: S, sum: S::I32, a: S::I32, b: S::I32) -> S::I32 {
        s.dot_pairs(sum, a, b)
    }

    #[inline(always)]
    fn multiply<const R: usize, const V: usize, const WIDTH: usize>(
        self,
        s: S,
        panel: &[[i32; WIDTH]],
        strips: [&[Pairs]; V],
        len: usize,
    ) -> [[S::I32; V]; R] {
        s.multiply_pairs(panel, strips, len)
    }
}
