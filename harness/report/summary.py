"""The nightly in Markdown, for a CI job's page, and its additions to pytest's JUnit file."""

from __future__ import annotations

import re
import xml.etree.ElementTree as ET
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.core.files import replace_text
from harness.core.finding import printable
from harness.report.baseline import describe_change
from harness.report.facts import Accepted, nodeid_of
from harness.report.history import Changes, ItemOutcome, RunInfo

# GitHub drops a job summary of more than 1 MiB.
MAX_ROWS = 50
MAX_TEXT = 400


@dataclass
class NightlySummary:
    run_info: RunInfo
    previous: RunInfo | None
    outcomes: Sequence[ItemOutcome]
    changes: Changes
    benchmarks: Sequence[Mapping[str, Any]]  # The entries of benchmarks.json.
    coverage: str | None
    problems: list[str] = field(default_factory=list)  # Why the run fails, apart from failed tests.
    notes: list[str] = field(default_factory=list)
    accepted: Accepted = field(default_factory=Accepted)
    cost_rises: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        return not self.problems and all(outcome.status != "failed" for outcome in self.outcomes)

    @property
    def state(self) -> str:
        return "passed" if self.passed else "FAILED"

    @property
    def slowdowns(self) -> list[Mapping[str, Any]]:
        return [benchmark for benchmark in self.benchmarks if benchmark["extra_info"].get("slowdown")]

    def headlines(self) -> dict[str, int]:
        return {
            "New failures": len(self.changes.new_failures),
            "Still failing": len(self.changes.still_failing),
            "Mended": len(self.changes.mended),
            "Flaky": len(self.changes.flaky),
            "Slowdowns": len(self.slowdowns),
        }

    def overview(self) -> dict[str, str]:
        """Rows for the page, whose first screen shows five that are not empty."""
        files = Counter(outcome.nodeid.partition("::")[0] for outcome in self.changes.new_failures)
        changed = (line for outcome in self.changes.new_failures for line in outcome.changed_lines[:1])
        slower = [f"{info['test']}: {change}" for info, change in map(_change, self.slowdowns)]
        return {
            "run": f"{self.run_info.run_id}, started {self.run_info.time}",
            "ran on": "; ".join(sorted({device for outcome in self.outcomes for device in outcome.devices})),
            "since the last run": ", ".join(f"{name.lower()} {count}" for name, count in self.headlines().items()),
            "new failures": _first_few([f"{count} in {file}" for file, count in files.most_common()]),
            "changed lines": _first_few(list(dict.fromkeys(changed))),
            "slower": _first_few(slower),
            "costs that rose": _first_few(self.cost_rises),
            "accepted": self.accepted.counts() if self.accepted.tests else "",
            "commit": self.run_info.commit,
            "seed": str(self.run_info.seed),
            "kernel coverage": self.coverage or "",
        }

    def markdown(self) -> str:
        changes = self.changes
        before = f"Compared with run {text(self.previous.run_id)} of {self.previous.time}." if self.previous else None
        skips = Counter(outcome.message for outcome in self.outcomes if outcome.status == "skipped")
        still = [f"{_failure(outcome)}\n  - since {since.time}" for outcome, since in changes.still_failing]
        blocks = [
            heading(self.state, self.run_info),
            before or "There is no earlier run to compare with.",
            *(f"**Failed:** {text(problem)}" for problem in self.problems),
            "\n".join(_counts(self.outcomes)),
            _section("New failures", [_failure(outcome) for outcome in changes.new_failures]),
            _section("Still failing", still),
            _section("Mended", [text(outcome.name) for outcome in changes.mended]),
            _section("Flaky", [f"{text(outcome.name)}: {evidence}" for outcome, evidence in changes.flaky]),
            _section("Accepted findings", [text(what) for what in self.accepted.occurring]),
            _section("Accepted findings that no longer occur", [text(what) for what in self.accepted.stale]),
            _section("Slowdowns", [_slowdown(benchmark) for benchmark in self.slowdowns]),
            _section("Costs that rose", [text(rise) for rise in self.cost_rises]),
            "\n".join(_timed(self.benchmarks)),
            _section("Ran last time, not tonight", [text(nodeid_of(key)) for key in changes.dropped]),
            _section("Skipped", [f"{n}: {text(reason)}" for reason, n in skips.most_common()], skips.total()),
            "## Kernel coverage",
            self.coverage or "Not measured: it takes the embedded engine.",
            *(f"**Note:** {text(note)}" for note in self.notes),
        ]
        return "\n\n".join(blocks) + "\n"


def heading(state: str, run_info: RunInfo) -> str:
    facts = f"Run {text(run_info.run_id)}, commit `{run_info.commit}`, started {run_info.time}, seed `{run_info.seed}`."
    return f"# Nightly {state}\n\n{facts}"


def text(value: str) -> str:
    """A user's text as one line of code type, in which nothing is markup, a link or a mention."""
    value = " ".join(printable(value).split())
    value = value if len(value) <= MAX_TEXT else f"{value[: MAX_TEXT // 2]} … {value[-MAX_TEXT // 2 :]}"
    if re.search(r"[`<>|]", value):
        return "<code>" + re.sub(r"[`<>|&*_~\[\]\\$]", lambda found: f"&#{ord(found[0])};", value) + "</code>"
    return f"`{value}`" if value else ""


def _first_few(entries: Sequence[str], shown: int = 3) -> str:
    return "; ".join(entries[:shown]) + (f"; and {len(entries) - shown} more" if len(entries) > shown else "")


def _section(title: str, rows: Sequence[str], count: int | None = None) -> str:
    lines = [f"- {row}" for row in rows[:MAX_ROWS]]
    if len(rows) > MAX_ROWS:
        lines.append(f"- and {len(rows) - MAX_ROWS} more")
    return "\n".join([f"## {title}: {len(rows) if count is None else count}", *([""] if lines else []), *lines])


def _failure(outcome: ItemOutcome) -> str:
    return "\n  - ".join(
        text(part)
        for part in (outcome.name, *outcome.changed_lines[:1], outcome.message, *outcome.places, outcome.replay)
        if part
    )


def _counts(outcomes: Iterable[ItemOutcome]) -> Iterator[str]:
    by_platform: dict[str, list[ItemOutcome]] = defaultdict(list)
    for outcome in outcomes:
        by_platform[outcome.platform].append(outcome)
    if versions := sorted({outcome.pypto for group in by_platform.values() for outcome in group} - {""}):
        yield from (f"PyPTO {text(', '.join(versions))}", "")
    yield "| Platform | Engine | Ran on | Passed | Failed | Skipped | Cases compared |"
    yield "|---|---|---|--:|--:|--:|--:|"
    for platform, group in sorted(by_platform.items()):
        engines = sorted({outcome.engine for outcome in group if outcome.engine})
        devices = sorted({f"{outcome.host}: {device}" for outcome in group for device in outcome.devices})
        statuses = Counter(outcome.status for outcome in group)
        cells = [
            text(platform) or "none",
            ", ".join(map(text, engines)),
            ", ".join(map(text, devices)),
            *(statuses[status] for status in ("passed", "failed", "skipped")),
            sum(outcome.compared for outcome in group),
        ]
        yield f"| {' | '.join(map(str, cells))} |"


def _change(benchmark: Mapping[str, Any]) -> tuple[Mapping[str, Any], str]:
    info = benchmark["extra_info"]
    return info, describe_change(info["baseline"], benchmark["stats"]["median"])


def _slowdown(benchmark: Mapping[str, Any]) -> str:
    info, change = _change(benchmark)
    return f"{text(info['test'])}: {change}, {text(benchmark['group'])}"


def _timed(benchmarks: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    groups = Counter(benchmark["group"] or "the tests' own benchmarks" for benchmark in benchmarks)
    new = sum(benchmark["extra_info"].get("baseline", 0) is None for benchmark in benchmarks)
    timed = "; ".join(f"{n} as {text(group)}" for group, n in sorted(groups.items()))
    yield f"Timed: {timed or 'nothing'}."
    if new:
        yield f"{new} had no baseline, and now have one."


def _address(nodeid: str) -> tuple[str, str]:
    """A test's `classname` and `name`."""
    path, bracket, parameters = printable(nodeid).partition("[")
    file, *names = path.split("::")
    *classes, name = file.removesuffix(".py").replace("/", "."), *names
    return ".".join(classes), name + bracket + parameters


def _from_outcomes(outcomes: Sequence[ItemOutcome]) -> ET.Element:
    root = ET.Element("testsuites")
    suite = ET.SubElement(root, "testsuite", name="pytest")
    for outcome in outcomes:
        classname, name = _address(outcome.nodeid)
        case = ET.SubElement(suite, "testcase", classname=classname, name=name, time="0")
        if outcome.status != "passed":
            ET.SubElement(
                case, "failure" if outcome.status == "failed" else "skipped", message=printable(outcome.message)
            )
    return root


def finish_junit(
    source: Path, target: Path, run_info: RunInfo, outcomes: Sequence[ItemOutcome], problems: Mapping[str, str]
) -> None:
    """Add the run's facts to pytest's JUnit file, and a failed test for each problem, so that it is never green."""
    try:
        root = ET.parse(source).getroot()
    except (OSError, ET.ParseError):  # pytest died or refused to start, which is among the problems.
        root = _from_outcomes(outcomes)
    suite = root[0]
    ran = {_address(outcome.nodeid) for outcome in outcomes if outcome.status != "skipped"}
    for case in suite.iter("testcase"):
        if (case.get("classname"), case.get("name")) in ran:
            for subtest in case.findall("skipped"):
                case.remove(subtest)
    properties = suite.find("properties")
    if properties is None:
        properties = ET.Element("properties")
        suite.insert(0, properties)
    for name, value in asdict(run_info).items():
        ET.SubElement(properties, "property", name=name, value=printable(str(value)))
    for name, message in problems.items():
        case = ET.SubElement(suite, "testcase", classname="nightly", name=printable(name), time="0")
        ET.SubElement(case, "error", message=printable(message))
    for count, tag in {"tests": "testcase", "errors": "error", "failures": "failure", "skipped": "skipped"}.items():
        suite.set(count, str(len(list(suite.iter(tag)))))
    replace_text(target, '<?xml version="1.0" encoding="utf-8"?>' + ET.tostring(root, encoding="unicode"))
