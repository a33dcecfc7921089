//! Every kernel set against the reference, and against itself on other thread counts.

mod conformance;
mod large;
mod large_int8;
mod properties;

use std::io::Write;
use std::sync::Arc;

use bnb_conformance::kit::{Checked, Failure, Problem, Trial};
use bnb_core::Backend;
use bnb_cpu::{CpuBackend, KernelSet, ThreadPool};

const THREADS: [usize; 4] = [1, 2, 3, 7];

/// One kernel set on each of [`THREADS`].
type Backends = [Arc<dyn Backend>; THREADS.len()];

/// `None` if this CPU cannot run `set`, which is a failure if `BNB_EXPECT_KERNELS` names it.
fn backends(set: KernelSet) -> Option<Backends> {
    if !set.is_supported() {
        let expected = std::env::var("BNB_EXPECT_KERNELS").unwrap_or_default();
        let name = set.name();
        assert!(!expected.split(',').any(|item| item == name), "this CPU cannot run {name}");
        let thread = std::thread::current();
        let test = thread.name().unwrap_or("a test");
        // Not `eprintln!`, which the test harness would hide.
        let notice = format!("SKIPPED {test} for {name}: this CPU cannot run it\n");
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
        return None;
    }
    Some(THREADS.map(|threads| {
        Arc::new(CpuBackend::new(set, Arc::new(ThreadPool::new(threads))).unwrap()) as _
    }))
}

fn all_backends() -> Vec<Backends> {
    KernelSet::ALL.iter().copied().filter_map(backends).collect()
}

/// Checks that each kernel set solves `problem`, with the same bits on every thread count.
fn verify(sets: &[Backends], problem: &impl Problem, misaligned: bool) -> Checked {
    for backends in sets {
        let mut one_thread = None;
        for backend in backends {
            let mut trial = Trial::new(backend.clone(), 0);
            trial.misaligned = misaligned;
            let blame = |reason| Failure::Wrong(format!("{}: {reason}", backend.description()));
            let outputs = match one_thread {
                None => trial.verify(problem),
                Some(_) => trial.execute(problem),
            };
            outputs.map_err(|failure| blame(format!("{failure:?}")))?;
            if *one_thread.get_or_insert(trial.digest()) != trial.digest() {
                return Err(blame("the bits differ from those of one thread".into()));
            }
        }
    }
    Ok(())
}
