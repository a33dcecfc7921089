//! One transformer block: attention, then a gated MLP, each added to the hidden state.

use super::attention::Attention;
use super::cache::Cache;
use super::config::Config;
use super::loader::Loader;
use super::mlp::Mlp;
use super::projection::{Module, Projection, Workspace};
use crate::Result;
use crate::kernels::{Buffer, Host};

/// Consecutive tokens that pass through the blocks together.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// The position of the first token.
    pub start: usize,
    /// Each token's rotation.
    pub angles: &'a [f32],
    /// How many of the first tokens need only their keys and values, and no output.
    pub skip: usize,
}

/// Intermediate values, shared by all blocks.
#[derive(Default)]
pub struct Scratch {
    /// The normalized input of a half block, and later its output.
    pub narrow: Buffer,
    /// Queries, keys and values, or gate and up.
    pub projected: Buffer,
    /// The result of attention or of the gate.
    pub mixed: Buffer,
    pub attention: Buffer,
    pub projection: Workspace,
    /// The one more buffer that the backward pass needs.
    pub gradient: Buffer,
}

/// What the backward pass keeps of a block's forward pass. It computes the rest again.
#[derive(Default)]
pub struct Tape {
    pub attention_input: Buffer,
    /// As projected, before any norm and the rotation.
    pub query_key_value: Buffer,
    pub attended: Buffer,
    pub mlp_input: Buffer,
    pub gate_up: Buffer,
}

pub struct Block {
    attention: Attention,
    mlp: Mlp,
    width: usize,
}

impl Block {
    pub fn load(loader: &Loader, config: &Config, index: usize) -> Result<Self> {
        let block = format!("model.layers.{index}");
        Ok(Self {
            attention: Attention::load(loader, config, &block)?,
            mlp: Mlp::load(loader, config, &block)?,
            width: config.hidden,
        })
    }

    /// The seven linear layers.
    pub fn modules(&self) -> impl Iterator<Item = &Module> {
        let projections = self.attention.projections().into_iter().chain(self.mlp.projections());
        projections.flat_map(Projection::modules)
    }

    pub fn modules_mut(&mut self) -> impl Iterator<Item = &mut Module> {
        let projections = self.attention.projections_mut().into_iter();
        projections.chain(self.mlp.projections_mut()).flat_map(Projection::modules_mut)
    }

    /// Updates the rows of `hidden` after the first `batch.skip`. A `tape` needs the batch to be a
    /// whole sequence, with nothing skipped.
    pub fn forward(
        &self,
        host: &Host,
        batch: Batch,
        hidden: &mut [f32],
        cache: &mut Cache,
        scratch: &mut Scratch,
        mut tape: Option<&mut Tape>,
    ) -> Result<()> {
        debug_assert!(tape.is_none() || (batch.start, batch.skip) == (0, 0));
        let update =
            self.attention.forward(host, batch, hidden, cache, scratch, tape.as_deref_mut())?;
        let hidden = &mut hidden[batch.skip * self.width..];
        if !hidden.is_empty() {
            host.add(hidden, update);
            let update = self.mlp.forward(host, hidden, scratch, tape)?;
            host.add(hidden, update);
        }
        Ok(())
    }

    /// Turns the `gradient` of the block's output into that of its input, and adds to the
    /// gradients of its adapters.
    pub fn backward(
        &mut self,
        host: &Host,
        angles: &[f32],
        window: Option<usize>,
        tape: &Tape,
        gradient: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        self.mlp.backward(host, tape, gradient, scratch)?;
        self.attention.backward(host, angles, window, tape, gradient, scratch)
    }
}
