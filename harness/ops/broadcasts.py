"""Elementwise ops that spread a row, a column or a scalar over a tile, or join two partly valid tiles."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from harness.card.values import Partial, TileValue, all_defined, corner, either, embed, settle, track
from harness.core.finding import Fault
from harness.ir.nodes import Expr
from harness.ir.op import Dtypes
from harness.ir.types import show_shape
from harness.ops import scratch
from harness.ops.builder import Site
from harness.ops.compiler_rules import loads_its_operands, provably_differ, takes_no_window
from harness.ops.elementwise import COPIED, FLOATS, SPREAD, SUMS, Compute, broadcast, divide, elementwise
from harness.ops.limits import UNSIGNED, Limits, takes_no_column
from harness.ops.operands import Scalar, Scratch, ShapeOnly, Tile
from harness.ops.plan import Plan
from harness.ops.registry import Family, dtypes
from harness.ops.written import WrittenCall

op = Family("Broadcasts")

_LINES = {"row": "row", "col": "column"}


def _check_expansion(call: WrittenCall, lhs: Any, rhs: Any, **_: Any) -> None:
    if call.tensor_level:
        call.gives(valid=call.result.type.shape, lowered=call.lowered(lhs))
    else:
        call.gives(padded=call.known.of(lhs).padded)
    if call.tensor_level and min(len(lhs.type.shape), len(rhs.type.shape)) < 2:
        call.fail("syntax.shape", f"takes operands of two or more axes, not {lhs.type} and {rhs.type}")
    if call.tensor_level and "col_" in call.name and rhs.type.shape[-2] != 1:
        call.fail(
            "syntax.shape",
            f"the second operand must be one row, [1, {lhs.type.shape[-1]}], not {rhs.type}; slice it first",
        )


_EXPANSION = loads_its_operands, takes_no_window, _check_expansion


def _limits(axis: str, on_a5: str = "") -> Limits:
    return Limits(a5=on_a5, shape_rule=takes_no_column if axis == "row" else None)


def _partial(name: str, compute: Compute, allowed: Dtypes, near: str) -> None:
    says = f"`{name}` where both operands are valid, and elsewhere the one that is."

    @op(f"*.part_{name}", allowed, says=says, keywords={"src0": "lhs", "src1": "rhs"}, in_place=True, near=near)
    def rule(site: Site, lhs: Tile, rhs: Tile) -> Plan:
        plan, origin = elementwise(site, compute, lhs, rhs), site.origin()

        def tracked(a: Partial, b: Partial) -> TileValue:
            valid = tuple(map(max, a.valid, b.valid))
            if valid not in (a.valid, b.valid):
                raise Fault(
                    "out-of-bounds.valid-shape",
                    f"neither valid shape, {list(a.valid)} or {list(b.valid)}, holds the other",
                )
            data, undef = (each.copy() for each in (a if a.valid == valid else b).corner())
            both = corner(tuple(map(min, a.valid, b.valid)))
            data[both], undef[both] = compute(a.data[both], b.data[both]), np.maximum(a.undef[both], b.undef[both])
            return embed(data, undef, a.data.shape, origin)

        plan.run = either(compute, tracked)
        return plan


def _expansion(axis: str, name: str, compute: Compute, allowed: Dtypes, near: str) -> None:
    """`row_expand*` spreads one value for each row along it, and `col_expand*` one for each column."""
    keywords, what = _expansion_keywords(axis), "exp(lhs - rhs)" if name == "expdif" else name
    says = f"`{what}` with one value of `rhs` for each {_LINES[axis]}."

    @op(
        f"*.{axis}_expand_{name}",
        allowed,
        says=says,
        keywords=keywords,
        in_place=True,
        near=f"{axis}_expand_{near}",
        checks=_EXPANSION,
        limits=_limits(axis, "" if name == "expdif" else "BF16"),
    )
    def rule(site: Site, lhs: Tile, rhs: Tile) -> Plan:
        return _expanded(site, axis, compute, lhs, rhs)


def _plain_expansion(axis: str) -> None:
    says = f"A tile like `lhs`, each {_LINES[axis]} of which is filled with one value of `rhs`."

    @op(
        f"*.{axis}_expand",
        COPIED,
        says=says,
        keywords=_expansion_keywords(axis),
        in_place=True,
        checks=_EXPANSION,
        limits=_limits(axis),
    )
    def rule(site: Site, lhs: ShapeOnly, rhs: Tile) -> Plan:
        plan = _expanded(site, axis, broadcast, lhs, rhs)
        _ignore_first(plan)
        return plan


def _expansion_keywords(axis: str) -> dict[str, str]:
    return {"tile": "lhs", "tensor": "lhs", "target": "lhs", f"{axis}_vec": "rhs"}


def _expanded(site: Site, axis: str, compute: Compute, lhs: Tile, rhs: Tile) -> Plan:
    *_, rows, columns = (1, *lhs.type.shape)
    wanted = (rows, 1) if axis == "row" else (1, columns)
    if axis == "col" and len(rhs.type.shape) == 2 and rhs.type.shape[0] > 1 and rhs.type.shape[1] == columns:
        rhs = site.call("*.slice", rhs, wanted, (0, 0))  # The card reads only the first row.
    if rhs.type.shape[-2:] != wanted or rhs.type.nbytes > lhs.type.nbytes:
        site.fail("syntax.shape", f"the second operand must be {list(wanted)}, not {rhs.type}")
    return elementwise(site, compute, lhs, rhs, spread=True)


def _same_valid_rows(call: WrittenCall, lhs: Any, rhs: Any, **_: Any) -> None:
    first, second = call.lowered(lhs), call.lowered(rhs)
    if first and second and len(first) > 1 and provably_differ(first[-2:-1], second[-2:-1]):
        call.fail(
            "syntax.valid-shape",
            f"its operands must have as many valid rows, not {show_shape(first)} and {show_shape(second)}",
        )


@op(
    "*.row_expand_add",
    SPREAD,
    keywords=_expansion_keywords("row"),
    in_place=True,
    near="row_expand_sub",
    checks=[*_EXPANSION, _same_valid_rows],
    limits=_limits("row", f"BF16 {UNSIGNED}"),
)
def row_expand_add(site: Site, lhs: Tile, rhs: Tile, tmp: Scratch | None = None) -> Plan:
    """`add` with one value of `rhs` for each row.

    At tile level `rhs` may also hold 32 bytes for each row, which are repeated along it.
    """
    site.scratch(tmp, optional=True)
    shape, block = lhs.type.shape, 256 // rhs.type.dtype.get_bit()
    if site.tensor_level or rhs.type.shape[:-1] != shape[:-1] or rhs.type.shape[-1] < block:
        plan = _expanded(site, "row", np.add, lhs, rhs)
        return scratch.need_bytes(site, plan, tmp, lambda rows, _: min(-(-rows // 8), 30) * 256)
    plan = elementwise(site, np.add, lhs, Expr(replace(rhs.type, shape=shape)))
    lanes = np.arange(shape[-1]) % block

    def run(tile: TileValue, packed: TileValue) -> Any:
        packed = track(packed)
        if packed.valid[-1] != block:
            raise Fault(
                "syntax.valid-shape",
                f"{site.name} takes 1 or {block} valid columns for each row, not {packed.valid[-1]}",
            )
        return plan.run(tile, settle(packed.data[..., lanes], shape, packed.undef[..., lanes]))

    return replace(plan, run=run, inputs=[lhs, rhs])


def _ignore_first(plan: Plan) -> None:
    """The first operand gives only its shape and valid region, so it may be undefined."""
    run = plan.run
    plan.run = lambda a, b: run(Partial(a.data, a.valid, all_defined(a.data.shape)) if isinstance(a, Partial) else a, b)


@op("*.expands", COPIED, in_place=True, limits=Limits(instead="Use pl.full"))
def expands(site: Site, target: ShapeOnly, scalar: Scalar) -> Plan:
    """A tile like `target`, filled with a scalar."""
    plan = elementwise(site, broadcast, target, scalar)
    _ignore_first(plan)
    return plan


_partial("add", np.add, SUMS, near="part_mul")
_partial("mul", np.multiply, SPREAD, near="part_add")
_partial("max", np.maximum, SUMS, near="part_min")
_partial("min", np.minimum, SUMS, near="part_max")

_expansion("col", "add", np.add, SPREAD, "sub")
for _axis in ("row", "col"):
    _plain_expansion(_axis)
    _expansion(_axis, "sub", np.subtract, SPREAD, "add")
    _expansion(_axis, "mul", np.multiply, SPREAD, "add")
    _expansion(_axis, "div", divide, dtypes("FP32 FP16", a5="BF16 INT8 UINT8 INT16 UINT16 INT32 UINT32"), "mul")
    _expansion(_axis, "max", np.maximum, SPREAD, "min")
    _expansion(_axis, "min", np.minimum, SPREAD, "max")
    _expansion(_axis, "expdif", lambda a, b: np.exp(a - b), FLOATS, "sub")
