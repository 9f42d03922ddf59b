"""Faulty kernels for a GPU, each followed by a sound one. pytest collects this file only when it is named."""

import torch
import triton
import triton.language as tl

from harness import DataType, PTOTestCase, RunConfig, TensorSpec

SIZE = 1024
TIMEOUT = 15  # Seconds. It includes Triton's compile.


@triton.jit
def double(x, out, shift, count, spin_ns, SIZE: tl.constexpr):
    started = tl.extra.cuda.globaltimer()
    now = started
    while now - started < spin_ns:
        now = tl.extra.cuda.globaltimer()
    index = tl.arange(0, SIZE)
    # The store depends on the loop, so that the compiler keeps it.
    tl.store(out + shift + index, 2 * tl.load(x + index), (index < count) & (now >= started))


FAULTS = {
    "illegal_access": {"shift": 1 << 40},
    "hang": {"spin_ns": 2 * TIMEOUT * 10**9},
    "overrun": {"shift": 1},
    "short_store": {"count": SIZE - 1},
}


class TestPlanted(PTOTestCase):
    config = RunConfig(case_timeout=TIMEOUT)
    CASES = [
        case
        for name, fault in FAULTS.items()
        for case in ({"name": name, "params": fault}, {"name": f"after_{name}", "params": {}})
    ]

    def define_tensors(self):
        return [
            TensorSpec("x", [SIZE], DataType.FP32, init_value=torch.randn),
            TensorSpec("out", [SIZE], DataType.FP32, is_output=True),
        ]

    def get_program(self):
        settings = {"shift": 0, "count": SIZE, "spin_ns": 0, **self.params}
        return lambda x, out: double[(1,)](x, out, **settings, SIZE=SIZE)

    def compute_expected(self, tensors, params=None):
        tensors["out"][:] = 2 * tensors["x"]
