//! The values that a 4-bit block can hold, and the search for its scale.

use bnb::{NestedScales, QuantType};
use bnb_core::format::NESTED_BLOCK;

/// The size of a lookup table from -1 to 1. Looking a value up is several times as fast as
/// comparing it with the 16 entries.
const SLOTS: usize = 2048;
/// Candidates for a scale, as shares of the block's largest magnitude. Each is tried with both signs.
const SHARES: [f32; 5] = [1.0, 0.96, 0.92, 0.88, 0.84];

/// The 16 entries of NF4 or FP4, with a fast way to find the nearest.
pub struct Grid {
    entries: [f32; 16],
    /// The code of the entry that is nearest to the middle of each slot.
    slot_codes: [u8; SLOTS],
    /// And that entry.
    slot_entries: [f32; SLOTS],
    zero_code: u8,
}

impl Grid {
    pub fn new(quant_type: QuantType) -> Self {
        let slot_codes = std::array::from_fn(|slot| {
            let middle = (2 * slot + 1) as f32 / SLOTS as f32 - 1.0;
            quant_type.encode(middle)
        });
        let entries = *quant_type.table();
        let slot_entries = slot_codes.map(|code: u8| entries[usize::from(code)]);
        Self { entries, slot_codes, slot_entries, zero_code: quant_type.encode(0.0) }
    }

    /// The code for a value that has been divided by its scale.
    #[inline]
    fn code(&self, normalized: f32) -> u8 {
        self.slot_codes[slot(normalized) as usize]
    }

    /// The entries that are nearest to values that have been divided by their scales.
    #[inline]
    pub fn nearest_entries<const N: usize>(&self, normalized: [f32; N]) -> [f32; N] {
        let slots = normalized.map(slot);
        slots.map(|slot| self.slot_entries[slot as usize])
    }

    /// What `code` decodes to under a scale of 1.
    #[inline]
    pub fn value(&self, code: u8) -> f32 {
        self.entries[usize::from(code & 15)]
    }

    /// The code that decodes nearest to `value` under `scale`.
    #[inline]
    pub fn nearest(&self, value: f32, scale: f32) -> u8 {
        if scale == 0.0 { self.zero_code } else { self.code(value / scale) }
    }

    /// The scale that leaves the least squared error, where each value has its `importance`.
    ///
    /// Each candidate fixes the codes. Least squares then gives the best scale for those codes.
    pub fn scale(&self, values: &[f32], importance: &[f32], storable: Storable<'_>) -> f32 {
        let peak = largest_magnitude(values);
        let mut best_scale = storable.nearest(peak);
        let mut best_gain = 0.0;
        for share in SHARES.into_iter().flat_map(|share| [share, -share]) {
            let candidate = storable.nearest(share * peak);
            let reciprocal = candidate.recip();
            let mut correlation = 0.0;
            let mut squares = 0.0;
            for (&value, &importance) in values.iter().zip(importance) {
                let normalized = value * reciprocal;
                let entry = self.value(self.code(normalized));
                correlation += importance * entry * normalized;
                squares += importance * entry * entry;
            }
            let fitted = storable.nearest(correlation / squares * candidate);
            // The gain is how much less squared error is left than by a block of zeros. It is in
            // units of the squared peak, so that it cannot overflow.
            let relative = fitted / peak;
            let gain = relative * (2.0 * correlation * (candidate / peak) - squares * relative);
            if gain > best_gain {
                best_scale = fitted;
                best_gain = gain;
            }
        }
        best_scale
    }
}

/// The slot that holds a value, or the nearer of the outermost two.
#[inline]
fn slot(normalized: f32) -> u32 {
    const HALF: f32 = (SLOTS / 2) as f32;
    let middle = (normalized * HALF + (HALF - 0.5)).clamp(0.0, (SLOTS - 1) as f32);
    round_to_low_bits(middle) % SLOTS as u32
}

/// The integer nearest to a small `value`, in the low 22 bits. A cast would not vectorize.
#[inline]
pub fn round_to_low_bits(value: f32) -> u32 {
    // Floats near 1.5 * 2^23 are one apart, so adding that rounds.
    const ROUNDER: f32 = 12_582_912.0;
    (value + ROUNDER).to_bits()
}

pub fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0f32, |peak, value| peak.max(value.abs()))
}

/// The scales that a block can have: any, or under double quantization the 256 of its group.
#[derive(Clone, Copy)]
pub struct Storable<'a> {
    pub nested: Option<&'a NestedScales>,
    /// The block's index in its tensor.
    pub block: usize,
}

impl Storable<'_> {
    /// The 8-bit code that decodes nearest to `scale`.
    pub fn code(self, nested: &NestedScales, scale: f32) -> u8 {
        let map = &nested.map;
        let normalized = (scale - nested.offset) / self.group_scale(nested);
        let above = map.partition_point(|&entry| entry < normalized).clamp(1, map.len() - 1);
        let is_below_nearer = normalized - map[above - 1] < map[above] - normalized;
        (above - usize::from(is_below_nearer)) as u8
    }

    /// What `scale` becomes once it is stored.
    pub fn nearest(self, scale: f32) -> f32 {
        let Some(nested) = self.nested else { return scale };
        let entry = nested.map[usize::from(self.code(nested, scale))];
        entry * self.group_scale(nested) + nested.offset
    }

    fn group_scale(self, nested: &NestedScales) -> f32 {
        nested.absmax[self.block / NESTED_BLOCK]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANY_SCALE: Storable<'static> = Storable { nested: None, block: 0 };

    /// A block that `scale` stores exactly.
    fn on_grid(scale: f32) -> Vec<f32> {
        QuantType::Nf4.table().iter().map(|entry| entry * scale).collect()
    }

    #[test]
    fn a_scale_may_have_either_sign() {
        let grid = Grid::new(QuantType::Nf4);
        for expected in [2.0, -2.0] {
            let scale = grid.scale(&on_grid(expected), &[1.0; 16], ANY_SCALE);
            assert!((scale - expected).abs() < 1e-5, "{scale}, not {expected}");
        }
    }

    /// No candidate is 0.83 or 0.9, so least squares must take the last step.
    #[test]
    fn a_scale_clips_a_peak_that_does_not_matter_and_fits_the_rest() {
        let grid = Grid::new(QuantType::Nf4);
        for expected in [0.83, 0.9] {
            let values = [on_grid(expected), vec![1.0]].concat();
            let importance = [vec![1.0; 16], vec![0.0]].concat();
            let scale = grid.scale(&values, &importance, ANY_SCALE);
            assert!((scale - expected).abs() < 1e-5, "{scale}, not {expected}");
        }
    }

    #[test]
    fn a_scale_is_one_that_double_quantization_can_store() {
        let nested = NestedScales::encode(&bnb::Device::cpu(), &[0.1, 1.0, 3.0]).unwrap();
        let storable = Storable { nested: Some(&nested), block: 0 };
        let scale = Grid::new(QuantType::Nf4).scale(&on_grid(2.0), &[1.0; 16], storable);
        assert_eq!(scale, storable.nearest(2.0));
        assert_ne!(scale, 2.0);
    }
}
