"""How strong the tests are: `--kernel-cov`, `--mutate` and `--hard-inputs`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.case_run import CaseRun
from harness.core.finding import Finding
from harness.hard_inputs import VariantSearch
from harness.report.facts import Facts
from harness.runner import TestRunner
from harness.session.observer import Conclusion, Observer, write_report
from harness.session.options import Options
from harness.sim.listeners import listening
from harness.strength.coverage import Coverage, PointCounter, rows
from harness.strength.mutants import Score, try_mutants


def _mutates(options: Options) -> bool:
    return any(name.startswith("mutate") for name in options.given)


class Strength(Observer):
    """Which kernel lines the tests run, and which small faults they notice."""

    def __init__(self, options: Options) -> None:
        for name in ("kernel-cov-fail-under", "mutate-fail-under"):
            if (percent := options[name]) is not None and not 0 <= percent <= 100:
                raise ValueError(f"--{name} takes a percentage from 0 to 100, not {percent:g}")
        super().__init__(options)
        self.covers = any(name.startswith("kernel-cov") for name in options.given)
        self.mutates = _mutates(options)
        self.report = options["kernel-cov-report"]
        self.counter, self.known, self.unsent = PointCounter(), Score(), Score()  # Where tests run.
        self.coverage, self.score = Coverage(), Score()  # Where their results are merged.
        self.elsewhere: Counter[str] = Counter()  # Cases, by the engine that is not ours.

    def watching(self) -> AbstractContextManager[object]:
        return listening(self.counter)

    def prepare(self) -> None:
        if self.report is not None and (errors := write_report(self.options, "kernel-cov-report", "")):
            raise ValueError(*errors)  # Now, not when the run is over. An earlier run's report is gone too.

    def _shared_name(self, file: str) -> str:
        """The same on hosts whose checkouts lie in different places."""
        root = self.options.root
        return str(Path(file).relative_to(root)) if Path(file).is_relative_to(root) else file

    def _shown_name(self, name: str) -> str:
        return name if name.startswith("<") else self.options.shown(self.options.root / name)

    def case_ended(self, run: CaseRun, progress: Callable[[str], None]) -> None:
        if not (self.mutates and run.config.engine == "embedded" and run.result.passed and run.verdict):
            return
        # A hard input may rightly draw a `vacuous` warning, so on those only errors kill.
        hard = [replace(each, config=replace(each.config, strict_findings=False)) for each in run.variants]
        for each in [run, *hard]:
            found = try_mutants(each, self.known, self._shared_name, progress)
            self.known.add(found)
            self.unsent.add(found)

    def take(self, test: str) -> Any:
        return rows(self.counter.drain(), self._shared_name), self.unsent.drain()

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        for counts, mutants in parts:
            self.coverage.add(counts)
            self.score.add(mutants)
        engines = (record["engine"] for record in test.records)
        self.elsewhere.update(engine for engine in engines if engine not in ("embedded", "auto"))

    def _shortfalls(self) -> Iterator[str]:
        figures = {"kernel-cov": self.coverage.shares(), "mutate": {"mutants": self.score.share()}}
        verbs = {"lines": "run", "branches": "taken", "mutants": "killed"}
        for flag, shares in figures.items():
            least = self.options[f"{flag}-fail-under"]
            if not least:
                continue
            if not any(share.whole for share in shares.values()):
                yield f"--{flag}-fail-under is {least:g}, and nothing was measured"
            for name, share in shares.items():
                if share.is_under(least):
                    yield f"--{flag}-fail-under is {least:g}, and {share} of the {name} were {verbs[name]}"

    def _unseen(self) -> Iterator[str]:
        flags = " and ".join(["--kernel-cov"] * self.covers + ["--mutate"] * self.mutates)
        only = f"{flags} {'apply' if self.covers and self.mutates else 'applies'} only to the embedded engine"
        engines = set(self.options.engines().values())
        if "embedded" not in engines:
            yield f"Nothing was measured: {only}, and this run has {' and '.join(sorted(engines))}."
            return
        for engine, count in sorted(self.elsewhere.items()):
            yield f"Not measured: {count} case{'s' * (count != 1)} on the {engine} engine. {only}."
        if not self.coverage.lines:
            yield "Nothing was measured: no test compiled a PyPTO program."

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        errors = list(self._shortfalls())
        if self.report is not None:
            errors += write_report(self.options, "kernel-cov-report", self.coverage.lcov(self._shown_name))
        lines = list(self._unseen())
        if self.coverage.lines and self.covers:
            lines += self.coverage.summary(self._shown_name)
        if self.coverage.lines and self.mutates:
            lines += self.score.summary(self.coverage, self._shown_name, verbose=verbose)
        return Conclusion("pto-harness strength", lines, errors)


class HardInputs(Observer):
    """Reruns each case that passes on variants of its inputs, and says at the end what that covered."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.cases = self.judged = 0
        self.gaps: set[str] = set()

    def case_passed(self, run: CaseRun, progress: Callable[[str], None]) -> CaseRun | None:
        if self.options["replay-from"]:  # A bundle has the one input that is to run.
            return None
        started = time.perf_counter()
        warnings: dict[object, Finding] = {}  # The first of each rule at each line.

        def has_failed(variant: CaseRun) -> bool:
            for finding in variant.result.findings:
                warnings.setdefault((finding.code, finding.file, finding.line), finding)
            if _mutates(self.options):  # Otherwise its tensors are freed now.
                run.variants.append(variant)
            return not variant.result.passed

        if failure := VariantSearch(TestRunner().rerun, run, progress).first_failure(has_failed):
            return failure
        run.result.findings += warnings.values()
        run.result.timings["hard inputs"] = time.perf_counter() - started
        return None

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        for fates in (record["hard_inputs"] for record in test.records if record["hard_inputs"] is not None):
            self.cases += any(fates.values())
            self.judged += sum(fates.values())
            if not fates:
                self.gaps.add(f"{test.nodeid}: no float input to vary")
            elif unjudged := ", ".join(variant for variant, judged in fates.items() if not judged):
                self.gaps.add(f"{test.nodeid}: not judged, as the golden raises or is not finite: {unjudged}")

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        total = f"hard inputs: {self.judged} variants of {self.cases} cases judged"
        return Conclusion("pto-harness hard inputs", [*sorted(self.gaps), total])
