"""The listener that turns the record of each run into counts, an estimated time and hints."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import accumulate

from harness.checks.capacity import peaks
from harness.checks.tiles import Placed
from harness.costs import timing
from harness.costs.counts import CUBE, NANOSECONDS, READ, VECTOR, WRITTEN, Cost, KernelCost, keep_peaks, largest
from harness.costs.hints import hints
from harness.costs.recorder import WorkRecorder
from harness.costs.workload import Block, Workload, WorkStep
from harness.ir.arch import ARCHITECTURES, Speeds
from harness.ir.rewrite import inlined, with_body
from harness.sim.listeners import RunView

RUNTIME, BANDWIDTH = "the runtime's overhead", "the card's memory bandwidth"
_SATURATED = 0.75  # A task that uses this share of the card's bandwidth is bound by it, whatever its cores are doing.


class Meter(WorkRecorder):
    """Adds up every run that it hears to its end, until `take` is called."""

    def __init__(self, *, keeps_runs: bool = False) -> None:
        self._cost, self._keeps_runs = Cost(), keeps_runs
        self._hints: dict[tuple[str, int, str], tuple[float, str]] = {}  # By place and rule: the gain, and the words.
        self.runs: list[tuple[Workload, timing.Schedule | None]] = []  # For a trace, which empties it.

    def take(self) -> Cost | None:
        """What was counted since the last call, if anything ran."""
        taken, found, self._cost, self._hints = self._cost, self._hints, Cost(), {}
        best_first = sorted(found, key=lambda key: -found[key][0])
        taken.hints = [(file, line, found[file, line, rule][1]) for file, line, rule in best_first]
        return taken if taken.runs else None

    def ended(self, run: RunView) -> None:
        cost, workload = self._cost, self.workload()
        cost.runs += 1
        cost.steering ^= workload.steering
        for rings in run.all_rings:
            keep_peaks(cost.rings, rings.peaks())
        architecture, plan = ARCHITECTURES[workload.arch], None
        speeds = None if workload.on_host else architecture.speeds
        kernels = self._count(workload, speeds)
        if speeds is None:
            cost.no_estimate = (
                "it runs on several cards" if workload.on_host else f"no times of {workload.arch} are public"
            )
        else:
            plan = timing.schedule(workload, speeds, architecture.clusters)
            cost.estimated_us += plan.total
            cost.floor_us += timing.floor(workload, speeds, architecture.clusters)
            _attribute_time(workload, plan, kernels, architecture.clusters)
            for hint in hints(workload, plan, kernels, self.footprints):
                self._hints[hint[:3]] = max(self._hints.get(hint[:3], hint[3:]), hint[3:])
        if self._keeps_runs:
            self.runs.append((workload, plan))
        del self.footprints

    def _kernel(self, name: str, file: str, line: int) -> KernelCost:
        known = (each for each in self._cost.kernels if (each.name, each.file, each.line) == (name, file, line))
        if (kernel := next(known, None)) is None:
            self._cost.kernels.append(kernel := KernelCost(name, file, line))
        return kernel

    def _count(self, workload: Workload, speeds: Speeds | None) -> dict[int, KernelCost]:
        """Returns the entry of each of the workload's kernels that ran."""
        kernels: dict[int, KernelCost] = {}
        work = {id(block): _work(block) for block, _ in workload.distinct_blocks()}
        for index, node in enumerate(workload.nodes):
            if node.kernel is None:
                continue
            if node.kernel not in kernels:
                kernels[node.kernel] = self._kernel(*workload.kernels[node.kernel][:3])
            kernel, blocks = kernels[node.kernel], [id(block) for block in workload.blocks.get(index, ())]
            kernel.tasks += 1
            kernel.blocks += len(blocks) or 1
            for measure in {measure for key in blocks for measure in work[key]}:
                kernel.if_all_heaviest[measure] += len(blocks) * max(work[key][measure] for key in blocks)
        for index, kernel in kernels.items():
            for block, count in workload.distinct_blocks(index):
                _add_lines(kernel, block, count, speeds)
            for part in self.launches[index].parts:
                whole = with_body(part.kernel, inlined(part.kernel.body))
                keep_peaks(kernel.buffers, peaks(Placed(whole, workload.arch)))
        if _work(workload.orchestrator):
            _add_lines(self._kernel("the orchestrator", *self.entry), workload.orchestrator, 1, None)
        for index in _longest_chain(workload):
            self._cost.critical_path += 1
            kernels[index].critical += 1
        return kernels


def _measure(step: WorkStep) -> str | None:
    if step.activity in ("load", "store", "element"):
        return WRITTEN if step.writes else READ
    return {"cube": CUBE, "vector": VECTOR}.get(step.activity)


def _work(block: Block) -> Counter[str]:
    work = Counter[str]()
    for tally in block:
        if measure := _measure(tally.step):
            work[measure] += tally.amount
    return work


def _add_lines(kernel: KernelCost, block: Block, copies: int, speeds: Speeds | None) -> None:
    for tally in block:
        time = round(copies * 1000 * timing.duration(tally, speeds)) if speeds else 0
        if amounts := +Counter({NANOSECONDS: time, _measure(tally.step): copies * tally.amount}):
            amounts.pop(None, None)
            kernel.lines.setdefault((tally.step.file, tally.step.line), Counter()).update(amounts)  # type: ignore[arg-type]


def _longest_chain(workload: Workload) -> list[int]:
    """The kernel of each task of the longest chain in which each task waits for the one before."""
    lengths: list[int] = []
    for node in workload.nodes:
        lengths.append(max((lengths[earlier] for earlier in node.after), default=0) + (node.kernel is not None))
    chain, candidates = [], tuple(range(len(lengths)))
    while candidates:
        node = workload.nodes[max(candidates, key=lambda index: (lengths[index], index))]
        chain += [] if node.kernel is None else [node.kernel]
        candidates = node.after
    return chain


def _attribute_time(workload: Workload, plan: timing.Schedule, kernels: dict[int, KernelCost], clusters: int) -> None:
    """Say what bounds each kernel, how many cores it uses, and how much of the critical path is its own."""
    spent: dict[int, Counter[str]] = defaultdict(Counter)
    changes: dict[int, list[tuple[float, int]]] = defaultdict(list)  # In the number of its blocks that are running.
    for node, block, start, end, _, _ in plan.blocks:
        index, time = workload.nodes[node].kernel, plan.times[id(workload.blocks[node][block])]
        assert index is not None
        spent[index].update(time.spent)
        spent[index][BANDWIDTH] += end - start - plan.unhindered[node][block]  # type: ignore[assignment]
        changes[index] += [(start, 1), (end, -1)]
    for index, parts in spent.items():
        most, launched = max(accumulate(change for _, change in sorted(changes[index]))), workload.kernels[index]
        # Short blocks end before the last has started, yet their launch is spread over all the cores that it can take.
        widest = max(len(blocks) for node, blocks in workload.blocks.items() if workload.nodes[node].kernel == index)
        most = max(most, min(widest, clusters if launched.cubes else 2 * clusters // max(1, launched.vectors)))
        used = {
            "cube cores": (most * launched.cubes, clusters),
            "vector cores": (most * launched.vectors, 2 * clusters),
        }
        keep_peaks(kernels[index].cores, used)
        kernels[index].bound = largest(parts)
    for node, span in plan.critical_path():
        if (index := workload.nodes[node].kernel) is not None:
            own = plan.end[node] - plan.ready[node]
            moved = sum(plan.times[id(block)].moved for block in workload.blocks.get(node, ()))
            if (streaming := moved / plan.speeds.card_bandwidth) > _SATURATED * own:
                working, kernels[index].bound = timing.scaled({BANDWIDTH: 1.0}, streaming), BANDWIDTH
            else:
                working = timing.scaled(spent[index], max(0.0, own - plan.overhead(node)))
            kernels[index].path_time.update({**working, RUNTIME: span - working.total()})
