//! Quantizes one linear layer, given what it reads and what it should write.

use std::ops::Range;

use bnb::{BlockSize, Queue, Tensor};

use super::hessian::{Hessian, Unusable};
use super::moments::{Aim, Moments};
use super::outputs::Band;
use super::rounding::{Codes, PANEL};
use crate::Result;
use crate::matrix::{assign, copy, pieces, product, rows_of, rows_of_mut, zeros};

/// The most rows of weights that are worked on together, which bounds the memory.
const SLAB: usize = 768;
/// Added to the Hessian's diagonal, in its medians. Less fits the samples better and other text worse.
const DAMPING: f32 = 0.8;
/// More damping, times the layer's inputs over the rows that it has read, since few rows give
/// correlations that cannot be trusted.
const DAMPING_FOR_FEW_ROWS: f32 = 4.0;
/// How far weights move towards the least-squares ones. All the way fits the samples' noise.
const CORRECTION: f32 = 0.7;

/// The Hessian of layers that share their input, and what they aim at.
pub struct Problem {
    pub hessian: Hessian,
    least_squares: Option<LeastSquares>,
}

/// One of the matrices that a [`Problem`] rounds together.
pub struct Target<'a> {
    /// Which of all their outputs it writes.
    pub outputs: Range<usize>,
    /// A row for each of those.
    pub weights: &'a [f32],
    pub codes: &'a mut Codes,
    /// Where its rows start in the codes, which may hold those of many experts.
    pub first_row: usize,
}

/// How to find the weights that best make up for the errors of earlier layers.
enum LeastSquares {
    /// For [`Aim::Inputs`]: a square matrix that takes any layer's weights to its best ones.
    Map(Tensor),
    /// For [`Aim::Outputs`]: the sum of `aim * x^T`, with a row for each output of the one layer.
    Cross(Tensor),
}

impl LeastSquares {
    /// `cross` is the sum of `x * aim^T`.
    fn new(queue: &mut Queue, hessian: &Hessian, aim: Aim, cross: &Tensor) -> Result<Self> {
        let cross = copy(queue, cross.matrix().transpose())?;
        if let Aim::Outputs = aim {
            return Ok(Self::Cross(cross));
        }
        let width = hessian.len();
        let mut map = queue.download::<f32>(&cross)?;
        for (diagonal, damping) in map.iter_mut().step_by(width + 1).zip(&hessian.damping) {
            *diagonal += damping;
        }
        for rows in map.chunks_mut(SLAB * width) {
            hessian.solve(queue, rows)?;
        }
        Ok(Self::Map(queue.upload_tensor(&map, cross.shape())?))
    }

    /// The best values for `rows` of a layer, which now hold `weights`. Damping pulls them towards
    /// `weights`, and not towards zero.
    fn solve(
        &self,
        queue: &mut Queue,
        hessian: &Hessian,
        rows: Range<usize>,
        weights: &[f32],
    ) -> Result<Vec<f32>> {
        match self {
            Self::Map(map) => {
                let weights = queue.upload_tensor(weights, [rows.len(), hessian.len()])?;
                let best = product(queue, weights.matrix(), map.matrix())?;
                Ok(queue.download::<f32>(&best)?)
            }
            Self::Cross(cross) => {
                let mut best = queue.download::<f32>(rows_of(cross, rows)?.values)?;
                let dampings = hessian.damping.iter().cycle();
                for ((sum, weight), damping) in best.iter_mut().zip(weights).zip(dampings) {
                    *sum += weight * damping;
                }
                hessian.solve(queue, &mut best)?;
                Ok(best)
            }
        }
    }
}

impl Problem {
    /// `searched` is the size of the blocks, if rounding will search for their scales.
    pub fn new(
        queue: &mut Queue,
        moments: Moments,
        searched: Option<BlockSize>,
    ) -> Result<std::result::Result<Self, Unusable>> {
        let Moments { gram, cross, rows } = moments;
        let damping = DAMPING + DAMPING_FOR_FEW_ROWS * gram.rows() as f32 / rows.max(1) as f32;
        let tile_size = searched.map_or(PANEL, BlockSize::get);
        let block = searched.map_or(1, BlockSize::get);
        let hessian = match Hessian::new(queue, gram, damping, tile_size, block)? {
            Ok(hessian) => hessian,
            Err(reason) => return Ok(Err(reason)),
        };
        let least_squares = match cross {
            Some((aim, cross)) => Some(LeastSquares::new(queue, &hessian, aim, &cross)?),
            None => None,
        };
        Ok(Ok(Self { hessian, least_squares }))
    }

    /// Moves `weights` towards those that best make up for the errors of earlier layers, in the
    /// manner of Qronos (Zhang et al., 2025).
    pub fn correct(&self, queue: &mut Queue, weights: &mut [f32]) -> Result<()> {
        let Some(least_squares) = &self.least_squares else { return Ok(()) };
        let width = self.hessian.len();
        for rows in pieces(weights.len() / width, SLAB) {
            let slab = &mut weights[rows.start * width..rows.end * width];
            let best = least_squares.solve(queue, &self.hessian, rows, slab)?;
            for (weight, best) in slab.iter_mut().zip(best) {
                *weight += CORRECTION * (best - *weight);
            }
        }
        Ok(())
    }

    /// Rounds the `targets`, whose outputs are those of the `bands`.
    pub fn round(
        &self,
        queue: &mut Queue,
        targets: &mut [Target<'_>],
        bands: &[Band],
    ) -> Result<()> {
        for Band { outputs, hessian } in bands {
            if let Some(hessian) = hessian {
                self.round_coupled(queue, targets, outputs, hessian)?;
                continue;
            }
            for outputs in outputs.chunks(SLAB) {
                let no_shifts = vec![0.0; outputs.len() * self.hessian.len()];
                self.round_shifted(queue, targets, outputs, no_shifts)?;
            }
        }
        Ok(())
    }

    /// Rounds the rows of these `outputs` a few at a time, and hands their errors to the rows that
    /// are left by the `hessian` of the outputs.
    fn round_coupled(
        &self,
        queue: &mut Queue,
        targets: &mut [Target<'_>],
        outputs: &[usize],
        hessian: &Hessian,
    ) -> Result<()> {
        let height = hessian.len();
        let width = self.hessian.len();
        // Its rows are in the order of `hessian`.
        let mut errors = zeros(queue, [height, width])?;
        for tile in hessian.tiles.iter().rev() {
            // The shifts of this tile's rows that best cancel the errors of those that are done.
            let done = rows_of(&errors, tile.places.end..height)?;
            let handed = product(queue, hessian.below(tile)?.transpose(), done)?;
            let shifts = product(queue, tile.inverse.matrix().transpose(), handed.matrix())?;
            let shifts = queue.download::<f32>(&shifts)?;

            let places = &hessian.order[tile.places.clone()];
            let own_outputs: Vec<_> = places.iter().map(|&place| outputs[place]).collect();
            let tile_errors = self.round_shifted(queue, targets, &own_outputs, shifts)?;
            let tile_errors = queue.upload_tensor(&tile_errors, [places.len(), width])?;
            assign(queue, tile_errors.matrix(), rows_of_mut(&mut errors, tile.places.clone())?)?;
        }
        Ok(())
    }

    /// Rounds the rows of these `outputs`, each plus its row of `shifts`.
    ///
    /// It returns the weights themselves, less what they now decode to.
    fn round_shifted(
        &self,
        queue: &mut Queue,
        targets: &mut [Target<'_>],
        outputs: &[usize],
        mut shifts: Vec<f32>,
    ) -> Result<Vec<f32>> {
        let width = self.hessian.len();
        for target in targets {
            let mut rows = Vec::new();
            let mut shifted = Vec::new();
            let mut own_shifts = Vec::new();
            for (output, shifts) in outputs.iter().zip(shifts.chunks_mut(width)) {
                if target.outputs.contains(output) {
                    let row = output - target.outputs.start;
                    let weights = &target.weights[row * width..][..width];
                    shifted
                        .extend(weights.iter().zip(&*shifts).map(|(weight, shift)| weight + shift));
                    rows.push(target.first_row + row);
                    own_shifts.push(shifts);
                }
            }
            if rows.is_empty() {
                continue;
            }
            let errors = target.codes.round(queue, &self.hessian, &rows, &shifted)?;
            let errors = queue.download::<f32>(&errors)?;
            // Each shift gives way to its weight's error, which is the shifted one's less the shift.
            for (shift, error) in own_shifts.into_iter().flatten().zip(errors) {
                *shift = error - *shift;
            }
        }
        Ok(shifts)
    }
}

#[cfg(test)]
mod tests {
    use bnb::{Config4bit, Device, QuantType};
    use nalgebra::DMatrix;

    use super::*;
    use crate::calibrate::rounding::Scales;
    use crate::matrix::synthetic::{correlated, row_major, uniform, upload};

    const WIDTH: usize = 64;

    fn problem(
        queue: &mut Queue,
        inputs: &DMatrix<f32>,
        aim: Option<(Aim, &DMatrix<f32>)>,
    ) -> Problem {
        let aim_width = aim.map(|(kind, rows)| (kind, rows.ncols()));
        let mut moments = Moments::new(queue, WIDTH, aim_width).unwrap();
        let inputs = upload(queue, inputs);
        let aims = aim.map(|(_, rows)| upload(queue, rows));
        moments.add(queue, &inputs, aims.as_ref(), None).unwrap();
        Problem::new(queue, moments, None).unwrap().unwrap()
    }

    /// `weights` after the correction for reading `inputs` where the float model reads `float_inputs`.
    fn corrected(
        aim: Aim,
        weights: &DMatrix<f32>,
        inputs: &DMatrix<f32>,
        float_inputs: &DMatrix<f32>,
    ) -> DMatrix<f32> {
        let mut queue = Device::cpu().queue();
        let aims = match aim {
            Aim::Inputs => float_inputs.clone(),
            Aim::Outputs => float_inputs * weights.transpose(),
        };
        let problem = problem(&mut queue, inputs, Some((aim, &aims)));
        let mut values = row_major(weights);
        problem.correct(&mut queue, &mut values).unwrap();
        DMatrix::from_row_slice(weights.nrows(), WIDTH, &values)
    }

    #[test]
    fn damping_is_never_small_and_grows_when_rows_are_few() {
        let mut queue = Device::cpu().queue();
        let mut damping = |rows| {
            let gram = upload(&queue, &DMatrix::identity(WIDTH, WIDTH));
            let moments = Moments { gram, cross: None, rows };
            Problem::new(&mut queue, moments, None).unwrap().unwrap().hessian.damping[0]
        };
        let many_rows = damping(10_000 * WIDTH);
        let few_rows = damping(WIDTH);
        assert!((0.5..1.0).contains(&many_rows), "{many_rows}");
        assert!(few_rows > many_rows + 1.0, "{few_rows}");
    }

    #[test]
    fn an_input_far_larger_than_the_rest_gets_more_damping() {
        let mut inputs = uniform(256, WIDTH, 1);
        inputs.column_mut(0).scale_mut(1000.0);
        let damping = problem(&mut Device::cpu().queue(), &inputs, None).hessian.damping;
        assert!(damping[0] > 100.0 * damping[1], "{damping:?}");
    }

    /// Earlier layers have halved the inputs and moved each to the next column. Least squares would
    /// undo that. Damping nearly halves that step, and 0.7 of the rest leaves 0.4 of the squared error.
    #[test]
    fn the_correction_goes_part_of_the_way_to_making_up_for_earlier_layers() {
        let weights = uniform(8, WIDTH, 1);
        let float_inputs = uniform(2048, WIDTH, 2);
        let inputs = DMatrix::from_fn(2048, WIDTH, |row, column| {
            0.5 * float_inputs[(row, (column + 1) % WIDTH)]
        });
        let float_outputs = &float_inputs * weights.transpose();
        let loss = |weights: &DMatrix<f32>| {
            (&inputs * weights.transpose() - &float_outputs).norm_squared()
        };
        for aim in [Aim::Inputs, Aim::Outputs] {
            let left = loss(&corrected(aim, &weights, &inputs, &float_inputs)) / loss(&weights);
            assert!((0.3..0.5).contains(&left), "{left}");
        }
    }

    #[test]
    fn the_correction_keeps_weights_whose_inputs_have_no_error() {
        let weights = uniform(8, WIDTH, 1);
        let inputs = uniform(100, WIDTH, 2);
        for aim in [Aim::Inputs, Aim::Outputs] {
            let change = corrected(aim, &weights, &inputs, &inputs) - &weights;
            assert!(change.amax() < 1e-4, "{}", change.amax());
        }
    }

    #[test]
    fn rows_hand_their_errors_to_rows_whose_gradients_correlate() {
        const HEIGHT: usize = 64;
        let device = Device::cpu();
        let mut queue = device.queue();
        let weights = uniform(HEIGHT, WIDTH, 1);
        let aims = row_major(&weights);
        let problem = problem(&mut queue, &uniform(2048, WIDTH, 2), None);
        let gradients = correlated(256, HEIGHT, 3);
        let gram = upload(&queue, &gradients.tr_mul(&gradients));
        let outputs = Hessian::new(&mut queue, gram, 0.1, 4, 1).unwrap().unwrap();

        // The rows are those of two matrices, as gates and ups are.
        let config = Config4bit::new(QuantType::Nf4);
        let halves: Vec<_> = aims.chunks(HEIGHT / 2 * WIDTH).collect();
        let mut loss = |hessian| {
            let new_codes = |half: &&[f32]| {
                Codes::new(&device, config, half, WIDTH, Scales::Fitted(&[1.0; WIDTH]))
            };
            let mut codes: Vec<_> = halves.iter().map(new_codes).collect();
            let mut targets = Vec::new();
            for ((codes, weights), outputs) in
                codes.iter_mut().zip(&halves).zip(pieces(HEIGHT, HEIGHT / 2))
            {
                targets.push(Target { outputs, weights, codes, first_row: 0 });
            }
            let band = Band { outputs: Vec::from_iter(0..HEIGHT), hessian };
            problem.round(&mut queue, &mut targets, &[band]).unwrap();
            let rounded = codes.iter().flat_map(|codes| codes.decode(0..HEIGHT / 2));
            let rounded = DMatrix::from_row_iterator(HEIGHT, WIDTH, rounded);
            (&gradients * (rounded - &weights)).norm_squared()
        };
        let left = loss(Some(outputs)) / loss(None);
        assert!(left < 0.5, "{left}");
    }
}
