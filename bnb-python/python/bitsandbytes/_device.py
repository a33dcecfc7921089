"""Calls the kernels on any device."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling

# Where PyTorch has no `torch.jit.trace`, `bool()` answers no.
_is_jit_tracing: Callable[[], bool] = torch._C._is_tracing if hasattr(torch.jit, "trace") else bool


def is_traced() -> bool:
    """Whether a graph is being recorded, which would miss a kernel not called as an operator."""
    if is_compiling() or _is_jit_tracing():
        return True
    return (
        _len_torch_dispatch_stack() > 0
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def is_native(tensor: torch.Tensor) -> bool:
    """Whether the kernels can use the tensor's memory: on a CPU, with CUDA or with ROCm."""
    return bool(tensor.is_cpu or tensor.is_cuda)


def call(function: Callable[..., Any], *args: Any, writes: Sequence[Any] = ()) -> Any:
    """Calls a function of `_native` that writes to the tensors in `writes`."""
    written = [tensor for tensor in writes if tensor is not None]
    foreign = [tensor for tensor in written if not is_native(tensor)]
    result = _through_host(function, args, foreign) if foreign else function(*args)
    # Autograd cannot see the kernels write, and would use a saved tensor that has changed.
    torch.autograd.graph.increment_version(written)
    return result


def _through_host(function: Callable[..., Any], args: Any, written: list[torch.Tensor]) -> Any:
    if written[0].is_meta:
        return None
    device = written[0].device
    _warn_once(device.type)
    copies: dict[int, torch.Tensor] = {}

    def to_host(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.device != device:
                raise ValueError(f"a tensor is on {value.device}, but must be on {device}")
            if id(value) not in copies:
                copies[id(value)] = value.detach().cpu()
            return copies[id(value)]
        return type(value)(map(to_host, value)) if isinstance(value, tuple | list) else value

    result = function(*to_host(args))
    for tensor in written:
        tensor.detach().copy_(copies[id(tensor)])
    return result


@cache
def _warn_once(device_type: str) -> None:
    warnings.warn(
        f"bitsandbytes copies {device_type} tensors to the CPU, which is slow", stacklevel=4
    )
