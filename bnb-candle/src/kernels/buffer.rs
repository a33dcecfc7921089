//! Floats that start on a cache line, so that no vector load straddles two.

use std::collections::TryReserveError;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

/// The floats in a cache line, which is also the widest vector.
pub const LINE: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

/// A growable run of floats, zero until written.
#[derive(Default)]
pub struct Buffer(Vec<Line>);

impl Buffer {
    /// An empty buffer that grows to `len` floats without allocating again.
    pub fn with_capacity(len: usize) -> Result<Self, TryReserveError> {
        let mut lines = Vec::new();
        lines.try_reserve_exact(len.div_ceil(LINE))?;
        Ok(Self(lines))
    }

    /// The first `len` floats, after growing to hold them.
    pub fn first(&mut self, len: usize) -> &mut [f32] {
        if self.len() < len {
            self.0.resize(len.div_ceil(LINE), Line::zeroed());
        }
        &mut self[..len]
    }

    /// Forgets the contents and keeps the memory.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
