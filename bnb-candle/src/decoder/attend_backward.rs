//! The gradient of causal grouped attention over a whole sequence.
//!
//! Each query head is a task, which computes the probabilities again for a tile of tokens at a
//! time. The heads of a group then add up their shares of the key and value gradients in order, so
//! the number of threads changes no bit.

use std::ops::Range;

use pulp::Arch;

use super::cache::visible;
use super::config::Heads;
use crate::kernels::matmul::{self, Product, Strided};
use crate::kernels::{Buffer, Host, LINE, gradient, vector};

const TILE_TOKENS: usize = 48;

/// A sequence that has passed through attention.
pub struct Attended<'a> {
    pub heads: Heads,
    pub window: Option<usize>,
    /// Each token's queries, keys and values, after the rotation.
    pub rows: &'a [f32],
    pub grad_output: &'a [f32],
}

impl Attended<'_> {
    /// Writes the gradient of the rows.
    pub fn backward(&self, host: &Host, scratch: &mut Buffer, grad_rows: &mut [f32]) {
        let (heads, head_len) = (self.heads, self.head_len());
        let (packed_len, task_len) = (3 * head_len, 3 * head_len + 2 * TILE_TOKENS * self.stride());
        let scratch = scratch.first(heads.shared * packed_len + heads.queries * task_len);
        let (packed, tasks) = scratch.split_at_mut(heads.shared * packed_len);
        host.for_each(packed.chunks_exact_mut(packed_len).enumerate(), |(head, packed)| {
            self.pack(head, packed);
        });
        host.for_each(tasks.chunks_exact_mut(task_len).enumerate(), |(head, task)| {
            let packed = &packed[head / heads.group() * packed_len..][..packed_len];
            self.run(host.arch, head, packed, task);
        });
        host.for_each_row(grad_rows, heads.row_width(), |token, row| {
            row.fill(0.0);
            for (head, task) in tasks.chunks_exact(task_len).enumerate() {
                let key = heads.query_width() + head / heads.group() * heads.dim;
                for (part, column) in
                    [head * heads.dim, key, key + heads.key_width()].into_iter().enumerate()
                {
                    let share = &task[part * head_len + token * heads.dim..][..heads.dim];
                    vector::add_scaled(host.arch, &mut row[column..], share, 1.0);
                }
            }
        });
    }

    fn tokens(&self) -> usize {
        self.rows.len() / self.heads.row_width()
    }

    /// Room for a float per token. An odd number of lines spreads such rows over the cache's sets.
    fn stride(&self) -> usize {
        (self.tokens().div_ceil(LINE) | 1) * LINE
    }

    /// Room for one head of every token.
    fn head_len(&self) -> usize {
        self.heads.dim * self.stride()
    }

    /// Copies one head's keys, a row per token, then its keys and its values, a column per token.
    fn pack(&self, head: usize, packed: &mut [f32]) {
        let (heads, stride) = (self.heads, self.stride());
        packed.fill(0.0);
        let (keys, columns) = packed.split_at_mut(self.head_len());
        for (token, row) in self.rows.chunks_exact(heads.row_width()).enumerate() {
            let row = &row[heads.query_width() + head * heads.dim..];
            let (key, value) = (&row[..heads.dim], &row[heads.key_width()..][..heads.dim]);
            keys[token * heads.dim..][..heads.dim].copy_from_slice(key);
            for (column, &element) in columns.chunks_exact_mut(stride).zip(key.iter().chain(value))
            {
                column[token] = element;
            }
        }
    }

    /// Leaves one query head's gradients of queries, keys and values at the start of `task`.
    fn run(&self, arch: Arch, head: usize, packed: &[f32], task: &mut [f32]) {
        let (dim, stride, head_len) = (self.heads.dim, self.stride(), self.head_len());
        let (gradients, tiles) = task.split_at_mut(3 * head_len);
        gradients.fill(0.0);
        let (grad_queries, gradients) = gradients.split_at_mut(head_len);
        let (grad_keys, grad_values) = gradients.split_at_mut(head_len);
        for first in (0..self.tokens()).step_by(TILE_TOKENS) {
            let tile = first..self.tokens().min(first + TILE_TOKENS);
            let seen = visible(self.window, first).start / LINE * LINE..tile.end;
            let of_tile =
                |values, stride| Strided { values, stride }.starting_at(first, head * dim);
            let queries = of_tile(self.rows, self.heads.row_width());
            let grad_output = of_tile(self.grad_output, self.heads.query_width());

            let tiles = &mut tiles[..2 * tile.len() * stride];
            let (weights, grad_scores) = tiles.split_at_mut(tile.len() * stride);
            let columns = seen.len().next_multiple_of(LINE);
            for (sums, left, part) in
                [(&mut *weights, queries, 1), (&mut *grad_scores, grad_output, 2)]
            {
                sums.chunks_exact_mut(stride).for_each(|row| row[..columns].fill(0.0));
                let right = Strided { values: &packed[part * head_len + seen.start..], stride };
                matmul::accumulate(
                    arch,
                    sums,
                    stride,
                    Product { left, right, depth: dim, columns },
                );
            }
            self.softmax(arch, &tile, &seen, weights, grad_scores);

            let weights = Strided { values: weights, stride };
            let grad_scores = Strided { values: grad_scores, stride };
            let keys = Strided { values: &packed[seen.start * dim..], stride: dim };
            let product =
                Product { left: grad_scores, right: keys, depth: seen.len(), columns: dim };
            matmul::accumulate(arch, &mut grad_queries[first * dim..tile.end * dim], dim, product);
            for (sums, left, right) in
                [(&mut *grad_keys, grad_scores, queries), (&mut *grad_values, weights, grad_output)]
            {
                let sums = &mut sums[seen.start * dim..seen.end * dim];
                let product = Product { left, right, depth: tile.len(), columns: dim };
                matmul::accumulate_transposed(arch, sums, dim, product);
            }
        }
    }

    /// Masks the `tile`'s scores of the positions `seen`, and takes the gradient through the softmax.
    fn softmax(
        &self,
        arch: Arch,
        tile: &Range<usize>,
        seen: &Range<usize>,
        scores: &mut [f32],
        gradients: &mut [f32],
    ) {
        let (stride, columns) = (self.stride(), seen.len().next_multiple_of(LINE));
        let scale = (self.heads.dim as f32).sqrt().recip();
        let rows = scores.chunks_exact_mut(stride).zip(gradients.chunks_exact_mut(stride));
        for ((scores, gradients), token) in rows.zip(tile.clone()) {
            let (scores, visible) = (&mut scores[..columns], visible(self.window, token));
            scores[..visible.start - seen.start].fill(f32::NEG_INFINITY);
            scores[visible.end - seen.start..].fill(f32::NEG_INFINITY);
            gradient::softmax(arch, scores, &mut gradients[..columns], scale);
        }
    }
}
