"""Whole paged attention: automatic and manual scope, each on both runtimes, from one copy of the kernels."""

import pypto.language as pl
import pytest
import torch

from golden.paged_attention import paged_attention as dense_attention
from harness import DataType, PTOTestCase, TensorSpec
from kernels.paged_attention import paged_attention
from st.case_list import case

SPARE_PAGES = 3
POOL = 1 << 22
FULL_SIZE = {
    "Case1": {"heads": 16, "head_dim": 128, "block_size": 128, "contexts": [8192] * 256},
    "Case2": {"heads": 64, "head_dim": 128, "block_size": 64, "contexts": [8192] * 64},
    "Case3": {"heads": 64, "head_dim": 256, "block_size": 64, "contexts": [8192] * 64},
}


def small(dtype, heads, head_dim, block_size, contexts, **rings):
    params = {"dtype": dtype, "heads": heads, "head_dim": head_dim, "block_size": block_size, "contexts": contexts}
    entry = case("paged_attention", *(["tight_rings"] if rings else []), **params)
    return entry | {"config": {"runtime_env": rings}}


def full_size(name, **rings):
    params = FULL_SIZE[name] | {"dtype": "BF16"}
    return {"name": f"paged_attention-{name}", "params": params, "manual": True, "config": {"runtime_env": rings}}


RAGGED = [small("BF16", 16, 64, 32, [70, 1, 128, 33]), small("FP32", 32, 48, 16, [17, 64, 5])]
# The whole graph must fit at once: these are its tasks, rounded up to a power of two, and exactly its bytes.
WHOLE_GRAPH = [
    small("BF16", 16, 128, 128, [300, 129], ring_task_window=32, ring_heap=2 * 10240 + 5 * 22528),
    full_size("Case1", ring_task_window=131072, ring_heap=371_720_192),
    full_size("Case2", ring_task_window=65536, ring_heap=488_767_488),
    full_size("Case3", ring_task_window=65536, ring_heap=759_300_096),
]


class PagedAttention(PTOTestCase):
    manual_scope = False

    @property
    def blocks(self):
        return [-(-length // self.params["block_size"]) for length in self.params["contexts"]]

    @property
    def pages(self):
        return sum(self.blocks) + SPARE_PAGES

    @property
    def scale(self):
        return self.params["head_dim"] ** -0.5

    def shuffled_table(self):
        """Entries past the end of a sequence are -1, so that to use one is a fault."""
        owned = torch.randperm(self.pages)[SPARE_PAGES:].split(self.blocks)
        return torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True, padding_value=-1).flatten()

    def random_cache(self, shape):
        """Normal values. To draw a gibibyte of them takes seconds, so a large cache is random windows of a pool."""
        dtype, page = DataType[self.params["dtype"]].torch_dtype, self.params["block_size"] * shape[1]
        if self.pages * page <= POOL:
            return torch.randn(shape, dtype=dtype)
        windows = torch.randn(POOL, dtype=dtype).unfold(0, page, 1)
        return windows[torch.randint(len(windows), [self.pages])].view(shape)

    def define_tensors(self):
        p, dtype, batch = self.params, DataType[self.params["dtype"]], len(self.blocks)
        rows, cache = [batch * p["heads"], p["head_dim"]], [self.pages * p["block_size"], p["head_dim"]]
        return [
            # Logits with a deviation of 2, so that the blocks of a row differ in their maximum and their weight.
            TensorSpec("query", rows, dtype, init_value=lambda: 2 * torch.randn(rows)),
            TensorSpec("key_cache", cache, dtype, init_value=self.random_cache),
            TensorSpec("value_cache", cache, dtype, init_value=self.random_cache),
            TensorSpec("block_table", [batch * max(self.blocks)], DataType.INT32, init_value=self.shuffled_table),
            TensorSpec("context_lens", [batch], DataType.INT32, init_value=p["contexts"]),
            TensorSpec("out", rows, DataType.FP32, is_output=True),
        ]

    def get_program(self):
        p = self.params
        return paged_attention(
            heads=p["heads"],
            head_dim=p["head_dim"],
            block_size=p["block_size"],
            batch=len(self.blocks),
            max_blocks=max(self.blocks),
            pages=self.pages,
            dtype=getattr(pl, p["dtype"]),
            scale=self.scale,
            manual_scope=self.manual_scope,
        )

    def compute_expected(self, tensors, params=None):
        batch, head_dim = len(self.blocks), self.params["head_dim"]
        tensors["out"][:] = dense_attention(
            tensors["query"].view(batch, -1, head_dim),
            tensors["key_cache"].view(self.pages, -1, head_dim),
            tensors["value_cache"].view(self.pages, -1, head_dim),
            tensors["block_table"].view(batch, -1),
            tensors["context_lens"],
            self.scale,
        ).flatten(0, 1)


@pytest.mark.runtime("tensormap_and_ringbuffer")
class TestAutoScopeOnRings(PagedAttention):
    CASES = [
        *(small("BF16", 16, 64, 32, [length]) for length in (1, 31, 32, 33)),
        *RAGGED,
        small("FP16", 48, 32, 64, [200, 63]),
        small("BF16", 64, 256, 64, [130]),  # The tiles of Case3.
        # 41 tasks through windows of 16: ring 1 holds the accumulators and ring 2 the blocks.
        small("BF16", 16, 64, 32, [300], ring_task_window=16, ring_heap=65536),
        *map(full_size, FULL_SIZE),
    ]


@pytest.mark.runtime("tensormap_and_ringbuffer")
class TestManualScopeOnRings(PagedAttention):
    """Nothing of a sequence is freed until its scope closes, so the window must hold more than a sequence's tasks."""

    manual_scope = True
    CASES = [
        *RAGGED,
        small("FP16", 16, 64, 32, [96, 90, 65], ring_task_window=16),
        *(full_size(name, ring_task_window=32768) for name in FULL_SIZE),
    ]


@pytest.mark.runtime("host_build_graph")
class TestAutoScopeOnHostGraph(PagedAttention):
    CASES = [*RAGGED, *WHOLE_GRAPH]


@pytest.mark.runtime("host_build_graph")
class TestManualScopeOnHostGraph(PagedAttention):
    manual_scope = True
    CASES = [*RAGGED, *WHOLE_GRAPH]
