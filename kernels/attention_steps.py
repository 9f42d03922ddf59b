"""Programs that launch one kernel of paged attention once, so that each kernel can be tested alone.

They take the kernel from the whole program: there is one copy of it.
"""

import pypto.language as pl

from kernels.paged_attention import paged_attention


def qk_matmul(*, heads: int, head_dim: int, block_size: int, dtype):
    whole = paged_attention(heads=heads, head_dim=head_dim, block_size=block_size, dtype=dtype)
    kernel = whole.get_function("qk_matmul")

    @pl.program
    class QkMatmul:
        @pl.function(type=pl.FunctionType.Orchestration)
        def launch(
            self,
            query: pl.Tensor[[heads, head_dim], dtype],
            keys: pl.Tensor[[block_size, head_dim], dtype],
            scores: pl.Out[pl.Tensor[[heads, block_size], pl.FP32]],
        ):
            scores = kernel(query, keys, scores)

    return QkMatmul


def softmax_prepare(*, heads: int, block_size: int, dtype, scale: float):
    whole = paged_attention(heads=heads, head_dim=16, block_size=block_size, dtype=dtype, scale=scale)
    kernel = whole.get_function("softmax_prepare")

    @pl.program
    class SoftmaxPrepare:
        @pl.function(type=pl.FunctionType.Orchestration)
        def launch(
            self,
            scores: pl.Tensor[[heads, block_size], pl.FP32],
            weights: pl.Out[pl.Tensor[[heads, block_size], dtype]],
            block_max: pl.Out[pl.Tensor[[heads, 1], pl.FP32]],
            block_sum: pl.Out[pl.Tensor[[heads, 1], pl.FP32]],
            tokens: pl.Scalar[pl.INT64],
        ):
            count = pl.cast(tokens, pl.INDEX)
            weights, block_max, block_sum = kernel(scores, count, weights, block_max, block_sum)

    return SoftmaxPrepare


def pv_matmul(*, heads: int, head_dim: int, block_size: int, dtype):
    whole = paged_attention(heads=heads, head_dim=head_dim, block_size=block_size, dtype=dtype)
    kernel = whole.get_function("pv_matmul")

    @pl.program
    class PvMatmul:
        @pl.function(type=pl.FunctionType.Orchestration)
        def launch(
            self,
            weights: pl.Tensor[[heads, block_size], dtype],
            values: pl.Tensor[[block_size, head_dim], dtype],
            block_out: pl.Out[pl.Tensor[[heads, head_dim], pl.FP32]],
        ):
            block_out = kernel(weights, values, block_out)

    return PvMatmul


def online_update(*, heads: int, head_dim: int):
    kernel = paged_attention(heads=heads, head_dim=head_dim, block_size=16).get_function("online_update")

    @pl.program
    class OnlineUpdate:
        @pl.function(type=pl.FunctionType.Orchestration)
        def launch(
            self,
            block_max: pl.Tensor[[heads, 1], pl.FP32],
            block_sum: pl.Tensor[[heads, 1], pl.FP32],
            block_out: pl.Tensor[[heads, head_dim], pl.FP32],
            running_max: pl.InOut[pl.Tensor[[heads, 1], pl.FP32]],
            running_sum: pl.InOut[pl.Tensor[[heads, 1], pl.FP32]],
            running_out: pl.InOut[pl.Tensor[[heads, head_dim], pl.FP32]],
            out: pl.InOut[pl.Tensor[[heads, head_dim], pl.FP32]],
            is_first: pl.Scalar[pl.INT64],
            is_last: pl.Scalar[pl.INT64],
        ):
            first = is_first != 0
            last = is_last != 0
            running_max, running_sum, running_out, out = kernel(
                block_max, block_sum, block_out, running_max, running_sum, running_out, out, first, last
            )

    return OnlineUpdate
