"""Neighbourhood attention: the device's side. There are always three axes; the host pads with axes of length 1.

Dilation splits an axis into groups that never meet, and a place is an index within a group. A program takes a box of
places in one group, and walks the smallest box of keys that holds all their windows.
"""

import triton
import triton.language as tl

from kernels.triton import softmax


@triton.jit
def _locate(program, offset, length, window, dilation, causal, SIDE: tl.constexpr):
    """Takes one axis off the program's number. Gives each query's place, and its keys as places `start` to `stop`."""
    boxes = tl.cdiv(length, dilation * SIDE)
    group = program // boxes % dilation
    last = (length - 1 - group) // dilation
    wanted = program % boxes * SIDE + offset % SIDE
    place = tl.minimum(wanted, last)
    centred = tl.minimum(tl.maximum(place - window // 2, 0), last + 1 - window)
    start = tl.where(causal != 0, tl.maximum(place + 1 - window, 0), centred)
    stop = tl.where(causal != 0, place + 1, start + window)
    return program // (boxes * dilation), group, place, wanted <= last, start, stop


@triton.jit
def _within(key, start, stop):
    return (key[None, :] >= start[:, None]) & (key[None, :] < stop[:, None])


@triton.jit(do_not_specialize=["bias", "lse", "has_bias", "has_lse", "causal0", "causal1", "causal2"])
def attend(
    query, keys, values, out, bias, lse, has_bias, has_lse, scale, heads,
    length0, window0, dilation0, causal0,
    length1, window1, dilation1, causal1,
    length2, window2, dilation2, causal2,
    SIDE0: tl.constexpr, SIDE1: tl.constexpr, SIDE2: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    program, offset, column = tl.program_id(0), tl.arange(0, SIDE0 * SIDE1 * SIDE2), tl.arange(0, DIM)
    program, group2, place2, live2, start2, stop2 = _locate(
        program, offset, length2, window2, dilation2, causal2, SIDE2
    )
    program, group1, place1, live1, start1, stop1 = _locate(
        program, offset // SIDE2, length1, window1, dilation1, causal1, SIDE1
    )
    program, group0, place0, live0, start0, stop0 = _locate(
        program, offset // (SIDE1 * SIDE2), length0, window0, dilation0, causal0, SIDE0
    )
    batch, head, live = (program // heads).to(tl.int64), program % heads, live0 & live1 & live2

    # The row of the group's first place, and the rows from one place to the next on each axis.
    origin = (((batch * length0 + group0) * length1 + group1) * length2 + group2) * heads + head
    step0, step1, step2 = dilation0 * length1 * length2 * heads, dilation1 * length2 * heads, dilation2 * heads
    row = origin + place0 * step0 + place1 * step1 + place2 * step2
    q = tl.load(query + row[:, None] * DIM + column)

    low0, low1, low2 = tl.min(start0), tl.min(start1), tl.min(start2)
    span1, span2 = tl.max(stop1) - low1, tl.max(stop2) - low2
    count = (tl.max(stop0) - low0) * span1 * span2

    # The bias index is linear in key minus query, so it is a key's term plus a query's.
    wide0, wide1, wide2 = 2 * window0 - 1, 2 * window1 - 1, 2 * window2 - 1
    query_bias = ((head * wide0 + window0 - 1 - place0) * wide1 + window1 - 1 - place1) * wide2 + window2 - 1 - place2

    peak, total, acc = softmax.start(SIDE0 * SIDE1 * SIDE2, DIM)
    for first in range(0, count, KEYS):
        n = first + tl.arange(0, KEYS)
        key0, key1, key2 = low0 + n // (span1 * span2), low1 + n // span2 % span1, low2 + n % span2
        tile = (origin + key0 * step0 + key1 * step1 + key2 * step2)[:, None] * DIM + column
        k = tl.load(keys + tile, (n < count)[:, None], 0.0)
        v = tl.load(values + tile, (n < count)[:, None], 0.0)
        seen = _within(key0, start0, stop0) & _within(key1, start1, stop1) & _within(key2, start2, stop2)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if has_bias:
            key_bias = (key0 * wide1 + key1) * wide2 + key2
            scores += tl.load(bias + query_bias[:, None] + key_bias[None, :], seen, 0.0).to(tl.float32)
        peak, total, acc = softmax.absorb(peak, total, acc, tl.where(seen, scores * softmax.LOG2_E, -float("inf")), v)

    tl.store(out + row[:, None] * DIM + column, acc / total[:, None], live[:, None])
    if has_lse:
        tl.store(lse + row, (peak + tl.log2(total)) / softmax.LOG2_E, live)
