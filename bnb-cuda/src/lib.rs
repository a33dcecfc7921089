//! The bnb-rs backend for NVIDIA GPUs.
