//! A backend whose memory the host may only copy, as a GPU's is.

use std::sync::{Arc, Mutex};

use bnb::{Backend, DType, Device, DeviceId, Result};
use bnb_core::ops::{Op, State};
use bnb_core::{Buffer, Memory, Operation, Reference, Stream, View, ViewMut};

pub fn device() -> Device {
    Device::from_backend(Arc::new(Remote::default()))
}

#[derive(Debug, Default)]
pub struct Remote(Mutex<Vec<Call>>);

#[derive(Debug, PartialEq)]
pub enum Call {
    Allocate,
    /// With the number of elements.
    Prefetch(usize),
    Launch,
}

impl Remote {
    /// What it was asked to do since the last time.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    fn record(&self, call: Call) {
        self.0.lock().unwrap().push(call);
    }

    fn buffer(&self, dtype: DType, len: usize, is_paged: bool) -> Result<Buffer> {
        self.record(Call::Allocate);
        Buffer::new(dtype, len, |bytes| {
            let mut memory = Buffer::host(DType::U8, bytes)?;
            // A device does not clear what it allocates.
            memory.view_mut().into_slice::<u8>()?.fill(0x7f);
            Ok(RemoteMemory(memory, is_paged))
        })
    }
}

struct RemoteMemory(Buffer, bool);

// SAFETY: the buffer owns these bytes, and nothing else uses it.
unsafe impl Memory for RemoteMemory {
    fn as_ptr(&self) -> *mut u8 {
        self.0.view().as_ptr().cast_mut()
    }
    fn byte_len(&self) -> usize {
        self.0.len()
    }
    fn device(&self) -> DeviceId {
        Remote::default().device()
    }
    fn is_paged(&self) -> bool {
        self.1
    }
}

fn writable(view: ViewMut<'_>) -> ViewMut<'_> {
    let (ptr, len, dtype) = (view.as_ptr().cast_mut(), view.len(), view.dtype());
    // SAFETY: all memory here is really the host's, and the borrow passes to the new view.
    unsafe { ViewMut::from_raw_parts(ptr, len, dtype, DeviceId::CPU) }.unwrap()
}

fn readable(view: View<'_>) -> View<'_> {
    let (ptr, len, dtype) = (view.as_ptr().cast_mut(), view.len(), view.dtype());
    // SAFETY: as in `writable`, and nothing is written.
    unsafe { ViewMut::from_raw_parts(ptr, len, dtype, DeviceId::CPU) }.unwrap().into_view()
}

impl Backend for Remote {
    fn device(&self) -> DeviceId {
        "cuda:0".parse().unwrap()
    }

    fn description(&self) -> String {
        "the reference, behind copies".to_owned()
    }

    fn allocate(&self, dtype: DType, len: usize) -> Result<Buffer> {
        self.buffer(dtype, len, false)
    }

    fn allocate_paged(&self, dtype: DType, len: usize) -> Result<Buffer> {
        self.buffer(dtype, len, true)
    }

    fn prefetch(&self, buffer: &Buffer, _: Stream) -> Result<()> {
        self.record(Call::Prefetch(buffer.len()));
        Ok(())
    }

    fn copy(&self, source: View<'_>, target: ViewMut<'_>, stream: Stream) -> Result<()> {
        Reference.copy(readable(source), writable(target), stream)
    }

    fn launch(
        &self,
        operation: Operation<'_>,
        stream: Stream,
        workspace: ViewMut<'_>,
    ) -> Result<()> {
        self.record(Call::Launch);
        let Op::OptimizerStep(op) = operation.into_op() else { panic!("only steps are expected") };
        let states = op.states.into_iter().flatten().map(|state| match state {
            State::Full(values) => State::Full(writable(values)),
            State::Blockwise { codes, absmax, map } => State::Blockwise {
                codes: writable(codes),
                absmax: writable(absmax),
                map: readable(map),
            },
            other => panic!("{other:?}"),
        });
        let (values, gradient) = (writable(op.parameter), readable(op.gradient));
        let norm = op.update_norm.map(writable);
        let step =
            Operation::optimizer_step(op.update, values, gradient, states, norm, op.rounding)?;
        Reference.launch(step, stream, writable(workspace))
    }
}
