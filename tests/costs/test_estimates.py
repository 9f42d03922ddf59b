"""Changes whose direction on a card is not in doubt, and the hints, the gate and the sweep that follow from them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import RunConfig, cli, standin
from harness.costs import timing
from harness.costs.counts import ERROR
from harness.costs.meter import BANDWIDTH, RUNTIME, Meter
from harness.costs.workload import KernelLoop, Launched, Node, Tally, Workload, WorkStep
from harness.ir.arch import ARCHITECTURES
from harness.sim.listeners import listening

standin.install()

import pypto.language as pl  # noqa: E402

SPEEDS = ARCHITECTURES["a2a3"].speeds
KERNEL = """
import pypto.language as pl
import torch
from harness import DataType, PTOTestCase, TensorSpec

BLOCKS, STAGES = {blocks}, {stages}
WIDTH = {width}
STRIDE = BLOCKS * 16

@pl.jit
def exponential(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    for b in pl.spmd(BLOCKS):
        for r in pl.range(b * 16, 192, STRIDE):
            for c in pl.pipeline(0, 2048, WIDTH, stage=STAGES):
                y[r : r + 16, c : c + WIDTH] = pl.exp(x[r : r + 16, c : c + WIDTH])
    return y

class TestIt(PTOTestCase):
    CASES = [dict(name="one", params=dict(gain=1.0))]

    def define_tensors(self):
        x = TensorSpec("x", [192, 2048], DataType.FP32, init_value=torch.randn)
        return [x, TensorSpec("y", [192, 2048], DataType.FP32, is_output=True)]

    def get_program(self):
        return exponential

    def compute_expected(self, tensors, params=None):
        tensors["y"][:] = tensors["x"].exp() * params["gain"]
"""
GOOD = {"blocks": 12, "stages": 2, "width": 256}


@pytest.fixture
def gate(project):
    def gate(**changed):
        project.write(test_it=KERNEL.format(**GOOD | changed))
        return project.run("--cost-baseline=costs.json", "--fail-on-cost-rise", "--kernel-cost")

    return gate


def test_the_gate_follows_the_estimate_and_each_slip_gets_its_hint(gate):
    serial = gate(stages=1)
    assert "hint: test_it.py:14: this loop waits for its loads" in serial.out and "stage=2" in serial.out
    assert gate().ret == 0, "double buffering takes more memory, and less time"
    one_core, short_loads = gate(blocks=1), gate(width=8)
    assert "hint: test_it.py:12: this kernel runs on 1 of 48 vector cores" in one_core.out
    assert re.search("hint: test_it.py:15: this (load|store) moves runs of about 32 bytes", short_loads.out)
    for slower in (one_core, short_loads, gate(stages=1)):
        assert slower.ret == 1 and "1 passed" in slower.out and "estimated time from" in slower.out
    assert re.search(r"TestIt::one\n  estimated [\d.,]+ µs on one a2a3 card .*\n  floor from peak rates", one_core.out)


def test_the_manual_and_the_output_quote_the_same_error():
    manual = (Path(__file__).parents[2] / "docs" / "costs.md").read_text()
    factor, times, near = re.search(r"factor of ([\d.]+) at the median. Of (\d+)\s+times, (\d+) are", manual).groups()
    assert f"factor of {factor} at the median" in ERROR and f"{near} of {times}" in ERROR


def cost_of(kernel, *arguments):
    with listening(meter := Meter()):
        kernel(*arguments)
    cost = meter.take()
    assert 0 < cost.floor_us < cost.estimated_us
    assert sum(each.path_time.total() for each in cost.kernels) == pytest.approx(cost.estimated_us)
    return cost


@pl.jit
def scale_rows(x: pl.Tensor, weights: pl.Tensor, y: pl.Out[pl.Tensor]):
    for block in pl.spmd(48):
        for row in pl.range(block * 8, block * 8 + 8):
            y[row : row + 1, :] = pl.mul(x[row : row + 1, :], weights[0:1, :])


def test_data_that_is_loaded_again_and_a_full_memory():
    cost = cost_of(scale_rows, torch.ones(384, 8192), torch.ones(1, 8192), torch.empty(384, 8192))
    assert any("the same 32,768 bytes 384 times" in text for _, _, text in cost.hints)
    assert cost.bound == BANDWIDTH and cost.kernels[0].cores["vector cores"] == (48, 48)


@pl.jit.incore
def one_band(x: pl.Tensor, y: pl.InOut[pl.Tensor], source: pl.Scalar[pl.INDEX], target: pl.Scalar[pl.INDEX]):
    y = pl.store(pl.add(pl.load(x, [0, 0], [8, 128]), pl.load(y, [0, source], [8, 128])), [0, target], y)
    return y


@pl.jit
def bands_apart(x: pl.Tensor, y: pl.InOut[pl.Tensor]):
    for column in pl.range(128, 1024, 128):
        y = one_band(x, y, column, column)


@pl.jit
def bands_chained(x: pl.Tensor, y: pl.InOut[pl.Tensor]):
    for column in pl.range(128, 1024, 128):
        y = one_band(x, y, column - 128, column)


def test_only_a_dependency_with_no_shared_bytes_is_needless():
    apart, chained = (cost_of(each, torch.ones(8, 128), torch.ones(8, 1024)) for each in (bands_apart, bands_chained))
    assert any("only because they share a tensor" in text for _, _, text in apart.hints)
    assert not any("share a tensor" in text for _, _, text in chained.hints)
    assert apart.bound == chained.bound == RUNTIME


def test_a_loop_takes_the_sum_of_its_pipes_or_with_enough_stages_the_busiest():
    def block(stages):
        loop = KernelLoop("k.py", 1, stages, 1000)
        load = Tally(WorkStep("k.py", 2, "load", "vector", loop), 0, 0, 1000, 8_192_000, 8_192_000)
        return load, Tally(WorkStep("k.py", 3, "vector", "vector", loop), 0, 0, 1000, 2_048_000, 32_000)

    loads, vector = 1000 * SPEEDS.transfer_start + 8_192_000 / SPEEDS.core_bandwidth, (24_000 + 2.11 * 32_000) / 1850
    assert timing.time_block(block(1), SPEEDS).phases == pytest.approx([loads + vector + 1000 * SPEEDS.load_latency])
    assert timing.time_block(block(16), SPEEDS).phases == pytest.approx([max(loads, vector)], rel=0.01)


def test_stages_overlap_the_loops_inside_them_and_a_loop_that_only_loads_waits_once():
    def time(stages):
        outer = KernelLoop("k.py", 1, stages, 1000, KernelLoop("k.py", None, 1, 1))
        gather = WorkStep("k.py", 3, "load", "vector", KernelLoop("k.py", 2, 1, 16, outer))
        add = Tally(WorkStep("k.py", 4, "vector", "vector", outer), 0, 0, 1000, 2_048_000, 32_000)
        return timing.time_block((Tally(gather, 0, 0, 16_000, 8_192_000, 8_192_000), add), SPEEDS).phases

    loads, vector = 16_000 * SPEEDS.transfer_start + 8_192_000 / SPEEDS.core_bandwidth, (24_000 + 2.11 * 32_000) / 1850
    assert time(1) == pytest.approx([loads + vector + 1000 * SPEEDS.load_latency])
    assert time(2) == pytest.approx([loads + 1000 * SPEEDS.load_latency], rel=0.001)


def test_costs_are_the_same_with_shortcuts_on_and_off():
    def cost(**config):
        with listening(meter := Meter()):
            scale_rows(torch.ones(384, 64), torch.ones(1, 64), torch.empty(384, 64), config=RunConfig(**config))
            bands_apart(torch.ones(8, 128), torch.ones(8, 1024), config=RunConfig(**config))
        return meter.take()

    assert cost() == cost(no_shortcuts=True)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(1, 60), st.integers(1, 9), st.sets(st.integers(0, 7))), max_size=8
    )
)
def test_a_schedule_keeps_dependencies_cores_and_bandwidth(tasks):
    shapes = [Launched("k", "k.py", 1, "k.py:1", *cores) for cores in ((1, 0), (0, 1), (1, 2))]
    workload, moved = Workload("w", "a2a3", False, shapes), 0
    for index, (kernel, blocks, size, after) in enumerate(tasks):
        step = WorkStep("k.py", 1, "load", "vector", KernelLoop("k.py", None, 1, 1))
        workload.nodes.append(Node(kernel, tuple(each for each in after if each < index), None))
        workload.blocks[index] = [(Tally(step, 0, 0, 1, size << 16, size << 16),)] * blocks
        moved += blocks * size << 16
    plan, free_from = timing.schedule(workload, replace(SPEEDS, dispatch=0.01), 24), {}
    assert len(plan.blocks) == sum(blocks for _, blocks, _, _ in tasks)
    assert plan.total >= moved / SPEEDS.card_bandwidth and plan.total >= timing.floor(workload, SPEEDS, 24)
    for node, _, start, end, cube, vectors in sorted(plan.blocks, key=lambda each: each.start):
        assert all(plan.end[earlier] <= start for earlier in workload.nodes[node].after) and end <= plan.end[node]
        for core in [("cube", cube)] * (cube >= 0) + [("vector", each) for each in vectors]:
            assert free_from.get(core, 0) <= start
            free_from[core] = end


def sweep(capsys, *words):
    status = cli.main(["sweep", "--json=sweep.json", "-n1", *words])
    rows = json.loads(Path("sweep.json").read_text())["variants"] if Path("sweep.json").exists() else None
    return status, rows, "".join(capsys.readouterr())


def test_a_sweep_ranks_what_fits_and_is_right(project, capsys):
    source = KERNEL.format(**GOOD) + '        with open("goldens", "a") as file:\n            file.write("once")\n'
    project.write(test_it=source)
    status, rows, said = sweep(capsys, "test_it.py", "--set", "BLOCKS=1,12", "--set=WIDTH=256, 4096", "--set=gain=1")
    assert status == 0 and "[4/4]" in said, said
    assert [(*row["settings"].values(), row["passed"]) for row in rows[:2]] == [(12, 256, 1, True), (1, 256, 1, True)]
    assert rows[0]["estimated_us"] < rows[1]["estimated_us"] / 2
    assert all(row["reason"].startswith("[capacity]") and row["estimated_us"] is None for row in rows[2:])
    assert Path("test_it.py").read_text() == source
    assert Path("goldens").read_text() == "once"
    status, (row,), _ = sweep(capsys, "test_it.py", "--set=gain=2", "--", "-k", "one")
    assert status == 1 and row["reason"].startswith("[mismatch]")


def test_a_sweep_of_a_script_sets_a_constant_of_a_module_that_it_imports(project, capsys):
    main = """
        import torch
        from tiles import exponential

        if __name__ == "__main__":
            x, y = torch.randn(192, 2048), torch.zeros(192, 2048)
            exponential(x, y)
            assert torch.allclose(y, x.exp()), "rows are missing"
    """
    project.write(model=main, tiles=KERNEL.format(**GOOD))
    status, rows, said = sweep(capsys, "model.py", "--set=tiles.STRIDE=192,96", "--set=BLOCKS=6")
    assert status == 0 and [row["reason"] for row in rows] == [None, "AssertionError: rows are missing"], said
    Path("sweep.json").unlink()
    status, rows, said = sweep(capsys, "model.py", "--set=BLOCK=1,2")
    assert (status, rows) == (2, None) and "did you mean 'BLOCKS'" in said and "[1/2]" not in said


def test_a_bare_word_replaces_a_string_and_skipping_a_test_wins_nothing(project, capsys):
    other = """
FORM = "exponential"

def test_other():
    if FORM != "exponential":
        __import__("pytest").skip("not for this form")
"""
    project.write(test_it=KERNEL.format(**GOOD) + other)
    _, rows, said = sweep(capsys, "test_it.py", "--set=FORM=plain,exponential")
    assert [(row["settings"]["FORM"], row["reason"]) for row in rows] == [
        ("exponential", None),
        ("plain", "it ran 1 of the 2 tests that another variant ran"),
    ], said


def test_a_sweep_sets_a_constexpr(project, capsys):
    script = """
        import pypto.language as pl, torch

        @pl.jit
        def negate(x: pl.Tensor, y: pl.Out[pl.Tensor], rows: pl.constexpr):
            for block in pl.spmd(64 // rows):
                y[block * rows : block * rows + rows, :] = pl.neg(x[block * rows : block * rows + rows, :])

        if __name__ == "__main__":
            negate(torch.ones(64, 4096), torch.zeros(64, 4096), rows=1)
    """
    project.write(model=script)
    _, rows, said = sweep(capsys, "model.py", "--set=rows=64,4")
    assert [(row["settings"]["rows"], row["passed"]) for row in rows] == [(4, True), (64, False)], said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["test_it.py", "--set=A"], "--set takes NAME=a,b,c"),
        (["test_it.py", "--set=A=1,,2"], "--set takes NAME=a,b,c"),
        (["test_it.py", *(f"--set={name}=1,2,3,4,5" for name in "ABCD")], "625 combinations, and the limit is 256"),
        (["test_it.py", "--set=A=1", "--time-best=-1"], "--time-best takes 0 or more"),
        (["model.py", "--set=A=1", "--platform=a2a3"], "only cases can be timed on a card"),
        (["test_other.py", "--set=A=1"], "there is no file"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_variant(project, capsys, words, message):
    project.write(test_it="", model="if __name__ == '__main__': pass")
    status, rows, said = sweep(capsys, *words)
    assert (status, rows) == (2, None) and message in said
