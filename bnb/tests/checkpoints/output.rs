//! Nothing is overwritten unasked, and nothing half done looks complete.

use std::fs;

use bnb::Device;
use bnb::checkpoint::Checkpoint;
use bnb::checkpoint::ErrorKind::{InvalidOptions, NonFinite, OutputExists};
use bnb::convert::{self, QuantizeOptions};

use crate::support::*;

fn overwriting() -> QuantizeOptions {
    let mut options = nf4();
    options.output.overwrite = true;
    options
}

#[test]
fn overwriting_replaces_the_model_and_nothing_else() {
    let output = copy_of("llama");
    for name in ["notes.txt", "model-best.safetensors", "tokenizer.json"] {
        fs::write(output.path().join(name), "mine").unwrap();
    }
    let before = names(output.path());
    let refused = quantize_into(&fixture("gpt2"), output.path(), &nf4());
    assert_refused(refused, OutputExists, &["not empty"]);
    let bad = model("llama", [(UP, floats(&[1, 1], &[f32::NAN]))]);
    assert_refused(quantize_into(bad.path(), output.path(), &overwriting()), NonFinite, &[UP]);
    assert_eq!(names(output.path()), before);

    quantize_into(&fixture("gpt2"), output.path(), &overwriting()).unwrap();
    let after =
        ["config.json", "generation_config.json", "model-best.safetensors", WEIGHTS, "notes.txt"];
    assert_eq!(names(output.path()), after);
    assert_eq!(config(output.path())["model_type"], "gpt2");
}

#[test]
fn the_input_is_never_the_output() {
    let input = copy_of("gpt2");
    let refused = quantize_into(input.path(), &input.path().join("."), &overwriting());
    assert_refused(refused, InvalidOptions, &["holds the input"]);
    let refused = quantize_into(input.path(), &input.path().join("new/.."), &overwriting());
    assert_refused(refused, InvalidOptions, &[]);
    let refused = quantize_into(input.path(), &input.path().join(WEIGHTS), &overwriting());
    assert_refused(refused, InvalidOptions, &["not a folder"]);
    assert!(load(input.path()) == load(&fixture("gpt2")));
}

#[cfg(unix)]
#[test]
fn nor_is_the_folder_that_the_input_links_to() {
    let (real, links) = (copy_of("gpt2"), copy_of("gpt2"));
    fs::remove_file(links.path().join(WEIGHTS)).unwrap();
    std::os::unix::fs::symlink(real.path().join(WEIGHTS), links.path().join(WEIGHTS)).unwrap();
    let refused = quantize_into(links.path(), real.path(), &overwriting());
    assert_refused(refused, InvalidOptions, &["holds the input"]);
}

#[test]
fn the_output_appears_only_when_complete_even_beside_another_run() {
    let (input, home) = (Checkpoint::open(fixture("llama")).unwrap(), tempfile::tempdir().unwrap());
    let (output, other) = (home.path().join("first"), home.path().join("second"));
    convert::quantize(&input, &output, &Device::cpu(), &nf4(), |_| {
        assert!(!output.exists());
        if !other.exists() {
            quantize_into(&fixture("gpt2"), &other, &nf4()).unwrap();
        }
    })
    .unwrap();
    assert_eq!(names(home.path()), ["first", "second"]);
    assert!(load(&output) == load(&fixture("llama-nf4")));
}

#[test]
fn tokenizer_files_are_copied() {
    let input = copy_of("gpt2");
    fs::create_dir(input.path().join("additional_chat_templates")).unwrap();
    let files = ["tokenizer.model", "merges.txt", "additional_chat_templates/tools.jinja"];
    for name in files.into_iter().chain(["optimizer.pt"]) {
        fs::write(input.path().join(name), name).unwrap();
    }
    let (output, _) = quantize(&input, &nf4()).unwrap();
    for name in files {
        assert_eq!(fs::read_to_string(output.path().join(name)).unwrap(), name);
    }
    assert!(!output.path().join("optimizer.pt").exists());
}
