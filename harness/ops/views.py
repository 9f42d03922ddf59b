"""Ops that change shape: views of global memory in an orchestrator, and rearranged tiles in a kernel."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from harness.card.batch import Varying, arrays, is_row_major, on_stack, transposing
from harness.card.memory import View
from harness.card.partials import or_partials
from harness.card.values import (
    NUMPY,
    Data,
    Extents,
    Partial,
    TileValue,
    batched,
    corner,
    either,
    embed,
    inline,
    settle,
    widened,
)
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import TensorLayout
from harness.ir.op import Trait, Unit
from harness.ir.types import TensorType, TileType, show_shape
from harness.ops import scratch
from harness.ops.builder import Site
from harness.ops.compiler_rules import keeps_whole, lacks, only, takes_no_window
from harness.ops.elementwise import COPIED
from harness.ops.limits import WIDE, AssembledCall, Limits, Refusal, is_column
from harness.ops.memory import extents_of, rearranged, static_shape
from harness.ops.operands import Indices, Offsets, Scratch, Shape, Slot, SwappedAxis, Tensor, Tile, ValidShape
from harness.ops.packed import MX_LAYOUTS
from harness.ops.plan import Plan
from harness.ops.registry import Family
from harness.ops.written import WrittenCall

op = Family("Views")

INPUT = {"tile": "input", "tensor": "input"}


def _operand(site: Site, value: Tensor | Tile) -> Any:
    """In a kernel these ops work on chip, so a tensor is loaded first."""
    operand: Any = value
    return site.load(operand) if site.builder.in_kernel and isinstance(value.type, TensorType) else operand


@lru_cache(maxsize=1024)
def reshaped_valid(valid: Extents, old: Extents, new: Extents) -> Extents:
    """The corner of `new` that holds the same cells as the corner `valid` of `old`."""
    if valid == old:
        return new
    cells = np.zeros(old, bool)
    cells[corner(valid)] = True
    places = np.nonzero(cells.reshape(new))
    extents = tuple(int(axis.max(initial=-1)) + 1 for axis in places)
    if math.prod(extents) != math.prod(valid):
        raise Fault(
            "syntax.valid-shape", f"the valid region {list(valid)} of {list(old)} is no corner of the shape {list(new)}"
        )
    return extents


def reshaped(tile: TileValue, shape: Shape) -> TileValue:
    if not isinstance(tile, Partial):
        return tile.reshape(shape)
    return Partial(
        tile.data.reshape(shape), reshaped_valid(tile.valid, tile.data.shape, shape), tile.undef.reshape(shape)
    )


def _view_as(tensor: Tensor, shape: Indices, dtype: DataType) -> Plan:
    def run(view: View, extents: Extents) -> View:
        if view.valid is not None and dtype is not tensor.type.dtype:
            raise Fault("unsupported.reinterpret", "a partly valid tensor cannot be read as another dtype here")
        result = view.reinterpreted(extents, view.data.dtype if dtype is tensor.type.dtype else NUMPY[dtype])
        result.valid = view.valid and reshaped_valid(view.valid, view.shape, extents)
        return result

    type = replace(tensor.type, shape=extents_of(shape), dtype=dtype)
    return Plan(type, run, [tensor, shape], alias=tensor)


def _check_reshape(call: WrittenCall, **_: Any) -> None:
    old, new, valid = call.operands[0].type, call.result.type, call.valid(call.operands[0])
    call.gives(valid=new.shape if valid == old.shape and not call.args.get("valid_shape") else None)
    if None in (*old.shape, *new.shape):
        return
    if math.prod(old.shape) != math.prod(new.shape):
        call.fail("syntax.shape", f"{old} does not have as many elements as {show_shape(new.shape)}")
    if valid and None not in valid and valid != old.shape and math.prod(old.shape) <= 1 << 20:
        try:
            call.gives(valid=reshaped_valid(valid, old.shape, new.shape))
        except Fault as fault:
            call.fail("syntax.valid-shape", f"{fault.message}", cure="Use pl.fillpad first")


@op("*.reshape", keywords=INPUT, unit=Unit.MEMORY, checks=[takes_no_window, _check_reshape])
def reshape(site: Site, input: Tensor | Tile, shape: Indices) -> Plan:
    """The same elements in another shape."""
    source = _operand(site, input)
    if source.type.dtype.is_pair():
        site.fail("dtype.operand", "takes no pairs of FP4; reshape their bytes as UINT8, and use pl.reinterpret_view")
    if isinstance(source.type, TensorType):
        return _view_as(source, shape, source.type.dtype)
    extents = static_shape(site, shape)
    if math.prod(extents) != math.prod(source.type.shape):
        site.fail("syntax.shape", f"{source.type} does not have as many elements as {list(extents)}")
    is_turned = len(extents) == 2 and 1 in extents and extents[::-1] == source.type.shape  # A row and a column.
    run = inline(lambda tile: reshaped(tile, extents), "{0}.T" if is_turned else f"{{0}}.reshape({extents})")
    whole = on_stack(lambda stack: stack.reshape(-1, *extents))
    run = batched(run, or_partials(whole, run, lambda _, __, tiles: tiles.array.reshape(-1, *extents)))
    return Plan(replace(source.type, shape=extents), run, [source], alias=source)


def _check_reinterpretation(call: WrittenCall, dtype: DataType, **_: Any) -> None:
    if not call.in_kernel:
        call.fail("syntax.placement", "belongs in a kernel: the runtime cannot change the dtype of a tensor")
    if call.operands[0].type.dtype is dtype:
        call.fail("dtype.same-cast", f"the dtype is {dtype} already; use pl.reshape")
    call.gives(dtype=dtype)


@op("*.reinterpret_view", unit=Unit.MEMORY, checks=[_check_reinterpretation])
def reinterpret_view(site: Site, data: Tensor | Tile, dtype: DataType, *, shape: Indices | None = None) -> Plan:
    """The same bytes as another dtype."""
    source = _operand(site, data)
    old, before, after = static_shape(site, source.type.shape), source.type.dtype.get_bit(), dtype.get_bit()
    if min(before, after) < 8:
        site.fail("unsupported.reinterpret", "4-bit elements cannot be read as another dtype here")
    axis = -2 if isinstance(source.type, TileType) and len(old) > 1 and old[-1] == 1 else -1  # [M, 1] is column-major.
    scaled = list(old)
    scaled[axis] = old[axis] * before // after
    new = static_shape(site, shape) if shape else tuple(scaled)
    if math.prod(new) * after != math.prod(old) * before:
        site.fail("syntax.shape", f"{source.type} does not have as many bytes as {list(new)} of {dtype}")
    if isinstance(source.type, TensorType):
        extents = tuple(site.call("pl.const", n, DataType.INDEX) for n in new)
        return replace(_view_as(source, extents, dtype), uses_bits=True)

    def plain(tile: Data) -> Data:
        return np.ascontiguousarray(tile).reshape(-1).view(NUMPY[dtype]).reshape(new)

    def tracked(tile: Partial) -> TileValue:
        undef = tile.undef.reshape(-1).repeat(before // 8).reshape(-1, after // 8).max(1).reshape(new)
        valid = list(tile.valid)
        valid[axis] = valid[axis] * before // after
        return settle(plain(tile.data), reshaped_valid(tuple(valid), tuple(scaled), new), undef)

    result = replace(source.type, shape=new, dtype=dtype)
    return Plan(result, either(plain, tracked), [source], alias=source, uses_bits=True)


def _swapped(site: Site, source: Any, axis1: int, axis2: int) -> Plan:
    rank = len(source.type.shape)
    if not (-rank <= axis1 < rank and -rank <= axis2 < rank) or axis1 % rank == axis2 % rank:
        site.fail("syntax.shape", f"{axis1} and {axis2} are not two axes of {source.type}")
    order = list(range(rank))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    type = replace(source.type, shape=tuple(source.type.shape[axis] for axis in order))
    if isinstance(source.type, TensorType):
        return Plan(type, lambda view: view.with_axes(order), [source], alias=source)
    run = rearranged(lambda data: data.transpose(order), lambda valid: [valid[a] for a in order])
    run = batched(run, transposing(order, run))
    return Plan(type, inline(run, "{0}.T") if rank == 2 else run, [source])


def _takes_no_padding(call: WrittenCall, input: Any, tmp_tile: Any = None, **_: Any) -> None:
    if call.known.of(input).padded and tmp_tile is None:
        call.fail(
            "syntax.padded-operand",
            "the assembler fails on the scratch tile that the compiler makes for a padded tile",
            cure="Transpose it first, and pad it afterwards",
            recoverable=True,
        )


def _transposed_shapes(call: AssembledCall) -> Refusal | None:
    if is_column(call.result) and not is_column(call.tile):
        return "`transpose` of one row", "Use pl.reshape"
    if is_column(call.tile) and not is_column(call.result) and call.arch == "a2a3":
        return "`transpose` of one column on a2a3", "Use pl.reshape"
    return None


@op(
    "*.transpose",
    COPIED,
    keywords=INPUT,
    traits=Trait.OMISSIBLE,
    checks=[keeps_whole, lacks("pl", "tmp_tile"), _takes_no_padding],
    limits=Limits(a5=WIDE, shape_rule=_transposed_shapes),
)
def transpose(
    site: Site, input: Tensor | Tile, axis1: SwappedAxis, axis2: SwappedAxis, tmp_tile: Scratch | None = None
) -> Plan:
    """Swaps two axes."""
    site.scratch(tmp_tile, optional=True)
    source = _operand(site, input)
    plan = _swapped(site, source, axis1, axis2)
    if isinstance(source.type, TensorType):
        return plan
    plan.scratch = source.type.nbytes // math.prod(source.type.shape[:-2]) if tmp_tile is None else 0
    return scratch.need_bytes(
        site, plan, tmp_tile, lambda rows, columns: rows * columns * source.type.dtype.get_bit() // 8
    )


@op("tile.transpose_view", unit=Unit.MEMORY, traits=Trait.OMISSIBLE, checks=[keeps_whole])
def transpose_view(site: Site, tile: Tile) -> Plan:
    """Swaps the last two axes without moving data."""
    plan = _swapped(site, tile, -2, -1)
    assert isinstance(plan.type, TileType)
    plan.type, plan.alias = replace(plan.type, transposed=not tile.type.transposed), tile
    return plan


op("ir.transposed", unit=Unit.MEMORY, traits=Trait.OMISSIBLE, symbol="transpose")(transpose_view)


def _strided(site: Site, tensor: Tensor, shape: Indices, offsets: Offsets | None, steps: Indices | None) -> Plan:
    site.same_rank(tensor, shape=shape, offsets=offsets, steps=steps)

    def run(view: View, extents: Extents, at: Extents | None, apart: Extents | None) -> View:
        apart = apart or (1,) * len(extents)
        if min(apart) < 1 or apart[-1] != 1:
            raise Fault("out-of-bounds.steps", f"the steps are {list(apart)}: each must be positive, and the last 1")
        reach = tuple((extent - 1) * step + 1 for extent, step in zip(extents, apart, strict=True))
        whole = view.window(at or (0,) * len(extents), reach)
        return View(whole.buffer, whole.data[tuple(slice(None, None, step) for step in apart)], whole.start)

    return Plan(replace(tensor.type, shape=extents_of(shape)), run, [tensor, shape, offsets, steps], alias=tensor)


def _check_view(call: WrittenCall, tensor: Any, layout: TensorLayout | None = None, **given: Any) -> None:
    if not (given.get("offsets") or given.get("steps")):
        _check_reshape(call)
    if layout in MX_LAYOUTS or tensor.type.layout in MX_LAYOUTS:
        call.need("views of MX scales", "syntax.layout", "takes no MX layout")


@op("tensor.view", unit=Unit.MEMORY, checks=[_check_view])
def view(
    site: Site,
    tensor: Tensor,
    shape: Indices | None = None,
    valid_shape: ValidShape | None = None,
    *,
    layout: TensorLayout | None = None,
    offsets: Offsets | None = None,
    steps: Indices | None = None,
) -> Any:
    """A tensor's memory in another shape or layout; or the elements that lie `steps` apart, from `offsets` on."""
    if offsets or steps:
        if (
            shape is None
            or valid_shape
            or tensor.type.partial
            or {layout, tensor.type.layout} - {None, TensorLayout.ND}
        ):
            site.fail("unsupported.view", "`offsets` and `steps` need a `shape`, and a wholly valid tensor in ND")
        return _strided(site, tensor, shape, offsets, steps)
    if shape is not None and valid_shape is None and (layout in MX_LAYOUTS or tensor.type.layout in MX_LAYOUTS):
        plan = _view_as(tensor, shape, tensor.type.dtype)
        plan.type = replace(tensor.type, shape=extents_of(shape), layout=layout or tensor.type.layout)
        return plan
    if layout not in (None, TensorLayout.ND, TensorLayout.DN) or (shape is None and layout is None):
        site.fail("syntax.argument", "needs a `shape`, or the layout ND or DN")
    flips = layout not in (None, tensor.type.layout)
    if shape is None:
        if not flips:
            return tensor
        plan = _swapped(site, tensor, -2, -1)
        plan.type = replace(plan.type, layout=layout)  # type: ignore[type-var]
        return plan
    if tensor.type.layout is TensorLayout.DN or (layout is TensorLayout.DN and (valid_shape or len(shape) < 2)):
        site.fail("unsupported.layout", "a new shape of a tensor in DN, or one that is partly valid, is not simulated")
    if layout is TensorLayout.DN:  # Its last two axes are swapped in memory.
        stored = site.call("tensor.view", tensor, [*shape[:-2], shape[-1], shape[-2]])
        return site.call("tensor.view", stored, layout=layout)
    if valid_shape is None:
        return _view_as(tensor, shape, tensor.type.dtype)
    return site.call("ir.valid", site.call("tensor.view", site.call("ir.valid", tensor, None), shape), valid_shape)


@op("tensor.subview", unit=Unit.MEMORY)
def subview(site: Site, source: Tensor, shape: Indices, offsets: Offsets, *, steps: Indices | None = None) -> Plan:
    """The elements that lie `steps` apart, from `offsets` on. Nothing is copied."""
    if source.type.distributed:
        site.fail("syntax.argument", "takes no window of several ranks")
    if source.type.partial or source.type.layout is not TensorLayout.ND:
        site.fail("unsupported.view", "needs a wholly valid tensor in ND")
    return _strided(site, source, shape, offsets, steps)


def _takes_matrices(call: WrittenCall, src0: Any, **_: Any) -> None:
    if len(src0.type.shape) != 2:
        call.fail("syntax.shape", f"joins matrices, not {src0.type}; reshape it first")


@op("*.concat", COPIED, traits=Trait.ORDERED, checks=[_takes_matrices, keeps_whole], limits=Limits(a5=WIDE))
def concat(site: Site, src0: Tile, src1: Tile) -> Plan:
    """Two tiles side by side."""
    dtype, (*rows, left), (*others, right) = site.same_dtype(src0, src1), src0.type.shape, src1.type.shape
    if rows != others:
        site.fail("syntax.shape", f"{src0.type} and {src1.type} differ in more than their last axis")

    shape, origin = (*rows, left + right), site.origin(f"{site.name} fills only as many columns as are valid")

    def tracked(a: Partial, b: Partial) -> TileValue:
        """The card puts the valid columns side by side, and the whole result counts as valid."""
        first, second = ((..., slice(tile.valid[-1])) for tile in (a, b))
        data, undef = _beside(a.data[first], b.data[second]), _beside(a.undef[first], b.undef[second])
        return widened(embed(data, undef, shape, origin))

    def for_batch(_: object, *tiles: Any) -> Any:
        stacks = arrays(tiles) if all(isinstance(each, Varying) for each in tiles) else None
        return Varying(_beside(*stacks)) if stacks and all(map(is_row_major, stacks)) else NotImplemented

    return Plan(site.tile(dtype, shape), batched(either(_beside, tracked), for_batch), [src0, src1])


def _beside(a: Data, b: Data) -> Data:
    return np.concatenate((a, b), -1)


def _repeats_one_axis(call: WrittenCall, src: Any, target: Any) -> None:
    repeated = sum(a != b for a, b in zip(src.type.shape, target.type.shape, strict=True))
    if len(src.type.shape) != 3 or repeated > 1:
        call.fail("syntax.shape", f"repeats one axis of a tensor of three, and cannot make {target.type} of {src.type}")


@op("pl.expand_clone tensor.expand_clone", unit=Unit.MEMORY, checks=[_repeats_one_axis, only("pl", keeps_whole)])
def expand_clone(site: Site, src: Tile, target: Tensor) -> Any:
    """Writes `src` into `target`, repeated along its axes of 1."""
    shape = static_shape(site, target.type.shape)
    site.same_rank(src, target=shape)
    if any(given not in (1, wanted) for given, wanted in zip(src.type.shape, shape, strict=True)):
        site.fail("syntax.shape", f"{src.type} does not broadcast to {target.type}")
    return site.call("tensor.assemble", target, site.call("ir.repeated", src, shape), [0] * len(shape))


@op("ir.repeated", unit=Unit.MEMORY)
def repeated(site: Site, tile: Tile, shape: Shape) -> Plan:
    def valid(extents: Extents) -> list[int]:
        return [new * v if old == 1 else v for v, old, new in zip(extents, tile.type.shape, shape, strict=True)]

    run = rearranged(lambda data: np.broadcast_to(data, shape), valid)
    return Plan(replace(tile.type, shape=shape), run, [tile], alias=tile)


@op("ir.conforms", unit=Unit.CONTROL)
def conforms(site: Site, tensor: Tensor, declared: Any, strides: Any, what: str) -> Plan:
    """Checks, where only the run can tell, that a tensor is what the code that receives it was compiled for."""

    def run(view: View) -> None:
        shape = view.shape
        if shape != declared and any(want not in (None, got) for want, got in zip(declared, shape, strict=True)):
            raise Fault(
                "signature.tensor-shape", f"{what} is declared {show_shape(declared)}, but is given {list(shape)}"
            )
        if strides and any(
            want not in (None, got // view.data.itemsize) and extent > 1
            for want, got, extent in zip(strides, view.data.strides, shape, strict=True)
        ):
            raise Fault(
                "unsupported.layout", f"{what} declares the strides {show_shape(strides)}, which its tensor lacks"
            )

    return Plan(None, run if strides else inline(run, f"{{0}}.shape == {declared} or {{call}}"), [tensor])


@op("ir.strided", unit=Unit.CONTROL)
def strided(site: Site, part: Tensor, whole: Any, what: str) -> Plan:
    """Checks that a slice has the strides of a packed tensor of the shape `whole`, or else of its own shape."""

    def run(view: View) -> None:
        shape = (whole or view.shape)[-len(view.shape) :]
        assumed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        actual = [stride // view.data.itemsize for stride in view.data.strides]
        if any(a != b and extent > 1 for a, b, extent in zip(assumed, actual, view.data.shape, strict=True)):
            raise Fault(
                "signature.strides",
                f"{what} is compiled for the strides {assumed}, and is given a slice that has the strides {actual}",
                cure="Pass the whole tensor and an offset, and slice it in the kernel",
                values={"assumed": assumed, "actual": actual},
            )

    return Plan(None, run, [part])


@op("ir.placed", unit=Unit.MEMORY)
def placed(site: Site, tile: Any, allocation: str, slots: int, slot: Slot) -> Plan:
    """Only the checks heed it. `slot` is -1 if the run decides it."""
    return Plan(None, lambda _: None, [tile])
