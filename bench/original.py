"""Time one operation of the original bitsandbytes, or of PyTorch, for the Rust benchmark.

Arguments: CASE N K THREADS [ROWS]. It answers the line `time` with one call's nanoseconds, and
`describe` with a product's error and weight size, as JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import bitsandbytes as bnb
import bitsandbytes.functional as F
import torch
from bitsandbytes import optim

Call = Callable[[], object]


@dataclass
class Product:
    """A layer's forward pass on `x`, with the weight that its stored tensors stand for."""

    layer: Callable[[torch.Tensor], torch.Tensor]
    x: torch.Tensor
    decoded: torch.Tensor
    stored: list[torch.Tensor]

    def __call__(self) -> torch.Tensor:
        return self.layer(self.x)

    def describe(self) -> dict[str, float]:
        exact = self.x[:4].double() @ self.decoded.double().t()
        error = (self()[:4] - exact).norm() / exact.norm()
        return {"error": float(error), "weight_bytes": sum(part.nbytes for part in self.stored)}


def nf4(weight: torch.Tensor, rows: int) -> Call:
    # The layer, unlike `matmul_4bit`, repacks its weight for the fused kernel where there is one.
    n, k = weight.shape
    layer = bnb.nn.Linear4bit(k, n, bias=False, compute_dtype=torch.bfloat16, quant_type="nf4")
    layer.weight = bnb.nn.Params4bit(
        weight.bfloat16(), requires_grad=False, compress_statistics=False, quant_type="nf4"
    )
    layer = layer.to("cpu").eval()
    codes, state = layer.weight.data, layer.weight.quant_state
    x = torch.randn(rows, k).bfloat16()
    return Product(layer, x, F.dequantize_4bit(codes, state), [codes, state.absmax])


def int8(weight: torch.Tensor, rows: int) -> Call:
    n, k = weight.shape
    layer = bnb.nn.Linear8bitLt(k, n, bias=False, has_fp16_weights=False, threshold=6.0)
    layer.weight = bnb.nn.Int8Params(weight.half(), requires_grad=False, has_fp16_weights=False)
    layer = layer.to("cpu").eval()
    codes, scales = layer.weight.data, layer.weight.SCB
    x = torch.randn(rows, k).half()
    x[:, ::1000] = 9.0
    return Product(layer, x, F.int8_vectorwise_dequant(codes, scales), [codes, scales])


def quantize_nf4(weight: torch.Tensor) -> Call:
    return partial(F.quantize_4bit, weight.bfloat16(), quant_type="nf4")


def dequantize_nf4(weight: torch.Tensor) -> Call:
    return partial(F.dequantize_4bit, *F.quantize_4bit(weight.bfloat16(), quant_type="nf4"))


def quantize_blockwise(weight: torch.Tensor) -> Call:
    return partial(F.quantize_blockwise, weight, blocksize=256)


def dequantize_blockwise(weight: torch.Tensor) -> Call:
    return partial(F.dequantize_blockwise, *F.quantize_blockwise(weight, blocksize=256))


def quantize_int8_rows(weight: torch.Tensor) -> Call:
    return partial(F.int8_vectorwise_quant, weight.half())


def quantize_int8_columns(weight: torch.Tensor) -> Call:
    # `int8_double_quant` has no CPU kernel, so this encodes the transpose's rows.
    half = weight.half()
    return lambda: F.int8_vectorwise_quant(half.t())


def dequantize_int8(weight: torch.Tensor) -> Call:
    codes, scales, _ = F.int8_vectorwise_quant(weight.half())
    return partial(F.int8_vectorwise_dequant, codes, scales)


def nf4_transposed(weight: torch.Tensor, rows: int) -> Call:
    stored, gradient = F.quantize_4bit(weight, quant_type="nf4"), torch.randn(rows, len(weight))
    return lambda: gradient @ F.dequantize_4bit(*stored)


def int8_transposed(weight: torch.Tensor, rows: int) -> Call:
    codes, scales, _ = F.int8_vectorwise_quant(weight.half())
    gradient = torch.randn(rows, len(weight))
    return lambda: gradient @ F.int8_vectorwise_dequant(codes, scales)


def step(optimizer: Callable[..., torch.optim.Optimizer], weight: torch.Tensor) -> Call:
    parameter = torch.nn.Parameter(weight)
    parameter.grad = torch.randn_like(weight) * 1e-3
    call: Call = optimizer([parameter]).step
    return call


CASES: dict[str, Callable[..., Call]] = {
    "nf4": nf4,
    "int8": int8,
    "quantize_nf4": quantize_nf4,
    "dequantize_nf4": dequantize_nf4,
    "quantize_blockwise": quantize_blockwise,
    "dequantize_blockwise": dequantize_blockwise,
    "quantize_int8_rows": quantize_int8_rows,
    "quantize_int8_columns": quantize_int8_columns,
    "dequantize_int8": dequantize_int8,
    "nf4_transposed": nf4_transposed,
    "int8_transposed": int8_transposed,
    "adamw_8bit": partial(step, optim.AdamW8bit),
    "ademamix_8bit": partial(step, optim.AdEMAMix8bit),
    "lion_8bit": partial(step, optim.Lion8bit),
    "adamw_32bit": partial(step, optim.AdamW32bit),
    "torch_adamw_fused": partial(step, partial(torch.optim.AdamW, fused=True)),
}


def main() -> None:
    n, k, threads, *rows = map(int, sys.argv[2:])
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    call = CASES[sys.argv[1]](torch.randn(n, k) * 0.02, *rows)
    call()
    for request in sys.stdin:
        if request.strip() == "describe":
            print(json.dumps(call.describe() if isinstance(call, Product) else {}), flush=True)
            continue
        start = time.perf_counter_ns()
        call()
        print(time.perf_counter_ns() - start, flush=True)


if __name__ == "__main__":
    main()
