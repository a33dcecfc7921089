//! Project tasks, run as `cargo xtask TASK`.

mod bench;
mod cargo;
mod golden;

use anyhow::Result;
use clap::Parser;

/// Builds, checks and benchmarks of the bnb-rs workspace
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check the exact operations against their golden snapshots
    Golden(golden::Options),
    /// Time the kernels beside ggml, the original and the memory bandwidth
    Bench(bench::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Golden(options) => golden::run(&options),
        Task::Bench(options) => bench::run(&options),
    }
}
