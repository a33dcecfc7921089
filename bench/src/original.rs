//! The original bitsandbytes or PyTorch as a peer, in a Python process that times one call on request.

use std::process::Command;

use anyhow::{Context, Result};

use crate::Options;
use crate::measure::Contender;
use crate::process::Process;

pub const BITSANDBYTES: &str = "bitsandbytes";
pub const PYTORCH: &str = "torch fused";

/// The peer `name` running `case` of `original.py`, which is given `rows` if it is a product.
pub fn contender(
    options: &Options,
    name: &str,
    case: &str,
    (n, k): (usize, usize),
    rows: Option<usize>,
) -> Result<Contender> {
    let Some(python) = &options.python else {
        return Ok(Contender::skipped(name, "needs --python"));
    };
    let mut process = Process::start(
        Command::new(python)
            .args(["-c", include_str!("../original.py"), case])
            .args([n, k, options.threads.get()].map(|number| number.to_string()))
            .args(rows.map(|rows| rows.to_string())),
    )?;
    // Waits until Python has loaded, so that it does not run beside another contender.
    let facts = process.ask("describe").context("--python needs torch and bitsandbytes")?;
    let facts: serde_json::Value = serde_json::from_str(&facts)?;
    Ok(Contender {
        error: facts["error"].as_f64(),
        weight_bytes: facts["weight_bytes"].as_u64().map(|bytes| bytes as usize),
        ..Contender::new(name, move || process.time("time"))
    })
}
