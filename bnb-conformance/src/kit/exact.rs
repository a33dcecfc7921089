//! The problems that have one right answer, bit for bit.

#![allow(missing_docs, reason = "the fields are the arguments of the operations")]

use bnb_core::{BlockSize, DType, Operation, QuantType, Result};

use super::{Arguments, Problem, Tensor, Weight};

/// Gives the packed codes and the scales.
pub struct Quantize4bit {
    pub input: Tensor,
    pub quant_type: QuantType,
    pub block_size: BlockSize,
}

impl Problem for Quantize4bit {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.input]
    }

    fn outputs(&self) -> Vec<Tensor> {
        let len = self.input.count();
        let blocks = self.block_size.count(len);
        vec![Tensor::poisoned(DType::U8, len.div_ceil(2)), Tensor::poisoned(DType::F32, blocks)]
    }

    fn bind<'a>(&self, args: &mut Arguments<'a>) -> Result<Operation<'a>> {
        let (input, packed, absmax) = (args.input()?, args.output()?, args.output()?);
        Operation::quantize_4bit(input, self.quant_type, self.block_size, packed, absmax)
    }
}

/// Gives `len` values from `start` on.
pub struct Dequantize<'w> {
    pub source: &'w Weight,
    pub start: usize,
    pub len: usize,
    pub dtype: DType,
}

impl<'w> Dequantize<'w> {
    /// All of `source`.
    pub fn whole(source: &'w Weight, dtype: DType) -> Self {
        Self { source, start: 0, len: source.len, dtype }
    }
}

impl Problem for Dequantize<'_> {
    fn inputs(&self) -> Vec<&Tensor> {
        self.source.tensors()
    }

    fn outputs(&self) -> Vec<Tensor> {
        vec![Tensor::poisoned(self.dtype, self.len)]
    }

    fn bind<'a>(&self, args: &mut Arguments<'a>) -> Result<Operation<'a>> {
        Operation::dequantize(self.source.bind(args)?, self.start, args.output()?)
    }
}

/// Gives the codes and the scales.
pub struct QuantizeBlockwise {
    pub input: Tensor,
    pub map: Tensor,
    pub block_size: usize,
}

impl Problem for QuantizeBlockwise {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.input, &self.map]
    }

    fn outputs(&self) -> Vec<Tensor> {
        let len = self.input.count();
        let blocks = len.div_ceil(self.block_size);
        vec![Tensor::poisoned(DType::U8, len), Tensor::poisoned(DType::F32, blocks)]
    }

    fn bind<'a>(&self, args: &mut Arguments<'a>) -> Result<Operation<'a>> {
        let (input, map) = (args.input()?, args.input()?);
        Operation::quantize_blockwise(input, map, self.block_size, args.output()?, args.output()?)
    }
}

/// Gives the values.
pub struct DequantizeBlockwise {
    pub codes: Tensor,
    pub absmax: Tensor,
    pub map: Tensor,
    pub block_size: usize,
    pub dtype: DType,
}

impl DequantizeBlockwise {
    /// Decodes the `outputs` of `encoding`.
    pub fn undo(encoding: &QuantizeBlockwise, outputs: &[Tensor], dtype: DType) -> Self {
        let (codes, absmax) = (outputs[0].clone(), outputs[1].clone());
        Self { codes, absmax, map: encoding.map.clone(), block_size: encoding.block_size, dtype }
    }
}

impl Problem for DequantizeBlockwise {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.codes, &self.absmax, &self.map]
    }

    fn outputs(&self) -> Vec<Tensor> {
        vec![Tensor::poisoned(self.dtype, self.codes.count())]
    }

    fn bind<'a>(&self, args: &mut Arguments<'a>) -> Result<Operation<'a>> {
        let (codes, absmax, map) = (args.input()?, args.input()?, args.input()?);
        Operation::dequantize_blockwise(codes, absmax, map, self.block_size, args.output()?)
    }
}
