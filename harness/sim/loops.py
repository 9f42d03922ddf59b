"""How a loop may be run more quickly than statement by statement."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from harness.ir.flow import Flow, flow_of
from harness.ir.nodes import (
    Allocate,
    Apply,
    Body,
    Call,
    Expr,
    For,
    Function,
    Launch,
    Program,
    Return,
    RuntimeScope,
    Stmt,
    Var,
    While,
)
from harness.ir.types import TensorType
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


def stages(loop: For, program: Program, is_plain_call: Callable[[Launch], bool]) -> list[Launch]:
    """The launches of a loop of the orchestrator, if each may serve many rounds before the next does. Or else none."""

    def can_go_on(stmt: Stmt) -> bool:
        if isinstance(stmt, Launch):  # A kernel tells the orchestrator how much of one of its `outputs` is valid.
            is_free = not stmt.outputs and stmt.predicate is None
            return is_free and is_plain_call(stmt) and _is_short(stmt.parts[0].kernel)
        if isinstance(stmt, Allocate):
            return stmt.fill is None  # Those of many rounds would all take memory.
        return not (isinstance(stmt, For | While | Return) or (isinstance(stmt, Apply) and stmt.effects.writes))

    found = list(launches(loop.body))
    is_pipeline = len(found) > 1 and not program.on_host and all(map(can_go_on, walk(loop.body)))
    return found if is_pipeline and _share_within_a_round(found, loop, program) else []


def _share_within_a_round(found: list[Launch], loop: For, program: Program) -> bool:
    """Whether each tensor that two launches hold is either never written, or made anew in each round."""
    flow, holders = flow_of(program.entry), Counter[Var]()
    safe = {param.var for param in program.entry.params} - program.written
    safe |= {stmt.result for stmt in walk(loop.body) if isinstance(stmt, Allocate)}
    carried: set[Var] = set()
    for launch in found:
        tensors = [each for each in launch.parts[0].args if isinstance(each.type, TensorType)]
        holders.update({root for each in tensors for root in flow.roots(each)})
        carried.update(root for each in tensors if _is_merged(each, flow) for root in flow.roots(each))
    return all(count == 1 or root in safe - carried for root, count in holders.items())


def _is_merged(tensor: Expr[Any], flow: Flow) -> bool:
    alias = flow.alias(tensor)
    return bool(flow.merges(tensor)) or (alias is not None and _is_merged(alias, flow))


def _is_short(kernel: Function) -> bool:
    """It has no loop, and only loads, computes and stores. Atomic adds would show their order in the result."""
    return not any(
        isinstance(stmt, For | While | Call)
        or (isinstance(stmt, Apply) and stmt.effects.machine and bool(stmt.effects.reads) == bool(stmt.effects.writes))
        for stmt in walk(kernel.body)
    )
