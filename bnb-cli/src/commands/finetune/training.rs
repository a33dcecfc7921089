//! The steps of a run, and everything that they change.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use bnb::Device;
use bnb::adapter::Adapter;
use bnb::optim::{Extras, Group, Optimizer, SavedState};
use bnb_candle::{Decoder, Trainer};

use super::data::Example;
use super::interrupt::Interrupt;
use super::schedule;

const MAX_GRADIENT_NORM: f64 = 1.0;
const LOSSES: &str = "losses";
const DIVERGED: &str = "the loss or its gradient is not finite; try a lower --lr";

pub struct Plan {
    pub steps: usize,
    pub batch: usize,
    pub seed: u64,
    pub peak_rate: f64,
}

/// What a batch gave. The gradient's elements stay in the trainer.
pub struct Gradient {
    pub loss: f32,
    pub tokens: usize,
    norm: f64,
}

pub struct Training {
    trainer: Trainer,
    optimizer: Optimizer,
    group: Group,
    /// One for each step so far.
    losses: Vec<f32>,
    base_model: Option<String>,
    parameter_count: usize,
}

impl Training {
    /// Starts from the new `adapter`, or from a state that was saved after that many steps.
    pub fn new(
        decoder: Decoder,
        device: &Device,
        mut adapter: Adapter,
        group: Group,
        resumed: Option<(&SavedState, usize)>,
    ) -> Result<Self> {
        let mut losses = Vec::new();
        if let Some((state, step)) = resumed {
            losses = state.tensor(LOSSES, &[step])?;
            for (module, layer) in &mut adapter.layers {
                let (a, b) = layer.matrices_mut();
                for (name, values) in saved_names(module).iter().zip([a, b]) {
                    let saved = state.tensor::<f32>(name, &[values.len()])?;
                    ensure!(saved.iter().all(|v| v.is_finite()), "the saved {name} is not finite");
                    values.copy_from_slice(&saved);
                }
            }
        }
        let mut trainer = Trainer::new(decoder, &adapter)?;
        let (mut optimizer, mut parameter_count) = (Optimizer::new(device), 0);
        let index = optimizer.add_group(group)?;
        for parameter in trainer.parameters() {
            optimizer.add_parameter(index, parameter.name, &parameter.shape)?;
            parameter_count += parameter.values.len();
        }
        if let Some((state, _)) = resumed {
            optimizer.load(state)?;
        }
        let base_model = adapter.base_model;
        Ok(Self { trainer, optimizer, group, losses, base_model, parameter_count })
    }

    /// The number of steps taken.
    pub fn step(&self) -> usize {
        self.losses.len()
    }

    pub fn losses(&self) -> &[f32] {
        &self.losses
    }

    pub fn parameter_count(&self) -> usize {
        self.parameter_count
    }

    /// The gradient for the next step, or `None` after the last step or a signal.
    ///
    /// In every case it fails unless the present weights give a finite loss on some example.
    pub fn gradient(
        &mut self,
        plan: &Plan,
        examples: &[Example],
        interrupt: &Interrupt,
    ) -> Result<Option<Gradient>> {
        let step = self.step();
        let batch =
            || schedule::batch(plan.seed, step, plan.batch, examples.len()).map(|at| &examples[at]);
        let targets: usize = batch().map(Example::targets).sum();
        let (weight, mut loss, mut tokens) = (1.0 / targets as f32, 0.0, 0);
        self.trainer.zero_grad();
        for example in batch() {
            match self.trainer.accumulate(&example.tokens, Some(&example.counted), weight) {
                Ok(sum) if (sum as f32).is_finite() => loss += sum,
                Ok(_) | Err(bnb_candle::Error::NotFinite) => bail!(DIVERGED),
                Err(error) => return Err(error.into()),
            }
            if step == plan.steps || interrupt.is_requested() {
                return Ok(None);
            }
            tokens += example.tokens.len();
        }
        let squares = self.trainer.parameters().map(|parameter| {
            parameter.gradients.iter().map(|&g| f64::from(g) * f64::from(g)).sum::<f64>()
        });
        let norm = squares.sum::<f64>().sqrt();
        ensure!(norm.is_finite(), DIVERGED);
        Ok(Some(Gradient { loss: (loss / targets as f64) as f32, tokens, norm }))
    }

    /// Takes the step for which `gradient` was computed.
    pub fn update(&mut self, plan: &Plan, gradient: &Gradient) -> Result<()> {
        let mut config = self.group.config;
        config.learning_rate = plan.peak_rate * schedule::rate_factor(self.step(), plan.steps);
        config.gradient_scale = (MAX_GRADIENT_NORM / gradient.norm).min(1.0);
        self.optimizer.set_config(0, config)?;
        for parameter in self.trainer.parameters() {
            self.optimizer.step(parameter.name, parameter.values, parameter.gradients)?;
        }
        self.losses.push(gradient.loss);
        Ok(())
    }

    pub fn adapter(&self) -> Result<Adapter> {
        let mut adapter = self.trainer.adapter()?;
        adapter.base_model.clone_from(&self.base_model);
        Ok(adapter)
    }

    /// Replaces `file` with all that [`Training::new`] resumes from, and the caller's `extras`.
    pub fn save<'a>(
        &'a self,
        file: &Path,
        adapter: &'a Adapter,
        mut extras: Extras<'a>,
    ) -> Result<()> {
        extras.insert_tensor(LOSSES, &[self.step()], &self.losses);
        for (module, layer) in &adapter.layers {
            for (name, values) in saved_names(module).iter().zip([layer.a(), layer.b()]) {
                extras.insert_tensor(name, &[values.len()], values);
            }
        }
        Ok(self.optimizer.save(file, &extras)?)
    }
}

fn saved_names(module: &str) -> [String; 2] {
    ["lora_A", "lora_B"].map(|matrix| format!("{module}.{matrix}"))
}
