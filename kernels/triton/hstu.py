"""HSTU attention over a paged KV cache. Importing this registers the op `pto_kernels::hstu_paged_attention`."""

import math

import torch
import triton
import triton.language as tl

from kernels.triton.arguments import FLOATS, check_page_size, check_query, check_tensor, rows_in

_ROWS = 64


@triton.jit
def _absorb(acc, q, keys, values, present, seen, alpha):
    k = tl.load(keys, present[:, None], 0.0)
    v = tl.load(values, present[:, None], 0.0)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * alpha
    weights = tl.where(seen, scores * tl.sigmoid(scores), 0.0)
    return tl.dot(weights.to(v.dtype), v, acc, input_precision="ieee")


@triton.jit
def _attend(
    query, keys, values, cu_seqlens_q, kv_cache, page_offsets, page_ids, last_page_lens, num_targets, num_contexts, out,
    alpha, scaling_seqlen, group_size, heads,
    DIM: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    begin, end = tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_q + sequence + 1)
    first_page, targets = tl.load(page_offsets + sequence), tl.load(num_targets + sequence)
    pages = tl.load(page_offsets + sequence + 1) - first_page
    history = tl.maximum((pages - 1) * PAGE + tl.load(last_page_lens + sequence), 0)
    contexts = 0
    if num_contexts is not None:
        contexts = tl.load(num_contexts + sequence)

    key, stride = tl.arange(0, KEYS), heads * DIM
    column = head * DIM + tl.arange(0, DIM)
    for first_row in range(begin + tl.program_id(2) * ROWS, end, tl.num_programs(2) * ROWS):
        row = first_row + tl.arange(0, ROWS)
        rows, live = row.to(tl.int64)[:, None] * stride + column, (row < end)[:, None]
        q = tl.load(query + rows, live, 0.0)
        acc = tl.zeros([ROWS, DIM], tl.float32)

        target = row - (end - targets)  # Negative in a row of the history.
        position = history + target
        reach = tl.where(position < contexts, history, tl.minimum(position + 1, history))
        for first in range(0, tl.max(reach), KEYS):
            page = tl.load(page_ids + first_page + first // PAGE).to(tl.int64)
            tile = kv_cache + (page * 2 * PAGE + first % PAGE + key)[:, None] * stride + column
            j = first + key
            acc = _absorb(acc, q, tile, tile + PAGE * stride, j < history, j[None, :] < reach[:, None], alpha)

        group_start = tl.maximum(target, 0) // group_size * group_size
        for first in range(tl.min(group_start), tl.minimum(tl.max(target) + 1, targets), KEYS):
            t = first + key
            packed = (end - targets + t).to(tl.int64)[:, None] * stride + column
            seen = (t[None, :] >= group_start[:, None]) & (t[None, :] <= target[:, None])
            acc = _absorb(acc, q, keys + packed, values + packed, t < targets, seen, alpha)

        tl.store(out + rows, acc / scaling_seqlen, live)


# Triton's interpreter takes tensors on the CPU; a compiled kernel does not, and the dispatcher should know it.
_DEVICES = ["cuda"] if isinstance(_attend, triton.JITFunction) else ["cuda", "cpu"]


@torch.library.custom_op("pto_kernels::hstu_paged_attention", mutates_args=["out"], device_types=_DEVICES)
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
    out: torch.Tensor,
    alpha: float,
    scaling_seqlen: int,
    target_group_size: int = 1,
    num_contexts: torch.Tensor | None = None,
) -> None:
    """The arguments are those of `golden.hstu.hstu_paged_attention`, and `out`. Indices are INT32."""
    check_query(q, 3)
    (total, heads, dim), batch = q.shape, num_targets.numel()
    check_tensor("k", k, q.shape, [q.dtype], q.device)
    check_tensor("v", v, q.shape, [q.dtype], q.device)
    check_tensor("kv_cache", kv_cache, [None, 2, None, heads, dim], [q.dtype], q.device)
    check_tensor("out", out, q.shape, FLOATS, q.device)
    for name, indices, size in (
        ("cu_seqlens_q", cu_seqlens_q, batch + 1),
        ("page_offsets", page_offsets, batch + 1),
        ("page_ids", page_ids, None),
        ("last_page_lens", last_page_lens, batch),
        ("num_targets", num_targets, batch),
        ("num_contexts", num_contexts, batch),
    ):
        if indices is not None:
            check_tensor(name, indices, [size], [torch.int32], q.device)
    page_size = kv_cache.shape[2]
    check_page_size(page_size)
    for name, value in (("scaling_seqlen", scaling_seqlen), ("target_group_size", target_group_size)):
        if value < 1:
            raise ValueError(f"{name} is {value}, but must be positive")

    # Programs enough for a sequence of the mean length. Those of a longer one loop, so the host reads no lengths.
    _attend[batch, heads, triton.cdiv(total, max(batch, 1) * _ROWS)](
        *(q, k, v, cu_seqlens_q, kv_cache, page_offsets, page_ids, last_page_lens, num_targets, num_contexts, out),
        *(alpha, scaling_seqlen, target_group_size, heads),
        DIM=dim,
        PAGE=page_size,
        ROWS=_ROWS,
        KEYS=math.gcd(page_size, rows_in(8 * 1024, q), 64),
        num_stages=2,
    )
