//! The format that each linear layer gets when a model is quantized as it is loaded.

use super::Layout;
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::{BlockSize, Quantization};

/// What becomes of a checkpoint's linear layers and experts when it is loaded in a format.
///
/// The engine, a merge and an adapter's digest must all see the same weights, so they all ask this.
#[derive(Clone, Debug)]
pub struct OnLoading {
    asked: Option<Quantization>,
    /// A quantized checkpoint has chosen already which other layers than experts are floats.
    is_quantized: bool,
    /// The layout to restore, if a merge made these floats from a 4-bit model.
    layout: Layout,
}

impl OnLoading {
    /// For `checkpoint` in the format `asked`, or as it is stored.
    pub fn new(checkpoint: &Checkpoint, asked: Option<Quantization>) -> Self {
        let is_quantized = checkpoint.quantization().is_some();
        // Blocks of another size than the default were asked for by name, and so overrule a layout.
        let leaves_blocks_open = match asked {
            Some(Quantization::FourBit(config)) => config.block_size == BlockSize::DEFAULT,
            _ => false,
        };
        let keeps_layout = leaves_blocks_open && !is_quantized;
        let layout = if keeps_layout { Layout::of(checkpoint) } else { Layout::default() };
        Self { asked, is_quantized, layout }
    }

    /// The format that was asked for.
    pub fn asked(&self) -> Option<Quantization> {
        self.asked
    }

    /// The format to give the linear layer or the experts in `tensor`, or none to leave them as stored.
    pub fn format(&self, tensor: &TensorInfo) -> Option<Quantization> {
        let asked = self.asked?;
        let is_spared = match self.is_quantized {
            true => tensor.quantization.is_none(),
            false => self.layout.in_float.contains(&tensor.name),
        };
        // Experts are often stored in float only because transformers cannot load them otherwise.
        if is_spared && !tensor.is_expert() {
            return None;
        }
        Some(self.layout.format(&tensor.name, asked))
    }
}
