"""Write fixtures.safetensors with bitsandbytes 0.50.2 on an x86-64 CPU that has FMA."""

import math
from pathlib import Path

import bitsandbytes.functional as F
import torch
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def weights(count: int, block: int, dtype: torch.dtype) -> torch.Tensor:
    """Gaussian values with a different scale in every block."""
    scales = torch.exp(torch.randn(math.ceil(count / block)) - 3).repeat_interleave(block)
    return (torch.randn(count) * scales[:count]).to(dtype)


def four_bit(values: torch.Tensor, quant: str, block: int, nested: bool = False) -> Tensors:
    packed, state = F.quantize_4bit(
        values, blocksize=block, quant_type=quant, compress_statistics=nested
    )
    tensors = {
        "codes": packed,
        "scales": state.absmax,
        "decoded": F.dequantize_4bit(packed, state),
    }
    if nested:
        tensors["nested_scales"] = state.state2.absmax
        tensors["offset"] = state.offset
    return tensors


def blockwise(values: torch.Tensor, code_map: torch.Tensor, block: int) -> Tensors:
    # The CPU kernel does not pick the nearest code, so ask for the device-independent one.
    codes, scales = torch.ops.bitsandbytes.quantize_blockwise.default._op_dk(
        torch._C.DispatchKey.CompositeExplicitAutograd, values, code_map, block
    )
    state = F.QuantState(absmax=scales, code=code_map, blocksize=block, dtype=values.dtype)
    return {
        "codes": codes,
        "scales": scales,
        "decoded": F.dequantize_blockwise(codes, state),
    }


def int8(values: torch.Tensor, threshold: float) -> Tensors:
    codes, scales, outliers = F.int8_vectorwise_quant(values.clone(), threshold=threshold)
    tensors = {"codes": codes, "scales": scales}
    if outliers is not None:
        tensors["outliers"] = outliers.int()
    return tensors


def main() -> None:
    torch.manual_seed(0)
    maps = {
        "signed": F.create_dynamic_map(True),
        "unsigned": F.create_dynamic_map(False),
    }
    tensors = {f"map.{name}": code_map for name, code_map in maps.items()}

    def add(case: str, results: Tensors) -> None:
        tensors.update({f"{case}.{name}": tensor.flatten() for name, tensor in results.items()})

    for name, dtype in DTYPES.items():
        # An odd length, so the last block is short and the last byte half empty.
        values = tensors[f"{name}.input"] = weights(20 * 64 + 37, 64, dtype)
        for quant in ("nf4", "fp4"):
            add(f"{name}.{quant}", four_bit(values, quant, 64))
        add(f"{name}.signed", blockwise(values, maps["signed"], 64))
        add(f"{name}.unsigned", blockwise(values.abs(), maps["unsigned"], 64))

    # More than 256 blocks of 32, so that nested scales have a second block.
    values = tensors["long.input"] = weights(300 * 32, 32, torch.bfloat16)
    add("long.nested", four_bit(values, "nf4", 32, nested=True))
    for block in (32, 128, 256, 512, 1024, 2048, 4096):
        results = four_bit(values, "nf4", block)
        del results["decoded"]
        add(f"long.{block}", results)

    activations = torch.randn(37, 150).half()
    for row, column, value in ((0, 3, 6.0), (5, 3, -40.0), (9, 77, 5.996), (36, 149, -6.004)):
        activations[row, column] = value
    add("int8", {"input": activations})
    add("int8.plain", int8(activations, 0.0))
    add("int8.threshold", int8(activations, 6.0))
    # `int8_double_quant` has no CPU kernel, so the columns are encoded as the transpose's rows.
    columns = int8(activations.t().contiguous(), 0.0)
    add("int8.columns", {"codes": columns["codes"].t(), "scales": columns["scales"]})
    left, right = (torch.randint(-128, 128, (rows, 150), dtype=torch.int8) for rows in (5, 19))
    add("int8.product", {"input": left, "weight": right, "sums": F.int8_linear_matmul(left, right)})

    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(copies, Path(__file__).with_name("fixtures.safetensors"))


if __name__ == "__main__":
    main()
