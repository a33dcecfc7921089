use bnb::checkpoint::Checkpoint;
use bnb::{Config4bit, Device, DeviceOptions, QuantType, Quantization};
use bnb_candle::{Decoder, DecoderOptions, Error, HeadFormat, Session};
use candle_core::Tensor;
use serde_json::json;

use crate::support::{
    error, error_from_transformers, fixture, load, logits, strict, tokens, with_config,
};

const MODELS: [&str; 5] = ["llama", "mistral", "qwen2", "qwen3", "llama-nf4"];

#[test]
fn each_family_matches_transformers() {
    for model in MODELS {
        for (options, bound) in [(strict(), 2e-5), (DecoderOptions::default(), 5e-3)] {
            let error = error_from_transformers(&load(model, &Device::cpu(), &options), model);
            assert!(error < bound, "{model}, {options:?}: {error}");
        }
    }
}

#[test]
fn quantizing_while_loading_matches_bitsandbytes() {
    let mut options = strict();
    options.quantization = Some(Quantization::FourBit(Config4bit::new(QuantType::Nf4)));
    let error = error_from_transformers(&load("llama", &Device::cpu(), &options), "llama-nf4");
    assert!(error < 2e-5, "{error}");
}

#[test]
fn an_int8_head_moves_the_logits_a_little_whether_or_not_it_is_tied() {
    let mut options = strict();
    options.head = HeadFormat::Int8;
    for model in MODELS {
        let error = error_from_transformers(&load(model, &Device::cpu(), &options), model);
        assert!((1e-3..4e-2).contains(&error), "{model}: {error}");
    }
}

#[test]
fn another_quantization_than_the_stored_one_is_refused() {
    let checkpoint = Checkpoint::open(fixture("llama-nf4")).unwrap();
    let load_as = |quant_type| {
        let mut options = strict();
        options.quantization = Some(Quantization::FourBit(Config4bit::new(quant_type)));
        Decoder::load(&checkpoint, &Device::cpu(), &options)
    };
    assert!(load_as(QuantType::Nf4).is_ok());
    assert!(matches!(load_as(QuantType::Fp4), Err(Error::AlreadyQuantized(_))));
}

#[test]
fn weights_that_cannot_be_stacked_give_the_same_logits() {
    let folder = tempfile::tempdir().unwrap();
    let source = fixture("qwen2");
    let cpu = candle_core::Device::Cpu;
    let mut tensors =
        candle_core::safetensors::load(source.join("model.safetensors"), &cpu).unwrap();
    for (name, tensor) in &mut tensors {
        if name.contains("k_proj") || name.contains("up_proj") {
            *tensor = tensor.to_dtype(candle_core::DType::F32).unwrap();
        }
    }
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors")).unwrap();
    std::fs::copy(source.join("config.json"), folder.path().join("config.json")).unwrap();
    let decoder = load(folder.path().to_str().unwrap(), &Device::cpu(), &strict());
    assert!(error_from_transformers(&decoder, "qwen2") < 2e-5);
}

#[test]
fn feeding_in_pieces_equals_feeding_at_once() {
    let pieces = [1, 1, 300, 1, 7, 256, 1, 1];
    let tokens: Vec<u32> = tokens().into_iter().cycle().take(pieces.iter().sum()).collect();
    for model in MODELS {
        with_config(model, json!({"max_position_embeddings": 1024}), |decoder| {
            let decoder = decoder.unwrap();
            let expected = logits(&decoder, &tokens);
            let mut session = Session::new(&decoder, tokens.len()).unwrap();
            session.feed(&[9; 400]).unwrap();
            session.reset();
            for piece in pieces {
                let actual = session.feed(&tokens[session.position()..][..piece]).unwrap();
                let actual = Tensor::new(actual, expected.device()).unwrap();
                let error = error(&actual, &expected.get(session.position() - 1).unwrap());
                assert!(error < 2e-5, "{model} at {}: {error}", session.position());
            }
        });
    }
}

#[test]
fn the_thread_count_changes_no_bit() {
    let run = |threads| {
        let options = DeviceOptions::new().with_choice("cpu").with_threads(threads);
        let decoder = load("llama-nf4", &Device::open(&options).unwrap(), &Default::default());
        let mut session = Session::new(&decoder, 151).unwrap();
        let mut values = session.forward(&tokens()).unwrap().to_vec2::<f32>().unwrap();
        values.push(session.feed(&[5]).unwrap().to_vec());
        values
    };
    assert_eq!(run(1), run(3));
}

#[test]
fn the_loss_is_the_cross_entropy_of_the_logits() {
    let tokens: Vec<u32> = tokens().into_iter().cycle().take(300).collect();
    with_config("llama", json!({"max_position_embeddings": 300}), |decoder| {
        let decoder = decoder.unwrap();
        let rows = logits(&decoder, &tokens).to_vec2::<f32>().unwrap();
        let losses = rows.iter().zip(&tokens[1..]).map(|(row, &next)| {
            row.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln()
                - f64::from(row[next as usize])
        });
        let actual = Session::new(&decoder, 300).unwrap().loss(&tokens).unwrap();
        assert!((actual / losses.sum::<f64>() - 1.0).abs() < 1e-6);
    });
}

#[test]
fn bad_tokens_are_refused_and_leave_the_session_as_it_was() {
    let decoder = load("llama", &Device::cpu(), &strict());
    assert!(matches!(Session::new(&decoder, 161), Err(Error::ContextFull { limit: 160, .. })));
    let mut session = Session::new(&decoder, 4).unwrap();
    session.feed(&[1, 2]).unwrap();
    assert!(matches!(session.feed(&[1, 2, 3]), Err(Error::ContextFull { tokens: 5, limit: 4 })));
    assert!(matches!(session.feed(&[1, 259]), Err(Error::UnknownToken { token: 259, .. })));
    assert!(matches!(session.loss(&[1, 259]), Err(Error::UnknownToken { token: 259, .. })));
    assert!(matches!(session.feed(&[]), Err(Error::Argument(_))));
    assert_eq!(session.position(), 2);
}
