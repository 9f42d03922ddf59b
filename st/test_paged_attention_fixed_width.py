"""Why a head_dim of 256 can fail where 128 passes: kernels fixed at 128 columns, launched on wider tensors.

On a card such a kernel misreads the rows and writes half of its output, with every access inside its tensor.
"""

import pypto.language as pl
import pytest
import torch

from golden.paged_attention import paged_attention as dense_attention
from harness import DataType, PTOTestCase, TensorSpec, engines
from kernels.paged_attention import paged_attention

HEADS, HEAD_DIM, BLOCK_SIZE = 64, 256, 64
SCALE = HEAD_DIM**-0.5


def one_block(kernel_width):
    kernels = paged_attention(heads=HEADS, head_dim=kernel_width, block_size=BLOCK_SIZE, scale=SCALE)
    qk_matmul, softmax_prepare, pv_matmul, online_update = map(
        kernels.get_function, ["qk_matmul", "softmax_prepare", "pv_matmul", "online_update"]
    )

    @pl.program
    class OneBlock:
        @pl.function(type=pl.FunctionType.Orchestration)
        def attend(
            self,
            query: pl.Tensor[[HEADS, HEAD_DIM], pl.BF16],
            keys: pl.Tensor[[BLOCK_SIZE, HEAD_DIM], pl.BF16],
            values: pl.Tensor[[BLOCK_SIZE, HEAD_DIM], pl.BF16],
            out: pl.Out[pl.Tensor[[HEADS, HEAD_DIM], pl.FP32]],
        ):
            s = pl.create_tensor([HEADS, BLOCK_SIZE], dtype=pl.FP32)
            p = pl.create_tensor([HEADS, BLOCK_SIZE], dtype=pl.BF16)
            m = pl.create_tensor([HEADS, 1], dtype=pl.FP32)
            z = pl.create_tensor([HEADS, 1], dtype=pl.FP32)
            o = pl.create_tensor([HEADS, HEAD_DIM], dtype=pl.FP32)
            top = pl.create_tensor([HEADS, 1], dtype=pl.FP32)
            norm = pl.create_tensor([HEADS, 1], dtype=pl.FP32)
            acc = pl.create_tensor([HEADS, HEAD_DIM], dtype=pl.FP32)
            s = qk_matmul(query, keys, s)
            p, m, z = softmax_prepare(s, BLOCK_SIZE, p, m, z)
            weighted = pv_matmul(p, values, o)
            online_update(m, z, weighted, top, norm, acc, out, True, True)

    return OneBlock


class OneBlockOfCase3(PTOTestCase):
    def define_tensors(self):
        return [
            TensorSpec("query", [HEADS, HEAD_DIM], DataType.BF16, init_value=torch.randn),
            TensorSpec("keys", [BLOCK_SIZE, HEAD_DIM], DataType.BF16, init_value=torch.randn),
            TensorSpec("values", [BLOCK_SIZE, HEAD_DIM], DataType.BF16, init_value=torch.randn),
            TensorSpec("out", [HEADS, HEAD_DIM], DataType.FP32, is_output=True),
        ]

    def get_program(self):
        return one_block(self.params["kernel_width"])

    def compute_expected(self, tensors, params=None):
        query, keys, values = (tensors[name][None] for name in ("query", "keys", "values"))
        table, lengths = torch.tensor([[0]]), torch.tensor([BLOCK_SIZE])
        tensors["out"][:] = dense_attention(query, keys, values, table, lengths, SCALE)[0]


def test_kernels_as_wide_as_the_tensors(test_runner):
    result = test_runner.run(OneBlockOfCase3(params={"kernel_width": HEAD_DIM}))
    assert result.passed, result.error


def test_kernels_fixed_at_128_columns(test_runner, test_config):
    if not engines.uses_standin(test_config.engine):
        pytest.skip("the real compiler does not compare a call's tensors with the kernel's parameters")
    result = test_runner.run(OneBlockOfCase3(params={"kernel_width": 128}))
    assert not result.passed
    messages = [finding.message for finding in result.findings if finding.kind == "signature"]
    for kernel in ("qk_matmul", "pv_matmul"):
        assert any(kernel in text and "128" in text and "256" in text for text in messages), result.error
