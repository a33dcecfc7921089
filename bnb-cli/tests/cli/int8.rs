//! `--quant int8` and `--threshold`.

use std::fs;
use std::path::Path;

use tempfile::tempdir;

use crate::support::{Outcome, bnb, expected, tiny_model};

#[test]
fn a_stored_model_runs_like_one_quantized_while_loading() {
    let (home, float) = (tempdir().unwrap(), tiny_model("llama"));
    let (stored, text) = (home.path().join("int8"), home.path().join("text"));
    fs::write(&text, expected()["text"].as_str().unwrap()).unwrap();
    bnb(["quantize", "--quant", "int8", "--threshold", "1.5"]).args([&float, &stored]).succeeds();
    assert!(bnb(["inspect"]).arg(&stored).succeeds().contains("int8, threshold 1.5"));
    bnb(["dequantize"]).args([&stored, &home.path().join("back")]).succeeds();
    bnb(["generate", "--prompt", "a", "--max-tokens", "2", "--raw"]).arg(&stored).succeeds();

    let perplexity = |model: &Path, flags: &[&str]| {
        let report =
            bnb(["eval", "--context", "32", "--text"]).arg(&text).arg(model).args(flags).json();
        report["perplexity"].as_f64().unwrap()
    };
    let (own, default) = (perplexity(&stored, &[]), perplexity(&float, &["--quant", "int8"]));
    assert_ne!(own, default);
    assert_eq!(own, perplexity(&float, &["--quant", "int8", "--threshold", "1.5"]));
    assert_eq!(own, perplexity(&stored, &["--quant", "int8"]));
    assert_eq!(default, perplexity(&stored, &["--threshold", "6"]));
    assert!((default / perplexity(&float, &[]) - 1.0).abs() < 0.02);
}

#[test]
fn flags_of_another_format_are_wrong_usage() {
    let (home, model) = (tempdir().unwrap(), tiny_model("llama"));
    let out = home.path().join("out");
    for (quant, flag) in [
        ("int8", "--double-quant"),
        ("int8", "--block-size=64"),
        ("int8", "--threshold=-1"),
        ("nf4", "--threshold=6"),
    ] {
        let (_, message) = bnb(["quantize", "--quant", quant, flag]).args([&model, &out]).exits(2);
        assert!(message.contains(flag.split('=').next().unwrap()), "{message}");
    }
    assert!(!out.exists());
    for flags in [&["--quant=int8", "--double-quant"][..], &["--threshold=6"]] {
        bnb(["generate", "--prompt", "a"]).arg(&model).args(flags).exits(2);
    }
}
