//! Root-mean-square normalization.

use crate::kernels::{Buffer, Host, gradient, vector};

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

    /// Turns the `gradient` of the normalized rows into that of `input`, and adds it to `sums`.
    pub fn add_backward(&self, host: &Host, input: &[f32], gradient: &mut [f32], sums: &mut [f32]) {
        let width = self.weight.len();
        host.for_each_row(gradient, width, |index, row| {
            self.backward_in_place(host, &input[index * width..][..width], row);
        });
        host.add(sums, gradient);
    }

    /// Turns the `gradient` of the normalized rows into that of `input`, on the calling thread.
    pub fn backward_in_place(&self, host: &Host, input: &[f32], gradient: &mut [f32]) {
        let width = self.weight.len();
        for (input, row) in input.chunks_exact(width).zip(gradient.chunks_exact_mut(width)) {
            gradient::rms_norm(host.arch, row, input, &self.weight, self.epsilon);
        }
    }
}
