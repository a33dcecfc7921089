//! Chooses the codes and scales of some rows, so that `error * H * error^T` is small for each.
//!
//! First each column is rounded in turn and its error handed to those that are left, as in GPTQ
//! (Frantar et al., 2022). Then a sweep moves single codes and scales wherever that lowers the loss.

use std::ops::Range;

use bnb::{
    BlockSize, Config4bit, DType, Device, NestedScales, Parts4bit, Queue, StoredScales, Tensor,
};

use bnb_core::format::{NESTED_BLOCK, signed_map};

use super::grid::{Grid, Storable, largest_magnitude};
use super::hessian::{Hessian, Tile};
use super::search::{Block, MAX_SEARCHED_BLOCK};
use crate::Result;
use crate::matrix::{assign, copy, pieces, product, rows_of};

/// The columns that the host rounds between two products on the device.
pub const PANEL: usize = 64;

/// Whether rounding searches for the scales of a matrix whose rows have this `width`.
///
/// Each block must then lie within one row, and be one tile of the Hessian.
pub fn searches_scales(block_size: BlockSize, width: usize) -> bool {
    width.is_multiple_of(block_size.get()) && block_size.get() <= MAX_SEARCHED_BLOCK
}

/// How a tensor gets its scales.
#[derive(Clone, Copy)]
pub enum Scales<'a> {
    /// While each block is rounded, where [that is possible](searches_scales).
    Searched,
    /// Beforehand, for this importance of each column.
    Fitted(&'a [f32]),
}

/// A tensor on its way to 4 bits. Its rows are all but its last dimension.
pub struct Codes {
    /// The device whose host threads do the rounding.
    device: Device,
    config: Config4bit,
    grid: Grid,
    width: usize,
    /// One byte for each value.
    codes: Vec<u8>,
    /// Each block's scale, as it will decode.
    scales: Vec<f32>,
    nested: Option<NestedScales>,
    /// Whether rounding a row [searches](searches_scales) for its scales.
    has_free_scales: bool,
    /// For a stack that stores each matrix transposed, the rows of one. Its blocks run across rows.
    transposed_height: Option<usize>,
}

/// One row while it is rounded.
struct Row<'a> {
    weights: &'a [f32],
    codes: Vec<u8>,
    /// The scales of the blocks that the row touches. In a transposed stack, that is one for each value.
    scales: Vec<f32>,
    /// The index in the tensor of the first of those blocks.
    first_block: usize,
    /// Where the row starts in that block.
    offset: usize,
}

impl Codes {
    /// Fixes what cannot change row by row: fitted scales, and the range of nested ones.
    pub fn new(
        device: &Device,
        config: Config4bit,
        weights: &[f32],
        width: usize,
        scales: Scales<'_>,
    ) -> Self {
        let block_size = config.block_size.get();
        let mut codes = Self {
            device: device.clone(),
            config,
            grid: Grid::new(config.quant_type),
            width,
            codes: vec![0; weights.len()],
            scales: vec![0.0; weights.len().div_ceil(block_size)],
            nested: config.double_quant.then(|| nested_range(weights, block_size)),
            has_free_scales: matches!(scales, Scales::Searched),
            transposed_height: None,
        };
        if let Scales::Fitted(importance) = scales {
            codes.scales = codes.fitted_scales(weights, importance);
        }
        codes
    }

    /// The same for a stack of matrices of this shape, which `weights` and the result have transposed.
    ///
    /// Its other methods take rows of the matrices themselves.
    pub fn transposed(
        device: &Device,
        config: Config4bit,
        weights: &[f32],
        [height, width]: [usize; 2],
    ) -> Self {
        let codes = Self::new(device, config, weights, width, Scales::Fitted(&vec![1.0; width]));
        Self { transposed_height: Some(height), ..codes }
    }

    /// The size of its blocks, if rounding searches for their scales.
    pub fn searched_block(&self) -> Option<BlockSize> {
        self.has_free_scales.then_some(self.config.block_size)
    }

    fn fitted_scales(&self, weights: &[f32], importance: &[f32]) -> Vec<f32> {
        const TASK_BLOCKS: usize = 256;
        let block_size = self.config.block_size.get();
        // A block may run past the end of a row, into the next rows.
        let importance = importance.repeat(block_size.div_ceil(self.width) + 1);
        let mut scales = vec![0.0; self.scales.len()];
        let tasks = scales.chunks_mut(TASK_BLOCKS).enumerate();
        self.device.executor().for_each(tasks, |(task, scales)| {
            for (block, scale) in (TASK_BLOCKS * task..).zip(scales) {
                let start = block * block_size;
                let values = &weights[start..weights.len().min(start + block_size)];
                let importance = &importance[start % self.width..];
                *scale = self.grid.scale(values, importance, self.storable(block));
            }
        });
        scales
    }

    /// Rounds `weights` into the rows `indices`, and returns each weight less what it decodes to.
    pub fn round(
        &mut self,
        queue: &mut Queue,
        hessian: &Hessian,
        indices: &[usize],
        weights: &[f32],
    ) -> Result<Tensor> {
        let width = self.width;
        let mut rows: Vec<_> = indices
            .iter()
            .zip(weights.chunks(width))
            .map(|(&index, weights)| self.start_row(index, weights))
            .collect();
        self.round_columns(queue, hessian, &mut rows)?;
        let errors = self.sweep(queue, hessian, &mut rows)?;
        for (&index, row) in indices.iter().zip(rows) {
            for (position, code) in self.positions(index).zip(row.codes) {
                self.codes[position] = code;
            }
            if self.has_free_scales {
                let blocks = self.blocks_of_row(index);
                self.scales[blocks].copy_from_slice(&row.scales);
            }
        }
        Ok(errors)
    }

    /// Where the tensor stores each value of the row with this `index`.
    fn positions(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        let height = self.transposed_height.unwrap_or(1);
        let start = index / height * height * self.width + index % height;
        (start..).step_by(height).take(self.width)
    }

    fn blocks_of_row(&self, index: usize) -> Range<usize> {
        let block_size = self.config.block_size.get();
        let start = index * self.width;
        start / block_size..(start + self.width).div_ceil(block_size)
    }

    fn start_row<'a>(&self, index: usize, weights: &'a [f32]) -> Row<'a> {
        let codes = vec![0; self.width];
        if self.transposed_height.is_some() {
            let shift = self.config.block_size.shift();
            let scales = self.positions(index).map(|at| self.scales[at >> shift]).collect();
            return Row { weights, codes, scales, first_block: 0, offset: 0 };
        }
        let blocks = self.blocks_of_row(index);
        Row {
            weights,
            codes,
            first_block: blocks.start,
            scales: self.scales[blocks].into(),
            offset: index * self.width % self.config.block_size.get(),
        }
    }

    fn storable(&self, block: usize) -> Storable<'_> {
        Storable { nested: self.nested.as_ref(), block }
    }

    fn scale(&self, row: &Row<'_>, column: usize) -> f32 {
        let has_scale_for_each_value = self.transposed_height.is_some();
        if has_scale_for_each_value {
            return row.scales[column];
        }
        row.scales[(row.offset + column) >> self.config.block_size.shift()]
    }

    fn decoded(&self, row: &Row<'_>, column: usize) -> f32 {
        self.scale(row, column) * self.grid.value(row.codes[column])
    }

    fn error(&self, row: &Row<'_>, column: usize) -> f32 {
        row.weights[column] - self.decoded(row, column)
    }

    /// GPTQ's pass. The device hands errors from tile to tile, and the host within each.
    fn round_columns(
        &self,
        queue: &mut Queue,
        hessian: &Hessian,
        rows: &mut [Row<'_>],
    ) -> Result<()> {
        // Its columns are in the Hessian's order.
        let mut errors = queue.floats([rows.len(), self.width])?;
        for tile in hessian.tiles.iter().rev() {
            let done = errors.matrix().with_columns(tile.places.end..self.width);
            let handed = product(queue, done, hessian.below(tile)?)?;
            let columns = &hessian.order[tile.places.clone()];
            let tile_errors = self.map_on_host(queue, rows, &handed, |row, handed| {
                if self.has_free_scales {
                    self.search_scale(row, tile, columns, handed);
                }
                self.round_tile(row, tile, columns, handed)
            })?;
            let slots = errors.matrix_mut().with_columns(tile.places.clone());
            assign(queue, tile_errors.matrix(), slots)?;
        }
        Ok(())
    }

    /// Gives a tile that is one block its scale. The arguments are those of [`round_tile`](Self::round_tile).
    fn search_scale(&self, row: &mut Row<'_>, tile: &Tile, columns: &[usize], handed: &[f32]) {
        let mut weights = [0.0; MAX_SEARCHED_BLOCK];
        for (slot, &column) in weights.iter_mut().zip(columns) {
            *slot = row.weights[column];
        }
        let block = Block { tile, weights: &weights[..columns.len()], handed };
        let index = columns[0] / columns.len();
        row.scales[index] = block.best_scale(&self.grid, self.storable(row.first_block + index));
    }

    /// Rounds a tile's `columns`, last first. `handed` comes with what the columns before have
    /// handed to each, and leaves with their own errors.
    fn round_tile(&self, row: &mut Row<'_>, tile: &Tile, columns: &[usize], handed: &mut [f32]) {
        let factor_rows = tile.lower.chunks(columns.len());
        for (place, (&column, factors)) in columns.iter().zip(factor_rows).enumerate().rev() {
            let wanted = row.weights[column] + handed[place] / factors[place];
            row.codes[column] = self.grid.nearest(wanted, self.scale(row, column));
            let error = self.error(row, column);
            for (sum, factor) in handed[..place].iter_mut().zip(factors) {
                *sum += factor * error;
            }
            handed[place] = error;
        }
    }

    /// One pass of coordinate descent over codes and scales. It returns the errors that are left.
    fn sweep(&self, queue: &mut Queue, hessian: &Hessian, rows: &mut [Row<'_>]) -> Result<Tensor> {
        let width = self.width;
        let block_size = self.config.block_size.get();
        let fits_scales = self.has_free_scales;
        let panel_width = if fits_scales { block_size } else { PANEL };

        let errors: Vec<_> = rows
            .iter()
            .flat_map(|row| (0..width).map(move |column| self.error(row, column)))
            .collect();
        let mut errors = queue.upload_tensor(&errors, [rows.len(), width])?;
        for columns in pieces(width, panel_width) {
            let hessian_columns = hessian.matrix.matrix().with_columns(columns.clone());
            let pulls = product(queue, errors.matrix(), hessian_columns)?;
            let square = rows_of(&hessian.matrix, columns.clone())?.with_columns(columns.clone());
            let square = copy(queue, square)?;
            let square = queue.download::<f32>(&square)?;
            let panel_errors = self.map_on_host(queue, rows, &pulls, |row, pulls| {
                self.move_codes(row, columns.start, &square, pulls);
                if fits_scales {
                    self.fit_scale(row, columns.start, &square, pulls);
                }
                for (slot, column) in pulls.iter_mut().zip(columns.clone()) {
                    *slot = self.error(row, column);
                }
            })?;
            assign(queue, panel_errors.matrix(), errors.matrix_mut().with_columns(columns))?;
        }
        Ok(errors)
    }

    /// Gives each column of a panel, from the column `first` on, its best code given all others.
    ///
    /// `pulls` are the panel's part of `error * H`, which is the way downhill, and are kept up to
    /// date. `square` is the panel's part of `H`.
    fn move_codes(&self, row: &mut Row<'_>, first: usize, square: &[f32], pulls: &mut [f32]) {
        for (place, curvatures) in square.chunks(pulls.len()).enumerate() {
            let column = first + place;
            let before = self.decoded(row, column);
            let best = before + pulls[place] / curvatures[place];
            let code = self.grid.nearest(best, self.scale(row, column));
            if code == row.codes[column] {
                continue;
            }
            row.codes[column] = code;
            let step = self.decoded(row, column) - before;
            for (pull, curvature) in pulls.iter_mut().zip(curvatures) {
                *pull -= step * curvature;
            }
        }
    }

    /// Gives a panel that is one block its best scale, by a step of Newton's method. The arguments
    /// are those of [`move_codes`](Self::move_codes).
    fn fit_scale(&self, row: &mut Row<'_>, first: usize, square: &[f32], pulls: &[f32]) {
        let block_size = pulls.len();
        let entries = row.codes[first..][..block_size].iter().map(|&code| self.grid.value(code));
        let mut entries_times_square = [0.0; MAX_SEARCHED_BLOCK];
        for (entry, curvatures) in entries.clone().zip(square.chunks(block_size)) {
            for (sum, curvature) in entries_times_square.iter_mut().zip(curvatures) {
                *sum += entry * curvature;
            }
        }
        let dot = |values: &[f32]| entries.clone().zip(values).map(|(a, b)| a * b).sum::<f32>();
        let step = dot(pulls) / dot(&entries_times_square);
        if step.is_finite() {
            let block = first / block_size;
            let storable = self.storable(row.first_block + block);
            row.scales[block] = storable.nearest(row.scales[block] + step);
        }
    }

    /// Has `work` rewrite each row of `panel` on the host's threads, and uploads the result.
    fn map_on_host(
        &self,
        queue: &Queue,
        rows: &mut [Row<'_>],
        panel: &Tensor,
        work: impl Fn(&mut Row<'_>, &mut [f32]) + Sync,
    ) -> Result<Tensor> {
        const TASK_ROWS: usize = 8;
        let width = panel.width();
        let mut values = queue.download::<f32>(panel)?;
        let tasks = rows.chunks_mut(TASK_ROWS).zip(values.chunks_mut(TASK_ROWS * width));
        self.device.executor().for_each(tasks, |(rows, values)| {
            for (row, values) in rows.iter_mut().zip(values.chunks_mut(width)) {
                work(row, values);
            }
        });
        Ok(queue.upload_tensor(&values, panel.shape())?)
    }

    /// Gives `rows` the codes nearest to `weights`, for want of a Hessian.
    pub fn round_plainly(&mut self, rows: Range<usize>, weights: &[f32]) {
        let block_size = self.config.block_size.get();
        let start = rows.start * self.width;
        if self.has_free_scales {
            for (block, values) in (start / block_size..).zip(weights.chunks(block_size)) {
                self.scales[block] = self.storable(block).nearest(largest_magnitude(values));
            }
        }
        let positions: Vec<_> = rows.map(|row| self.positions(row)).collect();
        for (index, &weight) in positions.into_iter().flatten().zip(weights) {
            self.codes[index] = self.grid.nearest(weight, self.scales[index / block_size]);
        }
    }

    pub fn decode(&self, rows: Range<usize>) -> Vec<f32> {
        let shift = self.config.block_size.shift();
        let indices = rows.flat_map(|row| self.positions(row));
        indices
            .map(|index| self.scales[index >> shift] * self.grid.value(self.codes[index]))
            .collect()
    }

    /// The tensor as a checkpoint stores it, or `None` if a scale is not finite.
    pub fn into_parts(self, shape: &[usize], dtype: DType) -> Option<Parts4bit> {
        if !self.scales.iter().all(|scale| scale.is_finite()) {
            return None;
        }
        let Config4bit { quant_type, block_size, .. } = self.config;
        let pack = |pair: &[u8]| pair[0] << 4 | pair.get(1).unwrap_or(&0);
        let packed = self.codes.chunks(2).map(pack).collect();
        let scales = match &self.nested {
            Some(nested) => {
                let code = |(block, &scale)| self.storable(block).code(nested, scale);
                let codes = self.scales.iter().enumerate().map(code).collect();
                StoredScales::Nested(NestedScales { codes, ..nested.clone() })
            }
            None => StoredScales::Plain(self.scales),
        };
        Some(Parts4bit { quant_type, block_size, shape: shape.into(), dtype, packed, scales })
    }
}

/// Nested scales with no codes yet, whose range holds either sign of any block's largest weight.
fn nested_range(weights: &[f32], block_size: usize) -> NestedScales {
    let groups = weights.chunks(NESTED_BLOCK * block_size);
    let absmax = groups.map(largest_magnitude).collect();
    NestedScales { codes: Vec::new(), absmax, map: signed_map().to_vec(), offset: 0.0 }
}

#[cfg(test)]
mod tests {
    use bnb::QuantType;
    use nalgebra::DMatrix;

    use super::*;
    use crate::matrix::synthetic::{correlated, row_major, uniform, upload};

    const HEIGHT: usize = 256;

    struct Rounded {
        codes: Codes,
        /// The weights less what the codes decode to.
        errors: DMatrix<f32>,
        /// With its damping.
        hessian: DMatrix<f32>,
    }

    /// Rounds the same weights to NF4 for any `inputs` of one width. With a `tile`, it takes that
    /// many columns at a time under fitted scales, and with none it searches.
    fn round_in(config: Config4bit, inputs: &DMatrix<f32>, tile: Option<usize>) -> Rounded {
        let device = Device::cpu();
        let mut queue = device.queue();
        let width = inputs.ncols();
        let gram = upload(&queue, &inputs.tr_mul(inputs));
        let block = if tile.is_some() { 1 } else { config.block_size.get() };
        let hessian = Hessian::new(&mut queue, gram, 0.01, tile.unwrap_or(block), block);
        let hessian = hessian.unwrap().unwrap();
        let weights = uniform(HEIGHT, width, 0);
        let aims = row_major(&weights);
        let importance = hessian.importance();
        let scales = if tile.is_some() { Scales::Fitted(&importance) } else { Scales::Searched };
        let mut codes = Codes::new(&device, config, &aims, width, scales);
        codes.round(&mut queue, &hessian, &Vec::from_iter(0..HEIGHT), &aims).unwrap();
        let errors = weights - DMatrix::from_row_slice(HEIGHT, width, &codes.decode(0..HEIGHT));
        let hessian = queue.download::<f32>(&hessian.matrix).unwrap();
        Rounded { codes, errors, hessian: DMatrix::from_row_slice(width, width, &hessian) }
    }

    fn round(inputs: &DMatrix<f32>, tile: Option<usize>) -> Rounded {
        round_in(Config4bit::new(QuantType::Nf4), inputs, tile)
    }

    #[test]
    fn searched_scales_leave_less_error_than_fitted_ones_and_are_stored_exactly() {
        let small_blocks = Config4bit::new(QuantType::Nf4).with_block_size(BlockSize::ALL[0]);
        let inputs = correlated(512, 128, 1) + uniform(512, 128, 9);
        let loss = |rounded: &Rounded| (&inputs * rounded.errors.transpose()).norm_squared();
        for config in [small_blocks, small_blocks.with_double_quant(true)] {
            let searched = round_in(config, &inputs, None);
            let left = loss(&searched) / loss(&round_in(config, &inputs, Some(PANEL)));
            assert!(left < 0.9, "{left} in {config:?}");

            let expected = searched.codes.decode(0..HEIGHT);
            let parts = searched.codes.into_parts(&[HEIGHT, 128], DType::F32).unwrap();
            let stored = bnb::Tensor4bit::from_parts(&Device::cpu(), parts).unwrap();
            assert!(stored.dequantize::<f32>().unwrap() == expected, "{config:?}");
        }
    }

    /// Errors travel through the device between tiles, and on the host within one.
    #[test]
    fn columns_make_up_for_the_errors_of_those_before() {
        let inputs = correlated(512, 128, 1);
        let loss = |rounded: Rounded| (&inputs * rounded.errors.transpose()).norm_squared();
        let nearest = loss(round(&DMatrix::identity(128, 128), None));
        for tile in [Some(8), Some(128), None] {
            let left = loss(round(&inputs, tile)) / nearest;
            assert!(left < 0.1, "{left} in tiles of {tile:?}");
        }
    }

    #[test]
    fn scales_serve_the_columns_that_matter() {
        let loss = |rounded: Rounded| rounded.errors.columns(0, 4).norm_squared();
        for tile in [Some(PANEL), None] {
            let mut inputs = DMatrix::identity(64, 64);
            let all_alike = loss(round(&inputs, tile));
            inputs.columns_mut(0, 4).scale_mut(100.0);
            let left = loss(round(&inputs, tile)) / all_alike;
            assert!(left < 0.5, "{left} in tiles of {tile:?}");
        }
    }

    /// The last column has the largest inputs, so it is rounded first and swept last. Rows of 48
    /// share their scales, which therefore stay as they are after it.
    #[test]
    fn the_sweep_leaves_no_better_code_for_the_last_column() {
        const LAST: usize = 47;
        let mut inputs = correlated(512, LAST + 1, 1);
        let largest = inputs.column_iter().map(|column| column.norm()).fold(0.0, f32::max);
        inputs.column_mut(LAST).set_magnitude(1.01 * largest);
        // Inputs of their own keep the other columns from making up for everything.
        let Rounded { codes, errors, hessian } =
            round(&(inputs + uniform(512, LAST + 1, 9)), Some(PANEL));
        let pulls = errors * &hessian;
        for row in 0..HEIGHT {
            let index = row * codes.width + LAST;
            let scale = codes.scales[index / codes.config.block_size.get()];
            let best =
                codes.decode(row..row + 1)[LAST] + pulls[(row, LAST)] / hessian[(LAST, LAST)];
            assert_eq!(codes.codes[index], codes.grid.nearest(best, scale), "row {row}");
        }
    }

    #[test]
    fn the_sweep_leaves_no_better_scale_for_the_last_block() {
        let Rounded { codes, errors, hessian } = round(&correlated(512, 128, 1), None);
        let mut last_blocks = DMatrix::from_row_slice(HEIGHT, 128, &codes.decode(0..HEIGHT));
        last_blocks.columns_mut(0, 64).fill(0.0);
        let bent = &last_blocks * hessian;
        for row in 0..HEIGHT {
            let best_change =
                bent.row(row).dot(&errors.row(row)) / bent.row(row).dot(&last_blocks.row(row));
            assert!(best_change.abs() < 1e-5, "row {row}: {best_change}");
        }
    }
}
