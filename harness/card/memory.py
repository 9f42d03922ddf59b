"""Global memory: buffers, the views that kernels hold of them, and the record of each access."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from harness.card.graph import Agent, Loops, Task
from harness.card.records import Records
from harness.card.undefined import OriginMap, by_rows
from harness.card.values import (
    NUMPY,
    ORIGIN_BITS,
    SOURCE_MASK,
    Data,
    Extents,
    Partial,
    TileValue,
    check_box,
    reach,
    repeated,
    show_box,
    unbroadcast,
)
from harness.core.dtypes import DataType
from harness.core.finding import Fault, Finding
from harness.ir.nodes import Loc

CACHE_LINE = 64
_MAPPED_BYTES = 4 << 20
LONG_STREAK = 256  # After this many accesses in a row by one agent, those that only repeat another are not logged.

AccessKind = Literal["read", "write", "add", "line"]  # A scalar write also sends its whole cache line back.


def zeros(shape: Extents, dtype: np.dtype[Any]) -> Data:
    """For a buffer. A large one gets small pages, so that it takes memory and time only where it is written.

    Programs size their scratch tensors for the worst case, and `np.zeros` would ask for pages of 2 MiB.
    """
    if (size := math.prod(shape) * dtype.itemsize) < _MAPPED_BYTES:
        return np.zeros(shape, dtype)
    try:
        return np.ndarray(shape, dtype, mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    except OSError:
        raise MemoryError(f"It needs {size} bytes") from None


class Where(Protocol):
    """The site of an access: a call of an op, or a copy that the host makes."""

    @property
    def loc(self) -> Loc: ...


@dataclass(slots=True, eq=False)
class Access:
    """One load, store or atomic add. The race detector, the model of caches and listeners all get this record."""

    kind: AccessKind
    view: View  # The elements that it touches.
    agent: Agent
    site: Where
    loops: Loops  # Those inside its kernel. `agent.task.loops` has those around the launch.
    on_record: bool = False  # The runtime has its task on record as a writer of these elements.
    spares_cell: bool = False  # It is the rest of the cache line of a signal that is set.

    @property
    def who(self) -> str:
        return self.agent.describe(self.loops)

    @property
    def place(self) -> tuple[object, ...]:
        """The same for two accesses of one kind to one buffer, if one only repeats the other."""
        return self.site, self.view.start, self.view.data.shape, self.view.data.strides


@dataclass(slots=True, eq=False)
class AccessBatch:
    """All the reads, or all the writes, that a batch makes of one buffer, as one entry of its log.

    It can only show that another access races with none of them. For a closer look it is replaced by `each()`.
    """

    agent: Agent  # If they are by several blocks, one of the same task that is none of its blocks.
    windows: list[tuple[Data, Data]]  # Where several start in the buffer, and one that is like them.
    on_record: bool
    each: Callable[[], list[Access]]  # In the order in which the iterations make them one by one.


AddOrder = tuple[Access, Access]  # Two atomic adds in no fixed order, which give other bits if they are swapped.


class History:
    """The accesses to one buffer, and what the race detector knows of them."""

    __slots__ = (
        "has_batches",
        "indexes",
        "logs",
        "readable",
        "reader",
        "size",
        "sound",
        "storer",
        "streak",
        "sums",
        "unsteady",
        "writes_before_add",
    )

    def __init__(self, size: int) -> None:
        self.size = size  # Of the buffer, in bytes.
        self.logs: dict[AccessKind, list[Any]] = {"read": [], "write": [], "add": [], "line": []}
        self.has_batches: dict[AccessKind, bool] = {}  # A log whose batches have been replaced takes no more.
        self.indexes: dict[AccessKind, Any] = {}  # Of those logs: see `access_index`.
        self.storer: Agent | None = None  # An agent that follows all the stores, or `races.SEVERAL`.
        self.reader: Agent | None = None  # Likewise for the reads.
        self.readable: tuple[Task, bool] | None = None  # The last task that was found to follow all the stores.
        self.sound: Access | None = None  # The last access, if it is a write that races with none. No index has it yet.
        self.sums: Any = None  # What the race detector keeps of atomic adds of floats.
        self.unsteady: frozenset[AddOrder] = frozenset()  # The atomic adds on whose order its bits can depend.
        self.streak: tuple[Agent | None, set[object]] = None, set()  # The last reader, and the places that it has read.
        self.writes_before_add: list[int] = []  # How long the log of writes was at each add.

    def log(self, kind: AccessKind) -> list[Access]:
        """With each batch replaced by its accesses."""
        log = self.logs[kind]
        if self.has_batches.get(kind):
            entries, self.has_batches[kind], self.sound = log.copy(), False, None
            log.clear()
            self.indexes.pop(kind, None)
            for entry in entries:
                for access in entry.each() if type(entry) is AccessBatch else [entry]:
                    self.add(access)
        return log

    def add(self, access: Access) -> bool:
        """Whether it was logged. A loop that polls would log the same accesses without end, and so a repeat is not."""
        log, agent = self.logs[access.kind], access.agent
        if len(log) >= LONG_STREAK and log[-LONG_STREAK].agent is agent and self._is_repeat(access):
            return False
        log.append(access)
        return True

    def _is_repeat(self, access: Access) -> bool:
        """What races with a repeat races with the first. Only the newest store counts, for `last_store`."""
        log, agent = self.log(access.kind), access.agent
        if len(log) < LONG_STREAK or log[-LONG_STREAK].agent is not agent:
            return False
        if access.kind != "read":
            return log[-1].place == access.place
        if self.streak[0] is not agent:
            self.streak = agent, set()
        is_known = access.place in self.streak[1]
        self.streak[1].add(access.place)
        return is_known

    def takes_batch(self, kind: AccessKind, agent: Agent) -> bool:
        log = self.logs[kind]
        return self.has_batches.get(kind, True) and (len(log) < LONG_STREAK or log[-LONG_STREAK].agent is not agent)

    def add_batch(self, kind: AccessKind, batch: AccessBatch) -> None:
        self.logs[kind].append(batch)
        self.has_batches[kind], self.sound = True, None

    def forget(self, stores: bool) -> None:
        """Drop the reads, and perhaps the `stores` too. Each holds the buffer, which holds this history."""
        for kind in self.logs if stores else ["read"]:
            self.logs[kind].clear()  # type: ignore[index]
        self.indexes, self.streak, self.sound = {}, (None, set()), None

    def last_store(self, data: Data) -> Access | None:
        """The write or the add that touched `data` last in this run."""

        def newest(log: list[Access]) -> int:
            return next((n for n in reversed(range(len(log))) if np.shares_memory(log[n].view.data, data)), -1)

        write, add = newest(self.log("write")), newest(self.logs["add"])
        if add >= 0 and self.writes_before_add[add] > write:
            return self.log("add")[add]
        return self.log("write")[write] if write >= 0 else None


class Detector(Protocol):
    """Looks for hazards. It is told of each access to a buffer that something writes, before that takes effect."""

    def read(self, access: Access, history: History) -> None: ...
    def store(self, access: Access, history: History, data: Data | None = None, undef: Data | None = None) -> None: ...


class Accessor(Protocol):
    """What a view needs of the machine."""

    agent: Agent
    loops: Loops
    on_access: Sequence[Callable[[Access], None]]  # The listeners' methods.
    rounded_sums: Mapping[Loc, DataType]

    @property
    def defer(self) -> Callable[..., None] | None: ...
    @property
    def races(self) -> Detector: ...


class Buffer:
    """One allocation.

    `undef` is None when all of it is defined, one origin when all of it is undefined, and otherwise a map of them.
    While the runtime's only record of it is of one task that writes it all, that is `producer`, and `records` is None.
    """

    __slots__ = ("copy_of", "data", "history", "manual_dep", "name", "owner", "producer", "records", "undef")

    is_window = False

    def __init__(self, name: str, data: Data, undef: int | None, writable: bool = True) -> None:
        self.name = name
        self.data = data
        self.undef: int | OriginMap | None = undef
        self.history = History(data.nbytes) if writable else None  # What nothing writes takes part in no race.
        self.producer: Task | None = None
        self.records: Records | None = None
        self.owner: Task | None = None
        self.manual_dep = False
        self.copy_of: View | None = None  # On one card of several: the part of the host's tensor that it stands for.

    def bytes_between(self, start: int, stop: int) -> list[View]:
        """One view of those bytes that it has, or no view."""
        part = self.data.reshape(-1).view(np.uint8)[max(start, 0) : max(stop, 0)]
        return [View(self, part, max(start, 0))] if part.size else []

    def cache_line(self, address: int) -> list[View]:
        """All that lies in the same cache line as this byte."""
        start = address - address % CACHE_LINE
        return self.bytes_between(start, start + CACHE_LINE)

    def define_each(self, starts: Data, data: Data) -> None:
        """The windows like `data` at each of `starts` have been stored. They share no byte."""
        if self.undef is not None:
            self.origin_map().define_each(starts, data)
            self.undef = self.undef if self.origin_map().undefined_bytes else None

    def origin_map(self) -> OriginMap:
        if not isinstance(self.undef, OriginMap):
            self.undef = OriginMap(self.data.nbytes, self.undef or 0)
        return self.undef


class View:
    """A strided window of a buffer, `start` bytes into it. `valid` is None if all of it is.

    A slice may hang over the edge of its source, as the real compiler trims it. Then `data` is smaller than `shape`,
    and `excess` is the finding for the slice, which counts only if something reaches for the part that is missing.

    `waiter` is a task that the runtime made wait for the writers of this view, and `writer` one that it has on record
    as a writer of it. What holds for a view holds for its windows.
    """

    __slots__ = ("buffer", "data", "excess", "shape", "start", "valid", "waiter", "writer")

    def __init__(
        self, buffer: Buffer, data: Data, start: int = 0, waiter: Task | None = None, writer: Task | None = None
    ) -> None:
        self.buffer = buffer
        self.data = data
        self.start = start
        self.waiter, self.writer = waiter, writer
        self.shape: Extents = data.shape
        self.valid: Extents | None = None
        self.excess: Finding | None = None

    @property
    def name(self) -> str:
        whole = self.data.size == self.buffer.data.size and not self.excess
        return f"tensor {self.buffer.name!r}" if whole else f"a view of {self.buffer.name!r}"

    def addresses(self) -> Data:
        """Where each element starts, in bytes from the start of the buffer."""
        found: Data = np.array(self.start, np.int64)
        for extent, stride in zip(self.data.shape, self.data.strides, strict=True):
            found = np.add.outer(found, np.arange(extent) * stride)
        return found

    def covers(self, address: int) -> Data:
        """For each element, whether it holds that byte."""
        starts = self.addresses()
        return (starts <= address) & (address < starts + self.data.itemsize)

    def span(self) -> tuple[int, int]:
        """From its first byte to the end of its last."""
        return self.start, self.start + reach(self.data.shape, self.data.strides) + self.data.itemsize

    def on_host(self) -> View:
        """A card of several works in a copy of a part of the host's tensor. This is the same part of that tensor."""
        outer = self.buffer.copy_of
        return View(outer.buffer, self.data, outer.start + self.start) if outer else self

    def window(self, at: Extents, extents: Extents) -> View:
        if extents == self.shape and self.valid is None and self.excess is None and not any(at):
            return self
        data = self.data
        if len(at) == 2:  # The commonest ranks are spelt out, for speed.
            (row, column), (rows, columns), (height, width) = at, extents, data.shape
            if 0 <= row <= row + rows <= height and 0 <= column <= column + columns <= width:
                down, across = data.strides
                part = data[row : row + rows] if columns == width else data[row : row + rows, column : column + columns]
                return View(self.buffer, part, self.start + row * down + column * across, self.waiter, self.writer)
        elif len(at) == 1 and 0 <= at[0] <= at[0] + extents[0] <= len(data):
            part = data[at[0] : at[0] + extents[0]]
            return View(self.buffer, part, self.start + at[0] * data.strides[0], self.waiter, self.writer)
        start, where = self.start, []
        for offset, extent, limit, stride in zip(at, extents, data.shape, data.strides, strict=True):
            if not 0 <= offset <= offset + extent <= limit:
                self._check(at, extents, data.shape)
            start += offset * stride
            where.append(slice(offset, offset + extent))
        return View(self.buffer, data[tuple(where)], start, self.waiter, self.writer)

    def _check(self, at: Extents, extents: Extents, shape: Extents) -> None:
        try:
            check_box(self.name, at, extents, shape)
        except Fault as fault:
            fault.cause = self.excess
            raise

    def cut(self, at: Extents, wanted: Extents, clamp: bool) -> Extents:
        """How much of a window is valid. Unless it may be clamped, it must lie inside this view."""
        if 0 in wanted:
            return wanted
        if not clamp or min(at) < 0:
            self._check(at, wanted, self.shape)
        limits = self.valid or self.shape
        return tuple(max(0, min(w, limit - offset)) for w, limit, offset in zip(wanted, limits, at, strict=True))

    def overhang(self, at: Extents, extents: Extents, valid: Extents, loc: Loc) -> View:
        """A window that may run past this view's end, with its `valid` region."""
        limits = self.data.shape
        if min(*at, *extents) < 0:
            self._check(at, extents, limits)
        inside = tuple(map(min, at, limits))
        held = tuple(min(extent, limit - offset) for extent, limit, offset in zip(extents, limits, inside, strict=True))
        part = self.window(inside, held)
        view = View(self.buffer, part.data, part.start, self.waiter, self.writer)
        view.shape, view.valid = extents, None if valid == extents else valid
        if held != extents:
            message = f"the slice {show_box(at, extents)} lies outside {self.name}, of shape {list(limits)}"
            view.excess = self.excess or loc.finding(
                "out-of-bounds.slice",
                message,
                values={"offsets": list(at), "extents": list(extents), "shape": list(limits)},
            )
        return view

    def with_axes(self, axes: Sequence[int]) -> View:
        """The same elements with the axes in this order. An axis of 1 may be left out."""
        dropped = [axis for axis in range(len(self.shape)) if axis not in axes]
        data = self.data.transpose([*dropped, *axes])
        if 0 in data.shape[: len(dropped)]:  # An index past the end leaves nothing.
            data = np.empty((0,) * len(axes), data.dtype)
        view = View(self.buffer, data[(0,) * (data.ndim - len(axes))], self.start)
        view.excess = self.excess
        view.shape = tuple(self.shape[axis] for axis in axes)
        view.valid = self.valid and tuple(self.valid[axis] for axis in axes)
        return view

    def reinterpreted(self, shape: Extents, dtype: np.dtype[Any]) -> View:
        self._check((0,) * len(self.shape), self.shape, self.data.shape)
        if min(shape) < 0 or math.prod(shape) * dtype.itemsize != self.data.nbytes:
            raise Fault(
                "out-of-bounds.reshape", f"{self.name}, of shape {list(self.shape)}, cannot be seen as {list(shape)}"
            )
        if not self.data.flags.c_contiguous:
            raise Fault(
                "syntax.reshape-not-contiguous", f"{self.name} is not contiguous, so it cannot be given another shape"
            )
        return View(self.buffer, self.data.reshape(-1).view(dtype).reshape(shape), self.start)

    def origins(self) -> Data | None:
        """The origin of each element, or None if all are defined. The array is not to be written."""
        undef, data = self.buffer.undef, self.data
        if not (undef and data.size):
            return None
        return (
            repeated(np.array([undef], np.int32), data.shape) if isinstance(undef, int) else undef.get(self.start, data)
        )

    def is_unwatched(self, machine: Accessor) -> bool:
        """Whether `data` may be read directly: nothing writes it, so it is defined, and no listener is to be told."""
        return self.buffer.history is None and not machine.on_access

    def read(self, machine: Accessor, site: Where) -> TileValue:
        buffer, data = self.buffer, self.data
        if buffer.history is not None or machine.on_access:
            access = Access("read", self, machine.agent, site, machine.loops)
            for listener in machine.on_access:
                listener(access)
            if buffer.history is not None:
                machine.races.read(access, buffer.history)
                data = data.copy()
        undef = None if buffer.undef is None else self.origins()
        return data if undef is None else Partial(data, data.shape, undef)

    def write(self, machine: Accessor, site: Where, data: Data, undef: Data | None, store_id: int) -> None:
        """Store `data`. Undefined elements get the id of this store, so that a report can name it."""
        if machine.defer:
            return machine.defer(View.write, self, site, data, undef, store_id)
        self.log_store("write", machine, site, data, undef)
        self.data[...] = data
        if undef is not None or self.buffer.undef is not None:
            self._mark(undef, store_id)

    def add(self, machine: Accessor, site: Where, data: Data, undef: Data | None, store_id: int) -> None:
        if machine.defer:
            return machine.defer(View.add, self, site, data, undef, store_id)
        self.log_store("add", machine, site, data, undef)
        if dtype := machine.rounded_sums.get(site.loc):  # In a wide run, as the add before this one would have.
            self.data[...] = self.data.astype(NUMPY[dtype])
        before = self.origins()
        undef = before if undef is None else undef if before is None else np.maximum(before, undef)
        self.data[...] = self.data + data.astype(self.data.dtype)
        self._mark(undef, store_id)

    def log_store(self, kind: AccessKind, machine: Accessor, site: Where, data: Data, undef: Data | None) -> None:
        agent, history = machine.agent, self.buffer.history
        assert history
        access = Access(kind, self, agent, site, machine.loops, self.writer is agent.task)
        for listener in machine.on_access:
            listener(access)
        machine.races.store(access, history, data, undef)

    def _mark(self, undef: Data | None, store_id: int) -> None:
        """Note which of the elements that were just stored are undefined."""
        buffer, window = self.buffer, self.data
        if undef is not None and np.count_nonzero(unbroadcast(undef)):
            undef = by_rows(undef)
            stored = np.where(undef, undef & SOURCE_MASK | store_id << ORIGIN_BITS, 0)
            buffer.origin_map().set(self.start, window, stored)
        elif buffer.undef is not None and window.size:
            if window.nbytes < buffer.data.nbytes:
                origins = buffer.undef if type(buffer.undef) is OriginMap else buffer.origin_map()
                if origins.last_defined is not window:
                    origins.define(self.start, window)
                if origins.undefined_bytes:
                    return
            buffer.undef = None
