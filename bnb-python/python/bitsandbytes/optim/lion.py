"""Lion."""

from typing import Any

from ._variants import fixing
from .optimizer import Optimizer1State, Params


class Lion(Optimizer1State):
    """Steps by the sign of a mix of the gradient and its average."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-4,
        betas: Any = (0.9, 0.99),
        weight_decay: float = 0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
    ) -> None:
        super().__init__(
            "lion",
            params,
            lr,
            betas,
            0.0,
            weight_decay,
            optim_bits,
            args,
            min_8bit_size,
            is_paged=is_paged,
        )


@fixing(optim_bits=8)
class Lion8bit(Lion):
    """Lion with 8-bit state."""


@fixing(optim_bits=32)
class Lion32bit(Lion):
    """Lion with 32-bit state."""


@fixing(is_paged=True)
class PagedLion(Lion):
    """`Lion` with `is_paged`."""


@fixing(is_paged=True)
class PagedLion8bit(Lion8bit):
    """`Lion8bit` with `is_paged`."""


@fixing(is_paged=True)
class PagedLion32bit(Lion32bit):
    """`Lion32bit` with `is_paged`."""
