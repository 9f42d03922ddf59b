"""`doctor --conformance`, on the simulator's side. fake_toolchain/engine_scenarios.py runs it against the fake card."""

import runpy

import pytest
import torch

from harness import standin
from harness.cli import main
from harness.conformance import comparison
from harness.conformance.comparison import RECORDED, Answer, answer
from harness.conformance.probes import OpProbe, probes_for
from harness.core.config import RunConfig, resolve_config


@pytest.mark.parametrize("arch", ["a2a3", "a5"])
def test_the_simulator_answers_every_probe(tmp_path, arch):
    standin.install()
    probes, config = probes_for(arch), resolve_config(RunConfig(platform=arch, engine="embedded"))
    assert len({probe.name for probe in probes}) == len(probes)
    errors = {}
    for number, probe in enumerate(probes):
        (file := tmp_path / f"probe_{number}.py").write_text(probe.source())
        errors[probe.name] = answer(probe, runpy.run_path(str(file))["probe"], config).error
    assert not {name: error for name, error in errors.items() if error}


@pytest.mark.parametrize(
    ("card", "simulator", "outcome", "extent"),
    [
        ([1.0, torch.nan, -0.0], [1.0, torch.nan, 0.0], "same", ""),
        ([1 + 2**-9, 2.0], [1.0, 2.0], "close", "1 of 2, by up to 2 ulp"),
        ([2**-23], [-(2**-24)], "differs", "1 of 1, by up to 3 ulp"),
        ([65504.0], [torch.inf], "differs", "1 of 1"),
        ([torch.nan], [0.0], "differs", "1 of 1"),
    ],
)
def test_answers_are_compared_in_steps_of_their_dtype(card, simulator, outcome, extent):
    real, simulated = (Answer(torch.tensor([each], dtype=torch.float16)) for each in (card, simulator))
    row = comparison.compare(OpProbe("op", "pl.op(a)", {}, ulps=2), simulated, real, "a2a3")
    assert (row.outcome, row.extent) == (outcome, extent)


def test_only_the_recorded_difference_of_pyptos_simulator_is_excused():
    probes = {probe.name: probe for probe in probes_for("a2a3")}
    assert {name for _, counts in RECORDED["a2a3sim"] for name in counts} <= probes.keys()

    def outcome(name, count, platform):
        real = (torch.arange(512) < count).float().view(16, 32)
        return comparison.compare(probes[name], Answer(torch.zeros(16, 32)), Answer(real), platform).outcome

    assert outcome("maximum FP32, NaN", 128, "a2a3sim") == "known"
    assert outcome("maximum FP32, NaN", 129, "a2a3sim") == "differs"
    assert outcome("maximum FP32, NaN", 128, "a2a3") == outcome("add FP32", 128, "a2a3sim") == "differs"


def test_an_error_stays_in_its_cell_and_an_unfinished_run_says_so():
    row = comparison.compare(OpProbe("op", "pl.op(a)", {}), Answer(), Answer(error="a | b\n`<img>`"), "a2a3")
    page = comparison.page([row], 3, {})
    assert "| `toolchain: a \\| b '<img>'` |" in page and "3 probes: 1 failed, 2 not reached" in page


def test_it_says_what_it_lacks(capsys, monkeypatch):
    monkeypatch.setattr("harness.engines.real_toolchain_present", lambda: False)
    for arguments, words in [
        (["--conformance"], "needs --platform"),
        (["--conformance", "--platform=a2a3"], "needs the PyPTO toolchain"),
        (["--platform=a2a3"], "goes with --conformance"),
    ]:
        assert main(["doctor", *arguments]) == 2
        assert words in capsys.readouterr().err
