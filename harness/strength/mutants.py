"""The mutants of one compiled program, and making one."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from harness.ir.nodes import Apply, Copy, Expr, Lanes, Launch, Operand, Program, Stmt
from harness.ir.types import ScalarType
from harness.ir.walk import bodies, definitions, kernels, uses
from harness.ops.builder import Builder
from harness.strength.coverage import Rename
from harness.strength.faults import NEGATED, Change, changes
from harness.strength.score import Mutant
from harness.strength.syntax import code
from harness.strength.tracer import Point, Spot, Tracer


class _Place(NamedTuple):
    stmt: Stmt
    body: list[Stmt]  # That holds it.
    builder: Builder  # As it was when the statement was built.


class Edit(NamedTuple):
    place: _Place
    change: Change
    statement: Point  # In the source.


def _places(body: list[Stmt], builder: Builder) -> Iterator[_Place]:
    for stmt in body:
        yield _Place(stmt, body, builder)
        inner = replace(builder, lanes=stmt.mode) if isinstance(stmt, Lanes) else builder
        for block in bodies(stmt):
            yield from _places(block, replace(inner, in_kernel=True) if isinstance(stmt, Launch) else inner)


def _inputs(stmt: Apply) -> Sequence[Operand]:
    """Without scratch tiles, and without a filled tile that gives a broadcast only its shape."""
    inputs = stmt.plan.inputs
    target = getattr(inputs[0], "source", None) if stmt.op.name in ("row_expand", "col_expand", "expands") else None
    return inputs[1:] if target and target.op.name == "full" else inputs


def _only_computes(stmt: Stmt) -> bool:
    """An op may write through an `acc` that is a window of another tile."""
    if not isinstance(stmt, Apply):
        return isinstance(stmt, Copy)
    return bool(stmt.results) and not (stmt.plan.writes or stmt.plan.waits or "acc" in stmt.args)


def _needed(stmts: list[Stmt]) -> set[Expr[Any]]:
    """The values on which a store, a branch, a task or a result depends. A change in any other is no change."""
    sources: dict[Expr[Any], list[Any]] = defaultdict(list)
    pending: list[Any] = []
    for stmt in stmts:
        if isinstance(stmt, Copy):
            for target, value in zip(stmt.targets, stmt.values, strict=True):
                sources[target].append(value)
        elif isinstance(stmt, Apply) and _only_computes(stmt):
            for result in stmt.results:
                sources[result] += _inputs(stmt)
        elif isinstance(stmt, Launch):
            pending += [stmt.blocks, stmt.predicate, *stmt.deps]
            for param, argument in (pair for p in stmt.parts for pair in zip(p.kernel.params, p.args, strict=True)):
                (sources[param.var] if isinstance(argument.type, ScalarType) else pending).append(argument)
        else:
            pending += stmt.plan.inputs if isinstance(stmt, Apply) else uses(stmt)
    needed: set[Expr[Any]] = set()
    while pending:
        value = pending.pop()
        if isinstance(value, list | tuple):
            pending += value
        elif value is not None and value not in needed:
            needed.add(value)
            pending += sources[value]
    return needed


def _mutant(file: str, node: ast.expr | ast.stmt | ast.arg, words: str, nth: int = 0) -> Mutant:
    return Mutant(file, node.lineno, node.col_offset, node.end_col_offset or 0, code(node), words, nth)


def negations(tracer: Tracer, rename: Rename) -> dict[Mutant, Point]:
    """One for each `if`. It takes a new compile, as the IR has no trace of an `if` on a compile-time value."""
    branches = ((point, node) for point, node in tracer.compiled.items() if isinstance(node, ast.If))
    return {_mutant(rename(point.file), node, NEGATED): point for point, node in branches}


def mutants(program: Program, rename: Rename) -> dict[Mutant, list[Edit]]:
    """Of a program that a `Tracer` followed. Each has an edit for every copy of its source, as of an inlined helper."""
    places = list(_places(program.entry.body, Builder(program.arch, program.origins)))
    for kernel in kernels(program):
        places += _places(kernel.body, Builder(program.arch, program.origins, in_kernel=True))
    needed = _needed([place.stmt for place in places])
    found: dict[Mutant, list[Edit]] = defaultdict(list)
    earlier: Counter[tuple[object, Mutant]] = Counter()
    for place in places:
        stmt, spot = place.stmt, place.stmt.loc
        if not isinstance(spot, Spot) or not spot.statement:
            continue
        for change in changes(stmt):
            mutant = _mutant(rename(spot.file), spot.node, change.words, change.nth)
            twins = earlier[spot.reading, mutant]
            earlier[spot.reading, mutant] += 1
            if not _only_computes(stmt) or needed.intersection(definitions(stmt)):
                found[mutant._replace(nth=change.nth + twins)].append(Edit(place, change, spot.statement))
    return found


@contextmanager
def applied(program: Program, edits: list[Edit]) -> Iterator[None]:
    """For the time of the block, `program` is the mutant. Raises `Fault` if an op's rule refuses the change."""
    with ExitStack() as undo:
        undo.callback(program.origins.__delitem__, slice(len(program.origins), None))
        for (stmt, body, builder), change, _ in edits:
            with builder.block() as made:
                change.make(builder)
            undo.callback(body.__setitem__, slice(None), body[:])
            position = body.index(stmt)
            body[position : position + 1] = made
            for result in stmt.results if isinstance(stmt, Apply) else ():
                undo.callback(setattr, result, "source", result.source)
                result.source = made[-1]  # type: ignore[assignment]
        yield
