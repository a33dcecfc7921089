//! Builds and edits checkpoints with the `safetensors` crate, independently of our own code.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bnb::checkpoint::{Checkpoint, Error, ErrorKind, Result, read_json};
use bnb::convert::{self, DequantizeOptions, QuantizeOptions, Report};
use bnb::{Config4bit, DType, Device, QuantType, Quantization};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// A linear layer in every Llama fixture: 72 x 40, so 45 blocks.
pub const UP: &str = "model.layers.0.mlp.up_proj.weight";

#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub type Tensors = BTreeMap<String, Stored>;

pub fn floats(shape: &[usize], values: &[f32]) -> Stored {
    Stored {
        dtype: Dtype::F32,
        shape: shape.to_vec(),
        bytes: bytemuck::cast_slice(values).to_vec(),
    }
}

pub fn wave(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i as f32 * 0.37).sin() * (1 + i / 50 % 7) as f32).collect()
}

pub fn matrix(shape: &[usize]) -> Stored {
    floats(shape, &wave(shape.iter().product()))
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn names(dir: &Path) -> Vec<String> {
    let name =
        |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(dir).unwrap().map(name).collect();
    names.sort();
    names
}

pub fn copy_of(name: &str) -> TempDir {
    let dir = TempDir::new().unwrap();
    for file in names(&fixture(name)) {
        fs::copy(fixture(name).join(&file), dir.path().join(&file)).unwrap();
    }
    dir
}

pub fn load(dir: &Path) -> Tensors {
    let mut tensors = Tensors::new();
    for file in names(dir).iter().filter(|name| name.ends_with(".safetensors")) {
        let bytes = fs::read(dir.join(file)).unwrap();
        for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
            let (shape, bytes) = (view.shape().to_vec(), view.data().to_vec());
            tensors.insert(name, Stored { dtype: view.dtype(), shape, bytes });
        }
    }
    tensors
}

pub fn config(dir: &Path) -> Value {
    read_json(dir.join("config.json")).unwrap()
}

pub fn save(config: &Value, tensors: &Tensors) -> TempDir {
    let dir = TempDir::new().unwrap();
    let views = tensors
        .iter()
        .map(|(name, t)| (name, TensorView::new(t.dtype, t.shape.clone(), &t.bytes).unwrap()));
    fs::write(dir.path().join(WEIGHTS), safetensors::serialize(views, None).unwrap()).unwrap();
    fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    dir
}

pub fn model<const N: usize>(model_type: &str, tensors: [(&str, Stored); N]) -> TempDir {
    let tensors = tensors.map(|(name, tensor)| (name.to_owned(), tensor));
    save(&json!({"model_type": model_type}), &tensors.into())
}

/// A fixture in one weight file, after `edit`.
pub fn edited(name: &str, edit: impl FnOnce(&mut Value, &mut Tensors)) -> TempDir {
    let (mut config, mut tensors) = (config(&fixture(name)), load(&fixture(name)));
    edit(&mut config, &mut tensors);
    save(&config, &tensors)
}

pub fn options(quant_type: QuantType, double_quant: bool) -> QuantizeOptions {
    let config = Config4bit::new(quant_type).with_double_quant(double_quant);
    QuantizeOptions::new(Quantization::FourBit(config))
}

pub fn nf4() -> QuantizeOptions {
    options(QuantType::Nf4, false)
}

pub fn quantize_into(input: &Path, output: &Path, options: &QuantizeOptions) -> Result<Report> {
    convert::quantize(&Checkpoint::open(input)?, output, &Device::cpu(), options, |_| {})
}

/// Runs `convert` into an empty folder, which a failure must leave empty.
fn into_new(convert: impl FnOnce(&Path) -> Result<Report>) -> Result<(TempDir, Report)> {
    let output = TempDir::new().unwrap();
    let report =
        convert(output.path()).inspect_err(|_| assert!(names(output.path()).is_empty()))?;
    Ok((output, report))
}

pub fn quantize(input: impl AsRef<Path>, options: &QuantizeOptions) -> Result<(TempDir, Report)> {
    into_new(|output| quantize_into(input.as_ref(), output, options))
}

pub fn dequantize(input: impl AsRef<Path>, dtype: Option<DType>) -> Result<(TempDir, Report)> {
    let (input, mut options) = (Checkpoint::open(input)?, DequantizeOptions::default());
    options.dtype = dtype;
    into_new(|output| convert::dequantize(&input, output, &Device::cpu(), &options, |_| {}))
}

pub fn decoded(dir: impl AsRef<Path>, name: &str) -> Vec<f32> {
    Checkpoint::open(dir).unwrap().floats(name).unwrap()
}

pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let pairs = actual.iter().zip(expected).map(|(&a, &e)| (f64::from(a), f64::from(e)));
    let (error, norm) = pairs.fold((0.0, 0.0), |(x, n), (a, e)| (x + (a - e) * (a - e), n + e * e));
    (error / norm).sqrt()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, phrases: &[&str]) -> Error {
    let Err(error) = result else { panic!("expected {kind:?} with {phrases:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "`{phrase}` is not in: {error}");
    }
    error
}
