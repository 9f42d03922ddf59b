"""pytest's side of the worker process: start it, give it a job, and turn its death or its silence into a finding."""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.core.config import PRESENT_TEST
from harness.core.finding import CaseError, Finding
from harness.devices import faults, wire
from harness.devices.discovery import Device
from harness.devices.faults import Raised
from harness.devices.serve import DUMP_SIGNAL, Phase, Request, Returned, kill_group

LOAD_TIMEOUT = 300.0  # For starting a process and for a job's imports. Neither counts against the case's own limit.
_EXIT_TIMEOUT = 10.0
_TICK = 0.25
_KEPT_OUTPUT = 1 << 20
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from harness.devices.serve import fork_workers; fork_workers(int(sys.argv[2]))"
)


class _Log:
    """A nameless file that another process appends to."""

    def __init__(self) -> None:
        self.file = wire.nameless_file()
        fcntl.fcntl(self.file, fcntl.F_SETFL, os.O_APPEND)

    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def drain(self) -> str:
        """What was written since the last call, or the end of it."""
        data = os.pread(self.file.fileno(), _KEPT_OUTPUT, max(0, self.size() - _KEPT_OUTPUT))
        os.ftruncate(self.file.fileno(), 0)
        return data.decode(errors="replace")

    def trim(self) -> None:
        """The file is in memory, and an endless loop that prints would fill it."""
        if self.size() > _KEPT_OUTPUT:
            os.write(self.file.fileno(), self.drain().encode())


def _readable(sockets: Sequence[socket.socket], timeout: float) -> list[socket.socket]:
    poll = select.poll()  # select.select fails in a process with over a thousand open files.
    for each in sockets:
        poll.register(each, select.POLLIN)
    ready = dict(poll.poll(max(timeout, 0) * 1000))
    return [each for each in sockets if each.fileno() in ready]


class _ForkServer:
    def __init__(self) -> None:
        self.stdout, self.stderr, self.dump = _Log(), _Log(), _Log()
        self.control, theirs = socket.socketpair()
        path = [*map(str, sys.path), str(Path(__file__).parents[2])]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, json.dumps(path), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self.stdout.file,
                stderr=self.stderr.file,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # It must outlive a signal to pytest's group, to clean up after it.
            )

    def answer(self, timeout: float) -> int | None:
        """A new worker's pid or a dead one's status. None if the fork server is dead or silent."""
        with contextlib.suppress(EOFError):
            if _readable([self.control], timeout):
                return int(wire.receive(self.control)[0])
        return None

    def close(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()
        for log in (self.stdout, self.stderr, self.dump):
            log.file.close()


class DeviceWorker:
    """One process at a time, started when it is needed and replaced after a fault."""

    def __init__(self) -> None:
        self._server: _ForkServer | None = None
        self._channel: socket.socket | None = None
        self._pid = 0
        self.device: Device | None = None  # The device that the present process has opened.
        self._key: object = None

    def prepare(self) -> _ForkServer:
        """Begin the slow part of a start, without waiting for it."""
        if self._server is not None and self._server.process.poll() is not None:
            self.close()
        if self._server is None:
            self._server = _ForkServer()
        return self._server

    def start(self) -> tuple[_ForkServer, socket.socket]:
        server = self.prepare()
        if self._channel is not None:
            return server, self._channel
        channel, theirs = socket.socketpair()
        try:
            with theirs, contextlib.suppress(ConnectionError):
                logs = [log.file.fileno() for log in (server.stdout, server.stderr, server.dump)]
                wire.send(server.control, None, [theirs.fileno(), *logs])
            pid = server.answer(LOAD_TIMEOUT)
            if pid is None:
                message = f"the worker process did not start\n{server.stderr.drain()[-2000:]}".strip()
                raise CaseError([Finding("crash.worker-start", "error", message)])
        except BaseException:
            channel.close()
            self.close()
            raise
        self._channel, self._pid = channel, pid
        return server, channel

    def stop(self, *, gently: bool = False) -> int | None:
        """End the present process and all that it started, and give its status. The next job gets a new one."""
        if self._server is None or self._channel is None:
            return None
        server, channel, device = self._server, self._channel, self.device
        self._channel = self.device = self._key = status = None
        channel.close()
        try:  # A process that has opened a device gets time to run the vendor's exit handlers.
            status = server.answer(_EXIT_TIMEOUT if gently and device else 0)
        finally:
            if status is None:
                kill_group(self._pid)
                status = server.answer(_EXIT_TIMEOUT)
            if status is None:  # The fork server is dead, or the worker is stuck in a driver: leave both behind.
                server.process.kill()
                server.process.wait()
        return status

    def close(self) -> None:
        self.stop(gently=True)
        if self._server is not None:
            self._server.close()
            self._server = None

    def bind(self, device: Device | None, key: object) -> None:
        """A process serves one device and one key in its life. None fits any."""
        if any(None not in pair and pair[0] != pair[1] for pair in ((self.device, device), (self._key, key))):
            self.stop(gently=True)
        self.device, self._key = device or self.device, self._key if key is None else key

    def run(
        self,
        job: wire.Message,
        device: Device,
        timeout: float | None,
        check: Callable[[Device], None] | None,
        locks: Sequence[int],
    ) -> Any:
        """The job's result. Raises CaseError."""
        request = _request(device, check)
        state, binding = faults.JobState(device), (self.device, self._key)
        for last_try in (False, True):
            server, channel = self.start()
            self.device, self._key = binding
            try:
                with contextlib.suppress(ConnectionError):
                    wire.send(channel, request, [job.file.fileno(), *locks])
                reply = self._await(server, channel, state, timeout)
            except BaseException:  # Ctrl-C, above all.
                self.stop()
                raise
            if reply is not None or state.phase != "start" or last_try:
                break
            self.stop()  # It had died while idle, which is not this job's doing.

        if isinstance(reply, float):
            self._ask_for_stack(server)
        status = self.stop() if reply is None or isinstance(reply, float) else None
        state.stderr, dump = server.stderr.drain(), server.dump.drain()
        sys.stdout.write(server.stdout.drain())
        sys.stderr.write(state.stderr)
        if isinstance(reply, Returned):
            return reply.value
        if reply is None:
            raise CaseError([state.died(status, dump)])
        if isinstance(reply, float):
            raise CaseError([state.hung(reply, dump)])
        error = CaseError([state.raised(reply)]) if isinstance(reply, Raised) else reply
        if any(finding.kind in ("crash", "device") for finding in error.findings):
            self.stop()
        if isinstance(reply, Raised) and faults.not_built(reply) and (tell := PRESENT_TEST.get().on_not_built):
            tell(f"its binary was not built for {device}")
        raise error

    @staticmethod
    def _await(
        server: _ForkServer, channel: socket.socket, state: faults.JobState, timeout: float | None
    ) -> Returned | Raised | CaseError | float | None:
        """The worker's reply; or the limit that it ran past; or None if it died."""
        limit, since = LOAD_TIMEOUT, time.monotonic()
        while True:
            left = since + limit - time.monotonic()
            ready = _readable([channel, server.control], min(left, _TICK))
            if not ready and left <= _TICK:
                return float(limit)
            if not ready:
                PRESENT_TEST.get().while_waiting()
                server.stdout.trim()
                server.stderr.trim()
                continue
            if channel not in ready:
                return None
            try:
                message: Phase | Returned | Raised | CaseError = wire.receive(channel)[0]
            except EOFError:
                _readable([server.control], 1.0)  # Let it finish dying, so that the status is its own.
                return None
            if not isinstance(message, Phase):
                return message
            state.phase = message.name
            if message.clock != "keep":
                limit, since = LOAD_TIMEOUT if message.clock == "off" else timeout or math.inf, time.monotonic()

    def _ask_for_stack(self, server: _ForkServer) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, DUMP_SIGNAL)
        size = 0
        for _ in range(40):
            time.sleep(0.05)
            if 0 < size == server.dump.size():
                return
            size = server.dump.size()


def _request(device: Device, check: Callable[[Device], None] | None) -> Request:
    sources, torch = wire.OpSources.here(), sys.modules.get("torch")
    threads = torch.get_num_threads() if torch else None
    places = wire.locate(sources.modules)
    standin = any(type(finder).__module__.startswith("harness.standin") for finder in sys.meta_path)
    path = list(map(str, sys.path))
    return Request(device, check, path, os.getcwd(), dict(os.environ), threads, standin, sources, places)
