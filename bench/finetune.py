"""Time a QLoRA step over NF4: `bnb finetune`, and transformers with peft and bitsandbytes in f32.

Each run is a process of its own. PyTorch runs with and without gradient checkpointing, which
trades time for memory. Prints one JSON object with each runner's best seconds per step and its
peak resident memory. PyTorch's first step is a warm-up and does not count.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SHARED_OPTIONS = ["data", "steps", "context", "batch", "rank", "threads"]


def train_with_pytorch(args: argparse.Namespace) -> float:
    # Imported here, because a child's peak memory starts from that of its parent.
    import bitsandbytes
    import torch
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    torch.set_num_threads(args.threads)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    base = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, quantization_config=nf4, device_map="cpu"
    )
    base = prepare_model_for_kbit_training(base, args.child == "checkpointing")
    lora = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules=TARGETS)
    model = get_peft_model(base, lora).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = bitsandbytes.optim.AdamW8bit(trained, lr=1e-3)

    needed = (args.steps + 1) * args.batch * args.context
    text = Path(args.data).read_text(encoding="utf-8")[: 16 * needed]
    tokens = AutoTokenizer.from_pretrained(args.model).encode(text, add_special_tokens=False)
    ends = []
    for batch in torch.tensor(tokens[:needed]).view(args.steps + 1, args.batch, args.context):
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return float((ends[-1] - ends[0]) / args.steps)


def measure(command: list[str]) -> dict[str, float]:
    """Runs a command that prints its `seconds_per_step` as JSON."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        seconds = json.load(output)["seconds_per_step"]
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds_per_step": round(seconds, 3), "peak_rss_mb": round(peak_bytes / 1e6)}


def one_round(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    shared = [f"--{name}={getattr(args, name)}" for name in SHARED_OPTIONS]
    ours = ["--quant=nf4", "--optimizer=adamw8bit", "--device=cpu", "--json", *shared]
    peer = [sys.executable, __file__, f"--model={args.model}", *shared]
    results = {}
    for precision in ["fast", "strict"]:
        with tempfile.TemporaryDirectory() as out:
            command = [args.bnb, "finetune", args.model, out, f"--precision={precision}", *ours]
            results[f"bnb_{precision}"] = measure(command)
    for mode in ["plain", "checkpointing"]:
        results[f"transformers_{mode}"] = measure([*peer, f"--child={mode}"])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a plain text file")
    parser.add_argument("--bnb", default="target/release/bnb")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", choices=["plain", "checkpointing"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps({"seconds_per_step": train_with_pytorch(args)}))
        return
    rounds = [one_round(args) for _ in range(args.rounds)]
    best = {
        name: min((results[name] for results in rounds), key=lambda run: run["seconds_per_step"])
        for name in rounds[0]
    }
    print(json.dumps(best))


if __name__ == "__main__":
    main()
