"""The pypto engine, against the fake in fake_toolchain/. Where the real toolchain is installed, against that too."""

import ast
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.engines import real_toolchain_present
from harness.engines.toolchain.installation import SIMULATOR_COMPILER, find_ptoas

FAKE = Path(__file__).with_name("fake_toolchain")
ROOT = Path(__file__).parents[2]
SCENARIOS = FAKE / "engine_scenarios.py"
needs_toolchain = pytest.mark.skipif(not real_toolchain_present(), reason="the real PyPTO is not installed")
needs_runtime = pytest.mark.skipif(
    not (real_toolchain_present() and find_ptoas() and find_spec("simpler") and shutil.which(SIMULATOR_COMPILER)),
    reason=f"it needs the real PyPTO, ptoas, simpler and {SIMULATOR_COMPILER}",
)


def run_pytest(folder, *arguments, **variables):
    """What each test said if it failed, by class and name."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PTO2_"))}
    report = folder / "junit.xml"
    command = [sys.executable, "-m", "pytest", "--engine=pypto", "--replay-cap=0", f"--junitxml={report}", *arguments]
    variables |= {"XDG_CACHE_HOME": str(folder), "PTO_HARNESS_LOCK_DIR": str(folder)}
    done = subprocess.run(command, cwd=ROOT, env=environment | variables, capture_output=True, text=True)
    assert report.exists(), done.stdout + done.stderr
    return {
        (case.get("classname"), case.get("name")): "".join(
            fault.text for fault in case if fault.tag in ("failure", "error")
        )
        for case in ElementTree.parse(report).iter("testcase")
    }


def test_scenarios_on_the_fake(tmp_path):
    faults = run_pytest(tmp_path, str(SCENARIOS), "--noconftest", PYTHONPATH=str(FAKE))
    written = [node.name for node in ast.parse(SCENARIOS.read_text()).body if isinstance(node, ast.FunctionDef)]
    assert [name for _, name in faults] == [name for name in written if name.startswith("test_")], faults
    assert not any(faults.values()), "\n".join(filter(None, faults.values()))


def test_the_fake_of_a_newer_pypto(tmp_path):
    faults = run_pytest(tmp_path, str(SCENARIOS), "--noconftest", "-k", "newer", PYTHONPATH=str(FAKE), FAKE_NEWER="1")
    assert list(faults.values()) == [""]


@needs_runtime
def test_scenarios_on_the_real_toolchain(tmp_path):
    faults = run_pytest(tmp_path, str(Path(__file__).with_name("toolchain_scenarios.py")))
    assert len(faults) > 25 and not any(faults.values()), "\n".join(filter(None, faults.values()))


@needs_runtime
def test_the_summary_names_the_engine_of_a_direct_call(tmp_path):
    scenarios = str(Path(__file__).with_name("toolchain_scenarios.py"))
    command = [sys.executable, "-m", "pytest", scenarios, "-k", "safe_rewrite and lost-copy"]
    done = subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0 and "deselected (engine pypto, platform a2a3sim)" in done.stdout, done.stdout


@needs_runtime
def test_no_new_difference_from_the_real_simulator(tmp_path):
    command = [sys.executable, "-m", "harness", "doctor", "--conformance", "--platform=a2a3sim"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, check=False)
    assert done.returncode == 0, (tmp_path / "conformance-a2a3sim.md").read_text()


@needs_toolchain
@pytest.mark.parametrize("arch", ["a2a3", "a5"])
def test_the_toolchain_refuses_the_calls_that_we_say_it_does(tmp_path, arch):
    command = [sys.executable, "-m", "benchmarks.op_calls", f"--arch={arch}"]
    root, environment = Path(__file__).parents[2], os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@needs_toolchain
def test_the_real_compiler_accepts_every_kernel(tmp_path):
    options = "--ignore=st/native", "--codegen-only", "--strict-findings", "--manual=include", "--platform=a2a3,a5"
    faults = run_pytest(tmp_path, "st", *options)
    assert len(faults) > 200 and not any(faults.values()), "\n".join(filter(None, faults.values()))


@needs_toolchain
@pytest.mark.parametrize("platform", ["a2a3", "a5"])
def test_the_real_compiler_accepts_every_conformance_probe(tmp_path, platform):
    command = [sys.executable, "-m", "harness", "doctor", "--conformance", "--codegen-only", f"--platform={platform}"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, check=False)
    assert done.returncode == 0, (tmp_path / f"conformance-{platform}.md").read_text()


@needs_toolchain
def test_the_fake_has_the_real_signatures():
    script = Path(__file__).with_name("toolchain_signatures.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    rows = json.loads(done.stdout)
    assert len(rows) >= 16
    assert {name: fake for name, fake, _ in rows} == {name: real for name, _, real in rows}
