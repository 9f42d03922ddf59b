"""What the two paged kernels refuse. These need Triton, but no GPU."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")
pytest.importorskip("torch", minversion="2.4")  # For torch.library.custom_op.

from kernels.triton.hstu import hstu_paged_attention
from kernels.triton.paged_attention import paged_attention


def indices(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("cache_shape", "table", "message"),
    [
        ((3, 24, 32), indices(2, 1), "page size is 24"),
        ((3, 16, 3, 32), indices(2, 1), "4 query heads cannot be shared evenly among 3 KV heads"),
        ((3, 16, 64), indices(2, 1), "key_cache has shape"),
        ((3, 16, 32), indices(3, 1), r"block_table has shape \[3, 1\], but must have shape \[2, any\]"),
        ((3, 16, 32), indices(2, 1, dtype=torch.int64), "block_table is torch.int64"),
    ],
)
def test_paged_attention_names_a_bad_argument(cache_shape, table, message):
    query, cache = torch.zeros(2, 4, 32), torch.zeros(cache_shape)
    with pytest.raises(ValueError, match=message):
        paged_attention(query, cache, cache, table, indices(2), query.clone(), 1.0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the op has a kernel for CUDA only")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_offsets": indices(1)}, r"page_offsets has shape \[1\], but must have shape \[2\]"),
        ({"kv_cache": torch.zeros(1, 2, 32, 3, 32)}, "kv_cache has shape"),
        ({"scaling_seqlen": -1}, "scaling_seqlen is -1"),
        ({"target_group_size": 0}, "target_group_size is 0"),
    ],
)
def test_hstu_names_a_bad_argument(changes, message):
    arguments = {
        **{name: torch.zeros(4, 2, 32) for name in ("q", "k", "v", "out")},
        **{name: indices(2) for name in ("cu_seqlens_q", "page_offsets")},
        **{name: indices(1) for name in ("page_ids", "last_page_lens", "num_targets")},
        "kv_cache": torch.zeros(1, 2, 32, 2, 32),
        "alpha": 1.0,
        "scaling_seqlen": 4,
        **changes,
    }
    with pytest.raises(ValueError, match=message):
        hstu_paged_attention(**{name: x.cuda() if torch.is_tensor(x) else x for name, x in arguments.items()})
