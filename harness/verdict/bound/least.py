"""The part of a bound that is known without following the golden. A result within it needs no derivation."""

import torch
from torch import Tensor

from harness.verdict.formats import tiny, unit


def least_bound(expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a copy gets two FP32 ULP or so, and may flush an FP32 subnormal to zero. `expected` is in FP64."""
    base = torch.float64 if dtype == torch.float64 else torch.float32
    return expected.abs().mul_(4 * unit(base)).nan_to_num_(0.0, 0.0).add_(tiny(base))
