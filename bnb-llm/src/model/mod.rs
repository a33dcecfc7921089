//! The weights of a language model, and its passes on the device.
//!
//! [`bnb::family`] describes a model as plain data. Each part of that description has a type here,
//! which holds the part's weights and has its forward and backward pass.

mod adapter;
mod attention;
mod attention_rows;
mod backward;
mod body;
mod convolution;
mod delta_net;
mod experts;
mod forward;
mod joined_lora;
mod layer;
mod layer_cache;
mod layer_inputs;
mod limits;
mod loader;
mod lora;
mod many_loras;
mod mixture;
mod mlp;
mod norm;
mod options;
mod pass;
mod projection;
mod rotations;
mod routing;
mod screen;
mod shared_expert;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bnb::checkpoint::Checkpoint;
use bnb::family::{Decoder, FeedForward};
use bnb::{ConfigInt8, DType, Device, DeviceId, Linear, Precision, Quantization, Weight};

pub use self::adapter::LoraOptions;
pub(crate) use self::adapter::check_finite;
pub(crate) use self::attention::fresh_pages_shape;
pub(crate) use self::backward::{Recorded, Tapes};
pub(crate) use self::body::Projections;
pub(crate) use self::experts::Experts;
pub(crate) use self::forward::{FreshBatch, LayerStore};
pub(crate) use self::layer::{DecoderLayer, Hidden, Sublayer};
pub(crate) use self::layer_cache::{LayerCache, LayerPages, LayerStates};
use self::layer_inputs::LayerInputs;
pub(crate) use self::limits::{describe, describe_stored, row_floats};
pub(crate) use self::loader::Loader;
pub use self::lora::Lora;
pub(crate) use self::lora::LoraDropout;
pub(crate) use self::mixture::Mixture;
pub(crate) use self::mlp::{Mlp, gate_backward};
pub(crate) use self::norm::Norm;
pub use self::options::{HeadFormat, ModelOptions};
pub(crate) use self::pass::{Adapters, LentPages, Pass, WantedRows};
pub(crate) use self::projection::Projection;
use self::rotations::Frequencies;
pub(crate) use self::routing::Slots;
use self::screen::Screen;
pub(crate) use self::shared_expert::SharedExpert;
use crate::cache::CHUNK;
use crate::{Error, Result, memory};

/// The weights of a language model on a device. They never change, and clones share them.
///
/// An [`Engine`](crate::Engine) runs them.
#[derive(Clone)]
pub struct Model(Arc<Weights>);

struct Weights {
    decoder: Decoder,
    device: Device,
    /// The checkpoint's folder.
    folder: PathBuf,
    options: ModelOptions,
    bytes: usize,
    unused_tensors: Vec<String>,
    has_int8_layers: bool,
    has_mxfp4: bool,
    /// The arithmetic of sequences that take shortcuts.
    answer_precision: Precision,
    embedding: Weight,
    layer_inputs: Option<LayerInputs>,
    frequencies: Frequencies,
    layers: Vec<DecoderLayer>,
    /// With the logits' scale folded in.
    final_norm: Norm,
    head: Linear,
    screen: Option<Screen>,
}

/// The two matrices that have a row for each token.
struct Tables {
    embedding: Weight,
    head: Weight,
}

impl Model {
    /// Loads a float or a quantized checkpoint onto `device`.
    ///
    /// It refuses one whose tensors disagree with its configuration, as
    /// [`Checkpoint::check_complete`] does. If `auto` chose a GPU that the model does not fit, it goes
    /// to the host, as [`Model::device`] tells.
    pub fn load(checkpoint: &Checkpoint, device: &Device, options: &ModelOptions) -> Result<Self> {
        Self::load_with_progress(checkpoint, device, options, &mut |_, _| {})
    }

    /// Loads like [`Model::load`], and tells `progress` the layers done and their total.
    pub fn load_with_progress(
        checkpoint: &Checkpoint,
        device: &Device,
        options: &ModelOptions,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let loaded = Self::load_on(checkpoint, device, options, progress);
        if !device.is_automatic() || device.id() == DeviceId::CPU {
            return loaded;
        }
        match loaded.and_then(Self::with_room_to_work) {
            Err(error) if error.is_out_of_memory() => {
                let host = device.host();
                let chosen = host.description();
                let gpu = device.id();
                tracing::info!("Using {chosen} instead, as the model does not fit {gpu}");
                Self::load_on(checkpoint, &host, options, progress)
            }
            loaded => loaded,
        }
    }

    /// Fails if the weights leave the device no room for a short conversation.
    fn with_room_to_work(self) -> Result<Self> {
        const WEIGHTS_PER_ROOM: usize = 16;
        self.device().backend().allocate(DType::U8, self.0.bytes / WEIGHTS_PER_ROOM)?;
        Ok(self)
    }

    fn load_on(
        checkpoint: &Checkpoint,
        device: &Device,
        options: &ModelOptions,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let decoder = describe_stored(checkpoint)?;
        let mut loader = Loader::new(checkpoint, &decoder, device, options.quantization);
        loader.float_experts = options.float_experts;
        // `Strict` reads the stored layout best.
        loader.repacks = options.repack && options.precision != Precision::Strict;
        Self::load_from(&loader, options, progress)
    }

    fn load_from(
        loader: &Loader<'_>,
        options: &ModelOptions,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let _span = tracing::debug_span!("load_model").entered();
        let unused_tensors = loader.decoder.check(loader.checkpoint)?;
        let bytes = loader.bytes();
        let screen_bytes = Screen::bytes(loader.decoder.vocab_size * loader.decoder.hidden_size);
        let may_screen =
            options.head == HeadFormat::Screened && loader.device.id() == DeviceId::CPU;
        let claimed = if may_screen { bytes + screen_bytes } else { bytes };
        let load = || {
            let mut weights = Weights::load_ends(loader, options)?;
            let count = loader.decoder.layers.len();
            for index in 0..count {
                weights.layers.push(DecoderLayer::load(loader, index)?);
                progress(index + 1, count);
            }
            Ok(weights)
        };
        let weights = memory::claim(loader.device, claimed, || "the model's weights".into(), load)?;
        let bytes = if weights.screen.is_some() { claimed } else { bytes };
        let has_int8_layers = weights.layers.iter().any(DecoderLayer::has_int8_layers);
        Ok(Self(Arc::new(Weights { bytes, unused_tensors, has_int8_layers, ..weights })))
    }

    /// Only what comes before and after the layers, for a caller that loads those one at a time.
    pub(crate) fn load_ends(loader: &Loader<'_>, precision: Precision) -> Result<Self> {
        loader.decoder.check(loader.checkpoint)?;
        let options = ModelOptions { precision, ..ModelOptions::without_shortcuts() };
        Ok(Self(Arc::new(Weights::load_ends(loader, &options)?)))
    }

    /// Where it lives.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The most tokens that one sequence can hold.
    pub fn context_length(&self) -> usize {
        self.0.decoder.context_length
    }

    /// The number of logits per token.
    pub fn vocabulary(&self) -> usize {
        self.0.decoder.vocab_size
    }

    /// The checkpoint's tensors that cannot change the logits, such as those of a vision tower.
    pub fn unused_tensors(&self) -> &[String] {
        &self.0.unused_tensors
    }

    /// The folder that it was loaded from.
    pub(crate) fn folder(&self) -> &Path {
        &self.0.folder
    }

    pub(crate) fn options(&self) -> ModelOptions {
        self.0.options
    }

    pub(crate) fn decoder(&self) -> &Decoder {
        &self.0.decoder
    }

    /// About how much memory its weights take.
    pub(crate) fn bytes(&self) -> usize {
        self.0.bytes
    }

    pub(crate) fn layers(&self) -> &[DecoderLayer] {
        &self.0.layers
    }

    /// Whether its experts are in MXFP4, as those of gpt-oss are published.
    pub fn has_mxfp4(&self) -> bool {
        self.0.has_mxfp4
    }

    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether it runs LLM.int8() before its head, so that rows share outlier columns.
    pub(crate) fn has_int8_layers(&self) -> bool {
        self.0.has_int8_layers
    }

    /// Whether it runs LLM.int8() anywhere, its head included.
    pub(crate) fn shares_outliers(&self) -> bool {
        self.has_int8_layers() || matches!(self.head().weight(), Weight::Int8(_))
    }

    /// The most tokens of one sequence that go through the layers together.
    ///
    /// A GPU with much memory also has many compute units, which fewer rows would leave idle.
    /// LLM.int8() shares outliers among a chunk's rows, so there it is the same on every device.
    pub(crate) fn chunk(&self) -> usize {
        const MEMORY_PER_CHUNK: u64 = 5 << 30;
        let memory = self.device().backend().memory_bytes().filter(|_| !self.shares_outliers());
        CHUNK << (memory.unwrap_or(0) / MEMORY_PER_CHUNK).clamp(1, 4).ilog2()
    }

    pub(crate) fn has_experts(&self) -> bool {
        let mut layers = self.decoder().layers.iter();
        layers.any(|layer| matches!(layer.feed_forward, FeedForward::Mixture(_)))
    }

    pub(crate) fn final_norm(&self) -> &Norm {
        &self.0.final_norm
    }

    pub(crate) fn head(&self) -> &Linear {
        &self.0.head
    }

    pub(crate) fn has_screened_head(&self) -> bool {
        self.0.screen.is_some()
    }

    /// Whether [shortcuts](crate::Engine::set_shortcuts) change anything for this model.
    pub(crate) fn has_shortcuts(&self) -> bool {
        self.has_screened_head() || self.precision(true) != self.precision(false)
    }

    /// The arithmetic of the linear layers, for sequences with shortcuts or without.
    pub(crate) fn precision(&self, takes_shortcuts: bool) -> Precision {
        if takes_shortcuts { self.0.answer_precision } else { self.0.options.precision }
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary();
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Error::UnknownToken { token, vocabulary }),
            None => Ok(()),
        }
    }
}

impl Weights {
    /// A model with no layers yet.
    fn load_ends(loader: &Loader<'_>, options: &ModelOptions) -> Result<Self> {
        let decoder = loader.decoder;
        let Tables { embedding, head } = Tables::load(loader, options.head)?;
        let final_norm = decoder.scope().child(decoder.final_norm).key("weight");
        let final_norm = Norm::load_scaled(loader, &final_norm, decoder.logits_scale)?;
        let layer_inputs = decoder.layer_inputs.map(|config| LayerInputs::load(loader, &config));
        let mut screen = None;
        if options.head == HeadFormat::Screened
            && Screen::suits(&head)
            && let Some(factors) = final_norm.weight()
        {
            screen = Some(Screen::new(&head, factors.as_slice()?)?);
        }
        Ok(Self {
            decoder: decoder.clone(),
            device: loader.device.clone(),
            folder: loader.checkpoint.dir().to_owned(),
            options: *options,
            bytes: 0,
            unused_tensors: Vec::new(),
            has_mxfp4: loader.checkpoint.has_mxfp4(),
            has_int8_layers: false,
            answer_precision: answer_precision(loader, options),
            embedding,
            layer_inputs: layer_inputs.transpose()?,
            frequencies: Frequencies::load(loader)?,
            layers: Vec::new(),
            final_norm,
            head: Linear::new(head, None)?,
            screen,
        })
    }
}

/// Only 4-bit weights on a CPU have byte products. Any other model keeps one precision, so that all
/// its sequences can share a pass and a cached start.
fn answer_precision(loader: &Loader<'_>, options: &ModelOptions) -> Precision {
    let stored = loader.checkpoint.tensors().iter().map(|tensor| tensor.quantization);
    let mut formats = stored.chain([loader.on_loading.asked()]).flatten();
    let has_four_bits = formats.any(|format| matches!(format, Quantization::FourBit(_)))
        || loader.checkpoint.has_mxfp4();
    let has_byte_products = loader.device.id() == DeviceId::CPU && has_four_bits;
    match options.precision {
        Precision::Fast if options.fastest_answers && has_byte_products => Precision::Fastest,
        precision => precision,
    }
}

impl Tables {
    fn load(loader: &Loader<'_>, format: HeadFormat) -> Result<Self> {
        let checkpoint = loader.checkpoint;
        let embedding_name = loader.decoder.scope().embedding();
        let own_name = loader.decoder.scope().head();

        // As in transformers, a tied matrix may have either name, and if both are stored both count.
        let stores_head = checkpoint.contains(own_name);
        let stores_both = stores_head && checkpoint.contains(&embedding_name);
        let is_tied = loader.decoder.has_tied_head && !stores_both;
        let head_name = if is_tied && !stores_head { &embedding_name } else { own_name };

        let is_float = checkpoint.tensor(head_name)?.quantization.is_none();
        let to_int8 = format == HeadFormat::Int8 && is_float;
        let quantization = to_int8.then(|| Quantization::Int8(ConfigInt8::default()));
        let head = loader.weight_as(head_name, quantization)?;
        let embedding =
            if is_tied { head.clone() } else { loader.weight_as(&embedding_name, None)? };
        Ok(Self { embedding, head })
    }
}

#[cfg(test)]
mod tests {
    use bnb::family::Mixer;
    use bnb::network::Heads;

    use super::*;
    use crate::train::{Example, Trainer};
    use crate::{CacheOptions, Engine};

    /// The fixture's weights, with the second layer's cut into half as many heads of twice the size.
    fn model_with_two_head_sizes() -> Model {
        let checkpoint = Checkpoint::open("tests/fixtures/granite").unwrap();
        let mut decoder = describe(checkpoint.config()).unwrap();
        let Mixer::Attention(attention) = &mut decoder.layers[1].mixer else {
            panic!("not attention")
        };
        let Heads { queries, kv_heads, dim } = attention.heads;
        attention.heads = Heads { queries: queries / 2, kv_heads: kv_heads / 2, dim: 2 * dim };
        attention.window = Some(5);

        let device = Device::cpu();
        let loader = Loader::new(&checkpoint, &decoder, &device, None);
        let options = ModelOptions { precision: Precision::Strict, ..ModelOptions::default() };
        Model::load_from(&loader, &options, &mut |_, _| {}).unwrap()
    }

    #[test]
    fn layers_with_different_heads_decode_what_they_train() {
        let model = model_with_two_head_sizes();
        let tokens: Vec<u32> = (0..70).map(|index| index * index % 259).collect();
        let mut engine = Engine::new(&model, &CacheOptions::new(1000)).unwrap();
        let losses = tokens.windows(2).map(|pair| engine.score(0, pair).unwrap()[0]);
        let decoded: f64 = losses.map(f64::from).sum();

        let loss_of = |model: &Model| {
            let adapter = model.new_adapter(&LoraOptions::default()).unwrap();
            let mut trainer = Trainer::new(model, &adapter).unwrap();
            trainer.loss([&Example::new(tokens.clone())]).unwrap()
        };
        assert!((loss_of(&model) / decoded - 1.0).abs() < 1e-5);

        let checkpoint = Checkpoint::open(model.folder()).unwrap();
        let unchanged = Model::load(&checkpoint, model.device(), &model.options()).unwrap();
        assert!((loss_of(&unchanged) / decoded - 1.0).abs() > 1e-4);
    }
}
