import pytest
import torch
from familykit import ARCHS, SEEDS, corners, dtypes_of
from hypothesis import given
from hypothesis import strategies as st
from opkit import In, each, execute, quick, run, sample

from harness import DataType, TensorSpec
from harness.language.source import parse


@each(["pl.gemv", "pl.gemv_acc", "pl.gemv_bias"])
@quick
@given(st.data(), ARCHS, st.sampled_from([32, 64]), st.sampled_from([32, 64]), SEEDS)
def test_a_row_times_a_matrix(op, data, arch, k, n, seed):
    dtype, (depth, columns) = data.draw(dtypes_of(op, arch)), data.draw(corners((k, n)))
    a, b = sample((1, k), dtype, seed), sample((k, n), dtype, seed + 1)
    a, b = (each.float().round().to(each.dtype) for each in (a, b))
    bias = sample((1, n), "INT32" if dtype == "INT8" else "FP32", seed).round()
    product = (a[:, :depth].double() @ b[:depth].double()).to(bias.dtype)
    call, expected = {
        "pl.gemv": ("a, b", product),
        "pl.gemv_acc": ("pl.gemv(a, b, acc_phase=pl.AccPhase.Partial), a, b", 2 * product),
        "pl.gemv_bias": ("a, b, c", product + bias),
    }[op]
    operands = {"a": In(a, (1, depth), space="Mat"), "b": In(b, (k, columns), space="Mat"), "c": In(bias, space="Mat")}
    run(f"{op}({call})", arch=arch, **operands).equals(expected.expand(16, n), (1, columns))


@pytest.mark.parametrize(
    ("text", "words"), [("pl.gemv(b, b)", "[1, K]"), ("pl.gemv(a, b, acc_phase='last')", "'final'")]
)
def test_gemv_refusals(text, words):
    got = run(text, a=In(torch.ones(1, 16), space="Mat"), b=In(torch.ones(16, 16), space="Mat"))
    assert got.kinds == {"syntax"}
    assert words in got.text


MX = """
@pl.function(type=pl.FunctionType.InCore)
def kernel(
    a: pl.Tensor[[{m}, {k}], pl.{dtype}],
    sa: pl.Tensor[[{m}, {k} // 32], pl.FP8E8M0, pl.{layout}],
    b: pl.Tensor[[{k}, {n}], pl.FP8E4M3FN],
    sb: pl.Tensor[[{k} // 32, {n}], pl.FP8E8M0, pl.MX_B_NN],
    c: pl.Tensor[[1, {n}], pl.FP32],
):
    x = pl.move({lhs}, pl.Mem.Left)
    sx = pl.move(pl.load(sa, [0, 0], [{m}, {k} // 32], target_memory=pl.Mem.Mat), pl.Mem.LeftScale)
    y = pl.move(pl.load(b, [0, 0], [{k}, {n}], [{k}, {valid[1]}], target_memory=pl.Mem.Mat), pl.Mem.Right)
    sy = pl.move(pl.load(sb, [0, 0], [{k} // 32, {n}], target_memory=pl.Mem.Mat), pl.Mem.RightScale)
    bias = pl.move(pl.load(c, [0, 0], [1, {n}], target_memory=pl.Mem.Mat), pl.Mem.Bias)
    return {call}
"""
CALLS = {
    "pl.matmul_mx": "pl.matmul_mx(x, sx, y, sy)",
    "pl.matmul_mx_acc": "pl.matmul_mx_acc(pl.matmul_mx(x, sx, y, sy), x, sx, y, sy)",
    "pl.matmul_mx_bias": "pl.matmul_mx_bias(x, sx, y, sy, bias)",
}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def boxed(exponents):
    """Powers of two for [lines, groups], in the order of global memory."""
    lines, groups = exponents.shape
    line, group = torch.arange(lines)[:, None], torch.arange(groups)
    places = line // 16 * 16 * groups + group // 2 * 32 + line % 16 * 2 + group % 2
    return (
        torch.empty(lines * groups, dtype=torch.uint8).put(places, (exponents + 127).byte()).view(torch.float8_e8m0fnu)
    )


def run_mx(op, m, k, n, valid, dtype="FP8E4M3FN", seed=0, layout="MX_A_ZZ", arch="a5"):
    codes, b, c = (
        sample((m, k), "UINT8", seed, 0, 15),
        sample((k, n), "INT8", seed + 1),
        sample((1, n), "INT8", seed).float(),
    )
    a, sa, sb = (
        FP4[codes.long()],
        sample((m, k // 32), "INT32", seed, -2, 2),
        sample((n, k // 32), "INT32", seed + 1, -2, 2),
    )
    tensors = {
        "a": (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.float4_e2m1fn_x2)
        if dtype == "FP4"
        else a.to(torch.float8_e4m3fn),
        "sa": boxed(sa).view(m, -1),
        "b": b.to(torch.float8_e4m3fn),
        "sb": boxed(sb).view(-1, n),
        "c": c,
    }
    load = f"pl.load(a, [0, 0], [{m}, {k}], [{valid[0]}, {k}]"
    lhs = f"pl.move(pl.cast({load}), pl.FP8E4M3FN), pl.Mem.Mat)" if dtype == "FP4" else f"{load}, pl.Mem.Mat)"
    source = MX.format(m=m, k=k, n=n, valid=valid, dtype=dtype, layout=layout, lhs=lhs, call=CALLS[op])
    specs = [TensorSpec(name, list(each.shape), DataType.from_torch(each.dtype)) for name, each in tensors.items()]
    product = torch.einsum("mgk,mg,gkn,ng->mn", a.view(m, -1, 32), 2.0**sa, b.float().view(-1, 32, n), 2.0**sb)
    expected = {"pl.matmul_mx": product, "pl.matmul_mx_acc": 2 * product, "pl.matmul_mx_bias": product + c}[op]
    return execute(parse(source), specs, tensors, arch), expected


needs_e8m0 = pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="this torch has no dtype for scales")


@needs_e8m0
@pytest.mark.pypto_version("2026-08")  # For pl.FP4.
@each(CALLS)
@quick
@given(
    st.data(),
    st.sampled_from([(16, 64, 32), (32, 128, 64), (48, 192, 32)]),
    st.sampled_from(["FP8E4M3FN", "FP4"]),
    SEEDS,
)
def test_a_product_with_a_scale_for_each_group(op, data, extents, dtype, seed):
    valid = data.draw(corners(extents[::2]))
    got, expected = run_mx(op, *extents, valid, dtype, seed)
    got.equals(expected, valid)


@pytest.mark.parametrize(
    ("n", "options", "kind", "words"),
    [
        (32, {"arch": "a2a3"}, "unsupported", "only a5"),
        (32, {"layout": "ND"}, "syntax", "layout pl.MX_A_ZZ"),
        (16, {}, "alignment", "multiples of 16, 64 and 32"),
    ],
)
@needs_e8m0
def test_mx_refusals(n, options, kind, words):
    got, _ = run_mx("pl.matmul_mx", 16, 64, n, (16, n), **options)
    assert kind in got.kinds
    assert words in got.text


ROW_MX = """
@pl.function(type=pl.FunctionType.InCore)
def kernel(
    a: pl.Tensor[[1, 128], pl.FP8E4M3FN],
    sa: pl.Tensor[[1, 4], pl.FP8E8M0, pl.MX_A_ND],
    b: pl.Tensor[[128, 32], pl.FP8E5M2],
    sb: pl.Tensor[[4, 32], pl.FP8E8M0, pl.MX_B_NN],
    c: pl.Tensor[[1, 32], pl.FP32],
):
    x = pl.load(a, [0, 0], [1, 512], valid_shape=[1, 128])
    sx = pl.load(sa, [0, 0], [1, 4])
    y = pl.load(b, [0, 0], [128, 32])
    sy = pl.load(sb, [0, 0], [4, 32])
    bias = pl.load(c, [0, 0], [1, 32])
    return {call}
"""


@needs_e8m0
@each([name.replace("matmul", "gemv") for name in CALLS])
@quick
@given(SEEDS)
def test_a_row_with_a_scale_for_each_group(op, seed):
    a, b, c = (sample(shape, "INT8", seed + n).float() for n, shape in enumerate([(1, 128), (128, 32), (1, 32)]))
    sa, sb = sample((1, 4), "INT32", seed, -2, 2), sample((32, 4), "INT32", seed + 1, -2, 2)
    tensors = {"a": a.to(torch.float8_e4m3fn), "sa": (2.0**sa).to(torch.float8_e8m0fnu)}
    tensors |= {"b": b.to(torch.float8_e5m2), "sb": boxed(sb).view(4, 32), "c": c}
    specs = [TensorSpec(name, list(each.shape), DataType.from_torch(each.dtype)) for name, each in tensors.items()]
    source = ROW_MX.format(call=CALLS[op.replace("gemv", "matmul")].replace("matmul", "gemv"))
    product = torch.einsum("mgk,mg,gkn,ng->mn", a.view(1, 4, 32), 2.0**sa, b.view(4, 32, 32), 2.0**sb)
    expected = {"pl.gemv_mx": product, "pl.gemv_mx_acc": 2 * product, "pl.gemv_mx_bias": product + c}[op]
    execute(parse(source), specs, tensors, "a5").equals(expected.expand(16, 32), (1, 32))


@pytest.mark.parametrize(("pad", "byte"), [("zero", 0), ("min", 0xFF), ("max", 0x77)])
def test_padding_fills_both_values_of_an_fp4_pair(pad, byte):
    source = f"""
@pl.jit
def f(x: pl.Tensor[[16, 32], pl.FP4E2M1X2], y: pl.Out[pl.Tensor[[16, 32], pl.FP4E2M1X2]]):
    with pl.at(level=pl.Level.CORE_GROUP):
        pl.store(pl.fillpad(pl.load(x, [0, 0], [16, 32], [8, 32]), pl.PadValue.{pad}), [0, 0], y)
"""
    specs = [TensorSpec(name, [16, 32], DataType.UINT8, is_output=name == "y") for name in "xy"]
    got = execute(parse(source), specs, {name: torch.ones(16, 32, dtype=torch.uint8) for name in "xy"}, "a5")
    assert got.outputs["y"].view(torch.uint8)[:, 0].tolist() == [1] * 8 + [byte] * 8
