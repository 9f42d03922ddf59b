"""The history of an element: the parts of the inputs that it came from, and the lines that computed it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from harness.card.graph import show_indices
from harness.card.memory import View
from harness.card.values import Data
from harness.core.source import line_of
from harness.debug import display
from harness.debug.backward_slice import BackwardSlice, Element, Index, Visit, most_informative
from harness.debug.dependence import Initial, OperandPart, is_tile
from harness.debug.steps import TraceStep
from harness.ir.nodes import Apply, Loc
from harness.ir.op import Unit

MAX_LINES = 40
_SOURCE_WIDTH = 100
_ITERATIONS_SHOWN = 3
_NOISE = 1e-9  # A gradient below this share of the strongest may be the rounding of terms that cancel.


@dataclass
class _Shown:
    """The last time that an op took part, with one of its elements, and the times before."""

    visit: Visit
    element: Element
    parts: list[OperandPart | Initial]
    earlier: list[Visit]


def _last_times(backward: BackwardSlice) -> list[_Shown]:
    """Chooses one execution of each op, and one element of its result.

    Where it can, it takes the element that the next op's chosen element was computed from, so that a reader can follow
    one number from line to line.
    """
    shown: dict[object, _Shown] = {}
    chosen: dict[tuple[TraceStep, int], Index] = {}
    for visit in backward.visits:
        step = visit.step
        if _leaves_alone(visit):
            continue
        tensors = tuple(getattr(each, "name", "") for each in step.stmt.effects.reads)
        key = step.stmt.op, getattr(step.stmt.loc, "node", step.stmt.loc), tensors  # A helper's copies share it.
        if key in shown:
            if step is not shown[key].visit.step:
                shown[key].earlier.append(visit)
            continue
        index = chosen.get((step, visit.which)) or most_informative(visit.data, visit.mask)
        element = Element(step, visit.which, index)
        shown[key] = _Shown(visit, element, backward.parts_of(element), [])
        for part in shown[key].parts:
            if isinstance(part, OperandPart) and (
                source := backward.element_of(part, most_informative(part.data, part.mask))
            ):
                chosen.setdefault((source.step, source.which), source.index)
    return list(shown.values())


def _leaves_alone(visit: Visit) -> bool:
    """Whether the op is a product into one window of a tile, and the visited elements lie outside that window."""
    of_tiles = [part.position for part in visit.parts if isinstance(part, OperandPart) and part.data.ndim]
    return visit.step.stmt.effects.changes_a_tile and visit.which == 1 and of_tiles == [0]


def _is_plumbing(stmt: Apply) -> bool:
    """Whether the front end wrote this op of its own accord, and the user gave its result no name."""
    effects = stmt.effects
    return stmt.op.internal and not (effects.reads or effects.writes or any(var.name for var in stmt.results))


def _text(backward: BackwardSlice, shown: _Shown) -> str:
    visit, element = shown.visit, shown.element
    step, value = visit.step, visit.step.values[visit.which]
    if stored := step.written(visit.which):
        return f"{display.memory(stored.buffer, stored.addresses()[element.mask])} = {display.number(element.value)}"
    name = getattr([*step.stmt.results, *step.stmt.inputs][visit.which], "name", "")
    if isinstance(value, View):
        return f"{name} = {display.window(value)}" if name else display.window(value)
    sides = [f"{name}{list(element.index) if is_tile(value) else ''}"] if name else []
    if step.reads:
        read = backward.dependence.read(step, visit.which, visit.mask)
        regions = [display.memory(each.buffer, each.addresses) for each in read if each.addresses.size]
        if np.count_nonzero(visit.mask) > 1 and regions:
            return f"reads {display.listed(regions)}"
        sides += regions[:1]
    elif step.stmt.op.unit not in (Unit.MEMORY, Unit.CONTROL) and any(map(_is_operand, shown.parts)):
        sides.append(display.call(element, shown.parts))
    return " = ".join([*sides, display.number(element.value)])


def _is_operand(part: OperandPart | Initial) -> bool:
    return isinstance(part, OperandPart) and part.position is not None


def _iteration(last: _Shown, loops_of_store: dict[str, object]) -> str:
    """Says which execution of a line is shown, by the loop indices that differ from the store's or the one before."""
    loops, before = last.visit.step.moment.loops, [visit.step.moment.loops for visit in last.earlier[:1]]
    varying = {
        k: value for k, value in loops.items() if any(each.get(k) != value for each in [loops_of_store, *before])
    }
    times = f"the last of {len({visit.step for visit in last.earlier}) + 1} times" if last.earlier else ""
    return ", ".join(filter(None, [show_indices(varying), times]))


def _earlier_values(last: _Shown) -> str:
    recent = last.earlier[:_ITERATIONS_SHOWN][::-1]
    if not (
        recent and all(np.count_nonzero(each.mask) == 1 and _holds_numbers(each) for each in [last.visit, *recent])
    ):
        return ""
    values = ["..."] * (len(last.earlier) > len(recent)) + [display.number(each.data[each.mask][0]) for each in recent]
    return f"  (before: {', '.join(values)})"


def _holds_numbers(visit: Visit) -> bool:
    return not isinstance(visit.step.values[visit.which], View | tuple)


def _lines(backward: BackwardSlice) -> Iterator[tuple[str, str, str]]:
    """For each line of source, newest first: when it ran, the line, and its values."""
    by_line: dict[Loc, list[_Shown]] = defaultdict(list)
    for shown in _last_times(backward):
        if not _is_plumbing(stmt := shown.visit.step.stmt):
            by_line[stmt.loc].append(shown)
    for loc, ops in by_line.items():
        texts = [_text(backward, each) for each in reversed(ops) if each is ops[0] or not _only_moves(each.visit.step)]
        source = line_of(loc.file, loc.line).strip()
        source = source if len(source) <= _SOURCE_WIDTH else f"{source[: _SOURCE_WIDTH - 3]}..."
        when = ", ".join(
            filter(None, [_rank(ops[0].visit.step), _iteration(ops[0], backward.element.step.moment.loops)])
        )
        yield when, f"{display.place(loc)}  {source}", "; ".join(texts) + _earlier_values(ops[0])


def _rank(step: TraceStep) -> str:
    return "" if step.moment.rank is None else f"on rank {step.moment.rank}"


def _only_moves(step: TraceStep) -> bool:
    return step.stmt.op.unit is Unit.MEMORY and not (step.reads or step.writes)


def missed_inputs(backward: BackwardSlice, gradients: Mapping[str, Data]) -> dict[str, Data]:
    """The flat places of each input that the golden's element depends on, and the kernel's does not."""
    read, missed = backward.places_read(), {}
    strongest = max((gradient.max(initial=0) for gradient in gradients.values()), default=0)
    for name, gradient in sorted(gradients.items()):
        places = np.setdiff1d(np.flatnonzero(gradient), read.get(name, ()))
        if (gradient.flat[places] > _NOISE * strongest).any():
            missed[name] = places
    return missed


def history(backward: BackwardSlice, gradients: Mapping[str, Data]) -> list[str]:
    """`gradients` says how strongly the golden's element depends on each element of the inputs, if that is known."""
    by_name = sorted(backward.inputs.items(), key=lambda pair: pair[0].name)
    regions = [display.region(buffer.name, buffer.data.shape, np.concatenate(places)) for buffer, places in by_name]
    text = [f"It came from {display.listed(regions) or 'no input'}."] if regions or not backward.cut_short else []
    if backward.cut_short:
        text.append(f"This history is cut short, as {backward.cut_short}.")
    elif places := missed_inputs(backward, gradients):
        missed = [display.region(name, gradients[name].shape, each) for name, each in places.items()]
        text.append(f"The golden's value depends on {display.listed(missed)}, which the kernel did not use for it.")
    lines = list(_lines(backward))
    text.append(
        "These lines computed it:"
        if len(lines) <= MAX_LINES
        else f"These are the last {MAX_LINES} of its {len(lines)} lines:"
    )
    heading = ""
    for when, source, values in reversed(lines[:MAX_LINES]):
        if when != heading:
            text.append(f"  ({when or 'once'})")
        heading = when
        text += [f"  {source}", f"      {values}"]
    return text
