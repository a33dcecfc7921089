//! Reads a decoder's tensors, and checks each shape against the configuration.

use bnb::checkpoint::Checkpoint;
use bnb::{Device, Linear, Quantization, Weight};

use super::norm::Norm;
use super::projection::Projection;
use crate::{Error, Result};

pub struct Loader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub device: &'a Device,
    /// Applies to the projections alone.
    pub quantization: Option<Quantization>,
    pub norm_epsilon: f32,
}

impl Loader<'_> {
    pub fn norm(&self, module: &str, width: usize) -> Result<Norm> {
        Ok(Norm::new(self.vector(&format!("{module}.weight"), width)?, self.norm_epsilon))
    }

    /// The linear layers `{parent}.{name}`, each with its number of outputs, as one projection.
    pub fn projection(
        &self,
        parent: &str,
        parts: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Result<Projection> {
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for &(name, outputs) in parts {
            let module = format!("{parent}.{name}");
            weights.push(self.weight(&module, [outputs, inputs], self.quantization)?);
            biases.push(
                has_bias.then(|| self.vector(&format!("{module}.bias"), outputs)).transpose()?,
            );
        }
        if parts.len() > 1
            && let Some(stacked) = Weight::stack(&weights)?
        {
            weights = vec![stacked];
            biases = vec![has_bias.then(|| biases.into_iter().flatten().flatten().collect())];
        }
        let layers = weights
            .into_iter()
            .zip(biases)
            .map(|(weight, bias)| Linear::new(weight, bias.as_deref()));
        Ok(Projection::new(layers.collect::<bnb::Result<_>>()?, parent, parts))
    }

    pub fn weight(
        &self,
        module: &str,
        shape: [usize; 2],
        quantization: Option<Quantization>,
    ) -> Result<Weight> {
        let name = format!("{module}.weight");
        let stored = self.checkpoint.tensor(&name)?;
        check_shape(&name, &shape, &stored.shape)?;
        if stored.quantization.zip(quantization).is_some_and(|(stored, asked)| stored != asked) {
            return Err(Error::AlreadyQuantized(name));
        }
        Ok(self.checkpoint.weight(&name, self.device, quantization)?)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        check_shape(name, &[len], &self.checkpoint.tensor(name)?.shape)?;
        Ok(self.checkpoint.floats(name)?)
    }
}

fn check_shape(name: &str, expected: &[usize], actual: &[usize]) -> Result<()> {
    if expected == actual {
        return Ok(());
    }
    Err(Error::Shape { name: name.into(), expected: expected.into(), actual: actual.into() })
}
