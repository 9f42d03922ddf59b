"""Values as ops see them at run time.

A tile that is wholly valid and wholly defined is a bare NumPy array, and a defined scalar is a Python number. Anything
else is `Tracked`. No op changes a tile in place.

Undefined memory is tracked by *origin*: 0 for a defined element, else a number that names its source (the low
`ORIGIN_BITS`) and which store, if any, last wrote it to global memory (the bits above, its *store id*).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import add, gt, mul
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from harness.core.dtypes import DataType
from harness.core.finding import Fault

Data = NDArray[Any]
Extents = tuple[int, ...]

ORIGIN_BITS = 19
SOURCE_MASK = (1 << ORIGIN_BITS) - 1
LAST_STORE_ID = (1 << (31 - ORIGIN_BITS)) - 1

NUMPY: dict[DataType, np.dtype[Any]] = {
    DataType.FP4E2M1X2: np.dtype(np.uint8),
    DataType.FP4E1M2X2: np.dtype(np.uint8),
    **{t: np.dtype(t.value) for t in DataType if t.is_int() and t.get_bit() > 4 and t is not DataType.INDEX},
    DataType.INDEX: np.dtype(np.int64),
    DataType.BOOL: np.dtype(np.bool_),
    DataType.FP64: np.dtype(np.float64),
    DataType.FP32: np.dtype(np.float32),
    DataType.FP16: np.dtype(np.float16),
    DataType.BF16: np.dtype(ml_dtypes.bfloat16),
    DataType.FP8E4M3FN: np.dtype(ml_dtypes.float8_e4m3fn),
    DataType.FP8E5M2: np.dtype(ml_dtypes.float8_e5m2),
    DataType.FP8E8M0: np.dtype(ml_dtypes.float8_e8m0fnu),
    DataType.FP4: np.dtype(ml_dtypes.float4_e2m1fn),  # One element a byte here; packed in pairs on the host.
}


class Tracked:
    __slots__ = ()


class Partial(Tracked):
    """A tile that is partly valid or partly undefined: its valid corner, and the origin of each element.

    `undef` is often the same along an axis, and then may be stored once for that axis: see `unbroadcast`.
    """

    __slots__ = ("bits", "data", "padding", "undef", "valid")

    bits: Data  # Only on the mask that a comparison has just made: the origin of each bit.

    def __init__(self, data: Data, valid: Extents, undef: Data, padding: Data | None = None) -> None:
        self.data, self.valid, self.undef, self.padding = data, valid, undef, padding

    @property
    def is_only_padded(self) -> bool:
        """Whether its valid region is known to be defined, as it was made with read-only origins of that form."""
        return self.padding is self.undef

    def corner(self) -> tuple[Data, Data]:
        """The data and the origins of the valid region."""
        if self.valid == self.data.shape:
            return self.data, self.undef
        where = corner(self.valid)
        return self.data[where], self.undef[where]

    def defined(self, role: str) -> Data:
        """The data of the valid region, which is about to be used as `role` and so must be defined."""
        data, undef = self.corner()
        if np.count_nonzero(unbroadcast(undef)):
            raise Fault("uninitialized.operand", f"undefined memory is used as {role}", int(undef.max()))
        return data


class Overlay(Partial):
    """A tile with a part overwritten. Kernels fill a tile row by row, so it is put together only when first used."""

    __slots__ = ("_depth", "_patch", "_under")

    _MOST = 1024  # How many overlays may lie on each other.

    def __init__(self, under: Partial, where: tuple[slice, ...], data: Data, undef: Data | int, valid: Extents) -> None:
        self.valid, self.padding = valid, None
        self._under: Partial | None = under
        self._patch = where, data, undef
        self._depth: int = under._depth + 1 if isinstance(under, Overlay) else 1
        if self._depth == self._MOST:
            self._put_together()

    def __getattr__(self, name: str) -> Any:
        if name not in ("data", "undef"):
            raise AttributeError(name)
        self._put_together()
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Partial, (self.data, self.valid, self.undef)

    @property
    def is_put_together(self) -> bool:
        return self._under is None

    def _put_together(self) -> None:
        tile: Partial = self
        patches = []
        while isinstance(tile, Overlay) and tile._under is not None:
            patches.append(tile._patch)
            tile = tile._under
        data, undef = tile.data.copy(), tile.undef
        is_defined = not np.count_nonzero(unbroadcast(undef)) and all(type(origins) is int for *_, origins in patches)
        undef = undef if is_defined else undef.copy()
        for where, part, origins in reversed(patches):
            data[where] = part
            if not is_defined:
                undef[where] = origins
        self.data, self.undef = data, all_defined(data.shape) if is_defined or not np.count_nonzero(undef) else undef
        self._under, self._depth = None, 0


class Poison(Tracked):
    """An undefined scalar. It spreads through arithmetic, and is a fault where it decides anything."""

    __slots__ = ("undef",)

    def __init__(self, undef: int) -> None:
        self.undef = undef

    def __bool__(self) -> NoReturn:
        raise Fault("uninitialized.branch", "an undefined value decides a branch", self.undef)

    def _as_address(self, *_: object) -> NoReturn:
        raise Fault(
            "uninitialized.address", "an undefined value is used as an address, an extent or a bound", self.undef
        )

    __index__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _as_address
    __mul__ = __rmul__ = __floordiv__ = __mod__ = _as_address


TileValue = Data | Partial

_ALL, _FIRST = slice(None), slice(1)
_COPIED_AT_ONCE = 32 << 10  # In bytes. To copy such a tile takes less time than to keep an `Overlay` of it.


def corner(extents: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, extents))


def box(offsets: Sequence[int], extents: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + extent) for offset, extent in zip(offsets, extents, strict=True))


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """From the first element of a window to its last, in bytes."""
    return int(sum(map(mul, shape, strides)) - sum(strides))


def everywhere(memory: Data, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int]) -> Data:
    """A view with a window at every element of `memory`. An array of places picks many windows out of it at once."""
    count = (memory.nbytes - reach(shape, strides)) // dtype.itemsize
    return np.ndarray((count, *shape), dtype, memory, 0, (dtype.itemsize, *strides))


def show_box(offsets: Sequence[int], extents: Sequence[int]) -> str:
    return "[" + ", ".join(f"{where.start}:{where.stop}" for where in box(offsets, extents)) + "]"


def check_box(what: str, offsets: Sequence[int], extents: Sequence[int], shape: Sequence[int]) -> None:
    for offset, extent, limit in zip(offsets, extents, shape, strict=True):
        if offset < 0 or extent < 0 or offset + extent > limit:
            raise Fault(
                "out-of-bounds.window",
                f"{show_box(offsets, extents)} lies outside {what}, of shape {list(shape)}",
                values={"offsets": list(map(int, offsets)), "extents": list(map(int, extents)), "shape": list(shape)},
            )


def checked_box(what: str, offsets: Sequence[int], extents: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """`box`, for one that must lie inside `shape`."""
    if len(shape) == 2:  # The commonest rank is spelt out, for speed.
        (row, column), (rows, columns) = offsets, extents
        if 0 <= row <= row + rows <= shape[0] and 0 <= column <= column + columns <= shape[1]:
            return slice(row, row + rows), slice(column, column + columns)
    where = []
    for offset, extent, limit in zip(offsets, extents, shape):  # noqa: B905
        if not 0 <= offset <= offset + extent <= limit:
            check_box(what, offsets, extents, shape)
        where.append(slice(offset, offset + extent))
    return tuple(where)


def check_valid(valid: Extents, shape: Extents) -> Extents:
    if min(valid) < 0 or any(map(gt, valid, shape)):
        raise Fault(
            "out-of-bounds.valid-shape",
            f"the valid shape {list(valid)} does not fit in the shape {list(shape)}",
            values={"valid": list(valid), "shape": list(shape)},
        )
    return valid


def unbroadcast(undef: Data) -> Data:
    """The origins with an extent of 1 on each axis along which they are stored only once."""
    strides = undef.strides
    return undef[tuple([_ALL if stride else _FIRST for stride in strides])] if 0 in strides else undef


def repeated(undef: Data, shape: Extents) -> Data:
    """The reverse of `unbroadcast`. It is `np.broadcast_to` at a third of the cost."""
    if undef.shape == shape:
        return undef
    undef = np.ascontiguousarray(undef, np.int32)
    strides = [0 if extent == 1 else stride for extent, stride in zip(undef.shape, undef.strides)]  # noqa: B905
    whole: Data = np.ndarray(shape, np.int32, undef, 0, [0] * (len(shape) - len(strides)) + strides)
    whole.flags.writeable = False
    return whole


@lru_cache(maxsize=1024)
def all_defined(shape: Extents) -> Data:
    return np.broadcast_to(np.int32(0), shape)


def track(tile: TileValue) -> Partial:
    return tile if isinstance(tile, Partial) else Partial(tile, tile.shape, *[all_defined(tile.shape)] * 2)


def settle(data: Data, valid: Extents, undef: Data) -> TileValue:
    """The cheapest form of a tile."""
    return data if valid == data.shape and not np.count_nonzero(unbroadcast(undef)) else Partial(data, valid, undef)


def settled(tile: TileValue) -> TileValue:
    """An `Overlay` in its cheapest form. Any other tile stays as it is."""
    return settle(tile.data, tile.valid, tile.undef) if type(tile) is Overlay else tile


def _origins_around(undef: Data, valid: Extents, shape: Extents, origin: int) -> Data:
    by_rows = valid[-1] == shape[-1] and undef.shape[-1] == 1
    origins = np.full((*shape[:-1], 1) if by_rows else shape, origin, np.int32)
    origins[corner(valid)] = undef
    return repeated(origins, shape)


@lru_cache(maxsize=64)
def _padding(valid: Extents, shape: Extents, origin: int) -> Data:
    origins = _origins_around(np.zeros(1, np.int32), valid, shape, origin)
    origins.flags.writeable = False
    return origins


def embed(data: Data, undef: Data | int, shape: Extents, origin: int) -> TileValue:
    """A tile of `shape` whose valid corner is `data`, to which `undef` broadcasts. The rest has this `origin`."""
    undef = unbroadcast(undef) if isinstance(undef, np.ndarray) else np.array([undef], np.int32)
    valid, is_defined = data.shape, not np.count_nonzero(undef)
    if valid == shape:
        return data if is_defined else Partial(data, valid, repeated(undef.copy(), shape))
    whole = np.zeros(shape, data.dtype)
    whole[corner(valid)] = data
    if is_defined:
        return Partial(whole, valid, *[_padding(valid, shape, origin)] * 2)
    return Partial(whole, valid, _origins_around(undef, valid, shape, origin))


def paste(target: TileValue, shape: Extents, source: TileValue, at: Extents) -> TileValue:
    """`target`, of this `shape`, with the valid region of `source` written at `at`."""
    target = settled(target) if type(target) is Overlay and target.is_put_together else target
    if isinstance(target, np.ndarray) and isinstance(source, np.ndarray) and target.nbytes <= _COPIED_AT_ONCE:
        whole = target.copy()
        whole[checked_box("the target tile", at, source.shape, shape)] = source
        return whole
    target = track(target)
    data, undef = source.corner() if isinstance(source, Partial) else (source, 0)
    where, valid = checked_box("the target tile", at, data.shape, shape), target.valid
    if valid != shape:
        valid = tuple(map(max, valid, map(add, at, data.shape)))
    return Overlay(target, where, data, undef, valid) if data.size else target


def copied(tile: TileValue) -> TileValue:
    """For a tile that leaves Acc, where a later product may accumulate into it in place."""
    if isinstance(tile, Partial):
        return Partial(tile.data.copy(), tile.valid, repeated(unbroadcast(tile.undef).copy(), tile.data.shape))
    return tile.copy()


def widened(tile: TileValue) -> TileValue:
    """The same tile, all of it valid."""
    return settle(tile.data, tile.data.shape, tile.undef) if isinstance(tile, Partial) else tile


@dataclass(frozen=True)
class Shortcut:
    """A meaning with a quicker form for inputs that are not tracked. Lowered code chooses between the two itself."""

    general: Callable[..., Any]
    plain: Callable[..., Any]
    # The quicker form, as Python of the inputs {0}, {1}..., the machine `m`, `constants`, and a `call` of `plain`.
    source: str = "{call}"
    constants: Mapping[str, object] = field(default_factory=dict)
    batched: Callable[..., Any] | None = None  # Its form for a batch of iterations: see `batch`.

    def __call__(self, *inputs: Any) -> Any:
        return self.general(*inputs)


def inline(run: Callable[..., Any], source: str, **constants: object) -> Shortcut:
    """`run`, which lowered code writes out as `source`. A call costs more than most small ops do."""
    return replace(_as_shortcut(run), source=source, constants=constants)


def batched(run: Callable[..., Any], form: Callable[..., Any] | None) -> Shortcut:
    """`run`, with a form for batches. A function that wraps it has none."""
    return replace(_as_shortcut(run), batched=form)


def _as_shortcut(run: Callable[..., Any]) -> Shortcut:
    return run if isinstance(run, Shortcut) else Shortcut(run, run)


def either(plain: Callable[..., Any], tracked: Callable[..., Any]) -> Callable[..., Any]:
    """The meaning of an op: `plain` when no input is tracked, and otherwise `tracked`, with its tiles as `Partial`."""

    def run(*inputs: Any) -> Any:
        values = list(map(settled, inputs))
        for value in values:
            if isinstance(value, Tracked):
                return tracked(*[track(each) if isinstance(each, np.ndarray) else each for each in values])
        return plain(*values)

    return Shortcut(run, plain)
