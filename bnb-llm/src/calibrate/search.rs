//! Finds the scale of a block by rounding it under many.
//!
//! How near its few values come to the grid is a matter of luck, and the best of many scales leaves far
//! less error than a typical one. That luck holds only for the very values that are rounded, so each
//! trial hands errors from column to column as the rounding will.

use super::grid::{Grid, Storable, largest_magnitude};
use super::hessian::Tile;

/// The largest block that is searched. The work for each weight grows with the block.
pub const MAX_SEARCHED_BLOCK: usize = 128;
/// The scales that are tried side by side, so that the compiler can use vectors.
const LANES: usize = 32;
const ROUNDS: usize = 2;
/// The scales are this share of the block's largest magnitude apart, from 0.82 to 1.44 times it.
/// Each is tried with both signs, since readers simply multiply by it and NF4's table is not symmetric.
const STEP: f32 = 0.02;
const STEPS_BELOW_PEAK: f32 = 9.0;

type Lanes = [f32; LANES];

/// One row's part of a tile, in the tile's order.
pub struct Block<'a> {
    pub tile: &'a Tile,
    pub weights: &'a [f32],
    /// What the columns that are done have handed to each.
    pub handed: &'a [f32],
}

impl Block<'_> {
    pub fn best_scale(&self, grid: &Grid, storable: Storable<'_>) -> f32 {
        let peak = largest_magnitude(self.weights);
        let mut best_scale = storable.nearest(peak);
        let mut least_loss = f32::INFINITY;
        for round in 0..ROUNDS {
            let scales: Lanes = std::array::from_fn(|lane| {
                let steps = ((round * LANES + lane) / 2) as f32 - STEPS_BELOW_PEAK;
                let size = (1.0 + STEP * steps) * peak;
                storable.nearest(if lane % 2 == 0 { size } else { -size })
            });
            for (scale, loss) in scales.into_iter().zip(self.losses(grid, &scales)) {
                if loss < least_loss {
                    best_scale = scale;
                    least_loss = loss;
                }
            }
        }
        best_scale
    }

    /// The loss that rounding leaves under each of the `scales`.
    fn losses(&self, grid: &Grid, scales: &Lanes) -> Lanes {
        let size = self.weights.len();
        let reciprocals = scales.map(f32::recip);
        let mut errors = [[0.0; LANES]; MAX_SEARCHED_BLOCK];
        let mut losses = [0.0; LANES];
        for place in (0..size).rev() {
            let mut handed = [self.handed[place]; LANES];
            let factors = self.tile.lower[place..].iter().step_by(size);
            for (factor, errors) in factors.zip(&errors).skip(place + 1) {
                for lane in 0..LANES {
                    handed[lane] += factor * errors[lane];
                }
            }
            let own_factor = self.tile.lower[place * size + place];
            let inverse_factor = own_factor.recip();
            let weight = self.weights[place];
            let wanted = handed.map(|handed| weight + handed * inverse_factor);
            let entries = grid.nearest_entries(std::array::from_fn::<_, LANES, _>(|lane| {
                wanted[lane] * reciprocals[lane]
            }));
            for lane in 0..LANES {
                let decoded = entries[lane] * scales[lane];
                errors[place][lane] = weight - decoded;
                losses[lane] += (own_factor * (wanted[lane] - decoded)).powi(2);
            }
        }
        losses
    }
}
