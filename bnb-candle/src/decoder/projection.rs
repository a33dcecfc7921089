//! Linear layers that read the same input.

use std::ops::Range;

use bnb::Linear;

use super::lora::{Lora, Rows};
use crate::Result;
use crate::kernels::{Buffer, Host};

/// Writes the outputs of its layers side by side in each row. Layers whose weights could be
/// stacked have become one, which prepares the input and wakes the threads only once.
pub struct Projection {
    layers: Vec<Linear>,
    modules: Vec<Module>,
    inputs: usize,
    outputs: usize,
}

/// A linear layer as the checkpoint knows it, whether or not it was stacked.
pub struct Module {
    pub name: String,
    pub inputs: usize,
    /// Its place in the projection's rows.
    pub columns: Range<usize>,
    pub lora: Option<Lora>,
}

/// Intermediate values, shared by all projections.
#[derive(Default)]
pub struct Workspace {
    /// The outputs of one layer among several.
    part: Buffer,
    /// That layer's share of the input's gradient.
    share: Buffer,
    lora: Buffer,
}

impl Projection {
    /// `parts` names the modules of `parent` that `layers` hold, each with its number of outputs.
    pub fn new(layers: Vec<Linear>, parent: &str, parts: &[(&str, usize)]) -> Self {
        let (inputs, mut outputs) = (layers[0].in_features(), 0);
        let mut modules = Vec::new();
        for (name, width) in parts {
            let (name, columns) = (format!("{parent}.{name}"), outputs..outputs + width);
            outputs = columns.end;
            modules.push(Module { name, inputs, columns, lora: None });
        }
        Self { layers, modules, inputs, outputs }
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    pub fn modules_mut(&mut self) -> &mut [Module] {
        &mut self.modules
    }

    /// The projected rows of `input`, kept in `output`.
    pub fn forward<'a>(
        &self,
        host: &Host,
        input: &[f32],
        output: &'a mut Buffer,
        workspace: &mut Workspace,
    ) -> Result<&'a mut [f32]> {
        let rows = input.len() / self.inputs;
        let output = output.first(rows * self.outputs);
        if let [layer] = self.layers.as_slice() {
            layer.forward_into(input, output, host.precision)?;
        } else {
            for (layer, Module { columns, .. }) in self.layers.iter().zip(&self.modules) {
                let width = columns.len();
                let part = workspace.part.first(rows * width);
                layer.forward_into(input, part, host.precision)?;
                host.for_each_row(output, self.outputs, |index, row| {
                    row[columns.clone()].copy_from_slice(&part[index * width..][..width]);
                });
            }
        }
        for Module { columns, lora, .. } in &self.modules {
            if let Some(lora) = lora {
                let rows = Rows { input, stride: self.outputs, column: columns.start };
                lora.forward(host, rows, output, &mut workspace.lora);
            }
        }
        Ok(output)
    }

    /// The gradient of `input`, kept in `grad_input`. Adds to the gradients of the adapters.
    pub fn backward<'a>(
        &mut self,
        host: &Host,
        input: &[f32],
        grad_output: &[f32],
        grad_input: &'a mut Buffer,
        workspace: &mut Workspace,
    ) -> Result<&'a mut [f32]> {
        let grad_input = grad_input.first(input.len());
        if let [layer] = self.layers.as_slice() {
            layer.backward_into(grad_output, grad_input, host.precision)?;
        } else {
            grad_input.fill(0.0);
            for (layer, Module { columns, .. }) in self.layers.iter().zip(&self.modules) {
                let part = workspace.part.first(input.len() / self.inputs * columns.len());
                host.for_each_row(part, columns.len(), |index, row| {
                    row.copy_from_slice(&grad_output[index * self.outputs..][columns.clone()]);
                });
                let share = workspace.share.first(input.len());
                layer.backward_into(part, share, host.precision)?;
                host.add(grad_input, share);
            }
        }
        for Module { columns, lora, .. } in &mut self.modules {
            if let Some(lora) = lora {
                let rows = Rows { input, stride: self.outputs, column: columns.start };
                lora.backward(host, rows, grad_output, grad_input, &mut workspace.lora);
            }
        }
        Ok(grad_input)
    }
}
