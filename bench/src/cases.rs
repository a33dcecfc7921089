//! What is timed, and against whom.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::Result;
use bnb_core::format::Threshold;
use bnb_core::ops::MatmulShape;
use bnb_core::optimizer::OptimizerConfig;
use bnb_core::{Backend, Precision, Queue};

use crate::data::gaussian;
use crate::measure::{Contender, Race, Timed};
use crate::original::{BITSANDBYTES, PYTORCH};
use crate::ours::Outputs;
use crate::{Options, ggml, memory, original, ours, training};

/// SmolLM2-135M's vocabulary and hidden size.
const HEAD_SHAPE: (usize, usize) = (49152, 576);

/// What a product's name ends in, and its options.
type Variant = (&'static str, Option<Precision>, Option<Threshold>);
const PRECISIONS: &[Variant] =
    &[("_fast", Some(Precision::Fast), None), ("_strict", Some(Precision::Strict), None)];
const LLM_INT8: &[Variant] = &[("", None, Some(Threshold::DEFAULT))];

type Encode = fn(&mut Queue, &[f32], [usize; 2]) -> Result<ours::Weight>;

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
        cases.push(matmul(
            "nf4",
            rows,
            layer,
            ours::Weight::nf4,
            PRECISIONS,
            &[ggml::IQ4_NL, ggml::Q4_0],
        ));
    }
    for rows in options.rows.iter().map(|rows| rows.get()) {
        cases.push(matmul("head_bf16", rows, head, ours::Weight::bf16, PRECISIONS, &[ggml::BF16]));
    }
    for rows in options.rows.iter().map(|rows| rows.get()) {
        cases.push(matmul("int8", rows, layer, ours::Weight::int8, LLM_INT8, &[ggml::Q8_0]));
    }
    for rows in options.rows.iter().map(|rows| rows.get()) {
        cases.push(transposed("nf4_transposed", rows, ours::Weight::nf4));
        cases.push(transposed("int8_transposed", rows, ours::Weight::int8));
    }
    cases.push(against_original("quantize_nf4", ours::quantize_nf4));
    cases.push(against_original("dequantize_nf4", ours::dequantize_nf4));
    cases.push(against_original("quantize_blockwise", ours::quantize_blockwise));
    cases.push(against_original("dequantize_blockwise", ours::dequantize_blockwise));
    cases.push(against_original("quantize_int8_rows", ours::quantize_int8::<true>));
    cases.push(against_original("quantize_int8_columns", ours::quantize_int8::<false>));
    cases.push(against_original("dequantize_int8", ours::dequantize_int8));
    let fused = Some("torch_adamw_fused");
    cases.push(step("adamw_8bit", OptimizerConfig::adamw(), true, fused));
    cases.push(step("ademamix_8bit", OptimizerConfig::ademamix(), true, None));
    cases.push(step("lion_8bit", OptimizerConfig::lion(), true, None));
    cases.push(step("adamw_32bit", OptimizerConfig::adamw(), false, fused));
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

/// `f32` activations times a weight, in each variant.
fn matmul(
    name: &str,
    rows: usize,
    (n, k): (usize, usize),
    encode: Encode,
    variants: &'static [Variant],
    peers: &'static [ggml::Format],
) -> Case {
    let names: Vec<_> =
        variants.iter().map(|(suffix, ..)| format!("{name}{suffix}_m{rows}")).collect();
    let prepare = {
        let names = names.clone();
        move |setup: &Setup| {
            let threads = setup.options.threads.get();
            let (values, mut input) = (weights(n, k), gaussian(rows * k, 1.0, 2));
            if variants.iter().any(|(.., threshold)| threshold.is_some()) {
                input
                    .chunks_mut(k)
                    .flat_map(|row| row.iter_mut().step_by(1000))
                    .for_each(|outlier| *outlier = 9.0);
            }
            let weight = encode(&mut setup.queue(), &values, [n, k])?;
            // A model reads each weight once for a token, so one row never finds it in the cache.
            let layers =
                if rows == 1 { memory::bytes_beyond_cache().div_ceil(weight.bytes()) } else { 1 };

            let mut race = Race { ours: Vec::new(), peers: Vec::new() };
            let shape = MatmulShape { rows, out_features: n, in_features: k };
            for (name, &(_, precision, threshold)) in names.iter().zip(variants) {
                let product = ours::Product { shape, precision, threshold, layers };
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
    Case { names, prepare: Box::new(prepare) }
}

/// A layer's backward pass, which `original.py` has under the same name.
fn transposed(case: &'static str, rows: usize, encode: Encode) -> Case {
    let name = format!("{case}_m{rows}");
    let names = vec![name.clone()];
    let prepare = move |setup: &Setup| {
        let (n, k) = setup.options.shape();
        let weight = encode(&mut setup.queue(), &weights(n, k), [n, k])?;
        let shape = MatmulShape { rows, out_features: n, in_features: k };
        let ours = Contender::new(&name, training::backward(setup.queue(), shape, weight)?);
        let peer = original::contender(setup.options, BITSANDBYTES, case, Some(rows))?;
        Ok(Race { ours: vec![ours], peers: vec![peer] })
    };
    Case { names, prepare: Box::new(prepare) }
}

/// An optimizer step that `original.py` has under the same name, and PyTorch's under `torch`.
fn step(
    name: &'static str,
    config: OptimizerConfig,
    blockwise: bool,
    torch: Option<&'static str>,
) -> Case {
    let prepare = move |setup: &Setup| {
        let (n, k) = setup.options.shape();
        let ours =
            Contender::new(name, training::step(setup.queue(), config, blockwise, weights(n, k))?);
        let mut peers = vec![original::contender(setup.options, BITSANDBYTES, name, None)?];
        if let Some(case) = torch {
            peers.push(original::contender(setup.options, PYTORCH, case, None)?);
        }
        Ok(Race { ours: vec![ours], peers })
    };
    Case { names: vec![name.into()], prepare: Box::new(prepare) }
}

type Conversion = fn(Queue, &[f32], [usize; 2], Outputs) -> Result<Box<dyn Timed>>;

/// An operation on the weight that `original.py` has under the same name.
fn against_original(name: &'static str, conversion: Conversion) -> Case {
    let variants = [(name.to_owned(), Outputs::Fresh), (format!("{name}_reused"), Outputs::Reused)];
    let names = variants.iter().map(|(name, _)| name.clone()).collect();
    let prepare = move |setup: &Setup| {
        let (n, k) = setup.options.shape();
        let (values, mut ours) = (weights(n, k), Vec::new());
        for (name, outputs) in variants {
            let mut work = conversion(setup.queue(), &values, [n, k], outputs)?;
            ours.push(Contender::new(&name, move || work.pass()));
        }
        Ok(Race {
            ours,
            peers: vec![original::contender(setup.options, BITSANDBYTES, name, None)?],
        })
    };
    Case { names, prepare: Box::new(prepare) }
}
