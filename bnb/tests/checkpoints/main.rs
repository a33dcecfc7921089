//! Reading and converting checkpoints. `../fixtures/generate.py` made the fixtures.

mod bad_input;
mod completeness;
mod converting;
mod output;
mod reading;
mod selecting;
mod support;
