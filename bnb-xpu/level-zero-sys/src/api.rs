//! The declarations, all from Level Zero 1.3 or earlier.

use std::ffi::{c_char, c_void};

handles! {
    ze_driver_handle_t, ze_device_handle_t, ze_context_handle_t, ze_command_list_handle_t,
    ze_module_handle_t, ze_module_build_log_handle_t, ze_kernel_handle_t, ze_event_pool_handle_t,
    ze_event_handle_t,
}

constants! {
    ZE_RESULT_SUCCESS = 0;
    ZE_RESULT_ERROR_DEVICE_LOST = 0x7000_0001;
    ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY = 0x7000_0002;
    ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY = 0x7000_0003;
    ZE_RESULT_ERROR_MODULE_BUILD_FAILURE = 0x7000_0004;
    ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET = 0x7000_0006;
    ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS = 0x7001_0000;
    ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE = 0x7002_0000;
    ZE_RESULT_ERROR_UNINITIALIZED = 0x7800_0001;
    ZE_RESULT_ERROR_UNSUPPORTED_VERSION = 0x7800_0002;
    ZE_RESULT_ERROR_UNSUPPORTED_FEATURE = 0x7800_0003;
    ZE_RESULT_ERROR_INVALID_ARGUMENT = 0x7800_0004;
    ZE_RESULT_ERROR_UNSUPPORTED_SIZE = 0x7800_0009;
    ZE_RESULT_ERROR_INVALID_KERNEL_NAME = 0x7800_0011;
    ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION = 0x7800_0013;
    ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE = 0x7800_0016;
    ZE_RESULT_ERROR_UNKNOWN = 0x7fff_fffe;

    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES = 0x6;
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES = 0x7;
    ZE_STRUCTURE_TYPE_CONTEXT_DESC = 0xd;
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC = 0xe;
    ZE_STRUCTURE_TYPE_EVENT_POOL_DESC = 0x10;
    ZE_STRUCTURE_TYPE_EVENT_DESC = 0x11;
    ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC = 0x15;
    ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC = 0x16;
    ZE_STRUCTURE_TYPE_MODULE_DESC = 0x1b;
    ZE_STRUCTURE_TYPE_KERNEL_DESC = 0x1d;
    ZE_STRUCTURE_TYPE_MEMORY_FREE_EXT_DESC = 0x1_000a;
    ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC = 0x2_0001;
    ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2 = 0x2_0006;

    ZE_INIT_FLAG_GPU_ONLY = 1;
    ZE_DEVICE_TYPE_GPU = 1;
    ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 1;
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1;
    ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2;
    ZE_MODULE_FORMAT_IL_SPIRV = 0;
    ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST = 1;
    ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE = 2;
    ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED = 4;
    ZE_EVENT_POOL_FLAG_HOST_VISIBLE = 1;
    ZE_EVENT_SCOPE_FLAG_HOST = 4;
    ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE = 1;
    ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE = 1;
}

/// Only ever behind a null pointer here.
#[repr(C)]
pub struct ze_module_constants_t([u8; 0]);

structs! {
    ze_device_uuid_t { id: [u8; 16] }
    ze_device_properties_t = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2 {
        stype: u32, pNext: *mut c_void, r#type: u32, vendorId: u32, deviceId: u32, flags: u32,
        subdeviceId: u32, coreClockRate: u32, maxMemAllocSize: u64, maxHardwareContexts: u32,
        maxCommandQueuePriority: u32, numThreadsPerEU: u32, physicalEUSimdWidth: u32,
        numEUsPerSubslice: u32, numSubslicesPerSlice: u32, numSlices: u32, timerResolution: u64,
        timestampValidBits: u32, kernelTimestampValidBits: u32, uuid: ze_device_uuid_t,
        name: [c_char; 256],
    }
    ze_device_memory_properties_t = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES {
        stype: u32, pNext: *mut c_void, flags: u32, maxClockRate: u32, maxBusWidth: u32,
        totalSize: u64, name: [c_char; 256],
    }
    ze_command_queue_group_properties_t = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES {
        stype: u32, pNext: *mut c_void, flags: u32, maxMemoryFillPatternSize: usize, numQueues: u32,
    }
    ze_context_desc_t = ZE_STRUCTURE_TYPE_CONTEXT_DESC {
        stype: u32, pNext: *const c_void, flags: u32,
    }
    ze_command_queue_desc_t = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC {
        stype: u32, pNext: *const c_void, ordinal: u32, index: u32, flags: u32, mode: u32,
        priority: u32,
    }
    ze_module_desc_t = ZE_STRUCTURE_TYPE_MODULE_DESC {
        stype: u32, pNext: *const c_void, format: u32, inputSize: usize, pInputModule: *const u8,
        pBuildFlags: *const c_char, pConstants: *const ze_module_constants_t,
    }
    ze_kernel_desc_t = ZE_STRUCTURE_TYPE_KERNEL_DESC {
        stype: u32, pNext: *const c_void, flags: u32, pKernelName: *const c_char,
    }
    ze_group_count_t { groupCountX: u32, groupCountY: u32, groupCountZ: u32 }
    ze_device_mem_alloc_desc_t = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC {
        stype: u32, pNext: *const c_void, flags: u32, ordinal: u32,
    }
    ze_host_mem_alloc_desc_t = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC {
        stype: u32, pNext: *const c_void, flags: u32,
    }
    ze_relaxed_allocation_limits_exp_desc_t = ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC {
        stype: u32, pNext: *const c_void, flags: u32,
    }
    ze_memory_free_ext_desc_t = ZE_STRUCTURE_TYPE_MEMORY_FREE_EXT_DESC {
        stype: u32, pNext: *const c_void, freePolicy: u32,
    }
    ze_event_pool_desc_t = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC {
        stype: u32, pNext: *const c_void, flags: u32, count: u32,
    }
    ze_event_desc_t = ZE_STRUCTURE_TYPE_EVENT_DESC {
        stype: u32, pNext: *const c_void, index: u32, signal: u32, wait: u32,
    }
}

functions! {
    zeInit(flags: u32);
    zeDriverGet(count: *mut u32, drivers: *mut ze_driver_handle_t);
    zeDeviceGet(driver: ze_driver_handle_t, count: *mut u32, devices: *mut ze_device_handle_t);
    zeDeviceGetProperties(device: ze_device_handle_t, properties: *mut ze_device_properties_t);
    zeDeviceGetMemoryProperties(
        device: ze_device_handle_t, count: *mut u32, memories: *mut ze_device_memory_properties_t,
    );
    zeDeviceGetCommandQueueGroupProperties(
        device: ze_device_handle_t, count: *mut u32,
        groups: *mut ze_command_queue_group_properties_t,
    );
    zeContextCreate(
        driver: ze_driver_handle_t, desc: *const ze_context_desc_t,
        context: *mut ze_context_handle_t,
    );
    zeContextDestroy(context: ze_context_handle_t);

    zeMemAllocDevice(
        context: ze_context_handle_t, desc: *const ze_device_mem_alloc_desc_t, size: usize,
        alignment: usize, device: ze_device_handle_t, memory: *mut *mut c_void,
    );
    zeMemAllocShared(
        context: ze_context_handle_t, device_desc: *const ze_device_mem_alloc_desc_t,
        host_desc: *const ze_host_mem_alloc_desc_t, size: usize, alignment: usize,
        device: ze_device_handle_t, memory: *mut *mut c_void,
    );
    zeMemFreeExt(
        context: ze_context_handle_t, desc: *const ze_memory_free_ext_desc_t, memory: *mut c_void,
    );

    zeModuleCreate(
        context: ze_context_handle_t, device: ze_device_handle_t, desc: *const ze_module_desc_t,
        module: *mut ze_module_handle_t, log: *mut ze_module_build_log_handle_t,
    );
    zeModuleDestroy(module: ze_module_handle_t);
    zeModuleBuildLogGetString(
        log: ze_module_build_log_handle_t, size: *mut usize, text: *mut c_char,
    );
    zeModuleBuildLogDestroy(log: ze_module_build_log_handle_t);
    zeKernelCreate(
        module: ze_module_handle_t, desc: *const ze_kernel_desc_t, kernel: *mut ze_kernel_handle_t,
    );
    zeKernelDestroy(kernel: ze_kernel_handle_t);
    zeKernelSetGroupSize(kernel: ze_kernel_handle_t, x: u32, y: u32, z: u32);
    zeKernelSetIndirectAccess(kernel: ze_kernel_handle_t, flags: u32);
    zeKernelSetArgumentValue(
        kernel: ze_kernel_handle_t, index: u32, size: usize, value: *const c_void,
    );

    zeCommandListCreateImmediate(
        context: ze_context_handle_t, device: ze_device_handle_t,
        desc: *const ze_command_queue_desc_t, list: *mut ze_command_list_handle_t,
    );
    zeCommandListDestroy(list: ze_command_list_handle_t);
    zeCommandListAppendBarrier(
        list: ze_command_list_handle_t,
        signal: ze_event_handle_t, wait_count: u32, waits: *mut ze_event_handle_t,
    );
    zeCommandListAppendLaunchKernel(
        list: ze_command_list_handle_t, kernel: ze_kernel_handle_t, groups: *const ze_group_count_t,
        signal: ze_event_handle_t, wait_count: u32, waits: *mut ze_event_handle_t,
    );
    zeCommandListAppendMemoryCopy(
        list: ze_command_list_handle_t, target: *mut c_void, source: *const c_void, size: usize,
        signal: ze_event_handle_t, wait_count: u32, waits: *mut ze_event_handle_t,
    );
    zeCommandListAppendWriteGlobalTimestamp(
        list: ze_command_list_handle_t, target: *mut u64,
        signal: ze_event_handle_t, wait_count: u32, waits: *mut ze_event_handle_t,
    );
    zeCommandListAppendMemoryPrefetch(
        list: ze_command_list_handle_t, memory: *const c_void, size: usize,
    );

    zeEventPoolCreate(
        context: ze_context_handle_t, desc: *const ze_event_pool_desc_t, device_count: u32,
        devices: *mut ze_device_handle_t, pool: *mut ze_event_pool_handle_t,
    );
    zeEventPoolDestroy(pool: ze_event_pool_handle_t);
    zeEventCreate(
        pool: ze_event_pool_handle_t, desc: *const ze_event_desc_t, event: *mut ze_event_handle_t,
    );
    zeEventDestroy(event: ze_event_handle_t);
    zeEventHostSynchronize(event: ze_event_handle_t, timeout: u64);
    zeEventHostReset(event: ze_event_handle_t);
}
