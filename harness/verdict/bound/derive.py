"""From a golden to a bound for each element of its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from harness.core.engine import Rounding
from harness.core.finding import CaseError
from harness.verdict.bound.least import HUGE
from harness.verdict.bound.ledger import Ledger
from harness.verdict.bound.precision import SAFETY, Precision, grant
from harness.verdict.bound.tracer import TooManyOps, tracing
from harness.verdict.formats import is_real, spacing, unit
from harness.verdict.golden import Golden

_WORST_CONDITIONING = 64  # Past this many blind estimates, a golden means something else in FP64: it reads bits.


def derive_bounds(
    golden: Golden, expected: dict[str, Tensor], roundings: Sequence[Rounding] | None
) -> dict[str, Tensor]:
    """The bound of each floating-point output, in FP64, leaving aside `least_bound`."""
    precision = grant(roundings, golden.inputs.values(), expected.values())
    ledger, entries = _trace(golden, precision)
    if precision.spare_casts and not precision.everywhere and not ledger.narrowed_a_factor:
        ledger, entries = _trace(golden, replace(precision, everywhere=True))  # No matmul accounts for the cast.
    unseen = any(entry is not None and entry.isnan().any() for entry in entries.values())
    wide = _in_fp64(golden) if unseen else {}
    return {
        name: _bound(ledger, values, entries[name], wide.get(name))
        for name, values in expected.items()
        if is_real(values.dtype)
    }


def _trace(golden: Golden, precision: Precision) -> tuple[Ledger, dict[str, Tensor | None]]:
    copies = golden.copies()
    ledger = Ledger(precision, copies.values(), [copies[name] for name in golden.outputs])
    try:
        with tracing(ledger):
            outputs = golden.run(copies)
    except (TooManyOps, CaseError):  # It ran once, so it is too long to follow, or cannot run twice.
        return ledger, dict.fromkeys(golden.outputs, torch.tensor(torch.nan, dtype=torch.float64))
    return ledger, {name: ledger.converted(x, golden.inputs[name].dtype) for name, x in outputs.items()}


def _in_fp64(golden: Golden) -> dict[str, Tensor]:
    """The outputs from FP64 inputs, which show how well conditioned a golden is that we could not follow."""
    if sum(x.numel() for x in golden.inputs.values()) > HUGE:
        return {}
    try:
        return golden.run({name: x.double() if is_real(x.dtype) else x for name, x in golden.copies().items()})
    except CaseError:
        return {}


def _bound(ledger: Ledger, expected: Tensor, entry: Tensor | None, wide: Tensor | None) -> Tensor:
    dtype, values, precision = expected.dtype, expected.double(), ledger.precision
    if entry is None:
        return torch.zeros_like(values)
    entry = entry.expand(values.shape)
    squares = ledger.resolve(values, entry).clamp(min=0)
    if wide is not None and unit(dtype) <= precision.unit:
        own = (wide.double() - values).square().nan_to_num(0.0, 0.0) * entry.isnan()
        squares += own * (own <= squares * _WORST_CONDITIONING**2)
    reach = squares.sqrt() * SAFETY
    size = values.abs() + reach
    last = spacing(size, dtype)
    if precision.everywhere and precision.narrow is not None:
        halves = precision.narrow_unit / unit(precision.narrow)  # The golden did not round here, so not a whole ULP.
        last = torch.maximum(last, spacing(size, precision.narrow) * (halves / 2))
    return torch.where(squares > 0, reach + last, 0.0).nan_to_num_(0.0, 0.0)
