"""Cases that need more than a worker's share of the machine's memory take turns, so that `-n` cannot exhaust it."""

import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import pytest

from harness.core.specs import TensorSpec

# The tensors, the golden's copies of them, and those again in a dtype twice as wide.
_FOOTPRINT = 4


def turn(config: pytest.Config, tensors: Sequence[TensorSpec]) -> AbstractContextManager[object]:
    worker = getattr(config, "workerinput", None)
    needed = _FOOTPRINT * sum(math.prod(spec.shape) * spec.dtype.get_bit() // 8 for spec in tensors)
    # Half of the share, so that one large case still has room beside the smaller ones of all the other workers.
    if worker is None or needed <= _machine_memory() // (2 * worker["workercount"]):
        return nullcontext()
    from filelock import FileLock

    return FileLock(Path(tempfile.gettempdir(), f"pto-harness-memory-{os.getuid()}.lock"))


def _machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
