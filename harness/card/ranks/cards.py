"""The machine of a program with a host orchestrator. One scheduler runs the work of all its cards."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from harness.card import edges
from harness.card.graph import Agent, Graph, Join, Task
from harness.card.machine import EventDispatcher, Machine
from harness.card.memory import AddOrder, View
from harness.card.races import NoRaces
from harness.card.ranks import reports
from harness.card.ranks.dispatches import Dispatcher
from harness.card.ranks.host import Command, Session
from harness.card.ranks.order import NO_FREE_CORE, HappensBefore, RankRaces, UnorderedPair, hangs_for_a_core
from harness.card.ranks.signals import Signals
from harness.card.rings import Rings
from harness.card.scheduler import SOFT_WAIT, Deadlock, FreeCores, Job, Kernel, Process, Steps, Wait
from harness.core.config import RunConfig
from harness.core.finding import Fault, Finding
from harness.core.platforms import DEFAULT_RUNTIME
from harness.core.ranks import checked
from harness.core.rings import resolve_rings
from harness.ir.nodes import Launch, Loc, Program
from harness.ir.op import Trait
from harness.ir.walk import applied, functions

T = TypeVar("T")


class SharedGraph(Graph):
    """One graph for all ranks. A node with no launch has ended as soon as all that it follows has."""

    def __init__(self) -> None:
        super().__init__()
        self.rank: int | None = None  # Whose orchestrator is running. None for the host's.
        self._followers: dict[Task, list[Task]] = {}  # Of each node that has not ended.
        self._missing: dict[Task, int] = {}  # How many of the nodes that it follows have not ended.
        self._starts: dict[Task, Callable[[], None]] = {}

    def task(self, after: set[Task], launch: Launch | None = None, manual: bool = False) -> Task:
        task = super().task(after, launch, manual)
        task.rank = self.rank
        self._note(task)
        return task

    def join(self, members: Iterable[Task]) -> Join:
        node = super().join(members)
        self._note(node)
        return node

    def _note(self, task: Task) -> None:
        unfinished = [each for each in task.after if each in self._followers]
        for each in unfinished:
            self._followers[each].append(task)
        if unfinished:
            self._missing[task] = len(unfinished)
        if unfinished or task.launch:
            self._followers[task] = []

    def has_ended(self, task: Task) -> bool:
        return task not in self._followers

    def may_start(self, task: Task) -> bool:
        return task not in self._missing

    def start_later(self, task: Task, start: Callable[[], None]) -> None:
        self._starts[task] = start

    def end(self, task: Task) -> None:
        ended = [task]
        for each in ended:
            for follower in self._followers.pop(each):
                self._missing[follower] -= 1
                if not self._missing[follower]:
                    del self._missing[follower]
                    self._starts.pop(follower)() if follower.launch else ended.append(follower)


@dataclass(eq=False)
class _CardState:
    """The state of a card while it carries out one command. `Machine` has only one such state."""

    rank: int | None
    rings: Rings
    free: FreeCores
    host: Task | None = None
    tasks: list[Task] = field(default_factory=list)
    unfinished: int = 0
    records: int = 0


class _NotYet(Exception):
    """An orchestrator is about to touch a tensor that these tasks, which have not ended, produce."""

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks


class Cards(Machine):
    graph: SharedGraph

    def __init__(
        self, program: Program, config: RunConfig, events: EventDispatcher, races: bool, session: Session
    ) -> None:
        distributed = checked(config.distributed_config)
        runtime = distributed.runtime if distributed.runtime != DEFAULT_RUNTIME else config.runtime or ""
        self._new_rings = partial(Rings, runtime, resolve_rings(config))
        host_rings = Rings(DEFAULT_RUNTIME, resolve_rings(config))  # The host has none, so nothing reads these.
        super().__init__(host_rings, config.case_timeout, events, program.arch, SharedGraph())
        self._program, self.world_size = program, len(distributed.device_ids)
        self.signals = Signals(self)
        self._rank_races = RankRaces(self.graph, self.signals)
        self.races = self.detector = self._rank_races if races else NoRaces(self.graph)
        self.dispatcher = Dispatcher(self, session)
        self.collective_calls: dict[object, list[Any]] = {}
        self.collectives_begun: Counter[object] = Counter()
        self._card: _CardState | None = None  # Whose orchestrator is running. None for the host's.
        self._ring_findings: list[Finding] = []
        self._host = self.agent.task

    # The host's orchestrator.

    def host_moment(self) -> Task:
        """A node for all that the host has done so far. A command that it gives now follows that, and nothing later."""
        moment = self._host
        assert moment
        self._host = self.graph.task({moment})
        return moment

    def allocate(self, *arguments: Any) -> View:
        view = super().allocate(*arguments)
        if self._card is None:  # The host allocates zeros.
            view.buffer.undef = None
        return view

    def finish(self) -> None:
        for command in self.dispatcher.seal():
            card = _CardState(command.rank, self._new_rings(), FreeCores(self.clusters, 2 * self.clusters))
            self.all_rings.append(card.rings)
            self.scheduler.add(
                Process(self, self._on_card(card, self._carry_out(command, card)), self.agent, command.loc)
            )
        self.scheduler.run()
        self.dispatcher.keep_windows()

    # The orchestrator of one card.

    def _on_card(self, card: _CardState, steps: Steps) -> Steps:
        """Runs `steps` with the machine set to this command's card."""
        while True:
            self._card, self.graph.rank, self.graph.records = card, card.rank, card.records
            self.rings, self.free, self._host = card.rings, card.free, card.host
            wait = next(steps, None)
            card.host, card.records = self._host, self.graph.records
            if wait is None:
                return
            yield wait

    def _carry_out(self, command: Command, card: _CardState) -> Steps:
        yield "earlier dispatches", lambda: all(each.end for each in [*command.after, command.behind] if each)
        self._host = self.graph.task({command.host, *(each.end for each in command.after if each.end)})
        self.agent = Agent(self._host)
        yield from command.steps()
        command.end = self.agent.task
        self._ring_findings += card.rings.findings(self.graph.records, command.loc)

    def join_tasks(self) -> Steps:
        """Wait for every task that this orchestrator has submitted, and go on as an agent that follows them all."""
        card = self._card
        assert card and self._host
        yield "its tasks", lambda: not card.unfinished
        self._host = self.graph.task({self._host, *card.tasks})
        self.agent = Agent(self._host)

    def start(
        self, launch: Launch, blocks: int, guard: Callable[[], Any] | None, *parts: tuple[Kernel, tuple[Any, ...]]
    ) -> Steps:
        """Run the task that was submitted last: now as far as it can go, and the rest when its turn comes."""
        card, task = self._card, self.agent.task
        assert card

        def ended() -> None:
            card.unfinished -= 1
            self.graph.end(task)

        job = Job(self, task, launch, 0, ()) if guard else self.job(launch, blocks, parts)
        steps = self._guarded(guard, launch, blocks, parts) if guard else job.steps()
        process = Process(self, steps, self.agent, launch.loc, job, ended=ended)
        card.tasks.append(task)
        card.unfinished += 1
        if self.graph.may_start(task):
            self.resume(process)
            self.scheduler.add(process) if process.wait else ended()
        else:
            self.graph.start_later(task, partial(self.scheduler.add, process))
        if card.unfinished:  # Staying close to the order of the source keeps few tensors alive.
            yield SOFT_WAIT, lambda: not card.unfinished

    def _guarded(self, guard: Callable[[], Any], launch: Launch, blocks: int, parts: Any) -> Steps:
        """A predicate is read when its task is about to start."""
        process = self.core
        assert process
        if guard():
            self.free = process.job.free
            process.job = self.job(launch, blocks, parts)
            yield "its start", lambda: True  # Resuming it sets the machine to the new job.
            yield from process.job.steps()

    def when_produced(self, access: Callable[..., T], *inputs: Any) -> Generator[Wait, None, T]:
        """An orchestrator's own read or write of a tensor, once the tasks that produce it have ended."""
        while True:
            try:
                return access(self, *inputs)
            except _NotYet as pending:
                tasks = pending.tasks
            yield "a tensor that a task produces", partial(self._have_ended, tasks)

    def _have_ended(self, tasks: Sequence[Task]) -> bool:
        return all(map(self.graph.has_ended, tasks))

    def _wait_on_host(self, view: View, after: set[Task]) -> None:
        edges.look_up(self.graph, [view], (), after)
        if not self.rings.whole_graph and not self._have_ended(list(after)):
            raise _NotYet(list(after))
        super()._wait_on_host(view, after)

    # What the run has shown.

    def explain(self, deadlock: Deadlock) -> list[Finding]:
        states = dict.fromkeys(range(self.world_size), "finished")
        states |= dict.fromkeys(self.dispatcher.idle_ranks(), "the host never dispatches anything to it")
        for wait in self.signals.unanswered:
            states[wait.by.agent.task.rank] = f"waiting at {wait.by.loc}"
        for process in reversed(deadlock.waiting):  # So that a rank is left with its earliest task.
            rank = process.agent.task.rank
            if process.job and process.wait and "free core" in process.wait[0] and rank is not None:
                states[rank] = (
                    f"task {process.job.launch.name!r} ({process.loc}) needs {process.wait[0]}, but {NO_FREE_CORE}"
                )
        bodies = (function.body for function in functions(self._program.entry))
        signalling = [stmt for body in bodies for stmt in applied(body, Trait.SIGNALS_RANKS)]
        notifies = [Loc(*stmt.loc) for stmt in signalling if stmt.effects.writes]
        return list(reports.deadlock(self.signals, states, notifies))

    def still_unordered(self, pairs: Collection[AddOrder]) -> list[AddOrder]:
        if not (suspects := [UnorderedPair(*pair, "warning") for pair in pairs]):
            return []
        return [each[:2] for each in HappensBefore(self.signals, suspects, lambda: None).races(suspects)]

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            self.expire()

    def findings(self, entry: Loc, stopped: bool) -> list[Finding]:
        found = [*self.found.values(), *self.dispatcher.findings(stopped)]
        if self.detector is self._rank_races or stopped:
            try:
                found += self._signal_findings()
            except Fault as fault:
                found += [] if stopped else [entry.finding(fault.code, fault.problem, **fault.details)]
        rings = {(each.file, each.line, each.severity): each for each in self._ring_findings}
        return [*found, *self._rank_races.found.values(), *rings.values()]

    def _signal_findings(self) -> Iterator[Finding]:
        suspects = list(self._rank_races.pairs.values())
        order = HappensBefore(self.signals, suspects, self._check_time)
        yield from reports.races(order, suspects, self._rank_races)
        yield from reports.possible_hangs(order)
        yield from reports.unordered_sets(order, self.signals)
        yield from reports.negative_counters(self.signals)
        yield from hangs_for_a_core(order, self.signals, self.clusters)
