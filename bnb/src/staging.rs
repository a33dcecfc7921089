//! Device memory for copies of host slices. It is kept, because a free waits for the whole device.

use bnb_core::{Buffer, DType, Element, Queue, Result, ViewMut};

/// Spares small calls a run of ever larger allocations.
const MIN_BYTES: usize = 64 << 10;
/// Beyond this, a copy takes far longer than an allocation, and the memory is worth more.
const MAX_KEPT_BYTES: usize = 256 << 20;

#[derive(Default)]
pub(crate) struct Staging(Option<Buffer>);

impl Staging {
    /// Room for as many elements as `values` has, with unspecified contents.
    pub fn room_for<T: Element>(&mut self, queue: &Queue, values: &[T]) -> Result<ViewMut<'_>> {
        let bytes = size_of_val(values);
        // A buffer that is too small is freed before the next one is allocated.
        let kept = self.0.take().filter(|kept| kept.len() >= bytes);
        let buffer = match kept {
            Some(kept) => kept,
            None if bytes > MAX_KEPT_BYTES => queue.allocate(DType::U8, bytes)?,
            None => queue
                .allocate(DType::U8, bytes.max(MIN_BYTES).next_power_of_two())
                .or_else(|_| queue.allocate(DType::U8, bytes))?,
        };
        self.0.insert(buffer).view_mut().slice(0..bytes)?.cast(T::DTYPE)
    }

    /// Frees memory that is too large to keep.
    pub fn trim(&mut self) {
        self.0.take_if(|buffer| buffer.len() > MAX_KEPT_BYTES);
    }
}
