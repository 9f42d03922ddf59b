"""What has touched a buffer, and which of those accesses a new one overlaps without following them.

An access is only appended to a log. The log of each kind gets an index when it is first asked about, which answers in
two steps. `_Settled` knows how much of the log is wholly before the task that asks: usually all of it. For the rest,
`_Map` has the newest access to each cell of the buffer, so a window of any shape is looked up at the cost of its size.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from harness.card.cells import Cells
from harness.card.graph import Agent, Graph, Task
from harness.card.values import Data
from harness.ir.nodes import Loc

READ, WRITE, ADD, LINE = range(4)  # The kinds of access. LINE is a cache line that a scalar write sends back.

_GLANCE = 24  # The effort that is worth a question whose answer could only save time.
_MANY = 16
_SMALL = 64  # So few cells are quicker to go through as a list.


class Where(Protocol):
    @property
    def loc(self) -> Loc: ...


# Who, at which line, how many bytes into the buffer, which elements, and whether the runtime has it on record as their
# writer. There is one for every load and store, so it is a plain tuple.
Access = tuple[Agent, Where, int, Data, bool]

# Stands for agents of which none follows all the others. It is no task's predecessor.
SEVERAL = Agent(Task(0, set(), None))


class History:
    """The accesses to one buffer. `storer` and `reader` follow all the stores and all the reads, or are `SEVERAL`."""

    __slots__ = ("_indexes", "logs", "readable", "reader", "size", "sound", "storer", "writes_before_add")

    def __init__(self, size: int) -> None:
        self.size = size
        self.logs: tuple[list[Access], ...] = [], [], [], []
        self.storer: Agent | None = None
        self.reader: Agent | None = None
        self.readable: tuple[Task, bool] | None = None  # The last question to which `follows_all` said yes for stores.
        self.sound: Access | None = None  # The last access, if it is a write that races with none. No index has it yet.
        self.writes_before_add: list[int] = []  # How long the log of writes was at each add.
        self._indexes: dict[int, tuple[_Settled, _Map]] | None = None

    def _index(self, kind: int) -> tuple[_Settled, _Map]:
        if self._indexes is None:
            self._indexes = {}
        index = self._indexes.get(kind)
        if index is None:
            index = self._indexes[kind] = _Settled(self.logs[kind]), _Map(self.logs[kind], self.size)
        return index

    def follows_all(self, kind: int, graph: Graph, task: Task, waited: bool) -> bool:
        """Whether it is quickly seen that `task` follows every access of this kind that it could overlap."""
        log = self.logs[kind]
        if not log:
            return True
        return log[-1][0].task is not task and self._index(kind)[0].count(graph, task, waited) == len(log)

    def unordered(
        self, kind: int, graph: Graph, agent: Agent, start: int, data: Data, waited: bool
    ) -> Iterable[Access]:
        """The accesses of this kind that share a byte with `data` and are not before `agent`.

        One is left out only if it is before another that is given. `waited`: the runtime made the agent's task wait
        for the writers on record of `data`.
        """
        log, (settled, cells) = self.logs[kind], self._index(kind)
        floor = settled.count(graph, agent.task, waited)
        if floor == len(log) or settled.rest_is_by(agent, floor):
            return ()
        newest = cells.newest(graph, agent, start, data, floor)
        return self._walk(kind, graph, agent, data, waited, floor, newest) if newest else ()

    def _walk(
        self, kind: int, graph: Graph, agent: Agent, data: Data, waited: bool, floor: int, pending: list[int]
    ) -> Iterator[Access]:
        """From the newest accesses to `data` down through those that they cover up."""
        log, (settled, cells) = self.logs[kind], self._index(kind)
        seen, searched = set(pending), False
        while pending:
            if len(seen) > _MANY and not searched:  # Now a full search of the graph may pay for itself.
                floor, searched = settled.count(graph, agent.task, waited, search=True), True
                pending = [number for number in pending if number >= floor]
                continue
            number = pending.pop()
            if not graph.ordered(log[number][0], agent):
                yield log[number]
            for below in cells.beneath.get(number, ()):
                if below >= floor and below not in seen and np.shares_memory(log[below][3], data):
                    seen.add(below)
                    pending.append(below)

    def last_store(self, data: Data) -> Access | None:
        """The write or the add that touched `data` last in this run."""

        def newest(log: list[Access]) -> int:
            return next((n for n in reversed(range(len(log))) if np.shares_memory(log[n][3], data)), -1)

        write, add = newest(self.logs[WRITE]), newest(self.logs[ADD])
        if add >= 0 and self.writes_before_add[add] > write:
            return self.logs[ADD][add]
        return self.logs[WRITE][write] if write >= 0 else None


@dataclass(slots=True)
class _Run:
    """Neighbours in a log that are all by one task. `agent` is None if they are not all by one agent."""

    task: Task
    start: int
    agent: Agent | None


class _Settled:
    """A mark in a log. Each access before it is by one of the `_witnesses`, or by a task that precedes one."""

    def __init__(self, log: list[Access]) -> None:
        self._log, self._scanned = log, 0
        self._witnesses: list[Task] = []
        self._runs: deque[_Run] = deque()  # What comes after the mark.
        self._on_record_from = 0  # From here on all are on record, and by tasks in the order of their submission.
        self._asker: Task | None = None
        self._answer = 0

    def count(self, graph: Graph, task: Task, waited: bool, search: bool = False) -> int:
        """How many accesses at the start of the log cannot race with `task`."""
        if self._scanned < len(self._log):
            self._scan()
        count = 0
        if not (waited and self._on_record_from == 0):
            if search or self._asker is not task:
                self._asker, self._answer = task, self._advance(graph, task, search)
            count = self._answer
        if waited and self._on_record_from <= count:
            # Where the runtime's record overlaps what the task waited for, it made an edge.
            newest = self._log[-1][0].task
            if newest.id < task.id:
                return len(self._log)
            if newest is task and self._runs:
                return self._runs[-1].start
        return count

    def rest_is_by(self, agent: Agent, start: int) -> bool:
        return bool(self._runs) and self._runs[-1].agent is agent and self._runs[-1].start == start

    def _scan(self) -> None:
        log, runs = self._log, self._runs
        for number in range(self._scanned, len(log)):
            agent, _, _, _, on_record = log[number]
            if not runs or runs[-1].task is not agent.task:
                runs.append(_Run(agent.task, number, agent))
                if number and log[number - 1][0].task.id >= agent.task.id:
                    self._on_record_from = number
            elif runs[-1].agent is not agent:
                runs[-1].agent = None
            if not on_record:
                self._on_record_from = number + 1
        self._scanned = len(log)

    def _advance(self, graph: Graph, task: Task, search: bool) -> int:
        effort = sys.maxsize if search else _GLANCE
        witnesses, runs = self._witnesses, self._runs
        for witness in reversed(witnesses):
            if not graph.precedes(witness, task, effort):
                return 0
        while runs and graph.precedes(runs[0].task, task, effort):
            passed = runs.popleft().task
            if witnesses and (witnesses[-1] in passed.after or witnesses[-1].chain == passed.chain):
                passed = max(passed, witnesses.pop(), key=lambda each: each.id)
            witnesses.append(passed)
        if len(witnesses) > 4:
            self._witnesses = graph.fewer(witnesses, task)
        return runs[0].start if runs else self._scanned


class _Map:
    """For each cell of a buffer, 1 + the number of the newest access to it. `beneath` has what each one covered up."""

    def __init__(self, log: list[Access], size: int) -> None:
        self._log, self._drawn = log, 0
        self._cells = Cells(size)
        self._asked: tuple[Data, Data, list[int]] | None = None  # The last window, its cells and their accesses.
        self._streak = 0  # From here on all are by one agent, and have nothing beneath them.
        self.beneath: dict[int, list[int]] = {}

    def newest(self, graph: Graph, agent: Agent, start: int, data: Data, floor: int) -> list[int]:
        """The accesses from `floor` on that are the newest of some byte of `data`, less the latest of `agent`."""
        while self._drawn < len(self._log):
            self._draw(graph, self._drawn)
            self._drawn += 1
        cells = self._cells.under(start, data)
        ceiling = self._streak if self._log[-1][0] is agent else self._drawn
        touched = np.count_nonzero(cells)
        if touched > _SMALL:
            self._asked = None
            return _distinct(cells, floor, ceiling)
        found = _distinct(cells, 0, self._drawn) if touched else []
        self._asked = data, cells, found
        return [number for number in found if floor <= number < ceiling] if found else []

    def _draw(self, graph: Graph, number: int) -> None:
        """An access that is before this one is forgotten here: whatever races with it races with this one too."""
        log = self._log
        agent, _, start, data, _ = log[number]
        if self._asked and self._asked[0] is data:
            _, cells, covered = self._asked
        else:
            cells = self._cells.under(start, data)
            covered = _distinct(cells, 0, number) if np.count_nonzero(cells) else []
        self._asked = None
        cells.fill(number + 1)
        if log[number - 1][0] is not agent:
            self._streak = number
        if not covered:
            return
        kept, seen = [], set(covered)
        while covered:
            old = covered.pop()
            other = log[old][0]
            same_task = other.task is agent.task
            if not (graph.ordered(other, agent) if same_task else graph.precedes(other.task, agent.task, _GLANCE)):
                kept.append(old)
                continue
            for below in self.beneath.get(old, ()):
                if below not in seen and np.shares_memory(log[below][3], data):
                    seen.add(below)
                    covered.append(below)
        if kept:
            self.beneath[number], self._streak = kept, number + 1


def _distinct(cells: Data, floor: int, ceiling: int) -> list[int]:
    """The numbers of the accesses in these cells that are in `range(floor, ceiling)`, in rising order."""
    if cells.size > _SMALL:
        cells = cells[(cells > floor) & (cells <= ceiling)]
        cells = cells[np.diff(cells, prepend=0) != 0] if cells.size > _SMALL else cells
    marks = set((cells if cells.ndim == 1 else cells.ravel()).tolist())
    return sorted([mark - 1 for mark in marks if floor < mark <= ceiling])
