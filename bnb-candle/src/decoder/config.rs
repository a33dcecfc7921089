//! Reads `config.json`, with the defaults that transformers gives each family.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::rope::Rope;
use crate::{Error, Result};

/// No real size comes near this, and products of two such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 30;
const MAX_LAYERS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// The sizes of attention.
#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    /// Key and value heads, each shared by a group of query heads.
    pub shared: usize,
    pub dim: usize,
}

impl Heads {
    pub fn group(self) -> usize {
        self.queries / self.shared
    }

    pub fn query_width(self) -> usize {
        self.queries * self.dim
    }

    pub fn key_width(self) -> usize {
        self.shared * self.dim
    }

    /// The width of a row of queries, keys and values.
    pub fn row_width(self) -> usize {
        self.query_width() + 2 * self.key_width()
    }
}

pub struct Config {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: Heads,
    pub context_length: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    /// For each layer, how many positions a token sees, itself included, if that is limited.
    pub windows: Vec<Option<usize>>,
    pub tied_head: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub query_key_norm: bool,
}

impl Config {
    pub fn parse(json: &Value) -> Result<Self> {
        let fields = Fields(json);
        let family = family(fields)?;
        let activation = fields.optional::<String>("hidden_act")?;
        if let Some(other) = activation.filter(|name| name != "silu" && name != "swish") {
            return refuse(format!("hidden_act {other:?} is not supported; only silu is"));
        }
        let hidden = fields.size("hidden_size")?;
        let heads = heads(fields, family, hidden)?;
        let positions = fields.optional_size("max_position_embeddings")?.unwrap_or(match family {
            Family::Llama => 2048,
            Family::Mistral => 131_072,
            Family::Qwen2 | Family::Qwen3 => 32_768,
        });
        let rope = Rope::parse(fields, positions)?;
        let attention_bias =
            matches!(family, Family::Llama | Family::Qwen3) && fields.flag("attention_bias")?;
        Ok(Self {
            vocabulary: fields.size("vocab_size")?,
            hidden,
            intermediate: fields.size("intermediate_size")?,
            heads,
            context_length: rope.context_length(positions).min(MAX_SIZE),
            norm_epsilon: norm_epsilon(fields)?,
            rope,
            windows: windows(fields, family)?,
            tied_head: fields.flag("tie_word_embeddings")?,
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: family == Family::Llama && fields.flag("mlp_bias")?,
            query_key_norm: family == Family::Qwen3,
        })
    }
}

fn family(fields: Fields) -> Result<Family> {
    match fields.required::<String>("model_type")?.as_str() {
        "llama" => Ok(Family::Llama),
        "mistral" => Ok(Family::Mistral),
        "qwen2" => Ok(Family::Qwen2),
        "qwen3" => Ok(Family::Qwen3),
        other => refuse(format!(
            "the decoder runs llama, mistral, qwen2 and qwen3 models, not model_type {other:?}"
        )),
    }
}

fn norm_epsilon(fields: Fields) -> Result<f32> {
    let epsilon = fields.optional::<f64>("rms_norm_eps")?.unwrap_or(1e-6);
    if !(0.0..=f64::from(f32::MAX)).contains(&epsilon) {
        return refuse(format!("rms_norm_eps must be a finite, non-negative f32, not {epsilon:e}"));
    }
    Ok(epsilon as f32)
}

fn heads(fields: Fields, family: Family, hidden: usize) -> Result<Heads> {
    let queries = fields.size("num_attention_heads")?;
    let shared = fields.optional_size("num_key_value_heads")?;
    let shared = shared.unwrap_or(if family == Family::Mistral { 8 } else { queries });
    let dim = fields.optional_size("head_dim")?;
    let dim = dim.unwrap_or(if family == Family::Qwen3 { 128 } else { hidden / queries });
    if !queries.is_multiple_of(shared) {
        return refuse(format!(
            "num_attention_heads ({queries}) is no multiple of num_key_value_heads ({shared})"
        ));
    }
    if dim == 0 || !dim.is_multiple_of(2) {
        return refuse(format!("head_dim must be even and positive, not {dim}"));
    }
    Ok(Heads { queries, shared, dim })
}

fn windows(fields: Fields, family: Family) -> Result<Vec<Option<usize>>> {
    let layers = fields.size("num_hidden_layers")?;
    if layers > MAX_LAYERS {
        return refuse(format!("num_hidden_layers is {layers}; the limit is {MAX_LAYERS}"));
    }
    let slides = match family {
        Family::Llama => false,
        Family::Mistral => true,
        Family::Qwen2 | Family::Qwen3 => fields.flag("use_sliding_window")?,
    };
    if !slides {
        return Ok(vec![None; layers]);
    }
    // An absent window has a default, while `null` turns it off.
    let window = match fields.0.get("sliding_window") {
        None => Some(4096),
        Some(_) => fields.optional_size("sliding_window")?,
    };
    let Some(types) = fields.optional::<Vec<String>>("layer_types")? else {
        let first = match family {
            Family::Mistral => 0,
            _ => fields.optional("max_window_layers")?.unwrap_or(28),
        };
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    if types.len() != layers {
        return refuse(format!("layer_types has {} entries for {layers} layers", types.len()));
    }
    let window_of = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" => Ok(window),
        other => refuse(format!("the layer type {other:?} is not supported")),
    };
    types.iter().map(window_of).collect()
}

pub fn refuse<T>(reason: String) -> Result<T> {
    Err(Error::Config(reason))
}

/// A JSON object whose errors name the field. `null` counts as absent.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Value);

impl Fields<'_> {
    pub fn optional<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().or_else(|error| refuse(format!("{key}: {error}")))
    }

    pub fn optional_positive(self, key: &str) -> Result<Option<f64>> {
        match self.optional::<f64>(key)? {
            Some(value) if value <= 0.0 => refuse(format!("{key} must be positive, not {value}")),
            value => Ok(value),
        }
    }

    pub fn positive(self, key: &str) -> Result<f64> {
        present(key, self.optional_positive(key)?)
    }

    fn required<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        present(key, self.optional(key)?)
    }

    fn flag(self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    fn optional_size(self, key: &str) -> Result<Option<usize>> {
        match self.optional(key)? {
            Some(size) if !(1..=MAX_SIZE).contains(&size) => {
                refuse(format!("{key} must be from 1 to {MAX_SIZE}, not {size}"))
            }
            size => Ok(size),
        }
    }

    fn size(self, key: &str) -> Result<usize> {
        present(key, self.optional_size(key)?)
    }
}

fn present<T>(key: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::Config(format!("{key} is missing")))
}
