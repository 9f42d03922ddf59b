"""What the real compiler decides about an orchestrator, and the runtime then acts on: directions, tags and scopes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from harness.core.finding import Finding
from harness.ir.enums import ForKind, ParamDirection
from harness.ir.nodes import Allocate, Apply, Expr, For, Function, If, Launch, Program, Scope, Stmt, Tag, Var, While
from harness.ir.types import ScalarType, TensorType
from harness.ir.walk import bodies, definitions, kernels, launches, roots, walk
from harness.ops.builder import Builder

In, Out, InOut = ParamDirection.In, ParamDirection.Out, ParamDirection.InOut


def _accessed(function: Function) -> tuple[set[Var], set[Var]]:
    """The parameters that the function's own ops read, and those that they write."""
    params = {param.var for param in function.params}
    plans = [stmt.plan for stmt in walk(function.body) if isinstance(stmt, Apply)]
    read = {root for plan in plans for tensor in plan.reads for root in roots(tensor, params)}
    return read, {root for plan in plans for tensor in plan.writes for root in roots(tensor, params)}


def derive_directions(program: Program) -> Iterator[Finding]:
    """A parameter that is written stops being an input, in a kernel and then in the entry.

    The entry's direction says whether a tensor is copied to the card and back. The compiler changes it only for the
    first call that writes the parameter itself: it does not look through a slice or a loop.
    """
    for kernel in kernels(program):
        read, written = _accessed(kernel)
        for param in kernel.params:
            if param.direction is In and param.var in written:
                param.direction = InOut if param.var in read else Out
    read, program.written = _accessed(program.entry)
    first: dict[Expr[Any], ParamDirection] = {}
    for part in (part for launch in launches(program.entry.body) for part in launch.parts):
        for param, argument in zip(part.kernel.params, part.args, strict=True):
            if param.direction is In:
                read.update(set(roots(argument)) - program.written)
            else:
                first.setdefault(argument, param.direction)
                program.written.update(roots(argument))
    for param in program.entry.params:
        var, promoted = param.var, first.get(param.var)
        if param.direction is In and var in program.written:
            if promoted is None or (promoted is Out and var in read):
                lost = "copy it back from the card" if promoted is None else "copy it to the card, though it is read"
                message = f"{var.name!r} is declared an input and is written, so the real runtime may not {lost}"
                yield param.loc.finding("signature", f"{message}: declare it pl.Out or pl.InOut", "warning")
                promoted = InOut
            param.direction = promoted
        elif promoted is InOut:
            param.direction = InOut
        elif param.direction is Out:
            program.written.add(var)


def derive_tags(program: Program) -> None:
    """An output is held as an in-out, and so ordered, in a sequential loop or after another writer of it.

    A slice counts as a tensor of its own here, so two slices of the same bytes are not ordered for that.
    """
    in_out = {param.var for param in program.entry.params if param.direction is InOut}

    def visit(body: list[Stmt], written: set[Var], sequential: bool) -> None:
        for stmt in body:
            if isinstance(stmt, Launch):
                _tag(stmt, written, sequential)
            repeats = isinstance(stmt, While) or (isinstance(stmt, For) and stmt.kind is not ForKind.Parallel)
            inside = [set(written) for _ in bodies(stmt)]
            for inner, seen in zip(bodies(stmt), inside, strict=True):
                visit(inner, seen, sequential or repeats)
            written.update(*inside)

    visit(program.entry.body, in_out, False)


def _tag(launch: Launch, written: set[Var], sequential: bool) -> None:
    directions: dict[Expr[Any], ParamDirection] = {}
    for part in launch.parts:
        for param, argument in zip(part.kernel.params, part.args, strict=True):
            if isinstance(argument.type, TensorType) and all(argument is not each.result for each in launch.outputs):
                earlier = directions.get(argument, param.direction)
                directions[argument] = param.direction if earlier is param.direction else InOut
    for tensor, direction in directions.items():
        ordered = direction is InOut or sequential or not written.isdisjoint(roots(tensor, through_views=False))
        tag = Tag.INPUT if direction is In else Tag.INOUT if ordered else Tag.OUTPUT_EXISTING
        launch.tags.append((tensor, Tag.NO_DEP if tensor in launch.no_dep else tag))
    for tensor, direction in directions.items():
        written.update(roots(tensor, through_views=False) if direction is not In else ())
    written.update(output.result for output in launch.outputs)


def scoped(body: list[Stmt]) -> list[Stmt]:
    """Put a scope around the body, and around that of each loop and branch in it, outside manual scopes."""
    if not any(isinstance(stmt, Launch | Allocate) for stmt in walk(body)):
        return body
    _scope_inside(body)
    return [Scope(body[0].loc, False, body)]


def _scope_inside(body: list[Stmt]) -> None:
    for stmt in body:
        if isinstance(stmt, If):
            stmt.then, stmt.otherwise = scoped(stmt.then), scoped(stmt.otherwise)
        elif isinstance(stmt, For) and stmt.kind is not ForKind.Unroll:
            stmt.body = scoped(stmt.body)
        elif isinstance(stmt, For | While) or (isinstance(stmt, Scope) and not stmt.manual):
            _scope_inside(stmt.body)


def fuse_assembles(builder: Builder, entry: Function) -> None:
    """A tensor that is allocated only to be assembled into another becomes a view of that other from the start."""
    assembled: dict[Var, list[Apply]] = {}
    for stmt in walk(entry.body):
        if isinstance(stmt, Apply) and stmt.op.name == "assemble":
            for root in roots(stmt.args["source"], through_views=False):
                assembled.setdefault(root, []).append(stmt)

    def visit(body: list[Stmt], known: set[Var]) -> None:
        for stmt in list(body):
            if isinstance(stmt, Allocate) and len(assembled.get(stmt.result, ())) == 1 and stmt.fill is None:
                position = body.index(stmt)
                body[position : position + 1] = _as_view(builder, stmt, assembled[stmt.result][0], known) or [stmt]
            known.update(definitions(stmt))
            for inner in bodies(stmt):
                visit(inner, set(known))

    if assembled:
        visit(entry.body, {param.var for param in entry.params})


def _as_view(builder: Builder, allocate: Allocate, assemble: Apply, known: set[Var]) -> list[Stmt] | None:
    def early(value: Any) -> Any:
        """The value where the tensor is allocated, computed anew if it is arithmetic on what is known there."""
        if not isinstance(value, Var) or value in known:
            return value
        if isinstance(value.type, TensorType):
            same = roots(value, known, through_views=False)
            if len(same) == 1 and same[0] in known:
                return same[0]
        if value.source is None or value.source.plan.machine or not isinstance(value.type, ScalarType):
            raise KeyError(value)
        return builder.call(allocate.loc, value.source.op.spellings[0], *map(early, value.source.args.values()))

    offset = assemble.args["offset"]
    lead = len(offset) - len(allocate.shape)
    with builder.block() as body:
        try:
            target, at = early(assemble.args["target"]), [early(each) for each in offset]
        except KeyError:
            return None
        view = builder.call(assemble.loc, "pl.slice", target, [1] * lead + [*allocate.shape], at, None, [*range(lead)])
    view.source.results, allocate.result.source = (allocate.result,), view.source
    return body
