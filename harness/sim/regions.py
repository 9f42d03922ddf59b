"""The distinct windows of a buffer that tasks have held or touched, and which of them overlap.

A window is compared with its neighbours once, when it is first seen. After that, a dependency lookup or a race check
costs one dictionary lookup and a walk over the windows that really overlap it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from harness.ops.values import Data, show_box

if TYPE_CHECKING:
    from harness.ops.builder import Site
    from harness.sim.graph import Agent, Task
    from harness.sim.memory import View


class Footprint(NamedTuple):
    """The bytes of a window."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def end(self) -> int:
        return self.start + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides)) + self.itemsize  # noqa: B905


class Region:
    __slots__ = (
        "adders",
        "box",
        "conflicting",
        "footprint",
        "line",
        "near",
        "producers",
        "readers",
        "recorded",
        "touching",
        "writer",
    )

    footprint: Footprint
    box: tuple[tuple[int, int], ...] | None  # Its extent on each axis of the buffer, if it is a box of them.

    def __init__(self) -> None:
        # What the runtime knows: the tasks on record as its writers, the regions that it takes to overlap this one, and
        # those of them that have ever had a record.
        self.producers: Sequence[Task] = ()
        self.near: Sequence[Region] = ()
        self.conflicting: Sequence[Region] = ()
        self.recorded = False
        # What happened: the regions that share a byte with this one, and the accesses that later ones must follow.
        self.touching: Sequence[Region] = ()
        self.writer: tuple[Agent, Site, int] | None = None
        self.readers: dict[Agent, Site] | None = None
        self.adders: dict[Agent, Site] | None = None
        self.line: tuple[Agent, Site] | None = None  # The last core to write this cache line back.

    def enter_records(self) -> None:
        self.recorded = True
        for other in self.near:
            other.conflicting.append(self)  # type: ignore[attr-defined]


def region_of(view: View) -> Region:
    buffer = view.buffer
    if buffer.regions is None:
        assert buffer.whole is not None
        buffer.regions = Regions(buffer.data, buffer.whole)
    data = view.data
    view.region = region = buffer.regions.find((view.start, data.shape, data.strides, data.itemsize))
    return region


class Regions:
    """The regions of one buffer, indexed by their bounding rectangles in grids of power-of-two cells."""

    def __init__(self, data: Data, whole: Region) -> None:
        self._data = data
        self._row_bytes = max(1, data.shape[-1] * data.itemsize)
        self._known: dict[tuple[Any, ...], Region] = {}
        self._grids: dict[tuple[int, int], dict[tuple[int, int], list[Region]]] = {}
        self._add(whole, Footprint(0, data.shape, data.strides, data.itemsize))

    def find(self, key: tuple[Any, ...]) -> Region:
        return self._known.get(key) or self._add(Region(), Footprint(*key))

    def _add(self, region: Region, footprint: Footprint) -> Region:
        self._known[footprint] = region
        region.footprint, region.box = footprint, self._box(footprint)
        touching: list[Region] = []
        near: list[Region] = []
        region.touching, region.near, region.conflicting = touching, near, []
        if 0 in footprint.shape:
            return region
        top, bottom, left, right = self._rectangle(region)
        for other in dict.fromkeys(self._near(top, bottom, left, right)):
            touches = self._touch(region, other)
            if touches:
                touching.append(other)
                other.touching.append(region)  # type: ignore[attr-defined]
            if touches or _assumed_to_overlap(footprint, other.footprint):
                near.append(other)
                other.near.append(region)  # type: ignore[attr-defined]
        region.conflicting = [other for other in near if other.recorded]
        down, across = (bottom - top).bit_length(), (right - left).bit_length()
        self._grids.setdefault((down, across), {}).setdefault((top >> down, left >> across), []).append(region)
        return region

    def _near(self, top: int, bottom: int, left: int, right: int) -> Iterator[Region]:
        """A region is filed under its top left corner, and is no larger than a cell of its grid."""
        for (down, across), grid in self._grids.items():
            rows = range(max(0, (top >> down) - 1), (bottom >> down) + 1)
            columns = range(max(0, (left >> across) - 1), (right >> across) + 1)
            if len(rows) * len(columns) > len(grid):
                cells = [cell for cell in grid if cell[0] in rows and cell[1] in columns]
            else:
                cells = [(row, column) for row in rows for column in columns]
            for cell in cells:
                yield from grid.get(cell, ())

    def _rectangle(self, region: Region) -> tuple[int, int, int, int]:
        """First and last row, and first and last byte within a row."""
        top, left = divmod(region.footprint.start, self._row_bytes)
        bottom, right = divmod(region.footprint.end - 1, self._row_bytes)
        return (top, bottom, left, right) if region.box or top == bottom else (top, bottom, 0, self._row_bytes - 1)

    def _box(self, footprint: Footprint) -> tuple[tuple[int, int], ...] | None:
        data = self._data
        if footprint.itemsize != data.itemsize or footprint.strides != data.strides or not data.size:
            return None
        box, rest = [], footprint.start
        for extent, stride, limit in zip(footprint.shape, data.strides, data.shape, strict=True):
            first, rest = divmod(rest, stride)
            if first + extent > limit:
                return None
            box.append((first, first + extent))
        return tuple(box)

    def _touch(self, a: Region, b: Region) -> bool:
        if a.box and b.box:
            return all(low < end and start < high for (low, high), (start, end) in zip(a.box, b.box, strict=True))
        if a.footprint.end <= b.footprint.start or b.footprint.end <= a.footprint.start:
            return False
        memory = self._data.reshape(-1).view(np.uint8)
        first, second = (
            np.ndarray((*shape, itemsize), np.uint8, memory, start, (*strides, 1))
            for start, shape, strides, itemsize in (a.footprint, b.footprint)
        )
        return bool(np.shares_memory(first, second))

    def describe(self, region: Region) -> str:
        if region.box:
            return show_box([low for low, _ in region.box], region.footprint.shape)
        return f"bytes {region.footprint.start} to {region.footprint.end}"


def _row_major(footprint: Footprint) -> bool:
    strides = footprint.strides
    return strides[-1] == footprint.itemsize and list(strides) == sorted(strides, reverse=True)


def _assumed_to_overlap(a: Footprint, b: Footprint) -> bool:
    """The runtime compares boxes only between like views. Others conflict if their flat ranges meet."""
    alike = (a.strides, a.itemsize) == (b.strides, b.itemsize) and _row_major(a)
    return not alike and a.start < b.end and b.start < a.end


def covers(outer: Region, inner: Region) -> bool:
    if not (outer.box and inner.box):
        return False
    return all(low <= start and end <= high for (low, high), (start, end) in zip(outer.box, inner.box, strict=True))
