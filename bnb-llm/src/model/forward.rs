//! The one forward pass, from tokens to logits.

use bnb::family::{Layer, State};
use bnb::network::{Batch, Gather, PAGE, Sequence, Sequences, SoftCap};
use bnb::{Queue, Tensor, ViewMut};

use super::Model;
use super::layer::{Hidden, Tape};
use super::layer_cache::LayerCache;
use super::norm::Norm;
use super::pass::{Adapters, Pass, WantedRows};
use super::rotations::Rotations;
use crate::Result;
use crate::matrix::upload_indices;

/// What outlives each layer's step: for decoding its cache, and for training its tape.
pub trait LayerStore {
    /// Where the layer keeps its state. With none, the sequences must be [fresh](FreshBatch).
    fn cache(&mut self, _layer: usize) -> Result<Option<LayerCache<'_>>> {
        Ok(None)
    }

    /// Takes what a backward pass through the layer would need.
    fn keep(&mut self, _layer: usize, _tape: Tape) {}
}

/// Whole sequences, which start at position 0 and so need no cache from an earlier pass.
pub struct FreshBatch {
    batch: Batch,
    rotations: Rotations,
}

impl FreshBatch {
    /// Sequences with `lens` rows. LongRoPE chooses its factors by `total_len`.
    pub fn new(model: &Model, queue: &mut Queue, lens: &[usize], total_len: usize) -> Result<Self> {
        // Each layer makes pages of its own, which the sequences take in turn.
        let page_count: usize = lens.iter().map(|rows| rows.div_ceil(PAGE)).sum();
        let pages: Vec<u32> = (0..page_count as u32).collect();
        let mut free_pages = pages.as_slice();
        let sequences = lens.iter().map(|&rows| {
            let pages = free_pages.split_off(..rows.div_ceil(PAGE)).unwrap_or_default();
            Sequence { start: 0, rows, pages }
        });
        let mut batch = Batch::default();
        batch.set(queue, sequences)?;
        let rotations = model.rotations(queue, batch.view()?, total_len)?;
        Ok(Self { batch, rotations })
    }

    pub fn pass<'a>(&'a self, model: &Model, queue: &'a mut Queue) -> Result<Pass<'a>> {
        Ok(model.pass(queue, self.batch.view()?, &self.rotations))
    }
}

impl Model {
    /// The angles of a batch's positions. LongRoPE chooses its factors by `total_len`.
    pub(crate) fn rotations(
        &self,
        queue: &mut Queue,
        batch: Sequences<'_>,
        total_len: usize,
    ) -> Result<Rotations> {
        self.0.frequencies.rotations(queue, batch, total_len)
    }

    /// A pass with no adapter, which no backward pass follows.
    pub(crate) fn pass<'a>(
        &self,
        queue: &'a mut Queue,
        batch: Sequences<'a>,
        rotations: &'a Rotations,
    ) -> Pass<'a> {
        Pass {
            queue,
            precision: self.options().precision,
            batch,
            rotations,
            adapters: Adapters::Same(None),
            separates_sequences: false,
            rounds_activations: false,
            is_training: false,
            dropout: None,
            lora_gradient: None,
            recording: None,
            layer_inputs: None,
            lent_pages: Default::default(),
            lent_gradients: Default::default(),
        }
    }

    /// The residual stream as it enters the first layer.
    pub(crate) fn embed(&self, queue: &mut Queue, tokens: &[u32]) -> Result<Tensor> {
        let indices = upload_indices(queue, tokens)?;
        self.embed_uploaded(queue, &indices)
    }

    fn embed_uploaded(&self, queue: &mut Queue, indices: &Tensor) -> Result<Tensor> {
        let width = self.decoder().hidden_size;
        let mut stream = queue.floats([indices.rows(), width])?;
        queue.run(Gather {
            source: self.0.embedding.stored()?,
            width,
            indices: indices.view(),
            weights: None,
            scale: self.decoder().embedding_scale,
            output: stream.view_mut(),
        })?;
        Ok(stream)
    }

    /// Embeds the `tokens` of a pass, and gives the pass any inputs that its layers have.
    pub(crate) fn begin_pass(&self, pass: &mut Pass<'_>, tokens: &[u32]) -> Result<Tensor> {
        let indices = upload_indices(pass.queue, tokens)?;
        self.begin_uploaded(pass, tokens, &indices)
    }

    /// The same, where the tokens are on the device already, as `indices`.
    pub(crate) fn begin_uploaded(
        &self,
        pass: &mut Pass<'_>,
        tokens: &[u32],
        indices: &Tensor,
    ) -> Result<Tensor> {
        let stream = self.embed_uploaded(pass.queue, indices)?;
        if let Some(inputs) = &self.0.layer_inputs {
            pass.layer_inputs = Some(inputs.forward(pass, tokens, &stream)?);
        }
        Ok(stream)
    }

    /// Takes `stream` through all layers and the final norm.
    ///
    /// The result has only the `wanted` rows. If those are none, there is no result.
    pub(crate) fn forward<'a>(
        &self,
        pass: &mut Pass<'a>,
        stream: Tensor,
        store: &mut dyn LayerStore,
        wanted: Option<&WantedRows<'a>>,
    ) -> Result<Option<Hidden>> {
        let layers = self.layers();
        let wants_none = wanted.is_some_and(|wanted| wanted.indices.is_empty());
        let remembers = |layer: &Layer| !matches!(layer.state(), State::Borrowed(_));
        let last_to_remember = self.decoder().layers.iter().rposition(remembers);
        let mut hidden = layers[0].enter(pass.queue, stream)?;
        for (index, layer) in layers.iter().enumerate() {
            let cache = store.cache(index)?;
            if wants_none && last_to_remember == Some(index) {
                layer.mixer.body.begin(pass, &hidden.normed, cache)?;
                return Ok(None);
            }
            // Up to the last mixer, later tokens need every row.
            let wanted = wanted.filter(|_| index + 1 == layers.len());
            let (output, tape) =
                layer.forward(pass, hidden, cache, wanted, self.norm_after(index))?;
            store.keep(index, tape);
            hidden = output;
        }
        Ok(Some(hidden))
    }

    /// The first norm that follows the layer with this `index`.
    pub(crate) fn norm_after(&self, index: usize) -> &Norm {
        self.layers().get(index + 1).map_or(self.final_norm(), |next| &next.mixer.before)
    }

    /// The logits of the final norm's output. In an int8 head, the rows of each sequence of `batch`
    /// share outlier columns, or without a batch all rows.
    ///
    /// With shortcuts, a screened head gives only estimates.
    pub(crate) fn logits(
        &self,
        queue: &mut Queue,
        normed: &Tensor,
        batch: Option<Sequences<'_>>,
        takes_shortcuts: bool,
    ) -> Result<Tensor> {
        let precision = self.precision(takes_shortcuts);
        let mut logits = match &self.0.screen {
            Some(screen) if takes_shortcuts => screen.forward(queue, normed, precision)?,
            _ => self.head().forward_batch(queue, normed, precision, batch)?,
        };
        self.cap_logits(queue, logits.view_mut())?;
        Ok(logits)
    }

    /// Applies the family's soft cap, if it has one.
    pub(crate) fn cap_logits(&self, queue: &mut Queue, values: ViewMut<'_>) -> Result<()> {
        if let Some(cap) = self.decoder().logits_cap {
            queue.run(SoftCap { cap, values })?;
        }
        Ok(())
    }
}
