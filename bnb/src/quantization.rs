//! The formats that weights can be quantized to.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{BlockSize, Config4bit, ConfigInt8, Error, Result};

/// A way to store weights in fewer bits.
///
/// In JSON it is `{"quant": "nf4", "block_size": 64, "double_quant": false}` or
/// `{"quant": "int8", "threshold": 6.0}`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Fields", into = "Fields")]
#[non_exhaustive]
pub enum Quantization {
    /// NF4 or FP4.
    FourBit(Config4bit),
    /// LLM.int8().
    Int8(ConfigInt8),
}

impl Quantization {
    /// Whether both give a float weight the same codes. Nested scales and int8's threshold have no
    /// bearing on those.
    pub fn has_same_codes(self, other: Self) -> bool {
        match (self, other) {
            (Self::FourBit(one), Self::FourBit(other)) => {
                one.quant_type == other.quant_type && one.block_size == other.block_size
            }
            (Self::Int8(_), Self::Int8(_)) => true,
            _ => false,
        }
    }

    /// Whether a checkpoint in this format can be loaded as it is where `asked` is wanted.
    ///
    /// Its blocks and scales may be any, since calibration chooses those for each tensor.
    pub fn serves_as(self, asked: Self) -> bool {
        match (self, asked) {
            (Self::FourBit(stored), Self::FourBit(asked)) => stored.quant_type == asked.quant_type,
            _ => self == asked,
        }
    }

    /// How many scales a tensor of this shape has.
    pub(crate) fn scale_count(self, shape: &[usize]) -> usize {
        match self {
            Self::FourBit(config) => config.block_size.count(shape.iter().product()),
            Self::Int8(_) => shape.iter().rev().skip(1).product(),
        }
    }
}

impl fmt::Display for Quantization {
    /// Such as `nf4`, or `fp4 in blocks of 32 with nested scales`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::FourBit(config) => {
                write!(f, "{}", config.quant_type)?;
                if config.block_size != BlockSize::DEFAULT {
                    write!(f, " in blocks of {}", config.block_size)?;
                }
                f.write_str(if config.double_quant { " with nested scales" } else { "" })
            }
            Self::Int8(config) if config == ConfigInt8::default() => f.write_str("int8"),
            Self::Int8(config) => write!(f, "int8 with a threshold of {}", config.threshold()),
        }
    }
}

/// The form in JSON.
#[derive(Deserialize, Serialize)]
struct Fields {
    quant: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    block_size: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    double_quant: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    threshold: Option<f32>,
}

impl From<Quantization> for Fields {
    fn from(quantization: Quantization) -> Self {
        match quantization {
            Quantization::FourBit(config) => Self {
                quant: config.quant_type.name().into(),
                block_size: Some(config.block_size.get()),
                double_quant: Some(config.double_quant),
                threshold: None,
            },
            Quantization::Int8(config) => Self {
                quant: "int8".into(),
                block_size: None,
                double_quant: None,
                threshold: Some(config.threshold()),
            },
        }
    }
}

impl TryFrom<Fields> for Quantization {
    type Error = Error;

    fn try_from(fields: Fields) -> Result<Self> {
        if fields.quant == "int8" {
            let usual = ConfigInt8::default();
            let threshold = fields.threshold.unwrap_or(usual.threshold());
            return usual.with_threshold(threshold).map(Self::Int8);
        }
        let block_size = fields.block_size.map_or(Ok(BlockSize::DEFAULT), BlockSize::new)?;
        let config = Config4bit::new(fields.quant.parse()?)
            .with_block_size(block_size)
            .with_double_quant(fields.double_quant.unwrap_or(false));
        Ok(Self::FourBit(config))
    }
}
