"""Compiles ops on many dtypes and shapes, here and with the real toolchain, and lists where the two disagree.

    python -m benchmarks.op_calls --arch a5

It needs the toolchain, and no card. A *miss* is a call that we pass and it refuses. A *false alarm* is a call that it
takes, and of which we say that it does not. Calls that we refuse for another reason are left out, as a card's
compiler refuses many of those later. Exits with 1 if there is a miss or a false alarm.
"""

import argparse
import logging
import re
import runpy
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

import harness
from harness import DataType, RunConfig, engines
from harness.conformance.probes import OpProbe
from harness.core.config import resolve_config
from harness.core.finding import CaseError
from harness.engines.toolchain.counterparts import counterpart_of

DTYPES = ["FP32", "FP16", "BF16", *(f"{sign}INT{bits}" for bits in (8, 16, 32, 64) for sign in ("", "U"))]
SHAPES = [(1, 1), (1, 8), (1, 64), (7, 16), (8, 8), (16, 1), (64, 1), (24, 48), (16, 512), (256, 16)]
FORMS = {
    "pl.{}(a)": "neg abs exp log sqrt rsqrt recip relu not_ sin cos",
    "pl.{}(a, b)": "add sub mul div maximum minimum and_ or_ shl shr fmod part_add part_mul part_max part_min",
    "pl.{}(a, 2)": "expands add sub mul div maximum minimum and_ or_ shl shr fmod",
    "pl.tile.{}(a, 2)": "adds subs muls divs maximums minimums ands ors shls shrs fmods lrelu",
    "pl.{}(a, b, tmp)": "rem xor prelu",
    "pl.{}(a, 2, tmp)": "rem xor rems xors",
    "pl.row_{}(a, tmp)": "sum max min prod",
    "pl.col_{}(a)": "sum max min prod",
    "pl.row_expand_{}(a, column)": "add sub mul div max min expdif",
    "pl.col_expand_{}(a, row)": "add sub mul div max min expdif",
    "pl.{}": "row_expand(a,column) col_expand(a,row) transpose(a,0,1) concat(a,b)",
    "pl.sel(pl.{}, cmp_type=2), a, b, tmp)": "cmp(a,b cmp(a,1 cmps(a,1",
    "pl.cast(a, pl.{})": " ".join(DTYPES),
    "pl.row_arg{}(a, tmp)": "max min",
    "pl.col_arg{}(a, tmp)": "max min",
    "pl.col_{}(a, tmp)": "sum",
    "pl.fillpad(pl.set_validshape(a, 1, 1), pl.PadValue.{})": "zero min max",
    "pl.add(a, pl.tile.{})": "full([ROWS,COLUMNS],pl.DTYPE,1) full([ROWS,COLUMNS],pl.DTYPE,0)",
    "pl.col_expand(a, pl.tile.ci(0, [1, COLUMNS], pl.DTYPE, descending={}))": "False True",
    "pl.tile.gather(a, pl.tile.full([ROWS, COLUMNS], pl.{}, 0), pl.create_tile([ROWS, COLUMNS], pl.INT32))": "INT32",
    "pl.{}(a, pl.read(b, [0, 0]))": "add sub mul div maximum",
}
TENSOR_FORMS = {
    "pl.{}(a, b)": "add sub mul div maximum minimum",
    "pl.{}(a, 2)": "add sub mul div maximum minimum",
    "pl.{}(a, column)": "add sub mul div",
    "pl.{}(column, a)": "add mul",
    "pl.{}(a)": "neg abs exp rsqrt",
    "pl.row_{}(a)": "sum max min",
    "pl.row_arg{}(a)": "max min",
    "pl.col_{}(a)": "sum max min",
    "pl.{}": "transpose(a,0,1) concat(a,b) add(a,pl.full([ROWS,COLUMNS],pl.DTYPE,1))",
    "pl.matmul(a, b, out_dtype=pl.{})": " ".join(DTYPES),
    "pl.matmul(a, b, a_trans=True, b_trans=True, out_dtype=pl.{})": "FP32 INT32",
    "pl.neg(pl.matmul(a, b, out_dtype=pl.{}))": "FP32 FP16 INT32",
    "pl.assemble(result, a, [0, 0], atomic=pl.AtomicType.{})": "Add",
}


class TensorProbe(OpProbe):
    def source(self):
        text = re.sub(r"pl\.load\((\w+),.*", r"\1[:, :]", super().source())
        stored = "result = answer" if "assemble" in self.body else "result[:, :] = answer"
        return text.replace("pl.store(answer, [0, 0], result)", stored)


def probe_of(kind, call, dtype, rows, columns):
    call = call.replace("DTYPE", dtype).replace("ROWS", str(rows)).replace("COLUMNS", str(columns))
    used = compile(call, "", "eval").co_names
    shapes = {"a": (rows, columns), "b": (rows, columns), "column": (rows, 1), "row": (1, columns)}
    shapes |= {"b": (columns, rows)} if "matmul" in call else {}
    results = {"row_(?!expand)": (rows, 1), "col_(?!expand)": (1, columns), "concat": (rows, 2 * columns)}
    results |= {"transpose": (columns, rows), "a_trans": (columns, columns), "matmul": (rows, rows), "": shapes["a"]}
    shape = next(shape for pattern, shape in results.items() if re.search(pattern, call))
    result = "INT32" if "_arg" in call else (re.findall(r"(?:cast\(a, |out_dtype=)pl\.(\w+)", call) or [dtype])[0]
    is_carried = dtype.startswith("U") and dtype != "UINT8"  # By a signed dtype of torch.
    element = DataType[dtype[1:] if is_carried else dtype].torch_dtype
    inputs = {key: torch.ones(each, dtype=element) for key, each in shapes.items() if key in used}
    scratch = f"tmp = pl.create_tile([{rows}, {columns}], pl.{dtype}, target_memory=pl.Mem.Vec)\n" * ("tmp" in used)
    name = f"{call} on {dtype}{' tensors' * (kind is TensorProbe)}{f', {rows} by {columns}' * (rows != 32)}"
    return kind(name, scratch + call, inputs, result, shape, unsigned=[*inputs] * is_carried)


def calls():
    for kind, forms in (OpProbe, FORMS), (TensorProbe, TENSOR_FORMS):
        yield from ((kind, form.format(name)) for form, names in forms.items() for name in names.split())


def probes():
    tiles = [*((dtype, 32, 32) for dtype in DTYPES), *(("FP32", *shape) for shape in SHAPES)]
    return (probe_of(*call, *tile) for call, tile in product(calls(), tiles))


def errors(kernel, probe, config):
    try:
        findings = engines.load(config.engine).compile(kernel, probe.specs(), [], config).findings
    except CaseError as error:
        findings = error.findings
    return [each for each in findings if each.severity == "error"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", choices=("a2a3", "a5"), default="a2a3")
    platform, counts = f"{parser.parse_args().arch}sim", Counter()
    harness.install()
    logging.disable()
    real = resolve_config(RunConfig(platform=platform, engine="pypto", codegen_only=True, simulate=False))
    with tempfile.TemporaryDirectory() as folder:
        for number, probe in enumerate(probes()):
            (file := Path(folder, f"probe_{number}.py")).write_text(probe.source())
            kernel = runpy.run_path(str(file))["probe"]
            ours = errors(counterpart_of(kernel), probe, replace(real, engine="embedded"))
            if any(not each.code.endswith(".assembler") for each in ours):
                continue
            theirs = errors(kernel, probe, real)
            outcome = ("both take", "miss", "false alarm", "both refuse")[2 * bool(ours) + bool(theirs)]
            counts[outcome] += 1
            if bool(ours) != bool(theirs):
                print(f"{outcome}: {probe.name}: {(ours or theirs)[0].problem}", flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in sorted(counts.items())))
    raise SystemExit(bool(counts["miss"] or counts["false alarm"]))


if __name__ == "__main__":
    main()
