"""What an error is measured against, and the statistics of many errors.

An element near zero is usually a difference of larger terms, so any rearrangement can cost it thousands of its own
ULP. Its error is measured against its *scale*: the typical size of its row, or its own size if that is larger.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FP32_WORK = 2.0**-17  # The unit that counts for FP32: a long sum in any order stays within it.
ONE_ROUNDING = 0.42  # The root mean square error of a rounding to nearest, in units.
PEAK = 7.0  # How far one element's error may stand out from the root mean square.

_SHORTEST_ROW = 8
_ZERO_ROW = 2.0**-40  # Of the usual row. A row this small is zeros, which have no size, and takes the usual one's.
_LEAST = 2.0**-105  # So that a subnormal of FP32 may be flushed to zero.
_NOISE = 2.0**-24  # Of a row's root mean square. Smaller values may be what is left of a cancellation.
_LEAST_MASK, _MASK_SAMPLE = 500, 1 << 14
_MASSIVE, _FEWEST_ROWS = 16, 4  # A channel is massive at this many times the median one, if there are rows enough.
_CLIP, _CLIPPINGS = 2.5, 2  # A value above this many times its row's root mean square is left out, twice over.


def as_rows(x: Tensor) -> Tensor:
    """A row is the last axis, or as many of the last axes as it takes to have a few elements."""
    width = 1
    for extent in reversed(x.shape):
        if width < _SHORTEST_ROW:
            width *= extent
    return x.reshape(-1, width)


def row_rms(x: Tensor, counted: Tensor) -> Tensor:
    """For each element, the root mean square of the `counted` elements of its row. `x` is zero for the others."""
    rows = as_rows(x)
    rms = (
        torch.linalg.vector_norm(rows, dim=1, keepdim=True) / as_rows(counted).sum(1, keepdim=True).clamp_(min=1).sqrt()
    )
    return torch.broadcast_to(rms, rows.shape).reshape(x.shape)


def scale_of(values: Tensor, counted: Tensor) -> Tensor:
    """For each element, its own size or the typical one of its row. `values` is zero where it is not `counted`.

    Masks, massive channels and the few largest values of a row do not count as typical.
    """
    sizes = as_rows(values.abs()).numpy(force=True)  # Every case comes here, and NumPy's calls cost less than torch's.
    largest, squares = sizes.max(), np.minimum(sizes, 1e150)
    with np.errstate(all="ignore"):
        squares *= squares
        if largest >= _LEAST_MASK:
            squares *= sizes < least_mask(torch.from_numpy(sizes))
        level = _mean_of_nonzero(squares, 1)
        floor = level * _NOISE**2
        if len(squares) >= _FEWEST_ROWS and (columns := _mean_of_nonzero(squares, 0)).any():
            is_ordinary = columns <= _MASSIVE**2 * _median_of_nonzero(columns)
            if not is_ordinary.all():
                squares *= is_ordinary
                level = _mean_of_nonzero(squares, 1)
        for _ in range(_CLIPPINGS):
            squares *= squares <= _CLIP**2 * level
            level = _mean_of_nonzero(squares, 1)
        typical = np.sqrt(np.maximum(level, floor))
        usual = _median_of_nonzero(typical) if typical.any() else min(largest, 1)
        typical[typical <= _ZERO_ROW * usual] = usual
    scale = np.maximum(sizes, np.maximum(typical, _LEAST), out=squares)
    return torch.from_numpy(scale.reshape(values.shape)).to(values.device)


def _mean_of_nonzero(x: NDArray[Any], axis: int) -> NDArray[Any]:
    mean: NDArray[Any] = x.sum(axis, keepdims=True) / np.maximum((x > 0).sum(axis, keepdims=True), 1)
    return mean


def _median_of_nonzero(x: NDArray[Any]) -> float:
    """The lower of two middle values."""
    some = np.sort(x[x > 0])
    return float(some[(len(some) - 1) // 2])


def least_mask(sizes: Tensor) -> float:
    """Masks are large values that an empty range parts from all the others. Infinite if there are none."""
    sample = sizes.reshape(-1)[:: sizes.numel() // _MASK_SAMPLE | 1].clamp(min=1).sort().values
    below, above = sample[_SHORTEST_ROW - 1 : -1], sample[_SHORTEST_ROW:]
    starts = above[(above >= _LEAST_MASK) & (above >= 2 * _MASSIVE * below)]
    return float(starts[0]) / 2 if len(starts) else math.inf


def spread(error: Tensor, scale: Tensor, counted: Tensor) -> Tensor:
    """The root mean square of each element's error, from one sample of it.

    An element's may be small by luck, so its row speaks for it, unless it stands out from the row by more than luck.
    An error above its element's scale counts for the row as an absolute amount, since as a share it would be huge.
    """
    error = error.nan_to_num(0.0, 0.0, 0.0).mul_(counted).abs_().clamp_(max=1e100)
    beyond = error > scale
    by_row = row_rms((error / scale).masked_fill_(beyond, 0), counted) * scale
    if beyond.any():
        by_row = torch.maximum(by_row, row_rms(error * beyond, counted))
    return torch.maximum(error / 3, by_row)


def rms(x: Tensor, counted: Tensor) -> float:
    return float(x.norm()) / math.sqrt(max(int(counted.count_nonzero()), 1))


def shared_gain(error: Tensor, values: Tensor) -> float:
    """The gain that explains a part of `error`, or zero if chance could. Both are in units of the scale.

    The errors of one row, or of one column, may go together, so chance is judged by rows and by columns too.
    """
    energy = float(values.norm()) ** 2
    if not energy:
        return 0.0
    gain = float(error.reshape(-1) @ values.reshape(-1)) / energy
    rest = as_rows(error.sub(values, alpha=gain).mul_(values))
    scatter = max(float(x.norm()) for x in (rest, rest.sum(0), rest.sum(1))) / energy
    return gain if abs(gain) > 6 * scatter and int(values.count_nonzero()) >= 16 else 0.0


def nearer(first: Tensor, second: Tensor) -> Tensor:
    """For each element, the one of two errors that is nearer to zero."""
    return torch.where(first.abs() <= second.abs(), first, second)


def shrunk(error: Tensor, by: Tensor) -> Tensor:
    """What is left of an error if `by` is forgiven."""
    return (error.abs() - by).clamp_(min=0).copysign_(error)
