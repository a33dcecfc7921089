"""Adam."""

from typing import Any

from ._rules import refuse_unsupported
from ._variants import fixing
from .optimizer import Optimizer2State, Params


class Adam(Optimizer2State):
    """Adam. Its weight decay is decoupled, unlike that of `torch.optim.Adam`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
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
class Adam8bit(Adam):
    """Adam with 8-bit state."""


@fixing(optim_bits=32, keep=("optim_bits",))
class Adam32bit(Adam):
    """Adam with 32-bit state."""


@fixing(is_paged=True, keep=("is_paged",))
class PagedAdam(Adam):
    """`Adam` with `is_paged`."""


@fixing(is_paged=True, keep=("is_paged",))
class PagedAdam8bit(Adam8bit):
    """`Adam8bit` with `is_paged`."""


@fixing(is_paged=True, keep=("is_paged",))
class PagedAdam32bit(Adam32bit):
    """`Adam32bit` with `is_paged`."""
