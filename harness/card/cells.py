"""A number for each byte of a buffer, stored once for each cell of neighbouring bytes.

Cells are as large as the windows so far allow, so a buffer that is handled in tiles needs few of them.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from harness.card.values import Data, Extents, everywhere


@lru_cache(maxsize=4096)
def _stretches(shape: Extents, strides: Extents, itemsize: int) -> tuple[int, list[int], list[int]]:
    """A window as stretches of neighbouring bytes: the length of each, and the shape and strides of their grid."""
    length = itemsize
    extents: list[int] = []
    steps: list[int] = []
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if stride == length and not extents:
            length *= extent
        elif extent > 1:
            extents.append(extent)
            steps.append(stride)
    return length, extents[::-1], steps[::-1]


def are_disjoint(windows: Iterable[tuple[Data, Data]]) -> bool:
    """Whether no byte is in two of them. Each pair has several starts, and a window like those that start there."""
    firsts, lengths = [], []
    for starts, data in windows:
        length, extents, steps = _stretches(data.shape, data.strides, data.itemsize)
        for extent, step in zip(extents, steps, strict=True):
            starts = np.add.outer(starts, np.arange(0, extent * step, step))
        firsts.append(starts.ravel())
        lengths.append(length)
    begins = np.concatenate(firsts)
    ends = begins + np.repeat(lengths, [len(each) for each in firsts])
    begins.sort()
    ends.sort()
    return not np.count_nonzero(begins[1:] < ends[:-1])


class Grid:
    """Tiles like `data` that lie side by side from a buffer's start. Two share bytes only if they start alike."""

    __slots__ = ("_axes", "_last", "_layout", "tile", "touched")

    def __init__(self, data: Data) -> None:
        self.tile, self._layout = data, (data.shape, data.strides, data.itemsize)
        length, extents, steps = _stretches(*self._layout)
        self._axes = [*zip(extents, steps, strict=True), (length, 1)]
        self._last = -1  # The start of the last tile, which is often asked about again.
        self.touched: set[int] = set()  # The starts of some tiles, for its user to keep.

    def has_tile(self, start: int, data: Data) -> bool:
        """Whether the window starts at a multiple of its extent on each axis, and does not run into the next row."""
        if (data.shape, data.strides, data.itemsize) != self._layout:
            return False
        if start == self._last:
            return True
        room, rest = math.inf, start
        for extent, step in self._axes:
            if step <= 0:
                return False
            index, rest = divmod(rest, step)
            if index % extent or (index + extent) * step > room:
                return False
            room = step
        self._last = start
        return True


class Cells:
    """A window is given as its elements, `data`, and how many bytes into the buffer they `start`. It is not empty.

    The arrays that are returned can be written, until a later call makes the cells smaller.
    """

    __slots__ = ("_layouts", "grain", "numbers")

    def __init__(self, size: int, number: int = 0) -> None:
        self.grain = size  # The bytes in a cell.
        self.numbers = np.array([number], np.int32)
        self._layouts: dict[tuple[object, ...], tuple[Extents, Extents]] = {}

    def under(self, start: int, data: Data) -> Data:
        """The cells of a window, in no particular arrangement."""
        key = data.shape, data.strides, data.itemsize
        layout = self._layouts.get(key)
        if layout is None or start % self.grain:
            layout = self._layouts[key] = self._layout(start, *_stretches(*key))
        (shape, strides), first = layout, start // self.grain
        if len(shape) == 1:
            return self.numbers[first : first + shape[0]]
        return np.ndarray(shape, np.int32, self.numbers, first * 4, strides)

    def under_each(self, starts: Data, data: Data) -> Data:
        """A copy of the cells of the windows like `data` at each of `starts`."""
        cells: Data = self._everywhere(starts, data)[starts // self.grain]
        return cells

    def fill_each(self, starts: Data, data: Data, number: int) -> None:
        self._everywhere(starts, data)[starts // self.grain] = number

    def _everywhere(self, starts: Data, data: Data) -> Data:
        """For each cell, those of a window like `data` that starts there."""
        shape, strides = self._layout(math.gcd(*starts.tolist()), *_stretches(data.shape, data.strides, data.itemsize))
        return everywhere(self.numbers, self.numbers.dtype, shape, strides)

    def by_row(self, start: int, data: Data) -> Data:
        """The cells of a window whose rows are contiguous: its own axes, but with cells along the last."""
        shape, strides = self._layout(start, data.shape[-1] * data.itemsize, data.shape[:-1], data.strides[:-1])
        return np.ndarray(shape, np.int32, self.numbers, start // self.grain * 4, strides)

    def by_element(self, start: int, data: Data) -> Data:
        """The cells of a window: its own axes, and one more over the cells of each element."""
        shape, strides = self._layout(start, data.itemsize, data.shape, data.strides)
        return np.ndarray(shape, np.int32, self.numbers, start // self.grain * 4, strides)

    def _layout(self, start: int, length: int, extents: Sequence[int], steps: Sequence[int]) -> tuple[Extents, Extents]:
        grain = math.gcd(self.grain, start, length, *steps)
        if grain < self.grain:
            self._split(grain)
        return (*extents, length // grain), (*[step // grain * 4 for step in steps], 4)

    def _split(self, grain: int) -> None:
        """Cells that hold 0 are not written, so the untouched part of a large buffer takes no memory."""
        old = self.numbers[:, None]
        finer = np.zeros((len(old), self.grain // grain), np.int32)
        if (held := np.flatnonzero(old)).size:
            finer[held] = old[held]
        self.grain, self.numbers, self._layouts = grain, finer.reshape(-1), {}
