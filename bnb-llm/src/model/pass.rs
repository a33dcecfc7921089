//! What the layers share while a batch of rows goes through them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bnb::network::Sequences;
use bnb::{DType, Precision, Queue, Tensor, ViewMut};

use super::backward::Recorded;
use super::lora::{Lora, LoraDropout};
use super::projection::Recompute;
use super::rotations::Rotations;
use crate::matrix::{assign, copy, gather, rows_of, rows_of_mut, upload_indices};
use crate::{Error, Result};

/// What a backward pass says of a tape that lacks something.
pub const NOT_FOR_TRAINING: Error = Error::Argument("the forward pass was not for training");

/// Keys and values that later layers read, by the index of the layer that made them.
pub type LentPages = BTreeMap<usize, Rc<Tensor>>;

/// One trip of a batch through the layers. Each row of its tensors is a token.
pub struct Pass<'a> {
    pub queue: &'a mut Queue,
    pub precision: Precision,
    /// Which sequence each row belongs to, and its position there.
    pub batch: Sequences<'a>,
    pub rotations: &'a Rotations,
    pub adapters: Adapters<'a>,
    /// Whether the float products of adapters and experts take each sequence on its own.
    ///
    /// The number of rows chooses a product's kernel, and so its last bits. An int8 layer that
    /// follows rounds its input, which can blow those up to a whole step.
    pub separates_sequences: bool,
    /// Whether what only 4-bit products read may be in bf16, to which they would round it anyway.
    pub rounds_activations: bool,
    /// Whether a backward pass follows.
    pub is_training: bool,
    pub dropout: Option<LoraDropout>,
    /// Laid out like the adapter's values. A backward pass adds to it.
    pub lora_gradient: Option<ViewMut<'a>>,
    /// If there is a list, a backward pass adds the rows of each linear layer to it.
    pub recording: Option<Vec<Recorded>>,
    /// For each row the inputs of all layers, in a model with embeddings for each layer.
    pub layer_inputs: Option<Tensor>,
    /// Only a pass without a cache keeps them here.
    pub lent_pages: LentPages,
    /// In a backward pass, the gradient of those keys and values so far.
    pub lent_gradients: BTreeMap<usize, Tensor>,
}

/// The adapter of each sequence in a batch.
#[derive(Clone, Copy)]
pub enum Adapters<'a> {
    /// All have this one, or none. Training needs that.
    Same(Option<&'a Lora>),
    /// In the order of the batch.
    BySequence(&'a [Option<Arc<Lora>>]),
}

/// The rows of a pass whose logits are wanted, where that is not all of them.
pub struct WantedRows<'a> {
    /// Their indices among the pass's rows.
    pub indices: &'a [u32],
    /// The sequences that they belong to.
    pub batch: Sequences<'a>,
    /// The adapters of those.
    pub adapters: Adapters<'a>,
}

/// Consecutive rows that go through an adapter together.
pub struct AdaptedRows<'a> {
    pub lora: &'a Lora,
    pub rows: Range<usize>,
}

/// Walks through a batch, and gives its [`AdaptedRows`].
pub struct AdaptedRuns<'a> {
    batch: Sequences<'a>,
    adapters: Adapters<'a>,
    separates_sequences: bool,
    next_sequence: usize,
}

impl<'a> Iterator for AdaptedRuns<'a> {
    type Item = AdaptedRows<'a>;

    fn next(&mut self) -> Option<AdaptedRows<'a>> {
        let count = self.batch.count();
        let first = (self.next_sequence..count).find(|&index| self.adapters.of(index).is_some())?;
        let lora = self.adapters.of(first)?;
        let has_it = |index| self.adapters.of(index).is_some_and(|own| std::ptr::eq(own, lora));
        let mut last = first;
        while !self.separates_sequences && last + 1 < count && has_it(last + 1) {
            last += 1;
        }
        self.next_sequence = last + 1;
        let (first_rows, _) = self.batch.get(first);
        let (last_rows, _) = self.batch.get(last);
        Some(AdaptedRows { lora, rows: first_rows.start..last_rows.end })
    }
}

impl<'a> Adapters<'a> {
    fn of(self, sequence: usize) -> Option<&'a Lora> {
        match self {
            Self::Same(lora) => lora,
            Self::BySequence(loras) => loras[sequence].as_deref(),
        }
    }
}

impl<'a> Pass<'a> {
    /// The rows that have an adapter. Neighbours with the same one come together, where they may.
    pub fn adapted_rows(&self) -> AdaptedRuns<'a> {
        let Self { batch, adapters, separates_sequences, .. } = *self;
        AdaptedRuns { batch, adapters, separates_sequences, next_sequence: 0 }
    }

    /// The type for `rows` of activations that only a product reads, which `is_four_bit` or not.
    pub fn activation_dtype(&self, rows: usize, is_four_bit: bool) -> DType {
        // One row is multiplied in f32.
        if self.rounds_activations && is_four_bit && rows > 1 { DType::BF16 } else { DType::F32 }
    }

    /// Goes on with only the `wanted` rows, and returns their indices on the device.
    pub fn narrow_to(&mut self, wanted: &WantedRows<'a>) -> Result<Tensor> {
        self.batch = wanted.batch;
        self.adapters = wanted.adapters;
        let indices = upload_indices(self.queue, wanted.indices)?;
        if let Some(inputs) = &mut self.layer_inputs {
            *inputs = gather(self.queue, inputs, &indices, None)?;
        }
        Ok(indices)
    }

    /// The adapter whose gradient a backward pass adds to.
    pub fn trained_lora(&self) -> Option<&'a Lora> {
        self.lora_gradient.as_ref().and(self.adapters.of(0))
    }

    /// Adds to the recording, if there is one. Only then does it call `name` and `input`.
    pub fn record(
        &mut self,
        name: impl FnOnce() -> String,
        input: Option<Recompute<'_>>,
        gradient: &Tensor,
    ) -> Result<()> {
        let Some(recording) = &mut self.recording else { return Ok(()) };
        let input = input.map(|input| input(self.queue)).transpose()?;
        let gradient = copy(self.queue, gradient.matrix())?;
        recording.push(Recorded { name: name(), input, gradient });
        Ok(())
    }

    /// Runs `layer`, whose output is as wide as its input, on each sequence's rows apart.
    pub fn map_sequences(
        &mut self,
        input: &Tensor,
        layer: impl Fn(&mut Self, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut output = self.queue.floats(input.shape())?;
        for (rows, _) in self.batch.iter() {
            let own_input = copy(self.queue, rows_of(input, rows.clone())?)?;
            let own_output = layer(self, &own_input)?;
            assign(self.queue, own_output.matrix(), rows_of_mut(&mut output, rows)?)?;
        }
        Ok(output)
    }
}
