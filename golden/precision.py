"""The precision that goldens compute in."""

import torch


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """FP16 and BF16 become FP32. FP64 stays, so that a golden given FP64 inputs is FP64 throughout."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
