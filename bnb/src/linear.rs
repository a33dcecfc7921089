use bnb_core::ops::MatmulShape;
use bnb_core::{Error, Float, Operation, Precision, Result};

use crate::device::zeros;
use crate::{FloatTensor, Weight};

/// A frozen linear layer, `input * weight^T + bias`, that never expands its weight.
///
/// Activations are row-major slices on the host, with any number of rows.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Weight,
    bias: Option<FloatTensor>,
    out_features: usize,
    in_features: usize,
}

impl Linear {
    /// `weight` is `[out_features, in_features]`, and `bias` has a value for each output.
    pub fn new(weight: impl Into<Weight>, bias: Option<&[f32]>) -> Result<Self> {
        let weight = weight.into();
        let (out_features, in_features) = weight.matrix_shape()?;
        if let Some(actual) = bias.map(<[f32]>::len).filter(|&len| len != out_features) {
            return Err(Error::Length { what: "bias", expected: out_features, actual });
        }
        let bias = bias.map(|bias| FloatTensor::new(weight.device(), bias, &[out_features]));
        Ok(Self { bias: bias.transpose()?, weight, out_features, in_features })
    }

    /// The weight.
    pub fn weight(&self) -> &Weight {
        &self.weight
    }

    /// The length of an input row.
    pub fn in_features(&self) -> usize {
        self.in_features
    }

    /// The length of an output row.
    pub fn out_features(&self) -> usize {
        self.out_features
    }

    /// The output for `input`, at the [default precision](Precision::default_for) of its type.
    pub fn forward<T: Float>(&self, input: &[T]) -> Result<Vec<T>> {
        let rows = self.shape(input.len(), 0).rows;
        let len = rows.checked_mul(self.out_features).ok_or(Error::Overflow { what: "output" })?;
        let mut output = zeros(len)?;
        self.forward_into(input, &mut output, Precision::default_for(T::DTYPE))?;
        Ok(output)
    }

    /// Writes the output for `input`. On the host it does not allocate, once it has seen the size.
    pub fn forward_into<T: Float>(
        &self,
        input: &[T],
        output: &mut [T],
        precision: Precision,
    ) -> Result<()> {
        let (shape, weight) = (self.shape(input.len(), output.len()), self.weight.stored()?);
        let bias = self.bias.as_ref().map(FloatTensor::view);
        self.weight.device().staged(input, output, |queue, input, output| {
            queue.run(Operation::matmul(shape, input, weight, bias, output, precision)?)
        })
    }

    /// Writes the gradient of the input, `grad_output * weight`.
    pub fn backward_into<T: Float>(
        &self,
        grad_output: &[T],
        grad_input: &mut [T],
        precision: Precision,
    ) -> Result<()> {
        let (shape, weight) =
            (self.shape(grad_input.len(), grad_output.len()), self.weight.stored()?);
        self.weight.device().staged(grad_output, grad_input, |queue, input, output| {
            queue.run(Operation::matmul_transposed(shape, input, weight, output, precision)?)
        })
    }

    /// Rounds the row count up, so that the operation reports a partial row as a wrong length.
    fn shape(&self, input_len: usize, output_len: usize) -> MatmulShape {
        let rows = match self.in_features {
            0 => output_len.div_ceil(self.out_features.max(1)),
            width => input_len.div_ceil(width),
        };
        MatmulShape { rows, out_features: self.out_features, in_features: self.in_features }
    }
}
