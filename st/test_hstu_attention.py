"""HSTU attention over a paged history, with targets in groups and context rows."""

from itertools import accumulate

import pypto.language as pl
import torch

from golden.hstu import hstu_paged_attention
from harness import DataType, PTOTestCase, TensorSpec
from kernels.hstu import hstu_attention
from st.case_list import case

HEADS, HEAD_DIM, PAGE_SIZE, SPARE_PAGES = 8, 32, 5, 2
ALPHA, SCALING_SEQLEN = 0.3, 13


class TestHstuAttention(PTOTestCase):
    """Of the `history` positions of a sequence, all cached, the last `fresh` are queries too, as are its `targets`."""

    CASES = [
        case("hstu_attention", dtype="BF16", history=[12], fresh=[4], targets=[3], contexts=[0], group=1),
        case(
            "hstu_attention",
            dtype="FP16",
            history=[10, 1, 6],
            fresh=[0, 1, 3],
            targets=[5, 2, 0],
            contexts=[0] * 3,
            group=2,
        ),
        case("hstu_attention", dtype="BF16", history=[7, 9], fresh=[7, 8], targets=[4, 1], contexts=[3, 2], group=3),
    ]

    @property
    def queries(self):
        return [fresh + targets for fresh, targets in zip(self.params["fresh"], self.params["targets"], strict=True)]

    @property
    def owned_pages(self):
        return [-(-history // PAGE_SIZE) for history in self.params["history"]]

    @property
    def pages(self):
        return sum(self.owned_pages) + SPARE_PAGES

    def define_tensors(self):
        p, dtype = self.params, DataType[self.params["dtype"]]
        rows = [sum(self.queries) * HEADS, HEAD_DIM]

        def integers(name, values):
            return TensorSpec(name, [len(values)], DataType.INT32, init_value=values)

        return [
            *(TensorSpec(name, rows, dtype, init_value=torch.randn) for name in "qkv"),
            integers("cu_seqlens_q", [0, *accumulate(self.queries)]),
            TensorSpec("kv_cache", [self.pages * 2 * PAGE_SIZE * HEADS, HEAD_DIM], dtype, init_value=torch.randn),
            integers("page_offsets", [0, *accumulate(self.owned_pages)]),
            TensorSpec("page_ids", [self.pages], DataType.INT32, init_value=lambda: torch.randperm(self.pages)),
            integers("last_page_lens", [(history - 1) % PAGE_SIZE + 1 for history in p["history"]]),
            integers("num_targets", p["targets"]),
            integers("num_contexts", p["contexts"]),
            TensorSpec("out", rows, DataType.FP32, is_output=True),
        ]

    def get_program(self):
        return hstu_attention(
            batch=len(self.queries),
            tokens=sum(self.queries),
            pages=self.pages,
            page_size=PAGE_SIZE,
            heads=HEADS,
            head_dim=HEAD_DIM,
            alpha=ALPHA,
            scaling_seqlen=SCALING_SEQLEN,
            target_group_size=self.params["group"],
            dtype=getattr(pl, self.params["dtype"]),
        )

    def compute_expected(self, tensors, params=None):
        arguments = {name: tensor for name, tensor in tensors.items() if name != "out"}
        arguments |= {name: tensors[name].view(-1, HEADS, HEAD_DIM) for name in "qkv"}
        arguments["kv_cache"] = tensors["kv_cache"].view(-1, 2, PAGE_SIZE, HEADS, HEAD_DIM)
        tensors["out"][:] = hstu_paged_attention(
            **arguments, alpha=ALPHA, scaling_seqlen=SCALING_SEQLEN, target_group_size=self.params["group"]
        ).flatten(0, 1)
