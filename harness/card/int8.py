"""Large products of INT8, on a processor that has instructions for them. NumPy has to go through floats.

This is the only arithmetic that the simulator takes from torch. A sum of integers has one right value, so the bits are
NumPy's too. But with older instructions torch's library saturates a partial sum. So each shape is first tried on
extreme values whose product is known, and is left to NumPy if that fails.

torch is imported when a function is called, as importing a kernel must not import it.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from types import SimpleNamespace

import numpy as np

from harness.card.threads import one_torch_thread
from harness.card.values import Data
from harness.core.torch_private import has_int8_instructions, int8_product

_WORTH_A_CALL = 1 << 16  # Elements of the right operand.
_EXTREMES = np.array([127, -128, -127], np.int8)


def is_quicker(rows: int, depth: int, columns: int, by_columns: bool) -> bool:
    """Whether `multiply` serves this shape. `by_columns` says that the right operand's columns are contiguous."""
    return depth * columns >= _WORTH_A_CALL and has_int8_instructions() and _is_exact(rows, depth, columns, by_columns)


def multiply(pairs: Iterable[tuple[Data, Data]], results: Data) -> None:
    """Each left operand is contiguous, and no operand is read-only: see `writable`."""
    with one_torch_thread():
        for result, (a, b) in zip(results, pairs, strict=True):
            is_turned = b.strides[0] < b.strides[1]  # The library repacks its right operand, so that is to be small.
            result[:] = int8_product(b.T, a.T).T if is_turned else int8_product(a, b)


def writable(data: Data) -> Data:
    """The same memory. torch warns of an array that is read-only, although it only reads it."""
    interface = data.__array_interface__
    return np.asarray(
        SimpleNamespace(base=data, __array_interface__=interface | {"data": (interface["data"][0], False)})
    )


@lru_cache(maxsize=256)
def _is_exact(rows: int, depth: int, columns: int, by_columns: bool) -> bool:
    """The right operand is a window of a larger array. Some sums are odd, so that FP32 could not hold a large one."""
    left, right = np.resize(_EXTREMES, rows), np.resize(_EXTREMES, columns)
    a, b = np.empty((rows, depth), np.int8), np.empty((depth + 1, columns + 1), np.int8, "F" if by_columns else "C")
    a[:], b[:, 1:] = left[:, None], right
    a[:, -1] = 0
    expected = np.outer(left.astype(np.int64) * (depth - 1), right).astype(np.int32)
    multiply([(a, b[1:, 1:])], results := np.empty((1, rows, columns), np.int32))
    return np.array_equal(results[0], expected)
