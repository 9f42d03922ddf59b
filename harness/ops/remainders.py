"""`rem` and `fmod`, step by step as the instruction set computes them (TRem, TRemS, TFmod and TFmodS).

Neither is exact. Both go through a quotient in FP32, which is wrong once it needs more than 24 bits, and the product
that they subtract is rounded too. So `fmod(1.0, 0.1)` is 0 here, where torch gives almost 0.1.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from harness.card.values import Data
from harness.core.dtypes import DataType
from harness.ir.op import Trait
from harness.ir.types import ScalarType
from harness.ops import scratch
from harness.ops.builder import Site
from harness.ops.compiler_rules import ELEMENTWISE, only, promotes, takes_tile_and_scalar, takes_two_tiles
from harness.ops.elementwise import elementwise
from harness.ops.limits import UNSIGNED, Limits, takes_no_column
from harness.ops.operands import Scalar, Scratch, Tile
from harness.ops.plan import Plan
from harness.ops.registry import Family, dtypes

op = Family("Remainders")

_FMODS = dtypes("FP32", a5="FP16 INT16 UINT16 INT32 UINT32")
_REMS = dtypes("FP32 INT32", a5="FP16 INT16 UINT16 UINT32 INT64 UINT64")
_INT32 = np.iinfo(np.int32)


@op(
    "*.fmod",
    _FMODS,
    near="div",
    traits=Trait.ORDERED | Trait.DECIDES,
    checks=[only("tile", takes_two_tiles), promotes, *ELEMENTWISE],
)
def fmod(site: Site, lhs: Tile, rhs: Tile | Scalar, high_precision: bool = False) -> Plan:
    """The remainder of `lhs / rhs`, with the sign of `lhs`."""
    is_exact = _is_precise(site, high_precision) or not lhs.type.dtype.is_float()
    return elementwise(site, np.fmod if is_exact else _float_fmod, lhs, rhs)


@op("*.fmods", _FMODS, near="divs", traits=Trait.DECIDES, checks=[promotes], limits=Limits(a5=UNSIGNED))
def fmods(site: Site, lhs: Tile, rhs: Scalar) -> Plan:
    """`fmod` with a scalar."""
    return fmod(site, lhs, rhs)


@op("pl.rem tile.rem", _REMS, in_place=True, near="div", traits=Trait.ORDERED | Trait.DECIDES, checks=[takes_two_tiles])
def rem(site: Site, lhs: Tile, rhs: Tile | Scalar, tmp: Scratch | None = None, high_precision: bool = False) -> Plan:
    """The remainder of `lhs / rhs`, with the sign of `rhs` (of `lhs` for INT64)."""
    site.scratch(tmp)
    dtype, by_scalar, on_a5 = lhs.type.dtype, isinstance(rhs.type, ScalarType), site.builder.arch == "a5"
    if dtype.is_float() and not _is_precise(site, high_precision):
        plan = elementwise(site, partial(_float_rem, mends_sign=not (on_a5 and by_scalar)), lhs, rhs)
    elif on_a5:
        plan = elementwise(site, np.fmod if dtype is DataType.INT64 else np.remainder, lhs, rhs)
    else:
        plan = elementwise(site, partial(_through_fp32, by_scalar=by_scalar), lhs, rhs)
        plan.spoils = None if by_scalar else rhs  # It converts the divisors to FP32 in place, and leaves them so.
    width = lhs.type.shape[-1]  # A whole row of values, and after it a bit for each.
    return scratch.need_bytes(
        site, plan, tmp, lambda _, valid: 4 * (valid if by_scalar else width + 2 * -(-width // 64))
    )


@op(
    "pl.rems tile.rems",
    _REMS,
    in_place=True,
    near="divs",
    traits=Trait.DECIDES,
    checks=[takes_tile_and_scalar],
    limits=Limits(a5=UNSIGNED, shape_rule=takes_no_column),
)
def rems(site: Site, lhs: Tile, rhs: Tile | Scalar, tmp: Scratch | None = None) -> Plan:
    """`rem` with a scalar."""
    return rem(site, lhs, rhs, tmp)


def _is_precise(site: Site, high_precision: bool) -> bool:
    """a2a3 has only the one algorithm."""
    return high_precision and site.builder.arch == "a5"


def _float_fmod(a: Data, b: Data) -> Data:
    """FP64 comes only from a wide run, which asks what the op means and not how it rounds."""
    return np.fmod(a, b) if a.dtype == np.float64 else _less_multiples(a, b, np.trunc)


def _float_rem(a: Data, b: Data, mends_sign: bool) -> Data:
    if a.dtype == np.float64:
        return np.remainder(a, b)
    left = _less_multiples(a, b, np.floor)
    return _with_sign_of(b, left) if mends_sign else left


def _less_multiples(a: Data, b: Data, to_whole: Callable[[Data], Data]) -> Data:
    if a.dtype != np.float16:
        left: Data = a - to_whole(a / b) * b
        return left
    wide = _less_multiples(a.astype(np.float32), b.astype(np.float32), to_whole)
    nearest = wide.astype(np.float16)  # The card narrows towards zero.
    return np.where(np.abs(nearest) > np.abs(wide), np.nextafter(nearest, np.float16(0)), nearest)


def _with_sign_of(divisor: Data, left: Data) -> Data:
    return np.where(left * divisor < 0, left + divisor, left)


def _through_fp32(a: Data, b: Data, by_scalar: bool) -> Data:
    """a2a3 has no integer division. Its tiles go to FP32 and back, and lose their bits past the 24th on the way."""
    dividend, divisor = a.astype(np.float32), b.astype(np.float32)
    multiple = _to_int32(np.floor(dividend / divisor)) * (b if by_scalar else _to_int32(divisor))
    left = (_to_int32(dividend) - multiple).astype(np.float32)
    return _to_int32(_with_sign_of(divisor, left))


def _to_int32(whole: Data) -> Data:
    inside: Data = np.clip(np.nan_to_num(whole.astype(np.float64)), _INT32.min, _INT32.max)
    return inside.astype(np.int32)
