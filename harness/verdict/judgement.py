"""Judges one execution against a reference."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from harness.core.engine import Execution
from harness.core.finding import CaseError, Finding, Severity
from harness.core.specs import TensorSpec
from harness.core.wide import Line
from harness.verdict import sharpness
from harness.verdict.comparators import Comparator, ErrorShares, comparator_of
from harness.verdict.formats import name_of
from harness.verdict.gaps import gaps_in_golden, lost_result
from harness.verdict.memory import memory_errors, within_free_memory
from harness.verdict.opaque import beyond_rounding
from harness.verdict.patterns import Mismatch, describe, error_map, heat_map
from harness.verdict.reference import Output, Reference, given_reference
from harness.verdict.sharpness import OutputCheck, too_narrow, too_wide
from harness.verdict.wide.assess import Assessor
from harness.verdict.wide.results import Assessment, CannotTell

_WORST_SHOWN = 5
_ONLY_BY_ATOL = (
    "the test's own comparison lets it through, by atol or as outliers, but it is more than {:g} of a row's size"
)
_TOO_LARGE = "that takes more memory than is free"
_ONLY_AS_OUTLIERS = "the test's own comparison lets it through only as outliers"


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    compared: int = 0  # Elements.
    selected: dict[str, Tensor] = field(default_factory=dict)  # By output: which elements those are.
    left_out: dict[str, int] = field(default_factory=dict)  # By output: the elements that are NaN in the golden.
    sharpness: dict[str, float] = field(default_factory=dict)  # By output: the smallest gain that would have failed.
    notes: list[str] = field(default_factory=list)  # How an output was judged, if not in the usual way.
    tolerance_used: float = 0.0  # By the worst element; above 1 after a mismatch.
    tolerance_time: float = 0.0  # Seconds of this judgement that went into wide runs and into deriving bounds.
    heat_maps: dict[str, bytes] = field(default_factory=dict)  # By output, as PNG.


def judge(
    reference: Reference,
    execution: Execution,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    explain: bool = True,
) -> Verdict:
    """Without `explain`, a mismatch gets one line, and the case itself is not examined for warnings."""
    try:
        with within_free_memory(reference.golden.inputs.values()):
            return _judge(reference, execution, rtol, atol, explain)
    except MemoryError:
        problem = "the outputs were not judged, as that takes more memory than is free"
        cure = "Make the case smaller" + ", or set both rtol and atol, which takes less" * (None in (rtol, atol))
        place = next(iter(reference.specs.values())).place
        raise CaseError([Finding("unsupported.out-of-memory", "error", problem, *place, cure=cure)]) from None


def _judge(
    reference: Reference, execution: Execution, rtol: float | None, atol: float | None, explain: bool
) -> Verdict:
    judgement, checks = _Judgement(execution, Assessor(execution), explain), []
    verdict, regions = judgement.verdict, {}
    for spec in reference.specs.values():
        before = len(verdict.findings)
        output = Output(reference, spec, rtol, atol)
        comparator = comparator_of(output, execution)
        regions[spec.name] = comparator.region(output)
        check = OutputCheck(output, comparator, regions[spec.name] & reference.compared[spec.name])
        count = int(check.compared.count_nonzero())
        verdict.compared += count
        verdict.selected[spec.name] = check.compared
        if nans := output.expected.numel() - int(reference.compared[spec.name].count_nonzero()):
            verdict.left_out[spec.name] = nans
        if fault := _malformed(output, execution.outputs.get(spec.name)):
            verdict.findings.append(
                Finding("mismatch.malformed", "error", f"output {spec.name!r}: {fault}", *spec.place)
            )
        elif count:
            checks.append(check)
            judgement.judge_output(check)
        verdict.findings[before:] = [each.of_output(spec.name) for each in verdict.findings[before:]]
    if not verdict.compared:
        verdict.findings.append(_nothing_compared(reference))
    elif explain:
        if not _has_error(verdict.findings):
            verdict.findings += too_wide(checks) or judgement.blunt
        verdict.findings += [finding for check in checks for finding in too_narrow(check)]
        verdict.findings += gaps_in_golden(reference, regions)
    return verdict


def check_logic(
    execution: Execution, specs: Sequence[TensorSpec], inputs: Mapping[str, Tensor], expected: Mapping[str, Tensor]
) -> Verdict:
    """For outputs that a script has compared with `expected` by itself: warnings of what that may have let through.

    `inputs` are all the tensors as they were before the launch. NaN in `expected` means "do not compare".
    """
    try:
        with within_free_memory(inputs.values()):
            return _check_logic(given_reference(inputs, specs, expected), execution)
    except MemoryError:
        lost = [finding for name in expected for finding in lost_result(name, execution)]
        return Verdict(lost, notes=[_unchecked(name, _TOO_LARGE) for name in expected])


def _unchecked(name: str, why: object) -> str:
    return f"the logic of {name!r} was not checked, as {why}"


def _check_logic(reference: Reference, execution: Execution) -> Verdict:
    judgement = _Judgement(execution, Assessor(execution), explain=True)
    verdict = judgement.verdict
    for name, spec in reference.specs.items():
        compared, before = reference.compared[name], len(verdict.findings)
        if undefined := execution.undefined.get(name):
            compared = compared & ~undefined.mask
        if compared.any():
            check = OutputCheck(Output(reference, spec, None, None), Comparator(), compared)
            verdict.compared += int(compared.count_nonzero())
            if (gain := judgement.beyond_tolerance(check, compared, before, may_fail=False)) < torch.inf:
                verdict.sharpness[name] = gain
        verdict.findings[before:] = [each.of_output(name) for each in verdict.findings[before:]]
        verdict.findings += lost_result(name, execution)
    return verdict


def _has_error(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _malformed(output: Output, got: Tensor | None) -> str | None:
    """Nothing is broadcast or converted to make it fit."""
    if got is None:
        return "the engine gave no result"
    if got.shape != output.expected.shape:
        return f"the result has the shape {list(got.shape)}, not {list(output.expected.shape)}"
    if got.dtype != output.expected.dtype:
        return f"the result has the dtype {name_of(got.dtype)}, not {name_of(output.expected.dtype)}"
    return None


def _nothing_compared(reference: Reference) -> Finding:
    specs = list(reference.specs.values())
    if not specs:
        return Finding("vacuous.nothing-compared", "error", "nothing was compared: no spec has is_output=True")
    if not any(x.numel() for x in reference.expected.values()):
        why = "every output is empty"
    elif any(mask.any() for mask in reference.compared.values()):
        why = "the region holds no element that the golden gave a number"
    else:
        names = ", ".join(repr(spec.name) for spec in specs)
        why = f'the golden is NaN everywhere in {names}, which means "do not compare"'
    return Finding("vacuous.nothing-compared", "error", f"nothing was compared: {why}", *specs[0].place)


@dataclass
class _Judgement:
    execution: Execution
    assessor: Assessor
    explain: bool
    verdict: Verdict = field(default_factory=Verdict)
    blunt: list[Finding] = field(default_factory=list)  # Warnings of passes that say little.

    def judge_output(self, check: OutputCheck) -> None:
        output, compared, verdict = check.output, check.compared, self.verdict
        before = len(verdict.findings)
        if (undefined := self.execution.undefined.get(output.spec.name)) and (undefined.mask & compared).any():
            verdict.findings += undefined.explain(undefined.mask & compared)
            compared = compared & ~undefined.mask
            if not compared.any():
                return
        gain = self._by_wide_runs(check, compared)
        if gain is None:
            self._by_comparator(check, compared)
        sharper = torch.inf
        if check.comparator.is_users(output) and not _has_error(verdict.findings[before:]):
            sharper = self.beyond_tolerance(check, compared, before)
        if self.explain and not _has_error(verdict.findings[before:]) and sharpness.has_a_size(check):
            if gain is None:
                with self._deriving() if output.is_derived else nullcontext():
                    gain = sharpness.by_tolerance(check)
            verdict.sharpness[output.spec.name] = gain = min(gain, sharper)
            self.blunt += sharpness.too_blunt(check, gain)

    def beyond_tolerance(self, check: OutputCheck, compared: Tensor, since: int, *, may_fail: bool = True) -> float:
        """Asks what the user's own comparison, which has passed, lets through. Gives the smallest gain that fails.

        A fault of logic is an error if it is larger than `rtol` and `atol` as a share of its scale, and has passed only
        by `atol` or as an outlier. Anything else is a warning. It replaces the output's warnings `since` that position.
        """
        output = check.output
        may_fail = may_fail and check.comparator.uses_tolerance
        if not check.comparator.wants_same_values or (may_fail and output.rtol == output.atol == 0):
            return torch.inf
        found = self._without_tolerance(output, compared)
        if found is None:
            return torch.inf
        limit = max(output.rtol or 0, output.atol or 0) if output.is_real else 0
        is_lenient = bool(output.atol) or not check.comparator.is_elementwise
        for fault in (each for each in found.faults if each.severity == "error"):
            if (
                may_fail
                and is_lenient
                and fault.size is not None
                and ((fault.size > limit) & self._beyond_rtol(output)).any()
            ):
                fault.details.insert(0, _ONLY_BY_ATOL.format(limit) if limit else _ONLY_AS_OUTLIERS)
            else:
                fault.severity, fault.headline = "warning", f"the test's own comparison passes, but {fault.headline}"
        if found.faults:
            del self.verdict.findings[since:]
        failed = any(fault.severity == "error" for fault in found.faults)
        self._accept(output, compared, replace(found, used=found.used if failed else 0.0))
        has_sharpness = self.assessor.can_widen and check.comparator.uses_tolerance and output.is_real
        return max(found.sharpness, limit) if has_sharpness else torch.inf

    def _beyond_rtol(self, output: Output) -> Tensor:
        """The elements that have passed only by `atol` or as outliers. For integers, only as outliers."""
        allowed = (output.rtol or 0) * output.wanted.abs() if output.is_real else output.set_tolerance
        return output.error(self.execution.outputs[output.spec.name]) > allowed

    def _without_tolerance(self, output: Output, compared: Tensor) -> Assessment | None:
        """None if the wide runs cannot tell."""
        bare, got = replace(output, rtol=None, atol=None), self.execution.outputs[output.spec.name]
        try:
            with self._deriving(), memory_errors():
                if not self.assessor.can_widen:
                    return beyond_rounding(bare, got, compared) if output.is_real else None
                if output.is_real:
                    found = self.assessor.judge_floats(bare, compared, thorough=False)
                    return replace(found, faults=[replace(x, headline=x.brief or x.headline) for x in found.faults])
                wrong = (bare.error(got) > 0) & compared
                if output.expected.is_floating_point() or not wrong.any():
                    return None
                return self.assessor.judge_integers(bare, wrong, thorough=False)
        except CannotTell as why:
            if str(why):
                self.verdict.notes.append(_unchecked(output.spec.name, why))
        except MemoryError:
            self.verdict.notes.append(_unchecked(output.spec.name, _TOO_LARGE))
        return None

    @contextmanager
    def _deriving(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.verdict.tolerance_time += time.perf_counter() - started

    def _by_wide_runs(self, check: OutputCheck, compared: Tensor) -> float | None:
        """Gives the sharpness, or None if this output must be judged another way."""
        output, comparator = check.output, check.comparator
        if not (self.assessor.can_widen and output.is_derived and comparator.uses_tolerance):
            return None
        with self._deriving():
            try:
                if comparator.is_elementwise:
                    found = self.assessor.judge_floats(output, compared)
                    self._accept(output, compared, found)
                    if comparator.is_users(output):
                        return found.sharpness + sharpness.smallest_share(output.set_tolerance, output, compared)
                    return found.sharpness
            except CannotTell as why:
                if str(why):
                    self.verdict.notes.append(f"{output.spec.name!r} was judged by an error bound, as {why}")
            output.seen_in_fp32 = self.assessor.computes_in_fp32(output, compared)
        return None

    def _accept(self, output: Output, compared: Tensor, answer: Assessment) -> None:
        self.verdict.tolerance_used = max(self.verdict.tolerance_used, answer.used)
        note = f"{output.spec.name!r} was compared through the golden's rounding, as {answer.blurred_by}"
        if answer.blurred_by and note not in self.verdict.notes:
            self.verdict.notes.append(note)
        for fault in answer.faults:
            lines = [fault.headline, *fault.details]
            worst = fault.size if fault.share is None else fault.share
            traced: list[Finding] = []
            if self.explain and fault.got is not None and fault.expected is not None and fault.share is not None:
                comparison = ErrorShares(fault.share, "", fault.allowed)
                if (fault.share > 1).any() and fault.severity == "error":
                    details, traced = self._explain(output.expecting(fault.expected), fault.got, compared, comparison)
                    lines += details
            self._report(fault.code, output, lines, fault.severity, fault.line, worst)
            self.verdict.findings += traced

    def _by_comparator(self, check: OutputCheck, compared: Tensor) -> None:
        output, verdict = check.output, self.verdict
        got = self.execution.outputs[output.spec.name]
        with self._deriving() if output.is_derived else nullcontext():
            comparison = check.comparator.compare(output, got, compared, derive=True)
        used = float(comparison.share.max())
        if used <= 1:
            verdict.tolerance_used = max(verdict.tolerance_used, used)
            bulk = None if check.comparator.is_users(output) else output.bulk
            if bulk and (fault := bulk.fault(got.double(), output.wanted, compared)):
                verdict.tolerance_used = max(verdict.tolerance_used, fault[0])
                headline = f"each element is within the derived tolerance, but together they {fault[1]}"
                self._report("mismatch.values", output, [headline])
                if self.explain:
                    verdict.heat_maps[output.spec.name] = heat_map(comparison.share, compared)
            return
        wrong = comparison.share > 1
        cause = self._cause(check, compared, wrong)
        if cause and not cause.faults:
            verdict.notes.append(f"{output.spec.name!r} may differ from the golden where FP32 rounding decides a tie")
            return
        verdict.tolerance_used = max(verdict.tolerance_used, used)
        lines = [f"{int(wrong.sum())} of {int(compared.sum())} elements {comparison.rule}"]
        lines += [text for fault in cause.faults for text in (fault.headline, *fault.details)] if cause else []
        details, traced = self._explain(output, got, compared, comparison) if self.explain else ([], [])
        code, line = (cause.faults[0].code, cause.faults[0].line) if cause else ("mismatch.values", None)
        self._report(code, output, lines + details, "error", line, comparison.share)
        verdict.findings += traced

    def _cause(self, check: OutputCheck, compared: Tensor, wrong: Tensor) -> Assessment | None:
        """Whether logic or rounding makes a comparison fail. It has no fault only for integers that ties explain."""
        output = check.output
        if not self.assessor.can_widen:
            return None
        if not output.expected.is_floating_point() and not check.comparator.is_users(output):
            with self._deriving(), suppress(CannotTell):
                return self.assessor.judge_integers(output, wrong)
        elif output.is_real and self.explain and check.comparator.is_users(output):
            found = self._without_tolerance(output, compared)
            if found and (errors := [fault for fault in found.faults if fault.severity == "error"]):
                return Assessment(found.used, errors)
        return None

    def _explain(
        self, output: Output, got: Tensor, compared: Tensor, comparison: ErrorShares
    ) -> tuple[list[str], list[Finding]]:
        """The worst elements, what the wrong ones have in common, and a map; and the engine's word on the worst."""
        with suppress(MemoryError), memory_errors():
            return self._explanation(output, got, compared, comparison)
        return [f"it is not explained, as {_TOO_LARGE}"], []

    def _explanation(
        self, output: Output, got: Tensor, compared: Tensor, comparison: ErrorShares
    ) -> tuple[list[str], list[Finding]]:
        name, wrong = output.spec.name, comparison.share > 1
        worst = _worst(output, got, wrong)
        lines = [_element(output, got, comparison, index) for index in worst]
        explainer = self.execution.explainer
        stored = any(explainer.was_stored(name, index) for index in worst) if explainer else None
        lines += describe(Mismatch(output, got, compared, wrong, stored))
        self.verdict.heat_maps[name] = heat_map(comparison.share, compared)
        if got.numel() > _WORST_SHOWN:
            lines.append(error_map(comparison.share, compared))
        return lines, self.execution.trace(name, worst[0]) if self.execution.trace else []

    def _report(
        self,
        code: str,
        output: Output,
        lines: list[str],
        severity: Severity = "error",
        line: Line | None = None,
        errors: Tensor | None = None,
    ) -> None:
        head, *rest = lines
        message = "\n".join([f"output {output.spec.name!r}: {head}", *(textwrap.indent(x, "    ") for x in rest)])
        values = (
            {} if errors is None else {"index": list(map(int, np.unravel_index(int(errors.argmax()), errors.shape)))}
        )
        self.verdict.findings.append(Finding(code, severity, message, *(line or output.spec.place), values=values))


def _worst(output: Output, got: Tensor, wrong: Tensor) -> list[tuple[int, ...]]:
    """By error: an element with next to no tolerance is not the most telling for that."""
    errors = output.error(got).masked_fill(~wrong, -1).flatten()
    order = errors.sort(descending=True, stable=True).indices[: min(_WORST_SHOWN, int(wrong.sum()))]
    return [tuple(map(int, np.unravel_index(int(flat), got.shape))) for flat in order]


def _element(output: Output, got: Tensor, outcome: ErrorShares, index: tuple[int, ...]) -> str:
    values = output.numbers(got[index]).item(), output.wanted[index].item()
    if output.is_real:
        digits = 17 if output.spec.dtype.get_bit() == 64 else 9
        text = f"got {values[0]:.{digits}g}, expected {values[1]:.{digits}g}, off by {abs(values[0] - values[1]):.3g}"
    else:
        actual, wanted = (v % 2**64 if output.spec.dtype.is_unsigned_int() else v for v in values)
        text = f"got {actual}, expected {wanted}"
    allowed = "" if outcome.allowed is None else f", allowed {outcome.allowed[index].item():.3g}"
    return f"{list(index)}: {text}{allowed}"
