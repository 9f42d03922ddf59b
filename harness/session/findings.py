"""The observers of a run's findings: the count of accepted ones, and `--findings-json`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from harness.core import accepted
from harness.core.accepted import Acceptance
from harness.core.finding import Finding, errors_first
from harness.report.facts import Accepted, Facts, Outcome
from harness.session.observer import Conclusion, Observer
from harness.session.options import Options
from harness.standin.boundary import telling

FILE_VERSION = 1


class AcceptedFindings(Observer):
    """Puts the list of accepted findings in force, and counts in how many tests each one occurred."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.path = options.path("accepted") or accepted.find_listing(options.root)
        self.listed = accepted.read_listing(self.path) if self.path else []
        # No test has to run to show that the finding of an entry whose file or line is gone no longer occurs.
        self.total = Accepted({_describe(each, options.root): 0 for each in self.listed if not each.lines})

    @contextmanager
    def watching(self) -> Iterator[None]:
        with accepted.using(self.listed) as self.tally:
            yield

    def take(self, test: str) -> Any:
        taken = [(_describe(each, self.options.root), occurred) for each, occurred in self.tally.items()]
        self.tally.clear()
        return taken

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        rows = sorted(tuple(row) for part in parts for row in part)
        for what, occurred in dict(rows).items():  # Once for the test, if in any of its processes.
            self.total.tests[what] = self.total.tests.get(what, 0) + occurred

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        return Conclusion(f"pto-harness: {self.total.counts()}", list(self.total.lines()))


def _describe(each: Acceptance, root: Path) -> str:
    """Its file is named from `root`, so that workers on other hosts name it alike."""
    file = Path(each.file)
    place = str(file.relative_to(root.resolve()) if file.is_relative_to(root.resolve()) else file)
    if each.lines:
        place += f":{min(each.lines)}"
    else:
        place += ", which has no such line" if file.is_file() else ", which does not exist"
    return f"[{each.kind}] {place}{f' ({each.entry})' if each.entry else ''}: {' '.join(each.reason.split())}"


class FindingsObserver(Observer):
    """Gathers the findings of cases, scripts and direct calls, for a subclass that reports them."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._of_calls: dict[Finding, None] = {}
        self.found: list[tuple[str, Outcome, Finding]] = []  # With the id and the outcome of the test.

    def watching(self) -> AbstractContextManager[object]:
        return telling(lambda findings: self._of_calls.update(dict.fromkeys(findings)), all_threads=True)

    def take(self, test: str) -> Any:
        taken, self._of_calls = self._of_calls, {}
        return [finding.to_json() for finding in taken]

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        if test.outcome != "skipped":
            of_cases = (record["findings"] for record in test.records)
            told = (each for part in [*of_cases, test.of_calls, *parts] for each in part)
            findings = errors_first(dict.fromkeys(map(Finding.from_json, told)))
            self.found += [(test.nodeid, test.outcome, finding) for finding in findings]


class FindingsFile(FindingsObserver):
    def prepare(self) -> None:
        self._write()  # A bad path is refused now, and an earlier run's findings are gone.

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        try:
            self._write()
        except ValueError as error:
            return Conclusion(errors=[str(error)])
        return Conclusion()

    def _write(self) -> None:
        path: Path = self.options.folder / self.options["findings-json"]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(as_json(self.found) + "\n")
        except OSError as error:
            raise ValueError(f"--findings-json cannot write {path}: {error.strerror}") from None


def as_json(found: Sequence[tuple[str, Outcome, Finding]], indent: int | None = 1) -> str:
    """In the order of the tests' ids, which does not depend on how workers shared them."""
    ordered = sorted(found, key=lambda each: each[0])
    findings = [{"test": test, "outcome": outcome, **finding.to_json()} for test, outcome, finding in ordered]
    # JSON has no NaN or infinity, which a mismatch may have among its values. They become strings.
    findings = json.loads(json.dumps(findings), parse_constant=str)
    return json.dumps({"version": FILE_VERSION, "findings": findings}, indent=indent)
