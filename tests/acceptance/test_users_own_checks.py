"""Tests with a tolerance of their own. Scripts that do their own comparing are in tests/debug."""

import pypto.language as pl
import torch
from case_kit import BF16, assert_clean, assert_found, assert_noticed, assert_quiet, case, given, jit, output, xy

from harness import DataType, RunConfig, TensorSpec, compare

LOOSE = RunConfig(rtol=1e-2, atol=1e-2)


def softmax(gain):
    @jit
    def kernel(x: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            e = pl.exp(pl.row_expand_sub(x, pl.row_max(x)))
            y[:] = pl.mul(pl.row_expand_div(e, pl.row_sum(e)), gain)
        return y

    return xy(kernel, lambda x: x.softmax(-1), (16, 512), init=torch.rand, config=LOOSE)


def test_an_absolute_tolerance_does_not_excuse_a_large_fault_of_logic(test_runner):
    assert_clean(test_runner.run(softmax(1.0)))
    assert_found(test_runner.run(softmax(1.25)), "mismatch")


def scaled(gain):
    @jit
    def kernel(x: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.cast(pl.mul(pl.exp(pl.cast(x, pl.FP32)), gain), pl.BF16)
        return y

    specs = [given("x", [16, 256], torch.randn, BF16), output("y", [16, 256], BF16)]
    return case(kernel, specs, lambda t: t["y"].copy_(t["x"].float().exp()), config=RunConfig(rtol=2e-2, atol=2e-2))


def test_a_difference_of_logic_that_the_tolerance_allows_passes_and_is_told(test_runner):
    assert_quiet(test_runner.run(scaled(1.0)))
    result = test_runner.run(scaled(1.005))
    assert_clean(result)
    assert_noticed(result, "logic")


def rows(last):
    @jit
    def kernel(x: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[0:127, :] = pl.sqrt(x[0:127, :])
            y[127:128, :] = pl.mul(pl.sqrt(x[127:128, :]), last)
        return y

    y = TensorSpec("y", [128, 64], DataType.FP32, is_output=True, compare=compare.outliers(0.01, cap=1))
    return case(kernel, [given("x", [128, 64], torch.rand), y], lambda t: t["y"].copy_(t["x"].sqrt()), config=LOOSE)


def test_a_share_of_outliers_does_not_excuse_a_row_of_zeros(test_runner):
    assert_clean(test_runner.run(rows(1.0)))
    assert_found(test_runner.run(rows(0.0)), "mismatch")
