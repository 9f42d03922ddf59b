"""Faults that people hit on cards. Each has a sound twin that must pass."""

import pypto.language as pl
import pytest
import torch
from case_kit import BF16, INT32, Case, assert_clean, assert_found, given, output

from harness import RunConfig


def rows_case(blocks, rows=48, **kwargs):
    """Negate `blocks` blocks of 16 rows, one task a block."""

    def build():
        @pl.program
        class Rows:
            @pl.function(type=pl.FunctionType.InCore)
            def negate(
                self, x: pl.Tensor[[16, 32], pl.FP32], y: pl.Out[pl.Tensor[[16, 32], pl.FP32]]
            ) -> pl.Tensor[[16, 32], pl.FP32]:
                return pl.store(pl.neg(pl.load(x, [0, 0], [16, 32])), [0, 0], y)

            @pl.function(type=pl.FunctionType.Orchestration)
            def entry(
                self, x: pl.Tensor[[rows, 32], pl.FP32], y: pl.Out[pl.Tensor[[rows, 32], pl.FP32]]
            ) -> pl.Tensor[[rows, 32], pl.FP32]:
                for block in pl.range(blocks):
                    source = pl.slice(x, [16, 32], [block * 16, 0])
                    target = pl.slice(y, [16, 32], [block * 16, 0])
                    _done = self.negate(source, target)
                return y

        return Rows

    def golden(t):
        t["y"][:] = -t["x"]

    def zero_tail():
        x = torch.randn(rows, 32)
        x[-16:] = 0.0  # A zeroed output buffer would hide the missing block.
        return x

    return Case(build, [given("x", [rows, 32], zero_tail), output("y", [rows, 32])], golden, **kwargs)


def test_all_rows_written(test_runner):
    assert_clean(test_runner.run(rows_case(3)))


def test_last_block_never_written(test_runner):
    assert_found(test_runner.run(rows_case(2)), "unwritten")


def test_whole_graph_fits_the_window(test_runner):
    config = RunConfig(runtime="host_build_graph", ring_task_window=128)
    assert_clean(test_runner.run(rows_case(100, rows=1600, config=config)))


def test_whole_graph_exceeds_the_window(test_runner):
    result = test_runner.run(
        rows_case(100, rows=1600, config=RunConfig(runtime="host_build_graph", ring_task_window=64))
    )
    assert_found(result, "ring")
    assert "ring_task_window" in result.error and "128" in result.error


def test_ring_runtime_reclaims_the_same_graph(test_runner):
    config = RunConfig(runtime="tensormap_and_ringbuffer", ring_task_window=64)
    assert_clean(test_runner.run(rows_case(100, rows=1600, config=config)))


def page_case(page):
    def build():
        @pl.program
        class Page:
            @pl.function(type=pl.FunctionType.InCore)
            def fetch(
                self,
                pool: pl.Tensor[[64, 32], pl.FP32],
                table: pl.Tensor[[1], pl.INT32],
                y: pl.Out[pl.Tensor[[16, 32], pl.FP32]],
            ) -> pl.Tensor[[16, 32], pl.FP32]:
                row = pl.cast(pl.read(table, [0]), pl.INDEX) * 16
                tile = pl.load(pool, [row, 0], [16, 32])  # at: page
                return pl.store(tile, [0, 0], y)

            @pl.function(type=pl.FunctionType.Orchestration)
            def entry(
                self,
                pool: pl.Tensor[[64, 32], pl.FP32],
                table: pl.Tensor[[1], pl.INT32],
                y: pl.Out[pl.Tensor[[16, 32], pl.FP32]],
            ) -> pl.Tensor[[16, 32], pl.FP32]:
                y = self.fetch(pool, table, y)
                return y

        return Page

    def golden(t):
        t["y"][:] = t["pool"].view(4, 16, 32)[page % 4]

    return Case(
        build, [given("pool", [64, 32], torch.randn), given("table", [1], page, INT32), output("y", [16, 32])], golden
    )


def test_last_page(test_runner):
    assert_clean(test_runner.run(page_case(3)))


@pytest.mark.parametrize("page", [4, -1])
def test_page_outside_the_pool(test_runner, page):
    assert_found(test_runner.run(page_case(page)), "out-of-bounds", __file__, "page")


def accumulate_case(clear):
    def build():
        @pl.program
        class Accumulate:
            @pl.function(type=pl.FunctionType.InCore)
            def zero(self, acc: pl.Out[pl.Tensor[[16, 32], pl.FP32]]) -> pl.Tensor[[16, 32], pl.FP32]:
                return pl.store(pl.tile.full([clear, 32], dtype=pl.FP32, value=0.0), [0, 0], acc)

            @pl.function(type=pl.FunctionType.InCore)
            def finish(
                self,
                x: pl.Tensor[[16, 32], pl.FP32],
                acc: pl.Tensor[[16, 32], pl.FP32],
                y: pl.Out[pl.Tensor[[16, 32], pl.FP32]],
            ) -> pl.Tensor[[16, 32], pl.FP32]:
                before = pl.load(acc, [0, 0], [16, 32])  # at: scratch
                return pl.store(pl.add(before, pl.load(x, [0, 0], [16, 32])), [0, 0], y)  # at: scratch

            @pl.function(type=pl.FunctionType.Orchestration)
            def entry(
                self, x: pl.Tensor[[16, 32], pl.FP32], y: pl.Out[pl.Tensor[[16, 32], pl.FP32]]
            ) -> pl.Tensor[[16, 32], pl.FP32]:
                acc = pl.create_tensor([16, 32], dtype=pl.FP32)  # at: scratch
                acc = self.zero(acc)
                y = self.finish(x, acc, y)
                return y

        return Accumulate

    return Case(build, [given("x", [16, 32], torch.randn), output("y", [16, 32])], lambda t: t["y"].copy_(t["x"]))


def test_scratch_cleared(test_runner):
    assert_clean(test_runner.run(accumulate_case(16)))


def test_scratch_half_cleared(test_runner):
    assert_found(test_runner.run(accumulate_case(8)), "uninitialized", __file__, "scratch")


def sum_case(rows, dtype=pl.FP32, spec_dtype=None, **kwargs):
    def build():
        @pl.program
        class Sum:
            @pl.function(type=pl.FunctionType.InCore)
            def total(
                self,
                a: pl.Tensor[[rows, 256], dtype],
                b: pl.Tensor[[rows, 256], dtype],
                y: pl.Out[pl.Tensor[[rows, 256], dtype]],
            ) -> pl.Tensor[[rows, 256], dtype]:
                first = pl.load(a, [0, 0], [rows, 256])
                second = pl.load(b, [0, 0], [rows, 256])
                both = pl.add(first, second)  # at: add
                return pl.store(both, [0, 0], y)

            @pl.function(type=pl.FunctionType.Orchestration)
            def entry(
                self,
                a: pl.Tensor[[rows, 256], dtype],
                b: pl.Tensor[[rows, 256], dtype],
                y: pl.Out[pl.Tensor[[rows, 256], dtype]],
            ) -> pl.Tensor[[rows, 256], dtype]:
                y = self.total(a, b, y)
                return y

        return Sum

    extra = {"dtype": spec_dtype} if spec_dtype else {}
    specs = [
        given("a", [rows, 256], torch.randn, **extra),
        given("b", [rows, 256], torch.randn, **extra),
        output("y", [rows, 256], **extra),
    ]
    return Case(build, specs, lambda t: t["y"].copy_(t["a"] + t["b"]), **kwargs)


@pytest.mark.parametrize(("rows", "platform"), [(88, "a2a3sim"), (112, "a5sim")])
def test_tiles_fit_once_buffers_are_reused(test_runner, rows, platform):
    assert_clean(test_runner.run(sum_case(rows, platform=platform)))


def test_tiles_exceed_the_vector_buffer(test_runner):
    assert_found(test_runner.run(sum_case(112, platform="a2a3sim")), "capacity")


def test_a5_adds_bf16(test_runner):
    assert_clean(test_runner.run(sum_case(16, pl.BF16, BF16, platform="a5sim")))


def test_a2a3_cannot_add_bf16(test_runner):
    assert_found(test_runner.run(sum_case(16, pl.BF16, BF16, platform="a2a3sim")), "dtype", __file__, "add")


@pl.jit
def ordered(x: pl.Tensor[[16, 32], pl.FP32], y: pl.Out[pl.Tensor[[16, 32], pl.FP32]]):
    middle = pl.create_tensor([16, 32], dtype=pl.FP32)
    with pl.manual_scope():
        with pl.at(level=pl.Level.CORE_GROUP) as producer:
            middle[:] = pl.add(x, x)
        with pl.at(level=pl.Level.CORE_GROUP, deps=[producer]) as _consumer:
            y[:] = pl.add(middle, middle)
    return y


@pl.jit
def unordered(x: pl.Tensor[[16, 32], pl.FP32], y: pl.Out[pl.Tensor[[16, 32], pl.FP32]]):
    middle = pl.create_tensor([16, 32], dtype=pl.FP32)
    with pl.manual_scope():
        with pl.at(level=pl.Level.CORE_GROUP) as _producer:  # at: edge
            middle[:] = pl.add(x, x)  # at: edge
        with pl.at(level=pl.Level.CORE_GROUP) as _consumer:  # at: edge
            y[:] = pl.add(middle, middle)  # at: edge
    return y


def quadruple_case(program):
    return Case(
        lambda: program, [given("x", [16, 32], torch.randn), output("y", [16, 32])], lambda t: t["y"].copy_(4 * t["x"])
    )


def test_manual_scope_with_its_edge(test_runner):
    assert_clean(test_runner.run(quadruple_case(ordered)))


def test_manual_scope_without_its_edge(test_runner):
    assert_found(test_runner.run(quadruple_case(unordered)), "race", __file__, "edge")


@pl.jit
def fresh_buffers(x: pl.Tensor[[64, 32], pl.FP32], y: pl.Out[pl.Tensor[[64, 32], pl.FP32]]):
    for row in pl.range(0, 64, 16):
        staging = pl.create_tensor([16, 32], dtype=pl.FP32)
        with pl.at(level=pl.Level.CORE_GROUP):
            staging[:] = pl.mul(x[row : row + 16, :], 2.0)
        with pl.at(level=pl.Level.CORE_GROUP):
            y[row : row + 16, :] = pl.mul(staging, 2.0)
    return y


@pl.jit
def one_buffer(x: pl.Tensor[[64, 32], pl.FP32], y: pl.Out[pl.Tensor[[64, 32], pl.FP32]]):
    staging = pl.create_tensor([16, 32], dtype=pl.FP32)
    for row in pl.range(0, 64, 16):
        with pl.at(level=pl.Level.CORE_GROUP):  # at: overtake
            staging[:] = pl.mul(x[row : row + 16, :], 2.0)  # at: overtake
        with pl.at(level=pl.Level.CORE_GROUP):  # at: overtake
            y[row : row + 16, :] = pl.mul(staging, 2.0)  # at: overtake
    return y


def staged_case(program):
    return Case(
        lambda: program, [given("x", [64, 32], torch.randn), output("y", [64, 32])], lambda t: t["y"].copy_(4 * t["x"])
    )


def test_a_staging_buffer_for_each_round(test_runner):
    assert_clean(test_runner.run(staged_case(fresh_buffers)))


def test_next_write_can_overtake_the_read(test_runner):
    assert_found(test_runner.run(staged_case(one_buffer)), "race", __file__, "overtake")
