"""Cases typed as in February 2026: numbered memories, four-argument stores, outputs left out of calls."""

import struct

import pypto.language as pl
import pytest
import torch
from case_kit import INT32, INT64, Case, assert_clean, assert_found, given, output


def product_program():
    @pl.program
    class Product:
        @pl.function(type=pl.FunctionType.InCore)
        def product(
            self,
            a: pl.Tensor[[16, 32], pl.FP32],
            b: pl.Tensor[[32, 48], pl.FP32],
            c: pl.Tensor[[16, 48], pl.FP32],
        ) -> pl.Tensor[[16, 48], pl.FP32]:
            left = pl.move(pl.load(a, [0, 0], [16, 32], target_memory=2), target_memory=3)
            right = pl.move(pl.load(b, [0, 0], [32, 48], target_memory=2), target_memory=4)
            stored = pl.l0c_store(pl.matmul(left, right), [0, 0], [16, 48], c)
            return stored

        @pl.function(type=pl.FunctionType.Orchestration)
        def entry(
            self, a: pl.Tensor[[16, 32], pl.FP32], b: pl.Tensor[[32, 48], pl.FP32]
        ) -> pl.Tensor[[16, 48], pl.FP32]:
            answer = self.product(a, b)
            return answer

    return Product


def test_output_left_out_of_the_call(test_runner):
    def golden(t):
        t["c"][:] = t["a"] @ t["b"]

    specs = [given("a", [16, 32], torch.rand), given("b", [32, 48], torch.rand), output("c", [16, 48])]
    assert_clean(test_runner.run(Case(product_program, specs, golden)))


def scale_program():
    @pl.program
    class Scale:
        @pl.function(type=pl.FunctionType.InCore)
        def scale(
            self, x: pl.Tensor[[16, 32], pl.FP32], factor: pl.Scalar[pl.FP32], y: pl.Tensor[[16, 32], pl.FP32]
        ) -> pl.Tensor[[16, 32], pl.FP32]:
            scaled = pl.muls(pl.load(x, [0, 0], [16, 32], target_memory=1), factor)
            stored = pl.store(scaled, [0, 0], [16, 32], y)
            return stored

        @pl.function(type=pl.FunctionType.Orchestration)
        def entry(
            self, x: pl.Tensor[[16, 32], pl.FP32], config: pl.Tensor[[1], pl.INT32]
        ) -> pl.Tensor[[16, 32], pl.FP32]:
            factor: pl.Scalar[pl.FP32] = pl.tensor.read(config, [0])
            y = self.scale(x, factor)
            return y

    return Scale


def test_float_packed_into_an_int32_arrives_as_its_bits(test_runner):
    def golden(t):
        t["y"][:] = t["x"] * 0.375

    (bits,) = struct.unpack("i", struct.pack("f", 0.375))
    specs = [given("x", [16, 32], torch.randn), given("config", [1], bits, INT32), output("y", [16, 32])]
    assert_clean(test_runner.run(Case(scale_program, specs, golden)))


def flagged_program():
    @pl.program
    class Flagged:
        @pl.function(type=pl.FunctionType.InCore)
        def step(
            self,
            x: pl.Tensor[[16, 32], pl.FP32],
            total: pl.Tensor[[16, 32], pl.FP32],
            publish: pl.Scalar[pl.BOOL],
            y: pl.Tensor[[16, 32], pl.FP32],
        ) -> tuple[pl.Tensor[[16, 32], pl.FP32], pl.Tensor[[16, 32], pl.FP32]]:
            summed = pl.add(
                pl.load(x, [0, 0], [16, 32], target_memory=1), pl.load(total, [0, 0], [16, 32], target_memory=1)
            )
            kept = pl.store(summed, [0, 0], [16, 32], total)
            if publish:
                shown = pl.store(summed, [0, 0], [16, 32], y)
            else:
                blank = pl.create_tile([16, 32], dtype=pl.FP32, target_memory=1)  # at: blank
                shown = pl.store(blank, [0, 0], [16, 32], y)  # at: blank
            return kept, shown

        @pl.function(type=pl.FunctionType.Orchestration)
        def entry(
            self, x: pl.Tensor[[16, 32], pl.FP32], config: pl.Tensor[[2], pl.INT64], total: pl.Tensor[[16, 32], pl.FP32]
        ) -> tuple[pl.Tensor[[16, 32], pl.FP32], pl.Tensor[[16, 32], pl.FP32]]:
            publish: pl.Scalar[pl.INT64] = pl.tensor.read(config, [1])
            total, y = self.step(x, total, publish)
            return total, y

    return Flagged


def flagged_case(config):
    def golden(t):
        t["total"] += t["x"]
        t["y"][:] = t["total"] if t["config"][1] else 0.0

    specs = [
        given("x", [16, 32], torch.randn),
        given("config", [2], config, INT64),
        output("total", [16, 32], init=0.25),
        output("y", [16, 32]),
    ]
    return Case(flagged_program, specs, golden)


@pytest.mark.parametrize(
    "config",
    [[0, 1], torch.tensor([0, 1]), lambda shape: [0, 1], lambda: torch.tensor([0, 1])],
    ids=["list", "tensor", "takes-shape", "takes-nothing"],
)
def test_every_spelling_of_init_value(test_runner, config):
    assert_clean(test_runner.run(flagged_case(config)))


def test_a_fresh_tile_is_not_zeros(test_runner):
    assert_found(test_runner.run(flagged_case([0, 0])), "uninitialized", __file__, "blank")
