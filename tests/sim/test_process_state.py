"""A run changes a few settings of its process, and must put them back."""

import gc

import pytest
from simkit import simulate
from threadpoolctl import threadpool_info, threadpool_limits

from harness.sim.listeners import Listener, listening


def state():
    return gc.isenabled(), min(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")


@pytest.mark.parametrize("row", [0, 60])
def test_a_run_has_one_thread_and_no_collector_until_it_ends(row):
    seen = []

    class Watcher(Listener):
        def submitted(self, task):
            seen.append(state())

    body = "with AT):\n    row = pl.read(n, [0])\n    t = x[row : row + 16, :]"
    body += "\n    y[:, 0:16] = pl.matmul(t, t, b_trans=True)\n    y[:, 16:32] = pl.matmul(t, t, b_trans=True)"
    with threadpool_limits(2, "blas"), listening(Watcher()):
        before = state()
        ran = simulate("x: BIG, n: N, y: pl.Out[T]", body, given={"n": row})
        assert state() == before
    assert seen == [(False, 1)]
    ran.found("out-of-bounds") if row else ran.clean()
