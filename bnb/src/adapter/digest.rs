//! Tells one model's weights from another's, from a small sample of them.
//!
//! A hash of the files would not do. The same weights come in other files once they are quantized,
//! cast or sharded, and libraries round a few of their codes and nested scales differently. So a
//! digest is some random projections of the weights, which are equal within a tolerance.

use std::collections::BTreeSet;

use bnb_core::Random;
use half::f16;
use serde::{Deserialize, Serialize};

use super::Adapter;
use crate::checkpoint::{Checkpoint, Error, Result};
use crate::convert::OnLoading;
use crate::{Device, Quantization, Weight};

const EMBEDDING: &str = "model.embed_tokens.weight";
/// The most layers that are sampled.
const LAYERS: usize = 32;
/// The values that are taken from the start of each. Every block size divides it.
const SAMPLE_LEN: usize = 4096;
/// The values that are divided by their largest, which cancels the rounding of their scale.
const RUN_LEN: usize = 32;
const PROJECTIONS: usize = 4;
/// A cast to 16 bits moves weights by 0.2%, a fine-tune by 1% or more, and calibration by 10%.
const PROJECTION_TOLERANCE: f32 = 0.005;
/// Of the logarithm of each sample's norm.
const NORM_TOLERANCE: f32 = 0.03;

/// For each sampled layer, the logarithm of its norm and then its projections.
///
/// In JSON it is their bits as `f16`, in hexadecimal.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Digest(Vec<f16>);

impl Digest {
    /// Of the model under `adapter`, with its float layers in `quantization` if that is given.
    pub fn new(
        checkpoint: &Checkpoint,
        quantization: Option<Quantization>,
        adapter: &Adapter,
    ) -> Result<Self> {
        let on_loading = OnLoading::new(checkpoint, quantization);
        let mut samples = Vec::new();
        for name in sampled_layers(checkpoint, adapter) {
            samples.push(sample(checkpoint, &name, &on_loading)?);
        }
        // No format reaches the embedding.
        if checkpoint.contains(EMBEDDING) {
            samples.push(sample(checkpoint, EMBEDDING, &OnLoading::new(checkpoint, None))?);
        }

        let mut random = Random::new(0);
        let mut numbers = Vec::new();
        for values in samples {
            numbers.push(log_norm(&values));
            numbers.extend(project(&values, &mut random));
        }
        Ok(Self(numbers.into_iter().map(f16::from_f32).collect()))
    }

    pub fn matches(&self, other: &Self) -> bool {
        let mut squared_distance = 0.0;
        let mut squared_norm = 0.0;
        for (place, (own, other)) in self.0.iter().zip(&other.0).enumerate() {
            let difference = own.to_f32() - other.to_f32();
            if !place.is_multiple_of(1 + PROJECTIONS) {
                squared_distance += difference.powi(2);
                squared_norm += own.to_f32().powi(2);
            } else if difference.abs() > NORM_TOLERANCE {
                return false;
            }
        }
        self.0.len() == other.0.len()
            && squared_distance <= PROJECTION_TOLERANCE.powi(2) * squared_norm
    }
}

/// An even choice among the weights that `adapter` changes and the projections that it leaves alone.
fn sampled_layers(checkpoint: &Checkpoint, adapter: &Adapter) -> Vec<String> {
    let changed = adapter.weights_in(checkpoint).map(|(name, _)| name);
    let projections = checkpoint.tensors().iter().filter(|tensor| {
        let is_in_block = tensor.name.starts_with("model.layers.") && !tensor.is_expert();
        is_in_block && tensor.name.ends_with("_proj.weight")
    });
    let names: BTreeSet<String> = changed.chain(projections.map(|t| t.name.clone())).collect();
    let names = Vec::from_iter(names);
    let count = names.len().min(LAYERS);
    (0..count).map(|place| names[place * names.len() / count].clone()).collect()
}

/// The first values of the matrix `name`, as the loaded model has them.
fn sample(checkpoint: &Checkpoint, name: &str, on_loading: &OnLoading) -> Result<Vec<f32>> {
    let device = Device::cpu();
    let tensor = checkpoint.tensor(name)?;
    let failed = |error| Error::device(checkpoint.dir(), error).in_tensor(name);
    // int8 has a scale for each row, so the rows are read whole.
    let row_len = tensor.shape.last().map_or(1, |&len| len.max(1));
    let len = SAMPLE_LEN.next_multiple_of(row_len).min(tensor.shape.iter().product());
    let mut values = vec![0.0; len];
    checkpoint.values(name, &device)?.read(0, &mut values)?;

    let is_float = tensor.quantization.is_none();
    if let Some(format) = on_loading.format(tensor).filter(|_| is_float) {
        let weight = match checkpoint.merge_record() {
            Some(_) => checkpoint.weight(name, &device, Some(format))?,
            None => {
                let shape = [len / row_len, row_len];
                Weight::quantize(&device, &values, &shape, format).map_err(failed)?
            }
        };
        weight.dequantize_range(0, &mut values).map_err(failed)?;
    }
    values.truncate(SAMPLE_LEN);
    Ok(values)
}

fn log_norm(values: &[f32]) -> f32 {
    let squared: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
    squared.sqrt().max(f64::MIN_POSITIVE).ln() as f32
}

/// Sums of the values under random signs.
fn project(values: &[f32], random: &mut Random) -> [f32; PROJECTIONS] {
    let mut sums = [0.0; PROJECTIONS];
    for run in values.chunks(RUN_LEN) {
        let largest = run.iter().fold(f32::MIN_POSITIVE, |largest, value| value.abs().max(largest));
        for value in run {
            let signs = random.bits();
            for (bit, sum) in sums.iter_mut().enumerate() {
                let sign = if (signs >> bit) & 1 == 0 { 1.0 } else { -1.0 };
                *sum += sign * value / largest;
            }
        }
    }
    sums
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.0.iter().map(|number| format!("{:04x}", number.to_bits())).collect()
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = |start: usize| {
            let bits = u16::from_str_radix(text.get(start..start + 4)?, 16).ok()?;
            Some(f16::from_bits(bits))
        };
        let numbers: Option<_> = (0..text.len()).step_by(4).map(number).collect();
        numbers.map(Self).ok_or("a digest is not in hexadecimal")
    }
}
