//! One decoder layer: a mixer and then a feed-forward part, each added to the residual stream.

use bnb::family::{self, Norms, Scope};
use bnb::network::Residual;
use bnb::{DType, Queue, Tensor};

use super::body::{Body, BodyTape};
use super::layer_cache::LayerCache;
use super::layer_inputs::InputGate;
use super::loader::Loader;
use super::norm::Norm;
use super::pass::{Pass, WantedRows};
use crate::Result;
use crate::matrix::gather;

pub struct DecoderLayer {
    pub mixer: Sublayer,
    pub feed_forward: Sublayer,
    /// A third part, in a model with embeddings for each layer.
    pub input_gate: Option<Sublayer>,
}

/// One part of a layer: `gain * (stream + residual_scale * after(body(before(stream))))`.
pub struct Sublayer {
    pub before: Norm,
    pub body: Body,
    pub after: Norm,
    pub residual_scale: f32,
    /// It is 1 in all but a layer's last part.
    gain: f32,
}

/// The residual stream, and what the next norm makes of it. One operation gives both.
pub struct Hidden {
    pub stream: Tensor,
    pub normed: Tensor,
}

/// What the backward pass keeps of a layer's forward pass.
pub struct Tape {
    mixer: SublayerTape,
    feed_forward: SublayerTape,
    input_gate: Option<SublayerTape>,
}

struct SublayerTape {
    /// The stream that the sublayer read.
    stream: Tensor,
    body: BodyTape,
    /// The body's output, kept only for a norm after it.
    update: Option<Tensor>,
}

impl Tape {
    /// The stream as it entered the layer, from which all the rest can be computed again.
    pub fn into_input(self) -> Tensor {
        self.mixer.stream
    }
}

impl DecoderLayer {
    pub fn load(loader: &Loader<'_>, index: usize) -> Result<Self> {
        let config = &loader.decoder.layers[index];
        let scope = loader.decoder.scope().layer(index);
        let mixer = Body::load_mixer(loader, &config.mixer, &scope)?;
        let feed_forward = Body::load_feed_forward(loader, &config.feed_forward, &scope)?;
        let mut layer = Self {
            mixer: Sublayer::load(loader, mixer, config.mixer_norms, &scope)?,
            feed_forward: Sublayer::load(loader, feed_forward, config.feed_forward_norms, &scope)?,
            input_gate: None,
        };
        if let Some(input_gate) = &config.input_gate {
            let body = Body::InputGate(InputGate::load(loader, input_gate, &scope, index)?);
            layer.input_gate =
                Some(Sublayer::load(loader, body, family::InputGate::NORMS, &scope)?);
        }
        if let Some(gain) = config.gain(&scope) {
            let last = layer.input_gate.as_mut().unwrap_or(&mut layer.feed_forward);
            last.gain = loader.checkpoint.floats::<f32>(&gain.name)?[0];
        }
        Ok(layer)
    }

    pub fn sublayers(&self) -> impl Iterator<Item = &Sublayer> {
        [&self.mixer, &self.feed_forward].into_iter().chain(&self.input_gate)
    }

    pub fn has_int8_layers(&self) -> bool {
        self.sublayers().any(|part| part.body.has_int8_layers())
    }

    /// What the layer reads, where no earlier layer has prepared that.
    pub fn enter(&self, queue: &mut Queue, stream: Tensor) -> Result<Hidden> {
        let normed = self.mixer.before.forward(queue, &stream)?;
        Ok(Hidden { stream, normed })
    }

    /// Runs the layer, and the norm `next` that follows it.
    ///
    /// With `wanted`, the other rows go only as far as the cache needs them.
    pub fn forward<'a>(
        &self,
        pass: &mut Pass<'a>,
        hidden: Hidden,
        cache: Option<LayerCache<'_>>,
        wanted: Option<&WantedRows<'a>>,
        next: &Norm,
    ) -> Result<(Hidden, Tape)> {
        let (hidden, mixer) =
            self.mixer.forward(pass, hidden, cache, wanted, &self.feed_forward.before)?;
        let following = self.input_gate.as_ref().map_or(next, |part| &part.before);
        let (hidden, feed_forward) =
            self.feed_forward.forward(pass, hidden, None, None, following)?;
        let mut tape = Tape { mixer, feed_forward, input_gate: None };
        let Some(part) = &self.input_gate else { return Ok((hidden, tape)) };
        let (hidden, input_gate) = part.forward(pass, hidden, None, None, next)?;
        tape.input_gate = Some(input_gate);
        Ok((hidden, tape))
    }

    /// Turns the gradient of the layer's output into that of its input, and adds to the adapter's.
    pub fn backward(
        &self,
        pass: &mut Pass<'_>,
        mut gradient: Tensor,
        tape: Tape,
    ) -> Result<Tensor> {
        if let Some((part, tape)) = self.input_gate.as_ref().zip(tape.input_gate) {
            gradient = part.backward(pass, gradient, tape)?;
        }
        gradient = self.feed_forward.backward(pass, gradient, tape.feed_forward)?;
        self.mixer.backward(pass, gradient, tape.mixer)
    }
}

impl Sublayer {
    fn load(loader: &Loader<'_>, body: Body, norms: Norms, layer: &Scope) -> Result<Self> {
        let load = |name: Option<&str>| Norm::load(loader, name.map(|name| layer.key(name)));
        let mut before = load(norms.before)?;
        before.feeds_four_bit = match &body {
            Body::Attention(attention) => attention.qkv.is_four_bit(),
            Body::Mlp(mlp) => mlp.gate_up.is_four_bit(),
            _ => false,
        };
        Ok(Self {
            before,
            body,
            after: load(norms.after)?,
            residual_scale: loader.decoder.residual_scale,
            gain: 1.0,
        })
    }

    fn forward<'a>(
        &self,
        pass: &mut Pass<'a>,
        hidden: Hidden,
        cache: Option<LayerCache<'_>>,
        wanted: Option<&WantedRows<'a>>,
        next: &Norm,
    ) -> Result<(Hidden, SublayerTape)> {
        let Hidden { mut stream, normed } = hidden;
        let mut inner = self.body.begin(pass, &normed, cache)?;
        drop(normed);
        if let Some(wanted) = wanted {
            let indices = pass.narrow_to(wanted)?;
            stream = gather(pass.queue, &stream, &indices, None)?;
            inner.rows = gather(pass.queue, &inner.rows, &indices, None)?;
        }
        let (update, body) = self.body.finish(pass, inner)?;
        let dtype = pass.activation_dtype(stream.rows(), next.feeds_four_bit);
        let hidden = self.add(pass.queue, &stream, &update, next, dtype)?;
        let update = (!self.after.is_identity()).then_some(update);
        Ok((hidden, SublayerTape { stream, body, update }))
    }

    /// Adds the body's `update` to the stream, and runs the norm `next` on the sum, into `dtype`.
    pub fn add(
        &self,
        queue: &mut Queue,
        stream: &Tensor,
        update: &Tensor,
        next: &Norm,
        dtype: DType,
    ) -> Result<Hidden> {
        let mut sum = queue.floats(stream.shape())?;
        let residual = Residual {
            update: update.view(),
            weight: self.after.weight(),
            scale: self.residual_scale,
            gain: self.gain,
            sum: sum.view_mut(),
        };
        let normed = next.forward_after(queue, stream, Some(residual), dtype)?;
        Ok(Hidden { stream: sum, normed })
    }

    fn backward(
        &self,
        pass: &mut Pass<'_>,
        mut gradient: Tensor,
        tape: SublayerTape,
    ) -> Result<Tensor> {
        let SublayerTape { stream, body, update } = tape;
        if self.gain != 1.0 {
            // The backward pass of no norm only multiplies the gradient by its scale.
            let no_norm = self.after.identity();
            gradient = no_norm.backward(pass.queue, &stream, &gradient, self.gain, None)?;
        }
        let mut through_after = None;
        if self.residual_scale != 1.0 || !self.after.is_identity() {
            // The identity does not read its input, so any rows stand in for an update not kept.
            let update = update.as_ref().unwrap_or(&gradient);
            let scale = self.residual_scale;
            through_after = Some(self.after.backward(pass.queue, update, &gradient, scale, None)?);
        }
        let grad_update = through_after.as_ref().unwrap_or(&gradient);

        let normed = |queue: &mut Queue| self.before.forward(queue, &stream);
        let grad_normed = self.body.backward(pass, grad_update, body, &normed)?;
        self.before.backward(pass.queue, &stream, &grad_normed, 1.0, Some(gradient))
    }
}
