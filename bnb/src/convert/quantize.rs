//! From floats to 4 or 8 bits.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use super::distortion::Survival;
use super::encode::Encoder;
use super::folder::{Meter, ModelFolder, group_bytes};
use super::role::Role;
use super::select::{Action, Choice, Selection, select, select_as_stored};
use super::source::Source;
use super::work::{ChosenCodes, Work};
use super::{
    Companions, FineTune, FloatReason, Outcome, Progress, QuantizeOptions, Report, TensorReport,
    Warning,
};
use crate::checkpoint::{Checkpoint, Error, ErrorKind, Result, quantized_config};
use crate::family::pattern;
use crate::{Device, QuantType, Quantization};

/// Writes `input` to the folder `output` with its linear layers quantized.
///
/// A model that [`merge`](super::merge) wrote keeps its fine-tune.
///
/// Fails, leaving no output, if a weight is missing or not finite, or if the architecture is unknown
/// and the options name no tensors.
pub fn quantize(
    input: &Checkpoint,
    output: impl AsRef<Path>,
    device: &Device,
    options: &QuantizeOptions,
    mut progress: impl FnMut(Progress<'_>),
) -> Result<Report> {
    let conversion = Conversion::begin(input, None, output.as_ref(), device, options)?;
    conversion.finish(None, &mut progress).map(|(report, _)| report)
}

/// The same with an adapter added, whose change is [kept without any data](crate::merging).
///
/// `input` may be quantized, and then the same tensors are, whatever layers the options name.
pub fn quantize_fine_tuned(
    input: &Checkpoint,
    fine_tune: FineTune<'_>,
    output: impl AsRef<Path>,
    device: &Device,
    options: &QuantizeOptions,
    mut progress: impl FnMut(Progress<'_>),
) -> Result<Report> {
    let conversion = Conversion::begin(input, Some(fine_tune), output.as_ref(), device, options)?;
    conversion.finish(None, &mut progress).map(|(report, _)| report)
}

/// A run of [`quantize`] in two halves, between which the caller may choose the 4-bit codes.
///
/// Calibration in `bnb-llm` takes these steps:
///
/// 1. [`begin`](Self::begin) checks the input and locks the output folder.
/// 2. For each tensor that the conversion [`quantizes`](Self::quantizes), the caller reads its
///    [`floats`](Self::floats), chooses codes, and saves them with [`Work::save_codes`].
/// 3. [`finish`](Self::finish) writes the model with the [`Work::codes`].
///
/// The model appears in the output folder only when `finish` succeeds.
pub struct Conversion<'a> {
    source: Source<'a>,
    options: &'a QuantizeOptions,
    selection: Selection<'a>,
    quantized: HashSet<&'a str>,
    folder: ModelFolder<'a>,
}

impl<'a> Conversion<'a> {
    /// Locks the folder `output`, and checks all that can be checked before the long work.
    ///
    /// Only with an adapter to add may `input` be quantized.
    pub fn begin(
        input: &'a Checkpoint,
        fine_tune: Option<FineTune<'a>>,
        output: &Path,
        device: &'a Device,
        options: &'a QuantizeOptions,
    ) -> Result<Self> {
        let stored = input.tensors().iter().find(|tensor| tensor.quantization.is_some());
        if let (Some(tensor), None) = (stored, fine_tune) {
            let cause = "is already quantized; start from the float model, or dequantize this one";
            return Err(input.error(ErrorKind::InvalidOptions, &tensor.name, cause));
        }
        if let Quantization::FourBit(config) = options.quantization
            && !QuantType::ALL.contains(&config.quant_type)
        {
            let cause = format!("bitsandbytes could not read {}", config.quant_type);
            return Err(Error::new(ErrorKind::InvalidOptions, output, cause));
        }
        input.check_complete()?;
        let mut selection =
            if stored.is_some() { select_as_stored(input) } else { select(input, options)? };
        selection.spare(input, options, &options.layout)?;
        let source = match fine_tune {
            Some(fine_tune) => Source::new(input, device).tuned(fine_tune)?,
            None => Source::new(input, device),
        };
        let quantized = selection.choices.iter().filter(|choice| choice.action == Action::Quantize);
        let quantized = quantized.map(|choice| choice.tensor.name.as_str()).collect();
        let companions = Companions::new(input.dir(), fine_tune.map(|tune| tune.adapter))?;
        let folder = ModelFolder::with_companions(input, &companions, output, &options.output)?;
        Ok(Self { source, options, selection, quantized, folder })
    }

    /// Whether the input's tensor `name` is to be quantized.
    pub fn quantizes(&self, name: &str) -> bool {
        self.quantized.contains(name)
    }

    /// The quantized tensors that a [`Layout`](super::Layout) may leave in float. The options name none of them.
    pub fn may_stay_in_float(&self) -> HashSet<&'a str> {
        let choices = self.selection.choices.iter().filter(|own| own.can_be_spared(self.options));
        choices.map(|choice| choice.tensor.name.as_str()).collect()
    }

    /// Whether the adapter changes the tensor `name`.
    pub fn changes(&self, name: &str) -> bool {
        self.source.adapter_changes(name)
    }

    /// Whether the [`floats`](Self::floats) of the tensor `name` are other values than the input has.
    pub fn rewrites(&self, name: &str) -> bool {
        self.source.differs_from_input(name)
    }

    /// The values that the codes of the tensor `name` should stand for, with any adapter added.
    /// They have its [`converted_shape`](Checkpoint::converted_shape), row by row.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = self.source.input.tensor(name)?;
        let mut floats = Vec::new();
        let reserved = floats.try_reserve_exact(tensor.shape.iter().product());
        reserved.map_err(|error| self.source.input.error(ErrorKind::Device, name, error))?;
        self.source.for_each_merged_chunk(tensor, 1, &mut drop, &mut |chunk, _| {
            floats.extend_from_slice(chunk);
            Ok(())
        })?;
        Ok(floats)
    }

    /// Where this run saves its progress. It holds what an interrupted run saved, if that run had
    /// the same input, options and `settings`. Those are any text that describes the caller's own choices.
    pub fn work(&self, settings: &str) -> Result<Work> {
        let QuantizeOptions { quantization, layout, only, include, skip, experts, .. } =
            self.options;
        let input = self.source.input.fingerprint()?;
        // The next run compares this text, so a change to its form discards saved work.
        let options = format!("{:?}", (quantization, layout, only, include, skip, experts));
        Ok(Work::new(self.folder.work(), format!("{input} {options} {settings}")))
    }

    /// Writes the model, and rounds each tensor that has no codes `chosen` without any data.
    ///
    /// Beside the report it gives the share of an adapter's change that the written weights keep,
    /// from 0 to 1, or `None` if no adapter changed a quantized tensor.
    pub fn finish(
        self,
        chosen: Option<ChosenCodes>,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<(Report, Option<f64>)> {
        let Self { source, options, mut selection, mut folder, .. } = self;
        let input = source.input;
        let chosen_layout = chosen.as_ref().and_then(|chosen| chosen.layout.clone());
        if let Some(layout) = &chosen_layout {
            selection.spare(input, options, layout)?;
        }
        let layout = chosen_layout.as_ref().unwrap_or(&options.layout);
        let quantization = options.quantization;
        let survival = Survival::default();
        let mut encoder = Encoder { source: &source, quantization, layout, survival };
        let groups = selection.choices.iter().map(|choice| encoder.specs(choice));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        let mut meter = Meter::new(input, progress);
        let mut tensors = Vec::new();
        let bytes_out = folder.write_weights(&groups, |position, writer| {
            let choice @ Choice { tensor, name, action, .. } = &selection.choices[position];
            let mut shape = source.float_order(tensor).shape;
            let mut bytes_out = group_bytes(&groups[position]);
            let outcome = meter.track(tensor, |advance| match *action {
                Action::Omit(reason) => Ok(Outcome::Omitted(reason)),
                Action::Keep(reason) => {
                    encoder.copy(choice, writer).map(|()| Outcome::Float(reason))
                }
                Action::Quantize => {
                    let parts = chosen.as_ref().and_then(|chosen| chosen.get(&tensor.name));
                    let encoded = encoder.encode(choice, parts.transpose()?, writer, advance)?;
                    shape = source.matrix_order(tensor).shape;
                    bytes_out += encoded.json_bytes as u64;
                    let format = encoder.format(tensor);
                    Ok(Outcome::Quantized { format, relative_error: encoded.relative_error })
                }
            })?;
            tensors.push(TensorReport {
                name: name.clone(),
                shape,
                bytes_in: tensor.bytes,
                bytes_out,
                outcome,
            });
            Ok(())
        })?;
        drop(chosen);
        let skip_modules = selection.skip_modules.as_deref();
        let declared = layout.declared(quantization);
        folder.finish(&quantized_config(input.config(), declared, skip_modules))?;
        let warnings = warnings(input, options, &selection.choices);
        let report = Report { bytes_in: input.bytes(), bytes_out, tensors, warnings };
        Ok((report, encoder.survival.share()))
    }
}

fn warnings(input: &Checkpoint, options: &QuantizeOptions, choices: &[Choice]) -> Vec<Warning> {
    let mut warnings = Vec::new();
    if options.experts {
        warnings.extend(left_in_float(choices, FloatReason::Expert));
    } else if input.has_mxfp4() {
        warnings.push(Warning::Mxfp4Decoded);
    } else {
        warnings.extend(experts_in_float(choices));
    }
    warnings.extend(left_in_float(choices, FloatReason::Reshaped));
    warnings.extend(left_in_float(choices, FloatReason::Unknown));
    warnings.extend(input.architecture().is_none().then_some(Warning::Unchecked));
    warnings
}

fn kept_for<'a>(
    choices: &'a [Choice],
    reason: FloatReason,
) -> impl Iterator<Item = &'a Choice<'a>> {
    choices.iter().filter(move |choice| choice.action == Action::Keep(reason))
}

fn left_in_float(choices: &[Choice], reason: FloatReason) -> Option<Warning> {
    let matrices = kept_for(choices, reason).filter(|choice| !choice.name.ends_with("bias"));
    let patterns: BTreeSet<_> = matrices.map(|choice| pattern(&choice.name)).collect();
    let tensors = Vec::from_iter(patterns);
    (!tensors.is_empty()).then_some(Warning::LeftInFloat { tensors, reason })
}

fn experts_in_float(choices: &[Choice]) -> Option<Warning> {
    let experts = || kept_for(choices, FloatReason::Expert);
    let bytes: u64 = experts().map(|choice| choice.tensor.bytes).sum();
    let total: u64 = choices.iter().map(|choice| choice.tensor.bytes).sum();
    (bytes > 0).then(|| Warning::ExpertsInFloat {
        tensors: experts().count(),
        percent: (100 * bytes + total / 2) / total,
        can_be_quantized: experts().any(|choice| choice.role == Role::Expert),
    })
}
