"""How a loop may be run more quickly than statement by statement."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from harness.card.backlog import Stage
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
from harness.ir.types import ScalarType, TensorType, TileType
from harness.ir.walk import defined_in, launches, uses, walk

LARGEST_STACKED = 16 << 10  # With a tile of more bytes, the arithmetic outweighs the calls that a stack saves.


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


def stages(loop: For, program: Program, is_plain_call: Callable[[Launch], bool]) -> dict[Launch, Stage]:
    """The launches of a loop of the orchestrator, if each may serve many rounds before the next does. Or else none."""
    found, flow = list(launches(loop.body)), flow_of(program.entry)
    outputs = {output.result for launch in found for output in launch.outputs}

    def can_go_on(stmt: Stmt) -> bool:
        if isinstance(stmt, Launch):
            return stmt.predicate is None and is_plain_call(stmt) and _is_short(stmt.parts[0].kernel)
        if isinstance(stmt, Allocate):
            return stmt.fill is None  # Those of many rounds would all take memory.
        if isinstance(stmt, Apply):  # Only once a kernel has run is it known how much of its outputs is valid.
            return not stmt.effects.writes and all(outputs.isdisjoint(flow.roots(each)) for each in uses(stmt))
        return not isinstance(stmt, For | While | Return)

    if len(found) < 2 or program.on_host or not all(map(can_go_on, walk(loop.body))):
        return {}
    tensors = [[each for each in launch.parts[0].args if isinstance(each.type, TensorType)] for launch in found]
    held = [{root for each in some for root in flow.roots(each)} for some in tensors]
    carried = {root for some in tensors for each in some if _is_merged(each, flow) for root in flow.roots(each)}
    of_one_round = (outputs | {stmt.result for stmt in walk(loop.body) if isinstance(stmt, Allocate)}) - carried
    never_written = {param.var for param in program.entry.params} - program.written
    if not _share_only(held, of_one_round | never_written):
        return {}
    return {
        launch: Stage(place, held[place] <= of_one_round and _works_by_rows(launch.parts[0].kernel))
        for place, launch in enumerate(found)
    }


def _share_only(held: list[set[Var]], allowed: set[Var]) -> bool:
    """Otherwise the accesses to some tensor would change their order, which makes races slow to look for."""
    return all(first & second <= allowed for first, second in combinations(held, 2))


def _works_by_rows(kernel: Function) -> bool:
    """Whether a short kernel's tiles are small, all have its tensors' rows, and keep each row to itself."""
    stacked: set[Any] = {param.var for param in kernel.params if isinstance(param.var.type, TensorType)}
    for stmt in walk(kernel.body):
        if isinstance(stmt, Apply):
            shaped = {each for each in stmt.inputs if isinstance(each, Var) and not isinstance(each.type, ScalarType)}
            if shaped and not (stmt.effects.by_rows and shaped <= stacked):
                return False
            stacked.update(stmt.results if shaped else ())
    types = [each.type for each in stacked]
    is_small = all(type.nbytes <= LARGEST_STACKED for type in types if isinstance(type, TileType))
    return is_small and len({type.shape[:-1] for type in types}) == 1 and len(types[0].shape) == 2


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
