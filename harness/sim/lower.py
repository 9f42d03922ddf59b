"""Lowers a program to Python source, once, so that a run never walks the IR.

Each statement becomes one line, which calls the function that its op's rule gives. A fault needs no bookkeeping on
the way: its traceback gives the line, the line gives the statement, and the frame gives the values of the loops.
"""

from __future__ import annotations

import sys
import time
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from harness.card.caches import mixed_stores
from harness.card.machine import Submission
from harness.card.scheduler import Kernel
from harness.card.undefined import Origins, UndefinedSource
from harness.card.values import NUMPY, Poison, Shortcut
from harness.core.dtypes import DataType
from harness.core.finding import CaseError, Fault
from harness.ir import nodes, placement
from harness.ir.enums import FunctionType, ParamDirection
from harness.ir.flow import flow_of
from harness.ir.nodes import Body, Const, Expr, Function, Operand, Program, Stmt, Tag, Var
from harness.ir.op import Trait, Unit
from harness.ir.signals import Barrier
from harness.ir.types import ArrayType, ScalarType, TensorType, TileType
from harness.ir.walk import chips, defined_in, free_variables, functions, signals, uses, walk
from harness.ops import plan_of
from harness.ops.deadline import NEVER, Deadline
from harness.ops.plan import Plan
from harness.sim.batching import FEWEST, BatchedBody, Mentions, Summary
from harness.sim.lockstep import BatchedOp
from harness.sim.loops import invariants, least_tasks, polling, trips

MAX_LOOPS = 16
MAX_NESTING = 64
_POLL_PERIOD = 840  # Iterations between two looks at a loop that polls. Any cycle of up to 8 states fits in it.


@dataclass(frozen=True)
class Place:
    """Where in the program a line of lowered code stands."""

    function: Function
    indent: int = 1
    loops: tuple[Var | None, ...] = ()
    indices: str = "None"  # The variable that has the indices of those loops, as `graph.Loops`.
    depth: int = 0  # Of runtime scopes.
    manual: bool = False

    @property
    def in_kernel(self) -> bool:
        return self.function.kind is not FunctionType.Orchestration

    def inside(self, **changes: Any) -> Place:
        return replace(self, indent=self.indent + 1, **changes)


def _steps(start: int, stop: int, step: int) -> range:
    if step == 0:
        raise Fault("timeout.zero-step", "the step of this loop is zero, so it would never end")
    return range(start, stop, step)


_BUILTINS = {"now": time.monotonic, "steps": _steps, "trips": trips, "Array": np.ndarray, "Poison": Poison}


def _dead_arithmetic(function: Function) -> set[Stmt]:
    """Sums and products of scalars that nothing takes, such as the end of each slice. They cannot fault."""
    statements, dead = list(walk(function.body)), set[Stmt]()
    taken: set[Any] = {var for stmt in statements if not isinstance(stmt, nodes.Apply) for var in uses(stmt)}
    for stmt in reversed(statements):
        if isinstance(stmt, nodes.Apply):
            if stmt.op.unit is Unit.SCALAR and stmt.op.symbol in ("+", "-", "*") and taken.isdisjoint(stmt.results):
                dead.add(stmt)
            else:
                taken.update(var for each in stmt.inputs for var in (each if isinstance(each, tuple) else [each]))
    return dead


def _tracks_index(stmt: Stmt) -> bool:
    """Whether it is a loop whose index a finding may name: one that launches tasks or touches memory."""
    return isinstance(stmt, nodes.For) and any(
        isinstance(inner, nodes.Launch)
        or (isinstance(inner, nodes.Apply | nodes.Call) and (inner.effects.reads or inner.effects.writes))
        for inner in walk(stmt.body)
    )


def _is_task_array(var: Var) -> bool:
    return isinstance(var.type, ArrayType) and var.type.dtype is DataType.TASK_ID


class Position(NamedTuple):
    """Where one function of a running program has come to."""

    stmt: Stmt
    function: Function
    loops: dict[str, object]  # The index of each loop around the statement.


def positions(frames: Iterable[tuple[FrameType, int]]) -> list[Position]:
    """Those of the frames of lowered code among `frames`, which come with their lines."""
    found = (frame.f_globals["lowered"].locate(frame, line) for frame, line in frames if is_lowered(frame))
    return [position for position in found if position]


def is_lowered(frame: FrameType) -> bool:
    return isinstance(frame.f_globals.get("lowered"), Lowered)


def stack() -> list[Position]:
    """For a listener: where the run is now, outermost first."""
    return positions(traceback.walk_stack(sys._getframe()))[::-1]


def values_of(variables: Iterable[Var]) -> dict[Var, Any]:
    """For a listener: what these hold now. One that no running function has assigned is left out."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_lowered(frame)]
    lowered = frames[0].f_globals["lowered"]
    held = ChainMap(*(frame.f_locals for frame in frames if frame.f_globals["lowered"] is lowered))
    return {var: held[lowered.names[var]] for var in variables if lowered.names.get(var) in held}


class Lowering(NamedTuple):
    """The options of a run on which its code depends."""

    events: frozenset[str] = frozenset()  # Those that the code reports to `machine.events`.
    cleared: frozenset[UndefinedSource] = frozenset()
    shortcuts: bool = True


class Lowered:
    """`entry(machine, *arguments)` runs the program."""

    has_state = False  # Whether some meanings must be called for every execution of their op, and in its turn.
    multiplies = False  # Whether it has a product of matrices.

    def __init__(self, program: Program, lowering: Lowering, deadline: Deadline = NEVER) -> None:
        self.program, self.origins, self._deadline = program, Origins(lowering.cleared), deadline
        why = "is a pl.Out tensor, whose contents are not copied to the card"
        self.outputs = {  # The origin of what each holds at first.
            param.var: self.origins.number(param.loc, f"{param.var.name!r} {why}")
            for chip in chips(program)
            for param in chip.entry.params
            if param.direction is ParamDirection.Out
        }
        # With several cards a task may have to wait for another card, so each card's orchestrator is a generator.
        self._generators = {chip.entry for chip in chips(program) if program.on_host}
        self._events, self._shortcuts = lowering.events, lowering.shortcuts
        may_share = lowering.shortcuts and self._may_share()
        self.shares_values = may_share and not self.has_state
        self.stateful: set[nodes.Apply] = set()  # The ops that have such a meaning.
        self._once: dict[Stmt, str] = {}  # For each invariant of an open loop, the template of its line.
        self.batches = may_share and not lowering.events  # A listener hears of everything in its turn.
        self.ops: dict[Stmt, BatchedOp] = {}
        self.summaries: dict[Function, Summary] = {}
        self.submissions: dict[nodes.Launch, Submission] = {}
        self._dead: set[Stmt] = set()  # Of the function that is being lowered.
        self._defined: set[Var] = set()  # The scalars of this function that are never `Poison`.
        self._lines: list[str] = []
        self._places: list[tuple[Stmt | None, Place]] = []
        self.names: dict[Var, str] = {}
        self._globals: dict[str, Any] = dict(_BUILTINS)
        self._functions: list[Function] = []  # In the order of their first use.
        self._name = cache(self._add_function)
        self._kernel = cache(self._describe_kernel)
        self._core_kind = cache(placement.core_kind)
        entry = self._name(program.entry)
        for function in self._functions:
            self._defined.clear()
            self._mentions: dict[Var, list[int]] = {}
            self._dead = _dead_arithmetic(function) if self.batches else set()
            parameters = ", ".join(["m", *(self._value(param.var) for param in function.params)])
            self._emit(None, Place(function, indent=0), f"def {self._name(function)}({parameters}):")
            if function in self._generators:
                self._emit(None, Place(function), "yield from ()")
            if function.kind is not FunctionType.Orchestration and any(map(_tracks_index, walk(function.body))):
                self._emit(None, Place(function), "indices = m.loops")  # Those of its caller.
                self._block(function.body, Place(function, indices="indices"))
            else:
                self._block(function.body, Place(function))
        self._globals["lowered"] = self
        exec(compile("\n".join(self._lines), f"<{program.name}, lowered>", "exec"), self._globals)
        self.entry: Callable[..., Any] = self._globals[entry]

    def locate(self, frame: FrameType, line: int) -> Position | None:
        stmt, place = self._places[line - 1]
        loops = {var.name: frame.f_locals.get(self.names[var]) for var in place.loops if var}
        return Position(stmt, place.function, loops) if stmt else None

    def meaning(self, stmt: nodes.Apply, plan: Plan) -> Callable[..., Any]:
        """The function that computes a statement. A wide run overrides this and the next two."""
        return plan.run

    def number(self, constant: Const) -> object:
        return constant.value

    def element(self, dtype: DataType) -> np.dtype[Any]:
        """The NumPy dtype of a tensor that the program allocates or writes."""
        return NUMPY[dtype]

    def _may_share(self) -> bool:
        """Whether one value may serve for all that equal it: no listener tells them apart, and no op changes one."""
        statements = (stmt for function in functions(self.program.entry) for stmt in walk(function.body))
        is_changed = any(isinstance(stmt, nodes.Apply) and stmt.effects.changes_a_tile for stmt in statements)
        return not is_changed and self._events.isdisjoint(("applied", "accessed"))

    def _add_function(self, function: Function) -> str:
        self._functions.append(function)
        return f"function{len(self._functions)}"

    def _describe_kernel(self, function: Function) -> Kernel:
        arch, name = self.program.arch, self._name(function)
        lanes = placement.lanes(function, arch)
        return Kernel(
            lambda *args: self._globals[name](*args),
            function,
            lanes,
            any(isinstance(stmt, nodes.Apply) and stmt.effects.waits for stmt in walk(function.body)),
            placement.cores_taken(function, arch),
            placement.core_names(function, arch),
            any(signals(function.body, Barrier)),
            mixed_stores(function),
            BatchedBody(self, function) if self.batches and lanes == 1 else None,
        )

    def _emit(self, stmt: Stmt | None, place: Place, text: str) -> None:
        self._lines.append(" " * place.indent + text)
        self._places.append((stmt, place))

    def _constant(self, value: object) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def _value(self, operand: Operand) -> str:
        if isinstance(operand, Var):
            line = len(self._lines)
            self._mentions.setdefault(operand, [line, line])[1] = line
            return self.names.setdefault(operand, f"v{len(self.names)}")
        if operand is None or isinstance(operand, Expr):
            return self._constant(self.number(operand) if isinstance(operand, Const) else None)
        return "(" + "".join(f"{self._value(each)}, " for each in operand) + ")"

    def _values(self, operands: Iterable[Operand]) -> str:
        return ", ".join(map(self._value, operands))

    def _block(self, body: Body, place: Place) -> None:
        start, batch = len(self._lines), ""
        for stmt in body:
            if len(place.loops) > MAX_LOOPS or place.indent > MAX_NESTING:
                limit = f"the simulator's limit is {MAX_LOOPS} loops, and {MAX_NESTING} loops and branches together"
                raise CaseError([stmt.loc.finding("unsupported.nesting", f"this is nested too deeply: {limit}")])
            if isinstance(stmt, nodes.Allocate):
                if not batch:  # The tensors that one block creates are allocated by one task.
                    batch = f"batch{len(self._lines)}"
                    self._emit(stmt, place, f"{batch} = m.admit({self._constant(stmt.loc)}, {place.depth})")
                self._emit(stmt, place, self._allocation(stmt, batch, "None"))
                continue
            for line in self._statement(stmt, place):
                self._emit(stmt, place, line)
        if len(self._lines) == start:
            self._emit(None, place, "pass")

    def _allocation(self, node: nodes.Allocate, slot: str, owner: str) -> str:
        origin = self.origins.number(node.loc, node.why_undefined)
        known = ", ".join(map(self._constant, (node, self.element(node.result.type.dtype), origin)))
        return f"{self._value(node.result)} = m.allocate({slot}, {owner}, {known}, {self._value(node.shape)})"

    def _statement(self, stmt: Stmt, place: Place) -> Iterator[str]:
        """The lines of a statement. Each is emitted before the generator resumes, so nested blocks fall in between."""
        match stmt:
            case nodes.Apply() if stmt not in self._dead:
                call = self._call_of_op(stmt, place.function)
                line = f"{self._values(stmt.results)} = {call}" if stmt.results else call
                yield self._once.pop(stmt, "{}").format(line)
                yield from self._tell("applied", stmt, stmt.inputs, stmt.results)
            case nodes.Call():
                yield "if now() > m.deadline: m.expire()"
                yield f"{self._value(stmt.results)} = {self._name(stmt.function)}(m, {self._values(stmt.args)})"
            case nodes.Copy() if stmt.targets:
                yield f"{self._values(stmt.targets)} = {self._values(stmt.values)}"
            case nodes.If():
                yield f"if {self._value(stmt.condition)}:"
                self._block(stmt.then, place.inside())
                yield "else:"
                self._block(stmt.otherwise, place.inside())
            case nodes.For():
                yield from self._for(stmt, place)
            case nodes.While():
                yield from self._while(stmt, place)
            case nodes.Lanes():
                yield f"for {self._value(stmt.index)} in m.each_lane({stmt.halved}):"
                self._block(stmt.body, place.inside(loops=(*place.loops, stmt.index)))
            case nodes.Mark():
                yield from self._tell("reached", stmt)
            case nodes.PythonStatement():
                yield from self._tell("python", stmt)
            case nodes.Break():
                yield "break"
            case nodes.Continue():
                yield "continue"
            case nodes.Return():
                if place.in_kernel and place.indices not in ("None", "indices"):
                    yield "m.loops = indices"
                yield f"return {self._value(stmt.values)}"
            case nodes.RuntimeScope():
                yield f"m.rings.open_scope({place.depth + 1})"
                self._block(stmt.body, replace(place, depth=place.depth + 1, manual=place.manual or stmt.manual))
            case nodes.Launch():
                yield from self._launch(stmt, place)
            case nodes.Dispatch():
                entry = stmt.program.entry
                origins = self._constant([self.outputs.get(param.var) for param in entry.params])
                operands = self._values([stmt.device, stmt.group, stmt.args])
                yield f"m.dispatcher.dispatch({self._constant(stmt)}, {self._name(entry)}, {origins}, {operands})"

    def _for(self, loop: nodes.For, place: Place) -> Iterator[str]:
        self._defined.add(loop.index)
        if not place.in_kernel and (tasks := least_tasks(loop, self._value)):
            yield f"m.expect_tasks({tasks})"
        if once := self.shares_values and [each for each in invariants(loop) if each not in self._dead]:
            flag = f"first{len(self._lines)}"
            self._once |= dict.fromkeys(once, f"if {flag}: {{}}")
            self._once[once[-1]] += f"; {flag} = False"
            yield f"{flag} = True"
        steps, region = f"steps({self._values(loop.bounds)})", None
        if self.batches and place.function not in self._generators and (place.in_kernel or not self.program.on_host):
            assigned = () if place.in_kernel else defined_in(loop.body)
            arrays = [var for var in assigned if _is_task_array(var) and var in self._mentions]
            region = BatchedBody(self, place.function, loop, place.depth, arrays)
            name, loops = self._constant(region), "m.loops" if place.in_kernel else place.indices
            if arrays:
                yield f"held = {{**locals()}}; r = {name}.iterations(m, {steps}, held, {loops})"
                yield "".join(f"{self._value(var)} = held[{self._value(var)!r}]; " for var in arrays) + "del held"
            is_long = f"len(r := {steps}) >= {FEWEST} and len(r) >= {name}.fewest"
            steps = "r" if arrays else f"{name}.iterations(m, r, locals(), {loops}) if {is_long} else r"
        start = len(self._lines)
        yield f"for {self._value(loop.index)} in ({steps}):"
        yield " if now() > m.deadline: m.expire()"
        inside = place.inside(loops=(*place.loops, loop.index))
        if _tracks_index(loop):
            inside = replace(inside, indices=f"indices{inside.indent}")
            targets = f"m.loops = {inside.indices}" if place.in_kernel else inside.indices
            yield f" {targets} = {place.indices}, {loop.index.name!r}, {self._value(loop.index)}"
        self._block(loop.body, inside)
        if region:
            region.mentions = Mentions(self._mentions, start, len(self._lines))
        if place.in_kernel and inside.indices != place.indices:
            yield f"m.loops = {place.indices}"

    def _while(self, loop: nodes.While, place: Place) -> Iterator[str]:
        poll, count, state = polling(loop, place.function, self._value), f"count{place.indent}", f"state{place.indent}"
        if poll:
            yield f"{count}, {state} = 0, None"
        yield "while now() <= m.deadline or m.expire():"
        if poll:
            yield f" if not ({count} := {count} + 1) % {_POLL_PERIOD}:"
            yield f"  {state} = {self._constant(poll)}.check(locals(), {state})"
        self._block(loop.body, place.inside(loops=(*place.loops, None)))

    def _tell(self, event: str, stmt: Stmt | None, *operands: Any) -> Iterator[str]:
        if event in self._events:
            details = [*([self._constant(stmt)] if stmt else []), *map(self._value, operands)]
            yield f"m.events.tell({event!r}, {', '.join(details)})"

    def _call_of_op(self, stmt: nodes.Apply, function: Function) -> str:
        self._deadline.check(stmt.loc)
        try:
            plan = plan_of(stmt, self.program.arch, flow_of(function), self.origins)
            if self.shares_values and stmt.op.has(Trait.FILLS) and not uses(stmt):
                plan.run = cache(plan.run)
            run = self.meaning(stmt, plan)
        except Fault as fault:
            raise CaseError([stmt.loc.finding(fault.code, fault.problem, **fault.details)]) from None
        self.multiplies = self.multiplies or stmt.op.unit is Unit.CUBE
        if self.batches:
            self.ops[stmt] = BatchedOp(stmt, run, stmt in self.stateful)
        general = self._constant(run.general if isinstance(run, Shortcut) else run)
        arguments = f"{'m, ' * stmt.effects.machine}{self._values(stmt.inputs)}"
        call = f"{general}({arguments})"
        if stmt.effects.machine and function in self._generators and not stmt.in_kernel:
            return f"yield from m.when_produced({general}, {self._values(stmt.inputs)})"
        if stmt.effects.waits:
            told = "waiting" in self._events
            return (
                f"yield from m.events.through_waits({self._constant(stmt)}, {call})" if told else f"yield from {call}"
            )
        return self._shortcut(run, stmt, call, arguments) if self._shortcuts and isinstance(run, Shortcut) else call

    def _shortcut(self, run: Shortcut, stmt: nodes.Apply, call: str, arguments: str) -> str:
        inputs = [each for each in stmt.inputs if isinstance(each, Var) and each not in self._defined]
        variables = [each for each in inputs if not isinstance(each.type, TensorType)]
        if not (inputs or stmt.effects.machine):
            self._defined.update(each for each in stmt.results if isinstance(each.type, ScalarType))
        tracked = " or ".join(
            f"type({self._value(v)}) is {'not Array' if isinstance(v.type, TileType) else 'Poison'}" for v in variables
        )
        names = {name: self._constant(value) for name, value in run.constants.items()}
        names["call"] = f"{self._constant(run.plain)}({arguments})"
        plain = run.source.format(*map(self._value, stmt.inputs), **names)
        return f"{call} if {tracked} else {plain}" if tracked else plain

    def _launch(self, launch: nodes.Launch, place: Place) -> Iterator[str]:
        task, kernels = self._value(launch.task_id), tuple(part.kernel for part in launch.parts)
        tags = () if place.manual else launch.tags
        inputs, inouts, outputs, untracked = (tuple(each for each, given in tags if given is tag) for tag in Tag)
        held = inputs + inouts, inouts, outputs, outputs + untracked
        self.submissions[launch] = Submission(launch, place.depth, place.manual, self._core_kind(kernels), held)
        yield f"{task} = m.submit({self._constant(self.submissions[launch])}, {self._values([launch.deps, *held])})"
        if place.loops:
            yield f"{task}.loops = {place.indices}"
        yield from self._tell("submitted", None, launch.task_id)
        for output in launch.outputs:
            yield self._allocation(output, "m.slot", task)
        if place.function in self._generators:
            yield from self._start(launch, place)
            return
        guard = ""
        if launch.predicate is not None:
            self._block(launch.guard, place)
            guard = f"if {self._value(launch.predicate)}: "
        if self.is_plain_call(launch):
            yield f"{guard}{self._name(launch.parts[0].kernel)}(m, {self._values(launch.parts[0].args)})"
        elif launch.parts:
            blocks = self._value(launch.blocks) if launch.blocks else "1"
            yield f"{guard}m.run_blocks({self._constant(launch)}, {blocks}, {self._parts(launch)})"

    def is_plain_call(self, launch: nodes.Launch) -> bool:
        """Whether it is one kernel, which runs once, never waits, and needs no detector of its own."""
        kernels = [self._kernel(part.kernel) for part in launch.parts]
        is_one = len(kernels) == 1 and launch.blocks is None and kernels[0].lanes == 1
        return is_one and not (kernels[0].waits or kernels[0].mixed_stores)

    def _parts(self, launch: nodes.Launch) -> str:
        parts = (f"({self._constant(self._kernel(part.kernel))}, {self._value(part.args)})" for part in launch.parts)
        return ", ".join(parts)

    def _start(self, launch: nodes.Launch, place: Place) -> Iterator[str]:
        """The task may start later, so its guard is a function that holds the values which it needs."""
        guard = "None"
        if launch.predicate is not None:
            guard, needed = "guard", free_variables([*launch.guard, nodes.Return(launch.loc, (launch.predicate,))])
            yield f"def guard({', '.join(f'{name}={name}' for name in map(self._value, needed))}):"
            self._block(launch.guard, place.inside())
            yield f" return {self._value(launch.predicate)}"
        blocks = self._value(launch.blocks) if launch.blocks else "1"
        yield f"yield from m.start({self._constant(launch)}, {blocks}, {guard}, {self._parts(launch)})"
