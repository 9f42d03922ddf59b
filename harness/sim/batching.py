"""Runs independent iterations in batches: the blocks of a launch, and the iterations of a loop.

A batch goes through the IR once for all its iterations. What is the same in all of them is computed once, integers
that differ are index arrays, and tiles that differ are stacked (see `card.batch`). Where a branch or the bounds of a
loop differ, the iterations split into groups, which join again afterwards.

A batch is only an attempt. It changes nothing until it has run to its end (see `card.speculation`), and if anything at
all is raised in it, the lowered code runs those iterations one by one. So each finding comes from the ordinary path.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from harness.card.batch import Indices, Lazy, Varying, Windows, column, indices, joined, varying
from harness.card.graph import Agent, Loops
from harness.card.machine import Machine, Submission
from harness.card.products import Accumulators
from harness.card.speculation import Group, LoopStack, PrivateTensor, Speculation, Unbatchable
from harness.card.undefined import Origins
from harness.card.values import Data, Shortcut
from harness.core.dtypes import DataType
from harness.ir import nodes
from harness.ir.enums import FunctionType
from harness.ir.nodes import Body, Const, Function, Stmt, Var
from harness.ir.op import Unit
from harness.ir.types import TensorType, TileType
from harness.ir.walk import defined_in, free_variables, functions, uses, walk

FEWEST = 4  # Iterations in a batch.
_MOST = 256
_STACK_BYTES = 512 << 10  # The largest stack of tiles. A larger one would fall out of the processor's caches.
_PRODUCT_BYTES = 4 << 20  # The results of one product are not stacked, and each is used soon after its neighbour.
_VARYING = frozenset((Varying, Indices, Lazy, Windows, Accumulators))

# Rough costs in microseconds, which decide only whether a batch is tried and kept on with.
_OP_COST, _SPLIT_COST, _GREATEST_LOSS = 8, 100, 1500
_ITEM_COST = 0.5  # What each iteration pays, on top of the plain cost, for an op that has no batched form.
_PRODUCT_COST = 40  # In a batch, products convert a shared operand only once, and run in several threads.


def _plain_cost(stmt: nodes.Apply) -> float:
    """Of one call of an op in the lowered code, apart from its arithmetic."""
    if stmt.effects.machine:
        return 3
    return 0.1 if stmt.op.unit is Unit.SCALAR else _PRODUCT_COST if stmt.op.unit is Unit.CUBE else 1.5


def mentions(body: Iterable[Stmt]) -> Counter[Var]:
    """For each variable, how many times a statement uses it or copies to it."""
    return Counter(var for stmt in walk(tuple(body)) for var in (*uses(stmt), *getattr(stmt, "targets", ())))


class Code(Protocol):
    """What a batch needs of the lowered program."""

    meanings: dict[nodes.Apply, Callable[..., Any]]  # An op that has none is dead code.
    stateful: set[nodes.Apply]
    submissions: dict[nodes.Launch, Submission]
    names: dict[Var, str]
    origins: Origins
    mentions: Callable[[Function], Counter[Var]]

    def number(self, constant: Const) -> object: ...
    def element(self, dtype: DataType) -> np.dtype[Any]: ...
    def is_plain_call(self, launch: nodes.Launch) -> bool: ...


@dataclass(eq=False)
class BatchedBody:
    """A loop of a function, or with no `loop` the whole of a kernel, whose iterations are then its blocks."""

    code: Code
    function: Function
    loop: nodes.For | None = None
    depth: int = 0  # Of the runtime scopes around it.

    @cached_property
    def _body(self) -> Body:
        return self.loop.body if self.loop else self.function.body

    @cached_property
    def _carried(self) -> list[Var]:
        """The variables that the loop assigns, and that are known outside it. Only tensors may be, and unchanged."""
        if not self.loop:
            return []
        inside, everywhere = mentions([self.loop]), self.code.mentions(self.function)
        return [var for var in defined_in([self.loop]) if everywhere[var] > inside[var]]

    @cached_property
    def _given(self) -> list[tuple[Var, str]]:
        """The variables that have their values when the loop starts, with their names in the lowered code."""
        free = {*free_variables([self.loop] if self.loop else []), *self._carried}
        return [(var, self.code.names[var]) for var in free if var in self.code.names]

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """The fewest iterations for which a batch is quicker, and the most that it takes. Both are 0 if it cannot."""
        own = Function("", self.function.loc, self.function.kind, (), self._body)
        statements = [stmt for function in functions(own) for stmt in walk(function.body)]
        if not all(map(self._can_run, statements)) or any(not isinstance(v.type, TensorType) for v in self._carried):
            return 0, 0
        ops = [stmt for stmt in statements if isinstance(stmt, nodes.Apply) and stmt in self.code.meanings]
        made = [(stmt.op.unit, var.type) for stmt in ops if uses(stmt) for var in stmt.results]
        tiles = [(unit, type.nbytes) for unit, type in made if unit is not Unit.MEMORY and isinstance(type, TileType)]
        most = min([_MOST, *((_PRODUCT_BYTES if unit is Unit.CUBE else _STACK_BYTES) // size for unit, size in tiles)])
        saved = sum(_plain_cost(stmt) for stmt in ops if getattr(self.code.meanings[stmt], "batched", None))
        fewest = math.ceil(_OP_COST * len(ops) / saved) if saved else 0
        return fewest and max(FEWEST, fewest), most

    def _can_run(self, stmt: Stmt) -> bool:
        if isinstance(stmt, nodes.Apply):
            orders_cores = stmt.effects.machine and stmt.op.unit is Unit.CONTROL and not stmt.results
            return not (stmt.effects.waits or orders_cores or stmt in self.code.stateful)
        if isinstance(stmt, nodes.Launch):
            return stmt.predicate is None and self.code.is_plain_call(stmt)
        if isinstance(stmt, nodes.Allocate):
            return stmt.fill is None and not stmt.manual_dep
        return not isinstance(stmt, nodes.While | nodes.Lanes | nodes.Dispatch)

    def iterations(self, machine: Machine, steps: range, variables: Mapping[str, Any], loops: Loops) -> Iterator[int]:
        """Runs what it can of the loop in batches, and gives the indices that are left. `variables` are its locals."""
        if not 0 < self._sizes[0] <= len(steps):
            return iter(steps)
        given = {var: variables[name] for var, name in self._given if name in variables}

        # A task that the loop submits is block 0, whichever block has run last.
        agent = Agent(machine.agent.task) if self.function.kind is FunctionType.Orchestration else machine.agent

        def run(batch: range) -> Speculation:
            assert self.loop
            speculation = Speculation(machine, [agent] * len(batch), loops)
            frame = _BatchFrame(self.code, machine, speculation, given.__getitem__)
            before = [frame[var] for var in self._carried]
            if frame.iterate(self.loop, Varying(list(batch)), self.depth) not in (None, nodes.Continue):
                raise Unbatchable
            if any(frame[var] is not value for var, value in zip(self._carried, before, strict=True)):
                raise Unbatchable
            return speculation

        return self._left_over(machine, steps, run)

    def blocks(
        self, machine: Machine, agents: Callable[[int], Agent], count: int, args: Sequence[Any]
    ) -> Iterator[int]:
        """Runs what it can of the launch in batches, and gives the blocks that are left."""
        given = {param.var: value for param, value in zip(self.function.params, args, strict=True)}

        def run(batch: range) -> Speculation:
            speculation = Speculation(machine, list(map(agents, batch)), None)
            _BatchFrame(self.code, machine, speculation, given.__getitem__).run(self._body, 0)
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


class _BatchFrame(dict[Any, Any]):
    """The variables of one function, for one group of iterations. `outer` gives those that it has not assigned."""

    def __init__(self, code: Code, machine: Machine, speculation: Speculation, outer: Callable[[Var], Any]) -> None:
        self[None] = None
        self._code, self._machine, self._speculation, self._outer = code, machine, speculation, outer
        self._size = speculation.group.size
        self._assigned: set[Var] = set()  # The merge variables among its own.
        self._returned: Sequence[Any] = ()

    def __missing__(self, operand: Any) -> Any:
        if type(operand) is tuple:
            return indices([self[each] for each in operand], self._size)
        value = self[operand] = self._code.number(operand) if isinstance(operand, Const) else self._outer(operand)
        return value

    def _inner(self, outer: Callable[[Var], Any]) -> _BatchFrame:
        return _BatchFrame(self._code, self._machine, self._speculation, outer)

    def run(self, body: Body, depth: int) -> type[Stmt] | None:
        """Gives the kind of statement that left the body early, if one did. `depth` is that of the runtime scope."""
        allocated: list[PrivateTensor] = []  # The tensors that one block creates are allocated by one task.
        for stmt in body:
            left = None
            match stmt:
                case nodes.Apply():
                    if meaning := self._code.meanings.get(stmt):
                        self._apply(stmt, meaning)
                case nodes.Mark() | nodes.PythonStatement() | nodes.Rebinding() | nodes.Naming():
                    pass
                case nodes.Copy():
                    self._assigned.update(stmt.targets)
                    self.update(zip(stmt.targets, [self[each] for each in stmt.values], strict=True))
                case nodes.If():
                    left = self._branch(stmt, depth)
                case nodes.For():
                    left = self._loop(stmt, depth)
                case nodes.Call():
                    self.update(zip(stmt.results, self._call(stmt.function, stmt.args), strict=True))
                case nodes.Return():
                    self._returned, left = [self[each] for each in stmt.values], nodes.Return
                case nodes.Break() | nodes.Continue():
                    left = type(stmt)
                case nodes.RuntimeScope():
                    self._speculation.open_scope(depth + 1)
                    left = self.run(stmt.body, depth + 1)
                case nodes.Allocate():
                    if not allocated:
                        self._speculation.admit(stmt.loc, depth, allocated)
                    allocated.append(self._allocate(stmt))
                case nodes.Launch():
                    self._launch(stmt)
                case _:
                    raise Unbatchable
            if left:
                return left
        return None

    def _apply(self, stmt: nodes.Apply, meaning: Callable[..., Any]) -> None:
        inputs, effects, speculation = [self[each] for each in stmt.inputs], stmt.effects, self._speculation
        kinds = set(map(type, inputs))
        result: Any = NotImplemented
        if not kinds.isdisjoint(_VARYING) or (effects.machine and PrivateTensor in kinds):
            if isinstance(meaning, Shortcut) and meaning.batched:
                result = meaning.batched(speculation, *inputs)
        elif not effects.machine:
            result = meaning(*inputs)
        elif effects.reads and not effects.writes:
            result = meaning(speculation, *inputs)
        if result is NotImplemented:
            speculation.gain -= _OP_COST + self._size * _ITEM_COST
            results = self._one_by_one(stmt, meaning.general if isinstance(meaning, Shortcut) else meaning, inputs)
            columns = [results] if len(stmt.results) == 1 else zip(*results, strict=True) if stmt.results else []
            self.update(zip(stmt.results, (varying(list(each)) for each in columns), strict=True))
            return
        speculation.gain += self._size * _plain_cost(stmt) - _OP_COST
        if len(stmt.results) == 1:
            self[stmt.results[0]] = result
        elif stmt.results:
            self.update(zip(stmt.results, result, strict=True))

    def _one_by_one(self, stmt: nodes.Apply, meaning: Callable[..., Any], inputs: list[Any]) -> list[Any]:
        speculation = self._speculation
        if not stmt.effects.machine:
            return list(map(meaning, *(column(each, self._size) for each in inputs)))
        if not stmt.effects.writes:
            inputs = [speculation.as_views(each) if type(each) is PrivateTensor else each for each in inputs]
        results = []
        for item, *values in zip(speculation.group.items, *(column(each, self._size) for each in inputs), strict=True):
            speculation.agent, speculation.items = speculation.agents[item], (item,)
            results.append(meaning(speculation, *values))
        speculation.items = speculation.group.items
        return results

    def _call(self, function: Function, args: Sequence[Any]) -> Sequence[Any]:
        given = {param.var: self[each] for param, each in zip(function.params, args, strict=True)}
        frame = self._inner(given.__getitem__)
        frame.run(function.body, 0)
        return frame._returned

    def _branch(self, stmt: nodes.If, depth: int) -> type[Stmt] | None:
        condition = self[stmt.condition]
        if not isinstance(condition, Varying):
            return self.run(stmt.then if condition else stmt.otherwise, depth)
        holds = np.array(list(map(bool, condition))) if condition.array is None else condition.array != 0
        if (count := np.count_nonzero(holds)) in (0, self._size):
            return self.run(stmt.then if count else stmt.otherwise, depth)
        self._split(holds, lambda frame: frame.run(stmt.then, depth), lambda frame: frame.run(stmt.otherwise, depth))
        return None

    def _loop(self, loop: nodes.For, depth: int) -> type[Stmt] | None:
        bounds = self[loop.bounds]
        if type(bounds) is tuple:
            for index in range(*bounds):
                if (left := self.iterate(loop, index, depth)) in (nodes.Break, nodes.Return):
                    return nodes.Return if left is nodes.Return else None
            return None
        self._unequal_loops(loop, [range(*each) for each in bounds.each], depth)
        return None

    def _unequal_loops(self, loop: nodes.For, ranges: list[range], depth: int) -> None:
        """All iterations of the batch go round together while they can, and then those with longer loops go on."""
        shortest = min(map(len, ranges))
        for turn in range(shortest):
            if self.iterate(loop, varying([each[turn] for each in ranges]), depth) not in (None, nodes.Continue):
                raise Unbatchable
        if longer := [each[shortest:] for each in ranges if len(each) > shortest]:
            goes_on = np.array([len(each) > shortest for each in ranges])
            self._split(goes_on, lambda frame: frame._unequal_loops(loop, longer, depth), lambda _: None)

    def iterate(self, loop: nodes.For, index: Any, depth: int) -> type[Stmt] | None:
        speculation, outside = self._speculation, self._speculation.loops
        if speculation.gain < -_GREATEST_LOSS or time.monotonic() > self._machine.deadline:
            raise Unbatchable
        self[loop.index] = index
        speculation.loops = LoopStack(outside, loop.index.name, index, speculation.group)
        left = self.run(loop.body, depth)
        speculation.loops = outside
        return left

    def _split(self, chosen: Data, first: Callable[[_BatchFrame], Any], second: Callable[[_BatchFrame], Any]) -> None:
        """Run `first` for the chosen iterations and `second` for the others, and join what they assign."""
        speculation, whole = self._speculation, self._speculation.group
        assigned: set[Var] = set()
        parts, speculation.gain = [], speculation.gain - _SPLIT_COST
        for positions, run in ((chosen.nonzero()[0], first), ((~chosen).nonzero()[0], second)):
            speculation.group = Group([whole.items[position] for position in positions.tolist()])
            speculation.items = speculation.group.items
            frame = self._inner(lambda var, positions=positions: _taken(self[var], positions))  # type: ignore[misc]
            if run(frame):
                raise Unbatchable
            parts.append((positions, frame))
            assigned |= frame._assigned
        speculation.group, speculation.items = whole, whole.items
        self._assigned |= assigned
        for var in assigned:
            with suppress(KeyError):  # Some iterations have no value for it, so a later use raises too.
                self[var] = joined([(positions, frame[var]) for positions, frame in parts], self._size)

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

    def _launch(self, launch: nodes.Launch) -> None:
        speculation, submission, outside = self._speculation, self._code.submissions[launch], self._speculation.loops
        held = [[self[each] for each in tensors] for tensors in submission.held]
        outputs = [self._allocate(each) for each in launch.outputs]
        self[launch.task_id] = task = speculation.submit(
            submission, [self[each] for each in launch.deps], held, outputs
        )
        speculation.task, speculation.loops = task, None
        self._call(launch.parts[0].kernel, launch.parts[0].args)
        speculation.task, speculation.loops = None, outside


def _taken(value: Any, positions: Data) -> Any:
    return value.take(positions) if isinstance(value, Varying) else value
