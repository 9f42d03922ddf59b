"""What the errors of an output show together, though each is within its bound.

A narrow type leaves each element a percent or more, because seven standard deviations must fit. All the elements
cannot be that unlucky. We measure from the golden on FP64 inputs, in units of each element's `noise`:

- Their root mean square. One rounding has 0.43 of its largest error on average, and 0.58 just above a power of two.
- The gain that they share. A constant that was rounded scales them all, but every op also rounds each element apart,
  so what is shared is only a part of the noise. Rows and columns may each share more; their scatter is allowed for.

The golden at the case's precision is a right answer, so what it shows against FP64 is allowed as well.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.verdict.formats import as_matrix

_MOST_RMS = 0.75
_MOST_SHARED = 0.6
_FEWEST_LINES = 8  # Rows, and columns, that it takes to tell what all share from what one does.
_FEWEST_VALUES = 64  # Equal values round alike, so they count once.


@dataclass(frozen=True)
class Bulk:
    """What is known of the roundings of one output, in a kernel that narrows more than its outputs."""

    centre: Tensor  # The best value that we have of each element.
    noise: Tensor  # The root of its summed squared errors, the last rounding included. Zero leaves an element out.
    gain: float  # What one rounded factor, or a few, can do to every element.

    def fault(self, got: Tensor, expected: Tensor, compared: Tensor, strictness: float = 1) -> tuple[float, str] | None:
        """The share of its limit that the worse measure takes, and words for it, if that is above 1."""
        measures = self.measure(got, expected, compared)
        return next(((share, words) for share, words in measures if share * strictness > 1), None)

    def measure(self, got: Tensor, expected: Tensor, compared: Tensor) -> list[tuple[float, str]]:
        counted = compared & (self.noise > 0) & self.noise.isfinite() & got.isfinite() & expected.isfinite()
        lines = min(int(as_matrix(counted).any(axis).sum()) for axis in (0, 1))
        some = self.centre[counted]
        values = len(some[:: len(some) // 8192 | 1].unique())  # type: ignore[no-untyped-call]
        if lines < _FEWEST_LINES or values < _FEWEST_VALUES:
            return []
        size, error, own = (
            as_matrix(torch.where(counted, x / self.noise, 0.0))
            for x in (self.centre, got - self.centre, expected - self.centre)
        )
        energy, root = float(size.square().sum()), math.sqrt(len(some))
        gain, own_gain = (float((x * size).sum()) / energy for x in (error, own))
        rest = (error - gain * size) * size
        scatter = max(float(rest.sum(axis).norm()) for axis in (0, 1)) / energy
        most_gain = max(self.gain, _MOST_SHARED * root / math.sqrt(energy)) + 4 * scatter + abs(own_gain)
        rms = float(error.norm()) / root
        most_rms = max(_MOST_RMS + 1 / math.sqrt(min(values, 4 * lines)), 1.5 * float(own.norm()) / root)
        sign = "large" if gain > 0 else "small"
        return [
            (abs(gain) / most_gain, f"are {abs(gain):.2%} too {sign}, where rounding explains {most_gain:.2%}"),
            (
                rms / most_rms,
                f"have a root mean square error of {rms / most_rms:.2f} times the most that rounding explains",
            ),
        ]


@dataclass(frozen=True)
class Bound:
    allowed: Tensor  # For each element, in FP64, leaving aside `least_bound`.
    bulk: Bulk | None = None
