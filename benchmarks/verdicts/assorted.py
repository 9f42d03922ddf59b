"""More kinds of both sorts: backward passes, an optimiser, routing, quantisation, a loss and a convolution."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.verdicts.kind import (
    BF16,
    BLOCK,
    COLUMN,
    FP16,
    FP32,
    ROW,
    WIDTH,
    Given,
    Kind,
    gradient,
    softmax,
    stepped,
    times,
    with_weights,
)


def layer_norm_gradients(x: Any, w: Any, dy: Any) -> Any:
    centred = x - x.mean(-1)[:, None]
    deviation = ((centred**2).mean(-1)[:, None] + 1e-5) ** 0.5
    unit, g = centred / deviation, dy * w
    return (g - g.mean(-1)[:, None] - unit * (g * unit).mean(-1)[:, None]) / deviation, (dy * unit).sum(0)[None]


def by_layer_norm(x: Tensor, w: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    layer = with_weights(nn.LayerNorm(WIDTH), weight=w)
    return gradient(layer, x, dy), layer.weight.grad[None]


LAYER_NORM_BACKWARD = Kind(
    "layer norm backward",
    {"x": Given(BLOCK, FP16, times(1, 0.5)), "w": Given(ROW, FP16, times(0.2, 1)), "dy": Given(BLOCK, FP16)},
    {"dx": Given(BLOCK, FP16), "dw": Given(ROW, FP32)},
    """
    centred = pl.row_expand_sub(wide(x), pl.mul(pl.row_sum(wide(x)), 1 / 128))
    r = pl.rsqrt(pl.add(pl.div(pl.row_sum(pl.mul(centred, centred)), 128.0), 1e-5))
    unit = pl.row_expand_mul(centred, r)
    g = pl.col_expand_mul(wide(dy), wide(w))
    level = pl.row_expand_sub(g, pl.mul(pl.row_sum(g), 0.0078125))
    along = pl.row_expand_mul(unit, pl.mul(pl.row_sum(pl.mul(g, unit)), 2.0**-7))
    dx[:] = pl.cast(pl.row_expand_mul(pl.sub(level, along), r), pl.FP16)
    dw[:] = pl.col_sum(pl.mul(wide(dy), unit))
    """,
    layer_norm_gradients,
    by_layer_norm,
    layer_norm_gradients,
    {"unit saved in FP16": ("= pl.row_expand_mul(centred, r)", "= fp16(pl.row_expand_mul(centred, r))")},
    {
        "mean of the gradient kept": ("0.0078125", "0.0"),
        "unbiased variance": ("128.0", "127.0"),
        "projection over n - 1": ("2.0**-7", "1 / 127"),
        "weight gradient is weighted": ("pl.mul(wide(dy), unit)", "pl.mul(g, unit)"),
        "epsilon 1e-3": ("1e-5", "1e-3"),
    },
    {"terms of the weight gradient in BF16": ("pl.mul(wide(dy), unit)", "bf16(pl.mul(wide(dy), unit))")},
)


def gelu_slope(x: Any, tanh: Callable[[Any], Any]) -> Any:
    t = tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))
    return (1 + t) / 2 + x / 2 * (1 - t * t) * (2 / np.pi) ** 0.5 * (1 + 3 * 0.044715 * x * x)


GELU_BACKWARD = Kind(
    "GELU backward",
    {"x": Given(BLOCK, BF16), "dy": Given(BLOCK, BF16)},
    {"dx": Given(BLOCK, BF16)},
    """
    v = wide(x)
    square = pl.mul(v, v)
    inner = pl.mul(pl.mul(v, pl.add(pl.mul(square, 0.044715), 1.0)), -1.5957691216057308)
    s = pl.recip(pl.add(pl.exp(inner), 1.0))
    steep = pl.mul(pl.add(pl.mul(square, 0.134145), 1.0), 1.5957691216057308)
    slope = pl.add(s, pl.mul(pl.mul(v, steep), pl.mul(s, pl.add(pl.neg(s), 1.0))))
    dx[:] = pl.cast(pl.mul(wide(dy), slope), pl.BF16)
    """,
    lambda x, dy: dy * gelu_slope(x, torch.tanh),
    lambda x, dy: gradient(nn.GELU("tanh"), x, dy),
    lambda x, dy: dy * gelu_slope(x, np.tanh),
    {
        "constants of nine digits": ("1.5957691216057308", "1.59576912"),
        "slope in BF16": ("wide(dy), slope", "wide(dy), bf16(slope)"),
    },
    {
        "cubic not tripled": ("0.134145", "0.044715"),
        "digits swapped": ("0.044715", "0.047415"),
        "constant of two digits": ("1.5957691216057308", "1.6"),
        "second term lost": ("wide(dy), slope", "wide(dy), s"),
    },
)


def rms_prop(p: Any, g: Any, v: Any, m: Any) -> Any:
    v = 0.95 * v + 0.05 * g * g
    m = 0.8 * m + g / (v**0.5 + 1e-6)
    return p - 0.002 * m, v, m


RMS_PROP = Kind(
    "RMSprop with momentum",
    {
        "p": Given(BLOCK, FP32),
        "g": Given(BLOCK, FP16, times(0.1)),
        "v": Given(BLOCK, FP32, lambda shape: torch.rand(shape) * 0.02 + 0.001),
        "m": Given(BLOCK, FP32),
    },
    dict.fromkeys("pvm"),
    """
    grad = wide(g)
    second = pl.add(pl.mul(v[0:16, 0:128], 0.95), pl.mul(pl.mul(grad, grad), 0.05))
    speed = pl.add(pl.mul(m[0:16, 0:128], 0.8), pl.div(grad, pl.add(pl.sqrt(second), 1e-6)))
    p[:] = pl.sub(p[0:16, 0:128], pl.mul(speed, 0.002))
    v[:] = second
    m[:] = speed
    """,
    rms_prop,
    lambda p, g, v, m: stepped(
        torch.optim.RMSprop,
        p,
        g,
        {"step": torch.tensor(3.0), "square_avg": v, "momentum_buffer": m},
        lr=0.002,
        alpha=0.95,
        eps=1e-6,
        momentum=0.8,
    ),
    rms_prop,
    {
        "as a step towards the square": (
            "pl.mul(v[0:16, 0:128], 0.95), pl.mul(pl.mul(grad, grad), 0.05)",
            "v[0:16, 0:128], pl.mul(pl.sub(pl.mul(grad, grad), v[0:16, 0:128]), 0.05)",
        )
    },
    {
        "epsilon under the root": ("pl.add(pl.sqrt(second), 1e-6)", "pl.sqrt(pl.add(second, 1e-6))"),
        "old average used": ("pl.sqrt(second)", "pl.sqrt(v[0:16, 0:128])"),
        "old momentum used": ("pl.mul(speed, 0.002)", "pl.mul(m[0:16, 0:128], 0.002)"),
        "rate 5% high": ("0.002", "0.0021"),
    },
    {
        "weights in FP16": ("pl.sub(p[0:16, 0:128],", "pl.sub(fp16(p[0:16, 0:128]),"),
        "average in BF16": ("= second", "= bf16(second)"),
        "momentum in BF16": ("= speed", "= bf16(speed)"),
    },
)


def switched(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = nn.Sigmoid()(x)
    chosen = F.one_hot((scores + bias).argmax(1), 32)
    return 2.5 * scores * chosen, chosen.float().mean(0, True)


SWITCH = Kind(
    "top-1 routing with a bias",
    {"x": Given((64, 32), FP32), "bias": Given((1, 32), FP32, times(0.05))},
    {"gates": Given((64, 32), FP32), "load": Given((1, 32), FP32)},
    """
    score = pl.recip(pl.add(pl.exp(pl.neg(x)), 1.0))
    biased = pl.col_expand_add(score, bias)
    chosen = pl.cmp(pl.row_expand_sub(biased, pl.row_max(biased)), 0.0, cmp_type=5)
    gates[:] = pl.mul(pl.mul(score, chosen), 2.5)
    load[:] = pl.mul(pl.col_sum(chosen), 1 / 64)
    """,
    lambda x, bias: (2.5 * (s := x.sigmoid()) * (c := s + bias == (s + bias).amax(1, True)), c.sum(0, True) / 64),
    switched,
    lambda x, bias: (
        2.5 * (s := 1 / (1 + np.exp(-x))) * (c := np.eye(32)[(s + bias).argmax(1)]),
        c.mean(0, keepdims=True),
    ),
    {"scaled first": ("pl.mul(pl.mul(score, chosen), 2.5)", "pl.mul(pl.mul(score, 2.5), chosen)")},
    {
        "bias ignored": ("(score, bias)", "(score, pl.mul(bias, 0.0))"),
        "bias in the gate": ("pl.mul(score, chosen)", "pl.mul(biased, chosen)"),
        "near seconds are chosen too": ("0.0, cmp_type", "-0.01, cmp_type"),
        "load lacks the last tokens": ("pl.col_sum(chosen)", "pl.col_sum(chosen[0:56, :])"),
    },
    {"gates in FP16": ("pl.mul(score, chosen)", "pl.mul(fp16(score), chosen)")},
)


class FakeInt4(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        low, high = x.aminmax(dim=1, keepdim=True)
        step = (high - low) / 15
        zero = (-low / step).round()
        return torch.fake_quantize_per_channel_affine(x, step[:, 0], zero[:, 0].int(), 0, 0, 15)


def fake_int4(x: Any, low: Any, high: Any) -> Any:
    step = (high - low) / 15
    zero = (-low / step).round()
    return (((x / step).round() + zero).clip(0, 15) - zero) * step


INT4 = Kind(
    "INT4 with a zero point",
    {"x": Given(BLOCK, FP32, times(1, 0.3))},
    {"y": Given(BLOCK, FP32)},
    """
    low = pl.row_min(x)
    step = pl.div(pl.sub(pl.row_max(x), low), 15.0)
    zero = wide(pl.cast(pl.neg(pl.div(low, step)), pl.INT32, mode="rint"))
    whole = wide(pl.cast(pl.row_expand_div(x, step), pl.INT32, mode="rint"))
    level = pl.minimum(pl.maximum(pl.row_expand_add(whole, zero), 0.0), 15.0)
    y[:] = pl.row_expand_mul(pl.row_expand_sub(level, zero), step)
    """,
    lambda x: fake_int4(x, x.amin(1, True), x.amax(1, True)),
    FakeInt4(),
    lambda x: fake_int4(x, x.min(1, keepdims=True), x.max(1, keepdims=True)),
    {"by a reciprocal": ("div(x, step)", "mul(x, pl.recip(step))")},
    {
        "16 steps": ("low), 15.0", "low), 16.0"),
        "zero point is floored": ('step)), pl.INT32, mode="rint"', 'step)), pl.INT32, mode="floor"'),
        "top level unused": ("0.0), 15.0", "0.0), 14.0"),
        "values are truncated": ('(x, step), pl.INT32, mode="rint"', '(x, step), pl.INT32, mode="trunc"'),
    },
    {
        "input in BF16": ("div(x, step)", "div(bf16(x), step)"),
        "step stored in FP16": ("zero), step)", "zero), fp16(step))"),
    },
)

DISTILLATION = Kind(
    "distillation loss",
    {"x": Given(BLOCK, FP32, times(3)), "teacher": Given(BLOCK, FP32, times(3))},
    {"loss": Given(COLUMN, FP32)},
    """
    a = pl.mul(x, 0.25)
    b = pl.div(teacher, 4.0)
    ours = pl.row_expand_sub(a, pl.log(pl.row_sum(pl.exp(a))))
    theirs = pl.row_expand_sub(b, pl.log(pl.row_sum(pl.exp(b))))
    loss[:] = pl.mul(pl.row_sum(pl.mul(pl.exp(theirs), pl.sub(theirs, ours))), 16.0)
    """,
    lambda x, teacher: 16 * ((p := (teacher / 4).softmax(-1)) * (p.log() - (x / 4).log_softmax(-1))).sum(-1, True),
    lambda x, teacher: (
        16 * nn.KLDivLoss(reduction="none")(F.log_softmax(x / 4, -1), F.softmax(teacher / 4, -1)).sum(-1, True)
    ),
    lambda x, teacher: 16 * ((p := softmax(teacher / 4)) * np.log(p / softmax(x / 4))).sum(-1, keepdims=True),
    {
        "as two sums": (
            "pl.row_sum(pl.mul(pl.exp(theirs), pl.sub(theirs, ours)))",
            "pl.sub(pl.row_sum(pl.mul(pl.exp(theirs), theirs)), pl.row_sum(pl.mul(pl.exp(theirs), ours)))",
        )
    },
    {
        "the other direction": ("pl.exp(theirs), pl.sub(theirs, ours)", "pl.exp(ours), pl.sub(ours, theirs)"),
        "temperature not squared": ("16.0", "4.0"),
        "student's sum lacks its tail": ("pl.exp(a)", "pl.exp(a[:, 0:120])"),
        "teacher's logits clamped": ("pl.div(teacher, 4.0)", "pl.div(pl.minimum(teacher[:, :], 8.0), 4.0)"),
    },
    {
        "probabilities in BF16": ("pl.exp(theirs)", "bf16(pl.exp(theirs))"),
        "logarithms in FP16": ("(theirs, ours)", "(theirs, fp16(ours))"),
    },
)


def convolved(x: Any, w: Any, exp: Callable[[Any], Any]) -> Any:
    total = sum(x[tap : tap + 16] * w[tap] for tap in range(4))
    return total / (1 + exp(-total))


CONVOLUTION = Kind(
    "causal convolution",
    {"x": Given((19, WIDTH), BF16), "w": Given((4, WIDTH), BF16, times(0.5))},
    {"y": Given(BLOCK, BF16)},
    """
    total = pl.full([16, 128], dtype=pl.FP32, value=0.0)
    for tap in pl.range(4):
        total = pl.add(total, pl.col_expand_mul(wide(x[tap : tap + 16, :]), wide(w[tap : tap + 1, :])))
    y[:] = pl.cast(pl.div(total, pl.add(pl.exp(pl.neg(total)), 1.0)), pl.BF16)
    """,
    lambda x, w: convolved(x, w, torch.exp),
    lambda x, w: (
        nn.SiLU()(with_weights(nn.Conv1d(WIDTH, WIDTH, 4, groups=WIDTH, bias=False), weight=w.T[:, None])(x.T)).T
    ),
    lambda x, w: convolved(x, w, np.exp),
    {"sum rounded before the gate": ("y[:] =", "total = bf16(total)\ny[:] =")},
    {
        "taps reversed": ("w[tap : tap + 1, :]", "w[3 - tap : 4 - tap, :]"),
        "oldest tap lost": ("range(4)", "range(1, 4)"),
        "starts at 0.005": ("value=0.0", "value=0.005"),
        "exponent is clamped": ("pl.neg(total)", "pl.minimum(pl.neg(total), 3.0)"),
    },
)

KINDS = [LAYER_NORM_BACKWARD, GELU_BACKWARD, RMS_PROP, SWITCH, INT4, DISTILLATION, CONVOLUTION]
