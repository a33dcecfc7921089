//! Root-mean-square normalization.

use crate::kernels::{Buffer, Host, vector};

pub struct Norm {
    weight: Vec<f32>,
    epsilon: f32,
}

impl Norm {
    pub fn new(weight: Vec<f32>, epsilon: f32) -> Self {
        Self { weight, epsilon }
    }

    /// The normalized rows of `input`, kept in `output`.
    pub fn forward<'a>(&self, host: &Host, input: &[f32], output: &'a mut Buffer) -> &'a [f32] {
        let (width, output) = (self.weight.len(), output.first(input.len()));
        host.for_each_row(output, width, |index, row| {
            row.copy_from_slice(&input[index * width..][..width]);
            self.in_place(host, row);
        });
        output
    }

    /// Normalizes `rows` on the calling thread.
    pub fn in_place(&self, host: &Host, rows: &mut [f32]) {
        for row in rows.chunks_exact_mut(self.weight.len()) {
            vector::rms_norm(host.arch, row, &self.weight, self.epsilon);
        }
    }
}
