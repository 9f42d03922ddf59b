"""Lowers a program to Python source, once, so that a run never walks the IR.

Each statement becomes one line, which calls the function that its op's rule chose. A fault needs no bookkeeping on
the way: its traceback gives the line, the line gives the statement, and the frame gives the values of the loops.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from harness.core.finding import CaseError
from harness.ir import nodes, placement
from harness.ir.nodes import Const, Expr, Function, Operand, Program, Stmt, Tag, Var
from harness.ir.types import TileType
from harness.ir.walk import kernels, walk
from harness.ops.values import NUMPY, Fault, Partial, Poison
from harness.sim.machine import Kernel, Submission

MAX_LOOPS = 16
MAX_NESTING = 64

Wrap = Callable[[nodes.Apply], Callable[..., Any]]


@dataclass(frozen=True)
class Place:
    """Where in the program a line of lowered code stands."""

    function: Function
    indent: int = 1
    loops: tuple[Var | None, ...] = ()
    depth: int = 0  # Of runtime scopes.
    manual: bool = False

    def inside(self, **changes: Any) -> Place:
        return replace(self, indent=self.indent + 1, **changes)


def _steps(start: int, stop: int, step: int) -> range:
    if step == 0:
        raise Fault("timeout", "the step of this loop is zero, so it would never end")
    return range(start, stop, step)


class Lowered:
    """`entry(machine, *arguments)` runs the program. `wrap` replaces the function of each op, to watch it."""

    def __init__(self, program: Program, wrap: Wrap | None = None) -> None:
        self.program = program
        self._wrap = wrap
        self._lines: list[str] = []
        self._places: list[tuple[Stmt | None, Place]] = []
        self._names: dict[Var, str] = {}
        self._globals: dict[str, Any] = {"now": time.monotonic, "steps": _steps, "Partial": Partial, "Poison": Poison}
        self._kernels: dict[Function, tuple[str, bool]] = {}
        for kernel in kernels(program):
            waits = any(isinstance(stmt, nodes.Apply) and stmt.plan.waits for stmt in walk(kernel.body))
            self._kernels[kernel] = self._function(kernel), waits
        entry = self._function(program.entry)
        exec(compile("\n".join(self._lines), f"<{program.name}, lowered>", "exec"), self._globals)
        self.entry: Callable[..., Any] = self._globals[entry]

    def locate(self, frame: FrameType, line: int) -> tuple[Stmt, Function, dict[str, object]] | None:
        """The statement that a frame of lowered code is at, its function, and the values of the loops around it."""
        if frame.f_globals is not self._globals:
            return None
        stmt, place = self._places[line - 1]
        loops = {var.name: frame.f_locals.get(self._names[var]) for var in place.loops if var}
        return (stmt, place.function, loops) if stmt else None

    def _function(self, function: Function) -> str:
        name = f"function{len(self._lines)}"
        parameters = ", ".join(["m", *(self._value(param.var) for param in function.params)])
        self._emit(None, Place(function, indent=0), f"def {name}({parameters}):")
        self._block(function.body, Place(function))
        return name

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
            return self._names.setdefault(operand, f"v{len(self._names)}")
        if operand is None or isinstance(operand, Expr):
            return self._constant(operand.value if isinstance(operand, Const) else None)
        return "(" + "".join(f"{self._value(each)}, " for each in operand) + ")"

    def _values(self, operands: Iterable[Operand]) -> str:
        return ", ".join(map(self._value, operands))

    def _block(self, body: list[Stmt], place: Place) -> None:
        start, batch = len(self._lines), ""
        for stmt in body:
            if len(place.loops) > MAX_LOOPS or place.indent > MAX_NESTING:
                limit = f"the simulator's limit is {MAX_LOOPS} loops, and {MAX_NESTING} loops and branches together"
                raise CaseError([stmt.loc.finding("unsupported", f"this is nested too deeply: {limit}")])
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
        arguments = (
            f"{self._constant(node)}, {self._constant(NUMPY[node.result.type.dtype])}, {self._value(node.shape)}"
        )
        return f"{self._value(node.result)} = m.allocate({slot}, {owner}, {arguments})"

    def _statement(self, stmt: Stmt, place: Place) -> Iterator[str]:
        """The lines of a statement. Each is emitted before the generator resumes, so nested blocks fall in between."""
        match stmt:
            case nodes.Apply(plan=plan):
                run = self._constant(self._wrap(stmt) if self._wrap else plan.run)
                call = f"{'yield from ' * plan.waits}{run}({'m, ' * plan.machine}{self._values(plan.inputs)})"
                if not self._wrap and hasattr(plan.run, "plain"):
                    call = self._shortcut(plan.run.plain, plan.inputs, call)
                yield f"{self._values(stmt.results)} = {call}" if stmt.results else call
            case nodes.Copy() if stmt.targets:
                yield f"{self._values(stmt.targets)} = {self._values(stmt.values)}"
            case nodes.If():
                yield f"if {self._value(stmt.condition)}:"
                self._block(stmt.then, place.inside())
                yield "else:"
                self._block(stmt.otherwise, place.inside())
            case nodes.For():
                yield f"for {self._value(stmt.index)} in steps({self._values(stmt.bounds)}):"
                yield " if now() > m.deadline: m.expire()"
                self._block(stmt.body, place.inside(loops=(*place.loops, stmt.index)))
            case nodes.While():
                yield "while now() <= m.deadline or m.expire():"
                self._block(stmt.body, place.inside(loops=(*place.loops, None)))
            case nodes.Lanes():
                yield f"for {self._value(stmt.index)} in m.each_lane({stmt.halved}):"
                self._block(stmt.body, place.inside(loops=(*place.loops, stmt.index)))
            case nodes.Mark() if not self._wrap:  # A watched run repeats one that was counted.
                yield f"{self._constant(stmt.reached)}()"
            case nodes.Break():
                yield "break"
            case nodes.Continue():
                yield "continue"
            case nodes.Return():
                yield f"return {self._value(stmt.values)}"
            case nodes.Scope():
                yield f"m.rings.open_scope({place.depth + 1})"
                self._block(stmt.body, replace(place, depth=place.depth + 1, manual=place.manual or stmt.manual))
            case nodes.Launch():
                yield from self._launch(stmt, place)

    def _shortcut(self, plain: Callable[..., Any], inputs: Sequence[Operand], call: str) -> str:
        variables = [each for each in inputs if isinstance(each, Var)]
        tracked = (
            f"type({self._value(v)}) is {'Partial' if isinstance(v.type, TileType) else 'Poison'}" for v in variables
        )
        return f"{call} if {' or '.join(tracked) or False} else {self._constant(plain)}({self._values(inputs)})"

    def _launch(self, launch: nodes.Launch, place: Place) -> Iterator[str]:
        task, functions = self._value(launch.task_id), [part.kernel for part in launch.parts]
        submission = self._constant(Submission(launch, place.depth, place.manual, placement.core_kind(functions)))
        held = ([tensor for tensor, given in launch.tags if given is tag] for tag in Tag)
        yield f"{task} = m.submit({submission}, {self._values([launch.deps, *held])})"
        for output in launch.outputs:
            yield self._allocation(output, "m.slot", task)
        guard = ""
        if launch.predicate is not None:
            self._block(launch.guard, place)
            guard = f"if {self._value(launch.predicate)}: "
        parts = []
        for part in launch.parts:
            name, waits = self._kernels[part.kernel]
            lanes = placement.lanes(part.kernel, self.program.arch)
            if len(functions) == 1 and launch.blocks is None and not waits and lanes == 1:
                yield f"{guard}{name}({', '.join(['m', *map(self._value, part.args)])})"
                return
            cores = placement.cores_taken(part.kernel, self.program.arch)
            names = placement.core_names(part.kernel, self.program.arch)
            kernel = Kernel(self._late(name), part.kernel, lanes, waits, cores, names)
            parts.append(f"({self._constant(kernel)}, {self._value(part.args)})")
        if parts:
            blocks = self._value(launch.blocks) if launch.blocks else "1"
            yield f"{guard}m.run_blocks({self._constant(launch)}, {blocks}, {', '.join(parts)})"

    def _late(self, name: str) -> Callable[..., Any]:
        return lambda *args: self._globals[name](*args)
