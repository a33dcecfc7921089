//! Each fault gets an error that names its file and tensor.

use std::fs::{self, File};
use std::io;

use bnb::checkpoint::ErrorKind::*;
use bnb::checkpoint::{Checkpoint, MAX_JSON_DEPTH, MAX_TEXT_BYTES, Result, read_json, read_text};
use bnb::{DType, Device};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

fn open_bytes(file: &[u8]) -> Result<Checkpoint> {
    let dir = model("llama", []);
    fs::write(dir.path().join(WEIGHTS), file).unwrap();
    Checkpoint::open(&dir)
}

fn open_header(header: &str, data_bytes: usize) -> Result<Checkpoint> {
    let length = (header.len() as u64).to_le_bytes();
    open_bytes(&[&length, header.as_bytes(), &vec![0; data_bytes]].concat())
}

fn open_with_state(from: &str, to: &str) -> Result<Checkpoint> {
    Checkpoint::open(edited("llama-fp4-double", |_, tensors| {
        let state = tensors.get_mut(&format!("{UP}.quant_state.bitsandbytes__fp4")).unwrap();
        state.bytes = str::from_utf8(&state.bytes).unwrap().replacen(from, to, 1).into_bytes();
        state.shape = vec![state.bytes.len()];
    }))
}

fn open_with_shard(shard: &str) -> Result<Checkpoint> {
    let dir = copy_of("llama");
    let mut index: Value = read_json(dir.path().join(INDEX)).unwrap();
    index["weight_map"]["extra.weight"] = shard.into();
    fs::write(dir.path().join(INDEX), index.to_string()).unwrap();
    Checkpoint::open(&dir)
}

#[test]
fn a_truncated_file() {
    let file = fs::read(fixture("llama-nf4").join(WEIGHTS)).unwrap();
    for length in (0..9).chain((9..file.len()).step_by(397)) {
        assert_refused(open_bytes(&file[..length]), Malformed, &[WEIGHTS, "truncated"]);
    }
    assert_refused(open_bytes(&file[..file.len() - 1]), Malformed, &["tensor `model."]);
}

#[test]
fn a_header_that_contradicts_the_data() {
    let entry = |name, shape: &str, start, end| {
        format!(r#""{name}":{{"dtype":"F32","shape":{shape},"data_offsets":[{start},{end}]}}"#)
    };
    let (first, huge) = (entry("a", "[1]", 0, 4), "[4294967296,4294967296,0]");
    for (second, data_bytes, phrase) in [
        (entry("b", huge, 4, 4), 4, "`b`: the size of shape"),
        (entry("b", "[3]", 4, 8), 8, "`b`: F32 of shape [3] takes 12 bytes"),
        (entry("b", "[1]", 2, 6), 6, "`b`: starts at offset 2"),
        (entry("b", "[-1]", 4, 8), 8, "`b`: invalid value"),
        (entry("a", "[1]", 4, 8), 8, "`a`: stored twice"),
        (entry("b", "[1]", 4, 8), 11, "3 bytes follow"),
    ] {
        let opened = open_header(&format!("{{{first},{second}}}"), data_bytes);
        assert_refused(opened, Malformed, &[WEIGHTS, phrase]);
    }
    assert_refused(open_bytes(b"version https://git-lfs.github.com"), Malformed, &["git lfs pull"]);
}

#[test]
fn limits() {
    assert_refused(open_bytes(&u64::MAX.to_le_bytes()), TooLarge, &["100000000"]);
    let nested = |depth| "[".repeat(depth) + r#""[\"[""# + &"]".repeat(depth);
    let header = format!(r#"{{"__metadata__":{}}}"#, nested(100_000));
    assert_refused(open_header(&header, 0), TooLarge, &[WEIGHTS, "nested deeper"]);

    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("file.json");
    fs::write(&path, nested(MAX_JSON_DEPTH)).unwrap();
    assert!(read_json::<Value>(&path).unwrap().is_array());
    fs::write(&path, nested(MAX_JSON_DEPTH + 1)).unwrap();
    assert_refused(read_json::<Value>(&path), TooLarge, &["file.json"]);
    fs::write(&path, b"one\ncaf\xe9").unwrap();
    assert_refused(read_text(&path), Malformed, &["line 2"]);
    File::create(&path).unwrap().set_len(MAX_TEXT_BYTES + 1).unwrap();
    assert_refused(read_text(&path), TooLarge, &["file.json"]);
}

#[test]
fn an_index_that_misleads() {
    let missing = Io(io::ErrorKind::NotFound);
    assert_refused(open_with_shard("gone.safetensors"), missing, &["gone.safe", "extra.weight"]);
    let present = names(&fixture("llama")).into_iter().find(|n| n.starts_with("model-")).unwrap();
    assert_refused(open_with_shard(&present), MissingTensor, &[&present, "extra.weight"]);
    let elsewhere = fixture("gpt2").join(WEIGHTS);
    for shard in ["../x", "a/../../x", r"..\x", "C:x", "..", "", elsewhere.to_str().unwrap()] {
        assert_refused(open_with_shard(shard), Malformed, &[INDEX, "not a file in the model's"]);
    }
}

#[test]
fn any_missing_key() {
    let keys = load(&fixture("llama-fp4-double")).into_keys().filter(|key| key.starts_with(UP));
    let keys: Vec<_> = keys.collect();
    assert_eq!(keys.len(), 6);
    for lost in keys.chunks(1).chain([&keys[1..]]) {
        let dir = edited("llama-fp4-double", |_, tensors| tensors.retain(|k, _| !lost.contains(k)));
        let error = assert_refused(Checkpoint::open(&dir), MissingTensor, &[WEIGHTS, "is missing"]);
        assert_eq!(error.tensor(), Some(UP));
    }
    let checkpoint = Checkpoint::open(fixture("llama")).unwrap();
    assert_refused(checkpoint.floats::<f32>("absent"), MissingTensor, &["`absent`"]);
}

#[test]
fn any_wrong_count() {
    for (model, ending, needed) in [
        ("llama-nf4", "", 1440),
        ("llama-nf4", ".absmax", 45),
        ("llama-nf4", ".quant_map", 16),
        ("llama-fp4-double", ".absmax", 45),
        ("llama-fp4-double", ".nested_absmax", 1),
        ("llama-fp4-double", ".nested_quant_map", 256),
    ] {
        for count in [0, needed - 1, needed + 1] {
            let key = format!("{UP}{ending}");
            let dir = edited(model, |_, tensors| {
                let part = tensors.get_mut(&key).unwrap();
                part.shape = vec![count];
                part.bytes.resize(count * part.dtype.bitsize() / 8, 0);
            });
            let phrases = [&key, &format!("has {count} "), &format!("needs {needed}")];
            assert_refused(Checkpoint::open(&dir), Malformed, &phrases.map(String::as_str));
        }
    }
}

#[test]
fn a_state_that_misleads() {
    for (from, to, kind, phrase) in [
        (": 64", ": 128", Malformed, "has 45 scales"),
        (": 64", ": 48", Malformed, "48"),
        ("[72, 40]", "[4294967296, 4294967296]", Malformed, "overflows"),
        ("fp4", "nf4", Malformed, "describes nf4"),
        ("fp4", "af4", Unsupported, "af4"),
        ("bfloat16", "int8", Unsupported, "int8"),
        (": 256", ": 512", Unsupported, "512"),
        ("{", r#"{"packing": 2, "#, Malformed, "packing"),
        (r#""nested_blocksize": 256, "#, "", Malformed, "only some"),
        (r#"offset": "#, r#"offset": NaN, "x": "#, NonFinite, "nested_offset"),
    ] {
        assert_refused(open_with_state(from, to), kind, &[UP, phrase]);
    }
}

#[test]
fn scales_in_an_unknown_order_or_type() {
    let changes: [(fn(&mut Stored), _); 2] =
        [(|t| t.shape = vec![5, 9], Unsupported), (|t| t.dtype = Dtype::I32, Malformed)];
    for (change, kind) in changes {
        let dir = edited("llama-nf4", |_, t| change(t.get_mut(&format!("{UP}.absmax")).unwrap()));
        assert_refused(Checkpoint::open(&dir), kind, &[UP]);
    }
}

#[test]
fn other_kinds_of_model() {
    let gptq = json!({"quant_method": "gptq"});
    let dir = edited("llama", |config, _| config["quantization_config"] = gptq);
    assert_refused(Checkpoint::open(&dir), Unsupported, &["config.json", "gptq"]);
    let dir = model("llama", []);
    fs::rename(dir.path().join(WEIGHTS), dir.path().join("pytorch_model.bin")).unwrap();
    assert_refused(Checkpoint::open(&dir), Unsupported, &["save_pretrained"]);
    assert_refused(quantize(fixture("llama-nf4"), &nf4()), InvalidOptions, &["already quantized"]);
}

#[test]
fn a_value_that_is_not_finite() {
    let conv1d = "transformer.h.0.mlp.c_fc.weight";
    for name in [conv1d, "transformer.wte.weight"] {
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            let dir = edited("gpt2", |_, tensors| {
                tensors.get_mut(name).unwrap().bytes[400..404].copy_from_slice(&bad.to_le_bytes());
            });
            let phrases = [WEIGHTS, name, &format!("element 100 is {bad}")];
            assert_refused(quantize(&dir, &nf4()), NonFinite, &phrases);
            let checkpoint = Checkpoint::open(&dir).unwrap();
            let weight = checkpoint.weight(name, &Device::cpu(), Some(nf4().quantization));
            assert_refused(weight, NonFinite, &phrases);
        }
    }
    let dir = edited("llama-nf4", |_, tensors| {
        tensors.insert(format!("{UP}.absmax"), floats(&[45], &[f32::NAN; 45]));
    });
    assert_refused(dequantize(&dir, None), NonFinite, &[UP]);
}

#[test]
fn a_value_too_large_for_the_type_asked_for() {
    let dir = model("llama", [(UP, floats(&[1, 2], &[1.0, 1e5]))]);
    let refused = dequantize(&dir, Some(DType::F16));
    assert_refused(refused, NonFinite, &[UP, "element 1 is 1e5, too large for float16"]);
}
