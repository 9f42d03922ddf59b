"""From a golden to a bound for each element of its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from harness.core.engine import Rounding
from harness.core.finding import CaseError
from harness.verdict.bound.aggregate import Bound, Bulk
from harness.verdict.bound.ledger import Ledger
from harness.verdict.bound.precision import SAFETY, Precision, grant
from harness.verdict.bound.sample import HUGE
from harness.verdict.bound.tracer import Stop, tracing
from harness.verdict.formats import is_real, spacing, unit
from harness.verdict.golden import Golden

_WORST_CONDITIONING = 64  # Past this many blind estimates, a golden means something else in FP64: it reads bits.


def derive_bounds(
    golden: Golden, expected: dict[str, Tensor], roundings: Sequence[Rounding] | None
) -> dict[str, Bound]:
    """The bound of each floating-point output."""
    precision = grant(roundings, golden.inputs.values(), expected)
    ledger, entries = _trace(golden, precision)
    if precision.spare_casts and not precision.everywhere and not ledger.narrowed_a_factor:
        ledger, entries = _trace(golden, replace(precision, everywhere=True))  # No matmul accounts for the cast.
    unseen = any(entry is not None and entry.isnan().any() for entry in entries.values())
    wide = _in_fp64(golden) if unseen or precision.narrows_inside else {}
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
    except (Stop, CaseError):  # It ran once, so it is too long to follow, or cannot run twice.
        return ledger, dict.fromkeys(golden.outputs, torch.tensor(torch.nan, dtype=torch.float64))
    return ledger, {name: ledger.converted(x, golden.inputs[name].dtype) for name, x in outputs.items()}


def _in_fp64(golden: Golden) -> dict[str, Tensor]:
    """The outputs from FP64 inputs, which show what the case's precision costs the golden itself."""
    if sum(x.numel() for x in golden.inputs.values()) > HUGE:
        return {}
    try:
        return golden.run({name: x.double() if is_real(x.dtype) else x for name, x in golden.copies().items()})
    except CaseError:
        return {}


def _bound(ledger: Ledger, expected: Tensor, entry: Tensor | None, wide: Tensor | None) -> Bound:
    dtype, values, precision = expected.dtype, expected.double(), ledger.precision
    if entry is None:
        return Bound(torch.zeros_like(values))
    entry = entry.expand(values.shape)
    squares = ledger.resolve(values, entry).clamp(min=0)
    own = torch.zeros_like(values) if wide is None else (wide.double() - values).nan_to_num(0.0, 0.0, 0.0)
    own *= own.abs() <= squares.sqrt() * _WORST_CONDITIONING + spacing(values, dtype)
    if unit(dtype) <= precision.unit:
        squares += own.square() * entry.isnan()
    root = squares.sqrt()
    size = values.abs() + root * SAFETY
    last = spacing(size, dtype)
    if precision.everywhere and precision.narrow is not None:
        halves = precision.narrow_unit / unit(precision.narrow)  # The golden did not round here, so not a whole ULP.
        last = torch.maximum(last, spacing(size, precision.narrow) * (halves / 2))
    allowed = root * SAFETY + last
    if precision.everywhere:  # A golden whose narrow total stalls is further from the truth than independent errors go.
        allowed += (own.abs() - root - last).clamp_(min=0)
    allowed = torch.where(squares > 0, allowed, 0.0).nan_to_num_(0.0, 0.0)
    if not precision.narrows_inside:
        return Bound(allowed)
    rounded_once = bool(own.any()) and unit(dtype) >= precision.narrow_unit  # Or else the centre was rounded too.
    noise = root.hypot(last / 2 if rounded_once else last) * ((allowed > 0) & (own.abs() <= allowed))
    return Bound(allowed, Bulk(values + own, noise, precision.shared_gain + SAFETY * ledger.scalar_error))
