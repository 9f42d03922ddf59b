"""A model of the compiler's default memory planner: how long each buffer is needed, and which buffers share an address.

The planner numbers the statements of a kernel in source order, and gives each tile one interval of those numbers. It
then places the tiles largest first, each into the first region that is free for its whole interval. A region is as
large as its first tile and is never divided, so a kernel can need much more memory than is ever live at once.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from harness.checks.buffers import Buffers, TileBuffer
from harness.checks.tiles import is_load, is_tile, operands
from harness.ir.enums import ForKind, MemorySpace
from harness.ir.nodes import Apply, Body, Copy, For, If, Loc, Stmt, Var, While
from harness.ir.op import Trait
from harness.ir.walk import bodies, trip_count, walk

_UNROLLED = 3  # How many copies of a pl.unroll are planned. Further ones would repeat them.
_MOST_COPIES = 32  # Of one statement, in loops that are nested.


@dataclass(eq=False)
class Lifetime:
    """When a buffer is taken. A statement has three moments: it reads its operands, works, and writes its results."""

    buffer: TileBuffer
    start: int
    end: int
    last_read: int = 0  # By an op. `end` also counts the loops and the merges that keep the tile.
    within: Lifetime | None = None  # The value that the other arm of a branch gives the same name.


_Held = tuple[Lifetime, ...]  # The buffers that a variable may lie in.


class Timeline:
    """The lifetimes of a kernel's buffers, with loops copied and pipelines reordered as the compiler does."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._placed = buffers, buffers.placed
        self.lifetimes: dict[Lifetime, None] = {}
        self._locs: list[Loc] = []  # Of each statement.
        self._held: dict[Var, _Held] = {}
        self._used: list[Lifetime] = []  # Every use so far, in order.
        self._copies, self._in_pipeline = 1, False
        self._step(self._placed.kernel.loc)
        for tile in buffers.loaded_first:
            first = next((held for held in self._held.values() if held[0].buffer is buffers.of[tile]), None)
            self._held[tile] = first or (self._open(buffers.of[tile], self._now),)
        self._block(self._placed.kernel.body)

    def loc(self, moment: int) -> Loc:
        return self._locs[moment // 3]

    def of(self, space: MemorySpace) -> list[Lifetime]:
        return [each for each in self.lifetimes if each.buffer.space is space]

    @property
    def _now(self) -> int:
        """The moment at which the latest statement writes."""
        return 3 * len(self._locs) - 1

    def _step(self, loc: Loc) -> int:
        """Start a statement. Gives the moment at which it reads."""
        self._locs.append(loc)
        return self._now - 2

    def _open(self, buffer: TileBuffer, start: int, end: int | None = None) -> Lifetime:
        lifetime = Lifetime(buffer, start, start if end is None else end)
        self.lifetimes[lifetime] = None
        return lifetime

    def _holding(self, value: object) -> _Held:
        return self._held.get(self._placed.owner(value), ()) if is_tile(value) else ()

    def _use(self, held: Iterable[Lifetime], moment: int) -> None:
        for each in held:
            each.end = max(each.end, moment)
            self._used.append(each)

    def _apply(self, stmt: Apply) -> None:
        if stmt in self._buffers.dead:
            return
        reads = self._step(stmt.loc)
        made = {tile: self._buffers.of.get(tile) for tile in stmt.results if tile in self._placed.made}
        largest = max((each.size for each in made.values() if each), default=0)
        works = reads if stmt.op.in_place or not largest else reads + 1
        shares = stmt.op.in_place
        for each in (each for tile in operands(stmt) for each in self._holding(tile)):
            is_smaller = each.buffer.size < largest  # The result would overtake what has yet to be read.
            each.last_read = reads + 1 if is_smaller else works
            shares = shares and not is_smaller
            self._use([each], each.last_read)
        for buffer in self._buffers.during.get(stmt, ()):
            self._open(buffer, reads, works)
        for buffer in self._buffers.temporaries.get(stmt, ()):
            self._open(buffer, reads + 2)
        for tile, own in made.items():
            if tile not in self._buffers.loaded_first:
                self._held[tile] = (self._open(own, reads + (2 if shares else 1), reads + 2),) if own else ()

    def _block(self, body: Body, copies: int = 1) -> None:
        """Plan `copies` of a body. In a pipeline all loads come first, and each copy's stores after its other work."""
        loads, rest = self._reordered(body) if self._in_pipeline else ([], body)
        loaded = []
        for _ in range(copies):
            for stmt in loads:
                self._apply(stmt)
            loaded.append({stmt.results[0]: self._holding(stmt.results[0]) for stmt in loads})
        for tiles in loaded:
            self._held.update(tiles)
            for each in rest:
                self._statement(each)

    def _reordered(self, body: Body) -> tuple[list[Apply], Sequence[Stmt]]:
        roots = self._placed.flow.roots
        inside = [stmt for stmt in walk(body) if isinstance(stmt, Apply)]
        written = {root for stmt in inside for tensor in stmt.effects.writes for root in roots(tensor)}
        loads = [stmt for stmt in body if isinstance(stmt, Apply) and is_load(stmt)]
        free = [stmt for stmt in loads if written.isdisjoint(roots(stmt.effects.reads[0]))]

        def rank(stmt: Stmt) -> int:
            is_store = isinstance(stmt, Apply) and stmt.op.has(Trait.STORES) and bool(stmt.effects.writes)
            return 2 if stmt is body[-1] and isinstance(stmt, Copy) else int(is_store and free == loads)

        return free, sorted((stmt for stmt in body if stmt not in free), key=rank)

    def _statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Apply):
            self._apply(stmt)
        elif isinstance(stmt, Copy):
            values = [self._holding(value) for value in stmt.values]
            self._use((each for held in values for each in held), self._step(stmt.loc))
            self._held.update(zip(stmt.targets, values, strict=True))
        elif isinstance(stmt, If):
            self._branch(stmt)
        elif isinstance(stmt, For | While):
            self._loop(stmt)
        else:
            for body in bodies(stmt):
                self._block(body)

    def _branch(self, stmt: If) -> None:
        """What the arms make for one name may share a buffer. A value from before the branch is copied into that."""
        start, merged = self._now, dict[Var, _Held]()
        for arm in (stmt.then, stmt.otherwise):
            self._block(arm)
            for tile in arm[-1].targets if arm and isinstance(arm[-1], Copy) else ():
                merged[tile] = (*merged.get(tile, ()), *self._holding(tile))
        for tile, held in merged.items():
            kept = [each for each in held if each.start > start or each.buffer.space is MemorySpace.Acc]
            self._held[tile] = tuple(sorted(dict.fromkeys(kept or held[:1]), key=lambda each: each.start))
            self._use(self._held[tile], self._now)
            for later in self._held[tile][1:]:
                later.within = self._held[tile][0]

    def _loop(self, loop: For | While) -> None:
        trips, kind = trip_count(loop), getattr(loop, "kind", None)
        if trips is not None and (trips < 2 or kind is ForKind.Unroll):
            self._repeated(loop.body, min(trips, _UNROLLED), together=False)
        elif not (isinstance(loop, For) and kind is ForKind.Pipeline and self._buffers.is_replicated(loop)):
            self._rolled(loop, 1)
        else:
            if trips is None or trips >= loop.stages:
                outer, self._in_pipeline = self._in_pipeline, True
                self._rolled(loop, loop.stages)
                self._in_pipeline = outer
            self._repeated(loop.body, (trips or 0) % loop.stages, together=False)

    def _repeated(self, body: Body, count: int, *, together: bool) -> None:
        outer, count = self._copies, min(count, max(_MOST_COPIES // self._copies, 1))
        self._copies *= max(count, 1)
        for _ in range(1 if together else count):
            self._block(body, count if together else 1)
        self._copies = outer

    def _rolled(self, loop: For | While, copies: int) -> None:
        """A loop that stays a loop. It keeps what it uses to its end, and a carried tile stays in its first buffer."""
        start, uses_before, last = self._now, len(self._used), loop.body[-1] if loop.body else None
        targets: Sequence[Any] = last.targets if isinstance(last, Copy) else ()
        carried = {tile: held for tile in targets if (held := self._holding(tile))}
        self._repeated(loop.body, copies, together=True)
        for tile, first in carried.items():
            fresh = [each for each in self._holding(tile) if each.start > start]
            is_free = all(each.last_read < max((new.start for new in fresh), default=0) for each in first)
            for each in fresh if is_free or first[0].buffer.space is MemorySpace.Acc else ():
                self.lifetimes.pop(each, None)  # The op that makes the next value writes it in place.
            self._held[tile] = first
            self._used += first
        kept = dict.fromkeys(each for each in self._used[uses_before:] if each.start <= start)
        del self._used[uses_before:]
        self._use(kept, self._step(loop.loc))


def most_live(lifetimes: Sequence[Lifetime]) -> tuple[int, list[TileBuffer]]:
    """The first moment at which the most bytes are live, and the buffers that are live then."""
    counted = [each for each in lifetimes if not each.within]
    starts, ends = ((each.start, each.buffer.size) for each in counted), ((e.end + 1, -e.buffer.size) for e in counted)
    changes = sorted([(0, 0), *starts, *ends])
    totals = list(accumulate(size for _, size in changes))
    moment = changes[totals.index(max(totals))][0]
    return moment, [each.buffer for each in counted if each.start <= moment <= each.end]


def regions(lifetimes: Sequence[Lifetime]) -> list[TileBuffer]:
    """The first tile of each region that the planner makes."""
    placed: list[tuple[TileBuffer, list[Lifetime]]] = []
    for new in sorted(lifetimes, key=lambda each: (-each.buffer.size, each.start)):
        for _, members in placed:
            position = bisect_right(members, new.end, key=lambda each: each.start)
            if not position or members[position - 1].end < new.start:
                members.insert(position, new)
                break
            if members[position - 1] is new.within:
                break
        else:
            placed.append((new.buffer, [new]))
    return [first for first, _ in placed]
