"""The arguments of a run: between torch tensors and the simulator's arrays, and tensors that stay on the card.

torch is imported when a function is called, as importing a kernel must not import it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.card.memory import Buffer
from harness.card.undefined import Origins, UndefinedSource, by_rows
from harness.card.values import NUMPY, Data
from harness.core.dtypes import DataType, raw_bytes
from harness.core.torch_private import address_of, copy_on_write, is_still_shared
from harness.ir.nodes import Program, Var

if TYPE_CHECKING:
    import torch


def logical_shape(shape: tuple[int, ...], dtype: DataType) -> tuple[int, ...]:
    """The host packs FP4 in pairs along the last axis."""
    return (*shape[:-1], 2 * shape[-1]) if dtype is DataType.FP4 and shape else shape


class _SharedBytes:
    """Shows NumPy the memory of a lazy copy. It holds a lazy copy of its own, so that memory stays as it is."""

    def __init__(self, flat: torch.Tensor) -> None:
        self._copy = copy_on_write(flat)
        memory = address_of(self._copy), True  # It is read-only.
        self.__array_interface__ = {"version": 3, "shape": (len(flat),), "typestr": "|u1", "data": memory}


def to_array(tensor: torch.Tensor, dtype: DataType) -> Data:
    flat = raw_bytes(tensor)
    raw = np.asarray(_SharedBytes(flat)) if len(flat) and is_still_shared(flat) else flat.numpy()
    if dtype is DataType.FP4:
        raw = np.stack([raw & 15, raw >> 4], -1)
    return raw.view(NUMPY[dtype]).reshape(logical_shape(tuple(tensor.shape), dtype))


def to_tensor(array: Data, dtype: torch.dtype) -> torch.Tensor:
    import torch

    raw: Data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    shape = array.shape
    if array.dtype == NUMPY[DataType.FP4]:
        raw, shape = raw[::2] & 15 | raw[1::2] << 4, (*shape[:-1], shape[-1] // 2)
    words = (raw if raw.flags.writeable else raw.copy()).view(f"i{dtype.itemsize}").reshape(shape)
    return torch.from_numpy(words).view(dtype)


@dataclass(frozen=True)
class Resident:
    """An argument that stays on the card between launches.

    It is never copied, so it keeps its contents even as a `pl.Out`, and may be undefined even as an input.
    """

    data: Data
    undefined: Data | None  # True for each element that nothing has defined. None if there is no such element.
    source: UndefinedSource  # Where it was allocated.
    memory: Hashable  # The same for two arguments that are one tensor.

    def buffer(self, name: str, written: bool, table: Origins, dtype: np.dtype[Any]) -> Buffer:
        """One that is `written` gets this `dtype`."""
        origin = table.number(*self.source) if self.undefined is not None and self.undefined.any() else 0
        with np.errstate(invalid="ignore"):  # Undefined memory may hold signalling NaNs.
            data = self.data.astype(dtype) if written else self.data.view()
        # Loads take a buffer that is not writable to be wholly defined.
        buffer = Buffer(name, data, None, written or bool(origin))
        buffer.data.flags.writeable = written
        if self.undefined is None or not origin:
            return buffer
        if self.undefined.all():
            buffer.undef = origin
        else:  # The host's mask has one entry for a pair of FP4 elements.
            mask = self.undefined.repeat(self.data.size // self.undefined.size, -1)
            buffer.origin_map().set(0, buffer.data, by_rows(mask * np.int32(origin)))
        return buffer


def resident_buffers(
    program: Program, arguments: Sequence[object], table: Origins, element: Callable[[DataType], np.dtype[Any]]
) -> dict[Var, Buffer]:
    """A buffer for each parameter that is given a `Resident`. One that is passed twice is one memory, as on a card."""
    sharers: dict[object, list[tuple[Var, Resident]]] = {}
    for param, each in zip(program.entry.params, arguments, strict=True):
        if isinstance(each, Resident):
            sharers.setdefault(each.memory, []).append((param.var, each))
    buffers: dict[Var, Buffer] = {}
    for group in sharers.values():
        names, (first, resident) = [var for var, _ in group], group[0]
        is_written = not program.written.isdisjoint(names)
        buffers |= dict.fromkeys(names, resident.buffer(first.name, is_written, table, element(first.type.dtype)))
    return buffers
