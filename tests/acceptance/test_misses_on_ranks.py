"""Cache lines that ranks share, and a hang that needs two different launches to be late."""

import pypto.language as pl
import pypto.language.distributed as pld
import pytest
import torch
from case_kit import (
    INT32,
    assert_found,
    assert_names,
    assert_quiet,
    case,
    given,
    output,
)
from pypto.ir.distributed_compiled_program import DistributedConfig

from harness import RunConfig

ADD, SET, AT_LEAST = pld.NotifyOp.AtomicAdd, pld.NotifyOp.Set, pld.WaitCmp.Ge


def on(ranks):
    return RunConfig(distributed_config=DistributedConfig(device_ids=list(range(ranks))))


def scoreboard(stride):
    """Every rank tells every rank a number, by setting its own cell of the peer's board. Cells are `stride` apart."""

    @pl.program
    class Scoreboard:
        @pl.function(type=pl.FunctionType.Orchestration)
        def on_card(
            self,
            x: pl.Tensor[[1, 16], pl.INT32],
            y: pl.Out[pl.Tensor[[1, 4], pl.INT32]],
            board: pl.InOut[pld.DistributedTensor[[4, stride], pl.INT32]],
            arrived: pl.InOut[pld.DistributedTensor[[1, 16], pl.INT32]],
            me: pl.Scalar[pl.INT32],
        ) -> pl.Tensor[[1, 4], pl.INT32]:
            with pl.at(level=pl.Level.CORE_GROUP):
                for peer in pl.range(4):
                    pld.system.notify(board, peer, [me, 0], pl.read(x, [0, peer]), op=SET)  # at: set
                    pld.system.notify(arrived, peer, [0, 0], 1, op=ADD)
                pld.system.wait(arrived, [0, 0], 4, cmp=AT_LEAST)
                for sender in pl.range(4):
                    pl.write(y, [0, sender], pl.read(board, [sender, 0]))
            return y

        @pl.function(level=pl.Level.HOST, role=pl.Role.Orchestrator)
        def on_host(self, x: pl.Tensor[[4, 1, 16], pl.INT32], y: pl.Out[pl.Tensor[[4, 1, 4], pl.INT32]]):
            board_bytes = pld.alloc_window_buffer(256)
            arrived_bytes = pld.alloc_window_buffer(64)
            for r in pl.range(pld.world_size()):
                board = pld.window(board_bytes, [4, stride], dtype=pl.INT32)
                arrived = pld.window(arrived_bytes, [1, 16], dtype=pl.INT32)
                self.on_card(x[r], y[r], board, arrived, r, device=r)

    specs = [given("x", [4, 1, 16], torch.arange(1, 65).view(4, 1, 16), INT32), output("y", [4, 1, 4], INT32)]
    return case(Scoreboard, specs, lambda t: t["y"].copy_(t["x"][:, 0, :4].T[:, None]), config=on(4))


def test_ranks_set_cells_of_one_cache_line(test_runner):
    """A set is a scalar store that sends its whole 64-byte line back, with the neighbours' old values."""
    assert_quiet(test_runner.run(scoreboard(16)))
    assert_found(test_runner.run(scoreboard(1)), "race", __file__, "set")


def neighbours(size):
    """A rank writes a scalar to a small window of its own while its peer signals the window that was allocated next."""

    @pl.program
    class Neighbours:
        @pl.function(type=pl.FunctionType.Orchestration)
        def on_card(
            self,
            x: pl.Tensor[[1, 16], pl.INT32],
            y: pl.Out[pl.Tensor[[1, 1], pl.INT32]],
            note: pl.InOut[pld.DistributedTensor[[1, 4], pl.INT32]],
            arrived: pl.InOut[pld.DistributedTensor[[1, 4], pl.INT32]],
            me: pl.Scalar[pl.INT32],
        ) -> pl.Tensor[[1, 1], pl.INT32]:
            with pl.at(level=pl.Level.CORE_GROUP):
                pl.write(note, [0, 0], pl.read(x, [0, 0]))  # at: neighbour
                pld.system.notify(arrived, 1 - me, [0, 0], 1, op=ADD)  # at: neighbour
                pld.system.wait(arrived, [0, 0], 1, cmp=AT_LEAST)
                pl.write(y, [0, 0], pl.read(note, [0, 0]))
            return y

        @pl.function(level=pl.Level.HOST, role=pl.Role.Orchestrator)
        def on_host(self, x: pl.Tensor[[2, 1, 16], pl.INT32], y: pl.Out[pl.Tensor[[2, 1, 1], pl.INT32]]):
            note_bytes = pld.alloc_window_buffer(size)  # at: neighbour
            arrived_bytes = pld.alloc_window_buffer(size)  # at: neighbour
            for r in pl.range(pld.world_size()):
                note = pld.window(note_bytes, [1, 4], dtype=pl.INT32)
                arrived = pld.window(arrived_bytes, [1, 4], dtype=pl.INT32)
                self.on_card(x[r], y[r], note, arrived, r, device=r)

    specs = [given("x", [2, 1, 16], torch.arange(1, 33).view(2, 1, 16), INT32), output("y", [2, 1, 1], INT32)]
    return case(Neighbours, specs, lambda t: t["y"].copy_(t["x"][:, :, :1]), config=on(2))


@pytest.mark.pypto_version("2026-11")
def test_a_window_buffer_has_its_own_cache_lines_from_november_on(test_runner):
    assert_quiet(test_runner.run(neighbours(16)))


@pytest.mark.pypto_version("2026-08")
def test_two_small_windows_share_a_cache_line(test_runner):
    """Windows lie one after another at multiples of 32 bytes, so the write can undo the peer's signal."""
    assert_quiet(test_runner.run(neighbours(64)))
    assert_names(test_runner.run(neighbours(16)), __file__, "neighbour", {"race"})


def handshake(blocks):
    rows = 48 // blocks

    @pl.program
    class Handshake:
        @pl.function(type=pl.FunctionType.Orchestration)
        def card(
            self,
            x: pl.Tensor[[48, 16], pl.FP32],
            y: pl.Out[pl.Tensor[[48, 16], pl.FP32]],
            send: pl.InOut[pld.DistributedTensor[[1, 1], pl.INT32]],
            receive: pl.InOut[pld.DistributedTensor[[1, 1], pl.INT32]],
            me: pl.Scalar[pl.INT32],
        ):
            first = pl.create_tensor([1, 16], dtype=pl.FP32)
            second = pl.create_tensor([1, 16], dtype=pl.FP32)
            with pl.at(level=pl.Level.CORE_GROUP):
                first[:] = pl.mul(x[0:1, :], 2.0)
            if me == 0:
                with pl.at(level=pl.Level.CORE_GROUP):
                    second[:] = pl.mul(first, 2.0)
                    pld.system.notify(send, 1, [0, 0], 1, op=pld.NotifyOp.AtomicAdd)
            else:
                with pl.at(level=pl.Level.CORE_GROUP):
                    second[:] = pl.mul(first, 3.0)
                    pld.system.notify(send, 0, [0, 0], 1, op=pld.NotifyOp.AtomicAdd)
            for b in pl.spmd(blocks):
                pld.system.wait(receive, [0, 0], 1, cmp=pld.WaitCmp.Ge)
                y[b * rows : b * rows + rows, :] = pl.mul(x[b * rows : b * rows + rows, :], 2.0)

        @pl.function(level=pl.Level.HOST, role=pl.Role.Orchestrator)
        def host(self, x: pl.Tensor[[2, 48, 16], pl.FP32], y: pl.Out[pl.Tensor[[2, 48, 16], pl.FP32]]):
            one = pld.alloc_window_buffer([1, 1], dtype=pl.INT32)
            other = pld.alloc_window_buffer([1, 1], dtype=pl.INT32)
            send0 = pld.window(one, [1, 1], dtype=pl.INT32)
            receive0 = pld.window(other, [1, 1], dtype=pl.INT32)
            self.card(x[0], y[0], send0, receive0, 0, device=0)
            send1 = pld.window(other, [1, 1], dtype=pl.INT32)
            receive1 = pld.window(one, [1, 1], dtype=pl.INT32)
            self.card(x[1], y[1], send1, receive1, 1, device=1)

    specs = [given("x", [2, 48, 16], torch.randn), output("y", [2, 48, 16])]
    return case(Handshake, specs, lambda t: t["y"].copy_(2 * t["x"]), config=on(2))


@pytest.mark.platforms("a2a3sim")  # It has 48 vector cores.
def test_waiting_blocks_take_every_core_before_either_rank_signals(test_runner):
    assert_quiet(test_runner.run(handshake(blocks=2)))
    assert [each.code for each in test_runner.run(handshake(blocks=48)).findings] == ["deadlock.no-free-core"]
