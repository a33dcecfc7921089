//! The stand-in refuses what a careless host would do.

use std::ffi::CStr;
use std::ptr::null_mut;

use bnb_core::Stream;
use bnb_gpu::{Driver, Kernel, MemoryKind, THREADS};
use bnb_xpu::XpuDriver;
use level_zero_sys::*;

use crate::stand_in::{Caller, StandIn};

const SPIRV: &[u8] = include_bytes!("../../../../bnb-xpu/kernels/kernels.spv");

#[test]
fn wrong_sizes_are_refused() {
    let (mut stand_in, driver) = (StandIn::take(), XpuDriver::open(0).unwrap());
    let stream = Stream::DEFAULT;
    // SAFETY: the stand-in refuses each of these before it touches memory.
    unsafe {
        let memory = driver.allocate(8, MemoryKind::Device).unwrap();
        let arguments = vec![0; Kernel::Dequantize.argument_bytes()];
        let attempts = [
            driver.launch(Kernel::Dequantize, 1, &arguments[8..], stream),
            driver.launch(Kernel::Dequantize, 0, &arguments, stream),
            driver.launch(Kernel::Dequantize, 1 << 24, &arguments, stream),
            driver.upload(&[0; 9], memory, stream),
            driver.prefetch(memory, 8, stream),
        ];
        assert!(attempts.iter().all(Result::is_err), "{attempts:?}");
        assert_eq!(stand_in.refusals(), 5);
        driver.free(memory).unwrap();
    }
}

#[test]
fn the_build_options_and_indirect_access_are_demanded() {
    let (mut stand_in, caller) = (StandIn::take(), Caller::new());
    let (api, mut module, mut kernel) = (&caller.api, Default::default(), Default::default());
    let desc = |options: &CStr| ze_module_desc_t {
        inputSize: SPIRV.len(),
        pInputModule: SPIRV.as_ptr(),
        pBuildFlags: options.as_ptr(),
        ..Default::default()
    };
    let both = c"-ze-opt-greater-than-4GB-buffer-required -ze-fp32-correctly-rounded-divide-sqrt";
    let name = ze_kernel_desc_t { pKernelName: c"dequantize".as_ptr(), ..Default::default() };
    let grid = ze_group_count_t { groupCountX: 1, groupCountY: 1, groupCountZ: 1 };
    let arguments = vec![0u8; Kernel::Dequantize.argument_bytes()];
    // SAFETY: the handles are live, and the launch is refused.
    unsafe {
        let mut build = |options| {
            let desc = desc(options);
            (api.zeModuleCreate)(caller.context, caller.device, &desc, &mut module, null_mut())
        };
        assert_ne!(build(c"-ze-opt-greater-than-4GB-buffer-required"), 0);
        assert_eq!(build(both), 0);
        assert_eq!((api.zeKernelCreate)(module, &name, &mut kernel), 0);
        assert_eq!((api.zeKernelSetGroupSize)(kernel, THREADS, 1, 1), 0);
        let (bytes, value) = (arguments.len(), arguments.as_ptr().cast());
        assert_eq!((api.zeKernelSetArgumentValue)(kernel, 0, bytes, value), 0);
        let launch = api.zeCommandListAppendLaunchKernel;
        assert_ne!(launch(caller.list, kernel, &grid, Default::default(), 0, null_mut()), 0);
        (api.zeKernelDestroy)(kernel);
        (api.zeModuleDestroy)(module);
    }
    assert_eq!(stand_in.refusals(), 2);
}

#[test]
fn the_validation_layer_is_on() {
    let (_stand_in, caller) = (StandIn::take(), Caller::new());
    let desc = ze_device_mem_alloc_desc_t { flags: u32::MAX, ..Default::default() };
    let allocate = caller.api.zeMemAllocDevice;
    // SAFETY: the handles are live. The stand-in itself does not look at the flags.
    let result = unsafe { allocate(caller.context, &desc, 8, 8, caller.device, &mut null_mut()) };
    assert_ne!(result, ZE_RESULT_SUCCESS);
}
