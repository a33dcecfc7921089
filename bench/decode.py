"""Time greedy decoding in NF4: the `bnb` program, and transformers with the installed bitsandbytes.

The two take turns. Prints one JSON object with each runner's best tokens per second.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

PROMPT = "Why is the sky blue?"


def ours(args: argparse.Namespace) -> float:
    options = ["--quant", "nf4", "--threads", str(args.threads), "--max-tokens", str(args.tokens)]
    command = [args.bnb, "generate", args.model, "--prompt", PROMPT, "--json", *options]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return float(json.loads(output)["tokens_per_second"])


def with_transformers(
    args: argparse.Namespace, dtype: torch.dtype, quantized: bool = True
) -> Callable[[], float]:
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=dtype, quantization_config=config if quantized else None, device_map="cpu"
    )
    inputs = AutoTokenizer.from_pretrained(args.model).apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        return time.perf_counter() - start

    seconds(2)
    # As in `bnb generate`, the prompt and the first token do not count.
    return lambda: (args.tokens - 1) / (seconds(args.tokens) - seconds(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bnb", default="target/release/bnb")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    runners: dict[str, Callable[[], float]] = {
        "bnb": partial(ours, args),
        "transformers_float32": with_transformers(args, torch.float32),
        "transformers_bfloat16": with_transformers(args, torch.bfloat16),
    }
    rounds = [{name: run() for name, run in runners.items()} for _ in range(args.rounds)]
    print(json.dumps({name: round(max(speeds[name] for speeds in rounds), 1) for name in runners}))


if __name__ == "__main__":
    main()
