"""Kinds that were written after the verdict's rules, with their faults fixed before any verdict on them was seen."""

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
    one_hot,
    softmax,
    stepped,
    times,
    with_weights,
)


def geglu(x: Any, w: Any, up: Any, lib: Any) -> Any:
    h = x @ w
    return h / (1 + lib.exp(-1.702 * h)) * up


GEGLU = Kind(
    "quick GELU gate after a product",
    {"x": Given(BLOCK, BF16), "w": Given((WIDTH, WIDTH), BF16, times(0.1)), "up": Given(BLOCK, BF16)},
    {"y": Given(BLOCK, BF16)},
    """
    h = pl.matmul(x, w, out_dtype=pl.FP32)
    gate = pl.div(h, pl.add(pl.exp(pl.mul(h, -1.702)), 1.0))
    y[:] = pl.cast(pl.mul(gate, wide(up)), pl.BF16)
    """,
    lambda x, w, up: geglu(x, w, up, torch),
    lambda x, w, up: (h := with_weights(nn.Linear(WIDTH, WIDTH, False), weight=w.T)(x)) * nn.Sigmoid()(1.702 * h) * up,
    lambda x, w, up: geglu(x, w, up, np),
    {"product stored in BF16": ("gate =", "h = bf16(h)\ngate ="), "gate in BF16": ("mul(gate,", "mul(bf16(gate),")},
    {
        "SiLU": ("-1.702", "-1.0"),
        "digits swapped": ("1.702", "1.720"),
        "gate is clamped": ("pl.mul(gate,", "pl.mul(pl.minimum(gate, 3.0),"),
        "epsilon in the denominator": ("), 1.0))", "), 1.005))"),
    },
)


def scan_step(state: Any, x: Any, dt: Any, rate: Any, lib: Any) -> Any:
    step = lib.log1p(lib.exp(dt))
    return state * lib.exp(-step * lib.exp(rate)) + step * x


SCAN_STEP = Kind(
    "step of a selective scan",
    {
        "state": Given(BLOCK, FP32),
        "x": Given(BLOCK, BF16),
        "dt": Given(BLOCK, FP32, times(1.5, -1)),
        "rate": Given(ROW, FP32, times(0.5)),
    },
    {"state": None},
    """
    step = pl.log(pl.add(pl.exp(dt), 1.0))
    decay = pl.exp(pl.neg(pl.col_expand_mul(step, pl.exp(rate))))
    state[:] = pl.add(pl.mul(state[0:16, 0:128], decay), pl.mul(step, wide(x)))
    """,
    lambda **given: scan_step(**given, lib=torch),
    lambda state, x, dt, rate: torch.addcmul(state * (-(step := nn.Softplus()(dt)) * rate.exp()).exp(), step, x),
    lambda **given: scan_step(**given, lib=np),
    {
        "softplus from the other side": (
            "pl.log(pl.add(pl.exp(dt), 1.0))",
            "pl.add(pl.log(pl.add(pl.exp(pl.neg(dt)), 1.0)), dt)",
        )
    },
    {
        "softplus is linear above 4": (
            "pl.log(pl.add(pl.exp(dt), 1.0))",
            "pl.maximum(pl.log(pl.add(pl.exp(pl.minimum(dt[:, :], 4.0)), 1.0)), dt)",
        ),
        "step has a floor": ("decay =", "step = pl.maximum(step, 0.01)\ndecay ="),
        "rate is not exponentiated": ("pl.exp(rate)", "pl.add(rate, 1.0)"),
        "input decays too": ("pl.mul(step, wide(x))", "pl.mul(pl.mul(step, decay), wide(x))"),
    },
    {
        "state in FP16": ("state[0:16, 0:128]", "fp16(state[0:16, 0:128])"),
        "decay in BF16": (", decay)", ", bf16(decay))"),
    },
)


def focal(x: Any, label: Any, lib: Any) -> Any:
    right = 1 / (1 + lib.exp(-x * (2 * label - 1)))
    return -(0.75 - 0.5 * label) * (1 - right) ** 2 * lib.log(right)


def by_cross_entropy(x: Tensor, label: Tensor) -> Tensor:
    entropy = nn.BCEWithLogitsLoss(reduction="none")(x, label)
    return torch.where(label > 0, 0.25, 0.75) * (1 - (-entropy).exp()) ** 2 * entropy


FOCAL_LOSS = Kind(
    "focal loss",
    {"x": Given(BLOCK, FP16, times(2)), "label": Given(BLOCK, FP16, lambda shape: torch.rand(shape) < 0.3)},
    {"loss": Given(BLOCK, FP16)},
    """
    sign = pl.sub(pl.mul(wide(label), 2.0), 1.0)
    right = pl.recip(pl.add(pl.exp(pl.neg(pl.mul(wide(x), sign))), 1.0))
    miss = pl.add(pl.neg(right), 1.0)
    weight = pl.sub(pl.mul(wide(label), 0.5), 0.75)
    loss[:] = pl.cast(pl.mul(pl.mul(weight, pl.mul(miss, miss)), pl.log(right)), pl.FP16)
    """,
    lambda x, label: focal(x, label, torch),
    by_cross_entropy,
    lambda x, label: focal(x, label, np),
    {"square in FP16": ("pl.mul(miss, miss)", "fp16(pl.mul(miss, miss))")},
    {
        "gamma of 1": ("pl.mul(miss, miss)", "miss"),
        "alpha for the other class": (
            "pl.sub(pl.mul(wide(label), 0.5), 0.75)",
            "pl.sub(pl.mul(wide(label), -0.5), 0.25)",
        ),
        "epsilon in the logarithm": ("pl.log(right)", "pl.log(pl.add(right, 1e-4))"),
        "probability is clamped": ("pl.log(right)", "pl.log(pl.maximum(right, 0.01))"),
    },
    {"probability in BF16": ("miss =", "right = bf16(right)\nmiss =")},
)


def adamax(p: Any, g: Any, m: Any, u: Any, lib: Any) -> Any:
    m, u = 0.9 * m + 0.1 * g, lib.maximum(0.999 * u, abs(g) + 1e-8)
    return p - 0.002 / (1 - 0.9**5) * m / u, m, u


ADAMAX = Kind(
    "Adamax",
    {
        "p": Given(BLOCK, FP32),
        "g": Given(BLOCK, BF16, times(0.1)),
        "m": Given(BLOCK, FP32, times(0.05)),
        "u": Given(BLOCK, FP32, lambda shape: torch.rand(shape) * 0.2 + 0.01),
    },
    dict.fromkeys("pmu"),
    """
    first = pl.add(pl.mul(m[0:16, 0:128], 0.9), pl.mul(wide(g), 0.1))
    peak = pl.maximum(pl.mul(u[0:16, 0:128], 0.999), pl.add(pl.abs(wide(g)), 1e-8))
    p[:] = pl.sub(p[0:16, 0:128], pl.mul(pl.div(first, peak), 0.002 / 0.40951))
    m[:] = first
    u[:] = peak
    """,
    lambda **given: adamax(**given, lib=torch),
    lambda p, g, m, u: stepped(torch.optim.Adamax, p, g, {"step": torch.tensor(4.0), "exp_avg": m, "exp_inf": u}),
    lambda **given: adamax(**given, lib=np),
    {"by a reciprocal": ("pl.div(first, peak)", "pl.mul(first, pl.recip(peak))")},
    {
        "correction of the step before": ("0.40951", "0.3439"),
        "peak does not decay": ("0.999", "1.0"),
        "sign of the gradient kept": ("pl.abs(wide(g))", "wide(g)"),
        "old peak used": ("pl.div(first, peak)", "pl.div(first, u[0:16, 0:128])"),
    },
    {"average in BF16": ("= first", "= bf16(first)"), "peak in BF16": ("= peak", "= bf16(peak)")},
)


def balanced(x: Any, lib: Any) -> Any:
    plan = lib.exp(x)
    for _ in range(3):
        plan = plan / (plan.sum(0)[None] + 1e-6)
        plan = plan / (plan.sum(1)[:, None] + 1e-6)
    return plan


def by_normalising(x: Tensor) -> Tensor:
    plan = x.exp()
    for axis in (0, 1) * 3:
        plan = plan / (torch.linalg.vector_norm(plan, 1, axis, keepdim=True) + 1e-6)
    return plan


SINKHORN = Kind(
    "Sinkhorn routing",
    {"x": Given((64, 32), BF16, times(2))},
    {"plan": Given((64, 32), BF16)},
    """
    q = pl.exp(wide(x))
    for turn in pl.range(3):
        q = pl.col_expand_div(q, pl.add(pl.col_sum(q), 1e-6))
        q = pl.row_expand_div(q, pl.add(pl.row_sum(q), 1e-6))
    plan[:] = pl.cast(q, pl.BF16)
    """,
    lambda x: balanced(x, torch),
    by_normalising,
    lambda x: balanced(x, np),
    {"start in BF16": ("pl.exp(wide(x))", "bf16(pl.exp(wide(x)))")},
    {
        "one turn fewer": ("range(3)", "range(2)"),
        "one turn more": ("range(3)", "range(4)"),
        "epsilon 1e-2": ("1e-6", "1e-2"),
        "last tokens left out of the load": ("pl.col_sum(q)", "pl.col_sum(q[0:56, :])"),
    },
)


def z_loss_gradient(p: Any, total: Any, target: Any) -> Any:
    return (p * (1 + 2e-3 * total) - target) / 16


def z_loss(x: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(x, target.argmax(1)) + 1e-3 * x.logsumexp(1).square().mean()


Z_LOSS = Kind(
    "cross entropy backward with a z-loss",
    {"x": Given(BLOCK, BF16, times(2)), "target": Given(BLOCK, BF16, one_hot)},
    {"dx": Given(BLOCK, BF16), "lse": Given(COLUMN, FP32)},
    """
    top = pl.row_max(wide(x))
    e = pl.exp(pl.row_expand_sub(wide(x), top))
    total = pl.add(pl.log(pl.row_sum(e)), top)
    p = pl.row_expand_div(e, pl.row_sum(e))
    scaled = pl.row_expand_mul(p, pl.add(pl.mul(total, 2e-3), 1.0))
    dx[:] = pl.cast(pl.mul(pl.sub(scaled, wide(target)), 0.0625), pl.BF16)
    lse[:] = total
    """,
    lambda x, target: (z_loss_gradient(x.softmax(1), total := x.logsumexp(1, True), target), total),
    lambda x, target: (gradient(lambda x: z_loss(x, target), x), x.logsumexp(1, True)),
    lambda x, target: (z_loss_gradient(softmax(x), total := np.log(np.exp(x).sum(1))[:, None], target), total),
    {"probabilities in BF16": ("mul(p,", "mul(bf16(p),")},
    {
        "square not differentiated": ("2e-3", "1e-3"),
        "maximum left out of the z-loss": ("pl.mul(total, 2e-3)", "pl.mul(pl.sub(total, top), 2e-3)"),
        "target is scaled too": ("mul(p,", "mul(pl.sub(p, wide(target)),", "pl.sub(scaled, wide(target))", "scaled"),
        "mean over n - 1": ("0.0625", "1 / 15"),
    },
)


def fake_int8_by_columns(x: Any, smooth: Any, peak: Any) -> Any:
    step = peak(abs(x / smooth)) / 127
    return (x / smooth / step).round() * step


SMOOTH_QUANT = Kind(
    "smoothed INT8 by columns",
    {"x": Given((32, WIDTH), FP16), "smooth": Given(ROW, FP32, lambda shape: torch.rand(shape) + 0.5)},
    {"y": Given((32, WIDTH), FP16)},
    """
    v = pl.col_expand_div(wide(x), smooth)
    step = pl.div(pl.col_max(pl.abs(v)), 127.0)
    level = wide(pl.cast(pl.col_expand_div(v, step), pl.INT32, mode="rint"))
    y[:] = pl.cast(pl.col_expand_mul(level, step), pl.FP16)
    """,
    lambda x, smooth: fake_int8_by_columns(x, smooth, lambda x: x.amax(0, True)),
    lambda x, smooth: torch.fake_quantize_per_channel_affine(
        v := x / smooth, v.abs().amax(0) / 127, torch.zeros(WIDTH, dtype=torch.int32), 1, -127, 127
    ),
    lambda x, smooth: fake_int8_by_columns(x, smooth, lambda x: x.max(0, keepdims=True)),
    {"by a reciprocal": ("div(v, step)", "mul(v, pl.recip(step))")},
    {
        "128 steps": ("127.0", "128.0"),
        "sign kept in the peak": ("pl.abs(v)", "v"),
        "values are floored": ('"rint"', '"floor"'),
        "peak of half the rows": ("pl.abs(v)", "pl.abs(v[0:16, :])"),
    },
    {"step in BF16": ("level =", "step = bf16(step)\nlevel =")},
)

KINDS = [GEGLU, SCAN_STEP, FOCAL_LOSS, ADAMAX, SINKHORN, Z_LOSS, SMOOTH_QUANT]
