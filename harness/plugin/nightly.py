"""Loaded by `pto-harness nightly` alone: keeps the journal, and narrows its later runs to the tests that they need."""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from harness.core.platforms import is_card
from harness.plugin.observing import OBSERVERS, facts, is_last
from harness.plugin.options import turn_off
from harness.plugin.session import is_worker, settings
from harness.report.facts import Facts
from harness.report.history import ItemOutcome, note, present_commit
from harness.session import ASKED_FOR_BY
from harness.session.costs import Costs
from harness.session.findings import AcceptedFindings

_commit = cache(present_commit)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("pto-harness")
    group.addoption("--nightly-journal", type=Path, help="append each test's outcome to this file")
    group.addoption("--nightly-only", type=Path, help="run only the tests of this JSON list")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    config.option.pto_changed = config.option.pto_cache_goldens = None  # A nightly takes nothing on trust.
    if config.option.nightly_only:  # These have run already, and would spoil any timing.
        turn_off(config, {name for names in ASKED_FOR_BY.values() for name in names} - {"against"})
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    _commit()  # Now, before a test can change the working directory.
    if not is_worker(config):
        config.pluginmanager.register(Journalist(config), "pto-harness-journal")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.nightly_only:
        wanted = set(json.loads(config.option.nightly_only.read_text()))
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in wanted])
        items[:] = [item for item in items if item.nodeid in wanted]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    report.takes_benchmark = "benchmark" in getattr(item, "fixturenames", ())  # type: ignore[attr-defined]
    report.commit = _commit()  # type: ignore[attr-defined]
    return report


class Journalist:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.path = config, config.option.nightly_journal
        self.commits: dict[str, str] = {}
        chosen = settings(config)
        note(self.path, "cards", [name for name in chosen.platforms if is_card(name, chosen.engines[name])])

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        note(self.path, "selected", [item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        note(self.path, "selected", [self._plain(nodeid) for nodeid in ids])

    def pytest_sessionfinish(self) -> None:
        if accepting := self.config.stash[OBSERVERS].find(AcceptedFindings):
            note(self.path, "accepted", accepting.total.tests)
        if costs := self.config.stash[OBSERVERS].find(Costs):
            note(self.path, "cost_rises", sorted(costs.rises))
            note(self.path, "costs_compared", costs.compared)

    def _plain(self, nodeid: str) -> str:
        """The test's id without the group that `--dist loadgroup` adds, which the serial run will not have."""
        return re.sub(r"@[^\]:]*$", "", nodeid) if self.config.getoption("dist") == "loadgroup" else nodeid

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            note(self.path, "outcome", _outcome(Facts(report.nodeid, outcome=report.outcome, fault=report)))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        spec = report.node.gateway.spec if hasattr(report, "node") else None
        if spec and spec.chdir and hasattr(report, "commit"):
            place = f"{spec.ssh or spec.socket or 'localhost'}:{spec.chdir}"
            if place not in self.commits:
                self.commits[place] = report.commit
                note(self.path, "commits", self.commits)
        if is_last(report):
            known = replace(facts(self.config, report), nodeid=self._plain(report.nodeid))
            note(self.path, "outcome", _outcome(known, getattr(report, "takes_benchmark", False)))


def _outcome(known: Facts, takes_benchmark: bool = False) -> ItemOutcome:
    compared = [record for record in known.records if record["compared"]]
    failures = known.failures if known.outcome == "failed" else []
    return ItemOutcome(
        key=known.key,
        nodeid=known.nodeid,
        status=known.outcome,
        platform=", ".join(known.values("platform")),
        engine=", ".join(known.values("engine")),
        pypto=", ".join(known.values("pypto")),
        devices=known.values("device"),
        host=known.planned.get("host", ""),
        compared=len(compared),
        cards=sorted({record["platform"] for record in compared if is_card(record["platform"], record["engine"])}),
        message=known.reason(),
        places=known.places()[:3] if failures else [],
        changed_lines=known.changed_lines(),
        replay=next((record["replay"] for record in failures if record["replay"]), ""),
        timed=takes_benchmark or any(record["passed"] and not record.get("script") for record in compared),
    )
