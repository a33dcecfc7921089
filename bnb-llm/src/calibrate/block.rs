//! Quantizes one block, a projection at a time.
//!
//! The *teacher* is the model to imitate, and the *student* the one that is being made. Each linear
//! layer reads the student's activations, and is fitted to give the teacher's.

use std::mem::take;

use bnb::adapter::Adapter;
use bnb::convert::{Conversion, Layout, Warning};
use bnb::{Config4bit, Parts4bit, Queue, Tensor};

use super::gradients::SavedGradients;
use super::moments::{Aim, Moments};
use super::streams::{Pack, Stream};
use crate::Result;
use crate::matrix::{add_product, median, scale_rows, squared_rows};
use crate::model::{DecoderLayer, Loader, Model, Pass, Projection, Projections, Sublayer};

/// The most that a row of the stream counts for, in medians of the squared size.
const MAX_ROW_SQUARE: f32 = 100.0;

pub struct BlockJob<'a> {
    pub conversion: &'a Conversion<'a>,
    pub config: Config4bit,
    pub layout: &'a Layout,
    pub gradients: SavedGradients<'a>,
    /// The model without its blocks.
    pub ends: &'a Model,
    pub queue: &'a mut Queue,
    pub index: usize,
    pub teacher: &'a DecoderLayer,
    /// Loads the student, with the linear layers that are done.
    pub student: Loader<'a>,
    pub adapter: Option<&'a Adapter>,
    /// The codes and scales so far, by the name of their tensor.
    pub chosen: Vec<(String, Parts4bit)>,
    pub warnings: &'a mut Vec<Warning>,
}

/// One of a block's sublayers.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Mixer,
    FeedForward,
    InputGate,
}

/// What an output projection should write for a pack, and what each row counts.
struct Goal {
    outputs: Tensor,
    weights: Vec<f32>,
}

impl Step {
    fn of(self, block: &DecoderLayer) -> &Sublayer {
        match self {
            Self::Mixer => &block.mixer,
            Self::FeedForward => &block.feed_forward,
            Self::InputGate => block.input_gate.as_ref().expect("only some blocks take this step"),
        }
    }

    fn projections(self, block: &DecoderLayer) -> Projections<'_> {
        self.of(block).body.projections().expect("a mixture is quantized in another way")
    }
}

impl BlockJob<'_> {
    /// Takes the streams of both models through the block, and returns the student's block.
    pub fn run(&mut self, packs: &mut [Pack]) -> Result<DecoderLayer> {
        self.quantize_sublayer(Step::Mixer, packs)?;
        let student = match self.teacher.feed_forward.body.mixture() {
            Some(mixture) => self.quantize_mixture(mixture, packs)?,
            None => self.quantize_sublayer(Step::FeedForward, packs)?,
        };
        if self.teacher.input_gate.is_none() {
            return Ok(student);
        }
        drop(student);
        self.quantize_sublayer(Step::InputGate, packs)
    }

    pub fn load_student(&self) -> Result<DecoderLayer> {
        DecoderLayer::load(&self.student, self.index)
    }

    fn quantize_sublayer(&mut self, step: Step, packs: &mut [Pack]) -> Result<DecoderLayer> {
        let goals = self.quantize_input_projection(step, packs)?;
        let inner_rows = self.quantize_output_projection(step, packs, goals)?;

        let student = self.load_student()?;
        for (pack, rows) in packs.iter_mut().zip(inner_rows) {
            // An output projection needs no layer input, so the mixer's pass serves every step.
            let mut pass = pack.pass(self.ends, self.queue, &student.mixer, &pack.student)?;
            let update = step.projections(&student).output.forward(&mut pass, &rows)?;
            pack.student.rows = add(self.queue, step.of(&student), &pack.student.rows, &update)?;
        }
        Ok(student)
    }

    /// Fits it to give from the student's inputs what the teacher's gives from its own.
    ///
    /// On the way, it takes the teacher's streams past the sublayer, and returns each pack's goal.
    fn quantize_input_projection(&mut self, step: Step, packs: &mut [Pack]) -> Result<Vec<Goal>> {
        let teacher = step.of(self.teacher);
        let projections = step.projections(self.teacher);
        let projection = projections.input;
        let width = projection.inputs();
        let mut moments = Moments::new(self.queue, width, Some((Aim::Inputs, width)))?;
        let mut output_moments = self.output_moments(projection, step == Step::FeedForward)?;

        let mut goals = Vec::new();
        for pack in packs {
            let pass = &mut pack.pass(self.ends, self.queue, teacher, &pack.teacher)?;
            pass.is_training = true;
            let teacher_input = teacher.before.forward(pass.queue, &pack.teacher.rows)?;
            let student_input = teacher.before.forward(pass.queue, &pack.student.rows)?;
            let inner = teacher.body.begin(pass, &teacher_input, None)?;
            let (update, tape) = teacher.body.finish(pass, inner)?;

            let grad_update =
                pack.gradient(pass.queue, self.gradients, &projections.output.name())?;
            let gradient = teacher.body.projected_gradient(pass, &grad_update, tape)?;
            let weights = output_moments.add(pass.queue, &gradient)?;
            moments.add(pass.queue, &student_input, Some(&teacher_input), Some(&weights))?;

            let next_stream = add(pass.queue, teacher, &pack.teacher.rows, &update)?;
            let outputs = wanted_outputs(pass.queue, teacher, projections.output, update, pack)?;
            goals.push(Goal { outputs, weights: stream_weights(pass.queue, &next_stream)? });
            pack.teacher = Stream { rows: next_stream, lent_pages: take(&mut pass.lent_pages) };
        }
        self.quantize(projection, moments, output_moments)?;
        Ok(goals)
    }

    /// Fits it to write the `goals`, and returns the student's rows that it reads in each pack.
    fn quantize_output_projection(
        &mut self,
        step: Step,
        packs: &mut [Pack],
        goals: Vec<Goal>,
    ) -> Result<Vec<Tensor>> {
        let projection = step.projections(self.teacher).output;
        let aims = (Aim::Outputs, self.ends.decoder().hidden_size);
        let mut moments = Moments::new(self.queue, projection.inputs(), Some(aims))?;
        let mut output_moments = self.output_moments(projection, false)?;
        let student = self.load_student()?;
        let mut inner_rows = Vec::new();
        for (pack, goal) in packs.iter_mut().zip(goals) {
            let pass = &mut pack.pass(self.ends, self.queue, step.of(&student), &pack.student)?;
            let rows = inner_rows_of(pass, step.of(&student), &pack.student.rows)?;
            let gradient = pack.gradient(pass.queue, self.gradients, &projection.name())?;
            let mut weights = output_moments.add(pass.queue, &gradient)?;
            for (weight, in_stream) in weights.iter_mut().zip(goal.weights) {
                *weight *= in_stream;
            }
            moments.add(pass.queue, &rows, Some(&goal.outputs), Some(&weights))?;
            inner_rows.push(rows);
            pack.student.lent_pages = take(&mut pass.lent_pages);
        }
        drop(student);
        self.quantize(projection, moments, output_moments)?;
        Ok(inner_rows)
    }
}

/// What a sublayer's output projection reads.
pub fn inner_rows_of(pass: &mut Pass<'_>, sublayer: &Sublayer, stream: &Tensor) -> Result<Tensor> {
    let input = sublayer.before.forward(pass.queue, stream)?;
    Ok(sublayer.body.begin(pass, &input, None)?.rows)
}

/// The stream after a sublayer whose body gave `update`.
pub fn add(
    queue: &mut Queue,
    sublayer: &Sublayer,
    stream: &Tensor,
    update: &Tensor,
) -> Result<Tensor> {
    let no_norm = sublayer.after.identity();
    Ok(sublayer.add(queue, stream, update, &no_norm, bnb::DType::F32)?.stream)
}

/// What the student's `output` projection should write, before its bias.
///
/// That is the teacher's `update`, and also the gap between the two streams if the sublayer can
/// close that. It cannot where a norm follows it.
fn wanted_outputs(
    queue: &mut Queue,
    sublayer: &Sublayer,
    output: &Projection,
    update: Tensor,
    pack: &Pack,
) -> Result<Tensor> {
    let rows = update.rows();
    let mut outputs = update;
    if sublayer.after.is_identity() {
        for (stream, sign) in [(&pack.teacher, 1.0), (&pack.student, -1.0)] {
            let term =
                scale_rows(queue, &stream.rows, &vec![sign / sublayer.residual_scale; rows])?;
            queue.add(&mut outputs, &term)?;
        }
    }
    if let Some(bias) = output.bias(queue)? {
        let ones = queue.upload_tensor(&vec![1f32; rows], [rows, 1])?;
        add_product(queue, -1.0, [ones.matrix(), bias.matrix()], outputs.matrix_mut())?;
    }
    Ok(outputs)
}

/// What an error in each row of the stream counts for.
///
/// The next norm divides by a row's size, and a few rows are thousands of times the rest.
fn stream_weights(queue: &Queue, stream: &Tensor) -> Result<Vec<f32>> {
    let squares = squared_rows(queue, stream)?;
    let limit = MAX_ROW_SQUARE * median(squares.iter().copied());
    let weight = |&square: &f32| if square > limit { limit / square } else { 1.0 };
    Ok(squares.iter().map(weight).collect())
}
