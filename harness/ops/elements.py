"""Single elements of tensors, tiles and small arrays, read and written as scalars."""

from __future__ import annotations

from typing import Any

import numpy as np

from harness.card.batch import Varying
from harness.card.machine import Machine
from harness.card.memory import View
from harness.card.patches import pasting
from harness.card.speculation import Speculation
from harness.card.values import (
    NUMPY,
    Data,
    Extents,
    Partial,
    Poison,
    TileValue,
    batched,
    check_box,
    paste,
)
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.nodes import Const, Expr
from harness.ir.op import Trait, Unit
from harness.ir.types import ArrayType, ScalarType, TileType
from harness.ops.builder import Site
from harness.ops.operands import Array, Indices, Offset, Offsets, Scalar, StoredScalar, Target, Tensor, Tile, literal
from harness.ops.plan import Plan
from harness.ops.registry import Family
from harness.ops.written import Number, WrittenCall

op = Family("Elements and arrays")

MAX_ARRAY_EXTENT = 1 << 16


def _indices(site: Site, of: Expr[Any], offset: Offsets | Offset) -> Indices:
    indices = offset if isinstance(offset, tuple) else (offset,)
    site.same_rank(of, indices=indices)
    return indices


def _first(tile: TileValue) -> Any:
    if not isinstance(tile, Partial):
        return tile.item()
    return Poison(tile.undef.item()) if tile.undef.item() else tile.data.item()


def _scalars(elements: Data) -> Varying:
    """An index array, if the dtype is sure to fit in one."""
    is_small = elements.dtype.kind == "i" and elements.itemsize <= 4
    return Varying(elements.astype(np.int64) if is_small else elements.tolist())


def _check_read(call: WrittenCall, **_: Any) -> None:
    if not call.in_kernel and call.known.is_window(call.operands[0]):
        call.fail("syntax.placement", "an orchestrator cannot read a pld.DistributedTensor; read it in a kernel")


@op(
    "*.read",
    keywords={"tile": "src", "tensor": "src", "indices": "offset"},
    unit=Unit.SCALAR,
    traits=Trait.ONE_ELEMENT,
    checks=[_check_read],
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

    def for_batch(batch: Speculation, view: Any, at: Any) -> Any:
        is_plain = isinstance(view, View) and (in_kernel or view.buffer.history is None)
        cells = batch.load(site, view, at, one) if is_plain else NotImplemented
        return cells if cells is NotImplemented else _scalars(cells.array.reshape(-1))

    def from_tile(tile: TileValue, at: Extents) -> Any:
        data = tile.data if isinstance(tile, Partial) else tile
        check_box("the tile", at, one, data.shape)
        return Poison(int(tile.undef[at])) if isinstance(tile, Partial) and tile.undef[at] else data[at].item()

    def from_stack(_: object, tile: Any, at: Any) -> Any:
        if not (isinstance(at, tuple) and tile.is_stacked):
            return NotImplemented
        check_box("the tile", at, one, tile.array.shape[1:])
        return _scalars(tile.array[(slice(None), *at)])

    if isinstance(src.type, TileType):
        return Plan(type, batched(from_tile, from_stack), [src, indices])
    tensor: Any = src
    return Plan(type, batched(from_tensor, for_batch), [src, indices], machine=True, reads=[tensor])


def _check_write(call: WrittenCall, dst: Any, value: Number, **_: Any) -> None:
    wanted = dst.type.dtype
    if value.dtype not in (None, wanted):
        cure = f"pl.{'const' if value.literal else 'cast'}(value, pl.{wanted.name})"
        call.fail("dtype.mixed", f"the value is {value.dtype}, and must be {wanted} as its target is; use {cure}")


@op(
    "*.write",
    keywords={"tile": "dst", "tensor": "dst", "indices": "offset"},
    updates=True,
    unit=Unit.SCALAR,
    traits=Trait.ONE_ELEMENT,
    checks=[_check_write],
)
def write(site: Site, dst: Target, offset: Offsets | Offset, value: StoredScalar) -> Plan:
    """Sets one element."""
    indices, dtype = _indices(site, dst, offset), dst.type.dtype
    if not isinstance(value, Const) and value.type.dtype.is_float() != dtype.is_float():
        site.fail("dtype.mixed", f"cannot write a {value.type} into {dst.type}; nothing is converted, so use pl.cast")
    one, in_kernel, store_id = (1,) * len(indices), site.builder.in_kernel, site.store_id()

    def as_tile(element: Any) -> TileValue:
        if isinstance(element, Poison):
            return Partial(np.zeros(one, NUMPY[dtype]), one, np.full(one, element.undef, np.int32))
        return np.array(element, ndmin=len(one))

    def to_tensor(machine: Machine, view: View, at: Extents, element: Any) -> None:
        cell, tile = view.window(at, one), as_tile(element)
        (machine.write_through_cache if in_kernel else machine.write_on_host)(cell, site)
        data, undef = (tile.data, tile.undef) if isinstance(tile, Partial) else (tile, None)
        cell.write(machine, site, data, undef, store_id)

    inputs = [dst, indices, site.call("ir.element", value, dtype)]
    if isinstance(dst.type, TileType):
        shape = dst.type.shape

        def to_tile(tile: TileValue, at: Extents, element: Any) -> TileValue:
            return paste(tile, shape, as_tile(element), at)

        return Plan(
            dst.type, batched(to_tile, lambda batch, tile, at, new: pasting(batch, tile, new, at)), inputs, alias=dst
        )
    tensor: Any = dst
    return Plan(None, to_tensor, inputs, machine=True, writes=[tensor], gives=dst)


def _inside(array: tuple[Any, ...], index: int) -> int:
    if not 0 <= index < len(array):
        raise Fault("out-of-bounds.array-index", f"index {index} lies outside an array of {len(array)} elements")
    return index


def _check_new_array(call: WrittenCall, dtype: DataType, **_: Any) -> None:
    if dtype is DataType.TASK_ID and call.in_kernel:
        call.fail("syntax.placement", "an array of task ids belongs in an orchestrator")


@op("array.create", unit=Unit.SCALAR, checks=[_check_new_array])
def create_array(site: Site, extent: int, dtype: DataType) -> Plan:
    """An array of `extent` integers or task ids, which starts as zeros in an orchestrator and undefined in a kernel."""
    if extent < 1 or not (dtype.is_int() or dtype in (DataType.BOOL, DataType.TASK_ID)):
        site.fail("dtype.operand", f"an array holds one or more integers or task ids, not {extent} of {dtype}")
    if extent > MAX_ARRAY_EXTENT:
        site.fail(
            "unsupported.simulator-limit",
            f"an array of more than {MAX_ARRAY_EXTENT:,} elements is beyond the simulator's limit",
        )
    origin = site.builder.in_kernel and site.origin(f"{site.name} does not clear an array in a kernel")
    empty = (None if dtype is DataType.TASK_ID else Poison(origin) if origin else 0,) * extent
    return Plan(ArrayType(dtype, extent), lambda: empty, [])


@op("array.get_element", unit=Unit.SCALAR)
def get_element(site: Site, array: Array, index: Offset) -> Plan:
    """One element of an array."""
    return Plan(ScalarType(array.type.dtype), lambda items, at: items[_inside(items, at)], [array, index])


def _check_new_element(call: WrittenCall, array: Any, value: Any, **_: Any) -> None:
    both = array.type.dtype, getattr(value, "dtype", None) or array.type.dtype
    if both[0] is not both[1] and not (DataType.INDEX in both and all(each.is_int() for each in both)):
        call.fail("dtype.mixed", f"{array.type} cannot hold a {both[1]}; use pl.cast")


@op("array.update_element", unit=Unit.SCALAR, checks=[_check_new_element])
def update_element(site: Site, array: Array, index: Offset, value: Scalar | None) -> Plan:
    """A copy of an array with one element replaced."""
    item = literal(value)
    if (item.type.dtype is DataType.TASK_ID) != (array.type.dtype is DataType.TASK_ID):
        site.fail("dtype.mixed", f"{array.type} cannot hold a {item.type}")
    if item.type.dtype is not array.type.dtype:
        item = site.call("ir.convert", item, array.type.dtype)

    def run(items: tuple[Any, ...], at: int, new: Any) -> tuple[Any, ...]:
        return *items[: _inside(items, at)], new, *items[at + 1 :]

    return Plan(array.type, batched(run, Speculation.set_element), [array, index, item])
