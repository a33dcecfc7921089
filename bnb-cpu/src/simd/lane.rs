//! Loads and stores of any float type.

use bnb_core::Float;
use half::{bf16, f16};

use super::{LANES, Simd};

/// Evaluates `$body` with `$values` bound to the typed slice in a `Floats` or a `FloatsMut`.
macro_rules! with_floats {
    ($kind:ident, $floats:expr, |$values:ident| $body:expr) => {
        match $floats {
            $kind::F32($values) => $body,
            $kind::F16($values) => $body,
            $kind::BF16($values) => $body,
        }
    };
}
pub(crate) use with_floats;

/// A float type that vectors widen from and round to.
pub trait Lane: Float {
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F32;
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], a: S::F32);
}

impl Lane for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F32 {
        s.load(from)
    }
    #[inline(always)]
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], a: S::F32) {
        s.store(to, a);
    }
}

impl Lane for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F32 {
        s.load_f16(from)
    }
    #[inline(always)]
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], a: S::F32) {
        s.store_f16(to, a);
    }
}

impl Lane for bf16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F32 {
        s.load_bf16(from)
    }

    /// The CPUs' own instruction for this flushes denormals.
    #[inline(always)]
    fn store<S: Simd>(s: S, to: &mut [Self; LANES], a: S::F32) {
        let bits = s.bits(a);
        let odd = s.and(s.shift_right(bits, 16), s.splat_int(1));
        let rounded = s.add_int(s.add_int(bits, s.splat_int(0x7fff)), odd);
        let is_number = s.less(s.splat(-1.0), s.abs(a));
        let rounded = s.select(is_number, rounded, s.splat_int(f32::NAN.to_bits().cast_signed()));
        s.store_u16(bytemuck::cast_mut(to), s.and(s.shift_right(rounded, 16), s.splat_int(0xffff)));
    }
}

/// The first 16 values, with zeros for any that are missing.
#[inline(always)]
pub fn load_padded<S: Simd, T: Lane>(s: S, from: &[T]) -> S::F32 {
    match from.first_chunk() {
        Some(whole) => T::load(s, whole),
        None => {
            let mut padded = [T::zeroed(); LANES];
            padded[..from.len()].copy_from_slice(from);
            T::load(s, &padded)
        }
    }
}

/// Stores as many lanes as fit.
#[inline(always)]
pub fn store_clipped<S: Simd, T: Lane>(s: S, to: &mut [T], a: S::F32) {
    match to.first_chunk_mut() {
        Some(whole) => T::store(s, whole, a),
        None => {
            let mut padded = [T::zeroed(); LANES];
            T::store(s, &mut padded, a);
            to.copy_from_slice(&padded[..to.len()]);
        }
    }
}
