//! Controlling the stand-in, and what several tests do with it.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use bnb_core::ops::{Packed4bit, Scales};
use bnb_core::{Backend, BlockSize, Buffer, DType, Operation, QuantType, Queue, Reference, Result};
use bnb_gpu::GpuBackend;
use bnb_xpu::XpuDriver;
use level_zero_sys::*;
use libloading::Library;

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run `cargo xtask test xpu`"))
}

// SAFETY: this is the stand-in, which the loader opens too.
static LIBRARY: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new(variable("ZE_ENABLE_ALT_DRIVERS")) }.unwrap());

/// Sole use of the stand-in. Dropping it checks for leaks, and for misuse that was not expected.
pub struct StandIn {
    objects: i64,
    refusals: i64,
    _turn: MutexGuard<'static, ()>,
}

impl StandIn {
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        bnb_xpu::devices().unwrap();
        Self { objects: counter("objects"), refusals: counter("refusals"), _turn }
    }

    /// Makes the next use of `call` fail.
    pub fn fail(&self, call: &str, result: u32) {
        let call = CString::new(call).unwrap();
        type Fail = unsafe extern "C" fn(*const c_char, u32);
        // SAFETY: the signature is that in control.cpp.
        unsafe { LIBRARY.get::<Fail>(b"stand_in_fail").unwrap()(call.as_ptr(), result) }
    }

    /// How many things the stand-in has refused since this was last asked.
    pub fn refusals(&mut self) -> i64 {
        let now = counter("refusals");
        now - std::mem::replace(&mut self.refusals, now)
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.refusals(), 0, "Level Zero was misused");
            assert_eq!(counter("objects"), self.objects, "objects leaked");
        }
    }
}

pub fn counter(name: &str) -> i64 {
    let name = CString::new(name).unwrap();
    type Counter = unsafe extern "C" fn(*const c_char) -> i64;
    // SAFETY: the signature is that in control.cpp.
    unsafe { LIBRARY.get::<Counter>(b"stand_in_counter").unwrap()(name.as_ptr()) }
}

pub fn backend(driver: XpuDriver) -> Arc<dyn Backend> {
    Arc::new(GpuBackend::unchecked(Arc::new(driver)).unwrap())
}

pub fn queue() -> Queue {
    Queue::new(backend(XpuDriver::open(0).unwrap()))
}

/// One of the modules that `cargo xtask test` compiles.
pub fn module(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(&variable("XPU_MODULES")).join(format!("{name}.spv"))).unwrap()
}

pub fn with_module(name: &str) -> XpuDriver {
    // SAFETY: the stand-in's guard pages contain what a planted fault does.
    unsafe { XpuDriver::with_module(0, &module(name)) }.unwrap()
}

/// Two kernels, of which the second reads what the first wrote.
pub struct RoundTrip {
    input: Buffer,
    packed: Buffer,
    absmax: Buffer,
    pub output: Buffer,
}

impl RoundTrip {
    pub fn new(queue: &Queue, seed: usize) -> Result<Self> {
        Self::of_length(queue, seed, 4096)
    }

    pub fn of_length(queue: &Queue, seed: usize, len: usize) -> Result<Self> {
        let values: Vec<f32> = (0..len).map(|i| ((i * 7 + seed) as f32).sin()).collect();
        Ok(Self {
            input: queue.upload(&values)?,
            packed: queue.allocate(DType::U8, len.div_ceil(2))?,
            absmax: queue.allocate(DType::F32, BlockSize::DEFAULT.count(len))?,
            output: queue.allocate(DType::F32, len)?,
        })
    }

    pub fn start(&mut self, queue: &mut Queue) -> Result<()> {
        let Self { input, packed, absmax, output } = self;
        let (nf4, block) = (QuantType::Nf4, BlockSize::DEFAULT);
        let (codes, scales) = (packed.view_mut(), absmax.view_mut());
        queue.run(Operation::quantize_4bit(input.view(), nf4, block, codes, scales)?)?;
        let scales = Scales::Plain(absmax.view());
        let weight = Packed4bit::new(nf4, block, input.len(), packed.view(), scales)?;
        queue.run(Operation::dequantize(weight.into(), 0, output.view_mut())?)
    }

    pub fn finish(mut self, queue: &mut Queue) -> Result<Vec<f32>> {
        self.start(queue)?;
        queue.download(self.output.view())
    }

    pub fn run(queue: &mut Queue, seed: usize) -> Result<Vec<f32>> {
        Self::new(queue, seed)?.finish(queue)
    }

    pub fn expected(seed: usize) -> Vec<f32> {
        Self::run(&mut Queue::new(Arc::new(Reference)), seed).unwrap()
    }
}

/// Another user of Level Zero in the same process, with a context and an immediate list.
pub struct Caller {
    pub api: Api,
    pub device: ze_device_handle_t,
    pub context: ze_context_handle_t,
    pub list: ze_command_list_handle_t,
}

impl Caller {
    pub fn new() -> Self {
        let (mut driver, mut device, mut context, mut list) = Default::default();
        let mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS;
        let desc = ze_command_queue_desc_t { ordinal: 1, mode, ..Default::default() };
        // SAFETY: each call gets the handles from those before it.
        unsafe {
            let api = Api::load(LOADER).unwrap();
            assert_eq!((api.zeDriverGet)(&mut 1, &mut driver), 0);
            assert_eq!((api.zeDeviceGet)(driver, &mut 1, &mut device), 0);
            assert_eq!((api.zeContextCreate)(driver, &Default::default(), &mut context), 0);
            assert_eq!((api.zeCommandListCreateImmediate)(context, device, &desc, &mut list), 0);
            Self { api, device, context, list }
        }
    }

    /// A queue on the caller's list, which must be dropped before the caller is.
    pub fn queue(&self) -> Queue {
        // SAFETY: the context and the list are live.
        unsafe {
            let driver = XpuDriver::open_in(0, self.context.0).unwrap();
            Queue::on_stream(backend(driver), bnb_core::Stream::from_raw(self.list.0 as usize))
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        // SAFETY: both are live. The stand-in counts a refusal if either is in use.
        unsafe {
            (self.api.zeCommandListDestroy)(self.list);
            (self.api.zeContextDestroy)(self.context);
        }
    }
}
