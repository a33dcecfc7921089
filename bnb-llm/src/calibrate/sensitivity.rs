//! Estimates how much divergence an error in each row of weights will cause after calibration.
//!
//! For a Hessian `H` of the inputs, rounding that hands its errors on leaves an error in proportion to
//! the geometric mean of `H`'s eigenvalues. That is the geometric mean of its diagonal, times a factor
//! for the correlations. The outputs' Hessian gives such a factor too.

use std::collections::HashMap;

use bnb::{Queue, Tensor};

use super::hessian::Hessian;
use super::moments::Moments;
use crate::Result;
use crate::matrix::{columns_of, median};

/// Correlations are measured among this many columns, since all would need too much memory.
const CORNER: usize = 256;
/// Added to the diagonals, in their medians.
const DAMPING: f32 = 0.1;

/// What the survey has seen of each recorded layer, by its name.
#[derive(Default)]
pub struct Sensitivities(HashMap<String, Sums>);

struct Sums {
    /// Each row counts by the squared size of its gradient.
    inputs: Side,
    gradients: Side,
}

/// The diagonal of a Gram matrix, and its first corner.
struct Side {
    diagonal: Vec<f32>,
    corner: Moments,
}

impl Sensitivities {
    pub fn add(
        &mut self,
        queue: &mut Queue,
        name: &str,
        input: &Tensor,
        gradient: &Tensor,
    ) -> Result<()> {
        if !self.0.contains_key(name) {
            let inputs = Side::new(queue, input.width())?;
            let gradients = Side::new(queue, gradient.width())?;
            self.0.insert(name.into(), Sums { inputs, gradients });
        }
        let sums = self.0.get_mut(name).expect("it was just added");
        let squares = crate::matrix::squared_rows(queue, gradient)?;
        sums.inputs.add(queue, input, &squares)?;
        sums.gradients.add(queue, gradient, &vec![1.0; squares.len()])
    }

    /// For each output of the layer `name`, what a unit of squared error in its weights costs.
    ///
    /// All layers have the same unit. It is `None` where the sums are zero or not finite.
    pub fn take(&mut self, queue: &mut Queue, name: &str) -> Result<Option<Vec<f32>>> {
        let Some(Sums { inputs, gradients }) = self.0.remove(name) else { return Ok(None) };
        let Some(of_inputs) = correlation_factor(queue, inputs.corner)? else { return Ok(None) };
        let Some(of_outputs) = correlation_factor(queue, gradients.corner)? else {
            return Ok(None);
        };
        let floor = DAMPING * median(inputs.diagonal.iter().copied());
        let typical_input = geometric_mean(inputs.diagonal.iter().map(|square| square + floor));
        let total: f32 = gradients.diagonal.iter().sum();
        let factor = typical_input * of_inputs * of_outputs / total;
        let costs = gradients.diagonal.iter().map(|square| factor * square);
        Ok(factor.is_finite().then(|| costs.collect()))
    }
}

impl Side {
    fn new(queue: &mut Queue, width: usize) -> Result<Self> {
        let corner = Moments::new(queue, width.min(CORNER), None)?;
        Ok(Self { diagonal: vec![0.0; width], corner })
    }

    fn add(&mut self, queue: &mut Queue, rows: &Tensor, weights: &[f32]) -> Result<()> {
        let values = queue.download::<f32>(rows)?;
        for (row, weight) in values.chunks(rows.width()).zip(weights) {
            for (sum, value) in self.diagonal.iter_mut().zip(row) {
                *sum += weight * value * value;
            }
        }
        let corner = columns_of(queue, rows, 0..self.corner.gram.rows())?;
        self.corner.add(queue, &corner, None, Some(weights))
    }
}

/// The share of the error that is left when correlated columns make up for each other.
fn correlation_factor(queue: &mut Queue, moments: Moments) -> Result<Option<f32>> {
    const TILE: usize = 64;
    let width = moments.gram.rows();
    let Ok(hessian) = Hessian::new(queue, moments.gram, DAMPING, TILE, 1)? else { return Ok(None) };
    let matrix = queue.download::<f32>(&hessian.matrix)?;
    let alone = geometric_mean(matrix.into_iter().step_by(width + 1));
    Ok(Some(geometric_mean(hessian.importance().into_iter()) / alone))
}

fn geometric_mean(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f64;
    let logarithms: f64 = values.map(|value| f64::from(value).ln()).sum();
    (logarithms / count).exp() as f32
}
