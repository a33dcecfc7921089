//! bnb-conformance.
