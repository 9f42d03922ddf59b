"""Shares the cores between xdist workers. Left alone, torch and BLAS in each would take them all."""

import os
import sys

import pytest

from harness.plugin.session import settings


def pytest_collection_finish(session: pytest.Session) -> None:
    workers = getattr(session.config, "workerinput", {}).get("workercount", 1)
    if workers < 2 or not settings(session.config).active or "OMP_NUM_THREADS" in os.environ:
        return
    from threadpoolctl import threadpool_limits

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = max(1, cores // workers)
    os.environ["OMP_NUM_THREADS"] = str(share)  # For libraries and device workers that are yet to start.
    threadpool_limits(share)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(share)
