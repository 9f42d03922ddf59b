"""A part of the tolerance benchmark, so that its kernels keep compiling and its verdicts keep holding."""

import re
import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[2] / "benchmarks/tolerances.py"


def test_fp32_kernels_get_no_false_alarm_and_hide_no_fault():
    command = [sys.executable, BENCHMARK, "--seeds", "1", "--only", "FP32"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search(r"All FP32\*\* \| 0 of 45 \| 70 of 70 ", done.stdout), done.stdout + done.stderr
