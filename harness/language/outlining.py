"""Makes a kernel of a block of an orchestrator, as the compiler does for `pl.at` and `pl.spmd`."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.core.finding import Fault
from harness.ir.enums import FunctionType, ParamDirection
from harness.ir.flow import accessed
from harness.ir.nodes import Allocate, Function, Launch, Param, Part, Stmt, Var
from harness.ir.rewrite import substituted
from harness.ir.types import TASK_ID, ArrayType, ScalarType, TensorType, TileType
from harness.ir.walk import defined_in, free_variables, uses
from harness.language import calls, refusals
from harness.language.frame import Frame, Unusable
from harness.language.syntax import called
from harness.ops.builder import name_once


def outline(frame: Frame, node: ast.stmt, name: str, attrs: dict[str, Any], read: Callable[[], Any]) -> Launch:
    """Make a kernel of what `read` reads, and its task, which the caller emits.

    A tile that is needed after the block is stored into a new tensor.
    """
    before, loc = dict(frame.names), frame.loc(node)
    outputs: list[Allocate] = []
    hoisted: list[Stmt] = []
    with frame.builder.block(in_kernel=True) as body:
        with frame.within(loop=None, yields_to=None, on_return=None, slots={}, rebound={}):
            read()
        inside, outside = defined_in(body), free_variables(body)

        def leaving(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(leaving(name, each) for each in value)
            if not isinstance(value, Var) or value not in inside:
                return value
            if isinstance(value.type, TileType):
                annotation = frame.source.signature.parameters.get(name)
                if getattr(annotation and annotation.annotation, "direction", None) is ParamDirection.Out:
                    message = f"assigning to {name!r} only rebinds the name; to write the tensor, use `{name}[:] = ...`"
                    frame.report(node, Fault("unwritten.rebound-output", message), "warning")
                outputs.append(calls.allocation(loc, calls.output_for(value.type), name))
                name_once(outputs[-1].result, name)
                refusals.published(frame, node, value)
                published = frame.call(node, "ir.publish", value, outputs[-1].result)
                frame.known.types[published] = replace(frame.known.of(published), dtype=frame.known.of(value).dtype)
                return published
            if not isinstance(value.type, TensorType):
                hoists = frame.unit.version.does("no scalar results")
                return (hoists and _hoist(frame, value, inside, hoisted)) or calls.STAYS_INSIDE
            found = frame.builder.flow.roots(value, outside, through_views=False)
            return found[0] if len(found) == 1 and found[0] in outside else Unusable("is a view made inside a kernel")

        changed = {name: value for name, value in frame.names.items() if value is not before.get(name)}
        needed = frame.live.after[node] | set(frame.loop.carried if frame.loop else ())
        frame.names.update({name: leaving(name, value) for name, value in changed.items() if name in needed})
        for stale in changed.keys() - needed:
            del frame.names[stale]
    if whole := _kept_whole(frame, node):
        attrs = {**attrs, "keeps_whole": whole}
    captured = free_variables(body)
    for array in (each for each in captured if isinstance(each.type, ArrayType)):
        problem = f"this kernel uses the orchestrator's array {array.name!r}, which cannot be passed to a kernel"
        frame.refuse(node, "syntax.array-argument", problem, cure="Read the element before the block", recoverable=True)
    params = tuple(Param(var, loc) for var in captured)
    kernel = Function(name, loc, FunctionType.InCore, params, tuple(body), calls.frozen(attrs))
    for stmt in hoisted:
        frame.emit(stmt)
    frame.builder.body += outputs
    written = accessed(kernel)[1]
    returns = any(name in changed or _is_among(frame.names.get(name), written) for name in needed)
    return Launch(loc, (Part(kernel, tuple(captured)),), Var(TASK_ID), discarded=not returns)


def _is_among(value: Any, tensors: set[Var]) -> bool:
    return isinstance(value, Var) and value in tensors


def _hoist(frame: Frame, value: Var, inside: set[Var], hoisted: list[Stmt]) -> Var | None:
    """Add to `hoisted` the statements that compute a kernel's scalar in its orchestrator. None if it cannot."""
    if value not in inside:
        return value
    source = frame.builder.flow.source(value)
    if not source or source.effects.machine or source.effects.reads or not isinstance(value.type, ScalarType):
        return None
    values: dict[Var, Any] = {var: _hoist(frame, var, inside, hoisted) for var in uses(source)}
    if not all(values.values()):
        return None
    copy = Var(value.type, value.name)
    hoisted.append(replace(substituted(source, {**values, value: copy}), in_kernel=False))
    return copy


def _kept_whole(frame: Frame, node: ast.stmt) -> str:
    """Which products of this block the real compiler will not cut into pieces: "all", those "stored", or none.

    It keeps them all if no statement follows the block, and those that are stored if a store's result is dropped.
    """
    last = frame.source.node.body[-1]
    if isinstance(last, ast.Return) and node.lineno < last.lineno <= (node.end_lineno or 0):
        return "all"
    if not (isinstance(node, ast.With) and called(node.items[0].context_expr) == "at"):
        return ""
    if node is last and not frame.inlined:
        return "all"
    drops = any(isinstance(each, ast.Expr) and called(each.value) == "assemble" for each in node.body)
    return "stored" if drops else ""


def block_name(frame: Frame, node: ast.stmt, hint: str) -> str:
    return hint or f"{frame.source.name}:{node.lineno}"
