"""The ops and parameters that came after August 2026, against torch, and what the older version says of them."""

import pytest
import torch
from familykit import SEEDS, corners
from hypothesis import given
from hypothesis import strategies as st
from opkit import Global, In, covers, execute, quick, run, sample

from harness import DataType, TensorSpec
from harness.language.source import parse

needs_e8m0 = pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="this torch has no dtype for scales")


def codes(got):
    return {finding.code for finding in got.findings}


def jit(parameters, body, arch="a2a3", version=None, **tensors):
    """A jit function of these tensors, of which `y` is the output."""
    source = f"@pl.jit\ndef f({parameters}):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    specs = [
        TensorSpec(name, list(each.shape), DataType.from_torch(each.dtype), is_output=name == "y")
        for name, each in tensors.items()
    ]
    return execute(parse(source + "    return y\n"), specs, tensors, arch, version)


def in_a_kernel(*lines):
    return "with pl.at(level=pl.Level.CORE_GROUP):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    "call",
    [
        "pl.cast(a, pl.INT32, saturation_mode='on')",
        "pl.tile.select(pl.cmps(a, 0.0), a, 1.0)",
        "pl.col_sum(a, is_binary=True)",
        "pl.fmod(a, a, high_precision=True)",
        "pl.load(a_, [0, 0], [8, 64], cache=pl.CachePolicy.DEFAULT)",
    ],
)
def test_august_refuses_what_came_later_and_names_the_setting(call):
    assert not run(call, a=torch.ones(8, 64)).findings
    got = run(call, version="2026-08", a=torch.ones(8, 64))
    assert codes(got) == {"syntax.newer-pypto"} and "--pypto-version=2026-11" in got.text


def test_a_cast_to_a_float_saturates_only_if_it_is_told_to():
    a = torch.tensor([1e6, -1e6, 65520, 1.5]).repeat(1, 4)
    run("pl.cast(a, pl.FP16)", a=a).equals(a.half())
    run("pl.cast(a, pl.FP16, saturation_mode='on')", a=a).equals(a.clamp(-65504, 65504).half())


def test_november_refuses_an_init_value():
    body = "t = pl.create_tensor([8, 8], pl.FP32, init_value=2)\n" + in_a_kernel("y[:] = pl.neg(t)")
    jit("y: pl.Out[pl.Tensor]", body, version="2026-08", y=torch.zeros(8, 8)).equals(
        torch.full((8, 8), -2.0), output="y"
    )
    got = jit("y: pl.Out[pl.Tensor]", body, y=torch.zeros(8, 8))
    assert codes(got) == {"syntax.older-pypto"} and "--pypto-version=2026-08" in got.text


@covers("tile.select")
@quick
@given(SEEDS, corners((8, 64)), st.sampled_from([("a", "b"), ("a", "3.0"), ("3.0", "b")]))
def test_select(seed, valid, sides):
    a, b = (In(sample((8, 64), "FP32", seed + n), valid) for n in range(2))
    values = {"a": a.data, "b": b.data, "3.0": 3.0}
    got = run(f"pl.tile.select(pl.cmp(a, b, cmp_type=4), {', '.join(sides)})", a=a, b=b)
    got.equals(torch.where(a.data > b.data, *(values[each] for each in sides)), valid)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("pl.tile.select(pl.cast(a, pl.INT32), a, a)", "syntax.operand-kind"),
        ("pl.tile.select(pl.cmps(a, 0.0), a, pl.read(a_, [0, 0]))", "syntax.needs-literal"),
        ("pl.tile.select(pl.cmps(a, 0.0), 1.0, 0.0)", "syntax.operand-kind"),
        ("pl.store(a, [0, 0], a_, pre_relu=True)", "syntax.memory-space"),
        ("pl.store(a, [0, 0], a_, cache=pl.CachePolicy.BYPASS)", "syntax.cache-policy"),
        ("pl.store(a, [0, 0], a_, st_phase=pl.STPhase.Final)", "syntax.phase"),
        ("pl.load(a_, [0, 0], [8, 64], cache=pl.CachePolicy.NORMAL_PERSISTENT)", "syntax.cache-policy"),
    ],
)
def test_refusals(call, code):
    assert code in codes(run(call, a=torch.ones(8, 64)))


@covers("tile.dequant")
@quick
@given(SEEDS, corners((8, 32)), st.sampled_from(["INT8", "INT16"]))
def test_dequant(seed, valid, dtype):
    a, s, o = sample((8, 32), dtype, seed, -128, 127), sample((8, 1), "FP32", seed), sample((8, 1), "FP32", seed + 1)
    run("pl.tile.dequant(a, s, o)", a=In(a, valid), s=s, o=o).equals((a - o) * s, valid)


@quick
@given(
    SEEDS, corners((4, 16)), st.sampled_from(["pl.gather(x, i)", "pl.gather(x, index=i)", "pl.gather(pl.neg(x), i)"])
)
def test_a_flat_gather(seed, valid, call):
    x, index = sample((8, 32), "FP32", seed), sample((4, 16), "INT32", seed, 0, 255)
    got = run(call, level="tensor", x=Global(x), i=In(index, valid))
    got.equals((-x if "neg" in call else x).take(index.long()), valid)


def test_a_flat_index_outside_its_source():
    got = run("pl.gather(x, i)", x=Global(torch.ones(8, 8)), i=torch.full((1, 8), 64, dtype=torch.int32))
    assert codes(got) == {"out-of-bounds.index"}


@quick
@given(
    SEEDS,
    st.sampled_from([torch.float16, torch.int8]),
    st.sampled_from([-0.25, 0.5, 64.0]),
    st.booleans(),
    st.booleans(),
)
def test_an_accumulator_gets_its_relu_then_its_scale_then_its_limits(seed, dtype, scale, relu, on_tensors):
    a, b = sample((32, 64), "INT8", seed, -20, 20), sample((64, 32), "INT8", seed + 1, -20, 20)
    options = f"pre_quant={scale}, pre_relu={relu}"
    line = f"pl.store(pl.matmul(pl.load(a, [0, 0], [32, 64]), pl.load(b, [0, 0], [64, 32])), [0, 0], y, {options})"
    if on_tensors:
        line = f"y = pl.assemble(y, pl.matmul(a, b, out_dtype=pl.INT32), [0, 0], {options})"
    product = a.double() @ b.double()
    scaled = (product.relu() if relu else product) * scale
    expected = scaled.clamp(-65504, 65504) if dtype.is_floating_point else scaled.round().clamp(-128, 127)
    got = jit(
        "a: pl.Tensor, b: pl.Tensor, y: pl.Out[pl.Tensor]",
        in_a_kernel(line),
        a=a,
        b=b,
        y=torch.zeros(32, 32, dtype=dtype),
    )
    got.equals(expected.to(dtype), output="y")


def test_a_load_that_names_no_memory_goes_where_its_product_needs_it():
    """256 KiB fits in Mat, and not in Vec, where August puts it."""
    line = "pl.store(pl.matmul(pl.load(a, [0, 0], [16, 1024]), pl.load(b, [0, 0], [1024, 64])), [0, 0], y)"
    tensors = {"a": torch.ones(16, 1024), "b": torch.ones(1024, 64), "y": torch.zeros(16, 64)}
    program = "a: pl.Tensor, b: pl.Tensor, y: pl.Out[pl.Tensor]", in_a_kernel(line)
    jit(*program, **tensors).equals(torch.full((16, 64), 1024.0), output="y")
    assert "capacity" in jit(*program, version="2026-08", **tensors).kinds


def test_a_final_gemv_needs_a_final_store():
    def stored(phase):
        body = in_a_kernel(
            "left = pl.load(a, [0, 0], [1, 128])",
            "right = pl.load(b, [0, 0], [128, 32])",
            "row = pl.gemv(left, right, acc_phase=pl.AccPhase.Partial)",
            "row = pl.gemv_acc(row, left, right, pl.AccPhase.Final, init_cond=True)",
            f"pl.store(row, [0, 0], y, st_phase=pl.STPhase.{phase})",
        )
        return jit(
            "a: pl.Tensor, b: pl.Tensor, y: pl.Out[pl.Tensor]",
            body,
            a=torch.ones(1, 128),
            b=torch.ones(128, 32),
            y=torch.zeros(1, 32),
        )

    stored("Final").equals(torch.full((1, 32), 128.0), output="y")
    assert codes(stored("Unspecified")) == {"syntax.phase"}


def test_a_binary_column_sum_adds_in_pairs():
    """In order, each 1 is lost beside 2048."""
    a = torch.tensor([2048.0] + [1.0] * 7).half()[:, None].repeat(1, 16)
    sums = [run(f"pl.col_sum(a, is_binary={flag})", level="tensor", a=a).value[0, 0] for flag in (False, True)]
    assert sums == [2048, 2054]


def test_high_precision_makes_a_remainder_exact_on_a5():
    a, b = torch.ones(1, 8), torch.full((1, 8), 0.1)
    run("pl.fmod(a, b, high_precision=True)", arch="a5", a=a, b=b).equals(torch.fmod(a, b))


# ---- Packed layouts

NZ = "x: pl.Tensor, w: pl.Tensor[[2, 32, 64], pl.FP16, pl.NZ], y: pl.Out[pl.Tensor]"


def with_nz(body, seed=0, version=None):
    x, w = sample((16, 32), "INT8", seed).half(), sample((2, 32, 64), "INT8", seed + 1).half()
    packed = torch.cat(w.split(16, -1), -2).reshape(w.shape)
    return jit(NZ, body, version=version, x=x, w=packed, y=torch.zeros(16, 16)), x.float(), w.float()


@quick
@given(SEEDS, st.integers(0, 1), st.sampled_from([0, 16]), st.sampled_from([0, 16, 32]))
def test_a_window_of_an_nz_tensor(seed, layer, row, column):
    body = f"layer = w[{layer}]\n" + in_a_kernel(
        f"y[:] = pl.matmul(x, layer[{row}:{row + 16}, {column}:{column + 32}], b_trans=True, out_dtype=pl.FP32)"
    )
    got, x, w = with_nz(body, seed)
    got.equals(x @ w[layer, row : row + 16, column : column + 32].T, output="y")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (
            "v = w[0]\n" + in_a_kernel("y[:] = pl.matmul(x, v[8:24, 0:32], b_trans=True, out_dtype=pl.FP32)"),
            "alignment.boxes",
        ),
        ("v = w[0]\n" + in_a_kernel("y[:] = pl.cast(v[0:16, 0:16], pl.FP32)"), "syntax.layout"),
        ("v = w[0, 0:16, :]", "syntax.layout"),
        ("v = pl.reshape(w, [64, 64])", "unsupported.layout"),
    ],
)
def test_what_an_nz_tensor_is_refused(body, code):
    assert codes(with_nz(body)[0]) == {code}


def test_august_has_no_nz_tensors():
    body = "v = w[0]\n" + in_a_kernel("y[:] = pl.matmul(x, v[0:16, 0:32], b_trans=True, out_dtype=pl.FP32)")
    assert codes(with_nz(body, version="2026-08")[0]) == {"syntax.newer-pypto"}


def quantised(x):
    """The FP8 values and the exponent of each 32 elements of a row."""
    groups = x.view(len(x), -1, 32)
    exponents = groups.abs().amax(-1).log2().floor() - 8
    return (groups / 2 ** exponents[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn).view(x.shape), exponents


def dequantised(x):
    values, exponents = quantised(x)
    return values.double() * 2 ** exponents.double().repeat_interleave(32, 1)


def boxed(codes):
    """[lines, groups], in the order of global memory."""
    return torch.stack([torch.stack(each.split(2, 1)) for each in codes.split(16)]).reshape(codes.shape)


@needs_e8m0
@covers("pl.quant_mx")
@quick
@given(SEEDS, st.integers(0, 1))
def test_quant_mx(seed, axis):
    x = sample((32, 128), "FP32", seed) * 2.0 ** sample((32, 1), "INT32", seed)
    text = f"data, scales = pl.quant_mx(a, group_axis={axis})\n"
    text += "pl.cast(data, pl.FP32), pl.reinterpret_view(pl.reshape(scales, [1, 128]), pl.UINT8)"
    got, (values, exponents) = run(text, arch="a5", a=x), quantised(x)
    got.equals(values.float() if axis else values.float().T)
    got.equals(boxed((exponents + 127).byte()).view(1, 128), output=1)


@needs_e8m0
def test_a_product_of_tensors_that_are_quantised_on_chip():
    a, b = sample((32, 128), "FP32", 1), sample((64, 128), "FP32", 2)
    body = in_a_kernel(
        "left, left_scales = pl.quant_mx(a, group_axis=1)",
        "right, right_scales = pl.quant_mx(b, group_axis=0)",
        "y[:] = pl.matmul_mx(left, left_scales, right, right_scales)",
    )
    got = jit("a: pl.Tensor, b: pl.Tensor, y: pl.Out[pl.Tensor]", body, "a5", a=a, b=b, y=torch.zeros(32, 64))
    got.equals((dequantised(a) @ dequantised(b).T).float(), output="y", rtol=1e-5, atol=1e-3)


@covers("pl.tmov_x2zz")
def test_exponents_are_packed_into_boxes():
    a = sample((32, 32), "UINT8", 0, 0, 255)
    got = run("pl.tmov_x2zz(a, t), pl.tmov_x2zz(a, t, group_axis=0)", arch="a5", a=a, t=a.clone())
    got.equals(boxed(a))
    got.equals(boxed(a.T.contiguous()), output=1)


# ---- Cache policies

BYPASS = "pl.CachePolicy.BYPASS"


def cached(*lines):
    return jit("x: pl.Tensor, y: pl.InOut[pl.Tensor]", in_a_kernel(*lines), x=torch.ones(16, 8), y=torch.ones(16, 8))


@covers("pl.set_cache_policy")
def test_a_policy_changes_no_value():
    cached(f"pl.set_cache_policy(x, {BYPASS})", "y[:] = pl.neg(x)").equals(-torch.ones(16, 8), output="y")


@pytest.mark.parametrize(
    "lines",
    [
        (f"pl.set_cache_policy(y, {BYPASS})", "y[:] = pl.neg(x)"),
        (f"pl.set_cache_policy(x, {BYPASS})", "y[0:8, :] = pl.neg(y[8:16, :])"),
        ("for _ in pl.range(2):", f"    pl.set_cache_policy(x, {BYPASS})", "y[:] = pl.neg(x)"),
    ],
)
def test_declarations_that_the_compiler_refuses(lines):
    assert codes(cached(*lines)) == {"syntax.cache-policy"}


@pytest.mark.parametrize("store_first", [False, True])
@pytest.mark.parametrize(("row", "found"), [(0, {"race.bypassed-cache"}), (4, {"race.bypassed-cache"}), (8, set())])
def test_a_kernel_that_writes_the_bytes_which_it_reads_past_the_cache(store_first, row, found):
    lines = [
        f"old = pl.load(y, [0, 0], [8, 8], cache={BYPASS})",
        f"pl.store(pl.load(x, [0, 0], [8, 8]), [{row}, 0], y)",
    ]
    assert codes(cached(*lines[:: -1 if store_first else 1], "pl.store(pl.neg(old), [8, 0], y)")) == found


def test_the_promise_is_broken_through_another_name():
    body = "same = pl.reshape(y, [16, 8])\n" + in_a_kernel(
        f"pl.set_cache_policy(same, {BYPASS})", "y[:] = pl.neg(same)"
    )
    assert codes(jit("y: pl.InOut[pl.Tensor]", body, y=torch.ones(16, 8))) == {"race.bypassed-cache"}


@covers("tile.quant")
@quick
@given(SEEDS, corners((8, 32)), st.booleans())
def test_quant_rounds_ties_to_even_and_saturates(seed, valid, has_offset):
    a, s, o = (
        sample((8, 32), "INT16", seed, -700, 700) / 2,
        sample((8, 1), "INT8", seed, 1, 2).float(),
        torch.ones(8, 1),
    )
    expected = (a * s + o).round().clamp(0, 255).byte() if has_offset else (a * s).round().clamp(-128, 127).char()
    run(f"pl.tile.quant(a, s{', o' * has_offset})", arch="a5", a=In(a, valid), s=s, o=o).equals(expected, valid)


def test_a_tile_takes_high_precision_with_its_scratch():
    call, a = "pl.rsqrt(a, tmp=pl.create_tile([8, 64], pl.FP32), high_precision=True)", torch.full((8, 64), 4.0)
    run(call, a=a).equals(a / 8)
    assert "--pypto-version=2026-11" in run(call, version="2026-08", a=a).text


@pytest.mark.parametrize(("mode", "ties"), [("round_even", [0, 2]), ("round_away", [1, 2])])
def test_a_tf32_mode_rounds_the_operands_to_ten_bits(mode, ties):
    a = 1 + torch.tensor([0.25, 0.5, 1.5, 0.75] * 4).expand(16, 16) / 1024
    operands = {"a": In(a, space="Mat"), "b": In(-torch.eye(16), space="Mat")}
    expected = -1 - torch.tensor([0, *ties, 1] * 4).expand(16, 16) / 1024
    run(f"pl.matmul(a, b, tf32_mode='{mode}')", arch="a5", **operands).equals(expected)
    assert codes(run(f"pl.matmul(a, b, tf32_mode='{mode}')", **operands)) == {"unsupported.architecture"}


def test_a_final_matmul_needs_a_final_store():
    a = sample((16, 16), "INT8").float()
    text = """
        first = pl.tile.matmul(a, a, acc_phase=pl.AccPhase.Partial)
        pl.store(pl.tile.matmul_acc(first, a, a, acc_phase=pl.AccPhase.Final), [0, 0], y{})
        None
        """
    operands = {"a": In(a, space="Mat"), "y": Global(a, "Out")}
    run(text.format(", st_phase=pl.STPhase.Final"), **operands).equals(2 * a @ a, output="y")
    assert codes(run(text.format(""), **operands)) == {"syntax.phase"}


@quick
@given(st.integers(0, 9), st.integers(1, 6))
def test_a_view_of_rows_that_lie_apart(first, step):
    x = sample((16, 8), "FP32")
    got = run(
        f"pl.load(pl.tensor.view(x, [3, 8], offsets=[{first}, 0], steps=[{step}, 1]), [0, 0], [3, 8])", x=Global(x)
    )
    if first + 2 * step < 16:
        got.equals(x[first::step][:3])
    else:
        assert got.kinds == {"out-of-bounds"}


FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
needs_fp4 = pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no dtype for FP4")


def unpaired(pairs):
    return FP4[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()]


@needs_fp4
@quick
@given(SEEDS, corners((8, 32)))
def test_a_cast_of_fp4_pairs_doubles_the_last_axis_and_a_cast_back_halves_it(seed, valid):
    pairs = sample((8, 32), "UINT8", seed, 0, 255)
    a = In(pairs.view(torch.float4_e2m1fn_x2), valid, dtype="FP4E2M1X2")
    run("pl.cast(a, pl.BF16)", arch="a5", a=a).equals(unpaired(pairs).bfloat16(), (valid[0], 2 * valid[1]))
    back = "pl.reinterpret_view(pl.cast(pl.cast(a, pl.BF16), pl.FP4E2M1X2), pl.UINT8)"
    run(back, arch="a5", a=a).equals(pairs, valid)


@needs_fp4
def test_a_jit_function_takes_torchs_fp4_as_the_pairs_that_it_declares():
    pairs = sample((8, 32), "UINT8", 0, 0, 255)
    tensors = {"x": pairs.view(torch.float4_e2m1fn_x2), "y": torch.zeros(8, 64, dtype=torch.bfloat16)}
    kernel = "x: pl.Tensor[[8, 32], pl.FP4E2M1X2], y: pl.Out[pl.Tensor]", in_a_kernel("y[:] = pl.cast(x[:], pl.BF16)")
    jit(*kernel, arch="a5", **tensors).equals(unpaired(pairs).bfloat16(), output="y")
    assert "syntax.newer-pypto" in codes(jit(*kernel, arch="a5", version="2026-08", **tensors))


@needs_fp4
@needs_e8m0
def test_quant_mx_to_fp4():
    values = FP4[sample((16, 64), "UINT8", 0, 0, 15).long()].index_fill(1, torch.tensor([0, 32]), 6)
    text = "q, s = pl.quant_mx(a, group_axis=1, dtype=pl.FP4E2M1X2)\npl.cast(q, pl.BF16), s"
    got = run(text, arch="a5", a=(values * 8).bfloat16())
    got.equals(values.bfloat16())
    assert (got.outputs[1].float() == 8).all()


def test_the_runtime_takes_fp8e5m2_from_november_on():
    a = sample((8, 32), "INT8", 0, -4, 4).to(torch.float8_e5m2)
    run("pl.cast(a, pl.FP32)", arch="a5", a=a).equals(a.float())
    assert "--pypto-version=2026-11" in run("pl.cast(a, pl.FP32)", arch="a5", version="2026-08", a=a).text


def test_an_unknown_keyword_may_be_newer_before_it_is_a_typo():
    text = run("pl.cast(a, pl.FP16, modes='rint')", a=torch.ones(8, 64)).text
    assert "2026-11" in text and text.index("newer") < text.index("did you mean 'mode'")


@pytest.mark.parametrize(("version", "code"), [("2026-08", "syntax.shape"), ("2026-11", "syntax.row-broadcast")])
def test_an_operand_of_one_row_is_repeated_with_a_warning(version, code):
    x, row = torch.randn(8, 32), torch.randn(1, 32)
    parameters, body = "x: pl.Tensor, row: pl.Tensor, y: pl.Out[pl.Tensor]", in_a_kernel("y[:, :] = pl.sub(x, row)")
    got = jit(parameters, body, version=version, x=x, row=row, y=torch.zeros(8, 32))
    assert codes(got) == {code}
    assert version == "2026-08" or torch.equal(got.outputs["y"], x - row)


@covers("tensor.subview")
def test_subview_takes_rows_that_lie_apart():
    a, load = sample((8, 64), "FP32"), "pl.load(pl.tensor.subview(a, [2, 32], [{}, 16], steps=[3, 1]), [0, 0], [2, 32])"
    run(load.format(1), a=Global(a)).equals(a[1:5:3, 16:48])
    assert run(load.format(5), a=Global(a)).kinds == {"out-of-bounds"}


def test_the_other_fp4_is_moved_and_padded_as_bytes():
    a, pairs = sample((8, 64), "UINT8", high=255), "pl.reinterpret_view(a, pl.fp4e1m2x2)"
    padded = f"pl.fillpad(pl.set_validshape({pairs}, 5, 40), pad_value=pl.PadValue.max)"
    expected = torch.nn.functional.pad(a[:5, :40], (0, 24, 0, 3), value=0x77)
    run(f"pl.reinterpret_view({padded}, pl.UINT8)", arch="a5", a=a).equals(expected)


@needs_fp4
@quick
@given(SEEDS, corners((8, 32)))
def test_the_other_fp4_counts_quarters(seed, valid):
    pairs = sample((8, 32), "UINT8", seed, 0, 255)
    halves = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
    values = (halves % 8 / 4 * torch.where(halves < 8, 1, -1)).bfloat16()
    a, decoded = In(pairs, valid), "pl.cast(pl.reinterpret_view(a, pl.FP4E1M2X2), pl.BF16)"
    run(decoded, arch="a5", a=a).equals(values, (valid[0], 2 * valid[1]))
    run(f"pl.reinterpret_view(pl.cast({decoded}, pl.FP4E1M2X2), pl.UINT8)", arch="a5", a=a).equals(pairs, valid)


@pytest.mark.parametrize(("mode", "whole"), [("rint", torch.round), ("floor", torch.floor), ("ceil", torch.ceil)])
def test_a_cast_to_the_other_fp4_rounds_and_saturates(mode, whole):
    x = torch.arange(-32, 32).view(1, 64) / 16
    got = run(f"pl.cast(pl.cast(a, pl.FP4E1M2X2, mode={mode!r}), pl.BF16)", arch="a5", a=x.bfloat16())
    got.equals((whole(x * 4) / 4).clamp(-1.75, 1.75).bfloat16())


def test_the_fp4_that_counts_halves_of_bytes_is_on_its_way_out():
    got = run("pl.cast(pl.cast(a, pl.FP4), pl.BF16)", arch="a5", a=torch.ones(1, 64).bfloat16())
    assert codes(got) == {"syntax.deprecated"} and "FP4E2M1X2" in got.text


@pytest.mark.parametrize(
    ("call", "warns"),
    [
        ("pl.system.barrier(pipe=pl.PipeType.V)", False),
        ("pl.system.barrier(pipe=pl.PipeType.MTE2)", True),
        ("pl.system.barrier(pipe=pl.PipeType.V, core_type=pl.KernelType.AIV)", True),
        ("v = pl.tensor.subview(x, [8, 8], [0, 0])", True),
    ],
)
def test_a_form_that_one_pull_request_has_gets_a_warning(call, warns):
    body = "".join(f"    {line}\n" for line in in_a_kernel(call, "y[:] = pl.neg(x)").splitlines())
    program = parse(f"@pl.jit\ndef f(x: pl.Tensor, y: pl.Out[pl.Tensor]):\n{body}    return y\n")
    specs = [TensorSpec(name, [8, 8], DataType.FP32, is_output=name == "y") for name in "xy"]
    got = execute(program, specs, {name: torch.ones(8, 8) for name in "xy"}, left_out=())
    assert [(each.code, each.severity) for each in got.findings] == [("syntax.unmerged", "warning")] * warns


def test_each_architecture_names_its_cache_policies():
    call = "pl.load(a_, [0, 0], [8, 64], cache=pl.A5CachePolicy.NORMAL_PERSISTENT)"
    run(call, arch="a5", a=torch.ones(8, 64)).equals(torch.ones(8, 64))
    assert codes(run(call, a=torch.ones(8, 64))) == {"syntax.cache-policy"}


def into_nz(*lines, arch="a2a3"):
    x, w = sample((32, 16), "INT8", 0).half(), sample((16, 16), "INT8", 1).half()
    loads = [f"{name}1 = pl.load({name}, [0, 0], {shape}, target_memory=pl.Mem.Mat)" for name, shape in SHAPES]
    body = in_a_kernel(*loads, "acc = pl.matmul(x1, w1)", *lines)
    parameters = "x: pl.Tensor, w: pl.Tensor, y: pl.InOut[pl.Tensor[[2, 32, 48], pl.FP32, pl.NZ]]"
    return jit(parameters, body, arch, x=x, w=w, y=torch.zeros(2, 32, 48)), x.float() @ w.float()


SHAPES = ("x", [32, 16]), ("w", [16, 16])


def test_an_accumulator_is_stored_in_the_nz_order():
    got, product = into_nz("y = pl.store(acc, [1, 0, 16], y)")
    logical = torch.zeros(2, 32, 48)
    logical[1, :, 16:32] = product
    got.equals(torch.cat(logical.split(8, -1), -2).reshape(logical.shape), output="y")


@pytest.mark.parametrize(
    ("store", "arch", "code"),
    [
        ("pl.store(acc, [0, 0, 0], y)", "a5", "syntax.layout"),
        ("pl.store(acc, [0, 0, 0], y, pre_relu=True)", "a2a3", "syntax.layout"),
        ("pl.store(pl.tile.full([32, 16], dtype=pl.FP32, value=1), [0, 0, 0], y)", "a2a3", "syntax.layout"),
        ("pl.store(acc, [0, 0, 4], y)", "a2a3", "alignment.boxes"),
    ],
)
def test_what_an_nz_tensor_does_not_take(store, arch, code):
    assert code in codes(into_nz(store, arch=arch)[0])


@pytest.mark.parametrize(("count", "code"), [(0, "out-of-bounds.no-blocks"), (-1, "out-of-bounds.block-count")])
def test_a_launch_of_no_blocks_is_skipped_from_november_on(count, code):
    parameters, body = "n: pl.Tensor, y: pl.InOut[pl.Tensor]", "for b in pl.spmd(n[0]):\n    y[:] = pl.neg(y)"
    tensors = {"n": torch.tensor([count], dtype=torch.int32), "y": torch.ones(8, 8)}
    jit(parameters, body, **tensors).equals(torch.ones(8, 8), output="y")
    got = jit(parameters, body, version="2026-08", **tensors)
    assert codes(got) == {code} and "--pypto-version=2026-11" in got.text


def raw(options, a):
    return run(f"q, e = pl.tile.quant_mx_raw(a, t, u, {options})\nq, e", arch="a5", a=a, t=SPARE, u=SPARE.clone())


SPARE = torch.zeros(2, 64)


@covers("tile.quant_mx_raw")
@quick
@given(SEEDS, st.sampled_from([32, 64]))
def test_quant_mx_raw_leaves_the_layout_alone(seed, rows):
    x = sample((64, 64), "FP32", seed) * 2.0 ** sample((64, 1), "INT32", seed)
    (values, exponents), got = quantised(x), raw("group_axis=1", In(x, (rows, 64)))
    got.equals(values.view(torch.int8), (rows, 64))
    got.equals((exponents + 127).byte().view(1, 128), (1, 2 * rows), output=1)
    got = raw("group_axis=0", In(x.T.contiguous(), (rows, 64)))
    got.equals(values.view(torch.int8).T, (rows, 64))
    got.equals((exponents + 127).byte().view(64, 2).T, (rows // 32, 64), output=1)
    raw("group_axis=0, interleave=True", x.T.contiguous()).equals((exponents + 127).byte().view(1, 128), output=1)


def test_canonical_exponents_have_a_row_for_each_row():
    x = sample((16, 128), "FP32")
    (values, exponents), got = quantised(x), raw("group_axis=1, canonical_axis1=True", In(x, (16, 64)))
    got.equals(values.view(torch.int8), (16, 64))
    got.equals(torch.nn.functional.pad((exponents + 127).byte().view(16, 4), (0, 28)), (16, 2), output=1)


def test_quant_mx_to_fp8e5m2():
    x = torch.tensor([-60000.0, 32768, 3, 0]).repeat(64, 16)
    got = raw("group_axis=1, dtype=pl.FP8E5M2", x / 4)
    got.equals(x.clamp(min=-57344).to(torch.float8_e5m2).view(torch.int8))
    got.equals(torch.full((1, 128), 125, dtype=torch.uint8), output=1)


def test_a_tile_takes_its_fill_value_by_position_from_november_on():
    run("pl.tile.full([8, 8], pl.FP32, 0.5)").equals(torch.full((8, 8), 0.5))
    got = run("pl.tile.full([8, 8], pl.FP32, 0.5)", version="2026-08")
    assert codes(got) == {"syntax.by-keyword"} and "--pypto-version=2026-11" in got.text


def test_the_nv_scale_is_the_least_with_which_nothing_saturates():
    x = torch.tensor([0, 448, 449, 500, 224, 1e-40, 3, 7]).repeat(8)[:, None].repeat(1, 64)
    powers = torch.tensor([-127, 0, 1, 1, -1, -127, -7, -6]).repeat(8)[:, None]
    got = raw("group_axis=1, quant_scale_alg='nv'", x)
    got.equals((powers + 127).byte().repeat(1, 2).view(1, 128), output=1)
    got.equals((x.double() / 2.0 ** powers.double()).float().to(torch.float8_e4m3fn).view(torch.int8))


@pytest.mark.parametrize(
    ("options", "a", "code"),
    [
        ("group_axis=1, interleave=True", torch.ones(64, 64), "syntax.argument"),
        ("group_axis=0", torch.ones(16, 64), "alignment.mx"),
        ("group_axis=1", In(torch.ones(64, 64), (64, 32)), "syntax.valid-shape"),
        ("group_axis=1", torch.ones(64, 128), "capacity.scratch"),
        ("group_axis=1", torch.ones(64, 64).half(), "dtype.scratch"),
    ],
)
def test_what_quant_mx_raw_refuses(options, a, code):
    assert codes(raw(options, a)) == {code}


def test_a_view_in_dn_takes_a_new_shape():
    x = sample((8, 16), "FP32")
    got = run("pl.load(pl.tensor.view(x, [8, 16], layout=pl.DN), [0, 0], [8, 16])", x=Global(x))
    got.equals(x.reshape(16, 8).T)


@quick
@given(SEEDS, corners((4, 48)), st.sampled_from(["sum", "max", "min"]))
def test_a_reduction_in_row_major_fills_its_rows_with_zeros(seed, valid, name):
    x, (rows, columns) = sample((4, 48), "INT32", seed) % 100, valid
    expected = torch.zeros(4, 8, dtype=torch.int32)
    expected[:, 0] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[name](x[:, :columns], 1)
    got = run(f"pl.row_{name}(x, tmp, out_layout=pl.TileLayout.row_major)", x=In(x, valid), tmp=In(x))
    got.equals(expected, (rows, 8))


def test_august_takes_no_fp8_in_gemv():
    operands = {name: In(sample((rows, 32), "FP8E4M3FN"), space="Mat") for name, rows in (("a", 1), ("b", 32))}
    assert codes(run("pl.gemv(a, b)", arch="a5", version="2026-08", **operands)) == {"dtype.operand"}


FOLDED = """
KIND = {kind!r}

@pl.jit
def f(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        if KIND == {kind!r}:
            negated = pl.neg(x)
        if KIND != {other!r}:
            y[:] = negated
    return y
"""


@pytest.mark.parametrize(
    ("kind", "other", "version", "found"),
    [(1, 2, "2026-11", set()), ("a", "b", "2026-11", {"syntax.unmerged"}), (1, 2, "2026-08", {"syntax.out-of-scope"})],
)
def test_a_jit_function_has_only_the_arms_that_its_constants_choose(kind, other, version, found):
    specs = [TensorSpec(name, [8, 8], DataType.FP32, is_output=name == "y") for name in "xy"]
    program = parse(FOLDED.format(kind=kind, other=other))
    got = execute(program, specs, {name: torch.ones(8, 8) for name in "xy"}, version=version, left_out=())
    assert codes(got) == found
