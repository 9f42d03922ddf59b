"""Attention of one new token a sequence over a paged KV cache, as plain dense softmax attention.

There is no running maximum and no loop over pages here, so a mistake in the online softmax cannot be on both sides.
"""

import torch

from golden.precision import widen


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    context_lens: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Return `[batch, heads, head_dim]`, in FP32 (FP64 for FP64 inputs).

    `query` is `[batch, heads, head_dim]`. The caches are `[pages, block_size, head_dim]`, shared by all heads, or
    `[pages, block_size, kv_heads, head_dim]`, where consecutive query heads share a KV head. Token `t` of sequence `b`
    is row `t % block_size` of page `block_table[b, t // block_size]`; nothing past `context_lens[b]` tokens is used.
    """
    if key_cache.dim() == 3:
        key_cache, value_cache = key_cache.unsqueeze(2), value_cache.unsqueeze(2)
    _, block_size, kv_heads, head_dim = key_cache.shape
    capacity = block_table.shape[1] * block_size
    rows = []
    # One sequence at a time: gathering a whole batch in FP32 would take twice the memory of the caches.
    for sequence, length in enumerate(context_lens.tolist()):
        if not 1 <= length <= capacity:
            raise ValueError(f"sequence {sequence} has {length} tokens; its block table holds 1 to {capacity}")
        pages = block_table[sequence, : -(-length // block_size)].long()
        keys = widen(key_cache.index_select(0, pages).flatten(0, 1)[:length])
        values = widen(value_cache.index_select(0, pages).flatten(0, 1)[:length])
        groups = widen(query[sequence]).reshape(kv_heads, -1, head_dim)
        weights = torch.softmax(groups @ keys.permute(1, 2, 0) * scale, dim=-1)
        rows.append((weights @ values.transpose(0, 1)).flatten(0, 1))
    return torch.stack(rows)
