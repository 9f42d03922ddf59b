"""Which elements of its operands an element of an op's result was computed from.

No op says so, but each says how undefined memory spreads through it, which is the same question. So the op is run
again with the elements of one operand numbered in the place of their origins (see `card.values`). Each element of the
result then carries the highest number that reached it. A second run, numbered backwards, gives the lowest, and the two
are the corners of the box that it depends on.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from harness.card.memory import Buffer, View
from harness.card.undefined import Origins
from harness.card.values import Data, Partial, corner, track
from harness.core.finding import Fault
from harness.debug.steps import Ref, RunTrace, TraceStep
from harness.ir.flow import flow_of
from harness.ir.nodes import Apply, Loc
from harness.ir.op import Unit
from harness.ops import plan_of
from harness.ops.packed import PACKED_LAYOUTS

_BOXES_KEPT = 256

Boxes = tuple[Data, Data]  # For each element of a result, the lowest and highest number that reached it, or 0.


def is_tile(value: Any) -> bool:
    return isinstance(value, np.ndarray | Partial)


def _is_mask(value: Any) -> bool:
    return isinstance(value, Partial) and hasattr(value, "bits")


def array_of(value: Any) -> Data:
    """A scalar counts as an array with no axes. So does anything else, such as a view, which then holds 0."""
    if _is_mask(value):  # Each of its bits counts as an element.
        bits: Data = np.unpackbits(value.data, -1, bitorder="little")[corner(value.bits.shape)]
        return bits.astype(bool)
    if isinstance(value, Partial):
        return value.data
    return np.asarray(value if isinstance(value, np.ndarray | np.generic | int | float) else 0)


@dataclass(frozen=True)
class OperandPart:
    """Some elements of one value that a step took."""

    data: Data
    mask: Data
    source: Ref | None  # None for a constant, and for what is no longer in the trace.
    position: int | None = None  # Among the step's inputs. None for what it read or received.
    steers: bool = False  # It chose which elements were taken, and is not itself among them.


@dataclass(frozen=True)
class Initial:
    """Elements that a step read from memory, and that no step in the trace stored."""

    buffer: Buffer
    places: Data  # Flat.


class Read(NamedTuple):
    buffer: Buffer
    addresses: Data
    before: int  # The number of steps that had ended by then.
    steers: bool


class _NoOrigins(Origins):
    def number(self, loc: Loc, what: str) -> int:
        return 0


class _Numbering:
    """Stands in for a buffer's map of origins. It numbers the elements that are read, and keeps their addresses."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self.addresses = [np.array([-1])]
        self._count = 0

    def get(self, start: int, data: Data) -> Data:
        self.addresses.append(View(self._buffer, data, start).addresses().reshape(-1))
        self._count += data.size
        return np.arange(self._count - data.size + 1, self._count + 1, dtype=np.int32).reshape(data.shape)


class _Ignoring:
    """Stands in for whatever a replayed op tells of its accesses."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *details: None


class Dependence:
    def __init__(self, trace: RunTrace) -> None:
        self.trace = trace
        self._meaning = cache(self._find_meaning)
        self._boxes: OrderedDict[object, Boxes | None] = OrderedDict()

    def parts(self, step: TraceStep, which: int, mask: Data) -> Iterator[OperandPart | Initial]:
        """What the elements `mask` of one of the step's values were computed from."""
        sources, written = dict(step.sources), step.written(which)
        for ref, lane in step.received:
            yield from self._received(step, ref, lane, mask)
        for position, value in enumerate(step.inputs):
            if is_tile(value) and not step.received:
                taken, steers = self._of_tile(step, position, which, mask)
                if taken.any():
                    yield OperandPart(array_of(value), taken, sources.get(position), position, steers)
            elif isinstance(value, np.generic | int | float):
                yield OperandPart(array_of(value), np.array(True), sources.get(position), position)
        for position, ref in step.sources:
            if isinstance(step.inputs[position], tuple | View):
                yield OperandPart(np.array(0), np.array(True), ref, position, steers=True)
        if written and step.added:
            yield from self._stored_before(Read(written.buffer, written.addresses()[mask], step.number, False))
        for read in self.read(step, which, mask):
            yield from self._stored_before(read)

    def replay(self, step: TraceStep, inputs: list[Any]) -> list[Any]:
        """The step's results for other inputs. Its tiles are not touched, and nothing hears of its reads."""
        stmt = step.stmt
        machine = SimpleNamespace(
            lane=step.moment.lane,
            agent=step.moment.agent,
            races=_Ignoring(),
            loops=None,
            on_access=[lambda access: None],  # So that no op reads memory past `View.read`.
            rounded_sums={},
            defer=None,
        )
        with np.errstate(all="ignore"):
            result = self._meaning(stmt)(*[machine] * stmt.effects.machine, *inputs)
        return [*(result if len(stmt.results) > 1 else [result]), *inputs[: stmt.effects.changes_a_tile]]

    def _find_meaning(self, stmt: Apply) -> Callable[..., Any]:
        return plan_of(stmt, self.trace.program.arch, flow_of(self.trace.function_of[stmt]), _NoOrigins()).run

    def _received(self, step: TraceStep, ref: Ref, lane: int, mask: Data) -> Iterator[OperandPart]:
        """A tile that crosses between the cube core and the two lanes is cut in halves, or joined from them."""
        if ref.number not in self.trace.steps:
            yield OperandPart(array_of(step.values[0]), mask, None)
            return
        data = array_of(self.trace.steps[ref.number].values[ref.which])
        places = np.argwhere(mask)
        for axis, (sent, taken) in enumerate(zip(data.shape, mask.shape, strict=True)):
            places[:, axis] += taken * step.moment.lane if sent > taken else -sent * lane if sent < taken else 0
        places = places[((places >= 0) & (places < data.shape)).all(1)]
        if len(places):
            wanted = np.zeros(data.shape, bool)
            wanted[tuple(places.T)] = True
            yield OperandPart(data, wanted, ref)

    def _of_tile(self, step: TraceStep, position: int, which: int, mask: Data) -> tuple[Data, bool]:
        """The elements of one operand that count, and whether they only steer."""
        if step.written(which):
            return _stored(step, step.inputs[position], step.values[which], mask)
        taken = np.zeros(array_of(step.inputs[position]).shape, bool)
        boxes = self._boxes_of(step, position, which)
        if boxes is None:
            return (mask, True) if mask.shape == taken.shape else (_valid(step.inputs[position]), True)
        chosen = mask & (boxes[1] > 0)
        low, high = (each[chosen].astype(np.int64) - 1 for each in boxes)
        taken.reshape(-1)[high] = True
        for pair in np.unique((low * taken.size + high)[low != high]).tolist():
            ends = zip(*(np.unravel_index(end, taken.shape) for end in divmod(pair, taken.size)), strict=True)
            taken[tuple(slice(min(each), max(each) + 1) for each in ends)] = True
        return taken, False

    def _boxes_of(self, step: TraceStep, position: int, which: int) -> Boxes | None:
        """None for an operand that the op cannot take undefined, which is an index."""
        tiles = [track(value) for value in step.inputs if is_tile(value)]
        has_indices = len(tiles) > 1 and any(tile.data.dtype.kind in "iu" for tile in tiles)
        if step.reads or (has_indices and step.stmt.op.unit is not Unit.CUBE):
            return self._find_boxes(step, position, which)
        whole_numbers = tuple(value for value in step.inputs if isinstance(value, tuple | int))
        key = step.stmt, position, which, step.moment.lane, tuple(tile.valid for tile in tiles), whole_numbers
        if key not in self._boxes:
            self._boxes[key] = self._find_boxes(step, position, which)
            if len(self._boxes) > _BOXES_KEPT:
                self._boxes.popitem(last=False)
        return self._boxes[key]

    def _find_boxes(self, step: TraceStep, position: int, which: int) -> Boxes | None:
        def reached(numbers: Data) -> Data:
            inputs = _all_defined(step.inputs)
            _set_origins(inputs[position], numbers)
            return _origins(self.replay(step, inputs)[which])

        data = array_of(step.inputs[position])
        numbers = np.arange(1, data.size + 1, dtype=np.int32).reshape(data.shape)
        try:
            return data.size + 1 - reached(data.size + 1 - numbers), reached(numbers)
        except Fault:
            return None

    def read(self, step: TraceStep, which: int, mask: Data) -> Iterator[Read]:
        """Where those elements were read from."""
        value, stmt = step.values[which], step.stmt
        valid = mask[corner(value.valid)] if isinstance(value, Partial) else mask
        takes_one_window = len(step.reads) == len(stmt.effects.reads) == 1 and not any(map(is_tile, step.inputs))
        in_order = all(each.type.layout not in PACKED_LAYOUTS for each in stmt.effects.reads)
        if step.written(which) or (takes_one_window and in_order):
            for view, before in step.reads:
                view = view.on_host()
                places = view.addresses().reshape(-1)
                yield Read(
                    view.buffer, places[valid.reshape(-1)] if places.size == valid.size else places, before, False
                )
            return
        for buffer, before in {view.buffer: before for view, before in step.reads}.items():
            gathered, whole = self._gathered(step, buffer, mask), View(buffer, buffer.data).on_host()
            every = (view.addresses().reshape(-1) for view, _ in step.reads if view.buffer is buffer)
            places = np.concatenate([*every]) if gathered is None else gathered
            yield Read(whole.buffer, places + whole.start, before, gathered is None)

    def _gathered(self, step: TraceStep, buffer: Buffer, mask: Data) -> Data | None:
        inputs, numbering = _all_defined(step.inputs), _Numbering(buffer)
        for view in inputs:
            if isinstance(view, View) and view.buffer.data is buffer.data:
                view.buffer.undef = numbering  # type: ignore[assignment]
        try:
            numbers = _origins(self.replay(step, inputs)[0])[mask]
        except Fault:
            return None
        places: Data = np.concatenate(numbering.addresses)[numbers[numbers > 0]]
        return places

    def _stored_before(self, read: Read) -> Iterator[OperandPart | Initial]:
        buffer, places = read.buffer, np.sort(read.addresses, None)
        for ref in reversed(self.trace.stores.get(buffer, ())):
            if not places.size:
                return
            if ref.number >= read.before:
                continue
            store = self.trace.steps[ref.number]
            window = store.written(ref.which)
            assert window
            low, high = window.span()
            if low <= places[-1] and places[0] < high and window.data.size:
                held = window.addresses().reshape(-1)
                order = np.argsort(held)
                nearest = order[np.searchsorted(held, places, "right", order) - 1]
                inside = (held[nearest] <= places) & (places < held[nearest] + window.data.itemsize)
                if inside.any():
                    taken = np.zeros(window.data.shape, bool)
                    taken.reshape(-1)[nearest[inside]] = True
                    yield OperandPart(store.values[ref.which], taken, ref, steers=read.steers)
                    places = places[~inside]
        if places.size:
            yield Initial(buffer, places // buffer.data.itemsize)


def _valid(tile: Any) -> Data:
    valid = np.zeros(array_of(tile).shape, bool)
    valid[... if _is_mask(tile) else corner(track(tile).valid)] = True
    return valid


def _stored(step: TraceStep, tile: Any, stored: Data, mask: Data) -> tuple[Data, bool]:
    """A store keeps the order of its tile's valid elements. A scatter does not, so its elements are told by value."""
    taken, data = _valid(tile), array_of(tile)
    if sum(map(is_tile, step.inputs)) == 1:
        if np.count_nonzero(taken) == mask.size:
            taken[taken.copy()] = mask.reshape(-1)
        return taken, False
    wanted, held = stored[mask].astype(np.float64), data.astype(np.float64)
    same = taken & (np.isin(held, wanted) | (np.isnan(held) & np.isnan(wanted).any()))
    return (same, False) if data.dtype == stored.dtype and same.any() else (taken, True)


def _set_origins(tile: Partial, origins: Data) -> None:
    if not _is_mask(tile):
        tile.undef = origins
        return
    by_byte = np.maximum.reduceat(origins, range(0, origins.shape[-1], 8), -1)
    tile.bits, tile.undef[corner(by_byte.shape)] = origins, by_byte


def _origins(value: Any) -> Data:
    if _is_mask(value):
        bits: Data = value.bits
        return bits
    return track(value).undef if is_tile(value) else np.array(getattr(value, "undef", 0))


def _all_defined(inputs: tuple[Any, ...]) -> list[Any]:
    """Copies that an op may be run on again, with nothing undefined in them."""

    def defined(value: Any) -> Any:
        if is_tile(value):
            tile = track(value)
            fresh = Partial(tile.data.copy(), tile.valid, np.zeros(tile.data.shape, np.int32))
            if _is_mask(tile):
                fresh.bits = np.zeros(tile.bits.shape, np.int32)
            return fresh
        if isinstance(value, View):
            value = copy.copy(value)
            value.buffer = Buffer(value.buffer.name, value.buffer.data, None)
        return value

    return [defined(value) for value in inputs]
