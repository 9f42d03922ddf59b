"""Chooses the iterations that run in batches: the blocks of a launch, and the iterations of a loop.

A batch is only an attempt, which `sim.lockstep` makes. It changes nothing until it has run to its end (see
`card.speculation`), and if anything at all is raised in it, the lowered code runs those iterations one by one. So each
finding comes from the ordinary path.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from harness.card.batch import Varying
from harness.card.graph import Agent, Loops
from harness.card.machine import Machine
from harness.card.speculation import PendingArray, Speculation, Unbatchable
from harness.ir import nodes
from harness.ir.enums import FunctionType
from harness.ir.nodes import Body, Function, Stmt, Var
from harness.ir.types import TensorType
from harness.ir.walk import BODIES, bodies, defined_in, trip_count
from harness.sim import lockstep
from harness.sim.lockstep import MOST, BatchFrame, Code

FEWEST = 4  # Iterations in a batch.
_TRIPS = 8  # Are assumed of an inner loop whose bounds are not constants.
_BATCH_COST = 400  # Microseconds, to begin and to commit it.
_TASK_COST = 10  # What each iteration loses on a launch, as the commit submits tasks and logs their stores in turn.


class Summary(NamedTuple):
    """Of some statements, and of the functions that they call."""

    cost: float  # The microseconds that a batch takes, however few iterations it has.
    saved: float  # Those that it may save for each iteration.
    most: int  # Iterations in a batch. 0 if there can be none.


_NO_BATCH = Summary(0, 0, 0)
_NESTING = frozenset((*BODIES, nodes.Call, nodes.Allocate, nodes.Dispatch))  # The statements that `_can_run` must see.


class LoweredCode(Code, Protocol):
    names: dict[Var, str]
    summaries: dict[Function, Summary]

    def is_plain_call(self, launch: nodes.Launch) -> bool: ...


def _summary(code: LoweredCode, body: Body, written: set[Any]) -> Summary:
    """`written` gets the tensors that it stores to. A batch holds its stores back, so it cannot load them again."""
    cost, saved, most, op_of = 0.0, 0.0, MOST, code.ops.get
    for stmt in body:
        if op := op_of(stmt):
            cost, saved, most = cost + op.cost, saved + op.saves if op.form else saved, min(most, op.most)
            if not most or (op.only_reads and not written.isdisjoint(op.stmt.effects.reads)):
                return _NO_BATCH
            if op.machine:
                written.update(op.stmt.effects.writes)
        elif type(stmt) not in _NESTING:
            continue
        elif not _can_run(code, stmt):
            return _NO_BATCH
        else:
            times = (trip_count(stmt) or _TRIPS) if type(stmt) is nodes.For else 1
            for inner in _inner_summaries(code, stmt, written):
                cost, saved, most = cost + times * inner.cost, saved + times * inner.saved, min(most, inner.most)
            saved -= _TASK_COST * (type(stmt) is nodes.Launch)
            if not most:
                return _NO_BATCH
    return Summary(cost, saved, most)


def _inner_summaries(code: LoweredCode, stmt: Stmt, written: set[Any]) -> list[Summary]:
    if not isinstance(stmt, nodes.Call | nodes.Launch):
        return [_summary(code, each, written.copy() if type(stmt) is nodes.If else written) for each in bodies(stmt)]
    callee = stmt.function if isinstance(stmt, nodes.Call) else stmt.parts[0].kernel
    if callee not in code.summaries:
        code.summaries[callee] = _summary(code, callee.body, set())
    return [code.summaries[callee]]


def _can_run(code: LoweredCode, stmt: Stmt) -> bool:
    if isinstance(stmt, nodes.Launch):
        return stmt.predicate is None and code.is_plain_call(stmt)
    if isinstance(stmt, nodes.Allocate):
        return stmt.fill is None and not stmt.manual_dep
    return not isinstance(stmt, nodes.While | nodes.Lanes | nodes.Dispatch)


class Mentions(NamedTuple):
    """Where a loop stands among the lines of lowered code, and the variables of its function."""

    lines: dict[Var, list[int]]  # The first and the last line that names each.
    start: int
    stop: int


@dataclass(eq=False)
class BatchedBody:
    """A loop of a function, or with no `loop` the whole of a kernel, whose iterations are then its blocks."""

    code: LoweredCode
    function: Function
    loop: nodes.For | None = None
    depth: int = 0  # Of the runtime scopes around it.
    arrays: Sequence[Var] = ()  # Of task ids, which the loop carries. A batch may set their elements.
    mentions: Mentions | None = None

    @cached_property
    def _defined(self) -> set[Var]:
        return defined_in([self.loop] if self.loop else [])

    @cached_property
    def _carried(self) -> list[Var]:
        """The other variables that the loop assigns, and that are known outside it. They must be unchanged tensors."""
        lines, start, stop = self.mentions or Mentions({}, 0, 0)
        known = (var for var in self._defined if var in lines and var not in self.arrays)
        return [var for var in known if lines[var][0] < start or lines[var][1] >= stop]

    @cached_property
    def _summary(self) -> Summary:
        return _summary(self.code, self.loop.body if self.loop else self.function.body, set())

    @cached_property
    def fewest(self) -> float:
        """The iterations from which a batch is quicker. Infinite if none is."""
        cost, saved, most = self._summary
        fewest = max(FEWEST, lockstep.COST_FACTOR * (_BATCH_COST + cost) / (saved or 1))
        return math.inf if saved <= 0 < lockstep.COST_FACTOR or fewest > most else fewest

    def iterations(self, machine: Machine, steps: range, variables: dict[str, Any], loops: Loops) -> Iterator[int]:
        """Runs what it can of the loop in batches, and gives the indices that are left.

        `variables` are its locals. The `arrays` among them are replaced.
        """
        if len(steps) < self.fewest or self in machine.unbatchable:
            return iter(steps)
        if any(not isinstance(var.type, TensorType) for var in self._carried):
            machine.unbatchable.add(self)
            return iter(steps)
        names = self.code.names
        # A task that the loop submits is block 0, whichever block has run last.
        agent = Agent(machine.agent.task) if self.function.kind is FunctionType.Orchestration else machine.agent

        def given(var: Var) -> Any:
            if var in self._defined and var not in self._carried:  # It would have an earlier iteration's value.
                raise KeyError(var)
            return variables[names[var]]

        def run(batch: range) -> Speculation:
            assert self.loop
            speculation = Speculation(machine, [agent] * len(batch), loops)
            frame = BatchFrame(self.code, machine, speculation, given)
            frame.update((var, PendingArray(variables[names[var]], var)) for var in self.arrays)
            before = [frame[var] for var in self._carried]
            if frame.iterate(self.loop, Varying(list(batch)), self.depth) not in (None, nodes.Continue):
                raise Unbatchable
            if any(frame[var] is not value for var, value in zip(self._carried, before, strict=True)):
                raise Unbatchable
            for var in self.arrays:
                if frame[var].key is not var:
                    raise Unbatchable
                speculation.hand_back(frame[var], variables, names[var])
            return speculation

        return self._left_over(machine, steps, run)

    def blocks(
        self, machine: Machine, agents: Callable[[int], Agent], count: int, args: Sequence[Any]
    ) -> Iterator[int]:
        """Runs what it can of the launch in batches, and gives the blocks that are left."""
        given = {param.var: value for param, value in zip(self.function.params, args, strict=True)}

        def run(batch: range) -> Speculation:
            speculation = Speculation(machine, list(map(agents, batch)), None)
            BatchFrame(self.code, machine, speculation, given.__getitem__).run(self.function.body, 0)
            return speculation

        return self._left_over(machine, range(count), run)

    def _left_over(self, machine: Machine, steps: range, run: Callable[[range], Speculation]) -> Iterator[int]:
        may_batch = machine.batches and machine.races is machine.detector
        while may_batch and self not in machine.unbatchable and len(steps) >= FEWEST and len(steps) >= self.fewest:
            if time.monotonic() > machine.deadline:
                break
            size = -(-len(steps) // -(-len(steps) // self._summary.most))  # The last is as large as the others.
            try:
                speculation = run(steps[:size])
                speculation.check()
            except Exception:
                machine.unbatchable.add(self)
                break
            speculation.commit()
            del speculation  # The next batch can then reuse its memory.
            steps = steps[size:]
        return iter(steps)
