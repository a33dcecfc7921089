"""The Rust kernels.

Every tensor is a plain, contiguous one, and all of a call's are on one CPU, CUDA or ROCm device.
Outputs are written in place and may overlap no other argument. Only lengths count, not shapes.
Anything else raises `TypeError` or `ValueError`; a device's failure raises `RuntimeError`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

# Second-level scales, the map and the offset, all float32. `absmax` is then uint8.
_Nested = tuple[Tensor, Tensor, Tensor]
# "nf4" or "fp4", the number of values, the block size, the codes in any storage type, `absmax`.
_Weight4bit = tuple[str, int, int, Tensor, Tensor, _Nested | None]
# float32 values, or uint8 codes with their `absmax` and map.
_State = tuple[Tensor, Tensor | None, Tensor | None]

VERSION: str
INT8_MAX_DEPTH: int

def backends() -> list[tuple[str, str]]: ...
def has_matrix_units(gpu_index: int, for_bfloat16: bool) -> bool: ...
def allocate_paged(size: int, gpu_index: int) -> Tensor: ...  # uint8, in managed memory
def prefetch(storage_address: int, gpu_index: int) -> bool: ...  # false unless it is paged
def set_matmul_precision(precision: str | None) -> None: ...
def get_matmul_precision() -> str | None: ...
def table_4bit(quant_type: str) -> list[float]: ...
def dynamic_map(signed: bool) -> list[float]: ...
def nested_offset(absmax_on_cpu: Tensor) -> float: ...
def refit_nested_scales(
    scales_on_cpu: Tensor, blocksize: int, offset: float, codes: Tensor, absmax: Tensor
) -> float | None: ...  # the new offset, if it overwrote `codes` and `absmax`
def pack_4bit_under(
    input_on_cpu: Tensor, quant_type: str, blocksize: int, scales: Tensor, packed: Tensor
) -> None: ...
def quantize_4bit(
    input: Tensor, quant_type: str, blocksize: int, packed: Tensor, absmax: Tensor
) -> None: ...
def dequantize_4bit(weight: _Weight4bit, output: Tensor) -> None: ...
def matmul_4bit(
    input: Tensor,
    weight: _Weight4bit,
    shape: tuple[int, int, int],  # rows, out_features, in_features
    bias: Tensor | None,
    output: Tensor,
    backward: bool,  # input @ weight, with no bias, in place of input @ weight.T
) -> None: ...
def matmul_4bit_grouped(
    input: Tensor,  # float32, as the output is
    weight: _Weight4bit,  # the experts' matrices, one after another
    shape: tuple[int, int, int],  # all rows, and one expert's out_features and in_features
    starts: Tensor,  # int32: each expert's first row, then the number of rows
    output: Tensor,
    transposed: bool,
    fast: bool,
) -> None: ...
def quantize_blockwise(
    input: Tensor, map: Tensor, blocksize: int, codes: Tensor, absmax: Tensor
) -> None: ...
def dequantize_blockwise(
    codes: Tensor, absmax: Tensor, map: Tensor, blocksize: int, output: Tensor
) -> None: ...
def quantize_int8_rows(
    input: Tensor,
    shape: tuple[int, int],
    threshold: float,
    codes: Tensor,
    scales: Tensor,
    outlier_columns: Tensor | None,  # with a threshold: int32 [columns], ascending, then -1s
) -> None: ...
def quantize_int8_columns(
    input: Tensor, shape: tuple[int, int], threshold: float, codes: Tensor, scales: Tensor
) -> None: ...
def dequantize_int8(
    codes: Tensor, scales: Tensor, shape: tuple[int, int], output: Tensor
) -> None: ...
def matmul_int8(
    input: Tensor, weight: Tensor, shape: tuple[int, int, int], output: Tensor
) -> None: ...
def dequantize_product(
    sums: Tensor, input_scales: Tensor, weight_scales: Tensor, bias: Tensor | None, output: Tensor
) -> None: ...
def finish_int8(  # `dequantize_product`, with the outlier columns added
    sums: Tensor,
    input_scales: Tensor,
    outliers: tuple[Tensor, Tensor],  # the float input and its list of outlier columns
    weight: tuple[Tensor, Tensor],
    bias: Tensor | None,
    output: Tensor,
) -> None: ...
def linear_int8(
    input: Tensor,  # floats, which it quantizes; `backward` uses the decoded weight instead
    weight: tuple[Tensor, Tensor],  # codes and row scales
    shape: tuple[int, int, int],
    threshold: float,
    bias: Tensor | None,
    output: Tensor,
    backward: bool,
) -> None: ...

# These two take CPU tensors, with float32 scales and change. They move a few codes along the
# change, or return false and move none if it needs new scales.
def add_to_4bit(
    packed: Tensor, scales: Tensor, quant_type: str, blocksize: int, row_len: int, change: Tensor
) -> bool: ...
def add_to_int8(codes: Tensor, scales: Tensor, change: Tensor) -> bool: ...
def optimizer_step(
    rule: str,  # adam, ademamix, lion, sgd, rmsprop or adagrad; `max_unorm` makes LAMB and LARS
    # lr, weight_decay, gnorm_scale, max_unorm, beta1, beta2, beta3, alpha, eps, t_alpha, t_beta3,
    # nesterov. A missing one is 0, but gnorm_scale is 1. SGD's betas are its momentum and
    # dampening, and RMSprop's beta1 is its alpha.
    settings: dict[str, float],
    step: int,  # from 1
    parameter: Tensor,
    gradient: Tensor,
    states: list[_State],  # AdEMAMix: the fast average, the slow one, the squares
    update_norm: Tensor | None,  # float32 [1], exactly when max_unorm > 0
    rounding_seed: int | None,
) -> None: ...

class Update:
    """One step's rule, for tensors on any device. The arguments are `optimizer_step`'s."""

    learning_rate: float
    shrink: float
    max_update_norm: float | None
    is_second: list[bool]  # for each state
    def __init__(self, rule: str, settings: dict[str, float], step: int) -> None: ...
    def direction(  # what the rate multiplies, and the new states; all float32
        self, parameter: Tensor, gradient: Tensor, states: list[Tensor], square_root: Any
    ) -> tuple[Tensor, list[Tensor]]: ...
    def rounding_key(self, seed: int) -> int: ...

# These take addresses in a GPU's memory, in the order of the C functions, and trust the sizes.
def dequantize_blockwise_at(addresses: Any, *blocksize_length_stream: int) -> None: ...
def dequantize_nf4_at(dtype: str, addresses: Any, *blocksize_length_stream: int) -> None: ...
def gemv_4bit_at(
    dtype: str, addresses: Any, shape: tuple[int, int], blocksize: int, stream: int
) -> None: ...
def run_command(arguments: list[str]) -> int: ...
def is_known_architecture(model: Any) -> bool: ...
def quantize_checkpoint(
    folders: tuple[Any, str | None, Any, bool],  # model, its architecture, output, overwriting
    format: tuple[str, bool, int | None, bool],  # type, double quantization, block size, experts
    layers: tuple[list[str], ...],  # skip, include, only
    # Data, tokens, seed and bits.
    calibration: tuple[Any, int | None, int | None, float | None] | None,
    device: str,
    progress: Callable[[str, int, int], object] | None,
) -> tuple[
    tuple[int, int],  # bytes
    tuple[float, float] | None,  # KL
    tuple[float, bool, dict[int, int], list[str]] | None,  # layout
    list[str],  # warnings
]: ...
