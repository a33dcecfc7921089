//! A linear layer's passes, composed from operations, so that every backend has them.

use crate::format::Threshold;
use crate::ops::{Int8Rows, MatmulShape, Outliers, Stored};
use crate::{Buffer, DType, Error, Operation, Precision, Queue, Result, View, ViewMut};

/// Runs a layer's matmul in a 16-bit type, whatever its input's type and on any device.
///
/// The input and the bias are rounded to that type, and the output has it. Scales, sums and
/// optimizer state stay `f32`, and the weight stays as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Autocast(DType);

impl Autocast {
    /// `dtype` is `f16` or `bf16`.
    pub fn new(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F16 | DType::BF16 => Ok(Self(dtype)),
            actual => {
                Err(Error::DType { what: "autocast", expected: "float16 or bfloat16", actual })
            }
        }
    }

    /// The type of the output.
    pub fn dtype(self) -> DType {
        self.0
    }

    /// A rounded copy of `values`, unless they have the type already.
    fn cast(self, queue: &mut Queue, values: View<'_>) -> Result<Option<Buffer>> {
        if values.dtype() == self.0 {
            return Ok(None);
        }
        let mut cast = queue.allocate(self.0, values.len())?;
        queue.run(Operation::dequantize(Stored::Float(values), 0, cast.view_mut())?)?;
        Ok(Some(cast))
    }
}

/// A frozen linear layer over borrowed memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Layer<'a> {
    /// The sizes.
    pub shape: MatmulShape,
    /// With [`Stored::Int8`] the forward pass is LLM.int8(), which quantizes the input too.
    pub weight: Stored<'a>,
    /// A float for each output feature.
    pub bias: Option<View<'a>>,
    /// Which activations stay out of an int8 product.
    pub threshold: Option<Threshold>,
    /// `None` for the default of the input's type, after any autocast.
    pub precision: Option<Precision>,
    /// If set, the output must have its type.
    pub autocast: Option<Autocast>,
}

impl<'a> Layer<'a> {
    /// No bias, threshold or autocast, and the default precision.
    pub fn new(shape: MatmulShape, weight: Stored<'a>) -> Self {
        Self { shape, weight, bias: None, threshold: None, precision: None, autocast: None }
    }

    /// `output = input * weight^T + bias`.
    pub fn forward(&self, queue: &mut Queue, input: View<'_>, output: ViewMut<'_>) -> Result<()> {
        let cast_input = self.autocast(queue, input, &output)?;
        let cast_bias =
            self.bias.map(|bias| self.autocast(queue, bias, &output)).transpose()?.flatten();
        let input = cast_input.as_ref().map_or(input, Buffer::view);
        let bias = cast_bias.as_ref().map(Buffer::view).or(self.bias);
        match (self.weight, self.threshold) {
            (Stored::Int8(weight), _) => self.forward_int8(queue, input, weight, bias, output),
            (_, Some(_)) => Err(Error::invalid("outlier threshold", "it needs an int8 weight")),
            (weight, None) => queue.run(Operation::matmul(
                self.shape,
                input,
                weight,
                bias,
                output,
                self.precision(input),
            )?),
        }
    }

    /// `grad_input = grad_output * weight`, with the decoded weight in every format.
    pub fn backward(
        &self,
        queue: &mut Queue,
        grad_output: View<'_>,
        grad_input: ViewMut<'_>,
    ) -> Result<()> {
        let cast = self.autocast(queue, grad_output, &grad_input)?;
        let input = cast.as_ref().map_or(grad_output, Buffer::view);
        queue.run(Operation::matmul_transposed(
            self.shape,
            input,
            self.weight,
            grad_input,
            self.precision(input),
        )?)
    }

    fn precision(&self, input: View<'_>) -> Precision {
        self.precision.unwrap_or(Precision::default_for(input.dtype()))
    }

    fn autocast(
        &self,
        queue: &mut Queue,
        values: View<'_>,
        output: &ViewMut<'_>,
    ) -> Result<Option<Buffer>> {
        match self.autocast {
            None => Ok(None),
            Some(autocast) if autocast.0 == output.dtype() => autocast.cast(queue, values),
            Some(autocast) => Err(Error::DType {
                what: "output",
                expected: autocast.0.name(),
                actual: output.dtype(),
            }),
        }
    }

    fn forward_int8(
        &self,
        queue: &mut Queue,
        input: View<'_>,
        weight: Int8Rows<'_>,
        bias: Option<View<'_>>,
        output: ViewMut<'_>,
    ) -> Result<()> {
        let MatmulShape { rows, out_features, in_features: width } = self.shape;
        if [weight.rows(), weight.columns()] != [out_features, width] {
            let reason = format!(
                "it is {} x {}, not {out_features} x {width}",
                weight.rows(),
                weight.columns()
            );
            return Err(Error::invalid("weight", reason));
        }
        // The codes come first, where they are aligned as the whole buffer is.
        let code_bytes = input.len().next_multiple_of(4);
        let bytes = rows.saturating_add(width).saturating_mul(4).saturating_add(code_bytes);
        queue.with_intermediate(bytes, |queue, memory| {
            let (codes, rest) = memory.split_at(code_bytes)?;
            let (mut scales, columns) = rest.cast(DType::F32)?.split_at(rows)?;
            let mut codes = codes.slice(0..input.len())?.cast(DType::I8)?;
            let mut columns = columns.cast(DType::I32)?;
            let outliers = self.threshold.map(|threshold| (threshold, columns.reborrow()));
            queue.run(Operation::quantize_int8_rows(
                [rows, width],
                input,
                codes.reborrow(),
                scales.reborrow(),
                outliers,
            )?)?;
            let quantized = Int8Rows::new([rows, width], codes.as_view(), scales.as_view())?;
            let outliers = self.threshold.map(|_| Outliers { columns: columns.as_view(), input });
            queue.run(Operation::matmul_int8_scaled(quantized, weight, bias, outliers, output)?)
        })
    }
}
