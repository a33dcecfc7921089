//! Chooses 4-bit codes and scales so that a model's outputs stay near the float model's.
//!
//! The result is an ordinary bitsandbytes checkpoint. It needs no data, and its bytes depend on the
//! seed and the kernels, but not on the number of threads.
//!
//! ```no_run
//! use bnb::checkpoint::Checkpoint;
//! use bnb::convert::QuantizeOptions;
//! use bnb::{Config4bit, Device, QuantType, Quantization};
//! use bnb_llm::calibrate::{self, CalibrateOptions};
//!
//! let input = Checkpoint::open("SmolLM2-135M-Instruct")?;
//! let nf4 = QuantizeOptions::new(Quantization::FourBit(Config4bit::new(QuantType::Nf4)));
//! let options = CalibrateOptions::new(nf4);
//! let (_, kl) = calibrate::quantize(&input, "smol-nf4", &Device::cpu(), &options, |_, _, _| {})?;
//! println!("KL divergence fell from {} to {}", kl.before, kl.after);
//! # Ok::<(), bnb_llm::Error>(())
//! ```
//!
//! The plainly quantized model first writes some text and takes its gradient, from which the layout is
//! chosen. Then the model is calibrated one *block*, or decoder layer, at a time, and only that block
//! is in memory. Each finished block is saved beside the output, and the same call takes an
//! interrupted run up from there.

mod block;
mod budget;
mod experts;
mod gradients;
mod grid;
mod groups;
mod hessian;
mod job;
mod layout;
mod moments;
mod outputs;
mod problem;
mod projection;
mod rounding;
mod samples;
mod search;
mod sensitivity;
mod streams;
mod survey;

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use bnb::adapter::Adapter;
use bnb::checkpoint::Checkpoint;
use bnb::convert::{
    ChosenCodes, Companions, Conversion, FineTune, Layout, QuantizeOptions, Report, Warning,
};
use bnb::family::spellings;
use bnb::{Config4bit, Device, Precision, Quantization};

use self::job::{Calibrated, Job};
use crate::model::{describe, describe_stored};
use crate::{Error, Result};

/// Keeping less of an adapter than this earns a warning.
const ENOUGH_KEPT: f64 = 0.7;
/// The bits for each weight in plain NF4 or FP4: 4 for its code, and its share of a scale in `f32`.
pub const PLAIN_BITS: f64 = 4.5;
/// What [`CalibrateOptions::bits`] may be. Above that, int8 is smaller.
pub const BITS: RangeInclusive<f64> = 4.13..=8.0;

/// What to write, and what to calibrate on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CalibrateOptions {
    /// The format, the layers and the output.
    pub quantize: QuantizeOptions,
    /// The most bits for each weight, within which calibration chooses the
    /// [layout](bnb::convert::Layout). With none, the layout is that of `quantize`.
    ///
    /// By default it is [`PLAIN_BITS`], unless `quantize` has nested scales or blocks of its own. A
    /// model that is quantized already keeps its layout.
    pub bits: Option<f64>,
    /// How many tokens the model writes to calibrate on. By default that goes by its size: from
    /// 32,768 for the smallest models to 12,288 for those with 750 million parameters or more.
    pub tokens: Option<usize>,
    /// A file that [`Data`](crate::train::Data) reads. Up to as many tokens again come from it.
    pub data: Option<PathBuf>,
    /// 0 by default.
    pub seed: u64,
    /// The arithmetic of the model's linear layers: [`Precision::Fast`] by default.
    pub precision: Precision,
}

impl CalibrateOptions {
    /// Calibrates on the model's own text alone.
    pub fn new(quantize: QuantizeOptions) -> Self {
        let is_plain = |config: Config4bit| config == Config4bit::new(config.quant_type);
        let is_open = matches!(quantize.quantization, Quantization::FourBit(own) if is_plain(own))
            && quantize.layout == Layout::default();
        let bits = is_open.then_some(PLAIN_BITS);
        Self { quantize, bits, tokens: None, data: None, seed: 0, precision: Precision::Fast }
    }

    /// Whether only a layout that calibration chooses fits in the [`bits`](Self::bits).
    fn plain_is_too_large(&self) -> bool {
        self.bits.is_some_and(|bits| bits < PLAIN_BITS)
    }
}

/// What a calibration is doing. It reports each with the work done and its total.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// The model writes its text.
    Sampling,
    /// The text goes forward and backward through the model, to find where errors cost most.
    Measuring,
    /// Blocks are quantized.
    Calibrating,
    /// The checkpoint is written.
    Writing,
}

/// Mean KL divergences from the model that was aimed at, in nats, on samples that were held out.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Kl {
    /// With plain rounding, or for [`requantize`] without the adapter.
    pub before: f64,
    /// Of what was written.
    pub after: f64,
}

/// How much of a fine-tune is left after [`requantize`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Kept {
    /// From 0 to 1: by [`kl`](Self::kl) if the model was calibrated, or else by its weights.
    pub share: f64,
    /// If it was calibrated.
    pub kl: Option<Kl>,
}

/// Writes the float model `input` to the folder `output` in NF4 or FP4.
///
/// A layer that cannot be calibrated is rounded plainly, with a warning in the report. So is the
/// whole model, if that turns out better.
pub fn quantize(
    input: &Checkpoint,
    output: impl AsRef<Path>,
    device: &Device,
    options: &CalibrateOptions,
    mut progress: impl FnMut(Phase, usize, usize),
) -> Result<(Report, Kl)> {
    let Quantization::FourBit(config) = options.quantize.quantization else {
        return Err(Error::Argument("calibration is for nf4 and fp4"));
    };
    describe(input.config())?;
    let conversion = Conversion::begin(input, None, output.as_ref(), device, &options.quantize)?;
    let job = Job { input, conversion: &conversion, device, config, options, fine_tune: None };
    let Calibrated { codes, mut kl, mut warnings } = job.run(&mut progress)?;
    let is_better = kl.after <= kl.before || options.plain_is_too_large();
    if !is_better {
        let reason =
            format!("on held-out text, calibration raised the divergence to {:.4}", kl.after);
        warnings = vec![Warning::uncalibrated("*", &reason)];
        kl.after = kl.before;
    }
    let (report, _) = finish(conversion, is_better.then_some(codes), warnings, &mut progress)?;
    Ok((report, kl))
}

/// Writes `input` with an adapter in it to the folder `output`, quantized.
///
/// It aims at the model that training saw. 4 bits are calibrated if the engine can run that model,
/// and otherwise [rounded without data](bnb::merging), which fails for fewer bits than [`PLAIN_BITS`].
pub fn requantize(
    input: &Checkpoint,
    fine_tune: FineTune<'_>,
    output: impl AsRef<Path>,
    device: &Device,
    options: &CalibrateOptions,
    mut progress: impl FnMut(Phase, usize, usize),
) -> Result<(Report, Kept)> {
    let obstacle = obstacle(input, fine_tune.adapter);
    if let Some(reason) = obstacle.as_ref().filter(|_| options.plain_is_too_large()) {
        return Err(Error::Data(format!(
            "fewer than {PLAIN_BITS} bits need calibration, but {reason}"
        )));
    }
    let fine_tune = Some(fine_tune);
    let conversion =
        Conversion::begin(input, fine_tune, output.as_ref(), device, &options.quantize)?;
    let mut codes = None;
    let mut kl = None;
    let mut warnings = Vec::new();
    if let Quantization::FourBit(config) = options.quantize.quantization {
        match obstacle {
            Some(reason) => warnings.push(Warning::uncalibrated("*", &reason)),
            None => {
                let job =
                    Job { input, conversion: &conversion, device, config, options, fine_tune };
                let calibrated = job.run(&mut progress)?;
                codes = Some(calibrated.codes);
                kl = Some(calibrated.kl);
                warnings = calibrated.warnings;
            }
        }
    }
    let (mut report, share_by_weights) = finish(conversion, codes, warnings, &mut progress)?;
    let share_by_outputs =
        kl.filter(|kl| kl.before > 0.0).map(|kl| (1.0 - kl.after / kl.before).max(0.0));
    let share = share_by_outputs.or(share_by_weights).unwrap_or(1.0);
    if share < ENOUGH_KEPT {
        report.warnings.push(Warning::adapter_lost(share));
    }
    Ok((report, Kept { share, kl }))
}

/// Why the engine cannot run `input` with `adapter`, if it cannot.
fn obstacle(input: &Checkpoint, adapter: &Adapter) -> Option<String> {
    let decoder = match describe_stored(input) {
        Ok(decoder) => decoder,
        Err(error) => return Some(error.to_string()),
    };
    let targets: HashSet<_> = decoder.modules().map(|module| module.name).collect();
    let is_known = |name: &String| targets.contains(name) || decoder.passes_by(name);
    for module in adapter.layers.keys() {
        if !spellings(module).iter().any(is_known) {
            return Some(format!("the engine cannot run an adapter on `{module}`"));
        }
    }
    let files = Companions::new(input.dir(), Some(adapter));
    let lacks_tokenizer = files.is_ok_and(|files| !files.path("tokenizer.json").exists());
    lacks_tokenizer.then(|| "the model has no tokenizer.json".to_owned())
}

/// Writes the checkpoint. Beside the report, it gives the share of any adapter that the weights keep.
fn finish(
    conversion: Conversion<'_>,
    codes: Option<ChosenCodes>,
    warnings: Vec<Warning>,
    progress: &mut dyn FnMut(Phase, usize, usize),
) -> Result<(Report, Option<f64>)> {
    let (mut report, share) = conversion.finish(codes, &mut |now| {
        progress(Phase::Writing, now.done as usize, now.total as usize)
    })?;
    report.warnings.extend(warnings);
    Ok((report, share))
}
