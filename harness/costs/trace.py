"""Runs in the Trace Event Format, which Perfetto opens.

A run with an estimate has estimated time as its axis, and a track for each core. Any other has a track for each kernel,
and its axis is no time: one step, shown as a second, is one link of a chain of dependencies.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from harness.card.graph import indices
from harness.core.files import replace_text, stem_for
from harness.costs.timing import Schedule
from harness.costs.workload import Workload

MAX_SLICES = 200_000  # Of one run. Later ones are left out.
STEP = 1_000_000  # Microseconds.


class _Slice(NamedTuple):
    node: int
    track: str
    start: float
    length: float
    details: dict[str, Any]


def write_trace(folder: Path, name: str, runs: Sequence[tuple[Workload, Schedule | None]]) -> Path:
    """To a file that is named after `name`."""
    path, ids = folder / f"{stem_for(name)}.json", count(1)
    events = [event for workload, plan in runs for event in _events(workload, plan, ids)]
    replace_text(path, json.dumps({"traceEvents": events}, default=str))
    return path


def _in_time(plan: Schedule) -> Iterator[_Slice]:
    for node, block, start, end, cube, vectors in sorted(plan.blocks, key=lambda each: each.start):
        for track in [f"cube core {cube:02}"] * (cube >= 0) + [f"vector core {core:02}" for core in vectors]:
            yield _Slice(node, track, start, (end - start) * 0.999, {"block of the launch": block})


def _in_steps(workload: Workload) -> Iterator[_Slice]:
    """The tasks of one kernel and one step stand side by side."""
    steps: list[int] = []
    places: dict[int, tuple[int | None, str, int]] = {}
    for index, node in enumerate(workload.nodes):
        steps.append(max((steps[each] + (each in places) for each in node.after), default=0))
        if node.kernel is not None:
            places[index] = node.rank, workload.kernels[node.kernel].name, steps[-1]
    sharing, placed = Counter(places.values()), Counter[object]()
    for index, place in places.items():
        width = 0.8 * STEP / sharing[place]
        yield _Slice(index, place[1], place[2] * STEP + placed[place] * width, 0.9 * width, {})
        placed[place] += 1


def _events(workload: Workload, plan: Schedule | None, ids: Iterator[int]) -> Iterator[dict[str, Any]]:
    """Each rank is a process. Arrows lead from the last slice of a task to the first of each task that waits for it."""
    slices = list(_in_time(plan) if plan else _in_steps(workload))
    axis = "estimated times" if plan else "simulated; steps of dependency, not times"
    axis += f", first {MAX_SLICES:,} slices only" * (len(slices) > MAX_SLICES)
    del slices[MAX_SLICES:]
    processes = {rank: next(ids) for rank in sorted({workload.nodes[each.node].rank or 0 for each in slices})}
    for rank, process in processes.items():
        name = f"rank {rank} of {workload.name}" if workload.on_host else workload.name
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": f"{name} ({axis})"}}
    tracks: dict[tuple[int, str], dict[str, int]] = {}
    for rank, track in sorted({(workload.nodes[each.node].rank or 0, each.track) for each in slices}):
        tracks[rank, track] = {"pid": processes[rank], "tid": next(ids)}
        yield {"ph": "M", "name": "thread_name", "args": {"name": track}} | tracks[rank, track]
    first: dict[int, dict[str, Any]] = {}
    last: dict[int, dict[str, Any]] = {}
    for index, track, start, length, details in slices:
        node = workload.nodes[index]
        assert node.kernel is not None
        kernel, thread = workload.kernels[node.kernel], tracks[node.rank or 0, track]
        details = {"launched at": kernel.launched_at, **details, **indices(node.loops)}
        yield {"ph": "X", "name": kernel.name, "args": details, "ts": round(start, 3), "dur": round(length, 3)} | thread
        last[index] = thread | {"ts": round(start + length / 2, 3)}
        first.setdefault(index, last[index])
    for index, node in enumerate(workload.nodes):
        producers = [last[each] for each in node.after if each in last]
        if index not in first and producers:  # A join stands for its latest task.
            last[index] = max(producers, key=lambda point: point["ts"])
        for producer in producers if index in first else ():
            edge = {"name": "dependency", "cat": "dependency", "id": next(ids)}
            yield edge | {"ph": "s"} | producer
            yield edge | {"ph": "f", "bp": "e"} | first[index]
