//! `bnb merge`: adds an adapter to a model's weights.

use std::path::PathBuf;

use anyhow::Result;
use bnb::adapter::Adapter;
use bnb::convert::{self, MergeOptions, Outcome};
use serde_json::json;

use super::conversion::{self, OutputArgs};
use super::dequantize::FloatName;
use crate::options::{QuantName, Shared};
use crate::{model, output};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, or a name on the Hugging Face Hub
    model: PathBuf,
    /// A folder that `bnb finetune` or peft wrote
    adapter: PathBuf,
    /// The folder to write
    out: PathBuf,
    /// Merge onto the weights as this quantizes them: name the type that training used
    #[arg(long, value_enum, value_name = "TYPE")]
    quant: Option<QuantName>,
    /// Quantize the block scales of nf4 or fp4 too
    #[arg(long, requires = "quant")]
    double_quant: bool,
    /// The type of every float tensor; 16 bits blur a small change
    #[arg(long, value_enum, value_name = "D", default_value = "f32")]
    dtype: FloatName,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args, shared: &Shared) -> Result<()> {
    let mut options = MergeOptions::default();
    options.output = args.output.options();
    options.dtype = args.dtype.dtype();
    options.quantization =
        args.quant.map(|name| name.quantization(None, args.double_quant, None)).transpose()?;
    let device = shared.device()?;
    let adapter = Adapter::load(&args.adapter)?;
    let input = model::open(&args.model)?;
    let report = conversion::run("Merging", |progress| {
        convert::merge(&input, &adapter, &args.out, &device, &options, progress)
    })?;
    let warnings: Vec<_> = report.warnings.iter().map(ToString::to_string).collect();
    for warning in &warnings {
        output::note(format_args!("warning: {warning}"));
    }
    let merged = report.tensors.iter().filter(|t| t.outcome == Outcome::Merged).count();
    if shared.json {
        return output::json(&json!({
            "bytes_in": report.bytes_in,
            "bytes_out": report.bytes_out,
            "merged": merged,
            "warnings": warnings,
        }));
    }
    output::line(format_args!(
        "Merged {merged} layers, and wrote {} of {} to {}",
        output::bytes(report.bytes_out),
        options.dtype,
        args.out.display(),
    ))
}
