//! Runs tests in processes of their own, and reaches the stand-in's controls.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::{Arc, LazyLock};
use std::{env, thread};

use bnb_core::{BlockSize, Buffer, DType, Operation, QuantType, Queue, Reference, Result};
use bnb_core::{Stream, View};
use bnb_gpu::GpuBackend;
use bnb_rocm::HipDriver;
use libloading::Library;

pub const WAVE_64: &str = "gfx942:sramecc+:xnack-";
pub const WAVE_32: &str = "gfx1100";

pub fn path_from(variable: &str) -> PathBuf {
    env::var_os(variable).expect("run this suite with `cargo xtask test rocm`").into()
}

/// The running test again, in a process with other variables.
pub struct Child(Command);

impl Child {
    pub fn plain() -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
        command.env_remove("ROCM_PATH").env_remove("HIP_PATH");
        Self(command)
    }

    pub fn stand_in(architecture: &str) -> Self {
        let mut child = Self::plain().with("STAND_IN_HIP_ARCHITECTURE", architecture);
        for (name, value) in env::vars_os() {
            if let Some(name) = name.to_string_lossy().strip_prefix("FOR_STAND_IN_") {
                child = child.with(name, value);
            }
        }
        child
    }

    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Runs `body` in the child. `step` tells apart the children of one test, and in a child the
    /// answer is `None`.
    pub fn output(mut self, step: &str, body: impl FnOnce()) -> Option<Output> {
        match env::var("CHILD_STEP") {
            Ok(chosen) if chosen == step => {
                body();
                println!("{FINISHED}");
                None
            }
            Ok(_) => None,
            Err(_) => Some(self.0.env("CHILD_STEP", step).output().unwrap()),
        }
    }

    pub fn passes(self, step: &str, body: impl FnOnce()) {
        if let Some(output) = self.output(step, body) {
            let text = printed(&output);
            assert!(output.status.success() && text.contains(FINISHED), "{step}: {text}");
        }
    }
}

const FINISHED: &str = "the child ran to its end";

pub fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

pub fn on_stand_in(body: impl FnOnce()) {
    Child::stand_in(WAVE_64).passes("stand-in", body);
}

/// Calls a function of the stand-in, as another library in the process would.
macro_rules! call {
    ($name:ident($($value:expr => $type:ty),*) -> $result:ty) => {{
        static LIBRARY: LazyLock<Library> = LazyLock::new(load_stand_in);
        type Function = unsafe extern "C" fn($($type),*) -> $result;
        // SAFETY: each use in this file repeats the stand-in's own declaration.
        unsafe { LIBRARY.get::<Function>(stringify!($name).as_bytes()).unwrap()($($value),*) }
    }};
}

pub fn load_stand_in() -> Library {
    // SAFETY: the stand-in runs nothing but constructors when it is loaded.
    unsafe { Library::new(path_from("FOR_STAND_IN_ROCM_PATH").join("lib/libamdhip64.so.6")) }
        .unwrap()
}

/// Makes the next call of `function` do nothing and return `status`.
pub fn fail(function: &CStr, status: c_int) {
    call!(standInFail(function.as_ptr() => *const c_char, status => c_int) -> ())
}

pub fn calls(function: &CStr) -> usize {
    call!(standInCalls(function.as_ptr() => *const c_char) -> usize)
}

pub fn prefetched_bytes() -> usize {
    call!(standInPrefetchedBytes() -> usize)
}

pub fn allocations() -> usize {
    call!(standInAllocations() -> usize)
}

pub fn last_error() -> c_int {
    call!(hipGetLastError() -> c_int)
}

pub fn current_device() -> c_int {
    let mut device = -1;
    assert_eq!(call!(hipGetDevice(&mut device => *mut c_int) -> c_int), 0);
    device
}

pub fn set_device(device: c_int) {
    assert_eq!(call!(hipSetDevice(device => c_int) -> c_int), 0);
}

pub fn new_stream() -> Stream {
    let mut handle = 0;
    assert_eq!(call!(hipStreamCreateWithFlags(&mut handle => *mut usize, 1 => u32) -> c_int), 0);
    // SAFETY: the stream is never destroyed.
    unsafe { Stream::from_raw(handle) }
}

pub fn foreign_memory(bytes: usize) -> *mut u8 {
    let mut address = std::ptr::null_mut();
    assert_eq!(call!(hipMalloc(&mut address => *mut *mut u8, bytes => usize) -> c_int), 0);
    address
}

pub fn backend(index: u32) -> Arc<GpuBackend> {
    Arc::new(GpuBackend::unchecked(Arc::new(HipDriver::open(index).unwrap())).unwrap())
}

pub fn values() -> Vec<f32> {
    (0..1000).map(|index| (index as f32).sin()).collect()
}

/// Starts quantizing `input`, and returns the codes and the scales.
pub fn quantize(queue: &mut Queue, input: View<'_>) -> Result<(Buffer, Buffer)> {
    let size = BlockSize::DEFAULT;
    let mut codes = queue.allocate(DType::U8, input.len() / 2)?;
    let mut scales = queue.allocate(DType::F32, size.count(input.len()))?;
    let (packed, absmax) = (codes.view_mut(), scales.view_mut());
    queue.run(Operation::quantize_4bit(input, QuantType::Nf4, size, packed, absmax)?)?;
    Ok((codes, scales))
}

/// The codes of [`values`], by way of the queue's device.
pub fn round_trip(queue: &mut Queue) -> Result<Vec<u8>> {
    let input = queue.upload(&values())?;
    let (codes, _scales) = quantize(queue, input.view())?;
    queue.download(codes.view())
}

pub fn expected_codes() -> Vec<u8> {
    round_trip(&mut Queue::new(Arc::new(Reference))).unwrap()
}
