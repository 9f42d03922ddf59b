"""The nightly's child processes: pytest, and Allure 2's command line, which makes one page of the results."""

from __future__ import annotations

import codecs
import json
import math
import os
import re
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness.core.files import replace_text
from harness.core.finding import printable
from harness.session.child import Child, Tail

_GRACE_AFTER_SIGNAL, _GRACE_WITHOUT_SHELL = 4.0, 0.7  # Seconds for pytest to stop by itself.
_POLL = 0.1


class Cancellation:
    """Lets a nightly that is told to stop write its reports first: a signal only sets a flag.

    GitHub cancels a job with SIGINT, then SIGTERM 7.5 s later, and kills every process 2.5 s after that. It sends the
    first two only to the step's shell, so they reach us only if the step says `exec`. Otherwise all that we see is the
    shell's death at the SIGTERM.
    """

    def __init__(self) -> None:
        self._signalled = False
        self._shell = os.getppid() if os.environ.get("GITHUB_ACTIONS") == "true" else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(*_: object) -> None:
            self._signalled = True

        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @property
    def requested(self) -> bool:
        return self._signalled or self._shell not in (None, os.getppid())

    @property
    def grace(self) -> float:
        return _GRACE_AFTER_SIGNAL if self._signalled else _GRACE_WITHOUT_SHELL

    def wait(self, child: Child, limit: float = math.inf) -> bool:
        """Wait for `child` to end. False if the nightly was cancelled first, or `limit` seconds passed."""
        deadline = time.monotonic() + limit
        while not self.requested and time.monotonic() < deadline:
            if child.wait(_POLL) is not None:
                return True
        return False


_COMPLAINT = re.compile(
    r"ERROR: .*|\S+: error: .*|INTERNALERROR> \S.*|.*\bPerformanceRegression: .*|Different tests were.*"
)
_COLOUR = re.compile(r"(\x1b\[[0-9;]*m)")
_UNFINISHED = re.compile(r"(.*?)(\x1b\[?[0-9;]{0,20}|\r|)", re.DOTALL)  # A chunk may end inside a colour or a CRLF.


@dataclass
class Ending:
    status: int = 0
    interrupted: bool = False
    complaints: list[str] = field(default_factory=list)  # The lines in which pytest said what was wrong.

    def __str__(self) -> str:
        how = f"was killed by signal {-self.status}" if self.status < 0 else f"ended with status {self.status}"
        return ": ".join([f"pytest {how}", *self.complaints[-1:]])


def run_pytest(args: Sequence[str], cancel: Cancellation) -> Ending:
    ending = Ending()
    asked = "--color=yes" in args or os.environ.get("FORCE_COLOR") or os.environ.get("PY_COLORS") == "1"
    colour = bool(sys.stdout.isatty() or asked)
    command = [sys.executable, "-u", "-m", "pytest", *["--color=yes"] * colour, *args]
    with closing(Child.of(command, _Relay(ending.complaints, colour), stdin=None)) as child:
        if not cancel.wait(child):
            ending.interrupted = True
            child.signal_group(signal.SIGINT)
            child.wait(cancel.grace)
        ending.status = child.close()
    return ending


class _Relay:
    """Passes output on as it comes, since pytest's dots are the nightly's progress. Of escapes, only colours pass."""

    def __init__(self, complaints: list[str], colour: bool) -> None:
        self._complaints, self._colour = complaints, colour
        self._decode = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode
        self._held = self._line = ""

    def __call__(self, chunk: bytes) -> None:
        text, self._held = _UNFINISHED.fullmatch(self._held + self._decode(chunk)).groups()  # type: ignore[union-attr]
        pieces = _COLOUR.split(text) if self._colour else [text]
        with suppress(OSError):  # Nobody is reading, which is no reason to stall the run.
            shown = "".join(piece if index % 2 else printable(piece) for index, piece in enumerate(pieces))
            sys.stdout.buffer.write(shown.encode())
            sys.stdout.buffer.flush()
        *lines, self._line = (self._line + _COLOUR.sub("", text)).split("\n")
        self._complaints += filter(_COMPLAINT.fullmatch, map(str.strip, lines))


HOW_TO_GET = "Install Allure 2, which needs Java: `npm install --global allure-commandline`."
TIME_LIMIT = 1800

# Everything that the page needs is inside it. The browser enforces that, for users' HTML attachments too.
POLICY = "default-src data: blob: 'unsafe-inline' 'unsafe-eval'; form-action 'none'"


class PageError(Exception):
    """There is no page, and the message says what to do."""


def find_allure() -> str | None:
    """`make allure` puts the command beside the interpreter, whose environment need not be activated."""
    return shutil.which("allure", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def make_page(
    results: Path,
    page: Path,
    title: str,
    build: Mapping[str, object],
    history: Mapping[str, str],
    cancel: Cancellation,
) -> dict[str, str]:
    """Write `page`. `history` is what the last call returned, and `build` names this run in the trend."""
    allure = find_allure()
    if allure is None:
        raise PageError(f"The `allure` command was not found. {HOW_TO_GET}")
    (results / "history").mkdir(parents=True, exist_ok=True)
    for name, text in history.items():
        (results / "history" / Path(name).name).write_text(text, encoding="utf-8")
    (results / "executor.json").write_text(json.dumps({"name": "pto-harness nightly", "reportName": title, **build}))
    with tempfile.TemporaryDirectory() as folder:
        command = [allure, "generate", str(results.resolve()), "--single-file", "--clean", "--output", folder]
        try:
            _run_allure(command, cancel)
            before, head, after = Path(folder, "index.html").read_text(encoding="utf-8").partition("<head>")
        except OSError as error:
            raise PageError(f"{allure} made no page: {error}. {HOW_TO_GET}") from None
        replace_text(page, f'{before}{head}<meta http-equiv="Content-Security-Policy" content="{POLICY}">{after}')
        return {file.name: file.read_text(encoding="utf-8") for file in Path(folder, "history").glob("*.json")}


def _run_allure(command: list[str], cancel: Cancellation) -> None:
    log = Tail()
    with closing(Child.of(command, log, env={**os.environ, "ALLURE_NO_ANALYTICS": "true"})) as child:
        if not cancel.wait(child, TIME_LIMIT):
            raise PageError("The run was cancelled." if cancel.requested else f"Allure took over {TIME_LIMIT} s.")
        if child.close():
            raise PageError(f"{command[0]} failed: {str(log).strip()[-500:]} {HOW_TO_GET}")
