"""Makes a verdict that needs more memory than there is end in a `MemoryError`, where the system would kill the process.

No estimate could cover every replay, probe and temporary. So while a large case is judged, the process has a limit.
"""

from __future__ import annotations

import resource
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from harness.core.host import usable_memory

FEWEST_BYTES = 1 << 20  # Of a case's tensors.
_SHARE = 0.9  # Of the free memory. The rest is for page tables and for other processes.


def _bytes_in(file: str, *fields: str) -> int:
    lines = (line.split() for line in Path(file).read_bytes().splitlines())
    return sum(int(words[1]) << 10 for words in lines if words[0].decode().removesuffix(":") in fields)


def free_memory() -> int:
    """What this process can take beside what it has."""
    own_share = usable_memory() - _bytes_in("/proc/self/status", "RssAnon", "RssShmem")
    return min(own_share, _bytes_in("/proc/meminfo", "MemAvailable", "SwapFree"))


@contextmanager
def memory_errors() -> Iterator[None]:
    """torch has no exception of its own for an allocation that fails on the CPU."""
    try:
        yield
    except RuntimeError as error:
        if "can't allocate memory" in str(error) or "std::bad_alloc" in str(error):
            raise MemoryError(str(error)) from None
        raise


@contextmanager
def within_free_memory(tensors: Iterable[Tensor]) -> Iterator[None]:
    """For work on a case with these tensors. The limit holds for the whole process, so only one thread sets it."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    is_large = sum(x.nbytes for x in tensors) >= FEWEST_BYTES
    is_limited = is_large and sys.platform == "linux" and threading.current_thread() is threading.main_thread()
    if is_limited:
        limit = _bytes_in("/proc/self/status", "VmData") + max(int(_SHARE * free_memory()), 0)
        resource.setrlimit(resource.RLIMIT_DATA, (min(x for x in (limit, *before) if x >= 0), before[1]))
    try:
        with memory_errors():
            yield
    finally:
        if is_limited:
            resource.setrlimit(resource.RLIMIT_DATA, before)
