"""The protocol of whatever watches a run of tests, such as coverage, costs and probes.

Tests run in pytest's own process, in xdist's workers or in the processes of a script. Each such process has its own
instance of an observer, on which `watching` and `take` are called. What `take` gives travels as JSON to the one process
that reports, whose instance gets `prepare`, `merge` and `finish`. An observer never knows which way it travelled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from harness.report.facts import Facts
from harness.session.options import Options

if TYPE_CHECKING:
    from harness.case_run import CaseRun


@dataclass
class Conclusion:
    """What an observer says at the end of the run."""

    title: str = ""
    lines: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # Each fails the run, as a failed test does.
    usage_errors: list[str] = field(default_factory=list)  # Each ends the run with the status of a wrong command.


def write_report(options: Options, name: str, text: str) -> list[str]:
    """Write the file that the option `name` names. Gives the error, if there is one."""
    path = options.folder / options[name]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        return [f"--{name} cannot write {path}: {error.strerror}"]
    return []


class Observer:
    stop_reason = ""  # Set by `take` if further tests would be of no use.

    def __init__(self, options: Options) -> None:
        """Raises ValueError if its options are wrong."""
        self.options = options

    def watching(self) -> AbstractContextManager[object]:
        """Encloses all the tests of this process."""
        return nullcontext()

    def case_passed(self, run: CaseRun, progress: Callable[[str], None]) -> CaseRun | None:
        """A case has passed a comparison. It may be run on other inputs, to give a run that is reported instead."""

    def case_ended(self, run: CaseRun, progress: Callable[[str], None]) -> None:
        """A case has run, and its test has not yet seen the result. `progress` takes the name of any long work."""

    def take(self, test: str) -> Any:
        """What was seen since the last call, fit for JSON. Anything false stands for nothing."""

    def prepare(self) -> None:
        """Before the first test. Raises ValueError or OSError for a file that cannot be read or written."""

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        """A test has ended. `parts` is all that was taken of it, which for a script may be from several processes."""

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        """After the last test: write files, and say what was seen."""
        return Conclusion()
