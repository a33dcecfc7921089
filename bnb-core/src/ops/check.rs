use super::{Op, Operation};
use crate::{DType, DeviceId, Error, Result, View};

/// Checks the arguments of one operation against the device of its first.
#[derive(Clone, Copy)]
pub(super) struct Check(pub DeviceId);

impl Check {
    pub fn typed(self, what: &'static str, view: View<'_>, dtype: DType, len: usize) -> Result<()> {
        if view.dtype() != dtype {
            return Err(Error::DType { what, expected: dtype.name(), actual: view.dtype() });
        }
        if view.len() != len {
            return Err(Error::Length { what, expected: len, actual: view.len() });
        }
        self.0.require(what, view.device())
    }

    pub fn floats(self, what: &'static str, view: View<'_>, len: usize) -> Result<()> {
        if !view.dtype().is_float() {
            let expected = "float32, float16 or bfloat16";
            return Err(Error::DType { what, expected, actual: view.dtype() });
        }
        self.typed(what, view, view.dtype(), len)
    }

    pub fn accept(self, op: Op<'_>) -> Result<Operation<'_>> {
        Ok(Operation { op, device: self.0 })
    }
}

pub(super) fn area(what: &'static str, rows: usize, columns: usize) -> Result<usize> {
    rows.checked_mul(columns).ok_or(Error::Overflow { what })
}
