"""The observers of a run's findings: the count of accepted ones, `--findings-json`, and GitHub's annotations."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from harness.core import accepted
from harness.core.accepted import Acceptance
from harness.core.finding import Finding, errors_first, printable
from harness.report.facts import Accepted, Facts, Outcome, first_line
from harness.session.observer import Conclusion, Observer, write_report
from harness.session.options import Options
from harness.standin.boundary import on_findings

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
    """An acceptance in one line. Its file is named from `root`, so that workers on other hosts name it alike."""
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
        return on_findings(lambda findings: self._of_calls.update(dict.fromkeys(findings)), all_threads=True)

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
        if errors := self._write():  # A bad path is refused now, and an earlier run's findings are gone.
            raise ValueError(*errors)

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        return Conclusion(errors=self._write())

    def _write(self) -> list[str]:
        return write_report(self.options, "findings-json", as_json(self.found) + "\n")


def as_json(found: Sequence[tuple[str, Outcome, Finding]], indent: int | None = 1) -> str:
    """The findings' file. They are sorted by the tests' ids, and so do not depend on how workers shared them."""
    ordered = sorted(found, key=lambda each: each[0])
    findings = [{"test": test, "outcome": outcome, **finding.to_json()} for test, outcome, finding in ordered]
    # JSON has no NaN or infinity, which a mismatch may have among its values. They become strings.
    findings = json.loads(json.dumps(findings), parse_constant=str)
    return json.dumps({"version": FILE_VERSION, "findings": findings}, indent=indent)


MAX_ANNOTATIONS = 10  # Of each severity. GitHub shows no more for one step.
_MAX_ROWS = 20
_MAX_MESSAGE = 3000  # Characters. GitHub cuts at 4096.


def wants_annotations(options: Options) -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true" and not options["no-annotations"]


class Annotations(FindingsObserver):
    """Under GitHub Actions: each finding as an annotation on its line, and a short summary on the job's page."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.outcomes = Counter[Outcome]()

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        super().merge(test, parts)
        self.outcomes[test.outcome] += 1

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        # A test that passed with an error was expecting it.
        found = [(test, each) for test, outcome, each in self.found if outcome == "failed" or each.severity != "error"]
        counts = [f"{count} {outcome}" for outcome, count in sorted(self.outcomes.items())]
        heading = ", ".join(counts + ["interrupted"] * interrupted) or "no test ran"
        return Conclusion("pto-harness annotations", annotate(found, heading, self.options))


def annotate(found: Iterable[tuple[str, Finding]], heading: str, options: Options) -> list[str]:
    """Add to the job's summary, and give the workflow commands to print. `found` has the test of each finding."""
    tests: dict[tuple[object, ...], list[str]] = {}
    firsts = []
    for test, finding in sorted(found, key=lambda each: each[0]):  # One rule at one line is one annotation.
        if _key(finding) not in tests:
            firsts.append(finding)
        tests.setdefault(_key(finding), []).append(test)
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or options.root).resolve()
    rows = [(each, _file(each, workspace), list(dict.fromkeys(tests[_key(each)]))) for each in errors_first(firsts)]
    lines = []
    for severity in "error", "warning":
        lines += [_command(*row) for row in rows if row[0].severity == severity][:MAX_ANNOTATIONS]
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(summary, "a", encoding="utf-8") as file:
                file.write("\n".join(_summary(heading, rows)) + "\n\n")
        except OSError as error:
            lines.append(f"The job's summary could not be written: {error}")
    return lines


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.code, finding.severity, finding.file, finding.line, None if finding.file else finding.problem


def _file(finding: Finding, workspace: Path) -> str | None:
    """GitHub knows a file by its path in the checkout."""
    path = Path(finding.file).resolve() if finding.file and finding.line else None
    return path.relative_to(workspace).as_posix() if path and path.is_relative_to(workspace) else None


def _in_tests(tests: Sequence[str]) -> str:
    return tests[0] + f" and {len(tests) - 1} more" * (len(tests) > 1)


def _command(finding: Finding, file: str | None, tests: Sequence[str]) -> str:
    properties: dict[str, object] = {}
    if file:
        properties = {"file": file, "line": finding.line, "endLine": finding.end_line}
        if finding.end_line in (None, finding.line):  # GitHub takes columns only within one line.
            properties |= {"col": finding.column, "endColumn": finding.end_column}
    properties["title"] = finding.code
    elsewhere = f"\nat {finding.file}:{finding.line}" * bool(finding.file and not file)
    message = f"{finding.message[:_MAX_MESSAGE]}{elsewhere}\nin {_in_tests(tests)}"
    given = (f"{name}={_escaped(str(value), ':,')}" for name, value in properties.items() if value is not None)
    return f"::{finding.severity} {','.join(given)}::{_escaped(message)}"


def _escaped(text: str, also: str = "") -> str:
    """No text of the user's can then end the command, or start another."""
    return "".join(f"%{ord(each):02X}" if each in f"%\r\n{also}" else each for each in printable(text))


def _summary(heading: str, rows: Sequence[tuple[Finding, str | None, Sequence[str]]]) -> Iterator[str]:
    from harness.report.summary import text

    yield f"### pto-harness: {heading}"
    if rows:
        yield from ("", "| | Rule | Where | What | In |", "|---|---|---|---|---|")
    for finding, file, tests in rows[:_MAX_ROWS]:
        where = f"{file or finding.file}:{finding.line}" if finding.file else ""
        cells = finding.code, where, first_line(finding.problem)[:300], _in_tests(tests)
        yield f"| {finding.severity} | {' | '.join(map(text, cells))} |"
    if len(rows) > _MAX_ROWS:
        yield f"\n{len(rows) - _MAX_ROWS} more findings are in the log."
