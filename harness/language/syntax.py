"""What the front end learns from a syntax tree alone: its depth, its live names and its coverage points."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

from harness.ir.nodes import Point
from harness.ops import dialect

MAX_DEPTH = 128  # Of a function's syntax tree. Each `elif`, and each term of a sum, is one level.
TOO_DEEP = "statements, expressions and calls are nested more deeply here than the simulator can read"


def called(node: ast.AST | None) -> str:
    """The last part of the name that `node` calls: "range" for `pl.range(4)`. Nothing if it is no call."""
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", getattr(function, "id", "")))


def name_of(node: ast.AST | None) -> str:
    """Nothing unless `node` is a plain name."""
    return node.id if isinstance(node, ast.Name) else ""


def root_name(node: ast.AST) -> str:
    """The first part of a dotted name."""
    return root_name(node.value) if isinstance(node, ast.Attribute) else name_of(node)


@lru_cache(maxsize=4096)
def nodes_in(root: ast.AST) -> tuple[ast.AST, ...]:
    """As `ast.walk`, without `Load` and `Store`. The result is kept, so the tree must no longer change."""
    found = [root]
    for node in found:  # It grows meanwhile. This is quicker than `ast.walk`, and every node is visited many times.
        for name in node._fields:
            if type(value := getattr(node, name, None)) is list:
                found += [each for each in value if isinstance(each, ast.AST)]
            elif name != "ctx" and isinstance(value, ast.AST):
                found.append(value)
    return tuple(found)


def stores(node: ast.AST) -> list[ast.Name]:
    return [each for each in nodes_in(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in nodes_in(node) if isinstance(each, ast.Name)}


@lru_cache(maxsize=512)
def own_names(node: ast.AST) -> frozenset[str]:
    """The names that it assigns, or has as parameters."""
    parameters = frozenset(each.arg for each in nodes_in(node) if isinstance(each, ast.arg))
    return parameters | {each.id for each in stores(node)}


def is_shape(node: ast.AST | None) -> bool:
    node = node.value if isinstance(node, ast.Subscript) else node
    return isinstance(node, ast.Attribute) and node.attr == "shape"


@lru_cache(maxsize=512)
def too_deep(function: ast.FunctionDef) -> int | None:
    """The first line at which the tree is deeper than `MAX_DEPTH`."""
    level: list[ast.AST] = [function]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return None
    return min((node.lineno for node in level if isinstance(node, ast.expr | ast.stmt)), default=None)


Names = frozenset[str]
_LEAVES = ast.Name, ast.Constant


def _walk(root: ast.AST) -> Iterator[ast.AST]:
    """As `ast.walk`, without the names that belong to a comprehension."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        if clauses := getattr(node, "generators", None):
            own = {getattr(clause.target, "id", "") for clause in clauses}
            inner = (each for child in ast.iter_child_nodes(node) for each in _walk(child))
            yield from (each for each in inner if getattr(each, "id", None) not in own)
            if isinstance(node, ast.ListComp):  # What it goes over is read outside it.
                pending.append(node.generators[0].iter)
        elif not isinstance(node, _LEAVES):
            pending += ast.iter_child_nodes(node)


def _names(node: ast.AST | None, context: type[ast.expr_context]) -> Names:
    found = _walk(node) if node else ()
    return frozenset(each.id for each in found if isinstance(each, ast.Name) and isinstance(each.ctx, context))


@lru_cache(maxsize=4096)
def _reads(node: ast.AST) -> Names:
    updated = _names(node.target, ast.Store) if isinstance(node, ast.AugAssign) else frozenset()
    return _names(node, ast.Load) | updated


@lru_cache(maxsize=4096)
def _binds(node: ast.AST | None) -> Names:
    return _names(node, ast.Store)


@cache
def _updating_ops() -> Names:
    return frozenset(spelling.name for spelling in dialect().spellings.values() if spelling.op.updates)


def assigned(body: list[ast.stmt]) -> Names:
    """The names that may be rebound: by assignment, through a subscript, or by an op that updates its operand."""
    changed: list[ast.expr] = []
    for node in (each for stmt in body for each in _walk(stmt)):
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            changed.append(node.value if isinstance(node, ast.Subscript) else node)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _updating_ops():
            changed += node.args[:1] or [keyword.value for keyword in node.keywords]
    return frozenset(node.id for node in changed if isinstance(node, ast.Name))


@lru_cache(maxsize=512)
def renamed(function: ast.FunctionDef) -> tuple[Names, Names]:
    """The names on either side of an `a = b`; and those together with the names that are assigned more than once.

    The names of `init_values` and of `pl.yield_` are left out, as the real compiler makes a new variable of each.
    """
    aliased, counts, explicit = set[str](), Counter[str](), set[str]()
    pending: list[Any] = list(function.body)
    for stmt in pending:
        pending += [*getattr(stmt, "body", ()), *getattr(stmt, "orelse", ())]
        value, targets = getattr(stmt, "value", None), getattr(stmt, "targets", [getattr(stmt, "target", None)])
        names = [name for each in targets for name in _binds(each) or [name_of(getattr(each, "value", None))]]
        (explicit if isinstance(stmt, ast.For) or called(value) == "yield_" else counts).update(names)
        if isinstance(value, ast.Name) and isinstance(stmt, ast.Assign | ast.AnnAssign):
            aliased.update([value.id, *names] if isinstance(targets[0], ast.Name) else ())
    return frozenset(aliased - explicit), frozenset({*aliased, *(n for n in counts if counts[n] > 1)} - explicit)


class Liveness:
    """Which names a function still needs after each statement. Only those are merged, carried or stored."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.around: dict[ast.stmt, Names] = {}  # For a loop: what its next round or its exit needs.
        self._before(function.body, frozenset(), frozenset())

    def _before(self, body: list[ast.stmt], live: Names, around: Names) -> Names:
        for stmt in reversed(body):
            self.after[stmt] = live
            if isinstance(stmt, ast.If):
                arms = self._before(stmt.body, live, around) | self._before(stmt.orelse, live, around)
                live = arms | _reads(stmt.test)
            elif isinstance(stmt, ast.For | ast.While):
                test, index = (stmt.iter, stmt.target) if isinstance(stmt, ast.For) else (stmt.test, None)
                live |= _reads(test) if isinstance(stmt, ast.While) else frozenset()
                live |= self._before(stmt.body, live, live) - _binds(index)
                self._before(stmt.body, live, live)
                self.around[stmt] = live
                live |= _reads(test)
            elif isinstance(stmt, ast.With):
                live = self._before(stmt.body, live, around).union(*(_reads(item) for item in stmt.items))
            elif isinstance(stmt, ast.Break | ast.Continue):
                live = around
            else:
                live = live - _binds(stmt) | _reads(stmt)
        return live


liveness = lru_cache(maxsize=512)(Liveness)


class CoveragePoints:
    """The statements and the arms of a function's source, which `Mark` ties the IR to.

    They are taken from the syntax tree, not from the IR's own `If` nodes. The front end folds an `if` on a compile-time
    value, makes no IR for `a = b`, and writes an `If` of its own for `while`; here each is still what the user wrote.
    """

    def __init__(self, file: str, function: ast.FunctionDef) -> None:
        self.starts: set[ast.stmt] = set()  # The first statement of each line.
        self.points: set[Point] = set()
        self._add(file, function.body)

    def _add(self, file: str, body: list[ast.stmt]) -> None:
        for node in body:
            point = Point(file, node.lineno)
            does_nothing = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if not does_nothing and point not in self.points:
                self.points.add(point)
                self.starts.add(node)
            if isinstance(node, ast.If):  # A missing `else` is an arm too.
                self.points |= {point._replace(arm=True), point._replace(arm=False)}
            self._add(file, [*getattr(node, "body", ()), *getattr(node, "orelse", ())])


coverage_points = lru_cache(maxsize=512)(CoveragePoints)
