"""Gives each script a process of its own, forked from a server that has already imported torch and the simulator.

The server runs none of the user's code and opens no device. It is sent the folder of a script and the descriptor for
its output. The fork answers with its pid, and when it has ended the server answers with its exit status.
"""

from __future__ import annotations

import gc
import os
import pickle
import pkgutil
import signal
import socket
import struct
import subprocess
import sys
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import FrameType

from harness import standin
from harness.core.finding import Finding
from harness.core.source import user_place
from harness.session import Observers
from harness.session.child import Child, Tail
from harness.session.script import Script, ScriptJournal, ScriptProcess

_NUMBER = struct.Struct("i")
_OUT_OF_TIME = signal.SIGXCPU  # Not SIGTERM, which belongs to the script and its children.
_GRACE = 5.0  # Seconds that a script which is out of time gets, to say where it stands.
# These differ from script to script, and need no new server.
_SET_IN_FORK = ("PYTEST_CURRENT_TEST", "PYTEST_VERSION", "PYTHONPATH")
_END_MARK = "\0the script has ended\0"  # In the output. Libraries may write much more as the process exits.


@dataclass
class ScriptRun:
    status: int | None  # Negative for a signal, and None if the script ran out of time.
    journal: ScriptJournal
    own_output: str  # The end of what it wrote while its main block ran.
    later_output: str


@dataclass
class CheckedFile:
    """What `pto-harness check` found of one file, in a fork that ran pytest."""

    is_named: bool = False  # On the command line.
    sources: Collection[str] = ()  # The project's files on which the result depends.
    has_compiled: bool = False
    findings: list[tuple[str, Finding]] = field(default_factory=list)  # With the id of the test.
    scripts: list[tuple[str, Script, dict[str, str]]] = field(default_factory=list)  # With id and environment.

    @property
    def has_error(self) -> bool:
        return any(finding.severity == "error" for _, finding in self.findings)


class ScriptServer:
    """Runs one script at a time. Close it at the end."""

    def __init__(self, *, runs_pytest: bool = False) -> None:
        self._runs_pytest = runs_pytest
        self._server: Child | None = None
        self._started_with: object = None

    def run(self, script: Script, folder: Path, environment: Mapping[str, str], limit: float) -> ScriptRun:
        """`folder` takes the journal and the script's builds. Whatever the script starts ends with it."""
        script.save(folder)
        return self._run(folder, script.options.folder, environment, limit, None)

    def run_pytest(self, arguments: Sequence[str], folder: Path, here: Path) -> ScriptRun:
        """Run pytest in a fork, in place of a script and with no journal."""
        return self._run(folder, here, os.environ, None, list(arguments))

    def _run(
        self, folder: Path, here: Path, environment: Mapping[str, str], limit: float | None, pytest: list[str] | None
    ) -> ScriptRun:
        output = Tail()
        request = {"PYPTO_PROG_BUILD_DIR": str(folder), **environment}, pytest
        (folder / "fork.pickle").write_bytes(pickle.dumps(request))
        try:
            self._start(here, {name: value for name, value in environment.items() if name not in _SET_IN_FORK})
            with closing(Child(partial(self._fork, folder), output)) as child:
                self._control.send(b"!")  # The fork has waited until its group had a guard.
                if (status := child.wait(limit)) is None:
                    with suppress(ProcessLookupError):
                        os.kill(child.process.pid, _OUT_OF_TIME)
                    child.wait(_GRACE)
        except ConnectionError:  # The server could not start, or was killed.
            return ScriptRun(self.close() or 1, ScriptJournal(), str(self._output), "")
        except BaseException:
            self.close()
            raise
        own, _, later = str(output).partition(_END_MARK)
        return ScriptRun(status, ScriptJournal.read(folder), own, later)

    def close(self) -> int:
        server, self._server = self._server, None
        if server is None:
            return 0
        self._control.close()
        return server.close()

    def _start(self, here: Path, environment: Mapping[str, str]) -> None:
        """Libraries read the environment as they are imported, so another environment needs another server."""
        fits = self._runs_pytest or self._started_with == (here, environment)  # To compile, any environment will do.
        if fits and self._server and self._server.wait(0) is None:
            return
        self.close()
        self._control, theirs = socket.socketpair()
        self._started_with, self._output = (here, dict(environment)), Tail()
        command = [sys.executable, "-u", "-X", "faulthandler", "-m", __name__, str(theirs.fileno())]
        command += ["--pytest"] * self._runs_pytest
        inherited = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), **environment}
        with theirs:
            self._server = Child.of(command, self._output, cwd=here, env=inherited, pass_fds=[theirs.fileno()])

    def _fork(self, folder: Path, output: int) -> _Fork:
        socket.send_fds(self._control, [os.fsencode(folder)], [output])
        return _Fork(self._control)


class _Fork:
    """A script's process, which only the server can wait for."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._status: int | None = None
        self.pid = self._receive(None)

    def _receive(self, timeout: float | None) -> int:
        self._control.settimeout(timeout)
        try:
            answer = self._control.recv(_NUMBER.size)
        except TimeoutError:
            raise subprocess.TimeoutExpired("script", timeout or 0) from None
        if not answer:
            raise ConnectionError("the fork server has ended")
        return int(_NUMBER.unpack(answer)[0])

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            self._status = self._receive(timeout)
        return self._status


def _serve(control: socket.socket) -> Path:
    """Returns only in a fork, with the folder of its script."""
    for module in pkgutil.iter_modules(standin.__path__, f"{standin.__name__}."):
        import_module(module.name)
    if "--pytest" in sys.argv:  # It and its plugins take as long to import as a small check takes to run.
        ours = [*import_module("harness.plugin").MODULES, "harness.plugin.checking", "harness.plugin.watched"]
        for plugin in [*ours, "hypothesis", *(each.module for each in entry_points(group="pytest11"))]:
            with suppress(Exception):  # pytest will say what is wrong with it, unless the project turns it off.
                import_module(plugin)
        sys.dont_write_bytecode = True  # Python would miss a second edit within the same second.
    gc.freeze()  # Else each fork's collections would walk, and so copy, all that torch has made.
    while True:
        folder, descriptors, *_ = socket.recv_fds(control, 4096, 1)
        if not folder:
            os._exit(0)
        if not (pid := os.fork()):
            break
        os.close(descriptors[0])
        control.send(_NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    os.setsid()
    os.dup2(descriptors[0], 1)
    os.dup2(descriptors[0], 2)
    os.close(descriptors[0])
    with control:
        control.send(_NUMBER.pack(os.getpid()))
        if not control.recv(1):
            os._exit(1)
    return Path(os.fsdecode(folder))


def _run_fork(folder: Path) -> int:
    environment, pytest_arguments = pickle.loads((folder / "fork.pickle").read_bytes())
    os.environ.update(environment)
    sys.path[1:1] = [os.path.abspath(each) for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each]
    if pytest_arguments is not None:
        sys.argv = ["pytest"]
        os._exit(import_module("pytest").main(pytest_arguments))  # Python's own way out takes a third of a second.
    return _run_script(folder)


def _run_script(folder: Path) -> int:
    script, output = Script.load(folder), os.dup(1)
    observers = Observers(script.options)
    process = ScriptProcess(script, folder, observers)

    def out_of_time(number: int, frame: FrameType | None) -> None:
        place = user_place(traceback.walk_stack(frame))
        process.write([Finding("timeout.script", "error", "the script was stopped here", *place)], observed=True)
        os._exit(1)

    signal.signal(_OUT_OF_TIME, out_of_time)
    with observers.watching(), process.in_force(), process.as_main():
        status = process.run()
        if process.is_main:
            with suppress(OSError):  # The script may have closed every descriptor.
                os.write(output, _END_MARK.encode())
        process.end(whole_interpreter=True)
    return status


if __name__ == "__main__":
    sys.exit(_run_fork(_serve(socket.socket(fileno=int(sys.argv[1])))))
