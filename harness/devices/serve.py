"""The worker's side: take a job, run it, answer, and wait for the next."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from harness.core.finding import CaseError
from harness.devices import wire
from harness.devices.discovery import Device
from harness.devices.stacks import Frame

if TYPE_CHECKING:
    from harness.devices.pickling import OpSources, Places

Clock = Literal["keep", "restart", "off"]  # What a phase does to the case's time limit.

DUMP_SIGNAL = signal.SIGUSR1

_channel: socket.socket | None = None  # Set in a worker only.


@dataclass(frozen=True)
class Request:
    """What a job needs to run as it would have in the process that sent it. The job travels in a parcel of its own."""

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


@dataclass(frozen=True)
class Raised:
    classes: tuple[str, ...]  # The names of the exception's class and of its bases.
    text: str
    frames: list[Frame]
    spoiled: bool


def phase(name: str, *, clock: Clock = "keep") -> None:
    """In a job: say what it is about to do, for the report of a crash or a hang. Outside a worker this does nothing."""
    if _channel is not None:
        wire.send(_channel, Phase(name, clock))


def serve(channel: int, stdout: int, stderr: int, dump: int) -> None:
    from harness.devices.pickling import PlaceFinder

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
    with wire.Parcel(open(job, "rb")) as parcel:
        try:
            _adopt(request)
            result = _run(parcel, request, places)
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


def _run(parcel: wire.Parcel, request: Request, places: Places) -> Any:
    while True:
        try:
            job = parcel.open(places)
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
    frames = [Frame(f.filename, f.lineno or 0, f.name) for f in traceback.extract_tb(error.__traceback__)]
    return Raised(tuple(kind.__name__ for kind in type(error).__mro__), text, frames, spoiled)


def _words(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
