//! Rotary position embeddings: their settings and their angles.

use std::f64::consts::TAU;

use serde_json::Value;

use super::config::{Fields, refuse};
use crate::Result;

/// The RoPE settings of a model.
pub struct Rope {
    theta: f64,
    scaling: Scaling,
}

/// How a model slows its rotations to reach past the context that it was first trained on.
enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// Slows pairs that turn fewer than `turns[0]` times in `trained` positions, and keeps those
    /// that turn more than `turns[1]` times. Between them it blends by the number of turns.
    Llama3 {
        factor: f64,
        trained: f64,
        turns: [f64; 2],
    },
    /// The same (Peng et al., 2023), but blends by the pair's index and lengthens the vectors.
    Yarn {
        factor: f64,
        trained: f64,
        turns: [f64; 2],
        whole_pairs: bool,
        magnitude: f64,
    },
}

impl Rope {
    /// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
    pub fn parse(config: Fields, positions: usize) -> Result<Self> {
        type Object = serde_json::Map<String, Value>;
        let older = config.optional::<Object>("rope_scaling")?.filter(|older| !older.is_empty());
        let mut settings = config.optional::<Object>("rope_parameters")?.unwrap_or_default();
        if let Some(older) = older {
            // The older spelling is the one that people add by hand, so it decides.
            settings.retain(|key, _| key == "rope_theta");
            settings.extend(older);
        }
        if settings.values().any(Value::is_object) {
            return refuse("RoPE settings per layer type are not supported".into());
        }
        let settings = Value::Object(settings);
        let settings = Fields(&settings);
        let either = |key| -> Result<_> {
            Ok(settings.optional_positive(key)?.or(config.optional_positive(key)?))
        };
        if either("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return refuse("a partial_rotary_factor other than 1 is not supported".into());
        }
        if config.optional("rope_interleaved")? == Some(true) {
            return refuse("rope_interleaved is not supported".into());
        }
        let trained = either("original_max_position_embeddings")?.unwrap_or(positions as f64);
        let kind = settings.optional::<String>("rope_type")?.or(settings.optional("type")?);
        let scaling = match kind.as_deref() {
            // Dynamic scaling begins past `max_position_embeddings`, where the context ends.
            None | Some("default" | "dynamic") => Scaling::None,
            Some("linear") => Scaling::Linear { factor: settings.positive("factor")? },
            Some("llama3") => llama3(settings, trained)?,
            Some("yarn") => yarn(settings, trained, positions)?,
            Some(other) => {
                return refuse(format!(
                    "rope_type {other:?} is not supported; linear, dynamic, llama3 and yarn are"
                ));
            }
        };
        Ok(Self { theta: either("rope_theta")?.unwrap_or(10_000.0), scaling })
    }

    /// YaRN is often switched on without raising `max_position_embeddings`.
    pub fn context_length(&self, positions: usize) -> usize {
        match self.scaling {
            Scaling::Yarn { factor, trained, .. } => positions.max((factor * trained) as usize),
            _ => positions,
        }
    }

    pub fn angles(&self, head_dim: usize) -> Angles {
        let pairs = head_dim / 2;
        let frequencies = (0..pairs).map(|pair| self.frequency(pair as f64, pairs as f64) as f32);
        let magnitude = match self.scaling {
            Scaling::Yarn { magnitude, .. } => magnitude as f32,
            _ => 1.0,
        };
        Angles { frequencies: frequencies.collect(), magnitude }
    }

    /// Radians per position.
    fn frequency(&self, pair: f64, pairs: f64) -> f64 {
        let plain = self.theta.powf(-pair / pairs);
        let slowed =
            |factor: f64, share: f64| plain + share.clamp(0.0, 1.0) * (plain / factor - plain);
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Llama3 { factor, trained, turns: [few, many] } => {
                slowed(factor, (many - trained * plain / TAU) / (many - few))
            }
            Scaling::Yarn { factor, trained, turns, whole_pairs, .. } => {
                let [mut last, mut first] =
                    turns.map(|turns| pairs * (trained / (turns * TAU)).log(self.theta));
                if whole_pairs {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
                slowed(factor, (pair - first) / if first == last { 1e-3 } else { last - first })
            }
        }
    }
}

fn llama3(settings: Fields, trained: f64) -> Result<Scaling> {
    let turns = [settings.positive("low_freq_factor")?, settings.positive("high_freq_factor")?];
    if turns[0] > turns[1] {
        return refuse("low_freq_factor is above high_freq_factor".into());
    }
    Ok(Scaling::Llama3 { factor: settings.positive("factor")?, trained, turns })
}

fn yarn(settings: Fields, trained: f64, positions: usize) -> Result<Scaling> {
    let nonzero = |key| -> Result<_> { Ok(settings.optional(key)?.filter(|&x: &f64| x != 0.0)) };
    let factor = settings.optional_positive("factor")?.unwrap_or(positions as f64 / trained);
    let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let derived = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(rotated), Some(all)) => growth(rotated) / growth(all),
        _ => growth(1.0),
    };
    Ok(Scaling::Yarn {
        factor,
        trained,
        turns: [nonzero("beta_slow")?.unwrap_or(1.0), nonzero("beta_fast")?.unwrap_or(32.0)],
        whole_pairs: settings.optional("truncate")?.unwrap_or(true),
        magnitude: settings.optional_positive("attention_factor")?.unwrap_or(derived),
    })
}

/// Gives the rotation of each position.
pub struct Angles {
    frequencies: Vec<f32>,
    magnitude: f32,
}

impl Angles {
    /// Fills one head's width with the cosines, then the sines, of `position`.
    pub fn write(&self, position: usize, row: &mut [f32]) {
        let (cosines, sines) = row.split_at_mut(self.frequencies.len());
        for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(&self.frequencies) {
            // The models were trained with this product rounded to f32.
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (*cosine, *sine) = (cos * self.magnitude, sin * self.magnitude);
        }
    }
}
