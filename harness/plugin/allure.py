"""With `--alluredir`: completes allure-pytest's results, and writes those that it loses."""

from __future__ import annotations

import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import allure_commons
import pytest
from allure_commons.model2 import TestResult, TestStepResult

from harness.core.finding import printable
from harness.plugin.observing import crashed, facts, is_skipped_subtest
from harness.plugin.session import is_worker, settings
from harness.report import allure
from harness.report.facts import NO_VERDICT, Facts

if TYPE_CHECKING:
    from harness.case_run import CaseRun


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("allure_report_dir", None):
        return
    if is_worker(config):
        config.option.clean_alluredir = False  # The controller has cleaned. A replacement would wipe the run so far.
    else:
        config.pluginmanager.register(ResultsFolder(config), "pto-harness-allure-folder")
    amender = Amender(config)
    config.pluginmanager.register(amender, "pto-harness-allure")
    allure_commons.plugin_manager.register(amender)
    config.add_cleanup(lambda: allure_commons.plugin_manager.unregister(amender))


def _attach(name: str, body: str | bytes, mime: str = "text/plain", extension: str = "txt") -> None:
    body = printable(body) if isinstance(body, str) else body
    allure_commons.plugin_manager.hook.attach_data(body=body, name=name, attachment_type=mime, extension=extension)


class Amender:
    """Works where the tests run. It is a plugin of pytest, and of Allure's own plugin manager too."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.facts: Facts | None = None  # This and the rest are of the present test.
        self.cases: list[TestStepResult] = []
        self.started: dict[str, float] = {}
        self.found_before: dict[str, int] = {}

    @allure_commons.hookimpl(tryfirst=True)
    def report_result(self, result: TestResult) -> None:
        if self.facts and self.facts.planned:
            allure.amend(result, self.facts, self.cases[0].steps if len(self.cases) == 1 else self.cases)
        self.facts, self.cases = None, []

    def pytest_harness_phase(self, run: CaseRun, phase: str) -> None:
        self.started[phase], self.found_before[phase] = time.time(), len(run.result.findings)

    def pytest_harness_case(self, run: CaseRun) -> None:
        result, faulty = run.result, {}
        for index, finding in enumerate(result.findings if self.started and not result.passed else ()):
            if finding.severity == "error" or run.config.strict_findings:
                phase = [p for p in self.started if p in result.timings and self.found_before[p] <= index][-1]
                faulty[phase] = "broken" if finding.kind in NO_VERDICT else "failed"
        if steps := allure.phase_steps(self.started, result.timings, faulty):
            status, name = "passed" if result.passed else "failed", printable(result.test_name or "case")
            self.cases.append(TestStepResult(name, status, steps=steps, start=steps[0].start, stop=steps[-1].stop))
        if result.passed and result.findings:
            _attach("warnings", "\n".join(map(str, result.findings)))
        self.started, self.found_before = {}, {}

    @pytest.hookimpl(trylast=True)
    def pytest_harness_failure(self, run: CaseRun, record: dict[str, Any]) -> None:
        _attach("findings", record["error"])
        for output, picture in run.verdict.heat_maps.items() if run.verdict else ():
            _attach(f"heat map of {printable(output)}", picture, "image/png", "png")
        if replay := record["replay"] or record.get("no_bundle"):
            _attach("replay", replay)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.facts = facts(self.config, report)
        if is_skipped_subtest(report):  # allure-pytest has taken it for the outcome of the whole test.
            result = self.config.pluginmanager.get_plugin("allure_listener").allure_logger.get_test(None)  # type: ignore[union-attr]
            if result.status == "skipped":
                result.status, result.statusDetails = "passed", None


class ResultsFolder:
    """Works in the controller, and writes at the end: by then the folder is clean, and we know if the run is ours."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.path = config, Path(config.option.allure_report_dir).absolute()
        self.lost: dict[str, tuple[Facts, str | None, str]] = {}
        self.seen: dict[str, set[str]] = {
            name: set() for name in ("platform", "engine", "pypto", "device", "runtime", "host")
        }

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.lost[report.nodeid] = Facts(report.nodeid), None, f"Collection failed.\n{report.longreprtext}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        known = facts(self.config, report)
        if crashed(report):
            self.lost[report.nodeid] = known, "crash", report.longreprtext
        for name, values in self.seen.items() if known.records else ():
            values.update(known.values(name))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        chosen = settings(self.config)
        if not chosen.active or self.config.getoption("collectonly"):
            return
        for known, kind, message in self.lost.values():
            allure.write_fault(self.path, known, kind, message)
        asked = {"platform": chosen.platforms, "engine": {chosen.engines[name] for name in chosen.platforms}}
        rows = {name: "; ".join(sorted(seen or asked.get(name, ()))) for name, seen in self.seen.items()}
        rows |= {"seed": str(chosen.config.seed), "python": platform.python_version()}
        rows |= {package: version(package) for package in ("pto-harness", "torch")}
        allure.write_environment(self.path, rows)
        allure.write_categories(self.path)
