//! What a conversion tells its caller.

use std::fmt;

use crate::Quantization;

/// How far a conversion has come, in bytes of the tensors that it reads.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The tensor being converted.
    pub tensor: &'a str,
    /// The bytes done so far.
    pub done: u64,
    /// The bytes in all.
    pub total: u64,
}

/// What a conversion did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The size of the input's weight files.
    pub bytes_in: u64,
    /// The size of the output's weight files.
    pub bytes_out: u64,
    /// One entry per tensor of the input.
    pub tensors: Vec<TensorReport>,
    /// What the user should know before relying on the output.
    pub warnings: Vec<Warning>,
}

/// What became of one tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorReport {
    /// Its name in the output.
    pub name: String,
    /// Its shape in the output.
    pub shape: Vec<usize>,
    /// Its size in the input, with any scales and tables.
    pub bytes_in: u64,
    /// Its size in the output, likewise.
    pub bytes_out: u64,
    /// What was done with it.
    pub outcome: Outcome,
}

/// What was done with a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// It was quantized.
    #[non_exhaustive]
    Quantized {
        /// The format that it got.
        format: Quantization,
        /// The L2 norm of the change, over that of the tensor. Includes double quantization.
        relative_error: f64,
    },
    /// Quantizing left it as it was.
    Float(FloatReason),
    /// It is not in the output.
    Omitted(OmitReason),
    /// It was decoded to floats.
    Dequantized,
    /// An adapter was added to it.
    Merged,
    /// Dequantizing or merging copied it, in the float type asked for if there was one.
    Copied,
}

/// Why a tensor was not quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FloatReason {
    /// It is a bias, a norm, a buffer or anything else that is no linear layer's matrix.
    NotLinear,
    /// It is an embedding table.
    Embedding,
    /// It is the model's last layer.
    OutputHead,
    /// It belongs to a mixture of experts, stored per expert or fused.
    Expert,
    /// It chooses among experts.
    Router,
    /// The architecture demands float for it.
    Architecture,
    /// transformers splits or reorders it as it loads it.
    Reshaped,
    /// The table of architectures does not say what it is.
    Unknown,
    /// The options skip it.
    Skipped,
    /// The options name other tensors.
    NotSelected,
    /// The [layout](super::Layout) spares it, because rounding it would cost the most.
    Sensitive,
    /// It is a linear layer that a quantized input has in float.
    AsStored,
}

/// Why a tensor is not in the output. transformers would not save it either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OmitReason {
    /// It is a copy of the embedding that it is tied to.
    TiedHead,
    /// It is a buffer that transformers now computes.
    ObsoleteBuffer,
}

/// A way in which a sound output may disappoint.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// Experts were left in float.
    #[non_exhaustive]
    ExpertsInFloat {
        /// How many tensors.
        tensors: usize,
        /// Their share of the input's bytes.
        percent: u64,
        /// Whether [`QuantizeOptions::experts`](super::QuantizeOptions::experts) takes this model.
        can_be_quantized: bool,
    },
    /// Matrices were left in float that one would expect to be quantized.
    #[non_exhaustive]
    LeftInFloat {
        /// Their names, in which `*` stands for a number.
        tensors: Vec<String>,
        /// Why.
        reason: FloatReason,
    },
    /// Experts in MXFP4 were written as floats, which are nearly four times as large.
    Mxfp4Decoded,
    /// The output's type is too coarse for the change that an adapter makes.
    #[non_exhaustive]
    AdapterBlurred {
        /// The L2 norm of the rounding error, as a share of that of the change.
        percent: u64,
    },
    /// The architecture is not one that we know, so the choice of layers could not be checked.
    Unchecked,
    /// Calibration could not choose some codes, which are the nearest ones instead.
    #[non_exhaustive]
    Uncalibrated {
        /// The tensor's name, in which `*` stands for anything.
        tensor: String,
        /// Why.
        reason: String,
    },
    /// Quantizing lost much of the change that an adapter makes.
    #[non_exhaustive]
    AdapterLost {
        /// The share of the change that is left.
        percent_kept: u64,
    },
}

/// For code that chooses the codes of a [`Conversion`](super::Conversion), and adds to its report.
impl Warning {
    /// [`Warning::Uncalibrated`] for `tensor`, in whose name `*` stands for anything.
    pub fn uncalibrated(tensor: &str, reason: &str) -> Self {
        Self::Uncalibrated { tensor: tensor.into(), reason: reason.into() }
    }

    /// [`Warning::AdapterLost`], from the share of the change that is left, between 0 and 1.
    pub fn adapter_lost(share_kept: f64) -> Self {
        Self::AdapterLost { percent_kept: (100.0 * share_kept).round() as u64 }
    }
}

impl fmt::Display for FloatReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotLinear => "not a linear layer's matrix",
            Self::Embedding => "embedding",
            Self::OutputHead => "output head",
            Self::Expert => "expert",
            Self::Router => "expert router",
            Self::Architecture => "the architecture needs it in float",
            Self::Reshaped => "transformers splits or reorders it as it loads it",
            Self::Unknown => "not known to be a linear layer",
            Self::Skipped => "skipped on request",
            Self::NotSelected => "not selected",
            Self::AsStored => "the quantized model has it in float",
            Self::Sensitive => "rounding it would cost the most",
        })
    }
}

impl fmt::Display for OmitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TiedHead => "tied to the embedding",
            Self::ObsoleteBuffer => "obsolete buffer",
        })
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unchecked => f.write_str(
                "the architecture is unknown, so there is no telling whether transformers can run \
                 the result: it cannot if it renames the model's layers, or ties a head that is not \
                 called `lm_head`"
            ),
            Self::LeftInFloat { tensors, reason: FloatReason::Expert } => write!(
                f,
                "experts stay in float, since nothing loads their layout quantized: `{}`",
                tensors.join("`, `")
            ),
            Self::LeftInFloat { tensors, reason } => {
                write!(f, "left in float ({reason}): `{}`", tensors.join("`, `"))
            }
            Self::Uncalibrated { tensor, reason } => {
                write!(f, "tensor `{tensor}` is rounded without calibration: {reason}")
            }
            Self::AdapterLost { percent_kept: 0 } => f.write_str(
                "none of the adapter's change survives quantizing, and the result may be worse than \
                 the model without it; keep the adapter apart, or choose int8"
            ),
            Self::AdapterLost { percent_kept } => write!(
                f,
                "only {percent_kept}% of the adapter's change survives quantizing; keep the \
                 adapter apart, or choose int8"
            ),
            Self::AdapterBlurred { percent } => write!(
                f,
                "rounding the merged weights errs by {percent}% of the adapter's change; \
                 f32 would keep it"
            ),
            Self::Mxfp4Decoded => f.write_str(
                "the experts grew from MXFP4 to bf16, because transformers cannot load MXFP4 beside \
                 other quantized layers; the input is smaller, and runs as it is"
            ),
            Self::ExpertsInFloat { tensors, percent, .. } => write!(
                f,
                "{tensors} expert tensors, {percent}% of the model's bytes, stay in float: \
                 transformers fuses experts as it loads them, and cannot load those quantized"
            ),
        }
    }
}
