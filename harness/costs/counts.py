"""The counts and the estimated time of one test or script: as plain data that can leave a worker, and in words."""

from __future__ import annotations

import linecache
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

READ, WRITTEN, CUBE, VECTOR = MEASURES = ("bytes read", "bytes written", "cube multiply-adds", "vector elements")
WORK = (*MEASURES, "tasks", "critical path")  # What a baseline goes by where it has no estimate.
NANOSECONDS = "ns"  # A line's estimated time, summed over the cores, is kept beside its counts.
MODEL = 1  # Estimates are comparable only if the same version of the model made them.
ESTIMATE = f"estimated ns, model {MODEL}"

Use = tuple[int, int]  # The most that was in use at once, and how much there is.


def largest(parts: Counter[str]) -> str:
    return max(parts, key=parts.__getitem__, default="")


def keep_peaks(peaks: dict[str, Use], more: dict[str, Use]) -> None:
    for name, use in more.items():
        peaks[name] = max(peaks.get(name, use), use)


@dataclass
class KernelCost:
    name: str
    file: str
    line: int
    tasks: int = 0
    blocks: int = 0
    critical: int = 0  # Its tasks on the critical path.
    lines: dict[tuple[str, int], Counter[str]] = field(default_factory=dict)  # Each of MEASURES, by line.
    if_all_heaviest: Counter[str] = field(default_factory=Counter)  # If each block did as much as its task's heaviest.
    buffers: dict[str, Use] = field(default_factory=dict)
    cores: dict[str, Use] = field(default_factory=dict)  # Cube cores and vector cores.
    # The estimated microseconds of the critical path that are its own, by what they go to.
    path_time: Counter[str] = field(default_factory=Counter)
    bound: str = ""  # What most of its blocks' time goes to.

    @property
    def work(self) -> Counter[str]:
        return sum(self.lines.values(), Counter())

    @property
    def balance(self) -> float:
        """The mean block's work as a share of the heaviest block's, in the measure where that is least."""
        work = self.work
        return min((work[measure] / most for measure, most in self.if_all_heaviest.items() if most), default=1.0)


@dataclass
class Cost:
    runs: int = 0
    critical_path: int = 0  # The tasks of the longest chain of dependencies, summed over the runs.
    kernels: list[KernelCost] = field(default_factory=list)
    rings: dict[str, Use] = field(default_factory=dict)
    steering: int = 0  # A checksum of the tensor data that became scalars or indices. Other data changes no count.
    estimated_us: float = 0.0  # This and the floor are summed over the runs.
    floor_us: float = 0.0
    no_estimate: str = ""  # Why there is none.
    hints: list[tuple[str, int, str]] = field(default_factory=list)  # Each with its file and line.

    @property
    def bound(self) -> str:
        """What most of the critical path goes to."""
        return largest(sum((kernel.path_time for kernel in self.kernels), Counter()))

    @classmethod
    def of_all(cls, parts: list[Cost]) -> Cost:
        """The cost of a script whose processes each counted a part of it."""
        whole = parts[0]
        for part in parts[1:]:
            whole.runs += part.runs
            whole.critical_path += part.critical_path
            whole.estimated_us += part.estimated_us
            whole.floor_us += part.floor_us
            whole.no_estimate = whole.no_estimate or part.no_estimate
            whole.hints += part.hints
            whole.kernels += part.kernels
            whole.steering += part.steering
            keep_peaks(whole.rings, part.rings)
        return whole

    def totals(self) -> dict[str, int]:
        """The figures that a baseline keeps. Renaming a kernel or moving its lines changes none of them."""
        work = sum((kernel.work for kernel in self.kernels), Counter())
        buffers: dict[str, Use] = {}
        for kernel in self.kernels:
            keep_peaks(buffers, kernel.buffers)
        return {
            **{measure: work[measure] for measure in MEASURES},
            "tasks": sum(kernel.tasks for kernel in self.kernels),
            "critical path": self.critical_path,
            **{f"{space} bytes": peak for space, (peak, _) in buffers.items()},
            **{name: peak for name, (peak, _) in self.rings.items()},
            **({} if self.no_estimate else {ESTIMATE: round(self.estimated_us * 1000)}),
        }

    def plain(self) -> dict[str, Any]:
        """The cost as dicts and lists, fit for JSON."""
        kernels = [
            vars(kernel)
            | {"lines": [[*place, dict(work)] for place, work in kernel.lines.items()]}
            | {"if_all_heaviest": dict(kernel.if_all_heaviest), "path_time": dict(kernel.path_time)}
            for kernel in self.kernels
        ]
        return vars(self) | {"kernels": kernels}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Cost:
        def kernel(fields: dict[str, Any]) -> KernelCost:
            lines = {(file, line): Counter(work) for file, line, work in fields["lines"]}
            counters: dict[str, Any] = {name: Counter(fields[name]) for name in ("if_all_heaviest", "path_time")}
            return replace(KernelCost(**fields), lines=lines, **counters)

        return replace(cls(**plain), kernels=list(map(kernel, plain["kernels"])))


# On families of programs that were left out of the fit, by `benchmarks.card_time --fit`. docs/costs.md has the rest.
ERROR = "off by a factor of 1.25 at the median, and under 2 for 87 of 90 real times"
HINTS_SHOWN, KERNELS_SHOWN = 6, 5
COSTLIEST_SHOWN = 3  # Lines of a kernel.
HEAVIEST_SHOWN = 2  # Lines for each measure, where there is no estimate.


def _place(file: str, line: int) -> str:
    inside = os.path.abspath(file).startswith(os.getcwd() + os.sep) and not file.startswith("<")
    return f"{os.path.relpath(file) if inside else file}:{line}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _work(work: Counter[str]) -> str:
    return ", ".join(f"{work[measure]:,} {measure}" for measure in MEASURES if work[measure])


def _uses(peaks: dict[str, Use]) -> str:
    return ", ".join(f"{name} {peak:,} of {size:,} ({peak / size:.0%})" for name, (peak, size) in peaks.items() if size)


def microseconds(time: float) -> str:
    """Two figures are all that an estimate is good for."""
    return f"{float(f'{time:.2g}'):,.10g} µs"


def _line(file: str, line: int, home: str, text: str) -> Iterator[str]:
    yield f"  {f'line {line}' if file == home else _place(file, line)}: {text}"
    if source := linecache.getline(file, line).strip():
        yield f"      {source}"


def _kernel(kernel: KernelCost, cost: Cost) -> Iterator[str]:
    head = [_counted(kernel.tasks, "task"), f"{kernel.critical:,} on the critical path"] if kernel.tasks else []
    if kernel.blocks > kernel.tasks:
        head.append(f"{_counted(kernel.blocks, 'block')}, {kernel.balance:.0%} balanced")
    yield f"{kernel.name} ({_place(kernel.file, kernel.line)})" + (f": {', '.join(head)}" if head else "")
    timed = bool(kernel.bound and not cost.no_estimate)
    if timed:
        cores = " and ".join(f"{used} of {there} {name}" for name, (used, there) in kernel.cores.items() if used)
        own = kernel.path_time.total() / cost.estimated_us
        yield f"  {own:.0%} of the estimate, bound by {kernel.bound}, on {cores}"
    if work := _work(kernel.work):
        yield f"  {work}"
    if kernel.buffers:
        yield f"  peak bytes on chip: {_uses(kernel.buffers)}"
    heaviest: dict[tuple[str, int], None] = {}
    for measure, count in [(NANOSECONDS, COSTLIEST_SHOWN)] if timed else [(each, HEAVIEST_SHOWN) for each in MEASURES]:
        amounts = Counter({place: work[measure] for place, work in kernel.lines.items() if work[measure]})
        heaviest |= dict.fromkeys(place for place, _ in amounts.most_common(count))
    for place in heaviest:
        work_there = kernel.lines[place]
        share = f"{work_there[NANOSECONDS] / kernel.work[NANOSECONDS]:.0%} of its pipes' time" if timed else ""
        yield from _line(*place, kernel.file, ", ".join(filter(None, [share, _work(work_there)])))


def describe(title: str, cost: Cost, *, verbose: bool = False) -> Iterator[str]:
    """The estimate and the hints, and then the kernels that take most of the time."""
    yield title
    if cost.no_estimate:
        yield f"  no time is estimated, as {cost.no_estimate}"
    elif cost.estimated_us:
        yield f"  estimated {microseconds(cost.estimated_us)} on one a2a3 card ({ERROR}), bound by {cost.bound}"
        yield f"  floor from peak rates: {microseconds(cost.floor_us)}"
    for file, line, hint in cost.hints[: None if verbose else HINTS_SHOWN]:
        yield f"  hint: {_place(file, line)}: {hint}"
    runs = f" in {cost.runs} runs" * (cost.runs > 1)
    yield f"  {_counted(cost.totals()['tasks'], 'task')}{runs}, {cost.critical_path:,} on the critical path"
    if cost.rings:
        yield f"  peak use: {_uses(cost.rings)}"
    kernels = sorted(cost.kernels, key=lambda each: (-each.path_time.total(), each.file, each.line))
    shown = kernels if verbose or cost.no_estimate else kernels[:KERNELS_SHOWN]
    for kernel in shown:
        yield from (f"  {line}" for line in _kernel(kernel, cost))
    if hidden := len(kernels) - len(shown):
        yield f"  and {_counted(hidden, 'lighter kernel')}, which -v shows"
