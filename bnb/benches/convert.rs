//! The heap and time that conversion takes, on synthetic models of one and ten times the size of
//! SmolLM2-135M. Run it with `cargo bench -p bnb --bench convert`.
//!
//! It needs 7 GB in `TMPDIR`. Point that at a RAM disk to keep the disk's speed out of the times.

use std::alloc::{GlobalAlloc, Layout, System};
use std::error::Error;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use bnb::checkpoint::Checkpoint;
use bnb::convert::{self, DequantizeOptions, QuantizeOptions};
use bnb::{Config4bit, Device, QuantType, Quantization, bf16};
use serde_json::{Map, json};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// What conversion may allocate beyond the size of the largest tensor.
const ALLOWANCE: usize = 200_000_000;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's guarantees hold for this call too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `alloc` got the pointer from the system allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A model's vocabulary, width, feed-forward width and layers.
type Dimensions = [usize; 4];

const MODELS: [(&str, Dimensions); 3] = [
    ("1x", [49152, 576, 1536, 30]),
    ("10x deep", [49152, 576, 1536, 373]),
    ("10x wide", [16384, 4096, 14336, 6]),
];

fn shapes([vocabulary, width, inner, layers]: Dimensions) -> Vec<(String, [usize; 2])> {
    let layer = [
        ("self_attn.q_proj", [width, width]),
        ("self_attn.k_proj", [width / 3, width]),
        ("self_attn.v_proj", [width / 3, width]),
        ("self_attn.o_proj", [width, width]),
        ("mlp.gate_proj", [inner, width]),
        ("mlp.up_proj", [inner, width]),
        ("mlp.down_proj", [width, inner]),
    ];
    let named = |n| layer.map(|(name, shape)| (format!("model.layers.{n}.{name}.weight"), shape));
    let embedding = ("model.embed_tokens.weight".to_owned(), [vocabulary, width]);
    (0..layers).flat_map(named).chain([embedding]).collect()
}

/// Writes a bf16 Llama, and returns the size of its largest tensor.
fn write_model(dir: &Path, dimensions: Dimensions) -> Result<usize> {
    let (mut header, mut total, mut largest) = (Map::new(), 0, 0);
    for (name, shape) in shapes(dimensions) {
        let bytes = 2 * shape[0] * shape[1];
        let offsets = [total, total + bytes];
        header.insert(name, json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}));
        (total, largest) = (total + bytes, largest.max(bytes));
    }
    fs::write(dir.join("config.json"), r#"{"model_type": "llama"}"#)?;
    let header = serde_json::to_vec(&header)?;
    let mut file = File::create(dir.join("model.safetensors"))?;
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    let value = |i: u32| bf16::from_f32((i as f32).sin() * (i as f32 * 0.01).cos());
    let pattern: Vec<u8> = (0..1 << 20).flat_map(|i| value(i).to_le_bytes()).collect();
    for start in (0..total).step_by(pattern.len()) {
        file.write_all(&pattern[..pattern.len().min(total - start)])?;
    }
    file.sync_all()?;
    Ok(largest)
}

/// Prints a row for `work`, which returns the size of the float model.
fn measure(label: &str, largest: usize, work: impl FnOnce() -> Result<u64>) -> Result {
    PEAK.store(LIVE.load(Relaxed), Relaxed);
    let start = Instant::now();
    let size = work()? as f64 / 1e6;
    let (seconds, peak) = (start.elapsed().as_secs_f64(), PEAK.load(Relaxed));
    let [largest_mb, peak_mb] = [largest, peak].map(|bytes| bytes as f64 / 1e6);
    let speed = size / seconds;
    println!(
        "{label:<20} {size:>8.0} {largest_mb:>10.1} {peak_mb:>7.1} {seconds:>7.2} {speed:>5.0}"
    );
    if peak > largest + ALLOWANCE {
        return Err(format!("{label} went past the largest tensor plus {ALLOWANCE} bytes").into());
    }
    Ok(())
}

fn main() -> Result {
    let device = Device::cpu();
    let config = Config4bit::new(QuantType::Nf4).with_double_quant(true);
    let options = QuantizeOptions::new(Quantization::FourBit(config));
    println!("{:<20} float MB largest MB heap MB seconds  MB/s", "");
    for (name, dimensions) in MODELS {
        let home = tempfile::tempdir()?;
        let (small, back) = (home.path().join("small"), home.path().join("back"));
        let largest = write_model(home.path(), dimensions)?;
        measure(&format!("quantize {name}"), largest, || {
            let input = Checkpoint::open(&home)?;
            Ok(convert::quantize(&input, &small, &device, &options, |_| {})?.bytes_in)
        })?;
        measure(&format!("dequantize {name}"), largest, || {
            let (input, options) = (Checkpoint::open(&small)?, DequantizeOptions::default());
            Ok(convert::dequantize(&input, &back, &device, &options, |_| {})?.bytes_out)
        })?;
    }
    Ok(())
}
