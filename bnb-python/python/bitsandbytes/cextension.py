"""What clients ask about the native library."""

import torch

HIP_ENVIRONMENT: bool = torch.version.hip is not None
