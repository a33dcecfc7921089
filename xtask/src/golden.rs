//! `cargo xtask golden`.

use anyhow::Result;

use crate::{cargo, process};

#[derive(clap::Args)]
pub struct Options {
    /// First rewrite the snapshots from the reference backend
    #[arg(long)]
    bless: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let (update, failure) = if options.bless {
        ("always", "the snapshots could not be rewritten")
    } else {
        ("no", "the snapshot test failed; if new results are intended, run it with --bless")
    };
    let mut reference = cargo::command();
    reference.args(["test", "--package", "bnb-conformance", "--lib", "golden::"]);
    process::run(reference.env("INSTA_UPDATE", update), failure)?;

    let mut cpu = cargo::command();
    cpu.args(["test", "--package", "bnb-cpu", "--test", "kernels", "conformance::"]);
    process::run(&mut cpu, "the CPU kernels do not pass the conformance cases")
}
