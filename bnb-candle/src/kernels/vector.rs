//! Kernels on one row of floats.

use std::f32::consts::LOG2_E;

use pulp::Simd;

/// Below this, `exp` gives 0, which keeps slow subnormal numbers out of later products.
const EXP_MIN: f32 = -69.0;
const EXP_MAX: f32 = 80.0;

/// `e^x` for `x` up to `EXP_MAX`, as `2^n e^r` with `r` within half of `ln 2` of zero.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent bias, in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, the first so short that its product with n is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 6] = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let biased = simd.mul_add_e_f32s(x, simd.splat_f32s(LOG2_E), simd.splat_f32s(ROUNDER));
    let n = simd.sub_f32s(biased, simd.splat_f32s(ROUNDER));
    let r = simd.mul_add_e_f32s(n, simd.splat_f32s(-LN_2[0]), x);
    let r = simd.mul_add_e_f32s(n, simd.splat_f32s(-LN_2[1]), r);
    let mut series = simd.splat_f32s(1.0 / 720.0);
    for coefficient in TAYLOR {
        series = simd.mul_add_e_f32s(series, r, simd.splat_f32s(coefficient));
    }
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(biased), simd.splat_u32s(23));
    let value = simd.mul_f32s(series, simd.transmute_f32s_u32s(power));
    let vanishes = simd.less_than_f32s(x, simd.splat_f32s(EXP_MIN));
    simd.select_f32s(vanishes, simd.splat_f32s(0.0), value)
}

/// The greatest value, or minus infinity for none.
#[inline(always)]
pub fn max_with<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (vectors, rest) = S::as_simd_f32s(values);
    let mut max = simd.splat_f32s(f32::NEG_INFINITY);
    for &vector in vectors {
        max = simd.max_f32s(max, vector);
    }
    rest.iter().copied().fold(simd.reduce_max_f32s(max), f32::max)
}

/// Replaces each value by `e^(value - max)` and returns their sum.
#[inline(always)]
pub fn exponentiate_with<S: Simd>(simd: S, values: &mut [f32], max: f32) -> f32 {
    let (vectors, rest) = S::as_mut_simd_f32s(values);
    let mut sums = simd.splat_f32s(0.0);
    for vector in vectors {
        *vector = exp(simd, simd.sub_f32s(*vector, simd.splat_f32s(max)));
        sums = simd.add_f32s(sums, *vector);
    }
    let mut sum = simd.reduce_sum_f32s(sums);
    for value in rest {
        *value = (*value - max).exp();
        sum += *value;
    }
    sum
}

/// `1 + e^-x`, the reciprocal of the sigmoid.
#[inline(always)]
pub(super) fn sigmoid_divisor<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let decay = exp(simd, simd.min_f32s(simd.neg_f32s(x), simd.splat_f32s(EXP_MAX)));
    simd.add_f32s(decay, simd.splat_f32s(1.0))
}

#[inline(always)]
fn gated<S: Simd>(simd: S, gate: S::f32s, up: S::f32s) -> S::f32s {
    simd.mul_f32s(simd.div_f32s(gate, sigmoid_divisor(simd, gate)), up)
}

#[inline(always)]
pub(super) fn dot_with<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let (lefts, left_rest) = S::as_simd_f32s(left);
    let (rights, right_rest) = S::as_simd_f32s(right);
    let mut sums = simd.splat_f32s(0.0);
    for (&left, &right) in lefts.iter().zip(rights) {
        sums = simd.mul_add_e_f32s(left, right, sums);
    }
    left_rest.iter().zip(right_rest).fold(simd.reduce_sum_f32s(sums), |sum, (x, y)| sum + x * y)
}

/// The reciprocal of the root mean square.
#[inline(always)]
pub(super) fn rms_scale<S: Simd>(simd: S, row: &[f32], epsilon: f32) -> f32 {
    (dot_with(simd, row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

vectorized! {
    /// The cross-entropy of `logits` against `target`. Leaves numbers in proportion to the
    /// probabilities, and also returns their sum.
    pub fn cross_entropy<'a, S>(simd, logits: &'a mut [f32], target: usize) -> (f64, f32) {
        let max = max_with(simd, logits);
        let gap = f64::from(max) - f64::from(logits[target]);
        let total = exponentiate_with(simd, logits, max);
        (gap + f64::from(total).ln(), total)
    }
}

vectorized! {
    /// The greatest value, or minus infinity for none.
    pub fn max<'a, S>(simd, values: &'a [f32]) -> f32 {
        max_with(simd, values)
    }
}

vectorized! {
    /// Replaces each value by `e^(value - max)` and returns their sum.
    pub fn exponentiate<'a, S>(simd, values: &'a mut [f32], max: f32) -> f32 {
        exponentiate_with(simd, values, max)
    }
}

vectorized! {
    /// Whether no value is a NaN or an infinity.
    pub fn all_finite<'a, S>(_, values: &'a [f32]) -> bool {
        // Without an early exit, the loop vectorizes.
        let mut finite = true;
        for value in values {
            finite &= value.is_finite();
        }
        finite
    }
}

vectorized! {
    /// `sum += factor * term`.
    pub fn add_scaled<'a, S>(_, sum: &'a mut [f32], term: &'a [f32], factor: f32) {
        for (sum, term) in sum.iter_mut().zip(term) {
            *sum += factor * term;
        }
    }
}

vectorized! {
    /// Divides `row` by its root mean square and multiplies it by `weight`.
    pub fn rms_norm<'a, S>(simd, row: &'a mut [f32], weight: &'a [f32], epsilon: f32) {
        let scale = rms_scale(simd, row, epsilon);
        for (value, weight) in row.iter_mut().zip(weight) {
            *value = *value * scale * weight;
        }
    }
}

vectorized! {
    /// Turns each pair `(head[i], head[i + half])` of each head. `angles` is cosines, then sines.
    /// `direction` is 1, or -1 to turn a gradient back.
    pub fn rotate<'a, S>(_, heads: &'a mut [f32], angles: &'a [f32], direction: f32) {
        let half = angles.len() / 2;
        let (cosines, sines) = angles.split_at(half);
        for head in heads.chunks_exact_mut(angles.len()) {
            let (xs, ys) = head.split_at_mut(half);
            for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines)) {
                let sin = sin * direction;
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}

vectorized! {
    /// `output = silu(gate) * up`.
    pub fn swiglu<'a, S>(simd, output: &'a mut [f32], gate: &'a [f32], up: &'a [f32]) {
        let (outputs, output_rest) = S::as_mut_simd_f32s(output);
        let (gates, gate_rest) = S::as_simd_f32s(gate);
        let (ups, up_rest) = S::as_simd_f32s(up);
        for (output, (&gate, &up)) in outputs.iter_mut().zip(gates.iter().zip(ups)) {
            *output = gated(simd, gate, up);
        }
        if !output_rest.is_empty() {
            let (gate, up) = (simd.partial_load_f32s(gate_rest), simd.partial_load_f32s(up_rest));
            simd.partial_store_f32s(output_rest, gated(simd, gate, up));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::instruction_sets;

    fn ramp(from: f32, to: f32, len: usize) -> Vec<f32> {
        (0..len).map(|i| from + (to - from) * i as f32 / (len - 1) as f32).collect()
    }

    #[track_caller]
    fn assert_close(actual: f32, expected: f64) {
        let error = (f64::from(actual) - expected).abs();
        assert!(error <= 1e-6 * expected.abs() + 1e-29, "{actual} is not {expected}");
    }

    #[test]
    fn exponentials_are_accurate_and_masked_scores_vanish() {
        let mut inputs = ramp(-120.0, 0.0, 4099);
        inputs[0] = f32::NEG_INFINITY;
        for arch in instruction_sets() {
            let mut values = inputs.clone();
            assert_eq!(max(arch, &values), 0.0);
            let sum = exponentiate(arch, &mut values, 0.0);
            assert_eq!(values[0], 0.0);
            for (&value, &input) in values.iter().zip(&inputs) {
                assert_close(value, f64::from(input).exp());
            }
            assert_close(sum, values.iter().copied().map(f64::from).sum());
        }
    }

    #[test]
    fn swiglu_holds_for_huge_gates_and_keeps_nan() {
        let (gate, up) = (ramp(-300.0, 300.0, 1003), ramp(1.0, 2.0, 1003));
        for arch in instruction_sets() {
            let mut output = vec![0.0; gate.len()];
            swiglu(arch, &mut output, &gate, &up);
            for (i, &value) in output.iter().enumerate() {
                let gate = f64::from(gate[i]);
                assert_close(value, gate / (1.0 + (-gate).exp()) * f64::from(up[i]));
            }
            assert!(all_finite(arch, &output));
            swiglu(arch, &mut output[..1], &[f32::NAN], &[1.0]);
            assert!(!all_finite(arch, &output));
        }
    }

    #[test]
    fn rms_norm_covers_a_ragged_row() {
        let (input, weight) = (ramp(-3.0, 5.0, 37), ramp(0.5, 1.5, 37));
        let mean = input.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / 37.0;
        for arch in instruction_sets() {
            let mut row = input.clone();
            rms_norm(arch, &mut row, &weight, 0.25);
            for (i, &value) in row.iter().enumerate() {
                assert_close(value, f64::from(input[i] * weight[i]) / (mean + 0.25).sqrt());
            }
        }
    }
}
