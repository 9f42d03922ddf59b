"""What the static checks cost beside the front end, and how often the capacity check agrees with the real compiler.

python benchmarks/static_checks.py [PYTHON_THAT_HAS_THE_REAL_PYPTO]
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections import Counter
from collections.abc import Iterator
from functools import partial

from kernel_text import program

COUNT = 400
HEADS = {
    "range": "for i in pl.range(4):",
    "pipeline": "for i in pl.pipeline(4, stage=2):",
    "if": "if pl.read(k_8_int32, [0]) > 0:",
}
OPS = [
    "pl.add({}, {})",
    "pl.mul({}, {})",
    "pl.exp({})",
    "pl.recip({})",
    "pl.rsqrt({})",
    "pl.row_expand_sub({}, pl.row_max({}))",
    "pl.col_expand_mul({}, pl.col_sum({}))",
    "pl.cast(pl.cast({}, pl.FP16), pl.FP32)",
]


def random_kernel(rng: random.Random, *, cube: bool) -> str:
    rows, columns = rng.choice([16, 32, 48, 64]), rng.choice([128, 256])
    lines: list[str] = []

    def compute(names: list[str], count: int, indent: str = "", row: str = "0") -> None:
        for _ in range(count):
            chance = rng.random()
            if not names or chance < 0.3:
                value = f"pl.slice({rng.choice('abc')}_512x{columns}_fp32, [{rows}, {columns}], [{row}, 0])"
            elif cube and chance < 0.45:
                lhs = f"pl.slice(d_512x64_fp16, [{rows}, 64], [{row}, 0])"
                value = f"pl.exp(pl.matmul({lhs}, e_64x{columns}_fp16[:, :], out_dtype=pl.FP32))"
            else:
                value = rng.choice(OPS).format(rng.choice(names), rng.choice(names))
            names.append(f"t{len(lines)}")
            lines.append(f"{indent}{names[-1]} = {value}")

    names: list[str] = []
    compute(names, rng.randint(1, 3))
    lines.append(f"total = pl.exp({names[-1]})")
    names.append("total")
    if kind := rng.choice([None, "range", *HEADS]):
        lines.append(HEADS[kind])
        compute(inner := [*names], rng.randint(1, 3), "    ", "0" if kind == "if" else f"i * {rows}")
        lines.append(f"    total = pl.add(total, {inner[-1]})")
    compute(names, rng.randint(0, 2))
    y = f"y_512x{columns}_fp32"
    lines += [f"{y} = pl.assemble({y}, {name}, [{row}, 0])" for name, row in ((names[-1], 0), ("total", rows))]
    return program("\n".join(lines))


def kernels() -> Iterator[tuple[str, str]]:
    rng = random.Random(0)
    for index in range(COUNT):
        yield "a5" if index % 4 == 1 else "a2a3", random_kernel(rng, cube=index % 3 == 0)


def real_verdict(arch: str, text: str) -> str:
    import pypto.language as pl
    from pypto import backend, ir

    backend.reset_for_testing()
    with tempfile.TemporaryDirectory() as folder:
        try:
            ir.compile(pl.parse(text), output_dir=folder, platform=arch, skip_ptoas=True, dump_passes=False)
        except Exception as error:
            return "overflows" if "buffer usage" in str(error) else "fails otherwise"
    return "fits"


def main() -> None:
    from harness import checks, standin
    from harness.language.entry import Front
    from harness.language.source import parse

    def read(arch: str, text: str):
        return Front(parse(text)).build(arch, {})[0]

    standin.install()
    small = program("y_16x64_fp32[:, :] = pl.exp(pl.add(a_16x64_fp32[:, :], b_16x64_fp32[:, :]))")
    for label, texts in (("one small kernel", [("a2a3", small)]), ("random kernels, median", [*kernels()][:50])):
        front = statistics.median(min(timeit.repeat(partial(read, *each), number=1)) for each in texts)
        check = statistics.median(min(timeit.repeat(partial(checks.check, read(*each)), number=1)) for each in texts)
        print(f"{label}: checks {check * 1e3:.2f} ms, {check / front:.2f} of the front end's time")
    for python in sys.argv[1:]:
        done = subprocess.run([python, __file__, "--real"], capture_output=True, text=True, check=True)
        theirs = json.loads(done.stdout.splitlines()[-1])
        ours = [min((f.severity for f in checks.check(read(*each))), default="nothing") for each in kernels()]
        for (verdict, found), count in sorted(Counter(zip(theirs, ours, strict=True)).items()):
            print(f"{count:4}  real compiler: {verdict}; we report: {found}")


if __name__ == "__main__":
    print(json.dumps([real_verdict(*each) for each in kernels()])) if sys.argv[1:] == ["--real"] else main()
