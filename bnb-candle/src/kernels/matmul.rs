//! The small register-tiled product behind attention, LoRA and their gradients.

use pulp::{Scalar, Simd};

/// A row-major matrix whose rows start `stride` floats apart.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

impl Strided<'_> {
    /// The part below and to the right of an element, that element included.
    #[inline(always)]
    pub fn starting_at(self, row: usize, column: usize) -> Self {
        Self { values: &self.values[row * self.stride + column..], ..self }
    }
}

/// `left` (`depth` columns) times `right` (`depth` rows, `columns` columns).
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: Strided<'a>,
    pub right: Strided<'a>,
    pub depth: usize,
    /// Columns beyond the last whole vector are slow.
    pub columns: usize,
}

const TILE_ROWS: usize = 6;

vectorized! {
    /// Adds `product` to the first columns of each `stride`-float row of `sums`. The last row may
    /// end after those columns.
    pub fn accumulate<'a, S>(simd, sums: &'a mut [f32], stride: usize, product: Product<'a>) {
        strips::<S, false>(simd, sums, stride, product);
    }
}

vectorized! {
    /// [`accumulate`] for a `left` that is stored with a row for each step of the depth.
    pub fn accumulate_transposed<'a, S>(
        simd, sums: &'a mut [f32], stride: usize, product: Product<'a>,
    ) {
        strips::<S, true>(simd, sums, stride, product);
    }
}

#[inline(always)]
fn strips<S: Simd, const TRANSPOSED: bool>(
    simd: S,
    sums: &mut [f32],
    stride: usize,
    product: Product,
) {
    let row_step = if TRANSPOSED { 1 } else { product.left.stride };
    for (index, sums) in sums.chunks_mut(TILE_ROWS * stride).enumerate() {
        let values = &product.left.values[index * TILE_ROWS * row_step..];
        let product = Product { left: Strided { values, ..product.left }, ..product };
        match sums.len().div_ceil(stride) {
            1 => strip::<S, TRANSPOSED, 1>(simd, sums, stride, product),
            2 => strip::<S, TRANSPOSED, 2>(simd, sums, stride, product),
            3 => strip::<S, TRANSPOSED, 3>(simd, sums, stride, product),
            4 => strip::<S, TRANSPOSED, 4>(simd, sums, stride, product),
            5 => strip::<S, TRANSPOSED, 5>(simd, sums, stride, product),
            _ => strip::<S, TRANSPOSED, TILE_ROWS>(simd, sums, stride, product),
        }
    }
}

/// Covers `ROWS` rows with the widest tiles whose sums stay in registers.
#[inline(always)]
fn strip<S: Simd, const TRANSPOSED: bool, const ROWS: usize>(
    simd: S,
    sums: &mut [f32],
    stride: usize,
    product: Product,
) {
    let mut column = 0;
    while column < product.columns {
        let vectors = (product.columns - column) / S::F32_LANES;
        column += if vectors >= 4 && const { (ROWS + 1) * 4 <= S::REGISTER_COUNT } {
            tile::<S, TRANSPOSED, ROWS, 4>(simd, sums, stride, product, column)
        } else if vectors >= 2 {
            tile::<S, TRANSPOSED, ROWS, 2>(simd, sums, stride, product, column)
        } else if vectors == 1 {
            tile::<S, TRANSPOSED, ROWS, 1>(simd, sums, stride, product, column)
        } else {
            tile::<Scalar, TRANSPOSED, ROWS, 1>(Scalar, sums, stride, product, column)
        };
    }
}

/// Computes the tile that starts at `column` and returns its width.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
fn tile<S: Simd, const TRANSPOSED: bool, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [f32],
    stride: usize,
    Product { left, right, depth, .. }: Product,
    column: usize,
) -> usize {
    let width = VECTORS * S::F32_LANES;
    let mut tile = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    let mut lefts: [&[f32]; ROWS] = [&[]; ROWS];
    if !TRANSPOSED {
        for row in 0..ROWS {
            lefts[row] = &left.values[row * left.stride..][..depth];
        }
    }
    for k in 0..depth {
        let rights = S::as_simd_f32s(&right.values[k * right.stride + column..][..width]).0;
        let step = if TRANSPOSED { &left.values[k * left.stride..][..ROWS] } else { &[] };
        for row in 0..ROWS {
            let factor = simd.splat_f32s(if TRANSPOSED { step[row] } else { lefts[row][k] });
            for vector in 0..VECTORS {
                tile[row][vector] = simd.mul_add_e_f32s(factor, rights[vector], tile[row][vector]);
            }
        }
    }
    for row in 0..ROWS {
        let sums = S::as_mut_simd_f32s(&mut sums[row * stride + column..][..width]).0;
        for vector in 0..VECTORS {
            sums[vector] = simd.add_f32s(sums[vector], tile[row][vector]);
        }
    }
    width
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::{LINE, instruction_sets};

    #[test]
    fn every_tile_shape_is_exact_on_small_integers() {
        let (depth, columns, stride) = (7, 7 * LINE + 3, 8 * LINE);
        let left: Vec<f32> = (0..13 * 9).map(|i| (i * 5 % 11 - 5) as f32).collect();
        let right: Vec<f32> = (0..depth * stride).map(|i| (i * 3 % 13) as f32).collect();
        let by_column: Vec<f32> = (0..depth * 13).map(|i| left[i % 13 * 9 + i / 13]).collect();
        let product = Product {
            left: Strided { values: &left, stride: 9 },
            right: Strided { values: &right, stride },
            depth,
            columns,
        };
        for (arch, rows) in
            instruction_sets().into_iter().flat_map(|a| (1..=13).map(move |r| (a, r)))
        {
            let mut sums = vec![1.0; rows * stride];
            let mut same = sums.clone();
            accumulate(arch, &mut sums, stride, product);
            let left_by_column = Strided { values: &by_column, stride: 13 };
            accumulate_transposed(
                arch,
                &mut same,
                stride,
                Product { left: left_by_column, ..product },
            );
            assert_eq!(sums, same);
            for (index, &sum) in sums.iter().enumerate() {
                let (row, column) = (index / stride, index % stride);
                let terms = (0..depth).map(|k| left[row * 9 + k] * right[k * stride + column]);
                assert_eq!(sum, 1.0 + if column < columns { terms.sum() } else { 0.0 });
            }
        }
    }
}
