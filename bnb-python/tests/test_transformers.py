"""A tiny random Llama under transformers and peft."""

import bitsandbytes as bnb
import peft
import pytest
import torch
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

TOKENS = torch.tensor([[1, 5, 9, 33, 7, 60]])
MODES = {
    "Linear4bit": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "Linear8bitLt": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    folder = tmp_path_factory.mktemp("llama")
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(params=MODES)
def model(request, checkpoint):
    config = BitsAndBytesConfig(**MODES[request.param])
    model = LlamaForCausalLM.from_pretrained(
        checkpoint, quantization_config=config, device_map="cpu"
    )
    assert type(model.model.layers[0].mlp.up_proj) is getattr(bnb.nn, request.param)
    return model


def distance(model, other):
    logits, expected = model(TOKENS).logits, other(TOKENS).logits
    return (logits - expected).norm() / expected.norm()


def test_it_stays_near_the_float_model(model, checkpoint):
    original = LlamaForCausalLM.from_pretrained(checkpoint)
    assert 0 < distance(model, original) < 0.15
    assert distance(model.dequantize(), original) < 0.15


def test_it_generates_the_same_after_saving_and_loading(model, tmp_path):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    generated = model.generate(TOKENS, **options)
    model.save_pretrained(tmp_path)
    reloaded = LlamaForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    assert generated.shape == (1, 10)
    assert torch.equal(reloaded.generate(TOKENS, **options), generated)
    assert distance(reloaded, model) == 0


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_steps_lower_the_loss_and_merge(model, use_dora):
    config = peft.LoraConfig(r=4, target_modules="all-linear", use_dora=use_dora)
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    losses = []
    for _ in range(3):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[2] < losses[1] < losses[0]
    assert model.merge_and_unload().eval()(TOKENS, labels=TOKENS).loss < losses[1]
