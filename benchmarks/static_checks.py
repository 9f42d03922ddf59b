"""What the static checks cost beside the front end, and how often the capacity check agrees with the real compiler.

python benchmarks/static_checks.py [PYTHON_THAT_HAS_THE_REAL_PYPTO] [--seed 0] [--count 400] [--planner PYPTO]

The planner PTOAS needs `ptoas` on PATH.
"""

import argparse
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

NO_ROOM = "buffer usage", "could not find a placement", "vec overflow", "memory hole", "planned slots"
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
    "pl.row_expand_mul({}, pl.mul(pl.row_sum({}), 0.5))",
    "pl.row_expand_div({0}, pl.sqrt(pl.add(pl.row_sum(pl.mul({1}, {1})), 1.0)))",
    "pl.cast(pl.cast({}, pl.FP16), pl.FP32)",
    "pl.sub({}, pl.row_min({}))",
    "pl.mul({}, pl.rsqrt(pl.row_sum({})))",
    "pl.rsqrt({}, high_precision=True)",
    "pl.cast(pl.cast({}, pl.INT32), pl.FP32)",
    "pl.maximum({}, 0.0)",
    "pl.sin({})",
]
OPS_IN_FP16 = [
    *OPS[:5],
    "pl.row_expand_sub({}, pl.cast(pl.mul(pl.row_sum(pl.cast({}, pl.FP32)), 0.5), pl.FP16))",
    "pl.row_expand_div({0}, pl.cast(pl.sqrt(pl.row_sum(pl.cast(pl.mul({1}, {1}), pl.FP32))), pl.FP16))",
    "pl.cast(pl.mul(pl.cast({}, pl.FP32), pl.cast({}, pl.FP32)), pl.FP16)",
    "pl.cast(pl.exp(pl.cast({}, pl.FP32)), pl.FP16)",
]


def random_kernel(rng: random.Random, *, cube: bool) -> str:
    """Tensor-level code with casts and reductions, whose tiles are each about a fifth of Vec."""
    rows, columns = rng.choice(
        [(16, 512), (16, 1024), (32, 256), (48, 128), (48, 256), (64, 128), (64, 256), (8, 1024)]
    )
    cube = cube and rows > 8 and columns <= 256
    half = rows > 8 and not cube and rng.random() < 0.5
    dtype, ops = ("fp16", OPS_IN_FP16) if half else ("fp32", OPS)
    lines: list[str] = []
    halves: list[str] = []

    def define(names: list[str], value: str, indent: str) -> None:
        names.append(f"t{len(lines)}")
        lines.append(f"{indent}{names[-1]} = {value}")

    def compute(names: list[str], count: int, indent: str = "", row: str = "0") -> None:
        for _ in range(count):
            chance = rng.random()
            if chance < 0.2 and not half:
                if not indent and (not halves or rng.random() < 0.3):
                    define(halves, f"pl.slice(h_512x{columns}_fp16, [{rows}, {columns}], [0, 0])", "")
                value = f"pl.cast({rng.choice(halves)}, pl.FP32)" if halves else f"pl.exp({names[-1]})"
            elif not names or chance < 0.35:
                value = f"pl.slice({rng.choice('abc')}_512x{columns}_{dtype}, [{rows}, {columns}], [{row}, 0])"
            elif cube and chance < 0.5:
                lhs = f"pl.slice(d_512x64_fp16, [{rows}, 64], [{row}, 0])"
                value = f"pl.exp(pl.matmul({lhs}, e_64x{columns}_fp16[:, :], out_dtype=pl.FP32))"
            else:
                value = rng.choice(ops).format(*(rng.choice(names[-3:]) for _ in range(2)))
            define(names, value, indent)

    names: list[str] = []
    compute(names, rng.randint(1, 4))
    lines.append(f"total = pl.exp({names[-1]})")
    names.append("total")
    if kind := rng.choice([None, None, "range", *HEADS]):
        lines.append(HEADS[kind])
        compute(inner := [*names], rng.randint(1, 3), "    ", "0" if kind == "if" else f"i * {rows}")
        lines.append(f"    total = pl.add(total, {inner[-1]})")
    compute(names, rng.randint(0, 3))
    y = f"y_512x{columns}_{dtype}"
    lines += [f"{y} = pl.assemble({y}, {name}, [{row}, 0])" for name, row in ((names[-1], 0), ("total", rows))]
    return program("\n".join(lines))


def kernels(seed: int, count: int) -> Iterator[tuple[str, str]]:
    rng = random.Random(seed)
    for index in range(count):
        yield "a5" if index % 4 == 1 else "a2a3", random_kernel(rng, cube=index % 3 == 0)


def real_verdict(arch: str, text: str, planner: str) -> str:
    import pypto.language as pl
    from pypto import backend, ir, passes

    backend.reset_for_testing()
    with tempfile.TemporaryDirectory() as folder:
        try:
            settings = {"skip_ptoas": planner != "PTOAS", "memory_planner": getattr(passes.MemoryPlanner, planner)}
            ir.compile(pl.parse(text), output_dir=folder, platform=arch, dump_passes=False, **settings)
        except Exception as error:
            said = " ".join(str(error).replace("|", " ").split())  # It may be wrapped in a table.
            return "overflows" if any(words in said for words in NO_ROOM) else "fails otherwise"
    return "fits"


def our_verdict(findings) -> str:
    from harness.checks.ptoas_planner import WITHHELD

    errors = [each for each in findings if each.severity == "error"]
    if not (full := [each for each in errors if each.kind == "capacity"]):
        return min((each.kind for each in errors), default="a warning" if findings else "nothing")
    excess = full[0].values.get("needed", 0) - full[0].values.get("limit", 0)
    return "capacity, by no more than the withheld 8 KiB" if 0 < excess <= WITHHELD else "capacity"


def main(args: argparse.Namespace) -> None:
    from harness import checks, standin
    from harness.core.config import MemoryPlanner
    from harness.language.entry import Front
    from harness.language.source import parse

    def read(arch: str, text: str):
        return Front(parse(text)).build(arch, {}, version="2026-08")[0]

    standin.install()
    small = program("y_16x64_fp32[:, :] = pl.exp(pl.add(a_16x64_fp32[:, :], b_16x64_fp32[:, :]))")
    for label, texts in (
        ("one small kernel", [("a2a3", small)]),
        ("random kernels, median", [*kernels(args.seed, 50)]),
    ):
        front = statistics.median(min(timeit.repeat(partial(read, *each), number=1)) for each in texts)
        check = statistics.median(min(timeit.repeat(partial(checks.check, read(*each)), number=1)) for each in texts)
        print(f"{label}: checks {check * 1e3:.2f} ms, {check / front:.2f} of the front end's time")
    if args.python:
        done = subprocess.run(
            [args.python, __file__, "--real", *sys.argv[1:]], capture_output=True, text=True, check=True
        )
        theirs = json.loads(done.stdout.splitlines()[-1])
        sample = kernels(args.seed, args.count)
        ours = [our_verdict(checks.check(read(*each), planner=MemoryPlanner[args.planner])) for each in sample]
        for (verdict, found), count in sorted(Counter(zip(theirs, ours, strict=True)).items()):
            print(f"{count:4}  real compiler: {verdict}; we report: {found}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", nargs="?")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--planner", choices=["PYPTO", "DSA_RP", "PTOAS"], default="PYPTO")
    parser.add_argument("--real", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.real:
        print(json.dumps([real_verdict(*each, given.planner) for each in kernels(given.seed, given.count)]))
    else:
        main(given)
