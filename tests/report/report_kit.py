"""A case to build tests from, and readers for what a run leaves."""

import json
import xml.etree.ElementTree as ET
from pathlib import Path

CASES = """
    import os
    import time

    import pytest
    import torch

    from harness import DataType, PTOTestCase, TensorSpec

    def double(x, y):
        y.copy_(2 * x)

    def spoil_a_row(x, y):
        y.copy_(2 * x)
        y[3] += 1

    class Double(PTOTestCase):
        def __init__(self, program=double, **kwargs):
            super().__init__(**kwargs)
            self.program = program

        def define_tensors(self):
            x = TensorSpec("x", [8, 16], DataType.FP32, init_value=torch.randn)
            return [x, TensorSpec("y", [8, 16], DataType.FP32, is_output=True)]

        def get_program(self):
            return self.program

        def compute_expected(self, tensors, params=None):
            tensors["y"][:] = 2 * tensors["x"]
"""

HOSTILE = "<img src=x onerror=alert(1)> `x` | **y** [z](u) &amp; ]]>"


def results(folder):
    """Allure's results by name. No name has two."""
    found = [json.loads(path.read_text()) for path in Path(folder).glob("*-result.json")]
    by_name = {result["name"]: result for result in found}
    assert len(by_name) == len(found)
    return by_name


def labels(result):
    return {label["name"]: label["value"] for label in result["labels"]}


def attachments(folder, result):
    return {entry["name"]: Path(folder, entry["source"]).read_bytes() for entry in result.get("attachments", [])}


def junit_cases(path):
    found = list(ET.parse(path).iter("testcase"))
    by_name = {case.get("name"): case for case in found}
    assert len(by_name) == len(found)
    return by_name


def properties(element):
    return {entry.get("name"): entry.get("value") for entry in element.findall("properties/property")}


def section(summary, title):
    """One section of summary.md, from the count in its heading on."""
    return summary.partition(f"## {title}: ")[2].partition("\n## ")[0]
