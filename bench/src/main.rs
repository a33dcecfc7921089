//! Times the bnb-rs kernels beside their peers, interleaved in one run. Start it with
//! `cargo xtask bench`.

mod cases;
mod data;
mod ggml;
mod measure;
mod memory;
mod original;
mod ours;
mod report;
mod training;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bnb_cpu::KernelSet;
use clap::Parser;
use serde_json::json;

/// Time the kernels beside ggml, the original and the memory bandwidth
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Run the cases whose name contains one of these; end one with $ to match a name's end
    filters: Vec<String>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    /// Threads for us and for each peer
    #[arg(long, default_value_t = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN))]
    threads: NonZeroUsize,
    /// The weight's rows and columns [default: 4096 4096, and 49152 576 for the output head]
    #[arg(long, num_args = 2, value_names = ["N", "K"], action = clap::ArgAction::Set)]
    shape: Option<Vec<NonZeroUsize>>,
    /// The row counts of the matmuls
    #[arg(long, value_delimiter = ',', default_value = "1,16,256")]
    rows: Vec<NonZeroUsize>,
    /// Our kernel set [default: the best that this CPU runs]
    #[arg(long, value_parser = ours::kernel_set)]
    kernels: Option<KernelSet>,
    /// How many turns each contender gets; its best time counts
    #[arg(long, default_value = "7")]
    rounds: NonZeroUsize,
    /// A Python that has the original bitsandbytes, to time that too
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

impl Options {
    fn shape_or(&self, default: (usize, usize)) -> (usize, usize) {
        self.shape.as_ref().map_or(default, |shape| (shape[0].get(), shape[1].get()))
    }

    fn shape(&self) -> (usize, usize) {
        self.shape_or((4096, 4096))
    }

    fn selects(&self, name: &str) -> bool {
        let name = format!("{name}$");
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let mut cases = cases::list(&options);
    let all: Vec<_> = cases.iter().flat_map(|case| case.names.clone()).collect();
    cases.retain(|case| case.names.iter().any(|name| options.selects(name)));
    ensure!(!cases.is_empty(), "no case matches; there are {}", all.join(", "));

    let backend = ours::backend(&options)?;
    let (us, peer) = (backend.description(), ggml::start()?);
    eprintln!("{us}; {peer}; best of {} rounds", options.rounds);
    if !options.json {
        report::print_heading();
    }
    let setup = cases::Setup::new(&options, backend);
    let mut entries = Vec::new();
    for case in cases {
        let mut race = (case.prepare)(&setup)?;
        race.ours.retain(|ours| options.selects(&ours.name));
        race.run(options.rounds.get())?;
        entries.extend(report::entries(&race));
        if !options.json {
            report::print_rows(&race);
        }
    }
    if options.json {
        let threads = options.threads;
        println!("{}", json!({"backend": us, "ggml": peer, "threads": threads, "cases": entries}));
    }
    Ok(())
}
