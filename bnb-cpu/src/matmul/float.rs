//! Inner loops in `f32`, for any format and shape.

use bnb_core::Floats;

use super::Batch;
use super::scratch::{PANEL_DEPTH, Panel};
use super::streaming::{Lookahead, ROWS, StreamingKernel};
use super::tiled::{PanelSums, RegisterTile, Step, TiledKernel};
use crate::backend::Kernels;
use crate::simd::{LANES, Line, Simd, load_padded, with_floats};
use crate::source::{AnySource, RUN, Source};

/// For rows that are whole runs.
pub struct Streaming<'a, W> {
    weight: W,
    input: &'a [[Line; 2]],
    runs: usize,
}

impl<'a, W> Streaming<'a, W> {
    pub fn prepare<S: Simd>(s: S, weight: W, batch: &Batch<'_>, workspace: &'a mut [f32]) -> Self {
        let input = &mut workspace[..batch.shape.rows * batch.shape.in_features];
        AnySource::Float(batch.input).decode(s, 0, input);
        Self { weight, input: bytemuck::cast_slice(input), runs: batch.shape.in_features / RUN }
    }

    /// `M` rows of activations from `input` on, times the weight rows at the runs `starts`.
    #[inline(always)]
    fn side_by_side<S: Simd, const M: usize, const R: usize>(
        &self,
        s: S,
        input: usize,
        starts: [usize; R],
    ) -> [[f32; R]; M]
    where
        W: Source<S>,
    {
        let Self { weight, runs, .. } = *self;
        let inputs: [_; M] = std::array::from_fn(|m| &self.input[(input + m) * runs..][..runs]);
        let first_row = weight.bytes().wrapping_add(starts[0] * W::RUN_BYTES);
        let mut ahead = Lookahead::<R>::new(first_row, runs * W::RUN_BYTES);
        let mut sums = [[[s.splat(0.0); 2]; R]; M];
        for run in 0..runs {
            ahead.advance(s, W::RUN_BYTES);
            for (r, start) in starts.into_iter().enumerate() {
                let w = weight.run(s, start + run);
                for (sums, input) in sums.iter_mut().zip(inputs) {
                    let ([low, high], x) = (sums[r], &input[run]);
                    sums[r] =
                        [s.mul_add(w[0], s.load(&x[0]), low), s.mul_add(w[1], s.load(&x[1]), high)];
                }
            }
        }
        let mut dots = [[0.0; R]; M];
        for (dot, &[low, high]) in dots.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *dot = s.sum(s.add(low, high));
        }
        dots
    }
}

impl<S: Simd, W: Source<S>> StreamingKernel<S> for Streaming<'_, W> {
    const PAIRS: bool = S::WIDE;

    #[inline(always)]
    fn dots<const M: usize>(
        &self,
        s: S,
        input: usize,
        first: usize,
        offsets: [usize; ROWS],
        _: &[f32],
    ) -> [[f32; ROWS]; M] {
        let starts = offsets.map(|offset| (first + offset) * self.runs);
        let mut dots = [[0.0; ROWS]; M];
        if S::WIDE {
            dots = self.side_by_side(s, input, starts);
        } else {
            // Decoding one row already takes most of the registers.
            for (r, start) in starts.into_iter().enumerate() {
                for (dots, [dot]) in
                    dots.iter_mut().zip(self.side_by_side::<S, M, 1>(s, input, [start]))
                {
                    dots[r] = dot;
                }
            }
        }
        dots
    }
}

pub struct Tiled<'a, S: Simd> {
    weight: AnySource<'a, S>,
    /// `depth` lines for each strip.
    strips: &'a [Line],
    depth: usize,
}

impl<'a, S: Simd> Tiled<'a, S> {
    pub fn prepare(
        kernels: &Kernels<'_, S>,
        weight: AnySource<'a, S>,
        batch: &Batch<'_>,
        workspace: &'a mut [f32],
    ) -> Self {
        let (s, depth) = (kernels.simd, batch.shape.in_features);
        let strips = &mut workspace.as_chunks_mut().0[..batch.shape.rows.div_ceil(LANES) * depth];
        kernels.executor.for_each(strips.chunks_mut(depth.max(1)).enumerate(), |(index, strip)| {
            with_floats!(Floats, batch.input, |input| s.enter(
                #[inline(always)]
                || {
                    let rows = input[index * LANES * depth..].chunks_exact(depth);
                    for (part, lines) in strip.chunks_mut(LANES).enumerate() {
                        let mut square = [s.splat(0.0); LANES];
                        for (vector, row) in square.iter_mut().zip(rows.clone()) {
                            *vector = load_padded(s, &row[part * LANES..]);
                        }
                        for (line, &vector) in lines.iter_mut().zip(&s.transpose(square)) {
                            s.store(line, vector);
                        }
                    }
                }
            ));
        });
        Self { weight, strips, depth }
    }
}

impl<S: Simd> TiledKernel<S> for Tiled<'_, S> {
    fn depth(&self, _: usize) -> usize {
        PANEL_DEPTH
    }

    #[inline(always)]
    fn step(&self, s: S, step: Step<'_>, panel: &mut Panel, sums: &mut PanelSums) {
        let (left, len) = (step.columns.start, step.columns.len());
        for (i, (row, values)) in step.rows.zip(panel.iter_mut()).enumerate() {
            self.weight.prefetch(s, step.next + i * self.depth, len);
            self.weight.decode(s, row * self.depth + left, &mut values[..len]);
        }
        FloatTile { panel, strips: &self.strips[left..], stride: self.depth, len }.sweep(
            s,
            step.strips,
            sums,
        );
    }
}

/// The first `len` columns of a panel, and strips that start `stride` lines apart.
pub struct FloatTile<'a> {
    pub panel: &'a Panel,
    pub strips: &'a [Line],
    pub stride: usize,
    pub len: usize,
}

impl<S: Simd> RegisterTile<S> for FloatTile<'_> {
    #[inline(always)]
    fn multiply<const R: usize, const V: usize, const N: usize>(
        &self,
        s: S,
        row: usize,
        strip: usize,
        sums: &mut [[Line; N]; R],
    ) {
        let (panel, len) = (&self.panel[row..][..R], self.len.min(PANEL_DEPTH));
        let strips: [_; V] =
            std::array::from_fn(|v| &self.strips[(strip + v) * self.stride..][..len]);
        let mut tile = [[s.splat(0.0); V]; R];
        for i in 0..len {
            let mut lines = [s.splat(0.0); V];
            for (line, strip) in lines.iter_mut().zip(strips) {
                *line = s.load(&strip[i]);
            }
            for (tile, values) in tile.iter_mut().zip(panel) {
                let value = s.splat(values[i]);
                for (sum, line) in tile.iter_mut().zip(lines) {
                    *sum = s.mul_add(value, line, *sum);
                }
            }
        }
        for (sums, tile) in sums.iter_mut().zip(tile) {
            for (line, sum) in sums[strip..][..V].iter_mut().zip(tile) {
                s.store(line, s.add(s.load(line), sum));
            }
        }
    }
}
