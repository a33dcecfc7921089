//! The original bitsandbytes or PyTorch as a peer, in a Python process that times one call on request.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::Options;
use crate::measure::{Contender, Timed};

pub const BITSANDBYTES: &str = "bitsandbytes";
pub const PYTORCH: &str = "torch fused";

/// The peer `name` running `case` of `original.py`, which is given `rows` if it is a product.
pub fn contender(
    options: &Options,
    name: &str,
    case: &str,
    rows: Option<usize>,
) -> Result<Contender> {
    let Some(python) = &options.python else {
        return Ok(Contender::skipped(name, "needs --python"));
    };
    let (n, k) = options.shape();
    let mut child = Command::new(python)
        .args(["-c", include_str!("../original.py"), case])
        .args([n, k, options.threads.get()].map(|number| number.to_string()))
        .args(rows.map(|rows| rows.to_string()))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot start {}", python.display()))?;
    let answers = BufReader::new(child.stdout.take().context("Python has no output pipe")?);
    let mut original = Original { child, answers };
    // Waits until Python has loaded, so that it does not run beside another contender.
    original.pass()?;
    Ok(Contender::new(name, original))
}

struct Original {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Timed for Original {
    fn pass(&mut self) -> Result<Duration> {
        writeln!(self.child.stdin.as_mut().context("Python has no input pipe")?)?;
        let mut answer = String::new();
        if self.answers.read_line(&mut answer)? == 0 {
            bail!("Python stopped; --python needs an environment with torch and bitsandbytes");
        }
        let nanoseconds = answer.trim().parse();
        Ok(Duration::from_nanos(nanoseconds.with_context(|| format!("Python said {answer:?}"))?))
    }
}

impl Drop for Original {
    fn drop(&mut self) {
        // Waiting closes the child's input, which ends its loop.
        let _ = self.child.wait();
    }
}
