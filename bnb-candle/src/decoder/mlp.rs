//! The gated MLP half of a block.

use super::block::{Scratch, Tape};
use super::config::Config;
use super::loader::Loader;
use super::norm::Norm;
use super::projection::Projection;
use crate::Result;
use crate::kernels::{Buffer, Host, gradient, vector};

pub struct Mlp {
    norm: Norm,
    gate_up: Projection,
    down: Projection,
    width: usize,
}

impl Mlp {
    pub fn load(loader: &Loader, config: &Config, block: &str) -> Result<Self> {
        let (width, parent) = (config.intermediate, format!("{block}.mlp"));
        let parts = [("gate_proj", width), ("up_proj", width)];
        Ok(Self {
            norm: loader.norm(&format!("{block}.post_attention_layernorm"), config.hidden)?,
            gate_up: loader.projection(&parent, &parts, config.hidden, config.mlp_bias)?,
            down: loader.projection(
                &parent,
                &[("down_proj", config.hidden)],
                width,
                config.mlp_bias,
            )?,
            width,
        })
    }

    pub fn projections(&self) -> [&Projection; 2] {
        [&self.gate_up, &self.down]
    }

    pub fn projections_mut(&mut self) -> [&mut Projection; 2] {
        [&mut self.gate_up, &mut self.down]
    }

    /// What to add to `hidden`.
    pub fn forward<'a>(
        &self,
        host: &Host,
        hidden: &[f32],
        scratch: &'a mut Scratch,
        tape: Option<&mut Tape>,
    ) -> Result<&'a [f32]> {
        let Scratch { narrow, projected, mixed, projection, .. } = scratch;
        let projected = match tape {
            Some(tape) => {
                host.copy(hidden, &mut tape.mlp_input);
                &mut tape.gate_up
            }
            None => projected,
        };
        let normed = self.norm.forward(host, hidden, narrow);
        let gate_up = self.gate_up.forward(host, normed, projected, projection)?;
        Ok(self.down.forward(host, self.gate(host, gate_up, mixed), narrow, projection)?)
    }

    /// Takes `gradient` from after this half to before it.
    pub fn backward(
        &mut self,
        host: &Host,
        tape: &Tape,
        gradient: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Scratch { narrow, projected, mixed, projection, gradient: spare, .. } = scratch;
        let (width, tokens) = (self.width, gradient.len() / self.gate_up.inputs());
        let input = &tape.mlp_input[..gradient.len()];
        let gate_up = &tape.gate_up[..tokens * 2 * width];

        let gated = self.gate(host, gate_up, mixed);
        let grad_gated = self.down.backward(host, gated, gradient, spare, projection)?;
        let grad_gate_up = projected.first(gate_up.len());
        host.for_each_row(grad_gate_up, 2 * width, |index, row| {
            let gate_up = &gate_up[index * 2 * width..][..2 * width];
            gradient::swiglu(host.arch, row, gate_up, &grad_gated[index * width..][..width]);
        });

        let normed = self.norm.forward(host, input, narrow);
        let grad_normed = self.gate_up.backward(host, normed, grad_gate_up, spare, projection)?;
        self.norm.add_backward(host, input, grad_normed, gradient);
        Ok(())
    }

    fn gate<'a>(&self, host: &Host, gate_up: &[f32], output: &'a mut Buffer) -> &'a [f32] {
        let (width, output) = (self.width, output.first(gate_up.len() / 2));
        host.for_each_row(output, width, |index, row| {
            let (gate, up) = gate_up[index * 2 * width..][..2 * width].split_at(width);
            vector::swiglu(host.arch, row, gate, up);
        });
        output
    }
}
