"""A test or a script that calls a kernel directly gets suspects, from the torch calls that made what it expected."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from debugkit import MODES_SEE_INDEXING, noise

from harness.core.config import RunConfig, using_config
from harness.core.finding import CaseError
from harness.debug import torch_log
from harness.debug.postmortem import RECENT_CALLS, RecentCalls
from harness.standin.launch import check_calls

KERNEL = """
import pypto.language as pl
import torch

@pl.jit
def norm(x: pl.Tensor, gamma: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        band = pl.cast(x, pl.FP32)
        squares = pl.row_sum(pl.mul(band, band))
        mean = pl.div(squares, {width})
        normed = pl.row_expand_div(band, pl.sqrt(pl.add(mean, 0.01)))
        y[:] = pl.cast(pl.col_expand_mul(normed, gamma), pl.BF16)
    return y
"""
FIRST_SUSPECT = "The first suspect is this line\n    kernel: mean["


def kernel_of(folder, width):
    path, names = folder / "model.py", {}
    path.write_text(KERNEL.format(width=width))
    exec(compile(path.read_text(), str(path), "exec"), names)
    return names["norm"]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return kernel_of(tmp_path_factory.mktemp("model"), 32.0)


def reference(x, gamma):
    return x.float() * (x.float().square().mean(1, True) + 0.01).rsqrt() * gamma


def tensors():
    return (torch.randn(16, 64) * 3).bfloat16(), torch.rand(1, 64) + 1, torch.empty(16, 64, dtype=torch.bfloat16)


def explained(script, *args):
    with RECENT_CALLS.using(recent := RecentCalls()):
        watched = recent.watch()
        with pytest.raises(AssertionError) as failure:
            script(*args)
        return watched.explanation(failure.value).text


def afterwards(norm):
    x, gamma, y = tensors()
    norm(x, gamma, y)
    torch.testing.assert_close(y, reference(x, gamma).bfloat16())


def beforehand_on_copies(norm):
    x, gamma, y = tensors()
    copies = {"x": x.clone(), "gamma": gamma.clone(), "y": torch.zeros(16, 64)}
    for start in (0, 8):
        copies["y"][start : start + 8] = reference(copies["x"][start : start + 8], copies["gamma"])
    norm(x, gamma, y)
    x.zero_()
    assert torch.allclose(y[:12].float(), copies["y"][:12], atol=0.05)


def by_a_module_in_inference_mode(norm):
    with torch.inference_mode():
        x, _, y = tensors()
        module = torch.nn.RMSNorm(64, 0.01)
        torch.nn.init.normal_(module.weight)
        norm(x, module.weight.detach()[None], y)
        assert F.mse_loss(y.float(), module(x.float())) < 1e-4


def from_a_transposed_input_in_numpy(norm):
    _, gamma, y = tensors()
    columns = noise(64, 16).bfloat16()
    columns[3] *= 2
    norm(columns.T.contiguous(), gamma, y)
    assert abs(y.float().numpy() - reference(columns.T, gamma).numpy()).max() < 0.05


def beside_other_kinds_of_tensor(norm):
    x = torch.ones(16, 64)
    torch.fft.fft(x), x.to_sparse().to_dense(), x.to("meta") + 1, torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)
    torch.vmap(lambda row: row * row)(x), x.to(torch.float8_e5m2), torch.add(x, x, out=torch.empty(0))
    afterwards(norm)


SCRIPTS = [afterwards, beforehand_on_copies, by_a_module_in_inference_mode, from_a_transposed_input_in_numpy]


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("script", [*SCRIPTS, beside_other_kinds_of_tensor])
def test_the_faulty_line_comes_first(faulty, script):
    if script in (beforehand_on_copies, from_a_transposed_input_in_numpy) and not MODES_SEE_INDEXING:
        pytest.skip("this torch hides indexing from a mode")
    if script is by_a_module_in_inference_mode and not hasattr(torch.nn, "RMSNorm"):
        pytest.skip("this torch has no RMSNorm")
    first = explained(script, faulty).split("\n[mismatch]")[1]
    assert FIRST_SUSPECT in first and "at test_script_suspects.py:" in first


def test_explaining_draws_no_random_number_and_changes_no_tensor(faulty):
    kept = []

    def script():
        kept.extend(tensors())
        faulty(*kept)
        kept.extend([reference(*kept[:2]), kept[0].mul_(2).clone(), torch.get_rng_state()])
        assert torch.allclose(kept[2].float(), kept[3])

    assert FIRST_SUSPECT in explained(script)
    assert torch.equal(kept[0], kept[4]) and torch.equal(torch.get_rng_state(), kept[5])


def test_a_script_that_is_too_large_to_note_says_so(faulty, monkeypatch):
    monkeypatch.setattr(torch_log, "MAX_CALLS", 3)
    said = explained(afterwards, faulty)
    assert "No line is named as a suspect, as the script's torch calls are noted only up to 3 calls" in said


def test_a_warning_that_fails_under_strict_findings_names_the_suspect(tmp_path):
    norm = kernel_of(tmp_path, 63.0)
    with RECENT_CALLS.using(recent := RecentCalls()), using_config(RunConfig(strict_findings=True)):
        x, gamma, y = tensors()
        norm(x, gamma, y)
        assert torch.allclose(y.float(), reference(x, gamma), rtol=0.05)
        with pytest.raises(CaseError, match=r"The first suspect is this line\n +kernel: mean\["):
            check_calls(recent)


CALLER = """
def check():
    x, gamma, y = torch.randn(16, 64).bfloat16(), torch.ones(1, 64), torch.empty(16, 64, dtype=torch.bfloat16)
    expected = x.float() * (x.float().square().mean(1, True) + 0.01).rsqrt()
    norm(x, gamma, y)
    assert torch.allclose(y.float(), expected, atol=0.05)

def test_it():
    check()

if __name__ == "__main__":
    check()
"""


def test_in_a_test_and_in_a_script_and_in_their_reports(project):
    project.write(test_model=KERNEL.format(width=32.0) + CALLER, model=KERNEL.format(width=32.0) + CALLER)
    done = project.run("test_model.py", "model.py", "--scripts", "--findings-json=found.json", "--alluredir=allure")
    assert done.out.count(FIRST_SUSPECT) >= 2
    found = json.loads((project.path / "found.json").read_text())["findings"]
    firsts = {Path(each["file"]).name: each["line"] for each in found if each["values"].get("rank") == 1}
    assert firsts.keys() == {"test_model.py", "model.py"}
    for path in (project.path / "allure").glob("*-result.json"):
        message = json.loads(path.read_text())["statusDetails"]["message"].splitlines()
        assert message[0].endswith("The first suspect is this line") and "pl.div(squares, 32.0)" in message[2]
