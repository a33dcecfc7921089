"""Products with quantized weights, outside autograd.

Each takes `backward`: when true it gives `x @ weight` in place of `x @ weight.T + bias`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _device, _native

# With more rows than this, a GPU decodes the weight once and PyTorch multiplies.
_MOST_FUSED_GPU_ROWS = 32


def _run(kernel: Callable[..., None], output: Tensor, *args: Any) -> Tensor:
    # The output is new, so autograd need not hear of the write.
    if _device.is_native(output):
        kernel(*args)
    else:
        _device.call(kernel, *args, writes=(output,))
    return output


def _new_output(x: Tensor, shape: Any, backward: bool) -> tuple[Tensor, int]:
    """The empty result, and its number of rows."""
    width, result_width = shape if backward else (shape[1], shape[0])
    leading = [*x.shape]
    if not leading or leading.pop() != width:
        raise ValueError(
            f"an input of shape {tuple(x.shape)} does not fit a weight of shape {tuple(shape)}"
        )
    return x.new_empty(*leading, result_width), math.prod(leading)


def _decoded_product(x: Tensor, weight: Tensor, bias: Tensor | None, backward: bool) -> Tensor:
    return x @ weight if backward else torch.nn.functional.linear(x, weight, bias)


def _run_4bit(x: Tensor, weight: Any, shape: Any, bias: Tensor | None, backward: bool) -> Tensor:
    output, rows = _new_output(x, shape, backward)
    if rows > _MOST_FUSED_GPU_ROWS and x.is_cuda:
        decoded = x.new_empty(shape)
        _native.dequantize_4bit(weight, decoded)
        return _decoded_product(x, decoded, bias, backward)
    bias = None if bias is None else bias.contiguous()
    args = (x.contiguous(), weight, (rows, *shape), bias, output, backward)
    return _run(_native.matmul_4bit, output, *args)


def _run_int8(
    x: Tensor, codes: Tensor, scales: Tensor, threshold: float, bias: Tensor | None, backward: bool
) -> Tensor:
    output, rows = _new_output(x, codes.shape, backward)
    codes, scales = codes.contiguous(), scales.contiguous()
    # Only backward: the forward pass quantizes its input, which a float product would not.
    if backward and rows > _MOST_FUSED_GPU_ROWS and x.is_cuda:
        decoded = x.new_empty(codes.shape)
        _native.dequantize_int8(codes, scales, tuple(codes.shape), decoded)
        return x @ decoded
    bias = None if bias is None else bias.contiguous()
    args = (x.contiguous(), (codes, scales), (rows, *codes.shape), threshold, bias, output)
    return _run(_native.linear_int8, output, *args, backward)


# torch.compile cannot trace the kernels, so it gets them as operators. Eager calls skip the
# dispatcher, which takes longer than a small product.
_OPERATORS = torch.library.Library("bnb_rs", "FRAGMENT")
_OPERATORS.define(
    "linear_4bit(Tensor x, str quant_type, int blocksize, Tensor packed, Tensor absmax,"
    " Tensor[] nested, SymInt[] shape, Tensor? bias, bool backward) -> Tensor"
)
_OPERATORS.define(
    "linear_int8(Tensor x, Tensor codes, Tensor scales, float threshold, Tensor? bias,"
    " bool backward) -> Tensor"
)


def _operator_4bit(x: Tensor, quant_type: str, blocksize: int, *rest: Any) -> Tensor:
    packed, absmax, nested, shape, bias, backward = rest
    weight = (quant_type, shape[0] * shape[1], blocksize, packed, absmax, tuple(nested) or None)
    return _run_4bit(x, weight, shape, bias, backward)


_OPERATORS.impl("linear_4bit", _operator_4bit, "CompositeExplicitAutograd")
_OPERATORS.impl("linear_int8", _run_int8, "CompositeExplicitAutograd")
torch.library.register_fake(
    "bnb_rs::linear_4bit", lambda x, *rest: _new_output(x, rest[-3], rest[-1])[0]
)
torch.library.register_fake(
    "bnb_rs::linear_int8", lambda x, codes, *rest: _new_output(x, codes.shape, rest[-1])[0]
)


def product_4bit(
    x: Tensor, packed: Tensor, state: Any, bias: Tensor | None, backward: bool = False
) -> Tensor:
    """Multiplies by a 4-bit weight. The bias has the dtype of `x`, and so has the result."""
    weight = state.native_weight(packed)
    if not _device.is_traced():
        return _run_4bit(x, weight, state.shape, bias, backward)
    quant_type, _, blocksize, packed, absmax, nested = weight
    stored = (quant_type, blocksize, packed, absmax, list(nested or ()), list(state.shape))
    return torch.ops.bnb_rs.linear_4bit(x, *stored, bias, backward)


def product_int8(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    threshold: float,
    bias: Tensor | None,
    backward: bool = False,
) -> Tensor:
    """Multiplies by an int8 weight. The bias has the dtype of `x`, and so has the result."""
    run = torch.ops.bnb_rs.linear_int8 if _device.is_traced() else _run_int8
    return run(x, codes, scales, threshold, bias, backward)
