"""Runs a script, pytest or Allure as a child: in a process group of its own, which never outlives this process."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

# Waits for its input to close, which happens however this process ends, and then kills a process group.
_GUARD = "import os, signal, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), signal.SIGKILL)"
_CHUNK = 1 << 20  # No pipe holds more.


class Waitable(Protocol):
    """As much of `subprocess.Popen` as a `Child` needs. The process leads its own group."""

    pid: int

    def wait(self, timeout: float | None = None) -> int: ...


class Child:
    """A running process whose stdout and stderr go to `on_output`. Closing it kills its whole group."""

    def __init__(self, start: Callable[[int], Waitable], on_output: Callable[[bytes], object]) -> None:
        """`start` is given the descriptor for the process's output."""
        reading, writing = os.pipe()
        try:
            self.process = start(writing)
        except BaseException:
            os.close(reading)
            raise
        finally:
            os.close(writing)
        guard = [sys.executable, "-I", "-S", "-c", _GUARD, str(self.process.pid)]
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True, **quiet)
        self._closed = threading.Event()
        self._relay = threading.Thread(target=self._pass_on, args=(reading, on_output), daemon=True)
        self._relay.start()

    @classmethod
    def of(cls, command: Sequence[str], on_output: Callable[[bytes], object], **popen: Any) -> Child:
        """Runs `command`. Other keywords, such as `cwd` and `env`, go to `subprocess.Popen`."""

        def start(output: int) -> Waitable:
            keywords = {"stdin": subprocess.DEVNULL, **popen}
            return subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **keywords)

        return cls(start, on_output)

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit status, which is negative for a signal. None if the process is still running."""
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(timeout)
        return None

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
            os.killpg(self.process.pid, number)

    def close(self) -> int:
        """Kill what is left of the group, pass on the last output, and give the process's exit status."""
        if not self._closed.is_set():
            self.signal_group(signal.SIGKILL)
            self._guard.kill()
            self._guard.communicate()
        status = self.process.wait()
        self._closed.set()
        self._relay.join()
        return status

    def _pass_on(self, pipe: int, on_output: Callable[[bytes], object]) -> None:
        """A process that has left the group may hold the pipe open for ever, so this also ends with `close`."""
        is_last = False
        with open(pipe, "rb", buffering=0) as file:
            readable = select.poll()
            readable.register(file, select.POLLIN)
            while not is_last:
                is_last = self._closed.is_set()
                if readable.poll(0 if is_last else 100):
                    if not (chunk := file.read(_CHUNK)):
                        return
                    on_output(chunk)


class Tail:
    """The end of a child's output, as its `on_output`."""

    def __init__(self, size: int = 1 << 20) -> None:
        self._size, self._kept = size, bytearray()

    def __call__(self, chunk: bytes) -> None:
        self._kept += chunk
        del self._kept[: -self._size]

    def __str__(self) -> str:
        return self._kept.decode(errors="replace")
