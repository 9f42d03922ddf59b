"""Scalars: arithmetic, and the numbers that tell a kernel which block and core it is.

Arithmetic is that of C: integers wrap at their width, and division truncates towards zero. But where the compiler
folds `//` and `%` of constants, it floors them, as Python does.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.card.batch import Varying, on_integers
from harness.card.values import NUMPY, Poison, Shortcut, batched
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.arch import ARCHITECTURES
from harness.ir.nodes import Const
from harness.ir.op import Gives, Trait, Unit
from harness.ir.types import BOOL, INDEX, TASK_ID, ScalarType
from harness.ops.builder import Site
from harness.ops.compiler_rules import promoted, scalars_in_order
from harness.ops.operands import Scalar
from harness.ops.plan import Plan
from harness.ops.registry import Family

op = Family("Scalars")

Compute = Callable[..., Any]


def converter(dtype: DataType) -> Compute:
    """The C conversion of a Python number to `dtype`."""
    if dtype is DataType.BOOL:
        return bool
    if dtype.is_float():
        element = NUMPY[dtype].type
        return lambda value: float(element(value))
    span = 1 << dtype.get_bit()
    low = -(span >> 1) if dtype.is_signed_int() else 0
    high = low + span

    def to_integer(value: Any) -> int:
        if type(value) is int:
            return value if low <= value < high else (value - low) % span + low
        if not (math.isfinite(value) and low - 1 < value < high):
            raise Fault("dtype.overflow", f"{value} does not fit in {dtype}, so its conversion is undefined")
        return int(value)

    return to_integer


def scalar_plan(
    dtype: DataType,
    compute: Compute,
    *operands: Scalar,
    exact: Compute | None = None,
    source: str = Shortcut.source,
    on_arrays: Compute | None = None,
) -> Plan | Const:
    """`compute` on one or two scalars, folded now if they are constants.

    `exact` is the same with no rounding, and `on_arrays` the same for index arrays where no result wraps round.
    """
    exact = exact if dtype.is_float() else None
    constants = [operand for operand in operands if isinstance(operand, Const)]
    if len(constants) == len(operands):
        try:
            with np.errstate(all="ignore"):
                unrounded = float(exact(*(each.exact for each in constants))) if exact else None
                value = compute(*(each.value for each in constants))
        except OverflowError:
            raise Fault("dtype.overflow", f"a constant here is too large for {dtype}") from None
        return Const(ScalarType(dtype), value, unrounded, all(each.folds for each in constants))
    wide = _spreading_poison(exact, len(operands)) if exact else None
    run = replace(_spreading_poison(compute, len(operands)), source=source)
    if on_arrays and all(each.type.dtype.is_signed_int() for each in operands) and not dtype.is_unsigned_int():
        run = batched(run, on_integers(on_arrays, 1 << (dtype.get_bit() - 1) if dtype.is_int() else None))
    return Plan(ScalarType(dtype), run, operands, wide=wide)


def _spreading_poison(compute: Compute, operands: int) -> Shortcut:
    def unary(a: Any) -> Any:
        return a if type(a) is Poison else compute(a)

    def binary(a: Any, b: Any) -> Any:
        return a if type(a) is Poison else b if type(b) is Poison else compute(a, b)

    return Shortcut(unary if operands == 1 else binary, compute)


def _quotient(a: Any, b: Any) -> Any:
    if b == 0:
        raise Fault("crash.division-by-zero", f"{a} is divided by zero")
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _floored_quotient(a: Any, b: Any) -> Any:
    return a // b if b else _quotient(a, b)


def _divide(a: Any, b: Any) -> float:
    return float(np.float64(a) / b)


def _shift(apply: Compute) -> Compute:
    def shift(a: int, count: int) -> Any:
        if not 0 <= count < 64:
            raise Fault("dtype.shift", f"a shift by {count} bits is undefined")
        return apply(a, count)

    return shift


def _promote(lhs: Scalar, rhs: Scalar) -> DataType:
    dtype = promoted(lhs.type.dtype, rhs.type.dtype)
    return DataType.INT32 if dtype is DataType.BOOL else dtype


def _in_python(symbol: str | None, small: int) -> str:
    """Addresses are most of a kernel's statements. Python's own operator serves while nothing is negative or large."""
    small = min(small, (1 << 30) - 1)  # Python is quickest to compare integers up to this.
    if symbol in ("+", "-", "*"):
        return f"result if 0 <= (result := {{0}} {symbol} {{1}}) < {small} else {{call}}"
    if symbol in ("//", "%"):
        return f"{{0}} {symbol} {{1}} if 0 <= {{0}} < {small} and {{1}} > 0 else {{call}}"
    if symbol in ("min", "max"):
        chosen = "{1} if {1} < {0} else {0}" if symbol == "min" else "{1} if {1} > {0} else {0}"
        return f"result if 0 <= (result := {chosen}) < {small} else {{call}}"
    return Shortcut.source


def _of_naturals(divide: Compute) -> Compute:
    """C and NumPy agree on a quotient of numbers that are not negative. Others give a result that is too large."""
    return lambda a, b: np.where((a >= 0) & (b > 0), divide(a, b), 1 << 62)


_ON_ARRAYS: dict[str, Compute] = {"+": np.add, "-": np.subtract, "*": np.multiply, "min": np.minimum, "max": np.maximum}
_ON_ARRAYS |= {"//": _of_naturals(np.floor_divide), "%": _of_naturals(np.remainder)}


def _arithmetic(
    spellings: str, on_ints: Compute, on_floats: Compute | None, folded: str | None = None, **declared: Any
) -> None:
    """`folded` is the op that this one becomes when the compiler knows both operands, if that is another."""

    @op(spellings, unit=Unit.SCALAR, folded=folded or spellings.split()[0], **declared)
    def rule(site: Site, lhs: Scalar, rhs: Scalar) -> Plan | Const:
        if folded and all(isinstance(each, Const) and each.folds for each in (lhs, rhs)):
            constant: Const = site.call(folded, lhs, rhs)
            return constant
        dtype = _promote(lhs, rhs)
        compute = on_floats if dtype.is_float() else on_ints
        if compute is None or DataType.TASK_ID in (lhs.type.dtype, rhs.type.dtype):
            raise Fault("dtype.operand", f"this operator takes integers, not {lhs.type} and {rhs.type}")
        fit = converter(dtype)
        small = 0 if dtype.is_float() else 1 << (dtype.get_bit() - 1)

        def run(a: Any, b: Any) -> Any:
            result = compute(a, b)
            return result if 0 <= result < small else fit(result)

        symbol = declared.get("symbol", site.op.name)
        source = _in_python(symbol, small) if dtype.is_int() else Shortcut.source
        return scalar_plan(dtype, run, lhs, rhs, exact=compute, source=source, on_arrays=_ON_ARRAYS.get(symbol))


_arithmetic("ir.plus", operator.add, operator.add, symbol="+", near="minus", neutral=0)
_arithmetic("ir.minus", operator.sub, operator.sub, symbol="-", near="plus", neutral=0, traits=Trait.ORDERED)
_arithmetic("ir.times", operator.mul, operator.mul, symbol="*", near="plus")
_arithmetic("ir.over", _quotient, _divide, symbol="/", near="times", neutral=1, traits=Trait.ORDERED)
_QUOTIENT: dict[str, Any] = {"symbol": "//", "near": "remainder", "traits": Trait.ORDERED}
_REMAINDER: dict[str, Any] = {"symbol": "%", "near": "quotient", "traits": Trait.ORDERED}
_arithmetic("ir.floored_quotient", _floored_quotient, None, **_QUOTIENT)
_arithmetic("ir.floored_remainder", lambda a, b: a - b * _floored_quotient(a, b), None, **_REMAINDER)
_arithmetic("ir.quotient", _quotient, None, "ir.floored_quotient", **_QUOTIENT)
_arithmetic("ir.remainder", lambda a, b: a - b * _quotient(a, b), None, "ir.floored_remainder", **_REMAINDER)
_arithmetic(
    "ir.power",
    lambda a, b: pow(a, b, 1 << 64) if b >= 0 else 0,
    lambda a, b: float(np.float64(a) ** b),
    symbol="**",
    near="times",
    traits=Trait.ORDERED,
)
_arithmetic("ir.bit_and", operator.and_, None, symbol="&", near="bit_or")
_arithmetic("ir.bit_or", operator.or_, None, symbol="|", near="bit_and")
_arithmetic("ir.bit_xor", operator.xor, None, symbol="^", near="bit_or")
_arithmetic(
    "ir.shift_left", _shift(operator.lshift), None, symbol="<<", near="shift_right", neutral=0, traits=Trait.ORDERED
)
_arithmetic(
    "ir.shift_right", _shift(operator.rshift), None, symbol=">>", near="shift_left", neutral=0, traits=Trait.ORDERED
)
_arithmetic("pl.min tile.min", min, min, near="max", checks=[scalars_in_order], says="The smaller of two scalars.")
_arithmetic("pl.max tile.max", max, max, near="min", checks=[scalars_in_order], says="The larger of two scalars.")


def _predicate(name: str, compute: Compute, symbol: str, near: str) -> None:
    @op(f"ir.{name}", unit=Unit.SCALAR, symbol=symbol, near=near)
    def rule(site: Site, lhs: Scalar, rhs: Scalar) -> Plan | Const:
        # A literal such as 0.1 meets an FP32 value as FP32.
        lhs, rhs = (
            site.call("ir.convert", each, each.type.dtype)
            if isinstance(each, Const) and each.type.dtype.is_float()
            else each
            for each in (lhs, rhs)
        )
        source = f"{{0}} {symbol} {{1}}"
        if symbol.isalpha():
            return scalar_plan(BOOL.dtype, compute, lhs, rhs, source=f"bool({source})")
        return scalar_plan(BOOL.dtype, compute, lhs, rhs, source=source, on_arrays=compute)


_predicate("eq", operator.eq, "==", "ne")
_predicate("ne", operator.ne, "!=", "eq")
_predicate("lt", operator.lt, "<", "le")
_predicate("le", operator.le, "<=", "lt")
_predicate("gt", operator.gt, ">", "ge")
_predicate("ge", operator.ge, ">=", "gt")
_predicate("both", lambda a, b: bool(a and b), "and", "either")
_predicate("either", lambda a, b: bool(a or b), "or", "both")


@op("ir.negate", unit=Unit.SCALAR, traits=Trait.OMISSIBLE, symbol="-", folded="ir.negate")
def negate(site: Site, value: Scalar) -> Plan | Const:
    fit = converter(value.type.dtype)
    return scalar_plan(value.type.dtype, lambda a: fit(-a), value, exact=operator.neg)


def unfolded(value: Any) -> Any:
    """Marks a constant that the real compiler leaves to run time. Anything else is given back as it is."""
    return replace(value, folds=False) if isinstance(value, Const) else value


@op("ir.convert", unit=Unit.SCALAR)
def convert(site: Site, value: Scalar, dtype: DataType) -> Plan | Const:
    return scalar_plan(dtype, converter(dtype), value, exact=float, on_arrays=np.asarray if dtype.is_int() else None)


@op("ir.annotated", unit=Unit.SCALAR)
def annotated(site: Site, value: Scalar, dtype: DataType) -> Plan | Const:
    """An INDEX that is assigned to a variable with another integer dtype."""
    plan = convert(site, value, dtype)
    return replace(plan, behaviour="annotations cast") if isinstance(plan, Plan) else plan


@op("pl.const", unit=Unit.SCALAR)
def const(site: Site, value: float, dtype: DataType) -> Const:
    """A scalar constant of a given dtype."""
    return Const(ScalarType(dtype), converter(dtype)(value), float(value) if dtype.is_float() else None)


@op("ir.element", unit=Unit.SCALAR)
def element(site: Site, value: Scalar, dtype: DataType) -> Plan | Const:
    """A scalar as an element of a tile of `dtype`."""
    if isinstance(value, Const) and dtype.is_int() and value.value % 1:
        raise Fault("dtype.mixed", f"{value.value} is not a value of {dtype}; nothing is promoted, so use pl.cast")
    make, fit = NUMPY[dtype].type, converter(dtype)
    plan = scalar_plan(dtype, make if dtype.is_float() else lambda a: make(fit(a)), value, exact=np.float64)

    def for_batch(_: object, values: Varying) -> Any:
        """Both ways keep the low bits of an integer."""
        return Varying(values.array.astype(make)) if values.array is not None and values.is_index else NotImplemented

    return replace(plan, run=batched(plan.run, for_batch)) if isinstance(plan, Plan) and dtype.is_int() else plan


@op("ir.slot", unit=Unit.SCALAR)
def slot(site: Site, value: Scalar, dtype: DataType) -> Plan | Scalar:
    """A task's argument: it travels in a 64-bit slot, whose low bytes the kernel reads as `dtype`."""
    given = value.type.dtype
    if given is dtype and not isinstance(value, Const):
        return value
    if isinstance(value, Const) and (dtype.is_float() or not given.is_float()):
        return scalar_plan(dtype, converter(dtype), value, exact=float)
    if dtype is DataType.BOOL and not given.is_float():
        return scalar_plan(dtype, lambda a: bool(a & 0xFF), value, source="{0} & 0xFF != 0")
    if given.is_float() == dtype.is_float():
        return scalar_plan(dtype, converter(dtype), value, exact=float)
    sent, received = NUMPY[given] if given.is_float() else np.int64, NUMPY[dtype]
    return scalar_plan(
        dtype, lambda a: np.frombuffer(np.array(a, sent).tobytes().ljust(8, b"\0"), received)[0].item(), value
    )


@op("*.get_block_idx", unit=Unit.SCALAR, gives=Gives.BLOCK)
def get_block_idx(site: Site) -> Plan:
    """Which block of its launch is running."""
    site.need_kernel()
    return Plan(INDEX, lambda machine: machine.agent.block, [], machine=True)


@op("*.get_block_num", unit=Unit.SCALAR)
def get_block_num(site: Site) -> Plan:
    """How many blocks the launch has."""
    site.need_kernel()
    return Plan(INDEX, lambda machine: machine.blocks, [], machine=True)


@op("*.get_subblock_idx", unit=Unit.SCALAR, gives=Gives.LANE)
def get_subblock_idx(site: Site) -> Plan:
    """Which of the two vector lanes is running."""
    site.need_kernel()
    return Plan(INDEX, lambda machine: machine.lane, [], machine=True)


@op("system.available_cluster_count", unit=Unit.SCALAR)
def available_cluster_count(site: Site) -> Const:
    """How many cube cores the card has."""
    return Const(INDEX, ARCHITECTURES[site.builder.arch].clusters)


@op("system.available_aiv_count", unit=Unit.SCALAR)
def available_aiv_count(site: Site) -> Const:
    """How many vector cores the card has."""
    return Const(INDEX, 2 * ARCHITECTURES[site.builder.arch].clusters)


@op("system.task_invalid", unit=Unit.SCALAR)
def task_invalid(site: Site) -> Const:
    """The id of no task, which `deps` ignores."""
    return Const(TASK_ID, None)
