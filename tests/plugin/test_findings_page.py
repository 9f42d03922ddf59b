"""Each example of the page on findings gives the finding of its heading, on the line that it marks."""

import re
import typing
from pathlib import Path

import pytest

from harness import RunConfig, TestRunner, standin
from harness.core.finding import Kind

ROOT = Path(__file__).parents[2]
CASE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
EXAMPLES = dict(re.findall(r"^### `(.*?)`.*?```python\n(.*?)```", (ROOT / "docs/findings.md").read_text(), re.S | re.M))


def test_every_kind_has_an_example():
    assert set(EXAMPLES) == set(typing.get_args(Kind))


@pytest.mark.parametrize("kind", EXAMPLES)
def test_example(kind, tmp_path):
    standin.install()
    path, names = tmp_path / "example.py", {}
    path.write_text(f"{CASE}\n\n{EXAMPLES[kind]}")
    exec(compile(path.read_text(), str(path), "exec"), names)
    config = RunConfig(case_timeout=0.1 if kind == "timeout" else 60)
    result = TestRunner(config).run(names["TestAxpy"](params={"shape": [16, 64]}))
    marked = [number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# <-")]
    errors = [finding for finding in result.findings if finding.severity == "error"]
    assert {finding.kind for finding in errors} == {kind}, result.error
    assert set(marked) <= {finding.line for finding in errors}, result.error
