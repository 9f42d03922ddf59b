"""Tensors whose bytes lie in boxes and not row after row: weights in NZ, and the scales of the MX format.

Shapes and offsets stay logical. Leading axes stack whole matrices.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from harness.card.machine import Machine
from harness.card.memory import View
from harness.card.values import Data, Extents, Partial, TileValue, check_valid, corner, embed, track
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import MemorySpace, TensorLayout
from harness.ops.builder import Site
from harness.ops.operands import Memory, Offsets, Shape, Tensor, Tile, ValidShape
from harness.ops.plan import Plan

MX_LAYOUTS = (TensorLayout.MX_A_ZZ, TensorLayout.MX_B_NN)
PACKED_LAYOUTS = (*MX_LAYOUTS, TensorLayout.NZ)
SCALE_DTYPES = (DataType.FP8E8M0, DataType.UINT8)


class Packing(NamedTuple):
    height: int  # Of a box.
    width: int
    order: tuple[
        int, ...
    ]  # That of the axes (row of boxes, row in the box, column of boxes, column in the box) in memory.

    @classmethod
    def of(cls, layout: TensorLayout, dtype: DataType = DataType.UINT8) -> Packing:
        if layout is TensorLayout.NZ:
            return cls(16, 256 // dtype.get_bit(), (2, 0, 1, 3))
        return cls(16, 2, (0, 2, 1, 3)) if layout is TensorLayout.MX_A_ZZ else cls(2, 16, (2, 0, 3, 1))

    def divides(self, extents: Extents) -> bool:
        return extents[-2] % self.height == extents[-1] % self.width == 0

    def split(self, shape: Extents) -> Extents:
        return shape[-2] // self.height, self.height, shape[-1] // self.width, self.width

    def in_memory(self, shape: Extents) -> Extents:
        return (*shape[:-2], *(self.split(shape)[axis] for axis in self.order))

    def start(self, at: Extents) -> Extents:
        """Where the box at these logical offsets lies."""
        return (*at[:-2], *(0 if axis % 2 else self.split(at)[axis] for axis in self.order))

    def pack(self, matrix: Data) -> Data:
        return matrix.reshape(self.split(matrix.shape)).transpose(self.order).reshape(matrix.shape)

    def unpack(self, array: Data, shape: Extents) -> Data:
        boxes = array.reshape(self.in_memory(shape))
        return np.moveaxis(boxes, range(-4, 0), [axis - 4 for axis in self.order]).reshape(shape)


def fetch_packed(
    site: Site,
    tensor: Tensor,
    offsets: Offsets,
    shape: Shape,
    valid_shape: ValidShape | None,
    space: Memory,
    clamp: bool,
) -> Plan:
    """As `memory.fetch`. It reads the whole boxes that the valid region touches."""
    layout, dtype = tensor.type.layout, tensor.type.dtype
    if layout in MX_LAYOUTS:
        site.need_a5()
        if dtype not in SCALE_DTYPES or space not in (None, MemorySpace.Mat):
            site.fail("dtype.operand", f"a tensor in {layout.name} holds FP8E8M0 or UINT8 scales, and loads into Mat")
        space = MemorySpace.Mat
    packing, type = Packing.of(layout, dtype), site.tile(dtype, shape, space)
    boxes = f"the layout {layout.name} has boxes of {packing.height} by {packing.width}"
    if len(shape) < 2 or not packing.divides(shape):
        site.fail("alignment.boxes", f"{type} is not made of whole boxes: {boxes}")
    origin = site.origin(f"{site.name} does not fill what is outside its valid region")

    def run(machine: Machine, view: View, at: Extents, wanted: Extents | None) -> TileValue:
        for what, extents in ((f"the shape of {view.name}", view.shape), ("the offset", at)):
            if not packing.divides(extents):
                raise Fault("alignment.boxes", f"{what} is {list(extents)}, and {boxes}")
        *leading, rows, columns = valid = view.cut(at, check_valid(wanted or shape, shape), clamp)
        if 0 in valid:
            return embed(np.zeros(valid, view.data.dtype), 0, shape, origin)
        touched = (*leading, rows + -rows % packing.height, columns + -columns % packing.width)
        memory = view.reinterpreted(packing.in_memory(view.shape), view.data.dtype)
        part = track(memory.window(packing.start(at), packing.in_memory(touched)).read(machine, site))
        data, undef = (packing.unpack(each, touched)[corner(valid)] for each in (part.data, part.undef))
        return embed(data, undef, shape, origin)

    return Plan(type, run, [tensor, offsets, valid_shape], machine=True, reads=[tensor], knows_nz=True)


def store_packed(site: Site, tile: Tile, offsets: Offsets, tensor: Tensor, is_plain: bool) -> Plan:
    """Write an accumulator into a tensor in NZ. The store `is_plain` if it neither adds nor scales."""
    site.same_rank(tensor, offsets=offsets)
    shape, dtypes = tile.type.shape, {tile.type.dtype, tensor.type.dtype}
    if (
        site.builder.arch != "a2a3"
        or tile.type.space is not MemorySpace.Acc
        or dtypes != {DataType.FP32}
        or not is_plain
    ):
        site.fail("syntax.layout", "a pl.NZ tensor takes only a plain store of an FP32 accumulator, as FP32, on a2a3")
    if len(shape) != 2 or len(offsets) < 2 or shape[0] != tensor.type.shape[-2] or shape[0] % 16 or shape[1] % 16:
        site.fail("alignment.boxes", f"{tile.type} must be multiples of 16, with all the rows of {tensor.type}")
    packing, store_id = Packing.of(TensorLayout.NZ, DataType.FP32), site.store_id()
    extents = packing.in_memory((1,) * (len(offsets) - 2) + shape)

    def run(machine: Machine, value: TileValue, at: Extents, view: View) -> None:
        if not (packing.divides(at) and packing.divides(view.shape)):
            boxes = f"boxes of {packing.height} by {packing.width}"
            raise Fault("alignment.boxes", f"the offset {list(at)} into {list(view.shape)} must keep to {boxes}")
        data, undef = value.corner() if isinstance(value, Partial) else (value, None)
        if data.shape != shape:
            raise Fault(
                "syntax.valid-shape", f"a pl.NZ tensor takes a whole tile, and only {list(data.shape)} is valid"
            )
        memory = view.reinterpreted(packing.in_memory(view.shape), view.data.dtype)
        undef = None if undef is None else packing.pack(undef).reshape(extents)
        window = memory.window(packing.start(at), extents)
        window.write(machine, site, packing.pack(data).reshape(extents), undef, store_id)

    return Plan(None, run, [tile, offsets, tensor], machine=True, writes=[tensor], gives=tensor, knows_nz=True)
