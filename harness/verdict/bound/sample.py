"""A bound for a huge case from the start of its golden. It only ever passes a result: the derivation judges the rest.

If rows of the output come from a matmul with a factor that the kernel may narrow, the derivation gives each element at
least SAFETY unit roundoffs of sqrt(Q), the root of its summed squared terms. We run the golden until it has made a few
such rows, and take the least sqrt(Q) among them. That speaks for the other rows only if they are of the same kind, so
every row and column of the output must be as large as sums of such terms with random signs are. A mean, a short
sequence or a scaled row breaks that, and then there is no estimate.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.core.engine import Rounding
from harness.core.finding import CaseError
from harness.verdict.bound.aggregate import Bound, Bulk
from harness.verdict.bound.ledger import needs_rounding
from harness.verdict.bound.precision import SAFETY, grant
from harness.verdict.bound.tracer import Stop, watching
from harness.verdict.formats import as_matrix, is_real, spacing
from harness.verdict.golden import Golden

HUGE = 1 << 24  # Elements in a case. Following such a golden takes longer than simulating its kernel.
_MATMULS = 8  # How many we watch.
_FEWEST_SAMPLED = 1024  # Elements.
_MARGIN = 0.85  # For the elements that the sample missed.
_UNLIKE = 1.6  # A row or a column that is this many times larger or smaller is of another kind.


def sampled_bounds(
    golden: Golden, expected: dict[str, Tensor], roundings: Sequence[Rounding] | None
) -> dict[str, Bound]:
    real = [name for name, x in expected.items() if is_real(x.dtype)]
    if len(real) != 1 or sum(x.numel() for x in golden.inputs.values()) < HUGE:
        return {}
    precision, output = grant(roundings, golden.inputs.values(), expected), expected[real[0]]
    if precision.narrow is None or not precision.spare_casts or precision.everywhere:
        return {}
    roots = _sample(golden, as_matrix(output), precision.narrow)
    if len(roots) < _FEWEST_SAMPLED:
        return {}
    values = output.double()
    relative = (as_matrix(values) / roots.square().mean().sqrt()).square_()
    rows, columns = (relative.mean(axis, keepdim=True).sqrt_() for axis in (1, 0))
    if not all(x.amin() > 1 / _UNLIKE and x.amax() < _UNLIKE for x in (rows, columns)):
        return {}
    smaller = (torch.minimum(rows, columns) * 1.1).clamp_(max=1).view(values.shape)
    root = smaller * (float(roots.amin()) * precision.narrow_unit)
    last = spacing(values, output.dtype)
    allowed = (root * (SAFETY * _MARGIN) + last) * (values != 0)
    return {real[0]: Bound(allowed, Bulk(values, root.hypot(last / 2), precision.shared_gain))}


def _sample(golden: Golden, output: Tensor, narrow: torch.dtype) -> Tensor:
    """sqrt(Q) of some elements of `output`."""
    roots, seen = [torch.zeros(0, dtype=torch.float64)], 0

    def note(name: str, args: Any, result: Any) -> None:
        nonlocal seen
        if name not in ("mm", "bmm"):
            return
        a, b = args[:2]
        if a.dtype == torch.float32 and result.numel() and result.shape[-1] == output.shape[-1]:
            is_output = (output == as_matrix(result)[0].to(output.dtype)).all(1).any()
            if is_output and (needs_rounding(a, narrow) or needs_rounding(b, narrow)):
                roots.append((a.square() @ b.square()).sqrt_().flatten().double())
        if (seen := seen + 1) >= _MATMULS:
            raise Stop

    # To copy the inputs would take longer than all the rest.
    shared = {name: x for name, x in golden.inputs.items() if name not in golden.outputs}
    tensors = {name: x.view(x.shape) if name in shared else x.clone() for name, x in golden.inputs.items()}
    with contextlib.suppress(Stop, CaseError), watching(note, protected=shared.values()):
        golden.run(tensors)
    return torch.cat(roots)
