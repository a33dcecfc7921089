//! Every failure of HIP becomes a typed error that says what to do, and leaks nothing.

use std::ffi::CStr;

use bnb_core::{Backend, DType, Error, Queue, Result, Stream};
use bnb_gpu::{Driver, Kernel};
use bnb_rocm::HipDriver;

use crate::support::*;

fn use_everything() -> Result<()> {
    let backend = std::sync::Arc::new(bnb_rocm::open(1)?);
    let mut queue = Queue::new(backend.clone());
    queue.prefetch(&backend.allocate_paged(DType::U8, 64)?)?;
    backend.time(Stream::DEFAULT, &mut || round_trip(&mut queue).map(drop)).map(drop)
}

#[test]
fn each_injected_error_is_reported() {
    const FAILURES: &[(&CStr, i32, &str)] = &[
        (c"hipGetDeviceCount", 100, "no AMD GPU"),
        (c"hipGetDeviceCount", 35, "Update the amdgpu driver"),
        (c"hipGetDevicePropertiesR0600", 999, "reading its properties"),
        (c"hipGetDevice", 999, "(999)"),
        (c"hipSetDevice", 999, "(999)"),
        (c"hipModuleLoadData", 209, "one version of ROCm"),
        (c"hipModuleLoadData", 2, "Free some"),
        (c"hipModuleGetFunction", 500, "(500)"),
        (c"hipMalloc", 2, "out of memory"),
        (c"hipMalloc", 999, "allocating memory"),
        (c"hipMallocManaged", 2, "out of memory"),
        (c"hipMemcpyAsync", 1, "hipErrorInvalidValue"),
        (c"hipMemPrefetchAsync", 1, "a prefetch"),
        (c"hipModuleLaunchKernel", 719, "hipErrorLaunchFailure"),
        (c"hipStreamSynchronize", 700, "bnb doctor --self-test"),
        (c"hipEventCreate", 999, "creating an event"),
        (c"hipEventRecord", 999, "recording an event"),
        (c"hipEventSynchronize", 999, "waiting for an event"),
        (c"hipEventElapsedTime", 999, "timing two events"),
    ];
    on_stand_in(|| {
        for &(function, status, words) in FAILURES {
            fail(function, status);
            let error = use_everything().unwrap_err().to_string();
            assert!(error.contains(words) && error.contains("rocm"), "{function:?}: {error}");
            assert_eq!((last_error(), allocations(), current_device()), (0, 0, 0), "{function:?}");
        }
        use_everything().unwrap();
    });
}

#[test]
fn requests_beyond_the_limits_are_refused() {
    on_stand_in(|| {
        assert_eq!(bnb_rocm::devices().unwrap().len(), 2);
        assert!(matches!(bnb_rocm::open(2), Err(Error::Unavailable { .. })));
        let too_much = backend(0).allocate(DType::U8, 1 << 31);
        assert!(matches!(too_much, Err(Error::OutOfMemory { .. })));

        let (driver, kernel) = (HipDriver::open(0).unwrap(), Kernel::ALL[0]);
        let refusal = |blocks, bytes, stream| {
            // SAFETY: none of these launches is accepted.
            let launched = unsafe { driver.launch(kernel, blocks, &vec![0; bytes], stream) };
            launched.unwrap_err().to_string()
        };
        let bytes = kernel.argument_bytes();
        assert!(refusal(1 << 24, bytes, Stream::DEFAULT).contains("HIP's limit"));
        assert!(refusal(1, bytes - 4, Stream::DEFAULT).contains("hipErrorInvalidValue"));
        set_device(1);
        assert!(refusal(1, bytes, new_stream()).contains("belongs to this device"));
    });
}
