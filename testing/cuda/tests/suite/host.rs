//! What a program that uses the backend would do.

use std::ptr;
use std::sync::Arc;

use bnb_core::{Backend, BlockSize, Buffer, DType, Operation, QuantType, Queue, Stream, View};
use bnb_cuda::CudaDriver;
use bnb_gpu::GpuBackend;
use cudarc::driver::sys::{self, CUcontext};

pub fn unchecked(index: u32) -> Arc<dyn Backend> {
    Arc::new(GpuBackend::unchecked(Arc::new(CudaDriver::open(index).unwrap())).unwrap())
}

/// Makes a device's primary context current, as PyTorch does, and creates a stream there.
pub fn enter(device: i32) -> (CUcontext, Stream) {
    let (mut context, mut stream) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the pointers are to locals, and the stream is never destroyed.
    unsafe {
        sys::cuInit(0).result().unwrap();
        sys::cuDevicePrimaryCtxRetain(&mut context, device).result().unwrap();
        sys::cuCtxPushCurrent_v2(context).result().unwrap();
        sys::cuStreamCreate(&mut stream, 1).result().unwrap();
        (context, Stream::from_raw(stream as usize))
    }
}

pub fn current_context() -> CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuCtxGetCurrent(&mut context).result().unwrap() };
    context
}

/// Four blocks, whose largest values are [`ABSMAX`].
pub fn ramp() -> Vec<f32> {
    (1..=256).map(|value| value as f32).collect()
}

pub const ABSMAX: [f32; 4] = [64.0, 128.0, 192.0, 256.0];

/// Starts quantizing as many values as [`ramp`] has into the packed codes and the scales.
pub fn quantize(queue: &mut Queue, input: View<'_>) -> bnb_core::Result<[Buffer; 2]> {
    let (mut packed, mut absmax) =
        (queue.allocate(DType::U8, 128)?, queue.allocate(DType::F32, 4)?);
    let (codes, scales) = (packed.view_mut(), absmax.view_mut());
    queue.run(Operation::quantize_4bit(
        input,
        QuantType::Nf4,
        BlockSize::DEFAULT,
        codes,
        scales,
    )?)?;
    Ok([packed, absmax])
}

#[track_caller]
pub fn assert_says<T>(result: bnb_core::Result<T>, phrases: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
}
