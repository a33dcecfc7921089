//! Running cargo.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// A cargo command that runs at the repository's root.
pub fn command() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap_or(Path::new(".")));
    command
}

/// Runs `command`, and says `failure` unless it succeeds.
pub fn run(command: &mut Command, failure: &str) -> Result<()> {
    let status = command.status().context("cannot start cargo")?;
    ensure!(status.success(), "{failure}");
    Ok(())
}
