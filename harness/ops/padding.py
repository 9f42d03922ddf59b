"""The valid region of a tile: narrowing it, and filling what lies outside it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.card.memory import View
from harness.card.values import (
    NUMPY,
    Extents,
    Partial,
    TileValue,
    all_defined,
    check_valid,
    corner,
    inline,
    lean,
    row_by_row,
    settle,
    track,
)
from harness.core.dtypes import DataType
from harness.ir.enums import PadValue
from harness.ir.op import Trait, Unit
from harness.ir.types import TensorType
from harness.ops.builder import Site
from harness.ops.operands import (
    Padding,
    Shape,
    Tensor,
    Tile,
    ValidExtent,
    ValidShape,
)
from harness.ops.plan import Plan
from harness.ops.registry import op

_LITERALS: dict[Any, PadValue] = {0: PadValue.zero, math.inf: PadValue.max, -math.inf: PadValue.min}
_VALUE = {"tile": "value", "tensor": "value"}


def filler(site: Site, dtype: DataType, pad_value: Any, shape: Shape | None = None) -> Callable[..., TileValue]:
    """A function that pads a tile, out to `shape` if one is given."""
    pad = _LITERALS.get(pad_value, pad_value)
    if pad not in _LITERALS.values():
        site.fail("`pad_value` must be pl.PadValue.zero, min or max")
    if dtype is DataType.BOOL:
        site.fail("a BOOL tile cannot be padded", "dtype")
    low, high = (-math.inf, math.inf) if dtype.is_float() else (np.iinfo(NUMPY[dtype]).min, np.iinfo(NUMPY[dtype]).max)
    element = {PadValue.zero: 0, PadValue.min: low, PadValue.max: high}[pad]

    def fill(tile: TileValue, widen: bool = True) -> TileValue:
        if shape is None and not isinstance(tile, Partial):
            return tile
        tile = track(tile)
        extents, where = shape or tile.data.shape, corner(tile.valid)
        data, undef = np.full(extents, element, tile.data.dtype), all_defined(extents)
        data[where], inside = tile.corner()
        if np.count_nonzero(lean(inside)):
            undef = undef.copy()
            undef[where] = inside
        return settle(data, extents if widen else tile.valid, undef)

    return fill


@op("*.fillpad", keywords=_VALUE, in_place=True)
def fillpad(site: Site, value: Tile, pad_value: Padding = PadValue.zero) -> Plan:
    """Fills what lies outside the valid region, and makes the whole tile valid."""
    return Plan(value.type, row_by_row(inline(filler(site, value.type.dtype, pad_value), "{0}")), [value])


@op("tile.fillpad_inplace", updates=True)
def fillpad_inplace(site: Site, tile: Tile, pad_value: Padding = PadValue.zero) -> Plan:
    """`fillpad` in the tile's own buffer."""
    return Plan(tile.type, filler(site, tile.type.dtype, pad_value), [tile], alias=tile)


@op("*.fillpad_expand", keywords=_VALUE)
def fillpad_expand(site: Site, value: Tile, shape: Shape, pad_value: Padding = PadValue.zero) -> Plan:
    """`fillpad` into a larger shape."""
    site.same_rank(value, shape=shape)
    if any(new < old for new, old in zip(shape, value.type.shape, strict=True)):
        site.fail(f"{list(shape)} is smaller than {value.type}")
    return Plan(replace(value.type, shape=shape), filler(site, value.type.dtype, pad_value, shape), [value])


@op("ir.valid", unit=Unit.MEMORY)
def valid(site: Site, value: Tensor | Tile, valid_shape: ValidShape | None) -> Plan:
    """The same data with another valid region; None is all of it."""
    site.same_rank(value, valid_shape=valid_shape)

    def of_view(view: View, extents: Extents | None) -> View:
        return view.overhang(
            (0,) * len(view.shape), view.shape, check_valid(extents or view.shape, view.shape), site.loc
        )

    def of_tile(tile: TileValue, extents: Extents | None) -> TileValue:
        tile = track(tile)
        return settle(tile.data, check_valid(extents or tile.data.shape, tile.data.shape), tile.undef)

    if isinstance(value.type, TensorType):
        return Plan(replace(value.type, partial=valid_shape is not None), of_view, [value, valid_shape], alias=value)
    return Plan(value.type, of_tile, [value, valid_shape], alias=value)


@op("*.set_validshape", keywords={"tile": "input", "tensor": "input"}, unit=Unit.MEMORY, traits=Trait.NARROWS)
def set_validshape(site: Site, input: Tensor | Tile, valid_rows: ValidExtent, valid_cols: ValidExtent) -> Plan:
    """The same data with another valid region."""
    source: Any = input
    on_chip = site.load(source) if site.builder.in_kernel and isinstance(input.type, TensorType) else source
    return valid(site, on_chip, (valid_rows, valid_cols))
