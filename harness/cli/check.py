"""`pto-harness check PATH...`: compiles kernels and launches none, for an editor, a commit hook or a first look.

pytest finds the files and takes the tests as far as their first launch, under `plugin/checking.py`. It hands
the scripts back, to be run as far as theirs. All run in forks of one server, which stays warm between rounds.
"""

from __future__ import annotations

import argparse
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from harness import engines
from harness.core.files import sizes_and_times
from harness.core.finding import Finding, errors_first, printable
from harness.session.findings import annotate, as_json, wants_annotations
from harness.session.forks import CheckedFile, ScriptServer
from harness.session.options import OPTIONS, Options
from harness.session.script import BEFORE_LAUNCH, Script

_OPTIONS = "platform engine pypto-version runtime strict-findings accepted case-timeout no-annotations".split()  # noqa: SIM905
_WATCHED = (".py", ".toml", ".ini", ".cfg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [PATH...] [-- pytest options]"
    for name in _OPTIONS:
        parser.add_argument(f"--{name}", dest=name, **OPTIONS[name].declaration())
    parser.add_argument("--format", choices=("text", "json"), default="text", help="(%(default)s)")
    parser.add_argument("--watch", action="store_true", help="check again whenever a file is saved")
    parser.add_argument("words", nargs="*", metavar="PATH", help="tests, scripts, kernels or folders (as for pytest)")


def run(args: argparse.Namespace) -> int:
    options = Options.read(vars(args), {}, Path.cwd(), Path.cwd())
    checker = Checker(options, args.words)
    paths = [word.partition("::")[0] for word in takewhile(lambda word: not word.startswith("-"), args.words)]
    with closing(checker.server):
        if missing := [path for path in paths if not os.path.exists(path)]:
            return _refuse(f"there is no file or folder {missing[0]!r}")
        while args.watch:
            before = _saved_files(checker, paths)
            _round(checker, args.format)
            checker.forget(_wait_for_change(checker, paths, before))
        return _round(checker, args.format)


def _refuse(problem: str) -> int:
    print(printable(f"pto-harness check: {problem}"), file=sys.stderr, flush=True)
    return 2


def _round(checker: Checker, form: str) -> int:
    options, started = checker.options, time.perf_counter()
    try:
        checker.check()
    except ValueError as error:
        return _refuse(str(error))
    found = [
        (test, finding if finding.file else replace(finding, file=name, line=1))
        for name, file in sorted(checker.files.items())
        for test, finding in dict.fromkeys(file.findings)
    ]
    firsts: dict[str, Finding] = {}  # One rule at one place is one line, however many cases broke it.
    for finding in errors_first(each for _, each in found):
        firsts.setdefault(_head(finding, options), finding)
    lines = [printable(f"{head}: {' '.join(each.message.split())}") for head, each in firsts.items()]
    errors = sum(each.severity == "error" for each in firsts.values())
    compiled = sum(file.has_compiled for file in checker.files.values())
    counts = f"{errors} error{'s' * (errors != 1)}, {len(lines) - errors} warning{'s' * (len(lines) - errors != 1)}"
    counts += f" in the kernels of {compiled} file{'s' * (compiled != 1)}"
    fails = bool(lines if options["strict-findings"] else errors)
    if form == "json":
        failed = {test for test, each in found if each.severity == "error" or options["strict-findings"]}
        lines = [as_json([(test, "failed" if test in failed else "passed", each) for test, each in found], indent=None)]
    print(*lines, sep="\n", end="\n" * bool(lines), flush=True)
    for command in annotate(found, counts, options) if wants_annotations(options) else ():
        print(command, file=sys.stderr)
    print(f"pto-harness check: {counts} ({time.perf_counter() - started:.1f} s)", file=sys.stderr, flush=True)
    idle = [name for name, file in checker.files.items() if file.is_named and not (file.has_compiled or file.findings)]
    for place in map(options.shown, idle) if idle or compiled or found else ["the files that were found"]:
        cure = (
            "Name a test or a script that calls one. A jit function needs that, unless its annotations give its shapes"
        )
        _refuse(f"no kernel was compiled in {place}. {cure}")
    return 1 if fails else 2 if idle or not (compiled or found) else 0


def _head(finding: Finding, options: Options) -> str:
    """The place and the rule of a finding, in the form that compilers write and editors read."""
    place = f"{options.shown(finding.file or '')}:{finding.line or 1}:{finding.column or 1}"
    return f"{place}: {finding.severity}[{finding.code}]"


def _saved_files(checker: Checker, paths: Iterable[str]) -> set[tuple[str, int, int]]:
    files = {source for file in checker.files.values() for source in file.sources}
    for top in {os.path.abspath(path) for path in [".", *paths]}:
        for folder, inner, names in os.walk(top):
            inner[:] = [] if "pyvenv.cfg" in names else [name for name in inner if not name.startswith(".")]
            files.update(os.path.join(folder, name) for name in names if name.endswith(_WATCHED) and name[0] != ".")
    return set(sizes_and_times(files))


def _wait_for_change(checker: Checker, paths: list[str], before: set[tuple[str, int, int]]) -> set[str]:
    """The files to check again. A new file or a setting can change the result of any."""
    known = {file for file, *_ in before}
    sources = {source for file in checker.files.values() for source in file.sources}
    before = before | set(sizes_and_times(sources - known))
    while True:
        started = time.perf_counter()
        if changed := {file for file, *_ in before ^ _saved_files(checker, paths)}:
            return changed if all(file.endswith(".py") and file in known for file in changed) else sources
        time.sleep(max(0.05, 4 * (time.perf_counter() - started)))


EXCHANGE = "check.pickle"  # First the files to pass over, and then a `CheckedFile` for each of the others.


class Checker:
    def __init__(self, options: Options, pytest_arguments: Sequence[str]) -> None:
        self.options, self.pytest_arguments, self.server = options, pytest_arguments, ScriptServer(runs_pytest=True)
        self.files: dict[str, CheckedFile] = {}

    def forget(self, changed: Collection[str]) -> None:
        """The next round checks again whatever depends on these files."""
        self.files = {name: each for name, each in self.files.items() if not any(f in each.sources for f in changed)}

    def check(self) -> None:
        """Check the files that `files` lacks. Raises ValueError with pytest's words if it could not start."""
        self.files |= (news := self._check("embedded", passed_over=set(self.files)))
        clean = {name for name, each in news.items() if each.has_compiled and not each.has_error}
        if clean and not engines.uses_standin(self.options["engine"]):
            for name, real in self._check("pypto", passed_over=self.files.keys() - clean).items():
                refusals = (each for each in real.findings if each[1].code != BEFORE_LAUNCH)  # That is no compiler's.
                self.files.setdefault(name, real).findings += refusals

    def _check(self, engine: str, passed_over: set[str]) -> dict[str, CheckedFile]:
        with tempfile.TemporaryDirectory(prefix="pto-harness-") as scratch:
            exchange = Path(scratch, EXCHANGE)
            exchange.write_bytes(pickle.dumps(passed_over))
            ours = self.options.changed({"engine": engine, "scripts": True, "codegen-only": True, "no-simulate": True})
            words = ["-p", "harness.plugin.checking", f"--check-exchange={exchange}", "-o", f"cache_dir={scratch}"]
            words += [f"--benchmark-storage={scratch}"]
            words += [
                "--assert=plain",
                "--continue-on-collection-errors",
                "-q",
                *self.pytest_arguments,
                *ours.words("--pto-"),
            ]
            ran = self.server.run_pytest(words, Path(scratch), self.options.folder)
            files = pickle.loads(exchange.read_bytes())
            if not isinstance(files, dict):
                raise ValueError(ran.own_output.strip() or f"pytest ended with status {ran.status}")
            for file in files.values():
                for test, script, environment in file.scripts:
                    self._check_script(file, test, script, environment, Path(tempfile.mkdtemp(dir=scratch)))
        return files

    def _check_script(
        self, file: CheckedFile, test: str, script: Script, environment: dict[str, str], folder: Path
    ) -> None:
        ran = self.server.run(script, folder, environment, script.options["case-timeout"])
        journal = ran.journal
        file.findings += [(test, each) for each in journal.findings]
        file.has_compiled |= journal.has_compiled
        if ran.status != 0 and not (journal.was_stopped or journal.raised_by_finding or file.has_error):
            last_words = ran.own_output.strip().rpartition("\n")[2]
            problem = f"the script ended with status {ran.status} before its first launch: {last_words}"
            place = os.path.abspath(script.file), 1
            file.findings.append((test, Finding(BEFORE_LAUNCH, "error", problem, *place)))
