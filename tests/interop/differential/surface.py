"""The public names of the installed implementation, and which of them the cases call."""

import importlib
import inspect
import sys
from contextlib import contextmanager

import torch

MODULES = [
    "",
    *("functional", "utils", "cextension", "autograd", "autograd._functions"),
    *("nn", "nn.modules", "nn.parametrize", "optim", "optim.optimizer"),
]
# What any module has for its own use.
INCIDENTAL = {"logger", "T", "bnb", "F", "nn.modules.INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING"}


def _belongs(value):
    if inspect.ismodule(value):
        return value.__name__.startswith("bitsandbytes")
    if callable(value) or type(value).__module__ == "typing":
        return str(getattr(value, "__module__", "")).startswith("bitsandbytes")
    return True


def _members(cls):
    owners = [base for base in cls.__mro__ if base.__module__.startswith("bitsandbytes")]
    return {name for base in owners for name in vars(base) if not name.startswith("_")}


def public_objects():
    """By dotted name. A module's imports count only where it is a package."""
    found = {}
    for path in MODULES:
        module = importlib.import_module(f"bitsandbytes.{path}".rstrip("."))
        for name, value in vars(module).items():
            if name.startswith("_") or {name, f"{path}.{name}"} & INCIDENTAL or not _belongs(value):
                continue
            home = getattr(value, "__module__", None) if callable(value) else module.__name__
            if home == module.__name__ or hasattr(module, "__path__") or inspect.ismodule(value):
                key = f"{path}.{name}".lstrip(".")
                found[key] = value
                if inspect.isclass(value):
                    found |= {f"{key}.{m}": getattr(value, m) for m in sorted(_members(value))}
    return found


def resolve(name):
    value = importlib.import_module("bitsandbytes")
    for part in name.split("."):
        value = getattr(value, part)
    return value


def parameters(value):
    """Each parameter's name and default, or None for what cannot be called."""
    # Only PyTorch calls `backward`, and by position.
    if not callable(value) or getattr(value, "__name__", "") == "backward":
        return None
    if inspect.isclass(value):
        if issubclass(value, torch.autograd.Function):
            return None
        value = value.__new__ if issubclass(value, torch.Tensor) else value.__init__
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        (stars.get(p.kind, p.name), None if p.default is p.empty else repr(p.default))
        for p in inspect.signature(value).parameters.values()
        if p.name not in ("self", "cls")
    ]


def operators():
    names = torch._C._dispatch_get_all_op_names()
    found = {}
    for name in (n.partition("::")[2] for n in names if n.startswith("bitsandbytes::")):
        packet, _, overload = name.partition(".")
        schema = getattr(getattr(torch.ops.bitsandbytes, packet), overload or "default")._schema
        found[name] = [(a.name, repr(a.default_value)) for a in schema.arguments]
    return found


@contextmanager
def watching_calls():
    """Gives a test of whether a function has run, or a class's method has."""
    seen = set()

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and "bitsandbytes" in code.co_filename:
            seen.add(code)
            scope = frame.f_locals
            first = scope.get(code.co_varnames[0]) if code.co_argcount else None
            owner = first if inspect.isclass(first) else type(first)
            seen.add(owner)

    def was_called(value):
        if inspect.isclass(value):
            if issubclass(value, torch.autograd.Function):
                return was_called(value.forward)
            return value in seen
        code = getattr(inspect.unwrap(value), "__code__", None)
        # What PyTorch supplies is not ours to cover.
        return code is None or code in seen or "bitsandbytes" not in code.co_filename

    sys.setprofile(note)
    try:
        yield was_called
    finally:
        sys.setprofile(None)
