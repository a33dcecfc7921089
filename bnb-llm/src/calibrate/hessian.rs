//! A damped Gram matrix with its Cholesky factor.
//!
//! nalgebra factors and inverts the tiles on the diagonal, in f64. All else is products on the device.

use std::ops::Range;

use bnb::{Queue, Tensor};
use nalgebra::DMatrix;

use crate::Result;
use crate::matrix::{
    Input, add_product, assign, copy, median, pieces, product, rows_of, rows_of_mut,
};

/// A share of each diagonal entry that is added to it, since f32 errs in proportion to the entry.
const OWN_DAMPING: f32 = 1e-3;
/// The multiples of the damping that are tried in turn, until the matrix can be factored.
const DAMPING_BOOSTS: [f32; 3] = [1.0, 10.0, 100.0];

/// The Hessian `H` of a layer's squared error, which is `error * H * error^T` for a row of weights.
pub struct Hessian {
    /// `H`, with its damping, in the layer's own order.
    pub matrix: Tensor,
    /// What was added to the diagonal.
    pub damping: Vec<f32>,
    /// The indices, sorted by rising diagonal entry as far as blocks allow. Rounding takes the last first.
    pub order: Vec<usize>,
    /// `L`, where `L * L^T` is `H` in that order. What is above the tiles is unspecified.
    lower: Tensor,
    pub tiles: Vec<Tile>,
}

/// A square on the diagonal of `L`.
pub struct Tile {
    /// Its rows and columns, as positions in [`Hessian::order`].
    pub places: Range<usize>,
    /// Its values, row by row.
    pub lower: Vec<f32>,
    pub inverse: Tensor,
}

/// Why a Gram matrix cannot be used.
pub type Unusable = &'static str;

impl Hessian {
    /// Reads the lower triangle of `gram`, and adds at least `damping` times the diagonal's median
    /// to the diagonal. Each `block` of columns stays together in the order.
    pub fn new(
        queue: &mut Queue,
        gram: Tensor,
        damping: f32,
        tile_size: usize,
        block: usize,
    ) -> Result<std::result::Result<Self, Unusable>> {
        let len = gram.rows();
        let mut values = queue.download::<f32>(&gram)?;
        drop(gram);
        mirror_lower_triangle(&mut values, len);
        if !crate::engine::head::all_finite(&values) {
            return Ok(Err("its inputs are not finite"));
        }
        let diagonal: Vec<f32> = values.iter().step_by(len + 1).copied().collect();
        if !diagonal.iter().any(|&value| value > 0.0) {
            return Ok(Err("it got no input but zeros"));
        }
        let typical = median(diagonal.iter().copied().filter(|&value| value > 0.0));
        let order = rising_order(&diagonal, block);

        for boost in DAMPING_BOOSTS {
            let damping_of = |entry: &f32| boost * (damping * typical + OWN_DAMPING * entry);
            let damping: Vec<_> = diagonal.iter().map(damping_of).collect();
            for (index, (entry, added)) in diagonal.iter().zip(&damping).enumerate() {
                values[index * len + index] = entry + added;
            }
            if let Some(Cholesky { lower, tiles }) = factor(queue, &values, &order, tile_size)? {
                let matrix = queue.upload_tensor(&values, [len, len])?;
                return Ok(Ok(Self { matrix, damping, order, lower, tiles }));
            }
        }
        Ok(Err("its Hessian is singular"))
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    /// What a unit of squared error in each column costs, once later columns have made up for it.
    pub fn importance(&self) -> Vec<f32> {
        let mut importance = vec![0.0; self.len()];
        for tile in &self.tiles {
            let columns = &self.order[tile.places.clone()];
            let diagonal = tile.lower.iter().step_by(columns.len() + 1);
            for (&column, entry) in columns.iter().zip(diagonal) {
                importance[column] = entry * entry;
            }
        }
        importance
    }

    /// The part of `L` under a tile.
    pub fn below(&self, tile: &Tile) -> Result<Input<'_>> {
        let rows = rows_of(&self.lower, tile.places.end..self.len())?;
        Ok(rows.with_columns(tile.places.clone()))
    }

    /// The part of `L` to the left of a tile.
    fn beside(&self, tile: &Tile) -> Result<Input<'_>> {
        let rows = rows_of(&self.lower, tile.places.clone())?;
        Ok(rows.with_columns(0..tile.places.start))
    }

    /// Multiplies each of `rows` by the inverse of `H`.
    pub fn solve(&self, queue: &mut Queue, rows: &mut [f32]) -> Result<()> {
        let len = self.len();
        let ordered: Vec<_> =
            rows.chunks(len).flat_map(|row| self.order.iter().map(|&index| row[index])).collect();
        let mut solution = queue.upload_tensor(&ordered, [rows.len() / len, len])?;
        // Forward substitution divides by `L^T`.
        for tile in &self.tiles {
            let step = Substitution {
                known: 0..tile.places.start,
                unknown: tile.places.clone(),
                coupling: self.beside(tile)?.transpose(),
                inverse: tile.inverse.matrix().transpose(),
            };
            step.apply(queue, &mut solution)?;
        }
        // Back substitution divides by `L`.
        for tile in self.tiles.iter().rev() {
            let step = Substitution {
                known: tile.places.end..len,
                unknown: tile.places.clone(),
                coupling: self.below(tile)?,
                inverse: tile.inverse.matrix(),
            };
            step.apply(queue, &mut solution)?;
        }
        let solution = queue.download::<f32>(&solution)?;
        for (row, solved) in rows.chunks_mut(len).zip(solution.chunks(len)) {
            for (&index, &value) in self.order.iter().zip(solved) {
                row[index] = value;
            }
        }
        Ok(())
    }
}

/// One tile's step in solving a triangular system. The ranges are columns of the solution.
struct Substitution<'a> {
    known: Range<usize>,
    unknown: Range<usize>,
    coupling: Input<'a>,
    inverse: Input<'a>,
}

impl Substitution<'_> {
    /// `unknown = (unknown - known * coupling) * inverse`.
    fn apply(self, queue: &mut Queue, solution: &mut Tensor) -> Result<()> {
        let mut residual = copy(queue, solution.matrix().with_columns(self.unknown.clone()))?;
        let known = solution.matrix().with_columns(self.known);
        add_product(queue, -1.0, [known, self.coupling], residual.matrix_mut())?;
        let solved = product(queue, residual.matrix(), self.inverse)?;
        assign(queue, solved.matrix(), solution.matrix_mut().with_columns(self.unknown))
    }
}

/// The indices of `diagonal`: its blocks by their rising sums, and each block by its rising entries.
fn rising_order(diagonal: &[f32], block: usize) -> Vec<usize> {
    let sums: Vec<f32> = diagonal.chunks(block).map(|entries| entries.iter().sum()).collect();
    let mut order = Vec::from_iter(0..diagonal.len());
    order.sort_by(|&a, &b| {
        let by_block =
            sums[a / block].total_cmp(&sums[b / block]).then((a / block).cmp(&(b / block)));
        by_block.then(diagonal[a].total_cmp(&diagonal[b]))
    });
    order
}

/// Makes a square matrix symmetric. It takes a few rows at a time, which stay in the CPU's cache.
fn mirror_lower_triangle(values: &mut [f32], len: usize) {
    for rows in pieces(len, 16) {
        for column in 0..rows.end {
            for row in rows.clone().filter(|&row| row > column) {
                values[column * len + row] = values[row * len + column];
            }
        }
    }
}

struct Cholesky {
    lower: Tensor,
    tiles: Vec<Tile>,
}

/// Factors the symmetric matrix `values`, taken in `order`, one panel of columns at a time.
/// It gives `None` unless the matrix is positive definite.
fn factor(
    queue: &mut Queue,
    values: &[f32],
    order: &[usize],
    tile_size: usize,
) -> Result<Option<Cholesky>> {
    let len = order.len();
    let mut lower = queue.floats([len, len])?;
    let mut tiles = Vec::new();
    for places in pieces(len, tile_size) {
        let start = places.start;
        let size = places.len();

        // The panel is the tile and all below it. By symmetry it can be read along rows.
        let strip: Vec<f32> = order[places.clone()]
            .iter()
            .flat_map(|&row| order[start..].iter().map(move |&column| values[row * len + column]))
            .collect();
        let strip = queue.upload_tensor(&strip, [size, len - start])?;
        let mut panel = copy(queue, strip.matrix().transpose())?;

        // Take away what the earlier columns of `L` account for.
        let beside_panel = rows_of(&lower, start..len)?.with_columns(0..start);
        let beside_tile = rows_of(&lower, places.clone())?.with_columns(0..start);
        add_product(queue, -1.0, [beside_panel, beside_tile.transpose()], panel.matrix_mut())?;

        let square: Vec<f32> = queue.download(rows_of(&panel, 0..size)?.values)?;
        let Some(tile) = factor_tile(queue, &square, places.clone())? else { return Ok(None) };
        let solved = product(queue, panel.matrix(), tile.inverse.matrix().transpose())?;
        let columns = rows_of_mut(&mut lower, start..len)?.with_columns(places);
        assign(queue, solved.matrix(), columns)?;
        tiles.push(tile);
    }
    Ok(Some(Cholesky { lower, tiles }))
}

/// Factors and inverts one `square` on the host, if it is positive definite.
fn factor_tile(queue: &Queue, square: &[f32], places: Range<usize>) -> Result<Option<Tile>> {
    let size = places.len();
    let square = DMatrix::from_row_iterator(size, size, square.iter().copied().map(f64::from));
    let Some(cholesky) = square.cholesky() else { return Ok(None) };
    let lower = cholesky.unpack();
    let identity = DMatrix::identity(size, size);
    let Some(inverse) = lower.solve_lower_triangular(&identity) else { return Ok(None) };
    let inverse = queue.upload_tensor(&rows_in_f32(&inverse), [size, size])?;
    Ok(Some(Tile { places, lower: rows_in_f32(&lower), inverse }))
}

fn rows_in_f32(matrix: &DMatrix<f64>) -> Vec<f32> {
    // nalgebra iterates by columns.
    matrix.transpose().iter().map(|&value| value as f32).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn solving_undoes_the_product_even_with_few_rows() {
        let mut queue = bnb::Device::cpu().queue();
        let mut random = bnb_core::Random::new(1);
        let values: Vec<f32> =
            (0..20 * 75).map(|i| (random.uniform() as f32 - 0.5) * (1 + i % 75) as f32).collect();
        let x = queue.upload_tensor(&values, [20, 75]).unwrap();
        let gram = product(&mut queue, x.matrix().transpose(), x.matrix()).unwrap();
        let hessian = Hessian::new(&mut queue, gram, 0.1, 16, 1).unwrap().unwrap();
        let rows = product(&mut queue, x.matrix(), hessian.matrix.matrix()).unwrap();
        let mut rows = queue.download(&rows).unwrap();
        hessian.solve(&mut queue, &mut rows).unwrap();
        assert!(rows.iter().zip(&values).all(|(a, b)| (a - b).abs() < 2e-2));
    }

    #[test]
    fn what_cannot_be_factored_is_named() {
        let mut queue = bnb::Device::cpu().queue();
        for (gram, cause) in [
            ([0.0; 4], "zeros"),
            ([1.0, 0.0, f32::NAN, 1.0], "finite"),
            ([1.0, 0.0, 1e3, 1.0], "singular"),
        ] {
            let gram = queue.upload_tensor(&gram, [2, 2]).unwrap();
            assert!(
                Hessian::new(&mut queue, gram, 0.1, 16, 1).unwrap().err().unwrap().contains(cause)
            );
        }
    }
}
