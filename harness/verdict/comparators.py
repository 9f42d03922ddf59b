"""The ways to compare one output. Users reach them as `harness.compare`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from harness.core.case import JointComparison
from harness.core.engine import Execution
from harness.core.finding import CaseError, Finding, blaming
from harness.core.names import choose
from harness.core.source import definition_place
from harness.verdict.formats import ordinal
from harness.verdict.reference import Output, share_of


@dataclass(frozen=True)
class ErrorShares:
    share: Tensor  # Each element's error as a share of what is allowed: above 1 it is wrong.
    rule: str  # Completes "N elements ...".
    allowed: Tensor | None = None  # The largest error that each element may have, if the rule has such a thing.


@dataclass(frozen=True)
class Comparator:
    """The default: every element within its tolerance."""

    regions: tuple[Any, ...] = field(default=(), kw_only=True)  # What `region` was given, the outermost first.

    uses_tolerance = True
    is_elementwise = True  # It asks just that each element be within its tolerance.
    wants_same_values = True  # A right kernel gives the golden's values, apart from rounding.

    def region(self, output: Output) -> Tensor:
        """The elements to compare, unless the golden is NaN there."""
        selected = torch.ones(output.expected.shape, dtype=torch.bool)
        for where in self.regions:
            selected &= _mask_of(where, output)
        return selected

    def is_users(self, output: Output) -> bool:
        """Whether the user chose how strict it is."""
        return not self.is_elementwise or output.rtol is not None or output.atol is not None

    def compare(self, output: Output, got: Tensor, compared: Tensor, *, derive: bool) -> ErrorShares:
        share, allowed = output.share(got, compared, derive=derive)
        return ErrorShares(share, output.rule, allowed if output.is_real else None)


def _mask_of(region: Any, output: Output) -> Tensor:
    with blaming("golden.comparator", f"the region of {output.spec.name!r}", output.spec.place):
        where = region(_Copies(output.reference.golden.inputs)) if callable(region) else region
        mask = torch.zeros(output.expected.shape, dtype=torch.bool)
        if isinstance(where, Tensor) and where.dtype == torch.bool:
            mask |= where
        elif where is None:  # As an index it would select everything.
            raise TypeError("a region is an index or a boolean mask, not None")
        else:
            mask[where] = True
    return mask


class _OwnRule(Comparator):
    uses_tolerance = False
    is_elementwise = False


@dataclass(frozen=True)
class _Ulp(_OwnRule):
    most: int

    def compare(self, output: Output, got: Tensor, compared: Tensor, *, derive: bool) -> ErrorShares:
        distance = output.error(got)
        if output.is_real:
            a, b = (ordinal(x.nan_to_num(0.0, 0.0, 0.0), got.dtype) for x in (got.double(), output.wanted))
            steps = torch.where((a < 0) == (b < 0), (a - b).double(), a.double() - b.double()).abs()
            distance = torch.where(distance.isinf(), distance, steps)
        return ErrorShares(
            share_of(distance.masked_fill(~compared, 0), self.most), f"are more than {self.most} ULP off"
        )


@dataclass(frozen=True)
class _Outliers(Comparator):
    share: float
    cap: float

    is_elementwise = False

    def compare(self, output: Output, got: Tensor, compared: Tensor, *, derive: bool) -> ErrorShares:
        plain = super().compare(output, got, compared, derive=derive)
        outside, budget = plain.share > 1, math.floor(self.share * int(compared.sum()) + 1e-9)
        if int(outside.sum()) > budget:
            return ErrorShares(plain.share, f"{plain.rule}, where {budget} may", plain.allowed)
        capped = torch.where(outside, share_of(output.error(got), self.cap), plain.share)
        return ErrorShares(capped, f"are off by more than the cap of {self.cap:g} on outliers")


@dataclass(frozen=True)
class _TopK(_OwnRule):
    scores: str | Callable[[Mapping[str, Tensor]], Tensor]
    dim: int
    ordered: bool
    atol: float

    wants_same_values = False

    def compare(self, output: Output, got: Tensor, compared: Tensor, *, derive: bool) -> ErrorShares:
        with blaming("golden.comparator", f"top_k of {output.spec.name!r}", output.spec.place):
            if output.is_real:
                raise TypeError("it compares indices, so the output must have an integer dtype")
            tensors = _Copies({**output.reference.golden.inputs, **output.reference.expected})
            scores = (self.scores(tensors) if callable(self.scores) else tensors[self.scores]).double()
            wanted = scores.gather(self.dim, output.wanted.masked_fill(~compared, 0))
        index = output.numbers(got).masked_fill(~compared, -1)
        valid = (index >= 0) & (index < scores.shape[self.dim])
        ranked, order = index.sort(dim=self.dim, stable=True)
        again = ranked.diff(dim=self.dim, prepend=ranked.narrow(self.dim, 0, 1) - 1) == 0
        valid &= ~torch.zeros_like(again).scatter(self.dim, order, again)
        chosen = scores.gather(self.dim, index.masked_fill(~valid, 0))
        if not self.ordered:  # Give each chosen score the expected one of the same rank.
            ranks = chosen.masked_fill(~compared, math.inf).argsort(self.dim).argsort(self.dim)
            wanted = wanted.masked_fill(~compared, math.inf).sort(self.dim).values.gather(self.dim, ranks)
        gap = (chosen - wanted).abs().masked_fill(chosen == wanted, 0).masked_fill(~valid, math.inf)
        rule = "are repeated, out of range, or pick another score than the golden's"
        return ErrorShares(share_of(gap.masked_fill(~compared, 0), self.atol), rule)


@dataclass(frozen=True)
class _UsersFunction(_OwnRule):
    function: Callable[[Tensor, Tensor], object]

    def compare(self, output: Output, got: Tensor, compared: Tensor, *, derive: bool) -> ErrorShares:
        rule = f"are refused by {getattr(self.function, '__name__', 'the comparator')}"
        blank = torch.zeros((), dtype=got.dtype)
        with blaming("golden.comparator", f"the comparator of {output.spec.name!r}", definition_place(self.function)):
            try:
                answer = self.function(got.where(compared, blank), output.expected.where(compared, blank))
            except AssertionError as refusal:
                answer, rule = False, f"{rule} ({refusal})" if str(refusal) else rule
            right = torch.as_tensor(True if answer is None else answer)
            if right.dtype != torch.bool or (right.dim() and right.shape != got.shape):
                raise TypeError("it must return a bool, a boolean mask of the output's shape, or None if it asserts")
        error = output.error(got).masked_fill(~compared, 0)
        wrong = ~right & compared
        if not right.dim() and (error > 0).any():  # It refused the whole: point at what differs.
            wrong &= error > 0
        if output.is_real:
            wrong |= got.isnan() & compared
        return ErrorShares((2 + error).masked_fill(~wrong, 0), rule)


@dataclass(frozen=True)
class _Joint(_OwnRule):
    """A function that judges all outputs together, as `st.case(compare=...)` takes."""

    function: Callable[[dict[str, Tensor], dict[str, Tensor]], object]
    execution: Execution

    def region(self, output: Output) -> Tensor:
        """Undefined elements are left out if the function does not look at them. One that takes outliers does look."""
        everything, undefined = super().region(output), self.execution.undefined.get(output.spec.name)
        if undefined is None:
            return everything
        as_many_others = torch.zeros_like(everything).flatten()
        as_many_others[(~undefined.mask).flatten().nonzero()[: int(undefined.mask.sum())]] = True
        ignored = not self._notices(output, undefined.mask) and self._notices(output, as_many_others)
        return ~undefined.mask if ignored else everything

    def _notices(self, output: Output, mask: Tensor) -> bool:
        """Whether it refuses the golden's own result once these elements are NaN, or huge."""
        expected = output.reference.expected
        as_bytes = output.expected.flatten().view(torch.uint8).view(-1, output.expected.itemsize)
        spoilt = (as_bytes.masked_fill(mask.reshape(-1, 1), byte).view(output.expected.dtype) for byte in (0xFF, 0x7B))
        results = ({**expected, output.spec.name: each.view(output.expected.shape)} for each in spoilt)
        return any(self._refusal(actual, expected) for actual in results)

    def _refusal(self, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
        rule = f"are refused by {getattr(self.function, '__name__', 'the comparator')}"
        copies = ({name: each[name].clone() for name in expected} for each in (actual, expected))
        with blaming("golden.comparator", "the case's `compare`", definition_place(self.function)):
            try:
                answer = self.function(*copies)
            except AssertionError as refusal:
                return f"{rule} ({refusal})" if str(refusal) else rule
            return None if answer is None or torch.as_tensor(answer).all() else rule

    def compare(self, output: Output, got: Tensor, compared: Tensor, *, derive: bool) -> ErrorShares:
        """A refusal is put down to the outputs that would cause it by themselves, or to all if none would."""
        expected, actual = output.reference.expected, {**self.execution.outputs, output.spec.name: got}
        error, refusal = output.error(got).masked_fill(~compared, 0), self._refusal(actual, expected)
        if refusal and len(expected) > 1:
            guilty = [name for name in expected if self._refusal({**expected, name: actual[name]}, expected)]
            refusal = refusal if output.spec.name in guilty or not guilty else None
        if not refusal:
            return ErrorShares(torch.zeros_like(error), "")
        return ErrorShares((2 + error).masked_fill(~(error > 0 if error.any() else compared), 0), refusal)


class _Copies(dict[str, Tensor]):
    """The case's tensors for a function of the user's, each copied when it is first asked for."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __missing__(self, name: str) -> Tensor:
        return self.setdefault(name, self._tensors[choose("tensor", name, self._tensors)].clone())


def ulp(most: int) -> Comparator:
    """Each element is at most `most` representable values from the golden's. For integers, `most` units."""
    if not isinstance(most, int) or most < 0:
        raise ValueError(f"ulp() takes a whole number, zero or more, not {most!r}")
    return _Ulp(most)


def region(where: Any, compare: Comparator | Callable[[Tensor, Tensor], object] | None = None) -> Comparator:
    """Compare only `output[where]`, by `compare` if given.

    `where` is an index such as `np.s_[:5, :17]`, a boolean mask, or a function of the case's tensors that returns one.
    """
    inner = as_comparator(compare)
    return replace(inner, regions=(where, *inner.regions))


def top_k(
    scores: str | Callable[[Mapping[str, Tensor]], Tensor], *, dim: int = -1, ordered: bool = True, atol: float = 0.0
) -> Comparator:
    """For indices into `scores` along `dim`: any distinct ones will do whose scores are the golden's, within `atol`.

    `scores` is the name of a tensor of the case, or a function of its tensors.
    """
    if not atol >= 0:
        raise ValueError(f"top_k() takes an atol of zero or more, not {atol!r}")
    return _TopK(scores, dim, ordered, atol)


def outliers(share: float, *, cap: float) -> Comparator:
    """Up to `share` of the elements may be outside the tolerance, but none by an error of more than `cap`."""
    if not 0 <= share < 1 or not 0 <= cap < math.inf:
        raise ValueError(f"outliers() takes a share from 0 to below 1 and a finite cap, not {share!r} and {cap!r}")
    return _Outliers(share, cap)


def as_comparator(compare: object) -> Comparator:
    if compare is None:
        return Comparator()
    if isinstance(compare, Comparator):
        return compare
    if not callable(compare) or compare in (ulp, region, top_k, outliers):
        raise TypeError(f"`compare` takes a comparator such as compare.ulp(2), or a function; not {compare!r}")
    return _UsersFunction(compare)


def comparator_of(output: Output, execution: Execution) -> Comparator:
    if isinstance(output.spec.compare, JointComparison):
        return _Joint(output.spec.compare.function, execution)
    try:
        return as_comparator(output.spec.compare)
    except TypeError as error:
        message = f"spec {output.spec.name!r}: {error}"
        raise CaseError([Finding("signature.comparator", "error", message, *output.spec.place)]) from None
