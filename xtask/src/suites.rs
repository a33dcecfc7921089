//! `cargo xtask test`.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::vendor::FilterWithArm;
use crate::{arm, cargo, kernels, process, table};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    filter: FilterWithArm,
    /// Leave out `cargo test --workspace`, as naming a vendor does
    #[arg(long)]
    no_workspace: bool,
    /// Also run the tests that take minutes under qemu
    #[arg(long)]
    slow: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let vendors = options.filter.equipped()?;
    let mut rows = Vec::new();
    let mut failures = 0;
    let mut suite = |name: String, run: &dyn Fn() -> Result<()>| {
        eprintln!("==> {name}");
        let start = Instant::now();
        let outcome = run().map_or_else(
            |error| {
                eprintln!("{error:#}");
                failures += 1;
                "FAILED"
            },
            |()| "ok",
        );
        rows.push(vec![name, outcome.into(), format!("{} s", start.elapsed().as_secs())]);
    };

    if options.filter.is_everything() && !options.no_workspace {
        suite("workspace tests".into(), &workspace);
    }
    if options.filter.covers_arm() {
        suite("arm: clippy".into(), &arm::lint);
        suite("arm: tests".into(), &|| arm::test(options.slow));
    }
    for vendor in vendors {
        let name = vendor.name();
        suite(format!("{name}: generated files"), &|| kernels::check(vendor));
        suite(format!("{name}: compilers"), &|| vendor.check_compilers());
        suite(format!("{name}: tests"), &|| vendor.test());
    }
    print!("{}", table::render(&rows));
    ensure!(failures == 0, "{failures} of {} suites failed", rows.len());
    Ok(())
}

fn workspace() -> Result<()> {
    let mut test = cargo::command();
    process::run(test.args(["test", "--workspace", "--no-fail-fast"]), "some tests failed")
}
