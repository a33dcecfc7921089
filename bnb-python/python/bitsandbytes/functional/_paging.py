"""Tensors in a GPU's managed memory, which the driver moves to the host when the GPU is full."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import _native


class GlobalPageManager:
    """Knows every paged tensor, without keeping any alive."""

    def __init__(self) -> None:
        self.initialize()

    def initialize(self) -> None:
        """Forgets the tensors."""
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @classmethod
    @cache
    def get_instance(cls) -> "GlobalPageManager":
        return cls()

    @property
    def paged_tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    def prefetch_all(self, to_cpu: bool = False) -> None:
        # The oldest goes last, so that it is the one left on a GPU too small for all.
        for tensor in reversed(self.paged_tensors):
            prefetch_tensor(tensor, to_cpu)


FIRST_CUDA_DEVICE = torch.device("cuda", 0)


def get_paged(
    *shape: Any, dtype: torch.dtype = torch.float32, device: Any = FIRST_CUDA_DEVICE
) -> Tensor:
    """An uninitialized tensor on `device`. It is paged if that is a CUDA or ROCm GPU."""
    layout = torch.empty(*shape or ((),), dtype=dtype, device="meta")
    device = torch.device(device)
    if device.type != "cuda" or not layout.numel():
        return torch.empty_like(layout, device=device)
    index = torch.cuda.current_device() if device.index is None else device.index
    tensor = _native.allocate_paged(layout.nbytes, index).view(dtype).view(layout.shape).detach()
    vars(tensor).update(is_paged=True, page_deviceid=index)
    GlobalPageManager.get_instance()._tensors[id(tensor)] = tensor
    return tensor


def prefetch_if_paged(tensor: Tensor) -> bool:
    """Starts moving the tensor's storage to its GPU, or returns false if it is not paged."""
    if not tensor.is_cuda:
        return False
    return _native.prefetch(tensor.untyped_storage().data_ptr(), tensor.get_device())


def prefetch_tensor(A: Tensor, to_cpu: bool = False) -> None:
    """Starts moving a paged tensor to its GPU. Only the driver moves one to the host."""
    if not to_cpu:
        prefetch_if_paged(A)
