//! What the commands that calibrate have in common.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bnb::convert::{QuantizeOptions, Report};
use bnb_llm::Error;
use bnb_llm::calibrate::{BITS, CalibrateOptions, Phase};
use clap::builder::RangedU64ValueParser;
use serde_json::{Value, json};

use super::conversion;
use crate::language_model::advise;
use crate::options::Shared;
use crate::{output, progress};

/// The flags that steer a calibration. The flag that starts one is in the group `calibration`.
#[derive(clap::Args)]
pub struct CalibrationArgs {
    /// Calibrate on this text, or these records, as well as on what the model writes
    #[arg(long, value_name = "FILE", requires = "calibration")]
    calibration_data: Option<PathBuf>,
    /// How many tokens the model writes, and the most to take from --calibration-data [default: 12288 to 32768]
    #[arg(long, value_name = "N", requires = "calibration")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(256..=1 << 22))]
    calibration_tokens: Option<usize>,
    /// The most bits for each weight, within which calibration chooses the layout [default: 4.5]
    #[arg(long, value_name = "X", requires = "calibration", value_parser = parse_bits)]
    bits: Option<f64>,
    /// Decides the calibration text [default: 0]
    #[arg(long, value_name = "S", requires = "calibration")]
    seed: Option<u64>,
}

fn parse_bits(text: &str) -> Result<f64> {
    let bits = text.parse()?;
    let (least, most) = BITS.into_inner();
    ensure!(BITS.contains(&bits), "expected a number from {least} to {most}");
    Ok(bits)
}

impl CalibrationArgs {
    pub fn is_given(&self) -> bool {
        let Self { calibration_data, calibration_tokens, bits, seed } = self;
        calibration_data.is_some()
            || calibration_tokens.is_some()
            || bits.is_some()
            || seed.is_some()
    }

    pub fn has_bits(&self) -> bool {
        self.bits.is_some()
    }

    pub fn options(&self, quantize: QuantizeOptions, shared: &Shared) -> CalibrateOptions {
        let mut options = CalibrateOptions::new(quantize);
        options.data.clone_from(&self.calibration_data);
        options.tokens = self.calibration_tokens;
        options.bits = self.bits.or(options.bits);
        options.seed = self.seed.unwrap_or(options.seed);
        options.precision = shared.precision();
        options
    }
}

/// Runs a calibration, with a progress bar for each phase.
pub fn run<T>(
    calibrate: impl FnOnce(&mut dyn FnMut(Phase, usize, usize)) -> bnb_llm::Result<T>,
) -> Result<T> {
    let mut current = None;
    let result = calibrate(&mut |phase, done, total| {
        current.take_if(|(shown, _)| *shown != phase);
        let (_, bar) = current.get_or_insert_with(|| {
            let bar = match phase {
                Phase::Sampling => progress::steps("Sampling", total as u64),
                Phase::Measuring => progress::steps("Measuring", total as u64),
                Phase::Calibrating => progress::steps("Calibrating", total as u64),
                _ => progress::bytes("Writing", total as u64),
            };
            (phase, bar)
        });
        bar.set_position(done as u64);
    });
    result.map_err(|error| match error {
        Error::Checkpoint(error) => conversion::advise(error),
        error => advise("lower --calibration-tokens")(error),
    })
}

/// Says which layout was written.
pub fn print_layout(report: &Report) -> Result<()> {
    let Some(layout) = report.layout() else { return Ok(()) };
    output::line(format_args!("Layout: {layout}"))?;
    if layout.in_float.is_empty() {
        return Ok(());
    }
    output::line(format_args!("In float: {}", layout.in_float.join(", ")))
}

/// The same as JSON, which is null unless there are tensors in 4 bits.
pub fn layout_json(report: &Report) -> Value {
    let Some(layout) = report.layout() else { return Value::Null };
    json!({
        "bits": layout.bits,
        "double_quant": layout.double_quant,
        "block_sizes": layout.block_sizes,
        "in_float": layout.in_float,
    })
}
