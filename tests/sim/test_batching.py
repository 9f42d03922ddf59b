"""Iterations may run in batches. Nothing that a user sees may depend on that."""

import re
import textwrap
import threading
import weakref
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from simkit import simulate, source_of

from harness.card import int8, products, races, speculation
from harness.card.memory import LONG_STREAK
from harness.card.speculation import Speculation
from harness.core.pool import ThreadPool
from harness.core.torch_private import has_int8_instructions
from harness.language.source import parse
from harness.sim import batching, lockstep

NEW = "pl.create_tensor([16, 32], dtype=pl.FP32)"


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@contextmanager
def eagerly():
    """Batch whatever can be batched, even where that is slower. Gives the spy of commits."""
    with (
        mock.patch.object(lockstep, "COST_FACTOR", 0),
        mock.patch.object(Speculation, "commit", autospec=True, side_effect=Speculation.commit) as commit,
    ):
        yield commit


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def same_both_ways(signature, body, given, **options):
    """Gives the run, and how many batches it had. Those of a second run, which tries a miscompile, do not count."""
    with eagerly() as commit:
        quick = simulate(signature, body, given=given, deterministic=True, **options)
    assert quick.compiled, quick.text
    plain = simulate(signature, body, given=given, deterministic=True, no_shortcuts=True, **options)
    assert quick.text == plain.text
    for name in plain.tensors:
        assert torch.equal(bits(quick.tensors[name]), bits(plain.tensors[name])), name
    machines = [call.args[0]._machine for call in commit.call_args_list]
    return quick, machines.count(machines[0]) if machines else 0


# Kernels. Iteration `i` has the tile `a`, and `n` holds small numbers in no order.

TENSORS = "x: BIG, n: N, y: pl.InOut[BIG], z: pl.InOut[BIG], m: pl.InOut[pl.Tensor[[8, 16], pl.INT32]]"
GIVEN = {"n": torch.tensor([3, 0, 5, 1, 0, 7, 2, 4] * 4, dtype=torch.int32), "m": 0}
ROWS = "[i * 8 : i * 8 + 8, :]"
CHOSEN = "pl.cast(pl.read(n, [i]), pl.INDEX)"
SOUND = [
    "a = pl.exp(pl.mul(a, 0.1))",
    "a = pl.add(a, x[0:8, :])",
    f"a = pl.add(a, pl.slice(x, [8, 32], [{CHOSEN} * 8, 0]))",
    "a = pl.row_expand_sub(a, pl.row_max(a))",
    "a = pl.row_expand_add(x[8:16, :], pl.row_sum(a))",
    "a = pl.col_expand_add(a, pl.col_sum(a))",
    "a = pl.col_expand_mul(a, x[i : i + 1, :])",
    "a = pl.cast(pl.cast(a, pl.BF16), pl.FP32)",
    "a = pl.mul(a, pl.read(x, [i, 3]))",
    "a = pl.mul(a, pl.cast(pl.cast((i - 3) // 2 + (i - 5) % 3, pl.INT32), pl.FP32))",
    "a = pl.reshape(pl.transpose(a, 0, 1), [8, 32])",
    "a = pl.reshape(pl.row_expand_add(pl.transpose(a, 0, 1), pl.row_sum(pl.transpose(a, 0, 1))), [8, 32])",
    "a = pl.assemble(a, pl.neg(a[0:1, 8:16]), [2, 16])",
    "pl.write(a, [1, 2], pl.read(x, [i, 0]))",
    "a = pl.fillpad(pl.set_validshape(a, 8, 32 - i))",
    f"if {CHOSEN} > 2:\n    a = pl.neg(a)",
    f"if i < 3:\n    z{ROWS} = a\nelse:\n    a = pl.abs(a)",
    f"for j in pl.range({CHOSEN}):\n    a = pl.add(a, x[j * 8 : j * 8 + 8, :])",
    f"a = pl.add(a, y{ROWS})",
    "a = pl.add(a, half[i * 3 : i * 3 + 8, :])",
    "pl.write(m, [i, 0], pl.read(n, [i]))",
    "a = pl.mul(a, pl.read(a, [2, 5]))",
    "at = pl.col_expand(pl.full([8, 32], dtype=pl.INT32, value=0), pl.reshape(n[:], [1, 32]))\n"
    "a = pl.gather(a, dim=-1, index=at)",
    "a = pl.add(a, pl.fillpad(pl.slice(x, [8, 32], [i, 0], valid_shape=[5, 24])))",
    "a = pl.concat(a[:, 16:32], pl.neg(a[:, 0:16]))",
    "a = pl.mul(a, pl.cast(pl.add(pl.full([8, 32], dtype=pl.INT32, value=1), pl.read(n, [i])), pl.FP32))",
]
OTHERS = [
    "a = pl.add(a, y[0:8, :])",
    "a = pl.add(a, y[56:64, :])",
    "z[0:8, :] = a",
    "z[8:16, :] = x[0:8, :]",
    f"z{ROWS} = a\na = pl.add(a, z{ROWS})",
    f"z{ROWS} = y{ROWS}\ny{ROWS} = a",
    "z = pl.assemble(z, a, [16, 0], atomic=pl.AtomicType.Add)",
    "pl.write(m, [0, i], pl.read(n, [i]))",
    "a = pl.add(a, pl.slice(x, [8, 32], [i * 9, 0]))",
    f"a = pl.add(a, pl.slice(x, [8, 32], [8 // {CHOSEN}, 0]))",
    f"a = pl.add(a, never{ROWS})",
    "a = pl.add(a, half[i * 4 : i * 4 + 8, :])",
    "a = pl.set_validshape(a, 8, 32 - i)",
    "for j in pl.range(3):\n    if j == i:\n        break\n    a = pl.neg(a)",
]
HEADS = {"blocks": "for i in pl.spmd(8):", "loop": "with AT):\n  for i in pl.range(8):"}


def kernel(head, steps):
    lines = "\n".join([f"a = pl.neg(x{ROWS})", *steps, f"y{ROWS} = a"])
    new = "".join(f"{name} = pl.create_tensor([64, 32], dtype=pl.FP32)\n" for name in ("never", "half"))
    return f"{new}with AT):\n  half[0:32, :] = pl.neg(x[0:32, :])\n{HEADS[head]}\n{textwrap.indent(lines, '    ')}"


@pytest.mark.parametrize("head", HEADS)
def test_sound_iterations_run_as_one_batch(head):
    ran, batches = same_both_ways(TENSORS, kernel(head, SOUND), GIVEN)
    assert batches == 1 and not ran.findings, ran.text


@pytest.mark.parametrize("step", OTHERS)
@pytest.mark.parametrize("head", HEADS)
def test_iterations_that_meet_or_fault(head, step):
    same_both_ways(TENSORS, kernel(head, [step]), GIVEN)


@seeded(40)
@given(st.sampled_from(list(HEADS)), st.lists(st.sampled_from(SOUND + OTHERS[:8]), min_size=1, max_size=5))
def test_any_kernel_gives_the_same_bits_and_findings(head, steps):
    same_both_ways(TENSORS, kernel(head, steps), GIVEN)


# `a` is partly valid, or partly undefined, in the same way in each iteration.
NARROWED = [
    "a = pl.set_validshape(a, 5, 24)",
    "a = pl.slice(x, [8, 32], [i, 0], valid_shape=[3, 32])",
    "a = pl.add(a, pl.slice(x, [8, 32], [0, 0], valid_shape=[6, 8]))",
    "a = pl.add(a, never[0:8, :])",
]
ON_NARROWED = [
    *NARROWED,
    "a = pl.exp(pl.mul(a, pl.read(x, [i, 3])))",
    "a = pl.add(x[8:16, :], a)",
    "a = pl.cast(pl.cast(a, pl.BF16), pl.FP32)",
    "a = pl.row_expand_sub(a, pl.row_max(a))",
    "a = pl.row_expand_add(x[8:16, :], pl.row_sum(a))",
    "a = pl.col_expand_mul(a, a[2:3, :])",
    "a = pl.reshape(pl.neg(pl.reshape(pl.set_validshape(a, 4, 32), [16, 16])), [8, 32])",
    "a = pl.set_validshape(a, 8, 32)",
    "a = pl.set_validshape(a, 0, 32)",
    "a = pl.set_validshape(a, 8, 32 - i)",
    "a = pl.fillpad(a, pad_value=pl.PadValue.max)",
    f"z{ROWS} = pl.fillpad(a)",
    "z = pl.assemble(z, a, [i * 8, 0])",
    "if i % 3 == 0:\n    a = pl.neg(a)",
]


@seeded(80)
@given(st.sampled_from(NARROWED), st.lists(st.sampled_from(ON_NARROWED), min_size=1, max_size=5))
def test_tiles_that_are_partly_valid_alike(first, steps):
    body = kernel("blocks", [first, *steps]).replace(f"y{ROWS} = a", "y = pl.assemble(y, a, [i * 8, 0])")
    assume(simulate(TENSORS, body, given=GIVEN).compiled)
    same_both_ways(TENSORS, body, GIVEN)


def test_partly_valid_tiles_stay_in_one_stack():
    steps = [NARROWED[0], *ON_NARROWED[4:10], "a = pl.fillpad(a)"]
    one_by_one = lockstep.BatchFrame._one_by_one
    with mock.patch.object(lockstep.BatchFrame, "_one_by_one", autospec=True, side_effect=one_by_one) as spy:
        _, batches = same_both_ways(TENSORS, kernel("blocks", steps), GIVEN)
    singly = {call.args[1].stmt.op.name for call in spy.call_args_list}
    assert batches == 1 and singly == {"get_block_idx", "element", "assemble"}  # The store has undefined elements.


@pytest.mark.parametrize("values", ["pl.neg(x[i : i + 1, :])", "pl.maximum(x[i : i + 1, :], 0.5)"])
def test_sorts_keep_their_bits(values):
    body = f"""
        for i in pl.spmd(8):
            pairs = pl.sort32({values}, pl.arange(0, [1, 256], dtype=pl.UINT32))
            pairs = pl.mrgsort(pairs, block_len=64)
            y[i : i + 1, :] = pl.gather(pairs, mask_pattern=pl.tile.MaskPattern.P0101)
            m[i : i + 1, :] = pl.gather(pairs, mask_pattern=pl.tile.MaskPattern.P1010, output_dtype=pl.INT32)
        """
    rows = "pl.Tensor[[8, 256], pl.FP32]"
    tensors = f"x: {rows}, y: pl.Out[{rows}], m: pl.Out[pl.Tensor[[8, 256], pl.INT32]]"
    assert same_both_ways(tensors, body, {})[1] == 1


PATCHES = [
    "b[2:3, :] = a[0:1, :]",
    "b[0:4, :] = x[0:4, :]",
    "b[4:8, :] = pl.neg(a[4:8, :])",
    "b[i : i + 1, :] = x[i * 2 : i * 2 + 1, :]",
    "b[0:8, 0:32] = pl.abs(a)",
    "pl.write(b, [1, 2], pl.read(x, [i, 0]))",
    "c = pl.assemble(c, b[0:2, :], [6, 0])",
    "c = pl.assemble(b, x[i : i + 1, :], [3, 0])",
    "b = pl.neg(c)",
    "a = pl.add(a, b)",
]
TESTS = st.sampled_from(["i < 5", "i % 2 == 0", f"{CHOSEN} > 2"])
BRANCHES = st.recursive(
    st.sampled_from(PATCHES),
    lambda inner: st.one_of(
        st.builds("{}\n{}".format, inner, inner),
        st.builds(lambda test, then: f"if {test}:\n{textwrap.indent(then, ' ')}", TESTS, inner),
        st.builds(
            lambda test, *arms: "if {}:\n{}\nelse:\n{}".format(test, *(textwrap.indent(x, " ") for x in arms)),
            *(TESTS, inner, inner),
        ),
    ),
    max_leaves=8,
)


@seeded(40)
@given(st.sampled_from(["pl.create_tensor([8, 32], dtype=pl.FP32)", "pl.neg(x[0:8, :])", "pl.abs(a)"]), BRANCHES)
def test_tiles_that_branches_fill_piece_by_piece(start, steps):
    steps = [
        f"b = {start}",
        "c = pl.full([8, 32], dtype=pl.FP32, value=2.0)",
        steps,
        f"z{ROWS} = b",
        "a = pl.add(a, c)",
    ]
    same_both_ways(TENSORS, kernel("blocks", steps), GIVEN)


@pytest.mark.parametrize("dtype", ["FP32", "BF16", "INT8"])
def test_products_keep_their_bits(dtype):
    result = "INT32" if dtype == "INT8" else "FP32"
    body = f"""
        for i in pl.spmd(4):
            acc = pl.matmul(a[:, 0:256], w[i * 96 : i * 96 + 96, 0:256], b_trans=True, out_dtype=pl.{result})
            y[:, i * 96 : i * 96 + 96] = pl.matmul_acc(acc, w[i * 16 : i * 16 + 16, 256:320], w[0:64, 0:96])
        """
    shapes = f"a: pl.Tensor[[16, 320], pl.{dtype}], w: pl.InOut[pl.Tensor[[384, 320], pl.{dtype}]]"
    assert same_both_ways(f"{shapes}, y: pl.Out[pl.Tensor[[16, 384], pl.{result}]]", body, {})[1] == 1


def test_large_products_share_threads_and_keep_their_bits():
    body = """
        for i in pl.spmd(4):
            acc = pl.matmul(a[:, 0:256], w[i * 128 : i * 128 + 128, 0:256], b_trans=True, out_dtype=pl.FP32)
            for k in pl.range(256, 1024, 256):
                acc = pl.matmul_acc(acc, a[:, k : k + 256], w[i * 128 : i * 128 + 128, k : k + 256], b_trans=True)
            y[:, i * 128 : i * 128 + 128] = acc
        """
    shapes = "a: pl.Tensor[[16, 1024], pl.BF16], w: pl.Tensor[[512, 1024], pl.BF16]"
    with (
        mock.patch.object(torch, "get_num_threads", return_value=16),
        mock.patch("harness.sim.run.share_of_cores", return_value=3),
        mock.patch.object(ThreadPool, "submit", autospec=True, side_effect=ThreadPool.submit) as submit,
    ):
        ran, batches = same_both_ways(f"{shapes}, y: pl.Out[pl.Tensor[[16, 512], pl.FP32]]", body, {})
    assert (batches, submit.call_count) == (1, 2) and not ran.findings
    assert not [each for each in threading.enumerate() if "products" in each.name]


@seeded(40)
@given(
    dtype=st.sampled_from(["FP32", "BF16", "FP16", "INT8"]),
    sizes=st.sampled_from([(16, 64, 32), (16, 128, 128), (32, 64, 160), (16, 96, 192), (32, 160, 64)]),
    is_turned=st.booleans(),
    left=st.sampled_from(["a, 0", "a, i * 4", "a, i * j", "half, 0", "half, i"]),  # `half` is undefined from row 8 on.
    column=st.sampled_from(["i * 192", "0", f"{CHOSEN} * 32"]),
    depths=st.sampled_from(["j * 128", "j * j * 32", "384 - j * 128", "j * 64 + i * 32", "j * i * 32"]),
    valid=st.sampled_from([(0, 0), (7, 0), (0, 8), (7, 8)]),
)
@example("FP32", (16, 96, 192), True, "half, i", "i * 192", "j * 128", (0, 8))
def test_any_chain_of_products_keeps_its_bits(dtype, sizes, is_turned, left, column, depths, valid):
    (rows, depth, columns), (tensor, row), result = sizes, left.split(", "), "INT32" if dtype == "INT8" else "FP32"
    order = slice(None, None, -1 if is_turned else 1)
    right = [[depth, columns], ["k", "at"], [depth, columns - valid[1]]]
    shape, offsets, region = (str(each[order]).replace("'", "") for each in right)
    body = f"""
        half = pl.create_tensor([64, 768], dtype=pl.{dtype})
        with AT):
            half[0:8, :] = a[0:8, :]
        for i in pl.spmd(4):
            at = {column}
            acc = pl.create_tensor([{rows}, {columns}], dtype=pl.{result})
            for j in pl.range(4):
                k = {depths}
                left = pl.slice({tensor}, [{rows}, {depth}], [{row}, k], valid_shape=[{rows - valid[0]}, {depth}])
                right = pl.slice(w, {shape}, {offsets}, valid_shape={region})
                if j == 0:
                    acc = pl.matmul(left, right, b_trans={is_turned}, out_dtype=pl.{result})
                else:
                    acc = pl.matmul_acc(acc, left, right, b_trans={is_turned})
            y = pl.assemble(y, acc, [0, i * 192])
        """
    operands = f"a: pl.Tensor[[64, 768], pl.{dtype}], w: pl.Tensor[[768, 768], pl.{dtype}], n: N"
    _, batches = same_both_ways(f"{operands}, y: pl.InOut[pl.Tensor[[32, 768], pl.{result}]]", body, GIVEN)
    assert batches


INT8_CHAIN = """
    for i in pl.spmd(4):
        acc = pl.matmul(a[0:16, 0:128], w[0:128, 0:160], out_dtype=pl.INT32)
        for k in pl.range(0, {depth}, {step}):
            left = pl.slice(a, [16, 128], [{row}, k], valid_shape=[16, 128])
            acc = pl.matmul_acc(acc, left, w[{right}], b_trans={is_turned})
        y[i * 16 : i * 16 + 16, :] = acc
    """
INT8_OPERANDS = "a: pl.Tensor[[64, 2560], pl.INT8], w: pl.Tensor[[2560, 2560], pl.INT8]"


def int8_chain(values, is_turned, row="0", depth=2560, step=128):
    """Gives how many products torch made."""
    right = ", ".join(["k : k + 128", "i * 160 : i * 160 + 160"][:: -1 if is_turned else 1])
    body = INT8_CHAIN.format(depth=depth, step=step, row=row, right=right, is_turned=is_turned)
    picks = torch.randint(len(values), (2560, 2560), generator=torch.Generator().manual_seed(depth))
    w = torch.tensor(values, dtype=torch.int8)[picks]
    int8._is_exact.cache_clear()
    with (
        mock.patch.object(products, "_WORTH_A_THREAD", 0),
        mock.patch.object(int8, "int8_product", side_effect=int8.int8_product) as product,
    ):
        same_both_ways(f"{INT8_OPERANDS}, y: pl.Out[pl.Tensor[[64, 160], pl.INT32]]", body, {"a": w[:64], "w": w})
    int8._is_exact.cache_clear()
    return product.call_count


@pytest.mark.skipif(not has_int8_instructions(), reason="this processor leaves every product to NumPy")
@seeded(12)
@given(
    values=st.sampled_from([range(-128, 128), [127, 126], [-128], [-128, 127]]),
    is_turned=st.booleans(),
    row=st.sampled_from(["0", "i * 16"]),
    depth=st.sampled_from([512, 2560]),
    step=st.sampled_from([128, 128, 256]),
)
def test_a_chain_of_int8_products_as_one_keeps_its_bits(values, is_turned, row, depth, step):
    calls = int8_chain(values, is_turned, row, depth, step)
    assert not calls if step == 256 else calls > 0


@pytest.mark.skipif(not has_int8_instructions(), reason="this processor leaves every product to NumPy")
@pytest.mark.parametrize(("column", "calls"), [("i * 128", 4), ("i * 128 + t", 12)])
@pytest.mark.parametrize("after", ["", "z[t : t + 16, i * 128 : i * 128 + 128] = pl.neg(pl.cast(acc, pl.FP32))"])
def test_int8_products_by_one_weight_are_made_as_one(column, calls, after):
    body = f"""
        for i in pl.spmd(4):
            for t in pl.range(0, 48, 16):
                right = pl.slice(w, [512, 128], [0, {column}])
                acc = pl.matmul(pl.slice(a, [16, 512], [t, 0]), right, out_dtype=pl.INT32)
                y[t : t + 16, i * 128 : i * 128 + 128] = acc
                {after}
        """
    outputs = "y: pl.Out[pl.Tensor[[48, 512], pl.INT32]], z: pl.InOut[pl.Tensor[[48, 512], pl.FP32]]"
    with (
        mock.patch.object(products, "_WORTH_A_THREAD", 0),
        mock.patch.object(int8, "_is_exact", return_value=True),
        mock.patch.object(int8, "int8_product", side_effect=int8.int8_product) as product,
    ):
        same_both_ways(f"{INT8_OPERANDS}, {outputs}", body, {})
    assert after or product.call_count == calls


def saturating(a, b):
    """As processors without VNNI compute: unsigned times signed, with each sum of two held in 16 bits."""
    pairs = ((a[:, k : k + 2].astype(np.int32) + 128) @ b[k : k + 2] for k in range(0, len(b), 2))
    return sum(each.clip(-(1 << 15), (1 << 15) - 1) for each in pairs) - 128 * b.sum(0, np.int32)


def through_fp32(a, b):
    return (a.astype(np.float64) @ b).astype(np.float32).astype(np.int32)


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("library", [saturating, through_fp32])
def test_a_library_whose_int8_products_are_wrong_is_not_used(library, is_turned):
    with mock.patch.multiple(int8, has_int8_instructions=lambda: True, int8_product=library):
        assert int8_chain([127, 126], is_turned) == 1


def test_a_tile_times_its_own_transpose_keeps_its_bits():
    body = """
        for i in pl.spmd(4):
            y[i * 16 : i * 16 + 16, :] = pl.matmul(a[i * 16 : i * 16 + 16, :], a[i * 16 : i * 16 + 16, :], b_trans=True)
        """
    assert same_both_ways("a: pl.Tensor[[64, 256], pl.FP32], y: pl.Out[pl.Tensor[[64, 16], pl.FP32]]", body, {})[1] == 1


def test_a_race_names_the_same_one_of_many_repeated_reads():
    body = """
        with AT):
            for i in pl.range(300):
                z[0:8, :] = pl.neg(y[i % 2 * 8 : i % 2 * 8 + 8, :])
        with AT):
            y[0:8, :] = x[0:8, :]
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert batches and ran.found("race", "with i=")


@pytest.mark.parametrize(("first", "later"), [("i == 0", True), ("i == 7", False)])
def test_only_a_store_after_the_first_read_depends_on_the_order_of_adds(first, later):
    body = f"""
        for j in pl.spmd(3):
            z = pl.assemble(z, x[j : j + 8, :], [0, 0], atomic=pl.AtomicType.Add)
        for i in pl.spmd(8):
            if i == 3:
                y{ROWS} = pl.neg(x{ROWS})
            if {first}:
                pl.write(m, [0, 0], pl.cast(pl.read(z, [i, 0]), pl.INT32))
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert batches and ("bits of 'y' can vary" in ran.text) == later, ran.text


def test_a_later_store_races_with_the_reads_of_a_batch():
    body = f"for i in pl.spmd(8):\n    z{ROWS} = y{ROWS}\nwith AT):\n    y[16:24, :] = x[0:8, :]"
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    ran.found("race", "block 2 of")
    assert batches == 1


def test_the_first_stores_of_a_batch_of_tasks_race_with_a_later_task():
    body = f"""
        with pl.manual_scope():
            for i in pl.range(8):
                with AT):
                    y{ROWS} = pl.neg(x{ROWS})
            with AT):
                z[0:8, :] = y[20:28, :]
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert batches == 1 and ran.found("race", "i=3")


def test_a_batch_is_freed_without_the_collector():
    batches, commit = [], Speculation.commit

    def noting(batch):
        assert not any(each() for each in batches)
        batches.append(weakref.ref(batch))
        commit(batch)

    with eagerly(), mock.patch.object(batching, "_MOST", 4), mock.patch.object(Speculation, "commit", noting):
        simulate(TENSORS, kernel("blocks", SOUND), given=GIVEN).clean()
    assert len(batches) >= 2


def test_the_wide_run_is_batched_too():
    ran = simulate(TENSORS, kernel("blocks", SOUND), given=GIVEN)
    wide = ran.compiled.execute(ran.tensors).wide
    with eagerly() as commit:
        outputs, options = wide.run().outputs, wide.options
    plain = replace(wide, options=replace(options, config=replace(options.config, no_shortcuts=True))).run().outputs
    assert commit.call_count == 1 and all(torch.equal(bits(outputs[name]), bits(plain[name])) for name in plain)


# Loops of an orchestrator, whose tasks hand on tensors that each iteration creates.

KERNELS = """
@KERNEL
def plus(self, x: T, y: pl.InOut[T]) -> T:
    return pl.store(pl.add(pl.load(x, [0, 0], [16, 32]), pl.load(y, [0, 0], [16, 32])), [0, 0], y)
@KERNEL
def half(self, x: T, y: pl.InOut[T]) -> T:
    return pl.store(pl.load(x, [8, 0], [8, 32]), [0, 0], y)
@KERNEL
def atomic(self, x: T, y: pl.InOut[T]) -> T:
    return pl.store(pl.load(x, [0, 0], [16, 32]), [0, 0], y, atomic=pl.AtomicType.Add)
@KERNEL
def soft(self, x: T, n: pl.Scalar[pl.INDEX], y: pl.Out[T]) -> T:
    tile = pl.tile.fillpad(pl.load(x, [0, 0], [16, 32], valid_shape=[16, n]), pad_value=pl.PadValue.min)
    peak = pl.row_max(tile, pl.create_tile([16, 32], dtype=pl.FP32))
    return pl.store(pl.exp(pl.row_expand_sub(tile, peak)), [0, 0], y)
@KERNEL
def some(self, x: T, n: pl.Scalar[pl.INDEX], y: pl.InOut[T]) -> T:
    if n < 2:
        y = pl.store(pl.load(x, [0, 0], [16, 32]), [0, 0], y)
    return y
"""
HANDED_ON = ["copy(a, b)", "soft(a, 32 - i, b)", "bump(a)", "plus(b, a)", "plus(x, a)", "plus(a, part)"]
TASKS = [*HANDED_ON, "copy(b, a)", "copy(x, a)", "half(x, b)", "some(x, i, a)", "some(a, i, b)", "atomic(a, z)"]
TASKS += ["plus(a, z)", "copy(a, z)", "plus(z, a)", "plus(pl.no_dep(a), part)", "copy(kept, b)", "copy(a, kept)"]
OF_TASKS = "x: T, big: BIG, y: pl.InOut[BIG], z: pl.InOut[T]"


def orchestrator(tasks, inner=()):
    def calls(steps):
        return [f"{re.findall('[a-z]+', step)[-1]} = self.{step}" for step in steps]

    slices = ["own = pl.slice(big, [16, 32], [i * 16, 0])", "part = pl.slice(y, [16, 32], [i * 16, 0])"]
    ragged = ["for j in pl.range(i + 1):", *(f"    {each}" for each in calls(inner))] if inner else []
    lines = [f"a = {NEW}", f"b = {NEW}", *slices, *calls(["copy(own, a)", *tasks]), *ragged]
    return f"kept = {NEW}\nkept = self.copy(x, kept)\nfor i in pl.range(4):\n" + textwrap.indent("\n".join(lines), "  ")


@pytest.mark.parametrize("runtime", ["tensormap_and_ringbuffer", "host_build_graph"])
def test_a_batch_of_tasks_fills_the_rings_as_they_do_one_by_one(runtime):
    body = orchestrator(["soft(a, 32 - i, b)", "plus(b, a)"], ["bump(a)"])
    ran, batches = same_both_ways(
        OF_TASKS, body, {}, kernels=KERNELS, runtime=runtime, ring_heap=2048, ring_task_window=4
    )
    ran.found("ring", "heap").found("ring", "task window")
    assert batches == 1


@seeded(25)
@given(st.lists(st.sampled_from(TASKS), min_size=1, max_size=4), st.lists(st.sampled_from(TASKS), max_size=2))
@example(["copy(a, z)"], [])
def test_any_loop_of_tasks_gives_the_same_bits_and_findings(tasks, inner):
    same_both_ways(OF_TASKS, orchestrator(tasks, inner), {}, kernels=KERNELS)


def test_the_order_of_adds_is_followed_through_the_tensors_of_an_iteration():
    adds = "for j in pl.spmd(3):\n  kept = pl.assemble(kept, big[j : j + 16, :], [0, 0], atomic=pl.AtomicType.Add)"
    body = orchestrator(["copy(kept, b)", "copy(b, part)"]).replace("for i in", f"{adds}\nfor i in")
    same_both_ways(OF_TASKS, body, {}, kernels=KERNELS)[0].found("race", "bits of 'y' can vary")


def test_a_task_after_a_launch_of_many_blocks_is_block_zero():
    body = f"""
        for j in pl.spmd(2):
            z[j * 8 : j * 8 + 8, :] = pl.neg(x[0:8, :])
        for i in pl.range(8):
            with AT):
                y{ROWS} = pl.mul(x{ROWS}, pl.cast(pl.cast(pl.tile.get_block_idx(), pl.INT32), pl.FP32))
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert batches == 1 and not ran.tensors["y"].any()


def test_a_tensor_past_the_limit_is_refused_in_a_batch_too():
    body = orchestrator([]).replace("  own =", "  huge = pl.create_tensor([65536, 131072], dtype=pl.FP32)\n  own =")
    same_both_ways(OF_TASKS, body, {}, kernels=KERNELS)[0].found("unsupported", "16 GiB")


def test_an_orchestrators_view_of_a_partly_valid_result_keeps_its_valid_region():
    body = """
        for i in pl.range(4):
            with AT):
                half = pl.set_validshape(pl.neg(x), 8, 32)
            seen = pl.reshape(half, [32, 16])
            with AT):
                y[i * 32 : i * 32 + 32, :] = pl.fillpad(seen, pad_value=pl.PadValue.zero)
        """
    with eagerly():
        ran = simulate("x: T, y: pl.Out[pl.Tensor[[128, 16], pl.FP32]]", body, given={"x": 1.0})
    assert torch.equal(ran["y"], torch.tensor([-1.0, 0] * 4).repeat_interleave(16)[:, None].expand(128, 16))


@pytest.mark.parametrize(("setting", "batches"), [("1", 0), ("off", 1)])
def test_the_environment_turns_batches_off_for_a_direct_call(monkeypatch, setting, batches):
    monkeypatch.setenv("PTO_HARNESS_NO_SHORTCUTS", setting)
    negate = parse(source_of("x: BIG, y: pl.Out[BIG]", f"for i in pl.spmd(8):\n    y{ROWS} = pl.neg(x{ROWS})"))
    x, y = torch.randn(64, 32), torch.zeros(64, 32)
    with eagerly() as commit:
        negate(x, y)
    assert commit.call_count == batches and torch.equal(y, -x)


def test_a_poll_leaves_a_bounded_number_of_entries():
    lengths, log_batch = [], races.Races.log_batch

    def noting(detector, kind, batch, history, waited):
        lengths.append(len(history.logs["read"]))
        return log_batch(detector, kind, batch, history, waited)

    poll = """
        with AT):
            n[:] = pl.mul(n[:], 0)
        with AT):
            for i in pl.range(2000):
                if pl.read(n, [0]) != 0:
                    break
        return n
        """
    few = mock.patch.object(batching, "_MOST", 4)
    with eagerly(), few, mock.patch.object(races.Races, "log_batch", noting):
        simulate("n: pl.InOut[N]", poll, given={"n": 0}).clean()
    assert len(lengths) > 400 and max(lengths) < 2 * LONG_STREAK


# Several launches on one tensor, which nothing but their `deps` puts in order.

ACCESSES = [
    "y[i * 8 : i * 8 + 8, :] = pl.neg(x[0:8, :])",
    "y[i * 4 + 32 : i * 4 + 36, :] = pl.abs(x[i : i + 4, :])",
    "y[i * 4 : i * 4 + 8, 0:8] = pl.exp(x[i : i + 8, 0:8])",
    "y[i * 8 : i * 8 + 8, 0:8] = x[0:8, 0:8]\ny[i * 8 : i * 8 + 8, 8:16] = x[8:16, 0:8]",
    "y[i * 8 : i * 8 + 8, 16:32] = x[0:8, 0:16]\ny[i * 8 + 2 : i * 8 + 4, 24:32] = x[8:10, 0:8]",
    "y = pl.assemble(y, x[i : i + 2, :], [i * 8, 0], atomic=pl.AtomicType.Add)",
    "z[i * 8 + {own} : i * 8 + {own} + 1, 0:8] = y[i * 8 : i * 8 + 1, 0:8]",
    "z[i * 8 + {own} : i * 8 + {own} + 1, 0:8] = y[60 : 61, 24:32]",
]
LAUNCH = st.tuples(st.sampled_from(ACCESSES), st.sampled_from([1, 4, 8]), st.booleans(), st.integers(0, 7))


@seeded(40)
@given(st.lists(LAUNCH, min_size=2, max_size=4), st.booleans())
def test_any_launches_give_the_same_bits_and_races(launches, is_manual):
    lines = []
    for own, (access, count, in_blocks, waits) in enumerate(launches):
        deps = f"deps=[{', '.join(f't{n}' for n in range(own) if waits >> n & 1)}]"
        loop = f"with pl.spmd({count}, {deps}) as t{own}:\n  i = pl.tile.get_block_idx()\n  if i < 8:"
        lines += [loop if in_blocks else f"with AT, {deps}) as t{own}:\n  for i in pl.range({count}):"]
        lines += [textwrap.indent(access.format(own=own), "    ")]
    body = "\n".join(lines)
    body = "with pl.manual_scope():\n" + textwrap.indent(body, "  ") if is_manual else body
    same_both_ways("x: BIG, y: pl.Out[BIG], z: pl.InOut[BIG]", body, {})


def test_the_stores_of_a_batch_are_one_entry_until_one_of_them_is_asked_for():
    body = f"for i in pl.spmd(8):\n    y{ROWS} = pl.neg(x{ROWS})\nwith AT):\n    z[0:8, :] = y[8:16, :]"
    with eagerly(), mock.patch.object(speculation, "_accesses", wraps=speculation._accesses) as spelt_out:
        ran = simulate(TENSORS, body, given=GIVEN).clean()
        assert not spelt_out.called
        assert "block 2 of" in ran.compiled.execute(ran.tensors).explainer._last_store("y", (17, 0)).message


@pytest.mark.parametrize(("wanted", "is_batched", "races"), [(3, True, False), (4, True, True), ("i", False, False)])
def test_a_batch_of_tasks_fills_an_array_of_their_ids(wanted, is_batched, races):
    chained = ", deps=[ids[(i + 7) % 8]]" * (wanted == "i")
    body = f"""
        ids = pl.array.create(8, pl.TASK_ID)
        with pl.manual_scope():
            for i in pl.range(8):
                with AT{chained}) as task:
                    y{ROWS} = pl.neg(x{ROWS})
                ids[i] = task
            with AT, deps=[ids[{7 if wanted == "i" else wanted}]]):
                z[0:8, :] = y[24:32, :]
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert (bool(batches), bool(ran.findings)) == (is_batched, races), ran.text
