//! The `bnb` program.
fn main() {}
