import math

import torch

from golden.paged_attention import paged_attention as golden
from harness import DataType, PTOTestCase, ScalarSpec, TensorSpec
from st.native.support import case, need_triton, needs_device

FP32, FP16, BF16, INT32 = DataType.FP32, DataType.FP16, DataType.BF16, DataType.INT32

pytestmark = needs_device


class TestTritonPagedAttention(PTOTestCase):
    CASES = [
        case("page_edges-fp32", dtype=FP32, heads=16, dim=32, page=16, lengths=[1, 15, 16, 17]),
        case("page_edges-fp16", dtype=FP16, heads=16, dim=128, page=128, lengths=[1, 127, 128, 129]),
        case("page_edges-bf16", dtype=BF16, heads=16, dim=128, page=128, lengths=[1, 127, 128, 129]),
        case("split_ragged-fp16", dtype=FP16, heads=16, dim=64, page=32, lengths=[1100, 3, 257]),
        case("split_ragged-bf16", dtype=BF16, heads=16, dim=128, page=128, lengths=[8192, 1, 4097]),
        case("grouped_heads-fp16", dtype=FP16, heads=12, kv_heads=4, dim=64, page=48, lengths=[200, 49]),
        case("two_head_tiles-fp16", dtype=FP16, heads=72, dim=32, page=16, lengths=[40, 7]),
        case("head_dim_256-bf16", dtype=BF16, heads=64, dim=256, page=64, lengths=[700, 64]),
        case("Case1", manual=True, dtype=BF16, heads=16, dim=128, page=128, lengths=[8192] * 256),
    ]

    def define_tensors(self):
        dtype, heads, dim, page, lengths = (self.params[k] for k in ("dtype", "heads", "dim", "page", "lengths"))
        counts = [math.ceil(length / page) for length in lengths]
        owned = torch.randperm(sum(counts)).split(counts)
        # A kernel that goes past a sequence's end meets NaN in the cache, and a page that does not exist in the table.
        table = torch.nn.utils.rnn.pad_sequence(owned, batch_first=True, padding_value=-1)

        def cache(shape):
            rows = torch.randn(shape, dtype=dtype.torch_dtype)
            for pages, length in zip(owned, lengths, strict=True):
                rows[pages[-1], (length - 1) % page + 1 :] = torch.nan
            return rows

        query_shape = [len(lengths), heads, dim]
        cache_shape = [sum(counts), page, *([self.params["kv_heads"]] if "kv_heads" in self.params else []), dim]
        return [
            TensorSpec("query", query_shape, dtype, init_value=torch.randn),
            TensorSpec("key_cache", cache_shape, dtype, init_value=cache),
            TensorSpec("value_cache", cache_shape, dtype, init_value=cache),
            TensorSpec("block_table", list(table.shape), INT32, init_value=table),
            TensorSpec("context_lens", [len(lengths)], INT32, init_value=lengths),
            TensorSpec("out", query_shape, dtype, is_output=True),
        ]

    def define_scalars(self):
        return [ScalarSpec("scale", self.params["dim"] ** -0.5, "float")]

    def get_program(self):
        need_triton(self.params["dtype"])
        from kernels.triton.paged_attention import paged_attention

        return paged_attention

    def compute_expected(self, tensors, params=None):
        inputs = (tensors[name] for name in ("query", "key_cache", "value_cache", "block_table", "context_lens"))
        tensors["out"][:] = golden(*inputs, params["dim"] ** -0.5)
