"""What a batch does to the card, held back until the whole batch has run.

The iterations of a batch run in lockstep on the memory that they found, and change nothing. Their stores, their reads
and their tasks are only noted. `commit` then hands those to the machine iteration by iteration, in the order of the
program, so that races, rings and atomic adds see what they would have seen without the batch. If an iteration has read
what an earlier one stores, or anything else happens that a batch cannot do, the notes are dropped instead.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, count
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from harness.card.batch import Indices, Padded, Varying, Windows, column, windows
from harness.card.cells import Cells, are_disjoint
from harness.card.graph import Agent, Loops, Task
from harness.card.machine import Machine, Submission
from harness.card.memory import Access, AccessBatch, AccessKind, Buffer, History, View, Where
from harness.card.partials import Partials
from harness.card.races import NoRaces, Races
from harness.card.rings import heap_bytes
from harness.card.threads import Threads
from harness.card.values import Data, Extents, TileValue, embed
from harness.ir.nodes import Loc

_MOST_NOTES, _MOST_HELD_BYTES = 1 << 17, 128 << 20  # Of one batch.
_WORTH_A_THREAD, _PART_BYTES = 4 << 20, 1 << 20  # Bytes of all the stores, and of those that a thread makes at a time.
_LARGEST_PRIVATE = 1 << 20  # In bytes. No larger tensor is loaded whole.


class Unbatchable(Exception):
    """The iterations must run one by one."""


class Group:
    """The iterations of a batch that have taken the same way through the program, by their numbers in the batch."""

    def __init__(self, items: list[int]) -> None:
        self.items, self.size = items, len(items)

    def is_within(self, other: Group) -> bool:
        return self is other or set(other.items).issuperset(self.items)


@dataclass(eq=False)
class LoopStack:
    """`graph.Loops` for a group."""

    outer: LoopStack | Loops
    name: str
    index: int | Varying
    group: Group

    @cached_property
    def by_item(self) -> dict[int, Loops]:
        indices = zip(self.group.items, column(self.index, self.group.size), strict=True)
        return {item: (_loops_of(self.outer, item), self.name, index) for item, index in indices}


def _loops_of(loops: LoopStack | Loops, item: int) -> Loops:
    return loops.by_item[item] if isinstance(loops, LoopStack) else loops


@dataclass(eq=False)
class PendingTask:
    """One launch, for each iteration of a group."""

    group: Group
    after: set[PendingTask]
    tasks: dict[int, Task]  # By iteration, once they are submitted.
    is_logged: bool = False  # Whether it makes an access that a finding could name.


@dataclass(frozen=True)
class PendingArray:
    """An array of task ids that a loop carries. Its iterations may set elements, and do nothing else with it."""

    before: tuple[Any, ...]
    key: object
    updates: tuple[tuple[Group, int | Varying, PendingTask], ...] = ()


class PrivateTensor:
    """A tensor that each iteration allocates for itself, and that its tasks only load and store whole.

    It needs no memory, as it is the tile that was stored last. Nor does it need a history: each access must directly
    follow the one before, so that nothing can race.
    """

    __slots__ = ("dtype", "group", "last", "owner", "producer", "shape", "tile")

    valid = excess = None

    def __init__(self, shape: Extents, dtype: np.dtype[Any], origin: int, group: Group) -> None:
        if not 0 < min(shape) <= math.prod(shape) * dtype.itemsize <= _LARGEST_PRIVATE:
            raise Unbatchable
        self.shape, self.dtype = shape, dtype
        self.owner: PendingTask | None = None
        self.producer: PendingTask | None = None  # The writer that the runtime has on record.
        self.last: PendingTask | None = None  # The task of the last access.
        self.group = group  # The iterations that made the last store.
        self.tile: Any = _undefined(shape, dtype, origin)  # What they stored.

    def window(self, at: Extents, extents: Extents) -> PrivateTensor:
        if extents != self.shape or any(at):
            raise Unbatchable
        return self


@lru_cache(maxsize=64)
def _undefined(shape: Extents, dtype: np.dtype[Any], origin: int) -> TileValue:
    return embed(np.zeros(shape, dtype), origin, shape, origin)


class _HeldAccess(NamedTuple):
    """One for each of `items`."""

    number: int  # Its place among all the notes.
    items: Sequence[int]
    site: Where
    loops: LoopStack | Loops
    view: View | Windows

    def windows(self) -> Iterator[tuple[int, View]]:
        return zip(self.items, column(self.view, len(self.items)), strict=True)

    @property
    def source(self) -> View:
        return self.view.view if isinstance(self.view, Windows) else self.view


@dataclass(slots=True)
class _HeldStore:
    access: _HeldAccess
    store: Callable[..., None]  # `View.write` or `View.add`.
    tiles: Data | list[Data]  # One for each iteration. Only those of a list may still lie in a buffer.
    undef: Data | None
    store_id: int


class Speculation:
    """Stands in for the machine while a batch runs. An op that needs more of it raises `AttributeError`.

    No note may refer to this object. The collector is off during a run, so a cycle would keep every tile of the batch.
    """

    on_access = ()

    def __init__(self, machine: Machine, agents: Sequence[Agent], loops: Loops) -> None:
        self._machine, self.agents, self.agent = machine, agents, agents[0]
        self.lane, self.blocks, self.threads = machine.lane, machine.blocks, machine.threads
        self.group = Group(list(range(len(agents))))
        self.items: Sequence[int] = self.group.items  # The iterations that the running op stands for.
        self.loops: LoopStack | Loops = loops
        self.task: PendingTask | None = None  # In a batch of an orchestrator, the task that is running.
        self.spent = self.saved = 0.0  # Estimates of its time so far, and of what one by one would have taken.
        self._checks = type(machine.detector) is not NoRaces
        self._numbers, self._held_bytes, self._held_stores, self._tasks = count(), 0, 0, 0
        self._notes: list[list[tuple[Any, ...]]] = [[] for _ in agents]  # For each iteration: a number, and a call.
        self._reads: dict[Buffer, list[_HeldAccess]] = defaultdict(list)
        self._stores: dict[Buffer, list[_HeldStore]] = defaultdict(list)
        self._later: dict[object, Any] = {}  # What has yet to compute some tiles of those stores.
        self._hands_on = False  # Whether a task has accessed a private tensor.
        self._added: set[Buffer] = set()  # Those of the stores that have an atomic add.

    def _note(self, call: Callable[..., None], *arguments: Any) -> None:
        """`call` is to be given the machine, an iteration, and `arguments`."""
        note = next(self._numbers), call, arguments
        for item in self.items:
            self._notes[item].append(note)
        if len(self._notes[item]) * len(self._notes) > _MOST_NOTES:
            raise Unbatchable

    def _log_task(self) -> None:
        if self.task:
            self.task.is_logged = True

    # What ops and views call.

    @property
    def races(self) -> Speculation:
        return self

    def read(self, access: Access, history: History) -> None:
        if access.view.data.size:
            self._note_read(access.site, access.view, access.view.buffer)

    def _note_read(self, site: Where, view: View | Windows, buffer: Buffer) -> None:
        number = next(self._numbers)
        if buffer in self._stores or number > _MOST_NOTES:
            raise Unbatchable
        self._log_task()
        self._reads[buffer].append(_HeldAccess(number, self.items, site, self.loops, view))

    def defer(self, store: Callable[..., None], view: View, site: Where, data: Data, *others: Any) -> None:
        """`store` is `View.write` or `View.add`, which takes the further arguments."""
        self._note_store(view, view.buffer, site, store, [data], *others)

    def _note_store(self, view: View | Windows, buffer: Buffer, site: Where, *details: Any) -> None:
        held = _HeldStore(_HeldAccess(next(self._numbers), self.items, site, self.loops, view), *details)
        self._held_bytes += held.tiles[0].nbytes * len(held.tiles)
        self._held_stores += len(held.tiles)
        if buffer.is_window or self._held_bytes > _MOST_HELD_BYTES or self._held_stores > _MOST_NOTES:
            raise Unbatchable
        self._log_task()
        if held.store is View.add:
            self._added.add(buffer)
        self._stores[buffer].append(held)

    def write_through_cache(self, view: View, site: Where) -> None:
        self._note(_write_through_cache, self.loops, view, site)

    def load(self, site: Where, view: Any, at: Any, shape: Extents) -> Any:
        """The batched form of reading a whole, defined window."""
        if type(view) is PrivateTensor:
            return self.contents(view) if view.shape == shape and at == (0,) * len(shape) else NotImplemented
        if (found := windows(view, at, shape)) is NotImplemented or not found.are_defined():
            return NotImplemented
        if found.view.buffer.history is not None:
            self._note_read(site, found, found.view.buffer)
        return found.tiles()

    def store(self, tile: Any, at: Any, view: Any, site: Where, store: Callable[..., None], store_id: int) -> Any:
        """The batched form of storing defined tiles, or their valid regions. `store` is `View.write` or `View.add`."""
        if type(view) is PrivateTensor:
            return self._store_privately(tile, at, view) if store is View.write else NotImplemented
        if type(at) is not Indices:
            return NotImplemented
        tile = tile.corners if type(tile) is Padded and tile.undef is None else tile
        tile = tile.defined_corners() if type(tile) is Partials else tile
        is_stacked = isinstance(tile, Varying) and tile.is_stacked
        tiles: Any = tile.to_store(self._later) if is_stacked else list(column(tile, self.group.size))
        if type(tiles) is list and set(map(type, tiles)) != {np.ndarray}:
            return NotImplemented
        if (missing := len(at.parts) - tiles[0].ndim) and type(tiles) is list:
            return NotImplemented
        if missing:  # Axes of 1 are added or left out.
            tiles = tiles.reshape(-1, *[1] * missing, *tiles.shape[1 + max(-missing, 0) :])
        if (found := windows(view, at, tiles[0].shape)) is NotImplemented:
            return NotImplemented
        return self._note_store(found, found.view.buffer, site, store, tiles, None, store_id)

    def _store_privately(self, tile: Any, at: Any, view: PrivateTensor) -> None:
        if type(tile) is np.ndarray or (isinstance(tile, Varying) and tile.array is not None):
            data = np.asarray(getattr(tile, "array", tile), view.dtype, "C")
            if at == (0,) * len(view.shape) and data.shape[isinstance(tile, Varying) :] == view.shape:
                self._follow(view)
                view.group, view.tile = self.group, Varying(data) if isinstance(tile, Varying) else data
                return
        raise Unbatchable

    def contents(self, tensor: PrivateTensor) -> Any:
        self._follow(tensor)
        if tensor.group is self.group:
            return tensor.tile
        if not self.group.is_within(tensor.group):
            raise Unbatchable
        if not isinstance(tensor.tile, Varying) or tensor.group.size == self.group.size:
            return tensor.tile
        return tensor.tile.take(np.searchsorted(tensor.group.items, self.group.items))

    def as_views(self, tensor: PrivateTensor) -> Any:
        """For an op that reads a private tensor and has no batched form."""
        tiles = list(column(self.contents(tensor), self.group.size))
        if type(tiles[0]) is not np.ndarray:
            raise Unbatchable
        return Varying([View(Buffer("", tile, None, writable=False), tile) for tile in tiles])

    def _follow(self, tensor: PrivateTensor) -> None:
        task, last = self.task, tensor.last
        if task is None or not (last is None or last is task or last in task.after):
            raise Unbatchable
        tensor.last, self._hands_on = task, True

    # What an orchestrator does.

    def open_scope(self, depth: int) -> None:
        if self._checks:
            self._note(lambda machine, _: machine.rings.open_scope(depth))

    def admit(self, loc: Loc, depth: int, tensors: list[PrivateTensor]) -> None:
        """The task that allocates `tensors`. The list may still grow."""

        def admit(machine: Machine, _: int) -> None:
            entries, place = machine.admit(loc, depth)
            entries[place] += size()

        size = _heap_bytes(tensors)
        self._tasks += self.group.size
        if self._checks:
            self._note(admit)

    def submit(
        self, submission: Submission, deps: list[Any], held: list[list[Any]], outputs: list[PrivateTensor]
    ) -> PendingTask:
        """As `Machine.submit`, whose four lists of tensors are `held`. The task allocates `outputs`."""
        private = [[each for each in tensors if type(each) is PrivateTensor] for tensors in held]
        deps = [each for dep in deps for each in (dep if type(dep) is tuple else [dep])]
        deps += [each.owner for each in private[0] + private[3]] + [each.producer for each in private[0]]
        after = {each for each in deps if type(each) is PendingTask}
        if not {Task, PendingTask, type(None)}.issuperset(map(type, deps)) or not all(
            self.group.is_within(each.group) for each in after
        ):
            raise Unbatchable
        task, records = PendingTask(self.group, after, {}), 0
        for tensor in private[1] + private[2]:
            if tensor.producer and tensor in private[2]:  # The runtime would keep two records.
                raise Unbatchable
            records, tensor.producer = records + (tensor.producer is None), task
        for tensor in outputs:
            tensor.owner = task
        self._tasks += self.group.size
        if self._checks:
            earlier = [each for each in deps if type(each) is Task]
            shared = [[each for each in tensors if _is_tracked(each)] for tensors in held]
            by_item = dict(zip(self.items, _rows(shared, self.group.size), strict=True)) if any(shared) else {}
            self._note(_submit, task, submission, earlier, by_item, self.loops, records, _heap_bytes(outputs)())
        return task

    def set_element(self, array: Any, index: Any, task: Any) -> Any:
        """The batched form of updating an array."""
        low, high = index.bounds() if isinstance(index, Varying) else (index, index)
        if type(array) is not PendingArray:
            return NotImplemented
        if type(task) is not PendingTask or not (0 <= low <= high < len(array.before) and self.group is task.group):
            raise Unbatchable
        return PendingArray(array.before, array.key, (*array.updates, (self.group, index, task)))

    def hand_back(self, array: PendingArray, variables: dict[str, Any], name: str) -> None:
        """Once its tasks are submitted, each iteration sets its elements of this variable."""
        elements = list(array.before)
        places = [(dict(zip(x.items, column(index, x.size), strict=True)), task) for x, index, task in array.updates]

        def update(machine: Machine, item: int) -> None:
            for place, task in places:
                if item in place:
                    elements[place[item]] = task.tasks.get(item, machine.agent.task)
            variables[name] = tuple(elements) if item == last else variables[name]

        last = self.items[-1]
        self._note(update)

    # Handing it all to the machine.

    def check(self) -> None:
        """Raises if the batch may have given other results than its iterations give one by one."""
        self._machine.expect_tasks(self._tasks)
        # A private tensor has no history, so it could not pass on that its bits depend on the order of atomic adds.
        is_unsteady = any(each in self._added or (each.history and each.history.unsteady) for each in self._reads)
        if self._hands_on and is_unsteady:
            raise Unbatchable
        for each in self._later.values():
            each.compute(self.threads)
        for buffer in self._reads.keys() & self._stores.keys():
            self._copy_out_of(buffer)
            reads = [(item, False, view) for read in self._reads[buffer] for item, view in read.windows()]
            stores = [(item, True, view) for each in self._stores[buffer] for item, view in each.access.windows()]
            stored = Cells(buffer.data.nbytes)
            for _, is_store, view in sorted(reads + stores, key=itemgetter(0)):
                if view.data.size and is_store:
                    stored.under(view.start, view.data).fill(1)
                elif view.data.size and stored.under(view.start, view.data).any():
                    raise Unbatchable

    def _copy_out_of(self, buffer: Buffer) -> None:
        """A tile that is to be stored may still lie where it was loaded, which an earlier store is about to change."""
        for held in chain.from_iterable(self._stores.values()):
            if isinstance(held.tiles, list):
                held.tiles = [each.copy() if np.may_share_memory(each, buffer.data) else each for each in held.tiles]

    def commit(self) -> None:
        machine, outside = self._machine, self._machine.loops
        apart = {buffer: stores for buffer, stores in self._stores.items() if self._are_apart(buffer, stores)}
        notes = [self._stores_in_turn(*each, each[0] in apart) for each in self._stores.items()]
        notes += [self._reads_in_turn(*each) for each in self._reads.items() if self._checks]
        for item, *note in chain.from_iterable(notes):
            self._notes[item].append(tuple(note))
        for item, own in enumerate(self._notes):
            machine.agent = self.agents[item]
            for _, call, arguments in sorted(own, key=itemgetter(0)) if notes else own:
                call(machine, item, *arguments)
        machine.loops = outside
        self._store_together(apart)

    def _are_apart(self, buffer: Buffer, stores: list[_HeldStore]) -> bool:
        """Whether their order cannot matter to what the buffer holds."""
        if buffer in self._reads or buffer in self._added:
            return False
        accesses = [each.access for each in stores]
        return all(isinstance(each.view, Windows) for each in accesses) and are_disjoint(_layouts(accesses))

    def _store_together(self, stores: dict[Buffer, list[_HeldStore]]) -> None:
        """Most of the time goes into the first touch of each page, which the run's threads share."""
        parts: list[Callable[[], None]] = []
        for held in chain.from_iterable(stores.values()):
            assert isinstance(held.access.view, Windows)
            where, step = held.access.view.source, max(1, _PART_BYTES // held.tiles[0].nbytes)
            parts += [partial(where.scatter, held.tiles, slice(n, n + step)) for n in range(0, len(held.tiles), step)]
        threads = self.threads if self._held_bytes > _WORTH_A_THREAD else Threads(1)
        threads.map(lambda number: parts[number](), len(parts))
        for buffer, each in stores.items():
            for layout in _layouts([held.access for held in each]) if buffer.undef is not None else ():
                buffer.define_each(*layout)

    def _reads_in_turn(self, buffer: Buffer, reads: list[_HeldAccess]) -> list[_Note]:
        """Logs the reads as one entry if it can, and gives what is left to do."""
        history = buffer.history
        assert history
        if self._tasks or buffer in self._stores or not self._log_together("read", history, reads):
            return [(item, read.number, _read, (read, view)) for read in reads for item, view in read.windows()]
        first = min((read.items[0], read.number) for read in reads)
        return [(*first, _depend_on_order, (history,))] if history.unsteady else []

    def _stores_in_turn(self, buffer: Buffer, stores: list[_HeldStore], apart: bool) -> list[_Note]:
        """Logs the stores as one entry if it can, and gives what is left to do. Those that are `apart` come later."""
        history, accesses = buffer.history, [each.access for each in stores]
        assert history
        if apart and not (self._checks and (self._tasks or not self._log_together("write", history, accesses))):
            return [(*max((each.items[-1], each.number) for each in accesses), _pass_on_order, (history,))]
        each = ((held, *pair) for held in stores for pair in zip(held.access.windows(), held.tiles, strict=True))
        is_first = type(self._machine.detector) is Races and not any(history.logs.values())
        call = _store if not apart else _log_first_store if is_first else _log_store
        return [(item, held.access.number, call, (held, view, tile)) for held, (item, view), tile in each]

    def _log_together(self, kind: AccessKind, history: History, accesses: list[_HeldAccess]) -> bool:
        first, task = self.agents[0], self.agents[0].task
        agent = first if first is self.agents[-1] else Agent(task, -1 - first.block, first.core)
        on_record = kind == "write" and all(each.source.writer is task for each in accesses)
        batch = AccessBatch(agent, _layouts(accesses), on_record, partial(_accesses, kind, accesses, self.agents))
        waited = all(each.source.waiter is task for each in accesses)
        return self._machine.detector.log_batch(kind, batch, history, waited)


_Note = tuple[int, int, Callable[..., None], tuple[Any, ...]]  # An iteration, a number, a call and its arguments.


def _layouts(accesses: list[_HeldAccess]) -> list[tuple[Data, Data]]:
    """For each layout of a window: where those start, and one of them."""
    found: dict[object, tuple[list[Any], Data]] = {}
    for each in accesses:
        _, starts, data = each.view.source if isinstance(each.view, Windows) else (0, [each.view.start], each.view.data)
        found.setdefault((data.shape, data.strides, data.itemsize), ([], data))[0].append(starts)
    return [(np.concatenate(starts), data) for starts, data in found.values()]


def _read(machine: Machine, item: int, read: _HeldAccess, view: View) -> None:
    assert view.buffer.history
    machine.races.read(Access("read", view, machine.agent, read.site, _loops_of(read.loops, item)), view.buffer.history)


def _depend_on_order(machine: Machine, _: int, history: History) -> None:
    machine.detector.depends_on_order(machine.agent.task, history)


def _pass_on_order(machine: Machine, _: int, history: History) -> None:
    machine.detector.pass_on_order(machine.agent.task, history)


def _store(machine: Machine, item: int, held: _HeldStore, view: View, tile: Data) -> None:
    machine.loops = _loops_of(held.access.loops, item)
    held.store(view, machine, held.access.site, tile, held.undef, held.store_id)


def _log_store(machine: Machine, item: int, held: _HeldStore, view: View, tile: Data) -> None:
    machine.loops = _loops_of(held.access.loops, item)
    view.log_store("write", machine, held.access.site, tile, None)


def _log_first_store(machine: Machine, item: int, held: _HeldStore, view: View, tile: Data) -> None:
    """The buffer had no accesses before the batch, whose stores share no byte. So this one cannot race."""
    agent, history = machine.agent, view.buffer.history
    assert history
    access = Access(
        "write", view, agent, held.access.site, _loops_of(held.access.loops, item), view.writer is agent.task
    )
    machine.detector.store_apart(access, history)


def _write_through_cache(machine: Machine, item: int, loops: Any, view: View, site: Where) -> None:
    machine.loops = _loops_of(loops, item)
    machine.write_through_cache(view, site)


def _submit(
    machine: Machine,
    item: int,
    pending: PendingTask,
    submission: Submission,
    earlier: list[Task],
    shared: dict[int, Any],
    loops: Any,
    records: int,
    size: int,
) -> None:
    after = set(earlier)
    for each in pending.after:
        after.add(each.tasks[item])
    task = machine.submit(submission, after, *shared[item]) if shared else machine.enqueue(submission, after)
    pending.tasks[item] = task
    if pending.is_logged:
        task.loops = _loops_of(loops, item)
    machine.graph.records += records
    entries, place = machine.slot
    entries[place] += size


def _heap_bytes(tensors: list[PrivateTensor]) -> Callable[[], int]:
    return lambda: sum(heap_bytes(math.prod(each.shape) * each.dtype.itemsize) for each in tensors)


def _rows(lists: list[list[Any]], size: int) -> Iterator[Any]:
    """For each iteration, its own values in these lists."""
    columns = [
        zip(*(column(each, size) for each in values), strict=True) if values else [()] * size for values in lists
    ]
    return zip(*columns, strict=True)


def _is_tracked(tensor: Any) -> bool:
    """Whether a shared tensor can give its task an edge. One that nothing writes cannot."""
    views = [tensor.view] if type(tensor) is Windows else column(tensor, 1)
    return type(tensor) is not PrivateTensor and any(view.buffer.history is not None for view in views)


def _accesses(kind: AccessKind, accesses: list[_HeldAccess], agents: Sequence[Agent]) -> list[Access]:
    each = [(item, held, view) for held in accesses for item, view in held.windows()]
    each.sort(key=itemgetter(0))
    is_write, task = kind == "write", agents[0].task
    return [
        Access(kind, view, agents[item], held.site, _loops_of(held.loops, item), is_write and view.writer is task)
        for item, held, view in each
    ]
