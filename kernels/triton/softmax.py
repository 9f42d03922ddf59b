"""Online softmax, in base 2. Its state is the peak score of each row, the sum of weights and the weighted values."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def start(ROWS: tl.constexpr, DIM: tl.constexpr):
    # The peak starts finite, so that a tile in which a row sees no key gives weights of 0 and not exp2(inf - inf).
    return tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIM], tl.float32)


@triton.jit
def absorb(peak, total, acc, scores, values):
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores - new_peak[:, None])
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), acc
