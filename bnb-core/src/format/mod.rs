//! The tables and scalar rules of the stored formats.

mod block;
mod dynamic_map;
mod four_bit;

pub use block::{BlockSize, NESTED_BLOCK, Normalizer, nested_offset};
pub use dynamic_map::{CodeMap, midpoint, nearest_code, signed_map, unsigned_map};
pub use four_bit::QuantType;
