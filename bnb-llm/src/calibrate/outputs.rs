//! What the whole model's gradient says of a layer's outputs.
//!
//! It tells which tokens matter most, and which rows of the weight can make up for each other's
//! errors, as in YAQA (Tseng et al., 2025).

use std::ops::Range;

use bnb::{Queue, Tensor};

use super::hessian::Hessian;
use super::moments::Moments;
use crate::Result;
use crate::matrix::{assign, columns_of, median, pieces, squared_rows};

/// The most outputs whose correlations are kept together, which bounds the time and the memory.
const BAND: usize = 2048;
/// Bands start at multiples of this, so that they seldom cut through a head.
const BAND_ALIGNMENT: usize = 128;
/// The rows of a band are rounded in this many steps. Rows of one step do not affect each other.
const STEPS: usize = 16;
/// Added to a band's diagonal, in its medians.
const DAMPING: f32 = 0.2;
/// More damping, times the band's outputs over the rows that it has read.
const DAMPING_FOR_FEW_ROWS: f32 = 6.0;

/// The sums of `gradient * gradient^T` for the outputs of a projection, band by band.
pub struct OutputMoments(Vec<Span>);

/// Outputs whose gradients are of one kind, such as all the keys.
struct Span {
    outputs: Range<usize>,
    bands: Vec<BandMoments>,
}

struct BandMoments {
    /// Its outputs, one run after the other.
    runs: Vec<Range<usize>>,
    moments: Moments,
}

/// Outputs whose rows of weights hand their errors to each other.
pub struct Band {
    pub outputs: Vec<usize>,
    /// There is none if their gradients are zero or not finite.
    pub hessian: Option<Hessian>,
}

impl OutputMoments {
    /// Sums of zero for modules with these outputs, of which none affects another.
    pub fn apart(
        queue: &mut Queue,
        modules: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Self> {
        let spans = modules.into_iter().map(|outputs| Span::new(queue, outputs, 1));
        Ok(Self(spans.collect::<Result<_>>()?))
    }

    /// The same for those modules of an MLP's gates and ups that are `quantized`, of `outputs` in all.
    ///
    /// A gate can make up for its own up best, so they share a band unless one stays in float.
    pub fn gate_up(
        queue: &mut Queue,
        quantized: Vec<Range<usize>>,
        outputs: usize,
    ) -> Result<Self> {
        if quantized.iter().map(Range::len).sum::<usize>() < outputs {
            return Self::apart(queue, quantized);
        }
        Ok(Self(vec![Span::new(queue, 0..outputs, 2)?]))
    }

    /// Adds the `gradient` of all outputs, and returns what each row's input should count.
    pub fn add(&mut self, queue: &mut Queue, gradient: &Tensor) -> Result<Vec<f32>> {
        let mut input_weights = vec![0.0; gradient.rows()];
        for Span { outputs, bands } in &mut self.0 {
            let own = (outputs.len() < gradient.width())
                .then(|| columns_of(queue, gradient, outputs.clone()))
                .transpose()?;
            let sizes = row_weights(queue, own.as_ref().unwrap_or(gradient))?;
            // Here only a row's direction counts, so that no few rows decide the correlations.
            let weights: Vec<_> = sizes.iter().map(|size| size.powi(-2)).collect();
            for band in bands {
                band.add(queue, gradient, &weights)?;
            }
            for (weight, size) in input_weights.iter_mut().zip(sizes) {
                *weight += size;
            }
        }
        Ok(input_weights)
    }

    pub fn factor(self, queue: &mut Queue) -> Result<Vec<Band>> {
        let mut bands = Vec::new();
        for BandMoments { runs, moments } in self.0.into_iter().flat_map(|span| span.bands) {
            let outputs: Vec<_> = runs.into_iter().flatten().collect();
            let few_rows = outputs.len() as f32 / moments.rows.max(1) as f32;
            let damping = DAMPING + DAMPING_FOR_FEW_ROWS * few_rows;
            let rows_together = outputs.len().div_ceil(STEPS);
            let hessian = Hessian::new(queue, moments.gram, damping, rows_together, 1)?.ok();
            bands.push(Band { outputs, hessian });
        }
        Ok(bands)
    }
}

impl Span {
    /// Cuts `outputs` into this many equal `parts`. Each band takes the same run from each of them.
    fn new(queue: &mut Queue, outputs: Range<usize>, parts: usize) -> Result<Self> {
        let part_len = outputs.len() / parts;
        let count = outputs.len().div_ceil(BAND);
        let mut bands = Vec::new();
        for run in pieces(part_len, part_len.div_ceil(count).next_multiple_of(BAND_ALIGNMENT)) {
            let starts = outputs.clone().step_by(part_len);
            let runs = starts.map(|start| start + run.start..start + run.end).collect();
            let moments = Moments::new(queue, parts * run.len(), None)?;
            bands.push(BandMoments { runs, moments });
        }
        Ok(Self { outputs, bands })
    }
}

impl BandMoments {
    fn add(&mut self, queue: &mut Queue, gradient: &Tensor, weights: &[f32]) -> Result<()> {
        let mut own = queue.floats([gradient.rows(), self.moments.gram.rows()])?;
        for (index, run) in self.runs.iter().enumerate() {
            let place = index * run.len()..(index + 1) * run.len();
            let source = gradient.matrix().with_columns(run.clone());
            assign(queue, source, own.matrix_mut().with_columns(place))?;
        }
        self.moments.add(queue, &own, None, Some(weights))
    }
}

/// The size of each row of `gradient`, in their median. A token that many attend to thus counts for many.
///
/// The squared size would be exact, but would leave the sums to a few tokens.
pub fn row_weights(queue: &Queue, gradient: &Tensor) -> Result<Vec<f32>> {
    let squares = squared_rows(queue, gradient)?;
    let typical = median(squares.iter().copied());
    let weight = |square: f32| {
        let relative = square / typical;
        if relative.is_nan() { 1.0 } else { relative.clamp(0.1, 1e6).sqrt() }
    };
    Ok(squares.into_iter().map(weight).collect())
}
