"""Tiny random models, and QLoRA on them with transformers' `Trainer`.

Run as `tiny_clients.py MODEL FOLDER`, each rank trains, resumes, and saves what it ended with.
"""

import os
import sys
from pathlib import Path

import peft
import torch
import transformers

MODES = {
    "Linear4bit": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "Linear8bitLt": {"load_in_8bit": True},
}
CONFIGS = {
    "llama": transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
    ),
    # Its layers are Conv1D, whose weights are transposed.
    "gpt2": transformers.GPT2Config(
        vocab_size=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    ),
}


def save_random(name, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).save_pretrained(folder)
    return folder


def load(folder, mode=None):
    options = (
        {"quantization_config": transformers.BitsAndBytesConfig(**MODES[mode])} if mode else {}
    )
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def train(source, folder, mode="Linear4bit", checkpoint=None, **settings):
    """Trains up to step 4, saving at step 2. Gives the adapter and the optimizer's state."""
    # A resumed run must get its adapter and its dropout from the checkpoint, not from the seed.
    torch.manual_seed(1 if checkpoint else 0)
    model = peft.prepare_model_for_kbit_training(
        load(source, mode), use_gradient_checkpointing=False
    )
    # At rank 64 every tensor has the 4096 values that 8-bit state needs.
    config = peft.LoraConfig(r=64, lora_dropout=0.1, target_modules="all-linear")
    rows = torch.randint(64, (16, 8), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        str(folder),
        **{"optim": "adamw_8bit", **settings},
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        max_steps=4,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(model, config),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return {
        name: {"value": parameter.detach(), **trainer.optimizer.state[parameter]}
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:])
    settings = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False, "ddp_timeout": 120}
    whole = train(source, folder / "whole", **settings)
    torch.distributed.barrier()
    resumed = train(
        source, folder / "resumed", checkpoint=folder / "whole/checkpoint-2", **settings
    )
    torch.save((whole, resumed), folder / f"rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
