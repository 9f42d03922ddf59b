"""Rules for orchestrators: what a task can be given, and where the ops for several cards may stand."""

from collections.abc import Iterator
from typing import Any

from harness.core.dtypes import DataType
from harness.core.finding import Finding
from harness.ir.enums import ForKind, FunctionType
from harness.ir.flow import Flow, flow_of
from harness.ir.nodes import Allocate, Apply, Body, Const, Expr, For, Function, Launch, Program, RuntimeScope, While
from harness.ir.op import Gives, Trait
from harness.ir.rewrite import inlined
from harness.ir.signals import Builtin
from harness.ir.types import ScalarType, TensorType
from harness.ir.walk import applied, functions, giving, launches, signals, trip_count, walk

TENSORS, SCALARS, RANK = 32, 16, 5


def _takes_a_slot(flow: Flow, value: Expr[Any]) -> bool:
    """An extent travels with its tensor."""
    extent = (source := flow.source(value)) and source.op.gives is Gives.EXTENT
    return isinstance(value.type, ScalarType) and value.type.dtype is not DataType.TASK_ID and not extent


def _pipelined_indices(body: Body) -> Iterator[Finding]:
    """The compiler writes each stage's index as a sum, and a task takes only variables and literals."""
    for loop in (each for each in walk(body) if isinstance(each, For) and each.stages > 1):
        if trip_count(loop) in range(2 * loop.stages):
            continue  # It runs its stages once, so the indices are constants.
        for launch in launches(loop.body):
            if any(arg is loop.index for part in launch.parts for arg in part.args):
                what = f"the real compiler cannot pass {loop.index.name!r}, the index of a pl.pipeline, to a kernel"
                yield launch.loc.finding(
                    "syntax.pipelined-index", what, cure="Use pl.range or pl.parallel in an orchestrator"
                )


def _lost_edges(body: Body) -> Iterator[Finding]:
    for scope in (each for each in walk(body) if isinstance(each, RuntimeScope) and each.manual):
        inside = set(launches(scope.body))
        ids = {launch.task_id for launch in inside}
        for launch in (each for each in launches(body) if each not in inside and not ids.isdisjoint(each.deps)):
            what = f"`deps` names a task of the scope on line {scope.loc.line}, whose ids end with it"
            yield launch.loc.finding(
                "syntax.dependency-out-of-scope",
                what,
                cure="Launch this task in that scope, or pass the id in a pl.array",
            )


def check_tasks(program: Program) -> Iterator[Finding]:
    """Whether each task's arguments and edges can reach the runtime's record of a task."""
    yield from _pipelined_indices(program.entry.body)
    yield from _lost_edges(program.entry.body)
    flow = flow_of(program.entry)
    for launch in launches(program.entry.body):
        for part in launch.parts:
            tensors = [value for value in part.args if isinstance(value.type, TensorType)]
            counts = (
                (len(tensors), TENSORS, "tensors"),
                (sum(_takes_a_slot(flow, value) for value in part.args), SCALARS, "scalars"),
                (max((len(tensor.type.shape) for tensor in tensors), default=0), RANK, "axes in one tensor"),
            )
            for count, limit, what in counts:
                if count > limit:
                    message = f"the task {part.kernel.name!r} takes {count} {what}, and the runtime allows {limit}"
                    yield launch.loc.finding(
                        "capacity.task-arguments",
                        message,
                        cure="Divide the kernel, pack small arguments into one tensor, or merge axes with pl.reshape",
                        values={"needed": count, "limit": limit},
                    )


def check_ranks(program: Program) -> Iterator[Finding]:
    """Whether each op for several cards stands where it may: on the host, in a kernel, or in a task of its own."""
    for param in program.entry.params:
        if isinstance(param.var.type, TensorType) and param.var.type.distributed:
            message = f"{param.var.name!r} is a window, which only a host orchestrator can make, with pld.window"
            yield param.loc.finding(
                "signature.window-parameter", message, cure="Run the host orchestrator that dispatches this function"
            )
    for function in functions(program.entry):
        if program.on_host and function is program.entry:
            cure = "put it in an orchestrator and dispatch that, or inside `with pl.at(level=pl.Level.CHIP)`"
            for launch in launches(function.body):
                yield launch.loc.finding(
                    "syntax.kernel-on-host", f"a host orchestrator cannot launch a kernel itself: {cure}"
                )
            for filled in (each for each in walk(function.body) if isinstance(each, Allocate) and each.fill):
                message = f"the compiler drops `init_value` on the host, so this holds zeros and not {filled.fill}"
                yield filled.loc.finding(
                    "syntax.init-value-on-host", message, cure="Fill it in a kernel", recoverable=True
                )
            yield from _buffers(function)
            yield from _collectives_in_loops(function)
            continue
        for stmt in applied(function.body, Trait.ON_HOST | Trait.COLLECTIVE):
            if stmt.op.has(Trait.ON_HOST):
                yield stmt.loc.finding("syntax.host-op", f"{stmt.spelling} belongs in a host orchestrator")
            elif not stmt.in_kernel:
                yield stmt.loc.finding(
                    "syntax.collective-place", f"{stmt.spelling} belongs in a kernel, or in a host orchestrator"
                )
        if function.kind is FunctionType.Orchestration:
            waiters = {kernel for kernel in functions(function) if any(applied(kernel.body, Trait.DEFERS))}
            for launch in launches(function.body) if waiters else ():
                for part in (part for part in launch.parts if part.kernel in waiters):
                    yield from _waiter(launch, part.kernel, part.is_outlined)


def _buffers(host: Function) -> Iterator[Finding]:
    """The compiler knows a window buffer by the name that it is assigned to."""
    named: dict[str, Apply] = {}
    collectives = {stmt.loc for stmt in applied(host.body, Trait.COLLECTIVE)}  # One may make its own signal.
    for stmt in giving(host.body, Gives.BUFFER):
        name = stmt.results[0].name
        if not name and stmt.loc not in collectives:
            yield stmt.loc.finding(
                "syntax.window-buffer-name", f"assign what {stmt.spelling} gives to a name, in a statement of its own"
            )
        elif name and (first := named.setdefault(name, stmt)).loc != stmt.loc:
            message = f"the window buffer at line {first.loc.line} is called {name!r} too, and each needs its own name"
            yield stmt.loc.finding("syntax.window-buffer-name", message)


def _collectives_in_loops(host: Function) -> Iterator[Finding]:
    for loop in walk(host.body):
        if not (isinstance(loop, While) or (isinstance(loop, For) and loop.kind is not ForKind.Unroll)):
            continue
        buffers = {stmt.loc for stmt in giving(loop.body, Gives.BUFFER)}
        for stmt, builtin in signals(loop.body, Builtin):
            if builtin.once:
                cure = "write each call out, with a signal of its own"
                yield stmt.loc.finding(
                    "syntax.collective-in-loop", f"on the host, {stmt.spelling} cannot stand in a loop: {cure}"
                )
            elif stmt.loc in buffers:
                yield stmt.loc.finding(
                    "syntax.collective-in-loop", f"in a loop, {stmt.spelling} cannot make its own `signal`: pass one"
                )


def _waiter(launch: Launch, kernel: Function, outlined: bool) -> Iterator[Finding]:
    """The kernel of a deferred wait is never resumed, so all its work must be to register the waits."""
    body = inlined(kernel.body)
    stmts = [stmt for stmt in walk(body) if isinstance(stmt, Apply)]
    first = next(stmt for stmt in stmts if stmt.op.has(Trait.DEFERS))
    if not outlined or launch.blocks is not None or launch.predicate is not None or len(launch.parts) > 1:
        yield first.loc.finding(
            "syntax.deferred-wait", f"{first.spelling} needs a `with pl.at(level=pl.Level.CORE_GROUP)` of its own"
        )
    for loop in (each for each in walk(body) if isinstance(each, For | While)):
        is_counted = isinstance(loop, For) and all(isinstance(each, Const) for each in loop.bounds)
        if not is_counted and any(applied(loop.body, Trait.DEFERS)):
            message = f"a loop that calls {first.spelling} needs constant bounds, as the compiler counts its waits"
            yield loop.loc.finding("syntax.deferred-wait", message)
    for position, stmt in enumerate(stmts):
        reads_first = stmt.op.has(Trait.ONE_ELEMENT) and not stmt.effects.writes and position < stmts.index(first)
        if stmt.op.gives is Gives.CONTEXT:
            message = f"a task that calls {first.spelling} cannot ask for its rank: pass that in as a scalar"
            yield stmt.loc.finding("syntax.deferred-wait", message)
        if (stmt.effects.reads or stmt.effects.writes) and not (stmt.op.has(Trait.DEFERS) or reads_first):
            message = f"a task that calls {first.spelling} may only read scalars before it, and does not wait there"
            yield stmt.loc.finding(
                "syntax.deferred-wait", message, cure="Move this to a task that has it in its `deps`"
            )
            return
