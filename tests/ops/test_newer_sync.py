"""What came after August 2026 for the order of work inside a core, and between the cores of a cluster."""

import pytest
import torch
from corekit import A, B, finds, gives, group, kernel
from opkit import covers, execute

from harness import DataType, RunConfig, TensorSpec, TestRunner, st
from harness.language.source import parse

FLAG = "pl.system.{}_flag(pl.PipeType.MTE2, pl.PipeType.V, {})"
COPY = "out = pl.store(pl.load(a, [0, 0], [32, 32]), [0, 0], out)"


def copying(*lines, **options):
    return kernel("\n".join([*lines, COPY]), **options)


@covers("system.barrier", "system.set_flag", "system.wait_flag")
def test_each_wait_for_a_flag_needs_a_set_of_its_own():
    sets, waits = FLAG.format("set", 1), FLAG.format("wait", 1)
    gives(copying(sets, waits, "pl.system.barrier(pipe=pl.PipeType.ALL)"), A)
    gives(copying(waits, sets), A)
    finds(copying(sets, waits, waits), "deadlock", "wait_flag", "flag 1 from MTE2 to V")
    finds(copying(FLAG.format("set", 2), waits), "deadlock", "wait_flag")
    finds(copying(FLAG.format("set", 8)), "out-of-bounds", "set_flag", "0 to 7")


def test_a_barrier_cannot_stand_in_a_pipeline():
    barrier = "    pl.system.barrier(pipe=pl.PipeType.V)"
    gives(copying("for _ in pl.range(2):", barrier), A)
    finds(copying("for _ in pl.pipeline(2, stage=2):", barrier), "syntax", "barrier", "pl.pipeline")


@covers("system.get_buf", "system.rls_buf")
def test_a_buffer_id_is_released_before_it_is_taken_again():
    takes, releases = (f"pl.system.{each}_buf(3, pipe=pl.PipeType.V)" for each in ("get", "rls"))
    gives(copying(takes, releases, takes, releases, arch="a5"), A)
    finds(copying(takes, takes, arch="a5"), "deadlock", "get_buf", "release of buffer 3")
    finds(copying(takes), "unsupported", "get_buf", "only a5")


PRODUCT = """
left = pl.move(pl.load(a, [0, 0], [32, 32], target_memory=pl.Mem.Mat), target_memory=pl.Mem.Left)
right = pl.move(pl.load(b, [0, 0], [32, 32], target_memory=pl.Mem.Mat), target_memory=pl.Mem.Right)
product = pl.matmul(left, right)
"""


@covers("system.set_intra_block", "system.wait_intra_block")
def test_the_cube_tells_each_lane_by_an_event_of_its_own():
    def handover(*events):
        sets = "".join(f"\npl.system.set_intra_block({each}, pipe=pl.PipeType.FIX)" for each in events)
        vector = """
            row = pl.tile.get_subblock_idx() * 16
            pl.system.wait_intra_block(1, pipe=pl.PipeType.MTE2)
            out = pl.store(pl.load(tmp, [row, 0], [16, 32]), [row, 0], out)
            """
        cube = f"{PRODUCT}tmp = pl.store(product, [0, 0], tmp){sets}"
        return group(cube, vector, '{"dual_aiv_dispatch": True}', arch="a5")

    gives(handover(1, 17), A @ B)
    assert handover(1).kinds == {"deadlock"}


def converting(cube, vector=None, popped="BF16", arch="a5", product=PRODUCT):
    return group(
        f"""pl.aic_initialize_pipe(dir_mask=1, slot_size=2048, {cube}){product}pl.tpush_to_aiv(product, split=0)""",
        f"""
        pl.aiv_initialize_pipe(pl.reserve_buffer(name="down", size=16384), dir_mask=1, slot_size=2048, {vector or cube})
        got = pl.tpop_from_aic(shape=[32, 32], dtype=pl.{popped})
        out = pl.store(pl.cast(got, pl.FP32), [0, 0], out)
        pl.tfree_to_aic(got)
        """,
        arch=arch,
    )


def test_a_pipe_rectifies_and_narrows_a_product():
    gives(converting("c2v_dtype=pl.BF16"), (A @ B).bfloat16().float())
    gives(converting("c2v_dtype=pl.BF16, pre_relu=True"), (A @ B).relu().bfloat16().float())
    finds(converting("c2v_dtype=pl.BF16", popped="FP16"), "signature", "tpop_from_aic")
    finds(converting("c2v_dtype=pl.BF16, pre_relu=True", "c2v_dtype=pl.BF16"), "signature", "aiv_init", "pre_relu")


def epilogue(quant, relu="no_relu", layout="nz2nd"):
    return "acc_push_epilogue=" + repr({"layout": layout, "quant": quant, "relu": relu})


@covers("pl.set_quant_scalar")
def test_a_pipe_scales_after_its_relu():
    scaling, sets = epilogue("qf322f16_pre_scalar", "normal_relu"), "pl.set_quant_scalar(pl.const(-0.5, pl.FP32))\n"
    gives(converting(scaling, popped="FP16", product=PRODUCT + sets), ((A @ B).relu() * -0.5).half().float())
    gives(converting(epilogue("f32_bf16")), (A @ B).bfloat16().float())
    finds(converting(scaling, popped="FP16"), "signature", "tpush_to_aiv", "call pl.set_quant_scalar first")
    finds(converting(epilogue("f32_bf16"), product=PRODUCT + sets), "syntax", "set_quant_scalar", "'deqf16_scalar'")
    finds(converting(epilogue("deqf16_scalar"), popped="FP16", product=PRODUCT + sets), "signature", "tpush", "INT32")
    finds(converting(epilogue("f32_bf16"), epilogue("f32_bf16", "normal_relu")), "signature", "aiv_init", "normal_relu")
    assert "takes only 'no_convert'" in converting(epilogue("f32_bf16", layout="nz2nz")).text


COLUMN_SCALES = """
def make():
    @pl.jit.aic
    def cube(a: pl.Tensor, words: pl.Tensor):
        pl.aic_initialize_pipe(pl.import_peer_buffer(name="down", peer_func="vector"), dir_mask=1,
                               slot_size=2048, {0})
        pl.set_quant_vector(pl.move(pl.load(words, [0, 0], [1, 32], target_memory=pl.Mem.Mat), pl.Mem.Scaling))
        tile = pl.load(a, [0, 0], [32, 32], target_memory=pl.Mem.Mat)
        pl.tpush_to_aiv(pl.matmul(tile, tile), split=0)

    @pl.jit.aiv
    def vector(out: pl.Out[pl.Tensor]):
        pl.aiv_initialize_pipe(pl.reserve_buffer(name="down", size=16384), dir_mask=1,
                               slot_size=2048, {0})
        got = pl.tpop_from_aic(shape=[32, 32], dtype=pl.FP16)
        pl.store(got, [0, 0], out)
        pl.tfree_to_aic(got)
        return out

    @pl.jit.incore(level=pl.Level.CORE_GROUP)
    def both(a: pl.Tensor, words: pl.Tensor, out: pl.Out[pl.Tensor]):
        cube(a, words)
        return vector(out)

    @pl.jit
    def main(a: pl.Tensor, words: pl.Tensor, out: pl.Out[pl.Tensor]):
        return both(a, words, out)

    return main

main = make()
"""


@covers("pl.set_quant_vector")
def test_a_pipe_scales_each_column_and_a_wide_run_follows_it():
    a, scales = (A * 20).to(torch.int8), torch.linspace(0.001, 0.01, 32)[None]
    tensors = {"a": a, "words": scales.view(torch.int32).long(), "out": torch.zeros(32, 32).half()}
    program = parse(COLUMN_SCALES.format(epilogue("deqf16_vec")))

    def case(gain):
        return st.case(program, inputs=tensors, golden=lambda t: t["a"].float() @ t["a"].float() * scales * gain)

    gives(execute(program, case(1).tensors, tensors, "a5"), (a.float() @ a.float() * scales).half())
    assert [TestRunner(RunConfig(platform="a5sim")).run(case(gain)).passed for gain in (1, 1.01)] == [True, False]


TYPED = """
def side(a: pl.Tensor, out: pl.Out[pl.Tensor], on_cube: pl.constexpr):
    if on_cube:
        pl.aic_initialize_pipe(pl.import_peer_buffer(name="down", peer_func="{peer}"), dir_mask=1, slot_size=4096)
        tile = pl.load(a, [0, 0], [32, 32], target_memory=pl.Mem.Mat)
        pl.tpush_to_aiv(pl.matmul(pl.move(tile, pl.Mem.Left), pl.move(tile, pl.Mem.Right)), split=0)
    else:
        pl.aiv_initialize_pipe(pl.reserve_buffer(name="down", size=32768), dir_mask=1, slot_size=4096)
        got = pl.tpop_from_aic(shape=[32, 32], dtype=pl.FP32)
        pl.store(got, [0, 0], out)
        pl.tfree_to_aic(got)
    return out

def make():
    producer, consumer = pl.jit.incore(level=pl.Level.AIC)(side), pl.jit.aiv(side)

    @pl.jit.incore(level=pl.Level.CORE_GROUP)
    def both(a: pl.Tensor, out: pl.Out[pl.Tensor]):
        out = producer(a, out, True)
        return consumer(a, out, False)

    @pl.jit
    def main(a: pl.Tensor, out: pl.Out[pl.Tensor]):
        return both(a, out)

    return main

main = make()
"""


@pytest.mark.parametrize(("peer", "kinds"), [("consumer", set()), ("nobody", {"signature"})])
def test_the_level_of_a_jit_kernel_gives_its_core(peer, kinds):
    specs = [TensorSpec(name, [32, 32], DataType.FP32, is_output=name == "out") for name in ("a", "out")]
    got = execute(parse(TYPED.format(peer=peer)), specs, {"a": A, "out": torch.zeros(32, 32)}, "a5")
    assert got.kinds == kinds, got.text
    if not kinds:
        gives(got, A @ A)


def test_on_a5_the_lanes_share_a_tile_in_mat():
    body = """
        whole = pl.load(a, [0, 0], [32, 32], target_memory=pl.Mem.Mat)
        for lane in pl.split_aiv(2, mode=pl.SplitMode.UP_DOWN):
            out = pl.store(pl.aiv_shard(whole), [lane * 16, 0], out)
        """
    gives(kernel(body, arch="a5"), A)
    finds(kernel(body), "unsupported", "aiv_shard", "only a5")
