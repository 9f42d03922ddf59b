"""Attention of one new token a sequence over a paged KV cache: four kernels, and the loop that submits them.

Each block of a sequence takes four tasks: `qk_matmul`, `softmax_prepare`, `pv_matmul` and `online_update`.
All heads of a sequence share one KV head and go through a task together.
"""

import pypto.language as pl


def _narrowing(dtype):
    """An inline function that takes an FP32 tile to `dtype`. The compiler refuses a cast that changes nothing."""

    @pl.inline
    def keep(tile):
        return tile

    @pl.inline
    def narrow(tile):
        return pl.cast(tile, target_type=dtype, mode="rint")

    return keep if dtype == pl.FP32 else narrow


def paged_attention(
    *,
    heads: int,
    head_dim: int,
    block_size: int,
    batch: int = 1,
    max_blocks: int = 1,
    pages: int | None = None,
    dtype=pl.BF16,
    scale: float = 1.0,
    manual_scope: bool = False,
):
    """Build the program. `heads`, `head_dim` and `block_size` are multiples of 16.

    Its tensors are flat: `query` and `out` `[batch * heads, head_dim]`, the caches `[pages * block_size, head_dim]`,
    `block_table` `[batch * max_blocks]` and `context_lens` `[batch]`. `pages` defaults to `batch * max_blocks`.
    Rows of a last page past the context get a weight of zero, so they must be finite.

    With `manual_scope` the program declares every edge itself; otherwise the runtime infers them.
    """
    query_rows = batch * heads
    table_size = batch * max_blocks
    cache_rows = (pages or table_size) * block_size
    to_dtype = _narrowing(dtype)

    @pl.program
    class PagedAttention:
        @pl.function(type=pl.FunctionType.InCore)
        def qk_matmul(
            self,
            query: pl.Tensor[[heads, head_dim], dtype],
            keys: pl.Tensor[[block_size, head_dim], dtype],
            scores: pl.Out[pl.Tensor[[heads, block_size], pl.FP32]],
        ) -> pl.Tensor[[heads, block_size], pl.FP32]:
            query_tile = pl.load(query, [0, 0], [heads, head_dim], target_memory=pl.MemorySpace.Mat)
            key_tile = pl.load(keys, [0, 0], [block_size, head_dim], target_memory=pl.MemorySpace.Mat)
            product = pl.matmul(query_tile, pl.tile.transpose_view(key_tile))
            scores = pl.store(product, [0, 0], scores)
            return scores

        @pl.function(type=pl.FunctionType.InCore)
        def softmax_prepare(
            self,
            scores: pl.Tensor[[heads, block_size], pl.FP32],
            tokens: pl.Scalar[pl.INDEX],
            weights: pl.Out[pl.Tensor[[heads, block_size], dtype]],
            block_max: pl.Out[pl.Tensor[[heads, 1], pl.FP32]],
            block_sum: pl.Out[pl.Tensor[[heads, 1], pl.FP32]],
        ) -> tuple[
            pl.Tensor[[heads, block_size], dtype], pl.Tensor[[heads, 1], pl.FP32], pl.Tensor[[heads, 1], pl.FP32]
        ]:
            present = pl.load(scores, [0, 0], [heads, block_size], valid_shape=[heads, tokens])
            # Padding comes after scaling, so that it stays the lowest value whatever the scale.
            logits = pl.tile.fillpad(pl.mul(present, scale), pad_value=pl.PadValue.min)
            scratch = pl.create_tile([heads, block_size], dtype=pl.FP32)
            peak = pl.row_max(logits, scratch)
            powers = pl.exp(pl.row_expand_sub(logits, peak))
            narrowed = to_dtype(powers)
            weights = pl.store(narrowed, [0, 0], weights)
            block_max = pl.store(peak, [0, 0], block_max)
            block_sum = pl.store(pl.row_sum(powers, scratch), [0, 0], block_sum)
            return weights, block_max, block_sum

        @pl.function(type=pl.FunctionType.InCore)
        def pv_matmul(
            self,
            weights: pl.Tensor[[heads, block_size], dtype],
            values: pl.Tensor[[block_size, head_dim], dtype],
            block_out: pl.Out[pl.Tensor[[heads, head_dim], pl.FP32]],
        ) -> pl.Tensor[[heads, head_dim], pl.FP32]:
            weight_tile = pl.load(weights, [0, 0], [heads, block_size], target_memory=pl.MemorySpace.Mat)
            value_tile = pl.load(values, [0, 0], [block_size, head_dim], target_memory=pl.MemorySpace.Mat)
            block_out = pl.store(pl.matmul(weight_tile, value_tile), [0, 0], block_out)
            return block_out

        @pl.function(type=pl.FunctionType.InCore)
        def online_update(
            self,
            block_max: pl.Tensor[[heads, 1], pl.FP32],
            block_sum: pl.Tensor[[heads, 1], pl.FP32],
            block_out: pl.Tensor[[heads, head_dim], pl.FP32],
            running_max: pl.InOut[pl.Tensor[[heads, 1], pl.FP32]],
            running_sum: pl.InOut[pl.Tensor[[heads, 1], pl.FP32]],
            running_out: pl.InOut[pl.Tensor[[heads, head_dim], pl.FP32]],
            out: pl.Out[pl.Tensor[[heads, head_dim], pl.FP32]],
            is_first: pl.Scalar[pl.BOOL],
            is_last: pl.Scalar[pl.BOOL],
        ) -> tuple[
            pl.Tensor[[heads, 1], pl.FP32],
            pl.Tensor[[heads, 1], pl.FP32],
            pl.Tensor[[heads, head_dim], pl.FP32],
            pl.Tensor[[heads, head_dim], pl.FP32],
        ]:
            # The first block does not read the running state. The last one writes `out` in place of it.
            new_max = pl.load(block_max, [0, 0], [heads, 1])
            new_sum = pl.load(block_sum, [0, 0], [heads, 1])
            new_out = pl.load(block_out, [0, 0], [heads, head_dim])
            if is_first:
                if is_last:
                    out = pl.store(pl.row_expand_div(new_out, new_sum), [0, 0], out)
                else:
                    running_max = pl.store(new_max, [0, 0], running_max)
                    running_sum = pl.store(new_sum, [0, 0], running_sum)
                    running_out = pl.store(new_out, [0, 0], running_out)
            else:
                old_max = pl.load(running_max, [0, 0], [heads, 1])
                peak = pl.maximum(old_max, new_max)
                old_share = pl.exp(pl.sub(old_max, peak))
                new_share = pl.exp(pl.sub(new_max, peak))
                old_sum = pl.load(running_sum, [0, 0], [heads, 1])
                total = pl.add(pl.mul(old_sum, old_share), pl.mul(new_sum, new_share))
                new_part = pl.row_expand_mul(new_out, new_share)
                old_part = pl.row_expand_mul(pl.load(running_out, [0, 0], [heads, head_dim]), old_share)
                merged = pl.add(old_part, new_part)
                if is_last:
                    out = pl.store(pl.row_expand_div(merged, total), [0, 0], out)
                else:
                    running_max = pl.store(peak, [0, 0], running_max)
                    running_sum = pl.store(total, [0, 0], running_sum)
                    running_out = pl.store(merged, [0, 0], running_out)
            return running_max, running_sum, running_out, out

        @pl.function(type=pl.FunctionType.Orchestration, auto_scope=False)
        def paged_attention(
            self,
            query: pl.Tensor[[query_rows, head_dim], dtype],
            key_cache: pl.Tensor[[cache_rows, head_dim], dtype],
            value_cache: pl.Tensor[[cache_rows, head_dim], dtype],
            block_table: pl.Tensor[[table_size], pl.INT32],
            context_lens: pl.Tensor[[batch], pl.INT32],
            out: pl.Out[pl.Tensor[[query_rows, head_dim], pl.FP32]],
        ) -> pl.Tensor[[query_rows, head_dim], pl.FP32]:
            # A submit that leaves out a kernel's Out tensors has the runtime allocate them with the task.
            # `create_tensor` would cost a fifth task for each block.
            if manual_scope:
                for seq in pl.range(batch):
                    # No task id names an allocation, so only an outer scope can keep these three alive.
                    top = pl.create_tensor([heads, 1], dtype=pl.FP32)
                    norm = pl.create_tensor([heads, 1], dtype=pl.FP32)
                    acc = pl.create_tensor([heads, head_dim], dtype=pl.FP32)
                    with pl.manual_scope():
                        q = pl.slice(query, [heads, head_dim], [seq * heads, 0])
                        dst = pl.slice(out, [heads, head_dim], [seq * heads, 0])
                        length = pl.cast(pl.read(context_lens, [seq]), pl.INDEX)
                        blocks = (length + block_size - 1) // block_size
                        done = None
                        for block in pl.range(blocks):
                            page = pl.cast(pl.read(block_table, [seq * max_blocks + block]), pl.INDEX)
                            k = pl.slice(key_cache, [block_size, head_dim], [page * block_size, 0])
                            v = pl.slice(value_cache, [block_size, head_dim], [page * block_size, 0])
                            tokens = pl.min(length - block * block_size, block_size)
                            first = block == 0
                            last = block == blocks - 1
                            s, qk = pl.submit(self.qk_matmul, q, k)
                            (p, m, z), sm = pl.submit(self.softmax_prepare, s, tokens, deps=[qk])
                            o, pv = pl.submit(self.pv_matmul, p, v, deps=[sm])
                            # `pv` already orders this after `sm`; the direct edge keeps `m` and `z` alive.
                            (top, norm, acc, dst), done = pl.submit(
                                self.online_update, m, z, o, top, norm, acc, dst, first, last, deps=[sm, pv, done]
                            )
            else:
                for seq in pl.range(batch):
                    with pl.scope():
                        top = pl.create_tensor([heads, 1], dtype=pl.FP32)
                        norm = pl.create_tensor([heads, 1], dtype=pl.FP32)
                        acc = pl.create_tensor([heads, head_dim], dtype=pl.FP32)
                        q = pl.slice(query, [heads, head_dim], [seq * heads, 0])
                        dst = pl.slice(out, [heads, head_dim], [seq * heads, 0])
                        length = pl.cast(pl.read(context_lens, [seq]), pl.INDEX)
                        blocks = (length + block_size - 1) // block_size
                        for block in pl.range(blocks):
                            with pl.scope():
                                page = pl.cast(pl.read(block_table, [seq * max_blocks + block]), pl.INDEX)
                                k = pl.slice(key_cache, [block_size, head_dim], [page * block_size, 0])
                                v = pl.slice(value_cache, [block_size, head_dim], [page * block_size, 0])
                                tokens = pl.min(length - block * block_size, block_size)
                                first = block == 0
                                last = block == blocks - 1
                                s, _qk = pl.submit(self.qk_matmul, q, k)
                                (p, m, z), _sm = pl.submit(self.softmax_prepare, s, tokens)
                                o, _pv = pl.submit(self.pv_matmul, p, v)
                                top, norm, acc, dst = self.online_update(m, z, o, top, norm, acc, dst, first, last)
            return out

    return PagedAttention
