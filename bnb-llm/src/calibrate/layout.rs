//! Chooses a format for each [`Group`] of tensors, within a number of bits for each weight.

use std::collections::HashMap;

use bnb::checkpoint::{Checkpoint, TensorInfo};
use bnb::convert::{Conversion, Layout, Work};
use bnb::{BlockSize, Queue};
use bnb_core::format::NESTED_BLOCK;

use super::PLAIN_BITS;
use super::budget::{Offer, spend};
use super::grid::largest_magnitude;
use super::groups::{Group, Member, Outputs};
use super::sensitivity::Sensitivities;
use crate::{Error, Result};

/// Blocks have the usual size or this one, the least that readers take. Larger ones would save a
/// sixteenth of a bit at most.
const SMALL_BLOCK: usize = 32;
/// With fewer values, the search for a scale has more luck, and leaves this share of the error.
const SMALL_BLOCK_LUCK: f64 = 0.9;
/// What nesting adds to each tensor: a table of 256 floats, two entries in the file's header, and JSON.
const NESTING_BYTES: usize = 1024 + 400;
const FILE: &str = "layout";

/// How a group may be stored: in blocks of a size, or in float.
type Format = Option<BlockSize>;

pub struct Chooser<'a> {
    input: &'a Checkpoint,
    groups: Vec<Group>,
    /// The bytes for all groups.
    budget: u64,
    double_quant: bool,
}

impl<'a> Chooser<'a> {
    /// Fails if no layout fits in `bits`. With `must_nest`, the scales are nested in any case.
    pub fn new(
        input: &'a Checkpoint,
        groups: Vec<Group>,
        bits: f64,
        must_nest: bool,
    ) -> Result<Self> {
        let mut weights = 0;
        for member in groups.iter().flat_map(|group| &group.members) {
            weights += len(input.tensor(&member.tensor)?);
        }
        let budget = (bits * weights as f64 / 8.0).ceil() as u64;
        let mut chooser = Self { input, groups, budget, double_quant: false };

        // Only in a tiny model does nesting cost more than it saves.
        let plain_bytes = chooser.least_bytes(false)?;
        chooser.double_quant = must_nest || chooser.least_bytes(true)? < plain_bytes;
        let least_bytes = chooser.least_bytes(chooser.double_quant)?;
        // A last block that is not full takes a little more than its share, as it does in plain NF4.
        let is_like_plain = bits >= PLAIN_BITS && least_bytes <= plain_bytes;
        if least_bytes > budget && !is_like_plain {
            let least = (800.0 * least_bytes as f64 / weights as f64).ceil() / 100.0;
            return Err(Error::Data(format!(
                "this model does not fit in {bits} bits for each weight; it needs {least}"
            )));
        }
        Ok(chooser)
    }

    pub fn choose(
        &self,
        queue: &mut Queue,
        conversion: &Conversion<'_>,
        mut sensitivities: Sensitivities,
    ) -> Result<Layout> {
        let mut all_formats = Vec::new();
        let mut all_offers = Vec::new();
        for group in &self.groups {
            let formats = self.formats(group)?;
            let costs = self.costs(queue, conversion, &mut sensitivities, group, &formats)?;
            let mut offers = Vec::new();
            for (&format, cost) in formats.iter().zip(costs) {
                offers.push(Offer { bytes: self.bytes(group, format, self.double_quant)?, cost });
            }
            all_formats.push(formats);
            all_offers.push(offers);
        }

        let mut layout = Layout::default();
        layout.double_quant = self.double_quant;
        let taken = spend(&all_offers, self.budget);
        for ((group, formats), index) in self.groups.iter().zip(all_formats).zip(taken) {
            for member in &group.members {
                set(&mut layout, &member.tensor, formats[index]);
            }
        }
        Ok(layout)
    }

    /// The formats that `group` can have, smallest first.
    fn formats(&self, group: &Group) -> Result<Vec<Format>> {
        let mut row_lens = Vec::new();
        for member in &group.members {
            row_lens.push(self.row_len(member)?);
        }
        // A block that crosses rows cannot have its scale searched, and slows every reader down.
        let mut formats = vec![Some(BlockSize::DEFAULT)];
        if row_lens.iter().all(|len| len.is_multiple_of(SMALL_BLOCK)) {
            formats.push(Some(BlockSize::new(SMALL_BLOCK)?));
        }
        if group.may_stay_in_float {
            formats.push(None);
        }
        Ok(formats)
    }

    fn row_len(&self, member: &Member) -> Result<usize> {
        let shape = self.input.converted_shape(self.input.tensor(&member.tensor)?);
        Ok(shape.last().copied().unwrap_or(1))
    }

    fn least_bytes(&self, double_quant: bool) -> Result<u64> {
        let bytes = |group| self.bytes(group, Some(BlockSize::DEFAULT), double_quant);
        self.groups.iter().map(bytes).sum()
    }

    /// The bytes of `group`, apart from those that any 4-bit tensor has for its name and its table.
    fn bytes(&self, group: &Group, format: Format, double_quant: bool) -> Result<u64> {
        let mut bytes = 0;
        for member in &group.members {
            let tensor = self.input.tensor(&member.tensor)?;
            bytes += match format {
                Some(block_size) => quantized_bytes(len(tensor), block_size, double_quant) as u64,
                // The skip list in `config.json` grows too.
                None => tensor.bytes + 2 * tensor.name.len() as u64,
            };
        }
        Ok(bytes)
    }

    /// The divergence to expect from `group` in each of the `formats`.
    fn costs(
        &self,
        queue: &mut Queue,
        conversion: &Conversion<'_>,
        sensitivities: &mut Sensitivities,
        group: &Group,
        formats: &[Format],
    ) -> Result<Vec<f64>> {
        let mut recorded = HashMap::new();
        let mut costs = vec![0.0; formats.len()];
        for member in &group.members {
            if !recorded.contains_key(&member.recorded) {
                recorded.insert(&member.recorded, sensitivities.take(queue, &member.recorded)?);
            }
            let Some(output_costs) = &recorded[&member.recorded] else { continue };
            let row_costs = match &member.outputs {
                Outputs::Columns(columns) => output_costs[columns.clone()].to_vec(),
                Outputs::Experts(count) => {
                    vec![output_costs.iter().sum::<f32>() / (output_costs.len() * count) as f32]
                }
            };
            let weights = conversion.floats(&member.tensor)?;
            let rows = weights.chunks(self.row_len(member)?).zip(row_costs.iter().cycle());
            for (row, &row_cost) in rows {
                for (cost, format) in costs.iter_mut().zip(formats) {
                    let error = format.map_or(0.0, |size| squared_error(row, size.get()));
                    *cost += f64::from(row_cost) * error;
                }
            }
        }
        Ok(costs)
    }
}

fn quantized_bytes(len: usize, block_size: BlockSize, double_quant: bool) -> usize {
    let blocks = block_size.count(len);
    let scale_bytes = match double_quant {
        true => blocks + size_of::<f32>() * blocks.div_ceil(NESTED_BLOCK) + NESTING_BYTES,
        false => size_of::<f32>() * blocks,
    };
    len.div_ceil(2) + scale_bytes
}

fn len(tensor: &TensorInfo) -> usize {
    tensor.shape.iter().product()
}

/// In proportion to the squared error of rounding `row`. A block's step follows its largest value.
fn squared_error(row: &[f32], block_size: usize) -> f64 {
    let share = if block_size == SMALL_BLOCK { SMALL_BLOCK_LUCK } else { 1.0 };
    let error = |block: &[f32]| block.len() as f64 * f64::from(largest_magnitude(block)).powi(2);
    share * row.chunks(block_size).map(error).sum::<f64>()
}

fn set(layout: &mut Layout, tensor: &str, format: Format) {
    match format {
        Some(block_size) => drop(layout.block_sizes.insert(tensor.into(), block_size)),
        None => drop(layout.in_float.insert(tensor.into())),
    }
}

/// Saves `layout` for a run that resumes.
pub fn save(layout: &Layout, work: &Work) -> Result<()> {
    let sizes = layout.block_sizes.iter().map(|(name, size)| (name, Some(size.get())));
    let formats: Vec<_> = sizes.chain(layout.in_float.iter().map(|name| (name, None))).collect();
    let json = serde_json::json!([layout.double_quant, formats]).to_string();
    Ok(work.save_keyed(FILE, &[(FILE.into(), json.into_bytes())])?)
}

/// What an interrupted run saved, if anything.
pub fn load(work: &Work) -> Option<Layout> {
    let json = work.load_keyed::<u8>(FILE, FILE)?;
    let (double_quant, formats): (bool, Vec<(String, Option<usize>)>) =
        serde_json::from_slice(&json).ok()?;
    let mut layout = Layout::default();
    layout.double_quant = double_quant;
    for (tensor, size) in formats {
        set(&mut layout, &tensor, size.map(BlockSize::new).transpose().ok()?);
    }
    Some(layout)
}
