"""A model of how the assembler places tiles in Vec, which it does under `MemoryPlanner.PTOAS`.

If the tiles all fit side by side, it puts them so. Otherwise each goes, in the order of the source, to the lowest
address that is free while it is live, and no op's result takes the place of an operand. Reserved buffers, such as the
ring of a pipe, must then fit in a gap.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harness.checks.buffers import Buffers, TileBuffer, round_up
from harness.checks.planner import Lifetime, Timeline
from harness.checks.tiles import is_load, operands
from harness.ir.enums import ForKind, MemorySpace
from harness.ir.nodes import Apply, Const, Copy, For, If, While
from harness.ir.op import Trait
from harness.ir.placement import halving
from harness.ir.walk import applied, walk

WITHHELD = 8 << 10  # The top of Vec, which the assembler uses although tiles get corrupted there.
_ALIGNMENT = 256
_MOST_SLOTS = 16
_STEPS = 28  # About how many ops the compiler writes for one such as pl.sin. Each has a tile of its own.


class PtoasTimeline(Timeline):
    """A simple pl.pipeline stays one loop here, and each of its loads gets a slot for each stage."""

    def __init__(self, buffers: Buffers) -> None:
        self.slots: dict[TileBuffer, int] = {}
        self.uncounted = 0  # The bytes of the tiles that have no lifetime here, as they reuse those of others.
        super().__init__(buffers)

    def _loop(self, loop: For | While) -> None:
        if isinstance(loop, For) and (loads := self._slotted_loads(loop)):
            self.slots |= {self._buffers.of[tile]: loop.stages for load in loads for tile in load.results}
            self._rolled(loop, 1)
        else:
            super()._loop(loop)

    def _apply(self, stmt: Apply) -> None:
        """The steps of an op that has several are not done in place either, so the later ones take one more tile."""
        super()._apply(stmt)
        if stmt not in self._buffers.dead and (steps := self._buffers.temporaries.get(stmt)):
            self.uncounted += max(_STEPS - 2 * len(steps), 0) * steps[0].size
            later = self._step(stmt.loc)
            for buffer in (*steps, steps[0]):
                self._open(buffer, later)

    def _branch(self, stmt: If) -> None:
        """A tile from before the branch that an arm uses is kept to its end."""
        start, uses_before = self._now, len(self._used)
        super()._branch(stmt)
        self._use([each for each in self._used[uses_before:] if each.start <= start], self._now)

    def _slotted_loads(self, loop: For) -> list[Apply]:
        start, _, step = (each.value if isinstance(each, Const) else None for each in loop.bounds)
        is_plain = loop.kind is ForKind.Pipeline and 2 <= loop.stages <= _MOST_SLOTS and not self._in_pipeline
        if not is_plain or step != 1 or start is None or start % loop.stages or not self._buffers.is_replicated(loop):
            return []
        loads = [stmt for stmt in loop.body if isinstance(stmt, Apply) and is_load(stmt)]
        tiles = {load.results[0] for load in loads if load not in self._buffers.dead}
        for stmt in walk(loop.body):
            if isinstance(stmt, Copy) and not tiles.isdisjoint(stmt.values):
                return []
            if isinstance(stmt, Apply) and stmt.effects.alias and not tiles.isdisjoint(operands(stmt)):
                return []
        return [load for load in loads if load.results[0] in tiles and load.results[0] in self._buffers.of]


class PtoasPlan(NamedTuple):
    size: int  # The end of the highest buffer.
    least: int  # What any order of placing them would need.
    buffers: list[TileBuffer]
    is_reusing: bool
    slotted: list[TileBuffer]  # The loads that have slots.


def plan(timeline: PtoasTimeline, buffers: Buffers) -> PtoasPlan:
    placed, space = buffers.placed, MemorySpace.Vec
    unused = _unused_scratch(buffers)
    lifetimes = [each for each in timeline.of(space) if each.buffer.size and each.buffer not in unused]
    slotted = [each for each in timeline.slots if each.space is space]
    size_of = {x: round_up(x.buffer.size, _ALIGNMENT) * timeline.slots.get(x.buffer, 1) for x in lifetimes}
    sizes = sum(size_of.values()) + timeline.uncounted
    if buffers.mixed and placed.arch.pipes_take_both_lanes and halving(placed.kernel) is None:
        sizes *= 2  # The idle lane gets a copy of the code, with tiles of its own.
    is_reusing = sizes >= placed.capacity(space) + WITHHELD
    taken, least = _first_fit(size_of) if is_reusing else ([(0, sizes)], sizes)
    for each in buffers.set_aside(space):
        least += each.size
        start = _lowest_gap(taken, each.size)
        taken.append((start, start + each.size))
    tiles = [*buffers.set_aside(space), *(each.buffer for each in lifetimes)]
    return PtoasPlan(max(end for _, end in taken), least, tiles, is_reusing, slotted)


def _unused_scratch(buffers: Buffers) -> set[TileBuffer]:
    if buffers.placed.arch.name != "a5":
        return set()
    return {
        each for stmt in applied(buffers.placed.applies, Trait.REDUCES_ROWS) for each in buffers.during.get(stmt, ())
    }


def _lowest_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    start = 0
    for low, high in sorted(taken):
        if start + size <= low:
            break
        start = max(start, high)
    return start


def _first_fit(size_of: Mapping[Lifetime, int]) -> tuple[list[tuple[int, int]], int]:
    """The addresses of each tile, and the most bytes that are live. A tile is live for whole statements."""
    taken, live, most = [], list[tuple[int, tuple[int, int]]](), 0
    for each, size in sorted(size_of.items(), key=lambda pair: pair[0].start):
        live = [(last, where) for last, where in live if last >= each.start // 3]
        start = _lowest_gap([where for _, where in live], size)
        taken.append((start, start + size))
        live.append((each.end // 3, taken[-1]))
        most = max(most, sum(high - low for _, (low, high) in live))
    return taken, most
