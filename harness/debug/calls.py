"""Judges the direct calls of a test or a script, which does its own comparing.

If the caller passes, each output gets the verdict's check of logic against the tensor that it was compared with. If the
caller fails, the element that differs most is explained.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.core.engine import Execution
from harness.core.finding import CaseError, Finding, render
from harness.core.inputs import same_bits
from harness.core.source import Place
from harness.core.specs import TensorSpec
from harness.debug import display, kept
from harness.debug.comparisons import Comparisons, Expectation, WatchedOutput
from harness.debug.explainer import LaunchExplainer
from harness.debug.kept import KeptTensors, too_large
from harness.debug.suspects import SUSPECT
from harness.debug.torch_log import address_of
from harness.verdict import check_logic

MAX_CALLS = 64
_CHANGED = "the inputs were changed after the call"

# A tensor that is subtracted from an output was expected of it if one of these holds:
_NEAR = 0.5  # It is within this share of its own norm.
_LOOSE_ATOL = 0.02  # Each element is this near, as a test of the largest difference may ask.
_PROPORTIONAL = 0.999  # The cosine between the two is this large.


@dataclass(eq=False)
class DirectCall:
    kernel: str
    place: Place
    specs: Sequence[TensorSpec]
    inputs: KeptTensors
    execution: Execution | None
    outputs: dict[str, WatchedOutput] = field(default_factory=dict)
    mark: tuple[int, list[int]] = (0, [])  # Its place in the log of torch calls.

    def __str__(self) -> str:
        return f"the call of {self.kernel!r}{_at(self.place)}"

    def before_write(self, address: int) -> None:
        for name in self.inputs.before_write(address):
            assert self.execution and self.execution.replace_input
            self.execution.replace_input(name, self.inputs[name])

    def repeats(self) -> bool:
        assert self.execution and self.execution.repeats
        return self.execution.repeats()

    def expected(self, name: str, *, surely: bool) -> Expectation | None:
        """The nearest tensor that an output was compared with. Another kernel's output is the last choice."""
        output = self.outputs[name]
        found = [each for each in output.expectations if not surely or self._is_reference(output, each)]
        if len(found) < 2:
            return next(iter(found), None)
        return min(found, key=lambda each: (each.is_output, float(_errors(output, each.values).clamp(max=1e30).mean())))

    def _is_reference(self, output: WatchedOutput, expectation: Expectation) -> bool:
        """A script subtracts for other reasons too: to see that something has changed, or in a later reference."""
        compared = ~expectation.values.isnan()
        if expectation.agreed:
            return not expectation.is_output or bool(_errors(output, expectation.values).any())
        if expectation.is_output or not expectation.measured:
            return False
        wanted = expectation.values[compared]
        assert self.execution
        read = (x for name, x in self.inputs.items() if self.execution.parameters[name].settled != "Out")
        alike = (x.reshape(-1) for x in read if x.numel() == len(compared))
        if any(same_bits(x[compared].to(wanted.dtype), wanted) for x in alike):
            return False
        errors, got = _errors(output, expectation.values), output.values[compared]
        got, wanted = (x.double().nan_to_num(0, 0, 0) for x in (got, wanted))
        is_near = errors.norm() <= _NEAR * wanted.norm() or errors.max() <= _LOOSE_ATOL
        return bool(is_near or not got.any() or (got @ wanted).abs() > _PROPORTIONAL * got.norm() * wanted.norm())


def _at(place: Place) -> str:
    return f" at {Path(place[0]).name}:{place[1]}" if place[0] else ""


def _errors(output: WatchedOutput, wanted: Tensor) -> Tensor:
    got = output.values.double()
    gap = (got - wanted).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_((got == wanted) | wanted.isnan(), 0)
    return gap if output.undefined is None else gap.masked_fill_(output.undefined, 0)


class Explanation(NamedTuple):
    text: str
    suspects: list[Finding]  # The text has them too.


class WatchedCalls:
    """The last direct calls of one test or script. An older one is judged as it makes room."""

    def __init__(self) -> None:
        self.calls: deque[DirectCall] = deque()
        self.comparisons = Comparisons(self.before_write)
        self._bytes = 0  # Of the tensors of those calls.
        self._borrowed: set[int] = set()  # The addresses of the memory that they may still borrow.
        self._findings: list[Finding] = []
        self._notes: list[str] = []
        self._unchecked: dict[tuple[str, str], str | None] = {}  # By kernel and output: why, or None if it was once.

    def add(self, call: DirectCall, callers: dict[str, Tensor]) -> None:
        """`callers` are the tensors that the outputs were copied back to."""
        log = self.comparisons.log
        call.mark = log.mark(callers[spec.name] for spec in call.specs)
        log.forget(callers[spec.name] for spec in call.specs if spec.is_output)
        for name, values in call.execution.outputs.items() if call.execution else ():
            assert call.execution
            undefined = call.execution.undefined.get(name)
            if values.numel() and values.dtype != getattr(torch, "float4_e2m1fn_x2", None):
                call.outputs[name] = WatchedOutput(
                    values.reshape(-1), undefined.mask.reshape(-1) if undefined else None
                )
                self.comparisons.watch(call.outputs[name], callers[name])
        self.calls.append(call)
        self._borrowed |= call.inputs.borrowed_addresses
        self._bytes += call.inputs.nbytes
        while len(self.calls) > MAX_CALLS or self._bytes > kept.MAX_BYTES:
            self._bytes -= self.calls[0].inputs.nbytes
            self._judge(self.calls.popleft(), strict=False)

    def before_write(self, tensor: Tensor) -> None:
        if self._borrowed and (address := address_of(tensor)) in self._borrowed:
            self._borrowed.discard(address)
            for call in list(self.calls):  # Another thread may add one.
                call.before_write(address)

    def judged(self, strict: bool) -> tuple[list[Finding], list[str]]:
        """For a caller that has passed: the warnings, and what was not checked. With `strict`, warnings fail it."""
        self.comparisons.stop()
        for call in self.calls:
            self._judge(call, strict)
        names: dict[tuple[str, str], list[str]] = {}
        for (kernel, name), why in self._unchecked.items():
            if why:
                names.setdefault((kernel, why), []).append(repr(name))
        notes = (
            f"the logic of {display.listed(each)} of {k!r} was not checked, as {why}"
            for (k, why), each in names.items()
        )
        return list(dict.fromkeys(self._findings)), list(dict.fromkeys([*self._notes, *notes]))

    def _judge(self, call: DirectCall, strict: bool) -> None:
        found = {name: call.expected(name, surely=True) for name in call.outputs}
        for output in call.outputs.values():
            self.comparisons.forget(output)
        expected = {name: each.values.view(call.inputs[name].shape) for name, each in found.items() if each}
        why = too_large() if call.execution is None else "no tensor was seen compared with it"
        if expected and not call.inputs.are_unchanged:
            expected, why = {}, _CHANGED
        if expected and call.execution:
            try:
                verdict = check_logic(call.execution, call.specs, call.inputs, expected)
            except CaseError:
                expected, why = {}, "it was compared with values that its dtype cannot hold"
        if expected and verdict.findings and call.inputs.are_sampled and not call.repeats():
            expected, why = {}, _CHANGED
        if expected:
            self._findings += [self._with_suspect(call, x) if strict else x for x in verdict.findings]
            self._notes += verdict.notes
        for name in (spec.name for spec in call.specs if spec.is_output):
            if name in expected or (call.kernel, name) not in self._unchecked:
                self._unchecked[call.kernel, name] = None if name in expected else why

    def _explainer(self, call: DirectCall, name: str) -> LaunchExplainer:
        """The call's explainer, given the golden of one output if the caller has compared that output."""
        explainer = call.execution and call.execution.explainer
        assert isinstance(explainer, LaunchExplainer)
        if expected := call.expected(name, surely=False):
            spec = next(each for each in call.specs if each.name == name)
            explainer.golden = partial(self.comparisons.log.golden, spec, expected.values, call.inputs, call.mark)
        return explainer

    def _with_suspect(self, call: DirectCall, warning: Finding) -> Finding:
        return self._explainer(call, warning.values["output"]).with_suspect(warning)

    def explanation(self, error: BaseException) -> Explanation:
        """`error` is what failed the caller. Gives nothing if the outputs seem to have had no part in that."""
        self.comparisons.stop()
        if not self.calls or self.calls[-1].execution is None:
            text = f"There is no explanation of {self.calls[-1]}, as {too_large()}." if self.calls else ""
            return Explanation(text, [])
        elements = [element for call in self.calls for element in _worst_elements(call)]
        element = _likeliest(elements, isinstance(error, AssertionError | SystemExit))
        if element is None:
            return Explanation("", [])
        found = self._explainer(element.call, element.name).trace(element.name, element.index)
        text = f"After {element.call}, {element}.\n{render(found) or 'That call did not store it.'}"
        return Explanation(text, [each for each in found if each.code == SUSPECT])


@dataclass
class _WorstElement:
    """The element of one output that differs most. With nothing to compare it with, the largest element."""

    call: DirectCall
    name: str
    index: tuple[int, ...]
    value: float
    expected: tuple[float, Place] | None
    is_right: bool

    def __str__(self) -> str:
        text = f"{self.name}{list(self.index)} is {display.number(self.value)}"
        if self.expected:
            wanted, place = self.expected
            return f"{text}, and is compared with {display.number(wanted)}{_at(place)}. No element differs more"
        return text + ". It is the largest element, and no tensor was seen compared with it" * math.isfinite(self.value)


def _worst_elements(call: DirectCall) -> Iterator[_WorstElement]:
    for name, output in call.outputs.items():
        if output.undefined is not None and output.undefined.all():
            continue
        expected = call.expected(name, surely=False)
        errors = _errors(output, expected.values if expected else torch.zeros(1))
        flat, dtype = int(errors.argmax()), output.values.dtype
        index = tuple(map(int, np.unravel_index(flat, call.inputs[name].shape)))
        size = float(expected.values.nan_to_num(0.0, 0.0, 0.0).abs().max()) if expected else 0.0
        rounding = max(1e-5, torch.finfo(dtype).eps) * size if dtype.is_floating_point else 0
        wanted = (expected.values[flat].item(), expected.place) if expected else None
        yield _WorstElement(
            call, name, index, output.values[flat].item(), wanted, bool(wanted and errors[flat] <= rounding)
        )


def _likeliest(elements: list[_WorstElement], compared_itself: bool) -> _WorstElement | None:
    wrong = [each for each in elements if each.expected and not each.is_right]
    if wrong and math.isfinite(wrong[-1].value):
        return wrong[-1]
    if not wrong and any(each.is_right for each in elements):
        return None
    # A NaN may have been passed on from call to call, so the first is the one to explain.
    if not_finite := [each for each in elements if not (each.is_right or math.isfinite(each.value))]:
        return not_finite[0]
    # With several outputs, a guess may blame one that is right. Undefined elements have a finding of their own.
    outputs = list(elements[-1].call.outputs.values()) if elements and compared_itself else []
    return elements[-1] if len(outputs) == 1 and outputs[0].was_read and outputs[0].undefined is None else None
