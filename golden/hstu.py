"""HSTU attention: SiLU in place of softmax, over a paged history followed by targets."""

import torch

from golden.precision import widen


def hstu_mask(queries: int, history: int, targets: int, target_group_size: int = 1, contexts: int = 0) -> torch.Tensor:
    """Which of the `history + targets` keys each query sees. The queries are the last positions of the sequence.

    A history row is causal, but the first `contexts` positions see the whole history.
    A target sees the history, and the targets of its own group up to itself.
    """
    key = torch.arange(history + targets)
    query = key[history + targets - queries :, None]
    same_group = (key - history) // target_group_size == (query - history) // target_group_size
    return torch.where(key < history, (key <= query) | (query < contexts), (key <= query) & same_group)


def hstu_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, alpha: float, scaling_seqlen: int
) -> torch.Tensor:
    """One sequence, in FP32 or wider. `q` is `[queries, heads, dim]`, `k` and `v` `[keys, heads, dim]`."""
    scores = torch.einsum("ihd,jhd->hij", widen(q), widen(k))
    weights = torch.nn.functional.silu(alpha * scores) * mask
    return torch.einsum("hij,jhd->ihd", weights, widen(v)) / scaling_seqlen


def hstu_paged_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    kv_cache: torch.Tensor,
    page_offsets: torch.Tensor,
    page_ids: torch.Tensor,
    last_page_lens: torch.Tensor,
    num_targets: torch.Tensor,
    alpha: float,
    scaling_seqlen: int,
    target_group_size: int = 1,
    num_contexts: torch.Tensor | None = None,
) -> torch.Tensor:
    """A batch of sequences, packed as `[total, heads, dim]` by `cu_seqlens_q`.

    `kv_cache` is `[pages, 2, page_size, heads, dim]`, keys then values. Sequence `b` has its history in the pages
    `page_ids[page_offsets[b] : page_offsets[b + 1]]`, the last of which holds `last_page_lens[b]` rows.
    Its targets are its last `num_targets[b]` rows of `k` and `v`, whose other rows are not read.
    """
    page_size = kv_cache.shape[2]
    outputs = []
    for b, targets in enumerate(num_targets.tolist()):
        begin, end = cu_seqlens_q[b : b + 2].tolist()
        pages = page_ids[page_offsets[b] : page_offsets[b + 1]].long()
        history = max((len(pages) - 1) * page_size + int(last_page_lens[b]), 0)
        keys, values = (
            torch.cat([kv_cache[pages, part].flatten(0, 1)[:history], new[end - targets : end]])
            for part, new in enumerate((k, v))
        )
        contexts = 0 if num_contexts is None else int(num_contexts[b])
        mask = hstu_mask(end - begin, history, targets, target_group_size, contexts)
        outputs.append(hstu_attention(q[begin:end], keys, values, mask, alpha, scaling_seqlen))
    return torch.cat(outputs)
