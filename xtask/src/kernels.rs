//! `cargo xtask kernels` and `cargo xtask compilers`.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::process;
use crate::vendor::{Filter, Generated, Vendor};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    filter: Filter,
    /// Write nothing, and fail if a file is stale
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let step = if options.check { check } else { rebuild };
    options.filter.equipped()?.into_iter().try_for_each(step)
}

pub fn check(vendor: &dyn Vendor) -> Result<()> {
    let paths: Vec<String> = stale(vendor)?.into_iter().map(|file| file.path).collect();
    let (name, paths) = (vendor.name(), paths.join(", "));
    ensure!(paths.is_empty(), "stale: {paths}. Run `cargo xtask kernels {name}`");
    Ok(())
}

fn rebuild(vendor: &dyn Vendor) -> Result<()> {
    for Generated { path, contents } in stale(vendor)? {
        let (file, partial) = (process::root().join(&path), format!("{path}.partial"));
        let partial = process::root().join(partial);
        (file.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&partial, &contents))
            .and_then(|()| fs::rename(&partial, &file))
            .with_context(|| format!("cannot write {path}"))?;
        println!("wrote {path} ({} bytes)", contents.len());
    }
    Ok(())
}

fn stale(vendor: &dyn Vendor) -> Result<Vec<Generated>> {
    let mut files = vendor.generate()?;
    files.retain(|file| {
        !fs::read(process::root().join(&file.path)).is_ok_and(|found| found == file.contents)
    });
    Ok(files)
}

pub fn compilers(filter: &Filter) -> Result<()> {
    filter.equipped()?.into_iter().try_for_each(Vendor::check_compilers)
}
