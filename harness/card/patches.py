"""Tiles of a batch that are filled piece by piece. It is `values.Overlay` for several iterations at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import is_
from typing import Any, TypeGuard

import numpy as np

from harness.card import batch
from harness.card.batch import Indices, Varying, arrays, is_row_major
from harness.card.speculation import Speculation
from harness.card.values import Data, Extents, Partial, checked_box, settle, settled

_MOST = 1024  # Patches that may wait.


@dataclass(eq=False, slots=True)
class _Patch:
    items: list[int]  # The iterations that write it.
    where: tuple[slice, ...]
    data: Data  # A stack with one part for each, or with one for all.
    undef: Data | None = None  # Its origins, which are the same for all.


class Patched(Varying):
    """The tiles of the iterations `items`. They are put together when first used, so a branch does not copy them.

    Each iteration's first patch covers its tile.
    """

    __slots__ = ("dtype", "items", "patches", "shape")

    def __init__(self, items: list[int], shape: Extents, dtype: np.dtype[Any], patches: tuple[_Patch, ...]) -> None:
        self._each = self._array = None
        self.items, self.shape, self.dtype, self.patches = items, shape, dtype, patches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._each or () if self.array is None else self._array)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def is_stacked(self) -> bool:
        return self.array is not None

    @property
    def array(self) -> Data | None:
        if self._array is None:
            self._put_together()
        return super().array

    def with_patches(self, items: list[int], patches: tuple[_Patch, ...]) -> Patched:
        return Patched(items, self.shape, self.dtype, patches)

    def _put_together(self) -> None:
        stack, places = np.empty((len(self), *self.shape), self.dtype), {x: n for n, x in enumerate(self.items)}
        is_defined = all(each.undef is None for each in self.patches)
        origins: Any = None if is_defined else np.zeros(stack.shape, np.int32)
        for patch in self.patches:
            items, where, data, undef = patch.items, patch.where, patch.data, patch.undef
            rows: Any = slice(None) if items == self.items else [places[item] for item in items if item in places]
            if type(rows) is list and len(rows) < len(data):
                data = data[[item in places for item in items]] if rows else data[:0]
            stack[(rows, *where)] = data
            if origins is not None:
                origins[(rows, *where)] = 0 if undef is None else undef
        if origins is not None and np.count_nonzero(origins):
            self._each, self._array = [settle(x, self.shape, y) for x, y in zip(stack, origins, strict=True)], False
        else:
            self._array = stack


def _as_patched(tile: Any, items: list[int]) -> Patched | None:
    if type(tile) is Patched and type(tile._array) is not np.ndarray and len(tile.patches) < _MOST:
        return tile
    if isinstance(tile, Partial) and tile.valid == tile.data.shape:
        return Patched(items, tile.valid, tile.data.dtype, (_Patch(items, (), tile.data[None], tile.undef),))
    is_stack = isinstance(tile, Varying) and (tile.is_stacked or (type(tile) is Varying and tile.array is not None))
    if type(tile) is not np.ndarray and not is_stack:
        return None
    stack: Any = tile.array if isinstance(tile, Varying) else tile[None]
    return Patched(items, stack.shape[1:], stack.dtype, (_Patch(items, (), stack),))


def pasting(speculation: Speculation, whole: Any, part: Any, at: Any) -> Any:
    """The batched form of writing a defined tile, or an element, into a tile."""
    items = speculation.group.items
    if (given := arrays([part])) is None or (target := _as_patched(whole, items)) is None:
        return NotImplemented
    extents = given[0].shape[isinstance(part, Varying) :] or (1,) * len(target.shape)
    data = given[0].reshape(-1, *extents)
    if type(at) is Indices:
        boxes = (checked_box("the tile", each, extents, target.shape) for each in at)
        new = [_Patch([items[n]], box, data[n % len(data)][None]) for n, box in enumerate(boxes)]
    else:
        new = [_Patch(items, checked_box("the tile", at, extents, target.shape), data)]
    if extents == target.shape and type(at) is tuple:
        return target.with_patches(items, (*new,))
    return target.with_patches(items, (*target.patches, *new))


def joined(parts: Sequence[tuple[Data, Any]], groups: Sequence[list[int]], items: list[int]) -> Any:
    """As `batch.joined`. If a branch has patched a tile, the patches of both are joined instead of the tiles."""
    parts = [(places, settled(x)) for places, x in parts]
    (_, one), (_, other) = parts
    if (_is_pending(one) and _lies_as_a_copy(other)) or (_is_pending(other) and _lies_as_a_copy(one)):
        first, second = _as_patched(one, groups[0]), _as_patched(other, groups[1])
        if first is not None and second is not None and (both := _joined(first, second, items)) is not None:
            return both
    return batch.joined(parts, len(items))


def taken(value: Any, positions: Data, items: list[int]) -> Any:
    """The value in the iterations `items`, which are at these positions."""
    if not isinstance(value, Varying):
        return value
    return value.with_patches(items, value.patches) if _is_pending(value) else value.take(positions)


def _is_pending(tile: Any) -> TypeGuard[Patched]:
    return type(tile) is Patched and tile._array is None


def _lies_as_a_copy(tile: Any) -> bool:
    """The order of a later sum may depend on the layout, so that must not change."""
    if type(tile) is Patched:
        return True
    data = tile.array if isinstance(tile, Varying) else tile.data if isinstance(tile, Partial) else tile
    return type(data) is np.ndarray and is_row_major(data) and not hasattr(tile, "bits")


def _joined(first: Patched, second: Patched, items: list[int]) -> Patched | None:
    """None if a patch that only one of them has would reach the iterations of the other."""
    ours, theirs = first.patches, second.patches
    shared = sum(takewhile(bool, map(is_, ours, theirs)))
    for side in (first, second):
        for patch in side.patches[shared:]:
            if patch.items is not side.items and not set(side.items).issuperset(patch.items):
                return None
    return first.with_patches(items, ours + theirs[shared:]) if first.dtype == second.dtype else None
