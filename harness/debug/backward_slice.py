"""The backward slice of one element: everything that it was computed from, found by walking back along a trace."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.card.memory import Buffer
from harness.card.values import Data
from harness.debug.dependence import Dependence, Initial, OperandPart, array_of
from harness.debug.steps import MAX_BYTES, MAX_STEPS, Ref, RunTrace, TraceStep
from harness.ir.enums import ParamDirection

Index = tuple[int, ...]


@dataclass(frozen=True)
class Element:
    step: TraceStep
    which: int  # Of the step's values.
    index: Index

    @property
    def value(self) -> Any:
        return array_of(self.step.values[self.which])[self.index].item()

    @property
    def mask(self) -> Data:
        mask = np.zeros(array_of(self.step.values[self.which]).shape, bool)
        mask[self.index] = True
        return mask


@dataclass
class Visit:
    """The elements of one value that belong to a slice, and what those were computed from."""

    step: TraceStep
    which: int
    mask: Data
    parts: list[OperandPart | Initial]

    @property
    def data(self) -> Data:
        return array_of(self.step.values[self.which])


def first_of(mask: Data) -> Index:
    return tuple(map(int, np.unravel_index(int(mask.argmax()), mask.shape)))


def most_informative(data: Data, mask: Data) -> Index:
    """The element to show: a NaN, or else the one that is furthest from zero."""
    sizes = np.abs(data[mask].astype(np.float64))
    return tuple(np.argwhere(mask)[sizes.argmax()].tolist()) if data.ndim else ()


@dataclass
class BackwardSlice:
    dependence: Dependence
    element: Element
    visits: list[Visit] = field(default_factory=list)  # Newest first.
    inputs: dict[Buffer, list[Data]] = field(default_factory=lambda: defaultdict(list))  # Flat places.
    cut_short: str | None = None  # Why the slice is not whole. It completes "..., as".

    @property
    def trace(self) -> RunTrace:
        return self.dependence.trace

    def element_of(self, part: OperandPart, index: Index) -> Element | None:
        ref = part.source
        return (
            Element(self.trace.steps[ref.number], ref.which, index) if ref and ref.number in self.trace.steps else None
        )

    def parts_of(self, element: Element) -> list[OperandPart | Initial]:
        return list(self.dependence.parts(element.step, element.which, element.mask))

    def is_input(self, buffer: Buffer) -> bool:
        params = () if buffer.is_window else self.trace.program.entry.params
        return any(param.var.name == buffer.name and param.direction is not ParamDirection.Out for param in params)

    def places_read(self) -> dict[str, Data]:
        """The flat places of each input that the element was computed from."""
        return {buffer.name: np.concatenate(places) for buffer, places in self.inputs.items()}

    def is_lost(self, part: OperandPart | Initial) -> bool:
        """Whether the step that made this part has been dropped from the trace."""
        if isinstance(part, Initial):
            return part.buffer.name in self.trace.forgotten
        return part.data.ndim > 0 and self.element_of(part, ()) is None


def slice_back(trace: RunTrace, element: Element, seconds_left: Callable[[], float]) -> BackwardSlice:
    backward = BackwardSlice(Dependence(trace), element)
    wanted = {Ref(element.step.number, element.which): element.mask}
    queue = [(-element.step.number, element.which)]
    while queue:
        if backward.visits and seconds_left() < 0:
            backward.cut_short = "the time for explanations ran out"
            break
        number, which = heapq.heappop(queue)
        step, mask = trace.steps[-number], wanted.pop(Ref(-number, which))
        parts = list(backward.dependence.parts(step, which, mask))
        backward.visits.append(Visit(step, which, mask, parts))
        for part in parts:
            if backward.is_lost(part):
                backward.cut_short = f"only the last {MAX_STEPS:,} ops or {MAX_BYTES >> 20} MiB of values are kept"
            elif isinstance(part, Initial):
                if backward.is_input(part.buffer):
                    backward.inputs[part.buffer].append(part.places)
            elif part.source in wanted:
                wanted[part.source] = wanted[part.source] | part.mask
            elif part.source and part.source.number in trace.steps:
                wanted[part.source] = part.mask
                heapq.heappush(queue, (-part.source.number, part.source.which))
    return backward
