"""`--kernel-cost`, its baseline, and `--kernel-trace`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from harness.costs.counts import ESTIMATE, Cost, describe
from harness.costs.meter import Meter
from harness.costs.trace import write_trace
from harness.report.baseline import CostBaseline, Counted
from harness.report.facts import Facts
from harness.report.store import StoreError
from harness.session.observer import Conclusion, Observer
from harness.session.options import Options
from harness.sim.listeners import listening


class Costs(Observer):
    def __init__(self, options: Options) -> None:
        if options["fail-on-cost-rise"] and not options["cost-baseline"]:
            raise ValueError("--fail-on-cost-rise needs --cost-baseline FILE, which keeps the earlier counts")
        if not options["cost-margin"] >= 0:
            raise ValueError(f"--cost-margin takes a percentage, zero or more, not {options['cost-margin']}")
        super().__init__(options)
        self.baseline_file, self.trace_folder = options.path("cost-baseline"), options.path("kernel-trace")
        self.meter = Meter(keeps_runs=bool(self.trace_folder))
        # The rest is for the process that merges.
        self.baseline: CostBaseline | None = None
        self.costs: dict[str, Cost] = {}
        self.rises: list[str] = []
        self.compared = self.incomparable = self.new = self.by_counts = 0
        self.changed: dict[str, Counted] = {}

    def watching(self) -> AbstractContextManager[object]:
        return listening(self.meter)

    def take(self, test: str) -> Any:
        if self.trace_folder and self.meter.runs:
            write_trace(self.trace_folder, test, self.meter.runs)
            self.meter.runs.clear()
        cost = self.meter.take()
        return cost and cost.plain()

    def prepare(self) -> None:
        self.baseline = CostBaseline.load(self.baseline_file) if self.baseline_file else None
        if self.trace_folder:
            self.trace_folder.mkdir(parents=True, exist_ok=True)

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        if parts:
            self.costs[test.nodeid] = Cost.of_all([Cost.from_plain(part) for part in parts])
            if self.baseline and test.outcome == "passed":
                self._compare(self.baseline, test, self.costs[test.nodeid])

    def _compare(self, baseline: CostBaseline, test: Facts, cost: Cost) -> None:
        drawn_by, before = test.planned.get("drawn_by"), baseline.tests.get(test.key)
        now = Counted(cost.totals(), self.options["seed"], cost.steering)
        if drawn_by == "hypothesis":
            self.incomparable += 1
        elif before is None or self.options["update-baseline"]:
            self.new += 1
            self.changed[test.key] = now
        elif not before.is_comparable(now, drawn=drawn_by is not None):
            self.incomparable += 1
        else:
            self.compared += 1
            self.by_counts += ESTIMATE in now.totals.keys() - before.totals.keys()
            if rises := baseline.record(test.key, now, self.options["cost-margin"]):
                self.rises.append(f"{test.nodeid}: {', '.join(rises)}")
            if before.totals != baseline.tests[test.key].totals:
                self.changed[test.key] = baseline.tests[test.key]

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        said = Conclusion("pto-harness costs", list(self._summary(verbose)))
        if self.baseline and self.baseline_file:
            try:
                self.baseline.update(self.baseline_file, self.changed)
            except StoreError as error:
                is_needed = self.options["update-baseline"] or not self.baseline_file.exists()
                (said.usage_errors if is_needed else said.lines).append(str(error))
        if self.rises and self.options["fail-on-cost-rise"]:
            said.errors.append("costs rose above the baseline. --update-baseline accepts it")
        return said

    def _summary(self, verbose: bool) -> Iterator[str]:
        if self.options["kernel-cost"]:
            for nodeid, cost in sorted(self.costs.items()):
                yield from describe(nodeid, cost, verbose=verbose)
            if not self.costs:
                yield "Nothing was counted: no program ran to its end on the embedded engine."
        if self.rises:
            yield from ["Costs that rose:", *(f"  {rise}" for rise in sorted(self.rises))]
        if self.baseline:
            start = f"Tests compared with the baseline: {self.compared}"
            yield f"{start if self.compared else 'Nothing was compared with the baseline'}. Recorded anew: {self.new}."
        if self.by_counts:
            yield f"Compared by their counts alone, as the baseline had no estimate for them: {self.by_counts}"
        if self.incomparable:
            yield f"Not compared, as their shapes or lengths are drawn with another seed: {self.incomparable}"
        if self.trace_folder:
            yield f"Traces, for ui.perfetto.dev, are in {self.trace_folder}"
