//! The bnb-rs backend for AMD GPUs.
