//! Seeded data on the device for the cases to work on.

use bnb::{DType, Element, Result, bf16};
use bnb_core::format::CodeMap;
use bnb_core::{Buffer, Queue};

#[derive(Clone, Copy)]
pub enum Content {
    /// `bf16` between -1 and 1.
    Values,
    /// `f32` between 0.5 and 1.
    Scales,
    /// Any `u8`.
    Codes,
    /// `i8` between -127 and 127.
    Int8,
    /// `i32` of up to 16 bits.
    Sums,
    Map(&'static CodeMap),
}

#[derive(Clone, Copy)]
pub struct Operand {
    content: Content,
    len: usize,
    passes: usize,
}

impl Operand {
    /// One that a call reads or writes. Outputs are filled too, so that their pages exist.
    pub fn new(content: Content, len: usize) -> Self {
        Self { content, len, passes: 1 }
    }

    /// One that a call reads and then writes.
    pub fn updated(content: Content, len: usize) -> Self {
        Self { content, len, passes: 2 }
    }

    pub fn map(map: &'static CodeMap) -> Self {
        Self::new(Content::Map(map), map.len())
    }

    pub fn bytes(&self) -> usize {
        let dtype = match self.content {
            Content::Values => DType::BF16,
            Content::Scales | Content::Map(_) => DType::F32,
            Content::Codes => DType::U8,
            Content::Int8 => DType::I8,
            Content::Sums => DType::I32,
        };
        self.len * dtype.size()
    }

    /// The bytes that a call must move.
    pub fn traffic(&self) -> usize {
        self.bytes() * self.passes
    }

    pub fn create(&self, queue: &Queue) -> Result<Buffer> {
        let signed = |bits: u16| f32::from(bits.cast_signed()) / 32768.0;
        match self.content {
            Content::Values => self.random(queue, |bits| bf16::from_f32(signed(bits))),
            Content::Scales => self.random(queue, |bits| 0.75 + signed(bits) / 4.0),
            Content::Codes => self.random(queue, |bits| bits as u8),
            Content::Int8 => self.random(queue, |bits| (bits as i8).max(-127)),
            Content::Sums => self.random(queue, |bits| i32::from(bits.cast_signed())),
            Content::Map(map) => queue.upload(map),
        }
    }

    fn random<T: Element>(&self, queue: &Queue, from_bits: impl Fn(u16) -> T) -> Result<Buffer> {
        let (mut host, mut state) = (Buffer::host(T::DTYPE, self.len)?, 0u64);
        let values = host.view_mut().into_slice()?;
        values.fill_with(|| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            from_bits((state >> 48) as u16)
        });
        queue.upload(values)
    }
}

pub fn create(queue: &Queue, operands: &[Operand]) -> Result<Vec<Buffer>> {
    operands.iter().map(|operand| operand.create(queue)).collect()
}

pub fn duplicate(queue: &Queue, buffers: &[Buffer]) -> Result<Vec<Buffer>> {
    let duplicate = |buffer: &Buffer| {
        let mut copy = queue.allocate(buffer.dtype(), buffer.len())?;
        queue.copy(buffer.view(), copy.view_mut())?;
        Ok(copy)
    };
    buffers.iter().map(duplicate).collect()
}
