//! Runs the conformance cases on one backend. A stand-in driver is chosen by the environment at
//! start-up, so each needs a process of its own.

mod warnings;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bnb_conformance::{Case, Outcome};
use bnb_core::{Backend, DeviceId, Reference};
use bnb_cpu::{CpuBackend, KernelSet, ThreadPool};
use clap::Parser;
use serde_json::json;

/// Runs the conformance cases on one backend
#[derive(Parser)]
struct Options {
    /// `reference`, a CPU kernel set such as `avx2`, or a GPU such as `cuda:0`
    #[arg(required_unless_present = "hosts")]
    device: Option<String>,
    /// Only the cases of this operation
    #[arg(long)]
    operation: Option<String>,
    /// Only the cases whose names contain this
    #[arg(long, value_name = "TEXT")]
    case: Option<String>,
    /// Name each case before it runs
    #[arg(long)]
    verbose: bool,
    /// Print one line of JSON, with each case's outcome
    #[arg(long)]
    json: bool,
    /// List the backends that need no driver
    #[arg(long, exclusive = true)]
    hosts: bool,
}

impl Options {
    fn selects(&self, case: &Case) -> bool {
        self.operation.as_ref().is_none_or(|operation| operation == case.operation())
            && self.case.as_ref().is_none_or(|text| case.name().contains(text))
    }
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let Some(device) = &options.device else {
        println!("reference");
        KernelSet::ALL.iter().for_each(|set| println!("{set}"));
        return Ok(ExitCode::SUCCESS);
    };
    let selected = selected(&options)?;
    warnings::listen()?;
    let Some(backend) = open(device)? else {
        let reason = "this CPU cannot run it";
        ensure!(options.json, "{device}: {reason}");
        let cases: Vec<_> =
            selected.iter().map(|case| entry(case.operation(), "skipped")).collect();
        println!("{}", json!({ "description": reason, "available": false, "cases": cases }));
        return Ok(ExitCode::SUCCESS);
    };
    // Otherwise broken matrix kernels would pass, by giving way to the plain ones.
    ensure!(!warnings::any(), "{device} warned while it opened: {}", backend.description());

    let report = bnb_conformance::run_selected(backend.clone(), |case| {
        let selected = options.selects(case);
        if selected && options.verbose {
            eprintln!("{case}");
        }
        selected
    });
    eprintln!("{report}");
    if options.json {
        let cases = report.cases.iter().map(|case| match case.outcome {
            Outcome::Passed => entry(case.operation, "passed"),
            Outcome::Failed(_) => entry(case.operation, "failed"),
            Outcome::Unsupported => entry(case.operation, "skipped"),
        });
        let (description, cases) = (backend.description(), cases.collect::<Vec<_>>());
        println!("{}", json!({ "description": description, "available": true, "cases": cases }));
    }
    Ok(if report.passed() == selected.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn entry(operation: &str, outcome: &str) -> serde_json::Value {
    json!({ "operation": operation, "outcome": outcome })
}

fn selected(options: &Options) -> Result<Vec<Case>> {
    let mut cases = bnb_conformance::cases();
    let mut operations: Vec<_> = cases.iter().map(Case::operation).collect();
    operations.sort_unstable();
    operations.dedup();
    cases.retain(|case| options.selects(case));
    ensure!(!cases.is_empty(), "no case matches. The operations are {}", operations.join(", "));
    Ok(cases)
}

/// `None` for a kernel set that this CPU cannot run.
fn open(device: &str) -> Result<Option<Arc<dyn Backend>>> {
    if device == "reference" {
        return Ok(Some(Arc::new(Reference)));
    }
    if let Ok(set) = device.parse::<KernelSet>() {
        if !set.is_supported() {
            return Ok(None);
        }
        return Ok(Some(Arc::new(CpuBackend::new(set, Arc::new(ThreadPool::new(0)))?)));
    }
    let id: DeviceId = device.parse()?;
    match id.kind.name() {
        #[cfg(feature = "cuda")]
        "cuda" => Ok(Some(Arc::new(bnb_cuda::open(id.index)?))),
        #[cfg(feature = "rocm")]
        "rocm" => Ok(Some(Arc::new(bnb_rocm::open(id.index)?))),
        #[cfg(feature = "xpu")]
        "xpu" => Ok(Some(Arc::new(bnb_xpu::open(id.index)?))),
        "cpu" => bail!("name one of the kernel sets that --hosts lists"),
        feature => bail!("build the runner with `--features {feature}`"),
    }
}
