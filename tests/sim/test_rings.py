"""A ring finding names the ring, and its advice is the least setting that works."""

import re

import pytest
from simkit import simulate

GRAPH, RINGS = "host_build_graph", "tensormap_and_ringbuffer"
# Each round allocates 2,048 bytes with its first task, and has two tasks.
ROUNDS = """
for i in pl.range(20):
    t, made = pl.submit(self.copy, x)
    y, done = pl.submit(self.copy, t, y, deps=[made, done])
"""
IN_ONE_SCOPE = "with pl.manual_scope():" + ROUNDS.replace("\n", "\n    ")


def rounds(body=ROUNDS, **settings):
    return simulate("x: T, y: pl.Out[T]", f"done = None\n{body}", kernels="", **settings)


@pytest.mark.parametrize(
    ("runtime", "body", "key", "least"),
    [
        (GRAPH, ROUNDS, "ring_task_window", 64),
        (GRAPH, ROUNDS, "ring_heap", 20 * 2048),
        (RINGS, IN_ONE_SCOPE, "ring_task_window", 64),
        (RINGS, IN_ONE_SCOPE, "ring_heap", 20 * 2048),
        (RINGS, ROUNDS, "ring_heap", 2048),
    ],
)
def test_the_advice_is_the_least_that_works(runtime, body, key, least):
    less = least // 2 if key == "ring_task_window" else least - 1
    for setting in (less, 4 if key == "ring_task_window" else 1024):
        ran = rounds(body, runtime=runtime, **{key: setting}).found("ring", runtime)
        assert int(re.search(rf"Set {key} to (\d+)", ran.text)[1]) == least
    rounds(body, runtime=runtime, **{key: least}).clean()


def test_closed_scopes_retire():
    rounds(runtime=RINGS, ring_task_window=4).clean()


@pytest.mark.parametrize(("runtime", "tasks"), [(GRAPH, 8), (RINGS, 7)])
def test_the_last_slot_of_a_window(runtime, tasks):
    def run(count):
        body = f"for i in pl.unroll({count}):\n    y = self.bump(y)  # here"
        return simulate("y: pl.InOut[T]", body, kernels="", runtime=runtime, ring_task_window=8)

    run(tasks).clean()
    run(tasks + 1).found("ring", "to 16", at="here")


def test_each_depth_has_its_own_ring():
    rounds(IN_ONE_SCOPE, runtime=RINGS, ring_task_window=[4, 4, 64, 4]).clean()
    rounds(IN_ONE_SCOPE, runtime=RINGS, ring_task_window=[64, 64, 4, 64]).found("ring", "ring 2 of")


def test_deep_scopes_share_the_last_ring():
    body = """
        for i in pl.range(1):
            for j in pl.range(1):
                {}
                for k in pl.range(10):
                    y = self.bump(y)
        """
    settings = {"kernels": "", "runtime": RINGS, "ring_task_window": 8}
    simulate("y: pl.InOut[T]", body.format("pass"), **settings).clean()
    simulate("y: pl.InOut[T]", body.format("y = self.bump(y)"), **settings).found("ring", "ring 3 of", "11 tasks")


def test_after_a_wrap_the_gap_must_be_larger_than_the_block():
    body = "for i in pl.range(3):\n    t, _ = pl.submit(self.copy, x)\n    u, _ = pl.submit(self.copy, t)"
    simulate("x: T", body, kernels="", runtime=RINGS, ring_heap=4096).found("ring", "4096 are live")
    advised = re.search(r"to (\d+)", simulate("x: T", body, kernels="", runtime=RINGS, ring_heap=4096).text)[1]
    simulate("x: T", body, kernels="", runtime=RINGS, ring_heap=int(advised)).clean()


@pytest.mark.pypto_version("2026-08")
def test_the_variable_counts_unless_the_case_sets_a_size(monkeypatch):
    monkeypatch.setenv("PTO2_RING_TASK_WINDOW", "16")
    rounds(runtime=GRAPH).found("ring", "it is 16")
    rounds(runtime=GRAPH, ring_task_window=64).clean()


def test_the_dependency_pool_depends_on_timing_and_so_only_warns():
    rounds(IN_ONE_SCOPE, runtime=RINGS, ring_dep_pool=38).found("ring", "ring_dep_pool to 39", severity="warning")
    rounds(IN_ONE_SCOPE, runtime=RINGS, ring_dep_pool=39).clean()


@pytest.mark.parametrize(("producers", "fails"), [(128, False), (129, True)])
def test_fan_in_of_a_whole_graph(producers, fails):
    body = f"""
        ids = pl.array.create({producers}, pl.TASK_ID)
        for i in pl.parallel({producers}):
            ids[i] = pl.system.task_dummy(deps=[])
        joined = pl.system.task_dummy(deps=[ids])  # here
        """
    ran = simulate("x: T", body, runtime=GRAPH)
    ran.found("ring", "129 others", at="here") if fails else ran.clean()


@pytest.mark.parametrize(("tasks", "warns"), [(8192, False), (8193, True)])
def test_the_ready_queue_warns(tasks, warns):
    ran = simulate("x: T", f"for i in pl.parallel({tasks}):\n    with AT):\n        pass", runtime=GRAPH)
    ran.found("ring", "ready at once", severity="warning") if warns else ran.clean()


@pytest.mark.parametrize(("deps", "severity"), [("", "error"), ("first", "warning")])
def test_a_queue_of_one_size_is_certain_to_overflow_only_with_tasks_that_wait_for_none(deps, severity):
    body = f"with AT) as first:\n    pass\nfor i in pl.parallel(8193):\n    with AT, deps=[{deps}]):\n        pass"
    simulate("x: T", body, runtime=GRAPH, pypto_version="2026-08").found("ring", "ready at once", severity=severity)
