//! The bnb-rs backend for Intel GPUs.
