"""The tensors of a failed result, and the explanation of a test or a script that made direct calls."""

import gc
import sys
import weakref

import pytest
import torch
from debugkit import in_kernel, noise, run

from harness.cli import main
from harness.debug import kept


def test_only_a_failed_result_keeps_its_tensors():
    inputs = []

    def golden(t):
        inputs.append(weakref.ref(expected := -t["x"]))
        return expected

    passed = run(in_kernel("y[:] = pl.neg(x)"), golden)
    gc.collect()
    assert passed.passed and (passed.inputs, passed.expected, passed.actual) == (None, None, None)
    assert not any(each() is not None for each in inputs)
    failed, x = run(in_kernel("y[:] = x[:, :]"), golden), noise(16, 32)
    assert torch.equal(failed.inputs["x"], x) and torch.equal(failed.actual["y"], x)
    assert torch.equal(failed.expected["y"], -x) and "tensor(" not in repr(failed)


KERNELS = """
    import sys

    import pypto.language as pl
    import torch

    @pl.jit
    def root(x: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            roots = pl.sqrt(x)
            y[:] = roots
        return y

    @pl.jit
    def double(y: pl.InOut[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.mul(y[:, :], 2.0)
        return y

    def roots(spike):
        x, y = torch.ones(16, 32), torch.zeros(16, 32)
        x[2, 7] = spike
        root(x, y)
        double(y)
        return x, y
    """
TESTS = """
    def test_nan():
        assert roots(-4.0)[1].isfinite().all()

    def test_assert_close():
        x, y = roots(9.0)
        torch.testing.assert_close(y, 2 * x)

    def test_allclose():
        x, y = roots(9.0)
        assert torch.allclose(y, 2 * x)

    def test_nothing_expected():
        assert roots(9.0)[1].max() < 3

    def test_something_else():
        x, y = roots(9.0)
        expected = 2 * x.sqrt()
        assert expected.dim() == 3

    def test_input_changed():
        x, y = roots(-4.0)
        x.fill_(1)
        assert y.isfinite().all()
    """


def failures(project):
    return {each.nodeid.partition("::")[2]: each.longreprtext for each in project.run().reports if each.failed}


def test_a_failed_test_gets_the_explanation_of_its_direct_calls(project):
    project.write(test_calls=KERNELS + TESTS)
    said = {name: text.partition("- pto-harness -")[2] for name, text in failures(project).items()}
    assert "After the call of 'root' at test_calls.py:23, y[2, 7] is nan" in said["test_nan"]
    assert "the NaN in y[2, 7] was born here: sqrt(-4) is nan" in said["test_nan"]
    assert "y[2, 7] is 6, and is compared with 18 at test_calls.py:" in said["test_assert_close"]
    assert "y[2, 7] is 6, and is compared with 18" in said["test_allclose"]
    assert all(
        "mul(3, 2) = 6" in said[name] for name in ("test_assert_close", "test_allclose", "test_nothing_expected")
    )
    assert not said["test_something_else"]
    assert "sqrt(-4) is nan" in said["test_input_changed"]


UNCLEAR = """
    @pl.jit
    def two(x: pl.Tensor, y: pl.Out[pl.Tensor], z: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.neg(x)
            z[:] = pl.abs(x)
        return y, z

    @pl.jit
    def half(x: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[0:8, :] = pl.neg(x[0:8, :])
        return y

    def test_two():
        x, y, z = torch.ones(16, 32), torch.zeros(16, 32), torch.zeros(16, 32)
        two(x, y, z)
        assert y.min() > 0

    def test_half():
        x, y = torch.ones(16, 32), torch.zeros(16, 32)
        half(x, y)
        assert y.isfinite().all()
    """


def test_no_sound_element_is_blamed_on_a_guess(project):
    project.write(test_calls=KERNELS + UNCLEAR)
    said = failures(project)
    assert set(said) == {"test_two", "test_half"} and not any("[mismatch]" in text for text in said.values())


def test_a_call_that_is_too_large_to_keep_says_so(project, monkeypatch):
    monkeypatch.setattr(kept, "MAX_BYTES", 100)
    project.write(test_calls=KERNELS + TESTS.partition("\n\n")[0])
    assert "There is no explanation of the call of 'double'" in failures(project)["test_nan"]


SCRIPT = """
    if __name__ == "__main__":
        x, y = roots(9.0)
        reference = 2 * x
        sys.exit(not torch.allclose(y, reference))
    """


@pytest.mark.parametrize(
    ("line", "status", "shown"), [(10, 1, "roots: FP32 [16, 32], from 1 to 3"), (3, 2, "script.py:10")]
)
def test_a_script_is_explained_and_probed(project, monkeypatch, capsys, line, status, shown):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path[:])
    project.write(script=KERNELS + SCRIPT)
    assert main(["run", "--probe", f"script.py:{line}", "script.py"]) == status
    said = capsys.readouterr().err
    assert shown in said and "y[2, 7] is 6, and is compared with 18 at script.py" in said and "mul(3, 2) = 6" in said
