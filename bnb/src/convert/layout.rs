//! A 4-bit format that differs from tensor to tensor.

use std::collections::{BTreeMap, BTreeSet};

use super::select::default_linear_layers;
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::{BlockSize, Config4bit, Quantization};

/// Where a 4-bit model departs from one format for all of its layers. The default departs nowhere.
///
/// Tensors have the names that they have in the input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// Whether all scales are nested, even if the format's are not.
    pub double_quant: bool,
    /// The tensors that have a block size of their own.
    pub block_sizes: BTreeMap<String, BlockSize>,
    /// The tensors that stay in float, because rounding them would cost the most. It has no say over
    /// experts, or over layers that the options name.
    pub in_float: BTreeSet<String>,
}

impl Layout {
    /// The layout that `checkpoint` has in 4 bits, or that it had before a [merge](super::merge) made
    /// floats of it. Other blocks than those would round every weight a second time.
    ///
    /// Other floats have the default. So does a merge whose base had all its linear layers in blocks
    /// of 64, since their scales come back exactly whether they were nested or not.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let Some(record) = checkpoint.merge_record() else {
            return Self::with_formats(checkpoint, |tensor| tensor.quantization);
        };
        let mut layout = Self::with_formats(checkpoint, |tensor| record.format(&tensor.name).ok());
        let had_four_bits = !layout.block_sizes.is_empty();
        if had_four_bits {
            let layers = default_linear_layers(checkpoint).into_iter();
            layout.in_float = layers.filter(|name| !record.contains(name)).collect();
        }
        let is_plain = layout.in_float.is_empty()
            && layout.block_sizes.values().all(|&size| size == BlockSize::DEFAULT);
        if is_plain { Self::default() } else { layout }
    }

    fn with_formats(
        checkpoint: &Checkpoint,
        format_of: impl Fn(&TensorInfo) -> Option<Quantization>,
    ) -> Self {
        let mut layout = Self::default();
        for tensor in checkpoint.tensors() {
            if let Some(Quantization::FourBit(config)) = format_of(tensor) {
                layout.double_quant |= config.double_quant;
                layout.block_sizes.insert(tensor.name.clone(), config.block_size);
            }
        }
        layout
    }

    /// What becomes of the format `base` for the tensor `name`.
    pub fn config(&self, name: &str, base: Config4bit) -> Config4bit {
        let block_size = self.block_sizes.get(name).copied().unwrap_or(base.block_size);
        self.shared(base).with_block_size(block_size)
    }

    /// The same for any format. int8 has no blocks, and stays as it is.
    pub(super) fn format(&self, name: &str, base: Quantization) -> Quantization {
        match base {
            Quantization::FourBit(config) => Quantization::FourBit(self.config(name, config)),
            Quantization::Int8(_) => base,
        }
    }

    /// The format that `config.json` declares. Readers take each block size from the tensor itself.
    pub(super) fn declared(&self, base: Quantization) -> Quantization {
        match base {
            Quantization::FourBit(config) => Quantization::FourBit(self.shared(config)),
            Quantization::Int8(_) => base,
        }
    }

    fn shared(&self, base: Config4bit) -> Config4bit {
        base.with_double_quant(base.double_quant || self.double_quant)
    }
}
