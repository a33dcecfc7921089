//! Blockwise quantization to 4 and 8 bits.

use bnb_core::format::Normalizer;
use bnb_core::ops::{Quantize4bit, QuantizeBlockwise};
use bnb_core::reference::code_map;
use bnb_core::{Floats, Result, View};

use crate::backend::{Kernels, TASK_VALUES};
use crate::encoder::{Encoder4bit, Encoder8bit};
use crate::simd::{LANES, Lane, Simd, load_padded, with_floats};

/// A way to write a vector of normalized values as codes.
trait Codes: Sync {
    const PER_BYTE: usize;

    /// Writes as many of the codes as fit in `output`.
    fn write<S: Simd>(&self, s: S, y: S::F32, output: &mut [u8]);
}

impl Codes for Encoder4bit {
    const PER_BYTE: usize = 2;

    #[inline(always)]
    fn write<S: Simd>(&self, s: S, y: S::F32, output: &mut [u8]) {
        let mut bytes = [0; LANES / 2];
        s.store_nibbles(&mut bytes, self.encode(s, y));
        copy_clipped(bytes, output);
    }
}

impl Codes for Encoder8bit {
    const PER_BYTE: usize = 1;

    #[inline(always)]
    fn write<S: Simd>(&self, s: S, y: S::F32, output: &mut [u8]) {
        let mut bytes = [0; LANES];
        s.store_u8(&mut bytes, self.encode(s, y));
        copy_clipped(bytes, output);
    }
}

#[inline(always)]
fn copy_clipped<const N: usize>(bytes: [u8; N], output: &mut [u8]) {
    match output.first_chunk_mut() {
        Some(whole) => *whole = bytes,
        None => output.copy_from_slice(&bytes[..output.len()]),
    }
}

impl<S: Simd> Kernels<'_, S> {
    pub fn quantize_4bit(&self, op: Quantize4bit<'_>) -> Result<()> {
        let (packed, absmax) = (op.packed.into_slice()?, op.absmax.into_slice()?);
        self.quantize(
            op.input,
            op.block_size.get(),
            &Encoder4bit::new(op.quant_type),
            packed,
            absmax,
        )
    }

    pub fn quantize_blockwise(&self, op: QuantizeBlockwise<'_>) -> Result<()> {
        let encoder = Encoder8bit::new::<S>(code_map(op.map)?);
        self.quantize(
            op.input,
            op.block_size,
            &encoder,
            op.codes.into_slice()?,
            op.absmax.into_slice()?,
        )
    }

    fn quantize<C: Codes>(
        &self,
        input: View<'_>,
        block_size: usize,
        encoder: &C,
        codes: &mut [u8],
        absmax: &mut [f32],
    ) -> Result<()> {
        let (s, input) = (self.simd, input.floats()?);
        let blocks = TASK_VALUES.div_ceil(block_size);
        let step = blocks * block_size;
        let tasks = codes.chunks_mut(step / C::PER_BYTE).zip(absmax.chunks_mut(blocks)).enumerate();
        self.executor.for_each(tasks, |(task, (codes, absmax))| {
            with_floats!(Floats, input, |input| s.enter(
                #[inline(always)]
                || {
                    let blocks = input[task * step..].chunks(block_size);
                    for ((values, codes), scale) in
                        blocks.zip(codes.chunks_mut(block_size / C::PER_BYTE)).zip(absmax)
                    {
                        *scale =
                            quantize_block(s, values, values.len() == block_size, encoder, codes);
                    }
                }
            ));
        });
        Ok(())
    }
}

/// The largest of the magnitudes' bit patterns.
#[inline(always)]
pub fn max_bits<S: Simd, T: Lane>(s: S, values: &[T]) -> u32 {
    let (lines, tail) = values.as_chunks();
    let mut max = s.splat_int(0);
    for line in lines {
        max = s.max_int(max, s.magnitude(T::load(s, line)));
    }
    if !tail.is_empty() {
        max = s.max_int(max, s.magnitude(load_padded(s, tail)));
    }
    s.largest_int(max).cast_unsigned()
}

/// [`Normalizer::apply`] in each lane.
#[inline(always)]
pub fn normalize<S: Simd>(s: S, normalizer: Normalizer, x: S::F32) -> S::F32 {
    match normalizer {
        Normalizer::Multiply(reciprocal) => {
            s.min(s.max(s.mul(x, s.splat(reciprocal)), s.splat(-1.0)), s.splat(1.0))
        }
        Normalizer::Divide(scale) => s.div(x, s.splat(scale)),
        Normalizer::Zero => s.splat(0.0),
    }
}

#[inline(always)]
fn quantize_block<S: Simd, T: Lane, C: Codes>(
    s: S,
    values: &[T],
    full: bool,
    encoder: &C,
    codes: &mut [u8],
) -> f32 {
    let (scale, normalizer) = Normalizer::for_block(max_bits(s, values), full);
    let (lines, tail) = values.as_chunks();
    let (whole, rest) = codes.split_at_mut(lines.len() * LANES / C::PER_BYTE);
    for (line, codes) in lines.iter().zip(whole.chunks_exact_mut(LANES / C::PER_BYTE)) {
        s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(2048));
        encoder.write(s, normalize(s, normalizer, T::load(s, line)), codes);
    }
    if !tail.is_empty() {
        // The padding is 0, which is also what a spare nibble encodes.
        encoder.write(s, normalize(s, normalizer, load_padded(s, tail)), rest);
    }
    scale
}
