//! bnb-core.
