//! What is timed, and against whom.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::Result;
use bnb_core::ops::MatmulShape;
use bnb_core::{Backend, Precision, Queue};

use crate::data::gaussian;
use crate::measure::{Contender, Race, Timed};
use crate::ours::Outputs;
use crate::{Options, ggml, memory, original, ours};

/// SmolLM2-135M's vocabulary and hidden size.
const HEAD_SHAPE: (usize, usize) = (49152, 576);
const PRECISIONS: [Precision; 2] = [Precision::Fast, Precision::Strict];

type Prepare = dyn FnOnce(&Setup) -> Result<Race>;

/// A race that is set up only if it is selected.
pub struct Case {
    /// The names of our contenders.
    pub names: Vec<String>,
    pub prepare: Box<Prepare>,
}

pub fn list(options: &Options) -> Vec<Case> {
    let (layer, head) = (options.shape(), options.shape_or(HEAD_SHAPE));
    let mut cases = Vec::new();
    for rows in options.rows.iter().map(|rows| rows.get()) {
        cases.push(matmul("nf4", rows, layer, ours::Weight::nf4, &[ggml::IQ4_NL, ggml::Q4_0]));
    }
    for rows in options.rows.iter().map(|rows| rows.get()) {
        cases.push(matmul("head_bf16", rows, head, ours::Weight::bf16, &[ggml::BF16]));
    }
    cases.push(against_original("quantize_nf4", ours::quantize_nf4));
    cases.push(against_original("dequantize_nf4", ours::dequantize_nf4));
    cases.push(against_original("quantize_blockwise", ours::quantize_blockwise));
    cases.push(against_original("dequantize_blockwise", ours::dequantize_blockwise));
    cases
}

/// What the cases share.
pub struct Setup<'a> {
    options: &'a Options,
    backend: Arc<dyn Backend>,
    /// Kept because ggml takes seconds to quantize.
    ggml_weights: RefCell<HashMap<(ggml::Format, usize, usize), ggml::Weight>>,
}

impl<'a> Setup<'a> {
    pub fn new(options: &'a Options, backend: Arc<dyn Backend>) -> Self {
        Self { options, backend, ggml_weights: RefCell::default() }
    }

    fn queue(&self) -> Queue {
        Queue::new(self.backend.clone())
    }
}

fn weights(n: usize, k: usize) -> Vec<f32> {
    gaussian(n * k, 0.02, 1)
}

/// `f32` activations times a weight, in both precisions.
fn matmul(
    name: &str,
    rows: usize,
    (n, k): (usize, usize),
    encode: fn(&mut Queue, &[f32]) -> Result<ours::Weight>,
    peers: &'static [ggml::Format],
) -> Case {
    let names = PRECISIONS.map(|precision| format!("{name}_{precision}_m{rows}"));
    let prepare = {
        let names = names.clone();
        move |setup: &Setup| {
            let threads = setup.options.threads.get();
            let (values, input) = (weights(n, k), gaussian(rows * k, 1.0, 2));
            let weight = encode(&mut setup.queue(), &values)?;
            // A model reads each weight once for a token, so one row never finds it in the cache.
            let layers =
                if rows == 1 { memory::bytes_beyond_cache().div_ceil(weight.bytes()) } else { 1 };

            let mut race = Race { ours: Vec::new(), peers: Vec::new() };
            let shape = MatmulShape { rows, out_features: n, in_features: k };
            for (name, precision) in names.iter().zip(PRECISIONS) {
                let product = ours::Product { shape, precision, layers };
                race.ours.push(product.contender(name, setup.queue(), &weight, &input)?);
            }
            let mut cache = setup.ggml_weights.borrow_mut();
            for &format in peers {
                let weight = match cache.entry((format, n, k)) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        entry.insert(ggml::Weight::quantize(format, &values, k)?)
                    }
                };
                race.peers.push(weight.contender(&input, layers, threads)?);
            }
            if rows == 1 {
                race.peers.push(memory::contender(weight.bytes(), threads));
            }
            Ok(race)
        }
    };
    Case { names: names.into(), prepare: Box::new(prepare) }
}

type Conversion = fn(Queue, &[f32], Outputs) -> Result<Box<dyn Timed>>;

/// An operation on the weight that `original.py` has under the same name.
fn against_original(name: &'static str, conversion: Conversion) -> Case {
    let variants = [(name.to_owned(), Outputs::Fresh), (format!("{name}_reused"), Outputs::Reused)];
    let names = variants.iter().map(|(name, _)| name.clone()).collect();
    let prepare = move |setup: &Setup| {
        let (n, k) = setup.options.shape();
        let (values, mut ours) = (weights(n, k), Vec::new());
        for (name, outputs) in variants {
            let mut work = conversion(setup.queue(), &values, outputs)?;
            ours.push(Contender::new(&name, move || work.pass()));
        }
        Ok(Race { ours, peers: vec![original::contender(setup.options, name)?] })
    };
    Case { names, prepare: Box::new(prepare) }
}
