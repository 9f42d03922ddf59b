import numpy as np
import pytest
import torch

from harness import DataType, TensorSpec
from harness.verdict import golden, run_golden


@pytest.mark.parametrize("make", [lambda: torch.ones(4, 8), lambda: torch.from_numpy(np.ones((4, 8), np.float32))])
@pytest.mark.parametrize("scribble", [lambda x: x[1:].mul_(3), lambda x: x.numpy().fill(3)])
def test_a_copy_on_write_is_private_too(monkeypatch, make, scribble):
    monkeypatch.setattr(golden, "COPY_ON_WRITE_BYTES", 0)

    def compute(tensors):
        scribble(tensors["x"])
        tensors["y"][:] = tensors["x"]

    tensors = {"x": make(), "y": torch.zeros(4, 8)}
    specs = [TensorSpec("x", [4, 8], DataType.FP32), TensorSpec("y", [4, 8], DataType.FP32, is_output=True)]
    assert (run_golden(compute, tensors, specs).expected["y"][1:] == 3).all()
    assert (tensors["x"] == 1).all() and (tensors["y"] == 0).all()
