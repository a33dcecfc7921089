"""The smoke test of `cargo xtask audit`, for an environment that the wheel was just put in."""

import sys
from importlib import metadata
from pathlib import Path

import bitsandbytes as bnb
import torch

assert Path(bnb.__file__).resolve().is_relative_to(Path(sys.prefix).resolve()), bnb.__file__
assert bnb.__version__ == metadata.version("bitsandbytes") == sys.argv[1], bnb.__version__

torch.manual_seed(0)
weight, x = torch.randn(128, 256), torch.randn(4, 256)
packed, state = bnb.functional.quantize_4bit(weight, quant_type="nf4")
decoded = bnb.functional.dequantize_4bit(packed, state)
assert 0.05 < (decoded - weight).norm() / weight.norm() < 0.12
torch.testing.assert_close(bnb.matmul_4bit(x, packed.t(), state), x @ decoded.T, atol=1e-3, rtol=0)

# Adam's first step moves each value by the learning rate, against its gradient.
parameter = torch.nn.Parameter(torch.zeros(8192))
parameter.grad = torch.ones(8192)
bnb.optim.Adam8bit([parameter], lr=0.5).step()
torch.testing.assert_close(parameter.data, torch.full((8192,), -0.5))
