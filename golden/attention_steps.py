"""The four steps that paged attention takes for each block of keys."""

from typing import NamedTuple

import torch

from golden.precision import widen


class Partial(NamedTuple):
    """Attention over some of the keys, a row for each head. `total` and `weighted` are relative to `exp(peak)`."""

    peak: torch.Tensor
    total: torch.Tensor
    weighted: torch.Tensor

    def result(self) -> torch.Tensor:
        return self.weighted / self.total


def qk_matmul(query: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return widen(query) @ widen(keys).T


def softmax_prepare(scores: torch.Tensor, scale: float, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Unnormalised weights, zero past the first `tokens` columns, with each row's largest logit and sum of weights."""
    logits = scores[:, :tokens] * scale
    peak = logits.amax(1, keepdim=True)
    weights = (logits - peak).exp()
    return torch.nn.functional.pad(weights, (0, scores.shape[1] - tokens)), peak, weights.sum(1, keepdim=True)


def pv_matmul(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return widen(weights) @ widen(values)


def online_update(running: Partial | None, block: Partial) -> Partial:
    """Attention over the keys of both. `running` is None for the first block."""
    if running is None:
        return block
    peak = torch.maximum(running.peak, block.peak)
    old, new = (running.peak - peak).exp(), (block.peak - peak).exp()
    return Partial(peak, old * running.total + new * block.total, old * running.weighted + new * block.weighted)
