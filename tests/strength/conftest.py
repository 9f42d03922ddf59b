import re
import textwrap

import pytest

PRELUDE = """\
import pypto.language as pl, pytest, torch
from strength_kit import Case, IN, OUT
"""
KIT = '''
import pypto.language as pl
import torch

from harness import DataType, PTOTestCase, ScalarSpec, TensorSpec

IN = pl.Tensor[[32, 16], pl.FP32]
OUT = pl.Out[IN]


class Case(PTOTestCase):
    """Calls `program(x, y, *scalars)`, and expects `golden(x)` in `y`."""

    def __init__(self, program, golden, *scalars, x=torch.randn, rows=32, config=None):
        super().__init__(config)
        self.program, self.golden, self.scalars, self.x, self.rows = program, golden, scalars, x, rows

    def define_tensors(self):
        shape = [self.rows, 16]
        return [TensorSpec("x", shape, DataType.FP32, self.x), TensorSpec("y", shape, DataType.FP32, is_output=True)]

    def define_scalars(self):
        return [ScalarSpec(f"s{n}", value) for n, value in enumerate(self.scalars)]

    def get_program(self):
        return self.program

    def compute_expected(self, tensors, params=None):
        tensors["y"][:] = self.golden(tensors["x"])
'''


class Suite:
    """One test file. A line of it that ends in `# NAME` shows as `@NAME` in what is listed."""

    def __init__(self, project):
        self.project = project
        project.write(strength_kit=KIT)

    def write(self, *parts):
        source = PRELUDE + "".join(map(textwrap.dedent, parts))
        self.project.write(test_it=source)
        labelled = ((n, re.search(r"# (\w+)$", line)) for n, line in enumerate(source.splitlines(), 1))
        self.lines = {found[1]: n for n, found in labelled if found}

    def run(self, *args, process=False):
        run = self.project.run_process if process else self.project.run
        self.outcome = run("--assert=plain", "-p", "no:benchmark", *args)
        return self.outcome

    def listed(self, title):
        """The entries under a heading of the last run's summary."""
        found = re.search(rf"^{title}.*:\n((?:  .*\n)+)", self.outcome.out, re.MULTILINE)
        entries = found[1].replace("  test_it.py:", "") if found else ""
        for name, number in self.lines.items():
            entries = re.sub(rf"(^|^ |, |(?<=\w)-){number}(?=[:,-]|$)", rf"\1@{name}", entries, flags=re.MULTILINE)
        return [entry.strip() for entry in entries.splitlines()]

    def says(self, line):
        return line in self.outcome.out.splitlines()


@pytest.fixture
def suite(project):
    return Suite(project)
