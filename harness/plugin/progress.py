"""Says now and then what a long case is doing."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import suppress
from functools import partial

import pytest

from harness.engines.progress import Ticker, whereabouts

STDERR = 2
PROGRESS = pytest.StashKey["Progress"]()


def pytest_configure(config: pytest.Config) -> None:
    progress = config.stash[PROGRESS] = Progress()
    config.pluginmanager.register(progress, "pto-harness-progress")
    config.add_cleanup(progress.close)


class Progress:
    """Runs where the test runs. xdist and ssh pass a worker's stderr through, so that the lines reach the user."""

    def __init__(self) -> None:
        self.stderr = os.dup(STDERR)  # Now, before pytest captures it.
        self.phase = ""
        self.ticker = Ticker()

    def pytest_harness_phase(self, item: pytest.Item, phase: str) -> None:
        self.phase = phase
        self.ticker.start(partial(self._say, item.nodeid))

    @pytest.hookimpl(wrapper=True)
    def pytest_harness_case(self) -> Generator[None, None, None]:
        try:
            return (yield)  # A benchmark may take as long as the case did.
        finally:
            self.pytest_runtest_logfinish()

    def pytest_runtest_logfinish(self) -> None:
        self.ticker.stop()

    pytest_enter_pdb = pytest_runtest_logfinish  # A line of progress would run into the prompt.

    def _say(self, nodeid: str, seconds: float) -> None:
        doing = ", ".join(filter(None, [self.phase, f"{seconds:.0f} s into the case", whereabouts()]))
        with suppress(OSError):
            os.write(self.stderr, f"\npto-harness: {nodeid}: {doing}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        self.ticker.close()
        os.close(self.stderr)
