//! Faults of a folder whose tensors are each sound.

use std::fs;

use bnb::checkpoint::Checkpoint;
use bnb::checkpoint::ErrorKind::{Malformed, MissingTensor, TooLarge};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn two_layers(config: Value, without: &str) -> TempDir {
    let keys = ["mlp.up_proj.weight", "self_attn.q_proj.weight", "self_attn.q_proj.bias"];
    let names = (0..2).flat_map(|layer| keys.map(|key| format!("model.layers.{layer}.{key}")));
    let names = names.filter(|name| name != without);
    save(&config, &names.map(|name| (name, matrix(&[8, 8]))).collect())
}

#[test]
fn a_missing_key_or_layer_is_named() {
    for key in [UP, "model.layers.1.self_attn.q_proj.bias"] {
        let input = two_layers(json!({"model_type": "llama"}), key);
        assert_refused(quantize(input, &nf4()), MissingTensor, &[key]);
    }
    let input = two_layers(json!({"model_type": "llama", "num_hidden_layers": u64::MAX}), "");
    assert_refused(quantize(input, &nf4()), MissingTensor, &["model.layers.2."]);
}

#[test]
fn layers_that_may_differ_pass() {
    for config in [
        json!({"model_type": "qwen3_moe"}),
        json!({"model_type": "t5"}),
        json!({"model_type": "novel"}),
        json!({"model_type": "llama", "auto_map": {}}),
    ] {
        let input = two_layers(config, UP);
        Checkpoint::open(input.path()).unwrap().check_complete().unwrap();
    }
    let mut options = nf4();
    options.skip = vec!["layers.0".into()];
    let (partly, _) = quantize(two_layers(json!({"model_type": "llama"}), ""), &options).unwrap();
    Checkpoint::open(&partly).unwrap().check_complete().unwrap();
}

#[test]
fn quantized_tensors_need_their_configuration() {
    let input = edited("llama-nf4", |config, _| config["quantization_config"] = Value::Null);
    let checked = Checkpoint::open(&input).unwrap().check_complete();
    assert_refused(checked, Malformed, &["config.json", "quantization_config"]);
}

#[test]
fn companions_must_be_json_that_python_reads() {
    let (input, text) = (copy_of("llama"), r#"{"a": [Infinity, -Infinity, NaN, "\ud800"]}"#);
    fs::write(input.path().join("tokenizer.json"), text).unwrap();
    let (output, _) = quantize(&input, &nf4()).unwrap();
    assert_eq!(fs::read_to_string(output.path().join("tokenizer.json")).unwrap(), text);
    fs::write(input.path().join("tokenizer.json"), &text[..20]).unwrap();
    assert_refused(quantize(&input, &nf4()), Malformed, &["tokenizer.json"]);
}

#[test]
fn a_huge_configuration_is_refused() {
    let input = edited("llama", |config, _| config["note"] = "a".repeat(16 << 20).into());
    assert_refused(Checkpoint::open(&input), TooLarge, &["config.json", "16777216"]);
}
