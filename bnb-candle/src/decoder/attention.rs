//! The attention half of a block.

use super::attend::attend;
use super::attend_backward::Attended;
use super::block::{Batch, Scratch, Tape};
use super::cache::Cache;
use super::config::{Config, Heads};
use super::loader::Loader;
use super::norm::Norm;
use super::projection::Projection;
use crate::Result;
use crate::kernels::{Host, vector};

pub struct Attention {
    norm: Norm,
    query_key_value: Projection,
    query_key_norms: Option<[Norm; 2]>,
    output: Projection,
    heads: Heads,
}

impl Attention {
    pub fn load(loader: &Loader, config: &Config, block: &str) -> Result<Self> {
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

    pub fn projections(&self) -> [&Projection; 2] {
        [&self.query_key_value, &self.output]
    }

    pub fn projections_mut(&mut self) -> [&mut Projection; 2] {
        [&mut self.query_key_value, &mut self.output]
    }

    /// What to add to the rows of `hidden` after the first `batch.skip`.
    pub fn forward<'a>(
        &self,
        host: &Host,
        batch: Batch,
        hidden: &[f32],
        cache: &mut Cache,
        scratch: &'a mut Scratch,
        tape: Option<&mut Tape>,
    ) -> Result<&'a [f32]> {
        let heads = self.heads;
        let Scratch { narrow, projected, mixed, attention, projection, .. } = scratch;
        let normed = self.norm.forward(host, hidden, narrow);
        let rows = self.query_key_value.forward(host, normed, projected, projection)?;
        let mixed = match tape {
            Some(tape) => {
                host.copy(hidden, &mut tape.attention_input);
                host.copy(rows, &mut tape.query_key_value);
                &mut tape.attended
            }
            None => mixed,
        };
        self.rotate(host, rows, batch.angles);
        cache.store(host, rows, batch.start);

        let rows = &rows[batch.skip * heads.row_width()..];
        if rows.is_empty() {
            return Ok(&[]);
        }
        let mixed = mixed.first(rows.len() / heads.row_width() * heads.query_width());
        attend(host, cache, rows, batch.start + batch.skip, attention, mixed);
        Ok(self.output.forward(host, mixed, narrow, projection)?)
    }

    /// Takes `gradient` from after this half to before it, for the whole sequence on `tape`.
    pub fn backward(
        &mut self,
        host: &Host,
        angles: &[f32],
        window: Option<usize>,
        tape: &Tape,
        gradient: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let heads = self.heads;
        let Scratch { narrow, projected, mixed, attention, projection, gradient: spare } = scratch;
        let tokens = angles.len() / heads.dim;
        let input = &tape.attention_input[..gradient.len()];
        let unrotated = &tape.query_key_value[..tokens * heads.row_width()];
        let attended = &tape.attended[..tokens * heads.query_width()];

        let grad_output = self.output.backward(host, attended, gradient, mixed, projection)?;
        let rows = host.copy(unrotated, projected);
        self.rotate(host, rows, angles);
        let grad_rows = spare.first(rows.len());
        Attended { heads, window, rows, grad_output }.backward(host, attention, grad_rows);
        self.rotate_backward(host, unrotated, grad_rows, angles);

        let normed = self.norm.forward(host, input, narrow);
        let grad_normed =
            self.query_key_value.backward(host, normed, grad_rows, mixed, projection)?;
        self.norm.add_backward(host, input, grad_normed, gradient);
        Ok(())
    }

    /// Gives each token's queries and keys their position.
    fn rotate(&self, host: &Host, rows: &mut [f32], angles: &[f32]) {
        let heads = self.heads;
        host.for_each_row(rows, heads.row_width(), |index, row| {
            let row = &mut row[..heads.query_width() + heads.key_width()];
            if let Some([query_norm, key_norm]) = &self.query_key_norms {
                let (queries, keys) = row.split_at_mut(heads.query_width());
                query_norm.in_place(host, queries);
                key_norm.in_place(host, keys);
            }
            vector::rotate(host.arch, row, &angles[index * heads.dim..][..heads.dim], 1.0);
        });
    }

    fn rotate_backward(&self, host: &Host, input: &[f32], gradient: &mut [f32], angles: &[f32]) {
        let heads = self.heads;
        host.for_each_row(gradient, heads.row_width(), |index, row| {
            let row = &mut row[..heads.query_width() + heads.key_width()];
            vector::rotate(host.arch, row, &angles[index * heads.dim..][..heads.dim], -1.0);
            if let Some([query_norm, key_norm]) = &self.query_key_norms {
                let input = &input[index * heads.row_width()..];
                let (queries, keys) = row.split_at_mut(heads.query_width());
                query_norm.backward_in_place(host, input, queries);
                key_norm.backward_in_place(host, &input[heads.query_width()..], keys);
            }
        });
    }
}
