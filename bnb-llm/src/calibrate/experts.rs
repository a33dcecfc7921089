//! Quantizes the experts of a block, each on the rows that choose it.
//!
//! An expert sees too few rows to make up for earlier layers, so it only keeps its own outputs.

use std::iter::once;
use std::ops::Range;

use bnb::convert::Warning;
use bnb::family::{ExpertGroup, TensorShape};
use bnb::network::Activation;
use bnb::{FloatTensor, Linear, Precision, Queue, Tensor};
use nalgebra::DMatrix;

use super::block::{BlockJob, add, inner_rows_of};
use super::moments::Moments;
use super::outputs::{Band, OutputMoments, row_weights};
use super::problem::{Problem, Target};
use super::rounding::{Codes, Scales, searches_scales};
use super::streams::{Pack, Stream};
use crate::Result;
use crate::matrix::{assign, pick, pieces, rows_of_mut};
use crate::model::{
    DecoderLayer, Experts, Mixture, Mlp, SharedExpert, Slots, Sublayer, gate_backward,
};

/// The rows that go through an expert together.
const ROWS: usize = 512;

/// A tensor with the matrices of one expert or of all, while they are being rounded.
struct OpenTensor {
    name: String,
    /// Of each expert's matrix, with a row for each output.
    shape: [usize; 2],
    weights: Vec<f32>,
    /// Unless it stays in float.
    codes: Option<Codes>,
}

/// The rows of all the text as they reach a block's experts.
struct Routed {
    inputs: Tensor,
    /// Of the experts' weighted sum.
    gradients: Tensor,
    /// For each expert.
    slots: Vec<Slots>,
    /// The outputs of the down projections. All write to one stream, so they share these.
    down_bands: Vec<Band>,
}

/// Some of the rows that choose one expert.
struct ChosenRows {
    inputs: Tensor,
    /// Of the expert's outputs.
    gradients: Tensor,
}

/// What one expert is made of.
struct Expert<'a> {
    /// Its place in the tensors.
    index: usize,
    gate_up: &'a mut [OpenTensor],
    gate_up_bias: Option<&'a [f32]>,
    activation: Activation,
    down: &'a mut OpenTensor,
    slots: &'a Slots,
}

impl BlockJob<'_> {
    /// Takes the streams of both models past the mixture, and returns the student's block.
    pub fn quantize_mixture(
        &mut self,
        mixture: &Mixture,
        packs: &mut [Pack],
    ) -> Result<DecoderLayer> {
        self.quantize_experts(&mixture.experts, packs)?;
        if let Some(shared) = &mixture.shared {
            self.quantize_shared_expert(shared, packs)?;
        }

        let student = self.load_student()?;
        for pack in packs {
            pack.teacher.rows =
                self.past_mixture(pack, &self.teacher.feed_forward, &pack.teacher)?;
            pack.student.rows = self.past_mixture(pack, &student.feed_forward, &pack.student)?;
        }
        Ok(student)
    }

    fn past_mixture(
        &mut self,
        pack: &Pack,
        sublayer: &Sublayer,
        stream: &Stream,
    ) -> Result<Tensor> {
        let pass = &mut pack.pass(self.ends, self.queue, sublayer, stream)?;
        let update = inner_rows_of(pass, sublayer, &stream.rows)?;
        add(pass.queue, sublayer, &stream.rows, &update)
    }

    fn quantize_experts(&mut self, experts: &Experts, packs: &[Pack]) -> Result<()> {
        let mut tensors = experts.groups.iter().flat_map(ExpertGroup::tensors);
        if !tensors.any(|tensor| self.quantizes(&tensor.name)) {
            return Ok(());
        }
        let routed = self.route(experts, packs)?;
        let mut slots = routed.slots.iter();
        for group in &experts.groups {
            let gate_up = group.gate_up.iter().map(|tensor| self.open(tensor, group));
            let mut gate_up = gate_up.collect::<Result<Vec<_>>>()?;
            let mut down = self.open(&group.down, group)?;
            let biases = group.biases.as_ref().map(|own| self.conversion.floats(&own.gate_up.name));
            let biases = biases.transpose()?;
            let mut biases = biases.iter().flat_map(|all| all.chunks(2 * experts.config.width));
            for (index, slots) in slots.by_ref().take(group.experts).enumerate() {
                let expert = Expert {
                    index,
                    gate_up: &mut gate_up,
                    gate_up_bias: biases.next(),
                    activation: experts.config.activation,
                    down: &mut down,
                    slots,
                };
                self.quantize_expert(expert, &routed)?;
            }
            for OpenTensor { name, codes, .. } in gate_up.into_iter().chain([down]) {
                if let Some(codes) = codes {
                    self.keep(&name, codes)?;
                }
            }
        }
        Ok(())
    }

    fn quantize_expert(&mut self, mut expert: Expert<'_>, routed: &Routed) -> Result<()> {
        self.quantize_gate_up(&mut expert, routed)?;
        let rounded = expert.gate_up.iter().flat_map(|tensor| tensor.decoded(expert.index));
        let rounded = Vec::from_iter(rounded);

        // The down projection reads what the rounded gates and ups make of the rows.
        let rounded = self.linear(&rounded, routed.inputs.width(), expert.gate_up_bias)?;
        let mut moments = Moments::new(self.queue, expert.down.shape[1], None)?;
        for slots in pieces(expert.slots.rows.len(), ROWS) {
            let rows = routed.pick(self.queue, expert.slots, slots)?;
            let gate_up = rounded.forward_on(self.queue, &rows.inputs, Precision::Strict)?;
            let gated = self.queue.gate(&gate_up, expert.activation)?;
            let weights = row_weights(self.queue, &rows.gradients)?;
            moments.add(self.queue, &gated, None, Some(&weights))?;
        }
        self.round_expert(
            std::slice::from_mut(expert.down),
            expert.index,
            moments,
            &routed.down_bands,
        )
    }

    fn quantize_gate_up(&mut self, expert: &mut Expert<'_>, routed: &Routed) -> Result<()> {
        let hidden_size = routed.inputs.width();
        let matrices = expert.gate_up.iter().flat_map(|tensor| tensor.matrix(expert.index));
        let gate_up = Vec::from_iter(matrices.copied());
        let gate_up = self.linear(&gate_up, hidden_size, expert.gate_up_bias)?;
        let down = self.linear(expert.down.matrix(expert.index), expert.down.shape[1], None)?;

        let mut moments = Moments::new(self.queue, hidden_size, None)?;
        let quantized = Vec::from_iter(quantized_outputs(expert.gate_up));
        let mut outputs = OutputMoments::gate_up(self.queue, quantized, gate_up.out_features())?;
        for slots in pieces(expert.slots.rows.len(), ROWS) {
            let rows = routed.pick(self.queue, expert.slots, slots)?;
            let projected = gate_up.forward_on(self.queue, &rows.inputs, Precision::Strict)?;
            let grad_gated = down.backward_on(self.queue, &rows.gradients, Precision::Strict)?;
            let gradient = gate_backward(self.queue, expert.activation, projected, &grad_gated)?;
            let weights = outputs.add(self.queue, &gradient)?;
            moments.add(self.queue, &rows.inputs, None, Some(&weights))?;
        }
        let bands = outputs.factor(self.queue)?;
        self.round_expert(expert.gate_up, expert.index, moments, &bands)
    }

    fn linear(&self, weights: &[f32], inputs: usize, bias: Option<&[f32]>) -> Result<Linear> {
        let shape = [weights.len() / inputs, inputs];
        Ok(Linear::new(FloatTensor::new(self.ends.device(), weights, &shape)?, bias)?)
    }

    /// Sends the student's rows of all packs to their experts.
    fn route(&mut self, experts: &Experts, packs: &[Pack]) -> Result<Routed> {
        let hidden_size = self.ends.decoder().hidden_size;
        let rows = packs.iter().map(|pack| pack.student.rows.rows()).sum();
        let mut inputs = self.queue.floats([rows, hidden_size])?;
        let mut gradients = self.queue.floats([rows, hidden_size])?;
        let mut down_outputs = OutputMoments::apart(self.queue, once(0..hidden_size))?;
        let mut all_slots: Vec<_> = (0..experts.config.experts).map(|_| Slots::default()).collect();
        let mut start = 0;
        for pack in packs {
            let input = self.teacher.feed_forward.before.forward(self.queue, &pack.student.rows)?;
            let slots = experts.route(self.queue, &input)?.download(self.queue)?;
            for (all, own) in all_slots.iter_mut().zip(slots) {
                all.rows.extend(own.rows.iter().map(|row| row + start as i32));
                all.shares.extend(own.shares);
            }
            let input = experts.norms.before.forward(self.queue, &input)?;
            let end = start + input.rows();
            assign(self.queue, input.matrix(), rows_of_mut(&mut inputs, start..end)?)?;

            let gradient = pack.gradient(self.queue, self.gradients, &experts.down_name())?;
            down_outputs.add(self.queue, &gradient)?;
            assign(self.queue, gradient.matrix(), rows_of_mut(&mut gradients, start..end)?)?;
            start = end;
        }
        let down_bands = down_outputs.factor(self.queue)?;
        Ok(Routed { inputs, gradients, slots: all_slots, down_bands })
    }

    fn open(&self, tensor: &TensorShape, group: &ExpertGroup) -> Result<OpenTensor> {
        let &[.., rows, columns] = &tensor.shape[..] else { unreachable!("experts are matrices") };
        let device = self.ends.device();
        let mut weights = self.conversion.floats(&tensor.name)?;
        let config = self.config_of(&tensor.name);
        let mut codes = None;
        let searches = !group.is_transposed && searches_scales(config.block_size, columns);
        if self.quantizes(&tensor.name) {
            let all_alike = vec![1.0; columns];
            let scales = if searches { Scales::Searched } else { Scales::Fitted(&all_alike) };
            codes = Some(match group.is_transposed {
                true => Codes::transposed(device, config, &weights, [columns, rows]),
                false => Codes::new(device, config, &weights, columns, scales),
            });
        }
        let shape = if group.is_transposed { [columns, rows] } else { [rows, columns] };
        if group.is_transposed {
            for matrix in weights.chunks_mut(rows * columns) {
                // nalgebra stores a matrix by columns.
                let by_columns = DMatrix::from_row_slice(rows, columns, matrix);
                matrix.copy_from_slice(by_columns.as_slice());
            }
        }
        Ok(OpenTensor { name: tensor.name.clone(), shape, weights, codes })
    }

    /// Rounds the matrices of the expert with this `index`, whose outputs are side by side.
    fn round_expert(
        &mut self,
        tensors: &mut [OpenTensor],
        index: usize,
        inputs: Moments,
        bands: &[Band],
    ) -> Result<()> {
        let searched = tensors.iter().find_map(|tensor| tensor.codes.as_ref()?.searched_block());
        let problem = match inputs.rows {
            0 => Err("no token chose this expert"),
            _ => Problem::new(self.queue, inputs, searched)?,
        };
        let mut targets = Vec::new();
        for (place, OpenTensor { name, shape, weights, codes }) in tensors.iter_mut().enumerate() {
            let Some(codes) = codes else { continue };
            let [height, width] = *shape;
            let is_stack = weights.len() > height * width;
            let first_row = index * height;
            let weights = &weights[first_row * width..][..height * width];
            if let Err(reason) = problem {
                let name = if is_stack { format!("{name}[{index}]") } else { name.clone() };
                self.warnings.push(Warning::uncalibrated(&name, reason));
                codes.round_plainly(first_row..first_row + height, weights);
            }
            let outputs = place * height..(place + 1) * height;
            targets.push(Target { outputs, weights, codes, first_row });
        }
        problem.map_or(Ok(()), |problem| problem.round(self.queue, &mut targets, bands))
    }

    /// The shared expert reads every row, and its modules are ordinary linear layers.
    fn quantize_shared_expert(&mut self, shared: &SharedExpert, packs: &[Pack]) -> Result<()> {
        let sublayer = &self.teacher.feed_forward;
        let input_of = |queue: &mut Queue, pack: &Pack| {
            let input = sublayer.before.forward(queue, &pack.student.rows)?;
            shared.norms.before.forward(queue, &input)
        };
        let Mlp { gate_up, down, .. } = &shared.mlp;
        let mut moments = Moments::new(self.queue, gate_up.inputs(), None)?;
        let mut outputs = self.output_moments(gate_up, true)?;
        for pack in packs {
            let pass = &mut pack.pass(self.ends, self.queue, sublayer, &pack.student)?;
            let input = input_of(pass.queue, pack)?;
            let (_, tape) = shared.mlp.gate(pass, &input)?;
            let grad_output = pack.gradient(pass.queue, self.gradients, &down.name())?;
            let gradient = shared.mlp.gate_up_gradient(pass, &grad_output, tape)?;
            let weights = outputs.add(pass.queue, &gradient)?;
            moments.add(pass.queue, &input, None, Some(&weights))?;
        }
        self.quantize(gate_up, moments, outputs)?;

        if let Some(gate) = &shared.gate {
            let mut moments = Moments::new(self.queue, gate.inputs(), None)?;
            for pack in packs {
                let input = input_of(self.queue, pack)?;
                moments.add(self.queue, &input, None, None)?;
            }
            // It has one output, so there are no rows to couple and these sums may stay zero.
            let outputs = self.output_moments(gate, false)?;
            self.quantize(gate, moments, outputs)?;
        }

        let student = self.load_student()?;
        let mixture = student.feed_forward.body.mixture();
        let rounded = mixture.and_then(|mixture| mixture.shared.as_ref());
        let rounded = rounded.expect("the student is built like the teacher");
        let mut moments = Moments::new(self.queue, down.inputs(), None)?;
        let mut outputs = self.output_moments(down, false)?;
        for pack in packs {
            let pass = &mut pack.pass(self.ends, self.queue, sublayer, &pack.student)?;
            let input = input_of(pass.queue, pack)?;
            let (gated, _) = rounded.mlp.gate(pass, &input)?;
            let gradient = pack.gradient(pass.queue, self.gradients, &down.name())?;
            let weights = outputs.add(pass.queue, &gradient)?;
            moments.add(pass.queue, &gated, None, Some(&weights))?;
        }
        drop(student);
        self.quantize(down, moments, outputs)
    }
}

impl OpenTensor {
    fn matrix(&self, expert: usize) -> &[f32] {
        let len = self.shape[0] * self.shape[1];
        &self.weights[expert * len..][..len]
    }

    /// That matrix as it will be written.
    fn decoded(&self, expert: usize) -> Vec<f32> {
        let rows = expert * self.shape[0]..(expert + 1) * self.shape[0];
        self.codes.as_ref().map_or_else(|| self.matrix(expert).into(), |codes| codes.decode(rows))
    }
}

/// Which of the outputs of `tensors`, side by side, come from each one that is quantized.
fn quantized_outputs(tensors: &[OpenTensor]) -> impl Iterator<Item = Range<usize>> {
    let quantized = tensors.iter().enumerate().filter(|(_, tensor)| tensor.codes.is_some());
    quantized.map(|(place, tensor)| place * tensor.shape[0]..(place + 1) * tensor.shape[0])
}

impl Routed {
    /// The rows of some of an expert's `slots`.
    fn pick(&self, queue: &mut Queue, slots: &Slots, some: Range<usize>) -> Result<ChosenRows> {
        let indices = &slots.rows[some.clone()];
        let inputs = pick(queue, &self.inputs, indices, &vec![1.0; some.len()])?;
        let gradients = pick(queue, &self.gradients, indices, &slots.shares[some])?;
        Ok(ChosenRows { inputs, gradients })
    }
}
