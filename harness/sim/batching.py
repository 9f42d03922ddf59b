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
from harness.ir.op import Unit
from harness.ir.types import TensorType, TileType
from harness.ir.walk import BODIES, bodies, defined_in, trip_count
from harness.sim import lockstep
from harness.sim.lockstep import BatchFrame, Code

FEWEST = 4  # Iterations in a batch.
_MOST = 256
_TRIPS = 8  # Are assumed of an inner loop whose bounds are not constants.
_BATCH_COST = 150  # Microseconds, to begin and to commit it.
_STACK_BYTES = 1 << 20  # The largest stack of tiles. A larger one would fall out of the processor's caches.
_PRODUCT_BYTES = 4 << 20  # A product's result is used soon after it is made.


class Summary(NamedTuple):
    """Of some statements, and of the functions that they call."""

    cost: float  # The microseconds that a batch takes, however few iterations it has.
    saved: float  # Those that it may save for each iteration.
    most: int  # Iterations in a batch. 0 if there can be none.


_NO_BATCH = Summary(0, 0, 0)
_NESTING = frozenset((*BODIES, nodes.Call, nodes.Allocate, nodes.Dispatch))  # The statements that `_can_run` must see.


class LoweredCode(Code, Protocol):
    names: dict[Var, str]
    stateful: set[nodes.Apply]
    summaries: dict[Function, Summary]

    def is_plain_call(self, launch: nodes.Launch) -> bool: ...


def _summary(code: LoweredCode, body: Body, written: set[Any]) -> Summary:
    """`written` gets the tensors that it stores to. A batch holds its stores back, so it cannot load them again."""
    cost, saved, most = 0.0, 0.0, _MOST
    for stmt in body:
        if op := code.ops.get(stmt):
            effects, unit, made = op.stmt.effects, op.stmt.op.unit, op.result and op.result.type
            cost, saved = cost + op.cost, saved + op.saves * bool(op.form)
            if effects.waits or stmt in code.stateful or (op.machine and unit is Unit.CONTROL and not op.stmt.results):
                return _NO_BATCH
            if op.only_reads and not written.isdisjoint(effects.reads):
                return _NO_BATCH
            written.update(effects.writes)
            if type(made) is TileType and unit is not Unit.MEMORY and Var in map(type, op.inputs):
                most = min(most, (_PRODUCT_BYTES if unit is Unit.CUBE else _STACK_BYTES) // made.nbytes)
        elif type(stmt) not in _NESTING:
            continue
        elif not _can_run(code, stmt):
            return _NO_BATCH
        else:
            times = (trip_count(stmt) or _TRIPS) if type(stmt) is nodes.For else 1
            for inner in _inner_summaries(code, stmt, written):
                cost, saved, most = cost + times * inner.cost, saved + times * inner.saved, min(most, inner.most)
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
    def _sizes(self) -> tuple[int, int]:
        """The fewest iterations for which a batch is quicker, and the most that it takes. Both are 0 if it cannot."""
        cost, saved, most = _summary(self.code, self.loop.body if self.loop else self.function.body, set())
        if saved <= 0 < lockstep.COST_FACTOR or not most:
            return 0, 0
        return max(FEWEST, math.ceil(lockstep.COST_FACTOR * (_BATCH_COST + cost) / (saved or 1))), most

    def iterations(self, machine: Machine, steps: range, variables: dict[str, Any], loops: Loops) -> Iterator[int]:
        """Runs what it can of the loop in batches, and gives the indices that are left.

        `variables` are its locals. The `arrays` among them are replaced.
        """
        if not 0 < self._sizes[0] <= min(len(steps), self._sizes[1]) or self in machine.unbatchable:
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
        fewest, most = self._sizes
        may_batch = machine.batches and machine.races is machine.detector
        while may_batch and self not in machine.unbatchable and 0 < fewest <= min(len(steps), most):
            if time.monotonic() > machine.deadline:
                break
            size = -(-len(steps) // -(-len(steps) // most))  # So that the last batch is as large as the others.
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
