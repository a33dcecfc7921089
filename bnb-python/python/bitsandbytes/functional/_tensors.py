"""Small questions about tensors and the machine, and filling tensors in place."""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ._paging import prefetch_if_paged


def get_ptr(A: Tensor | None) -> ctypes.c_void_p | None:
    """The address of the first element."""
    return None if A is None else ctypes.c_void_p(A.data_ptr())


def is_on_gpu(tensors: Iterable[Tensor | None]) -> bool:
    """Raises unless the tensors share a device, which may be the CPU. Paged ones fit any."""
    devices = {t.device for t in tensors if t is not None and not getattr(t, "is_paged", False)}
    if len(devices) > 1:
        raise RuntimeError(f"the tensors must be on one device, not {sorted(map(str, devices))}")
    return True


def has_avx512bf16() -> bool:
    """Whether the CPU has AVX-512 BF16. Nothing here depends on it."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def elementwise_func(
    func_name: str, A: Tensor, B: Tensor | None, value: Any, prefetch: bool = True
) -> None:
    """Sets `A` to `value` ("fill"), to its flat indices ("arange") or to `A * B` ("_mul")."""
    if func_name not in ("fill", "arange", "_mul"):
        raise NotImplementedError(f"{func_name!r} is not one of fill, arange, _mul")
    if prefetch:
        for tensor in (A,) if B is None else (A, B):
            prefetch_if_paged(tensor)
    target = A.detach()
    if func_name == "fill":
        target.fill_(value)
    elif func_name == "arange":
        target.copy_(torch.arange(A.numel(), device=A.device).view(A.shape))
    elif B is None:
        raise ValueError("_mul needs B")
    else:
        target.mul_(B.detach())


def fill(A: Tensor, value: Any, device: Any = None, prefetch: bool = True) -> None:
    """Sets every element, on the device where `A` is."""
    elementwise_func("fill", A, None, value, prefetch)
