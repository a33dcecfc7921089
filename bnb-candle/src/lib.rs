//! Quantized layers for candle, and a decoder for the Llama family.
//!
//! - [`Linear`] puts a quantized weight into any candle model, and passes gradients through it.
//! - [`Embedding`] is a quantized table that decodes only the rows that are asked for.
//! - [`Optimizer`] trains variables with 32-bit or 8-bit state.
//! - [`Decoder`] loads a Llama, Mistral, Qwen2 or Qwen3 checkpoint, a [`Session`] feeds it tokens,
//!   and a [`Sampler`] picks the next one.
//! - [`Trainer`] computes the gradients of a LoRA adapter over a decoder's frozen weights.
//!
//! `Optimizer` and `Trainer` need the default feature `optimizers`.

#![forbid(unsafe_code)]

#[macro_use]
mod kernels;

mod decoder;
mod embedding;
mod error;
mod linear;
#[cfg(feature = "optimizers")]
mod optim;

pub use decoder::{
    Decoder, DecoderOptions, HeadFormat, LoraOptions, Parameter, Sampler, Session, Trainer,
};
pub use embedding::Embedding;
pub use error::{Error, Result};
pub use linear::Linear;
#[cfg(feature = "optimizers")]
pub use optim::Optimizer;
