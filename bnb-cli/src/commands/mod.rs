//! One module per command, each with its `Args` and a `run` function.

mod doctor;
mod eval;
mod generate;

use anyhow::Result;

use crate::options::Shared;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Stream a model's answer to a prompt
    Generate(generate::Args),
    /// Measure a model's perplexity on a text
    Eval(eval::Args),
    /// List the backends and devices, and say why any is unusable
    Doctor(doctor::Args),
}

impl Command {
    pub fn run(self, shared: &Shared) -> Result<()> {
        match self {
            Self::Generate(args) => generate::run(args, shared),
            Self::Eval(args) => eval::run(args, shared),
            Self::Doctor(args) => doctor::run(args, shared),
        }
    }
}
