//! Linear layers that read the same input.

use bnb::Linear;

use crate::Result;
use crate::kernels::{Buffer, Host};

/// Writes the outputs of its layers side by side in each row. Layers whose weights could be
/// stacked have become one, which prepares the input and wakes the threads only once.
pub struct Projection {
    layers: Vec<Linear>,
    inputs: usize,
    outputs: usize,
}

impl Projection {
    pub fn new(layers: Vec<Linear>) -> Self {
        let inputs = layers[0].in_features();
        let outputs = layers.iter().map(Linear::out_features).sum();
        Self { layers, inputs, outputs }
    }

    /// The projected rows of `input`, kept in `output`.
    pub fn forward<'a>(
        &self,
        host: &Host,
        input: &[f32],
        output: &'a mut Buffer,
    ) -> Result<&'a mut [f32]> {
        let rows = input.len() / self.inputs;
        let len = rows * self.outputs;
        if let [layer] = self.layers.as_slice() {
            let output = output.first(len);
            layer.forward_into(input, output, host.precision)?;
            return Ok(output);
        }
        let (output, spare) = output.first(2 * len).split_at_mut(len);
        let mut column = 0;
        for layer in &self.layers {
            let width = layer.out_features();
            let part = &mut spare[..rows * width];
            layer.forward_into(input, part, host.precision)?;
            host.for_each_row(output, self.outputs, |index, row| {
                row[column..][..width].copy_from_slice(&part[index * width..][..width]);
            });
            column += width;
        }
        Ok(output)
    }
}
