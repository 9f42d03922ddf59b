"""Runs a script as `python FILE` would, and keeps a journal of what its kernels did.

The script may call kernels in threads, and in processes that it forks or spawns. Each process appends to a file of its
own in the journal's folder as soon as it has a finding, so that no way of ending can lose one.
"""

from __future__ import annotations

import atexit
import builtins
import json
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from importlib.machinery import SourceFileLoader
from itertools import count
from pathlib import Path
from types import ModuleType, SimpleNamespace, TracebackType
from typing import Any, NoReturn

from harness import engines, standin
from harness.core import accepted
from harness.core.config import session_config, using_config
from harness.core.finding import CaseError, Finding, errors_first
from harness.core.source import is_ours, parser_place, user_place
from harness.debug.postmortem import RECENT_CALLS, RecentCalls
from harness.fingerprints import is_project_file
from harness.session import Observed, Observers
from harness.session.options import Options
from harness.standin.boundary import AT_LAUNCH, counting_launches, on_findings

# What `import pypto` finds in a new interpreter that the script starts.
_JOINER = "from harness.session.script import join\n\njoin(__file__)\n"
BEFORE_LAUNCH = "crash.before-launch"
# The real toolchain imports these only when it is about to launch.
_REAL_RUNTIME = ("pypto.runtime.device_runner", "pypto.runtime.task_interface", "simpler.worker")
_JOINED = ExitStack()  # What such an interpreter keeps in force to its end.


@dataclass(frozen=True)
class Script:
    file: str  # As it was typed.
    arguments: Sequence[str]
    options: Options
    compile_only: bool = False  # It is stopped at its first launch.

    def save(self, folder: Path) -> None:
        (folder / "script.pickle").write_bytes(pickle.dumps(self))

    @staticmethod
    def load(folder: Path) -> Script:
        script: Script = pickle.loads((folder / "script.pickle").read_bytes())
        return script


@dataclass
class ScriptJournal:
    """What all the processes of a script wrote down."""

    findings: list[Finding] = field(default_factory=list)
    launches: Counter[str] = field(default_factory=Counter)  # On the simulator, by platform.
    observed: list[Observed] = field(default_factory=list)
    has_compiled: bool = False
    was_stopped: bool = False  # At its first launch.
    ended: bool = False  # False if the main process died, or left by `os._exit`.
    raised: str = ""  # The last line of the exception that ended the script.
    raised_by_finding: bool = False
    explanation: str = ""  # Of its direct calls, if it failed.
    suspects: list[Any] = field(default_factory=list)  # The findings of that text that name a suspect, as JSON.
    notes: list[str] = field(default_factory=list)  # On their outputs whose logic was not checked, if it passed.

    @classmethod
    def read(cls, folder: Path) -> ScriptJournal:
        journal = cls()
        for path in sorted(folder.glob("*.jsonl")):
            # A process that was killed as it wrote leaves a last line without its end.
            for entry in map(json.loads, path.read_text().split("\n")[:-1]):
                journal.findings += map(Finding.from_json, entry.pop("findings", ()))
                journal.launches.update(entry.pop("launches", {}))
                journal.observed += entry.pop("observed", ())
                vars(journal).update(entry)
        journal.findings = errors_first(dict.fromkeys(journal.findings))
        return journal

    def excuse(self, status: int, strict: bool) -> str | None:
        """The reasons of the accepted findings, if nothing else is wrong with the script."""
        is_blameless = self.ended and (status == 0 or self.raised_by_finding)
        return accepted.excuse(self.findings, strict) if is_blameless else None


class ScriptProcess:
    """One process of a script. The caller has the observers watching."""

    def __init__(self, script: Script, folder: Path, observers: Observers, *, is_main: bool = True) -> None:
        self.script, self.folder, self.observers, self.is_main = script, folder, observers, is_main
        self.recent = RecentCalls(is_script=not script.compile_only)
        self.failure: BaseException | None = None  # What ended the script, if it failed.
        self._written: set[Finding] = set()
        self._launches = Counter[str]()
        self._parts = count(1)
        self._in_force = self._has_compiled = False

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Kernels that are called in this block follow the script's options, and are written to its journal."""
        options = self.script.options
        standin.provide(options["engine"], simulate=not options["no-simulate"])
        os.register_at_fork(after_in_child=self._forked)
        with ExitStack() as stack:
            stack.enter_context(RECENT_CALLS.using(self.recent, all_threads=True))
            stack.enter_context(using_config(options.run_config(options["platform"]), all_threads=True))
            stack.enter_context(on_findings(self._call_ended, all_threads=True))
            self._launches = stack.enter_context(counting_launches())
            if self.script.compile_only:
                stack.enter_context(stopping_at_launch(self._stop))
            self._in_force = True
            stack.callback(self.recent.clear)
            stack.callback(setattr, self, "_in_force", False)
            yield

    def _forked(self) -> None:
        if self._in_force:  # What was seen so far is the parent's to tell.
            self.is_main = False
            self._launches.clear()
            self.observers.take(self.script.file)

    def _call_ended(self, findings: Sequence[Finding]) -> None:
        if self.is_main and self._has_compiled and not (findings or self._launches):
            return
        # Another process than the main one may end without notice, so it keeps nothing back.
        self.write(findings, observed=not self.is_main, has_compiled=True)
        self._has_compiled = True

    def _stop(self) -> NoReturn:
        """Kill the script's whole process group, so that no handler, thread or other process of it goes on."""
        self.write((), observed=False, has_compiled=True, was_stopped=True)
        os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def write(self, findings: Sequence[Finding], *, observed: bool, **ending: object) -> None:
        """Add the new ones of `findings` and the launches to the journal, and with `observed` what observers saw."""
        new = [finding for finding in findings if finding not in self._written]
        new = accepted.sift(new) if self.script.compile_only else new  # No result is lacking, so none is excused.
        self._written.update(new)
        launches = {platform: self._launches.pop(platform, 0) for platform in list(self._launches)}
        # An observer may name a file after its test, and the parts of one script must not overwrite each other.
        name = self.script.file if self.is_main else f"{self.script.file} {os.getpid()} {next(self._parts)}"
        taken = [self.observers.take(name)] if observed else []
        entry = {"findings": [finding.to_json() for finding in new], "launches": launches, "observed": taken}
        path = os.path.join(self.folder, "main.jsonl" if self.is_main else f"process-{os.getpid()}.jsonl")
        with suppress(FileNotFoundError), open(path, "ab", buffering=0) as file:  # A daemon may outlive the folder.
            file.write(f"{json.dumps(entry | ending)}\n".encode())

    def run(self) -> int:
        """Run the script's own code, and give the status that Python would end with. Call `end` afterwards."""
        if "seed" in self.script.options.given:
            from harness.core.inputs import seed_generators

            seed_generators(self.script.options["seed"], Path(self.script.file).name)
        try:
            _execute(sys.modules["__main__"])
        except SystemExit as leaving:
            if leaving.code is None or leaving.code == 0:
                return 0
            self.failure = leaving
            if isinstance(leaving.code, int):
                return leaving.code
            _say(f"{leaving.code}\n")
        except BaseException as error:
            self.failure = error
            _show(error)
        else:
            return 0
        return 130 if isinstance(self.failure, KeyboardInterrupt) else 1

    def end(self, *, whole_interpreter: bool) -> None:
        """Close the journal. If the interpreter ends with the script, first do what Python does on its way out."""
        if whole_interpreter:  # As `multiprocessing` does: Python has no public way to do these two steps early.
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
        if not self.is_main:  # A fork of the script has run to the end of the file.
            self.write((), observed=True)
            return
        failure, cause = self.failure, _finding_behind(self.failure)
        ending: dict[str, Any] = {"ended": True, "raised_by_finding": cause is not None}
        if failure and not isinstance(failure, SystemExit):
            ending["raised"] = traceback.format_exception_only(failure)[-1].strip()
        if failure and self.recent.watched and not isinstance(failure, CaseError):
            text, suspects = self.recent.watched.explanation(failure)
            ending |= {"explanation": text, "suspects": [each.to_json() for each in suspects]}
        elif self.recent.watched and not failure:
            from harness.standin.launch import check_calls

            with suppress(CaseError):  # Under --strict-findings. The journal has its findings, which fail the script.
                ending["notes"] = check_calls(self.recent)
        self.write(cause.findings if cause else (), observed=True, **ending)

    @contextmanager
    def as_main(self) -> Iterator[None]:
        """Give the interpreter the `__main__`, the arguments and the search path of `python FILE ARGS`."""
        path = os.path.abspath(self.script.file)
        main = ModuleType("__main__")
        vars(main).update(__file__=path, __cached__=None, __builtins__=builtins, __annotations__={})
        main.__loader__ = SourceFileLoader("__main__", path)
        before = sys.modules["__main__"], sys.argv, sys.path[:], os.environ.get("PYTHONPATH", "")
        if engines.uses_standin(self.script.options["engine"]):
            joiner = self.folder / "path" / "pypto.py"
            joiner.parent.mkdir()
            joiner.write_text(_JOINER)
            sys.path.insert(0, str(joiner.parent))
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(joiner.parent), before[-1]]))
        sys.modules["__main__"], sys.argv = main, [self.script.file, *self.script.arguments]
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        try:
            yield
        finally:
            sys.modules["__main__"], sys.argv, sys.path[:], os.environ["PYTHONPATH"] = before


def join(joiner: str) -> None:
    """Make this interpreter, which a script has started, one of that script's processes."""
    folder = Path(joiner).parent.parent
    script = Script.load(folder)
    observers = Observers(script.options)
    _JOINED.enter_context(observers.watching())
    _JOINED.enter_context(ScriptProcess(script, folder, observers, is_main=False).in_force())
    atexit.register(_JOINED.close)
    import_module("pypto")


@contextmanager
def stopping_at_launch(stop: Callable[[], NoReturn]) -> Iterator[None]:
    """Call `stop` in place of any launch, on our simulator or by the real toolchain."""

    def find_spec(name: str, *_: object) -> None:
        if name in _REAL_RUNTIME and not engines.uses_standin(session_config().engine):
            stop()

    finder: Any = SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, finder)
    try:
        with AT_LAUNCH.using(lambda platform: stop(), all_threads=True):
            yield
    finally:
        sys.meta_path.remove(finder)


def findings_of(error: BaseException, file: str) -> list[Finding]:
    """The findings for an exception that kept a test or a script from its first launch."""
    frames = list(traceback.walk_tb(error.__traceback__))
    # The real toolchain is usually a checkout, whose files look like the project's.
    outside = [each for each in frames if not each[0].f_globals.get("__name__", "").startswith("pypto.")]
    place = parser_place(error) or user_place(reversed(outside))
    place = place if place[0] and is_project_file(place[0]) else (file, 1)
    if isinstance(error, CaseError):
        return accepted.sift(error.findings)
    if isinstance(error, SyntaxError):
        problem = f"{type(error).__name__}: {error.msg}"
        return [Finding("syntax.python", "error", problem, error.filename or file, error.lineno, column=error.offset)]
    if len(outside) < len(frames):
        from harness.engines.toolchain.diagnostics import diagnosing

        try:
            with diagnosing(place):
                raise error
        except CaseError as refusal:
            return refusal.findings
    return [Finding(BEFORE_LAUNCH, "error", f"{type(error).__name__} before the first launch: {error}", *place)]


def _execute(main: ModuleType) -> None:
    path = vars(main)["__file__"]
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _finding_behind(error: BaseException | None) -> CaseError | None:
    """The error itself, the one that it was raised `from`, or the one in whose handler the script called `exit`."""
    while error is not None and not isinstance(error, CaseError):
        error = error.__cause__ or (error.__context__ if isinstance(error, SystemExit) else None)
    return error


def _show(error: BaseException) -> None:
    """Print a traceback as Python would, without the frames that started the script or that raised a finding."""
    is_finding = isinstance(error, CaseError) or type(error).__module__.startswith("harness.standin")
    frames = _without_ours(error.__traceback__, everywhere=is_finding)
    if sys.excepthook is not sys.__excepthook__:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    else:
        _say("".join(traceback.format_exception(type(error), error, frames)))


def _without_ours(frames: TracebackType | None, everywhere: bool) -> TracebackType | None:
    """Takes our frames out of the start of a traceback, or out of all of it."""
    while frames and is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    entry = frames
    while entry and everywhere:
        entry.tb_next = _without_ours(entry.tb_next, everywhere=False)
        entry = entry.tb_next
    return frames


def _say(text: str) -> None:
    """The script may have closed either stream, or set it to None."""
    with suppress(ValueError, OSError, AttributeError):
        sys.stdout.flush()
    with suppress(ValueError, OSError, AttributeError):
        sys.stderr.write(text)
