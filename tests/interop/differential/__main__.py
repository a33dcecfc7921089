"""Saves every case's outputs to the first argument.

The original saves its public names too. Ours is given that file second, and describes the same.
"""

import sys
import warnings
from contextlib import nullcontext, suppress

import bitsandbytes
import torch

from . import case, functions, layers, operators, optimizers, surface, tools  # noqa: F401

warnings.simplefilter("ignore")
torch.set_num_threads(1)
original = torch.load(sys.argv[2]) if len(sys.argv) > 2 else None

with surface.watching_calls() if original else nullcontext() as was_called:
    results = {
        name: {label: case.record(run) for label, run in points.items()}
        for name, points in case.CASES.items()
    }

objects = {} if original else surface.public_objects()
for name in original["names"] if original else ():
    with suppress(AttributeError):
        objects[name] = surface.resolve(name)

saved = {
    "version": bitsandbytes.__version__,
    "cases": results,
    "names": {name: surface.parameters(value) for name, value in objects.items()},
    "operators": surface.operators(),
    "used_operators": sorted(case.used_operators),
    "uncalled": [n for n, v in objects.items() if original and callable(v) and not was_called(v)],
}
torch.save(saved, sys.argv[1])
