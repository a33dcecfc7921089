"""`torch.ops.bitsandbytes`, apart from the optimizer steps."""

import bitsandbytes.functional as F
import torch

from . import allowed as A
from .case import FLOATS, case, near, operator, original_may_fail, randn
from .functions import TYPES, assert_product, codes


@case(dtype=FLOATS, quant_type=TYPES, blocksize=[64, 256], storage=[torch.uint8, torch.bfloat16])
def operators_4bit(dtype, quant_type, blocksize, storage):
    weight, x = randn(64, 256, dtype=dtype), randn(5, 256, dtype=dtype)
    packed, absmax = operator("quantize_4bit")(weight, blocksize, quant_type, storage)
    decoded = operator("dequantize_4bit")(packed, absmax, blocksize, quant_type, [64, 256], dtype)
    bias = randn(64, dtype=dtype)
    product = operator("gemm_4bit")(x, packed, weight.shape, absmax, blocksize, quant_type, bias)
    return packed.view(torch.uint8), absmax, decoded, near(product, A.product(dtype))


@case(dtype=FLOATS, quant_type=TYPES)
def operator_for_one_row(dtype, quant_type):
    packed, state = F.quantize_4bit(randn(64, 256, dtype=dtype), quant_type=quant_type)
    x = randn(1, 256, dtype=dtype)
    original_may_fail(A.REPACKING)
    product = operator("gemv_4bit")(x, packed, state.shape, state.absmax, state.code, 64)
    assert_product(product, x, F.dequantize_4bit(packed, state))
    return near(product, A.product(dtype))


@case(dtype=FLOATS)
def operator_with_nested_scales(dtype):
    packed, _ = F.quantize_nf4(randn(64, 256))
    scales = torch.randint(256, (256,), dtype=torch.uint8)
    nested = (scales, F.create_dynamic_map(), torch.tensor(2.0))
    x, weight = randn(2, 3, 256, dtype=dtype), (packed, [64, 256], torch.rand(1), 64, "nf4")
    return near(operator("gemm_4bit")(x, *weight, None, *nested), A.product(dtype))


@case(dtype=FLOATS, blocksize=[64, 4096])
def operators_blockwise(dtype, blocksize):
    code = F.create_dynamic_map()
    encoded, absmax = operator("quantize_blockwise")(randn(70, 300, dtype=dtype), code, blocksize)
    others = torch.randint_like(encoded, 256)
    decoded = operator("dequantize_blockwise")(others, absmax, code, blocksize, dtype)
    return near(encoded, A.NEAREST_CODES), absmax, decoded


@case(name=["dequantize_4bit", "dequantize_blockwise", "gemv_4bit", "int8_linear_matmul"])
def operators_into(name):
    (packed, state), code = F.quantize_nf4(randn(64, 64)), F.create_dynamic_map()
    arguments = {
        "dequantize_4bit": (packed, state.absmax, 64, "nf4", [64, 64], torch.float32),
        "dequantize_blockwise": (packed.flatten(), state.absmax[:32], code, 64, torch.float32),
        "gemv_4bit": (randn(1, 64), packed, [64, 64], state.absmax, state.code, 64),
        "int8_linear_matmul": (codes(3, 64), codes(4, 64)),
    }[name]
    expected = operator(name)(*arguments)
    out = torch.zeros_like(expected)
    original_may_fail(A.WORKS_ON_CPU, name != "int8_linear_matmul")
    operator(f"{name}.out")(*arguments, out=out)
    assert torch.equal(out, expected)
    return near(out, A.STRICT, name == "gemv_4bit")


@case(dtype=FLOATS, threshold=[0.0, 2.5], with_bias=[False, True])
def operators_int8(dtype, threshold, with_bias):
    x, weight, weight_scales = randn(9, 64, dtype=torch.float16), codes(24, 64), torch.rand(24)
    bias = randn(24, dtype=dtype) if with_bias else None
    rows, scales, columns = quantized = operator("int8_vectorwise_quant")(x, threshold)
    sums, both = operator("int8_linear_matmul")(rows, weight), (scales, weight_scales)
    scaled = (
        operator("int8_mm_dequant")(sums, *both, dtype, bias),
        operator("int8_scaled_mm")(rows, weight, *both, bias, dtype),
    )
    mixed, outliers = operator("int8_mixed_scaled_mm")(
        x.to(dtype), rows, weight, *both, columns, bias
    )
    decoded = operator("int8_vectorwise_dequant")(rows, scales)
    return quantized, sums, decoded, near((scaled, mixed), A.int8_scale(dtype)), outliers


@case()
def operator_for_rows_and_columns():
    x = randn(9, 64, dtype=torch.float16)
    original_may_fail(A.WORKS_ON_CPU)
    results = operator("int8_double_quant")(x)
    assert torch.equal(results[3], x.abs().amax(0).float())
    return results
