"""What every report says of one test: the same facts go to Allure, to JUnit and to the nightly's summary."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from harness.core.finding import Kind

if TYPE_CHECKING:
    import pytest

Record = Mapping[str, Any]  # `CaseRun.record()`.
Outcome = Literal["passed", "failed", "skipped"]  # A test that is expected to fail counts as skipped.

# A test with findings of several kinds is filed under the first: after a device fault, a mismatch means nothing.
CATEGORIES: dict[Kind, str] = {
    "device": "Device fault",
    "crash": "Crash",
    "timeout": "Timeout",
    "golden": "Test: the golden raised",
    "signature": "Test: the specs do not fit the program",
    "miscompile": "Toolchain: known miscompile",
    "unsupported": "Not supported by the engine",
    "syntax": "Kernel: syntax",
    "dtype": "Kernel: dtype",
    "capacity": "Kernel: buffer capacity",
    "alignment": "Kernel: alignment",
    "out-of-bounds": "Kernel: out of bounds",
    "deadlock": "Kernel: deadlock",
    "ring": "Runtime: ring exhausted",
    "race": "Kernel: race",
    "uninitialized": "Kernel: uninitialized memory",
    "unwritten": "Kernel: unwritten output",
    "mismatch": "Kernel: mismatch with the golden",
    "vacuous": "Test: vacuous",
}
# These leave us knowing nothing about the kernel's result.
NO_VERDICT: tuple[Kind, ...] = ("device", "crash", "timeout", "golden", "unsupported")
_CHANGED_LINE = "mismatch.changed-line"
_SUSPECTS = (_CHANGED_LINE, "mismatch.suspect")  # Codes of findings that name a likely cause.
LABELS = ("kernel", "engine", "platform", "runtime", "device")


@dataclass
class Facts:
    """`planned` is what the test was asked to run on, which is known even if it is skipped or dies."""

    nodeid: str
    planned: Mapping[str, Any] = field(default_factory=dict)  # Platform, engine, runtime and host. Empty: not our test.
    records: list[Record] = field(default_factory=list)
    of_calls: list[Record] = field(default_factory=list)  # The findings that tell why its direct calls failed it.
    outcome: Outcome = "passed"
    fault: pytest.TestReport | pytest.CollectReport | None = None  # Its first failed report, or else its skip.

    @property
    def key(self) -> str:
        """The same on every run, worker and host. Results under different settings have separate histories."""
        setting = " ".join(self.planned[name] for name in ("platform", "engine", "runtime") if self.planned.get(name))
        return f"{setting}|{self.nodeid}"

    @property
    def failures(self) -> list[Record]:
        return [record for record in self.records if not record["passed"]]

    def values(self, name: str) -> list[str]:
        """What the cases ran on, or failing that what they were to run on."""
        found = [record[name] for record in self.records if record.get(name, "auto") != "auto"]
        return list(dict.fromkeys(str(value) for value in found or [self.planned.get(name)] if value is not None))

    def labels(self) -> list[tuple[str, str]]:
        return [(name, value) for name in LABELS for value in self.values(name)]

    def findings(self) -> list[Record]:
        """The findings of the cases that failed: the worst error, the suspect lines, other errors, and warnings."""
        found = [finding for record in self.failures for finding in record["findings"]] + self.of_calls
        found.sort(key=lambda each: (each["severity"] != "error", list(CATEGORIES).index(each["kind"])))
        return found[:1] + sorted(found[1:], key=lambda each: each["code"] not in _SUSPECTS)

    def kind(self) -> Kind | None:
        """The kind of finding that the failure is filed under."""
        return next((finding["kind"] for finding in self.findings()), None)

    def explanation(self) -> str:
        """Every finding with its source line, and how to replay it."""
        return "\n\n".join(
            record["error"] + (f"\nreplay: {record['replay']}" if record["replay"] else "") for record in self.failures
        )

    def brief(self) -> str:
        """The first line of each finding with its source line, and how to replay the failure."""
        lines = []
        for finding in self.findings():
            lines.append(headline(finding))
            lines += [f"  at {finding['place']}"] if finding.get("place") else []
            lines += [f"    {finding['source']}"] if finding.get("source") else []
        return "\n".join(lines + [f"replay: {record['replay']}" for record in self.failures if record["replay"]])

    def reason(self) -> str:
        """In one line, why it failed or was skipped."""
        if (fault := self.fault) is None:
            return ""
        if hasattr(fault, "wasxfail"):
            return f"expected to fail: {fault.wasxfail}".removesuffix(": ")
        if isinstance(fault.longrepr, tuple | list):
            return fault.longrepr[2].removeprefix("Skipped: ")
        if findings := self.findings():
            return headline(findings[0])
        crash = getattr(fault.longrepr, "reprcrash", None)
        return first_line(crash.message) if crash else fault.longreprtext.strip().rpartition("\n")[2]

    def places(self) -> list[str]:
        """Where the failure's findings point, with the source as it read on the host that ran it."""
        return list(dict.fromkeys(f"{f['place']}: {f['source']}" for f in self.findings() if f.get("source")))

    def changed_lines(self) -> list[str]:
        """What `--against` found."""
        found = (each for each in self.findings() if each["code"] == _CHANGED_LINE and "place" in each)
        return [f"{each['place']}: {each['source']}: {first_line(each['message'])}" for each in found]

    def properties(self) -> Iterator[tuple[str, str]]:
        """The test's facts as JUnit properties."""
        yield from self.labels()
        yield from ((name, value) for name in ("host", "seed") for value in self.values(name))
        if kind := self.kind():
            yield "category", CATEGORIES[kind]
        for record in self.records:
            yield from (
                (name, str(record[name]))
                for name in ("compared", "tolerance_used", "replay")
                if record[name] is not None
            )
            yield from verdict_facts(record)
            yield from ((f"time.{phase}", f"{seconds:.6f}") for phase, seconds in record["timings"].items())
            yield from (("finding", _describe(finding)) for finding in record["findings"])


def verdict_facts(record: Record) -> Iterator[tuple[str, str]]:
    """How much a case's verdict is worth."""
    if record.get("left_out"):
        yield "left_out", str(record["left_out"])
    for name, gain in record.get("sharpness", {}).items():
        yield f"sharpness.{name}", "inf" if gain is None else f"{gain:.2g}"
    yield from (("note", note) for note in record.get("notes", ()))


def nodeid_of(key: str) -> str:
    return key.partition("|")[2]


def headline(finding: Record) -> str:
    label = finding["kind"] if finding["severity"] == "error" else f"{finding['kind']}, warning"
    return f"[{label}] {first_line(finding['message'])}"


def _describe(finding: Record) -> str:
    return headline(finding) + (f" (at {finding['file']}:{finding['line']})" if finding["file"] else "")


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


@dataclass
class Accepted:
    """Accepted findings in reports: those that occurred, and those that no longer do."""

    tests: dict[str, int] = field(default_factory=dict)  # For each acceptance, in how many its finding occurred.

    @property
    def occurring(self) -> list[str]:
        return sorted(what + f" (in {n} tests)" * (n > 1) for what, n in self.tests.items() if n)

    @property
    def stale(self) -> list[str]:
        return sorted(what for what, n in self.tests.items() if not n)

    def counts(self) -> str:
        occurring, stale = len(self.occurring), len(self.stale)
        text = f"{occurring} accepted finding{'s' * (occurring != 1)}"
        return text + (f", and {stale} that no longer occur{'s' * (stale == 1)}" if stale else "")

    def lines(self) -> Iterator[str]:
        yield from (f"accepted: {what}" for what in self.occurring)
        yield from (f"no longer occurs: {what}" for what in self.stale)
