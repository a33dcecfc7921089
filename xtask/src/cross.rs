//! Building for other platforms, with the oldest Rust that the project supports.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::{cargo, install, process};

pub const LINUX_ARM: &str = "aarch64-unknown-linux-gnu";
pub const MACOS_ARM: &str = "aarch64-apple-darwin";
pub const WINDOWS: &str = "x86_64-pc-windows-msvc";
pub const LINUX_X86: &str = "x86_64-unknown-linux-gnu";

/// The workspace's `rust-version`, so that these builds test it.
const RUST: &str = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");

const LINUX_ARM_LINKER: &str = "aarch64-linux-gnu-gcc";

/// Installs Rust with the standard library of every target above, and returns its `bin` folder.
pub fn toolchain() -> Result<PathBuf> {
    let libraries = [LINUX_X86, LINUX_ARM, MACOS_ARM, WINDOWS];
    let libraries = libraries.map(|target| format!("rust-std-{target}={RUST}"));
    let rust = format!("rust={RUST}");
    // Its other dependencies are a C compiler, and the system's serves.
    let mut packages = vec!["--no-deps", &rust];
    packages.extend(libraries.iter().map(String::as_str));
    Ok(install::conda("rust", &packages)?.join("bin"))
}

/// Cargo's target directory for this toolchain, whose files the usual one would rebuild.
pub fn target_dir() -> PathBuf {
    process::root().join("target/cross")
}

/// `cargo SUBCOMMAND` on that toolchain, for `target`. Only the Linux targets can be linked.
pub fn cargo(target: &str, subcommand: &str) -> Result<Command> {
    let bin = toolchain()?;
    // Cargo might find rustup's clippy before its own.
    let program = if subcommand == "clippy" { "cargo-clippy" } else { "cargo" };
    let mut command = cargo::command_of(bin.join(program));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::iter::once(bin.clone()).chain(std::env::split_paths(&path));
    command.env("PATH", std::env::join_paths(path)?).env("CARGO_TARGET_DIR", target_dir());
    for tool in ["cargo", "rustc", "rustdoc"] {
        command.env(tool.to_uppercase(), bin.join(tool));
    }
    if target == LINUX_ARM {
        install::debian(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
        command.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINUX_ARM_LINKER);
    }
    command.args([subcommand, "--target", target]);
    Ok(command)
}

/// The words that, before a [`LINUX_ARM`] program, run it on qemu's model of `cpu`.
pub fn emulator(cpu: &str) -> Result<[&str; 5]> {
    install::debian(&["qemu-user", "libc6-dev-arm64-cross"])?;
    Ok(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu])
}

/// A command that runs a [`LINUX_ARM`] program on qemu's model of `cpu`, such as `cortex-a53`.
pub fn emulate(cpu: &str, program: impl AsRef<OsStr>) -> Result<Command> {
    let [qemu, options @ ..] = emulator(cpu)?;
    let mut command = process::command(qemu);
    command.args(options).arg(program);
    Ok(command)
}
