//! The low-rank change to one linear layer (Hu et al., 2021), and its gradients.

use std::sync::OnceLock;

use bnb::adapter::LoraLayer;

use crate::kernels::matmul::{self, Product, Strided};
use crate::kernels::{Buffer, Host, dots};

const TASK_ROWS: usize = 24;
const TASK_COLUMNS: usize = 128;

/// Adds `scale * input * A^T * B^T` to a layer's output.
pub struct Lora {
    layer: LoraLayer,
    /// `scale * B^T`, whose rows run along the output. Forgotten whenever B may change.
    scaled_b: OnceLock<Buffer>,
    /// Those of A and B. Empty unless the adapter is being trained.
    gradients: [Vec<f32>; 2],
}

/// A layer's input, and where its outputs lie in rows that it shares with other layers.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub input: &'a [f32],
    pub stride: usize,
    pub column: usize,
}

impl Lora {
    pub fn new(layer: LoraLayer) -> Self {
        Self { layer, scaled_b: OnceLock::new(), gradients: Default::default() }
    }

    pub fn layer(&self) -> &LoraLayer {
        &self.layer
    }

    /// Makes the gradients zero, which must precede the first [`Lora::backward`].
    pub fn zero_grad(&mut self) {
        for (gradient, values) in self.gradients.iter_mut().zip([self.layer.a(), self.layer.b()]) {
            gradient.clear();
            gradient.resize(values.len(), 0.0);
        }
    }

    /// The shape, values and gradient of A and of B.
    pub fn parameters(&mut self) -> [([usize; 2], &mut [f32], &[f32]); 2] {
        self.scaled_b.take();
        let (inputs, rank, outputs) = self.sizes();
        let ((a, b), [grad_a, grad_b]) = (self.layer.matrices_mut(), &self.gradients);
        [([rank, inputs], a, grad_a), ([outputs, rank], b, grad_b)]
    }

    pub fn forward(&self, host: &Host, rows: Rows, output: &mut [f32], scratch: &mut Buffer) {
        let (inputs, rank, outputs) = self.sizes();
        let input = Strided { values: rows.input, stride: inputs };
        let right = Strided { values: self.scaled_b(), stride: outputs };
        let low = scratch.first(rows.input.len() / inputs * rank);
        let tasks =
            output.chunks_mut(TASK_ROWS * rows.stride).zip(low.chunks_mut(TASK_ROWS * rank));
        host.for_each(tasks.enumerate(), |(task, (output, low))| {
            dots::write(
                host.arch,
                low,
                input.starting_at(task * TASK_ROWS, 0),
                self.layer.a(),
                inputs,
            );
            let left = Strided { values: low, stride: rank };
            let product = Product { left, right, depth: rank, columns: outputs };
            matmul::accumulate(host.arch, &mut output[rows.column..], rows.stride, product);
        });
    }

    /// Adds to `grad_input` and to the gradients of A and B.
    pub fn backward(
        &mut self,
        host: &Host,
        rows: Rows,
        grad_output: &[f32],
        grad_input: &mut [f32],
        scratch: &mut Buffer,
    ) {
        let (inputs, rank, outputs) = self.sizes();
        let input = Strided { values: rows.input, stride: inputs };
        let grad_output = Strided { values: &grad_output[rows.column..], stride: rows.stride };
        let low_len = rows.input.len() / inputs * rank;
        let sums_len = inputs.max(outputs).next_multiple_of(TASK_COLUMNS) * rank;
        let (sums, lows) = scratch.first(sums_len + 2 * low_len).split_at_mut(sums_len);
        let (low, grad_low) = lows.split_at_mut(low_len);

        let (a, scaled_b) = (self.layer.a(), self.scaled_b());
        let lows = low.chunks_mut(TASK_ROWS * rank).zip(grad_low.chunks_mut(TASK_ROWS * rank));
        let tasks = grad_input.chunks_mut(TASK_ROWS * inputs).zip(lows);
        host.for_each(tasks.enumerate(), |(task, (grad_input, (low, grad_low)))| {
            let first = task * TASK_ROWS;
            dots::write(host.arch, low, input.starting_at(first, 0), a, inputs);
            dots::write(host.arch, grad_low, grad_output.starting_at(first, 0), scaled_b, outputs);
            let left = Strided { values: grad_low, stride: rank };
            let right = Strided { values: a, stride: inputs };
            let product = Product { left, right, depth: rank, columns: inputs };
            matmul::accumulate(host.arch, grad_input, inputs, product);
        });

        let (scale, [grad_a, grad_b]) = (self.layer.scale(), &mut self.gradients);
        let mut sum = TokenSum { host, rank, sums };
        sum.visit(grad_low, input, inputs, |row, column, sum| grad_a[row * inputs + column] += sum);
        sum.visit(low, grad_output, outputs, |row, column, sum| {
            grad_b[column * rank + row] += scale * sum;
        });
    }

    fn sizes(&self) -> (usize, usize, usize) {
        (self.layer.in_features(), self.layer.rank(), self.layer.out_features())
    }

    fn scaled_b(&self) -> &[f32] {
        let (_, rank, outputs) = self.sizes();
        let scaled = self.scaled_b.get_or_init(|| {
            let mut scaled = Buffer::default();
            for (index, row) in scaled.first(rank * outputs).chunks_exact_mut(outputs).enumerate() {
                for (scaled, b) in row.iter_mut().zip(self.layer.b().chunks_exact(rank)) {
                    *scaled = self.layer.scale() * b[index];
                }
            }
            scaled
        });
        &scaled[..rank * outputs]
    }
}

/// Products that sum over the tokens. Threads share out their columns.
struct TokenSum<'a> {
    host: &'a Host,
    rank: usize,
    sums: &'a mut [f32],
}

impl TokenSum<'_> {
    /// Hands `visit` the row, column and value of each element of `low^T * wide`.
    fn visit(
        &mut self,
        low: &[f32],
        wide: Strided,
        width: usize,
        mut visit: impl FnMut(usize, usize, f32),
    ) {
        let (rank, arch) = (self.rank, self.host.arch);
        let sums = &mut self.sums[..width.next_multiple_of(TASK_COLUMNS) * rank];
        let columns = |task: usize| task * TASK_COLUMNS..width.min((task + 1) * TASK_COLUMNS);
        self.host.for_each(sums.chunks_mut(TASK_COLUMNS * rank).enumerate(), |(task, sums)| {
            sums.fill(0.0);
            let columns = columns(task);
            // A few tokens at a time stay in the cache for all rows of the result.
            for (index, low) in low.chunks(TASK_ROWS * rank).enumerate() {
                let left = Strided { values: low, stride: rank };
                let right = wide.starting_at(index * TASK_ROWS, columns.start);
                let product =
                    Product { left, right, depth: low.len() / rank, columns: columns.len() };
                matmul::accumulate_transposed(arch, sums, TASK_COLUMNS, product);
            }
        });
        for (index, sums) in sums.chunks_exact(TASK_COLUMNS).enumerate() {
            let row = index % rank;
            columns(index / rank).zip(sums).for_each(|(column, &sum)| visit(row, column, sum));
        }
    }
}
