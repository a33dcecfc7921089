//! The loss of a sequence, and its gradient for a LoRA adapter.

use bnb::adapter::Adapter;

use super::Decoder;
use super::adapter::check_finite;
use super::block::{Batch, Scratch, Tape};
use super::cache::Cache;
use crate::kernels::{Buffer, gradient, vector};
use crate::{Error, Result};

/// The most logits held at a time, unless one token has more.
const MAX_LOGITS: usize = 1 << 23;

/// A decoder whose adapter is being trained, while its other weights stay frozen.
///
/// Results are the same for any number of threads. Memory grows in proportion to the longest
/// sequence, so a batch is one call to [`Trainer::accumulate`] for each of its sequences.
///
/// ```
/// use bnb::{Device, checkpoint::Checkpoint};
/// use bnb_candle::{Decoder, DecoderOptions, LoraOptions, Trainer};
///
/// let checkpoint = Checkpoint::open("tests/fixtures/llama-nf4")?;
/// let decoder = Decoder::load(&checkpoint, &Device::cpu(), &DecoderOptions::default())?;
/// let adapter = decoder.new_adapter(&LoraOptions::default())?;
/// let mut trainer = Trainer::new(decoder, &adapter)?;
/// let tokens = [256, 39, 72, 75, 75];
/// let before = trainer.accumulate(&tokens, None, 0.25)?;
/// for parameter in trainer.parameters() {
///     for (value, gradient) in parameter.values.iter_mut().zip(parameter.gradients) {
///         *value -= 0.01 * gradient;
///     }
/// }
/// trainer.zero_grad();
/// assert!(trainer.accumulate(&tokens, None, 0.25)? < before);
/// # Ok::<(), bnb_candle::Error>(())
/// ```
pub struct Trainer {
    decoder: Decoder,
    base_model: Option<String>,
    /// The names of A and B of each adapted module, in the decoder's order.
    names: Vec<[String; 2]>,
    tapes: Vec<Tape>,
    scratch: Scratch,
    hidden: Buffer,
    angles: Buffer,
    /// The gradient of the hidden state, on its way back through the blocks.
    gradient: Buffer,
}

/// One matrix of an adapter, for an optimizer to update.
#[derive(Debug)]
#[non_exhaustive]
pub struct Parameter<'a> {
    /// The name that peft saves it under, such as
    /// `base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight`.
    pub name: &'a str,
    /// `[rank, in_features]` for A, and `[out_features, rank]` for B.
    pub shape: [usize; 2],
    /// The matrix, row by row.
    pub values: &'a mut [f32],
    /// The sum of the gradients since the last [`Trainer::zero_grad`].
    pub gradients: &'a [f32],
}

impl Trainer {
    /// Starts from the weights of `adapter`, with gradients of zero.
    pub fn new(mut decoder: Decoder, adapter: &Adapter) -> Result<Self> {
        if cfg!(not(feature = "optimizers")) {
            return Err(bnb::Error::FeatureOff { what: "training", feature: "optimizers" }.into());
        }
        if adapter.layers.is_empty() {
            return Err(Error::Argument("the adapter has no layers to train"));
        }
        decoder.set_adapter(adapter)?;
        let names = decoder.modules().filter(|module| module.lora.is_some()).map(|module| {
            ["A", "B"]
                .map(|matrix| format!("base_model.model.{}.lora_{matrix}.weight", module.name))
        });
        let mut trainer = Self {
            base_model: adapter.base_model.clone(),
            names: names.collect(),
            tapes: decoder.blocks.iter().map(|_| Tape::default()).collect(),
            scratch: Scratch::default(),
            hidden: Buffer::default(),
            angles: Buffer::default(),
            gradient: Buffer::default(),
            decoder,
        };
        trainer.zero_grad();
        Ok(trainer)
    }

    /// The decoder, with the adapter's current weights.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// A copy of the adapter's current weights. It is an error if one is no longer finite.
    pub fn adapter(&self) -> Result<Adapter> {
        let mut adapter = Adapter::default();
        adapter.base_model.clone_from(&self.base_model);
        for module in self.decoder.modules() {
            if let Some(lora) = &module.lora {
                check_finite(&module.name, lora.layer())?;
                adapter.layers.insert(module.name.clone(), lora.layer().clone());
            }
        }
        Ok(adapter)
    }

    /// The adapter's matrices, always in the same order.
    pub fn parameters(&mut self) -> impl Iterator<Item = Parameter<'_>> {
        let loras = self.decoder.modules_mut().filter_map(|module| module.lora.as_mut());
        let matrices = loras.flat_map(|lora| lora.parameters()).zip(self.names.as_flattened());
        matrices.map(|((shape, values, gradients), name)| Parameter {
            name,
            shape,
            values,
            gradients,
        })
    }

    /// Forgets the gradients so far.
    pub fn zero_grad(&mut self) {
        for lora in self.decoder.modules_mut().filter_map(|module| module.lora.as_mut()) {
            lora.zero_grad();
        }
    }

    /// Returns the negative log-likelihood, in nats, summed over all `tokens` but the first, and
    /// adds the gradient of `weight` times that sum to the parameters' gradients.
    ///
    /// A `mask` has an entry for each token, and leaves out the prediction of those that are false.
    pub fn accumulate(
        &mut self,
        tokens: &[u32],
        mask: Option<&[bool]>,
        weight: f32,
    ) -> Result<f64> {
        let _span = tracing::trace_span!("accumulate", tokens = tokens.len()).entered();
        self.check(tokens, mask, weight)?;
        let counts = |&position: &usize| mask.is_none_or(|mask| mask[position + 1]);
        let counted: Vec<usize> = (0..tokens.len() - 1).filter(counts).collect();
        let Some(&last) = counted.last() else { return Ok(0.0) };
        self.forward(&tokens[..=last])?;
        let loss = self.loss(&tokens[1..=last + 1], &counted, weight)?;
        self.backward(last + 1)?;
        Ok(loss)
    }

    fn check(&self, tokens: &[u32], mask: Option<&[bool]>, weight: f32) -> Result<()> {
        let limit = self.decoder.context_length();
        if tokens.len() < 2 {
            return Err(Error::Argument("a loss needs at least two tokens"));
        }
        if tokens.len() - 1 > limit {
            return Err(Error::ContextFull { tokens: tokens.len() - 1, limit });
        }
        if mask.is_some_and(|mask| mask.len() != tokens.len()) {
            return Err(Error::Argument("the mask must have one entry for each token"));
        }
        if !weight.is_finite() {
            return Err(Error::Argument("the weight of a loss must be finite"));
        }
        self.decoder.check_vocabulary(tokens)
    }

    /// Fills the tapes, and leaves the final hidden state.
    fn forward(&mut self, tokens: &[u32]) -> Result<()> {
        let Decoder { config, host, blocks, .. } = &self.decoder;
        let len = tokens.len();
        let hidden = self.decoder.embed(tokens, &mut self.hidden)?;
        let batch =
            Batch { start: 0, angles: self.decoder.rotations(0, len, &mut self.angles), skip: 0 };
        for ((block, tape), &window) in blocks.iter().zip(&mut self.tapes).zip(&config.windows) {
            let mut cache =
                Cache::new(config.heads, window, len, len).map_err(|_| Error::OutOfMemory(len))?;
            block.forward(host, batch, hidden, &mut cache, &mut self.scratch, Some(tape))?;
        }
        Ok(())
    }

    /// Sums the losses of the `counted` positions, and leaves the final hidden state's gradient.
    fn loss(&mut self, targets: &[u32], counted: &[usize], weight: f32) -> Result<f64> {
        let Decoder { config, host, norm, head, .. } = &self.decoder;
        let (width, Scratch { narrow, mixed, projected, .. }) = (config.hidden, &mut self.scratch);
        let gradient = self.gradient.first(targets.len() * width);
        gradient.fill(0.0);
        let mut losses = vec![0.0; counted.len()];
        let chunks = counted.len().div_ceil(MAX_LOGITS.div_ceil(config.vocabulary));
        let step = counted.len().div_ceil(chunks);
        for (positions, losses) in counted.chunks(step).zip(losses.chunks_mut(step)) {
            let hidden = mixed.first(positions.len() * width);
            for (row, position) in hidden.chunks_exact_mut(width).zip(positions) {
                row.copy_from_slice(&self.hidden[position * width..][..width]);
            }
            let logits = self.decoder.logits(hidden, narrow, projected)?;
            let rows = logits.chunks_exact_mut(config.vocabulary).zip(positions).zip(losses);
            host.for_each(rows, |((logits, &position), loss)| {
                let target = targets[position] as usize;
                let (value, total) = vector::cross_entropy(host.arch, logits, target);
                gradient::cross_entropy(host.arch, logits, total, target, weight);
                *loss = value;
            });
            let grad_hidden = narrow.first(hidden.len());
            head.backward_into(logits, grad_hidden, host.precision)?;
            norm.backward_in_place(host, hidden, grad_hidden);
            for (row, position) in grad_hidden.chunks_exact(width).zip(positions) {
                gradient[position * width..][..width].copy_from_slice(row);
            }
        }
        Ok(losses.iter().sum())
    }

    fn backward(&mut self, len: usize) -> Result<()> {
        let Decoder { config, host, blocks, .. } = &mut self.decoder;
        let gradient = &mut self.gradient[..len * config.hidden];
        let angles = &self.angles[..len * config.heads.dim];
        for ((block, tape), &window) in
            blocks.iter_mut().zip(&self.tapes).zip(&config.windows).rev()
        {
            block.backward(host, angles, window, tape, gradient, &mut self.scratch)?;
        }
        Ok(())
    }
}
