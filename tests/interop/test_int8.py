"""Our LLM.int8() checkpoints and perplexity against those of transformers with bitsandbytes."""

import math
from pydoc_data.topics import topics

import bitsandbytes
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from test_checkpoints import (
    REAL_MODELS,
    assert_same_bytes,
    load,
    logits,
    quantization_config,
    tensors,
)

CAUSAL = transformers.AutoModelForCausalLM


def download(name):
    patterns = ["*config.json", "tokenizer.json", "vocab.json", "merges.txt", "model.safetensors"]
    return snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"])


def original(source, **options):
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    return CAUSAL.from_pretrained(source, quantization_config=config, device_map="cpu", **options)


def int8_layers(model):
    is_int8 = bitsandbytes.nn.Linear8bitLt
    return {name: module for name, module in model.named_modules() if isinstance(module, is_int8)}


@pytest.mark.parametrize("name", REAL_MODELS)
def test_checkpoints_go_both_ways(bnb, name, tmp_path):
    source = download(name)
    ours, theirs, back = tmp_path / "ours", tmp_path / "theirs", tmp_path / "back"
    report = bnb("quantize", source, ours, "--quant", "int8")
    original(source).save_pretrained(theirs)
    assert quantization_config(ours) == quantization_config(theirs)
    our_keys, their_keys = tensors(ours), tensors(theirs)
    assert sorted(our_keys) == sorted(their_keys)

    model = load(CAUSAL, ours)
    layers = int8_layers(model)
    quantized = {t["name"] for t in report["tensors"] if t["outcome"] == "quantized"}
    assert {f"{layer}.weight" for layer in layers} == quantized
    expected = logits(load(CAUSAL, theirs))
    assert (logits(model) - expected).norm() < 0.05 * expected.norm()

    bnb("dequantize", theirs, back, "--dtype", "f32")
    restored = load(CAUSAL, back)
    for layer, module in layers.items():
        codes, scales = their_keys[f"{layer}.weight"], their_keys[f"{layer}.SCB"]
        decoded = bitsandbytes.functional.int8_vectorwise_dequant(codes, scales)
        decoded = decoded if module.source_cls is torch.nn.Linear else decoded.T
        assert torch.equal(restored.get_submodule(layer).weight, decoded), layer
        # bitsandbytes rounds a weight to f16 first, which can move a code by one.
        assert (our_keys[f"{layer}.weight"].int() - codes).abs().max() <= 1, layer
        assert torch.equal(our_keys[f"{layer}.SCB"].half().float(), scales), layer


@pytest.mark.parametrize("name", REAL_MODELS)
def test_weights_that_f16_holds_give_the_same_bytes(bnb, name, tmp_path):
    half, ours, theirs = tmp_path / "half", tmp_path / "ours", tmp_path / "theirs"
    bnb("dequantize", download(name), half, "--dtype", "f16")
    bnb("quantize", half, ours, "--quant", "int8")
    original(half).save_pretrained(theirs)
    assert_same_bytes(tensors(ours), tensors(theirs))


def perplexity(model, windows):
    with torch.no_grad():
        losses = [model(window[None], labels=window[None]).loss.item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def test_perplexity_is_within_half_a_percent(bnb, tmp_path):
    source, text = download(REAL_MODELS[0]), topics["specialnames"]
    (tmp_path / "text").write_text(text, encoding="utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(
        text, add_special_tokens=False
    )
    windows = torch.tensor(tokens[: 8 * 512]).view(8, 512)
    expected = perplexity(original(source, dtype=torch.float32), windows)
    report = bnb("eval", source, "--quant", "int8", "--text", tmp_path / "text", "--windows", 8)
    assert report["perplexity"] == pytest.approx(expected, rel=0.005)


def test_an_int8_head_costs_under_half_a_percent(bnb, tmp_path):
    (tmp_path / "text").write_text(topics["specialnames"], encoding="utf-8")
    command = ["eval", download(REAL_MODELS[0]), "--quant", "nf4", "--text", tmp_path / "text"]
    stored, int8 = (bnb(*command, "--windows", 8, "--head", head) for head in ("stored", "int8"))
    assert int8["perplexity"] != stored["perplexity"]
    assert int8["perplexity"] == pytest.approx(stored["perplexity"], rel=0.005)
