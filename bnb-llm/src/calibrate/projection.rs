//! Chooses the codes of modules that read the same input, once their moments are known.

use bnb::convert::Warning;
use bnb::family::Module;
use bnb::{Config4bit, DType, Parts4bit, Tensor4bit};

use super::block::BlockJob;
use super::moments::{Aim, Moments};
use super::outputs::OutputMoments;
use super::problem::{Problem, Target};
use super::rounding::{Codes, Scales, searches_scales};
use crate::Result;
use crate::matrix::{median, product, squared_rows};
use crate::model::Projection;

/// What a direction that an adapter reads counts for, in medians of the Hessian's diagonal.
const ADAPTER_WEIGHT: f32 = 250.0;

impl BlockJob<'_> {
    /// Whether the tensor `name` gets codes.
    pub fn quantizes(&self, name: &str) -> bool {
        self.conversion.quantizes(name) && !self.layout.in_float.contains(name)
    }

    pub fn config_of(&self, name: &str) -> Config4bit {
        self.layout.config(name, self.config)
    }

    /// Sums of zero for the quantized modules of `projection`, which `is_gate_up` of an MLP or not.
    pub fn output_moments(
        &mut self,
        projection: &Projection,
        is_gate_up: bool,
    ) -> Result<OutputMoments> {
        let parts = projection.parts.iter().filter(|part| self.quantizes(&part.module.weight()));
        let outputs: Vec<_> = parts.map(|part| part.columns.clone()).collect();
        if is_gate_up {
            return OutputMoments::gate_up(self.queue, outputs, projection.outputs());
        }
        OutputMoments::apart(self.queue, outputs)
    }

    /// `inputs` are the moments of what `projection` reads, and `outputs` those of its gradient.
    pub fn quantize(
        &mut self,
        projection: &Projection,
        mut inputs: Moments,
        outputs: OutputMoments,
    ) -> Result<()> {
        let named = projection.parts.iter().map(|part| (part.module.weight(), &part.columns));
        let quantized: Vec<_> = named.filter(|(name, _)| self.quantizes(name)).collect();
        let mut block_sizes = quantized.iter().map(|(name, _)| self.config_of(name).block_size);
        let Some(block_size) = block_sizes.next() else { return Ok(()) };
        let searches = block_sizes.all(|other| other == block_size)
            && searches_scales(block_size, projection.inputs());

        let modules: Vec<_> = projection.parts.iter().map(|part| &part.module).collect();
        self.stress_adapter(&modules, &mut inputs)?;
        let problem = match Problem::new(self.queue, inputs, searches.then_some(block_size))? {
            Ok(problem) => problem,
            Err(reason) => {
                return quantized.iter().try_for_each(|(name, _)| self.round_plainly(name, reason));
            }
        };

        let importance = problem.hessian.importance();
        let scales = if searches { Scales::Searched } else { Scales::Fitted(&importance) };
        let mut matrices = Vec::new();
        for (name, _) in &quantized {
            let mut weights = self.conversion.floats(name)?;
            problem.correct(self.queue, &mut weights)?;
            let config = self.config_of(name);
            let codes = Codes::new(self.ends.device(), config, &weights, importance.len(), scales);
            matrices.push((weights, codes));
        }
        let mut targets = Vec::new();
        for ((weights, codes), &(_, outputs)) in matrices.iter_mut().zip(&quantized) {
            targets.push(Target { outputs: outputs.clone(), weights, codes, first_row: 0 });
        }
        let bands = outputs.factor(self.queue)?;
        problem.round(self.queue, &mut targets, &bands)?;
        for ((_, codes), (name, _)) in matrices.into_iter().zip(&quantized) {
            self.keep(name, codes)?;
        }
        Ok(())
    }

    /// Adds the directions that an adapter reads as rows of great weight.
    ///
    /// Its change is far under a step of the grid. Rounding would keep it only for inputs like the
    /// samples, and drop what it has learnt about other text.
    fn stress_adapter(&mut self, modules: &[&Module], moments: &mut Moments) -> Result<()> {
        let changes = modules.iter().filter_map(|module| self.adapter?.layer(&module.name));
        let directions: Vec<f32> = changes.flat_map(|change| change.a()).copied().collect();
        if directions.is_empty() {
            return Ok(());
        }
        let width = modules[0].inputs;
        let directions =
            self.queue.upload_tensor(&directions, [directions.len() / width, width])?;

        let gram = self.queue.download::<f32>(&moments.gram)?;
        let typical = median(gram.into_iter().step_by(width + 1));
        let weight =
            |square: f32| if square > 0.0 { ADAPTER_WEIGHT * typical / square } else { 0.0 };
        let weights: Vec<_> =
            squared_rows(self.queue, &directions)?.into_iter().map(weight).collect();

        // A layer that aims at outputs should give for these rows what it gives now.
        let mut outputs = None;
        if let (Some((Aim::Outputs, _)), [module]) = (&moments.cross, modules) {
            let floats = self.conversion.floats(&module.weight())?;
            let matrix = self.queue.upload_tensor(&floats, [module.outputs, width])?;
            outputs = Some(product(self.queue, directions.matrix(), matrix.matrix().transpose())?);
        }
        let aims = outputs.as_ref().unwrap_or(&directions);
        moments.add(self.queue, &directions, Some(aims), Some(&weights))
    }

    /// Makes `codes` the tensor `name`, in the output and in the student.
    pub fn keep(&mut self, name: &str, codes: Codes) -> Result<()> {
        let shape = &self.converted_shape(name)?;
        match codes.into_parts(shape, DType::F32) {
            Some(parts) => self.keep_parts(name, parts),
            None => self.round_plainly(name, "its calibrated scales are not finite"),
        }
    }

    fn round_plainly(&mut self, name: &str, reason: &str) -> Result<()> {
        self.warnings.push(Warning::uncalibrated(name, reason));
        let weights = self.conversion.floats(name)?;
        let shape = &self.converted_shape(name)?;
        let rounded =
            Tensor4bit::quantize(self.ends.device(), &weights, shape, self.config_of(name))?;
        self.keep_parts(name, rounded.to_parts()?)
    }

    fn converted_shape(&self, name: &str) -> Result<Vec<usize>> {
        let checkpoint = self.student.checkpoint;
        Ok(checkpoint.converted_shape(checkpoint.tensor(name)?))
    }

    fn keep_parts(&mut self, name: &str, parts: Parts4bit) -> Result<()> {
        let weight = Tensor4bit::from_parts(self.ends.device(), parts.clone())?;
        self.student.replaced.insert(name.into(), weight.into());
        self.chosen.push((name.into(), parts));
        Ok(())
    }
}
