"""How a loop may be run more quickly than statement by statement."""

from collections.abc import Callable, Iterator

from harness.ir.nodes import Allocate, Apply, Body, Call, For, Function, Launch, Return, RuntimeScope, Stmt, While
from harness.ir.walk import defined_in, launches, uses, walk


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


def is_pipeline(loop: For, is_plain_call: Callable[[Launch], bool]) -> bool:
    """Whether an orchestrator's loop only submits several short tasks, which may then wait for `Machine.catch_up`."""

    def can_go_on(stmt: Stmt) -> bool:
        if isinstance(stmt, Launch):  # A kernel tells the orchestrator how much of one of its `outputs` is valid.
            is_free = not stmt.outputs and stmt.predicate is None
            return is_free and is_plain_call(stmt) and _is_short(stmt.parts[0].kernel)
        if isinstance(stmt, Allocate):
            return stmt.fill is None  # Those of many rounds would all take memory.
        return not (isinstance(stmt, For | While | Return) or (isinstance(stmt, Apply) and stmt.effects.writes))

    return len(list(launches(loop.body))) > 1 and all(map(can_go_on, walk(loop.body)))


def _is_short(kernel: Function) -> bool:
    """It has no loop, and only loads, computes and stores. Atomic adds would show their order in the result."""
    return not any(
        isinstance(stmt, For | While | Call)
        or (isinstance(stmt, Apply) and stmt.effects.machine and bool(stmt.effects.reads) == bool(stmt.effects.writes))
        for stmt in walk(kernel.body)
    )
