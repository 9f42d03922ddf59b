"""Statements that the real compiler drops or changes without a word, each with what it runs in their place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from harness.core.dtypes import DataType
from harness.core.finding import Finding, Related
from harness.ir.enums import ParamDirection
from harness.ir.flow import Flow, flow_of
from harness.ir.nodes import (
    Apply,
    Body,
    Break,
    Continue,
    Copy,
    Expr,
    For,
    Function,
    If,
    Launch,
    Mark,
    Naming,
    Part,
    Program,
    Return,
    RuntimeScope,
    Stmt,
    Var,
    While,
)
from harness.ir.op import Trait, Unit
from harness.ir.types import ScalarType, TensorType
from harness.ir.walk import applied, bodies, chips, defined_in, functions, launched_parts, walk
from harness.passes.kernels import is_unrolled


class Lost(NamedTuple):
    finding: Finding
    compiled: Body = ()


Found = Iterator[tuple[Stmt, Lost]]


def _lost(stmt: Stmt, code: str, problem: str, cure: str, compiled: Body = (), **details: Any) -> tuple[Stmt, Lost]:
    return stmt, Lost(stmt.loc.finding(code, problem, cure=cure, recoverable=True, **details), compiled)


@lru_cache(maxsize=16)
def lost_statements(program: Program) -> dict[Stmt, Lost]:
    found: dict[Stmt, Lost] = {}
    for entry in (chip.entry for chip in chips(program)):
        flow, given = flow_of(entry), {param.var for param in entry.params}
        found.update([*_jumps(entry.body, "an orchestrator"), *_early_returns(entry), *_loops_of_orchestrator(entry)])
        in_place = set(_updated_in_place(entry))
        for part in dict.fromkeys(launched_parts(entry.body)):
            found.update(_early_returns(part.kernel))
            if part.is_outlined:
                for function in functions(part.kernel):
                    found.update(_jumps(function.body, "a pl.at or pl.spmd block"))
            for param, arg in zip(part.kernel.params, part.args, strict=True):
                is_seen = any(root in given or flow.alias(root) for root in flow.roots(arg, through_views=False))
                if is_seen and (part.kernel, param.var) not in in_place:
                    found.update(_stores_to_loaded(part.kernel, param.var))
    return found


def _is_loop_test(stmt: Stmt) -> bool:
    """A `while` is written as a loop that starts with a branch, which leaves it."""
    if not (isinstance(stmt, If) and len(stmt.otherwise) == 1 and isinstance(leaving := stmt.otherwise[0], Break)):
        return False
    return leaving.loc == stmt.loc


def _jumps(body: Body, where: str) -> Found:
    """The compiler turns `break` and `continue` into branches only in kernels, and before blocks become kernels."""
    tests = {stmt.otherwise[0] for stmt in walk(body) if isinstance(stmt, If) and _is_loop_test(stmt)}
    for stmt in walk(body):
        if isinstance(stmt, Break | Continue) and stmt not in tests:
            problem = f"PyPTO generates no code for a `{type(stmt).__name__.lower()}` in {where}, so the loop runs on"
            yield _lost(stmt, "miscompile.lost-jump", problem, "Put the rest of the loop's body under an `if`")


def _early_returns(function: Function) -> Found:
    def not_last(body: Body, is_last: bool) -> Iterator[Return]:
        for position, stmt in enumerate(body):
            nothing_follows = all(isinstance(each, Mark | Naming | Return) for each in body[position + 1 :])
            ends_function = is_last and nothing_follows and not isinstance(stmt, For | While)
            if isinstance(stmt, Return) and not ends_function:
                yield stmt
            for inner in bodies(stmt):
                yield from not_last(inner, ends_function)

    for stmt in not_last(function.body, True):
        problem = "PyPTO generates no code for a `return`, so the rest of the function runs too"
        yield _lost(stmt, "miscompile.early-return", problem, "Put the rest of the function in an `else`")


def _kept_arm(flow: Flow, branch: If) -> Body | None:
    """The one arm that the compiler keeps, of a branch that `miscompiles.watch` has seen it decide."""
    watching = flow.source(branch.condition)
    forms = {form for _, form in watching.args.get("forms", ())} if watching else set()
    return branch.then if forms == {True} else branch.otherwise if forms == {False} else None


def _loops_of_orchestrator(entry: Function) -> Found:
    flow, blocks = flow_of(entry), [entry.body, *(body for stmt in walk(entry.body) for body in bodies(stmt))]
    starts = {
        loop: dict(zip(before.targets, before.values, strict=True))
        for body in blocks
        for before, loop in pairwise(body)
        if isinstance(before, Copy) and isinstance(loop, For) and not is_unrolled(loop)
    }
    initial: dict[Expr[Any], Expr[Any]] = {var: value for carried in starts.values() for var, value in carried.items()}
    for branch in (each for each in walk(entry.body) if isinstance(each, If)):
        merges = [
            each for each in walk(_kept_arm(flow, branch) or ()) if isinstance(each, Copy) and each.loc == branch.loc
        ]
        if merges:
            initial.update(zip(merges[-1].targets, merges[-1].values, strict=True))

    def is_lost(var: Var, value: Expr[Any]) -> bool:
        """The compiler takes what an inner loop gives back for what it was given, as is true of an updated tensor."""
        is_number = isinstance(var.type, ScalarType) and var.type.dtype is not DataType.TASK_ID
        if value is var or not (is_number or (isinstance(var.type, TensorType) and flow.roots(var)[1:])):
            return False
        while value in initial and value is not var:
            value = initial[value]
        return value is var

    for loop, carried in starts.items():
        for copy in (each for each in walk(loop.body) if isinstance(each, Copy)):
            pairs = dict(zip(copy.targets, copy.values, strict=True))
            if lost := [var for var, value in pairs.items() if var in carried and is_lost(var, value)]:
                problem = (
                    f"in an orchestrator PyPTO forgets what an inner loop assigns to {lost[0].name!r}, so each "
                    "iteration of this loop starts from the first value, which is also the one after the loop"
                )
                cure = "Use one loop over all iterations, or compute the value from the indices"
                kept = replace(copy, values=tuple(var if var in lost else value for var, value in pairs.items()))
                yield _lost(copy, "miscompile.nested-carry", problem, cure, (kept,))
    for stmt in walk(entry.body):
        if isinstance(stmt, While):
            problem = "PyPTO generates no loop for a `while` in an orchestrator: its body runs once, whatever the test"
            once = replace(stmt, body=(*_without_tests(stmt.body), Break(stmt.loc)))
            yield _lost(stmt, "miscompile.orchestrator-while", problem, "Use `for ... in pl.range(...)`", (once,))


def _without_tests(body: Body) -> Body:
    """The body of a `while` may lie in a scope of the runtime."""
    if len(body) == 1 and isinstance(scope := body[0], RuntimeScope):
        return (replace(scope, body=_without_tests(scope.body)),)
    return tuple(stmt for stmt in body if not _is_loop_test(stmt))


def _updated_in_place(entry: Function) -> Iterator[tuple[Function, Var]]:
    """The blocks whose new buffer the compiler merges with the tensor, as their loop hands it straight back to them."""
    flow = flow_of(entry)
    for loop in walk(entry.body):
        if not isinstance(loop, For) or is_unrolled(loop):
            continue
        direct = (each for each in _unscoped(loop.body) if isinstance(each, Launch))
        blocks = {part for each in direct if each.blocks is None and not each.submitted for part in each.parts}
        made = defined_in(loop.body)
        writers: dict[Expr[Any], list[tuple[Part, Var, bool]]] = defaultdict(list)
        for part in launched_parts(loop.body):
            for param, arg in zip(part.kernel.params, part.args, strict=True):
                for root in flow.roots(arg, through_views=False) if param.direction is not ParamDirection.In else ():
                    writers[root].append((part, param.var, param.var is arg))
        for buffer, ((part, tensor, is_block), *others) in writers.items():
            if is_block and part in blocks and not others and buffer not in made and _keeps_name(part.kernel, tensor):
                yield part.kernel, tensor


def _unscoped(body: Body) -> Body:
    """Without the scope that `add_scopes` has put around it, which has no line of its own."""
    match body:
        case [RuntimeScope(body=[first, *_]) as scope] if scope.loc == first.loc:
            return scope.body
    return body


def _keeps_name(kernel: Function, tensor: Var) -> bool:
    """Whether each write to the tensor is an assignment to its own name."""
    roots = flow_of(kernel).roots
    applies = (each for each in walk(kernel.body) if isinstance(each, Apply))
    writes = (stmt for stmt in applies if any(tensor in roots(each) for each in stmt.effects.writes))
    return all(stmt.tensor_level and all(each.name == tensor.name for each in stmt.results) for stmt in writes)


def _stores_to_loaded(kernel: Function, tensor: Var) -> Found:
    """The assignments to a tensor that the same kernel computes with as a whole.

    The compiler loads such a tensor once and then treats its name as that tile, so an assignment changes the tile. The
    name later stands for a new tensor. That is right only for one which the orchestrator made and has no view of.
    """
    flow = flow_of(kernel)

    def is_among(tensors: Sequence[Expr[Any]]) -> bool:
        return any(tensor in flow.roots(each, through_views=False) for each in tensors)

    def is_computed_with(load: Apply) -> bool:
        """A product loads its operands itself, and so does an assignment."""
        users = (each for each in flow.dependents(load.results[0], lambda var: False) if isinstance(each, Apply))
        return any(each.op.unit is Unit.VECTOR for each in users)

    loads = (each for each in applied(kernel.body, Trait.LOADS_WHOLE) if is_among(each.effects.reads))
    if (load := next(filter(is_computed_with, loads), None)) is None:
        return
    name, whole = tensor.name, f"{tensor.name}[{', '.join(':' * len(tensor.type.shape))}]"
    problem = (
        f"PyPTO holds {name!r} on chip, as line {load.loc.line} computes with all of it, and writes this result to a "
        f"new buffer. The memory of {name!r} is never updated"
    )
    cure, related = f"Read it through a subscript, as `{whole}`", (Related("the use of the whole tensor", *load.loc),)
    for stmt in walk(kernel.body):
        if isinstance(stmt, Apply) and stmt.tensor_level and is_among(stmt.effects.writes):
            unchanged = Copy(stmt.loc, stmt.results, stmt.effects.writes[: len(stmt.results)])
            yield _lost(stmt, "miscompile.lost-store", problem, cure, (unchanged,), related=related)
