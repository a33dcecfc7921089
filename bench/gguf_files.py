"""Takes a Llama checkpoint with a byte-level tokenizer to GGUF, and a GGUF file's weights back."""

import json
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

# GGUF's name for each module, and that of transformers.
MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
# GGUF rotates neighbouring rows of their heads, and transformers the two halves of a head.
ROTATED = ("attn_q", "attn_k")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def half_head(config: Any) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"] // 2)


def tensor_name(module: str, layer: int | None) -> str:
    scope = "model" if layer is None else f"model.layers.{layer}"
    return f"{scope}.{MODULES[module]}.weight"


def add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)


def encode(model: Path, file: Path) -> None:
    """Writes the checkpoint `model`, whose head is tied, in 16 bits."""
    config = read_json(model / "config.json")
    writer = gguf.GGUFWriter(file, "llama")
    add_settings(writer, config)
    add_tokenizer(writer, read_json(model / "tokenizer.json"))
    with safe_open(model / "model.safetensors", "pt") as tensors:
        for module in MODULES:
            is_in_layer = module not in ("token_embd", "output_norm")
            for layer in range(config["num_hidden_layers"]) if is_in_layer else [None]:
                values = tensors.get_tensor(tensor_name(module, layer)).float().numpy()
                if module in ROTATED:
                    halves = values.reshape(-1, 2, half_head(config), values.shape[1])
                    values = halves.swapaxes(1, 2).reshape(values.shape)
                scope = f"blk.{layer}." if is_in_layer else ""
                dtype = np.float16 if values.ndim == 2 else np.float32
                writer.add_tensor(f"{scope}{module}.weight", values.astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decode(file: Path, model: Path, folder: Path) -> float:
    """Writes a GGUF file's weights as a checkpoint, and returns the bits of a linear weight."""
    config = read_json(model / "config.json")
    tensors = {}
    stored_bytes = 0
    weights = 0
    for tensor in gguf.GGUFReader(file).tensors:
        *block, module, _ = tensor.name.split(".")
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if module in ROTATED:
            pairs = values.reshape(-1, half_head(config), 2, values.shape[1])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        if block and values.ndim == 2:
            stored_bytes += int(tensor.n_bytes)
            weights += values.size
        layer = int(block[1]) if block else None
        tensors[tensor_name(module, layer)] = values.astype(np.float16)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model / name, folder / name)
    return 8 * stored_bytes / weights
