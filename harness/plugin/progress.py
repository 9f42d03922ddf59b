"""Says now and then what a long case is doing."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Generator
from contextlib import suppress

import pytest

FIRST_AFTER = 10.0  # Seconds. The gaps then double, up to the longest.
LONGEST_GAP = 60.0
STDERR = 2


def pytest_configure(config: pytest.Config) -> None:
    progress = Progress()
    config.pluginmanager.register(progress, "pto-harness-progress")
    config.add_cleanup(progress.close)


class Progress:
    """Runs where the test runs. xdist and ssh pass a worker's stderr through, so that the lines reach the user."""

    def __init__(self) -> None:
        self.stderr = os.dup(STDERR)  # Now, before pytest captures it.
        self.phase = ""
        self.over: threading.Event | None = None

    def pytest_harness_phase(self, item: pytest.Item, phase: str) -> None:
        self.phase = phase
        if self.over is None:
            self.over = threading.Event()
            threading.Thread(target=self._watch, args=(item.nodeid, self.over), daemon=True).start()

    @pytest.hookimpl(wrapper=True)
    def pytest_harness_case(self) -> Generator[None, None, None]:
        try:
            return (yield)  # A benchmark may take as long as the case did.
        finally:
            self.pytest_runtest_logfinish()

    def pytest_runtest_logfinish(self) -> None:
        if self.over:
            self.over.set()
        self.over = None

    def _watch(self, nodeid: str, over: threading.Event) -> None:
        started, gap = time.monotonic(), FIRST_AFTER
        while not over.wait(gap):
            line = f"\npto-harness: {nodeid}: {self.phase}, {time.monotonic() - started:.0f} s into the case\n"
            with suppress(OSError):
                os.write(self.stderr, line.encode(errors="backslashreplace"))
            gap = min(2 * gap, LONGEST_GAP)

    def close(self) -> None:
        self.pytest_runtest_logfinish()
        os.close(self.stderr)
