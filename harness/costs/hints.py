"""Changes that would make a run faster, each at its line, with what the model of time says that it would gain."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from harness.costs.counts import KernelCost
from harness.costs.recorder import Window
from harness.costs.timing import Schedule, time_block
from harness.costs.workload import L2_LINE, Block, KernelLoop, Launched, Tally, Workload
from harness.ir.arch import Speeds

WORTH_SAYING = 0.03  # Of the run's estimated time.
_REREAD = 4  # Times that a line must load the same bytes.
_MAX_STAGES = 4
_MAX_PAIRS = 4096  # Of windows, in one test of whether two tasks touch the same bytes.


class Hint(NamedTuple):
    file: str
    line: int
    rule: str
    gain: float  # Microseconds, at most.
    text: str


def hints(
    workload: Workload, plan: Schedule, costs: Mapping[int, KernelCost], footprints: Mapping[int, set[Window] | None]
) -> Iterator[Hint]:
    on_path: dict[int, list[int]] = defaultdict(list)  # The nodes of each kernel.
    for node, _ in plan.critical_path():
        if (index := workload.nodes[node].kernel) is not None and node in plan.unhindered:
            on_path[index].append(node)
    found = list(_needless_dependencies(workload, plan, footprints))
    for index, nodes in on_path.items():
        working = sum(plan.end[node] - plan.ready[node] for node in nodes)
        if working >= WORTH_SAYING * plan.total:
            kernel = _CriticalKernel(workload, plan, plan.speeds, index, nodes, working, costs[index])
            found += [*kernel.short_transfers(), *kernel.more_stages(), *kernel.reloads(), *kernel.idle_cores()]
    return (hint for hint in found if hint.gain >= WORTH_SAYING * plan.total)


@dataclass
class _CriticalKernel:
    workload: Workload
    plan: Schedule
    speeds: Speeds
    index: int
    nodes: list[int]  # Its tasks on the critical path.
    working: float  # Their time.
    cost: KernelCost

    def __post_init__(self) -> None:
        blocks = (block for node in self.nodes for block in self.workload.blocks[node])
        self.slowest: Block = max(blocks, key=lambda block: sum(self.plan.times[id(block)].phases))

    def _gain(
        self, change: Callable[[Tally], Tally] = lambda same: same, stages: Mapping[KernelLoop, int] = {}
    ) -> float:
        """What the kernel would save if each of its blocks gained the same share as its slowest."""
        before = sum(self.plan.times[id(self.slowest)].phases)
        after = sum(time_block(tuple(map(change, self.slowest)), self.speeds, stages).phases)
        return self.working * (before - after) / (before + self.speeds.task_gap)

    def _gain_with(self, changed: Tally, fewer_trips: int = 1) -> float:
        """`changed` replaces the tally of its step, whose loop then takes `fewer_trips` times fewer iterations."""

        def change(tally: Tally) -> Tally:
            calls = -(-tally.calls // fewer_trips) if tally.step.loop == changed.step.loop else tally.calls
            return (changed if tally[:3] == changed[:3] else tally)._replace(calls=calls)

        return self._gain(change)

    def short_transfers(self) -> Iterator[Hint]:
        for tally in self.slowest:
            step, amount, units = tally.step, tally.amount, tally.units
            if step.activity in ("load", "store") and units >= 2 * amount > 0:
                text = (
                    f"this {step.activity} moves runs of about {amount * L2_LINE // units} bytes, and memory is "
                    f"accessed in lines of {L2_LINE}. Make the tile's last axis longer"
                )
                gain = self._gain_with(tally._replace(units=amount), units // amount)
                yield Hint(step.file, step.line, "short", gain, text)

    def more_stages(self) -> Iterator[Hint]:
        for loop in dict.fromkeys(tally.step.loop for tally in self.slowest if tally.step.activity == "load"):
            more, sides = loop.stages + 1, {tally.step.side for tally in self.slowest if tally.step.loop == loop}
            staged = [self.cost.buffers.get("Vec" if side == "vector" else "Mat", (0, 0)) for side in sides]
            fits = all(used * more <= size * loop.stages for used, size in staged)
            if loop.line and fits and more <= min(_MAX_STAGES, loop.trips or _MAX_STAGES):
                text = f"this loop waits for its loads, and has room for another stage: pl.pipeline(..., stage={more})"
                yield Hint(loop.file, loop.line, "stages", self._gain(stages={loop: more}), text)

    def reloads(self) -> Iterator[Hint]:
        blocks = self.workload.distinct_blocks()
        for mine in self.slowest:
            if mine.step.activity == "load" and (once := self.workload.distinct_bytes[mine.step]):
                loaded = sum(count * each.amount for block, count in blocks for each in block if each.step == mine.step)
                if (times := loaded // once) >= _REREAD:
                    text = (
                        f"this loads the same {once:,} bytes {times} times. "
                        "Load them outside the loop, or do more work with each load"
                    )
                    gain = self._gain_with(mine._replace(units=mine.units // times, amount=mine.amount // times))
                    yield Hint(mine.step.file, mine.step.line, "reloaded", gain, text)

    def idle_cores(self) -> Iterator[Hint]:
        launched = self.workload.kernels[self.index]
        noun = "cube cores" if launched.cubes else "vector cores"
        used, there = self.cost.cores[noun]
        spans = sorted((self.plan.ready[node], self.plan.end[node]) for node in self.nodes)
        if 2 * used > there:
            return
        starts, ends = np.array([(each.start, each.end) for each in self.plan.blocks]).T
        taken = np.array([each.cube >= 0 if launched.cubes else len(each.vectors) for each in self.plan.blocks])
        busy = np.mean([taken @ ((starts <= moment) & (moment < ends)) for moment in _moments(spans)])
        if 2 * busy <= there:
            text = f"this kernel runs on {used} of {there} {noun}, and most others are idle. Split it into more blocks"
            own = sum(self.plan.times[id(self.slowest)].phases)
            gain = self.working * own / (own + self.speeds.task_gap) * (1 - busy / there) - self._cost_of_more(there)
            yield Hint(launched.file, launched.line, "idle", gain, text)

    def _cost_of_more(self, blocks: int) -> float:
        return len(self.nodes) * (self.speeds.load_latency + blocks * self.speeds.dispatch / 2)


def _moments(spans: list[tuple[float, float]]) -> list[float]:
    """The middles of a few of these spans."""
    return [(start + end) / 2 for start, end in spans[:: max(1, len(spans) // 16)]]


def _needless_dependencies(
    workload: Workload, plan: Schedule, footprints: Mapping[int, set[Window] | None]
) -> Iterator[Hint]:
    """The runtime orders tasks by the whole tensors that they are given, not by the bytes that they touch."""
    gains: dict[tuple[Launched, Launched], float] = defaultdict(float)
    needed: set[tuple[Launched, Launched]] = set()
    for node, span in plan.critical_path():
        cause = plan.cause[node]
        later, earlier = (None if each is None else workload.nodes[each].kernel for each in (node, cause))
        if later is None or earlier is None or cause is None:
            continue
        if (pair := (workload.kernels[later], workload.kernels[earlier])) not in needed:
            if _are_apart(footprints.get(node), footprints.get(cause)):
                gains[pair] += min(span, plan.end[cause] - plan.ready[cause] + plan.overhead(cause))
            else:
                needed.add(pair)
    for (waiter, producer), gain in gains.items():
        whom = "its own earlier tasks" if waiter == producer else f"{producer.name!r}"
        text = (
            f"this kernel waits for {whom} only because they share a tensor: they touch different bytes of it. "
            "Pass each task its own slice, or launch them as blocks of one pl.spmd"
        )
        yield Hint(waiter.file, waiter.line, "dependency", gain * ((waiter, producer) not in needed), text)


def _are_apart(first: set[Window] | None, second: set[Window] | None) -> bool:
    """Whether two tasks share a tensor that one of them writes, yet neither writes a byte that the other touches."""
    if not first or not second or len(first) * len(second) > _MAX_PAIRS:
        return False
    pairs = [(a, b) for a, b in product(first, second) if a[0] == b[0] and (a[-1] or b[-1])]
    return bool(pairs) and not any(np.shares_memory(_addresses(a), _addresses(b)) for a, b in pairs)


def _addresses(window: Window) -> Any:
    """An array that has only the addresses of a window. Nothing may read it."""
    _, start, shape, strides, itemsize, _ = window
    layout = {"shape": shape, "strides": strides, "typestr": f"|V{itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (1 + start, True)}))
