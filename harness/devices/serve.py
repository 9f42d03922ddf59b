"""The two processes behind a `DeviceWorker`: the worker, which runs jobs, and the fork server, which starts workers.

The fork server imports torch once and forks each worker, so replacing one takes milliseconds. It runs none of the
user's code and never opens a device, so it is always free to notice that pytest has gone, and to kill a worker that is
stuck in C code.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from harness.core.finding import CaseError
from harness.devices import wire
from harness.devices.discovery import Device
from harness.devices.faults import Raised, StackFrame
from harness.devices.wire import OpSources, PlaceFinder, Places

Clock = Literal["keep", "restart", "off"]  # What a phase does to the case's time limit.

DUMP_SIGNAL = signal.SIGUSR1

_channel: socket.socket | None = None  # Set in a worker only.


@dataclass(frozen=True)
class Request:
    """What a job needs to run as it would have in the process that sent it. The job travels in a message of its own."""

    device: Device
    check: Callable[[Device], None] | None  # Run after an exception. If it raises too, the device context is spoiled.
    path: list[str]
    cwd: str
    environ: dict[str, str]
    threads: int | None
    standin: bool  # Whether `import pypto` gives our stand-in.
    op_sources: OpSources
    places: Places


@dataclass(frozen=True)
class Phase:
    name: str
    clock: Clock


@dataclass(frozen=True)
class Returned:
    value: object


def phase(name: str, *, clock: Clock = "keep") -> None:
    """In a job: say what it is about to do, for the report of a crash or a hang. Outside a worker this does nothing."""
    if _channel is not None:
        wire.send(_channel, Phase(name, clock))


def serve(channel: int, stdout: int, stderr: int, dump: int) -> None:
    global _channel
    _channel = socket.socket(fileno=channel)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    faulthandler.enable(dump)
    faulthandler.register(DUMP_SIGNAL, dump)
    finder = PlaceFinder()
    sys.meta_path.append(finder)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _answer(_channel, finder.places)


def _answer(channel: socket.socket, places: Places) -> None:
    # With the job comes the lease's descriptor: if pytest is killed, the lock lasts until this process is dead.
    request, (job, *locks) = wire.receive(channel)
    phase("load")
    places.update(request.places)
    worker = os.getpid()
    with wire.Message(open(job, "rb")) as message:
        try:
            _adopt(request)
            result = _run(message, request, places)
            if os.getpid() != worker:  # The job forked, and the child has come back here.
                os._exit(0)
            wire.send(channel, Returned(result))
        except BaseException as error:
            if os.getpid() != worker:
                os._exit(1)
            wire.send(channel, error if type(error) is CaseError else _describe(error, request))
    for lock in locks:
        os.close(lock)


def _adopt(request: Request) -> None:
    import torch

    sys.path[:] = request.path
    importlib.invalidate_caches()
    os.chdir(request.cwd)
    for name in os.environ.keys() - request.environ.keys():
        del os.environ[name]
    os.environ.update(request.environ)
    if request.threads and request.threads != torch.get_num_threads():
        torch.set_num_threads(request.threads)
    if request.standin:
        importlib.import_module("harness.standin").install()


def _run(message: wire.Message, request: Request, places: Places) -> Any:
    while True:
        try:
            job = message.open(places)
            phase("run", clock="restart")
            return job(request.device)
        except AttributeError as error:
            if "_OpNamespace" not in str(error):  # torch's word for an op that nothing has registered here.
                raise
            phase("load", clock="off")
            if not request.op_sources.load():
                raise


def _describe(error: BaseException, request: Request) -> Raised:
    spoiled = False
    try:
        if request.check:
            request.check(request.device)
    except Exception:
        spoiled = True
    text = _words(error)
    if error.__cause__ is not None:
        text += f"\ncaused by {_words(error.__cause__)}"
    frames = [StackFrame(f.filename, f.lineno or 0, f.name) for f in traceback.extract_tb(error.__traceback__)]
    return Raised(tuple(kind.__name__ for kind in type(error).__mro__), text, frames, spoiled)


def _words(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def fork_workers(descriptor: int) -> None:
    """Answer each set of descriptors from pytest with a new worker's pid, and later with its exit status."""
    control, owner = socket.socket(fileno=descriptor), os.getppid()
    control.set_inheritable(False)
    for module in ("torch", "numpy"):
        importlib.import_module(module)
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RD))  # As if pytest had gone.
    worker = None
    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == owner:  # A fork of pytest can keep the socket open after pytest itself has died.
            ready = select.select([control, woken], [], [], 1.0)[0]
            if woken in ready:
                woken.recv(4096)
            if worker is not None and (ended := os.waitpid(worker, os.WNOHANG))[0]:
                kill_group(worker)  # Whatever the worker started.
                worker = None
                wire.send(control, os.waitstatus_to_exitcode(ended[1]))
            if control in ready:
                _, descriptors = wire.receive(control)
                worker = os.fork()
                if not worker:
                    _become_worker(descriptors, [control, woken, wake])
                os.setpgid(worker, worker)
                for received in descriptors:
                    os.close(received)
                wire.send(control, worker)
    if worker is not None:
        kill_group(worker)
        os.waitpid(worker, 0)
    os._exit(0)


def _become_worker(descriptors: list[int], servers_own: list[socket.socket]) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for end in servers_own:
        end.close()
    serve(*descriptors)
    sys.exit()


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
        os.killpg(leader, signal.SIGKILL)
