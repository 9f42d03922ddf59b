"""The products of a batch have the very bits that its iterations give one by one."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch
from batchkit import CHOSEN, GIVEN, same_both_ways, seeded
from hypothesis import example, given
from hypothesis import strategies as st

from harness.card import int8, products
from harness.core.pool import ThreadPool
from harness.core.torch_private import has_int8_instructions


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
        mock.patch.object(products, "_WORTH_A_POOL", 0),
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
        mock.patch.multiple(products, _WORTH_A_THREAD=0, _WORTH_A_POOL=0),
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
        mock.patch.multiple(products, _WORTH_A_THREAD=0, _WORTH_A_POOL=0),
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
