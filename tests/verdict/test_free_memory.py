"""A large case takes no more memory than it must, and is never killed for the lack of it."""

import resource
import sys

import pytest
import torch
from wide_kit import FP32, TextCase, draw

from harness import TensorSpec, TestRunner
from harness.card.machine import Machine
from harness.verdict import check_logic, judgement, memory, replay, run_golden
from harness.verdict.wide.results import Results

X, LOOSE = draw(16, 64, dtype=torch.bfloat16), {"rtol": 1e-2, "atol": 1e-2}
TOO_MUCH = 1 << 30  # Bytes. It is never touched.
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the limit")


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "FEWEST_BYTES", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: TOO_MUCH // 2)
    before = resource.getrlimit(resource.RLIMIT_DATA)

    def run(gain, **settings):
        body = f"""
        t = pl.create_tensor([16, 64], dtype=pl.FP32)
        with pl.at(level=pl.Level.CORE_GROUP):
            t[:] = pl.mul(pl.cast(x, pl.FP32), {gain})
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.cast(pl.cast(t, pl.BF16), pl.FP32)
        """
        file, golden = tmp_path / f"{len(list(tmp_path.iterdir()))}.py", lambda x: x.float() * 1.1
        return TestRunner().run_case(TextCase(file, body, golden, {"x": X}, FP32, None, **settings))

    yield run
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def make_greedy(monkeypatch, owner, name, allocate=lambda: torch.empty(TOO_MUCH, dtype=torch.uint8)):
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **more: (allocate(), plain(*args, **more))[1])


GREEDY = {
    "the wide run": (Machine, "allocate", lambda: bytes(TOO_MUCH)),
    "the replay": (replay.WideReplay, "apply"),
    "a probe": (Results, "conditioning"),
}


@pytest.mark.parametrize("step", GREEDY)
def test_a_lack_of_memory_is_an_error_unless_a_tolerance_can_judge(case, monkeypatch, step):
    assert case(1.1).result.passed
    make_greedy(monkeypatch, *GREEDY[step])
    assert [each.code for each in case(1.1).result.findings] == ["unsupported.out-of-memory"]
    right = case(1.1, **LOOSE).result
    assert right.passed and not right.findings and "more memory than is free" in right.notes[0]
    assert case(1.5, **LOOSE).result.error.startswith("[mismatch]")


def test_a_script_gets_a_note(case, monkeypatch):
    run = case(1.1, rtol=0, atol=0)
    make_greedy(monkeypatch, judgement, "given_reference")
    verdict = check_logic(run.execution, run.tensors, run.inputs, run.reference.expected)
    assert not verdict.findings and "more memory than is free" in verdict.notes[0]


def test_a_mismatch_stands_without_its_explanation(case, monkeypatch):
    make_greedy(monkeypatch, judgement, "describe")
    result = case(1.5).result
    assert [each.code for each in result.findings] == ["mismatch.logic"] and "not explained" in result.error


def test_the_limit_is_what_is_free():
    assert 0 < memory.free_memory() < memory.usable_memory()


USES = {
    "picked": lambda x: x.float()[torch.tensor([3, 1])].repeat(8, 1) / 3,
    "written": lambda x: x.float().div_(3) + x,
    "its source is written": lambda x: (picked := x[torch.arange(16)]).float() / 3 + picked.mul_(2),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.float().view(16, 32, 2)) * (1j / 3)).flatten(1),
    "bits": lambda x: (x.float().view(torch.int32) >> 16).float(),
    "transposed": lambda x: x.T.float().T / 3,
    "a part": lambda x: x[8:].float().repeat(2, 1) / 3,
}


@pytest.mark.parametrize("use", USES)
def test_a_large_input_that_the_golden_converts_whole_is_replayed_narrow(monkeypatch, use):
    tensors, spec = {"x": X.clone(), "y": torch.zeros(16, 64)}, TensorSpec("y", [16, 64], FP32, is_output=True)
    trace = run_golden(lambda t: t.update(y=USES[use](t["x"])), tensors, [spec]).truth.trace
    widened = replay.WideReplay(trace).run()["y"]
    monkeypatch.setattr(replay, "_LARGE", 100)
    made = [result for op, _, _, result in replay.WideReplay(trace).steps() if op.name == "_to_copy"]
    assert made[0].dtype is torch.bfloat16
    assert torch.equal(replay.WideReplay(trace).run()["y"], widened) and torch.equal(tensors["x"], X)
