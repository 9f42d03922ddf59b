"""Order between the cores of one launch: by pipes, events and barriers, and by the regions of the vector lanes.

One run of a kernel may stand for several cores, as a mixed kernel stands for a cube core and two lanes.
`BlockCores` has the latest agent of each. A core `sends` by ending its agent, and whoever `receives` that follows it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import count, repeat
from typing import Any

from harness.card.graph import Agent
from harness.ir.placement import CUBE, LANES, VECTOR

# The cores that each name of an agent stands for. With no name, the cores of the block are not told apart.
CORES: dict[str, tuple[str, ...]] = {"": (CUBE, *LANES), VECTOR: LANES, **{core: (core,) for core in (CUBE, *LANES)}}

_TICKS = count(1)


class Epoch(Agent):
    """One core, between two moments at which it sends or receives. `seen` is its vector clock within the launch."""

    __slots__ = ("after", "cluster", "seen", "tick")

    def __init__(self, block: int, core: str, after: Sequence[Agent], cluster: BlockCores | None) -> None:
        first = after[0]
        super().__init__(first.task, block, core)
        self.after, self.cluster, self.tick = after, cluster, next(_TICKS)
        if len(after) == 1 and first.core == core and first.block == block:
            self.seen = first.seen
            return
        seen = dict(first.seen)
        for other in {id(each.seen): each.seen for each in after if each.seen is not first.seen}.values():
            seen.update((core_id, tick) for core_id, tick in other.items() if seen.get(core_id, -1) < tick)
        for each in after:
            seen[each.block, each.core] = max(each.tick, seen.get((each.block, each.core), 0))
        self.seen = seen


def meeting(sent: Sequence[Agent]) -> Agent:
    """An agent that follows all of `sent`, and makes no access itself: the moment at which a barrier opens."""
    return Epoch(-1, "", sent, None)


class BlockCores:
    """`running` is the agent that makes the kernel's accesses now."""

    def __init__(self, agent: Agent) -> None:
        self.latest = dict.fromkeys(CORES[agent.core], agent)
        self.running = agent
        self.halves_marked = False  # The kernel says before each access which half makes it: see `passes.kernels`.
        self.pipes: dict[object, Any] = {}  # The pipes that the compiler adds between the halves, by side and lane.
        self.pushed: dict[int, list[Agent]] = {}  # For each tile that crosses, the agents at its last push.
        self._renew(self.latest, ())

    def become(self, name: str) -> Agent:
        """Let the cores called `name` run. If they have been running apart, they follow each other from now on."""
        latest, cores = self.latest, CORES[name]
        before = [*dict.fromkeys(map(latest.get, cores, repeat(self.running)))]
        if len(before) == 1 and before[0].core == name:
            self.running = before[0]
        else:
            self.running = Epoch(self.running.block, name, before, self)
            latest.update(dict.fromkeys(cores, self.running))
        return self.running

    def send(self, cores: Iterable[str]) -> list[Agent]:
        """The agents that stand for all that `cores` have done so far, and for nothing that they do later."""
        return self._renew(cores, ())

    def receive(self, cores: Iterable[str], sent: Sequence[Agent]) -> None:
        self._renew(cores, sent)

    def _renew(self, cores: Iterable[str], sent: Sequence[Agent]) -> list[Agent]:
        latest = self.latest
        ended = list(dict.fromkeys(latest[core] for core in cores if core in latest))
        for old in ended:
            new = Epoch(old.block, old.core, (old, *sent), self)
            for core, agent in latest.items():
                if agent is old:
                    latest[core] = new
            if self.running is old:
                self.running = new
        return ended
