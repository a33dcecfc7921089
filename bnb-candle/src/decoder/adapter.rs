//! Gives a decoder a LoRA adapter, or makes a new one that fits it.

use std::collections::HashMap;

use bnb::adapter::{Adapter, LoraLayer};

use super::Decoder;
use super::block::Block;
use super::lora::Lora;
use super::projection::Module;
use super::random::Random;
use crate::{Error, Result};

const TARGETS: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

/// What [`Decoder::new_adapter`] makes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoraOptions {
    /// The rank of each change: 8 by default.
    pub rank: usize,
    /// Each change is scaled by `alpha / rank`. 16 by default.
    pub alpha: f32,
    /// The same seed gives the same adapter.
    pub seed: u64,
    /// The layers to change in each block. By default all: `q_proj`, `k_proj`, `v_proj`, `o_proj`,
    /// `gate_proj`, `up_proj` and `down_proj`.
    pub targets: Vec<String>,
}

impl Default for LoraOptions {
    fn default() -> Self {
        Self { rank: 8, alpha: 16.0, seed: 0, targets: TARGETS.map(String::from).into() }
    }
}

impl Decoder {
    /// Adds `adapter` to the blocks' linear layers, in place of any earlier one. An empty adapter
    /// restores the plain model, and one that does not fit leaves the decoder as it was.
    pub fn set_adapter(&mut self, adapter: &Adapter) -> Result<()> {
        let modules: HashMap<_, _> = self.modules().map(|module| (&module.name, module)).collect();
        for (name, layer) in &adapter.layers {
            let module = modules.get(name).ok_or_else(|| self.not_a_target(name))?;
            let actual = [layer.out_features(), layer.in_features()];
            let expected = [module.columns.len(), module.inputs];
            if actual != expected {
                let reason = format!("has shape {actual:?}, but the model's has {expected:?}");
                return Err(Error::Adapter { module: name.clone(), reason });
            }
            check_finite(name, layer)?;
        }
        for module in self.modules_mut() {
            module.lora = adapter.layers.get(&module.name).cloned().map(Lora::new);
        }
        Ok(())
    }

    /// An adapter that changes nothing yet. As in peft, B is zero and A is uniform within
    /// `1 / sqrt(in_features)` of zero.
    pub fn new_adapter(&self, options: &LoraOptions) -> Result<Adapter> {
        let LoraOptions { rank, alpha, seed, ref targets } = *options;
        if !(1..=self.config.hidden).contains(&rank) {
            return Err(Error::Argument("the rank must be from 1 to the model's hidden size"));
        }
        if !(alpha.is_finite() && alpha > 0.0) {
            return Err(Error::Argument("LoRA's alpha must be a positive number"));
        }
        if let Some(unknown) = targets.iter().find(|name| !TARGETS.contains(&name.as_str())) {
            return Err(self.not_a_target(unknown));
        }
        let (mut adapter, mut random) = (Adapter::default(), Random::new(seed));
        for module in self.modules() {
            if targets.iter().any(|target| module.name.ends_with(&format!(".{target}"))) {
                let bound = (module.inputs as f64).sqrt().recip();
                let uniform = |_| ((2.0 * random.uniform() - 1.0) * bound) as f32;
                let a = (0..rank * module.inputs).map(uniform).collect();
                let b = vec![0.0; module.columns.len() * rank];
                let layer = LoraLayer::new(a, b, rank, alpha / rank as f32)?;
                adapter.layers.insert(module.name.clone(), layer);
            }
        }
        Ok(adapter)
    }

    pub(super) fn modules(&self) -> impl Iterator<Item = &Module> {
        self.blocks.iter().flat_map(Block::modules)
    }

    pub(super) fn modules_mut(&mut self) -> impl Iterator<Item = &mut Module> {
        self.blocks.iter_mut().flat_map(Block::modules_mut)
    }

    fn not_a_target(&self, module: &str) -> Error {
        let (targets, blocks) = (TARGETS.join(", "), self.blocks.len());
        let reason = format!("is none of {targets} in the model's {blocks} blocks");
        Error::Adapter { module: module.into(), reason }
    }
}

pub fn check_finite(module: &str, layer: &LoraLayer) -> Result<()> {
    if layer.a().iter().chain(layer.b()).all(|value| value.is_finite()) {
        return Ok(());
    }
    Err(Error::Adapter { module: module.into(), reason: "holds a NaN or an infinity".into() })
}
