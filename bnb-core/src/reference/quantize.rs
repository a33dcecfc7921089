use super::code_map;
use crate::format::{Normalizer, nearest_code};
use crate::ops::{Quantize4bit, QuantizeBlockwise};
use crate::{Result, View};

/// Stores each block's scale and hands every normalized value to `encode`, with its index.
fn normalize(
    input: View<'_>,
    block_size: usize,
    absmax: &mut [f32],
    mut encode: impl FnMut(usize, f32),
) -> Result<()> {
    let values = input.floats()?;
    for (block, stored) in absmax.iter_mut().enumerate() {
        let start = block * block_size;
        let range = start..start + block_size.min(input.len() - start);
        let max_bits = range.clone().map(|i| values.get(i).abs().to_bits()).fold(0, u32::max);
        let (scale, normalizer) = Normalizer::for_block(max_bits, range.len() == block_size);
        *stored = scale;
        range.for_each(|i| encode(i, normalizer.apply(values.get(i))));
    }
    Ok(())
}

pub(super) fn four_bit(op: Quantize4bit<'_>) -> Result<()> {
    let packed = op.packed.into_slice::<u8>()?;
    let spare = op.quant_type.encode(0.0);
    normalize(op.input, op.block_size.get(), op.absmax.into_slice()?, |i, value| {
        let (code, byte) = (op.quant_type.encode(value), &mut packed[i / 2]);
        *byte = if i.is_multiple_of(2) { code << 4 | spare } else { *byte & 0xf0 | code };
    })
}

pub(super) fn blockwise(op: QuantizeBlockwise<'_>) -> Result<()> {
    let (map, codes) = (code_map(op.map)?, op.codes.into_slice::<u8>()?);
    normalize(op.input, op.block_size, op.absmax.into_slice()?, |i, value| {
        codes[i] = nearest_code(map, value);
    })
}
