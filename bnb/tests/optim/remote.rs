//! A backend whose memory the host may only copy, as a GPU's is.

use std::sync::Arc;

use bnb::{Backend, DType, Device, DeviceId, Result};
use bnb_core::ops::{Op, State};
use bnb_core::{Buffer, Memory, Operation, Reference, Stream, View, ViewMut};

pub fn device() -> Device {
    Device::from_backend(Arc::new(Remote))
}

#[derive(Debug)]
struct Remote;

struct RemoteMemory(Buffer);

// SAFETY: the buffer owns these bytes, and nothing else uses it.
unsafe impl Memory for RemoteMemory {
    fn as_ptr(&self) -> *mut u8 {
        self.0.view().as_ptr().cast_mut()
    }
    fn byte_len(&self) -> usize {
        self.0.len()
    }
    fn device(&self) -> DeviceId {
        Remote.device()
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
        Buffer::new(dtype, len, |bytes| {
            let mut memory = Buffer::host(DType::U8, bytes)?;
            // A device does not clear what it allocates.
            memory.view_mut().into_slice::<u8>()?.fill(0x7f);
            Ok(RemoteMemory(memory))
        })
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
