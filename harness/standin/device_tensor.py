"""Memory that stays on a simulated card between launches, and the handles that users hold to it."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from harness.core.ambient import Ambient
from harness.core.config import RunConfig
from harness.core.finding import Finding
from harness.core.source import caller_place
from harness.standin.boundary import BadCall, BadTensor

if TYPE_CHECKING:
    import torch

# Addresses lie far apart and are never used twice, so that a stale one is always noticed.
_ADDRESSES = itertools.count(1 << 48, 1 << 40)


class DeviceAllocation:
    """The bytes of one `malloc`, and which of them nothing has defined. Those hold zeros."""

    def __init__(self, nbytes: int, owner: object) -> None:
        import torch

        self.base, self.nbytes, self.owner = next(_ADDRESSES), nbytes, owner
        self.place = caller_place()
        self.bytes: torch.Tensor = torch.zeros(nbytes, dtype=torch.uint8)
        self.undefined: torch.Tensor | None = torch.ones(1, dtype=torch.bool).expand(nbytes)  # None: all is defined.
        self.is_live = True

    def upload(self, host_address: int, nbytes: int) -> None:
        ctypes.memmove(self.bytes.data_ptr(), host_address, nbytes)
        if self.undefined is not None and nbytes < self.nbytes:
            self.undefined = self.undefined.contiguous()
            self.undefined[:nbytes] = False
        else:
            self.undefined = None

    def unwritten(self, nbytes: int) -> Finding | None:
        """A warning if some of the first `nbytes` are undefined. It is no error, as the caller may not look at them."""
        if self.undefined is None or not (count := int(self.undefined[:nbytes].sum())):
            return None
        message = (
            f"{count} of the {nbytes} bytes that are copied from the card hold no defined value, as the memory that "
            "is allocated here is not cleared. They come back as bytes of 0xff, which is NaN in a float"
        )
        return Finding("unwritten.device-memory", "warning", message, *self.place)

    def download(self, host_address: int, nbytes: int, *, poison: bool) -> None:
        data = self.bytes[:nbytes]
        if poison and self.undefined is not None:
            data = data.masked_fill(self.undefined[:nbytes], 0xFF)
        ctypes.memmove(host_address, data.data_ptr(), nbytes)

    def release(self) -> None:
        self.bytes, self.undefined, self.is_live = self.bytes.new_empty(0), None, False


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    extents = tuple(shape)
    if any(type(extent) is not int for extent in extents):
        raise BadCall(f"a device tensor's shape must contain ints, not {extents!r}")
    if not extents or min(extents) <= 0:
        raise BadTensor(f"a device tensor's shape must be non-empty and positive, not {extents}")
    return extents


@dataclass(frozen=True)
class DeviceTensor:
    """Pass it to a compiled program in place of a torch tensor. Nothing is copied to or from the card for it."""

    data_ptr: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    buffer: DeviceAllocation | None = field(default=None, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        import torch

        object.__setattr__(self, "shape", checked_shape(self.shape))
        if type(self.data_ptr) is not int or self.data_ptr <= 0:
            raise BadTensor(f"a device tensor's data_ptr must be a positive int, not {self.data_ptr!r}")
        if not isinstance(self.dtype, torch.dtype):
            raise BadCall(f"a device tensor's dtype must be a torch.dtype, not {self.dtype!r}")
        if self.buffer and (self.buffer.base != self.data_ptr or self.buffer.nbytes < self.nbytes):
            raise BadTensor(f"a device tensor of {self.nbytes} bytes at {self.data_ptr:#x} does not lie in its buffer")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocation(self, name: str) -> DeviceAllocation:
        """Raises unless this handle, given for the parameter `name`, can be launched on."""
        if self.buffer is None:
            raise BadCall(
                f"the argument {name!r} is a raw-pointer DeviceTensor: make it with the worker's alloc_tensor"
            )
        if not self.buffer.is_live:
            raise BadTensor(f"the argument {name!r} is not a live allocation: it was freed, or its worker was closed")
        return self.buffer

    def contents(self, name: str) -> torch.Tensor:
        """A view of the simulated card's memory."""
        return self.allocation(name).bytes[: self.nbytes].view(self.dtype).view(self.shape)

    def undefined(self, name: str) -> torch.Tensor | None:
        """Which elements hold no defined value. None if all do."""
        mask = self.allocation(name).undefined
        return None if mask is None else mask[: self.nbytes].view(*self.shape, -1).any(-1)

    def set_undefined(self, name: str, elements: torch.Tensor | None) -> None:
        """After a launch that wrote to it."""
        allocation = self.allocation(name)
        if elements is None and (allocation.undefined is None or self.nbytes == allocation.nbytes):
            allocation.undefined = None
            return
        before = allocation.undefined
        allocation.undefined = (
            allocation.bytes.new_zeros(allocation.nbytes).bool() if before is None else before.clone()
        )
        allocation.undefined[: self.nbytes] = (
            False if elements is None else elements.flatten().repeat_interleave(self.dtype.itemsize)
        )


@dataclass(frozen=True)
class StackedDeviceTensor:
    """A tensor whose slices along the first axis each live on a card of their own: shard i on `worker_ids[i]`."""

    shards: tuple[DeviceTensor, ...]
    full_shape: tuple[int, ...]
    worker_ids: tuple[int, ...]

    def __post_init__(self) -> None:
        for name in ("shards", "full_shape", "worker_ids"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if len(self.full_shape) < 2 or self.full_shape[0] < 1:
            raise BadTensor(f"a stacked tensor needs two axes or more, and a shard, not the shape {self.full_shape}")
        count, *tail = self.full_shape
        if not len(self.shards) == len(self.worker_ids) == len(set(self.worker_ids)) == count:
            given = f"{len(self.shards)} shards and the worker_ids {self.worker_ids}"
            raise BadTensor(f"the shape {self.full_shape} needs {count} shards on distinct workers, not {given}")
        for index, shard in enumerate(self.shards):
            if not isinstance(shard, DeviceTensor):
                raise BadCall(f"shard {index} must be a DeviceTensor, not a {type(shard).__name__}")
            if (list(shard.shape), shard.dtype) != (tail, self.dtype):
                raise BadTensor(f"shard {index} is {list(shard.shape)} of {shard.dtype}, not {tail} of {self.dtype}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.full_shape

    @property
    def dtype(self) -> torch.dtype:
        return self.shards[0].dtype

    def __getitem__(self, index: Any) -> DeviceTensor:
        """Only a whole shard can be taken: `x[i]`, `x[i, ...]` or `x[i, :, 0:N]`."""
        first, *rest = index if isinstance(index, tuple) else (index,)
        if type(first) is not int:
            raise BadCall(f"the first index of a stacked tensor must be an int, not {first!r}")
        tail = self.full_shape[1:]
        if ... in rest:
            at = rest.index(...)
            rest[at : at + 1] = [slice(None)] * (len(tail) - len(rest) + 1)
        if not 0 <= first < len(self.shards) or len(rest) > len(tail):
            raise IndexError(f"{index!r} is outside a stacked tensor of shape {self.full_shape}")
        if any(part not in (slice(None), slice(0, extent)) for part, extent in zip(rest, tail, strict=False)):
            raise BadTensor(f"only a whole shard of a stacked tensor can be taken, not {index!r}")
        return self.shards[first]


ACTIVE_WORKERS = Ambient[tuple[Any, ...]](())  # Each `Worker` of the enclosing `with` blocks, the innermost last.


def worker_for(config: RunConfig) -> Any:
    """The active `Worker` on which a program that is called with `config` runs, or None."""
    return next((each for each in reversed(ACTIVE_WORKERS.get()) if each._serves(config)), None)
