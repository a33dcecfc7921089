//! `cargo xtask build-all`.

use anyhow::{Result, ensure};

use crate::vendor::Filter;
use crate::{cargo, process, table};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    filter: Filter,
    /// Build with the release profile, for the sizes that users get
    #[arg(long)]
    release: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let profile = if options.release { "release" } else { "dev" };
    let mut rows = vec![["Backends", "Library", "Program"].map(String::from).to_vec()];
    let mut failures = 0;
    for backends in combinations(&options.filter) {
        let title = if backends.is_empty() { "none".into() } else { backends.join(",") };
        eprintln!("==> Building with {title}");
        let cells = [library(&backends, profile), program(&backends, profile)].map(|cell| {
            cell.unwrap_or_else(|error| {
                eprintln!("{error:#}");
                failures += 1;
                "FAILED".into()
            })
        });
        rows.push([title].into_iter().chain(cells).collect());
    }
    println!("{}", table::render(&rows));
    println!("Built with the {profile} profile. The program always has the cpu backend.");
    ensure!(failures == 0, "{failures} builds failed");
    Ok(())
}

/// None, each alone, then all together.
fn combinations(filter: &Filter) -> Vec<Vec<&'static str>> {
    let mut backends: Vec<_> = filter.vendors().iter().map(|vendor| vendor.name()).collect();
    let mut combinations = Vec::new();
    if filter.is_everything() {
        backends.insert(0, "cpu");
        combinations.push(Vec::new());
    }
    combinations.extend(backends.iter().map(|&backend| vec![backend]));
    if backends.len() > 1 {
        combinations.push(backends);
    }
    combinations
}

fn library(backends: &[&str], profile: &str) -> Result<String> {
    let features = backends.join(",");
    let package = ["--package", "bnb", "--no-default-features"];
    cargo::build(
        &[&package[..], &["--features", &features, "--profile", profile]].concat(),
        "bnb",
    )?;
    Ok("ok".into())
}

/// Builds the program, checks that it starts whatever drivers there are, and gives its size.
fn program(backends: &[&str], profile: &str) -> Result<String> {
    if backends.is_empty() {
        return Ok("-".into());
    }
    let vendors: Vec<_> = backends.iter().copied().filter(|&backend| backend != "cpu").collect();
    let features = vendors.join(",");
    let arguments = ["--package", "bnb-cli", "--features", &features, "--profile", profile];
    let program = cargo::build(&arguments, "bnb")?;
    // Cargo puts its output folders on this path, and a stand-in driver may be in them.
    let mut doctor = process::command(&program);
    process::output(doctor.arg("doctor").env_remove("LD_LIBRARY_PATH"), "`bnb doctor` failed")?;
    Ok(format!("{:.1} MB", program.metadata()?.len() as f64 / 1e6))
}
