//! Adapters and their gradients against PyTorch with peft, from `fixtures/make_lora.py`.

use std::collections::HashMap;

use bnb::adapter::{Adapter, LoraLayer};
use bnb::checkpoint::Checkpoint;
use bnb::{Device, DeviceOptions};
use bnb_candle::{Decoder, DecoderOptions, Error, LoraOptions, Session, Trainer};
use candle_core::Device::Cpu;
use candle_core::{DType, Tensor};
use serde_json::json;

use crate::support::{
    error, error_from_transformers, expected, fixture, load, load_with_config, logits, strict,
    tokens,
};

const MODELS: [&str; 4] = ["llama-nf4", "mistral", "qwen2", "qwen3"];
const ALPHA: f32 = 6.0;
const WEIGHT: f32 = 0.125;

fn from_peft(model: &str) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(fixture(&format!("lora/{model}.safetensors")), &Cpu).unwrap()
}

fn adapter(model: &str) -> Adapter {
    let (stored, mut adapter) = (from_peft(model), Adapter::default());
    let floats = |tensor: &Tensor| tensor.flatten_all().unwrap().to_vec1().unwrap();
    for (name, a) in &stored {
        let Some(module) = name.strip_suffix(".lora_A.weight") else { continue };
        let (b, rank) = (&stored[&format!("{module}.lora_B.weight")], a.dims()[0]);
        let layer = LoraLayer::new(floats(a), floats(b), rank, ALPHA / rank as f32).unwrap();
        adapter.layers.insert(module.replace("base_model.model.", ""), layer);
    }
    adapter
}

fn trainer(model: &str, device: &Device, options: &DecoderOptions) -> Trainer {
    let longer = json!({"max_position_embeddings": 300});
    Trainer::new(load_with_config(model, longer, device, options).unwrap(), &adapter(model))
        .unwrap()
}

fn accumulate(trainer: &mut Trainer, weight: f32) -> f64 {
    let tokens: Vec<u32> = (0..300).map(|i| (i * i * 7 + i * 31 + 3) % 259).collect();
    let mask: Vec<bool> = (0..300).map(|i| 9 < i && i < 295 && i % 7 != 3).collect();
    trainer.accumulate(&tokens, Some(&mask), weight).unwrap()
}

fn gradients(trainer: &mut Trainer) -> Vec<f32> {
    trainer.parameters().flat_map(|parameter| parameter.gradients).copied().collect()
}

#[track_caller]
fn assert_matches_pytorch(trainer: &mut Trainer, loss: f64, model: &str, bound: f64) {
    let stored = from_peft(model);
    let expected = f64::from(stored["loss"].to_scalar::<f32>().unwrap());
    assert!((loss / expected - 1.0).abs() < bound / 10.0, "{model}: {loss} is not {expected}");
    assert_eq!(2 * trainer.parameters().count() + 2, stored.len());
    for parameter in trainer.parameters() {
        let actual = Tensor::from_slice(parameter.gradients, &parameter.shape, &Cpu).unwrap();
        let error = error(&actual, &stored[&format!("{}.grad", parameter.name)]);
        assert!(error < bound, "{model}, {}: {error}", parameter.name);
    }
}

#[test]
fn gradients_and_loss_match_pytorch() {
    for model in MODELS {
        for (options, bound) in [(strict(), 5e-5), (DecoderOptions::default(), 5e-3)] {
            let mut trainer = trainer(model, &Device::cpu(), &options);
            let loss = accumulate(&mut trainer, WEIGHT);
            assert_matches_pytorch(&mut trainer, loss, model, bound);
        }
    }
}

#[test]
fn gradients_add_up_until_they_are_zeroed() {
    let mut trainer = trainer("qwen3", &Device::cpu(), &strict());
    trainer.accumulate(&[7; 301], None, 1.0).unwrap();
    trainer.accumulate(&[7, 8], None, 1.0).unwrap();
    trainer.zero_grad();
    accumulate(&mut trainer, WEIGHT / 4.0);
    assert_eq!(trainer.accumulate(&[1, 2], Some(&[true, false]), 1.0).unwrap(), 0.0);
    let loss = accumulate(&mut trainer, WEIGHT * 0.75);
    assert_matches_pytorch(&mut trainer, loss, "qwen3", 5e-5);
}

#[test]
fn weights_that_cannot_be_stacked_give_the_same_gradients() {
    let (folder, source) = (tempfile::tempdir().unwrap(), fixture("qwen2"));
    let mut tensors =
        candle_core::safetensors::load(source.join("model.safetensors"), &Cpu).unwrap();
    for (_, tensor) in
        tensors.iter_mut().filter(|(name, _)| name.contains("k_proj") || name.contains("up_proj"))
    {
        *tensor = tensor.to_dtype(DType::F32).unwrap();
    }
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors")).unwrap();
    std::fs::copy(source.join("config.json"), folder.path().join("config.json")).unwrap();
    let (path, longer) = (folder.path().to_str().unwrap(), json!({"max_position_embeddings": 300}));
    let decoder = load_with_config(path, longer, &Device::cpu(), &strict()).unwrap();
    let mut trainer = Trainer::new(decoder, &adapter("qwen2")).unwrap();
    let loss = accumulate(&mut trainer, WEIGHT);
    assert_matches_pytorch(&mut trainer, loss, "qwen2", 5e-5);
}

#[test]
fn logits_match_peft_until_the_adapter_is_removed() {
    let positions: Vec<u32> = serde_json::from_value(expected("positions")).unwrap();
    let positions = Tensor::new(positions, &Cpu).unwrap();
    for model in MODELS {
        let (mut decoder, peft) =
            (load(model, &Device::cpu(), &strict()), &from_peft(model)["logits"]);
        decoder.set_adapter(&adapter(model)).unwrap();
        let actual = logits(&decoder, &tokens()).index_select(&positions, 0).unwrap();
        assert!(error(&actual, peft) < 2e-5, "{model}");

        let mut session = Session::new(&decoder, 150).unwrap();
        session.feed(&tokens()[..149]).unwrap();
        let last = Tensor::new(session.feed(&tokens()[149..]).unwrap(), &Cpu).unwrap();
        assert!(error(&last, &peft.get(5).unwrap()) < 2e-5, "{model}");

        decoder.set_adapter(&Adapter::default()).unwrap();
        assert!(error_from_transformers(&decoder, model) < 2e-5, "{model}");
    }
}

#[test]
fn neither_threads_nor_a_restart_change_a_bit() {
    let run = |threads, restart: bool| {
        let device = Device::open(&DeviceOptions::new().with_choice("cpu").with_threads(threads));
        let (device, options) = (device.unwrap(), DecoderOptions::default());
        let mut trainer = trainer("llama-nf4", &device, &options);
        accumulate(&mut trainer, WEIGHT);
        for parameter in trainer.parameters() {
            for (value, gradient) in parameter.values.iter_mut().zip(parameter.gradients) {
                *value -= 0.01 * gradient;
            }
        }
        trainer.zero_grad();
        if restart {
            let decoder = load("llama-nf4", &device, &options);
            trainer = Trainer::new(decoder, &trainer.adapter().unwrap()).unwrap();
        }
        (trainer.accumulate(&tokens(), None, WEIGHT).unwrap(), gradients(&mut trainer))
    };
    assert_eq!(run(1, false), run(3, true));
}

#[test]
fn a_new_adapter_is_seeded_and_starts_as_in_peft() {
    let decoder = load("llama", &Device::cpu(), &strict());
    let mut options = LoraOptions::default();
    options.targets = vec!["q_proj".into(), "up_proj".into()];
    let adapter = decoder.new_adapter(&options).unwrap();
    assert_eq!(adapter, decoder.new_adapter(&options).unwrap());
    assert_eq!(adapter.layers.len(), 4);
    for layer in adapter.layers.values() {
        assert_eq!((layer.rank(), layer.scale()), (8, 2.0));
        assert!(layer.b().iter().all(|&b| b == 0.0));
        assert!(layer.a().iter().all(|a| a.abs() <= 0.125));
        assert!(layer.a().iter().any(|&a| a < -0.12) && layer.a().iter().any(|&a| a > 0.12));
    }
    options.seed = 1;
    assert_ne!(adapter, decoder.new_adapter(&options).unwrap());
    options.targets.push("lm_head".into());
    assert!(matches!(decoder.new_adapter(&options), Err(Error::Adapter { .. })));
    options.rank = 0;
    assert!(matches!(decoder.new_adapter(&options), Err(Error::Argument(_))));
}

#[test]
fn an_adapter_that_does_not_fit_is_refused_by_name() {
    let checkpoint = Checkpoint::open(fixture("llama-nf4")).unwrap();
    let mut decoder = Decoder::load(&checkpoint, &Device::cpu(), &strict()).unwrap();
    for (name, value) in [
        ("lm_head", 1.0),
        ("model.layers.2.self_attn.q_proj", 1.0),
        ("model.layers.1.self_attn.v_proj", 1.0),
        ("model.layers.1.self_attn.q_proj", f32::NAN),
    ] {
        let mut adapter = adapter("llama-nf4");
        let layer = LoraLayer::new(vec![value; 64], vec![value; 64], 1, 1.0).unwrap();
        adapter.layers.insert(name.into(), layer);
        let refusal = decoder.set_adapter(&adapter);
        assert!(matches!(refusal, Err(Error::Adapter { module, .. }) if module == name));
    }
    assert!(error_from_transformers(&decoder, "llama-nf4") < 2e-5);
}

#[test]
fn bad_sequences_and_diverged_weights_add_no_gradient() {
    let mut trainer = trainer("mistral", &Device::cpu(), &strict());
    assert!(matches!(trainer.accumulate(&[1], None, 1.0), Err(Error::Argument(_))));
    assert!(matches!(trainer.accumulate(&[1, 2], Some(&[true]), 1.0), Err(Error::Argument(_))));
    assert!(matches!(trainer.accumulate(&[1, 2], None, f32::NAN), Err(Error::Argument(_))));
    assert!(matches!(trainer.accumulate(&[1, 259], None, 1.0), Err(Error::UnknownToken { .. })));
    assert!(matches!(trainer.accumulate(&[1; 302], None, 1.0), Err(Error::ContextFull { .. })));
    trainer.parameters().last().unwrap().values[0] = f32::NAN;
    assert!(matches!(trainer.accumulate(&[1, 2], None, 1.0), Err(Error::NotFinite)));
    assert!(matches!(trainer.adapter(), Err(Error::Adapter { .. })));
    assert!(gradients(&mut trainer).iter().all(|&gradient| gradient == 0.0));
}
