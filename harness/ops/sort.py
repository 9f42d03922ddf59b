"""Sorting, largest first. Its unit is a pair of 8 bytes: a value, padded to 4 bytes with zeros, and a 32-bit index.

A merge keeps the order of equal values. One undefined value leaves the order of its whole group undefined. The compiler
takes all of the result as valid, so what the card does not write is undefined.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from harness.card.batch import on_elements
from harness.card.values import NUMPY, Data, TileValue, all_defined, batched, either, embed, track, unbroadcast, widened
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.nodes import Const
from harness.ir.op import Trait
from harness.ops.builder import Site
from harness.ops.compiler_rules import keeps_whole
from harness.ops.elementwise import FLOATS
from harness.ops.indexing import index_dtype, matrices
from harness.ops.operands import Index, Scratch, Shape, Tile
from harness.ops.plan import Plan
from harness.ops.registry import Family
from harness.ops.written import WrittenCall

op = Family("Sorting")

PAIR = 8
BLOCK = 32
WAYS = 4


def _order(keys: Data) -> Data:
    return np.argsort(-keys.astype(np.float32), kind="stable")


def _order_of_pairs(pairs: Data) -> Data:
    order: Data = np.lexsort((pairs.view(np.uint32)[..., 1], -pairs[..., 0].astype(np.float32)))
    return order


def _moved(pairs: Data, order: Data) -> Data:
    """`pairs` is [..., pairs of a group, elements of a pair]."""
    *groups, count, width = pairs.shape
    places: Data = order + count * np.arange(math.prod(groups)).reshape(*groups, 1)
    return pairs.reshape(-1, width).take(places, 0)


def _rearranged(pairs: Data, undef: Data, order: Data) -> tuple[Data, Data]:
    data = _moved(pairs, order)
    if not np.count_nonzero(unbroadcast(undef)):
        return data, all_defined(data.shape)
    return data, np.maximum(_moved(undef, order), undef[..., :1].max(-2, keepdims=True, initial=0))


def _result(data: Data, undef: Data, shape: Shape, origin: int) -> TileValue:
    rows = len(data), math.prod(data.shape[1:])
    if rows[1] > shape[1]:
        raise Fault("out-of-bounds.sort", f"the pairs of a row take {rows[1]} elements, and the result has {shape[1]}")
    return widened(embed(data.reshape(rows), undef.reshape(rows), shape, origin))


def _takes_unsigned_indices(call: WrittenCall, idx: Any, **_: Any) -> None:
    if idx.type.dtype is not DataType.UINT32:
        call.fail(
            "dtype.indices",
            f"the indices must be UINT32, not {idx.type.dtype}; make them with `dtype=pl.UINT32`",
            recoverable=True,
        )


@op("*.sort32", FLOATS, traits=Trait.DECIDES | Trait.SORTS, checks=[_takes_unsigned_indices, keeps_whole])
def sort32(site: Site, src: Tile, idx: Tile) -> Plan:
    """Sorts each whole block of 32 in a row, largest first, into pairs of value and index.

    Of equal values, the smaller index comes first. Where the result is only twice as wide as `src`, those of FP16
    fit only if half of `src` is valid.
    """
    matrices(site, src=src, idx=idx)
    index_dtype(site, idx, DataType.UINT32, DataType.INT32)
    (rows, columns), element = src.type.shape, NUMPY[src.type.dtype]
    if idx.type.shape not in ((rows, columns), (1, columns)):
        site.fail("syntax.shape", f"needs an index for each element or each column of {src.type}, not a {idx.type}")
    half = PAIR // 2 // element.itemsize
    shape = rows, 2 * columns * (half if site.version.does("whole FP16 sorts") else 1)
    origin = site.origin(f"{site.name} sorts only whole blocks of {BLOCK} valid elements")

    def run(source: TileValue, index: TileValue) -> TileValue:
        source, index = track(source), track(index)
        groups = source.valid[0], source.valid[1] // BLOCK, BLOCK

        def grouped(array: Data) -> Data:
            return np.broadcast_to(array, (rows, columns))[: groups[0], : groups[1] * BLOCK].reshape(groups)

        pairs, undef = np.zeros((*groups, 2 * half), element), np.zeros((*groups, 2 * half), np.int32)
        pairs[..., 0], undef[..., 0] = grouped(source.data), grouped(source.undef)
        pairs.view(np.uint32)[..., 1], undef[..., half:] = grouped(index.data), grouped(index.undef)[..., None]
        return _result(*_rearranged(pairs, undef, _order_of_pairs(pairs)), shape, origin)

    def plain(source: Data, index: Data) -> Data:
        """Of one tile, or of a stack."""
        pairs = np.zeros((*np.broadcast_shapes(source.shape, index.shape), 2 * half), element)
        pairs[..., 0], pairs.view(np.uint32)[..., 1] = source, index
        groups = pairs.reshape(-1, BLOCK, 2 * half)
        return _moved(groups, _order_of_pairs(groups)).reshape(*pairs.shape[:-3], *shape)

    fills = columns % BLOCK == 0 and shape[1] == 2 * half * columns
    meaning = batched(either(plain, run), on_elements(plain, 2)) if fills else run
    behaviour = "whole FP16 sorts" if half > 1 else None
    return Plan(site.tile(src.type.dtype, shape), meaning, [src, idx], uses_bits=True, behaviour=behaviour)


def _heads(pairs: Data) -> Data:
    """Keys by which a stable sort is a merge: of a list that is not sorted, a value waits for any smaller before it."""
    return np.minimum.accumulate(pairs[..., 0], -1)


def _order_of_merge(pairs: Data) -> Data:
    """Each group is `WAYS` lists."""
    *groups, count, width = pairs.shape
    return _order(_heads(pairs.reshape(*groups, WAYS, count // WAYS, width)).reshape(*groups, count))


def _merge_blocks(site: Site, src: Tile, block_len: Index) -> Plan:
    width = PAIR // NUMPY[src.type.dtype].itemsize
    origin = site.origin(f"{site.name} merges only whole groups of {WAYS} blocks")

    def checked(length: int) -> int:
        if length < 1 or length % 64 or WAYS * length > src.type.shape[1]:
            site.fail(
                "syntax.argument", f"`block_len` is {length}, not a multiple of 64 that fits {WAYS} times in {src.type}"
            )
        return length

    def run(source: TileValue, length: int) -> TileValue:
        source = track(source)
        rows, groups = source.valid[0], source.valid[1] // (WAYS * checked(length))
        count = WAYS * length // width
        pairs, undef = (
            each[:, : groups * count * width].reshape(rows, groups, count, width) for each in source.corner()
        )
        return _result(*_rearranged(pairs, undef, _order_of_merge(pairs)), src.type.shape, origin)

    def plain(source: Data, length: int) -> Data:
        """Of one tile, or of a stack."""
        groups = source.reshape(-1, WAYS * length // width, width)
        return _moved(groups, _order_of_merge(groups)).reshape(source.shape)

    fills = isinstance(block_len, Const) and src.type.shape[1] % (WAYS * checked(block_len.value)) == 0
    meaning = batched(either(plain, run), on_elements(plain, 2)) if fills else run
    return Plan(site.tile(src.type.dtype, src.type.shape), meaning, [src, block_len], uses_bits=True)


def _merge_lists(site: Site, lists: list[Tile], tmp: Scratch | None, exhausted: bool) -> Plan:
    site.scratch(tmp)
    dtype, total = site.same_dtype(*lists, *[tmp] if tmp else []), sum(each.type.shape[1] for each in lists)
    shape, width = tmp.type.shape if tmp else (1, total), PAIR // NUMPY[dtype].itemsize
    if shape[:-1] != (1,) or shape[-1] < total:
        site.fail(
            "syntax.scratch",
            f"the scratch tile gives the result its shape, so it must be [1, {total}] or wider, not {list(shape)}",
        )
    origin = site.origin(f"{site.name} writes nothing after the last pair that it merges")

    def run(*sources: Any) -> TileValue:
        corners = [[each.reshape(-1) for each in track(source).corner()] for source in sources]
        datas, undefs = (
            [each[n][: each[n].size // width * width].reshape(-1, width) for each in corners] for n in (0, 1)
        )
        order = _order(np.concatenate([_heads(each) for each in datas]))
        data, undef = _rearranged(np.concatenate(datas), np.concatenate(undefs), order)
        stop = len(order)
        if exhausted and stop:  # The card stops as it takes the last pair of any list.
            stop = int(np.isin(order, np.cumsum([len(each) for each in datas]) - 1).argmax()) + 1
        return _result(data[None, :stop], undef[None, :stop], shape, origin)

    return Plan(site.tile(dtype, shape), run, lists, uses_bits=True)


@op("*.mrgsort", FLOATS, traits=Trait.DECIDES | Trait.SORTS, checks=[keeps_whole])
def mrgsort(
    site: Site,
    src0: Tile,
    src1: Tile | None = None,
    src2: Tile | None = None,
    src3: Tile | None = None,
    tmp: Scratch | None = None,
    exhausted: bool = False,
    *,
    block_len: Index | None = None,
) -> Plan:
    """Merges each four sorted blocks of `block_len` elements in one row of pairs, or two to four sorted rows."""
    lists = [each for each in (src0, src1, src2, src3) if each is not None]
    if any(each.type.shape[:-1] != (1,) for each in lists):
        site.fail("syntax.shape", f"merges single rows of pairs, not {' and '.join(str(each.type) for each in lists)}")
    if block_len is None and len(lists) > 1:
        return _merge_lists(site, lists, tmp, exhausted)
    if block_len is None or len(lists) > 1 or tmp is not None or exhausted:
        site.fail("syntax.argument", "takes either one row and `block_len`, or two to four rows")
    return _merge_blocks(site, src0, block_len)
