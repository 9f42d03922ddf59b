"""Merging one block into the running softmax: every branch, with the larger maximum on either side."""

import pytest
import torch

from golden import attention_steps as golden
from harness import DataType, PTOTestCase, ScalarSpec, TensorSpec
from kernels import attention_steps as kernels
from st.case_list import case

RUNNING = ("running_max", "running_sum", "running_out")
BLOCK = ("block_max", "block_sum", "block_out")
# The range of the running maximum. The block's is in [-1, 1].
RUNNING_MAX = {
    "either_higher": (-2, 2),
    "running_higher": (1, 3),
    "block_higher": (-3, -1),
    "far_apart": (-200, 200),  # Most rows overflow unless both sides are scaled to the larger maximum.
}


def every_branch(heads, head_dim, sides=("either_higher",)):
    """The first block has no running maximum, so it gets one side only."""
    return [
        case("online_update", is_first=is_first, is_last=is_last, heads=heads, head_dim=head_dim, side=side)
        for is_first in (1, 0)
        for is_last in (1, 0)
        for side in (sides[:1] if is_first else sides)
    ]


class OnlineUpdate(PTOTestCase):
    def define_tensors(self):
        p = self.params
        column, matrix = [p["heads"], 1], [p["heads"], p["head_dim"]]
        written = ("out",) if p["is_last"] else RUNNING

        def uniform(name, shape, low, high):
            return TensorSpec(
                name, shape, DataType.FP32, lambda: torch.empty(shape).uniform_(low, high), is_output=name in written
            )

        return [
            uniform("block_max", column, -1, 1),
            uniform("block_sum", column, 1, 9),
            uniform("block_out", matrix, -4, 4),
            uniform("running_max", column, *RUNNING_MAX[p["side"]]),
            uniform("running_sum", column, 1, 30),
            uniform("running_out", matrix, -9, 9),
            uniform("out", matrix, -1, 1),
        ]

    def define_scalars(self):
        return [ScalarSpec(name, self.params[name]) for name in ("is_first", "is_last")]

    def get_program(self):
        return kernels.online_update(heads=self.params["heads"], head_dim=self.params["head_dim"])

    def compute_expected(self, tensors, params=None):
        running, block = (golden.Partial(*(tensors[name] for name in names)) for names in (RUNNING, BLOCK))
        merged = golden.online_update(None if self.params["is_first"] else running, block)
        if self.params["is_last"]:
            tensors["out"] = merged.result()
        else:
            tensors.update(zip(RUNNING, merged, strict=True))


class TestOnlineUpdate(OnlineUpdate):
    CASES = [*every_branch(16, 128, tuple(RUNNING_MAX)), *every_branch(48, 16), *every_branch(64, 256)]


@pytest.mark.arch("a5")
class TestOnlineUpdateOnA5(OnlineUpdate):
    """Two tiles of 112 KiB fit the vector buffer of a5 only."""

    CASES = every_branch(112, 256)
