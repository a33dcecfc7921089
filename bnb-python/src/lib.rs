//! The native module of the `bitsandbytes` package. `_native.pyi` describes its functions.
//!
//! It borrows tensors through their Python methods, so it does not link to PyTorch.
#![cfg(feature = "python")]

mod call;
mod devices;
mod huge_pages;
mod int8;
mod openmp;
mod optimizer;
mod paging;
mod quantize;
mod scratch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::devices::backends;
    #[pymodule_export]
    use crate::int8::{
        dequantize_int8, dequantize_product, linear_int8, matmul_int8, quantize_int8_columns,
        quantize_int8_rows,
    };
    #[pymodule_export]
    use crate::optimizer::optimizer_step;
    #[pymodule_export]
    use crate::paging::{allocate_paged, prefetch};
    #[pymodule_export]
    use crate::quantize::{
        dequantize_4bit, dequantize_blockwise, dynamic_map, matmul_4bit, nested_offset,
        quantize_4bit, quantize_blockwise, table_4bit,
    };

    /// Our part of the wheel's version, in which `cargo xtask dist --nightly` puts the date.
    #[pymodule_export]
    const VERSION: &str = match option_env!("BNB_WHEEL_VERSION") {
        Some(version) => version,
        None => env!("CARGO_PKG_VERSION"),
    };
}
