//! The timing of calls, by the device's own clock.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bnb::{Backend, DType, Device, DeviceId};
use bnb_core::{Buffer, Queue, Stream};

use super::cases::{Case, Problem};
use super::operands::{self, Content, Operand};

const SAMPLES: usize = 5;
const SAMPLE_TIME: Duration = Duration::from_millis(20);
/// Bounds the allocations for tiny operands.
const MAX_SETS: usize = 256;

pub struct Measured {
    pub seconds: f64,
    pub bytes: usize,
    pub cycled_bytes: usize,
}

/// Times a case on each of several copies of its operands in turn, which together fill `memory`.
pub fn case(queue: &mut Queue, case: &Case, problem: Problem, memory: usize) -> Result<Measured> {
    let mut measure = || -> bnb::Result<_> {
        let operands = (case.operands)(problem);
        let held: usize = operands.iter().map(Operand::bytes).sum();
        let count = memory.div_ceil(held).min(MAX_SETS);
        let mut sets = vec![operands::create(queue, &operands)?];
        while sets.len() < count {
            sets.push(operands::duplicate(queue, &sets[sets.len() - 1])?);
        }
        let (backend, mut calls) = (queue.backend().clone(), 0);
        let seconds = seconds_per_call(&*backend, &mut || {
            calls += 1;
            (case.run)(queue, problem, &mut sets[(calls - 1) % count])
        })?;
        let bytes = operands.iter().map(Operand::traffic).sum();
        Ok(Measured { seconds, bytes, cycled_bytes: held * count })
    };
    measure().with_context(|| format!("cannot time {}", case.name))
}

/// The bytes read and written in a second by a copy from one half of `memory` to the other.
pub fn copy_bandwidth(device: &Device, memory: usize) -> Result<f64> {
    let (queue, len) = (Queue::new(device.backend().clone()), memory.div_ceil(2));
    let measure = || {
        let source = Operand::new(Content::Codes, len).create(&queue)?;
        let mut target = queue.allocate(DType::U8, len)?;
        seconds_per_call(&**device.backend(), &mut || match device.id() {
            DeviceId::CPU => copy_on_every_thread(device, &source, &mut target),
            _ => queue.copy(source.view(), target.view_mut()),
        })
    };
    Ok(2.0 * len as f64 / measure().context("cannot time a copy of --memory")?)
}

/// The host's kernels use every thread, so the copy that they stand beside must too.
fn copy_on_every_thread(device: &Device, source: &Buffer, target: &mut Buffer) -> bnb::Result<()> {
    let (source, target) = (source.view().as_slice::<u8>()?, target.view_mut().into_slice()?);
    let share = source.len().div_ceil(device.executor().threads());
    let parts = source.chunks(share).zip(target.chunks_mut(share));
    device.executor().for_each(parts, |(source, target)| target.copy_from_slice(source));
    Ok(())
}

/// The median over several runs of calls that follow each other with no wait between them.
fn seconds_per_call(
    backend: &dyn Backend,
    call: &mut dyn FnMut() -> bnb::Result<()>,
) -> bnb::Result<f64> {
    let mut time =
        |calls| backend.time(Stream::DEFAULT, &mut || (0..calls).try_for_each(|_| call()));
    // The first call allocates the workspace.
    time(1)?;
    let start = Instant::now();
    time(1)?;
    let calls = SAMPLE_TIME.div_duration_f64(start.elapsed()).clamp(1.0, 1000.0) as u32;
    let mut samples = (0..SAMPLES).map(|_| time(calls)).collect::<bnb::Result<Vec<_>>>()?;
    samples.sort();
    Ok(samples[SAMPLES / 2].as_secs_f64() / f64::from(calls))
}
