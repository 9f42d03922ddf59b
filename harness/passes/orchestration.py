"""Passes for what the real compiler decides about an orchestrator, and the runtime then acts on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from harness.core.finding import Finding
from harness.ir.enums import ForKind, FunctionType, ParamDirection
from harness.ir.flow import Flow, accessed, flow_of
from harness.ir.nodes import (
    Allocate,
    Apply,
    Body,
    Const,
    Dispatch,
    Expr,
    For,
    Function,
    If,
    Launch,
    Loc,
    Program,
    RuntimeScope,
    Stmt,
    Tag,
    Var,
    While,
)
from harness.ir.op import Gives, OperandRole, Trait
from harness.ir.rewrite import inlined, map_functions, rewritten, with_body
from harness.ir.types import ScalarType, TensorType
from harness.ir.walk import applied, bodies, definitions, launched_parts, launches, walk
from harness.ops.builder import Builder
from harness.ops.operands import literal

In, Out, InOut = ParamDirection.In, ParamDirection.Out, ParamDirection.InOut

_NEEDS_DEVICE = "a dispatch that passes a window needs `device=`: a constant, or the index of a loop over ranks"
_NEEDS_PLAIN_LOOP = (
    "the compiler takes a window's ranks from the loop whose index is `device`, so that loop must run up to "
    "`pld.world_size()`, or between constants in steps of 1. To leave ranks out, put an `if` inside it"
)


def _with_entry_body(program: Program, body: Body) -> Program:
    return replace(program, entry=with_body(program.entry, body))


def _only_added_to(kernel: Function) -> set[Var]:
    """The tensors that a kernel reads by atomic adds, and in no other way."""
    flow = Flow(body := inlined(kernel.body))
    added, loaded = set[Var](), set[Var]()
    for stmt in walk(body):
        if isinstance(stmt, Apply):
            for tensor in stmt.effects.reads:
                (added if stmt.op.has(Trait.STORES) else loaded).update(flow.roots(tensor))
    return added - loaded


def _kernel_directions(kernel: Function, outlined: set[Function], unseen_reads: set[Var]) -> Function:
    """The compiler takes an atomic add as a read in a block that it outlines, but not in a function of the user's."""
    if kernel.kind in (FunctionType.Orchestration, FunctionType.Inline):
        return kernel
    read, written = accessed(kernel)
    if read & written and kernel not in outlined:
        unseen_reads.update(_only_added_to(kernel))
        read -= unseen_reads
    params = tuple(
        replace(param, direction=InOut if param.var in read else Out)
        if param.direction is In and param.var in written
        else param
        for param in kernel.params
    )
    return kernel if params == kernel.params else replace(kernel, params=params)


def derive_directions(program: Program, findings: list[Finding]) -> Program:
    """A parameter that is written stops being an input, in a kernel and then in the entry.

    The entry's direction says whether a tensor is copied to the card and back. The compiler changes it only for the
    first call that writes the parameter itself: it does not look through a slice or a loop, nor at a submit.
    """
    outlined = {part.kernel for part in launched_parts(program.entry.body) if part.is_outlined}
    unseen_reads: set[Var] = set()
    program = map_functions(program, lambda kernel: _kernel_directions(kernel, outlined, unseen_reads))
    entry = program.entry
    flow, (read, written) = flow_of(entry), accessed(entry)
    first: dict[Expr[Any], ParamDirection | None] = {}
    added_first = set()
    for task, part in ((launch, part) for launch in launches(entry.body) for part in launch.parts):
        for param, argument in zip(part.kernel.params, part.args, strict=True):
            if param.direction is In:
                read.update(set(flow.roots(argument)) - written)
            else:
                if param.var in unseen_reads and argument not in first:
                    added_first.add(argument)
                first.setdefault(argument, None if task.submitted else param.direction)
                written.update(flow.roots(argument))
    params = []
    for param in entry.params:
        var, direction, promoted = param.var, param.direction, first.get(param.var)
        if var in written and var.type.distributed:  # A window is never copied.
            direction = InOut
        elif direction is In and var in written:
            message, cure = f"{var.name!r} is declared an input and is written", "Declare it pl.Out or pl.InOut"
            if promoted is None:  # That does no harm unless the caller looks at it, which the verdict knows.
                message += ", so the real runtime does not copy it back from the card"
                findings.append(param.loc.finding("signature.written-input", message, "warning", cure=cure))
                param, promoted = replace(param, is_lost=not program.on_host), InOut
            elif promoted is Out and var in read:
                message += ", so the real runtime does not copy it to the card, though it is read"
                cure = "Declare it pl.InOut"
                findings.append(param.loc.finding("signature.written-input", message, cure=cure, recoverable=True))
                promoted = InOut
            elif promoted is Out and var in added_first:
                message = f"a kernel adds to {var.name!r} atomically, which the compiler takes as only writing it"
                cure = "So it is not copied to the card: declare it pl.InOut"
                findings.append(param.loc.finding("signature.atomic-input", message, "warning", cure=cure))
            direction = promoted
        elif promoted is InOut:
            direction = InOut
        elif direction is Out:
            written.add(var)
        params.append(replace(param, direction=direction, declared=param.direction))
    written &= {param.var for param in params}
    return replace(program, entry=replace(entry, params=tuple(params)), written=frozenset(written))


def derive_tags(program: Program) -> Program:
    """An output is held as an in-out, and so ordered, in a sequential loop or after another writer of it.

    A slice counts as a tensor of its own here, so two slices of the same bytes are not ordered for that.
    """
    entry, flow = program.entry, flow_of(program.entry)
    tagged: dict[Stmt, Stmt] = {}

    def visit(body: Body, written: set[Var], sequential: bool) -> None:
        for stmt in body:
            if isinstance(stmt, Launch):
                tagged[stmt] = _tagged(stmt, flow, written, sequential)
            repeats = isinstance(stmt, While) or (isinstance(stmt, For) and stmt.kind is not ForKind.Parallel)
            inside = [(inner, set(written)) for inner in bodies(stmt) if inner]
            for inner, seen in inside:
                visit(inner, seen, sequential or repeats)
            written.update(*(seen for _, seen in inside))

    visit(entry.body, {param.var for param in entry.params if param.direction is InOut}, False)
    return _with_entry_body(program, rewritten(entry.body, lambda stmt: [tagged.get(stmt, stmt)]))


def _tagged(launch: Launch, flow: Flow, written: set[Var], sequential: bool) -> Launch:
    """The launch with a tag for each tensor. What it writes is added to `written`."""
    directions: dict[Expr[Any], ParamDirection] = {}
    for part in launch.parts:
        for param, argument in zip(part.kernel.params, part.args, strict=True):
            if isinstance(argument.type, TensorType) and all(argument is not each.result for each in launch.outputs):
                earlier = directions.get(argument, param.direction)
                directions[argument] = param.direction if earlier is param.direction else InOut
    tags = []
    for tensor, direction in directions.items():
        ordered = direction is InOut or sequential or not written.isdisjoint(flow.roots(tensor, through_views=False))
        tag = Tag.INPUT if direction is In else Tag.INOUT if ordered else Tag.OUTPUT_EXISTING
        tags.append((tensor, Tag.NO_DEP if tensor in launch.no_dep else tag))
    for tensor, direction in directions.items():
        written.update(flow.roots(tensor, through_views=False) if direction is not In else ())
    written.update(output.result for output in launch.outputs)
    return replace(launch, tags=tuple(tags))


def add_scopes(program: Program) -> Program:
    """Put a scope around the entry's body, and around that of each loop and branch in it, outside manual scopes."""
    return _with_entry_body(program, _scoped(program.entry.body))


def _scoped(body: Body) -> Body:
    if not any(isinstance(stmt, Launch | Allocate) for stmt in walk(body)):
        return body
    return (RuntimeScope(body[0].loc, False, tuple(map(_scoped_inside, body))),)


def _scoped_inside(stmt: Stmt) -> Stmt:
    if isinstance(stmt, If):
        return replace(stmt, then=_scoped(stmt.then), otherwise=_scoped(stmt.otherwise))
    if isinstance(stmt, For) and stmt.kind is not ForKind.Unroll:
        return replace(stmt, body=_scoped(stmt.body))
    if isinstance(stmt, For | While) or (isinstance(stmt, RuntimeScope) and not stmt.manual):
        return replace(stmt, body=tuple(map(_scoped_inside, stmt.body)))
    return stmt


def fuse_assembles(program: Program, builder: Builder) -> Program:
    """A tensor that is allocated only to be assembled into another becomes a view of that other from the start."""
    entry = program.entry
    assembled: dict[Var, list[Apply]] = {}
    for stmt in applied(entry.body, Trait.STORES):
        for root in builder.flow.roots(stmt.operand(OperandRole.STORED), through_views=False):
            assembled.setdefault(root, []).append(stmt)
    views: dict[Stmt, Sequence[Stmt]] = {}

    def visit(body: Body, known: set[Var]) -> None:
        for stmt in body:
            if isinstance(stmt, Allocate) and len(assembled.get(stmt.result, ())) == 1:
                views[stmt] = _as_view(builder, stmt, assembled[stmt.result][0], known) or [stmt]
            known.update(definitions(stmt))
            for inner in filter(None, bodies(stmt)):
                visit(inner, set(known))

    if assembled:
        visit(entry.body, {param.var for param in entry.params})
    return _with_entry_body(program, rewritten(entry.body, lambda stmt: views.get(stmt, [stmt])))


def _as_view(builder: Builder, allocate: Allocate, assemble: Apply, known: set[Var]) -> list[Stmt] | None:
    def early(value: Any) -> Any:
        """`value` as it can be had at the allocation, where arithmetic is computed anew. Else a KeyError."""
        if not isinstance(value, Var) or value in known:
            return value
        if isinstance(value.type, TensorType):
            same = builder.flow.roots(value, known, through_views=False)
            if len(same) == 1 and same[0] in known:
                return same[0]
        source = builder.flow.source(value)
        if source is None or source.effects.machine or not isinstance(value.type, ScalarType):
            raise KeyError(value)
        return builder.call(Loc(*allocate.loc), source.op.spellings[0], *map(early, source.arguments))

    offset = assemble.operand(OperandRole.OFFSET)
    lead = len(offset) - len(allocate.shape)
    with builder.block() as body:
        try:
            target, at = early(assemble.operand(OperandRole.TARGET)), [early(each) for each in offset]
        except KeyError:
            return None
        builder.call(assemble.loc, "pl.slice", target, [1] * lead + [*allocate.shape], at, None, [*range(lead)])
    *arithmetic, view = body
    assert isinstance(view, Apply)
    if allocate.fill is not None:
        why = f"the compiler makes this tensor a view of the one that line {assemble.loc.line} assembles it into"
        message = f"`init_value` has no effect, as {why}. Have a kernel write every element"
        builder.findings.append(allocate.loc.finding("uninitialized.init-value-lost", message, "warning"))
    return [*arithmetic, replace(view, results=(allocate.result,))]


def finish_host(program: Program, builder: Builder) -> Program:
    """Derive a host orchestrator's directions, and the ranks of its windows.

    The host's tensors are not copied anywhere, so what a dispatch leaves alone keeps its contents.
    """
    flow, entry, written = builder.flow, program.entry, set[Var]()
    for stmt in walk(entry.body):
        if isinstance(stmt, Dispatch):
            pairs = zip(stmt.program.entry.params, stmt.args, strict=True)
            tensors = [argument for param, argument in pairs if param.var in stmt.program.written]
        else:
            tensors = list(stmt.effects.writes) if isinstance(stmt, Apply) else []
        written.update(root for tensor in tensors for root in flow.roots(tensor))
    written.update(param.var for param in entry.params if param.direction is not ParamDirection.In)
    params = tuple(
        replace(
            each, direction=ParamDirection.InOut if each.var in written else each.direction, declared=each.direction
        )
        for each in entry.params
    )
    entry = replace(with_body(entry, _with_groups(entry.body, builder)), params=params)
    return replace(program, entry=entry, written=frozenset(written & {each.var for each in params}))


def _with_groups(body: Body, builder: Builder) -> Body:
    """A window's group of ranks is the whole range of the loop whose index is the `device`."""
    loops: dict[Any, Any] = {stmt.index: stmt.bounds for stmt in walk(body) if isinstance(stmt, For)}

    def change(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Dispatch):
            return [stmt]
        has_window = any(isinstance(each.type, TensorType) and each.type.distributed for each in stmt.args)
        bounds = loops.get(stmt.device)
        if not has_window or isinstance(stmt.device, Const):
            return [replace(stmt, group=bounds)]
        if bounds and _is_world_size(builder.flow, bounds[1]):  # Wherever the loop starts, and whatever its step.
            return [replace(stmt, group=(literal(0), bounds[1], literal(1)))]
        if not bounds:
            builder.findings.append(stmt.loc.finding("syntax.device", _NEEDS_DEVICE))
        elif not all(isinstance(each, Const) for each in bounds) or bounds[2].value != 1:
            builder.findings.append(stmt.loc.finding("syntax.device", _NEEDS_PLAIN_LOOP))
        return [replace(stmt, group=bounds)]

    return rewritten(body, change)


def _is_world_size(flow: Flow, value: Expr[Any]) -> bool:
    source = flow.source(value)
    return bool(source and source.op.gives is Gives.WORLD_SIZE)
