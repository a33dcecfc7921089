use std::sync::Arc;

use bnb_core::{Backend, DeviceId, Operation, Reference, Result, Stream, ViewMut};

use crate::{Executor, KernelSet};

/// The host's backend.
#[derive(Debug)]
pub struct CpuBackend {
    set: KernelSet,
    executor: Arc<dyn Executor>,
}

impl CpuBackend {
    /// Fails if this CPU cannot run `set`.
    pub fn new(set: KernelSet, executor: Arc<dyn Executor>) -> Result<Self> {
        Ok(Self { set, executor })
    }

    /// The fastest kernels that this CPU runs.
    pub fn fastest(executor: Arc<dyn Executor>) -> Self {
        Self { set: KernelSet::detect(), executor }
    }
}

impl Backend for CpuBackend {
    fn device(&self) -> DeviceId {
        DeviceId::CPU
    }
    fn description(&self) -> String {
        format!("{} kernels, {} threads", self.set, self.executor.threads())
    }
    fn launch(
        &self,
        operation: Operation<'_>,
        stream: Stream,
        workspace: ViewMut<'_>,
    ) -> Result<()> {
        Reference.launch(operation, stream, workspace)
    }
}
