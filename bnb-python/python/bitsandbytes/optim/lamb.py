"""LAMB."""

from typing import Any

from ._rules import refuse_unsupported
from ._variants import fixing
from .optimizer import Optimizer2State, Params


class LAMB(Optimizer2State):
    """Adam whose update is clipped to `max_unorm` times the parameter's norm."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 1.0,
    ) -> None:
        refuse_unsupported(
            bias_correction=bias_correction, amsgrad=amsgrad, adam_w_mode=adam_w_mode
        )
        super().__init__(
            "lamb", params, lr, betas, eps, weight_decay, optim_bits, args, min_8bit_size, max_unorm
        )


@fixing(optim_bits=8)
class LAMB8bit(LAMB):
    """LAMB with 8-bit state."""


@fixing(optim_bits=32)
class LAMB32bit(LAMB):
    """LAMB with 32-bit state."""
