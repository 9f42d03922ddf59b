"""Going through the statements and the functions of a program."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from harness.ir.nodes import (
    Allocate,
    Apply,
    Body,
    Call,
    Const,
    Copy,
    Dispatch,
    For,
    Function,
    If,
    Lanes,
    Launch,
    Operand,
    Part,
    Program,
    Return,
    RuntimeScope,
    Stmt,
    Var,
    While,
)
from harness.ir.op import Gives, OperandRole, Trait

S = TypeVar("S")

# The fields of each kind of statement that hold other statements.
BODIES: dict[type[Stmt], tuple[str, ...]] = {
    If: ("then", "otherwise"),
    Launch: ("guard",),
    **dict.fromkeys((For, While, Lanes, RuntimeScope), ("body",)),
}


def bodies(stmt: Stmt) -> list[Body]:
    return [getattr(stmt, name) for name in BODIES.get(type(stmt), ())]


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement in source order, without entering the functions that are launched or called."""
    return iter(_flattened(body, []))


def _flattened(body: Iterable[Stmt], found: list[Stmt]) -> list[Stmt]:
    for stmt in body:
        found.append(stmt)
        if type(stmt) in BODIES:
            for name in BODIES[type(stmt)]:
                _flattened(getattr(stmt, name), found)
    return found


def trip_count(loop: Stmt) -> int | None:
    """How many times the body of a counted loop runs. None unless its bounds are constants."""
    bounds: list[int] = [each.value for each in getattr(loop, "bounds", ()) if isinstance(each, Const)]
    return max(-((bounds[0] - bounds[1]) // bounds[2]), 0) if len(bounds) == 3 and bounds[2] else None


def launches(body: Iterable[Stmt]) -> Iterator[Launch]:
    return (stmt for stmt in walk(body) if isinstance(stmt, Launch))


def launched_parts(body: Iterable[Stmt]) -> list[Part]:
    return [part for launch in launches(body) for part in launch.parts]


def applied(body: Iterable[Stmt], traits: Trait) -> Iterator[Apply]:
    """The calls of ops that have one of these traits."""
    return (stmt for stmt in walk(body) if isinstance(stmt, Apply) and stmt.op.has(traits))


def taking(body: Iterable[Stmt], role: OperandRole) -> Iterator[Apply]:
    return (stmt for stmt in walk(body) if isinstance(stmt, Apply) and role in stmt.op.roles)


def giving(body: Iterable[Stmt], what: Gives) -> Iterator[Apply]:
    return (stmt for stmt in walk(body) if isinstance(stmt, Apply) and stmt.op.gives is what)


def signals(body: Iterable[Stmt], kind: type[S]) -> Iterator[tuple[Apply, S]]:
    for stmt in walk(body):
        if isinstance(stmt, Apply) and isinstance(stmt.effects.signal, kind):
            yield stmt, stmt.effects.signal


def chips(program: Program) -> list[Program]:
    """The programs that run on one card: those that a host orchestrator dispatches, or else `program` itself."""
    if not program.on_host:
        return [program]
    return list(dict.fromkeys(stmt.program for stmt in walk(program.entry.body) if isinstance(stmt, Dispatch)))


def kernels(program: Program) -> list[Function]:
    return list(dict.fromkeys(part.kernel for chip in chips(program) for part in launched_parts(chip.entry.body)))


def _callees(stmt: Launch | Call | Dispatch) -> list[Function]:
    if isinstance(stmt, Launch):
        return [part.kernel for part in stmt.parts]
    return [stmt.function if isinstance(stmt, Call) else stmt.program.entry]


def functions(first: Function) -> list[Function]:
    """`first`, and each function that it dispatches, launches or calls, however indirectly."""
    found, seen = [first], {first}
    for function in found:
        for stmt in walk(function.body):
            if isinstance(stmt, Launch | Call | Dispatch):
                for callee in _callees(stmt):
                    if callee not in seen:
                        seen.add(callee)
                        found.append(callee)
    return found


def statements(program: Program) -> Iterator[Stmt]:
    """The statements of the entry, and of every function that it leads to."""
    return (stmt for function in functions(program.entry) for stmt in walk(function.body))


def uses(stmt: Stmt) -> list[Var]:
    """The variables that the statement itself reads."""
    operands: Iterable[Operand] = ()
    if isinstance(stmt, Apply):
        operands = [*stmt.inputs, *(arg for arg in stmt.arguments if isinstance(arg, Var))]
    elif isinstance(stmt, Call):
        operands = stmt.args
    elif isinstance(stmt, Copy | Return):
        operands = stmt.values
    elif isinstance(stmt, If):
        operands = [stmt.condition]
    elif isinstance(stmt, For):
        operands = stmt.bounds
    elif isinstance(stmt, Allocate):
        operands = stmt.shape
    elif isinstance(stmt, Launch):
        operands = [stmt.blocks, stmt.predicate, stmt.deps, *(part.args for part in stmt.parts)]
    elif isinstance(stmt, Dispatch):
        operands = [stmt.args, stmt.device, stmt.group]
    flat = (each for operand in operands for each in (operand if isinstance(operand, tuple) else [operand]))
    return [each for each in flat if isinstance(each, Var)]


def definitions(stmt: Stmt) -> Iterable[Var]:
    if type(stmt) is Apply or type(stmt) is Call:
        return stmt.results
    if isinstance(stmt, Copy):
        return stmt.targets
    if isinstance(stmt, For | Lanes):
        return [stmt.index]
    if isinstance(stmt, Launch):
        return [stmt.task_id, *(output.result for output in stmt.outputs)]
    return [stmt.result] if isinstance(stmt, Allocate) else ()


def defined_in(body: Iterable[Stmt]) -> set[Var]:
    return {var for stmt in walk(body) for var in definitions(stmt)}


def free_variables(body: Body | list[Stmt]) -> list[Var]:
    defined = defined_in(body)
    return list(dict.fromkeys(var for stmt in walk(body) for var in uses(stmt) if var not in defined))
