//! Disjoint rectangles of an output matrix, for threads to fill.

use std::marker::PhantomData;
use std::ops::Range;

use bnb_core::{DType, DeviceId, Element, FloatsMut, Result, ViewMut};

/// The sole right to write one rectangle of a row-major matrix.
pub struct Tile<'a> {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    first: *mut u8,
    size: [usize; 2],
    stride: usize,
    dtype: DType,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: a tile is a set of mutable slices of plain data.
unsafe impl Send for Tile<'_> {}

/// Cuts a host matrix with rows of `width`, which is not 0, into tiles of at most `size`.
pub fn tiles(
    matrix: ViewMut<'_>,
    width: usize,
    size: [usize; 2],
) -> Result<impl ExactSizeIterator<Item = Tile<'_>> + Send> {
    DeviceId::CPU.require("output", matrix.device())?;
    let (height, across) = (matrix.len() / width, width.div_ceil(size[1]));
    Ok((0..height.div_ceil(size[0]) * across).map(move |index| {
        let (top, left) = (index / across * size[0], index % across * size[1]);
        let (rows, columns) = (top..height.min(top + size[0]), left..width.min(left + size[1]));
        let (dtype, size) = (matrix.dtype(), [rows.len(), columns.len()]);
        let first = matrix.as_ptr().cast_mut().wrapping_add((top * width + left) * dtype.size());
        Tile { rows, columns, first, size, stride: width, dtype, borrow: PhantomData }
    }))
}

impl Tile<'_> {
    /// The tile's part of its own row `row`. `T` must be the matrix's type.
    #[inline(always)]
    pub fn row<T: Element>(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.size[0] && T::DTYPE == self.dtype);
        // SAFETY: the row lies in the matrix that `tiles` borrowed, and in no other tile.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.first.cast::<T>().add(row * self.stride),
                self.size[1],
            )
        }
    }

    /// The same, for a matrix of floats.
    #[inline(always)]
    pub fn floats(&mut self, row: usize) -> FloatsMut<'_> {
        match self.dtype {
            DType::F16 => FloatsMut::F16(self.row(row)),
            DType::BF16 => FloatsMut::BF16(self.row(row)),
            _ => FloatsMut::F32(self.row(row)),
        }
    }
}
