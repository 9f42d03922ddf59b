import contextlib
import itertools
import math

import pytest
import torch

from golden.hstu import hstu_paged_attention as golden
from harness import DataType, PTOTestCase, TensorSpec
from st.native.support import case, need_triton, needs_device

# Without Triton, or before torch 2.4, the op is not in the build, and the marker says so.
if hasattr(torch.library, "custom_op"):
    with contextlib.suppress(ModuleNotFoundError):
        import kernels.triton.hstu  # noqa: F401

FP32, FP16, BF16, INT32 = DataType.FP32, DataType.FP16, DataType.BF16, DataType.INT32
HEADS = 2

pytestmark = [needs_device, pytest.mark.requires_op("pto_kernels::hstu_paged_attention")]


class TestTritonHstu(PTOTestCase):
    # A sequence is (history, history rows among the queries, targets).
    CASES = [
        case("page_edges-fp16", dtype=FP16, dim=64, page=32, sequences=[(1, 1, 2), (31, 4, 1), (32, 0, 5), (33, 9, 3)]),
        case("prefill-fp32", dtype=FP32, dim=32, page=32, sequences=[(150, 150, 0), (7, 7, 0)]),
        case("no_history-fp16", dtype=FP16, dim=32, page=32, sequences=[(0, 0, 9), (40, 2, 2)], group=4),
        case("groups-fp16", dtype=FP16, dim=32, page=64, sequences=[(100, 30, 140), (64, 0, 11)], group=7),
        case("contexts-fp16", dtype=FP16, dim=32, page=32, sequences=[(90, 90, 6), (20, 18, 3)], contexts=[5, 4]),
        case("ragged-bf16", dtype=BF16, dim=128, page=64, sequences=[(1000, 200, 50), (65, 1, 1), (300, 0, 80)]),
        case("head_dim_256-bf16", dtype=BF16, dim=256, page=32, sequences=[(200, 70, 20)], group=2),
    ]

    def settings(self):
        longest = max(new + targets for _, new, targets in self.params["sequences"])
        alpha, group = self.params["dim"] ** -0.5, self.params.get("group", 1)
        return {"alpha": alpha, "scaling_seqlen": longest, "target_group_size": group}

    def define_tensors(self):
        dtype, dim, page, sequences = (self.params[name] for name in ("dtype", "dim", "page", "sequences"))
        starts = [0, *itertools.accumulate(new + targets for _, new, targets in sequences)]
        offsets = [0, *itertools.accumulate(math.ceil(history / page) for history, _, _ in sequences)]
        page_ids = torch.randperm(offsets[-1]).tolist()
        last_lens = [(history - 1) % page + 1 for history, _, _ in sequences]

        # What the op must not use is NaN: the new history's rows of k and v, and the end of each last page.
        def targets_only(shape):
            rows = torch.randn(shape)
            for start, (_, new, _) in zip(starts, sequences, strict=False):
                rows[start : start + new] = torch.nan
            return rows

        def cache(shape):
            pages = torch.randn(shape)
            for (first, stop), used in zip(itertools.pairwise(offsets), last_lens, strict=True):
                if stop > first:
                    pages[page_ids[stop - 1], :, used:] = torch.nan
            return pages

        def indices(name, values):
            return TensorSpec(name, [len(values)], INT32, init_value=values)

        packed = [starts[-1], HEADS, dim]
        return [
            TensorSpec("q", packed, dtype, init_value=torch.randn),
            TensorSpec("k", packed, dtype, init_value=targets_only),
            TensorSpec("v", packed, dtype, init_value=targets_only),
            indices("cu_seqlens_q", starts),
            TensorSpec("kv_cache", [offsets[-1], 2, page, HEADS, dim], dtype, init_value=cache),
            indices("page_offsets", offsets),
            indices("page_ids", page_ids),
            indices("last_page_lens", last_lens),
            indices("num_targets", [targets for _, _, targets in sequences]),
            *([indices("num_contexts", self.params["contexts"])] if "contexts" in self.params else []),
            TensorSpec("out", packed, dtype, is_output=True),
        ]

    def get_program(self):
        need_triton(self.params["dtype"])
        names, settings = [spec.name for spec in self.tensor_specs], self.settings()
        op = torch.ops.pto_kernels.hstu_paged_attention

        def hstu(*tensors):
            op(**dict(zip(names, tensors, strict=True)), **settings)

        return hstu

    def compute_expected(self, tensors, params=None):
        inputs = {name: tensor for name, tensor in tensors.items() if name != "out"}
        tensors["out"][:] = golden(**inputs, **self.settings())
