"""Loaded by `pto-harness check` alone: takes each test as far as its first launch, and notes what it compiled."""

from __future__ import annotations

import pickle
import sys
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import pytest

from harness.core import accepted
from harness.core.finding import CaseError, Finding
from harness.fingerprints.code import CodeIndex
from harness.plugin.options import option, turn_off
from harness.plugin.placement import placement
from harness.plugin.script_process import environment, script_of
from harness.plugin.scripts import ScriptItem
from harness.plugin.session import for_the_run, uses_harness
from harness.session.forks import CheckedFile
from harness.session.options import OPTIONS
from harness.session.script import findings_of, stopping_at_launch
from harness.standin.boundary import BadCall, BadTensor, on_findings

Node = pytest.Item | pytest.Collector

# Of the project's `addopts`, these would write a report, start workers or end the run early.
_TURNED_OFF = {"numprocesses": 0, "dist": "no", "tx": [], "xmlpath": None, "allure_report_dir": None, "maxfail": 0}
_TURNED_OFF |= {"usepdb": False, "lf": False, "stepwise": False, "benchmark_disable": True, "basetemp": None}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("pto-harness").addoption("--check-exchange", type=Path, help="the file for the request and answer")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    kept = "platform", "accepted", "manual", "scripts", "no-simulate"
    turn_off(config, (name for name, each in OPTIONS.items() if not (each.field or name in kept)))
    vars(config.option).update(_TURNED_OFF, pto_replay_cap=0)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Compiling(config), "pto-harness-checking")


def _stop_test() -> NoReturn:
    pytest.skip("stopped at its first launch", allow_module_level=True)


class Compiling:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.exchange = config, config.option.check_exchange
        self.passed_over: set[str] = pickle.loads(self.exchange.read_bytes())
        self.files = defaultdict[str, CheckedFile](CheckedFile)
        self.named_modules: list[pytest.Module] = []
        self.calls: list[Sequence[Finding]] = []  # Of the present test: the findings of each compile.

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        self.index = CodeIndex([*sys.path, str(self.config.rootpath)])
        for_the_run(self.config, on_findings(self.calls.append, all_threads=True))
        for_the_run(self.config, stopping_at_launch(_stop_test))

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        """A file that imports neither PyPTO nor us has no kernel, and is not run, nor even imported."""
        if not isinstance(collector, pytest.File):
            return None
        path, name = collector.path, str(collector.path)
        is_test = any(path.match(pattern) for pattern in self.config.getini("python_files"))
        conftests = filter(Path.is_file, (up / "conftest.py" for up in path.parents if is_test))
        roots = [name, *map(str, conftests)]
        if name not in self.passed_over:
            self.files[name] = CheckedFile(collector.session.isinitpath(path), self.index.imported_by(roots))
        if name in self.passed_over or path.suffix != ".py" or not self.index.may_import(roots, {"pypto", "harness"}):
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        if isinstance(collector, pytest.Module) and self.files[name].is_named:
            self.named_modules.append(collector)
        return None

    @pytest.hookimpl(wrapper=True, specname="pytest_make_collect_report")
    def pytest_note_import(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """A file may call its kernels as it is imported."""
        report = yield
        self._take_compiles(collector, [], has_failed=report.failed)
        return report

    def pytest_exception_interact(self, node: Node, call: pytest.CallInfo[None]) -> None:
        if isinstance(node, pytest.Collector) and call.excinfo:
            error = call.excinfo.value.__cause__ or call.excinfo.value  # pytest wraps a failure to import.
            self._add(node, findings_of(error, str(node.path)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield
        for item in items:
            if isinstance(item, ScriptItem) and not item.get_closest_marker("skip"):
                script = replace(script_of(item, item.arguments, placement(item).config, device=0), compile_only=True)
                self.files[str(item.path)].scripts.append((item.nodeid, script, environment(self.config)))
        items[:] = [item for item in items if uses_harness(item) and not isinstance(item, ScriptItem)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        result, uses_real = (yield), option(self.config, "engine") == "pypto"
        for module in [] if uses_real else self.named_modules:
            if not (self.files[str(module.path)].has_compiled or self.files[str(module.path)].has_error):
                self._compile_definitions(module)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "setup" and report.passed:
            return report
        cases = getattr(report, "harness", {}).get("cases", ())
        of_cases = [list(map(Finding.from_json, case["findings"])) for case in cases]
        # A test that fails after it has compiled may only lack its result.
        has_compiled = self._take_compiles(item, of_cases, has_failed=report.failed)
        if report.failed and report.when != "teardown" and call.excinfo and not has_compiled:
            self._add(item, findings_of(call.excinfo.value, str(item.path)))
        return report

    def _compile_definitions(self, module: pytest.Module) -> None:
        """A file of kernels, with no test: compile each program, and each jit entry that has its shapes."""
        from harness.language.source import ProgramSource
        from harness.standin.jit import JITFunction

        for value in list(vars(module.obj).values()):
            is_entry = isinstance(value, JITFunction) and value.kind.name == "Orchestration"
            with suppress(CaseError, BadCall, BadTensor):
                if is_entry or isinstance(value, ProgramSource):
                    value.lower() if is_entry else import_module("pypto.ir").compile(value)
        self._take_compiles(module, [], has_failed=True)

    def _take_compiles(self, node: Node, of_cases: Sequence[Sequence[Finding]], *, has_failed: bool) -> bool:
        """Whether there were any. A test that did not fail on an error was expecting it."""
        compiles, self.calls[:] = [*self.calls, *of_cases], []
        if compiles:
            self.files[str(node.path)].has_compiled = True
            findings = (each for found in compiles for each in found if has_failed or each.severity != "error")
            self._add(node, [each for each in findings if not accepted.covering(each)])
        return bool(compiles)

    def _add(self, node: Node, findings: Sequence[Finding]) -> None:
        self.files[str(node.path)].findings += [(node.nodeid, finding) for finding in findings]

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
            self.exchange.write_bytes(pickle.dumps(dict(self.files)))
