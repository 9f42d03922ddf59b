import pytest

KIT = """
import pytest
import torch
from harness import DataType, PTOTestCase, TensorSpec


class Scale(PTOTestCase):
    "The golden doubles, so any other factor fails."

    is_pypto = True

    def __init__(self, factor=2, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def define_tensors(self):
        return [TensorSpec("x", [8], DataType.FP32, torch.randn), TensorSpec("y", [8], DataType.FP32, is_output=True)]

    def get_program(self):
        factor = self.factor

        def scale(x, y):
            y.copy_(factor * x)

        scale.is_pypto = self.is_pypto  # Read by `plain_engines`.
        return scale

    def compute_expected(self, tensors, params=None):
        tensors["y"][:] = 2 * tensors["x"]
"""


@pytest.fixture
def suite(project, plain_engines, monkeypatch):
    """A project with the module `kit`, on engines that run in this process. `configs` lists what was compiled."""
    monkeypatch.setenv("PYTEST_ADDOPTS", "--assert=plain -p no:benchmark")  # Each run starts sooner.
    project.write(kit=KIT)
    project.configs = plain_engines
    return project
