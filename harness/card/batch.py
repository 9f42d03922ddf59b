"""The values of a batch: several iterations, such as the blocks of a launch, that run in lockstep (see `sim.batching`).

A value that is the same in all the iterations is an ordinary value, and any other is `Varying`. An op may have a
*batched form* for such inputs, such as those below. It takes the `Speculation` and the inputs. It gives the very bits
that the op gives for each iteration, or else `NotImplemented`, and then the op is called once for each iteration.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from harness.card.memory import View
from harness.card.undefined import OriginMap
from harness.card.values import Data, Extents, Tracked, corner, embed, everywhere

_LARGEST_INDEX = 1 << 31  # The product of two smaller integers fits in an index array.
_INDEX_DTYPES = frozenset(map(np.dtype, (np.int64, np.bool_)))

_LARGEST_COPIED = 128 << 10  # A larger stack is not copied to change a part of it.
LARGEST_GATHERED = 16 << 10
Form = Callable[..., Any]


class Varying:
    """One value for each iteration: as a list, as an array whose first axis is the iteration, or as both.

    An array holds plain tiles of one layout, or NumPy scalars, or it is an *index array* of small integers or booleans.
    """

    __slots__ = ("_array", "_bounds", "_each")

    def __init__(self, values: list[Any] | Data) -> None:
        self._each: list[Any] | None = values if isinstance(values, list) else None
        self._array: Any = None if type(values) is list else values  # False once the list is found to make no array.
        self._bounds: tuple[int, int] | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._each or (self._array.tolist() if self.is_index else self._array))

    def __len__(self) -> int:
        return len(self._each or self._array)

    @property
    def each(self) -> list[Any]:
        self._each = self._each or list(iter(self))
        return self._each

    @property
    def is_stacked(self) -> bool:
        return type(self._array) is np.ndarray

    @property
    def is_index(self) -> bool:
        """Of one that has an array."""
        return bool(self._array.ndim == 1 and self._array.dtype in _INDEX_DTYPES)

    @property
    def array(self) -> Data | None:
        if self._array is None:
            self._array = _stacked(self.each)
        return None if self._array is False else self._array

    def to_store(self, later: dict[object, Any]) -> Data | None:
        """Its stack, which may be filled only when each of `later` is told to `compute`."""
        return self.array

    def bounds(self) -> tuple[int, int]:
        """The least and the greatest of integers. For so few, Python is quicker than NumPy."""
        if self._bounds is None:
            each = self._each = self._each or self._array.tolist()
            each = sorted(each)  # Quicker than `min` and `max`, as it compares integers directly.
            self._bounds = each[0], each[-1]
        return self._bounds

    def take(self, positions: Data) -> Any:
        """The value in some of the iterations."""
        if type(self._array) is np.ndarray and is_row_major(self._array):
            if len(positions) == 1 and self.is_index:
                return self._array.item(positions[0])
            return Varying(self._array[positions])
        each = self.each
        return varying([each[position] for position in positions.tolist()])


class Indices(Varying):
    """A list of offsets or extents, of which some vary."""

    __slots__ = ("parts", "size")

    def __init__(self, parts: Sequence[Any], size: int) -> None:
        self._each, self._array, self.parts, self.size = None, False, parts, size

    def __iter__(self) -> Iterator[Any]:
        return zip(*(column(part, self.size) for part in self.parts), strict=True)


class Strided(NamedTuple):
    """Windows of one layout in the memory of a buffer. Each starts at one of `starts`, in bytes."""

    memory: Data
    starts: Data
    first: Data  # One that lies anywhere in it, and shows the layout.

    def one(self, position: int) -> Data:
        first = self.first
        window: Data = np.ndarray(first.shape, first.dtype, self.memory, self.starts[position], first.strides)
        return window

    def gather(self, positions: slice = slice(None)) -> Data:
        """A stack of copies, whose axes lie in memory in the same order."""
        first, places = self.first, self.starts[positions] // self.first.itemsize
        if is_row_major(first):
            stack: Data = everywhere(self.memory, first.dtype, first.shape, first.strides)[places]
            return stack
        order = sorted(range(first.ndim), key=lambda axis: -first.strides[axis])
        turned = first.transpose(order)
        copies = everywhere(self.memory, first.dtype, turned.shape, turned.strides)[places]
        restored: Data = copies.transpose(0, *(order.index(axis) + 1 for axis in range(first.ndim)))
        return restored

    def scatter(self, tiles: Data | list[Data], positions: slice) -> None:
        first, tiles = self.first, tiles[positions]
        windows = everywhere(self.memory, first.dtype, first.shape, first.strides)
        places = self.starts[positions] // first.itemsize
        for place, tile in zip(places, tiles, strict=True) if isinstance(tiles, list) else [(places, tiles)]:
            windows[place] = tile


class Lazy(Varying):
    """Large plain tiles, which are left where they lie in a buffer. They get this `dtype` when they are used."""

    __slots__ = ("dtype", "source")

    def __init__(self, source: Strided, dtype: np.dtype[Any]) -> None:
        self._each, self._array, self.source, self.dtype = None, None, source, dtype

    def __iter__(self) -> Iterator[Any]:
        return iter(self._each or (self.source.one(n).astype(self.dtype, copy=False) for n in range(len(self))))

    def __len__(self) -> int:
        return len(self.source.starts)

    @property
    def array(self) -> Data:
        if self._array is None:
            self._array = self.source.gather().astype(self.dtype, copy=False)
        stack: Data = self._array
        return stack

    def take(self, positions: Data) -> Any:
        return Lazy(self.source._replace(starts=self.source.starts[positions]), self.dtype)

    def moved(self, move: Callable[[Data], Data]) -> Any:
        """`move` takes a stack. If it gives a view, the tiles can still be left where they lie."""
        memory, starts, first = self.source
        if (stack := move(first[None])) is NotImplemented or not np.may_share_memory(stack, first):
            return NotImplemented
        if stack.size < first.size:
            starts = starts + (stack.__array_interface__["data"][0] - first.__array_interface__["data"][0])
        return Lazy(Strided(memory, starts, stack[0]), self.dtype)


class Padded(Varying):
    """Tiles of `shape` whose valid regions are `corners`, as `values.embed` makes them. They share `undef`."""

    __slots__ = ("corners", "made", "origin", "shape", "undef")

    def __init__(self, corners: Varying, shape: Extents, origin: int, undef: Data | None = None) -> None:
        self._each, self._array = None, False
        self.corners, self.shape, self.origin, self.undef = corners, shape, origin, undef
        self.made: Callable[[], Iterator[Any]] | None = None  # Gives the tiles, if they have another layout.

    def __iter__(self) -> Iterator[Any]:
        undef = 0 if self.undef is None else self.undef
        tiles = self.made() if self.made else (embed(each, undef, self.shape, self.origin) for each in self.corners)
        return iter(self._each or tiles)

    def __len__(self) -> int:
        return len(self.corners)


class Windows(Varying):
    """Windows of one shape that lie inside `view`, and start at `offsets`."""

    __slots__ = ("offsets", "shape", "source", "view")

    def __init__(self, view: View, offsets: Indices, shape: Extents, starts: Data) -> None:
        self._each, self._array, self.view, self.offsets, self.shape = None, False, view, offsets, shape
        self.source = Strided(view.buffer.data, starts, view.data[corner(shape)])

    def __iter__(self) -> Iterator[Any]:
        self._each = self._each or [self.view.window(at, self.shape) for at in self.offsets]
        return iter(self._each)

    def are_defined(self) -> bool:
        if not isinstance(undef := self.view.buffer.undef, OriginMap):
            return not undef
        return undef.are_defined(self.source.starts, self.source.first)

    def tiles(self) -> Varying:
        """What they hold. Small windows are copied into a stack, and large ones are left where they lie."""
        source = self.source
        return Varying(source.gather()) if source.first.nbytes <= LARGEST_GATHERED else Lazy(source, source.first.dtype)


def windows(view: Any, at: Any, shape: Any) -> Any:
    """The batched form of `View.window`, for whole windows of a view that is all valid."""
    if type(view) is Windows and type(at) is tuple and not any(at) and shape == view.shape:
        return view
    if type(view) is not View or view.valid or type(at) is not Indices or type(shape) is not tuple:
        return NotImplemented
    data, fixed, varied = view.data, view.start, None
    if fixed % data.itemsize or not is_row_major(data):
        return NotImplemented
    for offset, extent, limit, stride in zip(at.parts, shape, data.shape, data.strides, strict=True):
        if type(offset) is int:
            low, high, fixed = offset, offset, fixed + offset * stride
        elif type(offset) is Varying and (array := offset.array) is not None:
            (low, high), varied = offset.bounds(), array * stride if varied is None else varied + array * stride
        else:
            return NotImplemented
        if low < 0 or not 0 < extent <= limit - high:
            return NotImplemented
    return NotImplemented if varied is None else Windows(view, at, shape, varied + fixed)


def is_row_major(data: Data) -> bool:
    """Whether a copy of it, or a result that is computed from it, lies in memory row after row."""
    if data.flags.c_contiguous:
        return True
    steps = [stride for stride, extent in zip(data.strides, data.shape, strict=True) if extent > 1]
    return steps == sorted(steps, reverse=True) and 0 not in steps


def _stacked(values: list[Any]) -> Any:
    first = values[0]
    if len(set(map(type, values))) > 1:
        return False
    if type(first) is np.ndarray:  # The order of a later sum may depend on the layout, so that must not change.
        is_alike = len({(each.strides, each.dtype) for each in values}) == 1 and is_row_major(first)
    elif type(first) is int:
        is_alike = min(values) > -_LARGEST_INDEX and max(values) < _LARGEST_INDEX
    else:
        is_alike = isinstance(first, bool | np.generic)
    return np.array(values) if is_alike else False


def varying(values: list[Any]) -> Any:
    """The value that is `values[n]` in the nth iteration."""
    first = values[0]
    if type(first) is int and set(map(type, values)) == {int}:
        return first if values.count(first) == len(values) else Varying(values)
    return first if all(map(is_, values, repeat(first))) else Varying(values)


def column(value: Any, size: int) -> Iterable[Any]:
    """The value in each iteration."""
    return value if isinstance(value, Varying) else repeat(value, size)


def indices(parts: Sequence[Any], size: int) -> Any:
    """A list of scalars as an op takes it. Often one that may vary, such as a valid extent, is the same in a batch."""
    parts = [varying(x.each) if type(x) is Varying and (each := x.each)[0] == each[-1] else x for x in parts]
    return Indices(parts, size) if Varying in map(type, parts) else tuple(parts)


def joined(parts: Sequence[tuple[Data, Any]], size: int) -> Any:
    """The value that each group of iterations has given, at the positions of that group."""
    (_, first), (_, second) = parts
    if first is second:
        return first
    stacks: list[Any] = [each.array if type(each) is Varying and each.is_stacked else each for _, each in parts]
    if all(type(each) is np.ndarray and each.nbytes <= _LARGEST_COPIED and is_row_major(each) for each in stacks):
        shapes = {stack.shape[type(each) is Varying :] for stack, (_, each) in zip(stacks, parts, strict=True)}
        if len(shapes) == 1 and () not in shapes and stacks[0].dtype == stacks[1].dtype:
            whole = np.empty((size, *shapes.pop()), stacks[0].dtype)
            whole[parts[0][0]], whole[parts[1][0]] = stacks
            return Varying(whole)
    values: list[Any] = [None] * size
    for positions, value in parts:
        for position, each in zip(positions.tolist(), column(value, len(positions)), strict=True):
            values[position] = each
    return varying(values)


def arrays(values: Iterable[Any]) -> list[Any] | None:
    """Each value as NumPy takes it. None if one is tracked, or makes no array."""
    found = []
    for value in values:
        if isinstance(value, Varying):
            if (value := value.array) is None:
                return None
        elif isinstance(value, Tracked) or (type(value) is int and abs(value) >= _LARGEST_INDEX):
            return None
        found.append(value)
    return found


def on_integers(compute: Callable[..., Data], limit: int | None = None) -> Form:
    """For scalars. `compute` works on index arrays, and is right wherever its result is within `limit` of 0."""
    most = min(limit or _LARGEST_INDEX, _LARGEST_INDEX)

    def form(_: object, *inputs: Any) -> Any:
        if (given := arrays(inputs)) is None:
            return NotImplemented
        result = Varying(compute(*given))
        return result if limit is None or (-most < result.bounds()[0] and result.bounds()[1] < most) else NotImplemented

    return form


def on_elements(compute: Callable[..., Data], rank: int) -> Form:
    """For a function of tiles and scalars that gives a tile of this rank, and does not mind a further leading axis."""

    def form(_: object, *inputs: Any) -> Any:
        if (given := arrays(inputs)) is None:
            return NotImplemented
        for position, value in enumerate(inputs):
            if isinstance(value, Varying) and (missing := rank + 1 - given[position].ndim):
                given[position] = given[position][(slice(None), *[None] * missing)]
        return Varying(compute(*given))

    return form


def on_stack(move: Callable[..., Data]) -> Form:
    """For an op that gives a view of its first input. It is not worth copying separate tiles into one array."""

    def form(_: object, tile: Any, *others: Any) -> Any:
        if not isinstance(tile, Varying) or any(isinstance(each, Varying) for each in others):
            return NotImplemented
        if type(tile) is Lazy and (moved := tile.moved(lambda stack: move(stack, *others))) is not NotImplemented:
            return moved
        result = move(tile.array, *others) if tile.is_stacked else NotImplemented
        return result if result is NotImplemented else Varying(result)

    return form


def transposing(order: Sequence[int], transpose: Callable[[Any], Any]) -> Form:
    """`transpose` is the op's meaning for one tile."""
    whole = on_stack(lambda stack: stack.transpose(0, *(axis + 1 for axis in order)))

    def form(batch: object, tile: Any) -> Any:
        if type(tile) is Lazy:
            memory, starts, first = tile.source
            return Lazy(Strided(memory, starts, first.transpose(order)), tile.dtype)
        if type(tile) is not Padded or tile.undef is not None:
            return whole(batch, tile)
        if (corners := whole(batch, tile.corners)) is NotImplemented:
            return NotImplemented
        turned = Padded(corners, tuple(tile.shape[axis] for axis in order), tile.origin)
        turned.made = partial(map, transpose, tile)
        return turned

    return form
