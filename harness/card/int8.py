"""Large products of INT8, on a processor that has instructions for them. NumPy has to go through floats.

This is the only arithmetic that the simulator takes from torch. A sum of integers has one right value, so the bits are
NumPy's too. But with older instructions torch's library saturates a partial sum. So each shape is first tried on
extreme values whose product is known, and is left to NumPy if that fails.

torch is imported when a function is called, as importing a kernel must not import it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import product
from types import SimpleNamespace

import numpy as np

from harness.card.batch import Strided
from harness.card.threads import Threads, one_torch_thread
from harness.card.values import Data
from harness.core.torch_private import has_int8_instructions, int8_product

_WORTH_A_CALL = 1 << 16  # Elements of the right operand.
_PART = 1 << 25  # Multiplications that a thread takes at a time.
_EXTREMES = np.array([127, -128, -127], np.int8)


def is_quicker(rows: int, right: Data) -> bool:
    """Whether `Products` serves a left operand of so many rows, and a right one like this."""
    return right.size >= _WORTH_A_CALL and has_int8_instructions() and _is_exact(rows, *right.shape, _is_turned(right))


class Products:
    """Products of a batch that have the same right operands. Their left ones are multiplied as one taller matrix."""

    def __init__(self, right: Strided) -> None:
        self._right = right._replace(memory=_writable(right.memory))
        self._products: list[tuple[Callable[[int], Data], Data]] = []

    def add(self, left: Callable[[int], Data], rows: int) -> Data:
        """`left` gives each iteration's operand. The stack that is returned has the results after `compute`."""
        self._products.append((left, np.empty((len(self._right.starts), rows, self._right.first.shape[1]), np.int32)))
        return self._products[-1][1]

    def compute(self, threads: Threads) -> None:
        right, rows = self._right, sum(result.shape[1] for _, result in self._products)
        groups = [self._products] if is_quicker(rows, right.first) else [[each] for each in self._products]
        items, each = range(len(right.starts)), max(1, _PART // (right.first.size * rows))

        def compute(number: int) -> None:
            with one_torch_thread():
                for item, group in product(items[number * each : (number + 1) * each], groups):
                    sums = _multiply(np.concatenate([left(item) for left, _ in group]), right.one(item))
                    for _, result in group:
                        result[item], sums = sums[: result.shape[1]], sums[result.shape[1] :]

        threads.map(compute, len(items[::each]))


def _is_turned(right: Data) -> bool:
    return right.strides[0] < right.strides[1]


def _multiply(a: Data, b: Data) -> Data:
    """The library repacks its right operand. If `b` lies column by column, it can be the left one instead."""
    a = np.ascontiguousarray(a)
    return int8_product(b.T, a.T).T if _is_turned(b) else int8_product(a, b)


def _writable(data: Data) -> Data:
    """The same memory. torch warns of an array that is read-only, although it only reads it."""
    interface = data.__array_interface__
    return np.asarray(
        SimpleNamespace(base=data, __array_interface__=interface | {"data": (interface["data"][0], False)})
    )


@lru_cache(maxsize=256)
def _is_exact(rows: int, depth: int, columns: int, is_turned: bool) -> bool:
    """The right operand is a window of a larger array. Some sums are odd, so that FP32 could not hold a large one."""
    left, right = np.resize(_EXTREMES, rows), np.resize(_EXTREMES, columns)
    a, b = np.empty((rows, depth), np.int8), np.empty((depth + 1, columns + 1), np.int8, "F" if is_turned else "C")
    a[:], b[:, 1:] = left[:, None], right
    a[:, -1] = 0
    expected = np.outer(left.astype(np.int64) * (depth - 1), right).astype(np.int32)
    with one_torch_thread():
        return np.array_equal(_multiply(a, b[1:, 1:]), expected)
