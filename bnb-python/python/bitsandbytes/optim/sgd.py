"""SGD."""

from typing import Any

from ._variants import fixing
from .optimizer import Optimizer1State, Params


class SGD(Optimizer1State):
    """SGD with momentum, as in PyTorch."""

    def __init__(
        self,
        params: Params,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
    ) -> None:
        if momentum == 0:
            raise NotImplementedError("SGD without momentum is not supported")
        super().__init__(
            "momentum",
            params,
            lr,
            (momentum, dampening),
            0.0,
            weight_decay,
            optim_bits,
            args,
            min_8bit_size,
        )
        if nesterov:
            self._use_nesterov()


@fixing(optim_bits=8)
class SGD8bit(SGD):
    """SGD with 8-bit state."""


@fixing(optim_bits=32)
class SGD32bit(SGD):
    """SGD with 32-bit state."""
