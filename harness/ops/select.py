"""Comparisons, which give packed masks, and the selections that read them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from harness.card.values import Data, Partial, Poison, TileValue, corner, either, embed, track, widened
from harness.core.dtypes import DataType
from harness.ir.op import Trait
from harness.ir.types import TileType
from harness.ops.builder import Site
from harness.ops.compiler_rules import only, provably_differ, scalars_in_order, takes_two_tiles
from harness.ops.elementwise import elementwise
from harness.ops.limits import UNSIGNED, AssembledCall, Limits, Refusal, is_column
from harness.ops.operands import Comparison, Mask, Scalar, Scratch, Tile, constant, literal
from harness.ops.plan import Plan
from harness.ops.registry import Family, dtypes
from harness.ops.written import Number, WrittenCall

op = Family("Comparisons and selections")

COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
ROW_BYTES = 32

_MORE_ON_A5 = "BF16 INT8 UINT8 INT16 UINT16 UINT32 INT64 UINT64"
_COMPARABLE = dtypes("FP32 FP16 INT32 INT16 UINT16", a5=_MORE_ON_A5)
_SELECTABLE = dtypes("FP32 FP16 BF16 INT16 UINT16 INT32 UINT32", a5=_MORE_ON_A5)


def _mask_bytes(columns: int) -> int:
    return math.ceil(columns / 8 / ROW_BYTES) * ROW_BYTES


def _compare(site: Site, lhs: Tile | Scalar, rhs: Tile | Scalar, cmp_type: Comparison) -> Plan:
    tiles: list[Any] = [each for each in (lhs, rhs) if isinstance(each.type, TileType)]
    if not tiles:
        site.fail("syntax.operand-kind", "compares a tile; for two scalars use the operators of Python")
    mode, dtype = site.choice("cmp_type", cmp_type, COMPARISONS), tiles[0].type.dtype
    on_a2a3 = site.builder.arch == "a2a3"
    if on_a2a3 and dtype is DataType.INT32 and mode not in ("eq", "ne"):
        site.fail(
            "dtype.architecture",
            f"a2a3 tests INT32 only for equality, and would do that instead of {mode}: cast to FP32",
        )
    as_half = on_a2a3 and dtype in (DataType.INT16, DataType.UINT16)  # It compares their bits as FP16.
    if as_half and len(tiles) == 2:
        site.fail("dtype.architecture", f"a2a3 compares {dtype} only with a scalar: convert with pl.cast")

    def compute(a: Data, b: Data) -> Data:
        holds: Data = COMPARISONS[mode](*((a.view(np.float16), b.view(np.float16)) if as_half else (a, b)))
        return holds.astype(a.dtype) if site.tensor_level else holds

    plan = elementwise(site, compute, lhs, rhs)
    run, origin, (*rows, columns) = plan.run, site.origin(), tiles[0].type.shape
    shape = (*rows, _mask_bytes(columns))

    def pack(*operands: Any) -> Partial:
        holds = track(run(*operands))
        data, undef = holds.corner()
        worst = np.maximum.reduceat(undef, range(0, data.shape[-1], 8), -1) if data.shape[-1] else undef
        mask = track(embed(np.packbits(data, -1, "little"), worst, shape, origin))
        mask.bits = holds.undef  # To any op but a selection, a byte is as undefined as its worst bit.
        return mask

    if site.tensor_level:  # The compiler selects between whole tiles of ones and zeros, so all the result is valid.
        return Plan(plan.type, lambda *operands: widened(run(*operands)), plan.inputs)
    return Plan(site.tile(DataType.UINT8, shape), pack, plan.inputs)


def _compared_shapes(call: AssembledCall) -> Refusal | None:
    shape, with_scalar = call.tile.shape, call.instruction.name == "cmps"
    is_moved = call.arch == "a2a3" and with_scalar and shape[0] != 32
    if is_column(call.tile) and (shape[0] % 32 or is_moved):
        return f"comparison of one column of {shape[0]} rows", "Reshape it to one row"
    if call.arch == "a5" and not with_scalar and shape[-1] != 32:
        return "`cmp` of two tiles on a5, unless they have 32 columns", "Compare their difference with 0"
    return None


@op(
    "*.cmp",
    _COMPARABLE,
    in_place=True,
    traits=Trait.DECIDES,
    checks=[scalars_in_order, only("tile", takes_two_tiles)],
    limits=Limits(shape_rule=_compared_shapes),
)
def cmp(site: Site, lhs: Tile | Scalar, rhs: Tile | Scalar, cmp_type: Comparison = 0) -> Plan:
    """Compares element by element: 0 eq, 1 ne, 2 lt, 3 le, 4 gt, 5 ge.

    On tiles, one bit an element, the lowest first, in rows of whole 32 bytes. On tensors, ones and zeros.
    """
    return _compare(site, lhs, rhs, cmp_type)


@op(
    "pl.cmps tile.cmps",
    _COMPARABLE,
    in_place=True,
    limits=Limits(a2a3=UNSIGNED, a5=f"BF16 {UNSIGNED}", shape_rule=_compared_shapes),
)
def cmps(site: Site, lhs: Tile, rhs: Scalar, cmp_type: Comparison = 0) -> Plan:
    """`cmp` with a scalar."""
    return _compare(site, lhs, rhs, cmp_type)


def _select(site: Site, mask: Mask, chosen: Tile, other: Tile | Scalar, bit: int = 1) -> Plan:
    """`chosen` where the mask has `bit`, and the result is valid where `chosen` is.

    An element is undefined if its bit is, or the element that it takes.
    """
    plan = elementwise(site, np.maximum, chosen, other)  # For its type and its checks.
    (*rows, columns), (*mask_rows, carriers), width = chosen.type.shape, mask.type.shape, mask.type.dtype.get_bit()
    if not mask.type.dtype.is_int():
        site.fail("dtype.operand", f"the mask holds packed bits, as pl.cmp gives them, and cannot be {mask.type.dtype}")
    if len(mask_rows) != len(rows) or any(map(int.__lt__, (*mask_rows, carriers * width), (*rows, columns))):
        site.fail("syntax.shape", f"the mask, a {mask.type}, does not have a bit for each element of {chosen.type}")
    origin, everything = site.origin(), corner(chosen.type.shape)

    def unpack(packed: Data) -> Data:
        bits = np.unpackbits(np.ascontiguousarray(packed).view(np.uint8), -1, None, "little")[everything]
        return bits if bit else 1 - bits

    def tracked(packed: Partial, a: Partial, b: Any) -> TileValue:
        bits, where, doubt = unpack(packed.data), corner(a.valid), packed.undef.repeat(width, -1)
        if hasattr(packed, "bits"):
            doubt[corner(packed.bits.shape)] = packed.bits
        data = np.where(bits, a.data, b.data if isinstance(b, Partial) else a.data if isinstance(b, Poison) else b)
        undef = np.maximum(doubt[everything], np.where(bits, a.undef, getattr(b, "undef", 0)))
        return embed(data[where], undef[where], a.data.shape, origin)

    return Plan(plan.type, either(lambda packed, a, b: np.where(unpack(packed), a, b), tracked), [mask, *plan.inputs])


@op("pl.sel tile.sel", _SELECTABLE, in_place=True, traits=Trait.ORDERED)
def sel(site: Site, mask: Mask, lhs: Tile, rhs: Tile, tmp: Scratch) -> Plan:
    """`lhs` where the mask's bit is set, and `rhs` elsewhere."""
    return _select(site, mask, lhs, rhs)


@op("pl.sels tile.sels", _SELECTABLE, in_place=True)
def sels(site: Site, mask: Mask, src: Tile, tmp: Scratch, scalar: Scalar) -> Plan:
    """`src` where the mask's bit is set, and a scalar elsewhere."""
    value = constant(scalar)
    if src.type.dtype.is_unsigned_int() and isinstance(value, float) and value.is_integer():
        scalar = literal(int(value))  # The compiler passes it as a signed integer, so a negative one wraps.
    return _select(site, mask, src, scalar)


def _check_selection(call: WrittenCall, cond: Any, on_true: Any, on_false: Any) -> None:
    *rows, columns = call.result.type.shape
    if (cond.type.dtype, cond.type.shape) != (DataType.UINT8, (*rows, _mask_bytes(columns))):
        problem = f"`cond` must be the mask that pl.cmp or pl.cmps gives for {call.result.type}, not a {cond.type}"
        call.fail("syntax.operand-kind", problem)
    if any(isinstance(each, Number) and each.value is None for each in (on_true, on_false)):
        call.fail("syntax.needs-literal", "a scalar must be a constant", cure="Make a tile of a run-time value")
    first, *others = map(call.valid, call.operands[1:])
    if others and provably_differ(first, others[0]):
        call.fail("syntax.valid-shape", "`on_true` and `on_false` must have one valid shape")
    call.gives(valid=first)


@op("tile.select", _SELECTABLE, in_place=True, traits=Trait.ORDERED, checks=[_check_selection])
def select(site: Site, cond: Mask, on_true: Tile | Scalar, on_false: Tile | Scalar) -> Plan:
    """`on_true` where the mask's bit is set, and `on_false` elsewhere. One of them may be a constant."""
    first: Any = on_true
    second: Any = on_false
    if isinstance(on_true.type, TileType):
        return _select(site, cond, first, second)
    if not isinstance(on_false.type, TileType):
        site.fail("syntax.operand-kind", "one of `on_true` and `on_false` must be a tile")
    return replace(_select(site, cond, second, first, bit=0), scratch=on_false.type.nbytes)
