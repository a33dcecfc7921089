//! Checkpoints of LLM.int8(), in both directions.

use bnb::checkpoint::ErrorKind::{
    InvalidOptions, Malformed, MissingTensor, NonFinite, Unsupported,
};
use bnb::checkpoint::{Checkpoint, ErrorKind, read_text};
use bnb::convert::{Outcome, QuantizeOptions};
use bnb::{ConfigInt8, DType, Device, Linear, Quantization, TensorInt8, f16};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::*;

const SCALES: &str = "model.layers.0.mlp.up_proj.SCB";
const FORMAT: &str = "model.layers.0.mlp.up_proj.weight_format";

fn int8(threshold: f32) -> QuantizeOptions {
    let config = ConfigInt8::default().with_threshold(threshold).unwrap();
    QuantizeOptions::new(Quantization::Int8(config))
}

fn byte(value: u8) -> Stored {
    Stored { dtype: Dtype::U8, shape: Vec::new(), bytes: vec![value] }
}

#[test]
fn output_equals_the_originals_for_weights_that_f16_holds() {
    for (source, threshold, original) in [("llama", 6.0, "llama-int8"), ("gpt2", 2.5, "gpt2-int8")]
    {
        let theirs = load(&fixture(original));
        let rounded = edited(source, |_, tensors| {
            for (name, tensor) in tensors.iter_mut().filter(|(n, _)| theirs[*n].dtype == Dtype::I8)
            {
                let round = |&value| f16::from_f32(value).to_f32();
                let values: Vec<_> = decoded(fixture(source), name).iter().map(round).collect();
                *tensor = floats(&tensor.shape, &values);
            }
        });
        let (output, _) = quantize(&rounded, &int8(threshold)).unwrap();
        assert!(load(output.path()) == theirs, "{original}");
        assert_eq!(config(output.path()), config(&fixture(original)));
    }
}

#[test]
fn a_stored_layer_gives_the_originals_output() {
    let checkpoint = Checkpoint::open(fixture("gpt2-int8")).unwrap();
    let weight = checkpoint.weight("transformer.h.0.mlp.c_fc.weight", &Device::cpu(), None);
    let bias = checkpoint.floats("transformer.h.0.mlp.c_fc.bias").unwrap();
    let layer = Linear::new(weight.unwrap(), Some(&bias)).unwrap();
    let file = std::fs::read(fixture("gpt2-int8-layer.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&file).unwrap();
    let [input, expected] = ["input", "output"]
        .map(|name| bytemuck::pod_collect_to_vec::<u8, f32>(file.tensor(name).unwrap().data()));
    // On a CPU, bitsandbytes' value of 1 / 127² is too large by 1.8e-5.
    assert!(relative_error(&layer.forward(&input).unwrap(), &expected) < 3e-5);
}

#[test]
fn dequantizing_restores_the_keys_types_and_layout() {
    for (source, quantized) in [("llama", "llama-int8"), ("gpt2", "gpt2-int8")] {
        let (back, _) = dequantize(fixture(quantized), None).unwrap();
        assert_eq!(config(back.path()), config(&fixture(source)));
        let (restored, expected) = (load(back.path()), load(&fixture(source)));
        assert!(restored.keys().eq(expected.keys()));
        for (name, tensor) in expected {
            assert_eq!(
                (restored[&name].dtype, &restored[&name].shape),
                (tensor.dtype, &tensor.shape)
            );
            let [actual, expected] = [decoded(&back, &name), decoded(fixture(source), &name)];
            assert!(actual == expected || relative_error(&actual, &expected) < 0.01, "{name}");
        }
    }
}

#[test]
fn chunks_keep_rows_whole() {
    let (name, rows, columns) = ("h.0.mlp.c_fc.weight", 1031, 1101);
    let values = wave(rows * columns);
    let input = model("gpt2", [(name, floats(&[rows, columns], &values))]);
    let (output, report) = quantize(&input, &int8(6.0)).unwrap();

    let linear: Vec<_> = (0..values.len()).map(|i| values[i % rows * columns + i / rows]).collect();
    let whole = TensorInt8::quantize(&Device::cpu(), &linear, &[columns, rows], Default::default());
    let expected = whole.unwrap().dequantize::<f32>().unwrap();
    assert!(decoded(&output, name) == expected);
    let Outcome::Quantized { relative_error: reported, .. } = report.tensors[0].outcome else {
        panic!("{report:?}");
    };
    assert!((reported - relative_error(&expected, &linear)).abs() < 1e-6);
    let (back, _) = dequantize(&output, None).unwrap();
    assert!((reported - relative_error(&decoded(&back, name), &values)).abs() < 1e-6);
}

#[test]
fn odd_shapes_and_values_beyond_f16_survive_both_ways() {
    for shape in [[1, 1], [2, 1], [3, 5], [0, 64], [4, 0]] {
        for size in [0.0, 1e-8, 1e5, 1e36] {
            let values = vec![size; shape[0] * shape[1]];
            let input = model("llama", [(UP, floats(&shape, &values))]);
            let (output, _) = quantize(&input, &int8(6.0)).unwrap();
            let (back, _) = dequantize(&output, Some(DType::F32)).unwrap();
            assert_eq!(load(back.path())[UP].shape, shape);
            assert!(decoded(&back, UP).iter().all(|value| (value - size).abs() <= 1e-6 * size));
        }
    }
    for bad in [3e38, f32::NAN] {
        let input = model("llama", [(UP, floats(&[1, 2], &[1.0, bad]))]);
        assert_refused(quantize(&input, &int8(6.0)), NonFinite, &[UP]);
    }
}

#[test]
fn the_threshold_is_written_as_a_float_and_read_back() {
    for (threshold, text) in [(6.0, "6.0"), (0.0, "0.0"), (0.1, "0.1")] {
        let (output, _) = quantize(fixture("llama"), &int8(threshold)).unwrap();
        let written = read_text(output.path().join("config.json")).unwrap();
        assert!(written.contains(&format!("\"llm_int8_threshold\": {text},")), "{written}");
        let stored = Checkpoint::open(&output).unwrap().tensor(UP).unwrap().quantization;
        assert_eq!(stored, Some(int8(threshold).quantization));
    }
}

#[test]
fn old_files_without_a_format_or_a_method_are_row_major() {
    let old = edited("llama-int8", |config, tensors| {
        config["quantization_config"] = json!({"load_in_8bit": true});
        tensors.retain(|name, _| !name.ends_with("weight_format"));
    });
    assert_eq!(decoded(&old, UP), decoded(fixture("llama-int8"), UP));
    let stored = Checkpoint::open(&old).unwrap().tensor(UP).unwrap().quantization;
    assert_eq!(stored, Some(int8(6.0).quantization));
}

#[test]
fn damaged_or_tiled_tensors_are_refused_by_name() {
    let cases: [(&str, Option<Stored>, ErrorKind, &str); 9] = [
        (FORMAT, Some(byte(1)), Unsupported, "col32"),
        (FORMAT, Some(byte(3)), Unsupported, "col_ampere"),
        (FORMAT, Some(byte(4)), Malformed, "0 to 3"),
        (SCALES, None, MissingTensor, SCALES),
        (UP, None, MissingTensor, UP),
        (SCALES, Some(matrix(&[40])), Malformed, "has 40 scales, but shape [72, 40] needs 72"),
        (SCALES, Some(byte(0)), Malformed, "not floats"),
        (UP, Some(matrix(&[72, 40])), Malformed, "not a matrix of I8"),
        (SCALES, Some(floats(&[72], &[f32::NAN; 72])), NonFinite, "NaN"),
    ];
    for (key, replacement, kind, phrase) in cases {
        let dir = edited("llama-int8", |_, tensors| {
            tensors.remove(key);
            tensors.extend(replacement.map(|tensor| (key.to_owned(), tensor)));
        });
        let weight = Checkpoint::open(&dir).and_then(|c| c.weight(UP, &Device::cpu(), None));
        assert_refused(weight, kind, &["up_proj", phrase]);
    }
    assert_refused(quantize(fixture("llama-int8"), &nf4()), InvalidOptions, &["already quantized"]);
}

#[test]
fn settings_that_contradict_the_tensors_are_refused() {
    let cases: [(Value, &str); 5] = [
        (json!({"load_in_8bit": true, "llm_int8_threshold": -1.0}), "llm_int8_threshold"),
        (json!({"load_in_8bit": true, "llm_int8_threshold": "6"}), "llm_int8_threshold"),
        (json!({"load_in_8bit": true, "load_in_4bit": true}), "both"),
        (json!({"load_in_4bit": true}), "is in int8"),
        (Value::Null, "is in int8"),
    ];
    for (settings, phrase) in cases {
        let dir = edited("llama-int8", |config, _| config["quantization_config"] = settings);
        let checked = Checkpoint::open(&dir).and_then(|c| c.check_complete());
        assert_refused(checked, Malformed, &["config.json", phrase]);
    }
}
