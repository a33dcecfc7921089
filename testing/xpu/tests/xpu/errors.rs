use std::process::Command;
use std::sync::Arc;

use bnb_core::{Backend, Error, Queue, Result, Stream};
use bnb_gpu::GpuBackend;
use bnb_xpu::XpuDriver;
use level_zero_sys::*;

use crate::stand_in::{RoundTrip, StandIn};

#[test]
fn the_device_is_listed_and_passes_its_check() {
    let _stand_in = StandIn::take();
    let [device] = &bnb_xpu::devices().unwrap()[..] else { panic!("there is one device") };
    assert_eq!(device.description, "Level Zero stand-in on the CPU, 4 Xe cores, 16.0 GiB");
    assert_eq!(bnb_xpu::open(0).unwrap().device(), device.id);
    let error = bnb_xpu::open(1).unwrap_err().to_string();
    assert!(error.contains("xpu:1 is not available: the last Intel GPU is xpu:0"), "{error}");
}

#[test]
fn the_real_loader_without_a_driver_says_what_to_install() {
    // The loader reads its variables once, so this needs a process of its own.
    const ABSENT: &str = "libze_absent.so";
    if std::env::var("ZE_ENABLE_ALT_DRIVERS").is_ok_and(|driver| driver == ABSENT) {
        for error in [bnb_xpu::devices().unwrap_err(), bnb_xpu::open(0).unwrap_err()] {
            let Error::Unavailable { reason, .. } = error else { panic!("{error}") };
            assert!(reason.contains("ZE_RESULT_ERROR_UNINITIALIZED"), "{reason}");
            assert!(reason.contains("Install Intel's GPU driver"), "{reason}");
        }
        return;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.arg("the_real_loader_without_a_driver").env("ZE_ENABLE_ALT_DRIVERS", ABSENT);
    let report = String::from_utf8(child.output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

/// Each injected error must name its call and say what to do, and the next attempt must succeed.
fn each_is_reported(calls: &[&str], mut attempt: impl FnMut() -> Result<()>) {
    let stand_in = StandIn::take();
    for call in calls {
        stand_in.fail(call, ZE_RESULT_ERROR_DEVICE_LOST);
        let error = attempt().expect_err(call).to_string();
        let expected = format!("{call} returned ZE_RESULT_ERROR_DEVICE_LOST. The GPU hung");
        assert!(error.contains(&expected), "{error}");
        attempt().expect(call);
    }
}

#[test]
fn errors_while_opening_are_reported() {
    let calls = [
        "zeDeviceGet",
        "zeDeviceGetProperties",
        "zeDeviceGetCommandQueueGroupProperties",
        "zeDeviceGetMemoryProperties",
        "zeContextCreate",
        "zeModuleCreate",
        "zeKernelCreate",
        "zeKernelSetGroupSize",
        "zeKernelSetIndirectAccess",
        "zeCommandListCreateImmediate",
    ];
    each_is_reported(&calls, || XpuDriver::open(0).map(drop));
}

#[test]
fn errors_while_working_are_reported() {
    let calls = [
        "zeMemAllocDevice",
        "zeEventPoolCreate",
        "zeEventCreate",
        "zeCommandListAppendBarrier",
        "zeCommandListAppendMemoryCopy",
        "zeEventHostSynchronize",
        "zeEventHostReset",
        "zeKernelSetArgumentValue",
        "zeCommandListAppendLaunchKernel",
        "zeCommandListAppendWriteGlobalTimestamp",
    ];
    each_is_reported(&calls, || {
        let backend = Arc::new(GpuBackend::unchecked(Arc::new(XpuDriver::open(0)?))?);
        let mut queue = Queue::new(backend.clone());
        assert_eq!(RoundTrip::run(&mut queue, 7)?, RoundTrip::expected(7));
        backend.time(Stream::DEFAULT, &mut || Ok(())).map(drop)
    });
}

#[test]
fn an_old_driver_is_told_to_update() {
    let stand_in = StandIn::take();
    stand_in.fail("zeModuleCreate", ZE_RESULT_ERROR_UNSUPPORTED_FEATURE);
    let error = bnb_xpu::open(0).unwrap_err().to_string();
    assert!(error.contains("Update Intel's GPU driver"), "{error}");
}

#[test]
fn a_failed_build_shows_its_log() {
    let _stand_in = StandIn::take();
    // SAFETY: nothing can run.
    let error = unsafe { XpuDriver::with_module(0, &[0; 64]) }.unwrap_err().to_string();
    assert!(error.contains("MODULE_BUILD_FAILURE") && error.ends_with("not SPIR-V"), "{error}");
}
