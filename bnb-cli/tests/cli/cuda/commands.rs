//! Each command gives on the GPU what it gives on the CPU.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::tempdir;

use super::on_cuda;
use crate::bench::{assert_every_case_is_timed, tiny_bench};
use crate::finetune::{finetune, fixture, losses};
use crate::support::{Outcome, bnb, tiny_model};

fn on_both(command: impl Fn() -> Command) -> [Value; 2] {
    let reports = [command().json(), on_cuda(&mut command()).json()];
    assert!(reports[1]["device"].as_str().unwrap().starts_with("cuda:0"), "{}", reports[1]);
    reports
}

/// Compares the weights that a command writes into the folder that it is given.
#[track_caller]
fn assert_same_weights(command: impl Fn(&Path) -> Command) {
    let [cpu, gpu] = [(); 2].map(|()| tempdir().unwrap());
    command(cpu.path()).succeeds();
    on_cuda(&mut command(gpu.path())).succeeds();
    let [cpu, gpu] = [cpu, gpu].map(|out| fs::read(out.path().join("model.safetensors")).unwrap());
    assert!(cpu == gpu);
}

#[test]
fn generate_gives_the_same_text() {
    let [cpu, gpu] = on_both(|| {
        let mut command = bnb(["generate", "--precision", "strict", "--raw", "--prompt", "Once"]);
        command.args(["--quant", "nf4", "--max-tokens", "4"]).arg(tiny_model("llama"));
        command
    });
    assert_eq!((&gpu["text"], &gpu["tokens"]), (&cpu["text"], &4.into()));
}

#[test]
fn eval_gives_the_same_perplexity() {
    for (precision, bound) in [("strict", 1e-4), ("fast", 2e-2)] {
        let [cpu, gpu] = on_both(|| {
            let mut command = bnb(["eval", "--quant", "nf4", "--context", "8", "--windows", "1"]);
            command.args(["--precision", precision, "--text"]).arg(fixture("story.txt"));
            command.arg(tiny_model("llama"));
            command
        })
        .map(|report| report["perplexity"].as_f64().unwrap());
        assert!((gpu / cpu - 1.0).abs() < bound, "{precision}: {gpu} and {cpu}");
    }
}

#[test]
fn conversions_write_the_same_bytes() {
    for (model, flags) in [
        ("llama", "quantize --quant nf4 --double-quant"),
        ("llama", "quantize --quant int8"),
        ("llama-nf4", "dequantize"),
    ] {
        assert_same_weights(|out| {
            let mut command = bnb([]);
            command.args(flags.split(' ')).arg(tiny_model(model)).arg(out);
            command
        });
    }
}

#[test]
fn a_run_moves_to_the_gpu_and_back_and_merges() {
    const FLAGS: &str = "--context 4 --rank 2 --precision strict --resume --lr 0.01 --steps";
    let [stayed, moved] = [(); 2].map(|()| tempdir().unwrap());
    let run = |out: &Path, steps| finetune(out, &format!("{FLAGS} {steps}"));
    let [expected, actual] = [(&stayed, false), (&moved, true)].map(|(out, moves)| {
        run(out.path(), 1).succeeds();
        let mut middle = run(out.path(), 2);
        if moves { on_cuda(&mut middle) } else { &mut middle }.succeeds();
        losses(&run(out.path(), 3).json())
    });
    assert_eq!(actual.len(), 3);
    for (actual, expected) in actual.iter().zip(&expected) {
        assert!((actual - expected).abs() < 1e-3, "{actual} and {expected}");
    }
    assert_same_weights(|out| {
        let mut command = bnb(["merge", "--quant", "nf4"]);
        command.arg(tiny_model("llama")).args([moved.path(), out]);
        command
    });
}

#[test]
fn bench_times_every_case() {
    let [_, gpu] = on_both(tiny_bench);
    assert_every_case_is_timed(&gpu);
}
