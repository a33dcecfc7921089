//! Quantized layers for candle, and a decoder for the Llama family.
//!
//! - [`Linear`] puts a quantized weight into any candle model, and passes gradients through it.
//! - [`Decoder`] loads a Llama, Mistral, Qwen2 or Qwen3 checkpoint, a [`Session`] feeds it tokens,
//!   and a [`Sampler`] picks the next one.

#![forbid(unsafe_code)]

#[macro_use]
mod kernels;

mod decoder;
mod error;
mod linear;

pub use decoder::{Decoder, DecoderOptions, Sampler, Session};
pub use error::{Error, Result};
pub use linear::Linear;
