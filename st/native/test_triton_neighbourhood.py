import torch

from golden.neighbourhood import neighbourhood_attention as golden
from harness import DataType, PTOTestCase, TensorSpec
from kernels.triton.neighbourhood import neighbourhood_attention
from st.native.support import case, need_triton, needs_device

FP32, FP16, BF16 = DataType.FP32, DataType.FP16, DataType.BF16
BATCH, HEADS, DIM = 2, 2, 32

pytestmark = needs_device


class TestTritonNeighbourhood(PTOTestCase):
    CASES = [
        case("1d-fp16", dtype=FP16, axes=[150], window=[13]),
        case("1d-bias-fp16", dtype=FP16, axes=[150], window=[13], bias=True),
        case("1d-lse-fp16", dtype=FP16, axes=[150], window=[13], lse=True),
        case("1d-bias-lse-fp16", dtype=FP16, axes=[150], window=[13], bias=True, lse=True),
        case("1d-whole_axis-fp32", dtype=FP32, axes=[7], window=[7], bias=True, lse=True),
        case("1d-dilated-even-fp32", dtype=FP32, axes=[193], window=[4], dilation=[3], lse=True),
        case("1d-dilated-causal-bf16", dtype=BF16, axes=[301], window=[70], dilation=[2], causal=[True], lse=True),
        case("2d-dilated-bias-fp16", dtype=FP16, axes=[19, 13], window=[5, 3], dilation=[2, 3], bias=True, lse=True),
        case("2d-bias-bf16", dtype=BF16, axes=[28, 20], window=[7, 5], bias=True, lse=True),
        case("2d-causal-fp32", dtype=FP32, axes=[10, 17], window=[4, 3], causal=[False, True], lse=True),
        case("3d-bias-fp16", dtype=FP16, axes=[5, 7, 6], window=[3, 3, 5], dilation=[1, 2, 1], bias=True, lse=True),
        case("3d-causal_time-fp16", dtype=FP16, axes=[6, 5, 9], window=[3, 2, 5], causal=[True, False, False]),
        case("3d-causal-bf16", dtype=BF16, axes=[9, 8, 7], window=[2, 3, 3], dilation=[2, 1, 2], causal=[True] * 3),
    ]

    def settings(self):
        return {name: self.params.get(name) for name in ("window", "dilation", "causal")}

    def define_tensors(self):
        dtype, shape = self.params["dtype"], [BATCH, *self.params["axes"], HEADS, DIM]
        specs = [TensorSpec(name, shape, dtype, init_value=torch.randn) for name in "qkv"]
        specs.append(TensorSpec("out", shape, dtype, is_output=True))
        if self.params.get("bias"):
            bias_shape = [HEADS, *(2 * window - 1 for window in self.params["window"])]
            specs.append(TensorSpec("bias", bias_shape, dtype, init_value=torch.randn))
        if self.params.get("lse"):
            specs.append(TensorSpec("lse", shape[:-1], FP32, is_output=True))
        return specs

    def get_program(self):
        need_triton(self.params["dtype"])
        names, settings = [spec.name for spec in self.tensor_specs], self.settings()

        def neighbourhood(*tensors):
            neighbourhood_attention(**dict(zip(names, tensors, strict=True)), **settings)

        return neighbourhood

    def compute_expected(self, tensors, params=None):
        out, lse = golden(tensors["q"], tensors["k"], tensors["v"], bias=tensors.get("bias"), **self.settings())
        tensors["out"][:] = out
        if "lse" in tensors:
            tensors["lse"][:] = lse
