//! Llama 4's experts, which transformers reads as stacks from a float checkpoint, but as a linear
//! layer for each matrix from a quantized one. It does so even where they stay in float.

use std::ops::Range;

use super::distortion::Distortion;
use super::encode::{Encoded, Encoder};
use super::folder::Writer;
use super::select::{Action, Choice};
use crate::checkpoint::{Checkpoint, Result, TensorInfo, TensorSpec, file_dtype, with_float};
use crate::family::type_name;
use crate::merging::transpose;
use crate::{Float, Weight};

const EXPERTS: &str = "feed_forward.experts";
/// Each stack, and the layers whose outputs it has side by side.
const STACKS: [(&str, &[&str]); 2] =
    [("gate_up_proj", &["gate_proj", "up_proj"]), ("down_proj", &["down_proj"])];

fn is_llama4(input: &Checkpoint) -> bool {
    matches!(type_name(input.config()), Some("llama4" | "llama4_text"))
}

/// The stack that a float checkpoint has `tensor` in, and how many layers of an expert that holds.
pub(super) fn stack_of(input: &Checkpoint, tensor: &str) -> Option<(String, usize)> {
    let (module, rest) = tensor.split_once(&format!("{EXPERTS}.")).filter(|_| is_llama4(input))?;
    let layer = rest.strip_suffix(".weight")?.split_once('.')?.1;
    let (stack, layers) = STACKS.into_iter().find(|(_, layers)| layers.contains(&layer))?;
    Some((format!("{module}{EXPERTS}.{stack}"), layers.len()))
}

/// A stack of the shape `[experts, inputs, outputs]` that is written layer by layer.
pub(super) struct Split<'a> {
    tensor: &'a TensorInfo,
    /// The module that has all the experts.
    pub module: &'a str,
    layers: &'static [&'static str],
    experts: usize,
    /// `[out_features, in_features]` of each layer.
    shape: [usize; 2],
    is_quantized: bool,
}

impl<'a> Split<'a> {
    pub fn of(input: &Checkpoint, choice: &'a Choice<'_>) -> Option<Self> {
        let (module, name) = choice.name.rsplit_once('.')?;
        let (_, layers) = STACKS.into_iter().find(|(stack, _)| *stack == name)?;
        let &[experts, inputs, outputs] = &choice.tensor.shape[..] else { return None };
        let is_split = is_llama4(input) && module.ends_with(EXPERTS);
        (is_split && outputs.is_multiple_of(layers.len())).then_some(Self {
            tensor: choice.tensor,
            module,
            layers,
            experts,
            shape: [outputs / layers.len(), inputs],
            is_quantized: choice.action == Action::Quantize,
        })
    }

    /// The name of each of an expert's weights, and its place among that expert's transposed values.
    fn weights(&self, expert: usize) -> impl Iterator<Item = (String, Range<usize>)> {
        let len = self.shape[0] * self.shape[1];
        self.layers.iter().enumerate().map(move |(index, layer)| {
            (format!("{}.{expert}.{layer}.weight", self.module), index * len..(index + 1) * len)
        })
    }

    pub fn specs(&self, encoder: &Encoder<'_>) -> Result<Vec<TensorSpec>> {
        let dtype = encoder.float_type(self.tensor)?;
        let mut specs = Vec::new();
        for (name, _) in (0..self.experts).flat_map(|expert| self.weights(expert)) {
            if self.is_quantized {
                specs.extend(encoder.quantized_specs(self.tensor, &name, &self.shape)?);
            } else {
                specs.push(TensorSpec::new(name, file_dtype(dtype), &self.shape));
            }
        }
        Ok(specs)
    }

    /// It holds one expert in memory at a time.
    pub fn write(&self, encoder: &Encoder<'_>, writer: &mut Writer) -> Result<Encoded> {
        with_float!(encoder.float_type(self.tensor)?, T => self.write_as::<T>(encoder, writer))
    }

    fn write_as<T: Float>(&self, encoder: &Encoder<'_>, writer: &mut Writer) -> Result<Encoded> {
        let source = encoder.source;
        let failed = |error| source.device_error(self.tensor, error);
        let values = source.input.values(&self.tensor.name, source.device)?;
        let outputs = self.layers.len() * self.shape[0];
        let mut stored = bytemuck::zeroed_vec::<T>(outputs * self.shape[1]);
        let mut distortion = Distortion::default();
        let mut json_bytes = 0;
        for expert in 0..self.experts {
            values.read(expert * stored.len(), &mut stored)?;
            let matrices = transpose(&stored, outputs);
            for (name, place) in self.weights(expert) {
                let matrix = &matrices[place];
                if !self.is_quantized {
                    writer.append(&name, bytemuck::cast_slice(matrix))?;
                    continue;
                }
                let format = encoder.format(self.tensor);
                let weight = Weight::quantize(source.device, matrix, &self.shape, format);
                let weight = weight.map_err(failed)?;
                json_bytes += encoder.write_weight(self.tensor, &name, &weight, writer)?;
                let exact: Vec<f32> = matrix.iter().map(|value| value.to_f32()).collect();
                distortion.add(&exact, &weight.dequantize().map_err(failed)?);
            }
        }
        Ok(Encoded { relative_error: distortion.relative(), json_bytes })
    }
}
