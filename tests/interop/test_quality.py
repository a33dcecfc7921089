"""Calibrated, speech and vision checkpoints under transformers with bitsandbytes."""

import os
from pydoc_data.topics import topics

import bitsandbytes
import peft
import pytest
import torch
import transformers
from test_checkpoints import REAL_MODELS, load
from test_int8 import CAUSAL, download


def decoded_by_the_original(folder, source):
    """The float model, with the weights that bitsandbytes decodes from `folder`."""
    model = CAUSAL.from_pretrained(source, dtype=torch.float32)
    for name, module in load(CAUSAL, folder).named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            packed, state = module.weight.data, module.weight.quant_state
            weight = bitsandbytes.functional.dequantize_4bit(packed, state)
            model.get_submodule(name).weight.data = weight.float()
    return model


def divergence(model, reference, windows):
    with torch.no_grad():
        own, other = (m(windows).logits[:, :-1].log_softmax(-1) for m in (model, reference))
    return (other.exp() * (other - own)).sum(-1).mean().item()


@pytest.fixture(scope="module")
def calibrated(bnb, tmp_path_factory):
    """The smallest real model, calibrated with no flags. BNB_CALIBRATED may name one."""
    if folder := os.environ.get("BNB_CALIBRATED"):
        return folder
    folder = tmp_path_factory.mktemp("calibrated")
    bnb("quantize", download(REAL_MODELS[0]), folder, "--quant", "nf4", "--calibrate")
    return folder


@pytest.fixture
def calibrated_with_plain_scales(bnb, tmp_path):
    folder = tmp_path / "out"
    flags = ["--quant", "nf4", "--calibrate", "--block-size", 64]
    bnb("quantize", download(REAL_MODELS[0]), folder, *flags)
    return folder


@pytest.mark.parametrize(("made", "gain"), [("calibrated", 4), ("calibrated_with_plain_scales", 3)])
def test_calibration_cuts_the_divergence_as_the_original_decodes_it(
    bnb, made, gain, request, tmp_path
):
    calibrated = request.getfixturevalue(made)
    source = download(REAL_MODELS[0])
    text = tmp_path / "text"
    text.write_text(topics["specialnames"], encoding="utf-8")
    scoring = ["--against", source, "--text", text, "--windows", 2]
    ours = bnb("eval", calibrated, *scoring)["kl"]
    assert gain * ours < bnb("eval", source, "--quant", "nf4", *scoring)["kl"]

    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(topics["specialnames"])
    windows = torch.tensor(tokens[:1024]).view(2, 512)
    reference = CAUSAL.from_pretrained(source, dtype=torch.float32)
    theirs = divergence(decoded_by_the_original(calibrated, source), reference, windows)
    assert theirs == pytest.approx(ours, rel=0.03)


def test_peft_trains_over_a_calibrated_model(calibrated):
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(load(CAUSAL, calibrated))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    wrapped = {type(layer.base_layer) for layer in model.modules() if hasattr(layer, "base_layer")}
    assert wrapped == {torch.nn.Linear, bitsandbytes.nn.Linear4bit}

    tokenizer = transformers.AutoTokenizer.from_pretrained(calibrated)
    tokens = torch.tensor([tokenizer.encode(topics["assert"])[:64]])
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 1e-3)
    model.train()
    losses = []
    for _ in range(5):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0], losses


@pytest.mark.parametrize("only", [[], ["--only", "q_proj,k_proj,v_proj,out_proj,fc1"]])
def test_whisper_runs(bnb, only, tmp_path):
    torch.manual_seed(0)
    inputs = {
        "input_features": torch.randn(1, 80, 3000),
        "decoder_input_ids": torch.tensor([[50258, 50259]]),
    }
    model_class = transformers.WhisperForConditionalGeneration
    assert_runs(bnb, model_class, download("openai/whisper-tiny"), only, inputs, tmp_path)


# With AVX-512 BF16 the original cannot repack 1000 classes, even if it quantized them.
@pytest.mark.parametrize(
    ("flags", "not_repacked"),
    [([], ["classifier"]), (["--only", "attention"], []), (["--skip", "classifier"], [])],
)
def test_vit_runs(bnb, flags, not_repacked, tmp_path):
    torch.manual_seed(0)
    source, inputs = download("google/vit-base-patch16-224"), torch.randn(1, 3, 224, 224)
    model_class = transformers.ViTForImageClassification
    assert_runs(bnb, model_class, source, flags, {"pixel_values": inputs}, tmp_path, not_repacked)


def assert_runs(bnb, model_class, source, flags, inputs, tmp_path, not_repacked=()):
    ours, back = tmp_path / "ours", tmp_path / "back"
    assert bnb("quantize", source, ours, "--quant", "nf4", *flags)["warnings"] == []
    bnb("dequantize", ours, back)
    quantized, decoded = load(model_class, ours), load(model_class, back)
    for name in not_repacked:
        quantized.get_submodule(name).support_avx512bf16_for_cpu = False
    with torch.no_grad():
        actual, expected = (model(**inputs).logits for model in (quantized, decoded))
    assert (actual - expected).norm() < 0.03 * expected.norm()
