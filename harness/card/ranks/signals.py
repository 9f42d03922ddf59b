"""Notifies and waits between ranks. They take effect at once, and are logged for `order` to judge after the run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from harness.card.graph import Agent, Task
from harness.card.memory import Access, View, Where
from harness.card.ranks.clocks import Await, Cell, SignalChange
from harness.card.ranks.windows import WindowBuffer, describe_window, on_peer, window_buffer
from harness.card.scheduler import Steps
from harness.card.values import Data, Extents
from harness.ir.nodes import Loc

MAX_DEFERRED_TASKS = 64  # That the scheduler of one card can keep waiting.


@dataclass(eq=False)
class Word(Cell):
    """A cell, with what a report needs to know of it."""

    view: Any = None
    index: Extents = ()
    deferred_at: Loc | None = None  # A deferred wait for it.
    made_negative: Use | None = None  # A notify that left it below 0.

    def __str__(self) -> str:
        return f"cell {list(self.index)} of {describe_window(self.view.buffer)}"


class Use(NamedTuple):
    """Who made a change or a wait, and where."""

    agent: Agent
    loc: Loc
    inside: str = ""  # The collective that it is a part of.
    deferred: bool = False


class Stored(NamedTuple):
    """A plain store or atomic add to a window. It counts as a change of any cell that turns out to lie there."""

    view: View
    values: Data
    sets: bool
    by: Use


class Signals:
    def __init__(self, machine: Any) -> None:
        self._machine = machine
        self.words: dict[WindowBuffer, dict[int, Word]] = {}  # By where they start, in bytes.
        self.log: list[SignalChange | Await | Stored] = []
        self.unanswered: list[Await] = []  # The waits that have begun and not ended.
        self.cores: dict[Task, tuple[int, int]] = {}  # Of each task that signals: cube and vector cores for a block.
        self.notifying = False

    def _word(self, view: View, at: Extents) -> Word:
        cell, buffer = view.window(at, (1,) * len(at)), window_buffer(view)
        words = self.words.setdefault(buffer, {})
        if cell.start not in words:
            initial = 0 if buffer.initial is None else int(np.ndarray((), np.int32, buffer.initial, cell.start))
            words[cell.start] = Word(initial, View(buffer, cell.data, cell.start), at)
        return words[cell.start]

    def _moment(self, site: Where, inside: str = "", deferred: bool = False) -> Use:
        """Start a new agent, which follows all that the running core has done."""
        machine = self._machine
        machine.send()
        if machine.agent.task not in self.cores and machine.core.job:
            self.cores[machine.agent.task] = machine.core.job.cores
        return Use(machine.agent, site.loc, inside, deferred)

    def notify(self, site: Where, view: View, peer: int, at: Extents, value: int, sets: bool, inside: str = "") -> None:
        word, value = self._word(on_peer(view, peer), at), _wrapped(value)
        use = self._moment(site, inside)
        self.log.append(SignalChange(word, value, sets, use))
        step = _wrapped(value - word.view.data.item()) if sets else value
        self.notifying = True  # To the search for races a notify is atomic, whether it adds or sets.
        word.view.add(self._machine, site, np.full(word.view.shape, step, np.int32), None, 0)
        self.notifying = False
        if sets and not inside:
            self._write_back_neighbours(word.view, site)
        if word.view.data.item() < 0:
            word.made_negative = word.made_negative or use
        self._machine.send()

    def _write_back_neighbours(self, cell: View, site: Where) -> None:
        """A set is a scalar store, which sends back the rest of its cache line as the core last saw it."""
        machine = self._machine
        for line in cell.buffer.cache_line(cell.start):
            (start, stop), buffer, parts = line.span(), line.buffer, [line]
            if buffer is cell.buffer:
                parts = buffer.bytes_between(start, cell.start) + buffer.bytes_between(cell.start + 4, stop)
            for part in parts:
                access = Access("line", part, machine.agent, site, machine.loops, spares_cell=True)
                machine.races.store(access, buffer.history)

    def wait(self, site: Where, view: View, at: Extents, wanted: int, exact: bool, inside: str = "") -> Steps:
        use = Use(self._machine.agent, site.loc, inside)
        return self._await(site, self._word(view, at), _wrapped(wanted), exact, use)

    def deferred_wait(self, site: Where, view: View, at: Extents, wanted: int) -> Steps:
        """A wait whose steps are taken when the task's kernel has ended."""
        word, agent = self._word(view, at), self._machine.agent
        word.deferred_at = site.loc
        pending = sum(each.by.deferred and each.by.agent.task.rank == agent.task.rank for each in self.unanswered)
        if pending >= MAX_DEFERRED_TASKS and word.view.data.item() < wanted:
            message = (
                f"more than {MAX_DEFERRED_TASKS} tasks on rank {agent.task.rank} are deferred at once, which is the "
                "runtime's limit. Defer several waits in one task, or give later waiters an earlier one in `deps`"
            )
            self._machine.report(site.loc.finding("capacity.deferred-tasks", message))
        yield from self._await(site, word, wanted, False, Use(agent, site.loc, deferred=True))

    def _await(self, site: Where, word: Word, wanted: int, exact: bool, use: Use) -> Steps:
        wait, value = Await(word, wanted, exact, use), word.view.data.item
        self.unanswered.append(wait)
        yield f"a signal in {word.view.buffer.name!r}", lambda: wait.accepts(value())
        self.unanswered.remove(wait)
        wait.by = self._moment(site, use.inside, use.deferred)
        self.log.append(wait)

    def stored(self, site: Where, view: View, values: Data, sets: bool) -> None:
        if view.data.itemsize == 4 and (view.data.dtype == np.int32 or view.buffer in self.words):
            words = np.array(np.broadcast_to(values, view.data.shape), view.data.dtype).view(np.int32)
            self.log.append(Stored(view, words, sets, self._moment(site)))
            self._machine.send()

    def changes(self, store: Stored) -> list[SignalChange]:
        words = self.words.get(window_buffer(store.view), {})
        if not words:
            return []
        offsets = store.view.addresses()
        hit = np.isin(offsets, list(words))
        pairs = zip(offsets[hit].tolist(), store.values[hit].tolist(), strict=True)
        return [SignalChange(words[offset], value, store.sets, store.by) for offset, value in pairs]


def _wrapped(value: int) -> int:
    return (int(value) + 2**31) % 2**32 - 2**31
