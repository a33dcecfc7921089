//! Reads a model's tensors by name, in the format that the caller chose.
//!
//! [`Decoder::check`] must have passed, since no shape is compared here.

use std::collections::HashMap;

use bnb::checkpoint::{Checkpoint, TensorInfo};
use bnb::convert::OnLoading;
use bnb::family::{Decoder, TensorShape};
use bnb::{Device, FloatTensor, Quantization, Weight};

use crate::{Error, Result};

pub struct Loader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub decoder: &'a Decoder,
    pub device: &'a Device,
    /// Applies to the layers' projections and experts.
    pub on_loading: OnLoading,
    /// Leaves experts out of that.
    pub float_experts: bool,
    /// Whether 4-bit weights take the layout that the device multiplies fastest.
    pub repacks: bool,
    /// Weights to take in place of the checkpoint's.
    pub replaced: HashMap<String, Weight>,
}

impl<'a> Loader<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        decoder: &'a Decoder,
        device: &'a Device,
        quantization: Option<Quantization>,
    ) -> Self {
        let replaced = HashMap::new();
        Self {
            checkpoint,
            decoder,
            device,
            on_loading: OnLoading::new(checkpoint, quantization),
            float_experts: false,
            repacks: false,
            replaced,
        }
    }

    /// The weight of a projection or of experts.
    pub fn weight(&self, name: &str) -> Result<Weight> {
        let tensor = self.checkpoint.tensor(name)?;
        self.weight_as(name, self.quantization_of(tensor))
    }

    /// Any weight: in `quantization`, or without one as it is stored.
    pub fn weight_as(&self, name: &str, quantization: Option<Quantization>) -> Result<Weight> {
        if let Some(weight) = self.replaced.get(name) {
            return Ok(weight.clone());
        }
        let stored = self.checkpoint.tensor(name)?.quantization;
        if stored.zip(quantization).is_some_and(|(stored, asked)| !stored.serves_as(asked)) {
            return Err(Error::AlreadyQuantized(name.into()));
        }
        Ok(self.checkpoint.weight(name, self.device, quantization)?)
    }

    /// Whether the weight `name` comes in MXFP4.
    pub fn is_mxfp4(&self, name: &str) -> bool {
        !self.replaced.contains_key(name)
            && self.checkpoint.tensor(name).is_ok_and(TensorInfo::is_mxfp4)
    }

    /// One weight with the rows of all `weights`, unless they cannot be joined.
    pub fn join(&self, weights: &[Weight]) -> Result<Option<Weight>> {
        if self.repacks
            && let Some(repacked) = Weight::repack(weights)?
        {
            return Ok(Some(repacked));
        }
        match weights {
            [weight] => Ok(Some(weight.clone())),
            _ => Ok(Weight::stack(weights)?),
        }
    }

    fn quantization_of(&self, tensor: &TensorInfo) -> Option<Quantization> {
        let stays_in_float = self.float_experts && tensor.is_expert();
        self.on_loading.format(tensor).filter(|_| !stays_in_float)
    }

    /// The factors that a norm's weight `name` stands for, on the host.
    pub fn norm_factors(&self, name: &str) -> Result<Vec<f32>> {
        let mut factors = self.checkpoint.floats::<f32>(name)?;
        if self.decoder.norms_add_one {
            factors.iter_mut().for_each(|factor| *factor += 1.0);
        }
        Ok(factors)
    }

    /// A small tensor as it is stored, in `f32`.
    pub fn vector(&self, tensor: &TensorShape) -> Result<FloatTensor> {
        self.upload(&self.checkpoint.floats::<f32>(&tensor.name)?)
    }

    pub fn upload(&self, values: &[f32]) -> Result<FloatTensor> {
        Ok(FloatTensor::new(self.device, values, &[values.len()])?)
    }

    /// About how many bytes the model will hold.
    pub fn bytes(&self) -> usize {
        let trunk = self.decoder.scope();
        let layers = trunk.child("layers");
        let bytes = |tensor: &TensorInfo| {
            let is_layer_matrix = tensor.shape.len() > 1 && layers.contains(&tensor.name);
            let bits = match self.quantization_of(tensor).filter(|_| is_layer_matrix) {
                // Each block of 32 gets a scale in `f32`.
                _ if tensor.is_mxfp4() => 5.0,
                None => return tensor.bytes as usize,
                Some(Quantization::FourBit(config)) => 4.0 + 32.0 / config.block_size.get() as f64,
                Some(_) => 8.0,
            };
            let values: usize = tensor.shape.iter().product();
            (values as f64 * bits / 8.0) as usize
        };
        let in_file = self.decoder.layer_inputs.map(|inputs| inputs.table(&trunk).name);
        let is_loaded = |tensor: &&TensorInfo| {
            !self.decoder.passes_by(&tensor.name) && in_file.as_ref() != Some(&tensor.name)
        };
        self.checkpoint.tensors().iter().filter(is_loaded).map(bytes).sum()
    }
}
