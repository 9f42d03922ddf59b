"""Gathers each test's facts from its reports, for JUnit and for the observers, and drives those through the run.

What the observers take from a test travels on its last report.
"""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.finding import printable
from harness.core.source import line_of
from harness.plugin.options import options
from harness.plugin.private import junit_writer
from harness.plugin.session import for_the_run, is_worker, settings
from harness.report.facts import CATEGORIES, Facts, Record
from harness.session import Observed, Observers
from harness.session.observer import Conclusion

if TYPE_CHECKING:
    from harness.case_run import CaseRun

_MAX_SOURCE = 400  # Characters.
_OPEN = pytest.StashKey[dict[tuple[str, object], Facts]]()
OBSERVERS = pytest.StashKey[Observers]()
OBSERVED_ELSEWHERE = pytest.StashKey[list[Observed]]()  # On an item: what the processes of its script took.


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_OPEN] = {}
    config.pluginmanager.register(Gatherer(config), "pto-harness-facts")
    try:
        observers = config.stash[OBSERVERS] = Observers(options(config))
        if not (is_worker(config) or config.getoption("collectonly")):
            observers.prepare()
            config.pluginmanager.register(Concluder(config), "pto-harness-observers")
    except (ValueError, OSError) as error:
        raise pytest.UsageError(str(error)) from None
    for_the_run(config, observers.watching())


def pytest_harness_rerun(item: pytest.Item, run: CaseRun) -> CaseRun | None:
    reruns = (each.case_passed(run, partial(_show_phase, item, run)) for each in item.config.stash[OBSERVERS])
    return next(filter(None, reruns), None)


def pytest_harness_case(item: pytest.Item, run: CaseRun) -> None:
    for observer in item.config.stash[OBSERVERS]:
        observer.case_ended(run, partial(_show_phase, item, run))


def _show_phase(item: pytest.Item, run: CaseRun, phase: str) -> None:
    item.config.hook.pytest_harness_phase(item=item, run=run, phase=phase)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    _quote_sources(getattr(report, "harness", {}), item.config.invocation_params.dir)
    if report.when == "teardown":
        observers = item.config.stash[OBSERVERS]
        if observed := list(filter(None, [*item.stash.get(OBSERVED_ELSEWHERE, ()), observers.take(item.nodeid)])):
            report.observed = observed  # type: ignore[attr-defined]
            item.stash[OBSERVED_ELSEWHERE] = []
        if reason := next((each.stop_reason for each in observers if each.stop_reason), ""):
            item.session.shouldfail = reason
    return report


def _quote_sources(told: Record, folder: Path) -> None:
    """Give each finding its `source` line and its `place` within the project, which another host could not look up."""
    for finding in [*told.get("of_calls", ()), *(x for record in told.get("cases", ()) for x in record["findings"])]:
        if finding["file"] and finding["line"]:
            finding["place"] = f"{finding['file']}:{finding['line']}".removeprefix(f"{folder}/")
            finding["source"] = line_of(finding["file"], finding["line"]).strip()[:_MAX_SOURCE]


class Concluder:
    """Merges what the observers took, and reports it. It runs in the process where reports arrive."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.observers = config, config.stash[OBSERVERS]
        self.conclusions: list[Conclusion] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if is_last(report):
            self.observers.merge(facts(self.config, report), getattr(report, "observed", ()))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not settings(self.config).active:
            return
        interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
        verbose = self.config.getoption("verbose", 0) > 0
        self.conclusions = self.observers.finish(interrupted=interrupted, verbose=verbose)
        is_green = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if any(each.usage_errors for each in self.conclusions):
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif is_green and any(each.errors for each in self.conclusions):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for said in self.conclusions:
            if said.lines:
                terminalreporter.write_sep("=", said.title)
                terminalreporter.write_line(printable("\n".join(said.lines)))
            for error in [*said.errors, *said.usage_errors]:
                terminalreporter.write_line(printable(f"ERROR: {error}"), red=True)


def facts(config: pytest.Config, report: pytest.TestReport) -> Facts:
    """All that is known of the report's test so far. Valid in `pytest_runtest_logreport`."""
    return config.stash[_OPEN][_place(report)]


def crashed(report: pytest.TestReport) -> bool:
    """Whether xdist made this report, for a test whose worker died."""
    return str(report.when) == "???"


def is_skipped_subtest(report: pytest.TestReport) -> bool:
    """Whether only a subtest was skipped. That report says nothing about its test, which goes on."""
    return report.skipped and isinstance(report, getattr(pytest, "SubtestReport", ()))


def is_last(report: pytest.TestReport) -> bool:
    return report.when == "teardown" or crashed(report)


def _place(report: pytest.TestReport) -> tuple[str, object]:
    return report.nodeid, getattr(report, "node", None)


class Gatherer:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.open = config, config.stash[_OPEN]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        known = self.open.setdefault(_place(report), Facts(report.nodeid))
        if told := getattr(report, "harness", None):
            known.planned = known.planned or told
            known.records += told["cases"]
            known.of_calls += told.get("of_calls", ())
        if not (report.passed or is_skipped_subtest(report) or known.outcome == "failed"):
            known.outcome, known.fault = "failed" if report.failed else "skipped", report
        junit = junit_writer(self.config) if is_last(report) and known.planned else None
        if junit:
            report.user_properties += known.properties()
            report.user_properties += [("category", CATEGORIES["crash"])] * crashed(report)
        yield
        if is_last(report):
            del self.open[_place(report)]
        if junit and crashed(report):
            junit.finalize(report)  # pytest writes properties at teardown, which this test never reached.
