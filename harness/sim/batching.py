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
from harness.ir.walk import defined_in, walk
from harness.sim import lockstep
from harness.sim.lockstep import BatchFrame, Code

FEWEST = 4  # Iterations in a batch.
_MOST = 256
_STACK_BYTES = 512 << 10  # The largest stack of tiles. A larger one would fall out of the processor's caches.
_PRODUCT_BYTES = 4 << 20  # A product's result is used soon after it is made.


class Summary(NamedTuple):
    """Of some statements, and of the functions that they call."""

    ops: int
    saved: float  # The microseconds that a batch may save for each iteration.
    most: int  # Iterations in a batch. 0 if there can be none.


class LoweredCode(Code, Protocol):
    names: dict[Var, str]
    stateful: set[nodes.Apply]
    summaries: dict[Function, Summary]

    def is_plain_call(self, launch: nodes.Launch) -> bool: ...


def _summary(code: LoweredCode, body: Body) -> Summary:
    ops, saved, most = 0, 0.0, _MOST
    for stmt in walk(body):
        if op := code.ops.get(stmt):
            unit, made = op.stmt.op.unit, op.result and op.result.type
            ops, saved = ops + 1, saved + op.cost * bool(op.form)
            orders_cores = op.machine and unit is Unit.CONTROL and not op.stmt.results
            if op.stmt.effects.waits or orders_cores or stmt in code.stateful:
                return Summary(0, 0, 0)
            if type(made) is TileType and unit is not Unit.MEMORY and any(type(each) is Var for each in op.inputs):
                most = min(most, (_PRODUCT_BYTES if unit is Unit.CUBE else _STACK_BYTES) // made.nbytes)
        elif not _can_run(code, stmt):
            return Summary(0, 0, 0)
        elif isinstance(stmt, nodes.Call | nodes.Launch):
            callee = stmt.function if isinstance(stmt, nodes.Call) else stmt.parts[0].kernel
            if callee not in code.summaries:
                code.summaries[callee] = _summary(code, callee.body)
            inner = code.summaries[callee]
            ops, saved, most = ops + inner.ops, saved + inner.saved, min(most, inner.most)
    return Summary(ops, saved, most)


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
        if any(not isinstance(var.type, TensorType) for var in self._carried):
            return 0, 0
        ops, saved, most = _summary(self.code, self.loop.body if self.loop else self.function.body)
        return max(FEWEST, math.ceil(lockstep.OP_COST * ops / saved)) if saved else 0, most

    def iterations(self, machine: Machine, steps: range, variables: dict[str, Any], loops: Loops) -> Iterator[int]:
        """Runs what it can of the loop in batches, and gives the indices that are left.

        `variables` are its locals. The `arrays` among them are replaced.
        """
        if not 0 < self._sizes[0] <= len(steps) or self in machine.unbatchable:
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
