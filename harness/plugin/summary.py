"""What a run says in the terminal: the header, the progress of a long case, the closing counts, `--min-compared`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pytest

from harness.core.finding import Finding
from harness.core.versions import version_of
from harness.engines.progress import Ticker, whereabouts
from harness.plugin.options import option
from harness.plugin.session import describe_platforms, is_worker, settings

_WARNINGS_SHOWN = 20
_NOTES_SHOWN = 5
STDERR = 2
PROGRESS = pytest.StashKey["Progress"]()


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(RunSummary(config), "pto-harness-summary")
    progress = config.stash[PROGRESS] = Progress()
    config.pluginmanager.register(progress, "pto-harness-progress")
    config.add_cleanup(progress.close)


class RunSummary:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.settings = config, settings(config)
        self.announced = False
        self.cases = self.direct_calls = self.compared = self.skipped = self.deselected = 0
        self.left_out = self.scripts = 0
        self.notes: Counter[str] = Counter()
        self.targets: Counter[str] = Counter()
        self.warnings: dict[Finding, list[str]] = {}

    def _header(self) -> list[str]:
        """The header's lines. They are given once, as soon as we know that the run is ours."""
        if self.announced or not self.settings.active or is_worker(self.config):
            return []
        self.announced = True
        config = self.settings.config
        runtime = f", runtime {config.runtime}" if config.runtime else ""
        platforms, version = "; ".join(describe_platforms(self.config)), version_of(config.pypto_version).name
        return [f"pto-harness: {platforms}{runtime}, seed {config.seed}, PyPTO {version}"]

    def pytest_report_header(self) -> list[str]:
        return self._header()

    def pytest_report_collectionfinish(self) -> list[str]:
        return self._header() if self._shows_header() else []

    def _shows_header(self) -> bool:
        return self.config.getoption("verbose", 0) >= 0 and not self.config.getoption("no_header", False)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self.deselected += len(items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = getattr(report, "harness", None)
        if facts is None:
            return
        self.settings.active = True  # An xdist controller collects nothing, and learns it here.
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        for line in self._header() if terminal and self._shows_header() else ():
            terminal.write_line(line)  # type: ignore[union-attr]
        self.skipped += report.skipped and not hasattr(report, "wasxfail")
        self.notes.update(getattr(report, "harness_notes", ()))
        for platform, count in facts.get("direct_calls", {}).items():
            self.direct_calls += count
            engine = "pypto" if "pypto" in self.settings.engines.values() else "embedded"  # A process has one `pypto`.
            self.targets[f"engine {engine}, platform {platform}"] += count
        for record in facts["cases"]:
            self.cases += 1
            self.scripts += "script" in record
            self.left_out += record["left_out"]
            self.notes.update(record["notes"])
            if record["compared"]:
                self.compared += 1
                self.targets[f"engine {record['engine']}, platform {record['platform']}"] += 1
            for finding in record["findings"] if record["passed"] else ():
                self.warnings.setdefault(Finding.from_json(finding), []).append(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if told := getattr(node, "workeroutput", {}).get("harness"):
            self.deselected = told["deselected"]  # Every worker collects the same tests.
            self.settings.active |= told["active"]
            self.settings.usage_error = self.settings.usage_error or told["usage_error"]

    def _shortfall(self) -> str | None:
        least = option(self.config, "min-compared")
        if self.compared >= least or self.config.getoption("collectonly"):
            return None
        return f"--min-compared is {least}, and only {self.compared} were compared"

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if is_worker(self.config):
            told = {"deselected": self.deselected, "active": self.settings.active}
            self.config.workeroutput["harness"] = told | {"usage_error": self.settings.usage_error}  # type: ignore[attr-defined]
        elif self.settings.usage_error:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self._shortfall() and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self.settings.active or self.config.getoption("collectonly"):
            return
        if self.warnings:
            terminalreporter.write_sep("=", "pto-harness warnings", yellow=True)
        for finding, tests in list(self.warnings.items())[:_WARNINGS_SHOWN]:
            others = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
            terminalreporter.write_line(f"{tests[0]}{others}\n{finding}\n")
        if len(self.warnings) > _WARNINGS_SHOWN:
            hidden = len(self.warnings) - _WARNINGS_SHOWN
            terminalreporter.write_line(f"{hidden} more warnings; --strict-findings shows each as a failure")
        if self.left_out:
            terminalreporter.write_line(f"note: {self.left_out} elements were not compared, as their golden is NaN")
        for note, cases in self.notes.most_common(_NOTES_SHOWN):
            terminalreporter.write_line(f"note ({cases} case{'s' * (cases != 1)}): {note}")
        counts = f"{self.compared} case{'s' * (self.compared != 1)} compared"
        if self.cases > self.compared:
            counts += f", {self.cases - self.compared} not compared"
        if self.scripts:
            counts += f" ({self.scripts} of these {'is a script' if self.scripts == 1 else 'are scripts'})"
        if self.direct_calls:
            counts += f", {self.direct_calls} direct call{'s' * (self.direct_calls != 1)}"
        counts += f", {self.skipped} skipped, {self.deselected} deselected"
        where = [f"{count} on {target}" if len(self.targets) > 1 else target for target, count in self.targets.items()]
        terminalreporter.write_line(f"pto-harness: {counts}" + (f" ({'; '.join(sorted(where))})" if where else ""))
        if error := self.settings.usage_error or self._shortfall():
            terminalreporter.write_line(f"ERROR: {error}", red=True)


class Progress:
    """Says now and then what a long case is doing. xdist and ssh pass a worker's stderr through to the user."""

    def __init__(self) -> None:
        self.stderr = os.dup(STDERR)  # Now, before pytest captures it.
        self.phase = ""
        self.ticker = Ticker()

    def pytest_harness_phase(self, item: pytest.Item, phase: str) -> None:
        self.phase = phase
        self.ticker.start(partial(self._say, item.nodeid))

    @pytest.hookimpl(wrapper=True)
    def pytest_harness_case(self) -> Generator[None, None, None]:
        try:
            return (yield)  # A benchmark may take as long as the case did.
        finally:
            self.pytest_runtest_logfinish()

    def pytest_runtest_logfinish(self) -> None:
        self.ticker.stop()

    pytest_enter_pdb = pytest_runtest_logfinish  # A line of progress would run into the prompt.

    def _say(self, nodeid: str, seconds: float) -> None:
        doing = ", ".join(filter(None, [self.phase, f"{seconds:.0f} s into the case", whereabouts()]))
        with suppress(OSError):
            os.write(self.stderr, f"\npto-harness: {nodeid}: {doing}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        self.ticker.close()
        os.close(self.stderr)
