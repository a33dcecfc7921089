//! `bnb merge`: adds an adapter to a model's weights.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use bnb::checkpoint::Checkpoint;
use bnb::convert::{self, FineTune, Layout, MergeOptions, QuantizeOptions, Report};
use bnb::{DType, Device, Quantization};
use bnb_llm::calibrate::{self, Kept, Kl};
use serde_json::json;

use super::calibration::{self, CalibrationArgs};
use super::conversion::{self, OutputArgs};
use super::dequantize::FloatName;
use crate::model::{self, Source};
use crate::options::{Format, LoadName, QuantName, Shared, WrongUsage};
use crate::output;

pub(super) const KEEPS_ITS_LAYOUT: WrongUsage =
    WrongUsage("--bits needs a float model; a quantized one keeps its layout");

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("format").args(["quant", "requantize"]).multiple(true))]
#[command(
    override_usage = "bnb merge [OPTIONS] <ADAPTER> <OUT>\n       bnb merge [OPTIONS] <MODEL> <ADAPTER> <OUT>"
)]
pub struct Args {
    #[command(flatten)]
    model: Source,
    /// A folder that `bnb finetune` or peft wrote, unless MODEL is that folder
    adapter: PathBuf,
    /// The folder to write
    out: Option<PathBuf>,
    /// Merge onto the weights as this quantizes them [default: as the adapter was trained]
    #[arg(long, value_enum, value_name = "TYPE")]
    quant: Option<LoadName>,
    /// Quantize the block scales of nf4 or fp4 too
    #[arg(long, requires = "format")]
    double_quant: bool,
    /// The type of every float tensor; 16 bits blur a small change
    #[arg(long, value_enum, value_name = "D", default_value = "f32")]
    dtype: FloatName,
    /// Write a quantized checkpoint that keeps the fine-tune
    #[arg(long, value_enum, value_name = "TYPE", group = "calibration", conflicts_with = "dtype")]
    requantize: Option<QuantName>,
    /// The adapter was trained over the float weights, as --quant none says too
    #[arg(long, requires = "requantize", conflicts_with = "quant")]
    trained_in_float: bool,
    /// Quantize the experts of a mixture too, which plain transformers cannot load
    #[arg(long, requires = "requantize")]
    experts: bool,
    #[command(flatten)]
    calibration: CalibrationArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args, shared: &Shared) -> Result<()> {
    let written =
        args.requantize.map(|name| name.quantization(None, args.double_quant, None)).transpose()?;
    let is_int8 = matches!(written, Some(Quantization::Int8(_)));
    ensure!(
        !(is_int8 && args.calibration.is_given()),
        WrongUsage("--requantize int8 needs no calibration")
    );
    let asked = args.asked_format()?;
    let (adapter_folder, out) = match &args.out {
        Some(out) => (Some(args.adapter.as_path()), out),
        None => (None, &args.adapter),
    };
    let device = shared.device()?;
    let opened = args.model.open(adapter_folder)?;
    let input = &opened.checkpoint;
    let stored = input.quantization();
    ensure!(
        !((args.trained_in_float || args.experts) && stored.is_some()),
        WrongUsage("--trained-in-float and --experts need a float model")
    );
    ensure!(!(args.calibration.has_bits() && stored.is_some()), KEEPS_ITS_LAYOUT);
    let fine_tune = model::fine_tune(&opened, asked, written)?;
    let fine_tune = fine_tune.ok_or_else(|| {
        anyhow!(WrongUsage("MODEL is no adapter, so give an ADAPTER and then OUT"))
    })?;

    let (report, kept) = match written {
        None => {
            (write_floats(input, fine_tune, args.dtype.dtype(), out, &args.output, &device)?, None)
        }
        Some(written) => {
            let mut options = QuantizeOptions::new(written);
            if !args.calibration.has_bits() {
                keep_layout(&mut options, input);
            }
            options.output = args.output.options();
            options.experts = args.experts;
            let options = args.calibration.options(options, shared);
            let (report, kept) = calibration::run(|progress| {
                calibrate::requantize(input, fine_tune, out, &device, &options, progress)
            })?;
            (report, Some(kept))
        }
    };
    let warnings: Vec<_> = report.warnings.iter().map(ToString::to_string).collect();
    for warning in &warnings {
        output::note(format_args!("warning: {warning}"));
    }
    let merged = fine_tune.adapter.layers.len();
    if shared.json {
        let mut object = json!({
            "bytes_in": report.bytes_in,
            "bytes_out": report.bytes_out,
            "merged": merged,
            "warnings": warnings,
        });
        if let Some(Kept { share, kl, .. }) = kept {
            object["kept"] = share.into();
            object["kl"] = kl.map(|kl| kl.after).into();
            object["layout"] = calibration::layout_json(&report);
        }
        return output::json(&object);
    }
    let bytes = output::bytes(report.bytes_out);
    let out = out.display();
    let Some(Kept { share, kl, .. }) = kept else {
        return output::line(format_args!(
            "Merged {merged} layers, and wrote {bytes} of {} to {out}",
            args.dtype.dtype()
        ));
    };
    output::line(format_args!(
        "Merged {merged} layers, and wrote {bytes} to {out}, which keeps {:.0}% of the adapter's change",
        100.0 * share
    ))?;
    calibration::print_layout(&report)?;
    let Some(Kl { before, after, .. }) = kl else { return Ok(()) };
    output::line(format_args!(
        "KL divergence from the fine-tuned model, on held-out samples: {before:.4} without the adapter, {after:.4} as written"
    ))
}

/// Has `options` keep the layout of `input`, or its threshold in int8.
pub(super) fn keep_layout(options: &mut QuantizeOptions, input: &Checkpoint) {
    options.layout = Layout::of(input);
    if let (Quantization::Int8(_), Some(stored @ Quantization::Int8(_))) =
        (options.quantization, input.quantization())
    {
        options.quantization = stored;
    }
}

impl Args {
    /// The format that the flags give the model before the adapter is added.
    fn asked_format(&self) -> Result<Option<Format>> {
        let name = if self.trained_in_float { Some(LoadName::None) } else { self.quant };
        let format = name.map(|name| {
            let has_scales = matches!(name, LoadName::Nf4 | LoadName::Fp4);
            let is_for_output_only = self.requantize.is_some() && !has_scales;
            name.format(self.double_quant && !is_for_output_only, None)
        });
        format.transpose()
    }
}

/// Writes the float checkpoint `out`, with the adapter in it.
pub(super) fn write_floats(
    input: &Checkpoint,
    fine_tune: FineTune<'_>,
    dtype: DType,
    out: &Path,
    output: &OutputArgs,
    device: &Device,
) -> Result<Report> {
    let mut options = MergeOptions::default();
    options.dtype = dtype;
    options.quantization = fine_tune.quantization;
    options.float_experts = fine_tune.float_experts;
    options.output = output.options();
    conversion::run("Merging", |progress| {
        convert::merge(input, fine_tune.adapter, out, device, &options, progress)
    })
}
