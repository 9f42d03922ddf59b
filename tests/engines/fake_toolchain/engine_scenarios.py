"""Tests of the pypto engine that need the fake as `pypto`. test_pypto_engine.py runs them in a process of their own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pypto.language as pl
import pytest
import torch
from pypto.backend import BackendType
from pypto.pypto_core.passes import MemoryPlanner
from pypto.runtime import RunConfig as ToolchainConfig

from harness import DataType, PTOTestCase, RunConfig, ScalarSpec, TensorSpec, TestRunner
from harness.core.config import PRESENT_TEST, PresentTest
from harness.core.ranks import DistributedConfig
from harness.devices import discovery, pool
from harness.devices.discovery import Device
from harness.engines.toolchain import builds


def scaling(rows, first_row=0):
    @pl.program
    class Scaling:
        @pl.function(type=pl.FunctionType.InCore)
        def scale(
            self,
            x: pl.Tensor[[rows, 32], pl.FP32],
            y: pl.Out[pl.Tensor[[rows, 32], pl.FP32]],
            factor: pl.Scalar[pl.FP32],
        ):
            tile = pl.load(x, [first_row, 0], [rows, 32])
            pl.store(pl.mul(tile, factor), [0, 0], y)

        @pl.function(type=pl.FunctionType.Orchestration)
        def entry(
            self,
            x: pl.Tensor[[rows, 32], pl.FP32],
            y: pl.Out[pl.Tensor[[rows, 32], pl.FP32]],
            factor: pl.Scalar[pl.FP32],
        ):
            self.scale(x, y, factor)

    return Scaling


class Scale(PTOTestCase):
    def __init__(self, rows=16, spec_rows=None, expected=3, first_row=0, **settings):
        super().__init__(**settings)
        self.rows, self.shape, self.expected, self.first_row = rows, [spec_rows or rows, 32], expected, first_row

    def define_tensors(self):
        return [
            TensorSpec("x", self.shape, DataType.FP32, init_value=torch.randn),
            TensorSpec("y", self.shape, DataType.FP32, is_output=True),
        ]

    def define_scalars(self):
        return [ScalarSpec("factor", 3)]

    def get_program(self):
        return scaling(self.rows, self.first_row)

    def compute_expected(self, tensors, params=None):
        tensors["y"][:] = self.expected * tensors["x"]


@pytest.fixture(autouse=True)
def calls(monkeypatch, tmp_path):
    """A host with two cards and an empty cache. Gives the calls that the toolchain has had, by name."""
    cards = tuple(Device("ascend", index, "Ascend910B3", "a2a3", f"fake-{os.getpid()}-{index}") for index in (0, 1))
    monkeypatch.setattr(discovery, "discover", lambda family: (cards, ""))
    monkeypatch.setattr(pool, "ask_driver", lambda *question: [])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for tool in ("ptoas", "g++-15"):
        (tmp_path / tool).touch(0o755)
    monkeypatch.setenv("PTOAS_ROOT", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    log = tmp_path / "calls"
    log.touch()
    monkeypatch.setenv("FAKE_LOG", str(log))
    return lambda name: [call for call in map(json.loads, log.read_text().splitlines()) if call["call"] == name]


def run(case=None, **settings):
    return TestRunner(RunConfig(**settings)).run(case or Scale())


def kinds(result):
    return [finding.kind for finding in result.findings]


def test_a_case_runs_in_the_worker_on_the_card_that_was_asked_for(calls):
    done = TestRunner(RunConfig(platform="a2a3", device_ids=(1,), aicpu_thread_num=3)).run_case(Scale())
    assert done.result.passed, done.result.error
    assert done.execution.device.startswith("ascend:1")
    assert done.inputs["x"].all()
    (launch,) = calls("execute")
    assert (launch["platform"], launch["device_id"], launch["threads"]) == ("a2a3", 1, 3)
    assert launch["scalars"] == "[3.0]"  # Of the parameter's type, not the spec's default of int64.
    assert launch["pid"] != os.getpid()


class ScaleOnHost(Scale):
    def get_program(self):
        from pypto.ir import Level, Role

        program = super().get_program()
        entry = program.functions["entry"]
        entry.level, entry.role, entry.text = Level.HOST, Role.Orchestrator, f"{entry.text} on the host"
        return program


def test_a_case_of_several_ranks_gets_the_leased_cards_or_is_skipped(calls):
    two, three = (DistributedConfig(device_ids=range(4, 4 + count)) for count in (2, 3))
    result = run(ScaleOnHost(), platform="a2a3", distributed_config=two, simulate=False)
    assert result.passed, result.error
    assert [(call["cards"], call["factor"]) for call in calls("execute")] == [([0, 1], "torch.float32")]
    assert [Path(call["folder"]).name for call in calls("assemble")] == ["on_card"]
    assert "no host orchestrator" in run(platform="a2a3", distributed_config=two).error
    skipped = pytest.raises(pytest.skip.Exception, match="needs 3 cards, and this host has 2")
    with skipped, PRESENT_TEST.using(PresentTest(skip=pytest.skip)):
        run(ScaleOnHost(), platform="a2a3", distributed_config=three)


def test_launches_are_timed_by_the_cards_clock_where_there_is_one(calls):
    for platform, clock, seconds in ("a2a3", "device", 40e-6), ("a2a3sim", "host", 900e-6):
        done = TestRunner(RunConfig(platform=platform, device_ids=(1,))).run_case(Scale())
        times = done.compiled.time_launches(done.inputs, rounds=3, warmup=2)
        assert (times.clock, times.seconds) == (clock, [seconds] * 3)
    assert (calls("benchmark")[0]["device_id"], calls("benchmark")[0]["warmup"]) == (1, 2)


def test_everything_is_compiled_before_the_card_is_taken(calls, monkeypatch):
    try_lock, seen = pool.try_lock, []
    monkeypatch.setattr(pool, "try_lock", lambda name: seen.append(len(calls("assemble"))) or try_lock(name))
    assert run(platform="a2a3").passed
    assert seen == [1]


def test_a_stray_file_in_the_runtimes_checkout_costs_no_second_compile(calls, monkeypatch, tmp_path):
    (checkout := tmp_path / "simpler").mkdir()
    monkeypatch.setenv("FAKE_CHECKOUT", str(checkout))
    with pytest.warns(RuntimeWarning, match="compiles every case again"):  # Not yet a checkout, so it has no revision.
        assert run().passed
    assert len(calls("assemble")) == 2
    git = ["git", "-C", checkout, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    for text, compiles in ("stray", 3), (None, 3), ("and edited", 4):
        if text:
            (checkout / "runtime.h").write_text(text)
        assert run().passed
        assert len(calls("assemble")) == compiles


def test_codegen_only_needs_no_assembler_and_runs_nothing(calls, tmp_path):
    (tmp_path / "ptoas").unlink()
    assert run(codegen_only=True).passed
    assert [call["skip_ptoas"] for call in calls("compile")] == [True]
    assert not calls("assemble") and not calls("execute")
    refused = run()
    assert kinds(refused) == ["unsupported"] and "ptoas" in refused.error
    (tmp_path / "ptoas").touch(0o755)
    assert run().passed
    assert [call["skip_ptoas"] for call in calls("compile")] == [True, False]


def test_builds_are_cached_by_content_platform_and_settings(calls, monkeypatch):
    def compiles(case=None, **settings):
        before = len(calls("compile"))
        assert run(case, codegen_only=True, **settings).passed
        return len(calls("compile")) > before

    assert compiles()
    assert not compiles() and not compiles(seed=5, ring_heap=4096)
    assert compiles(Scale(rows=32))
    assert compiles(platform="a5sim") and compiles(platform="a2a3")
    assert compiles(runtime="host_build_graph")
    assert compiles(Scale(memory_planner=MemoryPlanner.PTOAS)) and calls("compile")[-1]["planner"] == "PTOAS"
    monkeypatch.setenv("PYPTO_VERIFY_LEVEL", "none")
    assert compiles()


def test_a_changed_toolchain_does_not_get_the_old_build(calls, monkeypatch, tmp_path):
    (source := tmp_path / "pypto" / "passes.py").parent.mkdir()
    monkeypatch.setattr(builds, "toolchain_folder", lambda: source.parent)
    for text in ("before", "and after"):
        source.write_text(text)
        builds._toolchain_version.cache_clear()
        assert run(codegen_only=True).passed
    assert len(calls("compile")) == 2


def test_a_build_that_nothing_uses_is_removed(calls):
    assert run(codegen_only=True).passed and run(Scale(rows=32), codegen_only=True).passed
    old, new = (Path(call["folder"]) for call in calls("compile"))
    os.utime(old / ".complete", (time.time() - (builds.KEPT_DAYS + 1) * 86400,) * 2)
    builds._cache.cache_clear()
    assert run(Scale(rows=32), codegen_only=True).passed
    assert new.exists() and not old.exists()


def test_a_failed_build_is_a_finding_and_is_not_cached(monkeypatch):
    monkeypatch.setenv("FAKE_COMPILER", "Vec needs 9 bytes, which exceeds the limit")
    for _ in range(2):
        (finding,) = run().findings
        assert (finding.kind, finding.file) == ("capacity", __file__)
    monkeypatch.delenv("FAKE_COMPILER")
    assert run().passed


def test_kept_output_and_traces_go_where_the_user_said(calls, tmp_path):
    assert run(enable_pmu=2, save_kernels_dir=str(tmp_path / "kept")).passed
    (launch,) = calls("execute")
    assert launch["pmu"] == 2 and Path(launch["folder"]).parent == tmp_path / "kept"


def test_a_spec_that_disagrees_never_reaches_the_card(calls):
    result = run(Scale(spec_rows=8))
    assert kinds(result) == ["signature"] * 2 and "[16, 32]" in result.error
    too_few = Scale()
    too_few.scalar_specs = []
    assert "gets nothing for 'factor'" in run(too_few).error
    assert not calls("execute")


def test_ring_sizes_reach_the_runtime_for_their_case_alone(calls, monkeypatch):
    monkeypatch.setenv("PTO2_RING_HEAP", "2048")
    assert run(ring_task_window=64, ring_heap=[0, 5000, 0, 0]).passed
    assert run(runtime="host_build_graph", ring_heap=[5000, 1024, 1024, 1024]).passed
    assert run().passed
    assert [call["rings"] for call in calls("execute")] == [
        {"PTO2_RING_TASK_WINDOW": "64", "PTO2_RING_HEAP": "2048,5000,2048,2048"},
        {"PTO2_RING_HEAP": "5000"},
        {"PTO2_RING_HEAP": "2048"},
    ]


def test_each_runtime_gets_a_process_of_its_own(calls):
    for runtime in ("tensormap_and_ringbuffer", "tensormap_and_ringbuffer", "host_build_graph"):
        assert run(runtime=runtime).passed
    first, second, third = (call["pid"] for call in calls("execute"))
    assert first == second != third
    assert [call["runtime"] for call in calls("compile")] == ["TENSORMAP_AND_RINGBUFFER", "HOST_BUILD_GRAPH"]


def test_a_fault_on_the_card_costs_one_case(monkeypatch):
    for fault, kind, words in [
        ("hang:AICPU execution failed with rc=-100", "deadlock", "SIMPLER_SCHEDULER_TIMEOUT_MS"),
        ("status:507018", "device", "AI CPU"),
        ("status:-1", "device", "unusable"),
        ("runtime:2", "ring", "ring_heap"),
        ("runtime:100", "deadlock", "sched_error_code=100"),
        ("abort:Scope Deadlock Detected", "ring", "ring_task_window"),
        ("abort:", "crash", "SIGABRT"),
        ("hang", "timeout", "0.3 s"),
        ("no runtime", "unsupported", "simpler"),
    ]:
        monkeypatch.setenv("FAKE_DEVICE", fault)
        (finding,) = run(platform="a2a3", case_timeout=0.3 if fault.startswith("hang") else 60).findings
        assert (finding.kind, finding.file) == (kind, __file__) and words in finding.message, finding
        assert ("--case-timeout" in finding.message) == (kind == "timeout")
        monkeypatch.delenv("FAKE_DEVICE")
        assert run(platform="a2a3").passed


@pytest.mark.skipif("FAKE_NEWER" not in os.environ, reason="it is for the fake of a later version")
def test_a_newer_pypto_is_driven_by_its_public_names(calls):
    @pl.jit
    def scale(
        x: pl.Tensor, table: pl.Tensor, y: pl.Out[pl.Tensor], rows: pl.constexpr, factor: pl.Scalar[pl.FP32] = 3
    ): ...

    case = Scale()
    case.get_program, case.scalar_specs = lambda: scale, [ScalarSpec("rows", 8)]
    case.tensor_specs = case.define_tensors()
    case.tensor_specs.insert(1, TensorSpec("table", [8], DataType.UINT32))
    result = run(case, platform="a2a3", ring_heap=4096, ring_task_window=[8, 0, 0, 0], simulate=False)
    assert result.passed, result.error
    assert calls("specialize")[0]["dtypes"] == ["fp32", "uint32", "fp32", "fp32"]
    assert calls("specialize")[0]["constants"] == {"rows": 8}
    (launch,) = calls("execute")
    assert (launch["platform"], launch["scalars"]) == ("a2a3", "[3.0]")
    assert launch["rings"] == {"ring_heap": 4096, "ring_task_window": [8, 16384, 16384, 16384]}
    assert run(Scale(), enable_buffer_ir=False, simulate=False).passed
    assert [each["buffer_ir"] for each in calls("context")] == [False]


def test_a_case_may_use_the_toolchains_own_config_and_enums(calls):
    assert run(Scale(expected=3.01, config=ToolchainConfig(rtol=0.01)), platform="a2a3").passed
    assert run(Scale(backend_type=BackendType.Ascend950)).passed
    assert [call["platform"] for call in calls("execute")] == ["a2a3", "a5sim"]


def test_a_fault_that_the_simulator_finds_never_reaches_the_card(calls):
    result = run(Scale(first_row=8), platform="a2a3")
    assert kinds(result) == ["out-of-bounds"] and "tile = pl.load(x, [first_row, 0]" in result.error
    assert not calls("execute")
    assert run(Scale(first_row=8), platform="a2a3", simulate=False).passed  # This card does not look at the kernel.


def test_a_program_that_cannot_be_simulated_says_so_and_is_judged_by_the_card():
    def with_an_unknown_op(expected):
        @pl.jit
        def double(x: pl.Tensor, y: pl.Out[pl.Tensor]):
            with pl.at(level=pl.Level.CORE_GROUP):
                y[:] = pl.an_op_of_the_future(x)
            return y

        case = Scale(expected=expected)
        case.get_program, case.scalar_specs = lambda: double, []
        return run(case)

    result = with_an_unknown_op(2)
    assert result.passed and [each.code for each in result.findings] == ["unsupported.not-simulated"]
    assert not with_an_unknown_op(3).passed


def test_doctor_names_what_the_engine_lacks(capsys, monkeypatch):
    from harness.cli import main

    monkeypatch.delattr(sys.modules["pypto.backend"], "reset_for_testing")
    monkeypatch.setattr(sys.modules["pypto.runtime"], "RunConfig", lambda device_id: None)
    assert main(["doctor", "--no-probe"]) == 1
    out = capsys.readouterr().out
    assert "PyPTO of 2026-08" in out and "has no pypto.backend.reset_for_testing" in out and "has no ring_heap" in out


def test_conformance_tabulates_where_the_card_and_the_simulator_differ(calls, monkeypatch, tmp_path):
    from harness.cli import main

    monkeypatch.chdir(tmp_path)
    command = ["doctor", "--conformance", "--platform=a2a3", "--device=1", "--only=mul FP32, by a scalar"]
    assert main([*command, "--only=div FP32, by a scalar"]) == 1  # This card doubles its input, whatever the kernel.
    page = Path("conformance-a2a3.md").read_text()
    assert "| div FP32, by a scalar | `pl.div(a, 3.0)` | differs | 512 of 512" in page
    assert "Equal in every element: mul FP32, by a scalar." in page and "ascend:1" in page
    assert main(command) == 0
    monkeypatch.setenv("FAKE_DEVICE", "status:507015")
    assert main([*command, "--out=failed.md"]) == 1
    assert "| failed |  | `toolchain: [device]" in Path("failed.md").read_text()
    for bad in "--only=nothing", "--device=7", "--platform=cuda", "--out=no/such/folder.md":
        assert main([*command, bad]) == 2
    assert len(calls("execute")) == 4
