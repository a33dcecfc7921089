//! The backends, opened at first use, and each thread's queues on them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use bnb_core::{Backend, DeviceId, DeviceKind, Queue, Result, Stream};
use bnb_cpu::{CpuBackend, KernelSet};
use pyo3::prelude::*;

use crate::openmp;

/// PyTorch's current stream on a GPU.
pub fn current_stream(py: Python<'_>, device: DeviceId) -> PyResult<Stream> {
    if device == DeviceId::CPU {
        return Ok(Stream::DEFAULT);
    }
    let stream = py.import("torch.cuda")?.call_method1("current_stream", (device.index,))?;
    let handle = stream.getattr("cuda_stream")?.extract()?;
    // SAFETY: PyTorch gave it for this device, and never destroys the streams of its pool.
    Ok(unsafe { Stream::from_raw(handle) })
}

fn backend(device: DeviceId) -> Result<Arc<dyn Backend>> {
    type Open = Mutex<HashMap<DeviceId, Arc<dyn Backend>>>;
    static OPEN: LazyLock<Open> = LazyLock::new(Open::default);
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(Arc::clone(match open.entry(device) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(match device.kind {
            DeviceKind::Cuda => Arc::new(bnb_cuda::open(device.index)?),
            DeviceKind::Rocm => Arc::new(bnb_rocm::open(device.index)?),
            _ => Arc::new(CpuBackend::new(KernelSet::from_env()?, openmp::executor())?),
        }),
    }))
}

/// A workspace serves one stream, so each stream has a queue of its own.
pub fn with_queue(
    device: DeviceId,
    stream: Stream,
    work: impl FnOnce(&mut Queue) -> Result<()>,
) -> Result<()> {
    thread_local! {
        static QUEUES: RefCell<HashMap<(DeviceId, usize), Queue>> = RefCell::default();
    }
    QUEUES.with_borrow_mut(|queues| {
        work(match queues.entry((device, stream.as_raw())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Queue::on_stream(backend(device)?, stream)),
        })
    })
}

/// Each backend's name, and its devices or why it has none.
#[pyfunction]
pub fn backends() -> Vec<(&'static str, String)> {
    let gpus =
        [("cuda", bnb_cuda::devices()), ("rocm", bnb_rocm::devices()), ("xpu", bnb_xpu::devices())];
    let gpus = gpus.map(|(name, found)| {
        (
            name,
            found.map(|gpus| {
                gpus.into_iter().map(|gpu| gpu.description).collect::<Vec<_>>().join("; ")
            }),
        )
    });
    let all =
        [("cpu", backend(DeviceId::CPU).map(|cpu| cpu.description()))].into_iter().chain(gpus);
    all.map(|(name, found)| (name, found.unwrap_or_else(|error| error.to_string()))).collect()
}
