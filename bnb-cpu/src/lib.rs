//! Threaded SIMD kernels for bnb-rs, chosen at run time.

mod backend;
mod executor;
mod kernel_set;
mod pool;

pub use backend::CpuBackend;
pub use executor::Executor;
pub use kernel_set::KernelSet;
pub use pool::ThreadPool;
