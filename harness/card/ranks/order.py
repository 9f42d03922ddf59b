"""Races and possible hangs between ranks, which can be judged only when every signal of the run is known.

During the run, two accesses that tasks, pipes and barriers leave unordered are only suspects. Afterwards `clocks` works
out which of them the signals put in order.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.card.graph import Agent, Graph, Join, Task
from harness.card.memory import Access, History
from harness.card.races import Races
from harness.card.ranks.clocks import Await, Clocks, SignalChange
from harness.card.ranks.signals import Signals, Stored
from harness.card.ranks.windows import WindowBuffer
from harness.card.values import Data
from harness.core.finding import Fault, Finding, Severity

MAX_SUSPECTS = 2_000_000


class UnorderedPair(NamedTuple):
    """Two accesses that race, unless signals put them in order."""

    earlier: Access
    later: Access
    severity: Severity


class RankRaces(Races):
    """Keeps suspects instead of reporting them, and tells `signals` of plain stores to windows."""

    reported = -1  # No limit, as any one of them may be the race.
    pairs_kept = 64  # Signals may yet put some of them in order.

    def __init__(self, graph: Graph, signals: Signals) -> None:
        super().__init__(graph)
        self._signals = signals
        self.pairs: dict[tuple[object, ...], UnorderedPair] = {}

    def store(self, access: Access, history: History, data: Data | None = None, undef: Data | None = None) -> None:
        super().store(access, history, data, undef)
        if type(access.view.buffer) is WindowBuffer and data is not None and not self._signals.notifying:
            self._signals.stored(access.site, access.view, data, sets=access.kind == "write")

    def unordered(self, earlier: Access, later: Access, severity: Severity) -> None:
        key = earlier.agent, earlier.site, later.agent, later.site, later.view.buffer, severity
        if key not in self.pairs:
            if len(self.pairs) == MAX_SUSPECTS:
                limit = f"more than {MAX_SUSPECTS:,} pairs of accesses are in order only if signals make them so"
                raise Fault("unsupported.too-many-suspects", f"{limit}, which is the simulator's limit")
            self.pairs[key] = UnorderedPair(earlier, later, severity)


_Event = Agent | tuple[Task, bool]  # An agent; or a task at its start (False) or its end (True).


class HappensBefore:
    """Which agents are before which in every schedule. It knows those of the signals and of the suspects."""

    def __init__(self, signals: Signals, suspects: Sequence[UnorderedPair], check_time: Callable[[], None]) -> None:
        self.clocks = Clocks()
        self.changes: list[SignalChange] = []
        self.waits: list[Await] = []
        self._events: dict[Agent, Sequence[SignalChange] | Await] = {}
        for entry in signals.log:
            if isinstance(entry, Await):
                self.waits.append(entry)
                self._events[entry.by.agent] = entry
            elif changes := signals.changes(entry) if isinstance(entry, Stored) else [entry]:
                self.changes += changes
                self._events[entry.by.agent] = changes
        for suspect in suspects:
            self._events.setdefault(suspect.earlier.agent, ())
            self._events.setdefault(suspect.later.agent, ())
        self._agents: dict[Task, list[Agent]] = {}
        for agent in self._events:
            self._agents.setdefault(agent.task, []).append(agent)
        self._steps: dict[_Event, int | None] = {}
        for agent in self._events:  # The signals come first, in the order of the run.
            self._add(agent)
        self.clocks.settle(check_time)

    def before(self, first: Agent, second: Agent) -> bool:
        return self.clocks.before(self.step_of(first), self.step_of(second))

    def step_of(self, agent: Agent) -> int:
        step = self._steps[agent]
        assert step is not None
        return step

    def start_of(self, task: Task) -> int | None:
        """The step that stands for all that is before this task. None if no signal or suspect is."""
        return self._steps[task, False]

    def _follows(self, node: _Event) -> Sequence[_Event]:
        if isinstance(node, Agent):
            return node.after or [(node.task, False)]
        task, at_end = node
        return [*self._agents.get(task, ()), (task, False)] if at_end else [(each, True) for each in task.after]

    def _add(self, agent: Agent) -> None:
        """Add the step of an agent, and of all that it follows. A node with one predecessor shares its step."""
        steps = self._steps
        pending: list[tuple[_Event, Sequence[_Event] | None]] = [(agent, None)]
        while pending:
            node, follows = pending.pop()
            if node in steps:
                continue
            if follows is None:
                follows = self._follows(node)
                pending += [(node, follows), *((each, None) for each in follows if each not in steps)]
                continue
            after = sorted({step for each in follows if (step := steps[each]) is not None}, reverse=True)
            event: Any = self._events.get(node) if isinstance(node, Agent) else None
            if event is not None or len(after) > 1:
                steps[node] = self.clocks.add(after, event or ())
            else:
                steps[node] = after[0] if after else None

    def races(self, suspects: Sequence[UnorderedPair]) -> Iterator[UnorderedPair]:
        return (each for each in suspects if not self.before(each.earlier.agent, each.later.agent))


NO_FREE_CORE = "a block that waits keeps its core. Launch fewer blocks that wait, or use pld.system.defer_wait"

Blocks = NDArray[np.bool_]  # A choice among the blocks that wait.
Senders = dict[Task, list[SignalChange]]  # Tasks, each with the first signal of each of its blocks.


def hangs_for_a_core(order: HappensBefore, signals: Signals, clusters: int) -> Iterator[Finding]:
    """Hangs for want of a core, in a schedule other than the one that we ran.

    A block that waits keeps its core. Suppose that some tasks start late, and that meanwhile all their ranks'
    cores go to blocks whose waits cannot end without the signals of those tasks. Then the tasks never start.
    """
    waits = _last_waits(order, signals, clusters)
    if not waits:
        return
    waiters = _Waiters(order, signals, clusters, waits)
    found: dict[object, Finding] = {}
    groups = _same_on_each_rank(order, signals)
    for senders in [*groups, waiters.may_starve({task: each for group in groups for task, each in group.items()})]:
        if finding := waiters.hang(senders):
            found.setdefault((finding.file, finding.line), finding)
    yield from found.values()


def _last_waits(order: HappensBefore, signals: Signals, clusters: int) -> list[Await]:
    """The last wait of each block, on ranks where so many blocks may wait at once that they can take every core."""
    by_rank: dict[int | None, dict[tuple[Task, int], Await]] = defaultdict(dict)
    for wait in order.waits:
        agent = wait.by.agent
        if agent.task in signals.cores and not wait.by.deferred:
            by_rank[agent.task.rank][agent.task, agent.block] = wait
    return [
        wait
        for waits in by_rank.values()
        if order.clocks.most_at_once(order.step_of(each.by.agent) for each in waits.values()) >= clusters
        for wait in waits.values()
    ]


def _same_on_each_rank(order: HappensBefore, signals: Signals) -> list[Senders]:
    """The tasks that signal. Those are put together that are the nth, on their ranks, of one launch statement."""
    firsts: dict[Task, dict[int, SignalChange]] = defaultdict(dict)
    for change in order.changes:
        if change.by.agent.task in signals.cores:
            firsts[change.by.agent.task].setdefault(change.by.agent.block, change)
    groups: dict[object, Senders] = defaultdict(dict)
    counts: Counter[object] = Counter()
    for task in sorted(firsts, key=lambda each: each.id):
        counts[task.launch, task.rank] += 1
        groups[task.launch, counts[task.launch, task.rank]][task] = list(firsts[task].values())
    return list(groups.values())


class _Waiters:
    """The blocks that wait. Each array has an entry for each."""

    def __init__(self, order: HappensBefore, signals: Signals, clusters: int, waits: Sequence[Await]) -> None:
        self._order, self._cores, self._waits, self._capacity = order, signals.cores, waits, (clusters, 2 * clusters)
        tasks = [wait.by.agent.task for wait in waits]
        self._held = np.array([signals.cores[task] for task in tasks])
        self._ids, self._ranks = np.array([(task.id, task.rank) for task in tasks]).T
        self._ends_after = order.clocks.which_follow([order.step_of(wait.by.agent) for wait in waits])
        self._starts_after = order.clocks.which_follow([order.start_of(task) for task in tasks])

    def _following(self, which_follow: Callable[[int], Blocks], changes: Iterable[SignalChange]) -> Blocks:
        blocks: Blocks = np.any([which_follow(self._order.step_of(change.by.agent)) for change in changes], 0)
        return blocks

    def may_starve(self, senders: Senders) -> Senders:
        """The signalling tasks that could find no free core if all the other signalling tasks were late too."""
        waiting = {task: self._following(self._ends_after, changes) for task, changes in senders.items()}
        rivals = {
            task: self._may_overtake(task) & ~self._following(self._starts_after, senders[task]) for task in senders
        }
        while senders:
            stuck = np.any([waiting[task] for task in senders], 0)
            starved = {task: senders[task] for task in senders if self._leave_no_core(stuck & rivals[task], task)}
            if len(starved) == len(senders):
                break
            senders = starved
        return senders

    def hang(self, senders: Senders) -> Finding | None:
        """Hold these tasks back. One that would find a core all the same is let go, which may free other cores."""
        while senders:
            changes = [change for changes in senders.values() for change in changes]
            stuck = self._following(self._ends_after, changes) & ~self._following(self._starts_after, changes)
            stuck &= ~np.isin(self._ids, [task.id for task in senders])
            rivals = {task: stuck & self._may_overtake(task) for task in senders}
            fed = [task for task, blocks in rivals.items() if not self._leave_no_core(blocks, task)]
            if not fed:
                task = next(iter(senders))
                return self._finding(task, senders[task][0], rivals[task])
            first = min(fed, key=lambda task: (task.id not in self._ids, task.id))  # One that waits may starve others.
            senders = {task: changes for task, changes in senders.items() if task is not first}
        return None

    def _may_overtake(self, task: Task) -> Blocks:
        """A task that follows no other is ready as it is submitted, and so gets a core before any later one."""
        may_start_late = any(each.launch or isinstance(each, Join) for each in task.after)
        blocks: Blocks = self._ids != task.id if may_start_late else self._ids < task.id
        blocks &= self._ranks == task.rank
        return blocks

    def _leave_no_core(self, blocks: Blocks, task: Task) -> bool:
        needed = np.array(self._cores[task])
        return bool(np.any((needed > 0) & (self._held[blocks].sum(0) + needed > self._capacity)))

    def _finding(self, task: Task, signal: SignalChange, blocks: Blocks) -> Finding:
        assert task.launch
        finding: Finding = self._waits[int(blocks.argmax())].by.loc.finding(
            "deadlock.no-free-core",
            f"this wait ended here, but may hang on a card: on rank {task.rank}, {blocks.sum()} blocks can start "
            f"before task {task.launch.name!r} (launched at line {task.launch.loc.line}), and cannot end without the "
            f"signal that it sends, on this rank or another, at {signal.by.loc}. That task then finds no free core, "
            f"as {NO_FREE_CORE}, or list that task in their `deps`",
        )
        return finding
