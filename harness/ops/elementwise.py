"""Ops that work element by element, on tiles of one shape and on scalars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from harness.card.batch import on_elements
from harness.card.partials import or_partials
from harness.card.values import (
    Data,
    Partial,
    Poison,
    TileValue,
    batched,
    corner,
    either,
    embed,
    track,
    unbroadcast,
)
from harness.core.dtypes import DataType
from harness.ir.nodes import ARITHMETIC, Expr
from harness.ir.op import Dtypes, Trait
from harness.ir.types import ScalarType, TileType, show_shape
from harness.ops import scratch
from harness.ops.builder import Site
from harness.ops.compiler_rules import (
    ELEMENTWISE,
    only,
    promoted,
    promotes,
    provably_differ,
    scalars_in_order,
    takes_tile_and_scalar,
    takes_two_tiles,
)
from harness.ops.limits import UNSIGNED, AssembledCall, Limits, Refusal
from harness.ops.operands import Scalar, Scratch, Tile
from harness.ops.plan import Plan
from harness.ops.registry import Check, Family, dtypes
from harness.ops.written import Number, WrittenCall

op = Family("Elementwise")

Compute = Callable[..., Any]

FLOATS = dtypes("FP32 FP16")
SUMS = dtypes("FP32 FP16 INT32 INT16", a5="BF16 INT8 UINT8 UINT16 UINT32 INT64 UINT64")
PRODUCTS = dtypes("FP32 FP16 INT32 INT16", a5="BF16 UINT16 UINT32 INT64 UINT64")
QUOTIENTS = dtypes("FP32 FP16", a5="INT16 UINT16 INT32 UINT32 INT64 UINT64")
SCALAR_QUOTIENTS = dtypes("FP32 FP16 INT32 INT16", a5="UINT16 UINT32 INT64 UINT64")
BITS = dtypes("INT8 UINT8 INT16 UINT16 INT32 UINT32")
SHIFTS = dtypes("INT8 UINT8 INT16 UINT16 INT32 UINT32", a5="INT64 UINT64")
SCALAR_SHIFTS = dtypes("INT16 UINT16 INT32 UINT32", a5="INT8 UINT8 INT64 UINT64")
SPREAD = dtypes("FP32 FP16 INT32 INT16", a5="BF16 INT8 UINT8 UINT16 UINT32")
COPIED = dtypes("FP32 FP16 BF16 INT8 UINT8 INT16 UINT16 INT32 UINT32", a5="INT64 UINT64")
ONE_OPERAND = {"tile": "input"}


def elementwise(
    site: Site, compute: Compute, *operands: Tile | Scalar, dtype: DataType | None = None, spread: bool = False
) -> Plan:
    """`compute` over tiles of one dtype, and scalars, which are converted to it.

    The result is valid where the first tile of its full shape is. The card reads the other operands over that same
    region, whatever their own valid shapes say. With `spread`, an axis of 1 is repeated.
    """
    tiles: list[Any] = [operand for operand in operands if isinstance(operand.type, TileType)]
    given = site.same_dtype(*tiles)
    lead = max(tiles, key=lambda tile: tile.type.nbytes)
    shape = lead.type.shape
    for tile in tiles:
        padded = (1,) * (len(shape) - len(tile.type.shape)) + tile.type.shape
        if len(padded) != len(shape) or any(a != b and not (spread and a == 1) for a, b in zip(padded, shape)):  # noqa: B905
            site.fail(
                "syntax.shape",
                f"{lead.type} and {tile.type} differ in shape; pl.row_expand_* and pl.col_expand_* broadcast",
            )
    inputs = [each if each in tiles else site.call("ir.element", each, given) for each in operands]
    first, origin = operands.index(lead), site.origin()

    def tracked(*values: Any) -> TileValue:
        where = corner(values[first].valid)
        zero = values[first].data.dtype.type(0)
        data = compute(*(v.data if isinstance(v, Partial) else zero if isinstance(v, Poison) else v for v in values))
        undef: Any = reduce(np.maximum, [unbroadcast(v.undef) for v in values if isinstance(v, Partial)])
        for value in values:
            if isinstance(value, Poison):
                undef = np.maximum(undef, value.undef)
        return embed(data[where], undef[where], shape, origin)

    def of_data(_: object, firsts: Sequence[Any], *datas: Any) -> Any:
        return whole(None, *datas).array[(..., *corner(track(firsts[first]).valid))]

    result, run, whole = dtype or given, either(compute, tracked), on_elements(compute, len(shape))
    rounds = (
        None if compute in (np.maximum, np.minimum, np.negative, np.abs, _relu, broadcast) else arithmetic_in(result)
    )
    return Plan(site.tile(result, shape), batched(run, or_partials(whole, run, of_data)), inputs, rounds=rounds)


def arithmetic_in(dtype: DataType) -> tuple[DataType, str] | None:
    return (dtype, ARITHMETIC) if dtype.is_float() and dtype.get_bit() < 32 else None


def divide(a: Data, b: Data) -> Any:
    if np.result_type(a).kind not in "iu":
        return a / b
    return (a - np.fmod(a, b)) // b


def _rsqrt(a: Data) -> Any:
    """It takes two steps, which are done in FP32 and rounded once."""
    return (1 / np.sqrt(a.astype(np.float32 if a.dtype.itemsize < 4 else a.dtype))).astype(a.dtype)


def _relu(a: Data) -> Any:
    return np.maximum(a, a.dtype.type(0))


def _takes_integer(call: WrittenCall, rhs: Any, **_: Any) -> None:
    if isinstance(rhs, Number) and rhs.dtype and not rhs.dtype.is_int():
        call.fail("dtype.operand", f"takes an integer, not a {rhs.dtype}")


def _same_valid_shapes(call: WrittenCall, **_: Any) -> None:
    operands = call.operands[:2]
    if len(operands) < 2 or operands[0].type.shape != operands[1].type.shape:
        return
    first, second = map(call.lowered, operands)
    if first and second and provably_differ(first, second):
        call.fail(
            "syntax.valid-shape",
            f"its operands must have one valid shape, not {show_shape(first)} and {show_shape(second)}",
        )


_ARITHMETIC = scalars_in_order, promotes, *ELEMENTWISE
_OF_TWO_TILES = only("tile", takes_two_tiles)
_EXTREME = _OF_TWO_TILES, promotes, *ELEMENTWISE
_BITWISE = _OF_TWO_TILES, _takes_integer
_NO_BF16, _NO_UNSIGNED = Limits(a5="BF16"), Limits(a5=UNSIGNED)
_NO_WORDS = Limits(a2a3="INT32 UINT32", cure="Give it a tile that is filled with the scalar")


def broadcast(target: Data, source: Data) -> Data:
    return np.broadcast_to(source, np.broadcast_shapes(np.shape(source), target.shape)).copy()


def _unary(
    spellings: str,
    compute: Compute,
    allowed: Dtypes,
    temporaries: int = 0,
    checks: Sequence[Check] = ELEMENTWISE,
    **declared: Any,
) -> None:
    @op(spellings, allowed, keywords=ONE_OPERAND, in_place=True, checks=checks, **declared)
    def rule(site: Site, input: Tile) -> Plan:
        return replace(elementwise(site, compute, input), scratch=temporaries * input.type.nbytes)


_unary("*.exp", np.exp, FLOATS, says="e to the power of each element.")
_unary("*.sqrt", np.sqrt, FLOATS, says="The square root of each element.")
_unary("*.sin", np.sin, dtypes("FP32"), temporaries=3, near="cos", says="The sine of each element.")
_unary("*.cos", np.cos, dtypes("FP32"), temporaries=3, near="sin", says="The cosine of each element.")
_unary(
    "*.neg",
    np.negative,
    dtypes("FP32 FP16 INT32 INT16", a5="BF16 UINT16 UINT32"),
    says="Each element with its sign changed.",
)
_unary(
    "*.abs",
    np.abs,
    dtypes("FP32 FP16", a5="INT32 INT16 INT8"),
    limits=Limits(a5="INT8 INT16 INT32", cure="Compute in FP32"),
    says="The absolute value of each element.",
)
_unary("*.not_", np.invert, dtypes("INT16 UINT16"), says="Each integer with its bits inverted.")
_unary(
    "pl.relu tile.relu", _relu, dtypes("FP32 FP16 INT32"), checks=(), says="Each element, or 0 where it is negative."
)


# The simulator always gives the correctly rounded result, which `high_precision` only brings the card nearer to.
@op("*.log", FLOATS, keywords=ONE_OPERAND, in_place=True, checks=ELEMENTWISE)
def log(site: Site, input: Tile, high_precision: bool = False) -> Plan:
    """The natural logarithm of each element."""
    return elementwise(site, np.log, input)


@op("*.recip", FLOATS, keywords=ONE_OPERAND, checks=ELEMENTWISE)
def recip(site: Site, input: Tile, high_precision: bool = False) -> Plan:
    """1 divided by each element."""
    return elementwise(site, np.reciprocal, input)


def _check_rsqrt(call: WrittenCall, high_precision: bool = False, **_: Any) -> None:
    if high_precision and not call.tensor_level:
        call.need("precise rsqrt of tiles", "syntax.level", "`high_precision` is for tensors")


@op("*.rsqrt", FLOATS, keywords=ONE_OPERAND, checks=[*ELEMENTWISE, _check_rsqrt])
def rsqrt(site: Site, input: Tile, tmp: Scratch | bool | None = None, *, high_precision: bool = False) -> Plan:
    """1 divided by the square root of each element."""
    given = tmp if isinstance(tmp, Expr) else None  # For tensors, the second parameter is `high_precision`.
    allocates = given is None and (high_precision or tmp is True)
    if allocates and not site.tensor_level:
        site.fail("syntax.level", "`high_precision` alone is for tensors; give pl.tile.rsqrt a scratch tile")
    scratch.need_like(site, given, input)
    plan = elementwise(site, _rsqrt, input)
    return replace(plan, scratch=input.type.nbytes if allocates else 0)


def _arithmetic(site: Site, compute: Compute, on_scalars: str, lhs: Tile | Scalar, rhs: Tile | Scalar) -> Any:
    shapes = [each.type.shape for each in (lhs, rhs) if isinstance(each.type, TileType)]
    if not shapes:
        return site.call(on_scalars, lhs, rhs)
    # Only at tensor level, and only for an [M, 1] operand, does the compiler choose a broadcasting instruction.
    column = site.tensor_level and shapes[0][:-1] == shapes[-1][:-1]
    if column and shapes[0][-1] < shapes[-1][-1] and on_scalars in ("ir.minus", "ir.over"):
        site.fail(
            "syntax.shape",
            "only the second operand can be [M, 1]: the card computes `tile op column`",
            cure="Use pl.row_expand first",
        )
    row = site.tensor_level and len(shapes[0]) == 2 and shapes[0] != shapes[-1] == (1, shapes[0][1])
    if row := row and site.version.does("rows broadcast"):
        problem = f"{site.name}: only late commits of PyPTO broadcast a [1, N] operand, and others give wrong values"
        site.builder.findings.append(
            site.loc.finding("syntax.row-broadcast", problem, "warning", cure=f"Use pl.col_expand_{site.op.name}")
        )
    return elementwise(site, compute, lhs, rhs, spread=column or row)


def _operator(name: str, compute: Compute, on_scalars: str, allowed: Dtypes, **declared: Any) -> None:
    @op(f"*.{name}", allowed, in_place=True, checks=_ARITHMETIC, **declared)
    def rule(site: Site, lhs: Tile | Scalar, rhs: Tile | Scalar) -> Any:
        return _arithmetic(site, compute, on_scalars, lhs, rhs)


_operator("add", np.add, "ir.plus", SUMS, near="sub", neutral=0, says="`lhs + rhs`, element by element.")
_operator(
    "mul", np.multiply, "ir.times", PRODUCTS, near="add", limits=_NO_BF16, says="`lhs * rhs`, element by element."
)


@op("*.sub", SUMS, in_place=True, near="add", neutral=0, traits=Trait.ORDERED, checks=_ARITHMETIC, limits=_NO_BF16)
def sub(site: Site, lhs: Tile | Scalar, rhs: Tile | Scalar) -> Any:
    """`lhs - rhs`, element by element."""
    tile: Any = lhs
    scalar: Any = rhs
    if isinstance(lhs.type, TileType) and isinstance(rhs.type, ScalarType):
        return subs(site, tile, scalar)
    return _arithmetic(site, np.subtract, "ir.minus", lhs, rhs)


def _takes_no_integer_column(call: AssembledCall) -> Refusal | None:
    if call.instruction.name == "row_expand_div" and call.tile.dtype.is_int():
        return "`div` of integers by a column", "Use pl.row_expand_div"
    return None


@op(
    "*.div",
    QUOTIENTS,
    in_place=True,
    near="mul",
    neutral=1,
    traits=Trait.ORDERED,
    checks=[*_ARITHMETIC, _same_valid_shapes],
    limits=Limits(a5=UNSIGNED, dtype_rule=_takes_no_integer_column),
)
def div(site: Site, lhs: Tile | Scalar, rhs: Tile | Scalar, high_precision: bool = False) -> Any:
    """`lhs / rhs`, element by element.

    Of all the ops, only this one at tensor level promotes its operands.
    """
    if isinstance(lhs.type, TileType) and isinstance(rhs.type, ScalarType):
        return site.call("*.divs", lhs, rhs)
    if site.tensor_level and isinstance(lhs.type, TileType) and isinstance(rhs.type, TileType):
        wide = promoted(lhs.type.dtype, rhs.type.dtype)
        lhs, rhs = (each if each.type.dtype is wide else site.call("*.cast", each, wide) for each in (lhs, rhs))
    return _arithmetic(site, divide, "ir.over", lhs, rhs)


def _binary(spellings: str, compute: Compute, allowed: Dtypes, *, in_place: bool = True, **declared: Any) -> None:
    @op(spellings, allowed, in_place=in_place, **declared)
    def rule(site: Site, lhs: Tile, rhs: Tile | Scalar) -> Plan:
        return elementwise(site, compute, lhs, rhs)


def _with_scalar(spellings: str, compute: Compute, allowed: Dtypes, *, in_place: bool = True, **declared: Any) -> None:
    @op(spellings, allowed, in_place=in_place, **declared)
    def rule(site: Site, lhs: Tile, rhs: Scalar) -> Plan:
        return elementwise(site, compute, lhs, rhs)


def _xor(spellings: str, **declared: Any) -> None:
    @op(spellings, BITS, **declared)
    def rule(site: Site, lhs: Tile, rhs: Tile | Scalar, tmp: Scratch | None = None) -> Plan:
        site.scratch(tmp)
        if site.builder.arch == "a2a3":  # There it is made of `or`, `and` and `not`, which work in the scratch tile.
            scratch.need_dtype(site, tmp, lhs.type.dtype)
        plan, size = elementwise(site, np.bitwise_xor, lhs, rhs), lhs.type.dtype.get_bit() // 8
        plan.scratch = lhs.type.nbytes if site.tensor_level else 0
        return scratch.need_bytes(site, plan, tmp, lambda rows, columns: rows * columns * size)


@op("tile.subs tensor.subs", SUMS, in_place=True, near="adds", neutral=0, checks=ELEMENTWISE, limits=_NO_UNSIGNED)
def subs(site: Site, lhs: Tile, rhs: Scalar) -> Plan:
    """`sub` with a scalar."""
    if site.builder.arch == "a2a3" and lhs.type.dtype is DataType.INT32:
        # It adds the scalar, which it negates in FP32.
        return elementwise(site, lambda a, b: a + (-np.float32(b)).astype(np.int32), lhs, rhs)
    return elementwise(site, np.subtract, lhs, rhs)


_binary(
    "*.maximum",
    np.maximum,
    SUMS,
    near="minimum",
    checks=_EXTREME,
    limits=_NO_BF16,
    says="The larger of each pair of elements.",
)
_binary("*.minimum", np.minimum, SUMS, near="maximum", checks=_EXTREME, says="The smaller of each pair of elements.")
_binary("*.and_", np.bitwise_and, BITS, near="or_", checks=_BITWISE, says="`lhs & rhs`, element by element.")
_binary("*.or_", np.bitwise_or, BITS, near="and_", checks=_BITWISE, says="The bitwise or of each pair of elements.")
_binary(
    "*.shl",
    np.left_shift,
    SHIFTS,
    near="shr",
    neutral=0,
    traits=Trait.ORDERED,
    checks=_BITWISE,
    says="`lhs << rhs`, element by element.",
)
_binary(
    "*.shr",
    np.right_shift,
    SHIFTS,
    near="shl",
    neutral=0,
    traits=Trait.ORDERED,
    checks=_BITWISE,
    says="`lhs >> rhs`, element by element.",
)
_with_scalar(
    "tile.adds tensor.adds",
    np.add,
    SUMS,
    near="subs",
    neutral=0,
    checks=[promotes, *ELEMENTWISE],
    limits=_NO_UNSIGNED,
    says="`add` with a scalar.",
)
_with_scalar(
    "tile.muls tensor.muls",
    np.multiply,
    PRODUCTS,
    near="adds",
    checks=[promotes, *ELEMENTWISE],
    limits=_NO_UNSIGNED,
    says="`mul` with a scalar.",
)
_with_scalar(
    "tile.divs tensor.divs",
    divide,
    SCALAR_QUOTIENTS,
    near="muls",
    neutral=1,
    checks=[promotes, *ELEMENTWISE],
    says="`div` with a scalar.",
)
_with_scalar(
    "pl.maximums tile.maximums", np.maximum, SUMS, near="minimums", limits=_NO_UNSIGNED, says="`maximum` with a scalar."
)
_with_scalar(
    "pl.minimums tile.minimums", np.minimum, SUMS, near="maximums", limits=_NO_UNSIGNED, says="`minimum` with a scalar."
)
_with_scalar(
    "*.ands",
    np.bitwise_and,
    BITS,
    in_place=False,
    near="ors",
    checks=[_takes_integer],
    limits=_NO_WORDS,
    says="`and_` with a scalar.",
)
_with_scalar(
    "*.ors",
    np.bitwise_or,
    BITS,
    in_place=False,
    near="ands",
    checks=[_takes_integer],
    limits=_NO_WORDS,
    says="`or_` with a scalar.",
)
_with_scalar(
    "*.shls",
    np.left_shift,
    SCALAR_SHIFTS,
    near="shrs",
    neutral=0,
    checks=[_takes_integer],
    limits=Limits(takes_64_bits=True),
    says="`shl` with a scalar.",
)
_with_scalar(
    "*.shrs",
    np.right_shift,
    SCALAR_SHIFTS,
    near="shls",
    neutral=0,
    checks=[_takes_integer],
    limits=Limits(a2a3="INT8 UINT8"),
    says="`shr` with a scalar.",
)
_xor("*.xor", in_place=True, near="or_", checks=_BITWISE, says="`lhs ^ rhs`, element by element.")
_xor(
    "*.xors", near="ors", checks=[takes_tile_and_scalar, _takes_integer], limits=_NO_WORDS, says="`xor` with a scalar."
)


def _three(name: str, compute: Compute, **declared: Any) -> None:
    @op(f"pl.{name} tile.{name}", dtypes("FP32 FP16 INT32 INT16"), in_place=True, **declared)
    def rule(site: Site, lhs: Tile, rhs: Tile | Scalar, rhs2: Tile) -> Plan:
        return elementwise(site, compute, lhs, rhs, rhs2)


_three("addc", lambda a, b, c: a + b + c, near="subc", neutral=0, checks=[takes_two_tiles], says="`lhs + rhs + rhs2`.")
_three(
    "subc",
    lambda a, b, c: a - b + c,
    near="addc",
    neutral=0,
    traits=Trait.ORDERED,
    checks=[takes_two_tiles],
    says="`lhs - rhs + rhs2`.",
)
_three(
    "addsc",
    lambda a, b, c: a + b + c,
    near="subsc",
    neutral=0,
    checks=[takes_tile_and_scalar],
    says="`addc` with a scalar `rhs`.",
)
_three(
    "subsc",
    lambda a, b, c: a - b + c,
    near="addsc",
    neutral=0,
    checks=[takes_tile_and_scalar],
    says="`subc` with a scalar `rhs`.",
)


def _leaky(a: Data, slope: Data) -> Data:
    return np.where(a > 0, a, a * slope)


@op("pl.lrelu tile.lrelu", FLOATS, in_place=True)
def lrelu(site: Site, tile: Tile, slope: Scalar) -> Plan:
    """Each element, times the scalar `slope` where it is not positive."""
    return elementwise(site, _leaky, tile, slope)


@op("pl.prelu tile.prelu", FLOATS, checks=[_same_valid_shapes])
def prelu(site: Site, tile: Tile, slope: Tile, tmp: Scratch) -> Plan:
    """Each element, times that of `slope` where it is not positive."""
    if site.builder.arch == "a2a3":
        scratch.need_dtype(site, tmp, DataType.UINT8)
    row = tmp.type.shape[-1]  # The mask has a bit for each element, in rows as long as those of `tmp`, and a spare row.
    plan = elementwise(site, _leaky, tile, slope)
    return scratch.need_bytes(site, plan, tmp, lambda rows, columns: (rows + 1) * max(row, -(-columns // 8)))
