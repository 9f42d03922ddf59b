"""The softmax of one block of scores, of which only the first `tokens` columns count."""

import pypto.language as pl
import torch

from golden import attention_steps as golden
from harness import DataType, PTOTestCase, ScalarSpec, TensorSpec
from kernels import attention_steps as kernels
from st.case_list import case


class TestSoftmaxPrepare(PTOTestCase):
    CASES = [
        case("softmax_prepare", dtype=dtype, heads=heads, block_size=block_size, tokens=tokens, scale=scale, mean=mean)
        for dtype, heads, block_size, tokens, scale, mean in [
            ("FP32", 16, 32, 32, 0.3, 0),
            ("FP32", 48, 64, 37, 0.7, 0),
            ("FP16", 32, 16, 15, 1.3, 0),
            ("FP16", 16, 64, 2, 0.3, 0),
            ("BF16", 16, 128, 128, 0.125, 0),
            ("BF16", 64, 32, 17, -0.6, 0),  # A negative scale must not turn the padding into the maximum.
            ("FP32", 16, 32, 20, 0.9, -40),  # Padding of zero would be the maximum.
            ("BF16", 16, 48, 48, 1.1, 100),  # Without the maximum taken off, exp overflows.
        ]
    ]

    def define_tensors(self):
        p = self.params
        block, column = [p["heads"], p["block_size"]], [p["heads"], 1]
        return [
            TensorSpec("scores", block, DataType.FP32, init_value=lambda: 2 * torch.randn(block) + p["mean"]),
            TensorSpec("weights", block, DataType[p["dtype"]], is_output=True),
            TensorSpec("block_max", column, DataType.FP32, is_output=True),
            TensorSpec("block_sum", column, DataType.FP32, is_output=True),
        ]

    def define_scalars(self):
        return [ScalarSpec("tokens", self.params["tokens"])]

    def get_program(self):
        p = self.params
        dtype = getattr(pl, p["dtype"])
        return kernels.softmax_prepare(heads=p["heads"], block_size=p["block_size"], dtype=dtype, scale=p["scale"])

    def compute_expected(self, tensors, params=None):
        results = golden.softmax_prepare(tensors["scores"], self.params["scale"], self.params["tokens"])
        tensors["weights"][:], tensors["block_max"][:], tensors["block_sum"][:] = results
