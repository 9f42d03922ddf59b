"""A case with several ranks, in all that the harness does with a case."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from rankkit import ARGUMENTS, X, copy, on, on_card, program

from harness import DataType, DistributedConfig, PTOTestCase, RunConfig, TensorSpec, cli
from harness.ir.op import Trait
from harness.strength import faults, mutants

CASES = Path(__file__).parents[2] / "st" / "test_ranks.py"
SHOW = copy("data", "out")


class Rotate(PTOTestCase):
    """Each rank should end with the rows of the rank behind it."""

    def __init__(self, made, config):
        super().__init__(config)
        self.made = made

    def define_tensors(self):
        shape = [2, 4, 16]
        return [TensorSpec("x", shape, DataType.FP32, X[:2]), TensorSpec("out", shape, DataType.FP32, is_output=True)]

    def get_program(self):
        return self.made

    def compute_expected(self, tensors, params=None):
        tensors["out"][:] = tensors["x"].roll(1, 0)


def rotate(last=SHOW):
    work = on_card("work", "pld.tensor.put(data, ahead, x)", "pld.tensor.barrier(cells)", last, kind="InCore")
    return program(work, on_card("card", f"self.work({ARGUMENTS})"))


def test_dropping_any_wait_or_notify_of_our_programs_gives_a_finding(project, monkeypatch):
    def drops(stmt, flow):
        signals = hasattr(stmt, "op") and stmt.op.has(Trait.SIGNALS_RANKS)
        return [each for each in faults.changes(stmt, flow) if signals and each.words.endswith("is dropped")]

    monkeypatch.setattr(mutants, "changes", drops)
    monkeypatch.setattr(mutants, "negations", lambda program, rename: {})
    outcome = project.run(CASES, "--mutate", "--kernel-cov", "--strict-findings", "-k", "ranks2")
    assert outcome.ret == 0 and "mutants: 11 killed, 0 survived" in outcome.out, outcome.out
    assert re.search(r"kernel lines: ([1-9]\d+) of \1 run", outcome.out)


def test_a_mismatch_names_the_rank_and_the_store(test_runner):
    result = test_runner.run(
        Rotate(rotate(f"if me == 0:\n    {copy('data', 'out')}\nelse:\n    {copy('x', 'out')}"), on(2))
    )
    assert not result.passed and "on rank 1" in result.error and copy("x", "out") in result.error, result.error


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        (DistributedConfig([0, 0]), "signature", "names a card twice"),
        (DistributedConfig(list(range(65))), "unsupported", "the limit is 64"),
        (DistributedConfig([0, 1, 2]), "out-of-bounds", "r=2"),
        ([0, 1], "signature", "must be a DistributedConfig"),
    ],
)
def test_a_wrong_config_is_a_finding(test_runner, given, kind, words):
    result = test_runner.run(Rotate(rotate(), RunConfig(distributed_config=given)))
    assert {each.kind for each in result.findings} == {kind} and words in result.error, result.error


def test_a_failure_replays(project, monkeypatch):
    project.write(
        test_it=f"""
        import sys
        sys.path += {[str(Path(__file__).parent), str(Path(__file__).parents[1])]}
        from test_cases_on_ranks import Rotate, copy, on, rotate

        def test_it(test_runner):
            result = test_runner.run(Rotate(rotate(copy("x", "out")), on(2)))
            assert result.passed, result.error
        """
    )
    assert project.run().ret == 1
    (bundle,) = project.path.glob(".pto-replay/*.safetensors")
    replays = []

    def run_here(command, **_):
        replays.append(project.run(*command[3:]))
        return SimpleNamespace(returncode=replays[0].ret)

    monkeypatch.setattr("harness.cli.replay.subprocess", SimpleNamespace(run=run_here))
    assert cli.main(["replay", str(bundle)]) == 1 and "on rank 0" in replays[0].out, replays[0].out
