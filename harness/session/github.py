"""Under GitHub Actions: each finding as an annotation on its line, and a short summary on the job's page."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.core.finding import Finding, errors_first, printable
from harness.report.facts import Facts, Outcome, first_line
from harness.session.findings import FindingsObserver
from harness.session.observer import Conclusion
from harness.session.options import Options

MAX_ANNOTATIONS = 10  # Of each severity. GitHub shows no more for one step.
_MAX_ROWS = 20
_MAX_MESSAGE = 3000  # Characters. GitHub cuts at 4096.


def is_asked_for(options: Options) -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true" and not options["no-annotations"]


class Annotations(FindingsObserver):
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
