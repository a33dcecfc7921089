//! Writes one tensor of a quantized model.

use super::distortion::{Distortion, Survival};
use super::folder::Writer;
use super::layout::Layout;
use super::merge::Rounding;
use super::select::{Action, Choice};
use super::source::Source;
use super::split::Split;
use super::stream;
use crate::checkpoint::{
    ErrorKind, FourBitLayout, Int8Layout, Result, TensorInfo, TensorSpec, file_dtype,
    first_non_finite, with_float,
};
use crate::device::zeros;
use crate::{
    Config4bit, ConfigInt8, DType, NestedScales, Parts4bit, Quantization, StoredScales, Tensor4bit,
    TensorInt8, View, Weight,
};

pub(super) struct Encoder<'a> {
    pub source: &'a Source<'a>,
    pub quantization: Quantization,
    pub layout: &'a Layout,
    pub survival: Survival,
}

/// What quantizing one tensor came to.
pub(super) struct Encoded {
    pub relative_error: f64,
    pub json_bytes: usize,
}

impl Encoder<'_> {
    /// The format that `tensor` gets if it is quantized.
    pub fn format(&self, tensor: &TensorInfo) -> Quantization {
        self.layout.format(&tensor.name, self.quantization)
    }

    /// Writes a tensor that stays in float.
    pub fn copy(&self, choice: &Choice<'_>, writer: &mut Writer) -> Result<()> {
        let source = self.source;
        let Choice { tensor, name, .. } = choice;
        if let Some(split) = Split::of(source.input, choice) {
            return split.write(self, writer).map(drop);
        }
        if !self.rewrites(choice) {
            return stream::copy(source.input, tensor, name, source.device, writer);
        }
        let dtype = self.float_type(choice.tensor)?;
        let mut rounding = Rounding::default();
        with_float!(dtype, T => rounding.add_change::<T>(source, tensor, &mut drop, &mut |sums| {
            writer.append(name, bytemuck::cast_slice(sums))
        }))
    }

    /// Whether a tensor that stays in float needs more than a copy of its bytes.
    fn rewrites(&self, choice: &Choice<'_>) -> bool {
        self.source.differs_from_input(&choice.tensor.name) || choice.tensor.is_mxfp4()
    }

    /// Writes the codes that were `chosen`, or those that keep an adapter's change, or the nearest.
    pub fn encode(
        &mut self,
        choice: &Choice<'_>,
        chosen: Option<Parts4bit>,
        writer: &mut Writer,
        advance: &mut dyn FnMut(usize),
    ) -> Result<Encoded> {
        let _span = tracing::debug_span!("quantize_tensor", name = choice.tensor.name).entered();
        let source = self.source;
        let failed = |error| source.device_error(choice.tensor, error);
        if let Some(split) = Split::of(source.input, choice) {
            return split.write(self, writer);
        }
        let format = self.format(choice.tensor);
        let weight = match chosen {
            Some(parts) => {
                Some(Tensor4bit::from_parts(source.device, parts).map_err(failed)?.into())
            }
            None => match source.as_sum(choice.tensor)? {
                Some(sum) => {
                    let shape = source.matrix_order(choice.tensor).shape;
                    sum.quantize(format, &shape).map_err(failed)?
                }
                None => None,
            },
        };
        match (weight, format) {
            (Some(weight), _) => self.write_whole(choice, &weight, writer, advance),
            (None, Quantization::FourBit(config)) => {
                self.encode_4bit(choice, config, writer, advance)
            }
            (None, Quantization::Int8(config)) => self.encode_int8(choice, config, writer, advance),
        }
    }

    /// Writes a `weight` that is quantized already, and measures it against the source.
    fn write_whole(
        &mut self,
        choice: &Choice<'_>,
        weight: &Weight,
        writer: &mut Writer,
        advance: &mut dyn FnMut(usize),
    ) -> Result<Encoded> {
        let source = self.source;
        let failed = |error| source.device_error(choice.tensor, error);
        let json_bytes = self.write_weight(choice.tensor, &choice.name, weight, writer)?;

        let mut distortion = Distortion::default();
        let mut decoded = Vec::new();
        let mut done = 0;
        source.for_each_merged_chunk(choice.tensor, 1, advance, &mut |chunk, change| {
            decoded.resize(chunk.len(), 0f32);
            weight.dequantize_range(done, &mut decoded).map_err(failed)?;
            distortion.add(chunk, &decoded);
            self.survival.add(chunk, &decoded, change);
            done += chunk.len();
            Ok(())
        })?;
        Ok(Encoded { relative_error: distortion.relative(), json_bytes })
    }

    /// Writes the `weight` that was made from `tensor` under `name`, and returns the bytes of its JSON.
    pub fn write_weight(
        &self,
        tensor: &TensorInfo,
        name: &str,
        weight: &Weight,
        writer: &mut Writer,
    ) -> Result<usize> {
        let failed = |error| self.source.device_error(tensor, error);
        match weight {
            Weight::FourBit(weight) => {
                let parts = weight.to_parts().map_err(failed)?;
                writer.append(name, &parts.packed)?;
                let dtype = self.float_type(tensor)?;
                FourBitLayout::new(name, weight.config(), dtype, weight.shape())
                    .write_scales(&parts.scales, writer)
            }
            Weight::Int8(quantized) => {
                let parts = quantized.to_parts().map_err(failed)?;
                writer.append(name, bytemuck::cast_slice(&parts.codes))?;
                int8_layout(name, weight.shape()).write_scales(&parts.scales, writer).map(|()| 0)
            }
            Weight::Float(_) | Weight::Repacked(_) => unreachable!("the weight was just quantized"),
        }
    }

    fn layout_4bit(&self, choice: &Choice<'_>, config: Config4bit) -> Result<FourBitLayout> {
        let dtype = self.float_type(choice.tensor)?;
        let shape = self.source.matrix_order(choice.tensor).shape;
        Ok(FourBitLayout::new(&choice.name, config, dtype, &shape))
    }

    fn layout_int8(&self, choice: &Choice<'_>) -> Int8Layout {
        int8_layout(&choice.name, &self.source.matrix_order(choice.tensor).shape)
    }

    pub fn float_type(&self, tensor: &TensorInfo) -> Result<DType> {
        let Source { input, device, .. } = *self.source;
        let name = &tensor.name;
        input.quantized_dtype(name).map_or_else(|| Ok(input.values(name, device)?.dtype()), Ok)
    }

    /// The parts of a weight with this `name` and `shape`, which is made from `tensor`.
    pub fn quantized_specs(
        &self,
        tensor: &TensorInfo,
        name: &str,
        shape: &[usize],
    ) -> Result<Vec<TensorSpec>> {
        let dtype = self.float_type(tensor)?;
        Ok(match self.format(tensor) {
            Quantization::FourBit(config) => FourBitLayout::new(name, config, dtype, shape).specs(),
            Quantization::Int8(_) => int8_layout(name, shape).specs(),
        })
    }

    pub fn specs(&self, choice: &Choice<'_>) -> Result<Vec<TensorSpec>> {
        if let Some(split) = Split::of(self.source.input, choice) {
            return split.specs(self);
        }
        Ok(match choice.action {
            Action::Quantize => {
                let shape = self.source.matrix_order(choice.tensor).shape;
                self.quantized_specs(choice.tensor, &choice.name, &shape)?
            }
            Action::Keep(_) if self.rewrites(choice) => {
                vec![TensorSpec::new(
                    &choice.name,
                    file_dtype(self.float_type(choice.tensor)?),
                    &self.source.float_order(choice.tensor).shape,
                )]
            }
            Action::Keep(_) => {
                vec![stream::copy_spec(self.source.input, choice.tensor, &choice.name)?]
            }
            Action::Omit(_) => Vec::new(),
        })
    }

    /// Streams the codes to `writer` in whole rows, each of which has its own scale.
    fn encode_int8(
        &mut self,
        choice: &Choice<'_>,
        config: ConfigInt8,
        writer: &mut Writer,
        advance: &mut dyn FnMut(usize),
    ) -> Result<Encoded> {
        let Source { input, device, .. } = *self.source;
        let name = &choice.tensor.name;
        let failed = |error| input.error(ErrorKind::Device, name, error);
        let [height, width] = self.layout_int8(choice).shape;
        // Rows of no length are never visited, and keep the scale 0.
        let mut scales = zeros::<f32>(height).map_err(failed)?;
        let mut rows_done = 0;
        let mut distortion = Distortion::default();
        let mut decoded = Vec::new();
        self.source.for_each_merged_chunk(
            choice.tensor,
            width,
            advance,
            &mut |chunk, change| {
                let rows = chunk.len() / width;
                let piece =
                    TensorInt8::quantize(device, chunk, &[rows, width], config).map_err(failed)?;
                let parts = piece.to_parts().map_err(failed)?;
                decoded.resize(chunk.len(), 0f32);
                Weight::from(piece).dequantize_range(0, &mut decoded).map_err(failed)?;
                // Other readers multiply a code by its scale first.
                if parts.scales.iter().any(|scale| !(127.0 * scale).is_finite()) {
                    let cause = "its values are too large to be decoded from int8";
                    return Err(input.error(ErrorKind::NonFinite, name, cause));
                }
                self.survival.add(chunk, &decoded, change);
                distortion.add_blocks(width, chunk, &decoded, &parts.scales);
                scales[rows_done..][..rows].copy_from_slice(&parts.scales);
                rows_done += rows;
                writer.append(&choice.name, bytemuck::cast_slice(&parts.codes))
            },
        )?;
        self.layout_int8(choice).write_scales(&scales, writer)?;
        Ok(Encoded { relative_error: distortion.relative(), json_bytes: 0 })
    }

    /// Streams the codes to `writer`. The scales follow, since nesting needs them all.
    fn encode_4bit(
        &mut self,
        choice: &Choice<'_>,
        config: Config4bit,
        writer: &mut Writer,
        advance: &mut dyn FnMut(usize),
    ) -> Result<Encoded> {
        let Source { input, device, .. } = *self.source;
        let name = &choice.tensor.name;
        let failed = |error| input.error(ErrorKind::Device, name, error);
        let block = config.block_size.get();
        let blocks = config.block_size.count(choice.tensor.shape.iter().product());
        let mut exact = Vec::with_capacity(blocks);
        let mut distortion = Distortion::new(config.double_quant, blocks);
        let mut decoded = Vec::new();
        self.source.for_each_merged_chunk(choice.tensor, 1, advance, &mut |chunk, change| {
            let plain = config.with_double_quant(false);
            let piece =
                Tensor4bit::quantize(device, chunk, &[chunk.len()], plain).map_err(failed)?;
            decoded.resize(chunk.len(), 0f32);
            piece.dequantize_range(0, &mut decoded).map_err(failed)?;
            let parts = piece.to_parts().map_err(failed)?;
            let StoredScales::Plain(scales) = &parts.scales else {
                unreachable!("double quantization is off");
            };
            self.survival.add(chunk, &decoded, change);
            distortion.add_blocks(block, chunk, &decoded, scales);
            exact.extend_from_slice(scales);
            writer.append(&choice.name, &parts.packed)
        })?;

        let scales = if config.double_quant {
            let nesting = NestedScales::fit(device, &exact).map_err(failed)?;
            let stored = nesting.scales.decode().map_err(failed)?;
            if first_non_finite(&stored).is_some() {
                let cause = "its scales are too large for double quantization";
                return Err(input.error(ErrorKind::NonFinite, name, cause));
            }
            if nesting.is_refitted {
                distortion = self.round_again(choice, config, &stored, writer)?;
            } else {
                distortion.change_scales(&exact, &stored);
            }
            StoredScales::Nested(nesting.scales)
        } else {
            StoredScales::Plain(exact)
        };
        let json_bytes = self.layout_4bit(choice, config)?.write_scales(&scales, writer)?;
        Ok(Encoded { relative_error: distortion.relative(), json_bytes })
    }

    /// Replaces the codes that were written by the nearest ones under the `stored` scales.
    fn round_again(
        &self,
        choice: &Choice<'_>,
        config: Config4bit,
        mut stored: &[f32],
        writer: &mut Writer,
    ) -> Result<Distortion> {
        let failed = |error| self.source.input.error(ErrorKind::Device, &choice.tensor.name, error);
        let mut distortion = Distortion::default();
        writer.restart(&choice.name);
        self.source.for_each_merged_chunk(choice.tensor, 1, &mut drop, &mut |chunk, _| {
            let (scales, rest) = stored.split_at(config.block_size.count(chunk.len()));
            stored = rest;
            let mut packed = vec![0; chunk.len().div_ceil(2)];
            config.pack_under(View::new(chunk), scales, &mut packed).map_err(failed)?;
            distortion.add_packed(chunk, config, &packed, scales);
            writer.append(&choice.name, &packed)
        })?;
        Ok(distortion)
    }
}

fn int8_layout(name: &str, shape: &[usize]) -> Int8Layout {
    Int8Layout::new(name, shape).expect("only matrices and stacks of them are selected")
}
