"""The buffer that the default memory planner gives each tile of an expanded kernel, and the copies that it adds.

`checks.planner` estimates how many bytes this takes. Here it matters which tiles meet, so the planner's blind spots
are kept. The chief one: it copies nothing from or into a loop's variable when it reconciles a loop or a branch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from harness.checks.tiles import is_tile
from harness.ir.nodes import Apply, Copy, For, If, Loc, Var, While
from harness.ir.walk import trip_count
from harness.passes.expansion import ExpandedStep, Expansion, Slot, TileKind, TileOrigin, nested

COMPUTED, VIEW, WINDOW, ASSEMBLED, UPDATED, ALIAS, CARRIED, RESULT, MERGED = TileKind


@dataclass(eq=False)
class _Life:
    """Of a tile that a statement assigns. The results of loops and branches have none of their own."""

    start: int
    end: int
    merges: set[Slot] = field(default_factory=set)  # The results of branches that it is one arm's value for.

    def overlaps(self, other: _Life) -> bool:
        return self.start < other.end and other.start < self.end


@dataclass(eq=False)
class _BufferGroup:
    """The tiles that have one buffer before any is reused."""

    buffer: int
    size: int
    lives: list[_Life] = field(default_factory=list)
    end: int = 0
    stages: dict[int, int] = field(default_factory=dict)
    avoids: set[int] = field(default_factory=set)  # The buffers of operands that its ops cannot work in.

    def may_share(self, other: _BufferGroup) -> bool:
        if self.buffer in other.avoids or other.buffer in self.avoids:
            return False
        if any(other.stages.get(pipeline, stage) != stage for pipeline, stage in self.stages.items()):
            return False
        if self.end <= other.lives[0].start or other.end <= self.lives[0].start:
            return True
        apart = [(a, b) for a in self.lives for b in other.lives if a.merges.isdisjoint(b.merges)]
        return len(apart) < len(self.lives) * len(other.lives) and not any(a.overlaps(b) for a, b in apart)


def _overwritten_too_soon(step: ExpandedStep, result: Var) -> list[Var]:
    """The operands whose buffers an op's result may not take."""
    in_place = isinstance(step.stmt, Apply) and step.stmt.op.in_place
    return [each for each in step.operands if is_tile(each) and (each.type.nbytes < result.type.nbytes or not in_place)]


class Allocation:
    """It adds the copies to the expansion. A buffer is reused only if `is_reused` holds for all its tiles."""

    def __init__(self, code: Expansion, is_reused: Callable[[Var], bool]) -> None:
        self._tiles, self._fresh = code.tiles, count()
        self._steps = list(nested(code.steps))
        self._places = {  # The step that holds each, and which of its blocks.
            step: (parent, number)
            for parent in self._steps
            for number, block in enumerate(parent.blocks)
            for step in block
        }
        self._buffers: dict[Any, int] = {}
        self.carriers: dict[Var, tuple[Loc, Slot]] = {}  # The tiles that are computed in a loop's buffer.
        self.moves: list[Copy] = []
        self._lives: dict[Var, _Life] = {}
        self._arms: dict[Var, list[Var]] = {}  # What the arms of a branch have made for its result.
        for tile, origin in self._tiles.items():
            self._buffers[tile] = self._first_buffer(origin)
        self._compute_in_place()
        self._measure(code.steps, count(1), [])
        self._reuse(is_reused)
        self._follow(CARRIED, RESULT)
        self._reconcile(code.steps)
        self._follow(ALIAS)

    def address(self, tile: Any) -> int:
        """The buffer that the generated code reads or writes for it."""
        origin = self._tiles[tile]
        if origin.kind is RESULT and origin.step and origin.slot and trip_count(origin.step.stmt) == 1:
            return self.address(origin.slot.values[0])  # That loop is written out afterwards.
        return self.address(origin.source) if origin.kind in (CARRIED, RESULT, WINDOW) else self._buffers[tile]

    def is_onto_itself(self, move: Copy) -> bool:
        return self._buffers[move.targets[0]] == self._buffers[move.values[0]]

    def _is_carried(self, tile: Any) -> bool:
        return self._tiles[tile].kind is CARRIED

    def _first_buffer(self, origin: TileOrigin) -> int:
        sources = origin.slot.values if origin.kind is MERGED and origin.slot else [origin.source]
        if origin.kind in (ALIAS, MERGED):
            sources = [each for each in sources if each in self._tiles and not self._is_carried(each)]
        return self._buffers[sources[0]] if sources and sources[0] else next(self._fresh)

    def _follow(self, *kinds: TileKind) -> None:
        for tile, origin in self._tiles.items():
            if origin.kind in kinds:
                self._buffers[tile] = self._buffers[origin.source]

    def _compute_in_place(self) -> None:
        """Have the op that makes the next value of a loop's variable write it in that variable's buffer."""
        moved: dict[Var, int] = {}
        for loop in (step for step in self._steps if isinstance(step.stmt, For)):
            for slot in loop.tile_slots():
                assert slot.carried
                known = set(moved)
                self._move(slot.values[0], moved.get(slot.carried, self._buffers[slot.carried]), moved)
                self.carriers.update(dict.fromkeys(moved.keys() - known, (loop.stmt.loc, slot)))
        for tile, origin in self._tiles.items():
            if origin.kind in (VIEW, WINDOW, ASSEMBLED) and origin.source in moved:
                moved[tile] = moved[origin.source]
        self._buffers |= moved

    def _move(self, tile: Any, buffer: int, moved: dict[Var, int]) -> bool:
        """What has been moved stays so, even if the rest then cannot be."""
        if moved.get(tile, self._buffers[tile]) == buffer:
            return True
        origin = self._tiles[tile]
        if origin.kind is MERGED and origin.slot:
            succeeds = all([self._move(each, buffer, moved) for each in origin.slot.values])  # noqa: C419
        elif origin.kind is RESULT and origin.slot:
            succeeds = self._move(origin.slot.values[0], buffer, moved) and self._move(origin.slot.first, buffer, moved)
            moved.update({origin.source: buffer} if succeeds else {})
        elif origin.kind in (CARRIED, UPDATED):
            succeeds = self._move(origin.source, buffer, moved)
        else:
            succeeds = origin.kind is COMPUTED and origin.step is not None and self._is_free(buffer, origin.step)
        moved.update({tile: buffer} if succeeds else {})
        return succeeds

    def _is_free(self, buffer: int, step: ExpandedStep) -> bool:
        """Whether nothing mentions the buffer from after `step` to the end of its innermost loop."""
        stmt = step.stmt
        if isinstance(stmt, Apply) and not stmt.op.in_place and buffer in map(self._buffers.get, step.operands):
            return False
        return buffer not in map(self._buffers.get, self._mentioned_after(step))

    def _mentioned_after(self, step: ExpandedStep) -> Iterator[Any]:
        parent, number = self._places.get(step, (None, 0))
        block = parent.blocks[number] if parent else [each for each in self._steps if each not in self._places]
        for later in nested(block[block.index(step) + 1 :]):
            yield from (*later.taken(), *later.given())
        if parent:
            yield from (slot.values[number] for slot in parent.slots)
            yield from () if isinstance(parent.stmt, For) else self._mentioned_after(parent)

    def _measure(self, block: list[ExpandedStep], clock: Iterator[int], loops: list[tuple[int, list[_Life]]]) -> None:
        """`loops` has the start of each open loop, and the tiles from before it that it uses."""
        for step in block:
            now, slots = next(clock), step.tile_slots()
            is_loop = isinstance(step.stmt, For | While)
            inner = [*loops, (now, [])] if is_loop else loops
            for tile in (*step.operands, *(slot.first for slot in slots)):
                self._use(tile, now, inner)
            for number, steps in enumerate(step.blocks):
                start = next(clock)
                self._measure(steps, clock, inner)
                end = next(clock)
                for slot in slots:
                    self._use(value := slot.values[number], end, inner)
                    made = self._arms.get(value) or [value] if isinstance(step.stmt, If) else []  # type: ignore[call-overload]
                    for tile in (each for each in made if each in self._lives and self._lives[each].start > start):
                        self._arms.setdefault(slot.result, []).append(tile)
                        self._lives[tile].merges.add(slot)
            for life in inner[-1][1] if is_loop else ():
                life.end = end
            for tile in () if step.blocks else filter(is_tile, step.given()):
                if not self._is_carried(tile):
                    self._lives[tile] = _Life(now, now)

    def _use(self, tile: Any, now: int, loops: list[tuple[int, list[_Life]]]) -> None:
        """A use of a result counts for what the arms made, or for what the loop began with, but no further."""
        if (origin := self._tiles.get(tile)) is None:
            return
        if origin.kind is CARRIED:
            return self._use(origin.source, now, loops)
        for each in [self._tiles[origin.source].source] if origin.kind is RESULT else self._arms.get(tile, [tile]):
            if life := self._lives.get(each):
                life.end = now
                next((kept for start, kept in loops if start > life.start), []).append(life)

    def _reuse(self, is_reused: Callable[[Var], bool]) -> None:
        """Largest first, each group goes into the first buffer that it may share with all that are there."""
        groups: dict[int, _BufferGroup] = {}
        kept_apart = {self._buffers[tile] for tile in self._lives if not is_reused(tile)}
        for tile, life in self._lives.items():
            buffer, step = self._buffers[tile], self._tiles[tile].step
            if buffer not in kept_apart:
                group = groups.setdefault(buffer, _BufferGroup(buffer, tile.type.nbytes))
                group.lives.append(life)
                group.end = max(group.end, life.end)
                if step and not step.is_alias:
                    group.stages = group.stages or dict(step.stages)
                    if self._tiles[tile].kind is COMPUTED:
                        group.avoids.update(self._buffers[each] for each in _overwritten_too_soon(step, tile))
        regions: dict[int, list[_BufferGroup]] = defaultdict(list)
        taken: dict[int, int] = {}
        for group in sorted(groups.values(), key=lambda each: -each.size):
            free = (buffer for buffer, members in regions.items() if all(map(group.may_share, reversed(members))))
            taken[group.buffer] = buffer = next(free, group.buffer)
            regions[buffer].append(group)
        self._buffers |= {tile: taken.get(self._buffers[tile], self._buffers[tile]) for tile in self._lives}

    def _reconcile(self, block: list[ExpandedStep]) -> None:
        """End a loop's body, and a branch's second arm, with a copy of each value that lies elsewhere."""
        for step in (each for each in block if each.blocks):
            for steps in step.blocks:
                self._reconcile(steps)
            for slot in () if isinstance(step.stmt, While) else step.tile_slots():
                home, last = slot.first or slot.values[0], slot.values[-1]
                if not (self._is_carried(home) or self._is_carried(last) or self._buffers[home] == self._buffers[last]):
                    assert isinstance(last, Var)
                    slot.values[-1] = moved = replace(last, name=slot.result.name)
                    self.moves.append(move := Copy(step.stmt.loc, (moved,), (last,)))
                    step.blocks[-1].append(ExpandedStep(move, [last]))
                    self._tiles[moved] = TileOrigin(COMPUTED, step.blocks[-1][-1], slot=slot)
                    self._buffers[moved] = self._buffers[home]
                if slot.carried and not self._is_carried(home):
                    self._buffers[slot.carried] = self._buffers[home]
                known = [] if slot.carried and self._is_carried(home) else slot.values
                if lying := [each for each in known if not self._is_carried(each)]:
                    self._buffers[slot.result] = self._buffers[lying[0]]
