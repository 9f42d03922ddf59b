"""Derives, for each element of each output, how far a correct kernel may be from the golden.

This serves where a kernel cannot run wide (see `verdict/wide`): it is opaque, or it or its golden works on bits.

We replay the golden and carry, beside each value that it computes, the *square* of an error: the sum of
the squares of the largest errors that single roundings, the kernel's and the golden's, could have put there, each
scaled by its effect on this value. The bound is three times the root of that, plus one ULP of the output.

Why squares. Adding worst cases gives n * u * sum|t| for a sum of n terms t with unit roundoff u. At n = 4096 that is
as large as a term, so a kernel could drop one unnoticed. But roundings to nearest are close to independent and
centred, so they add in squares. Three times the root is the true worst case for up to nine roundings, and about seven
standard deviations for many.

Where they are not independent, we say so (`reductions`): the terms of a sum may share one relative error, and a long
run of like terms drifts one way, which we measure. The order of a sum is not assumed: every partial sum is taken to
be about as large as any order could make it.

Which roundings the kernel is granted is settled before the run (`budget`). Copies, selections and integer
arithmetic are granted none, so they keep the `least_bound`. A cast of the golden whose operand is too far
from a tie for its error to matter must come out the same in the kernel, so a wrong cast mode fails by its one ULP.

What we cannot follow (NumPy, Python floats, bit tricks, values computed beforehand) gets a blind estimate that depends
only on the size of the values (`budget`); an op without a rule is measured against itself in FP64 (`rules`).

Where a narrow type is involved, the elements are also judged all together (`aggregate`).
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from harness.verdict.bound.aggregate import Bound, Bulk
from harness.verdict.bound.budget import SAFETY, ErrorBudget, grant
from harness.verdict.bound.follower import follow
from harness.verdict.formats import is_real, spacing, tiny, unit
from harness.verdict.truth import Truth

_WORST_CONDITIONING = 64  # Past this many blind estimates, a golden means something else in FP64: it reads bits.
_UNSEEN = torch.tensor(torch.nan, dtype=torch.float64)


def derive_bounds(truth: Truth, expected: dict[str, Tensor], narrow: torch.dtype | None) -> dict[str, Bound]:
    """The bound of each floating-point output, for a kernel that may round any value to `narrow`."""
    floats = {name: x for name, x in expected.items() if is_real(x.dtype)}
    precision = grant(truth.trace.inputs.values(), floats.values(), narrow)
    budget = ErrorBudget(precision, truth.exact_constants(), truth.hands_floats_to_python)
    outputs = {} if truth.trace.incomplete else follow(truth.trace, budget)
    bounds = {}
    for name, values in floats.items():
        is_followed = name in outputs and not truth.untraced(name)
        entry = budget.converted(outputs[name], values.dtype) if is_followed else _UNSEEN
        bounds[name] = _bound(budget, values, entry, truth, name)
    return bounds


def _samples(truth: Truth, name: str, narrow: torch.dtype | None, at_random: bool) -> list[Tensor]:
    if narrow is None or truth.lineage(name).hidden:
        return []
    runs = truth.with_random_roundings(narrow) if at_random else truth.with_rounded_constants(narrow)
    return [run[name].double() for run in runs]


def _factors(truth: Truth, name: str, narrow: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    if narrow is not None and not truth.lineage(name).hidden and not truth.lineage(name).decided:
        yield from truth.moves_by_factors(name)


def _bound(budget: ErrorBudget, expected: Tensor, entry: Tensor | None, truth: Truth, name: str) -> Bound:
    dtype, values, precision = expected.dtype, expected.double(), budget.precision
    if entry is None:
        return Bound(torch.zeros_like(values))
    entry = entry.expand(values.shape)
    squares, unseen = budget.resolve(values, entry).clamp(min=0), entry.isnan()
    own = (truth.of(name).double() - values).nan_to_num(0.0, 0.0, 0.0)
    own *= own.abs() <= squares.sqrt() * _WORST_CONDITIONING + spacing(values, dtype)
    if unit(dtype) <= precision.unit:
        squares += own.square() * unseen
    root = squares.sqrt()
    size = values.abs() + root * SAFETY
    last = spacing(size, dtype)
    if precision.narrow is None:
        allowed = root * SAFETY + last
    else:
        last = torch.maximum(last, spacing(size, precision.narrow) / 2)  # The golden did not round here.
        # A golden whose narrow total stalls is further from the truth than independent errors go.
        allowed = root * SAFETY + last + (own.abs() - root - last).clamp_(min=0)
    allowed = torch.where(squares > 0, allowed, 0.0).nan_to_num_(0.0, 0.0)
    if precision.narrow is None and unit(dtype) <= precision.unit:
        return Bound(allowed)
    rounded_once = bool(own.any()) and unit(dtype) >= precision.narrow_unit  # Or else the centre was rounded too.
    noise = root.hypot(last / 2 if rounded_once else last) * ((allowed > 0) & (own.abs() <= allowed))
    samples, factors = (
        partial(_samples, truth, name, precision.narrow),
        partial(_factors, truth, name, precision.narrow),
    )
    bulk = Bulk(values + own, noise, precision.narrow_unit, SAFETY * budget.scalar_error, samples, factors)
    return Bound(allowed, bulk)


def least_bound(expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a copy gets two FP32 ULP or so, and may flush an FP32 subnormal to zero. `expected` is in FP64."""
    base = torch.float64 if dtype == torch.float64 else torch.float32
    return expected.abs().mul_(4 * unit(base)).nan_to_num_(0.0, 0.0).add_(tiny(base))
