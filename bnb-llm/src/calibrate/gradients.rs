//! The survey's gradients, which wait on disk until calibration reaches their block.
//!
//! There is one for each layer that writes to the stream. Only their moments matter, so a byte for
//! each value is enough, with a scale for each row.

use bnb::convert::Work;
use bnb::{Queue, Tensor};

use super::grid::{largest_magnitude, round_to_low_bits};
use crate::{Error, Result};

const LARGEST_CODE: f32 = 127.0;
const SCALE_BYTES: usize = size_of::<f32>();

/// The gradients of one pack, by their recorded names. Each row is its scale and then its codes.
#[derive(Default)]
pub struct PackGradients(Vec<(String, Vec<u8>)>);

/// A file for each pack.
#[derive(Clone, Copy)]
pub struct SavedGradients<'a>(pub &'a Work);

impl PackGradients {
    pub fn add(&mut self, queue: &Queue, name: String, gradient: &Tensor) -> Result<()> {
        let values = queue.download::<f32>(gradient)?;
        self.0.push((name, encode(&values, gradient.width())));
        Ok(())
    }
}

impl SavedGradients<'_> {
    pub fn save(self, pack: usize, gradients: &PackGradients) -> Result<()> {
        Ok(self.0.save_keyed(&file(pack), &gradients.0)?)
    }

    pub fn are_complete(self, packs: usize) -> bool {
        (0..packs).all(|pack| self.0.has(&file(pack)))
    }

    /// The gradient with the recorded `name` and this `shape`.
    pub fn load(self, queue: &Queue, pack: usize, name: &str, shape: [usize; 2]) -> Result<Tensor> {
        let lost = || Error::Data("the saved gradients were removed while calibration ran".into());
        let bytes = self.0.load_keyed::<u8>(&file(pack), name).ok_or_else(lost)?;
        Ok(queue.upload_tensor(&decode(&bytes, shape[1]), shape)?)
    }
}

fn file(pack: usize) -> String {
    format!("gradients-{pack}")
}

fn encode(values: &[f32], width: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(values.len() / width * (SCALE_BYTES + width));
    for row in values.chunks(width) {
        let scale = (largest_magnitude(row) / LARGEST_CODE).max(f32::MIN_POSITIVE);
        bytes.extend(scale.to_le_bytes());
        bytes.extend(row.iter().map(|value| round_to_low_bits(value / scale) as u8));
    }
    bytes
}

fn decode(bytes: &[u8], width: usize) -> Vec<f32> {
    let mut values = Vec::with_capacity(bytes.len());
    for (scale, codes) in bytes.chunks(SCALE_BYTES + width).filter_map(<[u8]>::split_first_chunk) {
        let scale = f32::from_le_bytes(*scale);
        values.extend(codes.iter().map(|&code| scale * f32::from(code as i8)));
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_comes_back_within_half_a_step_of_its_own() {
        let rows = [[1.0, -0.5, 0.013], [-3e-20, 2e-20, 0.0], [0.0; 3]];
        let decoded = decode(&encode(rows.as_flattened(), 3), 3);
        assert_eq!(decoded.len(), 9);
        for (row, decoded) in rows.iter().zip(decoded.chunks(3)) {
            let half_step = 0.501 * largest_magnitude(row) / LARGEST_CODE;
            assert!(row.iter().zip(decoded).all(|(one, other)| (one - other).abs() <= half_step));
        }
    }
}
