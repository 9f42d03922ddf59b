"""Neighbourhood attention on one to three axes: the host's side, which refuses bad arguments without needing Triton."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kernels.triton.arguments import FLOATS, check_query, check_tensor, rows_in

# The box of queries that one program takes, by the number of axes. A compact box shares the most keys.
_BOXES = {1: (1, 1, 64), 2: (1, 8, 8), 3: (4, 4, 4)}


class _Axis(NamedTuple):
    length: int = 1
    window: int = 1
    dilation: int = 1
    causal: int = 0


def _axes(
    lengths: Sequence[int], window: Sequence[int], dilation: Sequence[int] | None, causal: Sequence[bool] | None
) -> list[_Axis]:
    dilation = [1] * len(lengths) if dilation is None else dilation
    causal = [False] * len(lengths) if causal is None else causal
    for name, entries in (("window", window), ("dilation", dilation), ("causal", causal)):
        if len(entries) != len(lengths):
            raise ValueError(f"{name} is {list(entries)}, but must have one entry for each of {len(lengths)} axes")
    axes = list(map(_Axis, lengths, window, dilation, map(int, causal)))
    for n, axis in enumerate(axes):
        if axis.window < 2 or axis.dilation < 1 or axis.window * axis.dilation > axis.length:
            raise ValueError(
                f"axis {n} has length {axis.length}, window {axis.window} and dilation {axis.dilation}, "
                "but needs window >= 2, dilation >= 1 and window * dilation <= length"
            )
    return axes


def _check_bias(bias: torch.Tensor, q: torch.Tensor, axes: Sequence[_Axis]) -> None:
    for n, axis in enumerate(axes):
        if axis.causal:
            raise NotImplementedError(f"a positional bias cannot be used with a causal axis, and axis {n} is causal")
        if axis.window % 2 == 0:
            raise NotImplementedError(f"a positional bias needs odd windows, and that of axis {n} is {axis.window}")
    check_tensor("bias", bias, [q.shape[-2], *(2 * axis.window - 1 for axis in axes)], [q.dtype], q.device)


def neighbourhood_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    window: Sequence[int],
    dilation: Sequence[int] | None = None,
    causal: Sequence[bool] | None = None,
    bias: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    scale: float | None = None,
) -> None:
    """The layouts are those of `golden.neighbourhood`. `lse`, if given, receives the log-sum-exp in FP32.

    Giving or leaving out `bias` and `lse` runs the same compiled kernel.
    """
    if q.dim() - 3 not in _BOXES:
        raise ValueError(f"the query has shape {list(q.shape)}, but must be [batch, one to three axes, heads, dim]")
    check_query(q, q.dim())
    batch, *lengths, heads, dim = q.shape
    axes = _axes(lengths, window, dilation, causal)
    if bias is not None:
        _check_bias(bias, q, axes)
    check_tensor("k", k, q.shape, [q.dtype], q.device)
    check_tensor("v", v, q.shape, [q.dtype], q.device)
    check_tensor("out", out, q.shape, FLOATS, q.device)
    if lse is not None:
        check_tensor("lse", lse, q.shape[:-1], [torch.float32], q.device)

    from kernels.triton.neighbourhood_kernel import attend

    box = _BOXES[len(axes)]
    axes = [_Axis()] * (3 - len(axes)) + axes
    boxes = math.prod(a.dilation * math.ceil(a.length / (a.dilation * side)) for a, side in zip(axes, box, strict=True))
    attend[(batch * heads * boxes,)](
        *(q, k, v, out),
        # Triton compiles again for None, so an absent tensor is an empty one of the same type.
        q.new_empty(0) if bias is None else bias,
        q.new_empty(0, dtype=torch.float32) if lse is None else lse,
        int(bias is not None),
        int(lse is not None),
        dim**-0.5 if scale is None else float(scale),
        heads,
        *(setting for axis in axes for setting in axis),
        *box,
        DIM=dim,
        KEYS=min(rows_in(8 * 1024, q), 64),
        num_stages=2,
    )
