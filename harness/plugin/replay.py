"""Saves a bundle for each failure, and feeds a bundle's inputs back to its test."""

from __future__ import annotations

import argparse
import hashlib
import os
import platform
import re
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.dtypes import raw_bytes
from harness.core.finding import CaseError, Finding, printable
from harness.core.rings import RING_VARIABLES
from harness.core.versions import version_of
from harness.plugin.case_log import hypothesis_attempt
from harness.plugin.collection import CaseItem
from harness.plugin.fixtures import test_name
from harness.plugin.options import option
from harness.plugin.placement import placement
from harness.plugin.session import settings

if TYPE_CHECKING:
    import torch

    from harness.case_run import CaseRun
    from harness.debug.bundle import Manifest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--pto-named-by-bundle", type=Path, help=argparse.SUPPRESS)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Refuse a file that a bundle names before anything is imported for it, unless it is a test's."""
    file = early_config.known_args_namespace.pto_named_by_bundle
    if file and not _would_be_collected(early_config, file):
        raise pytest.UsageError(
            f"the bundle names {str(file)!r}, which pytest would not collect from this folder. "
            "If it is a test file, give it with --file"
        )


def _would_be_collected(config: pytest.Config, file: Path) -> bool:
    """Whether pytest, pointed at the folder in which it was started, would import `file`."""
    start = config.invocation_params.dir
    folders = [folder for folder in file.parents if start in folder.parents]
    return (
        start in file.parents
        and file.suffix == ".py"
        and any(map(file.match, config.getini("python_files")))
        and not any(folder.match(pattern) for folder in folders for pattern in config.getini("norecursedirs"))
        and not any((folder / "pyvenv.cfg").exists() for folder in folders)
    )


def pytest_configure(config: pytest.Config) -> None:
    if path := option(config, "replay-from"):
        from harness.debug.bundle import BundleError

        try:
            config.pluginmanager.register(BundleReplay(config.invocation_params.dir / path), "pto-harness-replay")
        except BundleError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_harness_failure(item: pytest.Item, run: CaseRun, index: int, record: dict[str, Any]) -> None:
    config = item.config
    if option(config, "replay-from") or option(config, "replay-cap") <= 0:
        return
    from harness.debug import bundle

    manifest = _manifest(item, run, index)
    digest = hashlib.sha256(repr((item.nodeid, index, run.config.platform, run.config.engine, manifest.seed)).encode())
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", manifest.test).strip("-")[:80]
    path = Path(option(config, "replay-dir"), f"{stem}-{digest.hexdigest()[:8]}{bundle.SUFFIX}")
    groups = {
        "inputs": run.inputs or {},
        "expected": run.reference.expected if run.reference else {},
        "actual": run.execution.outputs if run.execution else {},
    }
    try:
        bundle.save(config.invocation_params.dir / path, manifest, groups, option(config, "replay-cap") * 2**20)
    except bundle.BundleError as error:
        record["no_bundle"] = f"No replay bundle was saved: {error}. --seed {manifest.seed} makes the same inputs."
    else:
        record["bundle"], record["replay"] = str(path), _command(config, path, manifest)


def _manifest(item: pytest.Item, run: CaseRun, index: int) -> Manifest:
    from harness.debug.bundle import Manifest

    chosen, offered = settings(item.config), placement(item).platforms
    versions = {name: version(name) for name in ("pto-harness", "torch", "numpy")}
    return Manifest(
        file=Path(os.path.relpath(item.path, item.config.invocation_params.dir)).as_posix(),
        test=test_name(item),
        index=index,
        case=run.result.test_name or "",
        error=run.result.error or "",
        seed=chosen.config.seed,
        platform=run.config.platform if run.config.platform in offered else offered[0],  # One that selects the test.
        engine=chosen.config.engine if run.config.engine == "native" else run.config.engine,
        runtime=chosen.config.runtime or "",
        strict_findings=chosen.config.strict_findings,
        case_timeout=chosen.config.case_timeout,
        ring_variables={name: os.environ[name] for name in RING_VARIABLES.values() if name in os.environ},
        scalars=_scalars(run) if run.inputs else {},
        versions=versions | {"python": platform.python_version()},
        pypto_version=version_of(run.config.pypto_version).name,
        variant=run.variant,
        drawn=dict(item.drawn) if isinstance(item, CaseItem) else {},
    )


def _scalars(run: CaseRun) -> dict[str, float]:
    return {spec.name: int(spec.value) if spec.dtype.is_int() else float(spec.value) for spec in run.scalars}


def _command(config: pytest.Config, path: Path, manifest: Manifest) -> str:
    """Where the test is, and how pytest imports it, are the user's to say: a bundle is not trusted with them."""
    words = ["pto-harness", "replay", str(path)]
    if not _would_be_collected(config, Path(os.path.abspath(config.invocation_params.dir / manifest.file))):
        words += ["--file", manifest.file]
    if config.getoption("inifilename"):
        words += ["-c", config.getoption("inifilename")]
    if config.getoption("noconftest"):
        words.append("--noconftest")
    if config.getoption("importmode") != "prepend":
        words.append(f"--import-mode={config.getoption('importmode')}")
    if option(config, "accepted"):
        words.append(f"--accepted={option(config, 'accepted')}")
    return shlex.join(words)


class BundleReplay:
    """Registered for a run that `pto-harness replay` starts."""

    def __init__(self, path: Path) -> None:
        from harness.debug.bundle import read_manifest, read_tensors

        self.manifest = read_manifest(path)
        self.inputs, self.expected, self.actual = (read_tensors(path, g) for g in ("inputs", "expected", "actual"))
        self.notes: list[str] = []  # Empty until the case has run.

    def _is_ours(self, item: pytest.Item, run: CaseRun, index: int) -> bool:
        if test_name(item) != self.manifest.test:
            return False
        if hypothesis_attempt() is None and not self.manifest.drawn:
            return index == self.manifest.index
        # Hypothesis takes another way to its example each time, so the case is known by its name and its specs.
        return run.result.test_name == self.manifest.case and not (self.inputs and self._misfits(run))

    def _misfits(self, run: CaseRun) -> list[Finding]:
        saved = {name: f"{list(tensor.shape)} {tensor.dtype}" for name, tensor in self.inputs.items()}
        saved |= {name: repr(value) for name, value in self.manifest.scalars.items()}
        now = {spec.name: f"{list(spec.shape)} {spec.dtype.torch_dtype}" for spec in run.tensors}
        now |= {name: repr(value) for name, value in _scalars(run).items()}
        places = {spec.name: spec.place for spec in run.tensors} | {spec.name: spec.place for spec in run.scalars}
        return [
            Finding("signature.bundle", "error", message, *places.get(name, (None, None)))
            for name in saved | now
            if saved.get(name) != now.get(name)
            for message in [f"{name!r} is {saved.get(name, 'absent')} in the bundle, {now.get(name, 'absent')} now"]
        ]

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if isinstance(item, CaseItem) and test_name(item) == self.manifest.test:
            item.drawn = self.manifest.drawn

    def pytest_harness_inputs(self, item: pytest.Item, run: CaseRun, index: int) -> dict[str, torch.Tensor] | None:
        if not self._is_ours(item, run, index) or not self.inputs:
            return None
        if findings := self._misfits(run):
            raise CaseError(findings)
        return None if self.manifest.variant else {spec.name: self.inputs[spec.name] for spec in run.tensors}

    def pytest_harness_rerun(self, item: pytest.Item, run: CaseRun, index: int) -> CaseRun | None:
        """A hard input is judged as it was at first: after the case's own inputs, and against that run."""
        if not (self.manifest.variant and self._is_ours(item, run, index)):
            return None
        from harness.hard_inputs import judge_variant
        from harness.runner import TestRunner

        return judge_variant(
            TestRunner().rerun, run, self.manifest.variant, {spec.name: self.inputs[spec.name] for spec in run.tensors}
        )

    def pytest_harness_case(self, item: pytest.Item, run: CaseRun, index: int) -> None:
        if not self._is_ours(item, run, index) or run.variant != self.manifest.variant:
            return
        source = "its saved inputs" if self.inputs else "seeded inputs, as it had failed before making any"
        self.notes = [f"replay: ran {run.result.test_name} on {source}"]
        if run.reference and self.expected:
            self.notes.append(f"replay: the golden's values {_sameness(self.expected, run.reference.expected)}")
        if run.execution and self.actual:
            self.notes.append(f"replay: the kernel's outputs {_sameness(self.actual, run.execution.outputs)}")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self.notes and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        missed = f"ERROR: {self.manifest.test} did not run the bundle's case: it was skipped, deselected or changed"
        for line in self.notes or [missed]:
            terminalreporter.write_line(printable(line))


def _sameness(saved: dict[str, torch.Tensor], now: dict[str, torch.Tensor]) -> str:
    changed = [name for name in saved if name not in now or not raw_bytes(saved[name]).equal(raw_bytes(now[name]))]
    return f"differ from the saved ones in {', '.join(changed)}" if changed else "are the saved ones, bit for bit"
