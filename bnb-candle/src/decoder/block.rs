//! One transformer block: attention, then a gated MLP, each added to the hidden state.

use super::attend::attend;
use super::cache::Cache;
use super::config::{Config, Heads};
use super::loader::Loader;
use super::norm::Norm;
use super::projection::Projection;
use crate::Result;
use crate::kernels::{Buffer, Host, vector};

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
    narrow: Buffer,
    /// Queries, keys and values, or gate and up.
    projected: Buffer,
    /// The result of attention or of the gate.
    mixed: Buffer,
    attention: Buffer,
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

    /// Updates the rows of `hidden` after the first `batch.skip`.
    pub fn forward(
        &self,
        host: &Host,
        batch: Batch,
        hidden: &mut [f32],
        cache: &mut Cache,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let update = self.attention.forward(host, batch, hidden, cache, scratch)?;
        let hidden = &mut hidden[batch.skip * self.width..];
        if !hidden.is_empty() {
            self.add(host, hidden, update);
            let update = self.mlp.forward(host, hidden, scratch)?;
            self.add(host, hidden, update);
        }
        Ok(())
    }

    fn add(&self, host: &Host, hidden: &mut [f32], update: &[f32]) {
        host.for_each_row(hidden, self.width, |index, row| {
            vector::add_scaled(host.arch, row, &update[index * self.width..], 1.0);
        });
    }
}

struct Attention {
    norm: Norm,
    query_key_value: Projection,
    query_key_norms: Option<[Norm; 2]>,
    output: Projection,
    heads: Heads,
}

impl Attention {
    fn load(loader: &Loader, config: &Config, block: &str) -> Result<Self> {
        let (heads, parent) = (config.heads, format!("{block}.self_attn"));
        let (queries, keys) = (heads.query_width(), heads.key_width());
        let parts = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        let head_norm = |name| loader.norm(&format!("{parent}.{name}"), heads.dim);
        Ok(Self {
            norm: loader.norm(&format!("{block}.input_layernorm"), config.hidden)?,
            query_key_value: loader.projection(&parent, &parts, config.hidden, config.qkv_bias)?,
            query_key_norms: if config.query_key_norm {
                Some([head_norm("q_norm")?, head_norm("k_norm")?])
            } else {
                None
            },
            output: loader.projection(
                &parent,
                &[("o_proj", config.hidden)],
                queries,
                config.output_bias,
            )?,
            heads,
        })
    }

    fn forward<'a>(
        &self,
        host: &Host,
        batch: Batch,
        hidden: &[f32],
        cache: &mut Cache,
        scratch: &'a mut Scratch,
    ) -> Result<&'a [f32]> {
        let heads = self.heads;
        let normed = self.norm.forward(host, hidden, &mut scratch.narrow);
        let rows = self.query_key_value.forward(host, normed, &mut scratch.projected)?;
        host.for_each_row(rows, heads.row_width(), |index, row| {
            self.rotate(host, row, &batch.angles[index * heads.dim..][..heads.dim]);
        });
        cache.store(host, rows, batch.start);

        let rows = &rows[batch.skip * heads.row_width()..];
        if rows.is_empty() {
            return Ok(&[]);
        }
        let mixed = scratch.mixed.first(rows.len() / heads.row_width() * heads.query_width());
        attend(host, cache, rows, batch.start + batch.skip, &mut scratch.attention, mixed);
        Ok(self.output.forward(host, mixed, &mut scratch.narrow)?)
    }

    /// Gives one token's queries and keys their position.
    fn rotate(&self, host: &Host, row: &mut [f32], angles: &[f32]) {
        let row = &mut row[..self.heads.query_width() + self.heads.key_width()];
        if let Some([query_norm, key_norm]) = &self.query_key_norms {
            let (queries, keys) = row.split_at_mut(self.heads.query_width());
            query_norm.in_place(host, queries);
            key_norm.in_place(host, keys);
        }
        vector::rotate(host.arch, row, angles);
    }
}

struct Mlp {
    norm: Norm,
    gate_up: Projection,
    down: Projection,
    width: usize,
}

impl Mlp {
    fn load(loader: &Loader, config: &Config, block: &str) -> Result<Self> {
        let (width, parent) = (config.intermediate, format!("{block}.mlp"));
        let parts = [("gate_proj", width), ("up_proj", width)];
        Ok(Self {
            norm: loader.norm(&format!("{block}.post_attention_layernorm"), config.hidden)?,
            gate_up: loader.projection(&parent, &parts, config.hidden, config.mlp_bias)?,
            down: loader.projection(
                &parent,
                &[("down_proj", config.hidden)],
                width,
                config.mlp_bias,
            )?,
            width,
        })
    }

    fn forward<'a>(
        &self,
        host: &Host,
        hidden: &[f32],
        scratch: &'a mut Scratch,
    ) -> Result<&'a [f32]> {
        let normed = self.norm.forward(host, hidden, &mut scratch.narrow);
        let gate_up = self.gate_up.forward(host, normed, &mut scratch.projected)?;
        let mixed = scratch.mixed.first(gate_up.len() / 2);
        host.for_each_row(mixed, self.width, |index, row| {
            let (gate, up) =
                gate_up[index * 2 * self.width..][..2 * self.width].split_at(self.width);
            vector::swiglu(host.arch, row, gate, up);
        });
        Ok(self.down.forward(host, mixed, &mut scratch.narrow)?)
    }
}
