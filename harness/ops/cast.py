"""Conversions between dtypes, in each of the card's rounding modes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, reduce
from itertools import pairwise
from operator import methodcaller
from typing import Any

import ml_dtypes
import numpy as np

from harness.card.values import NUMPY, Data, Partial, TileValue, either, settle
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.op import Trait, Unit
from harness.ir.types import ScalarType
from harness.ops.builder import Site
from harness.ops.compiler_rules import ELEMENTWISE, lacks
from harness.ops.elementwise import elementwise
from harness.ops.operands import RoundingMode, Scalar, Scratch, Tile
from harness.ops.plan import Plan
from harness.ops.registry import Family
from harness.ops.scalars import unfolded
from harness.ops.written import Number, WrittenCall

op = Family("Casts")

Convert = Callable[[Data], Data]

_UINT16, _UINT32 = NUMPY[DataType.UINT16], NUMPY[DataType.UINT32]
_HALF_OF_BF16, _SIXTEEN, _ONE = (np.array(number, np.uint32) for number in (0x8000, 16, 1))

_finfo: Any = ml_dtypes.finfo


def _away(x: Data) -> Data:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _to_odd(x: Data) -> Data:
    whole = np.trunc(x)
    return np.where((whole != x) & (whole % 2 == 0), whole + np.sign(x), whole)


# How each mode rounds to a whole number, in the order of the modes' codes. But see `mode_taken`.
MODES: dict[str, Convert] = {
    "none": np.rint,
    "rint": np.rint,
    "round": _away,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "odd": _to_odd,
}

# The casts that are one instruction. The compiler reaches the others by the shortest chain of these, and of two
# chains that are equally short it takes the one that is listed first.
INSTRUCTIONS = {
    "a2a3": {
        "FP32": "FP16 BF16 INT16 INT32 INT64",
        "FP16": "FP32 INT32 INT16 INT8 UINT8",
        "BF16": "FP32 INT32",
        "INT64": "FP32 INT32",
        "INT32": "FP32 FP16 INT16 INT64",
        "INT16": "FP16 FP32",
        "INT8": "FP16",
        "UINT8": "FP16",
    },
    "a5": {
        "FP32": "FP16 BF16 FP8E4M3FN FP8E5M2 INT32 INT16 INT64",
        "FP16": "FP32 INT32 INT16 INT8 UINT8",
        "BF16": "FP32 FP16 FP4 INT32",
        "FP8E4M3FN": "FP32",
        "FP8E5M2": "FP32",
        "FP4": "BF16",
        "INT64": "FP32 INT32",
        "INT32": "FP32 INT16 INT64 UINT16 UINT8",
        "INT16": "FP16 FP32 UINT8 UINT32 INT32",
        "INT8": "FP16 INT16 INT32",
        "UINT32": "INT16 UINT16 UINT8",
        "UINT8": "FP16 UINT16",
    },
}


def chain(arch: str, source: DataType, target: DataType) -> list[DataType] | None:
    """The dtypes that a cast goes through, both ends included. Each on the way holds every value of the last."""
    paths = [[source]]
    for path in paths:
        if path[-1] is target:
            return path
        reached = {each[-1] for each in paths}
        steps = (DataType[name] for name in INSTRUCTIONS[arch].get(path[-1].name, "").split())
        paths += [[*path, step] for step in steps if step not in reached and _is_exact(target, step)]
    return None


def mode_taken(arch: str, source: DataType, target: DataType, mode: str) -> str:
    """What one instruction does when it is asked for `mode`. One that lacks the mode silently does its default."""
    if (arch, source, target) == ("a2a3", DataType.INT32, DataType.FP16):  # It dequantises, which has no modes.
        return "rint"
    if target in (DataType.FP8E4M3FN, DataType.FP8E5M2):
        return "rint"
    if mode == "none" or (mode == "odd" and (source, target) != (DataType.FP32, DataType.FP16)):
        return "rint" if target.is_float() else "trunc"
    return mode


def _is_exact(source: DataType, target: DataType) -> bool:
    if not target.is_float():
        return not source.is_float() and bool(np.can_cast(NUMPY[source], NUMPY[target]))
    wide = _finfo(NUMPY[target])
    if not source.is_float():
        return bool(source.get_bit() <= wide.nmant + 1)
    narrow = _finfo(NUMPY[source])
    return bool(narrow.nmant <= wide.nmant and narrow.maxexp <= wide.maxexp)


def _to_float(source: DataType, target: DataType, mode: str) -> Convert:
    dtype = NUMPY[target]
    info = _finfo(dtype)
    largest = float(info.max)
    exact = np.longdouble if source.get_bit() == 64 else np.float64
    # Past the largest finite value, a mode that rounds towards zero on that side stops there.
    low = -largest if mode in ("ceil", "trunc", "odd") else -np.inf
    high = largest if mode in ("floor", "trunc", "odd") else np.inf

    def convert(data: Data) -> Data:
        x = data.astype(exact)
        step = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
        rounded = np.clip(np.ldexp(MODES[mode](np.ldexp(x, -step)), step), low, high)
        return np.where(np.isfinite(x), rounded, x).astype(np.float32).astype(dtype)

    return convert


def _to_integer(source: DataType, target: DataType, mode: str, saturates: bool) -> Convert:
    dtype = NUMPY[target]
    if not source.is_float():
        given, wanted = (np.iinfo(each) for each in (NUMPY[source], dtype))
        limits = max(given.min, wanted.min), min(given.max, wanted.max)
        return lambda data: (np.clip(data, *limits) if saturates else data).astype(dtype)
    wide: Any = dtype if saturates else np.dtype(np.int64 if target.get_bit() == 64 else np.int32)
    info = np.iinfo(wide)

    def convert(data: Data) -> Data:
        whole = np.nan_to_num(MODES[mode](data.astype(np.float64)))
        inside = np.clip(whole, info.min, info.max).astype(wide)
        saturated: Data = np.where(whole >= info.max, wide.type(info.max), inside)
        return saturated.astype(dtype)

    return convert


def definition(source: DataType, target: DataType, mode: str, saturates: bool = False) -> Convert:
    """One instruction. If it `saturates`, an integer result is clamped to its dtype.

    If not, a float saturates at 32 or 64 bits, and a narrower integer keeps the low bits. Either way NaN becomes 0.
    """
    return _to_float(source, target, mode) if target.is_float() else _to_integer(source, target, mode, saturates)


def _within(data: Data, limit: int) -> bool:
    """Whether every element is a number of less than this magnitude."""
    return bool(data.size and -limit < np.minimum.reduce(data, None) and np.maximum.reduce(data, None) < limit)


def _by_table(source: DataType, defined: Convert) -> Convert:
    """For a source of one or two bytes, whose every value is converted once. NumPy is slow with FP16 and FP8."""
    bits = np.dtype(f"u{NUMPY[source].itemsize}")

    @cache
    def table() -> Data:
        with np.errstate(all="ignore"):
            return defined(np.arange(1 << 8 * bits.itemsize, dtype=bits).view(NUMPY[source]))

    return lambda data: table().take(data.view(bits), mode="wrap")


def _small_values(limit: int, quick: Convert, defined: Convert) -> Convert:
    return lambda data: quick(data) if _within(data, limit) else defined(data)


def _ties_away(dtype: np.dtype[Any], defined: Convert) -> Convert:
    """From FP32 to a narrower float."""

    def to_bfloat16(data: Data) -> Data:
        if not data.size or math.isnan(data.item(data.argmax())):  # The addition could spoil a NaN.
            return defined(data)
        rounded: Data = ((data.view(_UINT32) + _HALF_OF_BF16) >> _SIXTEEN).astype(_UINT16).view(dtype)
        return rounded

    def to_other(data: Data) -> Data:
        """Setting the last bit moves a tie away from zero, and takes no other finite value across one."""
        if not np.isfinite(data).all():
            return defined(data)
        rounded: Data = (data.view(np.uint32) | _ONE).view(np.float32).astype(dtype)
        return rounded

    return to_bfloat16 if dtype == NUMPY[DataType.BF16] else to_other


@cache
def conversion(source: DataType, target: DataType, mode: str, saturates: bool = False) -> Convert:
    """What `definition` gives, by a quicker way, which leaves the values that it cannot take to `definition`."""
    defined, dtype = definition(source, target, mode, saturates), NUMPY[target]
    if (source, target) == (DataType.BF16, DataType.FP32):
        return methodcaller("astype", dtype)
    if source.get_bit() <= 16:
        return _by_table(source, defined)
    if source is DataType.FP32 and target.is_float():
        if MODES[mode] is np.rint:
            return lambda data: data.astype(dtype)
        return _ties_away(dtype, defined) if mode == "round" and target.get_bit() < 32 else defined
    if source.is_float() and target.is_int():
        whole = (lambda data: data) if mode == "trunc" else MODES[mode]
        fit = conversion(DataType.INT32, target, mode, saturates) if target is not DataType.INT32 else np.asarray
        return _small_values(1 << 31, lambda data: fit(whole(data).astype(np.int32)), defined)
    if source.is_int() and target is DataType.FP32:
        return _small_values(1 << 24, lambda data: data.astype(dtype), defined)
    if source.is_int() and target is DataType.FP16:
        from_int16 = conversion(DataType.INT16, target, mode)
        return _small_values(1 << 15, lambda data: from_int16(data.astype(np.int16)), defined)
    return defined


def _check_cast(call: WrittenCall, input: Any, target_type: DataType, **given: Any) -> None:
    if isinstance(input, Number):
        if given.get("saturation_mode") is not None:
            call.fail("syntax.argument", "a scalar takes no `saturation_mode`: it converts as in C")
        if call.name != "pl.cast":
            call.fail("syntax.operand-kind", "needs a tile or a tensor; convert a scalar with pl.cast")
        both = input.dtype or target_type, target_type
        if call.in_kernel and DataType.INDEX in both and any(each.is_float() for each in both):
            cure = f"pl.cast(pl.cast(value, pl.INT32), pl.{target_type.name})"
            call.fail(
                "dtype.index-to-float", f"a kernel cannot convert between INDEX and a float in one step; write {cure}"
            )
        return
    if call.known.of(input).dtype is target_type:
        why = f"arithmetic with a float made this {input.type.dtype} tensor {target_type} to the compiler already"
        call.fail(
            "dtype.same-cast", f"{why}, and it refuses a cast to the same dtype", cure="Cast before that arithmetic"
        )
    call.gives(dtype=target_type)


@op(
    "*.cast",
    keywords={"tile": "input"},
    in_place=True,
    traits=Trait.CONVERTS,
    checks=[*ELEMENTWISE, _check_cast, lacks("pl", "tmp")],
)
def cast(
    site: Site,
    input: Tile | Scalar,
    target_type: DataType,
    mode: RoundingMode = "round",
    *,
    tmp: Scratch | None = None,
    saturation_mode: str | int | None = None,
) -> Any:
    """Converts to another dtype. By default ties round away from zero, and an integer result saturates."""
    name = site.choice("mode", mode, MODES)
    saturates = saturation_mode is None or site.choice("saturation_mode", saturation_mode, ("off", "on")) == "on"
    site.scratch(tmp, optional=True)
    if isinstance(input.type, ScalarType):
        if name != "round":
            site.fail("syntax.argument", "a scalar takes no `mode`: it converts as in C")
        return unfolded(site.call("ir.convert", input, target_type))
    source = input.type.dtype
    if source.is_pair() or target_type.is_pair():
        return _cast_of_pairs(site, input, target_type, mode, saturation_mode)
    if target_type in (source, input.type.nominal):
        why = "" if input.type.nominal is None else f": a product is {source}, and is narrowed as it is stored"
        site.fail("dtype.same-cast", f"the compiler refuses a cast of {target_type} to itself{why}")
    path = chain(site.builder.arch, source, target_type)
    if path is None:
        direct = INSTRUCTIONS[site.builder.arch].get(source.name, "nothing").replace(" ", ", ")
        site.fail(
            "dtype.architecture",
            f"{site.builder.arch} cannot convert {source} to {target_type}",
            cure=f"One cast takes it to {direct}",
        )
    steps = [conversion(a, b, mode_taken(site.builder.arch, a, b, name), saturates) for a, b in pairwise(path)]
    name = mode_taken(site.builder.arch, path[-2], path[-1], name)
    is_asked = saturates and saturation_mode is not None and site.version.does("saturating casts")
    clamps = [_clamp_to(target_type)] if is_asked and target_type.is_float() and path[-2].is_float() else []
    steps[-1:-1] = clamps
    plan = elementwise(site, _in_turn(steps), input, dtype=target_type)
    if target_type.is_int() and (saturation_mode is None or not site.version.does("saturating casts")):
        plan.behaviour = "saturating casts"
    narrows = target_type.is_float() and not _is_exact(source, target_type)
    plan.rounds = (target_type, name) if narrows else None
    if target_type.is_float():
        plan.directed = name if narrows and MODES[name] not in (np.rint, _away) else None
        steps = (
            [_as_fp64, snapped, conversion(DataType.FP64, target_type, name)]
            if plan.directed or (narrows and target_type.get_bit() <= 8)
            else []
        )
        plan.wide = elementwise(site, _in_turn([*clamps, *steps, _as_fp64]), input, dtype=target_type).run
    elif source.is_float():
        first_whole = next(index for index, each in enumerate(path) if not each.is_float())
        plan.via = next((each for each in path[:first_whole] if not _is_exact(source, each)), None)
        steps = [snapped, conversion(DataType.FP64, path[first_whole], name, saturates), *steps[first_whole:]]
        plan.wide = elementwise(site, _in_turn(steps), input, dtype=target_type).run
    return plan


def _cast_of_pairs(site: Site, tile: Any, target: DataType, mode: str | int, saturation: str | int | None) -> Any:
    """A pair holds two FP4, the first in its low bits. So the last axis doubles or halves."""
    if {tile.type.dtype, target} <= {DataType.FP4, DataType.FP4E2M1X2}:
        site.fail("dtype.same-cast", f"the compiler refuses a cast of {tile.type.dtype} to {target}")
    if site.choice("mode", mode, MODES) == "odd":
        site.fail("syntax.argument", "pairs of FP4 have no mode 'odd'")
    if DataType.FP4E1M2X2 in (tile.type.dtype, target):  # The card converts it only to and from BF16.
        site.need_a5()
        if tile.type.dtype is target:
            site.fail("dtype.same-cast", f"the compiler refuses a cast of {target} to itself")
        if target is DataType.FP4E1M2X2:
            if tile.type.dtype not in (DataType.BF16, DataType.FP4E2M1X2):
                site.fail("dtype.operand", f"makes {target} only of BF16 or FP4E2M1X2", cure="Cast to BF16 first")
            values = tile if tile.type.dtype is DataType.BF16 else site.call("*.cast", tile, DataType.BF16)
            return site.call("ir.paired", site.call("ir.to_e1m2", values, site.choice("mode", mode, MODES)), target)
        values = site.call("ir.from_e1m2", site.call("ir.unpaired", tile))
        if target is DataType.BF16:
            return values
        return site.call("*.cast", values, target, mode, saturation_mode=saturation)
    if target is DataType.FP4E2M1X2:
        return site.call("ir.paired", site.call("*.cast", tile, DataType.FP4, mode))
    return site.call("*.cast", site.call("ir.unpaired", tile), target, mode, saturation_mode=saturation)


@op("ir.unpaired", unit=Unit.MEMORY)
def unpaired(site: Site, tile: Tile) -> Plan:
    shape = (*tile.type.shape[:-1], 2 * tile.type.shape[-1])

    def plain(pairs: Data) -> Data:
        return np.stack([pairs & 15, pairs >> 4], -1).reshape(shape).view(NUMPY[DataType.FP4])

    def tracked(pairs: Partial) -> TileValue:
        return settle(plain(pairs.data), (*pairs.valid[:-1], 2 * pairs.valid[-1]), pairs.undef.repeat(2, -1))

    return Plan(replace(tile.type, dtype=DataType.FP4, shape=shape), either(plain, tracked), [tile], alias=tile)


@op("ir.paired", unit=Unit.MEMORY)
def paired(site: Site, tile: Tile, dtype: DataType = DataType.FP4E2M1X2) -> Plan:
    *rows, columns = tile.type.shape
    if columns % 2:
        raise Fault("syntax.shape", f"{dtype} holds pairs, so the last axis must be even, not {columns}")

    def plain(values: Data) -> Data:
        codes = values.view(np.uint8)
        pairs: Data = codes[..., ::2] & 15 | codes[..., 1::2] << 4
        return pairs

    def tracked(values: Partial) -> TileValue:
        undef = np.maximum(values.undef[..., ::2], values.undef[..., 1::2])
        return settle(plain(values.data), (*values.valid[:-1], -(-values.valid[-1] // 2)), undef)

    result = replace(tile.type, dtype=dtype, shape=(*rows, columns // 2))
    return Plan(result, either(plain, tracked), [tile], alias=tile, uses_bits=True)


# E1M2 is a sign bit and a count of quarters, up to 7. Between these ops and the pairs, its codes travel as FP4.


@op("ir.from_e1m2", traits=Trait.CONVERTS)
def from_e1m2(site: Site, codes: Tile) -> Plan:
    values = (np.outer([1.0, -1.0], np.arange(8)).reshape(-1) / 4).astype(NUMPY[DataType.BF16])
    plan = elementwise(site, lambda data: values[data.view(np.uint8) & 15], codes, dtype=DataType.BF16)
    return replace(plan, uses_bits=True)


@op("ir.to_e1m2", traits=Trait.CONVERTS | Trait.DECIDES)
def to_e1m2(site: Site, values: Tile, mode: str) -> Plan:
    def encode(data: Data) -> Data:
        x = data.astype(np.float32)
        quarters = np.minimum(np.abs(np.nan_to_num(MODES[mode](x * 4))), 7).astype(np.uint8)
        codes: Data = quarters | np.signbit(x).astype(np.uint8) << 3
        return codes.view(NUMPY[DataType.FP4])

    return replace(elementwise(site, encode, values, dtype=DataType.FP4), uses_bits=True)


def _in_turn(steps: list[Convert]) -> Convert:
    return steps[0] if len(steps) == 1 else lambda data: reduce(lambda value, step: step(value), steps, data)


def _clamp_to(dtype: DataType) -> Convert:
    largest = float(_finfo(NUMPY[dtype]).max)
    return lambda data: np.clip(data.astype(np.float64), -largest, largest).astype(data.dtype)


def _as_fp64(data: Data) -> Data:
    return data.astype(np.float64, copy=False)


def snapped(data: Data) -> Data:
    """FP64 rounded to 40 bits. Two ways to compute what is exactly a tie then give the same side of it."""
    return ((data.view(np.int64) + (1 << 12)) & -(1 << 13)).view(np.float64)
