//! Opens a model with its tokenizer, for the commands that run one.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use bnb::Device;
use bnb_candle::{Decoder, DecoderOptions};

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
        let (checkpoint, quantization) = self.format.open(&self.model)?;
        let folder = checkpoint.dir().to_owned();
        let mut options = DecoderOptions::default();
        options.precision = shared.precision();
        options.quantization = quantization;

        let bar = progress::steps("Loading", 1);
        let mut report = |done, total| {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        };
        let decoder = Decoder::load_with_progress(&checkpoint, &device, &options, &mut report)
            .map_err(|error| match error {
                bnb_candle::Error::Checkpoint(error) => error.into(),
                error => anyhow!("{}: {error}", self.model.display()),
            })?;
        let tokenizer = Tokenizer::read(&folder.join("tokenizer.json"))?;
        Ok(LanguageModel { folder, device, decoder, tokenizer })
    }
}
