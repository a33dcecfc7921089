//! A router, and the experts that it chooses from.

use bnb::family::{self, ExpertGroup, Scope, TensorShape};
use bnb::network::{AdjustExperts, GroupedMatmul};
use bnb::{FloatTensor, Linear, Precision, Queue, Tensor, Weight};
use bnb_core::ops::MatmulShape;

use super::loader::Loader;
use super::mlp::gate_backward;
use super::norm::{BranchNorms, Norm};
use super::pass::Pass;
use super::projection::Recompute;
use super::routing::Routing;
use crate::{Error, Result};

pub struct Experts {
    pub config: family::Mixture,
    /// The tensors that the experts came from.
    pub groups: Vec<ExpertGroup>,
    router_norm: Norm,
    router: Linear,
    pub norms: BranchNorms,
    gate_up: Stack,
    down: Stack,
}

/// What the backward pass needs.
pub struct ExpertsTape {
    routing: Routing,
    gate_up: Tensor,
    outputs: Tensor,
    /// Their weighted sum, if a norm has read that.
    combined: Option<Tensor>,
}

/// One matrix for each expert.
struct Stack {
    weight: Weight,
    outputs: usize,
    inputs: usize,
    /// Whether each matrix has a row for each input.
    is_transposed: bool,
    /// A factor for each expert's outputs.
    scales: Option<FloatTensor>,
    /// A row for each expert.
    biases: Option<FloatTensor>,
}

impl Experts {
    pub fn load(loader: &Loader<'_>, config: &family::Mixture, layer: &Scope) -> Result<Self> {
        let groups: Vec<_> = config.groups(loader.checkpoint, layer).collect();
        let biases = groups.iter().flat_map(|group| &group.biases);
        let mut router_norm = Norm::load(loader, None)?;
        let mut scales = None;
        if let Some(router_scales) = config.router_scales(layer) {
            let root = (layer.hidden_size as f32).sqrt();
            router_norm = Norm::load_scaled(loader, &router_scales.input.name, root.recip())?;
            scales = Some(loader.vector(&router_scales.experts)?);
        }
        let is_transposed = groups[0].is_transposed;
        let gate_ups = groups.iter().flat_map(|group| &group.gate_up).collect();
        let gate_up = Stack {
            biases: load_biases(loader, biases.clone().map(|biases| &biases.gate_up))?,
            ..Stack::load(loader, gate_ups, [2 * config.width, layer.hidden_size], is_transposed)?
        };
        let downs = groups.iter().map(|group| &group.down).collect();
        let down = Stack {
            scales,
            biases: load_biases(loader, biases.map(|biases| &biases.down))?,
            ..Stack::load(loader, downs, [layer.hidden_size, config.width], is_transposed)?
        };
        Ok(Self {
            config: *config,
            router_norm,
            router: load_router(loader, &config.router(loader.checkpoint, layer))?,
            norms: BranchNorms::load(loader, config.norms, layer)?,
            groups,
            gate_up,
            down,
        })
    }

    /// The first tensor of gates and ups, by which a recording knows those of all experts.
    pub fn gate_up_name(&self) -> String {
        self.groups[0].gate_up[0].name.clone()
    }

    /// The same for the down projections.
    pub fn down_name(&self) -> String {
        self.groups[0].down.name.clone()
    }

    pub fn route(&self, queue: &mut Queue, input: &Tensor) -> Result<Routing> {
        let normed = self.router_norm.forward_if_any(queue, input)?;
        let input = normed.as_ref().unwrap_or(input);
        let logits = self.router.forward_on(queue, input, Precision::Strict)?;
        Routing::new(queue, logits, self.config.top_k, self.config.normalize)
    }

    pub fn forward(&self, pass: &mut Pass<'_>, input: &Tensor) -> Result<(Tensor, ExpertsTape)> {
        let routing = self.route(pass.queue, input)?;
        let normed = self.norms.before.forward_if_any(pass.queue, input)?;
        // Each step replaces `slots`, which frees the memory of the step before.
        let mut slots = routing.dispatch(pass.queue, normed.as_ref().unwrap_or(input))?;
        let gate_up = self.gate_up.forward(pass, &routing, &slots)?;
        slots = pass.queue.gate(&gate_up, self.config.activation)?;
        let outputs = self.down.forward(pass, &routing, &slots)?;
        let combined = routing.combine(pass.queue, &outputs)?;
        let (output, combined) = self.norms.finish(pass.queue, combined)?;
        Ok((output, ExpertsTape { routing, gate_up, outputs, combined }))
    }

    /// The gradient of the input, through the experts and through the router.
    pub fn backward(
        &self,
        pass: &mut Pass<'_>,
        grad_output: &Tensor,
        tape: ExpertsTape,
        input: Recompute<'_>,
    ) -> Result<Tensor> {
        let ExpertsTape { routing, gate_up, outputs, combined } = tape;
        let through_norm = self.norms.finish_backward(pass.queue, combined, grad_output)?;
        let grad_combined = through_norm.as_ref().unwrap_or(grad_output);
        pass.record(|| self.down_name(), None, grad_combined)?;
        let grad_logits = routing.logits_gradient(pass.queue, &outputs, grad_combined)?;
        drop(outputs);

        let mut grad_slots = routing.combine_backward(pass.queue, grad_combined)?;
        let gated = |queue: &mut Queue| Ok(queue.gate(&gate_up, self.config.activation)?);
        pass.record(|| self.down_name(), Some(&gated), &grad_slots)?;
        grad_slots = self.down.backward(pass, &routing, grad_slots)?;
        grad_slots = gate_backward(pass.queue, self.config.activation, gate_up, &grad_slots)?;
        let dispatched = |queue: &mut Queue| {
            let input = input(queue)?;
            let normed = self.norms.before.forward_if_any(queue, &input)?;
            routing.dispatch(queue, normed.as_ref().unwrap_or(&input))
        };
        pass.record(|| self.gate_up_name(), Some(&dispatched), &grad_slots)?;
        grad_slots = self.gate_up.backward(pass, &routing, grad_slots)?;
        let grad_normed = routing.dispatch_backward(pass.queue, &grad_slots)?;
        let mut grad_input = self.norms.before.backward_if_any(pass.queue, input, grad_normed)?;

        let grad_routed = self.router.backward_on(pass.queue, &grad_logits, Precision::Strict)?;
        let through_router = self.router_norm.backward_if_any(pass.queue, input, grad_routed)?;
        pass.queue.add(&mut grad_input, &through_router)?;
        Ok(grad_input)
    }
}

/// A router in floats. Some writers quantize it, and LLM.int8() would then choose the experts.
fn load_router(loader: &Loader<'_>, module: &family::Module) -> Result<Linear> {
    let weight = match loader.weight_as(&module.weight(), None)? {
        float @ Weight::Float(_) => float,
        quantized => decoded(&quantized)?,
    };
    let bias = module.bias().map(|bias| loader.checkpoint.floats::<f32>(&bias)).transpose()?;
    Ok(Linear::new(weight, bias.as_deref())?)
}

fn decoded(weight: &Weight) -> Result<Weight> {
    Ok(FloatTensor::new(weight.device(), &weight.dequantize::<f32>()?, weight.shape())?.into())
}

/// The `tensors` as one weight. If only some of them are quantized, those are decoded.
fn load_joined(loader: &Loader<'_>, tensors: Vec<&TensorShape>) -> Result<Weight> {
    let weights = tensors.iter().map(|tensor| loader.weight(&tensor.name));
    let mut weights: Vec<_> = weights.collect::<Result<_>>()?;
    let floats = weights.iter().filter(|weight| matches!(weight, Weight::Float(_))).count();
    if (1..weights.len()).contains(&floats) {
        weights = weights.iter().map(decoded).collect::<Result<_>>()?;
    }
    loader.join(&weights)?.ok_or_else(|| {
        Error::Config(format!(
            "the experts from {} on must share one format, and in 4 bits each must be whole blocks",
            tensors[0].name
        ))
    })
}

/// The `tensors` one after another, if there are any.
fn load_biases<'a>(
    loader: &Loader<'_>,
    tensors: impl Iterator<Item = &'a TensorShape>,
) -> Result<Option<FloatTensor>> {
    let mut values = Vec::new();
    for tensor in tensors {
        values.extend(loader.checkpoint.floats::<f32>(&tensor.name)?);
    }
    if values.is_empty() { Ok(None) } else { loader.upload(&values).map(Some) }
}

impl Stack {
    fn load(
        loader: &Loader<'_>,
        tensors: Vec<&TensorShape>,
        [outputs, inputs]: [usize; 2],
        is_transposed: bool,
    ) -> Result<Self> {
        let first = &tensors[0].name;
        let is_transposed = is_transposed && !loader.is_mxfp4(first);
        // Such a stack is one tensor, and the transposed product reads the stored layout best.
        let weight =
            if is_transposed { loader.weight(first)? } else { load_joined(loader, tensors)? };
        Ok(Self { weight, outputs, inputs, is_transposed, scales: None, biases: None })
    }

    /// Multiplies each slot by its expert's matrix.
    fn forward(&self, pass: &mut Pass<'_>, routing: &Routing, slots: &Tensor) -> Result<Tensor> {
        let mut outputs = self.multiply(pass, routing, slots, false)?;
        self.adjust(pass.queue, routing, self.biases.as_ref(), &mut outputs)?;
        Ok(outputs)
    }

    /// The gradient of the slots.
    fn backward(
        &self,
        pass: &mut Pass<'_>,
        routing: &Routing,
        mut grad_output: Tensor,
    ) -> Result<Tensor> {
        self.adjust(pass.queue, routing, None, &mut grad_output)?;
        self.multiply(pass, routing, &grad_output, true)
    }

    /// Applies any scales, and adds any `biases`.
    fn adjust(
        &self,
        queue: &mut Queue,
        routing: &Routing,
        biases: Option<&FloatTensor>,
        slots: &mut Tensor,
    ) -> Result<()> {
        if self.scales.is_none() && biases.is_none() {
            return Ok(());
        }
        Ok(queue.run(AdjustExperts {
            width: self.outputs,
            starts: routing.starts.view(),
            scales: self.scales.as_ref().map(FloatTensor::view),
            biases: biases.map(FloatTensor::view),
            values: slots.view_mut(),
        })?)
    }

    fn multiply(
        &self,
        pass: &mut Pass<'_>,
        routing: &Routing,
        input: &Tensor,
        is_backward: bool,
    ) -> Result<Tensor> {
        let rows = input.rows();
        let mut shape = MatmulShape { rows, out_features: self.outputs, in_features: self.inputs };
        if self.is_transposed {
            std::mem::swap(&mut shape.out_features, &mut shape.in_features);
        }
        let width = if is_backward { self.inputs } else { self.outputs };
        let mut output = pass.queue.floats([rows, width])?;
        pass.queue.run(GroupedMatmul {
            shape,
            transposed: is_backward != self.is_transposed,
            starts: routing.starts.view(),
            input: input.view(),
            weight: self.weight.stored()?,
            precision: pass.precision,
            output: output.view_mut(),
        })?;
        Ok(output)
    }
}
