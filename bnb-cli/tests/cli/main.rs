//! Runs the `bnb` program as a user does.

mod doctor;
mod eval;
mod generate;
#[cfg(feature = "download")]
mod hub;
mod support;
