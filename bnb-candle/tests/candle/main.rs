//! The candle layer against candle's own operations, and the decoder against transformers.

mod allocation;
mod config;
mod decoder;
mod embedding;
mod linear;
mod lora;
mod optim;
mod support;
