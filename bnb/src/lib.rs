//! bnb.
