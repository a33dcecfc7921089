use std::ops::Range;

use bnb_core::{Buffer, DType, Queue, Result, View, ViewMut};

use super::{Checked, Tensor, require};

/// A multiple of every device's alignment.
const GUARD_LEN: usize = 256;
/// NaN in every float type, so that reading past an input spoils the result.
pub const NAN_BYTE: u8 = 0xff;

/// A tensor in device memory, between guard bytes.
pub struct Guarded {
    buffer: Buffer,
    dtype: DType,
    inside: Range<usize>,
    guard: u8,
}

impl Guarded {
    pub fn upload(queue: &Queue, tensor: &Tensor, misaligned: bool, guard: u8) -> Result<Self> {
        let start = GUARD_LEN + if misaligned { tensor.dtype.size() } else { 0 };
        let inside = start..start + tensor.bytes.len();
        let mut bytes = vec![guard; inside.end + GUARD_LEN];
        bytes[inside.clone()].copy_from_slice(&tensor.bytes);
        Ok(Self { buffer: queue.upload(&bytes)?, dtype: tensor.dtype, inside, guard })
    }

    pub fn view(&self) -> Result<View<'_>> {
        self.buffer.view().slice(self.inside.clone())?.cast(self.dtype)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        self.buffer.view_mut().slice(self.inside.clone())?.cast(self.dtype)
    }

    /// Fetches the tensor, and fails if a guard byte has changed.
    pub fn download(&self, queue: &Queue, what: &str) -> Checked<Tensor> {
        let bytes: Vec<u8> = queue.download(self.buffer.view())?;
        let intact = |guard: &[u8]| guard.iter().all(|&byte| byte == self.guard);
        require(intact(&bytes[..self.inside.start]), || format!("it wrote before {what}"))?;
        require(intact(&bytes[self.inside.end..]), || format!("it wrote past the end of {what}"))?;
        Ok(Tensor { dtype: self.dtype, bytes: bytes[self.inside.clone()].to_vec() })
    }
}
