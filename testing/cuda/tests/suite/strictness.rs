//! The stand-in can fail.

use std::sync::Arc;
use std::time::Duration;

use bnb_conformance::Outcome;
use bnb_core::{Backend, DType, Queue, Result, Stream, ViewMut};
use bnb_cuda::CudaDriver;
use bnb_gpu::{DeviceInfo, Driver, GpuBackend, Kernel, MemoryKind};
use cudarc::driver::sys::{self, CUresult};

use crate::child::under;
use crate::host::{assert_says, enter, quantize, unchecked};

/// Reads a download without waiting for its stream.
#[derive(Debug)]
struct Impatient(CudaDriver);

// SAFETY: it touches only the memory that it should, though too early.
unsafe impl Driver for Impatient {
    unsafe fn download(&self, source: u64, target: &mut [u8], stream: Stream) -> Result<()> {
        let (staging, stream) = (target.to_vec().leak(), stream.as_raw() as _);
        // SAFETY: the staging memory is never freed.
        unsafe {
            sys::cuMemcpyDtoHAsync_v2(staging.as_mut_ptr().cast(), source, target.len(), stream)
        }
        .result()
        .unwrap();
        target.copy_from_slice(staging);
        Ok(())
    }

    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<u64> {
        self.0.allocate(bytes, kind)
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.free(address) }
    }

    unsafe fn upload(&self, source: &[u8], target: u64, stream: Stream) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.upload(source, target, stream) }
    }

    unsafe fn copy(&self, source: u64, target: u64, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.copy(source, target, bytes, stream) }
    }

    unsafe fn prefetch(&self, address: u64, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.prefetch(address, bytes, stream) }
    }

    unsafe fn launch(&self, kernel: Kernel, blocks: u32, bytes: &[u8], on: Stream) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.launch(kernel, blocks, bytes, on) }
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.0.synchronize(stream)
    }

    fn time(&self, stream: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.0.time(stream, work)
    }
}

#[test]
fn a_missing_stream_wait_is_caught() {
    under("", || {
        enter(0);
        let cases = bnb_conformance::cases();
        let case = cases.iter().find(|case| case.operation() == "quantize_4bit").unwrap();
        assert_eq!(case.run(&unchecked(0)).outcome, Outcome::Passed);

        let driver = Arc::new(Impatient(CudaDriver::open(0).unwrap()));
        let backend: Arc<dyn Backend> = Arc::new(GpuBackend::unchecked(driver.clone()).unwrap());
        assert!(matches!(case.run(&backend).outcome, Outcome::Failed(_)));
        assert!(GpuBackend::open(driver).is_err());
    });
}

#[test]
fn fresh_memory_is_poisoned() {
    under("", || {
        let queue = Queue::new(unchecked(0));
        let fresh = queue.allocate(DType::F32, 9).unwrap();
        assert!(queue.download::<f32>(fresh.view()).unwrap().iter().all(|value| value.is_nan()));
    });
}

#[test]
fn a_read_past_an_allocation_fails_the_context() {
    under("", || {
        let mut queue = Queue::new(unchecked(0));
        let short = queue.allocate(DType::F32, 255).unwrap();
        let (address, device) = (short.view().as_ptr().cast_mut(), queue.backend().device());
        // SAFETY: the length is wrong, but the stand-in checks every access.
        let input = unsafe { ViewMut::from_raw_parts(address, 256, DType::F32, device) }.unwrap();
        let _outputs = quantize(&mut queue, input.into_view()).unwrap();
        assert_says(queue.synchronize(), &["ILLEGAL_ADDRESS", "restart"]);
        assert_says(queue.allocate(DType::U8, 1), &["ILLEGAL_ADDRESS"]);
    });
}

#[test]
fn bad_calls_are_refused() {
    under("", || {
        let (driver, kernel) = (CudaDriver::open(0).unwrap(), Kernel::ALL[0]);
        let (address, stream) = (driver.allocate(8, MemoryKind::Device).unwrap(), Stream::DEFAULT);
        let arguments = vec![0; kernel.argument_bytes()];
        // SAFETY: the stand-in refuses each before it touches any memory.
        unsafe {
            assert_eq!(sys::cuMemAlloc_v2(&mut 0, 1), CUresult::CUDA_ERROR_INVALID_CONTEXT);
            assert_says(driver.launch(kernel, 1, &arguments[8..], stream), &["OUT_OF_RESOURCES"]);
            assert_says(driver.launch(kernel, 0, &arguments, stream), &["INVALID_VALUE"]);
            assert_says(driver.launch(kernel, 1 << 31, &arguments, stream), &["INVALID_VALUE"]);
            assert_says(driver.upload(&[0; 9], address, stream), &["INVALID_VALUE"]);
            assert_says(driver.prefetch(address, 8, stream), &["INVALID_VALUE"]);
        }
    });
}
