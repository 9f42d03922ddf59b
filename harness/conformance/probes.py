"""The kernels that are compared. Each asks one question about one op, with inputs that sit on its edge cases.

They have no goldens: the simulator's answer is our claim, and the card's is the truth.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, nan

import torch

from harness.core.dtypes import DataType
from harness.core.specs import TensorSpec

SHAPE = (16, 32)
_MODES = ("none", "rint", "round", "floor", "ceil", "trunc", "odd")


@dataclass(frozen=True)
class OpProbe:
    name: str
    body: str  # Statements on tiles that are named as the inputs. The last line is the tile to store.
    inputs: Mapping[str, torch.Tensor]
    dtype: str | None = None  # Of the result. None: as the first input.
    shape: Sequence[int] | None = None
    ulps: int = 0  # How far the card may be off, where it approximates or is free to add in any order.
    space: str = "Vec"  # Where the inputs are loaded.
    unsigned: Sequence[str] = ()  # The inputs whose signed torch dtype carries an unsigned one.

    def specs(self) -> list[TensorSpec]:
        specs = []
        for name, tensor in self.inputs.items():
            dtype = DataType.from_torch(tensor.dtype)
            specs.append(TensorSpec(name, tensor.shape, DataType[f"U{dtype}"] if name in self.unsigned else dtype))
        dtype = DataType[self.dtype] if self.dtype else specs[0].dtype
        return [*specs, TensorSpec("result", self.shape or specs[0].shape, dtype, is_output=True)]

    def source(self) -> str:
        """A file that defines the kernel, as `probe`."""
        parameters = "".join(f"{name}_gm: pl.Tensor, " for name in self.inputs)
        loads = [
            f"{name} = pl.load({name}_gm, [0, 0], {list(tensor.shape)}, target_memory=pl.Mem.{self.space})"
            for name, tensor in self.inputs.items()
        ]
        *statements, value = self.body.splitlines()
        body = "\n".join([*loads, *statements, f"answer = {value}", "pl.store(answer, [0, 0], result)"])
        return (
            "import pypto.language as pl\n\n\n"
            f"@pl.jit\ndef probe({parameters}result: pl.Out[pl.Tensor]):\n"
            f"    with pl.at(level=pl.Level.CORE_GROUP):\n{textwrap.indent(body, ' ' * 8)}\n"
            "    return result\n"
        )


def probes_for(arch: str) -> list[OpProbe]:
    families = _casts, _arithmetic, _remainders, _reductions, _sorting, _selection, _products, _scalars
    return [probe for family in families for probe in family(arch)]


def _cycle(values: Sequence[float], dtype: str) -> torch.Tensor:
    """`values`, over and over."""
    count = SHAPE[0] * SHAPE[1]
    return torch.tensor((list(values) * count)[:count], dtype=DataType[dtype].torch_dtype).reshape(SHAPE)


def _uniform(low: float, high: float, dtype: str, shape: Sequence[int] = SHAPE, seed: int = 0) -> torch.Tensor:
    unit = torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return (low + unit * (high - low)).to(DataType[dtype].torch_dtype)


def _scratch(dtype: str, shape: Sequence[int] = SHAPE) -> str:
    return f"tmp = pl.create_tile({list(shape)}, dtype=pl.{dtype}, target_memory=pl.Mem.Vec)\n"


def _cast(source: str, target: str, mode: str, values: Sequence[float], about: str = "") -> OpProbe:
    name = f"cast {source} to {target}, {about or mode}"
    return OpProbe(name, f'pl.cast(a, pl.{target}, mode="{mode}")', {"a": _cycle(values, source)}, target)


def _casts(arch: str) -> Iterator[OpProbe]:
    halves = [sign * value for value in (0.5, 1.5, 2.5, 1.25, 1.75, 3.0) for sign in (1, -1)]
    for mode in _MODES:
        yield _cast("FP32", "INT32", mode, halves)
        yield _cast("FP32", "FP16", mode, [value / 2**10 + (1 if value > 0 else -1) for value in halves])
        yield _cast("FP32", "BF16", mode, [value / 2**7 + (1 if value > 0 else -1) for value in halves])
    yield _cast("FP16", "INT8", "none", halves)
    yield _cast("INT32", "FP32", "round", [2**24 + 1, 2**24 + 3, -(2**24) - 1])
    yield _cast("INT32", "FP16", "floor", [2049, 2051, -2049, 4099])
    yield _cast("FP32", "FP16", "round", [65519, 65520, 1e6, -1e6, inf, nan], "overflow")
    yield _cast("FP32", "FP16", "rint", [2**-24, 2**-25, 3 * 2**-25, 1e-6], "subnormal")
    yield _cast("FP32", "INT32", "trunc", [3e9, -3e9, inf, -inf, nan], "overflow")
    yield _cast("FP32", "INT16", "trunc", [40000, -40000, 3e9, inf], "overflow")
    yield _cast("FP16", "INT8", "trunc", [127, 128, 300, -129, -300], "overflow")
    yield _cast("FP16", "UINT8", "trunc", [255, 256, 300, -1], "overflow")
    yield _cast("INT32", "INT16", "round", [32767, 32768, 70000, -40000], "overflow")
    if arch == "a5":
        yield _cast("INT16", "UINT16", "round", [0, 1, 32767, -1, -32768], "negative")
        yield _cast("FP32", "FP8E4M3FN", "rint", [1.0625, 1.1875, 448, 500, -1000], "overflow")


def _arithmetic(arch: str) -> Iterator[OpProbe]:
    for dtype in ("FP32", "FP16"):
        a, b = _uniform(0.1, 3, dtype), _uniform(0.1, 3, dtype, seed=1)
        yield OpProbe(f"mul {dtype}, by a scalar", "pl.mul(a, 2.0)", {"a": a})
        yield OpProbe(f"add {dtype}", "pl.add(a, b)", {"a": a, "b": b})
        yield OpProbe(f"div {dtype}", "pl.div(a, b)", {"a": a, "b": b}, ulps=1)
        yield OpProbe(f"div {dtype}, by a scalar", "pl.div(a, 3.0)", {"a": a}, ulps=1)
        for name in ("exp", "log", "sqrt", "recip", "rsqrt"):
            yield OpProbe(f"{name} {dtype}", f"pl.{name}(a)", {"a": a}, ulps=2)
    yield OpProbe("sin FP32", "pl.sin(a)", {"a": _uniform(0.1, 2.5, "FP32")}, ulps=4)
    edges = {"a": _cycle([nan, 1, inf, -inf], "FP32"), "b": _cycle([1, nan, -inf], "FP32")}
    yield OpProbe("maximum FP32, NaN", "pl.maximum(a, b)", edges)
    yield OpProbe("relu FP32, NaN", "pl.relu(a)", {"a": edges["a"]})
    yield OpProbe("add FP16, overflow", "pl.add(a, a)", {"a": _cycle([40000, -40000, 2**-24], "FP16")})
    large = {"a": _cycle([2**24 + 1, 2**31 - 1, -(2**24) - 3, -7, 7], "INT32")}
    yield OpProbe("add INT32, overflow", "pl.add(a, a)", large)
    yield OpProbe("sub INT32, a large scalar", f"pl.sub(a, {2**24 + 1})", large)
    yield OpProbe("div INT32, by a scalar", "pl.div(a, 3)", large)
    yield OpProbe("div INT16, by a scalar", "pl.div(a, 3)", {"a": _cycle([32767, 4099, -4099, -7], "INT16")})
    yield OpProbe("shrs INT32, negative", "pl.tile.shrs(a, 1)", large)


def _remainders(arch: str) -> Iterator[OpProbe]:
    operands: dict[str, tuple[list[float], list[float]]] = {
        "FP32": ([1e8, -1e8, 1.0, -7.5, 0.3], [3.0, 0.1, -2.0]),
        "INT32": ([2**24 + 1, 10**9 + 7, -(10**9) - 7, -7, 7], [3, -3, 1000]),
    }
    if arch == "a5":
        operands["FP16"] = [1000.0, -0.3, 7.5, -1e-3, 0.3], [3.0, 0.1, -2.0]
    for dtype, (dividends, divisors) in operands.items():
        inputs = {"a": _cycle(dividends, dtype), "b": _cycle(divisors, dtype)}
        yield OpProbe(f"rem {dtype}", f"{_scratch(dtype)}pl.rem(a, b, tmp)", inputs)
        if dtype.startswith("FP"):
            yield OpProbe(f"fmod {dtype}", "pl.fmod(a, b)", inputs)


def _reductions(arch: str) -> Iterator[OpProbe]:
    tall, wide = (37, 32), (16, 448)
    columns = {"a": _uniform(0.5, 1.5, "FP16", tall)}
    yield OpProbe("col_sum FP16", "pl.col_sum(a)", columns, shape=(1, 32))
    yield OpProbe("col_sum FP16, with scratch", f"{_scratch('FP16', tall)}pl.col_sum(a, tmp)", columns, shape=(1, 32))
    yield OpProbe("col_prod FP16", "pl.col_prod(a)", columns, shape=(1, 32))
    for dtype, name, ulps in ("FP32", "row_sum", 4), ("FP16", "row_sum", 1), ("FP16", "row_prod", 1):
        rows = {"a": _uniform(0.9, 1.1, dtype, wide)}
        yield OpProbe(f"{name} {dtype}", f"{_scratch(dtype, wide)}pl.{name}(a, tmp)", rows, shape=(16, 1), ulps=ulps)
    ties, with_nan = {"a": _uniform(0, 4, "INT32", wide).float()}, {"a": _cycle([1, nan, 2, -inf, 0], "FP32")}
    for name, shape in ("row_argmax", (16, 1)), ("row_argmin", (16, 1)), ("col_argmax", (1, wide[1])):
        yield OpProbe(f"{name} FP32, ties", f"{_scratch('FP32', wide)}pl.{name}(a, tmp)", ties, "INT32", shape)
    yield OpProbe("row_max FP32, NaN", f"{_scratch('FP32')}pl.row_max(a, tmp)", with_nan, shape=(16, 1))
    yield OpProbe("col_argmax FP32, NaN", f"{_scratch('FP32')}pl.col_argmax(a, tmp)", with_nan, "INT32", (1, 32))


def _sorting(arch: str) -> Iterator[OpProbe]:
    ties, rising = _uniform(0, 6, "INT32", (1, 128)).float(), torch.arange(128, dtype=torch.int32)[None]
    pairs = "pl.tile.sort32(a, b)"
    for name, body, indices in (
        ("sort32 FP32, ties", pairs, rising),
        ("sort32 FP32, ties with falling indices", pairs, rising.flip(1)),
        ("mrgsort FP32, ties", f"pairs = {pairs}\npl.tile.mrgsort(pairs, block_len=64)", rising),
    ):
        yield OpProbe(name, body, {"a": ties, "b": indices}, shape=(1, 256), unsigned=["b"])


def _selection(arch: str) -> Iterator[OpProbe]:
    a = _uniform(-1, 1, "FP32")
    for pattern, step in ("P0101", 2), ("P1010", 2), ("P0010", 4), ("P1000", 4):
        body = f"pl.tile.gather_mask(a, mask_pattern=pl.tile.MaskPattern.{pattern})"
        yield OpProbe(f"gather_mask FP32, {pattern}", body, {"a": a}, shape=(16, 32 // step))
    inputs = {"a": a, "b": _uniform(0, a.numel(), "INT32")}
    yield OpProbe("gather FP32", f"{_scratch('INT32')}pl.tile.gather(a, b, tmp)", inputs)
    target = "target = pl.tile.full([16, 32], dtype=pl.FP32, value=5.0)\n"
    yield OpProbe("scatter FP32, repeated indices", f"{target}pl.tile.scatter(target, a, b)", inputs)
    for dtype in "FP32", "INT8":  # a5 places the second tile by indices that are only as wide as its elements.
        halves = {"a": _uniform(-99, 0, dtype), "b": _uniform(0, 99, dtype)}
        yield OpProbe(f"concat {dtype}", "pl.concat(a, b)", halves, shape=(16, 64))
    edges = {"a": _cycle([nan, 1, 2, -0.0], "FP32"), "b": _cycle([1, nan, 0], "FP32")}
    for code, name in (1, "ne"), (3, "le"):
        body = f"mask = pl.cmp(a, b, cmp_type={code})\n{_scratch('UINT8', (1, 32))}pl.sel(mask, a, b, tmp)"
        yield OpProbe(f"cmp and sel FP32, {name} with NaN", body, edges)
    body = "corner = pl.set_validshape(a, 9, 20)\npl.fillpad(corner, pad_value=pl.PadValue.min)"
    yield OpProbe("fillpad FP32, min", body, {"a": a})


def _products(arch: str) -> Iterator[OpProbe]:
    body = "left = pl.move(a, target_memory=pl.Mem.Left)\nright = pl.move(b, target_memory=pl.Mem.Right)\n"
    body += "pl.matmul(left, right)"

    def operands(low: float, high: float, dtype: str) -> dict[str, torch.Tensor]:
        return {"a": _uniform(low, high, dtype, (32, 64)), "b": _uniform(low, high, dtype, (64, 32), seed=1)}

    for dtype in ("FP32", "FP16", "BF16"):
        yield OpProbe(f"matmul {dtype}", body, operands(0.5, 1.5, dtype), "FP32", (32, 32), ulps=8, space="Mat")
    yield OpProbe("matmul INT8", body, operands(-128, 127, "INT8"), "INT32", (32, 32), space="Mat")
    whole = {name: tensor.half() for name, tensor in operands(0, 16, "INT8").items()}  # Their sums are exact in FP32.
    for dtype in ("FP16", "BF16"):
        yield OpProbe(f"matmul FP16, stored as {dtype}", body, whole, dtype, (32, 32), space="Mat")


def _scalars(arch: str) -> Iterator[OpProbe]:
    inputs = {"a": _cycle([-7, 0], "INT32")}
    for name, operator in ("quotient", "//"), ("remainder", "%"):
        body = f"n = pl.read(a_gm, [0, 0])\nm = pl.cast(n {operator} 4, pl.INT32)\npl.add(a, m)"
        yield OpProbe(f"scalar {name}, negative", body, inputs)
