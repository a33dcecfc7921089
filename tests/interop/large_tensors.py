"""Checks that need a process of their own, run with our package. The argument names one."""

import re
import sys
from pathlib import Path

import bitsandbytes.functional as F
import torch

MEGABYTE = 2**20


def _peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory():
    values = torch.randn(2048, 4096)
    for quantize in (
        lambda x: F.quantize_nf4(x, compress_statistics=True),
        lambda x: F.quantize_blockwise(x),
        lambda x: F.int8_vectorwise_quant(x),
    ):
        quantize(values[:64])
        # Resets the peak to what the process holds now.
        Path("/proc/self/clear_refs").write_text("5")
        before = _peak()
        codes = quantize(values)[0]
        extra = _peak() - before - codes.nbytes
        assert extra < 4 * MEGABYTE, f"{extra} bytes beyond the codes, for 32 MB of input"
        del codes


def _check_past_32_bits(values, pattern, quantize, decode):
    for piece in values.split(len(pattern)):
        piece.copy_(pattern[: len(piece)])
    (codes, state), (expected, small) = quantize(values), quantize(pattern)
    decode(codes, state, out=values.zero_())
    for whole, part in (
        (codes, expected),
        (state.absmax, small.absmax),
        (values, decode(expected, small)),
    ):
        assert len(whole) * len(pattern) == len(part) * len(values)
        assert all(torch.equal(piece, part[: len(piece)]) for piece in whole.split(len(part)))


def past_32_bits():
    # An odd number of blocks, so that an index that wraps lands on other values.
    pattern = torch.randn(64 * 100_003).bfloat16()
    values = torch.empty(2**31 + 64, dtype=torch.bfloat16)
    _check_past_32_bits(values, pattern, F.quantize_nf4, F.dequantize_4bit)
    _check_past_32_bits(
        values, pattern, lambda x: F.quantize_blockwise(x, blocksize=64), F.dequantize_blockwise
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    {"memory": memory, "past_32_bits": past_32_bits}[sys.argv[1]]()
