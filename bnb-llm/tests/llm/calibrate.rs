use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use bnb::checkpoint::Checkpoint;
use bnb::convert::{self, FineTune, QuantizeOptions, Report, Warning};
use bnb::{BlockSize, Config4bit, Device, DeviceOptions, QuantType, Quantization};
use bnb_llm::calibrate::{self, CalibrateOptions, Kl, Phase};
use bnb_llm::{CacheOptions, Divergence, Engine, LoraOptions};
use nalgebra::DMatrix;
use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::oracle::{fixture, load, strict};
use crate::support::{FIRST_FAMILIES, edited, families, mixtures, nf4};

/// A tiny model with a tokenizer.
pub fn speaking(name: &str, changes: Value) -> TempDir {
    let model = edited(name, changes);
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::copy(fixture("llama").join(file), model.path().join(file)).unwrap();
    }
    model
}

pub fn options(format: Quantization, tokens: usize) -> CalibrateOptions {
    let mut options = CalibrateOptions::new(QuantizeOptions::new(format));
    options.tokens = Some(tokens);
    options
}

pub fn calibrated(
    model: &Path,
    device: &Device,
    options: &CalibrateOptions,
) -> (TempDir, Report, Kl) {
    let input = Checkpoint::open(model).unwrap();
    let output = tempdir().unwrap();
    let (report, kl) = calibrate::quantize(&input, &output, device, options, |_, _, _| {}).unwrap();
    (output, report, kl)
}

fn weights(folder: impl AsRef<Path>) -> Vec<u8> {
    fs::read(folder.as_ref().join("model.safetensors")).unwrap()
}

/// Loads what was written, and compares it with plain rounding on tokens that are no samples.
#[track_caller]
fn assert_beats_plain_rounding(name: &str, options: &CalibrateOptions) {
    let model = speaking(name, json!({}));
    let device = Device::cpu();
    let plain = tempdir().unwrap();
    let (output, report, kl) = calibrated(model.path(), &device, options);
    assert!(
        report
            .warnings
            .iter()
            .all(|w| matches!(w, Warning::ExpertsInFloat { .. } | Warning::Mxfp4Decoded)),
        "{name}: {:?}",
        report.warnings
    );
    convert::quantize(
        &Checkpoint::open(&model).unwrap(),
        &plain,
        &device,
        &options.quantize,
        |_| {},
    )
    .unwrap();
    let engine = |folder: &TempDir| {
        Engine::new(&load(folder, &device, &strict()), &CacheOptions::new(64)).unwrap()
    };
    let mut random = bnb_core::Random::new(1);
    let text: Vec<_> = (0..4096).map(|_| (random.bits() % 256) as u32).collect();
    let [before, after] = [&plain, &output].map(|folder| {
        let mut divergence = Divergence::default();
        let mut own = engine(folder);
        let mut float = engine(&model);
        text.chunks(64)
            .for_each(|window| divergence.add_window(&mut own, &mut float, window).unwrap());
        divergence.kl()
    });
    assert!(
        kl.after < 0.9 * kl.before && after < before,
        "{name}: {kl:?}, and {before} to {after}"
    );
}

#[test]
fn every_family_strays_less_than_with_plain_rounding() {
    for name in FIRST_FAMILIES.into_iter().chain(families()) {
        let mut options = options(nf4(), 1024);
        options.quantize.experts = mixtures().contains(&name);
        assert_beats_plain_rounding(name, &options);
    }
}

#[test]
fn so_does_every_format_and_selection() {
    for (kind, block, double_quant) in
        [(QuantType::Fp4, 64, false), (QuantType::Nf4, 32, true), (QuantType::Nf4, 256, false)]
    {
        let config = Config4bit::new(kind)
            .with_block_size(BlockSize::new(block).unwrap())
            .with_double_quant(double_quant);
        for name in ["llama", "granitemoe"] {
            let mut options = options(Quantization::FourBit(config), 1024);
            options.quantize.experts = name != "llama" && block != 256;
            options.quantize.skip = Vec::from_iter((block == 64).then(|| "k_proj".into()));
            assert_beats_plain_rounding(name, &options);
        }
    }
}

#[test]
fn the_bytes_depend_on_the_seed_and_not_on_the_threads() {
    let model = speaking("olmoe", json!({}));
    let [one, three, other] = [(1, 0), (3, 0), (1, 1)].map(|(threads, seed)| {
        let device =
            Device::open(&DeviceOptions::new().with_choice("cpu").with_threads(threads)).unwrap();
        let mut options = options(nf4(), 512);
        options.seed = seed;
        options.quantize.experts = true;
        weights(calibrated(model.path(), &device, &options).0)
    });
    assert!(one == three && one != other);
}

#[test]
fn an_interrupted_run_resumes_to_the_same_bytes_unless_its_settings_changed() {
    let input = Checkpoint::open(fixture("llama")).unwrap();
    let device = Device::cpu();
    let home = tempdir().unwrap();
    for (seed, resumes) in [(0, true), (1, false)] {
        let output = home.path().join(seed.to_string());
        let mut options = options(nf4(), 512);
        let stop =
            |phase, done, _| assert!((phase, done) != (Phase::Calibrating, 1), "interrupted");
        let stopped = catch_unwind(AssertUnwindSafe(|| {
            calibrate::quantize(&input, &output, &device, &options, stop)
        }));
        assert!(stopped.is_err() && !output.exists());

        fs::create_dir(&output).unwrap();
        let mut first = None;
        options.seed = seed;
        calibrate::quantize(&input, &output, &device, &options, |phase, _, total| {
            _ = first.get_or_insert((phase, total))
        })
        .unwrap();
        assert_eq!(first == Some((Phase::Calibrating, 1)), resumes);
        assert!(weights(&output) == weights(calibrated(input.dir(), &device, &options).0));
    }
    assert_eq!(fs::read_dir(&home).unwrap().count(), 2);
}

#[test]
fn a_run_resumes_with_the_keys_and_values_that_earlier_blocks_have_lent() {
    let model = speaking("gemma4-dense", json!({}));
    let input = Checkpoint::open(&model).unwrap();
    let device = Device::cpu();
    let output = tempdir().unwrap();
    let options = options(nf4(), 512);
    let stop = |phase, done, _| assert!((phase, done) != (Phase::Calibrating, 3), "interrupted");
    let run = AssertUnwindSafe(|| calibrate::quantize(&input, &output, &device, &options, stop));
    assert!(catch_unwind(run).is_err());

    let mut first = None;
    let note_first = |phase, _, total| _ = first.get_or_insert((phase, total));
    calibrate::quantize(&input, &output, &device, &options, note_first).unwrap();
    assert_eq!(first, Some((Phase::Calibrating, 2)));
    assert!(weights(&output) == weights(calibrated(input.dir(), &device, &options).0));
}

#[test]
fn layers_that_get_no_input_are_named_and_rounded_plainly() {
    for (name, layer) in [("llama", "layers.0.mlp.up_proj"), ("olmoe", "no token chose")] {
        let model = speaking(name, json!({}));
        let path = model.path().join("model.safetensors");
        let mut bytes = weights(&model);
        let (header, tensors) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
        let (start, end) =
            tensors.info("model.layers.0.post_attention_layernorm.weight").unwrap().data_offsets;
        bytes[8 + header..][start..end].fill(0);
        fs::write(path, bytes).unwrap();
        let mut options = options(nf4(), 512);
        options.quantize.experts = name == "olmoe";
        let (_, report, kl) = calibrated(model.path(), &Device::cpu(), &options);
        let warnings: Vec<_> = report.warnings.iter().map(Warning::to_string).collect();
        assert!(
            warnings.iter().any(|warning| warning.contains(layer)) && kl.after < kl.before,
            "{warnings:?}"
        );
    }
}

#[test]
fn another_model_with_the_same_length_and_time_does_not_resume() {
    let model = speaking("llama", json!({}));
    let device = Device::cpu();
    let output = tempdir().unwrap();
    let path = model.path().join("model.safetensors");
    let options = options(nf4(), 256);
    let open = || {
        fs::File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        Checkpoint::open(&model).unwrap()
    };
    let stop = |phase, done, _| assert!((phase, done) != (Phase::Calibrating, 1), "interrupted");
    assert!(
        catch_unwind(AssertUnwindSafe(|| calibrate::quantize(
            &open(),
            &output,
            &device,
            &options,
            stop
        )))
        .is_err()
    );
    let mut bytes = weights(&model);
    let low_byte = bytes.len() - 2;
    bytes[low_byte] ^= 1;
    fs::write(&path, bytes).unwrap();
    let mut first = None;
    calibrate::quantize(&open(), &output, &device, &options, |phase, _, _| {
        _ = first.get_or_insert(phase)
    })
    .unwrap();
    assert_eq!(first, Some(Phase::Sampling));
}

#[test]
fn experts_that_stay_in_float_are_those_that_training_saw() {
    let model = speaking("mixtral", json!({}));
    let device = Device::cpu();
    let output = tempdir().unwrap();
    let adapter = load(&model, &device, &strict()).new_adapter(&Default::default()).unwrap();
    let input = Checkpoint::open(&model).unwrap();
    let (_, kept) = calibrate::requantize(
        &input,
        FineTune::new(&input, &adapter, Some(nf4())).unwrap(),
        &output,
        &device,
        &options(nf4(), 256),
        |_, _, _| {},
    )
    .unwrap();
    // Storing the experts in bf16 costs about 1e-4.
    assert!(kept.kl.unwrap().after < 3e-4, "{kept:?}");
    let name = &input.tensors().iter().find(|tensor| tensor.name.contains("experts")).unwrap().name;
    let seen: Vec<f32> = input.weight(name, &device, Some(nf4())).unwrap().dequantize().unwrap();
    let written = Checkpoint::open(&output).unwrap().floats(name).unwrap();
    assert!(crate::oracle::error(&written, &seen) < 4e-3);
}

/// The sizes of the tiny Llama, and the token that starts its sequences.
const HIDDEN: usize = 64;
const HEAD_DIM: usize = 16;
const START_TOKEN: usize = 256;
const EMBEDDING: &str = "model.embed_tokens.weight";
const FIRST_NORM: &str = "model.layers.0.input_layernorm.weight";
const QUERIES: &str = "model.layers.0.self_attn.q_proj.weight";
const KEYS: &str = "model.layers.0.self_attn.k_proj.weight";
const VALUES: &str = "model.layers.0.self_attn.v_proj.weight";
const ATTENTION_OUTPUT: &str = "model.layers.0.self_attn.o_proj.weight";

/// A tiny model in f32, after `edit` has seen each tensor's name and values.
fn with_weights(name: &str, edit: impl Fn(&str, &mut [f32])) -> TempDir {
    let model = speaking(name, json!({}));
    let source = Checkpoint::open(fixture(name)).unwrap();
    let mut tensors = Vec::new();
    for tensor in source.tensors() {
        let mut values = source.floats(&tensor.name).unwrap();
        edit(&tensor.name, &mut values);
        tensors.push((tensor, values));
    }
    let views = tensors.iter().map(|(tensor, values)| {
        let view = TensorView::new(Dtype::F32, tensor.shape.to_vec(), bytemuck::cast_slice(values));
        (&tensor.name, view.unwrap())
    });
    safetensors::serialize_to_file(views, None, &model.path().join("model.safetensors")).unwrap();
    model
}

fn matrix(folder: impl AsRef<Path>, name: &str) -> DMatrix<f32> {
    let checkpoint = Checkpoint::open(folder).unwrap();
    let weight = checkpoint.weight(name, &Device::cpu(), None).unwrap();
    let values: Vec<f32> = weight.dequantize().unwrap();
    DMatrix::from_row_slice(weight.shape()[0], weight.shape()[1], &values)
}

/// The mean squared error of `errors` on the rows of `inputs`, where 1 is that on random inputs.
fn relative_error(errors: &DMatrix<f32>, inputs: &DMatrix<f32>) -> f32 {
    let on_random_inputs = errors.norm_squared() * inputs.norm_squared() / errors.ncols() as f32;
    (inputs * errors.transpose()).norm_squared() / on_random_inputs
}

fn calibrated_to_nf4(model: &TempDir) -> TempDir {
    let (output, report, _) = calibrated(model.path(), &Device::cpu(), &options(nf4(), 1024));
    assert!(report.warnings.is_empty(), "{:?}", report.warnings);
    output
}

/// Only attention's gradient can tell calibration what the output projection reads.
#[test]
fn the_errors_of_values_cancel_where_attention_adds_them_up() {
    let model = with_weights("llama", |name, values| {
        if name == ATTENTION_OUTPUT {
            values.chunks_mut(HEAD_DIM).for_each(|head| head.fill(head[0]));
        }
    });
    let errors = matrix(calibrated_to_nf4(&model), VALUES) - matrix(&model, VALUES);
    let is_in_head = |head, row| f32::from(row / HEAD_DIM == head);
    let head_sums = DMatrix::from_fn(errors.nrows() / HEAD_DIM, errors.nrows(), is_in_head);
    let left = relative_error(&errors.transpose(), &head_sums);
    assert!(left < 0.5, "{left}");
}

#[test]
fn a_token_that_all_attend_to_is_rounded_with_most_care() {
    // Every token has channel 0, which makes the queries. Only the start token has channel 1, which
    // makes the keys. They meet in the dimension of each head that RoPE turns least.
    let model = with_weights("llama", |name, values| match name {
        EMBEDDING => {
            let typical = (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt();
            for (token, row) in values.chunks_mut(HIDDEN).enumerate() {
                row[0] = typical;
                row[1] = if token == START_TOKEN { typical } else { 0.0 };
            }
        }
        FIRST_NORM => values.fill(1.0),
        QUERIES | KEYS => {
            values.fill(0.0);
            let channel = usize::from(name == KEYS);
            for head in values.chunks_mut(HEAD_DIM * HIDDEN) {
                head[(HEAD_DIM - 1) * HIDDEN + channel] = 7.0;
            }
        }
        _ => {}
    });
    let errors = matrix(calibrated_to_nf4(&model), VALUES) - matrix(&model, VALUES);
    let start = matrix(&model, EMBEDDING).rows(START_TOKEN, 1).into_owned();
    let left = relative_error(&errors, &start);
    assert!(left < 0.3, "{left}");
}

/// Rounding has no reason to change weights that NF4 stores exactly. Only the correction has.
#[test]
fn only_layers_after_an_error_move_to_make_up_for_it() {
    let later = ["model.layers.0.mlp.down_proj.weight", "model.layers.1.self_attn.q_proj.weight"];
    let source = Checkpoint::open(fixture("llama")).unwrap();
    let model = with_weights("llama", |name, values| {
        if name == QUERIES || later.contains(&name) {
            let rounded = source.weight(name, &Device::cpu(), Some(nf4())).unwrap();
            values.copy_from_slice(&rounded.dequantize::<f32>().unwrap());
        }
    });
    let output = calibrated_to_nf4(&model);
    let change = |name| {
        let before = matrix(&model, name);
        (matrix(&output, name) - &before).norm() / before.norm()
    };
    assert!(change(QUERIES) < 1e-4, "{}", change(QUERIES));
    for name in later {
        assert!(change(name) > 1e-3, "{name}: {}", change(name));
    }
}

#[test]
fn requantizing_keeps_errors_out_of_the_directions_that_an_adapter_reads() {
    let device = Device::cpu();
    let input = Checkpoint::open(fixture("llama")).unwrap();
    let mut lora = LoraOptions::default();
    lora.rank = 2;
    // Its B is zero, so the weights to aim at are the model's own.
    let adapter = load(input.dir(), &device, &strict()).new_adapter(&lora).unwrap();
    let fine_tune = FineTune::new(&input, &adapter, None).unwrap();
    let output = tempdir().unwrap();
    let options = options(nf4(), 1024);
    calibrate::requantize(&input, fine_tune, &output, &device, &options, |_, _, _| {}).unwrap();

    for (module, layer) in &adapter.layers {
        let name = format!("{module}.weight");
        let errors = matrix(&output, &name) - matrix(input.dir(), &name);
        let directions = DMatrix::from_row_slice(layer.rank(), layer.in_features(), layer.a());
        let left = relative_error(&errors, &directions);
        assert!(left < 0.3, "{module}: {left}");
    }
}

/// The output projection is fitted to the residual stream, of which its bias is no error.
#[test]
fn the_correction_does_not_make_up_for_a_bias() {
    let source = Checkpoint::open(fixture("granite")).unwrap();
    let model = with_weights("granite", |name, values| {
        if [QUERIES, KEYS, VALUES, ATTENTION_OUTPUT].contains(&name) {
            let rounded = source.weight(name, &Device::cpu(), Some(nf4())).unwrap();
            values.copy_from_slice(&rounded.dequantize::<f32>().unwrap());
        }
    });
    let mut options = options(nf4(), 1024);
    options.precision = strict().precision;
    let (output, report, _) = calibrated(model.path(), &Device::cpu(), &options);
    assert!(report.warnings.is_empty(), "{:?}", report.warnings);
    let before = matrix(&model, ATTENTION_OUTPUT);
    let change = (matrix(&output, ATTENTION_OUTPUT) - &before).norm() / before.norm();
    assert!(change < 1e-3, "{change}");
}
