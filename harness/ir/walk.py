"""Questions that several passes ask of the IR."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from harness.ir.nodes import (
    Allocate,
    Apply,
    Copy,
    Expr,
    For,
    Function,
    If,
    Lanes,
    Launch,
    Operand,
    Program,
    Return,
    Scope,
    Stmt,
    Var,
    While,
)


def bodies(stmt: Stmt) -> tuple[list[Stmt], ...]:
    if isinstance(stmt, If):
        return stmt.then, stmt.otherwise
    if isinstance(stmt, Launch):
        return (stmt.guard,)
    return (stmt.body,) if isinstance(stmt, For | While | Lanes | Scope) else ()


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement in source order, without entering the kernels that are launched."""
    for stmt in body:
        yield stmt
        for inner in bodies(stmt):
            yield from walk(inner)


def launches(body: Iterable[Stmt]) -> Iterator[Launch]:
    return (stmt for stmt in walk(body) if isinstance(stmt, Launch))


def kernels(program: Program) -> list[Function]:
    return list(dict.fromkeys(part.kernel for launch in launches(program.entry.body) for part in launch.parts))


def uses(stmt: Stmt) -> list[Var]:
    """The variables that the statement itself reads."""
    operands: Iterable[Operand] = ()
    if isinstance(stmt, Apply):
        operands = [*stmt.plan.inputs, *(arg for arg in stmt.args.values() if isinstance(arg, Var))]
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
    flat = (each for operand in operands for each in (operand if isinstance(operand, list | tuple) else [operand]))
    return [each for each in flat if isinstance(each, Var)]


def definitions(stmt: Stmt) -> Iterable[Var]:
    if isinstance(stmt, Apply):
        return stmt.results
    if isinstance(stmt, Copy):
        return stmt.targets
    if isinstance(stmt, For | Lanes):
        return [stmt.index]
    if isinstance(stmt, Launch):
        return [stmt.task_id, *(output.result for output in stmt.outputs)]
    return [stmt.result] if isinstance(stmt, Allocate) else ()


def free_variables(body: list[Stmt]) -> list[Var]:
    defined = {var for stmt in walk(body) for var in definitions(stmt)}
    return list(dict.fromkeys(var for stmt in walk(body) for var in uses(stmt) if var not in defined))


def roots(value: Expr[Any], stop: Container[Var] = (), *, through_views: bool = True) -> list[Var]:
    """The variables whose memory `value` may be, looking through merges and views, and no further than `stop`."""
    found: list[Var] = []
    seen: set[Expr[Any]] = set()
    pending = [value]
    while pending:
        var = pending.pop()
        if var in seen or not isinstance(var, Var):
            continue
        seen.add(var)
        if var in stop:
            found.append(var)
        elif var.merges:
            pending += var.merges
        elif through_views and var.source and var.source.plan.alias:
            pending.append(var.source.plan.alias)
        else:
            found.append(var)
    return found
