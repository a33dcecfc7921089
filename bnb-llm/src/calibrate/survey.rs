//! Takes the samples once forward and backward through the whole, plainly quantized model.
//!
//! The gradient is that of a random *probe* of the logits. The mean of `gradient * gradient^T` at a
//! layer's output is then the Fisher matrix there, which tells how much divergence an error causes.

use std::collections::HashSet;

use bnb::{Queue, Tensor};
use bnb_core::Random;

use super::gradients::{PackGradients, SavedGradients};
use super::sensitivity::Sensitivities;
use super::streams::{fresh_batch, packs_of};
use crate::engine::exp;
use crate::matrix::{assign, copy, pieces, rows_of, rows_of_mut};
use crate::model::{Adapters, Hidden, Pass, Recorded, Tapes, row_floats};
use crate::{LanguageModel, Model, Result};

/// What a pack may keep for its backward pass. Layers that do not fit run a second time.
const TAPE_BYTES: usize = 256 << 20;
/// How many rows of logits there are at a time.
const PROBED_ROWS: usize = 128;
/// Each row of logits reads the random signs from one of this many places on.
const SIGN_OFFSETS: usize = 1 << 16;

/// Saves the gradients of the `sequences`, and adds each layer's rows to any `sensitivities`.
pub fn survey(
    llm: &LanguageModel,
    sequences: &[Vec<u32>],
    seed: u64,
    saved: SavedGradients<'_>,
    mut sensitivities: Option<&mut Sensitivities>,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<()> {
    let model = &llm.model;
    let queue = &mut model.device().queue();
    let writers = stream_writers(model);
    let mut probe = Probe::new(model, seed);
    let packs = packs_of(model.decoder(), sequences);
    for (index, sequences) in packs.iter().enumerate() {
        progress(index, packs.len());
        let tokens = sequences.concat();
        let batch = fresh_batch(model, queue, sequences)?;
        let pass = &mut batch.pass(model, queue)?;
        pass.adapters = Adapters::Same(llm.lora().map(AsRef::as_ref));
        pass.is_training = true;
        pass.recording = Some(Vec::new());

        let mut tapes = Tapes::new(model, taped_layers(model, tokens.len()));
        let stream = model.begin_pass(pass, &tokens)?;
        let hidden = model.forward(pass, stream, &mut tapes, None)?.expect("all rows are wanted");
        let gradient = probe.stream_gradient(pass, hidden)?;

        let mut gradients = PackGradients::default();
        model.backward(pass, gradient, tapes, |pass| {
            let recording = pass.recording.replace(Vec::new()).unwrap_or_default();
            for Recorded { name, input, gradient } in recording {
                if let (Some(input), Some(sensitivities)) = (&input, &mut sensitivities) {
                    sensitivities.add(pass.queue, &name, input, &gradient)?;
                }
                let is_sum_of_experts = input.is_none();
                if is_sum_of_experts || writers.contains(&name) {
                    gradients.add(pass.queue, name, &gradient)?;
                }
            }
            Ok(())
        })?;
        saved.save(index, &gradients)?;
    }
    progress(packs.len(), packs.len());
    Ok(())
}

/// The recorded names of all output projections. From their gradients, calibration gets the others.
fn stream_writers(model: &Model) -> HashSet<String> {
    let mut names = HashSet::new();
    for sublayer in model.layers().iter().flat_map(|layer| layer.sublayers()) {
        let shared = sublayer.body.mixture().and_then(|mixture| mixture.shared.as_ref());
        names.extend(shared.map(|shared| shared.mlp.down.name()));
        names.extend(sublayer.body.projections().map(|ends| ends.output.name()));
    }
    names
}

fn taped_layers(model: &Model, rows: usize) -> usize {
    let tape_bytes = size_of::<f32>() * rows * row_floats(model.decoder());
    (TAPE_BYTES / tape_bytes).clamp(1, model.layers().len())
}

/// Draws gradients of the logits whose covariance is the Hessian of the divergence.
///
/// The loss of a sampled token would have that covariance too, but it is near zero for most tokens and
/// huge for a few, so it would need far more text.
struct Probe<'a> {
    model: &'a Model,
    random: Random,
    signs: Vec<f32>,
}

impl<'a> Probe<'a> {
    fn new(model: &'a Model, seed: u64) -> Self {
        let mut random = Random::new(seed);
        let sign = |_| if random.bits() & 1 == 0 { 1.0 } else { -1.0 };
        let signs = (0..model.vocabulary() + SIGN_OFFSETS).map(sign).collect();
        Self { model, random, signs }
    }

    fn stream_gradient(&mut self, pass: &mut Pass<'_>, hidden: Hidden) -> Result<Tensor> {
        let model = self.model;
        let queue = &mut *pass.queue;
        let mut grad_normed = queue.floats(hidden.normed.shape())?;
        for rows in pieces(hidden.normed.rows(), PROBED_ROWS) {
            let normed = copy(queue, rows_of(&hidden.normed, rows.clone())?)?;
            let logits = model.logits(queue, &normed, None, false)?;
            let grad_logits = self.logits_gradient(queue, &logits)?;
            let gradient = model.head().backward_on(queue, &grad_logits, pass.precision)?;
            assign(queue, gradient.matrix(), rows_of_mut(&mut grad_normed, rows)?)?;
        }
        model.final_norm().backward(queue, &hidden.stream, &grad_normed, 1.0, None)
    }

    fn logits_gradient(&mut self, queue: &Queue, logits: &Tensor) -> Result<Tensor> {
        let cap = self.model.decoder().logits_cap;
        let mut values = queue.download::<f32>(logits)?;
        let rows = values.chunks_mut(logits.width());
        let offset = |row| (row, self.random.bits() as usize % SIGN_OFFSETS);
        let rows: Vec<_> = rows.map(offset).collect();
        self.model.device().executor().for_each(rows.into_iter(), |(row, offset)| {
            probe_row(row, &self.signs[offset..], cap);
        });
        Ok(queue.upload_tensor(&values, logits.shape())?)
    }
}

/// Replaces `logits` by `z - p * sum(z)`, where `p` is their softmax and `z = signs * sqrt(p)`.
///
/// Its covariance is `diag(p) - p * p^T`. With a `cap`, it goes back through that too.
fn probe_row(logits: &mut [f32], signs: &[f32], cap: Option<f32>) {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let roots: Vec<f32> = logits.iter().map(|logit| exp(0.5 * (logit - largest))).collect();
    let mut total = 0.0;
    let mut signed_total = 0.0;
    for (root, sign) in roots.iter().zip(signs) {
        total += root * root;
        signed_total += root * sign;
    }
    let mean = signed_total / total;
    let norm = total.sqrt().recip();
    let inverse_cap = cap.map_or(0.0, f32::recip);
    for ((logit, root), sign) in logits.iter_mut().zip(roots).zip(signs) {
        let slope = 1.0 - (*logit * inverse_cap).powi(2);
        *logit = slope * norm * root * (sign - root * mean);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_all_signs_the_probe_has_the_hessian_of_the_divergence_as_its_covariance() {
        let probabilities = [0.7f32, 0.2, 0.1];
        let mut covariance = [[0.0; 3]; 3];
        for pattern in 0..8 {
            let signs = [1, 2, 4].map(|bit| if pattern & bit == 0 { 1.0 } else { -1.0 });
            let mut row = probabilities.map(|probability| probability.ln() + 5.0);
            probe_row(&mut row, &signs, None);
            for (i, j) in (0..9).map(|place| (place / 3, place % 3)) {
                covariance[i][j] += row[i] * row[j] / 8.0;
            }
        }
        for (i, j) in (0..9).map(|place| (place / 3, place % 3)) {
            let expected = probabilities[i] * (f32::from(i == j) - probabilities[j]);
            assert!((covariance[i][j] - expected).abs() < 1e-5, "{covariance:?}");
        }
    }
}
