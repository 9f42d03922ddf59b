"""The record of a nightly: how each of tonight's tests ended, the earlier nights, and what tonight changes.

pytest appends to tonight's journal as it goes, so its death loses nothing.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.core.host import git
from harness.report import store
from harness.report.facts import Outcome


@dataclass(frozen=True)
class ItemOutcome:
    key: str  # `Facts.key`.
    nodeid: str
    status: Outcome
    platform: str = ""
    engine: str = ""
    pypto: str = ""  # Its version.
    devices: list[str] = field(default_factory=list)
    host: str = ""
    compared: int = 0  # Cases that were compared with their golden.
    cards: list[str] = field(default_factory=list)  # The platforms of those that ran on a card.
    message: str = ""  # Why it failed or was skipped, in one line.
    places: list[str] = field(default_factory=list)
    changed_lines: list[str] = field(default_factory=list)  # Where its values part from an earlier commit's.
    replay: str = ""
    timed: bool = False  # It has something for the benchmarks to time.
    passed_first: bool = False  # It failed only when it was run again for its benchmark.

    @property
    def name(self) -> str:
        return f"{self.nodeid} on {self.platform}" if self.platform else self.nodeid


@dataclass
class Journal:
    outcomes: dict[str, ItemOutcome] = field(default_factory=dict)  # By node id.
    selected: list[str] = field(default_factory=list)  # Node ids that were to run.
    cards: list[str] = field(default_factory=list)  # Platforms that were asked for and are cards.
    commits: dict[str, str] = field(default_factory=dict)  # Of each remote host's checkout.
    accepted: dict[str, int] = field(default_factory=dict)  # For each accepted finding, the tests that it occurred in.
    costs_compared: int = 0
    cost_rises: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Journal:
        journal = cls()
        # A last line without its end was cut by a kill.
        for line in path.read_text().split("\n")[:-1] if path.exists() else []:
            ((name, value),) = json.loads(line).items()
            if name == "outcome":
                journal.outcomes[value["nodeid"]] = ItemOutcome(**value)
            else:
                setattr(journal, name, value)
        return journal

    def unrun(self) -> list[str]:
        return [nodeid for nodeid in self.selected if nodeid not in self.outcomes]

    def failed(self) -> list[str]:
        return [nodeid for nodeid, outcome in self.outcomes.items() if outcome.status == "failed"]

    def checked(self) -> set[str]:
        """Node ids that are worth timing."""
        return {nodeid for nodeid, outcome in self.outcomes.items() if outcome.status == "passed" and outcome.timed}


def note(path: Path, name: str, value: ItemOutcome | Iterable[str] | int) -> None:
    """Append an outcome, or a field of `Journal`."""
    with path.open("a") as file:
        file.write(json.dumps({name: asdict(value) if isinstance(value, ItemOutcome) else value}) + "\n")


NO_COMMIT = "unknown"
DIRTY = "-dirty"


@dataclass(frozen=True)
class RunInfo:
    """What every report says of the run that it is from."""

    run_id: str
    commit: str
    time: str
    seed: int

    @classmethod
    def now(cls, run_id: str | None, seed: int | None) -> RunInfo:
        now = datetime.now(timezone.utc)
        return cls(
            run_id=run_id or f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
            commit=present_commit(),
            time=now.isoformat(timespec="seconds"),
            seed=secrets.randbelow(2**31) if seed is None else seed,
        )

    def same_code(self, other: RunInfo) -> bool:
        return self.commit == other.commit != NO_COMMIT and not self.commit.endswith(DIRTY)


def present_commit() -> str:
    """The commit of the working directory. It is dirty if a tracked file differs or a Python file is untracked."""
    ask = partial(git, Path())
    try:
        commit = ask("rev-parse", "HEAD").decode().strip()
        changes = ask("status", "--porcelain", "-uno") or ask("ls-files", "--others", "--exclude-standard", ":/*.py")
    except ValueError:
        return NO_COMMIT
    return commit + DIRTY if changes else commit


NIGHTS_KEPT = 30
FLAKY_WINDOW = 10


@dataclass(frozen=True)
class Night:
    run_info: RunInfo
    passed: dict[str, bool]  # By `ItemOutcome.key`. A skip says nothing about a test, so it has no entry.

    @classmethod
    def of(cls, run_info: RunInfo, outcomes: Iterable[ItemOutcome]) -> Night:
        return cls(run_info, {o.key: o.status == "passed" for o in outcomes if o.status != "skipped"})


@dataclass
class NightlyHistory:
    """One file, so that our record and Allure's move on together or not at all."""

    nights: list[Night] = field(default_factory=list)  # Oldest first.
    allure: dict[str, str] = field(default_factory=dict)  # The files of Allure's `history` folder, by name.
    count: int = 0  # Of all nights, those no longer kept included.

    @classmethod
    def load(cls, path: Path) -> NightlyHistory:
        def build(data: dict[str, Any]) -> NightlyHistory:
            nights = [Night(RunInfo(**night["stamp"]), dict(night["passed"])) for night in data["nights"]]
            return cls(nights, dict(data["allure"]), int(data["count"]))

        return store.load(path, "history", build) or cls()

    def last_passed(self, key: str) -> RunInfo | None:
        """The last night on which a test ran, if it passed then."""
        night = next((night for night in reversed(self.nights) if key in night.passed), None)
        return night.run_info if night and night.passed[key] else None

    def add(self, night: Night) -> None:
        self.nights, self.count = [*self.nights, night][-NIGHTS_KEPT:], self.count + 1

    def save(self, path: Path) -> None:
        nights = [{"stamp": asdict(night.run_info), "passed": night.passed} for night in self.nights]
        store.save(path, "history", {"nights": nights, "allure": self.allure, "count": self.count})


@dataclass
class Changes:
    new_failures: list[ItemOutcome] = field(default_factory=list)
    still_failing: list[tuple[ItemOutcome, RunInfo]] = field(default_factory=list)  # With the night on which it broke.
    mended: list[ItemOutcome] = field(default_factory=list)
    flaky: list[tuple[ItemOutcome, str]] = field(default_factory=list)  # With the evidence.
    dropped: list[str] = field(default_factory=list)  # Keys that ran on the night before and not tonight.


def changes(earlier: Sequence[Night], run_info: RunInfo, outcomes: Sequence[ItemOutcome]) -> Changes:
    """Compare each test with the last night on which it ran."""
    found = Changes()
    tonight = Night.of(run_info, outcomes)
    for outcome in outcomes:
        if outcome.status == "skipped":
            continue
        record = [
            (night.run_info, night.passed[outcome.key]) for night in (*earlier, tonight) if outcome.key in night.passed
        ]
        streak = [when for when, _ in next(groupby(reversed(record), key=lambda entry: entry[1]))[1]]
        if outcome.status == "passed":
            if len(streak) == 1 and len(record) > 1:
                found.mended.append(outcome)
        elif len(streak) == 1:
            found.new_failures.append(outcome)
        else:
            found.still_failing.append((outcome, streak[-1]))
        if evidence := _flakiness(outcome, record[-FLAKY_WINDOW:]):
            found.flaky.append((outcome, evidence))
    if earlier:
        found.dropped = sorted(earlier[-1].passed.keys() - tonight.passed.keys())
    return found


def _flakiness(outcome: ItemOutcome, record: Sequence[tuple[RunInfo, bool]]) -> str | None:
    """Breaking once and being mended is not flaky."""
    if outcome.passed_first:
        return "passed tonight, then failed when run again for its benchmark"
    if sum(not passed for passed, _ in groupby(passed for _, passed in record)) > 1:
        return "broke more than once: " + " ".join("pass" if passed else "FAIL" for _, passed in record)
    for failure in (when for when, passed in record if not passed):
        if any(passed and when.same_code(failure) for when, passed in record):
            return f"both passed and failed on one commit; it failed with seed {failure.seed}"
    return None
