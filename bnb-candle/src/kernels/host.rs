//! The threads and instructions that the decoder's own kernels run on.

use bnb::{Device, Precision};
use pulp::Arch;

use super::{Buffer, vector};

/// Fewer floats than this are not worth handing to another thread.
const FLOATS_PER_TASK: usize = 8192;

/// How a decoder computes.
pub struct Host {
    device: Device,
    pub arch: Arch,
    pub precision: Precision,
}

impl Host {
    pub fn new(device: &Device, precision: Precision) -> Self {
        // The setting that narrows the device's kernels narrows these too.
        let arch = arch_named(&std::env::var("BNB_CPU_KERNELS").unwrap_or_default());
        Self { device: device.clone(), arch, precision }
    }

    /// Runs `work` on each item, in any order, on the device's threads.
    pub fn for_each<I>(&self, items: I, work: impl Fn(I::Item) + Sync)
    where
        I: ExactSizeIterator + Send,
    {
        if items.len() < 2 {
            return items.for_each(work);
        }
        self.device.executor().for_each(items, work);
    }

    /// Runs `work` on each row of `matrix`, with the row's index.
    pub fn for_each_row(
        &self,
        matrix: &mut [f32],
        width: usize,
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let rows_per_task = FLOATS_PER_TASK.div_ceil(width);
        self.for_each(matrix.chunks_mut(rows_per_task * width).enumerate(), |(task, rows)| {
            for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                work(task * rows_per_task + index, row);
            }
        });
    }

    /// `sums += terms`.
    pub fn add(&self, sums: &mut [f32], terms: &[f32]) {
        let parts = sums.chunks_mut(FLOATS_PER_TASK).zip(terms.chunks(FLOATS_PER_TASK));
        self.for_each(parts, |(sums, terms)| vector::add_scaled(self.arch, sums, terms, 1.0));
    }

    /// A copy of `values`, kept in `output`.
    pub fn copy<'a>(&self, values: &[f32], output: &'a mut Buffer) -> &'a mut [f32] {
        let output = output.first(values.len());
        let parts = output.chunks_mut(FLOATS_PER_TASK).zip(values.chunks(FLOATS_PER_TASK));
        self.for_each(parts, |(output, values)| output.copy_from_slice(values));
        output
    }
}

fn arch_named(name: &str) -> Arch {
    match name.to_ascii_lowercase().as_str() {
        "portable" => Arch::Scalar,
        "avx2" => avx2().unwrap_or(Arch::Scalar),
        _ => Arch::new(),
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) fn avx2() -> Option<Arch> {
    pulp::x86::V3::try_new().map(Arch::V3)
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn avx2() -> Option<Arch> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_names_ignore_case() {
        assert!(matches!(arch_named("Portable"), Arch::Scalar));
    }
}
