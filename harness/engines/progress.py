"""Shows the progress of a long run, from another thread. The run itself pays nothing for this."""

import sys
import threading
import time
import traceback
from collections.abc import Callable

FIRST_AFTER = 10.0  # Seconds. The gaps then double, up to the longest.
LONGEST_GAP = 60.0


class Ticker:
    """Between `start` and `stop`, calls a function now and then with the seconds so far.

    One thread serves until `close`, since starting one for each case would take a thirtieth of a small case's time.
    """

    def __init__(self) -> None:
        self._job: tuple[Callable[[float], None], float] | None = None  # What to call, and when it was started.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self, say: Callable[[float], None]) -> None:
        """Does nothing if it has been started already."""
        self._job = self._job or (say, time.monotonic())
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        self._job = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        job, gap, due = None, 0.0, 0.0
        while not self._closed.wait(FIRST_AFTER / 20):
            if job is not self._job:
                job, gap, due = self._job, FIRST_AFTER, FIRST_AFTER
            if job and (seconds := time.monotonic() - job[1]) >= due:
                job[0](seconds)
                gap = min(2 * gap, LONGEST_GAP)
                due = seconds + gap


def whereabouts() -> str | None:
    """The line that some thread is simulating, and the loops around it. None if no thread is."""
    positions = getattr(sys.modules.get("harness.sim.lower"), "positions", None)  # Nothing runs before it is imported.
    if positions is None:
        return None
    for frame in sys._current_frames().values():
        if any(each.f_globals.get("__name__") == "bdb" for each, _ in traceback.walk_stack(frame)):
            continue  # It has stopped at a breakpoint.
        # Between two lines, a frame that is running has no number.
        if stack := positions((each, line) for each, line in traceback.walk_stack(frame) if line):
            loops = [f"{name}={value}" for each in reversed(stack) for name, value in each.loops.items()]
            return f"simulating {stack[0].stmt.loc}" + (f" ({', '.join(loops)})" if loops else "")
    return None
