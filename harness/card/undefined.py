"""Undefined memory: the numbers by which a run tracks it (see `values`), its map in a buffer, and its findings."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from harness.card.cells import Cells, Grid
from harness.card.values import LAST_STORE_ID, ORIGIN_BITS, SOURCE_MASK, Data, repeated, unbroadcast
from harness.core.finding import Fault, Finding
from harness.core.ranges import show_ranges
from harness.ir.nodes import Loc

_SHOWN = 6  # Findings for one output.


class UndefinedSource(NamedTuple):
    """A place that leaves memory undefined. `what` says how, and completes "It was born here, where ..."."""

    loc: Loc
    what: str


class Origins:
    """Gives a number to each source, and an id to each store. The copies of an inlined helper share theirs."""

    def __init__(self, cleared: frozenset[UndefinedSource] = frozenset()) -> None:
        self._sources: dict[UndefinedSource, int] = {}
        self._stores: dict[Loc, int] = {}
        self._cleared = cleared  # Sources that give zeros instead.

    def number(self, loc: Loc, what: str) -> int:
        if UndefinedSource(loc, what) in self._cleared:
            return 0
        if len(self._sources) == SOURCE_MASK:
            raise Fault(
                "unsupported.too-many-ops",
                f"the source has more than {SOURCE_MASK} ops, which is the simulator's limit",
            )
        return self._sources.setdefault(UndefinedSource(loc, what), len(self._sources) + 1)

    def store_id(self, loc: Loc) -> int:
        """When the ids run out, later stores share the last, which names none of them."""
        return min(self._stores.setdefault(loc, len(self._stores) + 1), LAST_STORE_ID)

    def source(self, origin: int) -> UndefinedSource:
        return list(self._sources)[(origin & SOURCE_MASK) - 1]

    def store(self, origin: int) -> str | None:
        """Where an undefined element was stored, in words, or None if it never was."""
        if not (store_id := origin >> ORIGIN_BITS):
            return None
        return "another line" if store_id == LAST_STORE_ID else str(list(self._stores)[store_id - 1])


class OriginMap:
    """The origins of a buffer that is partly undefined. Windows are given as `Cells` takes them.

    A buffer is often filled tile by tile before anything reads it. Until then, only the starts of those tiles are kept.
    """

    __slots__ = ("_grid", "_is_new", "_kept", "last_defined", "undefined_bytes")

    def __init__(self, size: int, origin: int) -> None:
        self._kept, self._is_new = Cells(size, origin), bool(origin)
        self._grid: Grid | None = None  # Has the tiles that are defined, and that `_kept` does not yet show.
        self.undefined_bytes = size if origin else 0
        self.last_defined: Data | None = None  # A window that is often stored again at once.

    @property
    def _cells(self) -> Cells:
        grid, self._grid, self._is_new = self._grid, None, False
        if grid and grid.touched:
            self._kept.fill_each(np.array([*grid.touched]), grid.tile, 0)
        return self._kept

    def get(self, start: int, data: Data) -> Data | None:
        """The origin of each element, or None if all are defined. It is not to be written: it may repeat its items."""
        cells = self._cells
        if not np.count_nonzero(cells.under(start, data)):
            return None
        if data.strides[-1] == data.itemsize:
            rows = cells.by_row(start, data)
            if rows.shape[-1] == 1 or not np.count_nonzero(rows != rows[..., :1]):
                return repeated(rows[..., :1].copy(), data.shape)
            if cells.grain % data.itemsize == 0:
                return rows.repeat(cells.grain // data.itemsize, -1)
        origins: Data = cells.by_element(start, data).max(-1)
        return origins

    def are_defined(self, starts: Data, data: Data) -> bool:
        """Of the windows like `data` at each of `starts`."""
        return not np.count_nonzero(self._cells.under_each(starts, data))

    def define(self, start: int, data: Data) -> None:
        self.last_defined = data
        if self._is_new:
            grid = self._grid = self._grid or Grid(data)
            if grid.has_tile(start, data):
                self.undefined_bytes -= data.nbytes * (start not in grid.touched)
                grid.touched.add(start)
                return
        cells = self._cells.under(start, data)
        self.undefined_bytes -= int(np.count_nonzero(cells)) * self._cells.grain
        cells.fill(0)

    def define_each(self, starts: Data, data: Data) -> None:
        """The windows like `data` at each of `starts`, which share no byte."""
        if undefined := int(np.count_nonzero(self._cells.under_each(starts, data))):
            self.undefined_bytes -= undefined * self._cells.grain
            self._cells.fill_each(starts, data, 0)

    def set(self, start: int, data: Data, origins: Data) -> None:
        """`origins` broadcasts to the window. Where it has one for each row, the cells can stay large."""
        if origins.shape[-1] == 1 and data.strides[-1] == data.itemsize:
            cells = self._cells.by_row(start, data)
        else:
            cells, origins = self._cells.by_element(start, data), origins[..., None]
        before, self.last_defined = np.count_nonzero(cells), None
        cells[...] = origins
        self.undefined_bytes += int(np.count_nonzero(cells) - before) * self._cells.grain


def by_rows(origins: Data) -> Data:
    """One origin for each row if that says all, and otherwise these."""
    first = origins[..., :1]
    return first if origins.strides[-1] == 0 or not np.count_nonzero(origins != first) else origins


def distinct(origins: Data) -> list[int]:
    """In rising order, without 0. Only the first of each run is sorted, as a tensor may be huge."""
    flat = unbroadcast(origins).reshape(-1)
    firsts = np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])
    return sorted(set(firsts.tolist()) - {0})


def finding(table: Origins, name: str, origin: int, mask: Data) -> Finding:
    """`mask` has the elements of the output `name` whose origin is `origin`."""
    source, store = table.source(origin), table.store(origin)
    which = f"{np.count_nonzero(mask)} of the {mask.size} elements of {name!r}"
    values = {"output": name, "elements": int(np.count_nonzero(mask))}
    if store:
        message = f"undefined memory reached {which}: {show_ranges(mask)}. It was born here, where {source.what}"
        return source.loc.finding("uninitialized.output", f"{message}, and was stored at {store}", values=values)
    message = f"nothing stored {which}: {show_ranges(mask)}. A card leaves stale memory there, as {source.what}"
    return source.loc.finding("unwritten.output", message, values=values)


def explain(table: Origins, name: str, origins: Data, compared: Data | bool = True) -> list[Finding]:
    masks = ((origin, (origins == origin) & compared) for origin in distinct(origins))
    return list(islice((finding(table, name, origin, mask) for origin, mask in masks if mask.any()), _SHOWN))
