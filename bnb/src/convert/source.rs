//! The weights that a conversion starts from: a checkpoint's, perhaps as fine-tuning saw them.
//!
//! A tensor's values take up to three steps on their way out of a [`Source`]:
//!
//! 1. They are read from the checkpoint, and decoded if they are stored quantized.
//! 2. If training quantized these floats as it loaded them, they are quantized and decoded in the
//!    same way, because the adapter was fitted to the rounded weights.
//! 3. The adapter's change is added.
//!
//! A tensor has two orders. They differ only for GPT-2's `Conv1D` layers, whose floats are stored
//! as `[in_features, out_features]`, while their quantized form is `[out_features, in_features]`.
//! gpt-oss's experts have the first of those in both orders, so those in MXFP4 are transposed.

use std::collections::HashMap;

use super::select::{Action, select};
use super::stream::Oriented;
use super::{OnLoading, QuantizeOptions};
use crate::adapter::Adapter;
use crate::checkpoint::{Checkpoint, Error, ErrorKind, Result, TensorInfo};
use crate::family::Family;
use crate::merging::{Delta, RecordedTensor, Sum, scales_of, transpose};
use crate::{Device, FloatTensor, Quantization, Weight};

/// An adapter, and the weights that it is added to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FineTune<'a> {
    /// The adapter.
    pub adapter: &'a Adapter,
    /// The format through which the model's float layers pass first, as they did for training.
    pub quantization: Option<Quantization>,
    /// Whether experts stay in float, whatever `quantization` says.
    pub float_experts: bool,
}

impl<'a> FineTune<'a> {
    /// `adapter` over `model` in `quantization`, or else as training saw it.
    ///
    /// It fails if the adapter was [trained on other weights](Adapter::loading).
    pub fn new(
        model: &Checkpoint,
        adapter: &'a Adapter,
        quantization: Option<Quantization>,
    ) -> Result<Self> {
        let loading = adapter.loading(model)?.unwrap_or_default();
        Ok(Self {
            adapter,
            quantization: quantization.or(loading.quantization),
            float_experts: quantization.is_none() && loading.float_experts,
        })
    }
}

/// A checkpoint's tensors, with any adapter that is added to them.
pub(super) struct Source<'a> {
    pub input: &'a Checkpoint,
    pub device: &'a Device,
    /// The adapter's layers, by the name of the tensor that each changes.
    deltas: HashMap<String, Delta<'a>>,
    /// The float tensors that training quantized as it loaded them, with the format of each.
    rounded: HashMap<String, Quantization>,
}

/// Takes a chunk of values, and the adapter's change to them, which is empty if there is none.
type Visit<'a> = &'a mut dyn FnMut(&[f32], &[f32]) -> Result<()>;

impl<'a> Source<'a> {
    pub fn new(input: &'a Checkpoint, device: &'a Device) -> Self {
        Self { input, device, deltas: HashMap::new(), rounded: HashMap::new() }
    }

    /// Adds an adapter. Fails if it does not fit the checkpoint.
    pub fn tuned(mut self, fine_tune: FineTune<'a>) -> Result<Self> {
        self.deltas = self.deltas_of(fine_tune.adapter)?;
        let Some(format) = fine_tune.quantization else { return Ok(self) };
        let on_loading = OnLoading::new(self.input, Some(format));
        for tensor in float_layers(self.input, format)? {
            let stays_in_float = fine_tune.float_experts && tensor.is_expert();
            if stays_in_float || tensor.is_mxfp4() {
                continue;
            }
            if let Some(format) = on_loading.format(tensor) {
                self.rounded.insert(tensor.name.clone(), format);
            }
        }
        Ok(self)
    }

    /// Whether the adapter has a layer for the tensor `name`.
    pub fn adapter_changes(&self, name: &str) -> bool {
        self.deltas.contains_key(name)
    }

    /// Whether the adapter or training's rounding gives the tensor `name` other values than are stored.
    pub fn differs_from_input(&self, name: &str) -> bool {
        self.adapter_changes(name) || self.rounded.contains_key(name)
    }

    /// The order in which a float checkpoint stores `tensor`.
    pub fn float_order(&self, tensor: &TensorInfo) -> Oriented {
        Oriented::in_floats(self.input, tensor)
    }

    /// The order in which a quantized checkpoint stores `tensor`.
    pub fn matrix_order(&self, tensor: &TensorInfo) -> Oriented {
        match tensor.quantization {
            Some(_) => Oriented::as_stored(tensor),
            None => Oriented::converted(self.input, tensor),
        }
    }

    /// The adapter's layers by the name of the tensor that each changes.
    fn deltas_of(&self, adapter: &'a Adapter) -> Result<HashMap<String, Delta<'a>>> {
        let architecture = self.input.architecture();
        // A checkpoint that was saved without its head lacks the prefix that the adapter's names have.
        let prefix = self.input.missing_prefix();

        let mut deltas = HashMap::new();
        for (module, layer) in &adapter.layers {
            let unprefixed =
                prefix.and_then(|prefix| module.strip_prefix(prefix)?.strip_prefix('.'));
            let name = self.input.weight_name(unprefixed.unwrap_or(module));
            if architecture.is_some_and(|known| known.ties_head && known.is_output_head(module)) {
                let cause = "is tied to the embedding, so the adapter cannot change it alone";
                return Err(self.input.error(ErrorKind::Unsupported, &name, cause));
            }
            // As in peft, the adapter's flag counts only for a model whose layers are unknown.
            let transposed =
                self.input.is_conv1d(&name) || (architecture.is_none() && adapter.fan_in_fan_out);
            let delta = Delta { layer, transposed };
            self.check_fits(&name, delta)?;
            deltas.insert(name, delta);
        }
        Ok(deltas)
    }

    /// Checks that the tensor `name` exists, has the shape of `delta`, and can be read as floats.
    fn check_fits(&self, name: &str, delta: Delta<'_>) -> Result<()> {
        let Ok(tensor) = self.input.tensor(name) else {
            let cause = "the adapter changes it, but it is not in the checkpoint";
            return Err(self.input.error(ErrorKind::MissingTensor, name, cause));
        };
        let shape = self.float_order(tensor).shape;
        let needed = delta.shape();
        if shape != needed {
            let cause = format!("has shape {shape:?}, but the adapter is for {needed:?}");
            return Err(self.input.error(ErrorKind::InvalidOptions, name, cause));
        }
        self.input.values(name, self.device)?;
        Ok(())
    }

    /// The adapter's change to `tensor`, in [`matrix_order`](Self::matrix_order).
    fn matrix_delta(&self, tensor: &TensorInfo) -> Option<Delta<'a>> {
        let delta = self.deltas.get(&tensor.name)?;
        Some(Delta { layer: delta.layer, transposed: false })
    }

    /// The format that `tensor` had during training, or `None` for floats.
    fn frozen_format(&self, tensor: &TensorInfo) -> Option<Quantization> {
        tensor.quantization.or_else(|| self.rounded.get(&tensor.name).copied())
    }

    /// `tensor` in its [frozen format](Self::frozen_format) and in matrix order.
    fn frozen_weight(&self, tensor: &TensorInfo) -> Result<Weight> {
        self.input.matrix_weight(&tensor.name, self.device, self.frozen_format(tensor))
    }

    /// The quantized weight and the change from which an earlier merge made the float `tensor`.
    fn recorded_sum(&self, tensor: &TensorInfo) -> Result<Option<Sum>> {
        let record = self.input.merge_record().filter(|record| record.contains(&tensor.name));
        let Some(record) = record else { return Ok(None) };
        let shape = self.matrix_order(tensor).shape;
        record.split(&tensor.name, self.input.matrix_floats(tensor)?, &shape, self.device)
    }

    /// `tensor` as a quantized weight plus a change, in matrix order. It is `None` for floats that
    /// were never quantized.
    pub fn as_sum(&self, tensor: &TensorInfo) -> Result<Option<Sum>> {
        let sum = match self.frozen_format(tensor) {
            Some(_) => Some(Sum { base: self.frozen_weight(tensor)?, change: Vec::new() }),
            None => self.recorded_sum(tensor)?,
        };
        let Some(mut sum) = sum else { return Ok(None) };
        if let Some(delta) = self.matrix_delta(tensor) {
            let change = delta.values();
            sum.change.resize(change.len(), 0.0);
            for (total, change) in sum.change.iter_mut().zip(change) {
                *total += change;
            }
        }
        Ok(Some(sum))
    }

    /// What a float copy of these weights should record of each tensor that was ever quantized.
    pub fn recorded_tensors(&self) -> Result<Vec<RecordedTensor>> {
        let mut recorded = Vec::new();
        for tensor in self.input.tensors() {
            let name = &tensor.name;
            let earlier_merge = self.input.merge_record().filter(|record| record.contains(name));
            let mut change = self.deltas.get(name).map(|delta| delta.layer.clone());
            let format = if let Some(format) = self.frozen_format(tensor) {
                format
            } else if let Some(record) = earlier_merge {
                // The new record holds the changes of both adapters as one layer.
                let changes = record.change(name)?.into_iter().chain(change);
                change = changes.reduce(|sum, layer| sum.plus(&layer));
                record.format(name)?
            } else {
                continue;
            };
            let scale_count = format.scale_count(&self.matrix_order(tensor).shape);
            recorded.push(RecordedTensor { name: name.clone(), format, scale_count, change });
        }
        Ok(recorded)
    }

    /// The scales of one of the [`recorded_tensors`](Self::recorded_tensors).
    pub fn recorded_scales(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = self.input.tensor(name)?;
        if self.frozen_format(tensor).is_none()
            && let Some(record) = self.input.merge_record()
        {
            return record.scales(name);
        }
        let weight = self.frozen_weight(tensor)?;
        scales_of(&weight).map_err(|error| self.device_error(tensor, error))
    }

    pub fn device_error(&self, tensor: &TensorInfo, error: crate::Error) -> Error {
        self.input.error(ErrorKind::Device, &tensor.name, error)
    }

    /// Hands `visit` each chunk of weights in [`float_order`](Self::float_order), without the
    /// adapter's change, and beside it that change. `advance` is told how many values are done.
    pub fn for_each_float_chunk(
        &self,
        tensor: &TensorInfo,
        advance: &mut dyn FnMut(usize),
        visit: Visit<'_>,
    ) -> Result<()> {
        let walk = Walk {
            order: self.float_order(tensor),
            delta: self.deltas.get(&tensor.name).copied(),
            unit: 1,
        };
        self.for_each_chunk(tensor, walk, advance, visit)
    }

    /// Hands `visit` each chunk in [`matrix_order`](Self::matrix_order), with the adapter's change
    /// added, and beside it that change. A chunk is a whole multiple of `unit` values.
    pub fn for_each_merged_chunk(
        &self,
        tensor: &TensorInfo,
        unit: usize,
        advance: &mut dyn FnMut(usize),
        visit: Visit<'_>,
    ) -> Result<()> {
        let walk =
            Walk { order: self.matrix_order(tensor), delta: self.matrix_delta(tensor), unit };
        self.for_each_chunk(tensor, walk, advance, &mut |weights, change| {
            if change.is_empty() {
                return visit(weights, change);
            }
            let merged: Vec<f32> =
                weights.iter().zip(change).map(|(weight, change)| weight + change).collect();
            if merged.iter().any(|value| !value.is_finite()) {
                let cause = "is not finite with the adapter";
                return Err(self.input.error(ErrorKind::NonFinite, &tensor.name, cause));
            }
            visit(&merged, change)
        })
    }

    fn for_each_chunk(
        &self,
        tensor: &TensorInfo,
        walk: Walk<'_>,
        advance: &mut dyn FnMut(usize),
        visit: Visit<'_>,
    ) -> Result<()> {
        let values = self.input.values(&tensor.name, self.device)?;
        let rounded = self.rounded_weight(tensor, &walk.order)?;
        let mut end = 0;
        let mut decoded = Vec::new();
        walk.order.for_each_chunk_of(walk.unit, &values, advance, |chunk| {
            let start = end;
            end += chunk.len();
            let change =
                walk.delta.map(|delta| delta.range(start, chunk.len())).unwrap_or_default();
            let Some(weight) = &rounded else { return visit(chunk, &change) };
            decoded.resize(chunk.len(), 0.0);
            weight
                .dequantize_range(start, &mut decoded)
                .map_err(|error| self.device_error(tensor, error))?;
            visit(&decoded, &change)
        })
    }

    /// The float `tensor` as training rounded it, in `order`, or `None` if training did not.
    fn rounded_weight(&self, tensor: &TensorInfo, order: &Oriented) -> Result<Option<Weight>> {
        if !self.rounded.contains_key(&tensor.name) {
            return Ok(None);
        }
        let weight = self.frozen_weight(tensor)?;
        let is_in_order = !self.input.is_transposed(tensor) || order.is_transposed();
        if is_in_order {
            return Ok(Some(weight));
        }
        // Quantized codes cannot be transposed, so they are decoded first.
        let failed = |error| self.device_error(tensor, error);
        let decoded = weight.dequantize::<f32>().map_err(failed)?;
        let stored = transpose(&decoded, tensor.shape[0]);
        let floats = FloatTensor::new(self.device, &stored, &tensor.shape).map_err(failed)?;
        Ok(Some(floats.into()))
    }
}

/// How to pass over one tensor.
struct Walk<'a> {
    order: Oriented,
    /// The adapter's change, in that order.
    delta: Option<Delta<'a>>,
    /// Each chunk's length is a multiple of this.
    unit: usize,
}

/// The float tensors of `input` that the engine may quantize when it loads the model in `format`.
fn float_layers(input: &Checkpoint, format: Quantization) -> Result<Vec<&TensorInfo>> {
    if input.quantization().is_none() {
        let mut options = QuantizeOptions::new(format);
        options.experts = Family::of(input.config()).is_some_and(Family::has_experts);
        let choices = select(input, &options)?.choices.into_iter();
        let chosen = choices.filter(|choice| choice.action == Action::Quantize);
        return chosen.map(|choice| input.tensor(&choice.tensor.name)).collect();
    }

    let has_other_format = |tensor: &&TensorInfo| match tensor.quantization {
        None => false,
        // The threshold of int8 has no bearing on the weights.
        Some(Quantization::Int8(_)) => !matches!(format, Quantization::Int8(_)),
        Some(stored) => !stored.serves_as(format),
    };
    if let Some(other) = input.tensors().iter().find(has_other_format) {
        let cause = "is already quantized in another way";
        return Err(input.error(ErrorKind::InvalidOptions, &other.name, cause));
    }
    // In a quantized checkpoint, only experts that were left in float remain to be quantized.
    Ok(input.tensors().iter().filter(|tensor| tensor.is_float_expert()).collect())
}
