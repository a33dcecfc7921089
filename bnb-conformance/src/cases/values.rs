//! Awkward inputs that several operations share.

use bnb_core::DType;

use crate::kit::{Checked, Rng, Tensor, require};

/// Lengths around the widths of vectors and blocks.
pub const LENGTHS: [usize; 12] = [0, 1, 2, 3, 15, 31, 33, 63, 64, 65, 127, 1001];

pub const NON_FINITE: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

/// So small that the reciprocal of their scale overflows.
pub const TINY: [f32; 4] = [1e-39, -1e-39, 5e-40, 0.0];

/// Scales at which a decoder has to round to even, overflow, underflow or keep a sign.
pub const ROUNDING_EDGES: [f32; 20] = [
    0.0,
    -0.0,
    -0.37,
    1.0 + 1.0 / 256.0,
    1.0 + 3.0 / 256.0,
    1.0 + 1.0 / 2048.0,
    1.0 + 3.0 / 2048.0,
    65519.0,
    65520.0,
    f32::MAX,
    f32::MIN,
    6e-5,
    1.0 / 33_554_432.0,
    3.0 / 33_554_432.0,
    f32::MIN_POSITIVE,
    1e-39,
    1e-45,
    f32::INFINITY,
    f32::NAN,
    // A NaN that becomes infinity if its low half is cut off.
    f32::from_bits(0x7f80_0001),
];

/// Each of `points` in `dtype`, with its two neighbours on either side.
pub fn around(dtype: DType, points: &[f32]) -> Vec<f32> {
    let sign = 1 << (8 * dtype.size() - 1);
    let centres = Tensor::floats(dtype, points);
    let patterns = centres.bits().flat_map(|bits| {
        let below = |steps| if bits & !sign < steps { (bits ^ sign) + steps } else { bits - steps };
        [below(2), below(1), bits, bits + 1, bits + 2]
    });
    Tensor::from_bits(dtype, patterns).to_f32()
}

/// Values on and next to each of `thresholds`, in full blocks of several scales and in a short one,
/// where encoders divide instead of multiplying.
pub fn at_thresholds(dtype: DType, thresholds: &[f32], block: usize) -> Tensor {
    let mut values = Vec::new();
    for scale in [1.0, 3.0, 0.043_945_312_f32, 3.0] {
        values.resize(values.len().next_multiple_of(block), -0.0);
        values.push(-scale);
        values.extend(around(dtype, &thresholds.iter().map(|t| t * scale).collect::<Vec<_>>()));
    }
    Tensor::floats(dtype, &values)
}

/// Blocks whose scales run from the smallest denormal to the largest finite value of `dtype`.
pub fn extreme_scales(rng: &mut Rng, dtype: DType, block: usize) -> Tensor {
    let scales: &[f32] = match dtype {
        DType::F16 => &[6e-8, 1e-6, 6.1e-5, 65504.0],
        DType::BF16 => &[1e-40, 2.9e-39, 1e-38, 1.2e-38, 1e38, 3.38e38],
        _ => &[1e-45, 2.9e-39, 9.9e-39, 1e-38, f32::MIN_POSITIVE, 1e38, f32::MAX],
    };
    let mut values = Vec::new();
    for &scale in scales {
        values.push(scale);
        values.extend((1..block).map(|_| rng.uniform(-1.0, 1.0) * scale));
    }
    values.extend(TINY);
    Tensor::floats(dtype, &values)
}

/// Every other block holds one non-finite value, and so does the short last one.
pub fn spoiled_blocks(rng: &mut Rng, dtype: DType, block: usize) -> Tensor {
    let mut values = rng.weights(9 * block + 7, block);
    let places = [0, block / 2 + 1, block - 1, 17, 5];
    let spoilers = NON_FINITE.into_iter().chain([-f32::NAN, f32::NAN]);
    for (index, (place, value)) in places.into_iter().zip(spoilers).enumerate() {
        values[(2 * index + 1) * block + place] = value;
    }
    Tensor::floats(dtype, &values)
}

/// Checks the round trip of [`spoiled_blocks`].
pub fn require_confined(decoded: &[f32], block: usize) -> Checked {
    let confined = |(i, value): (usize, &f32)| value.is_finite() == (i / block).is_multiple_of(2);
    require(decoded.iter().enumerate().all(confined), || "a non-finite value spread or hid".into())
}

/// Checks the round trip of [`TINY`], repeated.
pub fn require_tiny_kept(decoded: &[f32]) -> Checked {
    let kept = |(&after, &before): (&f32, &f32)| {
        after.abs() <= TINY[0] && after.partial_cmp(&0.0) == before.partial_cmp(&0.0)
    };
    let all_kept = decoded.iter().zip(TINY.iter().cycle()).all(kept);
    require(all_kept, || format!("{TINY:?} came back as {:?}", &decoded[..TINY.len()]))
}
