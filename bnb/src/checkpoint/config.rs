//! `config.json`, and its `quantization_config`.

use std::path::Path;

use serde_json::{Value, json};

use super::text::{parse_json, read_text_within};
use super::{Error, ErrorKind, Result};
use crate::{Config4bit, DType};

pub(crate) const CONFIG_FILE: &str = "config.json";
/// Parsed, the file takes many times its size.
const MAX_CONFIG_BYTES: u64 = 16 << 20;
const QUANTIZATION: &str = "quantization_config";

/// Reads the file, and refuses a model whose weights we would misread.
pub(super) fn read_config(path: &Path) -> Result<Value> {
    let config: Value =
        parse_json(read_text_within(path, MAX_CONFIG_BYTES)?.as_bytes(), path, "JSON")?;
    if !config.is_object() {
        return Err(Error::malformed(path, "does not hold a JSON object"));
    }
    let settings = &config[QUANTIZATION];
    let unsupported = |method: &str| {
        let cause = format!("the model is quantized with {method}; only NF4 and FP4 can be read");
        Err(Error::new(ErrorKind::Unsupported, path, cause))
    };
    // Old files name no method, and their `load_in_*` flags decide.
    match settings["quant_method"].as_str() {
        Some(method) if method != "bitsandbytes" => unsupported(method),
        _ if flag(settings, "load_in_8bit") => unsupported("LLM.int8"),
        _ if settings.is_null() || declares_four_bit(&config) => Ok(config),
        _ => Err(Error::malformed(
            path,
            format!("`{QUANTIZATION}` sets neither `load_in_4bit` nor `load_in_8bit`"),
        )),
    }
}

pub(crate) fn declares_four_bit(config: &Value) -> bool {
    flag(&config[QUANTIZATION], "load_in_4bit")
}

fn flag(settings: &Value, name: &str) -> bool {
    settings[name].as_bool().or(settings[format!("_{name}")].as_bool()).unwrap_or(false)
}

/// `config` for the model in 4 bits. Settings that we do not choose have transformers' defaults.
pub(crate) fn quantized_config(
    config: &Value,
    four_bit: Config4bit,
    skip_modules: Option<&[String]>,
) -> Value {
    let mut config = config.clone();
    config[QUANTIZATION] = json!({
        "_load_in_4bit": true,
        "_load_in_8bit": false,
        "bnb_4bit_compute_dtype": "float32",
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_quant_type": four_bit.quant_type.name(),
        "bnb_4bit_use_double_quant": four_bit.double_quant,
        "llm_int8_enable_fp32_cpu_offload": false,
        "llm_int8_has_fp16_weight": false,
        "llm_int8_skip_modules": skip_modules,
        "llm_int8_threshold": 6.0,
        "load_in_4bit": true,
        "load_in_8bit": false,
        "quant_method": "bitsandbytes",
    });
    config
}

/// `config` for the model in floats, all of type `dtype` if that is given.
pub(crate) fn float_config(config: &Value, dtype: Option<DType>) -> Value {
    let mut config = config.clone();
    if let Some(fields) = config.as_object_mut() {
        fields.shift_remove(QUANTIZATION);
        fields.shift_remove("_pre_quantization_dtype");
    }
    if let Some(dtype) = dtype {
        config["dtype"] = dtype.name().into();
        // The key's name before transformers 4.56.
        if let Some(old) = config.get_mut("torch_dtype") {
            *old = dtype.name().into();
        }
    }
    config
}
