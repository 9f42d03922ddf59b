"""Counts the statements and the branches of kernel source that run, and reports that in words and as LCOV."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from harness.ir.nodes import Mark, Point, Program
from harness.sim.listeners import Listener, RunView

Rename = Callable[[str], str]
Row = tuple[Any, ...]  # Of plain values, so that it can cross from a worker.


class Share(NamedTuple):
    part: int
    whole: int

    def is_under(self, percent: float) -> bool:
        return 100 * self.part < percent * self.whole

    def __str__(self) -> str:
        """Rounded down, so that it never shows a threshold that it missed."""
        return f"{1000 * self.part // self.whole / 10:g}%"


def rows(counts: Counter[Point], rename: Rename) -> list[Row]:
    """An `if` takes its text along, as the controller may not have the file."""
    return [
        (rename(file), line, arm, count, "" if arm is None else linecache.getline(file, line).strip())
        for (file, line, arm), count in counts.items()
    ]


class Coverage:
    def __init__(self) -> None:
        self.lines: Counter[Point] = Counter()
        self.arms: Counter[Point] = Counter()
        self._texts: dict[Point, str] = {}

    def add(self, found: Iterable[Row]) -> None:
        for file, line, arm, count, text in found:
            point = Point(file, line, arm)
            (self.lines if arm is None else self.arms)[point] += count
            self._texts[point] = text

    def shares(self) -> dict[str, Share]:
        return {"lines": _share(self.lines.values()), "branches": _share(self.arms.values())}

    def ranges(self, points: Collection[Point], show: Rename) -> Iterator[str]:
        """A line for each file, such as `kernel.py: 3-7, 12`. A range holds no statement but those asked for."""
        for file, statements in groupby(sorted(self.lines), lambda point: point.file):
            runs = [[point.line for point in run] for among, run in groupby(statements, points.__contains__) if among]
            if runs:
                yield f"{show(file)}: " + ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)

    def summary(self, show: Rename) -> Iterator[str]:
        missed = [point for point in sorted(self.arms, key=_true_first) if not self.arms[point]]
        if missed:
            yield "Branches never taken:"
        for point in missed:
            yield f"  {show(point.file)}:{point.line}: never {str(point.arm).lower()}: {self._texts[point]}"
        if unrun := {point for point, count in self.lines.items() if not count}:
            yield "Lines never run:"
            yield from (f"  {text}" for text in self.ranges(unrun, show))
        shares = self.shares()
        yield "kernel lines: {} of {} run".format(*shares["lines"])
        yield "kernel branches: {} of {} taken".format(*shares["branches"])

    def lcov(self, show: Rename) -> str:
        """The coverage as an LCOV file, without the sources of `pl.parse`, which no tool could open."""
        records = []
        for file, points in groupby(sorted(self.lines), lambda point: point.file):
            if Path(file).name.startswith("<"):
                continue
            lines = {point.line: self.lines[point] for point in points}
            arms = sorted((point for point in self.arms if point.file == file), key=_true_first)
            records += ["TN:", f"SF:{show(file)}"]
            for point in arms:  # "-" is LCOV's word for an `if` that was never reached.
                taken = self.arms[point] if lines[point.line] else "-"
                records.append(f"BRDA:{point.line},0,{int(not point.arm)},{taken}")
            records.append("BRF:{1}\nBRH:{0}".format(*_share([self.arms[point] for point in arms])))
            records += (f"DA:{line},{count}" for line, count in lines.items())
            records += ["LF:{1}\nLH:{0}".format(*_share(lines.values())), "end_of_record"]
        return "".join(f"{record}\n" for record in records)


def _share(counts: Collection[int]) -> Share:
    return Share(sum(map(bool, counts)), len(counts))


def _true_first(point: Point) -> tuple[str, int, bool]:
    return point.file, point.line, not point.arm


class PointCounter(Listener):
    def __init__(self) -> None:
        self.counts: Counter[Point] = Counter()  # Has every point of each function that was read, even at zero.

    def compiled(self, program: Program) -> None:
        self.counts.update(dict.fromkeys(program.points, 0))

    def started(self, run: RunView, program: Program) -> None:
        self.compiled(program)  # It may have been compiled before we listened.

    def reached(self, mark: Mark) -> None:
        self.counts[mark.point] += 1

    def drain(self) -> Counter[Point]:
        """What was counted since the last call."""
        counts, self.counts = self.counts, Counter()
        return counts
