"""Kernels for the tolerance benchmark, each with honest rewritings and planted faults of logic.

A rewriting or a fault is a list of replacements in the kernel's text. There, `narrow(x)` casts to the case's dtype and
`wide(x)` from it, and both vanish for FP32. The input `gap` is a row of ones with a single zero, by which a fault loses
one term or one key.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Edits = tuple[str, ...]  # Old text, new text, old text, and so on.


@dataclass
class Family:
    name: str
    inputs: dict[str, list[int]]
    output: list[int]
    golden: Callable[..., Tensor]  # Of the inputs in FP32.
    body: str  # It leaves `result` in FP32.
    honest: dict[str, Edits]
    planted: dict[str, Edits]
    depth: int  # The length of `gap`.


def last(expression: str) -> Edits:
    return "narrow(result)", f"narrow({expression})"


EVERYWHERE: dict[str, Edits] = {
    "gain of 0.2%": last("pl.mul(result, 1.002)"),
    "gain of -0.2%": last("pl.mul(result, 0.998)"),
    "gain of 5%": last("pl.mul(result, 1.05)"),
    "offset of 0.001": last("pl.add(result, 0.001)"),
}

MATMUL = Family(
    "matmul, K = 4,096",
    {"a": [16, 4096], "b": [4096, 64]},
    [16, 64],
    lambda a, b: a @ b,
    """
    total = pl.full([16, 64], dtype=pl.FP32, value=0.0)
    for step in pl.range(16):
        at = step * 256
        left = a[:, at : at + 256]
        part = pl.matmul(left, b[at : at + 256, :], out_dtype=pl.FP32)
        total = pl.add(total, part)
    result = total
    """,
    {
        "as written": (),
        "backwards": ("step * 256", "(15 - step) * 256"),
        "interleaved": ("step * 256", "step * 7 % 16 * 256"),
        "short blocks": ("range(16)", "range(256)", "256]", "16]", "256, :", "16, :", "* 256", "* 16"),
        "scaled and back": ("total, part", "total, pl.mul(part, 0.3)", "= total\n", "= pl.div(total, 0.3)\n"),
        "narrow parts": ("total, part", "total, wide(narrow(part))"),
    },
    {
        "one term of 4,096": (
            "left = a[:, at : at + 256]",
            "left = narrow(pl.col_expand_mul(wide(a[:, at : at + 256]), wide(gap[:, at : at + 256])))",
        ),
        "one block short": ("range(16)", "range(15)"),
        "a block twice": ("step * 256", "step % 15 * 256"),
        "total starts at 0.01": ("value=0.0", "value=0.01"),
        "total leaks": ("pl.add(total, part)", "pl.add(pl.mul(total, 0.9999), part)"),
        "parts are clamped": ("total, part", "total, pl.minimum(part, 40.0)"),
    },
    4096,
)

RMS_NORM = Family(
    "RMS norm",
    {"x": [16, 512], "w": [1, 512]},
    [16, 512],
    lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
    """
    v = wide(x[:, :])
    squares = pl.mul(v, v)
    mean = pl.mul(pl.row_sum(squares), 1 / 512)
    unit = pl.row_expand_div(v, pl.sqrt(pl.add(mean, 1e-6)))
    result = pl.col_expand_mul(unit, wide(w))
    """,
    {
        "as written": (),
        "rsqrt": ("pl.row_expand_div(v, pl.sqrt(", "pl.row_expand_mul(v, pl.rsqrt("),
        "mean first": ("pl.mul(pl.row_sum(squares), 1 / 512)", "pl.row_sum(pl.div(squares, 512.0))"),
        "weight first": (
            "pl.row_expand_div(v,",
            "pl.row_expand_div(pl.col_expand_mul(v, wide(w)),",
            "pl.col_expand_mul(unit, wide(w))",
            "unit",
        ),
        "rounded before the weight": ("(unit, wide(w))", "(wide(narrow(unit)), wide(w))"),
        "root of the length": (
            "pl.mul(pl.row_sum(squares), 1 / 512)",
            "pl.row_sum(squares)",
            "1e-6)))",
            "512e-6)))",
            *last("pl.mul(result, 22.627417)"),
        ),
        "through a logarithm": ("pl.sqrt(pl.add(mean, 1e-6))", "pl.exp(pl.mul(pl.log(pl.add(mean, 1e-6)), 0.5))"),
    },
    {
        "epsilon 1e-5": ("1e-6", "1e-5"),
        "epsilon 1e-3": ("1e-6", "1e-3"),
        "n - 1": ("1 / 512", "1 / 511"),
        "one square short": ("row_sum(squares)", "row_sum(pl.col_expand_mul(squares, wide(gap)))"),
        "one weight lost": ("(unit, wide(w))", "(unit, pl.mul(wide(w), wide(gap)))"),
        "weight plus 1e-3": ("(unit, wide(w))", "(unit, pl.add(wide(w), 1e-3))"),
    },
    512,
)

LAYER_NORM = Family(
    "layer norm",
    {"x": [16, 512], "w": [1, 512]},
    [16, 512],
    lambda x, w: F.layer_norm(x, [512], w[0], eps=1e-5),
    """
    v = wide(x[:, :])
    mean = pl.mul(pl.row_sum(v), 1 / 512)
    centred = pl.row_expand_sub(v, mean)
    variance = pl.mul(pl.row_sum(pl.mul(centred, centred)), 1 / 512)
    unit = pl.row_expand_div(centred, pl.sqrt(pl.add(variance, 1e-5)))
    result = pl.col_expand_mul(unit, wide(w))
    """,
    {
        "as written": (),
        "rsqrt": ("pl.row_expand_div(centred, pl.sqrt(", "pl.row_expand_mul(centred, pl.rsqrt("),
        "one pass": (
            "pl.mul(pl.row_sum(pl.mul(centred, centred)), 1 / 512)",
            "pl.sub(pl.mul(pl.row_sum(pl.mul(v, v)), 1 / 512), pl.mul(mean, mean))",
        ),
        "one factor centred": ("pl.mul(centred, centred)", "pl.mul(centred, v)"),
        "rounded before the weight": ("(unit, wide(w))", "(wide(narrow(unit)), wide(w))"),
        "rounded once centred": ("pl.row_expand_sub(v, mean)", "wide(narrow(pl.row_expand_sub(v, mean)))"),
    },
    {
        "no epsilon": ("1e-5", "0.0"),
        "epsilon 1e-6": ("1e-5", "1e-6"),
        "unbiased variance": ("centred)), 1 / 512", "centred)), 1 / 511"),
        "mean over n - 1": ("row_sum(v), 1 / 512", "row_sum(v), 1 / 511"),
        "mean one short": ("row_sum(v)", "row_sum(pl.col_expand_mul(v, wide(gap)))"),
        "variance not centred": ("pl.mul(centred, centred)", "pl.mul(v, v)"),
    },
    512,
)

SOFTMAX = Family(
    "softmax",
    {"x": [8, 1024]},
    [8, 1024],
    lambda x: (x * 2).softmax(-1),
    """
    v = pl.mul(wide(x), 2.0)
    shifted = pl.row_expand_sub(v, pl.row_max(v))
    e = pl.exp(shifted)
    total = pl.row_sum(e)
    result = pl.row_expand_div(e, total)
    """,
    {
        "as written": (),
        "reciprocal": ("pl.row_expand_div(e, total)", "pl.row_expand_mul(e, pl.recip(total))"),
        "no maximum": ("pl.exp(shifted)", "pl.exp(v)"),
        "log of the sum": ("pl.row_expand_div(e, total)", "pl.exp(pl.row_expand_sub(shifted, pl.log(total)))"),
        "in base 2": ("pl.exp(shifted)", "pl.exp(pl.mul(pl.mul(shifted, 1.442695), 0.69314718))"),
        "rounded powers": ("pl.exp(shifted)", "wide(narrow(pl.exp(shifted)))"),
    },
    {
        "one term short": ("row_sum(e)", "row_sum(pl.col_expand_mul(e, wide(gap)))"),
        "padding in the sum": ("pl.row_sum(e)", "pl.add(pl.row_sum(e), pl.exp(pl.neg(pl.row_max(v))))"),
        "scale off by 0.2%": ("2.0", "2.004"),
        "epsilon 1e-3 in the sum": ("pl.row_sum(e)", "pl.add(pl.row_sum(e), 1e-3)"),
        "log2(e) as 1.44": ("pl.exp(shifted)", "pl.exp(pl.mul(pl.mul(shifted, 1.44), 0.69314718))"),
        "clamped at -1.9": ("pl.exp(shifted)", "pl.exp(pl.maximum(shifted, -1.9))"),
    },
    1024,
)

ATTENTION = Family(
    "flash attention, 4,096 keys",
    {"q": [16, 64], "k": [4096, 64], "v": [4096, 64]},
    [16, 64],
    lambda q, k, v: (q @ k.T * 0.11).softmax(-1) @ v,
    """
    top = pl.reshape(pl.full([1, 16], dtype=pl.FP32, value=-1e30), [16, 1])
    weight = pl.reshape(pl.full([1, 16], dtype=pl.FP32, value=0.0), [16, 1])
    total = pl.full([16, 64], dtype=pl.FP32, value=0.0)
    for step in pl.range(32):
        at = step * 128
        s = pl.mul(pl.matmul(q, k[at : at + 128, :], b_trans=True, out_dtype=pl.FP32), 0.11)
        higher = pl.maximum(top, pl.row_max(s))
        p = pl.exp(pl.row_expand_sub(s, higher))
        keep = pl.exp(pl.sub(top, higher))
        weight = pl.add(pl.mul(weight, keep), pl.row_sum(p))
        part = pl.matmul(narrow(p), v[at : at + 128, :], out_dtype=pl.FP32)
        total = pl.add(pl.row_expand_mul(total, keep), part)
        top = higher
    result = pl.row_expand_div(total, weight)
    """,
    {
        "as written": (),
        "backwards": ("step * 128", "(31 - step) * 128"),
        "short blocks": ("range(32)", "range(128)", "* 128", "* 32", "+ 128", "+ 32"),
        "sum of the rounded": ("pl.row_sum(p)", "pl.row_sum(wide(narrow(p)))"),
        "query scaled first": (
            "pl.mul(pl.matmul(q,",
            "pl.mul(pl.matmul(narrow(pl.mul(wide(q), 0.11)),",
            "FP32), 0.11)",
            "FP32), 1.0)",
        ),
        "rounded scores": ("pl.matmul(q,", "wide(narrow(pl.matmul(q,", "FP32), 0.11)", "FP32))), 0.11)"),
        "rounded parts": ("keep), part)", "keep), wide(narrow(part)))"),
    },
    {
        "one key of 4,096": (
            "pl.exp(pl.row_expand_sub(s, higher))",
            "pl.col_expand_mul(pl.exp(pl.row_expand_sub(s, higher)), wide(gap[:, at : at + 128]))",
        ),
        "one key missing from the sum": (
            "pl.row_sum(p)",
            "pl.row_sum(pl.col_expand_mul(p, wide(gap[:, at : at + 128])))",
        ),
        "one block short": ("range(32)", "range(31)"),
        "scale off by 0.2%": ("0.11", "0.11022"),
        "total not rescaled": ("pl.row_expand_mul(total, keep)", "total"),
        "sum not rescaled": ("pl.mul(weight, keep)", "weight"),
    },
    4096,
)

MLP = Family(
    "two-layer MLP",
    {"x": [16, 128], "w1": [128, 256], "w2": [256, 64]},
    [16, 64],
    lambda x, w1, w2: F.silu(x @ w1 * 0.09) @ w2,
    """
    h = pl.mul(pl.matmul(x, w1, out_dtype=pl.FP32), 0.09)
    below = pl.add(pl.exp(pl.neg(h)), 1.0)
    active = pl.div(h, below)
    result = pl.mul(pl.matmul(narrow(active), w2, out_dtype=pl.FP32), 1.0)
    """,
    {
        "as written": (),
        "reciprocal": ("pl.div(h, below)", "pl.mul(h, pl.recip(below))"),
        "other sign": ("pl.div(h, below)", "pl.sub(h, pl.div(h, pl.add(pl.exp(h), 1.0)))"),
        "rounded before the activation": (
            "pl.mul(pl.matmul(x, w1, out_dtype=pl.FP32), 0.09)",
            "wide(narrow(pl.mul(pl.matmul(x, w1, out_dtype=pl.FP32), 0.09)))",
        ),
        "rounded sigmoid": ("pl.div(h, below)", "pl.mul(h, wide(narrow(pl.recip(below))))"),
        "scale moved": ("narrow(active)", "narrow(pl.mul(active, 0.7))", "FP32), 1.0)", "FP32), 1 / 0.7)"),
    },
    {
        "one hidden unit": ("pl.div(h, below)", "pl.col_expand_mul(pl.div(h, below), wide(gap))"),
        "scale off by 0.2%": ("0.09", "0.09018"),
        "1.001 for 1": ("(h)), 1.0)", "(h)), 1.001)"),
        "GELU's sigmoid": ("pl.neg(h)", "pl.mul(h, -1.702)"),
        "bias of 1e-3": ("pl.div(h, below)", "pl.div(pl.add(h, 1e-3), below)"),
        "clamped at 2.5": ("pl.div(h, below)", "pl.minimum(pl.div(h, below), 2.5)"),
    },
    256,
)


def _int8_matmul(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True) / 127
    return ((x / scale).round().to(torch.int8).int() @ w.int()).float() * scale * scales * 0.01


INT8_MATMUL = Family(
    "INT8 matmul, per-token scales",
    {"x": [32, 256], "w_int8": [256, 64], "scales": [1, 64]},
    [32, 64],
    _int8_matmul,
    """
    v = wide(x[:, :])
    peak = pl.row_max(pl.abs(v))
    scale = pl.div(peak, 127.0)
    scaled = pl.row_expand_div(v, scale)
    whole = pl.cast(scaled, pl.INT32, mode="rint")
    small = pl.cast(pl.cast(whole, pl.FP16), pl.INT8)
    sums = pl.cast(pl.matmul(small, w_int8, out_dtype=pl.INT32), pl.FP32)
    result = pl.mul(pl.col_expand_mul(pl.row_expand_mul(sums, scale), wide(scales)), 0.01)
    """,
    {
        "as written": (),
        "reciprocal": ("pl.row_expand_div(v, scale)", "pl.row_expand_mul(v, pl.mul(pl.recip(peak), 127.0))"),
        "1 / 127": ("pl.div(peak, 127.0)", "pl.mul(peak, 0.007874016)"),
        "ties away from zero": ('mode="rint"', 'mode="round"'),
        "scales first": (
            "pl.col_expand_mul(pl.row_expand_mul(sums, scale), wide(scales))",
            "pl.row_expand_mul(pl.col_expand_mul(sums, wide(scales)), scale)",
        ),
        "rounded before the scales": ("pl.row_expand_mul(sums, scale)", "wide(narrow(pl.row_expand_mul(sums, scale)))"),
        "clamped": ("pl.cast(scaled,", "pl.cast(pl.minimum(pl.maximum(scaled, -127.0), 127.0),"),
    },
    {
        "truncates": ('mode="rint"', 'mode="trunc"'),
        "126 levels": ("127.0", "126.0"),
        "scaled back by 128": ("(sums, scale)", "(sums, pl.div(peak, 128.0))"),
        "clamped at 126": ("pl.cast(scaled,", "pl.cast(pl.minimum(scaled, 126.0),"),
        "one term short": ("pl.cast(scaled,", "pl.cast(pl.col_expand_mul(scaled, wide(gap)),"),
        "epsilon 1e-4 in the scale": ("pl.div(peak, 127.0)", "pl.add(pl.div(peak, 127.0), 1e-4)"),
    },
    256,
)

FAMILIES = [MATMUL, RMS_NORM, LAYER_NORM, SOFTMAX, ATTENTION, MLP, INT8_MATMUL]
