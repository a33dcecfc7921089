//! A contender in a process of its own, which answers each line of input with one line.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub struct Process {
    name: String,
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let name = command.get_program().display().to_string();
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot start {name}"))?;
        let answers = BufReader::new(child.stdout.take().context("there is no output pipe")?);
        Ok(Self { name, child, answers })
    }

    pub fn ask(&mut self, request: &str) -> Result<String> {
        let input = self.child.stdin.as_mut().context("there is no input pipe")?;
        let mut answer = String::new();
        let sent = input.write_all(format!("{request}\n").as_bytes()).is_ok();
        ensure!(sent && self.answers.read_line(&mut answer)? > 0, "{} stopped", self.name);
        Ok(answer)
    }

    /// Makes a request whose answer is in nanoseconds.
    pub fn time(&mut self, request: &str) -> Result<Duration> {
        let answer = self.ask(request)?;
        let nanoseconds = answer.trim().parse();
        let said = || format!("{} said {answer:?}", self.name);
        Ok(Duration::from_nanos(nanoseconds.with_context(said)?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Waiting closes the child's input, which ends its loop.
        let _ = self.child.wait();
    }
}
