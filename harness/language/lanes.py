"""`pl.split_aiv`: a region of a kernel that runs on each of the two vector lanes."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from harness.core.finding import Fault
from harness.ir import placement
from harness.ir.enums import MemorySpace, SplitMode
from harness.ir.nodes import Lanes, Var
from harness.ir.op import Gives, Trait
from harness.ir.types import INDEX, TensorType
from harness.ir.walk import applied, defined_in, free_variables, giving
from harness.language import calls, statements
from harness.language.frame import Frame, keyword
from harness.language.outlining import block_name, outline
from harness.language.syntax import names_in
from harness.ops.builder import name_once
from harness.passes.kernels import storing_halves


@keyword("pl.split_aiv", ast.For)
def split_aiv(frame: Frame, node: ast.For, n: int, *, mode: SplitMode) -> None:
    """Runs its body on each of the two vector lanes."""
    if n != 2:
        raise Fault("syntax.lane-region", f"pl.split_aiv: a cluster has 2 vector lanes, not {n}")
    if frame.builder.lanes is not None:
        raise Fault(
            "syntax.lane-region", "one pl.split_aiv region cannot hold another", cure="Write them one after the other"
        )
    if kind := next((source.kind for source in frame.unit.calling if source.kind in calls.KERNELS), None):
        raise Fault("syntax.lane-region", f"pl.split_aiv belongs in pl.at or pl.spmd, not in an {kind.name} function")
    if frame.builder.in_kernel:
        _region(frame, node, mode)
    else:
        name = block_name(frame, node, "")
        frame.emit(outline(frame, node, name, {}, lambda: _region(frame, node, mode)))


def _on_lane_values(value: Any, change: Callable[[Var], Any]) -> Any:
    """Apply `change` to the values that each lane has a copy of: all but tensors and the cube's tiles."""
    if type(value) in (tuple, list):
        return type(value)(_on_lane_values(each, change) for each in value)
    if not isinstance(value, Var) or isinstance(value.type, TensorType):
        return value
    return change(value) if getattr(value.type, "space", MemorySpace.Vec) is MemorySpace.Vec else value


def _region(frame: Frame, node: ast.For, mode: SplitMode) -> None:
    builder, before = frame.builder, dict(frame.names)
    index = Var(INDEX, ast.unparse(node.target))
    needed = frame.live.after[node] | set(frame.loop.carried if frame.loop else ())

    def through(op: str, var: Var) -> Var:
        result: Var = frame.call(node, op, var)
        name_once(result, var.name)
        return result

    def entering(var: Var) -> Var:
        source = builder.flow.source(var)
        may_differ = builder.flow.merges(var) or (source and source.op.gives is Gives.BOTH_LANES)
        return through("ir.lanes_own", var) if may_differ else var

    with builder.block() as stmts, frame.within(loop=None, yields_to=None, on_return=None):
        mentioned = names_in(node) & frame.live.around[node]
        frame.names.update(
            {name: _on_lane_values(before[name], entering) for name in sorted(mentioned & before.keys())}
        )
        entered = dict(frame.names)
        statements.assign(frame, node.target, index)
        builder.lanes = mode
        statements.block(frame, node.body)
        builder.lanes = None
        inside = {index, *defined_in(stmts)}
        for name, value in list(frame.names.items()):
            if name in before and value is entered[name]:
                frame.names[name] = before[name]
            elif name in needed:
                frame.names[name] = _on_lane_values(value, lambda v: through("ir.lanes_keep", v) if v in inside else v)
    body, axis = tuple(stmts), placement.split_axis(mode)
    if axis is not None and not any(applied(body, Trait.CROSSES_LANES)):
        owned = (stmt.results[0] for stmt in giving(body, Gives.OWN_LANE))
        body = storing_halves(builder, body, axis, {*free_variables(body), *owned})
        frame.emit(Lanes(frame.loc(node), index, mode, body, halved=True))
    else:
        frame.emit(Lanes(frame.loc(node), index, mode, body))
    frame.call(node, "ir.lanes_end")
