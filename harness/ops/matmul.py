"""Products on the cube unit. Floats accumulate in FP32 and INT8 in INT32."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from harness.card.products import multiply_floats, multiply_integers, multiplying
from harness.card.values import (
    Data,
    Extents,
    Partial,
    TileValue,
    batched,
    box,
    either,
    embed,
    inline,
    repeated,
    track,
    unbroadcast,
)
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import AccPhase, MemorySpace
from harness.ir.nodes import Expr
from harness.ir.op import OperandRole, Trait, Unit
from harness.ir.types import TensorType
from harness.ops.builder import Site
from harness.ops.compiler_rules import lacks, promoted, takes_no_window
from harness.ops.operands import Accumulator, Bias, Left, Overwrite, Phase, Right, Scalar, Tile, constant, literal
from harness.ops.plan import Plan
from harness.ops.registry import Family, dtypes
from harness.ops.written import Number, WrittenCall

op = Family("Products")

CUBE = dtypes("FP16 BF16 FP32 INT8", a5="FP8E4M3FN FP8E5M2")
_GEMV_ROWS = 16

_DEFINED = np.zeros((1, 1), np.int32)


def _worst(tile: Partial, where: tuple[Any, ...], depth: int, axis: int) -> Data:
    """The origins that an operand passes on, which it takes along `axis` up to `depth`."""
    if tile.is_only_padded and depth <= tile.valid[axis]:
        return _DEFINED
    undef = unbroadcast(tile.undef[where])
    worst: Data = (
        undef if undef.shape[axis] == 1 and depth else np.maximum.reduce(undef, axis, keepdims=True, initial=0)
    )
    return worst


def product(
    site: Site,
    lhs: Left,
    rhs: Right,
    addend: Tile | None = None,
    *,
    bias: bool = False,
    overwrite: Scalar | None = None,
) -> Plan:
    """`lhs @ rhs`, plus an accumulator or a row of bias unless `overwrite` holds.

    The valid region of `lhs` gives the rows and the depth, and that of `rhs` the columns.
    """
    a, b = lhs.type.shape, rhs.type.shape
    if not (lhs.type.dtype.get_bit() == rhs.type.dtype.get_bit() == 8 and lhs.type.dtype.is_float()):
        site.same_dtype(lhs, rhs)
    if len(a) < 2 or len(b) < 2 or a[-1] != b[-2]:
        site.fail("syntax.shape", f"cannot multiply {lhs.type} by {rhs.type}")
    try:
        shape = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
    except ValueError:
        site.fail("syntax.shape", f"the batches of {lhs.type} and {rhs.type} differ")
    dtype = DataType.FP32 if lhs.type.dtype.is_float() else DataType.INT32
    if addend is not None:
        if addend.type.dtype is not dtype:
            site.fail("dtype.accumulator", f"the product accumulates in {dtype}, not {addend.type.dtype}")
        if addend.type.shape[-2:] != ((1, shape[-1]) if bias else shape[-2:]):
            site.fail("syntax.shape", f"cannot add {addend.type} to a product of shape {list(shape)}")
        shape = np.broadcast_shapes(shape, addend.type.shape)
    origin, multiply = site.origin(), multiply_floats if dtype.is_float() else multiply_integers

    def plain(left: Data, right: Data, extra: Data | None, fresh: Any) -> Data:
        data = multiply(left, right)
        return data if extra is None or fresh else extra + data

    def tracked(left: Partial, right: Partial, extra: Partial | None, fresh: Any) -> TileValue:
        (rows, depth), columns = left.valid[-2:], right.valid[-1]
        across, down = (..., slice(rows), slice(depth)), (..., slice(depth), slice(columns))
        data = multiply(left.data[across], right.data[down])
        undef, other = _worst(left, across, depth, -1), _worst(right, down, depth, -2)
        undef = undef if other is _DEFINED else np.maximum(undef, other)
        if extra is None or fresh:
            return embed(data.reshape(*shape[:-2], rows, columns), undef, shape, origin)
        where = (..., slice(rows), slice(columns))
        if undef is _DEFINED and not bias and extra.is_only_padded and extra.valid == data.shape != shape:
            whole = extra.data.copy()
            whole[where] = extra.data[where] + data
            return Partial(whole, extra.valid, extra.undef, extra.padding)
        data, undef = extra.data[where] + data, np.maximum(undef, unbroadcast(extra.undef[where]))
        if bias or (extra.valid == data.shape == extra.data.shape):
            return embed(data, undef, shape, origin)
        by_rows = columns == shape[-1] and undef.shape[-1] == 1 and extra.undef.strides[-1] == 0
        whole, origins = extra.data.copy(), (extra.undef[..., :1] if by_rows else extra.undef).copy()
        whole[where], origins[where] = data, undef
        return Partial(whole, extra.valid, repeated(origins, whole.shape))

    alias = None if bias else addend
    run = batched(either(plain, tracked), multiplying(shape, a[-1], dtype.is_float(), origin))
    run = inline(run, "{multiply}({0}, {1})", multiply=multiply) if addend is None else run
    return Plan(site.tile(dtype, shape, MemorySpace.Acc), run, [lhs, rhs, addend, overwrite], alias=alias)


def _check_valid_extents(
    call: WrittenCall, lhs: Any, rhs: Any, acc: Any = None, bias: Any = None, **options: Any
) -> None:
    def covers(what: str, has: int | None, needs: int | None) -> None:
        if has is not None and needs is not None and has < needs:
            call.fail("syntax.valid-shape", f"{what} has a valid extent of {has} where the product needs {needs}")

    left, right = call.lowered(lhs), call.lowered(rhs)
    call.gives(valid=call.result.type.shape if call.tensor_level else acc and call.valid(acc))
    if not (left and right) or isinstance(lhs.type, TensorType) or len(left) != 2 or len(right) != 2:
        return
    (rows, depth), (inner, columns) = (
        left[:: -1 if options.get("a_trans") else 1],
        right[:: -1 if options.get("b_trans") else 1],
    )
    covers("the right operand", inner, depth)
    if not call.tensor_level and acc is None:
        call.gives(valid=(rows, columns))
    if not call.tensor_level and (acc or bias) and (added := call.valid(acc or bias)):
        covers("the accumulator" if acc else "the bias", added[-1], columns)
        covers("the accumulator", added[0] if acc else None, rows)


_HF32_MODES = ("round_even", "round_away")


@op("ir.hf32", unit=Unit.MEMORY)
def hf32(site: Site, tile: Tile, ties_away: bool) -> Plan:
    """FP32 rounded to ten bits of mantissa, as the cube unit reads it under a `tf32_mode`."""

    def plain(data: Data) -> Data:
        bits = data.view(np.uint32)
        half = np.uint32(0x1000) if ties_away else np.uint32(0xFFF) + (bits >> 13 & 1)
        return np.where(np.isfinite(data), ((bits + half) >> 13 << 13).view(np.float32), data)

    run = either(plain, lambda value: Partial(plain(value.data), value.valid, value.undef))
    return Plan(tile.type, run, [tile], alias=tile, uses_bits=True)


def _in_precision(site: Site, tile: Tile, tf32_mode: str | None) -> Tile:
    if tf32_mode is None:
        return tile
    site.need_a5()
    if tile.type.dtype is not DataType.FP32 or len(tile.type.shape) != 2:
        site.fail("dtype.operand", f"`tf32_mode` is for FP32 matrices, not {tile.type}")
    rounded: Tile = site.call("ir.hf32", tile, site.choice("tf32_mode", tf32_mode, _HF32_MODES) == "round_away")
    return rounded


def _oriented(site: Site, tile: Tile, transpose: bool) -> Tile:
    if transpose and not site.tensor_level:
        site.fail("syntax.level", "`a_trans` and `b_trans` are for tensors; use pl.tile.transpose_view on a tile")
    return site.call("ir.transposed", tile) if transpose else tile


def _declares_dtype(call: WrittenCall, lhs: Any, rhs: Any, out_dtype: DataType | None = None, **_: Any) -> None:
    if call.tensor_level:
        call.gives(dtype=out_dtype or promoted(call.known.of(lhs).dtype, call.known.of(rhs).dtype))


@op(
    "*.matmul",
    CUBE,
    unit=Unit.CUBE,
    checks=[
        takes_no_window,
        _declares_dtype,
        _check_valid_extents,
        lacks("tile", "out_dtype a_trans b_trans c_matrix_nz"),
        lacks("tensor", "acc_phase"),
    ],
)
def matmul(
    site: Site,
    lhs: Left,
    rhs: Right,
    out_dtype: DataType | None = None,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    *,
    tf32_mode: str | None = None,
    acc_phase: Phase | None = None,
) -> Plan:
    """`lhs @ rhs`, accumulated in FP32 or INT32."""
    lhs, rhs = (_in_precision(site, each, tf32_mode) for each in (lhs, rhs))
    plan = product(site, _oriented(site, lhs, a_trans), _oriented(site, rhs, b_trans))
    accumulator: Any = plan.type
    if site.tensor_level:
        plan.type = replace(accumulator, nominal=out_dtype or lhs.type.dtype)
    elif out_dtype not in (None, accumulator.dtype):
        site.fail(
            "dtype.accumulator", f"a tile product is {accumulator.dtype}, not {out_dtype}; narrow it with pl.cast"
        )
    return plan


def _check_accumulation(call: WrittenCall, acc: Any, init_cond: Any = None, **_: Any) -> None:
    if (declared := call.known.of(acc).dtype) is not acc.type.dtype:
        cure = f"give the first product `out_dtype=pl.{acc.type.dtype.name}`"
        call.fail(
            "dtype.accumulator", f"the accumulator is {declared} to the compiler, and must be {acc.type.dtype}; {cure}"
        )
    if isinstance(init_cond, Number) and init_cond.dtype not in (None, DataType.BOOL):
        call.fail("dtype.operand", f"`init_cond` is a condition, such as `k == 0`, not {init_cond.dtype}")


def _check_band(call: WrittenCall, acc: Any, **_: Any) -> None:
    """Acc holds blocks of 16 columns one after another, and a product writes its rows with no gaps between blocks."""
    source = call.known.flow.source(acc)
    whole = source.effects.alias if source and source.op.has(Trait.WINDOW) else None
    if not (source and whole) or whole.type.space is not MemorySpace.Acc or acc.type.shape[0] == whole.type.shape[0]:
        return
    column = constant(source.operand(OperandRole.OFFSET)[-1])
    if len(acc.type.shape) == 2 and (not isinstance(column, int) or column % 16 + acc.type.shape[1] > 16):
        problem = f"the accumulator is some rows of a {whole.type}, which a product can write only within 16 columns"
        cure = "Lay the parts side by side, so that each slice has all the rows, or give each its own accumulator"
        call.fail("syntax.accumulator-band", problem, cure=cure, recoverable=True)


@op(
    "*.matmul_acc",
    CUBE,
    unit=Unit.CUBE,
    checks=[takes_no_window, _check_accumulation, _check_valid_extents, _check_band, lacks("tensor", "acc_phase")],
)
def matmul_acc(
    site: Site,
    acc: Accumulator,
    lhs: Left,
    rhs: Right,
    a_trans: bool | Scalar = False,
    b_trans: bool = False,
    init_cond: Overwrite | None = None,
    *,
    tf32_mode: str | None = None,
    acc_phase: Phase | None = None,
) -> Plan:
    """`acc + lhs @ rhs`, or the product alone where `init_cond` holds."""
    lhs, rhs = (_in_precision(site, each, tf32_mode) for each in (lhs, rhs))
    if site.name == "pl.tile.matmul_acc" and a_trans is not False:  # Its fourth parameter is `init_cond`.
        a_trans, init_cond = False, literal(a_trans)
    if isinstance(a_trans, Expr):
        site.fail("syntax.argument", "`a_trans` must be True or False; pass a condition as `init_cond=`")
    plan = product(site, _oriented(site, lhs, a_trans), _oriented(site, rhs, b_trans), acc, overwrite=init_cond)
    return _through_window(site, plan, acc)


def _through_window(site: Site, plan: Plan, acc: Any) -> Plan:
    """Accumulating into a slice changes the tile that it is a slice of. No other op changes a tile in place."""
    flow = site.flow
    while not ((source := flow.source(acc)) and source.op.has(Trait.WINDOW)):
        earlier = next(iter(flow.merges(acc)), flow.alias(acc))
        if earlier is None:
            return plan
        acc = earlier
    if not (source.effects.alias and acc.type.space is MemorySpace.Acc):
        return plan

    def run(whole: TileValue, at: Extents, *inputs: Any) -> Any:
        result = plan.run(*inputs)
        data, undef = track(result).corner()
        target, where = track(whole), box(at, data.shape)
        if not target.data.flags.writeable or (target is not whole and undef.any()):
            raise Fault(
                "unsupported.accumulator", "accumulating into a slice of this tile is not simulated; create it in Acc"
            )
        if not target.undef.flags.writeable:
            target.undef = target.undef.copy()
        target.data[where], target.undef[where] = data, undef
        return result

    inputs = [source.effects.alias, source.operand(OperandRole.OFFSET), *plan.inputs]
    return replace(plan, run=run, inputs=inputs, changes_a_tile=True)


@op("pl.matmul_bias tile.matmul_bias", CUBE, unit=Unit.CUBE, checks=[_check_valid_extents])
def matmul_bias(site: Site, lhs: Left, rhs: Right, bias: Bias, *, tf32_mode: str | None = None) -> Plan:
    """`lhs @ rhs`, with one row added to each of its rows."""
    lhs, rhs = (_in_precision(site, each, tf32_mode) for each in (lhs, rhs))
    return product(site, lhs, rhs, bias, bias=True)


@op("pl.batch_matmul tile.batch_matmul", CUBE, unit=Unit.CUBE)
def batch_matmul(site: Site, lhs: Left, rhs: Right) -> Plan:
    """`matmul` over the leading axes."""
    return product(site, lhs, rhs)


@op("tile.batch_matmul_acc", CUBE, unit=Unit.CUBE)
def batch_matmul_acc(site: Site, acc: Accumulator, lhs: Left, rhs: Right, init_cond: Overwrite | None = None) -> Plan:
    """`matmul_acc` over the leading axes."""
    return product(site, lhs, rhs, acc, overwrite=init_cond)


def row_product(
    site: Site, lhs: Left, rhs: Right, acc_phase: Phase, addend: Tile | None = None, **options: Any
) -> Plan:
    """One row times a matrix. The result is an accumulator of 16 rows, of which the first is valid.

    `acc_phase` tells the card when a store of the result may start, and changes no value.
    """
    if isinstance(acc_phase, str):
        site.choice("acc_phase", acc_phase, ("unspecified", "partial", "final"))
    if lhs.type.shape[:-1] != (1,) or rhs.type.shape[:-1] != lhs.type.shape[1:]:
        site.fail("syntax.shape", f"multiplies [1, K] by [K, N], not {lhs.type} by {rhs.type}")
    shape, origin = (_GEMV_ROWS, lhs.type.shape[1]), site.origin()
    plan = product(site, Expr(replace(lhs.type, shape=shape)), rhs, addend, **options)

    def run(row: TileValue, *others: Any) -> Any:
        return plan.run(embed(*track(row).corner(), shape, origin), *others)

    return replace(plan, run=run, inputs=[lhs, *plan.inputs[1:]])


def _check_gemv(call: WrittenCall, lhs: Any, **_: Any) -> None:
    if lhs.type.dtype in (DataType.FP8E4M3FN, DataType.FP8E5M2):
        call.need("FP8 in gemv", "dtype.operand", f"takes no {lhs.type.dtype}; convert with pl.cast")


@op("pl.gemv tile.gemv", CUBE, unit=Unit.CUBE, checks=[_check_gemv])
def gemv(site: Site, lhs: Left, rhs: Right, acc_phase: Phase = AccPhase.Unspecified) -> Plan:
    """One row times a matrix."""
    return row_product(site, lhs, rhs, acc_phase)


@op("pl.gemv_acc tile.gemv_acc", CUBE, unit=Unit.CUBE, checks=[_check_gemv])
def gemv_acc(
    site: Site,
    acc: Accumulator,
    lhs: Left,
    rhs: Right,
    acc_phase: Phase = AccPhase.Unspecified,
    *,
    init_cond: Overwrite | None = None,
) -> Plan:
    """`gemv`, added to `acc` unless `init_cond` holds."""
    return row_product(site, lhs, rhs, acc_phase, acc, overwrite=init_cond)


@op("pl.gemv_bias tile.gemv_bias", CUBE, unit=Unit.CUBE, checks=[_check_gemv])
def gemv_bias(site: Site, lhs: Left, rhs: Right, bias: Bias, acc_phase: Phase = AccPhase.Unspecified) -> Plan:
    """`gemv`, plus a row."""
    return row_product(site, lhs, rhs, acc_phase, bias, bias=True)
