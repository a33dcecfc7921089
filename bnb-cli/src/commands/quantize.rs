//! `bnb quantize`: writes a quantized checkpoint, and reports on each tensor.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bnb::convert::{
    self, FloatReason, Layout, Outcome, QuantizeOptions, Report, TensorReport, Warning,
};
use bnb::{BlockSize, ConfigInt8, Quantization};
use bnb_llm::calibrate::{self, Kl};
use serde_json::{Value, json};

use super::calibration::{self, CalibrationArgs};
use super::conversion::{self, OutputArgs};
use super::merge;
use crate::model::{self, Source};
use crate::options::{QuantName, Shared, WrongUsage, parse_threshold};
use crate::output::{self, Align};

#[derive(clap::Args)]
#[command(after_help = "A NAME is whole dotted parts of a tensor's name, such as `q_proj`, \
    `layers.0.mlp` or `layers.*.mlp`.\nRepeat a flag, or separate names with commas.")]
pub struct Args {
    #[command(flatten)]
    model: Source,
    /// The folder to write
    out: PathBuf,
    /// The format of the quantized weights
    #[arg(long, value_enum, value_name = "TYPE")]
    quant: QuantName,
    /// Quantize the scales of nf4 or fp4 too
    #[arg(long)]
    double_quant: bool,
    /// Weights per scale of nf4 or fp4: a power of two from 32 to 4096 [default: 64]
    #[arg(long, value_name = "N", value_parser = parse_block_size, conflicts_with = "bits")]
    block_size: Option<BlockSize>,
    /// The size from which int8 treats an activation as an outlier; 0 for never [default: 6]
    #[arg(long, value_name = "X", value_parser = parse_threshold)]
    threshold: Option<ConfigInt8>,
    /// Quantize the experts of a mixture too, which plain transformers cannot load
    #[arg(long)]
    experts: bool,
    /// Choose a layout and nf4 or fp4 codes that keep the model's outputs near the float model's; needs no data. With --block-size or --double-quant, it chooses only the codes
    #[arg(long, group = "calibration")]
    calibrate: bool,
    #[command(flatten)]
    calibration: CalibrationArgs,
    /// Leave these layers in float
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip: Vec<String>,
    /// Quantize these layers as well, such as an untied lm_head
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    include: Vec<String>,
    /// Quantize these layers in place of the default ones; needed for an unknown architecture
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    #[command(flatten)]
    output: OutputArgs,
}

fn parse_block_size(text: &str) -> Result<BlockSize> {
    Ok(BlockSize::new(text.parse()?)?)
}

pub fn run(args: Args, shared: &Shared) -> Result<()> {
    let quantization =
        args.quant.quantization(args.block_size, args.double_quant, args.threshold)?;
    let is_int8 = matches!(args.quant, QuantName::Int8);
    ensure!(!(args.calibrate && is_int8), WrongUsage("--calibrate needs nf4 or fp4"));
    let device = shared.device()?;
    let opened = args.model.open(None)?;
    let input = &opened.checkpoint;
    let fine_tune = model::fine_tune(&opened, None, Some(quantization))?;
    let mut options = QuantizeOptions::new(quantization);
    options.skip = args.skip;
    options.include = args.include;
    options.only = args.only;
    options.experts = args.experts;
    options.output = args.output.options();
    if input.quantization().is_some() && fine_tune.is_some() {
        let lists = [&options.skip, &options.include, &options.only];
        ensure!(
            !options.experts && lists.iter().all(|names| names.is_empty()),
            WrongUsage("the adapter's base is quantized, so its layers cannot be chosen again")
        );
        ensure!(!args.calibration.has_bits(), merge::KEEPS_ITS_LAYOUT);
    }
    let names_format = args.block_size.is_some() || args.threshold.is_some();
    if !names_format && !args.calibration.has_bits() {
        merge::keep_layout(&mut options, input);
    }

    let has_layout = args.calibrate || options.layout != Layout::default();

    let out = &args.out;
    let (report, kl) = if args.calibrate {
        let mut options = args.calibration.options(options, shared);
        if args.block_size.is_some() {
            options.bits = None;
        }
        calibration::run(|progress| match fine_tune {
            Some(fine_tune) => {
                calibrate::requantize(input, fine_tune, out, &device, &options, progress)
                    .map(|(report, kept)| (report, kept.kl))
            }
            None => calibrate::quantize(input, out, &device, &options, progress)
                .map(|(report, kl)| (report, Some(kl))),
        })?
    } else {
        let report = conversion::run("Quantizing", |progress| match fine_tune {
            Some(fine_tune) => {
                convert::quantize_fine_tuned(input, fine_tune, out, &device, &options, progress)
            }
            None => convert::quantize(input, out, &device, &options, progress),
        })?;
        (report, None)
    };
    let printed = if shared.json {
        output::json(&to_json(&report, kl))
    } else {
        print(&report, has_layout, kl.filter(|_| fine_tune.is_none()), out)
    };
    // Last, where a long table cannot scroll them away, and even if nobody reads that table.
    for warning in &report.warnings {
        let has_flag = matches!(warning, Warning::ExpertsInFloat { can_be_quantized: true, .. });
        let advice = if has_flag { "; --experts quantizes them all the same" } else { "" };
        output::note(format_args!("warning: {warning}{advice}"));
    }
    printed
}

/// What was done, why, and at what error.
fn verdict(tensor: &TensorReport) -> (&'static str, Option<String>, Option<f64>) {
    match tensor.outcome {
        Outcome::Quantized { relative_error, .. } => ("quantized", None, Some(relative_error)),
        Outcome::Omitted(reason) => ("omitted", Some(reason.to_string()), None),
        Outcome::Float(reason) => ("kept", Some(reason.to_string()), None),
        _ => ("kept", None, None),
    }
}

fn block_size(tensor: &TensorReport) -> Option<usize> {
    match tensor.outcome {
        Outcome::Quantized { format: Quantization::FourBit(config), .. } => {
            Some(config.block_size.get())
        }
        _ => None,
    }
}

fn to_json(report: &Report, kl: Option<Kl>) -> Value {
    let describe = |tensor: &TensorReport| {
        let (outcome, reason, relative_error) = verdict(tensor);
        json!({
            "name": tensor.name,
            "shape": tensor.shape,
            "bytes_in": tensor.bytes_in,
            "bytes_out": tensor.bytes_out,
            "outcome": outcome,
            "reason": reason,
            "block_size": block_size(tensor),
            "relative_error": relative_error,
        })
    };
    let mut object = json!({
        "bytes_in": report.bytes_in,
        "bytes_out": report.bytes_out,
        "tensors": Value::from_iter(report.tensors.iter().map(describe)),
        "warnings": Value::from_iter(report.warnings.iter().map(ToString::to_string)),
    });
    if let Some(kl) = kl {
        object["kl"] = kl.after.into();
        object["plain_kl"] = kl.before.into();
        object["layout"] = calibration::layout_json(report);
    }
    object
}

fn print(report: &Report, has_layout: bool, kl: Option<Kl>, out: &Path) -> Result<()> {
    let is_vector = |tensor: &&TensorReport| {
        tensor.shape.len() < 2 && tensor.outcome == Outcome::Float(FloatReason::NotLinear)
    };
    let (vectors, listed): (Vec<_>, Vec<_>) = report.tensors.iter().partition(is_vector);
    let mut rows = Vec::new();
    for tensor in listed {
        let (outcome, reason, error) = verdict(tensor);
        let blocks = block_size(tensor).filter(|_| has_layout);
        let note = reason.map(|reason| format!("{outcome}: {reason}"));
        let note = note.or(blocks.map(|size| format!("blocks of {size}")));
        rows.push([
            tensor.name.clone(),
            conversion::shape(&tensor.shape),
            output::bytes(tensor.bytes_in),
            output::bytes(tensor.bytes_out),
            error.map_or_else(String::new, |error| format!("{:.2}%", 100.0 * error)),
            note.unwrap_or_default(),
        ]);
    }
    if !vectors.is_empty() {
        let size = output::bytes(vectors.iter().map(|tensor| tensor.bytes_in).sum());
        let name = format!("({} vectors)", vectors.len());
        let note = "kept: biases and norms".to_owned();
        rows.push([name, String::new(), size.clone(), size, String::new(), note]);
    }
    let columns = [
        ("tensor", Align::Left),
        ("shape", Align::Right),
        ("before", Align::Right),
        ("after", Align::Right),
        ("error", Align::Right),
        ("note", Align::Left),
    ];
    output::table(columns, rows)?;
    let is_quantized = |tensor: &&TensorReport| matches!(tensor.outcome, Outcome::Quantized { .. });
    output::line(format_args!(
        "\nQuantized {} of {} tensors, from {} to {}, into {}",
        report.tensors.iter().filter(is_quantized).count(),
        report.tensors.len(),
        output::bytes(report.bytes_in),
        output::bytes(report.bytes_out),
        out.display(),
    ))?;
    if has_layout {
        calibration::print_layout(report)?;
    }
    let Some(Kl { before, after, .. }) = kl else { return Ok(()) };
    output::line(format_args!(
        "KL divergence from the float model, on held-out samples: {before:.4} plain, {after:.4} calibrated"
    ))
}
