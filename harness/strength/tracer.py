"""Counts the statements and the arms of kernel source that run.

It works from the syntax tree, not from the IR's own `If` nodes. The front end folds an `if` on a compile-time value,
makes no IR for `a = b`, and writes an `If` of its own for `while`; here each is still what the user wrote.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

from harness.ir.nodes import Loc, Mark, Stmt
from harness.ir.trail import FOLLOWER


class Point(NamedTuple):
    """A statement, or with `arm` the way that an `if` goes."""

    file: str
    line: int
    arm: bool | None = None


class Spot(Loc):
    """A `Loc` that knows its syntax."""

    node: ast.expr | ast.stmt | ast.arg
    statement: Point | None  # None for what the front end writes on behalf of a parameter.
    reading: object  # Tells two inlined copies apart.


class _Layout(NamedTuple):
    starts: dict[ast.stmt, Point]  # The first statement of each line.
    arms: dict[int, tuple[Point, ast.If]]  # By the id of the arm's list of statements; a missing `else` has one too.
    owners: dict[ast.AST, Point]  # The innermost statement around each node.


def _does_nothing(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@lru_cache(maxsize=512)
def _layout(file: str, function: ast.FunctionDef) -> _Layout:
    layout, lines = _Layout({}, {}, {}), set()
    for node in (each for top in function.body for each in ast.walk(top)):  # Outer statements come first.
        if not isinstance(node, ast.stmt) or _does_nothing(node):
            continue
        point = Point(file, node.lineno)
        layout.owners.update(dict.fromkeys(ast.walk(node), point))
        if node.lineno not in lines:
            lines.add(node.lineno)
            layout.starts[node] = point
        if isinstance(node, ast.If):
            layout.arms[id(node.body)] = point._replace(arm=True), node
            layout.arms[id(node.orelse)] = point._replace(arm=False), node
    return layout


class Tracer:
    """What is compiled while it is `following` reports to it on every run."""

    def __init__(self) -> None:
        self.counts: Counter[Point] = Counter()  # Has every point of each function that was read, even at zero.
        self.compiled: dict[Point, ast.stmt] = {}  # The statements that the front end did not fold away.
        self.negated: Point | None = None  # An `if` whose arms the front end is to read the wrong way round.

    @contextmanager
    def following(self) -> Iterator[None]:
        token = FOLLOWER.set(partial(_Trail, self))
        try:
            yield
        finally:
            FOLLOWER.reset(token)

    def reach(self, point: Point) -> None:
        self.counts[point] += 1

    def drain(self) -> Counter[Point]:
        """What was counted since the last call."""
        counts, self.counts = self.counts, Counter()
        return counts


class _Trail:
    def __init__(self, tracer: Tracer, file: str, function: ast.FunctionDef, emit: Callable[[Stmt], None]) -> None:
        self._tracer, self._file, self._emit, self._layout = tracer, file, emit, _layout(file, function)
        for point in (*self._layout.starts.values(), *(point for point, _ in self._layout.arms.values())):
            tracer.counts.setdefault(point, 0)

    def loc(self, node: ast.expr | ast.stmt | ast.arg) -> Spot:
        spot = Spot(self._file, node.lineno)
        spot.node, spot.statement, spot.reading = node, self._layout.owners.get(node), self
        return spot

    def through(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        if id(body) in self._layout.arms:
            arm, branch = self._layout.arms[id(body)]
            self._mark(arm)
            if arm._replace(arm=None) == self._tracer.negated:
                body = branch.orelse if arm.arm else branch.body
        for node in body:
            if point := self._layout.starts.get(node):
                self._tracer.compiled[point] = node
                self._mark(point)
            yield node

    def _mark(self, point: Point) -> None:
        self._emit(Mark(Loc(point.file, point.line), partial(self._tracer.reach, point)))
