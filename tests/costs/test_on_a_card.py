"""What the cost options do on a card, against the fake toolchain, whose every launch takes 40 µs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

FAKE = Path(__file__).parents[1] / "engines" / "fake_toolchain"
CONFTEST = """
import os
from harness.devices.discovery import Device
from harness.devices import discovery
from harness.devices import pool

discovery.discover = lambda family: ((Device("ascend", 0, "Ascend910B3", "a2a3", f"fake-{os.getpid()}"),), "")
pool.ask_driver = lambda *question: []

def pytest_benchmark_generate_machine_info():
    return {"cpu": {}, "machine": "any"}
"""
CASE = """
import pypto.language as pl
import torch
from harness import DataType, PTOTestCase, TensorSpec

ROWS = 16

@pl.program
class Doubling:
    @pl.function(type=pl.FunctionType.InCore)
    def double(self, x: pl.Tensor[[256, 256], pl.FP32], y: pl.Out[pl.Tensor[[256, 256], pl.FP32]]):
        for row in pl.range(0, 256, ROWS):
            pl.store(pl.mul(pl.load(x, [row, 0], [ROWS, 256]), 2.0), [row, 0], y)

    @pl.function(type=pl.FunctionType.Orchestration)
    def entry(self, x: pl.Tensor[[256, 256], pl.FP32], y: pl.Out[pl.Tensor[[256, 256], pl.FP32]]):
        self.double(x, y)

class TestIt(PTOTestCase):
    CASES = [dict(name="one")]

    def define_tensors(self):
        x = TensorSpec("x", [256, 256], DataType.FP32, init_value=torch.randn)
        return [x, TensorSpec("y", [256, 256], DataType.FP32, is_output=True)]

    def get_program(self):
        return Doubling

    def compute_expected(self, tensors, params=None):
        tensors["y"][:] = 2 * tensors["x"]
"""


def on_the_fake(project, *command):
    project.write(conftest=CONFTEST, test_it=CASE)
    for tool in ("ptoas", "g++-15"):
        Path(tool).touch(0o755)
    here = str(project.path)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= dict.fromkeys(("XDG_CACHE_HOME", "PTO_HARNESS_LOCK_DIR", "PTOAS_ROOT"), here)
    environment |= {"PYTHONPATH": str(FAKE), "FAKE_LOG": f"{here}/calls", "PATH": f"{here}:{os.environ['PATH']}"}
    done = subprocess.run([sys.executable, "-m", *command], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_estimate_stands_beside_the_measured_time(project):
    out = on_the_fake(project, "pytest", "--platform=a2a3", "--kernel-bench", "--benchmark-json=times.json")
    (entry,) = json.loads(Path("times.json").read_text())["benchmarks"]
    estimate = entry["extra_info"]["estimated_us"]
    assert f"measured 40.0 µs, estimated {estimate:.1f} µs ({estimate / 40:.2f} times as long)" in out
    project.write(conftest="")  # The next run is in this process, which must keep its real devices.
    assert f"estimated {estimate:.2g} µs" in project.run("--kernel-cost").out


def test_a_sweep_times_its_best_variants(project):
    options = "--set=ROWS=1,64", "--platform=a2a3", "--time-best=1", "--json=sweep.json", "-n1"
    out = on_the_fake(project, "harness", "sweep", "test_it.py", *options)
    rows = json.loads(Path("sweep.json").read_text())["variants"]
    assert [(row["settings"]["ROWS"], row["measured_us"] and round(row["measured_us"])) for row in rows] == [
        (64, 40),
        (1, None),
    ]
    assert re.search(r"estimate +measured .*\n64 +passed +\d+ µs +40.0 µs", out), out
