"""Tests that need the real toolchain as `pypto`. test_pypto_engine.py runs them in a process of their own."""

import shutil

import pypto.language as pl
import pytest
import torch
from miscompile_examples import EXAMPLES, REWRITES, rewritten, run_script

from harness import PTOTestCase, RunConfig, TensorSpec, TestRunner
from harness.core.config import using_config
from harness.core.finding import CaseError


class Case(PTOTestCase):
    def __init__(self, program, golden, rows=16, **settings):
        super().__init__(**settings)
        self.program, self.golden, self.shape = program, golden, [rows, 32]

    def define_tensors(self):
        x = TensorSpec("x", self.shape, torch.float32, init_value=torch.randn)
        return [x, TensorSpec("y", self.shape, torch.float32, is_output=True)]

    def get_program(self):
        return self.program

    def compute_expected(self, tensors, params=None):
        tensors["y"][:] = self.golden(tensors["x"])


def run(program, golden, **settings):
    return TestRunner(RunConfig(**settings)).run(Case(program, golden))


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize("code", [code for code, example in EXAMPLES.items() if example.compiled])
def test_a_reproducer_prints_what_the_manual_says(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CaseError, match=r"\[miscompile"), using_config(RunConfig(strict_findings=True)):
        run_script(EXAMPLES[code].kernel, tmp_path)
    with using_config(RunConfig(simulate=False)):
        assert run_script(EXAMPLES[code].kernel, tmp_path) == EXAMPLES[code].compiled


@pytest.mark.parametrize("code", REWRITES)
def test_a_safe_rewrite_is_compiled_rightly(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_script(rewritten(code), tmp_path) == EXAMPLES[code].right


@pl.jit
def negate(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        y[:] = pl.neg(x)
    return y


def test_a_wrong_result_is_a_mismatch_on_a_device_that_is_named_truly():
    assert run(negate, torch.neg).passed
    done = TestRunner(RunConfig()).run_case(Case(negate, torch.abs))
    assert "The fault is in the logic" in done.result.error and "card" not in done.result.error
    assert done.execution.device == "PyPTO's simulator a2a3sim"


@pl.jit
def racing(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    for block in pl.spmd(2):
        y[8 * block : 8 * block + 8, :] = pl.neg(x[8 * block : 8 * block + 8, :])
        y[0:8, :] = pl.neg(x[0:8, :])
    return y


@pl.jit
def reading_a_new_tensor(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    zeros = pl.create_tensor([16, 32], dtype=pl.FP32)
    with pl.at(level=pl.Level.CORE_GROUP):
        y[:] = pl.add(x, zeros)
    return y


@pl.jit
def negating_in_place(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        negated = pl.neg(x[:, :])
        x[:] = negated
        y[:] = negated
    return x, y


def test_an_overwritten_input_is_found_by_the_real_run_alone():
    assert "overwrites its input 'x'" in run(negating_in_place, torch.neg, simulate=False).findings[0].message


def test_faults_that_the_real_run_hides_fail_the_case():
    assert "race" in {each.kind for each in run(racing, torch.neg).findings}
    assert "uninitialized" in {each.kind for each in run(reading_a_new_tensor, torch.clone).findings}


@pl.jit
def swapping_halves(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    board = pl.create_tensor([16, 32], dtype=pl.FP32)
    for block in pl.spmd(pl.system.available_aiv_count(), sync_start=True):
        if block < 2:
            board[8 * block : 8 * block + 8, :] = pl.neg(x[8 * block : 8 * block + 8, :])
        pl.system.cacheinvalid()
        pl.system.fence()
        pl.system.syncall(core_type="aiv_only")
        pl.system.cacheinvalid()
        if block < 2:
            y[8 * block : 8 * block + 8, :] = pl.neg(board[8 - 8 * block : 16 - 8 * block, :])
    return y


def test_a_case_with_a_barrier_is_not_judged_by_a_simulator_that_has_none():
    done = TestRunner(RunConfig()).run_case(Case(swapping_halves, lambda x: x.roll(8, 0)))
    assert done.result.passed and done.execution.device == "embedded simulator of a2a3", done.result.error
    assert "syncall does nothing" in done.execution.notes[-1]
    assert not run(swapping_halves, torch.clone).passed


@pl.jit
def miscompiled_in_the_middle(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    first = pl.create_tensor([16, 32], dtype=pl.FP32)
    second = pl.create_tensor([16, 32], dtype=pl.FP32)
    with pl.at(level=pl.Level.CORE_GROUP, name_hint="before"):
        first[:] = pl.neg(x)
    with pl.at(level=pl.Level.CORE_GROUP, name_hint="guilty"):
        for i in pl.range(16):
            row = pl.neg(first[i : i + 1, :])
            distance = i - 8
            if distance >= 0:
                row = pl.mul(row, 2.0)
            second[i : i + 1, :] = row
    with pl.at(level=pl.Level.CORE_GROUP, name_hint="after"):
        y[:] = pl.add(second, 1.0)
    return y


def test_the_first_task_that_differs_is_named():
    result = run(miscompiled_in_the_middle, lambda x: torch.cat([x[:8], 2 * x[8:]]) + 1)
    (finding,) = (each for each in result.findings if each.code == "mismatch.first-differing-task")
    assert finding.values["task"] == "guilty" and "has the same inputs" in finding.problem, finding


@pl.jit
def summed_in_any_order(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        y[:] = pl.neg(x)
    for block in pl.spmd(3):
        term = pl.load(x, [block, 0], [1, 32])
        y = pl.store(term, [0, 0], y, atomic=pl.AtomicType.Add)
    return y


def test_a_sum_in_no_fixed_order_is_a_note_and_on_request_an_error():
    def golden(x):
        return torch.cat([x[1:2] + x[2:3], -x[1:]])

    result = run(summed_in_any_order, golden)
    assert result.passed and any("order" in note for note in result.notes), result.error
    assert not run(summed_in_any_order, golden, deterministic=True).passed


@pl.jit
def endless(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        row = 0
        while row < 16:
            y[row : row + 8, :] = pl.neg(x[row : row + 8, :])
            row = row + 8
    return y


def test_a_kernel_that_the_runtime_gives_up_on_is_not_blamed_on_the_case_timeout(monkeypatch):
    monkeypatch.setenv("SIMPLER_SCHEDULER_TIMEOUT_MS", "1000")
    result = run(endless, torch.neg, case_timeout=10)
    assert codes(result) == ["miscompile.jit-while", "deadlock.runtime-stall"] and "--case-timeout" not in result.error


def test_a_missing_compiler_is_no_fault_of_the_kernel(monkeypatch, tmp_path):
    (tmp_path / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert codes(run(negate, torch.neg)) == ["device.no-compiler"]


def test_a_kernel_with_no_orchestrator_cannot_be_launched():
    @pl.program
    class Opaque:
        @pl.function(type=pl.FunctionType.InCore)
        def copy(self, x: pl.Tensor[[16, 32], pl.FP32], y: pl.Out[pl.Tensor[[16, 32], pl.FP32]]):
            pl.store(pl.load(x, [0, 0], [16, 32]), [0, 0], y)

        @pl.function
        def main(self, x: pl.Tensor[[16, 32], pl.FP32], y: pl.Out[pl.Tensor[[16, 32], pl.FP32]]):
            self.copy(x, y)

    assert codes(run(Opaque, torch.clone)) == ["syntax.opaque-entry", "syntax.no-orchestrator"]
