//! Opens a model with its tokenizer, for the commands that run one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use bnb::Device;
use bnb::adapter::Adapter;
use bnb::checkpoint::Checkpoint;
use bnb_candle::{Decoder, DecoderOptions, HeadFormat};

use crate::options::{LoadFlags, Shared};
use crate::progress;
use crate::tokenizer::Tokenizer;

/// Which model to run, and in what form.
#[derive(clap::Args)]
pub struct ModelArgs {
    /// A folder, or the name of a model on the Hugging Face Hub
    model: PathBuf,
    #[command(flatten)]
    format: LoadFlags,
    /// A LoRA adapter's folder, as `bnb finetune` or peft wrote it
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// How to hold the output head, and the embedding if it is tied to that
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "stored")]
    head: HeadName,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum HeadName {
    /// As in the checkpoint
    Stored,
    /// 8-bit integers: faster decoding for a slightly higher perplexity
    Int8,
}

pub struct LanguageModel {
    pub folder: PathBuf,
    pub device: Device,
    pub decoder: Decoder,
    pub tokenizer: Tokenizer,
}

impl ModelArgs {
    pub fn load(&self, shared: &Shared) -> Result<LanguageModel> {
        let device = shared.device()?;
        let adapter = self.adapter.as_ref().map(Adapter::load).transpose()?;
        let (checkpoint, quantization) = self.format.open(&self.model)?;
        let mut options = shared.decoder_options(quantization);
        options.head = match self.head {
            HeadName::Stored => HeadFormat::Stored,
            HeadName::Int8 => HeadFormat::Int8,
        };
        let mut model = LanguageModel::load(&self.model, &checkpoint, device, &options)?;
        if let Some((adapter, dir)) = adapter.zip(self.adapter.as_ref()) {
            let misfit = || format!("{} does not fit {}", dir.display(), self.model.display());
            model.decoder.set_adapter(&adapter).with_context(misfit)?;
        }
        Ok(model)
    }
}

impl LanguageModel {
    /// Messages call the model `name`.
    pub fn load(
        name: &Path,
        checkpoint: &Checkpoint,
        device: Device,
        options: &DecoderOptions,
    ) -> Result<Self> {
        let folder = checkpoint.dir().to_owned();
        let bar = progress::steps("Loading", 1);
        let mut report = |done, total| {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        };
        let decoder = Decoder::load_with_progress(checkpoint, &device, options, &mut report)
            .map_err(|error| match error {
                bnb_candle::Error::Checkpoint(error) => error.into(),
                error => anyhow!("{}: {error}", name.display()),
            })?;
        let tokenizer = Tokenizer::read(&folder.join("tokenizer.json"))?;
        Ok(Self { folder, device, decoder, tokenizer })
    }
}
