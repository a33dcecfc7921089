//! Faults planted in the kernel source are caught. This needs clang.

#[path = "suite/child.rs"]
mod child;

use std::fs;
use std::process::Command;
use std::sync::Arc;

use bnb_conformance::Outcome;
use bnb_core::Backend;
use bnb_cuda::CudaDriver;
use bnb_gpu::GpuBackend;

fn compile(source: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("kernels.cu"), source).unwrap();
    let output = Command::new("clang-22")
        .current_dir(folder.path())
        .args(include_str!("../../../bnb-cuda/kernels/clang.flags").split_whitespace())
        .args(["--cuda-gpu-arch=sm_61", "kernels.cu", "-o", "-"])
        .output()
        .expect("clang-22 is missing: run `cargo xtask tools cuda`");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_fault_fails_its_operation() {
    child::under("DEVICES=61 SCHEDULE=reverse", || {
        let source = bnb_gpu::source(include_str!("../../../bnb-cuda/kernels/port.h"));
        for fault in bnb_testing::FAULTS {
            // SAFETY: the stand-in keeps every access within the device's memory.
            let driver = unsafe { CudaDriver::with_ptx(0, &compile(&fault.plant(&source))) };
            let backend: Arc<dyn Backend> =
                Arc::new(GpuBackend::unchecked(Arc::new(driver.unwrap())).unwrap());
            let cases = bnb_conformance::cases();
            let mut cases = cases.iter().filter(|case| case.operation() == fault.operation);
            let failure = cases.find_map(|case| match case.run(&backend).outcome {
                Outcome::Failed(reason) => Some(format!("{case}: {reason}")),
                _ => None,
            });
            println!("{}: {}", fault.name, failure.expect(fault.name));
        }
    });
}
