//! `bnb doctor`: what this build can compute on, and whether it computes correctly.

use anyhow::{Result, bail, ensure};
use bnb::{BackendStatus, DeviceId};
use bnb_conformance::Outcome;
use serde::Serialize;

use crate::options::Shared;
use crate::{output, progress};

#[derive(clap::Args)]
pub struct Args {
    /// Run the conformance cases on each device, or only on the one that --device names
    #[arg(long)]
    self_test: bool,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    /// The device that the other commands would use, or why they would fail.
    #[serde(flatten)]
    choice: Choice,
    backends: Vec<Backend>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Choice {
    Device(String),
    DeviceError(String),
}

#[derive(Serialize)]
struct Backend {
    name: &'static str,
    compiled: bool,
    usable: bool,
    /// Why it is unusable.
    reason: Option<String>,
    devices: Vec<Device>,
}

#[derive(Serialize)]
struct Device {
    name: String,
    description: String,
    /// Why it cannot be opened.
    error: Option<String>,
    self_test: Option<SelfTest>,
}

#[derive(Default, Serialize)]
struct SelfTest {
    passed: usize,
    failed: usize,
    skipped: usize,
    failures: Vec<String>,
}

pub fn run(args: Args, shared: &Shared) -> Result<()> {
    let chosen = shared.device();
    let chosen_id = chosen.as_ref().ok().map(bnb::Device::id);
    let is_tested = |id| args.self_test && (!shared.names_a_device() || chosen_id == Some(id));
    let open = |id: DeviceId| match &chosen {
        Ok(device) if device.id() == id => Ok(device.clone()),
        _ => shared.open(Some(&id.to_string())),
    };
    let backends = bnb::backends().into_iter().map(|status| examine(status, open, is_tested));
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        choice: match &chosen {
            Ok(device) => Choice::Device(device.description()),
            Err(error) => Choice::DeviceError(output::describe(error)),
        },
        backends: backends.collect(),
    };
    let printed = if shared.json { output::json(&report) } else { print(&report) };

    // The verdict decides the exit status even if nobody reads the report.
    chosen?;
    let devices = || report.backends.iter().flat_map(|backend| &backend.devices);
    let failed: usize =
        devices().flat_map(|device| &device.self_test).map(|test| test.failed).sum();
    ensure!(failed == 0, "{failed} cases of the self-test failed");
    let tests_all = args.self_test && !shared.names_a_device();
    if let Some(refused) = devices().find(|device| tests_all && device.error.is_some()) {
        bail!("{} could not be tested", refused.name);
    }
    printed
}

fn examine(
    status: BackendStatus,
    open: impl Fn(DeviceId) -> Result<bnb::Device>,
    is_tested: impl Fn(DeviceId) -> bool,
) -> Backend {
    let examine_device = |(id, listed): &(DeviceId, String)| {
        // Only opening a GPU runs its start-up check, and shows which kernels it gets.
        let opened = open(*id);
        let device = opened.as_ref().ok();
        Device {
            name: id.to_string(),
            description: device.map_or(listed.clone(), |device| device.backend().description()),
            error: opened.as_ref().err().map(reason),
            self_test: device.filter(|_| is_tested(*id)).map(self_test),
        }
    };
    let devices: Vec<_> = status.devices.iter().flatten().map(examine_device).collect();
    let usable = devices.iter().any(|device| device.error.is_none());
    let reason = match status.devices {
        Err(error) => Some(reason(&error.into())),
        Ok(_) => (!usable).then(|| "none of its devices can be opened".to_owned()),
    };
    Backend { name: status.kind.name(), compiled: status.compiled, usable, reason, devices }
}

/// An error without the device's name, which stands beside it.
fn reason(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(bnb::Error::Unavailable { reason, .. }) => reason.clone(),
        _ => output::describe(error),
    }
}

fn self_test(device: &bnb::Device) -> SelfTest {
    let cases = bnb_conformance::cases();
    let bar = progress::steps(&format!("Testing {}", device.id()), cases.len() as u64);
    let mut test = SelfTest::default();
    for result in bar.wrap_iter(cases.iter()).map(|case| case.run(device.backend())) {
        match result.outcome {
            Outcome::Passed => test.passed += 1,
            Outcome::Unsupported => test.skipped += 1,
            Outcome::Failed(reason) => {
                test.failed += 1;
                test.failures.push(format!("{} ({}): {reason}", result.operation, result.name));
            }
        }
    }
    test
}

fn print(report: &Report) -> Result<()> {
    output::line(format_args!("bnb {}", report.version))?;
    for backend in &report.backends {
        if let Some(reason) = &backend.reason {
            output::line(format_args!("{:<7} unusable: {reason}", backend.name))?;
        }
        for device in &backend.devices {
            output::line(format_args!("{:<7} {}", device.name, device.description))?;
            if let Some(error) = &device.error {
                output::line(format_args!("{:<7} unusable: {error}", ""))?;
            }
            if let Some(SelfTest { passed, failed, skipped, failures }) = &device.self_test {
                let counts =
                    format!("self-test: {passed} passed, {failed} failed, {skipped} skipped");
                for line in failures.iter().chain([&counts]) {
                    output::line(format_args!("{:<7} {line}", ""))?;
                }
            }
        }
    }
    match &report.choice {
        Choice::Device(device) => output::line(format_args!("Commands run on {device}")),
        Choice::DeviceError(_) => Ok(()),
    }
}
