//! Tests of the XPU backend. `cargo xtask test xpu` builds the driver in `stand-in/` and runs them.
