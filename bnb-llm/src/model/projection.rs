//! Linear layers that read the same input. Adapters hook in here, by each module's name.

use std::ops::Range;

use bnb::family::Module;
use bnb::network::Assign;
use bnb::{Linear, Precision, Queue, Tensor, Weight};

use super::loader::Loader;
use super::lora::Backward;
use super::many_loras;
use super::pass::{AdaptedRows, Pass};
use crate::Result;
use crate::matrix::{assign, copy, zeros};

/// Computes a layer's input again, which costs less than keeping it for the backward pass.
pub type Recompute<'a> = &'a dyn Fn(&mut Queue) -> Result<Tensor>;

/// Writes the outputs of its modules side by side in each row.
pub struct Projection {
    /// One for each part, or one for all if their weights could be stacked. A stacked layer
    /// prepares the input and wakes the threads only once.
    linears: Vec<Linear>,
    pub parts: Vec<Part>,
}

/// One module of a projection.
pub struct Part {
    pub module: Module,
    /// Where its outputs are in the projection's rows.
    pub columns: Range<usize>,
}

impl Part {
    pub fn name(&self) -> &String {
        &self.module.name
    }
}

impl Projection {
    pub fn load(loader: &Loader<'_>, modules: Vec<Module>) -> Result<Self> {
        let mut parts = Vec::new();
        let mut weights = Vec::new();
        let mut biases = Vec::new();
        let mut outputs = 0;
        for module in modules {
            weights.push(loader.weight(&module.weight())?);
            match module.bias() {
                Some(bias) => biases.extend(loader.checkpoint.floats::<f32>(&bias)?),
                None => biases.extend(std::iter::repeat_n(0.0, module.outputs)),
            }
            let columns = outputs..outputs + module.outputs;
            outputs = columns.end;
            parts.push(Part { module, columns });
        }

        let has_bias = parts.iter().any(|part| part.module.has_bias);
        let linear =
            |weight, columns: Range<usize>| Linear::new(weight, has_bias.then(|| &biases[columns]));
        let mut linears = Vec::new();
        match loader.join(&weights)? {
            Some(stacked) => linears.push(linear(stacked, 0..outputs)?),
            None => {
                for (weight, part) in weights.into_iter().zip(&parts) {
                    linears.push(linear(weight, part.columns.clone())?);
                }
            }
        }
        Ok(Self { linears, parts })
    }

    /// The name of its first module's weight, by which a recording knows it.
    pub fn name(&self) -> String {
        self.parts[0].module.weight()
    }

    pub fn inputs(&self) -> usize {
        self.parts[0].module.inputs
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.module.outputs).sum()
    }

    pub fn has_int8_layers(&self) -> bool {
        self.linears.iter().any(|linear| matches!(linear.weight(), Weight::Int8(_)))
    }

    /// Whether it is one 4-bit product, which on matrix units has no use for more than bf16's digits.
    pub fn is_four_bit(&self) -> bool {
        /// Shorter runs go to kernels that multiply in f32.
        const GROUP: usize = 64;
        let [linear] = self.linears.as_slice() else { return false };
        matches!(linear.weight(), Weight::FourBit(_)) && self.inputs().is_multiple_of(GROUP)
    }

    /// What a projection of one module adds to each row, if anything.
    pub fn bias(&self, queue: &mut Queue) -> Result<Option<Tensor>> {
        if !self.parts[0].module.has_bias {
            return Ok(None);
        }
        let input = zeros(queue, [1, self.inputs()])?;
        Ok(Some(self.linears[0].forward_on(queue, &input, Precision::Strict)?))
    }

    pub fn forward(&self, pass: &mut Pass<'_>, input: &Tensor) -> Result<Tensor> {
        let mut output = self.forward_frozen(pass, input)?;
        let device = self.linears[0].weight().device();
        if many_loras::is_worthwhile(pass, device) {
            many_loras::forward(pass, device, &self.parts, input, &mut output)?;
            return Ok(output);
        }
        for AdaptedRows { lora, rows } in pass.adapted_rows() {
            lora.forward(pass, &self.parts, rows, input, &mut output)?;
        }
        Ok(output)
    }

    fn forward_frozen(&self, pass: &mut Pass<'_>, input: &Tensor) -> Result<Tensor> {
        let batch = Some(pass.batch);
        if let [linear] = self.linears.as_slice() {
            let mut output = pass.queue.floats([input.rows(), self.outputs()])?;
            linear.forward_to(pass.queue, input, pass.precision, batch, &mut output)?;
            return Ok(output);
        }
        let mut output = pass.queue.floats([input.rows(), self.outputs()])?;
        for (linear, part) in self.linears.iter().zip(&self.parts) {
            let own = linear.forward_batch(pass.queue, input, pass.precision, batch)?;
            let place = output.matrix_mut().with_columns(part.columns.clone());
            assign(pass.queue, own.matrix(), place)?;
        }
        Ok(output)
    }

    /// The gradient of the input. It calls `input` only for an adapter or a recording.
    pub fn backward(
        &self,
        pass: &mut Pass<'_>,
        grad_output: &Tensor,
        input: Recompute<'_>,
    ) -> Result<Tensor> {
        pass.record(|| self.name(), Some(input), grad_output)?;
        let mut grad_input = self.backward_frozen(pass, grad_output)?;
        let lora = pass.trained_lora();
        if lora.is_some_and(|lora| self.parts.iter().any(|part| lora.changes(&part.module))) {
            let input = input(pass.queue)?;
            self.backward_lora(pass, &input, grad_output, &mut grad_input)?;
        }
        Ok(grad_input)
    }

    /// The same for an input that was kept.
    pub fn backward_from(
        &self,
        pass: &mut Pass<'_>,
        grad_output: &Tensor,
        input: &Tensor,
    ) -> Result<Tensor> {
        let copied = |queue: &mut Queue| copy(queue, input.matrix());
        pass.record(|| self.name(), Some(&copied), grad_output)?;
        let mut grad_input = self.backward_frozen(pass, grad_output)?;
        self.backward_lora(pass, input, grad_output, &mut grad_input)?;
        Ok(grad_input)
    }

    fn backward_frozen(&self, pass: &mut Pass<'_>, grad_output: &Tensor) -> Result<Tensor> {
        if let [linear] = self.linears.as_slice() {
            return Ok(linear.backward_on(pass.queue, grad_output, pass.precision)?);
        }
        let mut grad_input = pass.queue.floats([grad_output.rows(), self.inputs()])?;
        for (index, (linear, part)) in self.linears.iter().zip(&self.parts).enumerate() {
            let own = copy(pass.queue, grad_output.matrix().with_columns(part.columns.clone()))?;
            let share = linear.backward_on(pass.queue, &own, pass.precision)?;
            pass.queue.run(Assign {
                source: Some(share.matrix()),
                accumulate: index > 0,
                output: grad_input.matrix_mut(),
            })?;
        }
        Ok(grad_input)
    }

    /// Adds to the adapter's own gradient, and its share to `grad_input`.
    fn backward_lora(
        &self,
        pass: &mut Pass<'_>,
        input: &Tensor,
        grad_output: &Tensor,
        grad_input: &mut Tensor,
    ) -> Result<()> {
        let Some(lora) = pass.trained_lora() else { return Ok(()) };
        for part in &self.parts {
            lora.backward(pass, part, Backward { input, grad_output, grad_input })?;
        }
        Ok(())
    }
}
