use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::finetune::{finetune, perplexity};
use crate::support::{Outcome, bnb, copy_of, tiny_model};

const FEW: [&str; 2] = ["--calibration-tokens", "1024"];

fn calibrate(model: &str, out: &Path) -> Command {
    let mut command = bnb(["quantize", "--quant", "nf4", "--calibrate", "--force"]);
    command.args(FEW).args([&tiny_model(model), out]);
    command
}

fn against(model: &Path, reference: &Path) -> Command {
    let mut command = bnb(["eval", "--text", "../LICENSE", "--context", "64"]);
    command.arg(model).arg("--against").arg(reference);
    command
}

fn plain_nf4(flags: &[&str]) -> TempDir {
    let out = tempdir().unwrap();
    bnb(["quantize", "--quant", "nf4"])
        .args(flags)
        .args([&tiny_model("llama"), out.path()])
        .succeeds();
    out
}

fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap()
}

#[test]
fn calibration_reports_its_gain_and_eval_confirms_it() {
    let (out, float) = (tempdir().unwrap(), tiny_model("llama"));
    let report = calibrate("llama", out.path()).json();
    assert!(number(&report, "kl") < number(&report, "plain_kl"), "{report}");
    let [own, plain, same] =
        [out.path(), plain_nf4(&[]).path(), &float].map(|model| against(model, &float).json());
    assert!(number(&own, "kl") < number(&plain, "kl"));
    assert_eq!([number(&same, "kl"), number(&same, "same_top")], [0.0, 1.0]);
    let alone = bnb(["eval", "--text", "../LICENSE", "--context", "64"]).arg(&float).json();
    assert!(
        (number(&own, "reference_perplexity") / number(&alone, "perplexity") - 1.0).abs() < 1e-5
    );
    assert_eq!(alone.get("kl"), None);

    let text = calibrate("llama", out.path()).args(["--calibration-data", "../LICENSE"]).succeeds();
    assert!(text.lines().last().unwrap().starts_with("KL divergence"), "{text}");
    assert!(number(&against(out.path(), &float).json(), "kl") < number(&own, "kl"));
}

/// Each tensor's name, type and block size.
fn formats(model: &Path) -> Vec<[Value; 3]> {
    let report = bnb(["inspect"]).arg(model).json();
    let format = |tensor: &Value| ["name", "quant", "block_size"].map(|key| tensor[key].clone());
    report["tensors"].as_array().unwrap().iter().map(format).collect()
}

#[test]
fn the_layout_is_printed_and_a_flag_can_name_it() {
    let out = tempdir().unwrap();
    let report = calibrate("llama", out.path()).args(["--bits", "7"]).json();
    let layout = &report["layout"];
    assert!((5.0..7.2).contains(&number(layout, "bits")), "{layout}");
    let in_float = layout["in_float"][0].as_str().unwrap();
    let text = calibrate("llama", out.path()).args(["--bits", "7"]).succeeds();
    let is_listed = |line: &str| line.starts_with("In float: ") && line.contains(in_float);
    assert!(text.lines().any(is_listed) && text.contains("blocks of 32"), "{text}");

    let report = calibrate("llama", out.path()).args(["--block-size", "128"]).json();
    assert_eq!(report["layout"]["block_sizes"], json!({"128": 14}));
}

#[test]
fn every_way_to_merge_into_a_calibrated_model_keeps_its_layout() {
    let home = tempdir().unwrap();
    let [base, adapter, floats] = ["base", "adapter", "floats"].map(|name| home.path().join(name));
    calibrate("llama", &base).args(["--bits", "7"]).succeeds();
    let training = ["--data", "../LICENSE", "--context", "32", "--steps", "2", "--quant", "nf4"];
    bnb(["finetune"]).args([&base, &adapter]).args(training).succeeds();
    bnb(["merge"]).args([&adapter, &floats]).succeeds();

    let requantize = ["merge", "--requantize=nf4", "--calibration-tokens=256"];
    let quantize = ["quantize", "--quant", "nf4"];
    let calibrate_again = ["quantize", "--quant=nf4", "--calibrate", "--calibration-tokens=256"];
    let second = home.path().join("second");
    bnb(["finetune"]).args([&floats, &second]).args(training).succeeds();
    for (command, input) in [
        (&requantize[..], &adapter),
        (&requantize, &second),
        (&quantize, &adapter),
        (&quantize, &floats),
        (&calibrate_again, &floats),
    ] {
        let out = tempdir().unwrap();
        let text = bnb([]).args(command).arg(input).arg(out.path()).succeeds();
        assert!(text.contains("In float: model.layers."), "{text}");
        assert_eq!(formats(out.path()), formats(&base), "{command:?} {input:?}");
    }
    bnb(requantize).args([&adapter, &home.path().join("out")]).arg("--bits=5").exits(2);
}

#[test]
fn a_float_merge_is_loaded_and_trained_in_the_layout_of_its_base() {
    let calibrated = tempdir().unwrap();
    calibrate("llama", calibrated.path()).args(["--bits", "7"]).succeeds();
    let [but_one_mlp, but_one_kind] =
        ["layers.0.mlp", "down_proj"].map(|name| plain_nf4(&["--skip", name]));
    for base in [calibrated, but_one_mlp, but_one_kind] {
        let home = tempdir().unwrap();
        let [first, floats, rounded, second, again] =
            ["first", "floats", "rounded", "second", "again"].map(|name| home.path().join(name));
        let training = ["--data", "../LICENSE", "--context", "32", "--steps", "2"];
        bnb(["finetune"]).args([base.path(), &first]).args(training).succeeds();
        bnb(["merge"]).args([&first, &floats]).succeeds();
        bnb(["quantize", "--quant", "nf4"]).args([&floats, &rounded]).succeeds();
        assert_eq!(formats(&rounded), formats(base.path()));
        let loaded = against(&floats, &rounded).args(["--quant", "nf4"]).json();
        assert_eq!(number(&loaded, "kl"), 0.0);

        // Training rounds the floats as it loads them, so its adapter fits that checkpoint too.
        bnb(["finetune"]).args([&floats, &second]).args(training).succeeds();
        let on_rounded = against(&rounded, &second).arg("--adapter").arg(&second).json();
        assert_eq!(number(&on_rounded, "kl"), 0.0);
        let run = against(&rounded, &second).arg("--adapter").arg(&second).output().unwrap();
        let notes = String::from_utf8_lossy(&run.stderr);
        assert!(!notes.contains("may do worse"), "{notes}");
        bnb(["merge"]).args([&second, &again]).succeeds();
        assert!(number(&against(&again, &second).json(), "kl") < 1e-5);
    }
}

#[test]
fn what_cannot_be_calibrated_is_refused_and_leaves_nothing() {
    let (home, data) = (tempdir().unwrap(), tempdir().unwrap());
    let (out, file) = (home.path().join("out"), data.path().join("text.txt"));
    for (text, cause) in [("\n", "no text"), ("Too short.", "too few")] {
        fs::write(&file, text).unwrap();
        let message = calibrate("llama", &out).arg("--calibration-data").arg(&file).fails();
        assert!(message.contains(cause) && message.contains("text.txt"), "{message}");
    }
    assert!(calibrate("llama-nf4", &out).fails().contains("already quantized"));
    assert!(calibrate("../../../bnb/tests/fixtures/gpt2", &out).fails().contains("gpt2"));
    assert!(calibrate("llama", &home.path().join("out.GGUF")).fails().contains("Ollama"));
    for flags in [["int8", "--calibrate"], ["nf4", "--seed=1"], ["nf4", "--bits=5"]] {
        bnb(["quantize", "--quant"]).args(flags).args([&tiny_model("llama"), &out]).exits(2);
    }
    for flags in [["--bits=4", "--seed=0"], ["--bits=5", "--block-size=64"]] {
        calibrate("llama", &out).args(flags).exits(2);
    }
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
fn models_with_different_vocabularies_are_not_compared() {
    let other = copy_of("llama");
    let path = other.path().join("tokenizer.json");
    let mut tokenizer: Value = bnb::checkpoint::read_json(&path).unwrap();
    let vocabulary = &mut tokenizer["model"]["vocab"];
    (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    fs::write(path, tokenizer.to_string()).unwrap();
    assert!(against(&tiny_model("llama"), other.path()).fails().contains("another vocabulary"));
}

#[test]
fn requantizing_keeps_a_fine_tune() {
    let adapter = tempdir().unwrap();
    finetune(adapter.path(), "--context 32 --steps 20 --lr 0.01").succeeds();
    let loss = |model: &Path, flags: &[&str]| perplexity(model, flags).ln();
    let (float, plain) = (tiny_model("llama"), plain_nf4(&[]));
    let before = loss(plain.path(), &[]);
    let apart = loss(plain.path(), &["--adapter", adapter.path().to_str().unwrap()]);
    let requantize = |base: &Path, format: &str| {
        let (out, mut merge) = (tempdir().unwrap(), bnb(["merge", "--requantize", format]));
        (
            merge
                .args([base, adapter.path(), out.path()])
                .args(&FEW[..if format == "int8" { 0 } else { 2 }])
                .json(),
            out,
        )
    };
    for (base, format) in [(&*float, "nf4"), (plain.path(), "nf4"), (&float, "int8")] {
        let (report, out) = requantize(base, format);
        let kept = (before - loss(out.path(), &[])) / (before - apart);
        assert!(kept > 0.8 && number(&report, "kept") > 0.7, "{base:?} {format}: {kept} {report}");
        assert_eq!(bnb(["inspect"]).arg(out.path()).json()["tensors"][2]["quant"], format);
    }
    // Whatever it writes, it aims at the NF4 weights that training saw.
    let [from_float, from_nf4] = [&float, plain.path()].map(|base| requantize(base, "int8").1);
    assert_eq!(number(&against(from_float.path(), from_nf4.path()).json(), "kl"), 0.0);
    let (_, out) = requantize(plain_nf4(&["--block-size", "32"]).path(), "nf4");
    assert_eq!(bnb(["inspect"]).arg(out.path()).json()["tensors"][2]["block_size"], 32);
}

#[test]
fn a_model_that_the_engine_cannot_run_keeps_its_change_without_calibration() {
    let (adapter, module) = (tempdir().unwrap(), "transformer.h.0.attn.c_attn");
    let model = |name: &str| Path::new("../bnb/tests/fixtures").join(name);
    let quantized = bnb::checkpoint::Checkpoint::open(model("gpt2-fp4")).unwrap();
    let shape = &quantized.tensor(&format!("{module}.weight")).unwrap().shape;
    let wave = |len: usize| (0..len).map(|i| ((i * i) as f32).sin()).collect();
    let mut small = bnb::adapter::Adapter::default();
    let layer = bnb::adapter::LoraLayer::new(wave(shape[1]), wave(shape[0]), 1, 1e-3);
    small.layers.insert(module.into(), layer.unwrap());
    small.save(&adapter).unwrap();
    for base in ["gpt2-fp4", "gpt2"] {
        let out = tempdir().unwrap();
        let mut merge = bnb(["merge", "--requantize", "fp4", "--quant", "fp4"]);
        let report = merge.args([&model(base), adapter.path(), out.path()]).json();
        assert!(number(&report, "kept") > 0.8, "{base}: {report}");
        assert!(
            report["warnings"][0].as_str().unwrap().contains("without calibration"),
            "{report}"
        );
    }

    let out = tempdir().unwrap();
    let mut merge = bnb(["merge", "--requantize", "fp4", "--quant", "fp4", "--bits", "4.3"]);
    let message = merge.args([&model("gpt2"), adapter.path(), out.path()]).fails();
    assert!(message.contains("need calibration") && message.contains("gpt2"), "{message}");
    assert_eq!(fs::read_dir(&out).unwrap().count(), 0);
}
