"""Whether the task runtime's rings are large enough for the graph, and if not, the least size that is.

`host_build_graph` frees nothing, so all of the graph must fit. `tensormap_and_ringbuffer` retires the tasks of a ring
in order, each once its scope has closed; however fast the kernels are, everything since the oldest task of an open
scope is still live. What fails even then is an error. What depends on timing is a warning.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.card.values import Data
from harness.core.finding import Finding
from harness.core.rings import RING_COUNT, RingSizes
from harness.ir.nodes import Loc

HEAP_UNIT = 1024
WRITER_RECORDS = 65536
GRAPH_FAN_IN = 128
GRAPH_READY_QUEUE = 8192


def heap_bytes(size: int) -> int:
    """What a tensor of this many bytes takes."""
    return -(-size // HEAP_UNIT) * HEAP_UNIT


Slot = tuple[list[Any], int]  # Where to add the heap bytes of a task.


@dataclass(slots=True)
class _Queue:
    """Four entries for each task in turn: its heap bytes, its edges, the first entry that is still live, its `Loc`."""

    entries: list[Any] = field(default_factory=list)
    held_from: int = 0
    held_by: int = -1  # The depth of the open scope that holds the task at `held_from`, or -1.


class RingUse:
    """The entries of a queue, as columns."""

    def __init__(self, entries: list[Any]) -> None:
        self.heap, self.edges, held_from = (np.array(entries[column::4], np.int64) for column in range(3))
        self.oldest = held_from // 4
        self.places: list[Loc] = entries[3::4]

    def live(self, amounts: Data | int) -> Data:
        """At each submit, the sum of `amounts` over the live tasks."""
        running = np.zeros(len(self.heap) + 1, np.int64)
        running[1:] = amounts
        running = running.cumsum()
        totals: Data = running[1:] - running[self.oldest]
        return totals


def _power_of_two(least: int) -> int:
    return max(4, 1 << (least - 1).bit_length())


def _heap_stalls_at(ring: RingUse, size: int) -> int | None:
    """The first task whose block finds no room. A block never straddles the end, nor closes the gap after a wrap."""
    live: deque[tuple[int, int]] = deque()
    top = tail = 0
    for task, (block, oldest) in enumerate(zip(ring.heap.tolist(), ring.oldest.tolist(), strict=True)):
        while live and live[0][0] < oldest:
            tail = live.popleft()[1]
        if not block:
            continue
        if top < tail:
            if tail - top <= block:
                return task
        elif size - top < block:
            if tail > block:
                top = 0
            elif not live and size >= block:
                top = tail = 0
            else:
                return task
        top += block
        live.append((task, top))
    return None


def _least_heap(ring: RingUse, floor: int) -> int:
    """Blocks are whole units, so only whole units matter. Twice the live bytes and two blocks are always enough."""
    enough = 2 * (floor + int(ring.heap.max()))
    step = max(HEAP_UNIT, (enough - floor) // 256 // HEAP_UNIT * HEAP_UNIT)
    size = next((size for size in range(floor, enough, step) if _heap_stalls_at(ring, size) is None), enough)
    while step > HEAP_UNIT:
        step = max(HEAP_UNIT, step // 2 // HEAP_UNIT * HEAP_UNIT)
        if size - step >= floor and _heap_stalls_at(ring, size - step) is None:
            size -= step
    return size


class Rings:
    def __init__(self, runtime: str, sizes: RingSizes) -> None:
        self.runtime, self.sizes = runtime, sizes
        self.whole_graph = runtime == "host_build_graph"
        self._queues = [_Queue() for _ in range(1 if self.whole_graph else RING_COUNT)]
        self.ready: Counter[tuple[int, str]] = Counter()  # Tasks by their depth in the graph and their kind of core.
        self._last = len(self._queues) - 1

    def open_scope(self, depth: int) -> None:
        """Whichever scope was open at this depth has closed."""
        queue = self._queues[depth if depth < self._last else self._last]
        if queue.held_by >= depth and not self.whole_graph:
            queue.held_by = -1

    def admit(self, loc: Loc, depth: int, edges: int) -> Slot:
        queue = self._queues[depth if depth < self._last else self._last]
        entries = queue.entries
        start = len(entries)
        if queue.held_by < 0 or (queue.held_by > depth and not self.whole_graph):
            queue.held_from, queue.held_by = start, depth
        entries += 0, edges, queue.held_from, loc
        return entries, start

    def peaks(self) -> dict[str, tuple[int, int]]:
        """The most tasks and heap bytes that each ring must hold at once however fast the kernels are, and its size."""
        found = {}
        for number, ring in ((n, RingUse(queue.entries)) for n, queue in enumerate(self._queues) if queue.entries):
            found[f"ring {number} tasks"] = int(ring.live(1).max()), self.sizes.task_window[number]
            if ring.heap.any():
                found[f"ring {number} heap bytes"] = int(ring.live(ring.heap).max()), self.sizes.heap[number]
        return found

    def findings(self, records: int, entry: Loc) -> Iterator[Finding]:
        yield from self.sizes.findings
        for number, queue in enumerate(self._queues):
            if queue.entries and not self._holds_all_at_once(number, queue.entries):
                yield from self._exhausted(number, RingUse(queue.entries))
        if not self.whole_graph:
            return
        if records > WRITER_RECORDS:
            message = f"{self.runtime} holds {WRITER_RECORDS} writer records, and this graph leaves {records}"
            yield entry.finding(
                "ring.writer-records", message, cure="No setting raises that: use a manual scope, or fewer tasks"
            )
        yield from self._overflowing(entry)

    def _holds_all_at_once(self, number: int, entries: list[Any]) -> bool:
        """Then it cannot run out, whatever is live."""
        sizes, most_edges = self.sizes, GRAPH_FAN_IN if self.whole_graph else self.sizes.dep_pool[number]
        return (
            len(entries) // 4 < sizes.task_window[number]
            and sum(entries[::4]) <= sizes.heap[number]
            and sum(entries[1::4]) <= most_edges
        )

    def _overflowing(self, entry: Loc) -> Iterator[Finding]:
        """The tasks that wait for none are all queued before the first one runs. For the others it is up to timing."""
        if crowded := [
            (depth, -count, kind) for (depth, kind), count in self.ready.items() if count > GRAPH_READY_QUEUE
        ]:
            depth, _, kind = min(crowded)
            is_certain = depth == 0 and self.sizes.has_fixed_queues
            message = (
                f"{self.ready[depth, kind]} {kind} tasks {'may be' if depth else 'are'} ready at once. In the runtime "
                f"of PyPTO 2026-08, {self.runtime} queues {GRAPH_READY_QUEUE} and fails past that (code 104)"
            )
            cure = "Give each task more work, or chain them by `deps`"
            yield entry.finding("ring.ready-queue", message, "error" if is_certain else "warning", cure=cure)

    def _exhausted(self, number: int, ring: RingUse) -> Iterator[Finding]:
        name = self.runtime if self.whole_graph else f"ring {number} of {self.runtime}"
        why = "the whole graph must fit at once" if self.whole_graph else "nothing retires until its scope closes"

        def first_past(totals: Data, limit: int) -> Loc:
            return ring.places[int(np.argmax(totals > limit))]

        window, spare = self.sizes.task_window[number], 0 if self.whole_graph else 1
        tasks = ring.live(1)
        if tasks.max() + spare > window:
            message = f"the task window of {name} ran out: it is {window}, {tasks.max()} tasks are live, and {why}"
            least = _power_of_two(int(tasks.max()) + spare)
            advice, values = f"Set ring_task_window to {least}", {"ring": number, "size": window, "needed": least}
            yield first_past(tasks, window - spare).finding("ring.task-window", message, cure=advice, values=values)

        heap, live = self.sizes.heap[number], int(ring.live(ring.heap).max())
        stall = _heap_stalls_at(ring, heap) if 2 * (live + ring.heap.max()) > heap else None
        if stall is not None:
            least = live if self.whole_graph else _least_heap(ring, live)
            message = f"the heap of {name} ran out: it has {heap} bytes, {live} are live, and {why}"
            advice = f"Set ring_heap to {least} (the real toolchain's RunConfig takes {_power_of_two(least)})"
            values = {"ring": number, "size": heap, "needed": least}
            yield ring.places[stall].finding("ring.heap", message, cure=advice, values=values)

        if self.whole_graph:
            if ring.edges.max() > GRAPH_FAN_IN:
                message = f"a task waits for {ring.edges.max()} others, and {name} allows {GRAPH_FAN_IN}"
                advice = "Join them in groups with pl.system.task_dummy"
                yield first_past(ring.edges, GRAPH_FAN_IN).finding("ring.fan-in", message, cure=advice)
            return
        pool, edges = self.sizes.dep_pool[number], ring.live(ring.edges)
        if (most := edges.max()) > pool:
            message = f"the dependency pool of {name} runs out if the kernels lag: it is {pool}, for {most} edges"
            advice, values = f"Set ring_dep_pool to {most}", {"ring": number, "size": pool, "needed": int(most)}
            yield first_past(edges, pool).finding("ring.dep-pool", message, "warning", cure=advice, values=values)
