//! A decoder for the Llama family, on plain `f32` slices.

mod adapter;
mod attend;
mod attend_backward;
mod attention;
mod block;
mod cache;
mod config;
mod loader;
mod lora;
mod mlp;
mod norm;
mod projection;
mod random;
mod rope;
mod sampler;
mod session;
mod trainer;

use bnb::checkpoint::Checkpoint;
use bnb::{ConfigInt8, Device, Linear, Precision, Quantization, Weight};

pub use self::adapter::LoraOptions;
use self::block::Block;
use self::config::Config;
use self::loader::Loader;
use self::norm::Norm;
use self::rope::Angles;
pub use self::sampler::Sampler;
pub use self::session::Session;
pub use self::trainer::{Parameter, Trainer};
use crate::kernels::{Buffer, Host, vector};
use crate::{Error, Result};

const EMBEDDING: &str = "model.embed_tokens";

/// How to load a [`Decoder`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DecoderOptions {
    /// Quantizes the blocks' linear layers while loading. By default they stay as stored.
    pub quantization: Option<Quantization>,
    /// The arithmetic of the linear layers: [`Precision::Fast`] by default. The rest is `f32`.
    pub precision: Precision,
    /// How to hold the output head, and the embedding if it is tied to that.
    pub head: HeadFormat,
}

/// The format of a decoder's output head, which in a small model is half of what a token reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeadFormat {
    /// As in the checkpoint.
    #[default]
    Stored,
    /// LLM.int8() with the default threshold, unless the checkpoint has quantized it already.
    Int8,
}

impl Default for DecoderOptions {
    fn default() -> Self {
        Self { quantization: None, precision: Precision::Fast, head: HeadFormat::Stored }
    }
}

/// The weights of a Llama, Mistral, Qwen2 or Qwen3 language model. A [`Session`] runs them.
///
/// ```
/// use bnb::{Device, checkpoint::Checkpoint};
/// use bnb_candle::{Decoder, DecoderOptions, Sampler, Session};
///
/// let checkpoint = Checkpoint::open("tests/fixtures/llama-nf4")?;
/// let decoder = Decoder::load(&checkpoint, &Device::cpu(), &DecoderOptions::default())?;
/// let mut session = Session::new(&decoder, 32)?;
/// let mut sampler = Sampler::greedy();
/// let mut token = sampler.sample(session.feed(&[256, 39, 72])?)?;
/// for _ in 0..8 {
///     token = sampler.sample(session.feed(&[token])?)?;
/// }
/// assert_eq!(session.position(), 11);
/// # Ok::<(), bnb_candle::Error>(())
/// ```
pub struct Decoder {
    config: Config,
    host: Host,
    embedding: Weight,
    angles: Angles,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
}

impl Decoder {
    /// Loads a float or a quantized checkpoint onto `device`.
    pub fn load(
        checkpoint: &Checkpoint,
        device: &Device,
        options: &DecoderOptions,
    ) -> Result<Self> {
        Self::load_with_progress(checkpoint, device, options, &mut |_, _| {})
    }

    /// Loads like [`Decoder::load`], and tells `progress` the blocks done and their total.
    pub fn load_with_progress(
        checkpoint: &Checkpoint,
        device: &Device,
        options: &DecoderOptions,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let _span = tracing::debug_span!("load_decoder").entered();
        let config = Config::parse(checkpoint.config())?;
        let (quantization, norm_epsilon) = (options.quantization, config.norm_epsilon);
        let loader = Loader { checkpoint, device, quantization, norm_epsilon };

        let table = [config.vocabulary, config.hidden];
        // As in transformers, a stored head wins over a configuration that says it is tied.
        let tied = config.tied_head && !checkpoint.contains("lm_head.weight");
        let module = if tied { EMBEDDING } else { "lm_head" };
        let is_float = checkpoint.tensor(&format!("{module}.weight"))?.quantization.is_none();
        let format = (options.head == HeadFormat::Int8 && is_float)
            .then(|| Quantization::Int8(ConfigInt8::default()));
        let head = loader.weight(module, table, format)?;
        let embedding = if tied { head.clone() } else { loader.weight(EMBEDDING, table, None)? };
        let mut blocks = Vec::new();
        for index in 0..config.windows.len() {
            blocks.push(Block::load(&loader, &config, index)?);
            progress(blocks.len(), config.windows.len());
        }
        Ok(Self {
            host: Host::new(device, options.precision),
            embedding,
            angles: config.rope.angles(config.heads.dim),
            blocks,
            norm: loader.norm("model.norm", config.hidden)?,
            head: Linear::new(head, None)?,
            config,
        })
    }

    /// The most tokens that one sequence can hold.
    pub fn context_length(&self) -> usize {
        self.config.context_length
    }

    /// The number of logits per token.
    pub fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    fn check_vocabulary(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary();
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Error::UnknownToken { token, vocabulary }),
            None => Ok(()),
        }
    }

    /// The hidden state with which `tokens` enter the first block, kept in `output`.
    fn embed<'a>(&self, tokens: &[u32], output: &'a mut Buffer) -> Result<&'a mut [f32]> {
        let hidden = output.first(tokens.len() * self.config.hidden);
        self.embedding.rows(tokens, hidden)?;
        Ok(hidden)
    }

    /// The angles of `len` positions from `start` on, kept in `output`.
    fn rotations<'a>(&self, start: usize, len: usize, output: &'a mut Buffer) -> &'a [f32] {
        let dim = self.config.heads.dim;
        let angles = output.first(len * dim);
        self.host.for_each_row(angles, dim, |index, row| self.angles.write(start + index, row));
        angles
    }

    /// The logits of the last block's `hidden` rows, kept in `output`.
    fn logits<'a>(
        &self,
        hidden: &[f32],
        normed: &mut Buffer,
        output: &'a mut Buffer,
    ) -> Result<&'a mut [f32]> {
        let Self { config, host, norm, head, .. } = self;
        let logits = output.first(hidden.len() / config.hidden * config.vocabulary);
        head.forward_into(norm.forward(host, hidden, normed), logits, host.precision)?;
        if vector::all_finite(host.arch, logits) { Ok(logits) } else { Err(Error::NotFinite) }
    }
}
