"""Windows: memory that every rank of a group has a copy of, and that the other ranks of the group can reach."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.card.machine import MAX_TENSOR_BYTES
from harness.card.memory import CACHE_LINE, Buffer, View
from harness.card.values import Data, Extents
from harness.core.finding import Fault
from harness.ir.nodes import Loc


@dataclass(eq=False)
class WindowMemory:
    """What one `pld.alloc_window_buffer` gives. Its memory is made when the host has said which ranks it goes to."""

    name: str
    loc: Loc
    size: int
    alignment: int  # It takes a multiple of this many bytes.
    ranks: set[int] = field(default_factory=set)  # The ranks of the run that are in its group.
    copies: list[WindowBuffer] = field(default_factory=list)  # By rank within the group, which is what `peer` counts.
    group: dict[WindowMemory, int] = field(default_factory=dict)  # It and its neighbours, with their first bytes.
    _largest: Data | None = None

    def __post_init__(self) -> None:
        if self.size <= 0:
            raise Fault("out-of-bounds.window-buffer-size", f"a window buffer needs 1 byte or more, not {self.size}")
        if self.size > MAX_TENSOR_BYTES:
            limit = f"the simulator's limit is {MAX_TENSOR_BYTES >> 30} GiB"
            raise Fault("unsupported.tensor-too-large", f"this window buffer has {self.size} bytes, and {limit}")

    def window(self, shape: Extents, element: np.dtype[Any], itemsize: int, start: int = 0) -> View:
        """The host's view, which stands for that of every rank. In a wide run `element` is wider than `itemsize`."""
        if min(shape) <= 0:
            raise Fault("out-of-bounds.negative-shape", f"a window cannot have the shape {list(shape)}")
        needed = start // element.itemsize * itemsize + math.prod(shape) * itemsize
        if needed > self.size:
            raise Fault(
                "out-of-bounds.window-too-large",
                f"a window of shape {list(shape)} needs {needed} bytes, and its buffer {self.name!r} has {self.size} "
                f"({self.loc}). The size of a buffer counts bytes: use pld.alloc_window_buffer(shape, dtype=...)",
            )
        data = np.empty(shape, element)  # Nothing touches it.
        if self._largest is None or start + data.nbytes > self._largest.nbytes:
            self._largest = np.empty(start + data.nbytes, np.uint8) if start else data
        return View(WindowBuffer(self, None, data), data, start)

    def make_copies(self, kept: Sequence[Data] | None) -> None:
        """Give each rank its copy, which starts as zeros unless an earlier run has `kept` its contents."""
        assert self._largest is not None
        for member, rank in enumerate(sorted(self.ranks)):
            data = np.zeros_like(self._largest)
            same = kept and len(kept) == len(self.ranks) and kept[member].nbytes == data.nbytes
            self.copies.append(copy := WindowBuffer(self, rank, data))
            copy.member = member
            if kept and same:
                copy.initial = kept[member]
                data[...] = kept[member].reshape(-1).view(data.dtype).reshape(data.shape)

    def on_rank(self, rank: int) -> WindowBuffer:
        return self.copies[sorted(self.ranks).index(rank)]


def lay_out(allocations: Iterable[WindowMemory]) -> None:
    """The buffers of one group of ranks lie one after another, in the order of their allocation."""
    groups: dict[frozenset[int], dict[WindowMemory, int]] = {}
    for each in allocations:
        each.group = group = groups.setdefault(frozenset(each.ranks), {})
        group[each] = sum(-(-earlier.size // each.alignment) * each.alignment for earlier in group)


class WindowBuffer(Buffer):
    """One rank's copy of an allocation. With no `rank`, the host's stand-in for all of them."""

    __slots__ = ("allocation", "initial", "member", "rank")

    is_window = True

    def __init__(self, allocation: WindowMemory, rank: int | None, data: Data) -> None:
        super().__init__(allocation.name, data, None)
        self.allocation, self.rank, self.member = allocation, rank, 0
        self.initial: Data | None = None  # What it held when the run began, if not zeros.

    def cache_line(self, address: int) -> list[View]:
        group = self.allocation.group
        start = (group[self.allocation] + address) // CACHE_LINE * CACHE_LINE
        copies = ((each.copies[self.member], start - first) for each, first in group.items())
        return [view for copy, own_start in copies for view in copy.bytes_between(own_start, own_start + CACHE_LINE)]


def window_buffer(view: View) -> WindowBuffer:
    if not isinstance(view.buffer, WindowBuffer):
        cure = "make one with pld.window in a host orchestrator, and pass it down"
        raise Fault("signature.not-a-window", f"{view.name} is not a window, so no other rank can reach it: {cure}")
    return view.buffer


def same_place(view: View, buffer: WindowBuffer) -> View:
    """The same elements of another copy. The runtime has no record of who touches it this way."""
    data = view.data
    moved = View(buffer, np.ndarray(data.shape, data.dtype, buffer.data, view.start, data.strides), view.start)
    moved.shape, moved.valid, moved.excess = view.shape, view.valid, view.excess
    return moved


def on_peer(view: View, peer: int) -> View:
    allocation = window_buffer(view).allocation
    if not 0 <= peer < len(allocation.copies):
        raise Fault(
            "out-of-bounds.peer",
            f"there is no peer {peer}: the window {view.buffer.name!r} was given to {len(allocation.copies)} ranks, "
            f"so a peer is from 0 to {len(allocation.copies) - 1}",
        )
    return same_place(view, allocation.copies[peer])


def describe_window(buffer: WindowBuffer) -> str:
    made_from = "" if buffer.name == buffer.allocation.name else f" (in {buffer.allocation.name!r})"
    return f"rank {buffer.rank}'s window {buffer.name!r}{made_from}"
