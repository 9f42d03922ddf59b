"""Sound cases with faults planted among them. fault_isolation.py runs this file and checks what comes of it.

Each case's name ends in what it does. Every launch holds a witness lock that the harness knows nothing of, so two
launches that overlap on the one device fail.
"""

import ctypes
import fcntl
import os
import signal
import time
from pathlib import Path

import torch

from harness import DataType, PTOTestCase, TensorSpec

SHARED = Path(os.environ["FAULT_SUITE_FOLDER"])
PLAN = os.environ["FAULT_SUITE_PLAN"].split(",")
RUN, RUNS = os.environ["FAULT_SUITE_RUN"], int(os.environ["FAULT_SUITE_RUNS"])


def misbehave(fault, pytest_pid):
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "xdist_killed":
        os.kill(pytest_pid, signal.SIGKILL)
    while fault in ("hang", "xdist_killed"):
        ctypes.PyDLL(None).sleep(60)  # In C, holding the GIL.


class TestPlanted(PTOTestCase):
    CASES = [
        {"name": f"{number:04}-{fault}", "params": {"fault": fault, "first": number == 0}}
        for number, fault in enumerate(PLAN)
    ]

    def define_tensors(self):
        return [
            TensorSpec("x", [16, 64], DataType.FP32, init_value=torch.randn),
            TensorSpec("out", [16, 64], DataType.FP32, is_output=True),
        ]

    def get_program(self):
        fault, pytest_pid = self.params["fault"], os.getpid()

        def double(x, out):
            with (SHARED / "launches").open("a") as witness:
                fcntl.flock(witness, fcntl.LOCK_EX | fcntl.LOCK_NB)
                print(RUN, file=witness, flush=True)
                (SHARED / f"launched-{RUN}").touch()
                misbehave(fault, pytest_pid)
                time.sleep(0.005)
                torch.add(x, x, out=out)

        return double

    def compute_expected(self, tensors, params=None):
        # To compete, runs must meet with their workers up: none goes past its first case until all have launched.
        deadline = time.monotonic() + (0 if self.params["first"] else 120)
        while len(list(SHARED.glob("launched-*"))) < RUNS and time.monotonic() < deadline:
            time.sleep(0.01)
        tensors["out"][:] = 2 * tensors["x"]
