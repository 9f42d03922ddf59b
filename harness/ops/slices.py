"""Parts of a tile or a tensor: slices, the valid region, and the padding of what lies outside that."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.card.batch import on_stack, windows
from harness.card.memory import View
from harness.card.partials import or_partials
from harness.card.values import (
    NUMPY,
    Data,
    Extents,
    Partial,
    TileValue,
    all_defined,
    batched,
    check_valid,
    checked_box,
    copied,
    corner,
    inline,
    settle,
    settled,
    track,
    unbroadcast,
)
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import MemorySpace, PadValue
from harness.ir.op import Trait, Unit
from harness.ir.types import TensorType, TileType, show_shape
from harness.ops.builder import Site
from harness.ops.compiler_rules import (
    check_64_bits,
    check_valid_shape,
    check_window_read,
    known_extents,
    lacks,
    may_fold,
)
from harness.ops.limits import WIDE, Limits
from harness.ops.memory import MOVED, extents_of, fetch, static_shape
from harness.ops.operands import (
    Indices,
    Offset,
    Offsets,
    Padding,
    Shape,
    Tensor,
    Tile,
    ValidExtent,
    ValidShape,
    constant,
)
from harness.ops.packed import MX_LAYOUTS, PACKED_LAYOUTS
from harness.ops.plan import Plan
from harness.ops.registry import Family
from harness.ops.views import INPUT, reshaped
from harness.ops.written import WrittenCall

op = Family("Slices and padding")

_LITERALS: dict[Any, PadValue] = {0: PadValue.zero, math.inf: PadValue.max, -math.inf: PadValue.min}
_VALUE = {"tile": "value", "tensor": "value"}


def filler(site: Site, dtype: DataType, pad_value: Any, shape: Shape | None = None) -> Callable[..., TileValue]:
    """A function that pads a tile, out to `shape` if one is given."""
    pad = _LITERALS.get(pad_value, pad_value)
    if pad not in _LITERALS.values():
        site.fail("syntax.argument", "`pad_value` must be pl.PadValue.zero, min or max")
    if dtype is DataType.BOOL:
        site.fail("dtype.operand", "a BOOL tile cannot be padded")
    low, high = (-math.inf, math.inf) if dtype.is_float() else (np.iinfo(NUMPY[dtype]).min, np.iinfo(NUMPY[dtype]).max)
    if dtype.is_pair():
        low, high = 0xFF, 0x77  # In either FP4: twice the lowest value, and twice the highest.
    element = {PadValue.zero: 0, PadValue.min: low, PadValue.max: high}[pad]

    def fill(tile: TileValue, widen: bool = True) -> TileValue:
        if shape is None and not isinstance(tile, Partial):
            return tile
        tile = track(tile)
        extents, where = shape or tile.data.shape, corner(tile.valid)
        data, undef = np.full(extents, element, tile.data.dtype), all_defined(extents)
        data[where], inside = tile.corner()
        if np.count_nonzero(unbroadcast(inside)):
            undef = undef.copy()
            undef[where] = inside
        return settle(data, extents if widen else tile.valid, undef)

    return fill


def _makes_whole(call: WrittenCall, **_: Any) -> None:
    call.gives(valid=call.result.type.shape, padded=not call.tensor_level, lowered=())


@op("*.fillpad", keywords=_VALUE, in_place=True, checks=[_makes_whole], limits=Limits(a2a3=WIDE, a5=WIDE))
def fillpad(site: Site, value: Tile, pad_value: Padding = PadValue.zero) -> Plan:
    """Fills what lies outside the valid region, and makes the whole tile valid."""
    run = inline(filler(site, value.type.dtype, pad_value), "{0}")

    def of_data(first: TileValue, inputs: Sequence[TileValue], tiles: Any) -> Data:
        stack, inside = np.repeat(track(first).data[None], len(tiles), 0), corner((len(tiles), *track(inputs[0]).valid))
        stack[inside] = tiles.array[inside]
        return stack

    return Plan(value.type, batched(run, or_partials(on_stack(lambda stack: stack), run, of_data)), [value])


@op("tile.fillpad_inplace", updates=True, checks=[_makes_whole])
def fillpad_inplace(site: Site, tile: Tile, pad_value: Padding = PadValue.zero) -> Plan:
    """`fillpad` in the tile's own buffer."""
    return Plan(tile.type, filler(site, tile.type.dtype, pad_value), [tile], alias=tile)


@op("*.fillpad_expand", keywords=_VALUE, checks=[_makes_whole])
def fillpad_expand(site: Site, value: Tile, shape: Shape, pad_value: Padding = PadValue.zero) -> Plan:
    """`fillpad` into a larger shape."""
    site.same_rank(value, shape=shape)
    if any(new < old for new, old in zip(shape, value.type.shape, strict=True)):
        site.fail("syntax.shape", f"{list(shape)} is smaller than {value.type}")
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
    form = or_partials(None, of_tile, lambda _, __, tiles, extents: tiles.array)
    return Plan(value.type, batched(of_tile, form), [value, valid_shape], alias=value)


def _check_new_valid_shape(call: WrittenCall, input: Any, valid_rows: Any, valid_cols: Any) -> None:
    if not call.in_kernel:
        call.fail("syntax.placement", "belongs in a kernel; in an orchestrator, give pl.slice a `valid_shape`")
    check_64_bits(call, [valid_rows, valid_cols])
    check_valid_shape(call, valid := known_extents([valid_rows, valid_cols]), input.type.shape)
    call.gives(valid=None if may_fold(call, [valid_rows, valid_cols]) else valid, padded=call.known.of(input).padded)


@op("*.set_validshape", keywords=INPUT, unit=Unit.MEMORY, traits=Trait.NARROWS, checks=[_check_new_valid_shape])
def set_validshape(site: Site, input: Tensor | Tile, valid_rows: ValidExtent, valid_cols: ValidExtent) -> Plan:
    """The same data with another valid region. A tile that it is given has that region afterwards too."""
    source: Any = input
    on_chip = site.load(source) if site.builder.in_kernel and isinstance(input.type, TensorType) else source
    return valid(site, on_chip, (valid_rows, valid_cols))


def _window(site: Site, tile: Tile, shape: Shape, offset: Offsets, valid_shape: ValidShape | None) -> Plan:
    site.same_rank(tile, shape=shape, offset=offset, valid_shape=valid_shape)

    def run(value: TileValue, at: Extents, wanted: Extents | None) -> TileValue:
        where = checked_box("the tile", at, shape, tile.type.shape)
        if wanted is None and not isinstance(value := settled(value), Partial):
            return value[where]
        value, wanted = track(value), check_valid(wanted or shape, shape)
        valid = tuple(max(0, min(w, v - o)) for w, v, o in zip(wanted, value.valid, at, strict=True))
        return settle(value.data[where], valid, value.undef[where])

    def of_stack(stack: Any, at: Extents, wanted: Extents | None) -> Any:
        return stack[(..., *checked_box("the tile", at, shape, tile.type.shape))] if wanted is None else NotImplemented

    type = replace(tile.type, shape=shape, nominal=None)
    form = or_partials(on_stack(of_stack), run, lambda _, __, tiles, at, wanted: of_stack(tiles.array, at, None))
    return Plan(type, batched(run, form), [tile, offset, valid_shape], alias=tile)


def _kept_axes(site: Site, shape: Indices, drop_dims: Indices | None) -> list[int]:
    dropped = [constant(axis) for axis in drop_dims or ()]
    if any(axis not in range(len(shape)) or constant(shape[axis]) != 1 for axis in dropped):
        site.fail("syntax.shape", "`drop_dims` lists axes whose extent is 1 at compile time")
    return [axis for axis in range(len(shape)) if axis not in dropped] or [len(shape) - 1]


def _check_slice(
    call: WrittenCall,
    input: Any,
    shape: Any,
    offset: Any,
    valid_shape: Any = None,
    drop_dims: Any = None,
    pad_value: Any = None,
    clamp: Any = False,
) -> None:
    if isinstance(input.type, TileType):
        check_64_bits(call, [*offset, *(valid_shape or ())])
    if getattr(input.type, "layout", None) in MX_LAYOUTS:
        call.need("views of MX scales", "syntax.layout", "takes no tensor in an MX layout")
    if call.known.is_window(input):
        call.known.windows.add(call.result)
    if not call.tensor_level and any(each.variable for each in shape):
        call.fail(
            "syntax.needs-literal",
            "the shape of a tile must be constants, and the compiler does not look through a variable",
        )
    valid, dropped = check_window_read(call, input, offset, shape, valid_shape, clamp), known_extents(drop_dims or ())
    if len(dropped) == len(shape) and call.tensor_level:
        call.fail("syntax.shape", "`drop_dims` must leave one axis; use pl.read for one element")
    if valid and dropped:
        if any(valid[axis] != 1 for axis in dropped):
            call.fail(
                "syntax.valid-shape",
                f"an axis that is dropped must have a valid extent of 1, and this has {show_shape(valid)}",
            )
        kept = tuple(extent for axis, extent in enumerate(valid) if axis not in dropped)
        valid = (1,) * (len(call.result.type.shape) - len(kept)) + kept
    call.gives(valid=valid, padded=pad_value not in (None, PadValue.null) or call.known.of(input).padded)


@op(
    "*.slice",
    MOVED,
    keywords=INPUT,
    unit=Unit.MEMORY,
    traits=Trait.WINDOW,
    checks=[_check_slice, lacks("tile", "clamp")],
)
def slice_(
    site: Site,
    input: Tensor | Tile,
    shape: Indices,
    offset: Offsets,
    valid_shape: ValidShape | None = None,
    drop_dims: Indices | None = None,
    pad_value: Padding | None = None,
    clamp: bool = False,
) -> Plan:
    """The window of `shape` that starts at `offset`."""
    source: Any = input
    valid_shape = valid_shape or None  # `[]` holds its place before a positional `drop_dims`.
    site.same_rank(input, shape=shape, offset=offset, valid_shape=valid_shape)
    kept, pads = _kept_axes(site, shape, drop_dims), pad_value not in (None, PadValue.null)
    if not site.builder.in_kernel:
        if pads:
            site.fail(
                "unsupported.padding", "`pad_value` on a view in an orchestrator is not simulated; use pl.fillpad"
            )
        return _view_slice(site, source, shape, offset, valid_shape, kept, clamp)
    extents = static_shape(site, shape)
    if isinstance(input.type, TensorType):
        plan = fetch(site, source, offset, extents, valid_shape, clamp=clamp)
    elif clamp:
        site.fail("syntax.argument", "a window on chip cannot be clamped")
    else:
        plan = _window(site, source, extents, offset, valid_shape)
    if pads:
        cut, fill = plan.run, filler(site, input.type.dtype, pad_value)
        plan.run = lambda *inputs: fill(cut(*inputs), widen=False)
    if len(kept) < len(extents):
        reduced = tuple(extents[axis] for axis in kept)
        reduced = reduced if site.tensor_level else (1,) * (2 - len(reduced)) + reduced
        full_rank, type = plan.run, plan.type
        assert isinstance(type, TileType)
        plan.run, plan.type = lambda *inputs: reshaped(full_rank(*inputs), reduced), replace(type, shape=reduced)
    return plan


def _view_slice(
    site: Site,
    tensor: Tensor,
    shape: Indices,
    offset: Offsets,
    valid_shape: ValidShape | None,
    kept: list[int],
    clamp: bool,
) -> Plan:
    drops = len(kept) < len(shape)
    cuts_matrix = extents_of(shape)[-2:] != tensor.type.shape[-2:] or any(map(constant, offset[-2:]))
    if tensor.type.layout in PACKED_LAYOUTS and cuts_matrix:
        problem = f"an orchestrator can slice a tensor in {tensor.type.layout.name} only into whole matrices"
        site.fail("syntax.layout", problem, cure="Give the kernel the offsets, and slice or load there")

    def run(view: View, extents: Extents, at: Extents, wanted: Extents | None) -> View:
        if wanted is None and view.valid is None and not clamp:
            try:
                window = view.window(at, extents)
            except Fault:
                window = view.overhang(at, extents, extents, site.loc)
        else:
            valid = check_valid(wanted or extents, extents)
            window = view.overhang(at, extents, view.cut(at, valid, True) if clamp or view.valid else valid, site.loc)
        return window.with_axes(kept) if drops else window

    partial = tensor.type.partial or clamp or valid_shape is not None
    type = replace(tensor.type, shape=tuple(extents_of(shape)[axis] for axis in kept), partial=partial)
    meaning = run if drops or valid_shape else batched(run, lambda _, view, size, at, __: windows(view, at, size))
    return Plan(type, meaning, [tensor, shape, offset, valid_shape], alias=tensor, knows_nz=True)


def _check_extract(call: WrittenCall, src: Any, index_row: Any, index_col: Any, shape: Any, **_: Any) -> None:
    check_64_bits(call, [index_row, index_col])
    call.gives(valid=check_window_read(call, src, [index_row, index_col], shape, None, False))


@op("tile.extract", unit=Unit.MEMORY, checks=[_check_extract])
def extract(
    site: Site, src: Tile, index_row: Offset, index_col: Offset, shape: Shape, *, target_memory: MemorySpace
) -> Plan:
    """Copies a window of a tile to another memory."""
    plan = _window(site, src, shape, (index_row, index_col), None)
    plan.type, plan.alias = replace(src.type, shape=shape, space=target_memory), None
    if src.type.space is MemorySpace.Acc:
        cut = plan.run
        plan.run = lambda *inputs: copied(cut(*inputs))
    return plan


@op("ir.fills", unit=Unit.CONTROL)
def fills(site: Site, value: Tensor | Tile, window: Indices) -> Plan:
    """Checks that the valid region of what is assigned to a subscript is as large as the subscript says."""

    def run(source: Any, extents: Extents) -> None:
        valid = getattr(source, "valid", None) or source.shape
        if [n for n in valid if n != 1] != [n for n in extents if n != 1]:
            raise Fault(
                "syntax.shape", f"a value of shape {list(valid)} is assigned to a window of shape {list(extents)}"
            )

    return Plan(None, run, [value, window])
