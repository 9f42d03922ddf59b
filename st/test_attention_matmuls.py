"""The two cube kernels of paged attention."""

import torch

from golden import attention_steps as golden
from harness import DataType, PTOTestCase, TensorSpec
from kernels import attention_steps as kernels
from st.case_list import case, in_dsl

# But for the last, which models use, no two sizes of a shape are equal: a swapped axis cannot pass.
SHAPES = [(16, 64, 32), (48, 32, 80), (16, 128, 128)]
PARAMS = [
    {"dtype": dtype, "heads": heads, "head_dim": head_dim, "block_size": block_size}
    for dtype in ("FP32", "FP16", "BF16")
    for heads, head_dim, block_size in SHAPES
]


class TestQkMatmul(PTOTestCase):
    CASES = [case("qk_matmul", **params) for params in PARAMS]

    def define_tensors(self):
        p, dtype = self.params, DataType[self.params["dtype"]]
        return [
            TensorSpec("query", [p["heads"], p["head_dim"]], dtype, init_value=torch.randn),
            TensorSpec("keys", [p["block_size"], p["head_dim"]], dtype, init_value=torch.randn),
            TensorSpec("scores", [p["heads"], p["block_size"]], DataType.FP32, is_output=True),
        ]

    def get_program(self):
        return kernels.qk_matmul(**in_dsl(self.params))

    def compute_expected(self, tensors, params=None):
        tensors["scores"][:] = golden.qk_matmul(tensors["query"], tensors["keys"])


class TestPvMatmul(PTOTestCase):
    CASES = [case("pv_matmul", **params) for params in PARAMS]

    def define_tensors(self):
        p, dtype = self.params, DataType[self.params["dtype"]]
        return [
            TensorSpec("weights", [p["heads"], p["block_size"]], dtype, init_value=torch.rand),
            TensorSpec("values", [p["block_size"], p["head_dim"]], dtype, init_value=torch.randn),
            TensorSpec("block_out", [p["heads"], p["head_dim"]], DataType.FP32, is_output=True),
        ]

    def get_program(self):
        return kernels.pv_matmul(**in_dsl(self.params))

    def compute_expected(self, tensors, params=None):
        tensors["block_out"][:] = golden.pv_matmul(tensors["weights"], tensors["values"])
