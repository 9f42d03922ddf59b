"""The part of a bound that is known without following the golden. A result within it needs no derivation."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.core.engine import Rounding
from harness.verdict.bound.precision import grant
from harness.verdict.formats import as_matrix, is_real, spacing, tiny, unit
from harness.verdict.golden import Golden

HUGE = 1 << 24  # Elements in a case. Following such a golden takes longer than simulating its kernel.
_LONG_REDUCTION = 64  # Elements in the case to one in its output.
_SHORTEST_SIDE = 16  # Of an output whose spread we trust.


def least_bound(golden: Golden, name: str, expected: Tensor, roundings: Sequence[Rounding] | None) -> Tensor:
    """Even a copy gets two FP32 ULP or so, and may flush an FP32 subnormal to zero. `expected` is in FP64."""
    dtype = golden.inputs[name].dtype
    base = torch.float64 if dtype == torch.float64 else torch.float32
    least = expected.abs().mul_(4 * unit(base)).nan_to_num_(0.0, 0.0).add_(tiny(base))
    size, outputs = sum(x.numel() for x in golden.inputs.values()), [golden.inputs[n] for n in golden.outputs]
    reduces = size >= max(HUGE, _LONG_REDUCTION * expected.numel()) and sum(is_real(x.dtype) for x in outputs) == 1
    if reduces and min(as_matrix(expected).shape) >= _SHORTEST_SIDE:
        precision = grant(roundings, golden.inputs.values(), outputs)
        if precision.narrows_inside:
            reach = _spread(expected).mul_(2.5 * precision.narrow_unit)
            least += reach.add_(spacing(expected.nan_to_num(0.0, 0.0, 0.0), dtype) * (reach > 0))
    return least


def _spread(expected: Tensor) -> Tensor:
    """The standard deviation of each element, as a factor for its row times one for its column.

    Sums of terms that were rounded to a narrow type get 3 units of max(sqrt(Q), |S|) from the derivation. The spread
    of such sums estimates that, and 2.5 units of it are below the derived bound for most elements, though not all.
    """
    matrix = as_matrix(expected).nan_to_num(0.0, 0.0, 0.0)
    return torch.minimum(_size(matrix), _size(matrix - matrix.mean(0))).mul_(matrix != 0).view(expected.shape)


def _size(matrix: Tensor) -> Tensor:
    def typical(x: Tensor, axis: int) -> Tensor:
        """The root mean square, on which a few huge elements have no say."""
        return x.clamp(max=6 * x.median(axis, keepdim=True).values).square_().mean(axis, keepdim=True).sqrt_()

    sizes = matrix.abs()
    columns = typical(sizes, 0)
    return typical(sizes.div_(columns).nan_to_num_(0.0, 0.0), 1) * columns
