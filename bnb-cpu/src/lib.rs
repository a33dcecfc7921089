//! bnb-cpu.
