//! What each tensor of a known architecture is to transformers.
//!
//! Key names alone cannot tell a linear layer from an embedding or a router, hence the table.
//! `tests/interop/test_checkpoints.py` checks every row against transformers.

use serde_json::Value;

use super::FloatReason;

/// Architectures that name their modules alike. Each name is the end of a module's dotted name.
pub(super) struct Family {
    model_types: &'static [&'static str],
    /// Where a model with a head keeps its trunk. Some old files leave it out.
    prefix: Option<&'static str>,
    linear: &'static [&'static str],
    embeddings: &'static [&'static str],
    /// The layer that gives the vocabulary's logits.
    pub output_head: &'static [&'static str],
    /// Linear layers that transformers keeps in float whatever the configuration says.
    always_float: &'static [&'static str],
}

const DECODER: Family = Family {
    model_types: &[],
    prefix: Some("transformer"),
    linear: &[],
    embeddings: &["wte", "wpe"],
    output_head: &["lm_head"],
    always_float: &[],
};

const BERT: Family = Family {
    model_types: &["bert"],
    prefix: Some("bert"),
    linear: &["query", "key", "value", "dense", "out_proj", "seq_relationship"],
    embeddings: &["word_embeddings", "position_embeddings", "token_type_embeddings"],
    output_head: &["cls.predictions.decoder"],
    always_float: &[],
};

#[rustfmt::skip]
const FAMILIES: &[Family] = &[
    Family {
        model_types: &[
            "cohere", "gemma", "gemma2", "gemma3_text", "gpt_oss", "granite", "llama", "mistral",
            "mixtral", "olmo2", "olmoe", "opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3",
            "qwen3_moe", "smollm3", "stablelm", "starcoder2",
        ],
        prefix: Some("model"),
        linear: &[
            "q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "out_proj", "dense", "gate_proj",
            "up_proj", "gate_up_proj", "down_proj", "fc1", "fc2", "c_fc", "c_proj", "project_in",
            "project_out", "shared_expert_gate",
        ],
        embeddings: &["embed_tokens", "embed_positions"],
        ..DECODER
    },
    Family { model_types: &["gpt2"], linear: CONV1D_MODULES, ..DECODER },
    Family {
        model_types: &["gpt_neo", "gptj"],
        linear: &["q_proj", "k_proj", "v_proj", "out_proj", "c_fc", "c_proj", "fc_in", "fc_out"],
        ..DECODER
    },
    Family {
        model_types: &["bloom"],
        linear: &["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"],
        embeddings: &["word_embeddings"],
        ..DECODER
    },
    Family {
        model_types: &["gpt_neox"],
        prefix: Some("gpt_neox"),
        linear: &["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"],
        embeddings: &["embed_in"],
        // Files use the first name, and transformers 5 the second.
        output_head: &["embed_out", "lm_head"],
        ..DECODER
    },
    BERT,
    Family {
        model_types: &["roberta", "xlm-roberta"],
        prefix: Some("roberta"),
        output_head: &["lm_head.decoder"],
        ..BERT
    },
    Family {
        model_types: &["electra"],
        prefix: Some("electra"),
        linear: &[
            "query", "key", "value", "dense", "out_proj", "embeddings_project", "dense_prediction",
        ],
        output_head: &["generator_lm_head"],
        ..BERT
    },
    Family {
        model_types: &["distilbert"],
        prefix: Some("distilbert"),
        linear: &["q_lin", "k_lin", "v_lin", "out_lin", "lin1", "lin2", "vocab_transform"],
        output_head: &["vocab_projector"],
        ..BERT
    },
    Family {
        model_types: &["t5", "mt5"],
        prefix: None,
        linear: &["q", "k", "v", "o", "wi", "wi_0", "wi_1", "dense", "out_proj"],
        embeddings: &["shared", "embed_tokens", "relative_attention_bias"],
        output_head: &["lm_head"],
        always_float: &["wo", "lm_head"],
    },
];

/// Model types that tie the output head to the embedding when `config.json` does not say.
#[rustfmt::skip]
const TIED_BY_DEFAULT: &[&str] = &[
    "bert", "bloom", "cohere", "distilbert", "electra", "gemma", "gemma2", "gemma3_text", "gpt2",
    "gpt_neo", "mt5", "opt", "roberta", "smollm3", "starcoder2", "t5", "xlm-roberta",
];

/// Model types whose layers may hold different keys.
const VARYING_LAYERS: &[&str] = &["mt5", "qwen2_moe", "qwen3_moe", "t5"];

const TASK_HEADS: &[&str] = &["score", "classifier", "pre_classifier", "qa_outputs"];
const ROUTERS: &[&str] = &["mlp.gate", "mlp.router", "block_sparse_moe.gate"];

/// Model types built on transformers' `Conv1D`, and the modules that are one.
const CONV1D_TYPES: &[&str] = &["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"];
const CONV1D_MODULES: &[&str] = &["c_attn", "q_attn", "c_proj", "c_fc"];

/// Buffers that old files hold, which transformers now computes and never saves.
const OBSOLETE_BUFFERS: &[&str] = &[
    "attn.bias",
    "attn.masked_bias",
    "attention.bias",
    "attention.masked_bias",
    "crossattention.bias",
    "crossattention.masked_bias",
    "rotary_emb.inv_freq",
    "embeddings.position_ids",
];

/// What transformers does with a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// Quantizes it by default.
    Linear,
    /// Leaves it by default, but can load it quantized.
    Optional(FloatReason),
    /// Cannot load it quantized.
    Float(FloatReason),
    /// The table does not say.
    Unknown,
}

pub(super) fn model_type(config: &Value) -> Option<&str> {
    config["model_type"].as_str()
}

pub(super) fn ties_output_head(config: &Value) -> bool {
    let by_default = || model_type(config).is_some_and(|name| TIED_BY_DEFAULT.contains(&name));
    config["tie_word_embeddings"].as_bool().unwrap_or_else(by_default)
}

/// Whether the float form of this weight is stored as `[in, out]`.
pub(super) fn is_conv1d(config: &Value, tensor: &str) -> bool {
    // A composite model has a configuration for each part, under the part's name.
    let part = &config[tensor.split('.').next().unwrap_or(tensor)];
    model_type(part).or(model_type(config)).is_some_and(|name| CONV1D_TYPES.contains(&name))
        && tensor.strip_suffix(".weight").is_some_and(|module| ends_in(module, CONV1D_MODULES))
}

pub(super) fn is_expert(tensor: &str) -> bool {
    tensor.split('.').any(|part| part == "experts")
}

pub(super) fn is_obsolete_buffer(tensor: &str) -> bool {
    ends_in(tensor, OBSOLETE_BUFFERS)
}

impl Family {
    pub fn of(config: &Value) -> Option<&'static Self> {
        let name = model_type(config)?;
        FAMILIES.iter().find(|family| family.model_types.contains(&name))
    }

    /// The family, if all layers must hold the same keys. A model's own code may build any.
    pub fn with_uniform_layers(config: &Value) -> Option<&'static Self> {
        let varies = VARYING_LAYERS.contains(&model_type(config)?)
            || ["auto_map", "per_layer_config"].iter().any(|key| !config[key].is_null());
        Self::of(config).filter(|_| !varies)
    }

    /// Whether `key`, within a layer, is the weight or bias of a linear layer, router or norm.
    pub fn is_layer_parameter(&self, key: &str) -> bool {
        let Some((module, "weight" | "bias")) = key.rsplit_once('.') else { return false };
        let is_norm = module.starts_with("ln_") || module.to_lowercase().ends_with("norm");
        !is_expert(module) && (is_norm || ends_in(module, self.linear) || ends_in(module, ROUTERS))
    }

    pub fn is_output_head(&self, module: &str) -> bool {
        ends_in(module, self.output_head)
    }

    pub fn is_embedding(&self, module: &str) -> bool {
        ends_in(module, self.embeddings)
    }

    /// The role of the matrix `module.weight`.
    pub fn role(&self, module: &str, has_bias: bool, tied: bool) -> Role {
        if is_expert(module) {
            Role::Float(FloatReason::Expert)
        } else if self.is_embedding(module) {
            Role::Float(FloatReason::Embedding)
        } else if ends_in(module, ROUTERS) {
            Role::Float(FloatReason::Router)
        } else if self.is_output_head(module) {
            let fixed = tied || ends_in(module, self.always_float);
            let role = if fixed { Role::Float } else { Role::Optional };
            role(FloatReason::OutputHead)
        } else if ends_in(module, self.always_float) {
            Role::Float(FloatReason::Architecture)
        } else if ends_in(module, TASK_HEADS) && !has_bias {
            // transformers spares the model's last parameter, if that is a weight.
            Role::Optional(FloatReason::OutputHead)
        } else if ends_in(module, TASK_HEADS) || ends_in(module, self.linear) {
            Role::Linear
        } else {
            Role::Unknown
        }
    }

    /// The prefix that transformers would add to every key of a file that holds a bare trunk,
    /// although its configuration names a class with a head.
    pub fn missing_prefix<'a>(
        &self,
        config: &Value,
        mut tensors: impl Iterator<Item = &'a str>,
    ) -> Option<&'static str> {
        let (prefix, class) = (self.prefix?, config["architectures"][0].as_str()?);
        let has_head = class.contains("For") || class.contains("Head");
        let outside_trunk = |tensor: &str| {
            let root = tensor.split('.').next().unwrap_or(tensor);
            let is_root_of = |head: &&str| head.split('.').next() == Some(root);
            root == prefix || self.output_head.iter().chain(TASK_HEADS).any(is_root_of)
        };
        (has_head && !tensors.any(outside_trunk)).then_some(prefix)
    }
}

/// Whether the last dotted parts of `name` are one of `endings`.
fn ends_in(name: &str, endings: &[&str]) -> bool {
    let at_boundary = |rest: &str| rest.is_empty() || rest.ends_with('.');
    endings.iter().any(|ending| name.strip_suffix(ending).is_some_and(at_boundary))
}
