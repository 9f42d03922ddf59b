"""A failure starts with its worst error and the suspect line, and not with a warning beside it."""

import json
from dataclasses import replace
from pathlib import Path

from harness.report.facts import Facts

TWO_OUTPUTS = """\
import pypto.language as pl
import torch
from harness import DataType, PTOTestCase, TensorSpec

@pl.jit
def two(x: pl.Tensor, a: pl.Out[pl.Tensor], b: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        a[:] = pl.cast(pl.mul(x, 1.00001), pl.BF16)
        b[:] = pl.mul(x, 2.0)
    return a, b

class TestTwo(PTOTestCase):
    CASES = [{"name": "one"}]

    def define_tensors(self):
        dtypes = {"a": DataType.BF16, "b": DataType.FP32}
        outputs = [TensorSpec(name, [16, 64], dtype, is_output=True) for name, dtype in dtypes.items()]
        return [TensorSpec("x", [16, 64], DataType.FP32, torch.randn), *outputs]

    def get_program(self):
        return two

    def compute_expected(self, t, params=None):
        t["a"][:] = t["b"][:] = t["x"]
"""


def test_the_error_comes_before_an_earlier_outputs_warning(project):
    project.write(test_two=TWO_OUTPUTS)
    (report,) = (each for each in project.run("--findings-json=found.json").reports if each.failed)
    facts = Facts(report.nodeid, records=report.harness["cases"])
    assert "[mismatch, warning] output 'a'" in report.longreprtext
    for text in report.longreprtext, facts.brief(), replace(facts, fault=report).reason():
        assert text.startswith("[mismatch] output 'b'") and text.splitlines()[0].endswith("suspect is this line")
    assert facts.places()[0] == "test_two.py:9: b[:] = pl.mul(x, 2.0)"
    first = json.loads((project.path / "found.json").read_text())["findings"][0]
    assert (first["code"], Path(first["file"]).name, first["line"]) == ("mismatch.suspect", "test_two.py", 9)
