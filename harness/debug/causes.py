"""What spoilt an element: where a NaN, an infinity or a wrapped integer was born, or a line whose meaning has changed.

Only what the element was computed from is looked at. An infinity among that may still be harmless, as in a mask or in
`1 / (1 + exp(-x))`, so one that did not reach the element as such is blamed only with more evidence: see `_did_harm`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.card.undefined import Origins
from harness.card.values import NUMPY, Data, Partial
from harness.core.dtypes import DataType
from harness.core.finding import Fault, Finding
from harness.core.versions import Version
from harness.debug import display
from harness.debug.backward_slice import BackwardSlice, Element, Visit, first_of
from harness.debug.dependence import Initial, OperandPart, array_of, is_tile
from harness.debug.steps import TraceStep
from harness.ir.flow import flow_of
from harness.ir.nodes import Apply, Loc, Program
from harness.ir.op import OperandRole, Trait, Unit
from harness.ir.types import ScalarType
from harness.ir.walk import statements
from harness.ops import dialect, plan_of

MAX_CAUSES = 3
_TRACED = 48  # Of the NaNs and infinities that became finite on the way.
_ZEROS_FOLLOWED = 256

_SPECIAL: tuple[Callable[[Data], Data], ...] = (np.isnan, lambda data: data == np.inf, lambda data: data == -np.inf)


@dataclass
class Cause:
    """The element where a NaN, an infinity or a wrapped integer first appeared."""

    element: Element
    how: str
    overflowed: bool = False  # A wider type would have held the value.
    infinite_operand: Element | None = None  # Of a NaN that was made from one.

    @property
    def loc(self) -> Loc:
        return self.element.step.stmt.loc


def _data_parts(parts: list[OperandPart | Initial]) -> list[OperandPart]:
    return [part for part in parts if isinstance(part, OperandPart) and not part.steers]


def _find(parts: list[OperandPart], test: Callable[[Data], Data]) -> tuple[OperandPart, Data] | None:
    found = ((part, test(part.data) & part.mask) for part in parts if part.data.dtype.kind not in "iub")
    return next((pair for pair in found if pair[1].any()), None)


def _dtype(step: TraceStep, which: int) -> DataType:
    if which < len(step.stmt.results) and not step.written(which):
        dtype: DataType = step.stmt.results[which].type.dtype
        return dtype
    return next(each for each, element in NUMPY.items() if element == array_of(step.values[which]).dtype)


def _noun(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinity"


def cause_of(backward: BackwardSlice, element: Element) -> Cause:
    """Follows a NaN back through NaNs, and an infinity through infinities."""
    while True:
        value, every = element.value, backward.parts_of(element)
        parts = _data_parts(every)
        same = _find(parts, np.isnan if math.isnan(value) else lambda data: data == value)  # noqa: B023
        infinite = _find(parts, np.isinf)
        found = same or (infinite if math.isinf(value) else None)
        source = found and backward.element_of(found[0], first_of(found[1]))
        if not source:
            break
        element = source
    step, text = element.step, display.number(value)
    if any(map(backward.is_lost, [found[0]] if found else [part for part in every if isinstance(part, Initial)])):
        return Cause(element, f"{text} was already there, and the ops before this one are no longer kept")
    if found:
        return Cause(element, f"{text} is a constant or an argument here")
    if initial := next((part for part in every if isinstance(part, Initial)), None):
        region = display.region(initial.buffer.name, initial.buffer.data.shape, initial.places)
        return Cause(element, f"it reads {region}, which is {text}")
    if OperandRole.PADDING in step.stmt.op.roles:
        return Cause(element, f"it pads with {text}")
    dtype = _dtype(step, element.which)
    computed = "the atomic add" if step.added else display.call(element, every)
    if infinite:
        operand = backward.element_of(infinite[0], first_of(infinite[1]))
        return Cause(element, f"{computed} is {text}", infinite_operand=operand)
    has_zero = any(np.count_nonzero(part.mask) == 1 and not part.data[part.mask][0] for part in parts)
    if math.isnan(value) or (has_zero and step.stmt.op.unit is not Unit.CUBE):
        return Cause(element, f"{computed} is {text}", overflowed=step.stmt.op.has(Trait.CONVERTS))
    return Cause(element, f"{computed} is too large for {dtype}, and gives {text}", overflowed=True)


def _widened(value: Any, dtype: type) -> Any:
    if isinstance(value, Partial):
        return Partial(value.data.astype(dtype), value.valid, value.undef.copy())
    return value.astype(dtype) if isinstance(value, np.ndarray | np.generic) else value


def _exact_scalar(step: TraceStep) -> Any:
    op, operands = step.stmt.op, step.inputs
    if not all(isinstance(each, int) for each in operands):
        return None
    if op.symbol in ("+", "-", "*") and len(operands) == 2:
        first, second = operands
        return first + second if op.symbol == "+" else first - second if op.symbol == "-" else first * second
    is_conversion = len(operands) == 1 and op.internal and not op.symbol
    return operands[0] if is_conversion else None


def _exact(backward: BackwardSlice, visit: Visit) -> Data | None:
    """What an op on integers would have given with no limit to their size."""
    step, stmt = visit.step, visit.step.stmt
    if step.added:
        terms = [part.data[part.mask].astype(np.float64).sum() for part in _data_parts(visit.parts)]
        return np.full(visit.mask.shape, sum(terms)) if np.count_nonzero(visit.mask) == 1 else None
    if step.written(visit.which) or stmt.effects.machine:
        return None
    if isinstance(stmt.results[0].type, ScalarType):
        exact = _exact_scalar(step)
        return None if exact is None else np.array(float(exact))
    if stmt.op.has(Trait.CONVERTS):
        return array_of(step.inputs[0]).astype(np.float64)
    tiles = [array_of(value) for value in step.inputs if is_tile(value)]
    if stmt.op.unit is Unit.CUBE or (stmt.op.unit is Unit.VECTOR and all(t.dtype == visit.data.dtype for t in tiles)):
        # Only the ops on bits refuse floats. Of those, the one with one operand inverts, and cannot overflow.
        for dtype in (np.float64, np.int64)[: min(len(step.inputs), 2)]:
            with suppress(TypeError, ValueError, Fault):
                result = backward.dependence.replay(step, [_widened(value, dtype) for value in step.inputs])
                return array_of(result[visit.which]).astype(np.float64)
    return None


def _wrapped(backward: BackwardSlice, visit: Visit) -> Cause | None:
    step, data = visit.step, visit.data
    if data.dtype.kind not in "iu" or not isinstance(step.values[visit.which], np.ndarray | np.generic | Partial | int):
        return None
    exact = _exact(backward, visit)
    if exact is None or exact.shape != data.shape:
        return None
    dtype = _dtype(step, visit.which)
    span = 2.0 ** dtype.get_bit()
    low = -span / 2 * dtype.is_signed_int()
    wrong = visit.mask & np.isfinite(exact) & (np.abs(exact - data) >= 1) & ((exact < low) | (exact >= low + span))
    saturated = (data == low) | (data == low + span - 1)
    if step.stmt.op.has(Trait.CONVERTS) and span < 2**32:  # To saturate at a narrow type is how a kernel clamps.
        wrong &= ~saturated | ((exact > 0) != (data > 0))
    if not wrong.any():
        return None
    element = Element(step, visit.which, first_of(wrong))
    computed = "the atomic add" if step.added else display.call(element, backward.parts_of(element))
    how = f"{computed} is {exact[element.index]:.12g}, which does not fit in {dtype}, and gives {element.value}"
    return Cause(element, how)


def _absorbed(backward: BackwardSlice) -> Iterator[tuple[TraceStep, Element]]:
    """Each op that made a finite value of a NaN or an infinity, with that operand, newest first."""
    seen: dict[object, int] = {}
    for visit in backward.visits:
        step, data = visit.step, visit.data
        parts = _data_parts(visit.parts)
        if len(parts) == 2 and parts[0].data is parts[1].data:  # `x == x` is the test for a NaN.
            continue
        for test in _SPECIAL:
            found = _find(parts, test)
            if found and np.isfinite(data[visit.mask].astype(np.float64)).any():
                seen[step.stmt, test] = seen.get((step.stmt, test), 0) + 1
                source = backward.element_of(found[0], first_of(found[1]))
                if source and seen[step.stmt, test] <= 4:
                    yield step, source


def _made_zero(backward: BackwardSlice) -> set[TraceStep]:
    """The steps that gave the zeros which the element, if it is zero, was computed from."""
    zeros = [backward.element] if backward.element.value == 0 else []
    for element in zeros:
        for part in _data_parts(backward.parts_of(element)) if len(zeros) < _ZEROS_FOLLOWED else ():
            if (part.data[part.mask] == 0).all() and (source := backward.element_of(part, first_of(part.mask))):
                zeros += [source] * (source not in zeros)
    return {element.step for element in zeros}


def _did_harm(
    step: TraceStep, operand: Element, cause: Cause, zeros: set[TraceStep], widened: Callable[[], bool | None]
) -> bool:
    """Whether a NaN or an infinity, which `step` made a finite value of, is to blame."""
    if math.isnan(operand.value) or step.stmt.op.has(Trait.CONVERTS):
        return True
    mattered = widened() if cause.overflowed else None
    return step in zeros if mattered is None else mattered


def causes(backward: BackwardSlice, name: str, changes_when_wide: Callable[[], bool | None]) -> list[Finding]:
    """`name` names the sliced element. `changes_when_wide` says whether FP64 changes it, if that can be told."""
    found: dict[Loc, Finding] = {}

    def blame(cause: Cause, what: str, after: str = "", code: str = "mismatch.not-finite") -> None:
        message = f"{what} was born here: {cause.how}, in {cause.element.step.moment}{after}"
        found.setdefault(cause.loc, cause.loc.finding(code, message))
        if cause.infinite_operand:
            operand = cause_of(backward, cause.infinite_operand)
            blame(operand, f"the infinity that made the NaN of {display.place(cause.loc)}")

    value = backward.element.value
    if not math.isfinite(value):
        blame(cause_of(backward, backward.element), f"the {_noun(value)} in {name}")
    else:
        zeros = _made_zero(backward)
        for (step, operand), _ in zip(_absorbed(backward), range(_TRACED), strict=False):
            cause = cause_of(backward, operand)
            if _did_harm(step, operand, cause, zeros, changes_when_wide):
                became = "a zero" if step in zeros else "a finite value"
                after = f". `{step.stmt.op.name}` at {display.place(step.stmt.loc)} then made {became} of it"
                blame(
                    cause,
                    f"{'a' if math.isnan(operand.value) else 'an'} {_noun(operand.value)} that spoilt {name}",
                    after,
                )
    for visit in reversed(backward.visits):
        if len(found) < MAX_CAUSES and visit.step.stmt.loc not in found and (wrap := _wrapped(backward, visit)):
            blame(wrap, f"an integer overflow that reached {name}", code="mismatch.integer-overflow")
    return list(found.values())[:MAX_CAUSES]


def changed_meanings(program: Program, backward: BackwardSlice | None) -> list[Finding]:
    """The lines that another version of PyPTO gives another meaning. `backward` is the slice of a wrong element.

    Casts are everywhere, so with a whole slice one is named only if the other version gives it another value there. The
    other ops are named wherever they stand: what they leave out is in no slice.
    """
    is_whole = backward is not None and not backward.cut_short
    shown = (
        [found for visit in reversed(backward.visits) for found in _cast_otherwise(backward, visit)] if backward else []
    )
    possible = [
        _version_finding(stmt, "what this line does depends on the version")
        for stmt in statements(program)
        if isinstance(stmt, Apply) and stmt.behaviour and not (is_whole and _is_cast(stmt))
    ]
    by_line: dict[object, Finding] = {}
    for finding in shown + possible:
        by_line.setdefault((finding.file, finding.line), finding)
    return list(by_line.values())[:MAX_CAUSES]


def _is_cast(stmt: Apply) -> bool:
    return stmt.op.has(Trait.CONVERTS) or stmt.op.unit is Unit.SCALAR


def _version_finding(stmt: Apply, problem: str) -> Finding:
    assert stmt.behaviour
    cure, values = Version(stmt.version).note(stmt.behaviour), {"pypto_version": stmt.version}
    return stmt.loc.finding("mismatch.pypto-version", problem, cure=cure, values=values)


def _cast_otherwise(backward: BackwardSlice, visit: Visit) -> Iterator[Finding]:
    step, stmt = visit.step, visit.step.stmt
    if not (stmt.behaviour and _is_cast(stmt)):
        return
    other = Version(stmt.version).across(stmt.behaviour)
    if stmt.op.unit is Unit.SCALAR:  # The other version has no cast here.
        there = array_of(step.inputs[0])
    else:
        flow = flow_of(backward.trace.function_of[stmt])
        run = plan_of(_with_defaults_of(other, stmt), backward.trace.program.arch, flow, Origins()).run
        with np.errstate(all="ignore"):
            there = array_of(run(*step.inputs))
    if (differs := visit.mask & (there != visit.data)).any():
        element = Element(step, visit.which, first_of(differs))
        computed = display.call(element, backward.parts_of(element))
        yield _version_finding(
            stmt, f"{computed} gives {element.value}, and in PyPTO {other} it gives {there[element.index]}"
        )


def _with_defaults_of(version: str, stmt: Apply) -> Apply:
    here, there = (dialect(each).definitions[stmt.op].signature.parameters for each in (stmt.version, version))
    changed = {name: there[name].default for name in here if there[name].default != here[name].default}
    return replace(stmt, arguments=tuple((stmt.args | changed).values()), version=version)
