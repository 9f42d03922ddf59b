"""Neighbourhood attention: each query attends to a window of keys around it, on one to three axes."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from golden.precision import widen


class _Slot(NamedTuple):
    """One position of the window on one axis. Each field has an entry for every query on that axis."""

    key: torch.Tensor
    bias: torch.Tensor
    seen: torch.Tensor


def _slots(length: int, window: int, dilation: int, causal: bool) -> list[_Slot]:
    if window < 2 or dilation < 1 or window * dilation > length:
        raise ValueError(f"a window of {window} at dilation {dilation} does not suit an axis of length {length}")
    query = torch.arange(length)
    group, place = query % dilation, query // dilation
    if causal:
        start = (place - window + 1).clamp(min=0)
    else:
        group_length = (length - group + dilation - 1) // dilation
        start = torch.minimum((place - window // 2).clamp(min=0), group_length - window)
    places = [start + step for step in range(window)]
    return [_Slot(group + dilation * t, t - place + window - 1, (t <= place) | (not causal)) for t in places]


def neighbourhood_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    window: Sequence[int],
    dilation: Sequence[int] | None = None,
    causal: Sequence[bool] | None = None,
    bias: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output and the natural log-sum-exp, in FP32 or wider.

    `q`, `k` and `v` are `[batch, *axes, heads, dim]`; `window`, `dilation` and `causal` have an entry for each axis.
    `bias` is `[heads, *(2 * window - 1)]`, indexed by key minus query in dilated steps, and is not scaled.
    At an edge the window slides inward, unless the axis is causal: then it shrinks.
    """
    lengths = q.shape[1:-2]
    settings = zip(lengths, window, dilation or [1] * len(lengths), causal or [False] * len(lengths), strict=True)
    axes = [_slots(*axis) for axis in settings]
    q, k, v = widen(q) * (q.shape[-1] ** -0.5 if scale is None else scale), widen(k), widen(v)

    def grid(entries: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return torch.meshgrid(*entries, indexing="ij")

    keys, scores = [], []
    for slots in itertools.product(*axes):
        key: tuple[slice | torch.Tensor, ...] = (slice(None), *grid([slot.key for slot in slots]))
        score = (q * k[key]).sum(-1)
        if bias is not None:
            score = score + bias.movedim(0, -1)[grid([slot.bias for slot in slots])]
        seen = torch.stack(grid([slot.seen for slot in slots])).all(0)
        keys.append(key)
        scores.append(score.masked_fill(~seen[..., None], -torch.inf))

    lse = torch.stack(scores).logsumexp(0)
    out = torch.zeros_like(q)
    for key, score in zip(keys, scores, strict=True):
        out += (score - lse).exp()[..., None] * v[key]
    return out, lse
