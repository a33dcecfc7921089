//! The layout of a written model, in a few figures.

use std::collections::BTreeMap;
use std::fmt;

use super::{FloatReason, Outcome, Report};
use crate::Quantization;

/// How a model's linear layers are stored in 4 bits.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LayoutSummary {
    /// For each weight of the quantized tensors and of those [`in_float`](Self::in_float), with
    /// scales and tables.
    pub bits: f64,
    /// Whether the scales are nested.
    pub double_quant: bool,
    /// How many tensors have each block size.
    pub block_sizes: BTreeMap<usize, usize>,
    /// The linear layers that the [layout](super::Layout), or that of a quantized input, has spared.
    pub in_float: Vec<String>,
}

impl Report {
    /// Its layout, if it has any tensor in 4 bits.
    pub fn layout(&self) -> Option<LayoutSummary> {
        let mut summary = LayoutSummary::default();
        let mut bytes = 0;
        let mut weights = 0;
        for tensor in &self.tensors {
            match tensor.outcome {
                Outcome::Quantized { format: Quantization::FourBit(config), .. } => {
                    summary.double_quant |= config.double_quant;
                    *summary.block_sizes.entry(config.block_size.get()).or_default() += 1;
                }
                Outcome::Float(FloatReason::Sensitive | FloatReason::AsStored) => {
                    summary.in_float.push(tensor.name.clone())
                }
                _ => continue,
            }
            bytes += tensor.bytes_out;
            weights += tensor.shape.iter().product::<usize>();
        }
        summary.bits = 8.0 * bytes as f64 / weights as f64;
        (!summary.block_sizes.is_empty()).then_some(summary)
    }
}

impl fmt::Display for LayoutSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scales = if self.double_quant { "nested" } else { "plain" };
        write!(f, "{:.2} bits for each weight, with {scales} scales. Tensors:", self.bits)?;
        for (size, count) in &self.block_sizes {
            write!(f, " {count} in blocks of {size},")?;
        }
        write!(f, " {} in float", self.in_float.len())
    }
}
