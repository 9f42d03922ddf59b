"""`pto-harness nightly`: the cases, then the benchmarks, then the report."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.cli import CommandError
from harness.core.files import locked, replace_text
from harness.core.finding import printable
from harness.report import allure, store
from harness.report.baseline import Baseline, CostBaseline
from harness.report.facts import Accepted, Facts
from harness.report.history import DIRTY, NO_COMMIT, Journal, Night, NightlyHistory, RunInfo, changes
from harness.report.store import NightlyFolder
from harness.report.summary import NightlySummary, finish_junit, heading
from harness.session.nightly import Cancellation, Ending, PageError, make_page, run_pytest

TAKES_EXTRA = True
USAGE_ERROR, NOTHING_COLLECTED = 4, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PATHS --out DIR [options] [pytest options]"
    parser.epilog = "Paths and other options go to pytest. --benchmark-skip leaves out the benchmarks."
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="keep DIR/history from night to night")
    parser.add_argument("--seed", "--pto-seed", type=int, metavar="N", help="default: a new one each time")
    parser.add_argument("--run-id", metavar="ID", help="default: made from the time")
    parser.add_argument(
        "--min-compared", "--pto-min-compared", type=int, default=1, metavar="N", help="fail below this (%(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    run_info, cancel = RunInfo.now(args.run_id, args.seed), Cancellation()
    try:
        with (
            locked(args.out / ".lock", wait=False),
            tempfile.TemporaryDirectory(prefix="pto-harness-") as scratch,
            cancel.listening(),
        ):
            return Nightly(args, Path(scratch), run_info, cancel).run()
    except TimeoutError:
        raise CommandError(f"another nightly is writing to {args.out}") from None
    except (store.StoreError, OSError) as error:
        raise CommandError(error) from None


def _say(line: str) -> None:
    with suppress(OSError):  # Whoever cancelled the run may have stopped reading.
        print(printable(line), flush=True)


class Nightly:
    def __init__(self, args: argparse.Namespace, scratch: Path, run_info: RunInfo, cancel: Cancellation) -> None:
        self.out, self.extra, self.min_compared = args.out, args.extra, args.min_compared
        self.folder, self.scratch, self.run_info, self.cancel = NightlyFolder(args.out), scratch, run_info, cancel
        self.problems: dict[str, str] = {}  # By a name that is the same each night.
        self.endings: list[Ending] = []
        self.notes: list[str] = []

    def _asked(self, flag: str) -> bool:
        return bool({f"--{flag}", f"--pto-{flag}"} & set(self.extra))

    def run(self) -> int:
        unfinished = "The run is still going, or it stopped before it could report. Its log says which."
        self.folder.start_night(f"{heading('NOT FINISHED', self.run_info)}\n\n{unfinished}\n")
        history = NightlyHistory.load(self.folder.history)
        Baseline.load(self.folder.baseline)  # A bad one is refused now, not hours later.
        CostBaseline.load(self.folder.costs)
        _say(f"nightly {self.run_info.run_id}: commit {self.run_info.commit}, seed {self.run_info.seed}")
        journal = self._run_cases()
        self._find_changed_lines(journal, history)
        benchmarks = self._run_benchmarks(journal)
        summary = self._report(journal, benchmarks, history)
        counts = ", ".join(f"{name.lower()} {count}" for name, count in summary.headlines().items())
        counts += f"; {summary.accepted.counts()}" if journal.accepted else ""
        for line in [*summary.problems, *summary.notes, f"{summary.state} ({counts}): see {self.out / 'summary.md'}"]:
            _say(f"nightly: {line}")
        if self.cancel.requested:
            return 130
        return 2 if self.endings[0].status == USAGE_ERROR else int(not summary.passed)

    def _pytest(self, name: str, defaults: Sequence[str], fixed: Sequence[str]) -> tuple[Ending, Journal]:
        """The user's arguments beat `defaults`, and yield to `fixed`."""
        path = self.scratch / f"{name}.jsonl"
        common = ["--pto-manual=include", f"--pto-replay-dir={self.out / 'replay'}", "--continue-on-collection-errors"]
        own = ["-p", "harness.plugin.nightly", f"--nightly-journal={path}", f"--pto-seed={self.run_info.seed}"]
        return run_pytest([*common, *defaults, *self.extra, *own, *fixed], self.cancel), Journal.read(path)

    def _again(self, nodeids: Iterable[str]) -> list[str]:
        """The arguments that run only these tests, one at a time."""
        (self.scratch / "only.json").write_text(json.dumps(list(nodeids)))
        # Older versions of xdist keep --dist under -n0, and pytest-benchmark then times nothing.
        return ["-n0", "--dist=no", "--pto-min-compared=0", f"--nightly-only={self.scratch / 'only.json'}"]

    def _checked(self, name: str, defaults: Sequence[str], fixed: Sequence[str]) -> Journal:
        """A run of pytest that fails the night unless it ends properly."""
        ending, journal = self._pytest(name, defaults, fixed)
        self.endings.append(ending)
        if ending.interrupted:
            self.problems[name] = f"the {name} were interrupted"
        elif ending.status not in ((0, 1, NOTHING_COLLECTED) if journal.failed() else (0, NOTHING_COLLECTED)):
            self.problems[name] = f"in the {name}, {ending}"
        if unrun := journal.unrun():
            self.problems[f"unrun {name}"] = f"{len(unrun)} of the {name} never ended, the first being {unrun[0]}"
        return journal

    def _run_cases(self) -> Journal:
        _say("nightly [1/3]: the cases")
        remote = any(arg.partition("=")[0] == "--tx" for arg in self.extra)
        # Small chunks spread the long cases, which stand together. A crash must not use up the restarts.
        workers = ["--dist=load" if remote else "-nauto", "--maxschedchunk=2", "--max-worker-restart=100"]
        reports = [f"--alluredir={self.folder.results}", f"--junitxml={self.scratch / 'junit.xml'}"]
        reports.append(f"--pto-kernel-cov-report={self.folder.coverage}")
        # Older versions of pytest-benchmark go on timing in xdist's workers, and then drop the times.
        defaults = [*workers, "--benchmark-disable", f"--pto-cost-baseline={self.folder.costs}"]
        journal = self._checked("cases", defaults, reports)
        if journal.cost_rises and self._asked("fail-on-cost-rise"):
            if self.endings[-1].status == 1:
                self.problems.pop("cases", None)  # This says why.
            self.problems["costs"] = f"the costs of {len(journal.cost_rises)} tests rose above the baseline"
        outcomes = journal.outcomes.values()
        if (compared := sum(outcome.compared for outcome in outcomes)) < self.min_compared:
            self.problems["compared"] = f"--min-compared is {self.min_compared}, and {compared} cases were compared"
        for platform in journal.cards:
            if not any(platform in outcome.cards for outcome in outcomes):
                self.problems[platform] = f"platform {platform} was asked for, and no case was compared on its card"
        for place, commit in journal.commits.items():
            commits = {commit.removesuffix(DIRTY), self.run_info.commit.removesuffix(DIRTY)}
            if len(commits - {NO_COMMIT}) > 1:
                self.problems[place] = f"{place} ran the commit {commit}, which is not this run's"
        return journal

    def _find_changed_lines(self, cases: Journal, history: NightlyHistory) -> None:
        """Compare each new failure with the kernels of the last commit on which it passed."""
        by_commit: dict[str, list[str]] = defaultdict(list)
        for outcome in cases.outcomes.values():
            good = history.last_passed(outcome.key)
            is_simulated = outcome.engine in ("embedded", "pypto")
            if outcome.status == "failed" and is_simulated and good and good.commit != NO_COMMIT:
                by_commit[good.commit.removesuffix(DIRTY)].append(outcome.nodeid)
        by_commit.pop(self.run_info.commit, None)  # No code has changed.
        for commit, nodeids in by_commit.items():
            if self.cancel.requested:
                return
            _say(f"nightly: comparing {len(nodeids)} new failures with the commit {commit[:9]}, on which they passed")
            fixed = [f"--pto-against={commit}", "--pto-engine=embedded", "--pto-replay-cap=0", "--tb=no"]
            ending, again = self._pytest(commit, [], [*self._again(nodeids), *fixed])
            if ending.status == USAGE_ERROR:
                self.notes.append(f"New failures were not compared with the commit {commit[:9]}, as {ending}")
            for nodeid in again.outcomes.keys() & set(nodeids):
                lines = [f"since {commit[:9]}: {line}" for line in again.outcomes[nodeid].changed_lines]
                cases.outcomes[nodeid] = replace(cases.outcomes[nodeid], changed_lines=lines)

    def _run_benchmarks(self, cases: Journal) -> dict[str, Any]:
        """pytest-benchmark's JSON. A test that fails now has failed."""
        path = self.scratch / "benchmarks.json"
        unwanted = {"--benchmark-skip", "--benchmark-disable"} & set(self.extra)
        if unwanted or self.cancel.requested or not cases.checked():
            _say("nightly [2/3]: no benchmarks")
            return {"benchmarks": []}
        _say(f"nightly [2/3]: the benchmarks of {len(cases.checked())} tests, one at a time")
        fixed = [*self._again(cases.checked()), "--pto-kernel-bench", f"--benchmark-json={path}"]
        again = self._checked("benchmarks", [f"--pto-baseline={self.folder.baseline}", "--benchmark-quiet"], fixed)
        for nodeid in set(again.failed()) - set(cases.failed()):
            second = again.outcomes[nodeid]
            compared = cases.outcomes.get(nodeid, second).compared
            cases.outcomes[nodeid] = replace(second, compared=compared, passed_first=True)
            self.problems[f"benchmark of {nodeid}"] = f"{nodeid} failed in its benchmark: {second.message}"
        try:
            return dict(json.loads(path.read_text()))
        except (FileNotFoundError, ValueError):  # pytest timed nothing, or was killed.
            return {"benchmarks": []}

    def _report(self, journal: Journal, benchmarks: dict[str, Any], history: NightlyHistory) -> NightlySummary:
        _say("nightly [3/3]: the report")
        outcomes = sorted(journal.outcomes.values(), key=lambda outcome: outcome.nodeid)
        summary = NightlySummary(
            self.run_info,
            history.nights[-1].run_info if history.nights else None,
            outcomes,
            changes(history.nights, self.run_info, outcomes),
            benchmarks["benchmarks"],
            _coverage(self.folder.coverage),
            list(self.problems.values()),
            self.notes,
            accepted=Accepted(journal.accepted),
            cost_rises=journal.cost_rises,
        )
        if self._asked("fail-on-cost-rise") and not journal.costs_compared:
            summary.notes.append("--fail-on-cost-rise checked nothing: no test's cost was compared with a baseline.")
        if self._asked("fail-on-slowdown") and not any(b["extra_info"].get("baseline") for b in summary.benchmarks):
            summary.notes.append("--fail-on-slowdown checked nothing: no time was compared with a baseline.")
        finish_junit(self.scratch / "junit.xml", self.out / "junit.xml", self.run_info, outcomes, self.problems)
        labelled = {"run": {"version": store.VERSION, **asdict(self.run_info)}, **benchmarks}
        replace_text(self.out / "benchmarks.json", json.dumps(labelled, indent=1))
        history.allure = self._page(summary, history)
        replace_text(self.out / "summary.md", summary.markdown())
        tonight = Night.of(self.run_info, outcomes)
        if tonight.passed:  # Else there is nothing to compare tomorrow's run with.
            history.add(tonight)
            history.save(self.folder.history)
        return summary

    def _page(self, summary: NightlySummary, history: NightlyHistory) -> dict[str, str]:
        """Returns Allure's history, which is the old one if there is no page."""
        results = self.folder.results
        results.mkdir(exist_ok=True)
        for name, message in self.problems.items():
            allure.write_fault(results, Facts(f"nightly::{name}"), allure.RUN_FAULT, message)
        allure.write_categories(results)
        allure.write_environment(results, summary.overview())
        title, build = f"Nightly {summary.state}", {"buildName": self.run_info.run_id, "buildOrder": history.count + 1}
        try:
            return make_page(results, self.out / "index.html", title, build, history.allure, self.cancel)
        except PageError as error:
            later = f"Tonight's results are in {results}, for `allure generate`."
            summary.notes.append(f"There is no index.html. {error} {later}")
            return history.allure


def _coverage(lcov: Path) -> str | None:
    totals = dict.fromkeys(("LH", "LF", "BRH", "BRF"), 0)
    for line in lcov.read_text(encoding="utf-8").splitlines() if lcov.exists() else ():
        name, _, count = line.partition(":")
        if name in totals:
            totals[name] += int(count)
    words = "kernel lines: {LH} of {LF} run; kernel branches: {BRH} of {BRF} taken"
    return words.format(**totals) if totals["LF"] else None
