"""The constructs that make tasks and order them: `pl.at`, `pl.spmd`, `pl.submit`, clusters and scopes."""

from __future__ import annotations

import ast
from contextlib import suppress
from dataclasses import replace
from typing import Any

from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import FunctionType, Level, Role, ScopeMode, SplitMode
from harness.ir.nodes import Const, Expr, Launch, RuntimeScope, Var
from harness.ir.op import Trait
from harness.ir.types import TASK_ID, TensorType
from harness.ir.walk import applied
from harness.language import calls, expressions, miscompiles, parameters, refusals, statements
from harness.language.annotations import Split
from harness.language.frame import Abandoned, Frame, Unusable, keyword
from harness.language.outlining import block_name, outline
from harness.language.source import Source
from harness.language.syntax import names_in, nodes_in
from harness.ops.operands import Index, Tensor, describe, literal


def _in_orchestrator(frame: Frame, what: str) -> None:
    if frame.builder.in_kernel:
        raise Fault(
            "syntax.orchestrator-only",
            f"{what} belongs in an orchestrator, and this is inside a kernel",
            cure="Move it out of the kernel",
        )


def _task_ids(deps: Any) -> tuple[Expr[Any], ...]:
    if isinstance(deps, list | tuple):
        return tuple(each for dep in deps for each in _task_ids(dep))
    if deps is not None and not (isinstance(deps, Expr) and deps.type.dtype is DataType.TASK_ID):
        raise Fault("syntax.deps", f"`deps` lists task ids or arrays of them, not {describe(deps)}")
    return () if deps is None else (deps,)


def _hints(optimizations: Any) -> dict[str, Any]:
    if not isinstance(optimizations or [], list | tuple) or not all(isinstance(o, Split) for o in optimizations or ()):
        raise Fault("syntax.optimizations", "`optimizations` is a list of pl.split(...) and pl.cross_core_slot(...)")
    modes = [each.mode for each in optimizations or () if each.mode != SplitMode.NONE]
    slots = [each.slot_num for each in optimizations or () if each.slot_num is not None]
    return {**({"split": modes[0]} if modes else {}), **({"slot_num": slots[0]} if slots else {})}


def _submit_as(frame: Frame, node: ast.For | ast.With, task: Launch, early: bool = False) -> None:
    """Emit the task of a block, and give it the name after `as`. `early` is its `allow_early_resolve`."""
    target = node.items[0].optional_vars if isinstance(node, ast.With) else None
    if early and any(any(applied(part.kernel.body, Trait.DEFERS)) for part in task.parts):
        frame.refuse(
            node,
            "syntax.deferred-wait",
            "a task that defers a wait must end late, so it cannot `allow_early_resolve`",
            cure="Drop that keyword",
        )
    frame.emit(replace(task, submitted=bool(early or target or task.deps or task.predicate or task.submitted)))
    if target:
        statements.assign(frame, target, task.task_id)


def _guarded(frame: Frame, task: Launch, predicate: ast.expr | None) -> Launch:
    if predicate is None or getattr(predicate, "value", ...) is None:
        return task
    if not (isinstance(predicate, ast.Compare) and len(predicate.ops) == 1):
        raise Fault("syntax.predicate", "a `predicate` is one comparison: `tensor[indices] > 0`")
    with frame.builder.block(in_kernel=True) as guard:
        value = literal(expressions.evaluate(frame, predicate))
    return replace(task, guard=tuple(guard), predicate=value)


@keyword("pl.at", ast.With)
def at(
    frame: Frame,
    node: ast.With,
    level: Level,
    role: Role | None = None,
    *,
    optimizations: Any = None,
    deps: Any = None,
    no_dep_args: Any = None,
    dumps: Any = None,
    allow_early_resolve: bool = False,
    predicate: Any = None,
    name_hint: str = "",
    windowize: bool = False,
) -> None:
    """Makes its body one kernel, and launches that as one task."""
    _in_orchestrator(frame, "pl.at")
    if level is Level.CHIP and frame.unit.host:
        frame.unit.host.outline(frame, node, block_name(frame, node, name_hint))
        return
    if level not in (Level.CORE_GROUP, Level.AIC, Level.AIV):
        simulated = "only CORE_GROUP is, and CHIP in a host orchestrator"
        raise Fault("unsupported.level", f"pl.at(level={level.name}) is not simulated here: {simulated}")
    if level is not Level.CORE_GROUP or role is not None:
        frame.refuse(node, "syntax.level", "only `pl.at(level=pl.Level.CORE_GROUP)`, with no `role`, makes a kernel")
    waits_for, attrs = _task_ids(deps), _hints(optimizations)
    untracked, _ = _tensors("no_dep_args", no_dep_args), _tensors("dumps", dumps)
    before = dict(frame.names)
    task = outline(frame, node, block_name(frame, node, name_hint), attrs, lambda: statements.block(frame, node.body))
    miscompiles.check_last_block(frame, node, task.parts[0].kernel)
    with frame.within(names=before):
        task = _guarded(frame, task, predicate)
    _submit_as(frame, node, replace(task, deps=waits_for, no_dep=untracked), allow_early_resolve)
    for listed in getattr(_keyword(node.items[0].context_expr, "no_dep_args"), "elts", ()):
        name = ast.unparse(listed)
        if not any(name in names_in(stmt) for stmt in node.body):
            frame.refuse(
                node,
                "syntax.no-dep-args",
                f"`no_dep_args` lists {name!r}, which this block does not use",
                cure="Take it off the list",
            )


def _tensors(keyword: str, given: Any) -> tuple[Var, ...]:
    tensors = () if given is None else given
    if not isinstance(tensors, list | tuple) or not all(isinstance(getattr(t, "type", 0), TensorType) for t in tensors):
        raise Fault("syntax.tensor-list", f"`{keyword}` is a list of tensors, such as `[x]`, not {describe(given)}")
    return tuple(tensors)


def _check_profiling(frame: Frame, node: ast.Call, args: tuple[Any, ...], dumps: Any, timing_slot: int) -> None:
    if timing_slot not in range(16):
        raise Fault("syntax.timing-slot", f"the runtime has the timing slots 0 to 15, and not {timing_slot}")
    passed = [each.tensor if isinstance(each, calls.Untracked) else each for each in args]
    for tensor in _tensors("dumps", dumps):
        if not any(each is tensor for each in passed):
            frame.refuse(
                node, "syntax.dumps", f"`dumps` lists {tensor.name!r}, which is not an argument of this submit"
            )


def _keyword(call: ast.AST, name: str) -> ast.expr | None:
    return next((each.value for each in getattr(call, "keywords", ()) if each.arg == name), None)


def _check_blocks(frame: Frame, node: ast.Call | ast.For | ast.With, core_num: Expr[Any]) -> None:
    head = (
        node if isinstance(node, ast.Call) else node.iter if isinstance(node, ast.For) else node.items[0].context_expr
    )
    written = _keyword(head, "core_num") or next(iter(getattr(head, "args", ())), head)
    if isinstance(core_num, Const) and core_num.value <= 0 and refusals.is_literal(frame, written):
        frame.refuse(node, "syntax.block-count", f"the number of blocks must be positive, not {core_num.value}")


def _launches_kernels(frame: Frame, body: list[ast.stmt]) -> bool:
    for node in (each for stmt in body for each in nodes_in(stmt) if isinstance(each, ast.Call)):
        if isinstance(node.func, ast.Name) or (
            isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Name)
        ):
            with suppress(Fault, Abandoned), frame.builder.block():
                callee = expressions.evaluate(frame, node.func)
                if callee is at or getattr(callee, "kind", None) in calls.KERNELS + calls.WRAPPERS:
                    return True
    return False


@keyword("pl.spmd", ast.For, ast.With)
def spmd(
    frame: Frame,
    node: ast.For | ast.With,
    core_num: Index,
    *,
    sync_start: bool = False,
    name_hint: str = "",
    optimizations: Any = None,
    deps: Any = None,
    dumps: Any = None,
    allow_early_resolve: bool = False,
    predicate: Any = None,
) -> None:
    """Runs its body as `core_num` blocks, in no fixed order."""
    _tensors("dumps", dumps)
    _in_orchestrator(frame, "pl.spmd")
    is_named = isinstance(node, ast.With) and node.items[0].optional_vars
    if deps is not None and not (is_named or frame.unit.version.does("deps on any spmd")):
        raise Fault("syntax.deps", "pl.spmd takes `deps` only in the form `with pl.spmd(...) as task:`")
    _check_blocks(frame, node, core_num)
    waits_for, attrs, before = _task_ids(deps), _hints(optimizations), dict(frame.names)

    def read() -> None:
        if isinstance(node, ast.For):
            index = frame.call(node, "pl.get_block_idx")
            frame.known.starts[index] = 0
            statements.assign(frame, node.target, index)
        statements.block(frame, node.body)

    if isinstance(node, ast.With) and _launches_kernels(frame, node.body):
        if "split" in attrs and not any(isinstance(each, ast.With) for each in node.body):
            frame.refuse(
                node, "syntax.split-place", "pl.split belongs to the kernel that this block calls, so set it there"
            )
        task = calls.as_one_task(frame, read)[1]
    else:
        task = outline(frame, node, block_name(frame, node, name_hint), attrs, read)
    task = replace(
        task, blocks=core_num, version=frame.unit.version.name, sync_start=bool(sync_start), deps=task.deps + waits_for
    )
    with frame.within(names=before):
        task = _guarded(frame, task, predicate)
    _submit_as(frame, node, task, allow_early_resolve)


@keyword("pl.cluster", ast.With)
def cluster(frame: Frame, node: ast.With, *, name_hint: str = "") -> None:
    """Runs the kernels in its body side by side, as one task."""
    _in_orchestrator(frame, "pl.cluster")
    _submit_as(frame, node, calls.as_one_task(frame, lambda: statements.block(frame, node.body))[1])


def _submit(frame: Frame, node: ast.Call, args: tuple[Any, ...], deps: Any, predicate: Any, **blocks: Any) -> Any:
    _in_orchestrator(frame, "a submit")
    if args and getattr(args[0], "kind", None) is FunctionType.Graph:
        raise Fault("unsupported.submitted-graph", "a graph is simulated when it is called, but not in a submit")
    if not args or not isinstance(args[0], Source) or args[0].kind not in calls.KERNELS + calls.WRAPPERS:
        raise Fault("syntax.submit", "the first argument of a submit is a kernel, such as `self.kernel`")
    source, positional, named = parameters.take_constants(frame, node, args[0], list(args[1:]), {})
    result, task = calls.launch(frame, node, source, parameters.match(source, positional, named, partial=True))
    waits_for = _task_ids(deps)
    frame.emit(_guarded(frame, replace(task, deps=task.deps + waits_for, submitted=True, **blocks), predicate))
    if result == Unusable():
        raise Abandoned
    results = result if isinstance(result, tuple) else () if result is None else (result,)
    return (*results, task.task_id)


@keyword("pl.submit", ast.Call)
def submit(
    frame: Frame,
    node: ast.Call,
    *args: Any,
    deps: Any = None,
    dumps: Any = None,
    allow_early_resolve: bool = False,
    predicate: Any = None,
    timing_slot: int = 0,
) -> Any:
    """Launches a kernel, and gives its results and then its task id."""
    _check_profiling(frame, node, args, dumps, timing_slot)
    return _submit(frame, node, args, deps, predicate)


@keyword("pl.spmd_submit", ast.Call)
def spmd_submit(
    frame: Frame,
    node: ast.Call,
    *args: Any,
    core_num: Index,
    sync_start: bool = False,
    deps: Any = None,
    dumps: Any = None,
    allow_early_resolve: bool = False,
    predicate: Any = None,
    timing_slot: int = 0,
) -> Any:
    """`submit` with `core_num` blocks."""
    _check_profiling(frame, node, args, dumps, timing_slot)
    _check_blocks(frame, node, core_num)
    version = frame.unit.version.name
    return _submit(frame, node, args, deps, predicate, blocks=core_num, version=version, sync_start=bool(sync_start))


@keyword("system.task_dummy", ast.Call)
def task_dummy(frame: Frame, node: ast.Call, *, deps: Any) -> Var:
    """A task that does nothing but wait for `deps`."""
    _in_orchestrator(frame, "pl.system.task_dummy")
    frame.emit(task := Launch(frame.loc(node), (), Var(TASK_ID), deps=_task_ids(deps)))
    return task.task_id


@keyword("pl.no_dep tensor.no_dep", ast.Call)
def no_dep(frame: Frame, node: ast.Call, tensor: Tensor) -> calls.Untracked:
    """Passes a tensor without the dependencies that it would bring."""
    return calls.Untracked(tensor)


@keyword("pl.scope", ast.With)
def scope(frame: Frame, node: ast.With, mode: ScopeMode = ScopeMode.AUTO) -> bool:
    """A scope of the task runtime, whose tensors are freed after it."""
    _in_orchestrator(frame, "a scope")
    if frame.unit.manual:
        raise Fault(
            "syntax.scope", "no scope can be opened inside a manual scope", cure="Open it before or after that scope"
        )
    if mode is ScopeMode.AUTO and frame.source.options.get("auto_scope", True):
        raise Fault(
            "syntax.scope", "the compiler places automatic scopes, unless the decorator says `auto_scope=False`"
        )
    frame.unit.manual = mode is ScopeMode.MANUAL
    with frame.builder.block() as body:
        left = statements.block(frame, node.body)
    frame.emit(RuntimeScope(frame.loc(node), frame.unit.manual, tuple(body)))
    frame.unit.manual = False
    return left


@keyword("pl.manual_scope", ast.With)
def manual_scope(frame: Frame, node: ast.With) -> bool:
    """A scope in which only `deps` orders tasks."""
    return bool(scope.handler(frame, node, ScopeMode.MANUAL))
