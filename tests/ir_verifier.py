"""What every program must satisfy, whichever pass made it. A violation is our fault, and never the user's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from harness.ir import nodes
from harness.ir.enums import FunctionType
from harness.ir.nodes import Body, Function, Program, Stmt, Var
from harness.ir.op import Op
from harness.ir.types import TileType
from harness.ir.walk import bodies, definitions, functions, uses, walk


def verify(program: Program) -> None:
    """Raises ValueError with every violation."""
    found = [f"{each.name}: {violation}" for each in functions(program.entry) for violation in _of_function(each)]
    if found:
        raise ValueError(f"the IR of {program.name} is malformed:\n" + "\n".join(found))


def _of_function(function: Function) -> Iterator[str]:
    stmts = list(walk(function.body))
    once = Counter(param.var for param in function.params)
    once.update(var for stmt in stmts if not isinstance(stmt, nodes.Copy) for var in definitions(stmt))
    merged = {var for stmt in stmts if isinstance(stmt, nodes.Copy) for var in stmt.targets}
    known = once.keys() | merged
    for var, count in once.items():
        if count > 1 or var in merged:
            yield f"{var.name or var.type} is assigned more than once"
    if not _is_data((function.params, function.body)):
        yield "it holds a value that is mutable, or is code"
    for stmt in stmts:
        unknown = [f"{var.name or var.type} is never assigned" for var in uses(stmt) if var not in known]
        yield from (f"line {stmt.loc.line}: {each}" for each in (*unknown, *_of_statement(stmt, function)))
    yield from (f"line {stmt.loc.line}: a jump outside any loop" for stmt in _jumps(function.body))


def _of_statement(stmt: Stmt, function: Function) -> Iterator[str]:
    orchestrates = function.kind is FunctionType.Orchestration
    if isinstance(stmt, nodes.Allocate | nodes.Launch | nodes.RuntimeScope | nodes.Dispatch) and not orchestrates:
        yield f"only an orchestrator holds a {type(stmt).__name__}"
    on_chip = any(isinstance(var.type, TileType) for var in definitions(stmt))
    if orchestrates and (on_chip or isinstance(stmt, nodes.Call | nodes.Lanes)):
        yield "an orchestrator does work on chip"
    if isinstance(stmt, nodes.Apply) and len(stmt.arguments) != len(stmt.op.parameters):
        yield f"{stmt.op.name} has {len(stmt.arguments)} arguments"
    if isinstance(stmt, nodes.Copy) and len(stmt.targets) != len(stmt.values):
        yield "a copy does not have a value for each target"
    calls = [(stmt.function, stmt.args)] if isinstance(stmt, nodes.Call) else []
    for callee, args in calls + [(part.kernel, part.args) for part in getattr(stmt, "parts", ())]:
        if [type(param.var.type) for param in callee.params] != [type(arg.type) for arg in args]:
            yield f"the arguments of {callee.name} do not meet its parameters"


def _jumps(body: Body) -> Iterator[Stmt]:
    for stmt in body:
        if isinstance(stmt, nodes.Break | nodes.Continue):
            yield stmt
        elif not isinstance(stmt, nodes.For | nodes.While):
            for inner in bodies(stmt):
                yield from _jumps(inner)


def _is_data(value: Any) -> bool:
    if isinstance(value, Function | Op | Var):
        return True
    if isinstance(value, tuple):
        return all(map(_is_data, value))
    if is_dataclass(value):
        return all(map(_is_data, vars(value).values()))
    return not (callable(value) or isinstance(value, list | dict | set))
