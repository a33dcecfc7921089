"""Time a small quantized layer's call, and `generate`, with the installed bitsandbytes.

Each is set beside its unquantized form, in turns. Prints one JSON object with the best figures.
"""

import argparse
import json
import timeit
from collections.abc import Callable
from functools import partial

import bitsandbytes as bnb
import torch
from decode import with_transformers

WIDTH = 64
CALLS = 2000


def small_layers() -> dict[str, torch.nn.Module]:
    return {
        "linear": torch.nn.Linear(WIDTH, WIDTH),
        "linear_4bit": bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4"),
        "linear_int8": bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False, threshold=6.0),
    }


def call_microseconds(layer: torch.nn.Module, dtype: torch.dtype) -> Callable[[], float]:
    call = partial(layer.to(dtype).to("cpu"), torch.randn(1, WIDTH, dtype=dtype))
    return lambda: timeit.timeit(call, number=CALLS) / CALLS * 1e6


def race(runners: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    results = [{name: run() for name, run in runners.items()} for _ in range(rounds)]
    return {name: [round(result[name], 1) for result in results] for name in runners}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    calls = {
        f"{name}_{dtype}_us": call_microseconds(layer, getattr(torch, dtype))
        for dtype in ("float32", "bfloat16")
        for name, layer in small_layers().items()
    }
    figures = {name: min(times) for name, times in race(calls, 5 * args.rounds).items()}
    if args.tokens:
        models = {
            "nf4_tokens_per_second": with_transformers(args, torch.bfloat16),
            "float_tokens_per_second": with_transformers(args, torch.bfloat16, quantized=False),
        }
        figures |= {name: max(speeds) for name, speeds in race(models, args.rounds).items()}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
