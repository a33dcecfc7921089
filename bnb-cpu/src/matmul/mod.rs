//! Matrix products that read the weight in its stored layout and rearrange the activations.
//!
//! A few rows stream the weight once and decode it in registers ([`streaming`]). More rows decode
//! a small panel of it and reuse that from the cache ([`tiled`]). Either runs in `f32` ([`float`])
//! or, for [`Precision::Fast`], in 16-bit integers ([`integer`]), as does [`int8`]. Threads share out the outputs,
//! so no sum depends on their number.

mod float;
mod int8;
mod integer;
mod scratch;
mod streaming;
mod tiled;
mod transposed;

use bnb_core::ops::{Matmul, MatmulShape, Stored};
use bnb_core::{Floats, FloatsMut, Precision, Result, View, ViewMut};

use crate::backend::Kernels;
use crate::output::Tile;
use crate::simd::{LANES, Simd, load_padded, store_clipped, with_floats};
use crate::source::{AnySource, RUN, with_source};

/// Rows of activations that are rearranged together, which bounds the workspace.
const BATCH_ROWS: usize = 256;

pub fn workspace_bytes(shape: MatmulShape) -> usize {
    let rows = shape.rows.min(BATCH_ROWS).next_multiple_of(LANES);
    rows.saturating_mul(shape.in_features.saturating_add(RUN)).saturating_mul(size_of::<f32>())
}

/// What a driver does with finished sums.
trait Finish<S: Simd>: Sync {
    fn shape(&self) -> MatmulShape;

    /// Stores a vector of sums for each of the tile's rows from `top` on, from its column `column` on.
    fn finish(&self, s: S, tile: &mut Tile<'_>, top: usize, column: usize, sums: &mut [S::F32]);
}

/// At most [`BATCH_ROWS`] rows of a forward product.
struct Batch<'a> {
    shape: MatmulShape,
    input: Floats<'a>,
    bias: Option<Floats<'a>>,
}

impl<S: Simd> Finish<S> for Batch<'_> {
    fn shape(&self) -> MatmulShape {
        self.shape
    }

    #[inline(always)]
    fn finish(&self, s: S, tile: &mut Tile<'_>, top: usize, column: usize, sums: &mut [S::F32]) {
        let left = tile.columns.start + column;
        let bias = match self.bias {
            Some(bias) => with_floats!(Floats, bias, |bias| load_padded(s, &bias[left..])),
            None => s.splat(0.0),
        };
        for (row, &sums) in (top..).zip(&*sums) {
            with_floats!(FloatsMut, tile.floats(row), |output| store_clipped(
                s,
                &mut output[column..],
                s.add(sums, bias)
            ));
        }
    }
}

impl<S: Simd> Kernels<'_, S> {
    pub fn matmul(&self, mut op: Matmul<'_>, workspace: &mut [f32]) -> Result<()> {
        if op.output.is_empty() {
            return Ok(());
        }
        let MatmulShape { rows, out_features, in_features } = op.shape;
        let bias = op.bias.map(View::floats).transpose()?;
        for first in (0..rows).step_by(BATCH_ROWS) {
            let end = rows.min(first + BATCH_ROWS);
            let input = op.input.slice(first * in_features..end * in_features)?.floats()?;
            let output = op.output.reborrow().slice(first * out_features..end * out_features)?;
            let batch = Batch { shape: MatmulShape { rows: end - first, ..op.shape }, input, bias };
            self.matmul_batch(&batch, op.weight, op.precision, output, workspace)?;
        }
        Ok(())
    }

    fn matmul_batch(
        &self,
        batch: &Batch<'_>,
        weight: Stored<'_>,
        precision: Precision,
        output: ViewMut<'_>,
        workspace: &mut [f32],
    ) -> Result<()> {
        let (s, MatmulShape { rows, in_features, .. }) = (self.simd, batch.shape);
        let weight = AnySource::new(s, weight)?;
        let few_rows = rows <= streaming::max_rows::<S>() && in_features > 0;
        if precision == Precision::Fast
            && (few_rows || S::INTEGER_TILES)
            && let AnySource::FourBit(source) = weight
            && let Some(weight) = integer::Weight::new(s, source.tensor, in_features)
        {
            if few_rows {
                if let Some(kernel) = integer::Streaming::prepare(s, &weight, batch, workspace) {
                    return self.stream("i16", batch, &kernel, output);
                }
            } else if let Some(kernel) = integer::Tiled::prepare(self, &weight, batch, workspace) {
                return self.tile("i16", batch, &kernel, output);
            }
        }
        if few_rows && in_features.is_multiple_of(RUN) {
            with_source!(weight, |source| {
                self.stream(
                    "f32",
                    batch,
                    &float::Streaming::prepare(s, source, batch, workspace),
                    output,
                )
            })
        } else {
            self.tile("f32", batch, &float::Tiled::prepare(self, weight, batch, workspace), output)
        }
    }
}
