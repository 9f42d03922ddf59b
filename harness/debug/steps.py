"""Cuts a run into steps, numbered alike in every run, and keeps a trace of them: their values, and what made each.

A step is one execution of an op, with the accesses that it made. But an op that moves data between cards may store
several times, and may wait while other cores run. Each of its stores is then a step of its own, so that a later step
always has a higher number.
"""

from __future__ import annotations

import sys
import traceback
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

import numpy as np

from harness.card.graph import Agent, Task, indices, show_indices
from harness.card.memory import Access, AccessKind, Buffer, View
from harness.card.values import Partial
from harness.ir.enums import FunctionType
from harness.ir.nodes import Apply, Call, Copy, Expr, Function, Launch, Loc, Program, Return, Var
from harness.ir.op import Trait
from harness.ir.signals import Transfer
from harness.ir.types import TileType
from harness.ir.walk import functions, statements, walk
from harness.sim.listeners import Listener, RunView
from harness.sim.lower import is_lowered, positions

Block = tuple[int, int]  # The position of a task among those submitted, and one of its blocks.
Accesses = list[tuple[AccessKind, View, int]]  # Each with the number of steps that had ended before it.


class Moment(NamedTuple):
    """Where a run is: which core is running, and in which iteration of its loops."""

    agent: Agent | None  # None in the orchestrator.
    lane: int
    rank: int | None  # Only in a run with a host orchestrator.
    inner_loops: dict[str, Any]  # The indices of the loops in the running kernel, or else in the orchestrator.

    @property
    def loops(self) -> dict[str, Any]:
        """The indices of all the loops, those around the kernel's launch included."""
        return {**indices(self.agent.task.loops if self.agent else None), **self.inner_loops}

    def __str__(self) -> str:
        rank = "" if self.rank is None else f" on rank {self.rank}"
        who = self.agent.describe() if self.agent else f"the orchestrator{rank}"
        return f"{who} with {show_indices(self.inner_loops)}" if self.inner_loops else who


def now(run: RunView, in_kernel: bool) -> Moment:
    frames = dropwhile(lambda pair: not is_lowered(pair[0]), traceback.walk_stack(sys._getframe()))
    running = positions(takewhile(lambda pair: is_lowered(pair[0]), frames))
    own = [each for each in running if not (in_kernel and each.function.kind is FunctionType.Orchestration)]
    loops = {name: value for each in reversed(own) for name, value in each.loops.items()}
    return Moment(run.agent if in_kernel else None, run.lane, run.agent.task.rank, loops)


class StepEvent(NamedTuple):
    number: int
    stmt: Apply
    agent: Agent
    accesses: Accesses
    inputs: tuple[Any, ...] | None = None  # None if the op has not ended.
    results: tuple[Any, ...] = ()


class Stepper(Listener):
    def stepped(self, event: StepEvent) -> None:
        raise NotImplementedError

    def wants(self, stmt: Apply, agent: Agent) -> bool:
        """Whether `stepped` is to be called for an op that touched no memory."""
        raise NotImplementedError

    def started(self, run: RunView, program: Program) -> None:
        self._run, self._number = run, 0
        self.tasks: dict[Task, int] = {}
        self._accesses: dict[object, Accesses] = defaultdict(list)  # By core, since its last step.
        self._stored: tuple[object, Agent, Loc] | None = None  # The last store, if it belongs to no step yet.
        self._ops_at = {id(x.loc): x for x in statements(program) if isinstance(x, Apply) and x.effects.machine}

    def submitted(self, task: Task) -> None:
        self.tasks[task] = len(self.tasks)

    def block(self, agent: Agent) -> Block:
        """What the orchestrator does counts as a block of the next task."""
        return (self.tasks[agent.task], agent.block) if agent.task in self.tasks else (len(self.tasks), -1)

    def accessed(self, access: Access) -> None:
        loc = access.site.loc
        if access.kind == "add" and (stmt := self._ops_at.get(id(loc))) and stmt.op.has(Trait.COLLECTIVE):
            return  # A signal of its barrier. What it read before that belongs to its next store of data.
        core = self._run.core
        if self._stored and (access.kind == "read" or self._stored[0] is not core):
            self._end_store()
        self._accesses[core].append((access.kind, access.view, self._number))
        if access.kind != "read":
            self._stored = core, access.agent, loc

    def applied(self, stmt: Apply, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        core, agent = self._run.core, self._run.agent
        if self._stored and (self._stored[0] is not core or self._stored[2] is not stmt.loc):
            self._end_store()
        self._stored, accesses = None, self._accesses.pop(core, None)
        if accesses or self.wants(stmt, agent):
            self.stepped(StepEvent(self._number, stmt, agent, accesses or [], inputs, results))
        self._number += 1

    def ended(self, run: RunView) -> None:
        if self._stored:
            self._end_store()

    def _end_store(self) -> None:
        assert self._stored
        (core, agent, loc), self._stored = self._stored, None
        self.stepped(StepEvent(self._number, self._ops_at[id(loc)], agent, self._accesses.pop(core)))
        self._number += 1


MAX_STEPS = 40_000
MAX_BYTES = 256 << 20


class Ref(NamedTuple):
    """Names one of the `values` of a step, without keeping the step alive."""

    number: int
    which: int


@dataclass(slots=True, eq=False)
class TraceStep:
    """One execution of an op."""

    number: int  # Of steps before it.
    stmt: Apply
    moment: Moment
    inputs: tuple[Any, ...]
    sources: list[tuple[int, Ref]]  # For a position in `inputs`, where it came from. A list of offsets has several.
    reads: list[tuple[View, int]]  # Each with the number of steps that had ended before it.
    writes: list[View]
    added: bool  # Its writes are atomic adds.
    values: list[Any]  # Its results; a tile that it changed in place, if any; and then what each of `writes` holds.
    received: list[tuple[Ref, int]]  # What other cores sent it, each with the sender's lane.
    size: int

    def written(self, which: int) -> View | None:
        position = which - (len(self.values) - len(self.writes))
        return self.writes[position] if position >= 0 else None


def _has_identity(value: Any) -> bool:
    return isinstance(value, np.ndarray | Partial | View)


def _handed_over(program: Program) -> dict[Var, list[Expr[Any]]]:
    """The variables that no op assigns, each with those that it takes its value from."""
    given: dict[Any, list[Expr[Any]]] = defaultdict(list)
    for stmt in statements(program):
        pairs: list[tuple[Any, Any]] = []
        if isinstance(stmt, Copy):
            pairs += zip(stmt.targets, stmt.values, strict=True)
        elif isinstance(stmt, Call) and isinstance(last := stmt.function.body[-1], Return):
            pairs += zip([param.var for param in stmt.function.params], stmt.args, strict=True)
            pairs += zip(stmt.results, last.values, strict=True)
        for part in stmt.parts if isinstance(stmt, Launch) else ():
            pairs += zip([param.var for param in part.kernel.params], part.args, strict=True)
        for target, value in pairs:
            given[target].append(value)
    return given


class RunTrace:
    """Keeps the newest steps that fit in `MAX_STEPS` and `MAX_BYTES`.

    A tile or a view is followed by its identity. A number has none, so it is followed by its variable.
    """

    def __init__(self, run: RunView, program: Program) -> None:
        self.program, self._run = program, run
        self.function_of: dict[Any, Function] = {
            stmt: function for function in functions(program.entry) for stmt in walk(function.body)
        }
        self.steps: OrderedDict[int, TraceStep] = OrderedDict()  # By number, oldest first.
        self.stores: dict[Buffer, deque[Ref]] = defaultdict(deque)  # Oldest first.
        self.forgotten: set[str] = set()  # The names of the buffers of which a store is no longer kept.
        self._size = 0
        self._made: dict[int, Ref] = {}  # By the id of a value.
        self._latest: dict[Any, Ref] = {}  # By variable.
        self._handed_over = _handed_over(program)
        self._candidates: dict[Var, list[Any]] = {}
        self._sent: dict[object, dict[int, list[Ref | None]]] = defaultdict(lambda: defaultdict(list))
        self._taken = Counter[object]()

    @property
    def is_full(self) -> bool:
        return len(self.steps) > MAX_STEPS or self._size > MAX_BYTES

    def record(self, event: StepEvent) -> None:
        number, stmt, agent, accesses, given, results = event
        inputs, received = given or (), self._exchange(stmt, given) if given is not None else []
        if not (results or accesses):
            return
        writes = [view.on_host() for access, view, _ in accesses if access != "read"]
        own = [*results, *inputs[: stmt.effects.changes_a_tile]]
        if not (accesses or received) and all(self._source_of(value) for value in own):
            return  # It only hands on a value that another op made.
        step = TraceStep(
            number,
            stmt,
            Moment(agent, 0, agent.task.rank, {}) if given is None else now(self._run, stmt.in_kernel),
            inputs,
            self._sources(stmt, inputs) if inputs else [],
            [(view, before) for access, view, before in accesses if access == "read"],
            writes,
            any(access == "add" for access, _, _ in accesses),
            [*own, *(view.data.copy() for view in writes)],
            received,
            sum(var.type.nbytes for var in stmt.results if isinstance(var.type, TileType))
            + sum(2 * view.data.nbytes for view in writes),
        )
        self.steps[number] = step
        self._size += step.size
        for which, value in enumerate(own):
            if _has_identity(value):
                self._made[id(value)] = Ref(number, which)
            else:
                self._latest[stmt.results[which]] = Ref(number, which)
        for which, view in enumerate(writes, len(own)):
            self.stores[view.buffer].append(Ref(number, which))

    def forget_oldest(self) -> None:
        _, step = self.steps.popitem(last=False)
        self._size -= step.size
        for view in step.writes:
            self.forgotten.add(view.buffer.name)
            self.stores[view.buffer].popleft()
            if not self.stores[view.buffer]:
                del self.stores[view.buffer]
        for value in step.values:
            if self._made.get(id(value), Ref(-1, 0)).number == step.number:
                del self._made[id(value)]

    def _source_of(self, value: Any) -> Ref | None:
        return self._made.get(id(value))

    def _sources(self, stmt: Apply, inputs: tuple[Any, ...]) -> list[tuple[int, Ref]]:
        found = []
        for position, (operand, value) in enumerate(zip(stmt.inputs, inputs, strict=True)):
            for var, each in zip(operand, value, strict=True) if isinstance(operand, tuple) else [(operand, value)]:
                if isinstance(var, Var):
                    source = self._source_of(each) if _has_identity(each) else self._source_of_number(var, each)
                    if source:
                        found.append((position, source))
        return found

    def _source_of_number(self, var: Var, value: Any) -> Ref | None:
        if var not in self._candidates:
            found: list[Any] = [var]
            for each in found:
                found += [given for given in self._handed_over.get(each, ()) if given not in found]
            self._candidates[var] = found
        refs = (self._latest[each] for each in self._candidates[var] if each in self._latest)
        same = (ref for ref in refs if ref.number in self.steps and self.steps[ref.number].values[ref.which] is value)
        return max(same, default=None)

    def _exchange(self, stmt: Apply, inputs: tuple[Any, ...]) -> list[tuple[Ref, int]]:
        """Notes what the op sends to another core, and gives what it takes: the n-th tile of each sender."""
        signal, agent, lane = stmt.effects.signal, self._run.agent, self._run.lane
        channel: object
        if isinstance(signal, Transfer):
            channel, sends, takes = (signal.pipe, signal.direction), signal.pushes, not signal.pushes
        elif stmt.op.has(Trait.CROSSES_LANES) and stmt.results[0].type.nbytes > stmt.inputs[0].type.nbytes:  # type: ignore[union-attr]
            channel, sends, takes = stmt, True, lane == 1
        else:
            return []
        key = agent.task, agent.block, channel
        if sends:
            self._sent[key][lane].append(self._source_of(inputs[0]))
        if not takes:
            return []
        turn = self._taken[key, lane]
        self._taken[key, lane] += 1
        return [(ref, sender) for sender, refs in self._sent[key].items() for ref in refs[turn : turn + 1] if ref]
