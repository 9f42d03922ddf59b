"""`pto-harness check`, and annotations under GitHub Actions."""

import json
import signal
import subprocess
import sys

from harness import cli
from harness.core.finding import Finding
from harness.session.findings import annotate
from harness.session.options import Options

KERNEL = """
import pypto.language as pl
import torch

@pl.jit
def negate(x: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        y[:] = pl.neg(x)
    return y
"""
SCRIPT = """
from kernel import negate, torch
if __name__ == "__main__":
    try:
        negate(torch.ones({0}, 512), torch.empty({0}, 512))
    finally:
        {1}
"""
TESTS = """
import pytest
from harness import DataType, PTOTestCase, TensorSpec

class TestIt(PTOTestCase):
    CASES = [{"name": "small", "params": {"rows": 16}}, {"name": "large", "params": {"rows": 512}}]
    CASES += [{"name": "huge", "params": {"rows": 2048}}]
    def define_tensors(self):
        shape = [self.params["rows"], 512]
        x = TensorSpec("x", shape, DataType.FP32, torch.randn)
        return [x, TensorSpec("y", shape, DataType.FP32, is_output=True)]
    def get_program(self): return negate
    def compute_expected(self, tensors, params=None):
        open("ran", "w").close()
        tensors["y"][:] = -tensors["x"]

def test_direct():
    negate(torch.ones(8, 16), torch.empty(8, 16))
    open("ran", "w").close()

def test_expects_an_error():
    with pytest.raises(Exception, match="capacity"):
        negate(torch.ones(1024, 512), torch.empty(1024, 512))
"""


def test_each_kind_of_file(project, capsys):
    project.write(
        kernel=KERNEL,
        small=SCRIPT.format(16, "open('ran', 'w').close()"),
        large=SCRIPT.format(512, "pass"),
        wants_arguments="import kernel, sys\nif __name__ == '__main__':\n    sys.exit('give --rows')",
        tool="open('ran', 'w').close()\nif __name__ == '__main__':\n    pass",
        shaped=KERNEL.replace("pl.Tensor", "pl.Tensor[[512, 512], pl.FP32]"),
        test_it=KERNEL + TESTS,
        test_typo="def f(:",
    )
    (project.path / "pytest.ini").write_text("[pytest]\naddopts = -n2 -x --junitxml=junit.xml --mutate")
    before = sorted(project.path.iterdir())
    assert cli.main(["check", "--engine=embedded", *(path.name for path in before if path.suffix == ".py")]) == 1
    out, err = capsys.readouterr()
    assert [line.partition("]")[0] for line in out.splitlines()] == [
        "kernel.py:8:16: error[capacity.vec",
        "shaped.py:8:16: error[capacity.vec",
        "test_it.py:8:16: error[capacity.vec",
        "test_typo.py:1:7: error[syntax.python",
        "wants_arguments.py:1:1: error[crash.before-launch",
    ]
    assert "give --rows" in out and "no kernel was compiled in tool.py" in err and "compiled in kernel.py" in err
    assert sorted(project.path.iterdir()) == before
    assert cli.main(["check", "nowhere.py"]) == 2


def test_watching(project):
    project.write(kernel=KERNEL, model=SCRIPT.format(16, "pass"), other=KERNEL + SCRIPT.format(16, "pass"))
    command = [sys.executable, "-m", "harness", "check", "--engine=embedded", "--watch", "--format=json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:
        try:
            assert json.loads(watching.stdout.readline()) == {"version": 1, "findings": []}
            (project.path / ".part").write_text(KERNEL.replace("pl.neg", "pl.nag"))
            (project.path / ".part").replace(project.path / "kernel.py")
            found = json.loads(watching.stdout.readline())["findings"]
            assert {(each["test"], each["line"]) for each in found} == {("model.py::main", 8), ("other.py::main", 8)}
        finally:
            watching.send_signal(signal.SIGINT)


def test_a_failure_is_annotated_on_its_line(project, monkeypatch):
    project.write(test_it=KERNEL + TESTS, test_plain="def test_plain(): pass")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.path.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := project.path / "summary.md"))
    assert "::error" not in project.run("-k", "large", "--no-annotations").out + project.run("test_plain.py").out
    assert not summary.exists()
    (command,) = [line for line in project.run("-k", "large or expects").out.splitlines() if line.startswith("::")]
    assert (
        command.startswith(f"::error file={project.path.name}/test_it.py,line=8,") and "title=capacity.vec" in command
    )
    assert "### pto-harness: 1 failed, 1 passed" in summary.read_text() and "test_it.py:8" in summary.read_text()


def test_users_text_stays_text(project, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.path / "summary.md"))
    text = "<b>|100%0A\r\n::add-mask::x\x1b"
    findings = [
        ("t", Finding("race.write-write", "error", text, str(project.path / "a,b:c.py"), n)) for n in range(1, 31)
    ]
    commands = annotate(findings * 2, "", Options({}, project.path, project.path))
    assert len(commands) == 10
    assert commands[0] == (
        "::error file=a%2Cb%3Ac.py,line=1,title=race.write-write::<b>|100%250A%0D%0A::add-mask::x\\x1b%0Ain t"
    )
    summary = (project.path / "summary.md").read_text()
    assert "<b>" not in summary and "10 more findings" in summary
