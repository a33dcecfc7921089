"""`bnb quantize`, as a function."""

import warnings
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from . import _native
from ._architectures import describe_folder

_Path = str | PathLike[str]


def quantize_checkpoint(
    model: _Path,
    out: _Path,
    quant: str = "nf4",
    *,
    double_quant: bool = False,
    block_size: int | None = None,
    experts: bool = False,
    calibrate: bool = False,
    calibration_data: _Path | None = None,
    calibration_tokens: int | None = None,
    bits: float | None = None,
    seed: int | None = None,
    skip: Sequence[str] = (),
    include: Sequence[str] = (),
    only: Sequence[str] = (),
    force: bool = False,
    trust_remote_code: bool = False,
    device: str = "cpu",
    progress: Callable[[str, int, int], object] | None = None,
) -> dict[str, Any]:
    """Writes the float model in the folder `model` to the folder `out`, in nf4, fp4 or int8.

    The arguments are the flags of `bnb quantize`. `progress` is called with the name of a phase,
    the work done and its total. The result has `bytes_in` and `bytes_out`, and after calibration
    the divergences `kl` and `plain_kl`, and the `layout`.

    Of an architecture that `bnb` does not know, it asks the installed transformers or diffusers.
    With `trust_remote_code`, they run the model's own code for that.
    """
    calibration = (calibration_data, calibration_tokens, seed, bits)
    if not calibrate and any(setting is not None for setting in calibration):
        raise ValueError("calibration_data, calibration_tokens, bits and seed need calibrate=True")
    if bits is not None and block_size is not None:
        raise ValueError("with bits, calibration chooses each block_size itself")
    if calibration_tokens is not None and not 256 <= calibration_tokens <= 1 << 22:
        raise ValueError(f"calibration_tokens must be from 256 to {1 << 22}")
    layers = tuple([one] if isinstance(one, str) else list(one) for one in (skip, include, only))
    sizes, kl, layout, messages = _native.quantize_checkpoint(
        (model, _architecture(model, trust_remote_code), out, force),
        (quant, double_quant, block_size, experts),
        layers,
        calibration if calibrate else None,
        device,
        progress,
    )
    for message in messages:
        warnings.warn(message, stacklevel=2)
    bytes_in, bytes_out = sizes
    report: dict[str, Any] = {"bytes_in": bytes_in, "bytes_out": bytes_out}
    if kl is not None:
        plain_kl, calibrated_kl = kl
        report |= {"plain_kl": plain_kl, "kl": calibrated_kl}
    if calibrate and layout is not None:
        keys = ("bits", "double_quant", "block_sizes", "in_float")
        report["layout"] = dict(zip(keys, layout, strict=True))
    return report


def _architecture(model: _Path, trust_remote_code: bool) -> str | None:
    """What the installed library says of the model, if that is needed and it can say anything."""
    if _native.is_known_architecture(model) and not trust_remote_code:
        return None
    try:
        return describe_folder(Path(model), trust_remote_code)
    # Building a model runs other people's code, which can fail in any way.
    except Exception as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(f"the installed library cannot build {model}: {reason}", stacklevel=3)
        return None
