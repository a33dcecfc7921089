//! The layout that calibration chooses.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use bnb::checkpoint::{Checkpoint, read_json};
use bnb::convert::{self, LayoutSummary, QuantizeOptions};
use bnb::{Config4bit, Device, QuantType, Quantization};
use bnb_core::Random;
use bnb_llm::calibrate::{self, CalibrateOptions, Phase};
use bnb_llm::{CacheOptions, Engine, ModelOptions};
use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::calibrate::{calibrated, options, speaking};
use crate::oracle::{fixture, load, strict};
use crate::support::nf4;

/// The tiny Llama's sizes are multiplied by this, so that nested scales are worth their table.
const GROWTH: usize = 4;
const VOCABULARY_ROWS: [&str; 2] = ["embed_tokens", "lm_head"];

/// A wider Llama with random weights in bf16. Those of the tensors in `loud` are eight times as large.
fn wide_llama(loud: &[&str]) -> TempDir {
    let source = Checkpoint::open(fixture("llama")).unwrap();
    let grown = |key: &str| GROWTH as u64 * source.config()[key].as_u64().unwrap();
    let keys = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"];
    let model = speaking("llama", Value::from_iter(keys.map(|key| (key, grown(key)))));

    let mut random = Random::new(1);
    let mut tensors = Vec::new();
    for tensor in source.tensors() {
        let has = |parts: &[&str]| parts.iter().any(|part| tensor.name.contains(part));
        let mut shape: Vec<_> = tensor.shape.iter().map(|extent| GROWTH * extent).collect();
        if has(&VOCABULARY_ROWS) {
            shape[0] = tensor.shape[0];
        }
        let size = if has(loud) { 0.4 } else { 0.05 };
        let value = |_| match shape.len() {
            1 => bnb::bf16::ONE,
            _ => bnb::bf16::from_f64(size * (random.uniform() - random.uniform())),
        };
        let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
        tensors.push((&tensor.name, shape, values));
    }
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::BF16, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize_to_file(views, None, &model.path().join("model.safetensors")).unwrap();
    model
}

fn with_bits(bits: f64) -> CalibrateOptions {
    let mut options = options(nf4(), 512);
    options.bits = Some(bits);
    options
}

fn layout_of(model: &TempDir, options: &CalibrateOptions) -> (TempDir, LayoutSummary) {
    let (output, report, _) = calibrated(model.path(), &Device::cpu(), options);
    assert!(report.warnings.is_empty(), "{:?}", report.warnings);
    (output, report.layout().unwrap())
}

fn folder_bytes(folder: impl AsRef<Path>) -> u64 {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

fn declared(folder: &TempDir) -> Value {
    let config: Value = read_json(folder.path().join("config.json")).unwrap();
    config["quantization_config"].clone()
}

#[test]
fn by_default_it_takes_no_more_bytes_than_plain_nf4() {
    for (model, is_wide) in [(wide_llama(&[]), true), (speaking("llama", json!({})), false)] {
        let (output, layout) = layout_of(&model, &options(nf4(), 512));
        let plain = tempdir().unwrap();
        let input = Checkpoint::open(&model).unwrap();
        convert::quantize(&input, &plain, &Device::cpu(), &QuantizeOptions::new(nf4()), |_| {})
            .unwrap();
        assert!(folder_bytes(&output) <= folder_bytes(&plain), "{layout}");
        assert_eq!(layout.double_quant, is_wide);
        assert_eq!(layout.block_sizes.contains_key(&32), is_wide);
        assert_eq!(declared(&output)["bnb_4bit_use_double_quant"], is_wide);
    }
}

#[test]
fn the_layer_whose_errors_cost_most_stays_in_float() {
    for layer in ["layers.0.self_attn.o_proj", "layers.1.self_attn.o_proj"] {
        let (_, layout) = layout_of(&wide_llama(&[layer]), &with_bits(5.3));
        assert!(layout.bits <= 5.3, "{layout}");
        assert_eq!(layout.in_float, [format!("model.{layer}.weight")]);
    }
}

#[test]
fn layers_that_vllm_fuses_stay_in_float_together_and_under_its_name() {
    let mut options = with_bits(6.3);
    // Large values make the errors of the output projection as large as their own.
    options.quantize.include = vec!["o_proj".into()];
    let (output, layout) = layout_of(&wide_llama(&["layers.1.self_attn.v_proj"]), &options);
    let attention = |module| format!("model.layers.1.self_attn.{module}_proj");
    assert_eq!(layout.in_float, ["k", "q", "v"].map(|own| attention(own) + ".weight"));
    let mut skipped = vec!["lm_head".to_owned()];
    skipped.extend(["k", "q", "qkv", "v"].map(attention));
    assert_eq!(declared(&output)["llm_int8_skip_modules"], json!(skipped));

    // Asking for its own type leaves those layers as they are.
    let logits = |options: &ModelOptions| {
        let model = load(&output, &Device::cpu(), options);
        Engine::new(&model, &CacheOptions::new(8)).unwrap().score(0, &[1, 2, 3]).unwrap()
    };
    let mut as_nf4 = strict();
    as_nf4.quantization = Some(nf4());
    assert_eq!(logits(&as_nf4), logits(&strict()));
}

#[test]
fn what_the_options_name_is_not_chosen_again() {
    let model = wide_llama(&["layers.1.self_attn.o_proj"]);
    let nested = Quantization::FourBit(Config4bit::new(QuantType::Nf4).with_double_quant(true));
    let (_, layout) = layout_of(&model, &options(nested, 512));
    assert!(layout.block_sizes.keys().eq(&[64]) && layout.in_float.is_empty(), "{layout}");

    let mut options = with_bits(5.3);
    options.quantize.include = vec!["layers.1".into()];
    let (_, layout) = layout_of(&model, &options);
    assert!(layout.in_float.iter().all(|name| name.contains("layers.0")), "{layout:?}");
}

#[test]
fn too_few_bits_are_refused_before_any_sampling() {
    let model = wide_llama(&[]);
    let input = Checkpoint::open(&model).unwrap();
    let home = tempdir().unwrap();
    let output = home.path().join("out");
    for (bits, cause) in [(4.13, "it needs 4.31"), (4.0, "from 4.13 to 8"), (f64::NAN, "from")] {
        let no_work = |phase, _, _| panic!("{phase:?}");
        let result =
            calibrate::quantize(&input, &output, &Device::cpu(), &with_bits(bits), no_work);
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
fn a_run_that_stops_in_any_phase_resumes_to_the_same_layout_and_bytes() {
    let model = wide_llama(&["layers.1.self_attn.o_proj"]);
    let input = Checkpoint::open(&model).unwrap();
    let mut options = with_bits(5.3);
    options.tokens = Some(1024);
    let device = Device::cpu();
    let output = tempdir().unwrap();
    let mut first_phases = Vec::new();
    for last in [Some(Phase::Measuring), Some(Phase::Calibrating), None] {
        let mut first = None;
        let stop = |phase, done, _| {
            first.get_or_insert(phase);
            assert!((Some(phase), done) != (last, 1), "interrupted");
        };
        let run = || calibrate::quantize(&input, &output, &device, &options, stop).unwrap();
        assert_eq!(catch_unwind(AssertUnwindSafe(run)).is_ok(), last.is_none());
        first_phases.extend(first);
    }
    assert_eq!(first_phases, [Phase::Sampling, Phase::Measuring, Phase::Calibrating]);
    let (whole, _) = layout_of(&model, &options);
    for file in ["model.safetensors", "config.json"] {
        let read = |folder: &TempDir| fs::read(folder.path().join(file)).unwrap();
        assert!(read(&output) == read(&whole), "{file}");
    }
}
