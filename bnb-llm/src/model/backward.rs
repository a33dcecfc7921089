//! The one backward pass, from the final stream to the first layer.

use bnb::Tensor;

use super::Model;
use super::forward::LayerStore;
use super::layer::Tape;
use super::pass::Pass;
use crate::Result;

/// What each layer's forward pass leaves for its backward pass.
pub struct Tapes {
    /// Earlier layers keep only their input, which is gradient checkpointing.
    first_taped: usize,
    inputs: Vec<Tensor>,
    tapes: Vec<Tape>,
}

/// What linear layers have read, and the gradient of what they wrote. Calibration asks for these.
pub struct Recorded {
    /// The tensor of the first of those layers.
    pub name: String,
    /// There is none where `gradient` is that of the experts' weighted sum.
    pub input: Option<Tensor>,
    pub gradient: Tensor,
}

impl Tapes {
    /// Keeps the tapes of the last `taped_layers`. The other layers will run a second time.
    pub fn new(model: &Model, taped_layers: usize) -> Self {
        let first_taped = model.layers().len() - taped_layers;
        Self { first_taped, inputs: Vec::new(), tapes: Vec::new() }
    }
}

impl LayerStore for Tapes {
    fn keep(&mut self, layer: usize, tape: Tape) {
        if layer < self.first_taped {
            self.inputs.push(tape.into_input());
        } else {
            self.tapes.push(tape);
        }
    }
}

impl Model {
    /// Takes the `gradient` of the final stream back through all layers, and calls `after_layer`
    /// after each.
    pub(crate) fn backward(
        &self,
        pass: &mut Pass<'_>,
        mut gradient: Tensor,
        mut kept: Tapes,
        mut after_layer: impl FnMut(&mut Pass<'_>) -> Result<()>,
    ) -> Result<()> {
        for (index, layer) in self.layers().iter().enumerate().rev() {
            let tape = match kept.tapes.pop() {
                Some(tape) => tape,
                None => {
                    let stream = kept.inputs.pop().expect("a layer keeps its tape or its input");
                    let hidden = layer.enter(pass.queue, stream)?;
                    let (_, tape) =
                        layer.forward(pass, hidden, None, None, self.norm_after(index))?;
                    tape
                }
            };
            gradient = layer.backward(pass, gradient, tape)?;
            after_layer(pass)?;
        }
        Ok(())
    }
}
