"""The ops of a loop that need to run only in its first round."""

from collections.abc import Iterator

from harness.ir.nodes import Apply, Body, For, RuntimeScope, Stmt
from harness.ir.walk import defined_in, uses


def invariants(loop: For) -> list[Apply]:
    """The ops that give the same in every round of the loop. None is inside a branch or an inner loop."""
    changing, found = {loop.index, *defined_in(loop.body)}, []
    for stmt in _unconditional(loop.body):
        if isinstance(stmt, Apply) and not stmt.effects.machine and changing.isdisjoint(uses(stmt)):
            changing.difference_update(stmt.results)
            found.append(stmt)
    return found


def _unconditional(body: Body) -> Iterator[Stmt]:
    for stmt in body:
        yield from _unconditional(stmt.body) if isinstance(stmt, RuntimeScope) else [stmt]
