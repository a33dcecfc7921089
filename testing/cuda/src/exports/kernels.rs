use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use bnb_ptx::{Launch, Module};
use cudarc::driver::sys::CUjit_option::{self, *};
use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{CUfunction, CUmodule, CUstream};

use super::write_text;
use crate::context::{Function, Work};
use crate::state::{SETTINGS, refuse, require};

const MAX_BLOCKS: u32 = i32::MAX as u32;
const MAX_THREADS: u32 = 1024;
const MAX_SHARED_BYTES: usize = 48 << 10;

fn compile(text: &str, device: u32) -> Result<Module, (CUresult, String)> {
    let module = Module::parse(text).map_err(|e| (CUDA_ERROR_INVALID_PTX, e.to_string()))?;
    // CUDA N reads PTX up to version N - 4, and minor versions advance together.
    let (major, minor) = module.version();
    if (major + 4) * 1000 + minor * 10 > SETTINGS.version as u32 {
        return Err((
            CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
            format!("PTX {major}.{minor} is too new"),
        ));
    }
    if module.target() > device {
        let reason = format!("sm_{} is newer than the device", module.target());
        return Err((CUDA_ERROR_INVALID_PTX, reason));
    }
    match module.kernels().iter().find(|kernel| kernel.shared_bytes() > MAX_SHARED_BYTES) {
        Some(kernel) => {
            Err((CUDA_ERROR_INVALID_PTX, format!("{} uses too much shared memory", kernel.name())))
        }
        None => Ok(module),
    }
}

export! {
    fn cuModuleLoadDataEx(
        state, module: *mut CUmodule, image: *const c_void,
        count: u32, options: *mut CUjit_option, values: *mut *mut c_void,
    ) {
        let context = state.current()?;
        let (mut log, mut capacity) = (ptr::null_mut(), 0);
        for index in 0..count as usize {
            match *options.add(index) {
                CU_JIT_ERROR_LOG_BUFFER => log = *values.add(index),
                CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES => capacity = *values.add(index) as usize,
                other => return Err(refuse(CUDA_ERROR_NOT_SUPPORTED, format!("{other:?}"))),
            }
        }
        let text = CStr::from_ptr(image.cast()).to_string_lossy();
        let compiled = compile(&text, context.target).map_err(|(status, reason)| {
            write_text(&reason, log.cast(), capacity);
            status
        })?;
        *module = context.modules.insert(compiled) as CUmodule;
        Ok(())
    }

    fn cuModuleUnload(state, module: CUmodule) {
        state.current()?.modules.remove(module as usize)
    }

    fn cuModuleGetFunction(
        state, function: *mut CUfunction, module: CUmodule, name: *const c_char,
    ) {
        let (context, module) = (state.current()?, module as usize);
        let kernel = context.modules.get(module)?.kernel(&CStr::from_ptr(name).to_string_lossy());
        let kernel = Arc::new(kernel.ok_or(CUDA_ERROR_NOT_FOUND)?.clone());
        *function = context.functions.insert(Function { module, kernel }) as CUfunction;
        Ok(())
    }

    fn cuLaunchKernel(
        state, function: CUfunction,
        blocks: u32, blocks_y: u32, blocks_z: u32, threads: u32, threads_y: u32, threads_z: u32,
        shared_bytes: u32, stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    ) {
        let (context, function) = (state.current()?, function as usize);
        let kernel = context.functions.get(function)?.kernel.clone();
        let plain = [blocks_y, blocks_z, threads_y, threads_z] == [1; 4] && shared_bytes == 0;
        require(plain, CUDA_ERROR_NOT_SUPPORTED, "only one dimension and static shared memory")?;
        let fits = (1..=MAX_BLOCKS).contains(&blocks)
            && (1..=kernel.max_threads().unwrap_or(MAX_THREADS)).contains(&threads);
        require(fits, CUDA_ERROR_INVALID_VALUE, "the launch is empty or too large")?;

        // The list is 1, the buffer, 2, a pointer to its size, and 0.
        let key = |index| *extra.add(index) as usize;
        let listed = parameters.is_null() && !extra.is_null();
        let listed = listed && key(0) == 1 && key(2) == 2 && key(4) == 0;
        require(listed, CUDA_ERROR_NOT_SUPPORTED, "the arguments must be one buffer with a size")?;
        let len = *(*extra.add(3)).cast::<usize>();
        if len != kernel.parameter_bytes() {
            let (name, expected) = (kernel.name(), kernel.parameter_bytes());
            let reason = format!("{name} takes {expected} bytes of arguments, not {len}");
            return Err(refuse(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, reason));
        }
        let arguments = slice::from_raw_parts((*extra.add(1)).cast::<u8>(), len).to_vec();
        let mut launch = Launch::new(blocks, threads);
        launch.schedule = SETTINGS.schedule;
        context.start(stream as usize, Work::Launch { function, launch, arguments })
    }
}
