//! The GPU kernels and launch plans that the backends of bnb-rs share.
