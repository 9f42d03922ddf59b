"""Graphs: orchestration that the `host_build_graph` runtime records on its first call, and then replays.

A replay changes only the addresses of tensors and the values of scalar arguments. So the compiler refuses a graph whose
tasks could differ between calls. One that it takes computes what its statements would in place, and we run it so.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import Any

from harness.core.finding import Fault, Finding
from harness.ir.flow import Flow
from harness.ir.nodes import Allocate, Body, For, If, Launch, Loc, Var, While
from harness.ir.op import Gives
from harness.ir.types import TASK_ID, ScalarType, TensorType
from harness.ir.walk import bodies, defined_in, free_variables, trip_count, uses, walk
from harness.language import statements
from harness.language.frame import Frame, keyword

RUNTIME = "host_build_graph"
MAX_TASKS, MAX_TENSORS, MAX_SCALARS = 1024, 128, 64


@keyword("pl.graph", ast.With)
def graph(frame: Frame, node: ast.With, name: str) -> None:
    """Orchestration whose tasks are recorded once, and replayed each later time."""
    if not name.isidentifier():
        raise Fault("syntax.name-hint", f"the name of a graph names a function, so it is an identifier, not {name!r}")

    def read() -> list[Any]:
        with frame.within(loop=None, yields_to=None, on_return=None):
            statements.block(frame, node.body)
        return [frame.names.get(each) for each in sorted(frame.live.after[node])]

    record(frame, node, read)


def record(frame: Frame, node: ast.expr | ast.stmt, read: Callable[[], Any]) -> Any:
    """Read a graph in place, and check it. `read` gives the values that leave the graph, and so does this."""
    unit, builder, loc = frame.unit, frame.builder, frame.loc(node)
    if builder.in_kernel or unit.in_graph or unit.host:
        place = "a kernel" if builder.in_kernel else "another graph" if unit.in_graph else "a host orchestrator"
        raise Fault("syntax.graph-place", f"a graph records the tasks of one card, so it cannot be inside {place}")
    start, faults, unit.in_graph = len(builder.body), builder.faults, True
    try:
        results = read()
    finally:
        unit.in_graph = False
    unit.graphs.append(loc)
    if builder.faults == faults:
        checked = _Recording(tuple(builder.body[start:]), builder.flow, loc)
        builder.findings += [each for each in dict.fromkeys(checked.faults(results)) if each not in builder.findings]
    return results


def wrong_runtime(loc: Loc, runtime: str) -> Finding:
    cure = f'Choose that with --runtime, or mark the test with pytest.mark.runtime("{RUNTIME}")'
    problem = f"a graph needs the runtime {RUNTIME}, and this program is compiled for {runtime}"
    return loc.finding("syntax.graph-runtime", problem, cure=cure, recoverable=True)


class _Recording:
    def __init__(self, body: Body, flow: Flow, loc: Loc) -> None:
        self._body, self._flow, self._loc = body, flow, loc
        self._own = defined_in(body)

    def faults(self, results: Any) -> Iterator[Finding]:
        yield from self._frozen_values()
        given = [var.type for var in free_variables(self._body) if var.type != TASK_ID]
        counts = (
            ("tasks", self._tasks(self._body), MAX_TASKS),
            ("tensors as arguments", sum(isinstance(each, TensorType) for each in given), MAX_TENSORS),
            (
                "scalars as arguments",
                sum(isinstance(each, ScalarType) for each in given),
                MAX_SCALARS,
            ),
        )
        for what, count, limit in counts:
            if count > limit:
                problem = f"this graph has {count:,} {what}, and the runtime records at most {limit:,}"
                yield self._loc.finding("capacity.graph", problem, cure="Divide it", recoverable=True)
        if not any(isinstance(stmt, Launch) for stmt in walk(self._body)):
            yield self._loc.finding(
                "syntax.graph-empty", "this graph launches no task", cure="Take it out", recoverable=True
            )
        allocated = {stmt.result for stmt in walk(self._body) if isinstance(stmt, Allocate)}
        for value in results if isinstance(results, list | tuple) else [results]:
            if isinstance(value, Var) and not allocated.isdisjoint(self._flow.roots(value)):
                problem = f"{value.name!r} is allocated in a graph and used after it, and a replay returns nothing"
                yield self._loc.finding("syntax.graph-result", problem, cure="Allocate it before", recoverable=True)

    def _frozen_values(self) -> Iterator[Finding]:
        for stmt in walk(self._body):
            holds_tasks = any(isinstance(each, Launch | Allocate) for each in walk([stmt]))
            if isinstance(stmt, For | If | While) and holds_tasks:
                what, varies = "which tasks it launches", isinstance(stmt, While) or self._vary(uses(stmt))
            elif isinstance(stmt, Launch):
                what, varies = "the number of blocks", self._vary([stmt.blocks])
            else:
                what, varies = "the shape of a new tensor", isinstance(stmt, Allocate) and self._vary(uses(stmt))
            if varies:
                problem = f"a graph's first call fixes {what}, and here that can differ from call to call"
                yield stmt.loc.finding("syntax.graph-varies", problem, cure="Move this out of it", recoverable=True)

    def _vary(self, values: list[Any]) -> bool:
        """Whether one of them depends on memory, or on a scalar or a loop index from outside the graph."""
        reached = [value for value in values if isinstance(value, Var)]
        for var in reached:
            source = self._flow.source(var)
            if (source and source.effects.reads) or (not source and var not in self._own):
                return True
            if not (source and source.op.gives is Gives.EXTENT):
                operands = uses(source) if source else self._flow.merges(var)
                reached += [each for each in operands if isinstance(each, Var) and each not in reached]
        return False

    def _tasks(self, body: Body) -> int:
        """The most that one call records. A loop whose bounds are not constants counts once."""
        inner = ((trip_count(stmt), max(map(self._tasks, bodies(stmt)), default=0)) for stmt in body)
        own = sum(isinstance(stmt, Launch) for stmt in body)
        return own + sum(tasks if trips is None else trips * tasks for trips, tasks in inner)
