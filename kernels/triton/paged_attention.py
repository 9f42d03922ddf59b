"""Paged attention decode: one query a sequence, whose heads share KV heads in groups.

The work is reading the cache once. A program streams one sequence, or one part of it where whole sequences are too
few to fill the GPU; a second kernel then merges the parts.
"""

import math

import torch
import triton
import triton.language as tl

from kernels.triton import softmax
from kernels.triton.arguments import FLOATS, check_page_size, check_query, check_tensor, rows_in

TILE_BYTES = 32 * 1024
WARPS = 4
STAGES = 3
PROGRAMS = 256  # About two for each multiprocessor of an H100.
MIN_TILES_A_PART = 4


@triton.jit
def _attend(
    query, key_cache, value_cache, block_table, context_lens, out, part_lse, scale, group, table_width,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    sequence, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    kv_head, head = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * HEADS + tl.arange(0, HEADS)
    row, live = (sequence * KV_HEADS + kv_head) * group + head, head < group
    column, key = tl.arange(0, DIM), tl.arange(0, KEYS)
    q = tl.load(query + row[:, None] * DIM + column, live[:, None], 0.0)

    length = tl.load(context_lens + sequence)
    share = tl.cdiv(tl.cdiv(length, KEYS), parts) * KEYS
    peak, total, acc = softmax.start(HEADS, DIM)
    for first in range(part * share, tl.minimum((part + 1) * share, length), KEYS):
        page = tl.load(block_table + sequence * table_width + first // PAGE).to(tl.int64)
        tile = ((page * PAGE + first % PAGE) * KV_HEADS + kv_head) * DIM + (key[:, None] * KV_HEADS * DIM + column)
        seen = first + key < length
        k = tl.load(key_cache + tile, seen[:, None], 0.0)
        v = tl.load(value_cache + tile, seen[:, None], 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * softmax.LOG2_E)
        peak, total, acc = softmax.absorb(peak, total, acc, tl.where(seen[None, :], scores, -float("inf")), v)

    total = tl.where(total == 0, 1.0, total)  # No keys: the output is zero, and the part has no weight in the merge.
    tl.store(out + (row * parts + part)[:, None] * DIM + column, acc / total[:, None], live[:, None])
    if part_lse is not None:
        tl.store(part_lse + row * parts + part, peak + tl.log2(total), live)


@triton.jit
def _merge(part_out, part_lse, out, DIM: tl.constexpr, PARTS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    part = row * PARTS + tl.arange(0, PARTS)
    lse = tl.load(part_lse + part)
    weights = tl.exp2(lse - tl.max(lse))
    merged = tl.sum(weights[:, None] * tl.load(part_out + part[:, None] * DIM + column), 0)
    tl.store(out + row * DIM + column, merged / tl.sum(weights))


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    context_lens: torch.Tensor,
    out: torch.Tensor,
    scale: float,
) -> None:
    """The arguments are those of `golden.paged_attention`, and `out`, which has the query's shape. Indices are INT32.

    Nothing past a sequence's length is read, in the cache or in the table. A length of 0 gives zeros.
    """
    check_query(query, 3)
    (batch, heads, dim), device = query.shape, query.device
    if key_cache.dim() == value_cache.dim() == 3:
        key_cache, value_cache = key_cache.unsqueeze(2), value_cache.unsqueeze(2)
    check_tensor("key_cache", key_cache, [None, None, None, dim], [query.dtype], device)
    check_tensor("value_cache", value_cache, key_cache.shape, [query.dtype], device)
    check_tensor("block_table", block_table, [batch, None], [torch.int32], device)
    check_tensor("context_lens", context_lens, [batch], [torch.int32], device)
    check_tensor("out", out, query.shape, FLOATS, device)
    (page_size, kv_heads), width = key_cache.shape[1:3], block_table.shape[1]
    check_page_size(page_size)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot be shared evenly among {kv_heads} KV heads")
    if not query.numel():
        return

    group = heads // kv_heads
    head_tile = min(max(triton.next_power_of_2(group), 16), 64)
    head_tiles = kv_heads * triton.cdiv(group, head_tile)
    keys = math.gcd(page_size, rows_in(TILE_BYTES, query))
    most_parts = min(PROGRAMS // (batch * head_tiles), width * page_size // (keys * MIN_TILES_A_PART), 64)
    parts = 1 << max(most_parts.bit_length() - 1, 0)

    part_out, part_lse = out, None
    if parts > 1:
        part_out = query.new_empty(batch, heads, parts, dim, dtype=torch.float32)
        part_lse = query.new_empty(batch, heads, parts, dtype=torch.float32)
    _attend[batch, head_tiles, parts](
        *(query, key_cache, value_cache, block_table, context_lens, part_out, part_lse, float(scale), group, width),
        KV_HEADS=kv_heads,
        DIM=dim,
        PAGE=page_size,
        HEADS=head_tile,
        KEYS=keys,
        num_warps=WARPS,
        num_stages=STAGES,
    )
    if parts > 1:
        _merge[(batch * heads,)](part_out, part_lse, out, DIM=dim, PARTS=parts)
