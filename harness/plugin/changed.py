"""`--changed`: leaves out each test that has passed with the code, the files and the settings that it has now."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from harness.core.files import sizes_and_times
from harness.core.platforms import is_card
from harness.fingerprints import FileReads, digest, file_digest, installation, is_project_file
from harness.plugin.observing import OBSERVERS
from harness.plugin.options import options
from harness.plugin.placement import placement
from harness.plugin.private import project_options
from harness.plugin.scripts import ScriptItem
from harness.plugin.session import is_worker, settings
from harness.session.changed import ChangedTests, Dependencies, read_passes
from harness.session.findings import AcceptedFindings
from harness.session.options import OPTIONS

_EARLY_READS = pytest.StashKey[FileReads]()
_PARSER = pytest.StashKey[pytest.Parser]()
_DEPENDENCIES = pytest.StashKey[Dependencies]()
# These change nothing about a test's verdict.
_ONLY_REPORTS = {"changed", "cache-goldens", "golden-cache-cap", "findings-json", "no-annotations", "scripts", "manual"}
_ONLY_REPORTS |= {"golden-cache-dir", "min-compared", "replay-dir", "replay-cap"}
_PYTEST_SETTINGS = "override_ini", "pythonwarnings", "runxfail", "importmode"
_VARIABLES = ("PTO", "PYPTO", "SIMPLER", "ASCEND", "TRITON", "TORCH", "PYTHONWARNINGS", "PYTHONOPTIMIZE")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    """A conftest, and whatever it imports, may read files before the options are parsed."""
    early_config.stash[_PARSER], early_config.stash[_EARLY_READS] = parser, FileReads()
    with ExitStack() as stack:
        if "--changed" in args or "--pto-changed" in args:
            stack.enter_context(early_config.stash[_EARLY_READS].noting())
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if not (observer := config.stash[OBSERVERS].find(ChangedTests)):
        return
    if any("ssh=" in spec or "socket=" in spec for spec in config.getoption("tx", None) or ()):
        raise pytest.UsageError("--changed cannot see the files of other hosts. Leave it out, or use -n")
    if _EARLY_READS not in config.stash:
        raise pytest.UsageError("--changed needs pto-harness to be installed, and not loaded by a conftest")
    observer.is_script = False
    observer.reads.files |= config.stash[_EARLY_READS].files
    observer.reads.outside |= config.stash[_EARLY_READS].outside
    config.pluginmanager.register(Chooser(config, observer), "pto-harness-changed")


class Chooser:
    def __init__(self, config: pytest.Config, observer: ChangedTests) -> None:
        self.config, self.observer = config, observer
        self.left_out = 0

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # So that it sees only what every other choice has left.
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield
        self._note_dependencies(items)
        passes, digest_of = read_passes(self.config.rootpath), cache(file_digest)

        def is_unchanged(item: pytest.Item) -> bool:
            now = item.stash.get(_DEPENDENCIES, None)
            then = now and passes.get(now.key)
            is_same = now and then and then["code"] == now.code
            return bool(then and is_same and all(digest_of(path) == was for path, was in then["files"].items()))

        if unchanged := set(filter(is_unchanged, items)):
            self.left_out = len(unchanged)
            self.config.hook.pytest_deselected(items=[item for item in items if item in unchanged])
            items[:] = [item for item in items if item not in unchanged]

    def _note_dependencies(self, items: Iterable[pytest.Item]) -> None:
        from harness.fingerprints.code import CodeIndex

        index = CodeIndex([*sys.path, str(self.config.invocation_params.dir), str(self.config.rootpath)])
        reach, engines = cache(index.reach), settings(self.config).engines
        asked, machine, listed = self._settings(), self._machine(), self._accept_list()
        for item in items:
            on_card = any(is_card(platform, engines[platform]) for platform in placement(item).platforms)
            if on_card or not isinstance(item, pytest.Function):  # A card can change under code that does not.
                continue
            file, whole = str(item.path), self._plugin_files(item)
            top = next((node for node in item.listchain() if isinstance(node.parent, pytest.File)), item)
            names = {getattr(top, "originalname", top.name), *item.fixturenames}
            reached = reach((file,), frozenset(names), whole + (file,) * isinstance(item, ScriptItem))
            if not reached.has_unseen_reads:
                by_line = [(path, found) for path, found in listed.items() if path in reached.files]
                parameters = _plain(getattr(getattr(item, "callspec", None), "params", {}))
                code = digest(machine, reached.digest, by_line, parameters)
                item.stash[_DEPENDENCIES] = Dependencies(f"{asked}|{item.nodeid}", code, reached)

    def _plugin_files(self, item: pytest.Item) -> tuple[str, ...]:
        """The project's own plugins, and the conftests above the test."""
        modules = (each for each in self.config.pluginmanager.get_plugins() if isinstance(each, ModuleType))
        files = (Path(file) for each in modules if is_project_file(file := each.__file__ or "<none>"))
        applying = (file for file in files if file.name != "conftest.py" or item.path.is_relative_to(file.parent))
        return tuple(sorted(str(file) for file in applying if file.stem != "pto_harness_entry"))

    def _settings(self) -> str:
        """A pass is kept for each choice of these, so that runs for two platforms can take turns."""
        ours = {name: options(self.config)[name] for name in OPTIONS if name not in _ONLY_REPORTS}
        names = sorted({*_PYTEST_SETTINGS, *project_options(self.config.stash[_PARSER])})
        return digest(
            ours, [(name, self.config.getoption(name, None)) for name in names], settings(self.config).engines
        )

    def _machine(self) -> str:
        accepting = self.config.stash[OBSERVERS].find(AcceptedFindings)
        files = filter(None, [self.config.inipath, accepting and accepting.path])
        variables = sorted(each for each in os.environ.items() if each[0].startswith(_VARIABLES))
        toolchain = []
        if "pypto" in settings(self.config).engines.values():  # It is usually a checkout, with no version.
            from harness.engines.toolchain.installation import find_ptoas, toolchain_folder

            built = (path for path in Path(toolchain_folder()).rglob("*") if path.suffix in (".py", ".so"))
            toolchain = sorted(sizes_and_times([*built, find_ptoas() or ""]))
        return digest(installation(), toolchain, [file_digest(str(file)) for file in files], variables)

    def _accept_list(self) -> dict[str, object]:
        """The lines that its entries stand for now, by file. An edit above a kernel can move those."""
        accepting = self.config.stash[OBSERVERS].find(AcceptedFindings)
        return {each.file: file_digest(each.file) for each in (accepting.listed if accepting else ())}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.observer.present = item.stash.get(_DEPENDENCIES, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.left_out = getattr(node, "workeroutput", {}).get("harness_unchanged", self.left_out)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if is_worker(self.config):
            self.config.workeroutput["harness_unchanged"] = self.left_out  # type: ignore[attr-defined]
        elif self.left_out and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        tests = "1 test, unchanged since it" if self.left_out == 1 else f"{self.left_out} tests, unchanged since they"
        terminalreporter.write_line(f"pto-harness: --changed left out {tests} passed")


def _plain(parameters: dict[str, object]) -> list[object]:
    """The parameters whose text is the same in every run. A hook or a random choice may have made them."""
    return [(name, value) for name, value in parameters.items() if isinstance(value, str | int | float | None)]
