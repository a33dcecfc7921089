use crate::{DType, DeviceId};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation was refused or failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields hold")]
pub enum Error {
    #[error("{what}: expected {expected} elements, found {actual}")]
    Length { what: &'static str, expected: usize, actual: usize },

    #[error("{what}: expected {expected}, found {actual}")]
    DType { what: &'static str, expected: &'static str, actual: DType },

    #[error("{what} is on {actual}, but must be on {expected}")]
    WrongDevice { what: &'static str, expected: DeviceId, actual: DeviceId },

    #[error("{what}: the size overflows")]
    Overflow { what: &'static str },

    #[error("{what}: {reason}")]
    Invalid { what: &'static str, reason: String },

    #[error("{device} does not implement {operation}")]
    Unsupported { operation: &'static str, device: DeviceId },

    #[error("{what} is not in this build: turn on the Cargo feature `{feature}`")]
    FeatureOff { what: &'static str, feature: &'static str },

    #[error("{device} is out of memory: could not allocate {bytes} bytes")]
    OutOfMemory { device: DeviceId, bytes: usize },

    #[error("device {device} is not available: {reason}")]
    Unavailable { device: String, reason: String },

    #[error("{device} failed: {reason}")]
    Driver { device: DeviceId, reason: String },
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid { what, reason: reason.into() }
    }
}
