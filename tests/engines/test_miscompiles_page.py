"""Each reproducer of the page on miscompiles gives its finding, and its rewrite gives the right result."""

import re
import textwrap
from contextlib import nullcontext
from pathlib import Path

import pytest
from miscompile_examples import EXAMPLES, REWRITES, rewritten, run_script, script_of

import harness
from harness import RunConfig, standin
from harness.core.config import using_config
from harness.core.finding import CaseError


def test_every_miscompile_is_on_the_page():
    sources = "".join(path.read_text() for path in Path(harness.__file__).parent.rglob("*.py"))
    assert set(EXAMPLES) == set(re.findall(r'"(miscompile\.[a-z-]+)"', sources))


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_reproducer_is_reported_at_its_line(code, tmp_path):
    standin.install()
    lines = script_of(EXAMPLES[code].kernel).splitlines()
    with pytest.raises(CaseError) as raised, using_config(RunConfig(strict_findings=True)):
        run_script(EXAMPLES[code].kernel, tmp_path)
    (finding,) = raised.value.findings
    assert finding.code == code and lines[finding.line - 1].endswith("# <-") and finding.cure


@pytest.mark.parametrize("code", REWRITES)
def test_the_rewrite_is_right(code, tmp_path):
    standin.install()
    with using_config(RunConfig(strict_findings=True)):
        assert run_script(rewritten(code), tmp_path) == EXAMPLES[code].right


BLOCK = "with pl.at(level=pl.Level.CORE_GROUP):"


@pytest.mark.parametrize(
    ("in_loop", "is_lost"),
    [
        (f"{BLOCK}\n y[:] = pl.add(x, y)", False),
        (f"{BLOCK}\n y = pl.assemble(y, pl.add(x, y), [0, 0])", False),
        (f"if i == 1:\n {BLOCK}\n  y[:] = pl.add(x, y)", True),
        (f"{BLOCK}\n y[:] = pl.add(x, y)\n{BLOCK}\n y[:] = pl.add(x, y[:, :])", True),
        (f"view = pl.slice(y, [4, 8], [0, 0])\n{BLOCK}\n view[:] = pl.add(x, view)", True),
    ],
)
def test_a_store_is_kept_if_the_loop_hands_it_straight_back(in_loop, is_lost, tmp_path):
    """Each was tried on PyPTO's simulator."""
    standin.install()
    head = "@pl.jit\ndef kernel(x: pl.Tensor, y: pl.InOut[pl.Tensor]):\n for i in pl.range(2):\n"
    with pytest.raises(CaseError, match="computes with all of it") if is_lost else nullcontext():
        assert run_script(f"{head}{textwrap.indent(in_loop, '  ')}\n return y", tmp_path) == [2, 4, 6, 8]
