"""The limit on the time of one compile."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness.core.ambient import Ambient
from harness.core.finding import CaseError
from harness.core.garbage import uncollected
from harness.ir.nodes import Loc

_LIMIT = Ambient((math.inf, math.inf))  # When it ends, and how long it was.


@contextmanager
def compiling_for(seconds: float) -> Iterator[None]:
    with _LIMIT.using((time.monotonic() + seconds, seconds)), uncollected():
        yield


def check_deadline(loc: Loc) -> None:
    end, seconds = _LIMIT.get()
    if time.monotonic() > end:
        message = f"the program was still being compiled here after {seconds:g} s (see --case-timeout)"
        raise CaseError([loc.finding("timeout", message)])
