"""Finds the earlier accesses to a buffer that a new one overlaps without following them.

An access is only appended to a log. The log gets an `AccessIndex` when it is first asked about, which answers in two
steps. `_Watermark` knows how much of the log is wholly before the task that asks: usually all of it. For the rest,
`_Map` has the newest access to each cell of the buffer, so a window of any shape is looked up at the cost of its size.
Neither is asked while a buffer is filled tile by tile: a `Grid` then sees from its start that a tile is untouched.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.card.cells import Cells, Grid
from harness.card.graph import Agent, Graph, Task
from harness.card.memory import Access, AccessBatch, View
from harness.card.values import Data

_BRIEF_SEARCH = 24  # How many edges to follow for a question of order whose answer can only save time.
_MANY_SEEN = 16  # After this many accesses have been looked at, a full search of the graph may pay for itself.
_SMALL = 64  # So few cells are quicker to go through as a list.


class AccessIndex:
    """Of one log. `waited` says that the runtime made the task wait for the writers on record of what it accesses."""

    def __init__(self, log: list[Any], graph: Graph, size: int) -> None:
        """`size` is that of the buffer, in bytes."""
        self._log, self._graph = log, graph
        self._watermark, self._map = _Watermark(log), _Map(log, size)
        self._grid = Grid(log[0].view.data) if type(log[0]) is Access else None  # Until an access is no tile of it.
        self._in_grid = 0  # How much of the log it has.

    def all_precede(self, task: Task, waited: bool) -> bool:
        """Whether it is quickly seen that `task` follows every access in the log that it could overlap."""
        log = self._log
        return log[-1].agent.task is not task and self._watermark.count(self._graph, task, waited) == len(log)

    def surely_before(self, agent: Agent, windows: Sequence[tuple[Data, Data]], waited: bool) -> bool:
        """Whether no entry that may share a byte with these windows is in no order with `agent`. It may be a batch."""
        floor = self._watermark.count(self._graph, agent.task, waited)
        if floor == len(self._log) or self._watermark.rest_is_by(agent, floor):
            return True
        self._map.catch_up(self._graph)
        pending = self._map.under_each(windows)
        seen = set(pending)
        for number in pending:
            if number >= floor:
                if not self._graph.ordered(self._log[number].agent, agent):
                    return False
                pending += (below := [each for each in self._map.beneath.get(number, ()) if each not in seen])
                seen.update(below)
        return True

    def unordered(self, agent: Agent, view: View, waited: bool) -> Iterable[Access]:
        """The accesses that share a byte with `view` and are not before `agent`.

        One is left out only if it is before another that is given. The log must have no batches.
        """
        if self._is_untouched_tile(view):
            return ()
        floor = self._watermark.count(self._graph, agent.task, waited)
        if floor == len(self._log) or self._watermark.rest_is_by(agent, floor):
            return ()
        newest = self._map.newest(self._graph, agent, view.start, view.data, floor)
        return self._walk(agent, view.data, waited, floor, newest) if newest else ()

    def _is_untouched_tile(self, view: View) -> bool:
        grid, log = self._grid, self._log
        if grid is None:
            return False
        while self._in_grid < len(log):
            earlier = log[self._in_grid].view
            if not grid.has_tile(earlier.start, earlier.data):
                self._grid = None
                return False
            grid.touched.add(earlier.start)
            self._in_grid += 1
        return view.start not in grid.touched and grid.has_tile(view.start, view.data)

    def _walk(self, agent: Agent, data: Data, waited: bool, floor: int, pending: list[int]) -> Iterator[Access]:
        """From the newest accesses to `data` down through those that they cover up."""
        log, graph = self._log, self._graph
        seen, searched = set(pending), False
        while pending:
            if len(seen) > _MANY_SEEN and not searched:
                floor, searched = self._watermark.count(graph, agent.task, waited, search=True), True
                pending = [number for number in pending if number >= floor]
                continue
            number = pending.pop()
            if not graph.ordered(log[number].agent, agent):
                yield log[number]
            for below in self._map.beneath.get(number, ()):
                if below >= floor and below not in seen and np.shares_memory(log[below].view.data, data):
                    seen.add(below)
                    pending.append(below)


@dataclass(slots=True)
class _Stretch:
    """Neighbours in a log that are all by one task. `agent` is None if they are not all by one agent."""

    task: Task
    start: int
    agent: Agent | None


class _Watermark:
    """A mark in a log. Each access before it is by a task of the `_frontier`, or by one that precedes those."""

    def __init__(self, log: list[Access]) -> None:
        self._log, self._scanned = log, 0
        self._frontier: list[Task] = []
        self._runs: deque[_Stretch] = deque()  # What comes after the mark.
        self._on_record_from = 0  # Accesses from this number on are on record, and in the order of their tasks.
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
            newest = self._log[-1].agent.task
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
            agent, on_record = log[number].agent, log[number].on_record
            if not runs or runs[-1].task is not agent.task:
                runs.append(_Stretch(agent.task, number, agent))
                if number and log[number - 1].agent.task.id >= agent.task.id:
                    self._on_record_from = number
            elif runs[-1].agent is not agent:
                runs[-1].agent = None
            if not on_record:
                self._on_record_from = number + 1
        self._scanned = len(log)

    def _advance(self, graph: Graph, task: Task, search: bool) -> int:
        effort = sys.maxsize if search else _BRIEF_SEARCH
        frontier, runs = self._frontier, self._runs
        for earlier in reversed(frontier):
            if not graph.precedes(earlier, task, effort):
                return 0
        while runs and graph.precedes(runs[0].task, task, effort):
            passed = runs.popleft().task
            if frontier and (frontier[-1] in passed.after or frontier[-1].chain == passed.chain):
                passed = max(passed, frontier.pop(), key=lambda each: each.id)
            frontier.append(passed)
        if len(frontier) > 4:
            self._frontier = graph.successors(frontier, task)
        return runs[0].start if runs else self._scanned


class _Map:
    """For each cell of a buffer, 1 + the number of the newest access to it. `beneath` has what each one covered up."""

    def __init__(self, log: list[Any], size: int) -> None:
        self._log, self._drawn = log, 0
        self._cells = Cells(size)
        self._asked: tuple[Data, Data, list[int]] | None = None  # The last window, its cells and their accesses.
        self._streak = 0  # The accesses from this number on are by one agent, and cover up no others.
        self.beneath: dict[int, list[int]] = {}

    def catch_up(self, graph: Graph) -> None:
        while self._drawn < len(self._log):
            self._draw(graph, self._drawn)
            self._drawn += 1

    def under_each(self, windows: Sequence[tuple[Data, Data]]) -> list[int]:
        """The entries that are the newest of some byte of these windows."""
        self._asked = None
        cells = np.concatenate([self._cells.under_each(*each).ravel() for each in windows])
        return _distinct(cells, 0, len(self._log)) if np.count_nonzero(cells) else []

    def newest(self, graph: Graph, agent: Agent, start: int, data: Data, floor: int) -> list[int]:
        """The accesses from `floor` on that are the newest of some byte of `data`, less the latest of `agent`."""
        self.catch_up(graph)
        cells = self._cells.under(start, data)
        ceiling = self._streak if self._log[-1].agent is agent else self._drawn
        touched = np.count_nonzero(cells)
        if touched > _SMALL:
            self._asked = None
            return _distinct(cells, floor, ceiling)
        found = _distinct(cells, 0, self._drawn) if touched else []
        self._asked = data, cells, found
        return [number for number in found if floor <= number < ceiling] if found else []

    def _draw(self, graph: Graph, number: int) -> None:
        """Enter an access. One that it covers and follows is dropped, as whatever races with that races with it."""
        log = self._log
        entry, agent = log[number], log[number].agent
        if type(entry) is AccessBatch:
            covered = self.under_each(entry.windows)
            for starts, data in entry.windows:
                self._cells.fill_each(starts, data, number + 1)
        else:
            if self._asked and self._asked[0] is entry.view.data:
                _, cells, covered = self._asked
            else:
                cells = self._cells.under(entry.view.start, entry.view.data)
                covered = _distinct(cells, 0, number) if np.count_nonzero(cells) else []
            self._asked = None
            cells.fill(number + 1)
        if log[number - 1].agent is not agent:
            self._streak = number
        if not covered:
            return
        kept, seen = [], set(covered)
        while covered:
            old = covered.pop()
            other = log[old].agent
            same_task = other.task is agent.task
            if not (
                graph.ordered(other, agent) if same_task else graph.precedes(other.task, agent.task, _BRIEF_SEARCH)
            ):
                kept.append(old)
                continue
            for below in self.beneath.get(old, ()):
                if below not in seen and _may_overlap(log[below], entry):
                    seen.add(below)
                    covered.append(below)
        if kept:
            self.beneath[number], self._streak = kept, number + 1


def _may_overlap(first: Access | AccessBatch, second: Access | AccessBatch) -> bool:
    if isinstance(first, AccessBatch) or isinstance(second, AccessBatch):
        return True
    return np.shares_memory(first.view.data, second.view.data)


def _distinct(cells: Data, floor: int, ceiling: int) -> list[int]:
    """The numbers of the accesses in these cells that are in `range(floor, ceiling)`, in rising order."""
    if cells.size > _SMALL:
        cells = cells[(cells > floor) & (cells <= ceiling)]
        cells = cells[np.diff(cells, prepend=0) != 0] if cells.size > _SMALL else cells
    marks = set((cells if cells.ndim == 1 else cells.ravel()).tolist())
    return sorted([mark - 1 for mark in marks if floor < mark <= ceiling])
