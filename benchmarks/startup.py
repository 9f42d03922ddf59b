"""Whole pytest runs of 1 and of 200 small cases, as ratios to `python -c "import torch, pytest"`.

    python benchmarks/startup.py [--rounds N]

Each case has a shape of its own, so each is compiled. Exits with 1 if a ratio is past its limit.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMITS = {1: 1.5, 200: 3.0}
# The baseline has its bytecode, which pip wrote. An editable install must be let write its own.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
CASES = """
import pypto.language as pl
import torch

from harness import DataType, PTOTestCase, TensorSpec


class Add(PTOTestCase):
    CASES = [{"name": str(n), "params": {"rows": 1 + n // 8, "cols": 8 + n % 8 * 8}} for n in range(COUNT)]

    def define_tensors(self):
        shape = [self.params["rows"], self.params["cols"]]
        return [
            TensorSpec("x", shape, DataType.FP32, init_value=torch.randn),
            TensorSpec("y", shape, DataType.FP32, init_value=torch.randn),
            TensorSpec("out", shape, DataType.FP32, is_output=True),
        ]

    def get_program(self):
        rows, cols = self.params["rows"], self.params["cols"]

        @pl.program
        class Program:
            @pl.function(type=pl.FunctionType.InCore)
            def add(
                self,
                x: pl.Tensor[[rows, cols], pl.FP32],
                y: pl.Tensor[[rows, cols], pl.FP32],
                out: pl.Out[pl.Tensor[[rows, cols], pl.FP32]],
            ) -> pl.Tensor[[rows, cols], pl.FP32]:
                total = pl.add(pl.load(x, [0, 0], [rows, cols]), pl.load(y, [0, 0], [rows, cols]))
                return pl.store(total, [0, 0], out)

            @pl.function(type=pl.FunctionType.Orchestration)
            def main(
                self,
                x: pl.Tensor[[rows, cols], pl.FP32],
                y: pl.Tensor[[rows, cols], pl.FP32],
                out: pl.Out[pl.Tensor[[rows, cols], pl.FP32]],
            ) -> pl.Tensor[[rows, cols], pl.FP32]:
                out = self.add(x, y, out)
                return out

        return Program

    def compute_expected(self, tensors, params=None):
        tensors["out"][:] = tensors["x"] + tensors["y"]
"""


def seconds(arguments: list[str], folder: Path) -> float:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        commands = {0: ["-c", "import torch, pytest"]}
        for count in LIMITS:
            (folder / f"test_{count}.py").write_text(CASES.replace("COUNT", str(count)))
            commands[count] = ["-m", "pytest", f"test_{count}.py", "--engine=embedded", f"--min-compared={count}"]
        # In turn, so that a busy spell falls on all alike. The first round only warms the caches.
        samples = [{count: seconds(command, folder) for count, command in commands.items()} for _ in range(rounds + 1)]
    medians = {count: statistics.median(sample[count] for sample in samples[1:]) for count in commands}
    print(f"import torch, pytest  {medians[0]:5.2f} s")
    for count, limit in LIMITS.items():
        print(
            f"pytest, {count:3} case(s)   {medians[count]:5.2f} s  {medians[count] / medians[0]:.2f} x (limit {limit})"
        )
    return int(any(medians[count] > limit * medians[0] for count, limit in LIMITS.items()))


if __name__ == "__main__":
    sys.exit(main())
