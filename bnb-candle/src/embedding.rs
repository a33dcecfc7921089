//! A frozen embedding table as a candle module.

use bnb::{Config4bit, ConfigInt8, Float, Quantization, bf16, f16};
use candle_core::{DType, Error, Module, Result, Tensor, WithDType, bail};

use crate::linear::quantize;

/// A [`bnb::Embedding`], which decodes only the rows that are asked for.
///
/// The input holds integer indices in any shape, and the output has one more axis. The table is
/// frozen.
///
/// ```
/// use bnb::ConfigInt8;
/// use bnb_candle::Embedding;
/// use candle_core::{Device, Module, Tensor};
///
/// let table = Tensor::randn(0f32, 1.0, (1000, 64), &Device::Cpu)?;
/// let layer = Embedding::quantize_int8(&bnb::Device::cpu(), &table, ConfigInt8::default())?;
/// let tokens = Tensor::new(&[[7u32, 999, 0]], &Device::Cpu)?;
/// assert_eq!(layer.forward(&tokens)?.dims(), [1, 3, 64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Embedding {
    layer: bnb::Embedding,
    dtype: DType,
}

impl Embedding {
    /// Wraps a table, such as one read from a checkpoint. Its output has the type `dtype`, which
    /// is `f32`, `f16` or `bf16`.
    pub fn new(layer: bnb::Embedding, dtype: DType) -> Result<Self> {
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            bail!("the table gives f32, f16 or bf16 vectors, not {dtype:?}");
        }
        Ok(Self { layer, dtype })
    }

    /// Quantizes a `[vectors, width]` table to 4 bits. The output has the table's type.
    pub fn quantize_4bit(device: &bnb::Device, table: &Tensor, config: Config4bit) -> Result<Self> {
        Self::quantize(device, table, Quantization::FourBit(config))
    }

    /// The same in int8. The threshold matters only to an output head that shares the table.
    pub fn quantize_int8(device: &bnb::Device, table: &Tensor, config: ConfigInt8) -> Result<Self> {
        Self::quantize(device, table, Quantization::Int8(config))
    }

    fn quantize(device: &bnb::Device, table: &Tensor, format: Quantization) -> Result<Self> {
        let layer = bnb::Embedding::new(quantize(device, table, format)?).map_err(Error::wrap)?;
        Self::new(layer, table.dtype())
    }

    /// The wrapped table.
    pub fn inner(&self) -> &bnb::Embedding {
        &self.layer
    }

    fn look_up<T: Float + WithDType>(&self, rows: &[u32], indices: &Tensor) -> Result<Tensor> {
        let values = self.layer.forward::<T>(rows).map_err(Error::wrap)?;
        let shape = indices.shape().clone().extend(&[self.layer.embedding_dim()]);
        Tensor::from_vec(values, shape, indices.device())
    }
}

impl Module for Embedding {
    fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        if !indices.dtype().is_int() {
            bail!("the table takes integer indices, not {:?}", indices.dtype());
        }
        // A cast to u32 would wrap a bad index into a good one.
        let wide = indices.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
        let narrow = |index| match u32::try_from(index) {
            Ok(row) => Ok(row),
            Err(_) => bail!("the table has no row {index}"),
        };
        let rows = wide.into_iter().map(narrow).collect::<Result<Vec<_>>>()?;
        match self.dtype {
            DType::F16 => self.look_up::<f16>(&rows, indices),
            DType::BF16 => self.look_up::<bf16>(&rows, indices),
            _ => self.look_up::<f32>(&rows, indices),
        }
    }
}
