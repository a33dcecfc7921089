"""A base for layers that keep their outlier features apart."""

from typing import Any

import torch
from torch import Tensor

from .._outliers import OutlierTracer


class OutlierAwareLinear(torch.nn.Linear):
    """Asks `OutlierTracer` for its outlier features, and quantizes itself at its first call.

    A subclass supplies `quantize_weight` and `forward_with_outliers`.
    """

    __module__ = "bitsandbytes.nn.modules"

    def __init__(
        self, input_features: int, output_features: int, bias: bool = True, device: Any = None
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.outlier_dim: Tensor | None = None
        self.is_quantized = False

    def quantize_weight(self, w: Tensor, outlier_idx: Tensor | None) -> Tensor:
        """The values that replace the weight's."""
        raise NotImplementedError(f"{type(self).__name__} must define quantize_weight")

    def forward_with_outliers(self, x: Tensor, outlier_idx: Tensor | None) -> Tensor:
        """The layer's output."""
        raise NotImplementedError(f"{type(self).__name__} must define forward_with_outliers")

    def forward(self, x: Tensor) -> Tensor:
        if self.outlier_dim is None:
            self.outlier_dim = OutlierTracer.get_instance().get_outliers(self.weight)
        if not self.is_quantized:
            with torch.no_grad():
                self.weight.copy_(self.quantize_weight(self.weight, self.outlier_dim))
            self.is_quantized = True
        return self.forward_with_outliers(x, self.outlier_dim)
