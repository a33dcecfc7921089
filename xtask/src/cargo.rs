//! Running cargo.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process;

/// A cargo command that runs at the repository's root.
pub fn command() -> Command {
    command_of(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// The same, for the cargo at `program`.
pub fn command_of(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = process::command(program);
    // These describe xtask itself, and build scripts that watch them would run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// Runs `cargo build ARGUMENTS`, and returns the file of the program or library called `target`.
/// A library's name has underscores for hyphens, and a dynamic one is preferred.
pub fn build(arguments: &[&str], target: &str) -> Result<PathBuf> {
    build_with(command().arg("build"), arguments, target)
}

/// The same, with a `cargo build` that the caller has set up.
pub fn build_with(build: &mut Command, arguments: &[&str], target: &str) -> Result<PathBuf> {
    build.arg("--message-format=json-render-diagnostics").args(arguments);
    let output = build.stderr(Stdio::inherit()).output().context("cannot start cargo")?;
    ensure!(output.status.success(), "`cargo build {}` failed", arguments.join(" "));
    // A program may share its name with a library that it depends on.
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == target)
        .filter_map(|message| Some((message["executable"].is_null(), artifact(&message)?)))
        .min_by_key(|(is_library, _)| *is_library)
        .map(|(_, file)| file)
        .with_context(|| format!("`cargo build {}` made no {target}", arguments.join(" ")))
}

fn artifact(message: &Value) -> Option<PathBuf> {
    let files = || message["filenames"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let dynamic = || files().find(|file| file.ends_with(std::env::consts::DLL_SUFFIX));
    message["executable"].as_str().or_else(dynamic).or_else(|| files().next()).map(PathBuf::from)
}
