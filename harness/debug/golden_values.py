"""The values that a golden computes in FP64, with those that torch keeps inside an op such as `softmax`.

A kernel spells such an op out, so its steps are worked out here in the usual ways, so that the kernel's values can
be found among them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from harness.card.values import Data
from harness.core.source import definition_place
from harness.debug.lineup import MAX_TENSOR, Computed, Lineup
from harness.verdict import Reference
from harness.verdict.replay import CONVERSIONS, only_moves
from harness.verdict.trace import tensors_in

Steps = Iterator[tuple[str, list[Any], Tensor]]  # Each with its name and operands.


def _softmax(x: Tensor, dim: Any, *_: Any) -> Steps:
    yield "amax", [x], (top := x.amax(dim, True))
    yield "sub", [x, top], (shifted := x - top)
    yield "exp", [shifted], (powers := shifted.exp())
    yield "sum", [powers], (total := powers.sum(dim, True))
    yield "div", [powers, total], powers / total
    yield "reciprocal", [total], 1 / total
    yield "log", [total], total.log()
    yield "add", [total.log(), top], total.log() + top
    yield "exp", [x], x.exp()
    yield "sum", [x.exp()], x.exp().sum(dim, True)


def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, *_: Any) -> Steps:
    yield "mul", [gradient, y], (product := gradient * y)
    yield "sum", [product], (total := product.sum(dim, True))
    yield "sub", [gradient, total], gradient - total


def _mean(x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Steps:
    yield "sum", [x], (total := x.sum(dim, True))
    yield "div", [total, x.numel() // total.numel()], x.mean(dim, True)


def _squares(x: Tensor, dim: Any) -> Steps:
    yield "square", [x], x * x
    yield from _mean(x * x, dim)


def _variance(x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Steps:
    yield from _mean(x, dim)
    yield "sub", [x, mean := x.mean(dim, True)], x - mean
    yield from _squares(x - mean, dim)
    yield from _squares(x, dim)
    yield "square", [mean], mean * mean


def _normalised(x: Tensor, axes: list[int], weight: Tensor | None, eps: float) -> Steps:
    yield "add", [mean := (x * x).mean(axes, True), eps], mean + eps
    yield "sqrt", [mean + eps], (root := (mean + eps).sqrt())
    yield "rsqrt", [mean + eps], 1 / root
    yield "div", [x, root], x / root
    if weight is not None:
        yield "mul", [x / root, weight], x / root * weight


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, _: Any, eps: float) -> Steps:
    axes = list(range(-len(shape), 0))
    yield from _variance(x, axes)
    yield from _normalised(x - x.mean(axes, True), axes, weight, eps)


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Steps:
    axes = list(range(-len(shape), 0))
    yield from _squares(x, axes)
    yield from _normalised(x, axes, weight, eps or 0.0)


def _norm(x: Tensor, order: float = 2, dim: Any = None, *_: Any, **__: Any) -> Steps:
    yield "abs", [x], x.abs()
    yield from _squares(x, dim)


def _sigmoid(x: Tensor, *_: Any) -> Steps:
    for signed in (-x, x):
        yield "mul", [x], signed
        yield "exp", [signed], (power := signed.exp())
        yield "add", [power, 1], power + 1
        yield "reciprocal", [power + 1], (sigmoid := 1 / (power + 1))
        yield "mul", [x, sigmoid], x * sigmoid


def _tanh(x: Tensor) -> Steps:
    yield from _sigmoid(2 * x)


def _gelu(x: Tensor, approximate: str = "none") -> Steps:
    yield "square", [x], x * x
    yield "mul", [x * x, x], (cube := x * x * x)
    yield "mul", [cube, 0.044715], cube * 0.044715
    yield "add", [cube * 0.044715, x], (inner := x + cube * 0.044715)
    yield "mul", [inner, factor := math.sqrt(2 / math.pi)], inner * factor
    yield from _tanh(inner * factor)


def _attention(q: Tensor, k: Tensor, v: Tensor, _: float = 0, is_causal: bool = False, **given: Any) -> Steps:
    scale = given.get("scale") or q.shape[-1] ** -0.5
    if q.numel() // q.shape[-1] * k.shape[-2] <= MAX_TENSOR:
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
        yield "mul", [q, scale], q * scale
        yield "bmm", [q, k.mT], (scores := q @ k.mT)
        yield "mul", [scores, scale], (scores := scores * scale)
        if is_causal:
            scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
        if given.get("attn_mask") is not None:
            yield "add", [scores, given["attn_mask"]], (scores := scores + given["attn_mask"])
        yield from _softmax(scores, -1)


def _product(_: Tensor, left: Tensor, right: Tensor, **__: Any) -> Steps:
    yield "mm", [left, right], left @ right


def _scaled_term(x: Tensor, other: Any, alpha: float = 1) -> Steps:
    if alpha != 1 and isinstance(other, Tensor):
        yield "mul", [other, alpha], other * alpha


def _quotient(_: Any, divisor: Any, **__: Any) -> Steps:
    if isinstance(divisor, Tensor):
        yield "reciprocal", [divisor], 1 / divisor


def _rsqrt(x: Tensor) -> Steps:
    yield "sqrt", [x], x.sqrt()


_INNER_STEPS: dict[str, Callable[..., Steps]] = {
    **dict.fromkeys(["_softmax", "_safe_softmax", "_log_softmax", "logsumexp"], _softmax),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], _variance),
    **dict.fromkeys(["sigmoid", "silu", "softplus", "log_sigmoid_forward"], _sigmoid),
    **dict.fromkeys(["addmm", "baddbmm"], _product),
    **dict.fromkeys(["add", "sub"], _scaled_term),
    "_softmax_backward_data": _softmax_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "linalg_vector_norm": _norm,
    "mean": _mean,
    "tanh": _tanh,
    "gelu": _gelu,
    "div": _quotient,
    "rsqrt": _rsqrt,
}


def _arrays(*values: Any) -> list[Data]:
    """The tensors and numbers among them. A narrow float that is too large to look in is left out."""
    tensors = (x.detach() for x in tensors_in(*values) if x.is_cpu and x.numel() <= MAX_TENSOR and not x.is_complex())
    numbers = [np.array(float(each)) for each in values if type(each) in (int, float)]
    return [*(x.double().numpy() for x in tensors), *numbers]


def _computed(reference: Reference) -> Iterator[Computed]:
    for op, args, kwargs, result in reference.truth.wide_ops():
        results = tensors_in(result)
        is_widening = op.name in CONVERSIONS and all(x.is_floating_point() for x in tensors_in(*args, *results))
        if is_widening or (only_moves(op) and op.operands):
            continue
        own = op.name.strip("_").removesuffix("_for_cpu")
        # An op that works in place has overwritten its operand by now.
        if op.name in _INNER_STEPS and not op.written and all(x.numel() <= MAX_TENSOR for x in results):
            with suppress(TypeError, RuntimeError):  # Another overload of that name.
                for step, (name, operands, value) in enumerate(_INNER_STEPS[op.name](*args, **kwargs)):
                    yield from (Computed(op.place, name, _arrays(*operands), x, step, own) for x in _arrays(value))
        operands = _arrays(*args, *kwargs.values())
        for step, x in enumerate(_arrays(*results)):
            yield Computed(op.place, own, operands, x, -1 - step)


def golden_lineup(reference: Reference) -> Lineup:
    """All the golden's values, with its inputs and the values that it gives under names. Raises `CutShort`."""
    lineup, place = Lineup(), definition_place(reference.golden.function)
    for computed in _computed(reference):
        lineup.add(computed)
    for name, tensor in reference.intermediates.items():
        for values in _arrays(tensor):
            lineup.names.add(name)
            lineup.add(Computed(place, name, [], values))
    for name, tensor in reference.golden.inputs.items():
        for values in _arrays(tensor) if name not in reference.specs else ():
            lineup.add(Computed(place, name, [], values))
    return lineup
