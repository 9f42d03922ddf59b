"""Runs a kernel given as text against a golden. A comment at the end of a line names it."""

import linecache
import re
import sys
import textwrap
from pathlib import Path

import torch

from harness import PTOTestCase, RunConfig, TensorSpec, TestRunner

sys.path.insert(0, str(Path(__file__).parents[1] / "sim"))
from simkit import parse, source_of

FLASH = """
    for head in pl.parallel(4):
        kv = head // 2  # head
        with AT, name_hint="flash"):
            queries = q[head * 16 : head * 16 + 16, :]
            top = pl.full([16, 1], dtype=pl.FP32, value=-1e30)
            total = pl.full([16, 1], dtype=pl.FP32, value=0.0)
            acc = pl.full([16, 64], dtype=pl.FP32, value=0.0)
            for j in pl.range(2):
                first = kv * 64 + j * 32
                keys = k[first : first + 32, :]
                scores = pl.mul(pl.matmul(queries, keys, b_trans=True), 0.125)  # scale
                new_top = pl.maximum(top, pl.row_max(scores))
                alpha = pl.exp(pl.sub(top, new_top))
                weights = pl.exp(pl.row_expand_sub(scores, new_top))
                total = pl.add(pl.mul(total, alpha), pl.row_sum(weights))
                mixed = pl.matmul(weights, v[first : first + 32, :])
                acc = pl.add(pl.row_expand_mul(acc, alpha), mixed)  # rescale
                top = new_top
            y[head * 16 : head * 16 + 16, :] = pl.row_expand_div(acc, total)  # store
"""


class Case(PTOTestCase):
    def __init__(self, program, tensors, golden):
        super().__init__()
        self.program, self.tensors, self.golden = program, tensors, golden

    def define_tensors(self):
        return [
            TensorSpec(name, list(value.shape), value.dtype, init_value=value, is_output=name == "y")
            for name, value in self.tensors.items()
        ]

    def get_program(self):
        return self.program

    def compute_expected(self, tensors, params=None):
        tensors["y"] = self.golden(tensors)


def kernel(body, names, *, direction="Out"):
    signature = ", ".join(
        f"{name}: pl.{direction}[pl.Tensor]" if name == "y" else f"{name}: pl.Tensor" for name in names
    )
    return parse(source_of(signature, body))


def run(body, golden, *, direction="Out", config=None, **tensors):
    """`golden` returns the output `y`. By default it and the one input `x` are 16 by 32."""
    tensors = tensors if tensors.keys() - {"y"} else {"x": noise(16, 32), **tensors}
    tensors.setdefault("y", torch.zeros(16, 32))
    program = kernel(body, tensors, direction=direction) if isinstance(body, str) else body
    return TestRunner(config or RunConfig()).run(Case(program, tensors, golden))


def in_kernel(body):
    return "with AT):\n" + textwrap.indent(textwrap.dedent(body), "    ")


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def flash_tensors():
    return {"q": noise(64, 64), "k": noise(128, 64, seed=1), "v": noise(128, 64, seed=2), "y": torch.zeros(64, 64)}


def flash_scores(t):
    return t["q"].view(4, 16, 64) @ t["k"].view(2, 64, 64).repeat_interleave(2, 0).mT / 8


def flash_golden(t):
    return (flash_scores(t).softmax(-1) @ t["v"].view(2, 64, 64).repeat_interleave(2, 0)).view(64, 64)


def tag_of(finding):
    return linecache.getline(finding.file or "", finding.line or 0).partition("# ")[2].strip()


def origins(result):
    """By the name of its line, each finding that says where something was born."""
    assert not result.passed
    return {tag_of(each): each.message for each in result.findings if "was born here" in each.message}


def history(result):
    (found,) = (each.message for each in result.findings if "was last written here" in each.message)
    return found


def values_at(text, tag):
    """The row of values under the line of a history that has this name."""
    return re.search(rf"# {tag}\n\s+(.*)", text)[1]


def line_named(program, tag):
    """As a probe takes it."""
    lines = enumerate(linecache.getlines(program.file), 1)
    return next(f"{program.file}:{number}" for number, text in lines if text.rstrip().endswith(f"# {tag}"))


class _Naming(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func.__name__


_ROW = torch.zeros(2)
with _Naming():
    MODES_SEE_INDEXING = isinstance(_ROW[:1], str)
