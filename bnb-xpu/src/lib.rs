//! The bnb-rs backend for Intel GPUs.
//!
//! The kernels are embedded as SPIR-V and Level Zero is loaded at run time, so building needs no
//! SDK and a program starts without a driver.
//!
//! ```
//! use bnb_core::Backend;
//!
//! match bnb_xpu::open(0) {
//!     Ok(backend) => println!("{}", backend.description()),
//!     Err(error) => println!("{error}"),
//! }
//! ```

#[macro_use]
mod call;
mod device;
mod driver;
mod event;
mod module;

use std::sync::Arc;

use bnb_core::Result;
use bnb_gpu::{DeviceInfo, GpuBackend};
pub use driver::XpuDriver;

/// The Intel GPUs, in the order of their indices.
///
/// # Errors
/// [`Unavailable`](bnb_core::Error::Unavailable) if there is no driver or no device.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(device::all()?.into_iter().map(|device| device.info).collect())
}

/// Opens a device, builds the kernels for it and checks them against the reference.
pub fn open(index: u32) -> Result<GpuBackend> {
    GpuBackend::open(Arc::new(XpuDriver::open(index)?))
}
