"""AdEMAMix."""

from typing import Any

from ._variants import fixing
from .optimizer import Optimizer2State, Params


class AdEMAMix(Optimizer2State):
    """Adam plus `alpha` times a slow average. `t_alpha` and `t_beta3` are warm-ups, in steps."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Any = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
    ) -> None:
        super().__init__(
            "ademamix",
            params,
            lr,
            betas,
            eps,
            weight_decay,
            optim_bits,
            min_8bit_size=min_8bit_size,
            is_paged=is_paged,
            alpha=alpha,
            t_alpha=t_alpha,
            t_beta3=t_beta3,
        )


@fixing(optim_bits=8)
class AdEMAMix8bit(AdEMAMix):
    """AdEMAMix with 8-bit state."""


@fixing(optim_bits=32)
class AdEMAMix32bit(AdEMAMix):
    """AdEMAMix with 32-bit state."""


@fixing(is_paged=True)
class PagedAdEMAMix(AdEMAMix):
    """`AdEMAMix` with `is_paged`."""


@fixing(is_paged=True)
class PagedAdEMAMix8bit(AdEMAMix8bit):
    """`AdEMAMix8bit` with `is_paged`."""


@fixing(is_paged=True)
class PagedAdEMAMix32bit(AdEMAMix32bit):
    """`AdEMAMix32bit` with `is_paged`."""
