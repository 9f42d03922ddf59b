"""Sound kernels have no suspect, as each suspect costs their launches a second run."""

import runpy
import textwrap

import pytest
import torch

from harness import RunConfig, TensorSpec, standin
from harness.core.config import resolve_config
from harness.engines.embedded import EmbeddedEngine

TWO_PRODUCTS = """
a = pl.create_tensor([16, 16], dtype=pl.FP32)
b = pl.create_tensor([16, 16], dtype=pl.FP32)
for k in pl.pipeline(4, stage=2):
    left = x[0:16, 16 * k : 16 * k + 16]
    first = x[16:32, 16 * k : 16 * k + 16]
    second = x[32:48, 16 * k : 16 * k + 16]
    if k == 0:
        a = pl.matmul(left, first, b_trans=True)
        b = pl.matmul(left, second, b_trans=True)
    else:
        a = pl.matmul_acc(a, left, first, b_trans=True)
        b = pl.matmul_acc(b, left, second, b_trans=True)
y[0:16, 0:16] = a
y[16:32, 0:16] = b
"""
# After its second loop the buffer of `rows` counts as free, and the third loop works in row 0 of it.
OVER_ROWS = """
rows = pl.neg(x[0:4, :])
for i in pl.range(2):
    rows[i : i + 1, :] = pl.neg(x[i + 4 : i + 5, :])
for j in pl.range(2):
    rows[j + 2 : j + 3, :] = pl.neg(x[j + 6 : j + 7, :])
for k in pl.range(4):
    y[k : k + 1, :] = pl.add(rows[{index} : {index} + 1, :], 1.0)
"""


def compile_block(body, folder):
    standin.install()
    head = "import pypto.language as pl\n@pl.jit\ndef main(x: pl.Tensor, y: pl.InOut[pl.Tensor]):\n"
    block = f" with pl.at(level=pl.Level.CORE_GROUP):{textwrap.indent(body, '  ')} return y\n"
    (file := folder / "kernel.py").write_text(head + block)
    specs = [TensorSpec(name, [48, 64], torch.float32, is_output=name == "y").resolved() for name in "xy"]
    return EmbeddedEngine().compile(runpy.run_path(str(file))["main"], specs, [], resolve_config(RunConfig()))


@pytest.mark.parametrize("body", [TWO_PRODUCTS, OVER_ROWS.format(index="k")], ids=["products", "rows"])
def test_no_suspect(body, tmp_path):
    assert compile_block(body, tmp_path).program.foreseen == ()


def test_a_loop_that_comes_to_the_overwritten_row_last(tmp_path):
    compiled = compile_block(OVER_ROWS.format(index="3 - k"), tmp_path)
    findings = compiled.execute({"x": torch.arange(48.0 * 64).view(48, 64), "y": torch.zeros(48, 64)}).findings
    assert [each.code for each in findings] == ["miscompile.freed-buffer"]
