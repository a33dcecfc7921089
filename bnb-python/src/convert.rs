//! The conversion of whole checkpoints, as `bnb quantize` does it.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;

use bnb::checkpoint::{Checkpoint, ErrorKind};
use bnb::convert::{self, Layout, LayoutSummary, QuantizeOptions};
use bnb::{BlockSize, Config4bit, ConfigInt8, Device, DeviceOptions, Quantization};
use bnb_llm::Error;
use bnb_llm::calibrate::{self, CalibrateOptions};
use pyo3::exceptions::{PyFileExistsError, PyValueError};
use pyo3::prelude::*;

use crate::call::raise;

/// `(model, its row for the table of architectures, out, force)`, as Python passes them.
type Folders = (PathBuf, Option<String>, PathBuf, bool);
/// `(name, double_quant, block_size, experts)`, as Python passes them.
type Format = (String, bool, Option<usize>, bool);
/// `(data, tokens, seed, bits)`, as Python passes them.
type Calibration = (Option<PathBuf>, Option<usize>, Option<u64>, Option<f64>);
/// `(bits, double_quant, block_sizes, in_float)`, as Python receives them.
type Summary = (f64, bool, BTreeMap<usize, usize>, Vec<String>);
/// `((bytes_in, bytes_out), (kl_before, kl_after), layout, warnings)`, as Python receives them.
type Report = ((u64, u64), Option<(f64, f64)>, Option<Summary>, Vec<String>);

fn summary(layout: LayoutSummary) -> Summary {
    (layout.bits, layout.double_quant, layout.block_sizes, layout.in_float)
}

fn options(format: Format) -> PyResult<QuantizeOptions> {
    let (name, double_quant, block_size, experts) = format;
    let quantization = if !name.eq_ignore_ascii_case("int8") {
        let block_size =
            block_size.map_or(Ok(BlockSize::DEFAULT), BlockSize::new).map_err(raise)?;
        let config = Config4bit::new(name.parse().map_err(raise)?).with_block_size(block_size);
        Quantization::FourBit(config.with_double_quant(double_quant))
    } else if double_quant || block_size.is_some() {
        return Err(PyValueError::new_err("double_quant and block_size need nf4 or fp4"));
    } else {
        Quantization::Int8(ConfigInt8::default())
    };
    let mut options = QuantizeOptions::new(quantization);
    options.experts = experts;
    Ok(options)
}

/// The Python exception for an error, with all of its causes in the message.
fn explain(error: Error) -> PyErr {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |one| one.source());
    let message = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    match error {
        Error::Checkpoint(error) if matches!(error.kind(), ErrorKind::OutputExists) => {
            PyFileExistsError::new_err(format!("{message}; force=True replaces the model in it"))
        }
        _ => PyValueError::new_err(message),
    }
}

/// Whether the table of architectures settles what becomes of each tensor of the model.
#[pyfunction]
pub fn is_known_architecture(model: PathBuf) -> PyResult<bool> {
    let input = Checkpoint::open(model).map_err(|error| explain(error.into()))?;
    Ok(convert::is_known(&input))
}

#[pyfunction]
pub fn quantize_checkpoint(
    py: Python<'_>,
    folders: Folders,
    format: Format,
    layers: (Vec<String>, Vec<String>, Vec<String>),
    calibration: Option<Calibration>,
    device: String,
    progress: Option<Py<PyAny>>,
) -> PyResult<Report> {
    let (model, architecture, out, overwrite) = folders;
    let (skip, include, only) = layers;
    let has_block_size = format.2.is_some();
    let mut options = options(format)?;
    options.skip = skip;
    options.include = include;
    options.only = only;
    options.output.overwrite = overwrite;
    let threads = py.import("torch")?.call_method0("get_num_threads")?.extract()?;
    let choice = DeviceOptions::new().with_choice(device).with_threads(threads);
    let device = py.detach(|| Device::open(&choice)).map_err(raise)?;

    // Unwinding is the only way out of a conversion, for Ctrl-C or the callback's exception.
    let report = |phase: &str, done: u64, total: u64| {
        let called = Python::attach(|py| {
            py.check_signals()?;
            progress.iter().try_for_each(|call| call.call1(py, (phase, done, total)).map(drop))
        });
        called.unwrap_or_else(|error| resume_unwind(Box::new(error)));
    };
    let work = || -> bnb_llm::Result<_> {
        let mut input = Checkpoint::open(model)?;
        if let Some(row) = architecture {
            input.set_architecture(&row)?;
        }
        let has_bits = matches!(calibration, Some((.., Some(_))));
        if !has_block_size && !has_bits {
            options.layout = Layout::of(&input);
        }
        let Some((data, tokens, seed, bits)) = calibration else {
            let show = |at: convert::Progress<'_>| report("writing", at.done, at.total);
            return Ok((convert::quantize(&input, out, &device, &options, show)?, None));
        };
        let mut options = CalibrateOptions::new(options);
        options.data = data;
        options.tokens = tokens;
        options.bits = bits.or(options.bits).filter(|_| !has_block_size);
        options.seed = seed.unwrap_or(options.seed);
        let (written, kl) =
            calibrate::quantize(&input, out, &device, &options, |phase, done, total| {
                report(&format!("{phase:?}").to_lowercase(), done as u64, total as u64);
            })?;
        Ok((written, Some((kl.before, kl.after))))
    };
    let (written, kl) = match py.detach(|| catch_unwind(AssertUnwindSafe(work))) {
        Ok(result) => result.map_err(explain)?,
        Err(payload) => {
            return Err(*payload.downcast().unwrap_or_else(|other| resume_unwind(other)));
        }
    };
    let warnings = written.warnings.iter().map(ToString::to_string).collect();
    Ok(((written.bytes_in, written.bytes_out), kl, written.layout().map(summary), warnings))
}
