"""Neighbourhood attention along one axis, with a positional bias and the log-sum-exp."""

import torch

from golden import neighbourhood as golden
from harness import DataType, PTOTestCase, TensorSpec
from kernels.neighbourhood import neighbourhood_attention
from st.case_list import case, in_dsl

SIZES = {"heads": 16, "head_dim": 32}


def bias_with_a_sunken_head(shape):
    """All weights of the first head underflow, unless the running maximum starts below its logits."""
    bias = torch.randn(shape)
    bias[:: SIZES["heads"]] -= 120
    return bias


class TestNeighbourhoodAttention(PTOTestCase):
    CASES = [
        case("neighbourhood_attention", dtype=dtype, batch=batch, length=length, window=k, dilation=d, causal=causal)
        for dtype, batch, length, k, d, causal in [
            ("BF16", 2, 9, 5, 1, False),
            ("FP16", 2, 14, 3, 3, False),  # Groups of unequal length.
            ("BF16", 1, 11, 4, 2, False),  # An even window has one key more before the query than after.
            ("FP16", 1, 6, 3, 2, False),  # The window is the whole group.
            ("BF16", 2, 7, 3, 1, True),
            ("FP16", 1, 13, 4, 2, True),
        ]
    ]

    def define_tensors(self):
        p, heads = self.params, SIZES["heads"]
        rows = p["batch"] * p["length"] * heads
        return [
            *(TensorSpec(name, [rows, SIZES["head_dim"]], DataType[p["dtype"]], torch.randn) for name in "qkv"),
            TensorSpec("bias", [(2 * p["window"] - 1) * heads, 1], DataType.FP32, init_value=bias_with_a_sunken_head),
            TensorSpec("out", [rows, SIZES["head_dim"]], DataType.FP32, is_output=True),
            TensorSpec("lse", [rows, 1], DataType.FP32, is_output=True),
        ]

    def get_program(self):
        return neighbourhood_attention(**in_dsl(self.params), **SIZES)

    def compute_expected(self, tensors, params=None):
        p, heads = self.params, SIZES["heads"]
        q, k, v = (tensors[name].view(p["batch"], p["length"], heads, -1) for name in "qkv")
        bias = tensors["bias"].view(-1, heads).T
        out, lse = golden.neighbourhood_attention(q, k, v, [p["window"]], [p["dilation"]], [p["causal"]], bias)
        tensors["out"][:], tensors["lse"][:] = out.flatten(0, 2), lse.reshape(-1, 1)
