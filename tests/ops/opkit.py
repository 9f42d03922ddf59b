"""Builds a kernel from a few lines of text, and runs it on the embedded engine.

    got = run("pl.add(a, b)", a=torch.ones(8, 8), b=In(torch.ones(8, 8), valid=(8, 5)), level="tensor", arch="a5")
    got.value, got.undefined, got.findings

The last line of the text is the result: one on-chip value, or several with commas between them.
"""

import textwrap
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings
from ir_verifier import verify

from harness import DataType, RunConfig, TensorSpec, standin
from harness.checks import instructions
from harness.core.finding import CaseError
from harness.engines.embedded import EmbeddedEngine
from harness.ir.nodes import Apply, Return
from harness.ir.walk import functions, walk
from harness.language.source import parse
from harness.ops import dialect

standin.install()

quick = settings(max_examples=12, suppress_health_check=[*HealthCheck])
CLAIMED = set()
RAN_WIDE = set()  # Each op that has run wide in this test.
MSCATTER = "miscompile.mscatter-rows"  # The tests of that op take it as accepted.


def covers(*spellings):
    """Marks the test of these ops ("pl.add" or "tile.adds"). It must run each, wide too: see conftest.py."""
    ops = [dialect().op(spelling) for spelling in spellings]
    CLAIMED.update(ops)
    return pytest.mark.covers(ops)


def each(spellings):
    """Runs a test once for each op, with its spelling as the argument `op`."""
    return pytest.mark.parametrize("op", [pytest.param(name, marks=covers(name)) for name in spellings])


@dataclass
class In:
    """An operand that is loaded on chip."""

    data: torch.Tensor
    valid: tuple | None = None  # Its valid corner.
    defined: tuple | None = None  # A smaller corner, outside which it is undefined although it is valid.
    dtype: str | None = None  # For a dtype that torch only carries, such as "UINT16".
    space: str = "Vec"
    late: bool = False  # Its valid extents are known only at run time, so the front end cannot refuse them.


@dataclass
class Global:
    """An operand that stays in global memory. It is among the outputs, under its name."""

    data: torch.Tensor
    direction: str = "InOut"  # Or "Out", which starts undefined.
    dtype: str | None = None


@dataclass
class Got:
    outputs: dict = field(default_factory=dict)  # The results by position, and each Global by name.
    masks: dict = field(default_factory=dict)  # For each output, where it is undefined or outside the valid region.
    findings: list = field(default_factory=list)

    @property
    def kinds(self):
        return {finding.kind for finding in self.findings}

    @property
    def text(self):
        return "\n".join(map(str, self.findings))

    @property
    def value(self):
        assert not self.findings, self.text
        return self.outputs[0]

    @property
    def undefined(self):
        assert not self.findings, self.text
        return self.masks[0]

    def equals(self, expected, defined=None, output=0, *, rtol=0.0, atol=0.0):
        """Asserts that the output is `expected` where `defined` (a mask or a corner) says, and undefined elsewhere."""
        assert not self.findings, self.text
        got = self.outputs[output]
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        defined = defined if isinstance(defined, torch.Tensor) else inside(got.shape, defined)
        assert torch.equal(~self.masks[output], defined), f"defined:\n{~self.masks[output]}\nnot:\n{defined}"
        wide = torch.float64 if got.is_floating_point() else got.dtype
        torch.testing.assert_close(
            got.to(wide)[defined], expected.to(wide)[defined], rtol=rtol, atol=atol, equal_nan=True
        )


def inside(shape, corner=None):
    """The mask of a corner. None is the whole shape."""
    mask = torch.zeros(tuple(shape), dtype=torch.bool)
    mask[tuple(map(slice, shape if corner is None else corner))] = True
    return mask


def sample(shape, dtype, seed=0, low=-8, high=8):
    """Seeded values of a DataType or its name, in the torch dtype that carries it."""
    dtype = DataType[dtype] if isinstance(dtype, str) else dtype
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_float():
        return (torch.rand(tuple(shape), generator=generator) * (high - low) + low).to(dtype.torch_dtype)
    low = max(low, 0) if dtype.is_unsigned_int() else low
    return torch.randint(int(low), int(high) + 1, tuple(shape), generator=generator).to(dtype.torch_dtype)


def _loads(name, operand, shape, level):
    corner = list(operand.defined or operand.valid or shape)
    valid = list(operand.valid or shape)
    is_whole = corner == shape
    if operand.late:
        yield from (f"{name}_{n} = pl.tile.get_block_idx() + {n}" for n in {*corner, *valid})
        corner, valid = ([f"{name}_{n}" for n in each] for each in (corner, valid))
    narrowed = "" if is_whole else f", valid_shape=[{', '.join(map(str, corner))}]"
    loaded = f"{name}_corner" if operand.defined else name
    if level == "tile":
        space = f"target_memory=pl.Mem.{operand.space}"
        yield f"{loaded} = pl.load({name}_, {[0] * len(shape)}, {shape}{narrowed}, {space})"
    else:
        yield f"{loaded} = pl.slice({name}_, {shape}, {[0] * len(shape)}{narrowed})"
    if operand.defined:
        yield f"{name} = pl.set_validshape({loaded}, {', '.join(map(str, valid))})"


def run(text, *, level="tile", arch="a2a3", version=None, **operands):
    """Each operand is a tensor, an `In` or a `Global`. A last line of `None` gives no result."""
    parameters, body, specs, tensors = [], [], [], {}
    for name, operand in operands.items():
        operand = In(operand) if isinstance(operand, torch.Tensor) else operand
        dtype = DataType[operand.dtype] if operand.dtype else DataType.from_torch(operand.data.dtype)
        *rows, last = operand.data.shape
        shape = [*rows, last * 2 if dtype is DataType.FP4 else last]
        if isinstance(operand, Global):
            parameters.append(f"{name}: pl.{operand.direction}[pl.Tensor[{shape}, pl.{dtype}]]")
        else:
            parameters.append(f"{name}_: pl.Tensor[{shape}, pl.{dtype}]")
            body += _loads(name, operand, shape, level)
        specs.append(TensorSpec(name, list(operand.data.shape), dtype, is_output=isinstance(operand, Global)))
        tensors[name] = operand.data.contiguous()
    *lines, result = textwrap.dedent(text).strip().splitlines()
    head = f"@pl.function(type=pl.FunctionType.InCore)\ndef kernel({', '.join(parameters)}):\n"
    source = head + textwrap.indent("\n".join([*body, *lines, f"return {result}"]), "    ") + "\n"
    return execute(parse(source), specs, tensors, arch, version)


# Lets a test look at a tile in Mat, which on a card only a product can read.
looking_into_mat = patch.object(instructions, "_transfers", lambda placed, stmt: ())


def execute(program, specs, tensors, arch="a2a3", version=None, left_out=(MSCATTER, "syntax.unmerged")):
    """Runs any program. What its entry allocates and returns are the results."""
    try:
        compiled = EmbeddedEngine().compile(program, specs, [], RunConfig(platform=f"{arch}sim", pypto_version=version))
        verify(compiled.program)
        entry, tensors = compiled.program.entry, dict(tensors)
        returned = [value for stmt in _last(entry.body) for value in stmt.values]
        for position, value in enumerate(v for v in returned if all(v is not p.var for p in entry.params)):
            *rows, last = value.type.shape
            shape = [*rows, last // 2 if value.type.dtype is DataType.FP4 else last]
            compiled.results.append(TensorSpec(position, shape, value.type.dtype, is_output=True))
            tensors[position] = torch.empty(shape, dtype=value.type.dtype.torch_dtype)
        done = compiled.execute(tensors)
    except CaseError as error:
        return Got(findings=[each for each in error.findings if each.code != "syntax.unmerged"])
    run_wide(compiled.program, done)
    masks = {name: torch.zeros(tensor.shape, dtype=torch.bool) for name, tensor in done.outputs.items()}
    masks.update({name: undefined.mask for name, undefined in done.undefined.items()})
    findings = [each for each in (*compiled.findings, *done.findings) if each.code not in left_out]
    return Got(done.outputs, masks, findings)


def run_wide(program, done):
    """Once for each op of a test. Where nothing rounds below FP32 or jumps, the results must be the real ones."""
    stmts = [stmt for function in functions(program.entry) for stmt in walk(function.body) if isinstance(stmt, Apply)]
    if done.findings or RAN_WIDE.issuperset(stmt.op for stmt in stmts):
        return
    wide_run = done.wide.run()
    RAN_WIDE.update(stmt.op for stmt in stmts)
    if done.wide.has_decisions or wide_run.on_bits or any(stmt.effects.rounds for stmt in stmts):
        return
    for name, real in done.outputs.items():
        if real.dtype in (torch.float32, torch.int32):
            defined = ~done.undefined[name].mask if name in done.undefined else ...
            real, wide = real.double()[defined], wide_run.outputs[name].double()[defined]
            torch.testing.assert_close(wide, real, rtol=1e-3, atol=1e-3, equal_nan=True)


def _last(body):
    """The entry's last statement if it is a return, looking into its scope."""
    stmt = body[-1]
    return [stmt] if isinstance(stmt, Return) else _last(stmt.body) if getattr(stmt, "body", None) else []
