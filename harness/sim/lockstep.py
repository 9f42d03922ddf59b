"""Goes through the IR once for all the iterations of a batch.

What is the same in all of them is computed once, integers that differ are index arrays, and tiles that differ are
stacked (see `card.batch`). Where a branch or the bounds of a loop differ, the iterations split into groups, which join
again afterwards.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from harness.card.batch import LARGEST_GATHERED, Indices, Lazy, Padded, Varying, Windows, column, indices, varying
from harness.card.machine import Machine, Submission
from harness.card.partials import Partials
from harness.card.patches import Patched, joined, taken
from harness.card.products import Accumulators
from harness.card.speculation import Group, LoopStack, PendingArray, PrivateTensor, Speculation, Unbatchable
from harness.card.undefined import Origins
from harness.card.values import Data, Shortcut
from harness.core.dtypes import DataType
from harness.ir import nodes
from harness.ir.nodes import Body, Const, Function, Stmt, Var
from harness.ir.op import Unit
from harness.ir.types import TileType

_VARYING = frozenset((Varying, Indices, Lazy, Padded, Partials, Patched, Windows, Accumulators, PendingArray))

MOST = 256  # Iterations in a batch.
_STACK_BYTES = 1 << 20  # The largest stack of tiles. A larger one would fall out of the processor's caches.
_PRODUCT_BYTES = 4 << 20  # A product's result is used soon after it is made.

# Rough times in microseconds, which decide only whether a batch is tried and kept on with.
COST_FACTOR = 1.0  # Of all that a batch costs. With 0, whatever can be batched is.
_SPLIT_COST, _GREATEST_LOSS = 80, 1000
_ITEM_COST = 0.5  # What each iteration pays, on top of the plain cost, for an op that has no batched form.
_TURNS = 8  # After each so many, a loop's loss is projected to its end.


def _times(stmt: nodes.Apply) -> tuple[float, float]:
    """What the op costs a batch, and what that saves of each iteration."""
    types = (each.type for each in (*stmt.inputs, *stmt.results) if type(each) is Var)
    unit, tiles = stmt.op.unit, [each for each in types if type(each) is TileType]
    size = tiles[-1].nbytes if tiles else 0
    if unit is Unit.CUBE and len(tiles) > 1:  # Most is saved on converting a large right operand, in a chain.
        converted = math.prod(tiles[1].shape) * (tiles[1].dtype is not DataType.FP32)
        return (25, 5 + converted / 4096) if tiles[1].nbytes > LARGEST_GATHERED else (70, 5)
    if unit is Unit.SCALAR:
        return (12, 1.5) if stmt.effects.machine else (3, 0.15)
    if stmt.effects.writes:
        return 40, 10 - size / 16384  # The plain one is checked for races on its own.
    if stmt.effects.machine:
        return 12, 3 - (size / 4096 if size <= LARGEST_GATHERED else 0)  # A batch copies a small tile once more.
    is_stacked = unit is not Unit.MEMORY and Var in map(type, stmt.inputs)
    return 5, 1.5 - is_stacked * size / 8192  # A stack falls out of the nearest cache.


def _most(stmt: nodes.Apply) -> int:
    """The iterations that a batch with this op may have. 0 if it must run in its turn."""
    unit, effects = stmt.op.unit, stmt.effects
    if effects.waits or (effects.machine and unit is Unit.CONTROL and not stmt.results):
        return 0
    made = stmt.results[0].type if len(stmt.results) == 1 else None
    if type(made) is TileType and unit is not Unit.MEMORY and Var in map(type, stmt.inputs):
        return (_PRODUCT_BYTES if unit is Unit.CUBE else _STACK_BYTES) // made.nbytes
    return MOST


class BatchedOp:
    """A call of an op, with all that a batch asks of it."""

    __slots__ = ("cost", "form", "general", "inputs", "machine", "most", "only_reads", "result", "saves", "stmt")

    def __init__(self, stmt: nodes.Apply, meaning: Callable[..., Any], is_stateful: bool) -> None:
        self.stmt, self.inputs, self.machine = stmt, stmt.inputs, stmt.effects.machine
        self.general, self.form = (
            (meaning.general, meaning.batched) if isinstance(meaning, Shortcut) else (meaning, None)
        )
        self.only_reads = bool(stmt.effects.reads) and not stmt.effects.writes
        self.result = stmt.results[0] if len(stmt.results) == 1 else None
        self.cost, self.saves = _times(stmt)
        self.most = 0 if is_stateful else _most(stmt)


class Code(Protocol):
    """What a batch needs of the lowered program."""

    ops: dict[Stmt, BatchedOp]  # A call that has none is dead code.
    submissions: dict[nodes.Launch, Submission]
    origins: Origins

    def number(self, constant: Const) -> object: ...
    def element(self, dtype: DataType) -> np.dtype[Any]: ...


class BatchFrame(dict[Any, Any]):
    """The variables of one function, for one group of iterations. `outer` gives those that it has not assigned."""

    def __init__(self, code: Code, machine: Machine, speculation: Speculation, outer: Callable[[Var], Any]) -> None:
        self[None] = None
        self._code, self._machine, self._speculation, self._outer = code, machine, speculation, outer
        self._size = speculation.group.size
        self._assigned: set[Var] = set()  # The merge variables among its own.
        self._returned: Sequence[Any] = ()

    def __missing__(self, operand: Any) -> Any:
        if type(operand) is tuple:
            parts = tuple(map(self.__getitem__, operand))
            return indices(parts, self._size) if Varying in map(type, parts) else parts
        value = self[operand] = self._code.number(operand) if type(operand) is Const else self._outer(operand)
        return value

    def _inner(self, outer: Callable[[Var], Any]) -> BatchFrame:
        return BatchFrame(self._code, self._machine, self._speculation, outer)

    def run(self, body: Body, depth: int) -> type[Stmt] | None:
        """Gives the kind of statement that left the body early, if one did. `depth` is that of the runtime scope."""
        allocated: list[PrivateTensor] = []  # The tensors that one block creates are allocated by one task.
        op_of, apply = self._code.ops.get, self._apply
        for stmt in body:
            if op := op_of(stmt):
                apply(op)
            elif type(stmt) is nodes.Allocate:
                if not allocated:
                    self._speculation.admit(stmt.loc, depth, allocated)
                allocated.append(self._allocate(stmt))
            elif (step := _STEPS[type(stmt)]) and (left := step(self, stmt, depth)):
                return left
        return None

    def _copy(self, stmt: nodes.Copy, depth: int) -> None:
        self._assigned.update(stmt.targets)
        self.update(zip(stmt.targets, [*map(self.__getitem__, stmt.values)], strict=True))

    def _return(self, stmt: nodes.Return, depth: int) -> type[Stmt]:
        self._returned = [*map(self.__getitem__, stmt.values)]
        return nodes.Return

    def _scope(self, stmt: nodes.RuntimeScope, depth: int) -> type[Stmt] | None:
        self._speculation.open_scope(depth + 1)
        return self.run(stmt.body, depth + 1)

    def _apply(self, op: BatchedOp) -> None:
        inputs, speculation = [*map(self.__getitem__, op.inputs)], self._speculation
        result: Any = NotImplemented
        if not _VARYING.isdisjoint(map(type, inputs)) or (op.machine and PrivateTensor in map(type, inputs)):
            if op.form:
                result = op.form(speculation, *inputs)
        elif not op.machine:
            result = op.general(*inputs)
        elif op.only_reads:
            result = op.general(speculation, *inputs)
        if result is NotImplemented:
            speculation.spent += op.cost + self._size * _ITEM_COST
            results = self._one_by_one(op, inputs)
            columns = [results] if op.result else zip(*results, strict=True) if op.stmt.results else []
            self.update(zip(op.stmt.results, (varying(list(each)) for each in columns), strict=True))
            return
        speculation.spent += op.cost
        speculation.saved += self._size * op.saves
        if op.result:
            self[op.result] = result
        elif op.stmt.results:
            self.update(zip(op.stmt.results, result, strict=True))

    def _one_by_one(self, op: BatchedOp, inputs: list[Any]) -> list[Any]:
        speculation, meaning = self._speculation, op.general
        if not op.machine:
            return list(map(meaning, *(column(each, self._size) for each in inputs)))
        if not op.stmt.effects.writes:
            inputs = [speculation.as_views(each) if type(each) is PrivateTensor else each for each in inputs]
        results = []
        for item, *values in zip(speculation.group.items, *(column(each, self._size) for each in inputs), strict=True):
            speculation.agent, speculation.items = speculation.agents[item], (item,)
            results.append(meaning(speculation, *values))
        speculation.items = speculation.group.items
        return results

    def _call(self, stmt: nodes.Call, depth: int) -> None:
        self.update(zip(stmt.results, self._enter(stmt.function, stmt.args), strict=True))

    def _enter(self, function: Function, args: Sequence[Any]) -> Sequence[Any]:
        given = {param.var: self[each] for param, each in zip(function.params, args, strict=True)}
        frame = self._inner(given.__getitem__)
        frame.run(function.body, 0)
        return frame._returned

    def _branch(self, stmt: nodes.If, depth: int) -> type[Stmt] | None:
        condition = self[stmt.condition]
        if not isinstance(condition, Varying):
            return self.run(stmt.then if condition else stmt.otherwise, depth)
        holds = np.array([*map(bool, condition)]) if (tested := condition.array) is None else tested.astype(bool)
        if (count := np.count_nonzero(holds)) in (0, self._size):
            return self.run(stmt.then if count else stmt.otherwise, depth)
        self._split(holds, lambda frame: frame.run(stmt.then, depth), lambda frame: frame.run(stmt.otherwise, depth))
        return None

    def _loop(self, loop: nodes.For, depth: int) -> type[Stmt] | None:
        bounds = self[loop.bounds]
        if type(bounds) is tuple:
            steps, before = range(*bounds), self._speculation.spent - self._speculation.saved
            for done, index in enumerate(steps):
                if done and not done % _TURNS:
                    self._give_up_at(
                        (self._speculation.spent - self._speculation.saved - before) * (len(steps) / done - 1)
                    )
                if (left := self.iterate(loop, index, depth)) in (nodes.Break, nodes.Return):
                    return nodes.Return if left is nodes.Return else None
            return None
        self._unequal_loops(loop, [range(*each) for each in bounds.each], depth)
        return None

    def _give_up_at(self, loss: float) -> None:
        """To give up costs as much as doing again, one by one, what the batch has done."""
        if COST_FACTOR * loss > _GREATEST_LOSS + self._speculation.saved:
            raise Unbatchable

    def _unequal_loops(self, loop: nodes.For, ranges: list[range], depth: int) -> None:
        """All iterations of the batch go round together while they can, and then those with longer loops go on."""
        speculation, lengths = self._speculation, [*map(len, ranges)]
        shortest, spent, saved = min(lengths), speculation.spent, speculation.saved
        for turn in range(shortest):
            if self.iterate(loop, varying([each[turn] for each in ranges]), depth) not in (None, nodes.Continue):
                raise Unbatchable
            if not turn:  # Each later turn costs as much, however few iterations are left in it.
                spent, saved = speculation.spent - spent, (speculation.saved - saved) / self._size
                self._give_up_at(spent * (max(lengths) - 1) - saved * (sum(lengths) - self._size))
        if longer := [each[shortest:] for each in ranges if len(each) > shortest]:
            goes_on = np.array([len(each) > shortest for each in ranges])
            self._split(goes_on, lambda frame: frame._unequal_loops(loop, longer, depth), lambda _: None)

    def iterate(self, loop: nodes.For, index: Any, depth: int) -> type[Stmt] | None:
        speculation, outside = self._speculation, self._speculation.loops
        self._give_up_at(speculation.spent - speculation.saved)
        if time.monotonic() > self._machine.deadline:
            raise Unbatchable
        self[loop.index] = index
        speculation.loops = LoopStack(outside, loop.index.name, index, speculation.group)
        left = self.run(loop.body, depth)
        speculation.loops = outside
        return left

    def _split(self, chosen: Data, first: Callable[[BatchFrame], Any], second: Callable[[BatchFrame], Any]) -> None:
        """Run `first` for the chosen iterations and `second` for the others, and join what they assign."""
        speculation, whole = self._speculation, self._speculation.group
        speculation.spent += _SPLIT_COST
        sides, groups, frames = (chosen.nonzero()[0], (~chosen).nonzero()[0]), [], []
        for positions, run in zip(sides, (first, second), strict=True):
            items = speculation.items = [*map(whole.items.__getitem__, positions.tolist())]
            speculation.group = Group(items)
            frame = self._inner(partial(self._taken, positions, items))
            if run(frame):
                raise Unbatchable
            groups.append(items)
            frames.append(frame)
        speculation.group, speculation.items = whole, whole.items
        for var in frames[0]._assigned | frames[1]._assigned:
            self._assigned.add(var)
            try:
                parts = (sides[0], frames[0][var]), (sides[1], frames[1][var])
            except KeyError:  # Some iterations have no value for it, so a later use raises too.
                continue
            self[var] = joined(parts, groups, whole.items)

    def _taken(self, positions: Data, items: list[int], var: Var) -> Any:
        return taken(self[var], positions, items)

    def _allocate(self, stmt: nodes.Allocate) -> PrivateTensor:
        shape = self[stmt.shape]
        if type(shape) is not tuple:
            raise Unbatchable
        dtype, origin = (
            self._code.element(stmt.result.type.dtype),
            self._code.origins.number(stmt.loc, stmt.why_undefined),
        )
        tensor = self[stmt.result] = PrivateTensor(shape, dtype, origin, self._speculation.group)
        return tensor

    def _launch(self, launch: nodes.Launch, depth: int) -> None:
        speculation, submission, outside = self._speculation, self._code.submissions[launch], self._speculation.loops
        held = [[self[each] for each in tensors] for tensors in submission.held]
        outputs = [self._allocate(each) for each in launch.outputs]
        self[launch.task_id] = task = speculation.submit(
            submission, [self[each] for each in launch.deps], held, outputs
        )
        speculation.task, speculation.loops = task, None
        self._enter(launch.parts[0].kernel, launch.parts[0].args)
        speculation.task, speculation.loops = None, outside


# How each kind of statement runs, if it does anything. One that is not here ends the batch.
_STEPS: dict[type[Stmt], Callable[[BatchFrame, Any, int], type[Stmt] | None] | None] = {
    **dict.fromkeys((nodes.Apply, nodes.Mark, nodes.PythonStatement, nodes.Rebinding, nodes.Naming)),
    **dict.fromkeys((nodes.Break, nodes.Continue), lambda frame, stmt, depth: type(stmt)),
    nodes.Copy: BatchFrame._copy,
    nodes.If: BatchFrame._branch,
    nodes.For: BatchFrame._loop,
    nodes.Call: BatchFrame._call,
    nodes.Return: BatchFrame._return,
    nodes.RuntimeScope: BatchFrame._scope,
    nodes.Launch: BatchFrame._launch,
}
