"""Quicker ways to the results that `cast.py` defines. Each leaves to the definition the values that it cannot take."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from harness.card.values import NUMPY, Data
from harness.core.dtypes import DataType

Convert = Callable[[Data], Data]

_UINT16, _UINT32 = NUMPY[DataType.UINT16], NUMPY[DataType.UINT32]
_HALF_OF_BF16, _SIXTEEN, _ONE = (np.array(number, np.uint32) for number in (0x8000, 16, 1))


def _within(data: Data, limit: int) -> bool:
    """Whether every element is a number of less than this magnitude."""
    return bool(data.size and -limit < np.minimum.reduce(data, None) and np.maximum.reduce(data, None) < limit)


def by_table(source: DataType, defined: Convert) -> Convert:
    """For a source of one or two bytes, whose every value is converted once. NumPy is slow with FP16 and FP8."""
    bits = np.dtype(f"u{NUMPY[source].itemsize}")

    @cache
    def table() -> Data:
        with np.errstate(all="ignore"):
            return defined(np.arange(1 << 8 * bits.itemsize, dtype=bits).view(NUMPY[source]))

    return lambda data: table().take(data.view(bits), mode="wrap")


def small_values(limit: int, quick: Convert, defined: Convert) -> Convert:
    return lambda data: quick(data) if _within(data, limit) else defined(data)


def ties_away(dtype: np.dtype[Any], defined: Convert) -> Convert:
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
