//! Runs the `bnb` program as a user does.

mod checkpoints;
mod doctor;
mod eval;
mod finetune;
mod generate;
#[cfg(feature = "download")]
mod hub;
mod int8;
mod merge;
mod resume;
mod support;
