"""`pl.split_aiv`, and the vector work that the compiler halves between the two lanes.

Halved work is written at full width. Here each lane computes all of it and stores only its own half.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Container
from typing import Any

from harness.ir import placement
from harness.ir.enums import FunctionType, MemorySpace, SplitMode
from harness.ir.nodes import Apply, Copy, Lanes, Program, Stmt, Var
from harness.ir.types import INDEX, TensorType, TileType
from harness.ir.walk import bodies, definitions, free_variables, kernels, uses, walk
from harness.language import calls, statements, tasks
from harness.language.frame import Frame, keyword
from harness.ops.builder import Builder
from harness.ops.lanes import halved
from harness.ops.values import Fault


@keyword("pl.split_aiv", ast.For)
def split_aiv(frame: Frame, node: ast.For, n: int, *, mode: SplitMode) -> None:
    if n != 2:
        raise Fault("syntax", f"pl.split_aiv: a cluster has 2 vector lanes, not {n}")
    if frame.builder.lanes is not None:
        raise Fault("syntax", "one pl.split_aiv region cannot hold another")
    if kind := next((source.kind for source in frame.unit.calling if source.kind in calls.KERNELS), None):
        raise Fault("syntax", f"pl.split_aiv belongs in pl.at or pl.spmd, not in an {kind.name} function")
    if frame.builder.in_kernel:
        _region(frame, node, mode)
    else:
        tasks.outline(frame, node, f"{frame.source.name}:{node.lineno}", {}, lambda: _region(frame, node, mode))


def _on_lane_values(value: Any, change: Callable[[Var], Any]) -> Any:
    """Change what each lane has a copy of: everything but global memory and the cube's tiles."""
    if type(value) in (tuple, list):
        return type(value)(_on_lane_values(each, change) for each in value)
    if not isinstance(value, Var) or isinstance(value.type, TensorType):
        return value
    return change(value) if getattr(value.type, "space", MemorySpace.Vec) is MemorySpace.Vec else value


def _region(frame: Frame, node: ast.For, mode: SplitMode) -> None:
    builder, before = frame.builder, dict(frame.names)
    region = Lanes(frame.loc(node), Var(INDEX, ast.unparse(node.target)), mode, [])
    needed = frame.live.after[node] | set(frame.loop.carried if frame.loop else ())

    def through(op: str, var: Var) -> Var:
        result: Var = frame.call(node, op, var)
        result.name = var.name
        return result

    def entering(var: Var) -> Var:
        may_differ = var.merges or (var.source and var.source.op.name == "lanes_keep")
        return through("ir.lanes_own", var) if may_differ else var

    with builder.block(into=region.body), frame.within(loop=None, yields_to=None, on_return=None):
        mentioned = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} & frame.live.around[node]
        frame.names.update(
            {name: _on_lane_values(before[name], entering) for name in sorted(mentioned & before.keys())}
        )
        entered = dict(frame.names)
        statements.assign(frame, node.target, region.index)
        builder.lanes = mode
        statements.block(frame, node.body)
        builder.lanes = None
        inside = {var for stmt in walk([region]) for var in definitions(stmt)}
        for name, value in list(frame.names.items()):
            if name in before and value is entered[name]:
                frame.names[name] = before[name]
            elif name in needed:
                frame.names[name] = _on_lane_values(value, lambda v: through("ir.lanes_keep", v) if v in inside else v)
    axis = placement.split_axis(mode)
    if axis is not None and not any(placement.applied(region.body, "aiv_shard", "aic_gather")):
        region.halved = True
        owned = (stmt.results[0] for stmt in placement.applied(region.body, "lanes_own"))
        _store_halves(builder, region.body, axis, {*free_variables(region.body), *owned})
    frame.emit(region)
    frame.call(node, "ir.lanes_end")


def _store_halves(builder: Builder, body: list[Stmt], axis: int, unhalved: Container[Var] = ()) -> None:
    for stmt in list(body):
        for inner in bodies(stmt):
            _store_halves(builder, inner, axis, unhalved)
        if not (isinstance(stmt, Apply) and stmt.op.name in ("store", "assemble") and stmt.plan.writes):
            continue
        tile = next(var for var in uses(stmt) if isinstance(var.type, TileType))
        shape, offsets = tile.type.shape, list(stmt.args.get("offsets") or stmt.args["offset"])
        if tile in unhalved or len(shape) != 2 or len(offsets) < 2 or shape[axis] == 1 or stmt.args.get("shapes"):
            continue  # Both lanes store all of it.
        loc, (target,), atomic, position = stmt.loc, stmt.plan.writes, stmt.args["atomic"], body.index(stmt)
        with builder.block(in_kernel=True) as replacement:
            shift = builder.call(loc, "ir.times", builder.call(loc, "pl.get_subblock_idx"), halved(shape, axis)[axis])
            offsets[axis - 2] = builder.call(loc, "ir.plus", offsets[axis - 2], shift)
            part = builder.call(loc, "ir.lanes_half", tile, axis)
            builder.call(
                loc,
                "tensor.assemble" if part.type.tensor_level else "tile.assemble",
                target,
                part,
                offsets,
                atomic=atomic,
            )
        body[position : position + 1] = replacement


def finish(builder: Builder, program: Program) -> None:
    """What can be done only when a whole kernel has been read."""
    for kernel in kernels(program):
        if kernel.kind is FunctionType.AIV and (axis := placement.halving(kernel)) is not None:
            _store_halves(builder, kernel.body, axis)
        if kept := placement.lane_values(kernel.body):
            _guard_uses(builder, kernel.body, kept)


def _guard_uses(builder: Builder, body: list[Stmt], kept: set[Var]) -> None:
    for stmt in list(body):
        if isinstance(stmt, Lanes | Copy):
            continue
        with builder.block(in_kernel=True) as guards:
            for var in dict.fromkeys(var for var in uses(stmt) if var in kept):
                builder.call(stmt.loc, "ir.lanes_agree", var)
        body[body.index(stmt) : body.index(stmt)] = guards
        for inner in bodies(stmt):
            _guard_uses(builder, inner, kept)
