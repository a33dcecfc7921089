//! Turns a float checkpoint into a quantized one, and back, a chunk at a time.
//!
//! The output is a folder that transformers loads. It appears complete or not at all.
//!
//! ```no_run
//! use bnb::checkpoint::Checkpoint;
//! use bnb::convert::{self, QuantizeOptions};
//! use bnb::{Config4bit, Device, QuantType, Quantization};
//!
//! let input = Checkpoint::open("SmolLM2-135M-Instruct")?;
//! let options = QuantizeOptions::new(Quantization::FourBit(Config4bit::new(QuantType::Nf4)));
//! let report = convert::quantize(&input, "smol-nf4", &Device::cpu(), &options, |_| {})?;
//! println!("{} bytes became {}", report.bytes_in, report.bytes_out);
//! # Ok::<(), bnb::checkpoint::Error>(())
//! ```

mod companions;
mod completeness;
mod dequantize;
mod distortion;
mod encode;
mod folder;
mod layout;
mod merge;
mod on_loading;
mod options;
mod quantize;
mod report;
mod role;
mod select;
mod skip_list;
mod source;
mod split;
mod stacking;
mod stream;
mod summary;
mod work;

pub use companions::{Companions, is_companion_file};
pub use dequantize::dequantize;
pub use layout::Layout;
pub use merge::{MergeOptions, merge};
pub use on_loading::OnLoading;
pub use options::{DequantizeOptions, OutputOptions, QuantizeOptions};
pub use quantize::{Conversion, quantize, quantize_fine_tuned};
pub use report::{FloatReason, OmitReason, Outcome, Progress, Report, TensorReport, Warning};
pub use select::is_known;
pub use source::FineTune;
pub use summary::LayoutSummary;
pub use work::{ChosenCodes, Work};
