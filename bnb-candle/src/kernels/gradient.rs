//! The gradients of the kernels on one row of floats.

use pulp::Simd;

use super::vector::{dot_with, exponentiate_with, max_with, rms_scale, sigmoid_divisor};

vectorized! {
    /// Turns the `gradient` of a normalized row into that of its `input`.
    pub fn rms_norm<'a, S>(
        simd, gradient: &'a mut [f32], input: &'a [f32], weight: &'a [f32], epsilon: f32,
    ) {
        let scale = rms_scale(simd, input, epsilon);
        for (gradient, weight) in gradient.iter_mut().zip(weight) {
            *gradient *= weight * scale;
        }
        let along_input = dot_with(simd, gradient, input) * scale * scale / input.len() as f32;
        for (gradient, input) in gradient.iter_mut().zip(input) {
            *gradient -= along_input * input;
        }
    }
}

vectorized! {
    /// Turns `scores` into the probabilities `softmax(scale * scores)`, and the `gradient` of
    /// those into that of the scores.
    pub fn softmax<'a, S>(simd, scores: &'a mut [f32], gradient: &'a mut [f32], scale: f32) {
        for score in scores.iter_mut() {
            *score *= scale;
        }
        let max = max_with(simd, scores);
        let share = exponentiate_with(simd, scores, max).recip();
        let mean = dot_with(simd, scores, gradient) * share;
        for (score, gradient) in scores.iter_mut().zip(gradient) {
            *score *= share;
            *gradient = *score * (*gradient - mean) * scale;
        }
    }
}

vectorized! {
    /// Turns the `weights` and `total` that a cross-entropy left into the gradient of its logits,
    /// times `factor`.
    pub fn cross_entropy<'a, S>(_, weights: &'a mut [f32], total: f32, target: usize, factor: f32) {
        weights[target] -= total;
        let factor = factor / total;
        for weight in weights {
            *weight *= factor;
        }
    }
}

/// The gradients of `gate` and `up`.
#[inline(always)]
fn gated<S: Simd>(simd: S, gate: S::f32s, up: S::f32s, gradient: S::f32s) -> (S::f32s, S::f32s) {
    let one = simd.splat_f32s(1.0);
    let sigmoid = simd.div_f32s(one, sigmoid_divisor(simd, gate));
    let silu = simd.mul_f32s(gate, sigmoid);
    let slope = simd.mul_add_e_f32s(silu, simd.sub_f32s(one, sigmoid), sigmoid);
    (simd.mul_f32s(simd.mul_f32s(gradient, up), slope), simd.mul_f32s(gradient, silu))
}

vectorized! {
    /// Writes the gradient of `gate_up`, the gates and then the ups, from that of `silu(gate) * up`.
    pub fn swiglu<'a, S>(simd, output: &'a mut [f32], gate_up: &'a [f32], gradient: &'a [f32]) {
        let (gate, up) = gate_up.split_at(gradient.len());
        let (grad_gate, grad_up) = output.split_at_mut(gradient.len());
        let (grad_gates, grad_gate_rest) = S::as_mut_simd_f32s(grad_gate);
        let (grad_ups, grad_up_rest) = S::as_mut_simd_f32s(grad_up);
        let (gates, gate_rest) = S::as_simd_f32s(gate);
        let (ups, up_rest) = S::as_simd_f32s(up);
        let (gradients, rest) = S::as_simd_f32s(gradient);
        for index in 0..gradients.len() {
            (grad_gates[index], grad_ups[index]) =
                gated(simd, gates[index], ups[index], gradients[index]);
        }
        if !rest.is_empty() {
            let (gate, up) = (simd.partial_load_f32s(gate_rest), simd.partial_load_f32s(up_rest));
            let (grad_gate, grad_up) = gated(simd, gate, up, simd.partial_load_f32s(rest));
            simd.partial_store_f32s(grad_gate_rest, grad_gate);
            simd.partial_store_f32s(grad_up_rest, grad_up);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::instruction_sets;

    #[test]
    fn swiglu_matches_finite_differences_for_huge_gates_in_a_ragged_row() {
        let gates: Vec<f32> = (-18..=18).map(|i: i32| i.pow(3) as f32 / 20.0).collect();
        let gate_up = [gates.clone(), vec![1.5; 37]].concat();
        let silu = |x: f64| x / (1.0 + (-x).exp());
        for arch in instruction_sets() {
            let mut output = [f32::NAN; 74];
            swiglu(arch, &mut output, &gate_up, &[2.0; 37]);
            for (i, gate) in gates.iter().copied().map(f64::from).enumerate() {
                let slope = (silu(gate + 1e-5) - silu(gate - 1e-5)) / 2e-5;
                assert!((f64::from(output[i]) - 3.0 * slope).abs() < 1e-5, "{gate}");
                assert!((f64::from(output[37 + i]) - 2.0 * silu(gate)).abs() < 1e-4, "{gate}");
            }
        }
    }
}
