"""A kernel as the real compiler has it when it gives out buffers.

Every name has one value. `pl.unroll` loops, loops of one iteration and decided branches are written out. A pipeline has
a copy of its body for each stage, with the statements in a new order. The result still computes what the source does,
except where that order matters.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import count
from typing import Any

from harness.checks.tiles import is_load, is_tile
from harness.core.dtypes import DataType
from harness.core.source import line_of
from harness.ir import nodes
from harness.ir.enums import ForKind
from harness.ir.flow import flow_of
from harness.ir.nodes import Apply, Body, Const, Copy, Expr, For, Function, If, Loc, Naming, Span, Stmt, Var, While
from harness.ir.op import OperandRole, Trait
from harness.ir.rewrite import substituted
from harness.ir.types import INDEX, ScalarType, TensorType
from harness.ir.walk import definitions, trip_count, uses, walk
from harness.ops.builder import Builder

_SAMPLED = 4  # The iterations of a pl.unroll that a sample has: the first ones and the last.
_LEAVES = nodes.Break, nodes.Continue, nodes.Return
_Variable = Var | str  # A merge variable of the IR, or a name of the source.


class TileKind(Enum):
    COMPUTED = auto()
    VIEW = auto()  # It has an address of its own, in the buffer of its source.
    WINDOW = auto()  # Its address is worked out from its source's.
    ASSEMBLED = auto()  # Written in the buffer of its source.
    UPDATED = auto()  # Its instruction has one operand for it and its source, as an accumulator does.
    ALIAS = auto()
    CARRIED = auto()  # A loop's variable. Its source is the first value.
    RESULT = auto()  # The same after the loop. Its source is the loop's variable.
    MERGED = auto()  # A branch's result. Its source is what the first arm gives.


@dataclass(eq=False)
class Slot:
    """One result of a loop or a branch."""

    result: Var
    values: list[Expr[Any]]  # What each block ends with.
    carried: Var | None = None
    first: Expr[Any] | None = None


@dataclass(eq=False)
class ExpandedStep:
    stmt: Stmt  # The bodies that it has are replaced by `blocks`.
    operands: list[Var]
    stages: tuple[tuple[int, int], ...] = ()  # For each pipeline around it, innermost first: a number, and the stage.
    blocks: list[list[ExpandedStep]] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    reads: Collection[Var] = ()  # Tensors in global memory.
    writes: Collection[Var] = ()
    is_alias: bool = False

    def nested(self) -> Iterator[ExpandedStep]:
        yield self
        for block in self.blocks:
            yield from nested(block)

    def tile_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if is_tile(slot.result)]

    def taken(self) -> list[Expr[Any]]:
        return [*self.operands, *(each for slot in self.slots for each in (slot.first, *slot.values) if each)]

    def given(self) -> list[Var]:
        return [*definitions(self.stmt), *(each for slot in self.slots for each in (slot.carried, slot.result) if each)]


def nested(block: list[ExpandedStep]) -> Iterator[ExpandedStep]:
    return (each for step in block for each in step.nested())


@dataclass(eq=False)
class TileOrigin:
    kind: TileKind
    step: ExpandedStep | None = None  # None for a parameter.
    source: Any = None
    slot: Slot | None = None


class Expansion:
    """With `sampled`, a long pl.unroll loses its middle iterations. That is enough to look at, but not to run."""

    def __init__(self, kernel: Function, builder: Builder, *, sampled: bool = False) -> None:
        self._flow, self._builder, self._sampled = flow_of(kernel), builder, sampled
        self.tiles = {each.var: TileOrigin(TileKind.COMPUTED) for each in kernel.params if is_tile(each.var)}
        self._values: dict[Any, Any] = {}  # What stands for each result of an op.
        self._variables: dict[_Variable, Any] = {}
        self._names: dict[Var, str] = {}  # Of the merge variables.
        self._just_read: dict[Var, list[Var]] = {}  # The tiles that the next ops take by name.
        self._constants: dict[Var, int | None] = {}  # The indices of unrolled loops, and what is computed from those.
        self._loops: list[dict[_Variable, Slot]] = []
        self._handed_on: list[Expr[Any]] = []  # From one stage of a pipeline to the next.
        self._stages: tuple[tuple[int, int], ...] = ()
        self._pipelines = count()
        self._out: list[ExpandedStep] = []
        self._block(kernel.body)
        self.steps = self._out
        self._drop_unused_results()

    def _emit(self, stmt: Stmt) -> ExpandedStep:
        self._out.append(step := ExpandedStep(stmt, uses(stmt), self._stages))
        return step

    def _value(self, value: Any) -> Any:
        if named := self._just_read.get(value):
            return named.pop()
        return self._variables.get(value) or self._values.get(value, value)

    def _copied(self, loc: Loc, like: Var, value: Expr[Any], kind: TileKind = TileKind.ALIAS) -> Var:
        step = self._emit(Copy(loc, (copy := replace(like),), (value,)))
        step.is_alias = kind is TileKind.ALIAS
        if is_tile(copy):
            self.tiles[copy] = TileOrigin(kind, step, value)
        return copy

    def _assign(self, variable: _Variable, value: Expr[Any]) -> None:
        self._variables[variable] = value
        if isinstance(variable, Var) and variable in self._names:
            self._variables[self._names[variable]] = value

    def _block(self, body: Body) -> None:
        for position, stmt in enumerate(body):
            match stmt:
                case nodes.Mark() | nodes.Rebinding() | nodes.PythonStatement():
                    self._just_read.clear()
                case Naming():
                    self._name(stmt)
                case Copy():
                    self._merge(stmt)
                case If():
                    self._branch(stmt)
                case For() | While():
                    before = body[position - 1] if position else None
                    self._loop(stmt, before.targets if isinstance(before, Copy) and before.loc == stmt.loc else ())
                case nodes.Lanes():
                    self._emit(stmt).blocks.append(self._inner(stmt.body))
                case nodes.Break() | nodes.Continue():
                    pairs = {slot.carried: self._variables[each] for each, slot in self._loops[-1].items()}
                    self._emit(Copy(stmt.loc, tuple(filter(None, pairs)), tuple(pairs.values())))
                    self._emit(stmt)
                case _:
                    self._simple(stmt)

    def _inner(self, body: Body) -> list[ExpandedStep]:
        outer, self._out = self._out, []
        self._block(body)
        inner, self._out = self._out, outer
        return inner

    def _name(self, stmt: Naming) -> None:
        if stmt.how == "merged":
            self._names[stmt.tile] = stmt.name
        elif stmt.how == "ended":
            self._forget_names(
                {key for key in self._variables if isinstance(key, str) and not key.startswith(stmt.name)}
            )
        elif stmt.how == "read":
            if (named := self._variables.get(stmt.name)) and named.type == stmt.tile.type:
                self._just_read.setdefault(stmt.tile, []).append(named)
        else:
            value = self._value(stmt.tile)
            is_alias = stmt.how == "alias"
            self._assign(stmt.name, self._copied(stmt.loc, _named(stmt.name, value), value) if is_alias else value)

    def _merge(self, copy: Copy) -> None:
        values = []
        for target, value in zip(copy.targets, copy.values, strict=True):
            value = self._variables.get(self._names.get(target, "")) or self._value(value)
            is_same = isinstance(value, Var) and (value.type == target.type or is_tile(value))
            values.append(value if is_same else self._copied(copy.loc, target, value))
        for target, value in zip(copy.targets, values, strict=True):
            self._assign(target, value)

    def _simple(self, written: Stmt) -> None:
        values = {var: self._value(var) for var in dict.fromkeys(uses(written))}
        if on_rows := _works_on_rows(written):
            values |= {
                var: self._copied(written.loc, var, values[var], TileKind.VIEW) for var in filter(is_tile, values)
            }
        self._values.update(results := {var: replace(var) for var in definitions(written)})
        scratch = self._scratch(written)
        step = self._emit(stmt := substituted(written, values | results))
        step.operands += scratch
        if isinstance(written, Apply | nodes.Call):
            step.reads, step.writes = (
                {root for tensor in tensors for root in self._flow.roots(tensor)}
                for tensors in (written.effects.reads, written.effects.writes)
            )
        if isinstance(stmt, Apply) and stmt.op.folded and all(map(self._is_constant, stmt.inputs)):
            self._constants.update(dict.fromkeys(stmt.results))
        for var in filter(is_tile, results):
            self.tiles[results[var]] = self._origin(written, step)
            if on_rows:
                self._values[var] = self._copied(written.loc, var, results[var], TileKind.VIEW)

    def _scratch(self, stmt: Stmt) -> list[Var]:
        if not (isinstance(stmt, Apply) and stmt.effects.scratch and stmt.op.has(Trait.REDUCES_ROWS)):
            return []
        tile = self._call(stmt.loc, "tile.create", [1, stmt.effects.scratch], DataType.UINT8)
        self.tiles[tile] = TileOrigin(TileKind.COMPUTED, self._out[-1])
        return [tile]

    def _is_constant(self, value: Any) -> bool:
        return isinstance(value, Const) or value in self._constants

    def _origin(self, written: Stmt, step: ExpandedStep) -> TileOrigin:
        if not isinstance(stmt := step.stmt, Apply):
            return TileOrigin(TileKind.COMPUTED, step)
        if is_tile(target := stmt.operand(OperandRole.TARGET)):
            return TileOrigin(TileKind.ASSEMBLED, step, target)
        if not is_tile(source := stmt.effects.alias):
            return TileOrigin(TileKind.COMPUTED, step)
        if stmt.op.updates or stmt.operand(OperandRole.ACCUMULATOR) or stmt.op.has(Trait.NARROWS):
            return TileOrigin(TileKind.UPDATED, step, source)
        if not stmt.op.has(Trait.WINDOW):
            return TileOrigin(TileKind.VIEW, step, source)
        users = self._flow.dependents(next(iter(definitions(written))), lambda _: False)
        if not all(map(self._is_constant, stmt.operand(OperandRole.OFFSET) or ())) and all(map(_takes_a_copy, users)):
            return TileOrigin(TileKind.COMPUTED, step)
        return TileOrigin(TileKind.WINDOW, step, source)

    def _forget_names(self, known: Collection[_Variable]) -> None:
        """A name that a block is the first to assign ends with it."""
        self._variables = {key: each for key, each in self._variables.items() if key in known or isinstance(key, Var)}

    def _with_names(self, variables: Collection[_Variable]) -> list[_Variable]:
        """In the compiler's order. A name and its merge variable count once."""
        merged = {self._names.get(each) for each in variables if isinstance(each, Var)}
        found = [each for each in variables if each not in merged]
        has_names = any(isinstance(each, str) for each in found)
        return sorted(found, key=_name_of) if has_names else found

    def _branch(self, stmt: If) -> None:
        before = self._variables
        for indices, taken in stmt.decided:
            if all(self._constants.get(self._values.get(index, index)) == value for index, value in indices):
                known = set(before)
                self._block(stmt.then if taken else stmt.otherwise)
                return self._forget_names(known)
        step, ends = self._emit(replace(stmt, condition=self._value(stmt.condition), decided=())), []
        for arm in (stmt.then, stmt.otherwise):
            self._variables = dict(before)
            step.blocks.append(self._inner(arm))
            ends.append(self._variables)
        then, otherwise = ends
        arms = stmt.then, stmt.otherwise
        if leaving := [number for number, arm in enumerate(arms) if arm and isinstance(arm[-1], _LEAVES)]:
            self._variables = ends[1 - leaving[0]]
            return None
        self._variables = then | otherwise
        self._forget_names(both := then.keys() & otherwise.keys())
        merged = {each for arm in arms if arm and isinstance(arm[-1], Copy) for each in arm[-1].targets}
        changed = (key for key in then if key in both and then[key] is not otherwise[key])
        for key in sorted(self._with_names([x for x in changed if isinstance(x, str) or x in merged]), key=_name_of):
            result = _named(key, then[key])
            step.slots.append(slot := Slot(result, [then[key], otherwise[key]]))
            if is_tile(result):
                self.tiles[result] = TileOrigin(TileKind.MERGED, step, then[key], slot)
            self._assign(key, result)
        return None

    def _is_one_tensor(self, variable: Var) -> bool:
        """Whether it only stands for a tensor that is stored to, which we carry and the compiler may not."""
        return isinstance(variable.type, TensorType) and not self._flow.roots(variable, through_views=False)[1:]

    def _loop(self, loop: For | While, merged: tuple[Var, ...]) -> None:
        names = (each.name for each in walk(loop.body) if isinstance(each, Naming) and each.how != "read")
        merged = tuple(each for each in merged if not self._is_one_tensor(each))
        carried = self._with_names([*merged, *dict.fromkeys(name for name in names if name in self._variables)])
        if isinstance(loop, While):
            return self._rolled(loop, carried)
        trips, bounds = trip_count(loop), tuple(map(self._value, loop.bounds))
        if trips is not None and (loop.kind is ForKind.Unroll or (trips == 1 and loop.kind is ForKind.Sequential)):
            return self._unroll(loop, trips)
        if loop.stages > 1 and trips != 0 and isinstance(bounds[2], Const):
            return self._pipeline(loop, bounds, carried)
        self._values[loop.index] = index = replace(loop.index)
        return self._rolled(replace(loop, index=index, bounds=bounds), carried)

    def _unroll(self, loop: For, trips: int) -> None:
        start, _, step = (each.value for each in loop.bounds if isinstance(each, Const))
        known = set(self._variables)
        for trip in [*range(_SAMPLED - 1), trips - 1] if self._sampled and trips > _SAMPLED else range(trips):
            value = start + trip * step
            self._values[loop.index] = index = self._copied(loop.loc, loop.index, Const(INDEX, value))
            self._constants[index] = value
            self._block(loop.body)
        if loop.kind is not ForKind.Unroll:
            self._forget_names(known)

    def _rolled(self, head: For | While, carried: list[_Variable], stages: For | None = None) -> None:
        """With `stages`, the body is copied for each stage of that pipeline."""
        step, known, slots = self._emit(head), set(self._variables), {}
        for key in carried:
            first = self._variables[key]
            variable = _named(key, first)
            slots[key] = slot = Slot(replace(variable), [], variable, first)
            if is_tile(variable):
                self.tiles[variable] = TileOrigin(TileKind.CARRIED, step, first, slot)
                self.tiles[slot.result] = TileOrigin(TileKind.RESULT, step, variable, slot)
            self._assign(key, variable)
        self._loops.append(slots)
        outer, self._out = self._out, []
        if stages and isinstance(head, For):
            self._stages_of(stages, head.index, stages.stages, carried)
        else:
            self._block(head.body)
        step.blocks, step.slots, self._out = [self._out], list(self._loops.pop().values()), outer
        for key, slot in slots.items():
            slot.values.append(self._variables[key])
        self._forget_names(known)
        for key, slot in slots.items():
            self._assign(key, slot.result)

    def _call(self, loc: Loc, op: str, *operands: Any) -> Any:
        with self._builder.block(in_kernel=True) as statements:
            result = self._builder.call(Loc(*loc), op, *operands)
        for stmt in statements:
            self._emit(stmt)
        return result

    def _stages_of(self, loop: For, first: Expr[Any], copies: int, carried: list[_Variable]) -> None:
        outer, pipeline, known, step = self._stages, next(self._pipelines), set(self._variables), loop.bounds[2]
        for stage in range(copies):
            index = self._call(loop.loc, "ir.plus", first, stage * getattr(self._value(step), "value", 1))
            self._values[loop.index] = self._copied(loop.loc, loop.index, index)
            self._stages = (pipeline, stage), *outer
            self._block(loop.body)
            self._forget_names(known)
            self._handed_on += [self._variables[each] for each in carried]
        self._stages = outer

    def _pipeline(self, loop: For, bounds: tuple[Any, ...], carried: list[_Variable]) -> None:
        """A loop over whole groups of stages, and then the iterations that are left."""
        (start, stop, step), loc, trips = bounds, loop.loc, trip_count(loop)
        stride = Const(INDEX, step.value * loop.stages)
        if trips is None:
            span = self._call(loc, "ir.plus", self._call(loc, "ir.minus", stop, start), step.value - 1)
            whole = self._call(loc, "ir.times", self._call(loc, "ir.quotient", span, stride), stride)
            end = self._call(loc, "ir.plus", start, whole)
        else:
            end = Const(INDEX, start.value + trips // loop.stages * stride.value)
        if trips is None or trips >= loop.stages:
            self._rolled(replace(loop, index=replace(loop.index), bounds=(start, end, stride)), carried, loop)
        if trips is None:  # The compiler chooses by the count. One guarded iteration after the other does the same.
            for stage in range(loop.stages - 1):
                index = self._call(loc, "ir.plus", end, stage * step.value)
                self._values[loop.index] = self._copied(loc, loop.index, index)
                self._branch(If(loc, self._call(loc, "ir.lt", index, stop), loop.body, ()))
        elif trips % loop.stages:
            self._stages_of(loop, end, trips % loop.stages, carried)
            for key in carried:
                self._assign(key, self._copied(loc, self._variables[key], self._variables[key]))

    def _drop_unused_results(self) -> None:
        """Of branches. A loop keeps all its own."""
        steps = list(nested(self.steps))
        branches = [step for step in steps if isinstance(step.stmt, If)]
        used = {*self._handed_on, *(each for step in steps if not isinstance(step.stmt, If) for each in step.taken())}
        used.update(var for step in branches for var in step.operands)
        merges = {slot.result: slot.values for step in branches for slot in step.slots}
        pending: list[Any] = list(used)
        while pending:
            pending += (values := merges.pop(pending.pop(), []))
            used.update(values)
        for step in branches:
            step.slots = [slot for slot in step.slots if slot.result in used]


def _name_of(variable: _Variable) -> str:
    return variable.name if isinstance(variable, Var) else variable.rpartition(".")[2]


def _named(variable: _Variable, value: Expr[Any]) -> Var:
    return replace(variable) if isinstance(variable, Var) else Var(value.type, _name_of(variable))


def _works_on_rows(stmt: Stmt) -> bool:
    """Whether its instruction takes no column, so the compiler reshapes its operands to rows, and its result back."""
    if not (isinstance(stmt, Apply) and stmt.results and (stmt.op.in_place or stmt.op.has(Trait.FILLS))):
        return False
    shapes = {each.type.shape for each in (*stmt.results, *uses(stmt)) if is_tile(each)}
    return len(shapes) == 1 and shapes.pop()[1:] == (1,) and stmt.op.name not in ("neg", "log", "minimums")


def _takes_a_copy(user: Stmt) -> bool:
    """These instructions cannot read a window whose offset is known only at run time."""
    return isinstance(user, Apply) and user.op.name.startswith("col_expand")


def _is_dropped(stmt: Stmt) -> bool:
    """Whether it stores to a tensor by a call that is a statement by itself."""
    loc = stmt.loc
    if not (isinstance(stmt, Apply) and stmt.op.has(Trait.STORES | Trait.ONE_ELEMENT) and isinstance(loc, Span)):
        return False
    return loc.syntax.kind == "Call" and not line_of(*loc).encode()[: loc.syntax.offset].strip()


def _priority(step: ExpandedStep, stages: dict[Any, Any]) -> tuple[Any, ...]:
    """Scalars come first, then loads. The rest goes by stage, with a stage's stores last."""
    stmt, given = step.stmt, step.given()
    if step.blocks:
        return 2, (), False
    if given and all(isinstance(each.type, ScalarType) for each in given):
        return (int(any(map(is_tile, uses(stmt)))),)
    if is_load(stmt):
        return (1,)
    taken = () if step.is_alias else (*given, *step.operands)
    is_store = isinstance(stmt, Apply) and bool(step.writes) and stmt.op.has(Trait.STORES)
    return 2, next((stages[each] for each in taken if each in stages), ()), is_store


def reordered(
    block: list[ExpandedStep], kept: Collection[tuple[ExpandedStep, ExpandedStep]] = ()
) -> list[ExpandedStep]:
    """A block of a pipeline, in the compiler's order. `kept` are pairs that stay in order all the same.

    The compiler orders statements only by their variables, so a store orders nothing unless its result is assigned.
    """
    made = (step for step in block if not (step.is_alias or step.blocks))
    stages = {tile: step.stages for step in made for tile in step.given() if is_tile(tile)}
    makers: dict[Any, ExpandedStep] = {}
    waits: dict[ExpandedStep, set[ExpandedStep]] = {}
    for step in block:
        inside = list(step.nested())
        taken = (each for inner in inside for each in (*inner.taken(), *inner.reads, *inner.writes))
        waits[step] = {makers[each] for each in taken if each in makers}
        if step is block[-1] and isinstance(step.stmt, _LEAVES):
            waits[step] = set(block[:-1])
        for inner in inside:
            makers.update(dict.fromkeys([*inner.given(), *(() if _is_dropped(inner.stmt) else inner.writes)], step))
    followers: dict[ExpandedStep, list[ExpandedStep]] = {step: [] for step in block}
    for earlier, later in kept:
        waits[later].add(earlier)
    for step in block:
        for earlier in waits[step]:
            followers[earlier].append(step)
    keys = {step: (_priority(step, stages), position) for position, step in enumerate(block)}
    ready, order = sorted(keys[step] for step in block if not waits[step]), []
    while ready:
        order.append(step := block[heappop(ready)[1]])
        for later in followers[step]:
            waits[later].remove(step)
            if not waits[later]:
                heappush(ready, keys[later])
    return order
