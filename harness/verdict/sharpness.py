"""What a pass is worth: its sharpness, and warnings of a test that could hardly have failed, or hardly have passed.

The sharpness is the smallest gain that would have failed. A gain scales every element by the same factor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.core.finding import CaseError, Finding
from harness.verdict.comparators import Comparator
from harness.verdict.formats import name_of, spacing, unit
from harness.verdict.reference import Output

_IMPOSTOR_SAMPLE = 4096  # Elements.


@dataclass(frozen=True)
class OutputCheck:
    output: Output
    comparator: Comparator
    compared: Tensor

    def accepts(self, impostor: Tensor | None) -> bool:
        if impostor is None:
            return False
        try:
            return bool(self.comparator.compare(self.output, impostor, self.compared, derive=False).share.max() <= 1)
        except CaseError:  # The user's function did not expect it.
            return False

    def differs(self, impostor: Tensor) -> bool:
        return bool((self.output.error(impostor) > 0)[self.compared].any())


def _constant(check: OutputCheck) -> Tensor | None:
    """The constant with the best chance. None if the output is one already, rounding apart: that is no fault."""
    output = check.output
    if output.expected.is_floating_point() and not output.is_real:
        return None
    low, high = map(float, output.wanted[check.compared].aminmax())
    noise = max(4 * unit(output.expected.dtype), 2.0**-16) * abs(high) if output.is_real else 0
    if not noise < high - low < torch.inf:
        return None
    return torch.full(output.expected.shape, (low + high) / 2, dtype=torch.float64).to(output.expected.dtype)


_IMPOSTORS: dict[str, Callable[[OutputCheck], Tensor | None]] = {
    "zeros": lambda check: torch.zeros_like(check.output.expected),
    "the untouched buffer": lambda check: check.output.initial,
    "a constant": _constant,
}


def _refuses_all_on_a_sample(check: OutputCheck) -> bool:
    """What fails on a few elements fails on all, and a large output is spared three more comparisons."""
    output, name, step = check.output, check.output.spec.name, check.compared.numel() // _IMPOSTOR_SAMPLE | 1
    if step == 1 or not output.is_real or not check.comparator.is_elementwise or output.is_bounded:
        return False
    expected, initial, compared = (x.reshape(-1)[::step] for x in (output.expected, output.initial, check.compared))
    golden = replace(output.reference.golden, inputs={name: initial})
    reference = replace(output.reference, golden=golden, expected={name: expected})
    sample = OutputCheck(replace(output, reference=reference), check.comparator, compared)
    if not compared.any():
        return False
    impostors = [make(sample) for make in _IMPOSTORS.values()]
    return all(impostor is not None and not sample.accepts(impostor) for impostor in impostors)


def too_wide(checks: Sequence[OutputCheck]) -> list[Finding]:
    """One output may rightly be zeros or untouched. It is a fault if all are, or if the user's tolerance is why."""
    if all(map(_refuses_all_on_a_sample, checks)):
        return []
    for what, make in _IMPOSTORS.items():
        if all(check.accepts(make(check)) for check in checks):
            names = ", ".join(repr(check.output.spec.name) for check in checks)
            message = f"{what} in {names} would have passed; use inputs or a tolerance that tell right from wrong"
            return [Finding("vacuous.trivial-result", "warning", message, *checks[0].output.spec.place)]
    findings = []
    for check in checks:
        if len(checks) == 1 or not check.comparator.is_users(check.output):
            continue
        for what, make in _IMPOSTORS.items():
            if (impostor := make(check)) is not None and check.accepts(impostor) and check.differs(impostor):
                message = f"the tolerance is so wide that {what} in {check.output.spec.name!r} would have passed"
                findings.append(Finding("vacuous.wide-tolerance", "warning", message, *check.output.spec.place))
                break
    return findings


def too_narrow(check: OutputCheck) -> list[Finding]:
    """A tolerance of exactly zero is a request for equality, and gets no warning."""
    output = check.output
    if not (output.is_real and check.comparator.uses_tolerance) or output.is_derived:
        return []
    if output.rtol == output.atol == 0:
        return []
    counted = check.compared & output.wanted.isfinite()
    under = int((output.tolerance < spacing(output.wanted, output.expected.dtype))[counted].sum())
    if under <= int(counted.sum()) / 2:
        return []
    message = (
        f"rtol={output.rtol:g} and atol={output.atol:g} are under one ULP of {name_of(output.expected.dtype)} for"
        f" {under} elements of {output.spec.name!r}, so only an exact match passes; unset both to have them derived"
    )
    return [Finding("dtype.tolerance-under-ulp", "warning", message, *output.spec.place)]


BLUNT = 0.05
_SAMPLE = 1 << 16  # Elements. The best of these is at most a little worse than the best of all.
_GAINS = [BLUNT * 2.0 ** (step / 4) for step in range(-76, 18)]  # From one FP32 ULP to 95%.


def by_tolerance(check: OutputCheck) -> float:
    """For a pass that no wide run judged. It derives the bound, which a result with a gain would have been given."""
    output = check.output
    tolerance = output.tolerance if check.comparator.uses_tolerance else output.set_tolerance
    if not check.comparator.is_elementwise:
        return _by_trial(check)
    gain = smallest_share(tolerance, output, check.compared)
    if output.bulk and not check.comparator.is_users(output):
        gain = min(gain, output.bulk.most_gain(output.wanted, check.compared))
    # Much less than a unit changes hardly any element, so the fewer there are, the more it takes.
    units = min(max(16 / int(check.compared.count_nonzero()), 1 / 8), 2)
    return max(gain, units * unit(output.expected.dtype))


def smallest_share(tolerance: torch.Tensor, output: Output, compared: torch.Tensor) -> float:
    """The least that a tolerance is of its element."""
    step = compared.numel() // _SAMPLE | 1
    for stride in dict.fromkeys((step, 1)):
        allowed, values, counted = (x.reshape(-1)[::stride] for x in (tolerance, output.wanted, compared))
        shares = (allowed / values.abs())[counted & values.isfinite() & (values != 0)]
        if len(shares) and (stride == 1 or shares.min() <= BLUNT):
            return float(shares.min())
    return torch.inf


def _by_trial(check: OutputCheck) -> float:
    """Halves the range of gains until one is left."""
    low, high = 0, len(_GAINS)
    while low < high:
        middle = (low + high) // 2
        scaled = (check.output.wanted * (1 + _GAINS[middle])).to(check.output.expected.dtype)
        low, high = (middle + 1, high) if check.accepts(scaled) else (low, middle)
    return _GAINS[low] if low < len(_GAINS) else torch.inf


def has_a_size(check: OutputCheck) -> bool:
    """A gain means nothing for integers, or for an output that is rightly zero."""
    return check.output.is_real and bool(((check.output.wanted.nan_to_num(0.0, 0.0, 0.0) != 0) & check.compared).any())


def too_blunt(check: OutputCheck, gain: float) -> list[Finding]:
    output = check.output
    if gain <= BLUNT or gain <= 2 * unit(output.expected.dtype):  # A float of 8 bits holds nothing finer.
        return []
    if check.comparator.is_users(output):
        cure = "tighten the tolerance or the comparator, or unset it"
    else:
        cure = "if the kernel computes in FP32, say so with computed_in=DataType.FP32 in the spec"
    amount = f"{gain:.0%} too large" if gain < 1 else "twice as large"
    message = f"{output.spec.name!r} would have passed if it were up to {amount}; {cure}"
    return [Finding("vacuous.blunt", "warning", message, *output.spec.place)]
