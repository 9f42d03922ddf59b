"""Which names a function still needs after each statement, so that only those are merged, carried or stored."""

import ast
from collections.abc import Iterator
from functools import lru_cache

from harness.ops.registry import SPELLINGS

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


def assigned(body: list[ast.stmt]) -> Names:
    """The names that may be rebound: by assignment, through a subscript, or by an op that updates its operand."""
    updating = {spelling.name for spelling in SPELLINGS.values() if spelling.op.updates}
    changed: list[ast.expr] = []
    for node in (each for stmt in body for each in _walk(stmt)):
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            changed.append(node.value if isinstance(node, ast.Subscript) else node)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in updating:
            changed += node.args[:1] or [keyword.value for keyword in node.keywords]
    return frozenset(node.id for node in changed if isinstance(node, ast.Name))


class Liveness:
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
