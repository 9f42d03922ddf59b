"""The simulator's speed and memory on paged attention Case1, with every check on, against bare NumPy in the same run.

    python -m benchmarks.simulator [--batch N] [--upstream CHECKOUT]

The time is that of the whole of `TestRunner.run`, less the golden. With a checkout of PyPTO, the program of its
`examples/models/04_paged_attention.py` is timed on the same tensors.
"""

import argparse
import runpy
import threading
import time
from pathlib import Path

import torch

from benchmarks import paged_attention_floor as floor
from golden.paged_attention import paged_attention as dense_attention
from harness import DataType, PTOTestCase, RunConfig, TensorSpec, TestRunner, standin

HEADS, HEAD_DIM, BLOCK_SIZE, BLOCKS = floor.HEADS, floor.HEAD_DIM, floor.BLOCK_SIZE, floor.BLOCKS


class Case1(PTOTestCase):
    def __init__(self, program, inputs, extra=(), **settings):
        super().__init__(RunConfig(engine="embedded", **settings))
        self.program, self.inputs, self.extra = program, inputs, extra

    def get_program(self):
        return self.program

    def define_tensors(self):
        rows = len(self.inputs[0])
        lengths = torch.full([rows // HEADS], BLOCKS * BLOCK_SIZE, dtype=torch.int32)
        given = zip(("query", "keys", "values", "table", "lengths"), (*self.inputs, lengths), strict=True)
        specs = [TensorSpec(name, list(tensor.shape), tensor.dtype, tensor) for name, tensor in given]
        return [*specs, TensorSpec("out", [rows, HEAD_DIM], DataType.FP32, is_output=True), *self.extra]

    def compute_expected(self, tensors, params=None):
        keys, values = (tensors[name].view(-1, BLOCK_SIZE, HEAD_DIM) for name in ("keys", "values"))
        query, table = tensors["query"].view(-1, HEADS, HEAD_DIM), tensors["table"].view(-1, BLOCKS)
        tensors["out"][:] = dense_attention(query, keys, values, table, tensors["lengths"], 1.0).flatten(0, 1)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def measure(case):
    """Seconds outside the golden, and the most memory beyond the tensors and the golden's copies of them."""
    before, peak, done = resident(), [0], threading.Event()

    def watch():
        while not done.wait(0.05):
            peak[0] = max(peak[0], resident())

    threading.Thread(target=watch).start()
    result = TestRunner().run(case)
    done.set()
    if not result.passed:
        raise SystemExit(result.error)
    copies = sum(tensor.nbytes for tensor in case.inputs)
    return result.execution_time - result.timings["golden"], max(0, peak[0] - before - copies), result.timings


def programs(batch, upstream):
    from kernels.paged_attention import paged_attention

    shape = {"heads": HEADS, "head_dim": HEAD_DIM, "block_size": BLOCK_SIZE, "batch": batch, "max_blocks": BLOCKS}
    whole_graph = {"runtime": "host_build_graph", "ring_task_window": 1 << 17, "ring_heap": 1 << 29}
    yield "automatic scope", paged_attention(**shape), (), {}
    yield "manual scope", paged_attention(**shape, manual_scope=True), (), {}
    yield "host_build_graph", paged_attention(**shape), (), whole_graph
    if upstream:
        example = runpy.run_path(str(upstream / "examples/models/04_paged_attention.py"))
        config = TensorSpec("config", [7], DataType.INT64, [batch, HEADS, 1, HEAD_DIM, BLOCK_SIZE, BLOCKS, 0])
        program = example["build_paged_attention_program"](batch, HEADS, HEAD_DIM, BLOCK_SIZE, BLOCKS)
        yield "upstream's example", program, (config,), {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=floor.BATCH)
    parser.add_argument("--rounds", type=int, default=3, help="the best of them counts, for the floor as well")
    parser.add_argument("--upstream", type=Path, help="a checkout of PyPTO")
    args = parser.parse_args()
    standin.install()
    inputs = floor.make_inputs(args.batch)
    for name, program, extra, settings in programs(args.batch, args.upstream):
        floors, runs = [], []
        for _ in range(args.rounds):
            start = time.perf_counter()
            floor.attend(*inputs)
            floors.append(time.perf_counter() - start)
            runs.append(measure(Case1(program, inputs, extra, **settings)))
        seconds, _, timings = min(runs, key=lambda run: run[0])
        phases = ", ".join(f"{phase} {spent:.2f}" for phase, spent in timings.items())
        print(
            f"{name}: {seconds / min(floors):.2f} times the floor ({seconds:.2f} s against {min(floors):.2f} s), "
            f"{max(run[1] for run in runs) / 2**20:.0f} MiB more; {phases}"
        )


if __name__ == "__main__":
    main()
