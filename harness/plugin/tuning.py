"""Readies a process for its tests, once collection shows that they are ours."""

import gc
import os
import sys

import pytest

from harness.plugin.session import settings


def pytest_collection_finish(session: pytest.Session) -> None:
    if not settings(session.config).active:
        return
    # What torch made at import lives to the end. Each full collection, and pytest's own at exit, would walk all of it.
    gc.freeze()
    workers = getattr(session.config, "workerinput", {}).get("workercount", 1)
    if workers > 1 and "OMP_NUM_THREADS" not in os.environ:
        _share_cores(workers)


def _share_cores(workers: int) -> None:
    """Left alone, torch and BLAS in each xdist worker would take every core."""
    from threadpoolctl import threadpool_limits

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = max(1, cores // workers)
    os.environ["OMP_NUM_THREADS"] = str(share)  # For libraries and device workers that are yet to start.
    threadpool_limits(share)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(share)
