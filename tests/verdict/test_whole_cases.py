"""The verdict as a case meets it: through the runner and the embedded engine."""

import re
from pathlib import Path

import numpy as np
import pypto.language as pl
import torch

from harness import DataType, PTOTestCase, TensorSpec, TestRunner, cast, compare


class Detour(PTOTestCase):
    """Triples FP32 values by way of BF16."""

    def define_tensors(self):
        return [
            TensorSpec("x", [16, 64], DataType.FP32, torch.randn, compare=self.params.get("compare_input")),
            TensorSpec("y", [16, 64], DataType.FP32, is_output=True, compare=self.params.get("compare")),
        ]

    def get_program(self):
        @pl.program
        class Program:
            @pl.function(type=pl.FunctionType.InCore)
            def triple(
                self, x: pl.Tensor[[16, 64], pl.FP32], y: pl.Out[pl.Tensor[[16, 64], pl.FP32]]
            ) -> pl.Tensor[[16, 64], pl.FP32]:
                narrow = pl.cast(pl.load(x, [0, 0], [16, 64]), target_type=pl.BF16)
                return pl.store(pl.mul(pl.cast(narrow, target_type=pl.FP32), 3.0), [0, 0], y)

            @pl.function(type=pl.FunctionType.Orchestration)
            def entry(
                self, x: pl.Tensor[[16, 64], pl.FP32], y: pl.Out[pl.Tensor[[16, 64], pl.FP32]]
            ) -> pl.Tensor[[16, 64], pl.FP32]:
                y = self.triple(x, y)
                return y

        return Program

    def compute_expected(self, tensors, params=None):
        x = cast(tensors["x"], DataType.BF16).float() if self.params.get("mirrored") else tensors["x"]
        tensors["y"][:] = x * 3
        tensors["y"][5:] += self.params.get("offset", 0)


def run(**params):
    return TestRunner().run(Detour(params=params))


def test_a_cast_coarser_than_the_case_is_named_and_passes_once_the_golden_has_it():
    result = run()
    line = int(re.search(r"test_whole_cases\.py:(\d+): a cast to BF16", result.error)[1])
    assert "target_type=pl.BF16" in Path(__file__).read_text().splitlines()[line - 1]
    assert result.timings["tolerance"] > 0
    assert run(mirrored=True).passed


def test_a_spec_chooses_its_comparator():
    assert not run(mirrored=True, offset=1).passed
    assert run(mirrored=True, offset=1, compare=compare.region(np.s_[:5, :17])).passed
    assert [f.kind for f in run(compare_input=compare.ulp(1)).findings] == ["signature"]


def test_no_case_of_our_suite_sets_a_tolerance():
    files = list((Path(__file__).parents[2] / "st").rglob("*.py"))
    assert files and not [file for file in files if re.search(r"\b[ra]tol\b|compare=", file.read_text())]


@pl.jit
def column_sums(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        pl.store(pl.col_sum(pl.load(x, [0, 0], [512, 128])), [0, 0], y)
    return y


class ColumnSums(PTOTestCase):
    def define_tensors(self):
        return [
            TensorSpec("x", [512, 128], DataType.FP16, torch.randn),
            TensorSpec("y", [1, 128], DataType.FP16, is_output=True),
        ]

    def get_program(self):
        return column_sums

    def compute_expected(self, tensors, params=None):
        tensors["y"][:] = tensors["x"].sum(0)


def test_a_sum_that_rounds_inside_one_instruction_is_blamed():
    assert "a narrow accumulator: `col_sum` rounds to FP16" in TestRunner().run(ColumnSums()).error
