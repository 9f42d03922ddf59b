"""Neighbourhood attention along one axis, on the vector unit: a block for each query, all heads at once."""

import pypto.language as pl


def neighbourhood_attention(
    *, batch: int, length: int, heads: int, head_dim: int, window: int, dilation: int, causal: bool, dtype
):
    """Build the program. `heads` and `head_dim` are multiples of 16, and `dtype` is FP16 or BF16.

    Tensors are flat, with heads innermost: `q`, `k`, `v` and `out` are `[batch * length * heads, head_dim]`,
    `lse` is `[batch * length * heads, 1]`, and `bias` is `[(2 * window - 1) * heads, 1]`.
    """
    if window < 2 or dilation < 1 or window * dilation > length:
        raise ValueError(f"a window of {window} at dilation {dilation} does not suit an axis of length {length}")
    rows = batch * length * heads
    bias_rows = (2 * window - 1) * heads
    scale = head_dim**-0.5

    @pl.program
    class NeighbourhoodAttention:
        @pl.function(type=pl.FunctionType.Orchestration)
        def neighbourhood_attention(
            self,
            q: pl.Tensor[[rows, head_dim], dtype],
            k: pl.Tensor[[rows, head_dim], dtype],
            v: pl.Tensor[[rows, head_dim], dtype],
            bias: pl.Tensor[[bias_rows, 1], pl.FP32],
            out: pl.Out[pl.Tensor[[rows, head_dim], pl.FP32]],
            lse: pl.Out[pl.Tensor[[rows, 1], pl.FP32]],
        ):
            for token in pl.spmd(batch * length):
                # Dilation deals the axis into groups, and a window moves over the places of one group.
                group = token % length % dilation
                place = token % length // dilation
                if causal:
                    start = pl.max(place - window + 1, 0)
                    stop = place + 1
                else:
                    places = (length - group + dilation - 1) // dilation
                    start = pl.min(pl.max(place - window // 2, 0), places - window)
                    stop = start + window
                query = pl.mul(pl.cast(pl.slice(q, [heads, head_dim], [token * heads, 0]), pl.FP32), scale)
                peak = pl.reshape(pl.full([1, heads], dtype=pl.FP32, value=-1e30), [heads, 1])
                total = pl.reshape(pl.full([1, heads], dtype=pl.FP32, value=0.0), [heads, 1])
                acc = pl.full([heads, head_dim], dtype=pl.FP32, value=0.0)
                for step in pl.range(start - place, stop - place):
                    row = (token + step * dilation) * heads
                    key = pl.cast(pl.slice(k, [heads, head_dim], [row, 0]), pl.FP32)
                    value = pl.cast(pl.slice(v, [heads, head_dim], [row, 0]), pl.FP32)
                    shift = pl.slice(bias, [heads, 1], [(step + window - 1) * heads, 0])
                    logit = pl.add(pl.row_sum(pl.mul(query, key)), shift)
                    higher = pl.maximum(peak, logit)
                    decay = pl.exp(pl.sub(peak, higher))
                    weight = pl.exp(pl.sub(logit, higher))
                    total = pl.add(pl.mul(total, decay), weight)
                    acc = pl.add(pl.row_expand_mul(acc, decay), pl.row_expand_mul(value, weight))
                    peak = higher
                out = pl.assemble(out, pl.row_expand_div(acc, total), [token * heads, 0])
                lse = pl.assemble(lse, pl.add(peak, pl.log(total)), [token * heads, 0])

    return NeighbourhoodAttention
