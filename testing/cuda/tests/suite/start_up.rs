//! The check that runs when a device is opened.

use std::sync::Arc;

use bnb_core::{Backend, Result};
use bnb_cuda::CudaDriver;
use bnb_gpu::{GpuBackend, Kernel};

use crate::child::under;
use crate::host::assert_says;

/// Opens a device on which `kernel` returns at once.
fn open_without(kernel: Kernel) -> Result<GpuBackend> {
    let mut ptx = include_str!("../../../../bnb-cuda/kernels/sm_80.ptx").to_owned();
    let entry = ptx.find(&format!(".entry {}(", kernel.name())).unwrap();
    let body = entry + ptx[entry..].find("{\n").unwrap() + 2;
    let declarations = ptx[body..].split_inclusive('\n').take_while(|line| line.starts_with('.'));
    ptx.insert_str(body + declarations.map(str::len).sum::<usize>(), "ret;\n");
    // SAFETY: the kernels touch no more than the shipped ones.
    GpuBackend::open(Arc::new(unsafe { CudaDriver::with_ptx(0, &ptx) }?))
}

#[test]
fn a_broken_matrix_kernel_gives_way() {
    under("", || {
        for &kernel in Kernel::ALL.iter().filter(|kernel| kernel.needs_matrix_units()) {
            let backend = open_without(kernel).unwrap();
            assert!(backend.warning().is_some(), "{kernel:?}");
            // A sample, since the other module runs every case on these kernels.
            let backend: Arc<dyn Backend> = Arc::new(backend);
            let cases = bnb_conformance::cases();
            for case in cases.iter().filter(|c| c.operation().contains("matmul")).step_by(23) {
                assert_eq!(case.run(&backend).outcome, bnb_conformance::Outcome::Passed, "{case}");
            }
        }
    });
}

#[test]
fn a_broken_plain_kernel_refuses_the_device() {
    under("", || {
        for &kernel in Kernel::ALL.iter().filter(|kernel| !kernel.needs_matrix_units()) {
            println!("without {kernel:?}");
            assert_says(open_without(kernel), &["cuda:0", "start-up check", "update its driver"]);
        }
    });
}
