"""Reductions along rows, which give [M, 1], and down columns, which give [1, N]. They see only the valid region."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from harness.card.batch import on_elements
from harness.card.partials import or_partials
from harness.card.values import (
    NUMPY,
    Data,
    Partial,
    TileValue,
    batched,
    corner,
    either,
    embed,
    inline,
    settle,
    track,
    unbroadcast,
)
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import TileLayout
from harness.ir.op import Dtypes, Trait
from harness.ir.types import show_shape
from harness.ops import scratch
from harness.ops.builder import Site
from harness.ops.cast import conversion
from harness.ops.compiler_rules import loads_its_operands, takes_no_window
from harness.ops.elementwise import arithmetic_in
from harness.ops.limits import WIDE, Limits, takes_no_column
from harness.ops.operands import Scratch, Tile
from harness.ops.plan import Plan
from harness.ops.registry import Family, dtypes
from harness.ops.written import Valid, WrittenCall

op = Family("Reductions")

Reduce = Callable[[Data, int], Data]
Meaning = Callable[
    [Site, DataType, bool], Reduce
]  # For a call, its operand's dtype, and whether it has a scratch tile.

_RESULTS = {
    "sum": "sum",
    "prod": "product",
    "max": "largest element",
    "min": "smallest element",
    "argmax": "place of the largest element",
    "argmin": "place of the smallest element",
}
_SCRATCH_COLUMNS = 128  # The least that the compiler gives a row reduction.
_WIDE_FLOATS, _FROM_THE_START = (NUMPY[DataType.FP32], NUMPY[DataType.FP64]), np.zeros(1, np.intp)


# The order in which a card sums or multiplies FP16 and BF16 values, which it rounds at every step. Each fold takes the
# first axis of an array, with `np.add` or `np.multiply`. The orders are those of TColSum, TColReduceOps, TRowSum,
# TRowReduce and TRowProd. In FP32 the order changes only the last bits, so the simulator leaves it to NumPy.
Fold = Callable[[np.ufunc, Data], Data]

_REGISTER = 128  # How many such values one vector instruction takes.
_BLOCK = 16  # How many make up 32 bytes.


def _in_order(combine: np.ufunc, rows: Data) -> Data:
    result: Data = reduce(combine, rows)
    return result


def _two_at_a_time(combine: np.ufunc, rows: Data) -> Data:
    """The first row, then each further pair of rows, which is combined first."""
    rest = rows[1:]
    return _in_order(combine, np.concatenate([rows[:1], _pairs(combine, rest), rest[len(rest) // 2 * 2 :]]))


def _pairs(combine: np.ufunc, rows: Data) -> Data:
    paired: Data = combine(rows[:-1:2], rows[1::2])
    return paired


def _halved(combine: np.ufunc, rows: Data, odd_one_joins: int) -> Data:
    """Neighbours in pairs. A row that is left over joins the pair at `odd_one_joins`."""
    paired = _pairs(combine, rows)
    if len(rows) % 2:
        paired[odd_one_joins] = combine(paired[odd_one_joins], rows[-1])
    return paired


def _tree(odd_one_joins: int) -> Fold:
    def fold(combine: np.ufunc, rows: Data) -> Data:
        while len(rows) > 1:
            rows = _halved(combine, rows, odd_one_joins)
        result: Data = rows[0]
        return result

    return fold


def _in_groups(combine: np.ufunc, values: Data, size: int) -> Data:
    """Splits the first axis into [groups, size]. The last group is filled with values that change nothing."""
    filler = np.full((-len(values) % size, *values.shape[1:]), combine.identity, values.dtype)
    return np.concatenate([values, filler]).reshape(-1, size, *values.shape[1:])


def _at_once(combine: np.ufunc, values: Data) -> Data:
    """In FP32, rounded once. The instruction set does not say how one instruction adds up a register."""
    result: Data = combine.reduce(values.astype(np.float32), 0).astype(values.dtype)
    return result


def _row_sum_on_a2a3(combine: np.ufunc, values: Data) -> Data:
    """The whole registers are added as a tree, and the last part of one joins their first pair."""
    registers, whole = _in_groups(combine, values, _REGISTER), len(values) // _REGISTER
    sums = _halved(combine, registers[:whole], 0) if whole > 1 else registers[:1]
    if 0 < whole < len(registers):
        sums[0] = combine(sums[0], registers[-1])
    return _at_once(combine, _tree(-1)(combine, sums))


def _row_sum_on_a5(combine: np.ufunc, values: Data) -> Data:
    return reduce(combine, [_at_once(combine, register) for register in _in_groups(combine, values, _REGISTER)])


def _row_product_on_a2a3(combine: np.ufunc, values: Data) -> Data:
    return _at_once(combine, _in_order(combine, _in_groups(combine, values, _BLOCK)))


def _row_product_on_a5(combine: np.ufunc, values: Data) -> Data:
    lanes = _in_order(combine, _in_groups(combine, values, _REGISTER))
    while len(lanes) > 1:
        lanes = combine(*np.split(lanes, 2))
    result: Data = lanes[0]
    return result


DOWN_COLUMNS: dict[str, Fold] = {"a2a3": _in_order, "a5": _two_at_a_time}
DOWN_COLUMNS_WITH_SCRATCH: dict[str, Fold] = {"a2a3": _tree(0), "a5": _tree(-1)}
ROW_SUM: dict[str, Fold] = {"a2a3": _row_sum_on_a2a3, "a5": _row_sum_on_a5}
ROW_PRODUCT: dict[str, Fold] = {"a2a3": _row_product_on_a2a3, "a5": _row_product_on_a5}


def _by(
    ufunc: np.ufunc, order: Mapping[str, Fold] | None = None, with_scratch: Mapping[str, Fold] | None = None
) -> Meaning:
    """`order` is how each architecture goes through FP16 and BF16 values, where that changes the result."""

    def meaning(site: Site, dtype: DataType, has_scratch: bool) -> Reduce:
        folds = with_scratch if has_scratch and with_scratch else order

        def reduce(data: Data, axis: int) -> Data:
            if axis == -1 and data.dtype in _WIDE_FLOATS:
                along_rows: Data = ufunc.reduceat(data, _FROM_THE_START, -1)  # It sets up more quickly than `reduce`.
                return along_rows
            if data.itemsize >= 4 or data.dtype.kind in "iu":
                reduced: Data = ufunc.reduce(data, axis, data.dtype, keepdims=True)
                return reduced
            if folds is None or not data.size:
                return reduce(data.astype(np.float32), axis).astype(data.dtype)
            return np.expand_dims(folds[site.builder.arch](ufunc, np.moveaxis(data, axis, 0)), axis)

        return reduce

    return meaning


def _place_of(find: Callable[..., Data]) -> Meaning:
    """Of equal values, the first."""

    def meaning(site: Site, dtype: DataType, has_scratch: bool) -> Reduce:
        def reduce(data: Data, axis: int) -> Data:
            if axis == -1 or site.builder.arch != "a2a3":
                places: Data = find(data, axis, keepdims=True).astype(np.int32)
                return places
            # Down columns, a2a3 compares the bits of integers as floats. A 16-bit tile's result leaves through FP16.
            floats = data.view(f"f{data.itemsize}") if dtype.is_int() else data
            places = find(floats, axis, keepdims=True)
            if dtype.get_bit() == 16:
                places = conversion(DataType.INT32, DataType.FP16, "round")(places.astype(np.int32))
            return places.astype(np.int32)

        return reduce

    return meaning


def _need_scratch_for_places(site: Site, plan: Plan, input: Tile, tmp: Scratch | None) -> Plan:
    """A counter and the best value so far, for up to 256 bytes of columns. For a 16-bit dtype, the result too."""
    size = input.type.dtype.get_bit() // 8
    parts = 3 if size == 2 else 2
    return scratch.need_bytes(site, plan, tmp, lambda _, columns: parts * min(256, -(-columns * size // 32) * 32))


def _need_scratch_for_pairs(site: Site, plan: Plan, input: Tile, tmp: Scratch | None) -> Plan:
    """A row of scratch for each pair of rows. Both architectures use it, and both step by its own width."""
    if tmp is None:
        return plan
    size, width = input.type.dtype.get_bit() // 8, tmp.type.shape[-1]
    plan = scratch.need_bytes(site, plan, tmp, lambda rows, _: rows // 2 * width * size, on_a5_too=True)
    run = plan.run

    def checked(tile: TileValue) -> Any:
        columns = (tile.valid if isinstance(tile, Partial) else tile.shape)[-1]
        if columns > width:
            raise Fault(
                "capacity.scratch", f"{site.name} needs scratch that is {columns} columns wide, not a {tmp.type}"
            )
        return run(tile)

    return replace(plan, run=checked) if input.type.shape[-1] > width else plan


def _as_first_column(site: Site, plan: Plan, input: Tile) -> Plan:
    """The results in rows of 32 bytes, which zeros fill."""
    if site.tensor_level:
        site.fail("syntax.argument", "only a reduction of a tile takes `out_layout`")
    width, reduce = 256 // input.type.dtype.get_bit(), plan.run
    zeros = [(0, 0)] * (len(input.type.shape) - 1) + [(0, width - 1)]

    def run(value: TileValue) -> TileValue:
        column = track(reduce(value))
        return settle(np.pad(column.data, zeros), (*column.valid[:-1], width), np.pad(column.undef, zeros))

    return replace(plan, type=site.tile(input.type.dtype, (*input.type.shape[:-1], width)), run=run)


def _reduces_valid_shape(call: WrittenCall, input: Any, out_layout: Any = None, **_: Any) -> None:
    def reduced(valid: Valid | None) -> Valid | None:
        if out_layout is TileLayout.row_major:
            return valid and (*valid[:-1], call.result.type.shape[-1])
        return valid and tuple(1 if n == 1 else v for v, n in zip(valid, call.result.type.shape, strict=True))

    if (valid := call.valid(input)) and 0 in valid:
        call.fail("syntax.valid-shape", f"has nothing to reduce, as the valid shape is {show_shape(valid)}")
    call.gives(valid=reduced(valid), lowered=reduced(call.lowered(input)) if call.tensor_level else ())


def _takes_rows_in_order(call: WrittenCall, input: Any, **_: Any) -> None:
    if call.known.flow.has_product_layout(input):
        call.fail(
            "syntax.layout",
            "the compiler refuses it on what is computed from a product, which has that product's layout",
            cure="Write `pl.neg(pl.row_max(pl.neg(x)))`",
            recoverable=True,
        )


def _reduction(name: str, meaning: Meaning, allowed: Dtypes, near: str, refused_on_a5: str = "") -> None:
    axis = -1 if name.startswith("row") else -2
    gives_index = "arg" in name

    trait, in_place = Trait.REDUCES_ROWS if axis == -1 else Trait.REDUCES_COLUMNS, axis == -2 and not gives_index
    says = f"The {_RESULTS[name[4:]]} of each {'row' if axis == -1 else 'column'}."

    def planned(site: Site, input: Tile, tmp_tile: Scratch | None, is_binary: bool) -> Plan:
        site.scratch(tmp_tile, optional=axis == -2 and not gives_index)
        if axis == -1:
            scratch.need_like(site, tmp_tile, input, or_larger=not gives_index)
        elif tmp_tile is not None and not gives_index and name != "col_sum":
            site.fail("syntax.scratch", "takes no scratch tile")
        scratch.need_dtype(site, tmp_tile, input.type.dtype)
        if axis == -2 and math.prod(input.type.shape[:-2]) > 1:
            site.fail("syntax.shape", f"reduces the columns of one matrix, and {input.type} has several")
        if len(input.type.shape) < -axis:
            site.fail("syntax.shape", f"{input.type} has no columns to reduce")
        shape = list(input.type.shape)
        shape[axis] = 1
        dtype = DataType.INT32 if gives_index else input.type.dtype
        reduce, origin = meaning(site, input.type.dtype, tmp_tile is not None or is_binary), site.origin()
        nothing = site.origin(f"{site.name} has nothing to reduce, as the valid region is empty")

        def tracked(tile: Partial) -> TileValue:
            data, undef = tile.corner()
            if tile.valid[axis] == 0:
                return embed(np.zeros_like(data.sum(axis, keepdims=True), NUMPY[dtype]), nothing, tuple(shape), origin)
            return embed(reduce(data, axis), unbroadcast(undef).max(axis, keepdims=True), tuple(shape), origin)

        def of_data(_: object, firsts: Sequence[Partial], tiles: Any) -> Data:
            corners = tiles.array[(..., *corner(firsts[0].valid))]
            return reduce(corners, axis) if corners.size else np.zeros((len(corners), *shape), NUMPY[dtype])

        rounds = arithmetic_in(dtype) if name.endswith(("sum", "prod")) else None
        run = inline(either(lambda data: reduce(data, axis), tracked), f"{{reduce}}({{0}}, {axis})", reduce=reduce)
        run = batched(run, or_partials(on_elements(run.plain, len(shape)), run, of_data)) if axis == -1 else run
        plan = Plan(site.tile(dtype, shape), run, [input], rounds=rounds)
        plan.stepwise = rounds is not None
        columns = input.type.shape[-1]
        if site.tensor_level and (axis == -1 or gives_index):
            plan.scratch = input.type.nbytes // columns * (columns if gives_index else max(columns, _SCRATCH_COLUMNS))
        if is_binary and tmp_tile is None:
            plan.scratch = input.type.nbytes // 2
        if axis == -2:
            return (_need_scratch_for_places if gives_index else _need_scratch_for_pairs)(site, plan, input, tmp_tile)
        return plan

    def rule(site: Site, input: Tile, tmp_tile: Scratch | None = None) -> Plan:
        return planned(site, input, tmp_tile, False)

    def of_rows(
        site: Site, input: Tile, tmp_tile: Scratch | None = None, *, out_layout: TileLayout | None = None
    ) -> Plan:
        plan = planned(site, input, tmp_tile, False)
        return _as_first_column(site, plan, input) if out_layout is TileLayout.row_major else plan

    def col_sum(site: Site, input: Tile, tmp_tile: Scratch | None = None, *, is_binary: bool = False) -> Plan:
        return planned(site, input, tmp_tile, is_binary)

    checks = [loads_its_operands, takes_no_window, _reduces_valid_shape]
    checks += [_takes_rows_in_order] if name == "row_min" else []
    declared: dict[str, Any] = {"says": says, "traits": trait, "in_place": in_place, "near": near, "checks": checks}
    limits = Limits(a5=refused_on_a5, shape_rule=takes_no_column if axis == -1 else None)
    chosen = col_sum if name == "col_sum" else of_rows if axis == -1 and not gives_index else rule
    op(f"*.{name}", allowed, keywords={"tile": "input"}, limits=limits, **declared)(chosen)


_ROWS = "FP32 FP16 INT32 INT16"
_EXTREMES = "INT8 UINT8 INT64 UINT64"  # What a5 adds for the largest and the smallest of a row.
_COLUMNS = dtypes(_ROWS, a5="BF16 INT8 UINT8 UINT16 UINT32 INT64 UINT64")
_reduction("row_sum", _by(np.add, ROW_SUM), dtypes(_ROWS, a5="INT64 UINT64"), "row_max", refused_on_a5=WIDE)
_reduction("row_prod", _by(np.multiply, ROW_PRODUCT), dtypes(_ROWS), "row_sum")
_reduction("row_max", _by(np.maximum), dtypes(_ROWS, a5=_EXTREMES), "row_min", refused_on_a5=_EXTREMES)
_reduction("row_min", _by(np.minimum), dtypes(_ROWS, a5=_EXTREMES), "row_max", refused_on_a5=_EXTREMES)
_reduction("col_sum", _by(np.add, DOWN_COLUMNS, DOWN_COLUMNS_WITH_SCRATCH), _COLUMNS, "col_max")
_reduction("col_prod", _by(np.multiply, DOWN_COLUMNS), dtypes(_ROWS, a5="BF16 UINT16 UINT32"), "col_sum")
_reduction("col_max", _by(np.maximum), _COLUMNS, "col_min")
_reduction("col_min", _by(np.minimum), _COLUMNS, "col_max")
for _name, _find, _near in (("argmax", np.argmax, "argmin"), ("argmin", np.argmin, "argmax")):
    _reduction(
        f"row_{_name}", _place_of(_find), dtypes(_ROWS, a5="BF16 UINT16 UINT32"), f"row_{_near}", refused_on_a5="BF16"
    )
    _reduction(
        f"col_{_name}", _place_of(_find), dtypes("FP32 FP16 UINT16 UINT32", a5="INT8 UINT8 INT16 INT32"), f"col_{_near}"
    )
