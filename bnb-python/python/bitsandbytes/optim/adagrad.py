"""Adagrad."""

from typing import Any

from ._rules import refuse_unsupported
from ._variants import fixing
from .optimizer import Optimizer1State, Params


class Adagrad(Optimizer1State):
    """Adagrad with a constant rate, and sums that start at 0."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
    ) -> None:
        refuse_unsupported(lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value)
        super().__init__(
            "adagrad", params, lr, (0.0, 0.0), eps, weight_decay, optim_bits, args, min_8bit_size
        )


class Adagrad8bit(Adagrad):
    """Adagrad with 8-bit state."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int = 8,
        args: Any = None,
        min_8bit_size: int = 4096,
    ) -> None:
        if optim_bits != 8:
            raise ValueError(f"Adagrad8bit does not take optim_bits={optim_bits!r}")
        super().__init__(
            params,
            lr,
            lr_decay,
            weight_decay,
            initial_accumulator_value,
            eps,
            8,
            args,
            min_8bit_size,
        )


@fixing(optim_bits=32, keep=("optim_bits",))
class Adagrad32bit(Adagrad):
    """Adagrad with 32-bit state."""
