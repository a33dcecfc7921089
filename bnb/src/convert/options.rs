//! The choices that a conversion offers.

use super::Layout;
use crate::{DType, Quantization};

/// How to write the output folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutputOptions {
    /// Whether to replace the weights, configuration and tokenizer in a folder that is not empty.
    /// Other files stay, and the input's folder is refused regardless.
    pub overwrite: bool,
    /// The most bytes of tensors in one file, 5 GB by default. A larger tensor gets its own file.
    pub max_shard_bytes: u64,
}

impl Default for OutputOptions {
    fn default() -> Self {
        Self { overwrite: false, max_shard_bytes: 5_000_000_000 }
    }
}

/// What [`quantize`](super::quantize) quantizes, and how.
///
/// By default it takes the layers that transformers would. A name in the three lists is a run of
/// whole dotted parts of a tensor's name, such as `q_proj` or `layers.0.mlp`, where the part `*`
/// stands for any one. A name that matches nothing is an error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizeOptions {
    /// The format to write.
    pub quantization: Quantization,
    /// Where 4-bit tensors depart from that format. By default, none does.
    pub layout: Layout,
    /// Unless empty, the layers to quantize in place of the default ones.
    pub only: Vec<String>,
    /// Layers to quantize as well, such as an untied `lm_head`.
    pub include: Vec<String>,
    /// Layers to leave in float, whatever the other lists say.
    pub skip: Vec<String>,
    /// Whether to quantize the experts of a mixture too, in the layout that the input has.
    pub experts: bool,
    /// How to write the output.
    pub output: OutputOptions,
}

impl QuantizeOptions {
    /// Quantizes the default layers, and overwrites nothing.
    pub fn new(quantization: Quantization) -> Self {
        Self {
            quantization,
            layout: Layout::default(),
            only: Vec::new(),
            include: Vec::new(),
            skip: Vec::new(),
            experts: false,
            output: OutputOptions::default(),
        }
    }
}

/// What [`dequantize`](super::dequantize) writes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DequantizeOptions {
    /// The type of every float tensor. By default each has the type that it had at first.
    pub dtype: Option<DType>,
    /// How to write the output.
    pub output: OutputOptions,
}
