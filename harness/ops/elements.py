"""Single elements of tensors and tiles, read and written as scalars."""

from __future__ import annotations

from typing import Any

import numpy as np

from harness.card.machine import Machine
from harness.card.memory import View
from harness.card.values import (
    NUMPY,
    Extents,
    Partial,
    Poison,
    TileValue,
    check_box,
    paste,
)
from harness.ir.nodes import Const, Expr
from harness.ir.op import Trait, Unit
from harness.ir.types import ScalarType, TileType
from harness.ops.builder import Site
from harness.ops.operands import (
    Indices,
    Offset,
    Offsets,
    StoredScalar,
    Target,
    Tensor,
    Tile,
)
from harness.ops.plan import Plan
from harness.ops.registry import op


def _indices(site: Site, of: Expr[Any], offset: Offsets | Offset) -> Indices:
    indices = offset if isinstance(offset, tuple) else (offset,)
    site.same_rank(of, indices=indices)
    return indices


def _first(tile: TileValue) -> Any:
    if not isinstance(tile, Partial):
        return tile.item()
    return Poison(tile.undef.item()) if tile.undef.item() else tile.data.item()


@op(
    "*.read", keywords={"tile": "src", "tensor": "src", "indices": "offset"}, unit=Unit.SCALAR, traits=Trait.ONE_ELEMENT
)
def read(site: Site, src: Tensor | Tile, offset: Offsets | Offset) -> Plan:
    """One element, as a scalar."""
    indices, type = _indices(site, src, offset), ScalarType(src.type.dtype)
    one, in_kernel = (1,) * len(indices), site.builder.in_kernel

    def from_tensor(machine: Machine, view: View, at: Extents) -> Any:
        if view.is_unwatched(machine):
            for index, extent in zip(at, view.data.shape):  # noqa: B905
                if not 0 <= index < extent:
                    break
            else:
                return view.data.item(at)
        cell = view.window(at, one)
        return _first(cell.read(machine, site) if in_kernel else machine.read_on_host(cell, site))

    def from_tile(tile: TileValue, at: Extents) -> Any:
        data = tile.data if isinstance(tile, Partial) else tile
        check_box("the tile", at, one, data.shape)
        return Poison(int(tile.undef[at])) if isinstance(tile, Partial) and tile.undef[at] else data[at].item()

    if isinstance(src.type, TileType):
        return Plan(type, from_tile, [src, indices])
    tensor: Any = src
    return Plan(type, from_tensor, [src, indices], machine=True, reads=[tensor])


@op(
    "*.write",
    keywords={"tile": "dst", "tensor": "dst", "indices": "offset"},
    updates=True,
    unit=Unit.SCALAR,
    traits=Trait.ONE_ELEMENT,
)
def write(site: Site, dst: Target, offset: Offsets | Offset, value: StoredScalar) -> Plan:
    """Sets one element."""
    indices, dtype = _indices(site, dst, offset), dst.type.dtype
    if not isinstance(value, Const) and value.type.dtype.is_float() != dtype.is_float():
        site.fail(f"cannot write a {value.type} into {dst.type}; nothing is converted, so use pl.cast", "dtype")
    one, in_kernel, stamp = (1,) * len(indices), site.builder.in_kernel, site.stamp()

    def as_tile(element: Any) -> TileValue:
        if isinstance(element, Poison):
            return Partial(np.zeros(one, NUMPY[dtype]), one, np.full(one, element.undef, np.int32))
        return np.array(element, ndmin=len(one))

    def to_tensor(machine: Machine, view: View, at: Extents, element: Any) -> None:
        cell, tile = view.window(at, one), as_tile(element)
        (machine.write_through_cache if in_kernel else machine.write_on_host)(cell, site)
        data, undef = (tile.data, tile.undef) if isinstance(tile, Partial) else (tile, None)
        cell.write(machine, site, data, undef, stamp)

    inputs = [dst, indices, site.call("ir.element", value, dtype)]
    if isinstance(dst.type, TileType):
        shape = dst.type.shape
        return Plan(dst.type, lambda tile, at, element: paste(tile, shape, as_tile(element), at), inputs, alias=dst)
    tensor: Any = dst
    return Plan(None, to_tensor, inputs, machine=True, writes=[tensor], gives=dst)
