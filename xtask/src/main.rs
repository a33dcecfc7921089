//! Project tasks, run as `cargo xtask TASK`.

mod bench;
mod cargo;
mod golden;
mod install;
mod kernels;
mod process;
mod vendor;

use anyhow::Result;
use clap::Parser;

/// Builds, checks and benchmarks of the bnb-rs workspace
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the tools that the other tasks need, at pinned versions
    Tools(vendor::Filter),
    /// Rebuild the files that are generated from the GPU kernel source
    Kernels(kernels::Options),
    /// Compile the GPU kernels with the vendors' own compilers
    Compilers(vendor::Filter),
    /// Check the exact operations against their golden snapshots
    Golden(golden::Options),
    /// Time the kernels beside ggml, the original and the memory bandwidth
    Bench(bench::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Tools(filter) => filter.equipped().map(drop),
        Task::Kernels(options) => kernels::run(&options),
        Task::Compilers(filter) => kernels::compilers(&filter),
        Task::Golden(options) => golden::run(&options),
        Task::Bench(options) => bench::run(&options),
    }
}
