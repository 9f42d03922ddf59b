"""A small fault that is no gain, against a result that was computed beforehand."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from wide_kit import BF16, FP16, FP32, Trial, draw

X, DY = (draw(32, 128, dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
W = (draw(128, 128, seed=2) / 11).bfloat16()
STEEP = 2 * math.sqrt(2 / math.pi)
GELU = """
v = {operand}
s = pl.recip(pl.add(pl.exp(pl.mul(pl.mul(v, pl.add(pl.mul(pl.mul(v, v), {cubic}), 1.0)), -{steep})), 1.0))
r = pl.mul(v, s)
y[:] = {result}
"""


def gelu(operand="pl.cast(x, pl.FP32)", cubic=0.044715, steep=STEEP, result="pl.cast(r, pl.BF16)"):
    return GELU.format(operand=operand, cubic=cubic, steep=steep, result=result)


def against(trial, body, kept, dtype=BF16, **inputs):
    return trial(body, lambda **_: kept, dtype, **inputs)


@pytest.mark.parametrize(("dtype", "result"), [(BF16, "pl.cast(r, pl.BF16)"), (FP32, "r")])
def test_a_wrong_constant_behind_a_product_is_named(trial, dtype, result):
    kept = F.gelu(X.float() @ W.float(), approximate="tanh").to(dtype.torch_dtype)

    def with_cubic(cubic):
        body = gelu("pl.matmul(x, w, out_dtype=pl.FP32)", cubic, result=result)
        return against(trial, body, kept, dtype, x=X, w=W)

    assert with_cubic(0.044715).is_sharp
    assert with_cubic(0.047).fails("its constant 0.047 is about 0.044")


def test_another_formula_shows_as_a_function_of_the_input(trial):
    body = gelu(result="pl.cast(pl.mul(r, pl.cast(dy, pl.FP32)), pl.BF16)")
    same, other = ((F.gelu(X.float(), approximate=form) * DY).bfloat16() for form in ("tanh", "none"))
    assert against(trial, body, same, x=X, dy=DY).is_sharp
    assert against(trial, body, other, x=X, dy=DY).fails("a smooth function of 'x'")


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    ("body", "constant", "golden"),
    [
        ("pl.add(pl.cast(x, pl.FP32), {})", 0.7, lambda x, dy: x + 0.7),
        ("pl.add(pl.cast(x, pl.FP32), pl.mul(pl.cast(dy, pl.FP32), {}))", 0.3, lambda x, dy: x.add(dy, alpha=0.3)),
    ],
    ids=["sum", "alpha"],
)
def test_a_golden_may_hold_a_constant_in_its_narrow_dtype(trial, dtype, body, constant, golden):
    x, dy = (X * 0.02).to(dtype.torch_dtype), DY.to(dtype.torch_dtype)
    held = torch.tensor(constant).to(x.dtype).item()
    kept = golden(x, dy)

    def with_constant(value):
        return against(trial, f"y[:] = pl.cast({body.format(value)}, pl.{dtype})", kept, dtype, x=x, dy=dy)

    assert with_constant(constant).is_quiet
    assert with_constant(held * (1 + 1.3 * torch.finfo(x.dtype).eps)).fails("logic")


def test_a_golden_may_round_a_term_that_is_small_in_most_elements(trial):
    average, g = draw(32, 128).abs() * 0.01 + 0.001, (DY * 0.1).half()
    body = "w = pl.cast(g, pl.FP32)\ny[:] = pl.add(pl.mul(x, 0.95), pl.mul(pl.mul(w, w), {}))"
    kept = 0.95 * average + 0.05 * g * g
    assert against(trial, body.format(0.05), kept, FP32, x=average, g=g).is_quiet
    assert against(trial, body.format(0.0505), kept, FP32, x=average, g=g).fails("logic")


def test_a_fault_in_a_small_term_is_no_rounding_of_it(trial):
    speed, average, g = draw(32, 128, seed=3), draw(32, 128).abs() * 0.01 + 0.001, (DY * 0.1).half()
    body, kept = "y[:] = pl.add(m, pl.div(pl.cast(g, pl.FP32), {}))", speed + g.float() / (average.sqrt() + 1e-6)
    right, wrong = "pl.add(pl.sqrt(v), 1e-6)", "pl.sqrt(pl.add(v, 1e-6))"
    assert against(trial, body.format(right), kept, FP32, m=speed, v=average, g=g).is_sharp
    assert against(trial, body.format(wrong), kept, FP32, m=speed, v=average, g=g).fails("logic")


@settings(max_examples=10)
@given(
    dtype=st.sampled_from([BF16, FP16]),
    size=st.sampled_from([0.01, 0.1, 1.0, 2.0]),
    shift=st.sampled_from([0.0, -1.0, 3.0]),
    rounds=st.lists(st.booleans(), min_size=5, max_size=5),
    zeros=st.sampled_from([0, 120]),
)
def test_a_golden_may_round_anywhere_on_the_way(tmp_path_factory, dtype, size, shift, rounds, zeros):
    x = (F.pad(draw(32, 128 - zeros), [0, zeros]) * size + shift).to(dtype.torch_dtype)
    a, b, c, d, e = ((lambda x: x.to(dtype.torch_dtype).float()) if each else (lambda x: x) for each in rounds)
    v = x.float()
    kept = (v * e(1 / d(1 + c(torch.exp(-STEEP * b(v * a(1 + 0.044715 * v * v))))))).to(dtype.torch_dtype)
    body = gelu(result=f"pl.cast(r, pl.{dtype})")
    text = Trial(tmp_path_factory.mktemp("kernel"), body, lambda x: kept, dtype, x=x).text
    assert "its constant" not in text and "smooth function" not in text
