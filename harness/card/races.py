"""Races: two accesses to the same bytes, at least one a write, that nothing puts in order.

The order in which accesses happen in this run is never trusted: only `Graph.ordered` counts.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from harness.card.access_index import AccessIndex
from harness.card.graph import Agent, Graph, Task, indices
from harness.card.memory import CACHE_LINE, Access, AccessBatch, AccessKind, AddOrder, Buffer, History, View
from harness.card.records import footprint
from harness.card.values import Data, show_box
from harness.core.finding import Finding, Related, Severity

VERBS = {"read": "reads", "write": "writes", "add": "adds atomically to", "line": "writes back the cache line at"}

# For each kind of access, the kinds that it must be in order with.
_RIVALS: dict[AccessKind, tuple[AccessKind, ...]] = {
    "read": ("write", "add"),
    "write": ("write", "line", "read", "add"),
    "add": ("write", "line", "read"),
    "line": ("write", "line", "add"),
}

SEVERAL = Agent(Task(0, set(), None))  # Stands for agents of which none follows all the others. It precedes no task.


def _one_block(first: Agent, second: Agent) -> bool:
    return first.task is second.task and first.block == second.block


def _changes_nothing(view: View, data: Data, undef: Data | None) -> bool:
    before = view.origins()
    was_defined, is_defined = (True if origins is None else origins == 0 for origins in (before, undef))
    return bool(np.all(was_defined == is_defined)) and data.astype(view.data.dtype).tobytes() == view.data.tobytes()


def _severity(earlier: Access, later: Access, same_values: bool) -> Severity | None:
    """How bad it is that these two are in no order. None: it does no harm."""
    if _one_block(earlier.agent, later.agent) and (earlier.kind == "line" or same_values):
        return None  # Both lanes may do the same work.
    if earlier.kind == later.kind == "line" and (earlier.spares_cell or later.spares_cell):
        return None  # Neither changes these bytes. What each does change is an access of its own.
    return "warning" if earlier.kind == "write" and same_values else "error"


def show_window(view: View) -> str:
    whole = view.buffer.data
    window = footprint(view.start, view.data, whole.nbytes)
    if window.layout == whole.strides:
        return show_box(window.low[1:], view.data.shape)
    return f"bytes {window.low[0]} to {window.high[0]}"


def _cure(earlier: Access, later: Access) -> str:
    first, second = earlier.agent, later.agent
    if "line" in (earlier.kind, later.kind):
        return (
            f"A scalar write goes through the core's cache, which writes back all {CACHE_LINE} bytes of a line. "
            "Give each writer a line of its own, or write with a store"
        )
    if _one_block(first, second):
        return "The cores of a cluster run side by side: give each its own region, or order them by a pipe or an event"
    if first.task is second.task:
        return "The blocks of a launch are unordered: give each its own region, or add atomically, or use two launches"
    if second.task.launch is None or first.task.launch is None:
        return "The orchestrator waits only for tasks that the runtime has on record: move the access into a kernel"
    if first.task.manual or second.task.manual:
        return "A manual scope derives no edges: name the first task and list it in the `deps` of the second"
    if earlier.kind == "read":
        return (
            "Neither runtime orders a write after a read: use a fresh buffer, "
            "or list the reader in the writer's `deps`, or declare the reader's parameter pl.InOut"
        )
    if later.kind == "read":
        return "No edge was derived (pl.no_dep, manual_dep or a pl.Out that is read?): list the writer in `deps`"
    return "Two pl.Out writers are unordered: declare the second pl.InOut, or list the first in its `deps`"


def _rule(earlier: Access, later: Access, severity: Severity) -> str:
    if severity == "warning":
        return "race.same-values"
    if "line" in (earlier.kind, later.kind):
        return "race.cache-line"
    return "race.read-write" if "read" in (earlier.kind, later.kind) else "race.write-write"


def _facts(access: Access) -> dict[str, object]:
    agent, task = access.agent, access.agent.task
    loops = {name: int(index) for name, index in (indices(task.loops) | indices(access.loops)).items()}
    name = task.launch.name if task.launch else None
    return {"access": access.kind, "task": name, "block": agent.block, "rank": task.rank, "loops": loops}


def hazard(code: str, earlier: Access, later: Access, problem: str, cure: str, severity: Severity = "error") -> Finding:
    """A finding at the line of `later`, which has both accesses as data."""
    other = Related(f"{earlier.who} {VERBS[earlier.kind]} it", *earlier.site.loc)
    values = {"tensor": later.view.buffer.name, "here": _facts(later), "other": _facts(earlier)}
    return later.site.loc.finding(code, problem, severity, cure=cure, related=(other,), values=values)


def race(earlier: Access, later: Access, severity: Severity, tensor: str, cure: str) -> Finding:
    """`tensor` names the buffer in words."""
    problem = (
        f"{later.who} {VERBS[later.kind]} {show_window(later.view)} of {tensor} at line {later.site.loc.line}, "
        f"and {earlier.who} {VERBS[earlier.kind]} some of the same bytes at {earlier.site.loc}, in no fixed order"
    )
    benign = ". Both write the same values in this run" if severity == "warning" else ""
    return hazard(_rule(earlier, later, severity), earlier, later, problem + benign, f"{cure}.", severity)


class _Sums:
    """For each element of a buffer, its last atomic add: the value that it found, and the value that it added."""

    def __init__(self, buffer: Buffer) -> None:
        self._found, self._added = (np.zeros(buffer.data.nbytes, np.uint8) for _ in range(2))

    def order_matters(self, view: View, data: Data) -> bool:
        """Note an add that is about to be made. Would it give other bits if it came before the last one?"""
        now, data = view.data, data.astype(view.data.dtype)
        found, added = (np.ndarray(now.shape, now.dtype, each, view.start, now.strides) for each in vars(self).values())
        total, swapped = now + data, found + data + added
        matters = np.any((total != swapped) & (found + added == now) & np.isfinite(total))
        found[...], added[...] = now, data
        return bool(matters)


class Races:
    """The race detector. Each access is compared with the earlier ones, and then logged.

    Most buffers have one agent that follows all their stores, and one that follows all their reads. An access that is
    theirs, or whose task has an edge from theirs, needs no closer look.
    """

    pairs_kept = 1  # Of the atomic adds at one line whose order matters.
    reported = 4  # Of the accesses of one kind that one access races with. They all have the same severity.

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.found: dict[tuple[object, ...], Finding] = {}
        self._unsteady: dict[Task, frozenset[AddOrder]] = {}  # The tasks that have read bits which depend on an order.

    def read(self, access: Access, history: History) -> None:
        agent, view = access.agent, access.view
        reader, task = history.reader, agent.task
        if not view.data.size:
            return
        if history.unsteady:
            self.depends_on_order(task, history)
        if not self._follows_stores(history, agent, view.waiter is task):
            self._check(access, history)
        if reader is not agent:
            history.reader = agent if reader is None or reader.task in task.after else SEVERAL
        history.sound = None
        history.add(access)

    def depends_on_order(self, task: Task, history: History) -> None:
        """`task` has read a buffer whose bits depend on the order of atomic adds, so all that it stores now may too."""
        self._unsteady[task] = history.unsteady | self._unsteady.get(task, frozenset())

    def pass_on_order(self, task: Task, history: History) -> None:
        """`task` stores to this buffer."""
        if task in self._unsteady:
            history.unsteady |= self._unsteady[task]

    def log_batch(self, kind: AccessKind, batch: AccessBatch, history: History, waited: bool) -> bool:
        """Logs reads, or writes that share no byte, as one entry if none races. If not, each must be made in turn."""
        agent, after = batch.agent, batch.agent.task.after
        follows = {
            each: each is None or each is agent or each.task in after for each in (history.storer, history.reader)
        }
        if not history.takes_batch(kind, agent):
            return False
        if not (self._follows_stores(history, agent, waited) if kind == "read" else all(follows.values())):
            rivals = (self.index(history, each) for each in _RIVALS[kind] if history.logs[each])
            if not all(each.surely_before(agent, batch.windows, waited) for each in rivals):
                return False
        if kind == "read":
            history.reader = agent if follows[history.reader] else SEVERAL
        else:
            history.storer, history.readable = agent if follows[history.storer] else SEVERAL, None
        history.add_batch(kind, batch)
        return True

    def _follows_stores(self, history: History, agent: Agent, waited: bool) -> bool:
        """Whether it is quickly seen that a read by `agent` races with no store."""
        storer, task = history.storer, agent.task
        if storer is None or storer is agent or storer.task in task.after or history.readable == (task, waited):
            return True
        if not all(
            self.index(history, kind).all_precede(task, waited) for kind in _RIVALS["read"] if history.logs[kind]
        ):
            return False
        history.readable = task, waited
        return True

    def store_apart(self, access: Access, history: History) -> None:
        """As `store`, for a write that shares no byte with any access in the history."""
        agent, storer = access.agent, history.storer
        self.pass_on_order(agent.task, history)
        follows = storer is None or storer is agent or storer.task in agent.task.after
        history.storer, history.readable, history.sound = agent if follows else SEVERAL, None, None
        history.add(access)

    def store(self, access: Access, history: History, data: Data | None = None, undef: Data | None = None) -> None:
        """A write, an add, or a cache line that is sent back. `data` is what it stores, if that is at hand."""
        agent, window, last, log = access.agent, access.view.data, history.sound, history.logs[access.kind]
        task, is_write = agent.task, access.kind == "write"
        self.pass_on_order(task, history)
        if access.kind == "add" and data is not None and window.dtype.kind not in "iu" and window.size:
            self._weigh_order(access, history, data)
        if last and last.view.data is window and is_write and (last.agent is agent or last.agent.task in task.after):
            log[-1] = history.sound = access  # Whatever races with the last write races with this one too.
            history.storer = agent if history.storer is last.agent else SEVERAL
            return
        if not window.size:
            return
        storer, reader = history.storer, history.reader
        if (storer is None or storer is agent or storer.task in task.after) and (
            reader is None or reader is agent or reader.task in task.after
        ):
            history.storer, history.reader, is_sound = agent, None, False
        else:
            is_sound = self._check(access, history, data if is_write else None, undef)
            history.storer = agent if storer is None or storer is agent else SEVERAL
        history.readable = history.sound = None
        if not history.add(access):
            return
        if access.kind == "add":
            history.writes_before_add.append(len(history.log("write")))
        elif is_sound and is_write:
            history.sound = access

    def _weigh_order(self, access: Access, history: History, data: Data) -> None:
        """Atomic adds do not race, but a sum of three floats depends on their order."""
        view, agent = access.view, access.agent
        if sum(later.site is access.site for _, later in history.unsteady) >= self.pairs_kept:
            return
        history.sums = history.sums or _Sums(view.buffer)
        if history.sums.order_matters(view, data) and history.logs["add"]:
            rivals = self.rivals(history, "add", agent, view, view.waiter is agent.task)
            history.unsteady |= {(earlier, access) for earlier in islice(rivals, 1)}

    def index(self, history: History, kind: AccessKind) -> AccessIndex:
        """Of a log that is not empty."""
        index: AccessIndex | None = history.indexes.get(kind)
        if index is None:
            index = history.indexes[kind] = AccessIndex(history.logs[kind], self._graph, history.size)
        return index

    def rivals(self, history: History, kind: AccessKind, agent: Agent, view: View, waited: bool) -> Iterable[Access]:
        """As `AccessIndex.unordered`, for any log."""
        if not history.logs[kind]:
            return ()
        if history.has_batches.get(kind):
            if self.index(history, kind).surely_before(agent, [(np.array([view.start]), view.data)], waited):
                return ()
            history.log(kind)
        return self.index(history, kind).unordered(agent, view, waited)

    def _check(self, access: Access, history: History, data: Data | None = None, undef: Data | None = None) -> bool:
        """Whether the access follows all its rivals."""
        view, is_sound = access.view, True
        for kind in _RIVALS[access.kind]:
            if not history.logs[kind]:
                continue
            reported, same_values = 0, None
            for earlier in self.rivals(history, kind, access.agent, view, view.waiter is access.agent.task):
                is_sound = False
                if same_values is None:
                    same_values = data is not None and _changes_nothing(view, data, undef)
                if severity := _severity(earlier, access, same_values):
                    self.unordered(earlier, access, severity)
                    reported += 1
                if reported == self.reported:
                    break
        return is_sound

    def unordered(self, earlier: Access, later: Access, severity: Severity) -> None:
        name = later.view.buffer.name
        key = earlier.site.loc, later.site.loc, name
        if key not in self.found or (severity == "error" and self.found[key].severity == "warning"):
            self.found[key] = race(earlier, later, severity, repr(name), _cure(earlier, later))


class NoRaces(Races):
    """For a run that does not look for races."""

    def read(self, access: Access, history: History) -> None:
        pass

    def store(self, access: Access, history: History, data: Data | None = None, undef: Data | None = None) -> None:
        pass


def order_of_adds(output: str, pairs: Iterable[AddOrder]) -> Finding:
    """For an output whose `History.unsteady` has these pairs."""
    earlier, later = min(pairs, key=lambda each: (each[1].site.loc, each[1].agent.task.id))
    problem = (
        f"the bits of {output!r} can vary from run to run on a card: the atomic adds to {later.view.buffer.name!r} at "
        f"{later.site.loc} are in no fixed order, and another order gives another sum"
    )
    cure = "Store the partial sums apart and add them in one task, or order the adds with `deps`."
    return replace(hazard("race.atomic-order", earlier, later, problem, cure), recoverable=True)
