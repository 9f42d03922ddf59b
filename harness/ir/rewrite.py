"""Making new IR from old. What does not change is shared between the two."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from harness.ir.nodes import (
    Body,
    Call,
    Dispatch,
    Effects,
    Expr,
    Function,
    Launch,
    Mark,
    Part,
    Program,
    Return,
    Stmt,
    Var,
)
from harness.ir.walk import BODIES, defined_in

Change = Callable[[Stmt], Iterable[Stmt]]


def rewritten(body: Body, change: Change) -> Body:
    """The body with `change(stmt)` in each statement's place, outermost first. Other functions are not entered."""
    result: list[Stmt] = []
    for original in body:
        for stmt in change(original):
            if names := BODIES.get(type(stmt)):
                inner: dict[str, Any] = {name: rewritten(getattr(stmt, name), change) for name in names}
                if any(inner[name] is not getattr(stmt, name) for name in names):
                    stmt = replace(stmt, **inner)
            result.append(stmt)
    return body if tuple(result) == body else tuple(result)


def with_body(function: Function, body: Body) -> Function:
    return function if body is function.body else replace(function, body=body)


def map_functions(program: Program, change: Callable[[Function], Function]) -> Program:
    """The program with `change(function)` in each function's place. It is asked once for each, callers first."""
    done: dict[Function, Function] = {}
    chips: dict[Program, Program] = {}

    def visit(function: Function) -> Function:
        if function not in done:
            changed = change(function)
            done[function] = with_body(changed, rewritten(changed.body, relink))
        return done[function]

    def relink(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Call) and visit(stmt.function) is not stmt.function:
            return [replace(stmt, function=visit(stmt.function))]
        if isinstance(stmt, Launch) and any(visit(part.kernel) is not part.kernel for part in stmt.parts):
            return [replace(stmt, parts=tuple(Part(visit(part.kernel), part.args) for part in stmt.parts))]
        if isinstance(stmt, Dispatch) and (entry := visit(stmt.program.entry)) is not stmt.program.entry:
            return [replace(stmt, program=chips.setdefault(stmt.program, replace(stmt.program, entry=entry)))]
        return [stmt]

    entry = visit(program.entry)
    return program if entry is program.entry else replace(program, entry=entry)


def substituted(value: Any, values: Mapping[Var, Expr[Any]]) -> Any:
    """A statement, a variable, or a tuple or list of such, with each variable that `values` has replaced."""
    kind = type(value)
    if kind is Var:
        return values.get(value, value)
    if kind is tuple or kind is list:
        return kind([substituted(each, values) for each in value])
    if kind is not Mark and isinstance(value, Stmt | Part | Effects):
        return kind(*[substituted(each, values) for each in vars(value).values()])
    return value


def fresh_variables(body: Body) -> dict[Var, Expr[Any]]:
    """A new variable for each that `body` assigns. With them, `substituted` makes a second copy of it."""
    return {var: replace(var) for var in defined_in(body)}


def inlined(body: Body, wanted: Callable[[Call], bool] = lambda call: True) -> Body:
    """The body with a copy of the function's own statements in the place of each `Call` that is wanted."""

    def change(stmt: Stmt) -> Body:
        if not (isinstance(stmt, Call) and wanted(stmt)):
            return (stmt,)
        *statements, last = stmt.function.body
        assert isinstance(last, Return)
        values: dict[Any, Expr[Any]] = {**fresh_variables(stmt.function.body)}
        values.update(zip((param.var for param in stmt.function.params), stmt.args, strict=True))
        values.update(zip(last.values, stmt.results, strict=True))
        return inlined(substituted(tuple(statements), values), wanted)

    return rewritten(body, change)
