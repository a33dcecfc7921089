//! A process loads the driver once, so each configuration runs in a child of its own.

use std::ffi::OsString;
use std::process::Command;
use std::{env, thread};

const MARK: &str = "CUDA_STAND_IN_TEST";

/// Runs `body` with the stand-in and these settings, such as `DEVICES=61 SCHEDULE=reverse`.
pub fn under(settings: &str, body: impl FnOnce()) {
    with_library(bnb_cuda_stand_in::environment, settings, body);
}

/// Starts this test again, and there runs only the body that has these settings.
pub fn with_library(
    environment: impl FnOnce() -> Vec<(&'static str, OsString)>,
    settings: &str,
    body: impl FnOnce(),
) {
    if let Ok(chosen) = env::var(MARK) {
        if chosen == settings {
            body();
            println!("{MARK} finished");
        }
        return;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    child.envs(environment()).env(MARK, settings);
    for (name, value) in settings.split_whitespace().map(|pair| pair.split_once('=').unwrap()) {
        child.env(format!("CUDA_STAND_IN_{name}"), value);
    }
    let output = child.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{text}");
    assert!(output.status.success() && text.contains(&format!("{MARK} finished")), "{settings}");
}
