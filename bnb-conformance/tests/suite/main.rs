//! The reference against the original, and the cases against backends with planted faults.

mod faults;
mod original;
