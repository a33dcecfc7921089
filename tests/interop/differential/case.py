"""How a case is written: a function that returns its outputs, for each point of a grid."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import bitsandbytes
import torch

from .allowed import Difference

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
CASES = {}
_declared = []
used_operators = set()


def case(**grid):
    def register(function):
        for values in itertools.product(*grid.values()):
            label = ",".join(map(str, values)).replace("torch.", "").replace(" ", "")
            point = dict(zip(grid, values, strict=True))
            CASES.setdefault(function.__name__, {})[label] = partial(function, **point)
        return function

    return register


@dataclass
class Near:
    value: Any
    difference: Difference


def near(value, difference, when=True):
    """Lets these outputs differ by the declared error. All others must be equal."""
    return Near(value, difference) if when else value


def original_may_fail(difference, when=True):
    """From here on the original may raise, or fail the case's own assertions. Ours may not."""
    if when:
        _declared.append(("original", difference.name))


def ours_refuses(difference):
    """From here on ours must raise, and the original must not."""
    _declared.append(("ours", difference.name))


def both_refuse():
    _declared.append(("both", None))


def operator(name):
    used_operators.add(name)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.bitsandbytes, packet), overload or "default")


def randn(*shape, dtype=torch.float32):
    """Values that float16 holds exactly, unless they are rounded to bfloat16."""
    return torch.randn(shape).half().to(dtype)


def _flatten(value, path, allowed):
    if isinstance(value, Near):
        yield from _flatten(value.value, path, value.difference.name)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{path}/{key}", allowed)
    else:
        yield path, (value.data.clone() if torch.is_tensor(value) else value, allowed)


def record(run):
    _declared.clear()
    torch.manual_seed(0)
    # The original's overrides would outlive their case.
    bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()
    outputs = error = None
    try:
        outputs = dict(_flatten(run(), "", None))
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    fails, difference = _declared[-1] if _declared else (None, None)
    return {"outputs": outputs, "error": error, "fails": fails, "difference": difference}
