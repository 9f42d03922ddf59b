"""The task graph, with the edges that the real runtimes derive, and the order that those edges guarantee."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from harness.sim.regions import Region, covers, region_of

if TYPE_CHECKING:
    from harness.ir.nodes import Launch
    from harness.sim.memory import View

_CROWD = 8


class Task:
    """A node of the graph. One without a `launch` is the orchestrator at some moment, or stands for a crowd."""

    __slots__ = ("after", "chain", "id", "is_tail", "launch", "level", "manual", "weight")

    def __init__(self, id: int, after: set[Task], launch: Launch | None, manual: bool = False) -> None:
        self.id = id
        self.after = after
        self.launch = launch
        self.manual = manual
        self.weight = 1  # How many real tasks it stands for.
        # Tasks are strung into chains, in which each follows the one before, so most questions of order need no search.
        self.chain, self.is_tail, level = id, True, 0
        for task in after:
            if task.level >= level:
                level = task.level + 1
            if task.is_tail and self.chain == id:
                self.chain, task.is_tail = task.chain, False
        self.level: int = level


class Agent:
    """One block of a task, between two barriers. If it names a `core`, that core alone, between two of its waits."""

    __slots__ = ("block", "core", "epoch", "task", "turn")

    def __init__(self, task: Task, block: int = 0, epoch: int = 0, core: str = "", turn: int = 0) -> None:
        self.task, self.block, self.epoch, self.core, self.turn = task, block, epoch, core, turn


class Graph:
    def __init__(self) -> None:
        self._nodes: list[Task] = []
        self.records = 0  # Writer records that the runtime holds.
        self._searched: Task | None = None
        self._frontier: list[tuple[int, Task]] = []
        self._seen: set[Task] = set()
        self._latest: dict[int, int] = {}

    def task(self, after: set[Task], launch: Launch | None = None, manual: bool = False) -> Task:
        task = Task(len(self._nodes) + 1, after, launch, manual)
        self._nodes.append(task)
        return task

    def release(self) -> None:
        """Drop the edges after a run, so that the few tasks which a report may name do not keep all the rest."""
        for task in self._nodes:
            task.after.clear()
        self._nodes, self._frontier, self._seen = [], [], set()

    def look_up(self, views: Iterable[View], after: set[Task]) -> None:
        """Add the tasks that a reader of `views` waits for: their owners, and the recorded writers that overlap."""
        for view in views:
            buffer = view.buffer
            if buffer.whole is None:
                continue
            if buffer.owner is not None:
                after.add(buffer.owner)
            if buffer.manual_dep:
                continue
            region = view.region or region_of(view)
            producers = region.producers
            if producers:
                after.update(producers if len(producers) <= _CROWD else self._producers(region))
            for other in region.conflicting:
                if other.producers:
                    after.update(self._producers(other))

    def _producers(self, region: Region) -> Iterable[Task]:
        """One node stands for a crowd of writers, so that N readers after N writers do not make N * N edges."""
        if len(region.producers) > _CROWD:
            crowd = self.task(set(region.producers))
            crowd.weight, crowd.level = sum(task.weight for task in region.producers), crowd.level - 1
            region.producers = [crowd]
        return region.producers

    def record(self, task: Task, inouts: Iterable[View], outputs: Iterable[View]) -> None:
        """Put `task` on record as a writer. As an in-out it replaces the records that it covers."""
        records = self.records
        for view in inouts:
            if not view.buffer.manual_dep:
                region = view.region or region_of(view)
                if not region.recorded:
                    region.enter_records()
                for other in region.conflicting:
                    if other.producers and covers(region, other):
                        records -= sum(producer.weight for producer in other.producers)
                        other.producers = ()
                for producer in region.producers:
                    records -= producer.weight
                region.producers = [task]
                records += 1
        self.records = records
        for view in outputs:
            if not view.buffer.manual_dep:
                region = view.region or region_of(view)
                if not region.recorded:
                    region.enter_records()
                producers: Any = region.producers or []
                producers.append(task)
                region.producers = producers
                self.records += 1

    def precedes(self, earlier: Task, task: Task) -> bool:
        """Whether a path of edges leads from `earlier` to `task`, the newest task.

        The search goes backwards, latest first and no further than it must, and resumes for the next question about
        the same task. An answer of yes is kept as an edge, where the searches of later tasks soon meet it.
        """
        if earlier.chain == task.chain:
            return True
        if self._searched is not task:
            self._searched, self._frontier, self._seen, self._latest = task, [], set(), {}
            self._visit(task)
        frontier = self._frontier
        while self._latest.get(earlier.chain, 0) < earlier.id:
            if not frontier or -frontier[0][0] < earlier.id:
                return False
            if earlier in frontier[0][1].after:
                break
            self._visit(heapq.heappop(frontier)[1])
        task.after.add(earlier)
        return True

    def _visit(self, task: Task) -> None:
        for earlier in task.after - self._seen:
            self._seen.add(earlier)
            heapq.heappush(self._frontier, (-earlier.id, earlier))
            if self._latest.get(earlier.chain, 0) < earlier.id:
                self._latest[earlier.chain] = earlier.id
