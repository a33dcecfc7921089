//! Causal grouped attention over the cache, with a running softmax (Dao et al., 2022).
//!
//! A query is one head of one token. The queries that share a key head are tiled together, so that
//! each page is read once for all of them. When they make only one tile, as in decoding, the
//! context is split into spans as well. Neither split depends on the number of threads.

use std::ops::Range;

use pulp::Arch;

use super::cache::{Cache, PAGE};
use super::config::Heads;
use crate::kernels::matmul::{self, Product, Strided};
use crate::kernels::{Buffer, Host, LINE, vector};

const TILE_QUERIES: usize = 24;
const MIN_SPAN_PAGES: usize = 2;
const MAX_SPANS: usize = 16;

/// Writes the attention of each token in `rows` to `output`. The first stands at `start`, and
/// `cache` already holds the keys and values of all.
pub fn attend(
    host: &Host,
    cache: &Cache,
    rows: &[f32],
    start: usize,
    scratch: &mut Buffer,
    output: &mut [f32],
) {
    let plan = Plan::new(cache, rows, start);
    let heads = plan.heads;
    let scratch = scratch.first(heads.shared * plan.tiles * plan.spans * plan.task_len());
    // Later tokens see more, and the longest tasks should start first.
    let tasks = scratch.chunks_exact_mut(plan.task_len()).enumerate().rev();
    host.for_each(tasks, |(task, scratch)| plan.run(host.arch, task, scratch));
    host.for_each_row(output, heads.query_width(), |token, output| {
        for (head, output) in output.chunks_exact_mut(heads.dim).enumerate() {
            plan.merge(host.arch, scratch, token, head, output);
        }
    });
}

/// How the work divides into tasks: by tile, then key head, then span.
struct Plan<'a> {
    cache: &'a Cache,
    heads: Heads,
    rows: &'a [f32],
    start: usize,
    /// Queries per key head.
    queries: usize,
    tile_queries: usize,
    tiles: usize,
    spans: usize,
    /// A head's width, padded to whole vectors.
    width: usize,
}

impl<'a> Plan<'a> {
    fn new(cache: &'a Cache, rows: &'a [f32], start: usize) -> Self {
        let heads = cache.heads();
        let queries = rows.len() / heads.row_width() * heads.group();
        let mut plan = Self {
            cache,
            heads,
            rows,
            start,
            queries,
            tile_queries: queries.min(TILE_QUERIES),
            tiles: queries.div_ceil(TILE_QUERIES),
            spans: 1,
            width: heads.dim.next_multiple_of(LINE),
        };
        if plan.tiles == 1 {
            let pages = pages_of(&plan.visible_to_any(&(0..queries)));
            plan.spans = (pages.len() / MIN_SPAN_PAGES).clamp(1, MAX_SPANS);
        }
        plan
    }

    fn visible(&self, query: usize) -> Range<usize> {
        self.cache.visible(self.start + query / self.heads.group())
    }

    fn visible_to_any(&self, queries: &Range<usize>) -> Range<usize> {
        self.visible(queries.start).start..self.visible(queries.end - 1).end
    }

    /// A task leaves one [`Partial`] per query, and after them keeps its queries and scores.
    fn task_len(&self) -> usize {
        self.tile_queries * (self.partial_len() + self.width + PAGE)
    }

    fn partial_len(&self) -> usize {
        self.width + LINE
    }

    fn run(&self, arch: Arch, task: usize, scratch: &mut [f32]) {
        let (tile, head) =
            (task / self.spans / self.heads.shared, task / self.spans % self.heads.shared);
        let queries = tile * TILE_QUERIES..self.queries.min((tile + 1) * TILE_QUERIES);
        let (partials, scratch) = scratch.split_at_mut(queries.len() * self.partial_len());
        let (scores, gathered) = scratch.split_at_mut(queries.len() * PAGE);
        self.gather(head, queries.clone(), gathered);
        partials.chunks_exact_mut(self.partial_len()).for_each(Partial::clear);

        let visible = self.visible_to_any(&queries);
        let pages = pages_of(&visible);
        let boundary = |span: usize| pages.start + pages.len() * span / self.spans;
        for page in boundary(task % self.spans)..boundary(task % self.spans + 1) {
            let (keys, values) = self.cache.page(head, page);
            let filled = PAGE.min(visible.end - page * PAGE);
            let left = Strided { values: gathered, stride: self.width };
            let columns = filled.next_multiple_of(LINE);
            scores.fill(0.0);
            let product = Product { left, right: keys, depth: self.heads.dim, columns };
            matmul::accumulate(arch, scores, PAGE, product);

            let rows =
                scores.chunks_exact_mut(PAGE).zip(partials.chunks_exact_mut(self.partial_len()));
            for ((scores, partial), query) in rows.zip(queries.clone()) {
                let visible = self.visible(query);
                let slot = |position: usize| position.saturating_sub(page * PAGE).min(columns);
                weigh(
                    arch,
                    &mut scores[..columns],
                    slot(visible.start)..slot(visible.end),
                    partial,
                );
            }

            let left = Strided { values: scores, stride: PAGE };
            let product = Product { left, right: values, depth: filled, columns: self.width };
            matmul::accumulate(arch, partials, self.partial_len(), product);
        }
    }

    /// Copies queries side by side, with the scale of the scores applied.
    fn gather(&self, head: usize, queries: Range<usize>, gathered: &mut [f32]) {
        let (group, dim) = (self.heads.group(), self.heads.dim);
        let scale = (dim as f32).sqrt().recip();
        for (query, gathered) in queries.zip(gathered.chunks_exact_mut(self.width)) {
            let row = &self.rows[query / group * self.heads.row_width()..];
            let source = &row[(head * group + query % group) * dim..][..dim];
            for (gathered, source) in gathered.iter_mut().zip(source) {
                *gathered = source * scale;
            }
        }
    }

    /// Joins the spans of one query, in order.
    fn merge(&self, arch: Arch, scratch: &[f32], token: usize, head: usize, output: &mut [f32]) {
        let group = self.heads.group();
        let query = token * group + head % group;
        let first_task = (query / TILE_QUERIES * self.heads.shared + head / group) * self.spans;
        let partials = (first_task..first_task + self.spans).map(|task| {
            let start = task * self.task_len() + query % TILE_QUERIES * self.partial_len();
            Partial::read(&scratch[start..][..self.partial_len()])
        });
        let max = partials.clone().map(|partial| partial.max).fold(f32::NEG_INFINITY, f32::max);
        let total: f32 = partials.clone().map(|part| part.total * (part.max - max).exp()).sum();
        output.fill(0.0);
        for partial in partials {
            vector::add_scaled(arch, output, partial.sums, (partial.max - max).exp() / total);
        }
    }
}

fn pages_of(positions: &Range<usize>) -> Range<usize> {
    positions.start / PAGE..positions.end.div_ceil(PAGE)
}

/// One query's softmax so far, stored as its `sums`, then `max` and `total`.
struct Partial<'a> {
    /// The values, weighted by `e^(score - max)`.
    sums: &'a [f32],
    max: f32,
    /// The sum of those weights.
    total: f32,
}

impl<'a> Partial<'a> {
    fn read(stored: &'a [f32]) -> Self {
        let [sums @ .., max, total] = stored else { unreachable!("a partial is padded by a line") };
        Self { sums, max: *max, total: *total }
    }

    #[inline(always)]
    fn fields(stored: &mut [f32]) -> (&mut [f32], &mut f32, &mut f32) {
        let (sums, line) = stored.split_at_mut(stored.len() - LINE);
        let [.., max, total] = line else { unreachable!("a line holds more than two floats") };
        (sums, max, total)
    }

    fn clear(stored: &mut [f32]) {
        stored.fill(0.0);
        *Self::fields(stored).1 = f32::NEG_INFINITY;
    }
}

vectorized! {
    /// Turns a page of scores into weights, and rescales `partial` if one is the greatest so far.
    fn weigh<'a, S>(simd, scores: &'a mut [f32], visible: Range<usize>, partial: &'a mut [f32]) {
        if visible.is_empty() {
            return scores.fill(0.0);
        }
        if visible.len() < scores.len() {
            scores[..visible.start].fill(f32::NEG_INFINITY);
            scores[visible.end..].fill(f32::NEG_INFINITY);
        }
        let (sums, max, total) = Partial::fields(partial);
        let page_max = vector::max_with(simd, scores);
        if page_max > *max {
            let shrink = (*max - page_max).exp();
            for sum in sums {
                *sum *= shrink;
            }
            *total *= shrink;
            *max = page_max;
        }
        *total += vector::exponentiate_with(simd, scores, *max);
    }
}

#[cfg(test)]
mod tests {
    use bnb::{Device, Precision};

    use super::*;
    use crate::kernels::instruction_sets;

    /// The definition, in f64, for the token at `position`.
    fn plain(cache: &Cache, rows: &[f32], position: usize) -> Vec<f64> {
        let heads = cache.heads();
        let head_at = |token: usize, head: usize| {
            let start = token * heads.row_width() + head * heads.dim;
            rows[start..][..heads.dim].iter().map(|&x| f64::from(x))
        };
        let mut output = vec![0.0; heads.query_width()];
        for (head, output) in output.chunks_mut(heads.dim).enumerate() {
            let key_head = heads.queries + head / heads.group();
            let mut total = 0.0;
            for other in cache.visible(position) {
                let terms = head_at(position, head).zip(head_at(other, key_head));
                let weight =
                    (terms.map(|(q, k)| q * k).sum::<f64>() / (heads.dim as f64).sqrt()).exp();
                total += weight;
                for (sum, value) in output.iter_mut().zip(head_at(other, key_head + heads.shared)) {
                    *sum += weight * value;
                }
            }
            output.iter_mut().for_each(|sum| *sum /= total);
        }
        output
    }

    #[test]
    fn tiles_spans_and_rings_match_the_definition() {
        let batches = [70, 1, 70, 57, 2, 70, 70, 1, 3, 70, 70, 1];
        let len: usize = batches.iter().sum();
        let mut host = Host::new(&Device::cpu(), Precision::Strict);
        for (queries, shared, dim, window) in
            [(6, 2, 64, None), (1, 1, 10, Some(1)), (7, 1, 24, Some(65)), (2, 2, 80, Some(270))]
        {
            let heads = Heads { queries, shared, dim };
            let width = heads.row_width();
            let rows: Vec<f32> =
                (0..len * width).map(|i| 2.0 * ((i * i % 9973) as f32).sin()).collect();
            let mut cache = Cache::new(heads, window, len, 70).unwrap();
            let expected: Vec<f64> =
                (0..len).flat_map(|token| plain(&cache, &rows, token)).collect();
            for arch in instruction_sets() {
                host.arch = arch;
                cache.clear();
                let (mut actual, mut scratch, mut start) = (Vec::new(), Buffer::default(), 0);
                for batch in batches {
                    let rows = &rows[start * width..][..batch * width];
                    let mut output = vec![f32::NAN; batch * heads.query_width()];
                    cache.store(&host, rows, start);
                    attend(&host, &cache, rows, start, &mut scratch, &mut output);
                    actual.extend(output);
                    start += batch;
                }
                for (&actual, expected) in actual.iter().zip(&expected) {
                    assert!((f64::from(actual) - expected).abs() < 2e-5, "{arch:?}, {window:?}");
                }
            }
        }
    }
}
