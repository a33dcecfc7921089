"""What users do with transformers and peft, on whichever `bitsandbytes` is installed.

`python client_jobs.py JOBS` runs each `[function, folder, *arguments]` of the JSON list JOBS, and
leaves its result or its traceback in the folder. One process takes many, since importing is slow.
"""

import json
import sys
import time
import traceback
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import bitsandbytes
import peft
import torch
import transformers

MODES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "int8": {"load_in_8bit": True},
}
TEXT = topics["specialnames"][:2000]
PROMPT = "The days of the week are Monday, Tuesday, Wednesday, Thursday,"


def load(folder, mode=None):
    """Loads a model that must take every tensor in the folder, and lack none."""
    options = (
        {"quantization_config": transformers.BitsAndBytesConfig(**MODES[mode])} if mode else {}
    )
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model


def quantized_layers(model):
    kinds = (bitsandbytes.nn.Linear4bit, bitsandbytes.nn.Linear8bitLt)
    return sum(isinstance(module, kinds) for module in model.modules())


@cache
def tokenizer(source):
    return transformers.AutoTokenizer.from_pretrained(source)


def encode(source, text=TEXT):
    return tokenizer(source)(text, return_tensors="pt").input_ids[:, :96]


@torch.no_grad()
def logits(model, tokens):
    return model.eval()(tokens).logits[0]


def quantize(folder, source, mode):
    model = load(source, mode)
    model.save_pretrained(folder / "model")
    return {"logits": logits(model, encode(source))}


def read(folder, source, checkpoint):
    return {"logits": logits(load(checkpoint), encode(source))}


def use(folder, source, mode):
    """Generates, saves and reloads. Dequantizes one copy, and merges an adapter into the other."""
    model, tokens = load(source, mode), encode(source)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    generated = model.generate(encode(source, PROMPT), **options)[0, -4:]
    model.save_pretrained(folder / "model")
    reloaded = load(folder / "model")
    result = {
        "layers": quantized_layers(model),
        "text": tokenizer(source).decode(generated),
        "logits": logits(model, tokens),
        "reloaded": logits(reloaded, tokens),
    }
    reloaded.dequantize()
    result |= {"dequantized": logits(reloaded, tokens), "layers_left": quantized_layers(reloaded)}

    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.5)
    result["adapted"] = logits(adapted, tokens)
    merged = adapted.merge_and_unload()
    return result | {"merged": logits(merged, tokens), "layers_merged": quantized_layers(merged)}


def train(folder, source, optimizer, checkpoint=None):
    """Four steps of QLoRA, with a checkpoint after each. Gives each step's initial loss."""
    # A resumed run must get its adapter and its dropout from the checkpoint, not from the seed.
    torch.manual_seed(1 if checkpoint else 0)
    model = peft.prepare_model_for_kbit_training(
        load(source, "nf4"), use_gradient_checkpointing=False
    )
    # At rank 8, three of each layer's four tensors reach the 4096 values that 8-bit state needs.
    config = peft.LoraConfig(r=8, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
    arguments = transformers.TrainingArguments(
        folder,
        optim=optimizer,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        per_device_train_batch_size=1,
        max_steps=4,
        save_steps=1,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(model, config),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in encode(source).view(4, -1)],
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return {"losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]}


if __name__ == "__main__":
    for function, path, *arguments in json.loads(sys.argv[1]):
        folder = Path(path)
        folder.mkdir(parents=True)
        start = time.perf_counter()
        try:
            result = globals()[function](folder, *arguments)
        except Exception:
            result = {"error": traceback.format_exc()}
        print(f"{function} {folder.name}: {time.perf_counter() - start:.1f} s")
        torch.save(result | {"version": bitsandbytes.__version__}, folder / "result.pt")
