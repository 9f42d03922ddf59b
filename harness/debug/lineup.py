"""Looks a kernel's values up among those of a reference, which is its golden or an earlier version of itself.

Both have run in FP64, so a right value agrees with one of the reference's to eleven digits, whatever its name, shape or
tiling. Agreement counts as evidence only if chance does not explain it: any small integer is found somewhere.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from harness.card.values import Data
from harness.core.source import Place
from harness.debug.rerun import CutShort

MAX_VALUES = 32_000_000  # Of the whole reference.
MAX_TENSOR = 4_000_000  # A larger tensor, such as a dequantised weight, is left out.

_EXACT = 1e-11
_CLOSE = 1e-5  # After a constant that was written with the digits of FP32, or beside a value that is not wide.
_CHANCE = math.log(1e-6)
_MASKED = 1e20  # A value this large stands for infinity, and each side may have its own.
_USUAL_CONSTANTS = (1.0, math.log(2))


class Match(IntEnum):
    MISSING = 0
    SCALED = 1  # Neighbours have the ratios that they have in the reference, as in an online softmax.
    PLAUSIBLE = 2  # Found, but so would a wrong value be.
    FOUND = 3


class Computed(NamedTuple):
    """One result of one op of the reference."""

    place: Place
    op: str
    operands: Sequence[Data]  # A constant is an array with no axes.
    result: Data
    step: int = 0  # Tells apart the results of one op.
    inside: str = ""  # The op of torch of which this is a step.

    @property
    def constants(self) -> list[float]:
        return [abs(float(each)) for each in self.operands if not each.ndim and each.dtype.kind == "f"]

    @property
    def site(self) -> object:
        """The same for each time that a loop runs the op."""
        return self.place, self.op, self.step, self.result.ndim, *self.constants


def is_informative(values: Data) -> Data:
    """Zeros, masks and NaNs are left out of every look-up."""
    sizes = np.abs(values)
    informative: Data = (sizes > 0) & (sizes < _MASKED)
    return informative


def neighbour_ratios(data: Data) -> Data:
    """The ratio of each element to the one before it in its row. A column counts as one row."""
    rows = data.reshape(-1, data.shape[-1]) if data.ndim and data.shape[-1] > 1 else data.reshape(1, -1)
    with np.errstate(all="ignore"):
        ratios: Data = rows[:, 1:] / rows[:, :-1]
    return ratios


def is_made_of(constant: float, constants: Iterable[float], extents: Iterable[int] = ()) -> bool:
    """Whether it is one of these numbers, its inverse or its root, or a product or a quotient of two constants."""
    if not is_informative(np.array(constant)):
        return True
    logs = [math.log(abs(each)) for each in sorted(constants)[:256] if is_informative(np.array(each))]
    single = np.array([0.0, *logs, *map(math.log, filter(None, extents))])
    pairs = ([a + b, a - b] for a, b in combinations_with_replacement(logs, 2))
    return bool((abs(abs(np.concatenate([single, single / 2, *pairs])) - abs(math.log(abs(constant)))) < 1e-6).any())


def _grid(values: Data) -> Data:
    """The value of each one's last bit that is set."""
    fractions, exponents = np.frexp(np.abs(values))
    digits = np.ldexp(fractions, 53).astype(np.int64)
    grid: Data = np.ldexp((digits & -digits).astype(np.float64), exponents - 53)
    return grid


class _Queries:
    """Several samples, each of the elements of one value, for which the best site so far is kept."""

    def __init__(self, samples: Sequence[Data], close: float) -> None:
        samples = [np.unique(each[is_informative(each)]) for each in samples]
        self._used = [position for position, each in enumerate(samples) if each.size]
        used = [samples[position] for position in self._used]
        self._values = np.concatenate([np.empty(0), *used])
        self._starts = np.cumsum([0, *(each.size for each in used)])[:-1]
        # A sum that cancels is only as exact as its terms, which are about as large as its neighbours.
        typical = np.repeat([np.abs(each).mean() for each in used], [each.size for each in used])
        self._scales, self._grid, self._close = np.abs(self._values) + typical, _grid(self._values), close
        self.matches = [Match.MISSING if each.size else Match.PLAUSIBLE for each in samples]

    def look_in(self, values: Data) -> bool:
        """Whether some sample was found among these values, beyond chance."""
        known = np.sort(values[is_informative(values)])
        if not (known.size and self._used):
            return False
        known = known[np.diff(known, prepend=-np.inf) != 0]
        padded = np.concatenate([[-np.inf] * 2, known, [np.inf] * 2])
        above = np.searchsorted(known, self._values) + 2
        distances = np.minimum(self._values - padded[above - 1], padded[above] - self._values)
        errors = np.maximum.reduceat(distances / self._scales, self._starts)
        spacing = np.minimum((padded[above + 1] - padded[above - 2]) / 3, self._scales)
        chances = np.add.reduceat(np.log(np.minimum(np.maximum(2 * distances, self._grid) / spacing, 1)), self._starts)
        found = (errors <= self._close) & (chances < _CHANCE)
        for which in np.flatnonzero(found | (errors <= _EXACT)).tolist():
            position = self._used[which]
            self.matches[position] = max(self.matches[position], Match.FOUND if found[which] else Match.PLAUSIBLE)
        return bool(found.any())


class Counterpart(NamedTuple):
    computed: Computed
    value: float
    when: str = ""  # Words to put before the op, if it does not stand where the kernel's does.


@dataclass
class Lineup:
    """The values of a reference."""

    values: list[Computed] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # Of the kernel's variables whose values the user has given.
    _reached: set[object] = field(default_factory=set)  # The sites where a value of the kernel was found.
    _constants: set[float] = field(default_factory=lambda: set(_USUAL_CONSTANTS))
    _extents: set[int] = field(default_factory=set)
    _size: int = 0

    def add(self, computed: Computed) -> None:
        """Copies the result. Raises `CutShort`."""
        self._constants.update(computed.constants)
        self._extents.update(extent for operand in computed.operands for extent in (*operand.shape, operand.size))
        if 0 < computed.result.size <= MAX_TENSOR:
            self._size += computed.result.size
            if self._size > MAX_VALUES:
                raise CutShort(f"there are more than {MAX_VALUES:,} values to line up")
            operands = [each for each in computed.operands if each.size <= MAX_TENSOR]
            self.values.append(computed._replace(operands=operands, result=computed.result.astype(np.float64)))

    def look_up(self, samples: Sequence[Data], ratios: Sequence[Data], error: float) -> list[Match]:
        """Match each of the kernel's values, given some of its elements and the `neighbour_ratios` beside them.

        `error` is the output's, as a share. Only what agrees far better than the output does can count as found.
        """
        close = min(max(error / 100, _EXACT), _CLOSE)
        plain, negated = _Queries(samples, close), _Queries([-each for each in samples], close)
        scaled = _Queries(ratios, close)
        for site, ops in self._sites.items():
            results = [each.result for each in ops]
            values = np.concatenate([each.reshape(-1) for each in results])
            if plain.look_in(values):
                self._reached.add(site)
            if values.size < MAX_TENSOR:
                negated.look_in(values)
                scaled.look_in(np.concatenate([neighbour_ratios(each).reshape(-1) for each in results]))
        return [
            match or (Match.SCALED if Match.FOUND in others else Match.MISSING)
            for match, *others in zip(plain.matches, negated.matches, scaled.matches, strict=True)
        ]

    def knows_constant(self, constant: float) -> bool:
        return is_made_of(constant, self._constants, self._extents)

    @cached_property
    def _sites(self) -> dict[object, list[Computed]]:
        sites = defaultdict(list)
        for computed in self.values:
            sites[computed.site].append(computed)
        return sites

    @cached_property
    def _sorted_operands(self) -> list[tuple[Computed, int, Data]]:
        """For each operand of each site: the site's first op, the operand's position, and all that it ever held."""
        found = []
        for ops in self._sites.values():
            for position, taken in enumerate(zip(*(each.operands for each in ops), strict=False)):
                if 1 < sum(each.size for each in taken) <= MAX_TENSOR:
                    found.append((ops[0], position, np.sort(np.concatenate([each.reshape(-1) for each in taken]))))
        return found

    def users_of(self, number: float) -> Iterator[tuple[Computed, int]]:
        """Each site that takes this number, with the position of the operand that holds it."""
        for computed, position, numbers in self._sorted_operands:
            above = np.searchsorted(numbers, number)
            if _holding(numbers[max(above - 1, 0) : above + 1], number).any():
                yield computed, position

    def unreached(self, operands: Iterable[float], near: float) -> Iterator[Counterpart]:
        """What the reference computes from these numbers, and then from that, of which the kernel has nothing.

        Where a number occurs several times, the result that is nearest to `near` is taken.
        """
        wanted = [each for each in operands if is_informative(np.array(each))]
        for computed in self.values:
            if wanted and computed.site not in self._reached and (results := _results_of(computed, wanted)).size:
                value = float(results[np.nan_to_num(np.abs(results - near), nan=np.inf).argmin()])
                wanted = [value] if is_informative(np.array(value)) else wanted
                yield Counterpart(computed, value)

    def last_with(self, number: float) -> Counterpart | None:
        """The last op of the reference that gave this number."""
        ops = (each for each in reversed(self.values) if each.operands)
        return next((Counterpart(each, number, "at its end, ") for each in ops if (each.result == number).any()), None)


def _holding(data: Data, number: float) -> Data:
    holds: Data = np.abs(data - number) <= 10 * _EXACT * abs(number)
    return holds


def _results_of(computed: Computed, numbers: Sequence[float]) -> Data:
    """The elements of the result whose operands hold most of these numbers."""
    result = computed.result
    counts = np.zeros(result.shape, np.int8)
    for operand in computed.operands:
        for number in numbers if operand.size > 1 or result.size == 1 else ():
            if (holds := _holding(operand, number)).any():
                counts += _spread(holds, result.shape)
    results: Data = result[counts == max(counts.max(), 1)]
    return results


def _spread(holds: Data, shape: tuple[int, ...]) -> Data:
    """Carry a mask from an operand to the result. An axis that the result lacks is taken to be summed."""
    if holds.ndim == len(shape) + 1:
        fitting = [axis for axis in range(holds.ndim) if holds.shape[:axis] + holds.shape[axis + 1 :] == shape]
        holds = np.asarray(holds.any(fitting[-1])) if fitting else holds
    if holds.ndim > len(shape):
        return np.ones(shape, bool)
    summed = [axis for axis in range(-holds.ndim, 0) if holds.shape[axis] != shape[axis]]
    return np.broadcast_to(holds.any(tuple(summed), keepdims=True), shape)
