"""Runs a program again, to get a trace of the ops that lead to one of its values.

A small run is traced whole. When the trace overflows, the rest of that run only logs which task touches which bytes. A
second run then traces just the tasks whose stores can reach the value, and stops there.
"""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from harness.card.graph import Agent
from harness.card.memory import Buffer, View
from harness.core.finding import CaseError
from harness.debug.steps import Block, RunTrace, StepEvent, Stepper, TraceStep
from harness.ir.nodes import Apply, Program
from harness.sim.listeners import Listener, RunView
from harness.sim.run import Finished

MAX_SECONDS = 60.0  # For all the explanations of one execution.
MAX_ACCESSES = 1_000_000
_TASKS_TRACED = 512  # With more, a run that skips most of them costs less than to trace them all.


class Goal(NamedTuple):
    """The element that the op with this number stored at one byte of a buffer."""

    number: int
    buffer: str
    address: int

    def on(self, trace: RunTrace) -> tuple[TraceStep, int, tuple[int, ...]]:
        if step := trace.steps.get(self.number):
            for which in range(len(step.values)):
                view = step.written(which)
                if view and view.buffer.name == self.buffer and (places := np.argwhere(view.covers(self.address))).size:
                    return step, which, tuple(places[0].tolist())
        raise CutShort("the op that made it only hands on another's value")


class CutShort(Exception):
    """An explanation cannot be finished. The text says why, and completes "..., as"."""


class _Arrived(Exception):
    pass


class Reruns:
    """`launch(listener, seconds)` runs the program on the same arguments. The first run took `seconds`."""

    def __init__(self, launch: Callable[[Listener, float], Finished], seconds: float) -> None:
        self._launch, self._seconds = launch, seconds
        self._deadline: float | None = None

    def seconds_left(self) -> float:
        self._deadline = self._deadline or time.monotonic() + MAX_SECONDS
        return self._deadline - time.monotonic()

    def can_afford_one(self) -> bool:
        return self.seconds_left() > self._seconds

    def run(self, listener: Listener) -> Finished:
        too_long = CutShort(f"running the case again would take more than the {MAX_SECONDS:g} s that are allowed")
        if not self.can_afford_one():
            raise too_long
        try:
            return self._launch(listener, self.seconds_left())
        except CaseError as error:
            raise too_long if self.seconds_left() <= 0 else CutShort(f"a second run stopped: {error}") from None

    def trace(self, log: AccessLog, number: int) -> RunTrace:
        """A trace that has the step with this number, and as much as fits of what leads to that step."""
        if log.trace:
            return log.trace
        tracer = _SelectiveTracer(log.blocks_leading_to(number), log.first_block_logged, number)
        with suppress(_Arrived):
            self.run(tracer)
        return tracer.trace


class LoggedAccess(NamedTuple):
    number: int
    block: Block
    stores: bool
    buffer: int  # Its id. If a later buffer takes the same id, the worst is that one more task is traced.
    low: int
    high: int


class AccessLog(Stepper):
    """Listens to the first rerun. `stores` has each store to the buffers with these names, by the number of its op."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def started(self, run: RunView, program: Program) -> None:
        super().started(run, program)
        self.trace: RunTrace | None = RunTrace(run, program)
        self.stores: dict[Buffer, list[tuple[int, View]]] = defaultdict(list)
        self._log: deque[LoggedAccess] = deque(maxlen=MAX_ACCESSES)

    def wants(self, stmt: Apply, agent: Agent) -> bool:
        return self.trace is not None

    def stepped(self, event: StepEvent) -> None:
        for access, view, _ in event.accesses:
            if view.buffer.history is not None:  # Else no task stores to it.
                view, stores = view.on_host(), access != "read"
                self._log.append(
                    LoggedAccess(event.number, self.block(event.agent), stores, id(view.buffer), *view.span())
                )
                if stores and view.buffer.name in self._names:
                    self.stores[view.buffer].append((event.number, view))
        if self.trace:
            self.trace.record(event)
            if self.trace.is_full or len(self.tasks) > _TASKS_TRACED:
                self.trace = None

    def last_store(self, buffer: Buffer, address: int) -> Goal | None:
        for number, view in reversed(self.stores.get(buffer, ())):
            low, high = view.span()
            if low <= address < high and view.covers(address).any():
                return Goal(number, buffer.name, address)
        return None

    @property
    def first_block_logged(self) -> Block:
        return self._log[0].block if len(self._log) == MAX_ACCESSES else (0, -1)

    def blocks_leading_to(self, number: int) -> set[Block]:
        blocks: set[Block] = set()
        wanted: dict[int, set[tuple[int, int]]] = defaultdict(set)  # By buffer, the spans that those blocks read.
        for logged in reversed(self._log):
            if logged.number == number or (
                logged.stores
                and any(low < logged.high and logged.low < high for low, high in wanted.get(logged.buffer, ()))
            ):
                blocks.add(logged.block)
            if logged.block in blocks and logged.number <= number:
                spans = wanted[logged.buffer]
                spans.add((logged.low, logged.high))  # A store counts too, as it may be an atomic add.
                if len(spans) > 64:
                    wanted[logged.buffer] = {(min(spans)[0], max(high for _, high in spans))}
        return blocks


class _SelectiveTracer(Stepper):
    """Listens to the second rerun. It traces `blocks`, and the blocks that are older than the first rerun's log."""

    def __init__(self, blocks: set[Block], first_logged: Block, last: int) -> None:
        self._blocks, self._first_logged, self._last = blocks, first_logged, last
        self._launches = {task for task, _ in blocks}

    def started(self, run: RunView, program: Program) -> None:
        super().started(run, program)
        self.trace = RunTrace(run, program)

    def wants(self, stmt: Apply, agent: Agent) -> bool:
        if not stmt.in_kernel:  # An orchestrator works out the arguments of a task just before it submits it.
            return len(self.tasks) in self._launches or bool(stmt.effects.writes)
        block = self.block(agent)
        return block in self._blocks or block < self._first_logged

    def stepped(self, event: StepEvent) -> None:
        if self.wants(event.stmt, event.agent) or self.block(event.agent) in self._blocks:
            self.trace.record(event)
            if event.number == self._last:
                raise _Arrived
            while self.trace.is_full:
                self.trace.forget_oldest()
