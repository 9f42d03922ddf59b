"""Whether a kernel's tiles fit in each on-chip memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import combinations

from harness.checks.buffers import Buffers, TileBuffer
from harness.checks.planner import Timeline, most_live, regions
from harness.checks.ptoas_planner import PtoasTimeline, plan
from harness.checks.tiles import Placed
from harness.core.config import MemoryPlanner
from harness.core.finding import Finding, Related
from harness.core.versions import Version
from harness.ir.enums import MemorySpace

_SHOWN = 12
_PLANNER = "capacity.planner"  # The tiles would fit, but not as the memory planner places them.
_NO_REUSE = "tiles that fit side by side share no place"
_NOT_IN_PLACE = "no result takes the place of an operand"
_GAPS = "tiles are placed in the order of the source, which leaves gaps"


def _bytes(buffers: Iterable[TileBuffer]) -> int:
    return sum(buffer.size for buffer in buffers)


def _largest_first(buffers: Iterable[TileBuffer]) -> list[TileBuffer]:
    return sorted((each for each in buffers if each.size), key=lambda each: (-each.size, each.loc, each.what))


def _places(buffers: Iterable[TileBuffer]) -> tuple[Related, ...]:
    return tuple(Related(each.what, *each.loc) for each in _largest_first(buffers)[:_SHOWN])


def _listing(buffers: Iterable[TileBuffer]) -> str:
    ordered = _largest_first(buffers)
    lines = [f"{each.size:>9,}  line {each.loc.line}: {each.what}" for each in ordered[:_SHOWN]]
    if rest := ordered[_SHOWN:]:
        lines.append(f"{_bytes(rest):>9,}  {len(rest)} more")
    return "".join(f"\n  {line}" for line in lines)


def vector_bytes(placed: Placed) -> int:
    """How much of Vec the memory planner takes for the kernel's own tiles."""
    return _bytes(regions(Timeline(Buffers(placed)).of(MemorySpace.Vec)))


def peaks(placed: Placed) -> dict[str, tuple[int, int]]:
    """The most bytes that are live at once in each memory that the kernel uses, and the memory's size."""
    buffers = Buffers(placed)
    timeline = Timeline(buffers)
    most = {space: _bytes([*buffers.set_aside(space), *most_live(timeline.of(space))[1]]) for space in MemorySpace}
    return {space.name: (used, placed.capacity(space)) for space, used in most.items() if used}


def _shared_slots(timeline: Timeline) -> Iterator[Finding]:
    for first, second in combinations((each for each in timeline.lifetimes if each.buffer.slot), 2):
        if first.buffer.slot == second.buffer.slot and second.start < first.end and second.within is not first:
            needed = f"{first.buffer.what}, which line {timeline.loc(first.end).line} still needs"
            message = f"{second.buffer.what}, takes the pl.MemRef slot of {needed}"
            yield second.buffer.loc.finding("syntax.slot-in-use", message, cure="Give it another slot")
            return


def _placed_by_the_assembler(timeline: PtoasTimeline, buffers: Buffers) -> Iterator[Finding]:
    placed, found = buffers.placed, plan(timeline, buffers)
    name, limit = repr(placed.kernel.name), placed.capacity(MemorySpace.Vec)
    is_certain = found.least > limit
    if found.size > limit:
        needed = found.least if is_certain else found.size
        why = _NO_REUSE if not found.is_reusing else _NOT_IN_PLACE if is_certain else _GAPS
        yield max(found.buffers, key=lambda each: each.size).loc.finding(
            _PLANNER,
            f"{name} {'needs' if is_certain else 'may need'} {needed:,} bytes of Vec, and {placed.arch.name} has "
            f"{limit:,}. Under MemoryPlanner.PTOAS, {why}. Its buffers:{_listing(found.buffers)}",
            "error" if is_certain else "warning",
            cure="Use smaller tiles, or the default memory planner",
            related=_places(found.buffers),
            values={"memory": "Vec", "needed": needed, "limit": limit},
            recoverable=True,
        )
    if found.is_reusing and found.slotted and not is_certain:
        yield found.slotted[0].loc.finding(
            "capacity.pipeline-slots",
            f"the tiles of {name} do not all fit in Vec side by side. Under MemoryPlanner.PTOAS, ptoas 0.57 then gives "
            "the stages of this load one address, and refuses its own plan",
            "warning" if Version(placed.applies[0].version).does("later assembler") else "error",
            cure="Use pl.range for this loop, smaller tiles, or the default memory planner",
            recoverable=True,
        )


def check(placed: Placed) -> Iterator[Finding]:
    buffers = Buffers(placed)
    timeline = (PtoasTimeline if placed.planner is MemoryPlanner.PTOAS else Timeline)(buffers)
    yield from _shared_slots(timeline)
    for space in MemorySpace:
        if isinstance(timeline, PtoasTimeline) and space is MemorySpace.Vec:
            yield from _placed_by_the_assembler(timeline, buffers)
            continue
        lifetimes, fixed, limit = timeline.of(space), buffers.set_aside(space), placed.capacity(space)
        if _bytes(fixed) + _bytes(each.buffer for each in lifetimes) <= limit:
            continue
        moment, live = most_live(lifetimes)
        live, planned = [*fixed, *live], [*fixed, *regions(lifetimes)]
        loc = max(fixed, key=lambda each: each.size).loc if _bytes(fixed) > limit else timeline.loc(moment)
        if loc == placed.kernel.loc:  # Whole tensors are loaded there, each for a line that uses it.
            loc = max(live, key=lambda each: each.size).loc
        name, has = repr(placed.kernel.name), f"{placed.arch.name} has {limit:,}"
        if _bytes(live) > limit:
            yield loc.finding(
                f"capacity.{space.name.lower()}",
                f"{name} needs {_bytes(live):,} bytes of {space.name} here, and {has}. Live:{_listing(live)}",
                cure="Use smaller tiles",
                related=_places(live),
                values={"memory": space.name, "needed": _bytes(live), "limit": limit},
            )
        elif _bytes(planned) > limit and placed.planner is MemoryPlanner.PYPTO:
            yield loc.finding(
                _PLANNER,
                f"{name} needs {_bytes(planned):,} bytes of {space.name}, and {has}. At most {_bytes(live):,} are live "
                f"at once, but the default memory planner never divides a buffer. Its buffers:{_listing(planned)}",
                cure="Use smaller tiles, or fewer different sizes of tile",
                related=_places(planned),
                values={"memory": space.name, "needed": _bytes(planned), "limit": limit},
                recoverable=True,
            )
