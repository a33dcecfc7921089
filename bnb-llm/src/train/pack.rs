//! The forward and backward pass over examples whose rows follow each other.

use bnb::{Queue, Tensor, ViewMut};

use super::Example;
use crate::engine::head::{self, Head};
use crate::matrix::{assign, gather, rows_of_mut, upload_indices};
use crate::model::{Adapters, FreshBatch, Hidden, LayerStore, LoraDropout, Pass, Tapes};
use crate::{Error, Lora, Model, Result};

pub struct Pack<'a> {
    pub model: &'a Model,
    pub lora: &'a Lora,
    /// Each has something to predict.
    pub examples: &'a [&'a Example],
    /// How many of the last layers keep their tapes. The others run a second time.
    pub taped_layers: usize,
    /// The most logits on the device at a time.
    pub max_logits: usize,
    pub dropout: Option<LoraDropout>,
}

/// Where a pack's gradient goes.
pub struct Learning<'a> {
    /// The factor of the loss.
    pub weight: f32,
    /// Laid out like the adapter's values. The pack adds to it.
    pub gradient: ViewMut<'a>,
}

/// Keeps nothing, for a pass that only measures the loss.
struct NoTapes;

impl LayerStore for NoTapes {}

/// The rows whose predictions count.
#[derive(Default)]
struct CountedRows {
    /// Their indices among all rows.
    indices: Vec<u32>,
    /// The token that each should predict.
    targets: Vec<u32>,
    /// For each of all rows, its place among these, or a place that is out of range.
    places: Vec<u32>,
}

impl CountedRows {
    fn of(examples: &[&Example]) -> Self {
        let mut counted = Self::default();
        for example in examples {
            for next in 1..=example.rows() {
                let mut place = u32::MAX;
                if example.counted[next] {
                    place = counted.targets.len() as u32;
                    counted.indices.push(counted.places.len() as u32);
                    counted.targets.push(example.tokens[next]);
                }
                counted.places.push(place);
            }
        }
        counted
    }

    /// Those of `rows` that count.
    fn select(&self, queue: &mut Queue, rows: Tensor) -> Result<Tensor> {
        self.rearrange(queue, rows, &self.indices)
    }

    /// The reverse, with zeros in the rows that do not count.
    fn spread(&self, queue: &mut Queue, rows: Tensor) -> Result<Tensor> {
        self.rearrange(queue, rows, &self.places)
    }

    fn rearrange(&self, queue: &mut Queue, rows: Tensor, indices: &[u32]) -> Result<Tensor> {
        if self.indices.len() == self.places.len() {
            return Ok(rows);
        }
        let indices = upload_indices(queue, indices)?;
        gather(queue, &rows, &indices, None)
    }
}

impl Pack<'_> {
    /// The summed loss. With `learning`, it also adds to the adapter's gradient.
    pub fn run(&self, queue: &mut Queue, learning: Option<Learning<'_>>) -> Result<f64> {
        let lens: Vec<_> = self.examples.iter().map(|example| example.rows()).collect();
        let longest = self.examples.iter().map(|example| example.tokens.len()).max().unwrap_or(0);
        let batch = FreshBatch::new(self.model, queue, &lens, longest)?;
        let mut pass = batch.pass(self.model, queue)?;
        pass.adapters = Adapters::Same(Some(self.lora));
        pass.dropout = self.dropout;

        let Some(Learning { weight, gradient }) = learning else {
            let hidden = self.forward(&mut pass, &mut NoTapes)?;
            let (loss, _) = self.loss(&mut pass, hidden, None)?;
            return Ok(loss);
        };
        pass.is_training = true;
        pass.lora_gradient = Some(gradient);
        let mut tapes = Tapes::new(self.model, self.taped_layers);
        let hidden = self.forward(&mut pass, &mut tapes)?;
        let (loss, gradient) = self.loss(&mut pass, hidden, Some(weight))?;
        let gradient = gradient.expect("a weight asks for the gradient");
        self.model.backward(&mut pass, gradient, tapes, |_| Ok(()))?;
        Ok(loss)
    }

    fn forward(&self, pass: &mut Pass<'_>, store: &mut dyn LayerStore) -> Result<Hidden> {
        let inputs = self.examples.iter().flat_map(|example| &example.tokens[..example.rows()]);
        let tokens: Vec<u32> = inputs.copied().collect();
        let stream = self.model.begin_pass(pass, &tokens)?;
        let hidden = self.model.forward(pass, stream, store, None)?;
        Ok(hidden.expect("all rows are wanted"))
    }

    /// The summed loss, which must be finite, and with a `weight` the gradient of the final stream.
    fn loss(
        &self,
        pass: &mut Pass<'_>,
        hidden: Hidden,
        weight: Option<f32>,
    ) -> Result<(f64, Option<Tensor>)> {
        let model = self.model;
        let precision = pass.precision;
        let queue = &mut *pass.queue;
        let counted = CountedRows::of(self.examples);
        let normed = counted.select(queue, hidden.normed)?;
        let mut losses = queue.floats([counted.targets.len(), 1])?;
        let mut grad_normed = weight.map(|_| queue.floats(normed.shape())).transpose()?;

        let counts = self.examples.iter().map(|example| example.targets());
        let mut head = Head::new(model, self.max_logits);
        head.run(model, queue, &normed, counts, |queue, mut logits, rows| {
            let targets = &counted.targets[rows.clone()];
            let own_losses = losses.view_mut().slice(rows.clone())?;
            head::cross_entropy(model, queue, &mut logits, targets, weight, own_losses)?;
            let Some(grad_normed) = &mut grad_normed else { return Ok(()) };
            let own_gradient = model.head().backward_on(queue, &logits, precision)?;
            assign(queue, own_gradient.matrix(), rows_of_mut(grad_normed, rows)?)
        })?;
        let loss: f64 = queue.download::<f32>(&losses)?.into_iter().map(f64::from).sum();
        if !(loss as f32).is_finite() {
            return Err(Error::NotFinite);
        }

        let Some(grad_normed) = grad_normed else { return Ok((loss, None)) };
        let grad_normed = counted.spread(queue, grad_normed)?;
        let gradient =
            model.final_norm().backward(queue, &hidden.stream, &grad_normed, 1.0, None)?;
        Ok((loss, Some(gradient)))
    }
}

#[cfg(test)]
mod tests {
    use bnb::checkpoint::Checkpoint;
    use bnb::{Device, Precision};

    use super::*;
    use crate::{LoraOptions, ModelOptions};

    #[test]
    fn the_gradient_is_the_same_when_the_logits_come_in_pieces() {
        let checkpoint = Checkpoint::open("tests/fixtures/llama").unwrap();
        let options = ModelOptions { precision: Precision::Strict, ..ModelOptions::default() };
        let model = Model::load(&checkpoint, &Device::cpu(), &options).unwrap();
        let lora = model.lora(&model.new_adapter(&LoraOptions::default()).unwrap()).unwrap();
        let example = Example::new((0..30).map(|index| index * index % 259).collect());

        let gradient_with = |rows_at_a_time: usize| {
            let pack = Pack {
                model: &model,
                lora: &lora,
                examples: &[&example],
                taped_layers: 1,
                max_logits: rows_at_a_time * model.vocabulary(),
                dropout: None,
            };
            let mut gradient = vec![0f32; lora.values.len()];
            let learning = Learning { weight: 1.0, gradient: ViewMut::new(&mut gradient) };
            pack.run(&mut model.device().queue(), Some(learning)).unwrap();
            gradient
        };
        let whole = gradient_with(100);
        let largest = whole.iter().map(|value| value.abs()).fold(0.0, f32::max);
        assert!(largest > 0.0);
        for (in_pieces, whole) in gradient_with(7).iter().zip(&whole) {
            assert!((in_pieces - whole).abs() < 1e-4 * largest);
        }
    }
}
