"""RMSprop."""

from typing import Any

from ._rules import refuse_unsupported
from ._variants import fixing
from .optimizer import Optimizer1State, Params


class RMSprop(Optimizer1State):
    """RMSprop without momentum or centring."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
    ) -> None:
        refuse_unsupported(centered=centered)
        super().__init__(
            "rmsprop",
            params,
            lr,
            (alpha, momentum),
            eps,
            weight_decay,
            optim_bits,
            args,
            min_8bit_size,
        )


@fixing(optim_bits=8)
class RMSprop8bit(RMSprop):
    """RMSprop with 8-bit state."""


@fixing(optim_bits=32)
class RMSprop32bit(RMSprop):
    """RMSprop with 32-bit state."""
