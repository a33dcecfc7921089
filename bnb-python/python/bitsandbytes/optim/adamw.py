"""AdamW."""

from typing import Any

from ._rules import refuse_unsupported
from ._variants import fixing
from .optimizer import Optimizer2State, Params


class AdamW(Optimizer2State):
    """Adam with a weight decay of 0.01."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
    ) -> None:
        refuse_unsupported(amsgrad=amsgrad)
        super().__init__(
            "adam",
            params,
            lr,
            betas,
            eps,
            weight_decay,
            optim_bits,
            args,
            min_8bit_size,
            is_paged=is_paged,
        )


@fixing(optim_bits=8, keep=("optim_bits",))
class AdamW8bit(AdamW):
    """AdamW with 8-bit state."""


@fixing(optim_bits=32, keep=("optim_bits",))
class AdamW32bit(AdamW):
    """AdamW with 32-bit state."""


@fixing(is_paged=True)
class PagedAdamW(AdamW):
    """`AdamW` with `is_paged`."""


@fixing(is_paged=True)
class PagedAdamW8bit(AdamW8bit):
    """`AdamW8bit` with `is_paged`."""


@fixing(is_paged=True)
class PagedAdamW32bit(AdamW32bit):
    """`AdamW32bit` with `is_paged`."""
