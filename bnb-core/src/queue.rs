use std::sync::Arc;

use crate::{Backend, Buffer, DType, Element, Error, Operation, Result, Stream, View, ViewMut};

/// A backend with a stream and a workspace that grows to suit the operations run on it.
#[derive(Debug)]
pub struct Queue {
    backend: Arc<dyn Backend>,
    stream: Stream,
    workspace: Option<Buffer>,
    /// A stack, so that nested borrowers each find their own again.
    intermediates: Vec<Buffer>,
}

impl Queue {
    /// A queue on the backend's default stream.
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self::on_stream(backend, Stream::DEFAULT)
    }

    /// A queue on the caller's stream.
    pub fn on_stream(backend: Arc<dyn Backend>, stream: Stream) -> Self {
        Self { backend, stream, workspace: None, intermediates: Vec::new() }
    }

    /// The backend that does the work.
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// Starts an operation. Its results are ready for whatever this queue does next.
    pub fn run(&mut self, operation: Operation<'_>) -> Result<()> {
        let device = self.backend.device();
        let _span = tracing::trace_span!("operation", name = operation.name(), %device).entered();
        device.require(operation.name(), operation.device())?;
        let bytes = self.backend.workspace_bytes(&operation);
        let workspace = at_least(&*self.backend, self.workspace.take(), bytes)?;
        self.backend.launch(operation, self.stream, self.workspace.insert(workspace).view_mut())
    }

    /// Lends `work` memory for what one operation passes to the next.
    pub(crate) fn with_intermediate(
        &mut self,
        bytes: usize,
        work: impl FnOnce(&mut Self, ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut memory = at_least(&*self.backend, self.intermediates.pop(), bytes)?;
        let result = work(self, memory.view_mut().slice(0..bytes)?);
        self.intermediates.push(memory);
        result
    }

    /// `len` elements with unspecified values on the device.
    pub fn allocate(&self, dtype: DType, len: usize) -> Result<Buffer> {
        self.backend.allocate(dtype, len)
    }

    /// Copies between views of one type and length, each on the host or on the device.
    pub fn copy(&self, source: View<'_>, target: ViewMut<'_>) -> Result<()> {
        if source.dtype() != target.dtype() {
            let (expected, actual) = (source.dtype().name(), target.dtype());
            return Err(Error::DType { what: "copy", expected, actual });
        }
        if source.len() != target.len() {
            return Err(Error::Length {
                what: "copy",
                expected: source.len(),
                actual: target.len(),
            });
        }
        self.backend.copy(source, target, self.stream)
    }

    /// Copies host values into a new buffer on the device.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer> {
        let mut buffer = self.allocate(T::DTYPE, values.len())?;
        self.copy(View::new(values), buffer.view_mut())?;
        Ok(buffer)
    }

    /// Waits for earlier work and copies `source` to the host.
    pub fn download<T: Element>(&self, source: View<'_>) -> Result<Vec<T>> {
        let mut values = bytemuck::allocation::try_zeroed_vec(source.len()).map_err(|()| {
            Error::OutOfMemory { device: crate::DeviceId::CPU, bytes: source.byte_len() }
        })?;
        self.copy(source, ViewMut::new(&mut values))?;
        Ok(values)
    }

    /// Starts moving a paged buffer to the device, ahead of its use.
    pub fn prefetch(&self, buffer: &Buffer) -> Result<()> {
        self.backend.prefetch(buffer, self.stream)
    }

    /// Waits for everything that was started.
    pub fn synchronize(&self) -> Result<()> {
        self.backend.synchronize(self.stream)
    }
}

fn at_least(backend: &dyn Backend, kept: Option<Buffer>, bytes: usize) -> Result<Buffer> {
    kept.filter(|kept| kept.len() >= bytes).map_or_else(|| backend.allocate(DType::U8, bytes), Ok)
}
