//! Dot products of rows with rows: a matrix product whose result is too narrow to fill vectors.

use pulp::Simd;

use super::matmul::Strided;

const TILE_COLUMNS: usize = 4;

vectorized! {
    /// Writes the product of each row of `left` with each `depth`-float row of `right`. `output`
    /// has a row for each of the former and a column for each of the latter.
    pub fn write<'a, S>(
        simd, output: &'a mut [f32], left: Strided<'a>, right: &'a [f32], depth: usize,
    ) {
        let columns = right.len() / depth;
        let (rows, mut row) = (output.len() / columns, 0);
        while row < rows {
            let output = &mut output[row * columns..];
            let left = left.starting_at(row, 0);
            row += if rows - row >= 4 && const { S::REGISTER_COUNT >= 32 } {
                strip::<S, 4>(simd, output, left, right, depth)
            } else if rows - row >= 2 {
                strip::<S, 2>(simd, output, left, right, depth)
            } else {
                strip::<S, 1>(simd, output, left, right, depth)
            };
        }
    }
}

/// Writes `ROWS` rows and returns their number.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
fn strip<S: Simd, const ROWS: usize>(
    simd: S,
    output: &mut [f32],
    left: Strided,
    right: &[f32],
    depth: usize,
) -> usize {
    let (columns, vectors) = (right.len() / depth, depth / S::F32_LANES);
    let mut lefts: [&[S::f32s]; ROWS] = [&[]; ROWS];
    for row in 0..ROWS {
        lefts[row] = &S::as_simd_f32s(&left.values[row * left.stride..]).0[..vectors];
    }
    for first in (0..columns).step_by(TILE_COLUMNS) {
        // A tile that reaches past the last column repeats it.
        let column = |index: usize| (first + index).min(columns - 1);
        let mut rights: [&[S::f32s]; TILE_COLUMNS] = [&[]; TILE_COLUMNS];
        for index in 0..TILE_COLUMNS {
            rights[index] = &S::as_simd_f32s(&right[column(index) * depth..]).0[..vectors];
        }
        let mut tile = [[simd.splat_f32s(0.0); TILE_COLUMNS]; ROWS];
        for k in 0..vectors {
            for row in 0..ROWS {
                for index in 0..TILE_COLUMNS {
                    let sum = &mut tile[row][index];
                    *sum = simd.mul_add_e_f32s(lefts[row][k], rights[index][k], *sum);
                }
            }
        }
        for row in 0..ROWS {
            for index in 0..TILE_COLUMNS {
                let mut sum = simd.reduce_sum_f32s(tile[row][index]);
                for k in vectors * S::F32_LANES..depth {
                    sum += left.values[row * left.stride + k] * right[column(index) * depth + k];
                }
                output[row * columns + column(index)] = sum;
            }
        }
    }
    ROWS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::instruction_sets;

    #[test]
    fn ragged_shapes_are_exact_on_small_integers() {
        let (rows, columns, depth, stride) = (7, 5, 37, 41);
        let left: Vec<f32> = (0..rows * stride).map(|i| (i * 5 % 11) as f32 - 5.0).collect();
        let right: Vec<f32> = (0..columns * depth).map(|i| (i * 3 % 13) as f32).collect();
        for arch in instruction_sets() {
            let mut output = vec![f32::NAN; rows * columns];
            write(arch, &mut output, Strided { values: &left, stride }, &right, depth);
            for (index, &sum) in output.iter().enumerate() {
                let (row, column) = (index / columns, index % columns);
                let terms = (0..depth).map(|k| left[row * stride + k] * right[column * depth + k]);
                assert_eq!(sum, terms.sum::<f32>());
            }
        }
    }
}
