"""Gathers on chip: by index, by byte offset, by a pattern of columns, and by comparison.

Except for `gatherb`, the compiler takes all of the result as valid, so what the card does not write is undefined.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.card.batch import Varying, on_elements
from harness.card.machine import Machine
from harness.card.values import NUMPY, Data, Poison, TileValue, batched, either, embed, settle, track, widened
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import MaskPattern
from harness.ir.nodes import Expr
from harness.ir.op import Trait
from harness.ir.types import TensorType, TileType
from harness.ops.builder import Site
from harness.ops.compiler_rules import keeps_whole
from harness.ops.indexing import (
    COLUMNS,
    along,
    defined,
    flat_size,
    index_dtype,
    matrices,
    packed,
    read_at,
    row_places,
    within,
)
from harness.ops.memory import fetch, static_shape
from harness.ops.operands import Scalar, Scratch, Shape, Tensor, Tile, literal
from harness.ops.plan import Plan
from harness.ops.registry import Family, dtypes
from harness.ops.scratch import need_like
from harness.ops.select import COMPARISONS
from harness.ops.written import Number, WrittenCall

op = Family("Gathers on chip")

BLOCK = 32

_GATHERABLE = dtypes("FP32 FP16 INT32 INT16")
_COMPARABLE = dtypes("FP32 FP16 INT32", a5="INT16")
_BYTES = dtypes("FP32 FP16 BF16 INT8 UINT8 INT16 UINT16 INT32 UINT32")


def _check_indices(site: Site, src: Any, index: Any) -> None:
    narrow = site.builder.arch == "a5" and src.type.dtype.get_bit() == 16
    index_dtype(site, index, DataType.INT32, *[DataType.INT16] * narrow)


@op("tile.gather", _GATHERABLE, checks=[keeps_whole])
def gather(site: Site, src: Tile, indices: Tile, tmp: Scratch) -> Plan:
    """The elements of `src` that `indices` names.

    Each index counts elements from the start of `src`, row after row.
    """
    _check_indices(site, src, indices)
    packed(site, src)
    shape, origin = indices.type.shape, site.origin()
    if site.builder.arch == "a2a3":
        need_like(site, tmp, indices)

    def run(source: TileValue, index: TileValue) -> TileValue:
        source = track(source)
        places = within(defined(index), source.data.size, "the elements of the source tile")
        return widened(embed(source.data.take(places), source.undef.take(places), shape, origin))

    return Plan(site.tile(src.type.dtype, shape), run, [src, indices])


@op("pl.gatherb tile.gatherb", _BYTES)
def gatherb(site: Site, src: Tile, offset: Tile, *, output_dtype: DataType | None = None) -> Plan:
    """The blocks of 32 bytes of `src` that `offset` names.

    Each offset, in bytes, names a block of 32 bytes.
    """
    matrices(site, src=src, offset=offset)
    index_dtype(site, offset, DataType.UINT32)
    packed(site, src)
    dtype, (rows, count) = output_dtype or src.type.dtype, offset.type.shape
    if dtype not in _BYTES[site.builder.arch]:
        site.fail("dtype.operand", f"cannot give {dtype}")
    size, origin = NUMPY[dtype].itemsize, site.origin()
    shape = rows, count * BLOCK // size

    def run(source: TileValue, offsets: TileValue) -> TileValue:
        source, starts = track(source), defined(offsets)
        within(starts, source.data.nbytes - BLOCK + 1, "where a block of the source tile can start", "offset")
        if np.count_nonzero(starts % BLOCK):
            raise Fault(
                "alignment.gather-offset",
                f"the offset {starts[starts % BLOCK != 0][0]} is no multiple of {BLOCK} bytes",
            )
        places = row_places(starts, BLOCK).reshape(len(starts), starts.shape[1] * BLOCK // size, size)
        data = np.ascontiguousarray(source.data).view(np.uint8).take(places).view(NUMPY[dtype])[..., 0]
        return embed(data, source.undef.take(places // source.data.itemsize).max(-1), shape, origin)

    return Plan(site.tile(dtype, shape), run, [src, offset], uses_bits=True)


@op("tile.gather_mask", _GATHERABLE)
def gather_mask(site: Site, src: Tile, mask_pattern: MaskPattern, *, output_dtype: DataType | None = None) -> Plan:
    """The columns of `src` that a pattern picks."""
    matrices(site, src=src)
    dtype, taken, (rows, columns) = output_dtype or src.type.dtype, COLUMNS[mask_pattern], src.type.shape
    if dtype.get_bit() != src.type.dtype.get_bit():
        site.fail(
            "dtype.operand", f"keeps the bits, so `output_dtype` must be as wide as {src.type.dtype}, unlike {dtype}"
        )
    if columns % taken.step:
        site.fail(
            "syntax.shape", f"{mask_pattern.name} takes one column in {taken.step}, which does not divide {src.type}"
        )
    shape, origin = (rows, columns // taken.step), site.origin()

    def run(source: TileValue) -> TileValue:
        data, undef = track(source).corner()
        if len(data) > 1 and data.shape[1] < columns:
            raise Fault(
                "unsupported.gather", "a mask pattern over several partly valid rows is not simulated: use pl.fillpad"
            )
        return widened(embed(plain(data), undef[:, taken], shape, origin))

    def plain(data: Data) -> Data:
        return data[..., taken].view(data.dtype if same else NUMPY[dtype])

    same = dtype is src.type.dtype
    return Plan(site.tile(dtype, shape), batched(either(plain, run), on_elements(plain, 2)), [src], uses_bits=not same)


@op("tile.gather_compare", _COMPARABLE)
def gather_compare(
    site: Site,
    src: Tile,
    kvalue: Scalar,
    tmp: Scratch | None = None,
    *,
    cmp_mode: str | int = "eq",
    offset: int = 0,
    out_cols: int,
    count_dtype: DataType | None = None,
) -> Plan:
    """For each row, the flat indices of its matches, counted from `offset`; and a row of how many each has."""
    site.scratch(tmp)
    matrices(site, src=src)
    mode, on_a5 = site.choice("cmp_mode", cmp_mode, COMPARISONS), site.builder.arch == "a5"
    if mode != "eq" and (mode != "gt" or (src.type.dtype is DataType.INT32 and not on_a5)):
        site.fail(
            "dtype.architecture",
            f"{site.builder.arch} cannot gather {src.type.dtype} by {mode}: it has eq, and gt for floats",
        )
    if src.type.dtype not in _COMPARABLE[site.builder.arch]:
        site.fail("dtype.architecture", f"{site.builder.arch} cannot gather {src.type.dtype} by comparison")
    counted = count_dtype or DataType.INT32
    if out_cols < 1 or counted not in (DataType.INT32, DataType.UINT32):
        site.fail("syntax.argument", "needs a positive `out_cols`, and INT32 or UINT32 as `count_dtype`")
    (rows, columns), origin = src.type.shape, site.origin(f"{site.name} writes only as many indices as a row matches")

    def run(source: TileValue, wanted: Any) -> tuple[TileValue, TileValue]:
        data, undef = track(source).corner()
        doubt = undef.max(1, initial=getattr(wanted, "undef", 0))
        matches = COMPARISONS[mode](data, 0 if isinstance(wanted, Poison) else wanted) & (doubt == 0)[:, None]
        counts = within(matches.sum(1), out_cols + 1, "which `out_cols` has room for", "count of matches")
        lanes = 64  # On a5 the indices advance by whole registers of them, whatever the dtype of the values.
        stride = -(-data.shape[1] // lanes) * lanes if on_a5 else columns
        found, origins = np.zeros((rows, out_cols), np.int32), np.full((rows, out_cols), origin, np.int32)
        row, column = np.nonzero(matches)
        slots = row, matches.cumsum(1)[row, column] - 1
        found[slots], origins[slots] = offset + row * stride + column, 0
        origins[: len(doubt)] = np.where(doubt[:, None], doubt[:, None], origins[: len(doubt)])
        totals = embed(counts[None].astype(NUMPY[counted]), doubt[None], (1, rows), origin)
        return settle(found, found.shape, origins), widened(totals)

    types = site.tile(DataType.INT32, (rows, out_cols)), site.tile(counted, (1, rows))
    return Plan(types, run, [src, site.call("ir.element", kvalue, src.type.dtype)])


def _reader(site: Site, operand: Any, shape: Shape) -> Callable[..., TileValue]:
    """Reads a corner of a tensor or a tile. The compiler loads a tensor row by row, so it needs no room on chip."""
    if not isinstance(operand.type, TensorType):
        return lambda machine, tile: tile
    zeros = (0,) * len(shape)
    run = fetch(site, operand, tuple(map(literal, zeros)), shape).run
    return lambda machine, view: run(machine, view, zeros, None)


def _gather_along(site: Site, input: Any, dim: int, index: Any) -> Plan:
    shape, rank, dtype = static_shape(site, index.type.shape), len(input.type.shape), input.type.dtype
    site.same_rank(input, index=shape)
    _check_indices(site, input, index)
    if (rank, dim) not in ((2, 1), (2, -1)) and not (rank == 3 and -3 <= dim < 3):
        site.fail("syntax.shape", f"takes the last of two axes or any of three, not axis {dim} of {input.type}")
    axis = dim % rank
    if dtype not in _GATHERABLE[site.builder.arch] or (axis < rank - 1 and dtype.get_bit() != 32):
        site.fail("dtype.operand", f"takes FP32 and INT32, and on the last axis FP16 and INT16, but not {dtype}")
    if any(n != axis and (input.type.shape[n] or shape[n]) < shape[n] for n in range(rank)):
        site.fail("syntax.shape", f"off axis {axis}, the indices, a {index.type}, reach beyond {input.type}")
    reach = static_shape(site, (*shape[:axis], input.type.shape[axis], *shape[axis + 1 :]))
    read_source, read_index, origin = _reader(site, input, reach), _reader(site, index, shape), site.origin()

    def run(machine: Machine, source: Any, indices: Any) -> TileValue:
        tile, given = read_source(machine, source), defined(read_index(machine, indices))
        within(given, reach[axis], f"axis {axis} of the source")
        if isinstance(tile, np.ndarray) and given.shape == shape and rank == 2:  # One flat index is far quicker.
            taken: Data = tile.take(given + np.arange(len(given))[:, None] * tile.shape[1])
            return taken
        tile, places = track(tile), along(given, axis)
        return widened(embed(tile.data[places], tile.undef[places], shape, origin))

    def for_batch(_: object, source: Any, indices: Any) -> Any:
        stack = source.array if isinstance(source, Varying) and type(indices) is np.ndarray and rank == 2 else None
        if stack is None:
            return NotImplemented
        places = within(indices, reach[axis], "") + np.arange(len(indices))[:, None] * stack.shape[2]
        return Varying(stack.reshape(len(stack), -1).take(places, 1))

    reads = [each for each in (input, index) if isinstance(each.type, TensorType)]
    return Plan(site.tile(dtype, shape), batched(run, for_batch), [input, index], machine=True, reads=reads)


def _gather_flat(site: Site, input: Any, index: Tile) -> Plan:
    """The result has the shape and the valid region of `index`. Of a tensor, only the named elements are read."""
    matrices(site, index=index)
    index_dtype(site, index, DataType.INT32)
    dtype, shape, origin = input.type.dtype, index.type.shape, site.origin()
    if shape[1] * dtype.get_bit() % 256:
        site.fail("alignment.gather", f"a row of the result must be a multiple of 32 bytes, not {shape[1]} of {dtype}")
    in_memory = isinstance(input.type, TensorType)

    def run(machine: Machine, source: Any, indices: TileValue) -> TileValue:
        if in_memory:
            places = within(defined(indices), flat_size(source), f"the elements of {source.name}")
            return embed(*read_at(machine, site, source, places).corner(), shape, origin)
        tile = track(source)
        places = within(defined(indices), tile.data.size, "the elements of the source tile")
        return embed(tile.data.take(places), tile.undef.take(places), shape, origin)

    reads = [input] if in_memory else []
    return Plan(site.tile(dtype, shape), run, [input, index], machine=True, reads=reads)


def _check_flat(call: WrittenCall, dim: Any = None, index: Any = None, **_: Any) -> None:
    if isinstance(dim, Number) or (dim, index) == (None, None):
        if any(isinstance(each.type, TileType) and not each.type.tensor_level for each in call.operands):
            call.fail("syntax.level", "takes a tile only with flat indices; use pl.tile.gather and its relatives")
        return
    call.gives(valid=call.valid(index or dim))
    call.need("flat gather", "syntax.argument", "needs a `dim` with its `index`")


def _notes_flattening(call: WrittenCall, **_: Any) -> None:
    if call.tensor_level and len(getattr(getattr(call.result, "type", None), "shape", ())) > 2:
        call.known.flattened.add(call.result)


@op(
    "pl.gather tensor.gather",
    _GATHERABLE,
    traits=Trait.MIXES_LEVELS,
    checks=[keeps_whole, _notes_flattening, _check_flat],
)
def gather_tensor(
    site: Site,
    input: Tensor | Tile,
    dim: int | Tensor | Tile | None = None,
    index: Tensor | Tile | None = None,
    *,
    mask_pattern: MaskPattern | None = None,
    output_dtype: DataType | None = None,
    kvalue: Scalar | None = None,
    cmp_mode: str | int | None = None,
    out_cols: int | None = None,
    offset: int = 0,
    count_dtype: DataType | None = None,
) -> Any:
    """As `torch.gather`; or with no `dim` as `torch.take`; or as `tile.gather_mask` or `tile.gather_compare`."""
    forms = (dim, index), (mask_pattern, output_dtype), (kvalue, cmp_mode, out_cols, offset or None, count_dtype)
    source: Any = input
    if sum(any(each is not None for each in form) for form in forms) == 1:
        if isinstance(dim, int) and index is not None:
            return _gather_along(site, input, dim, index)
        flat: Any = index if dim is None else dim if index is None and isinstance(dim, Expr) else None
        if flat is not None:
            if isinstance(flat.type, TensorType):
                return site.call("*.gather", input, index=site.load(flat))
            return _gather_flat(site, input, flat)
        on_chip = isinstance(input.type, TileType)
        if mask_pattern is not None and not on_chip:
            return site.call("*.gather", site.load(source), mask_pattern=mask_pattern, output_dtype=output_dtype)
        if mask_pattern is not None:
            return gather_mask(site, source, mask_pattern, output_dtype=output_dtype)
        if kvalue is not None and cmp_mode is not None and out_cols is not None:
            tile = source if on_chip else site.load(source)
            return gather_compare(
                site, tile, kvalue, cmp_mode=cmp_mode, offset=offset, out_cols=out_cols, count_dtype=count_dtype
            )
    site.fail(
        "syntax.argument",
        "takes either `index`, with or without `dim`, or `mask_pattern`, or `kvalue`, `cmp_mode` and `out_cols`",
    )
