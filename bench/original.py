"""Time one operation of the original bitsandbytes for the Rust benchmark.

Arguments: CASE N K THREADS. Answers each line of standard input with one call's nanoseconds.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import bitsandbytes.functional as F
import torch

Call = Callable[[], object]


def quantize_nf4(weight: torch.Tensor) -> Call:
    return partial(F.quantize_4bit, weight.bfloat16(), quant_type="nf4")


def dequantize_nf4(weight: torch.Tensor) -> Call:
    return partial(F.dequantize_4bit, *F.quantize_4bit(weight.bfloat16(), quant_type="nf4"))


def quantize_blockwise(weight: torch.Tensor) -> Call:
    return partial(F.quantize_blockwise, weight, blocksize=256)


def dequantize_blockwise(weight: torch.Tensor) -> Call:
    return partial(F.dequantize_blockwise, *F.quantize_blockwise(weight, blocksize=256))


CASES = {
    case.__name__: case
    for case in (quantize_nf4, dequantize_nf4, quantize_blockwise, dequantize_blockwise)
}


def main() -> None:
    n, k, threads = map(int, sys.argv[2:])
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    call = CASES[sys.argv[1]](torch.randn(n, k) * 0.02)
    for _ in sys.stdin:
        start = time.perf_counter_ns()
        call()
        print(time.perf_counter_ns() - start, flush=True)


if __name__ == "__main__":
    main()
