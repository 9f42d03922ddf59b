"""Explains a small difference from a golden whose work is hidden, where no gain or offset does.

Roundings on the way leave noise, which no smooth change of the kernel takes away. So we try such changes. If one leaves
only the rounding in which the golden's result is stored, then the golden rounded nowhere else, and the change is the
fault. We try another value for each constant of the kernel, and any smooth function of an input or of the result.

One rounding is no noise: that of a value which hardly varies, such as a constant, or 1 plus a tiny term. What it does
is nearly linear in the inputs, so a change must have a part that is not, or be too large for a rounding.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import torch
from torch import Tensor

from harness.verdict.formats import unit
from harness.verdict.sizes import FP32_WORK, as_rows
from harness.verdict.wide.hidden import hidden_unit, stored_error
from harness.verdict.wide.results import Results, probe

_SAMPLE = 1 << 12  # Elements.
_LARGEST_GAP = 1 / 16  # Of the scale. A larger one is a tie's.
_FEWEST = 32  # Elements that the last rounding does not explain.
_MOST_LEFT = 1 / 8  # Of those, after the change.
_FIT_ERROR = 1 / 4  # Of the last rounding.
_MODEL_ERROR = 1 / 20  # Of the change.
_MOST_POWER = 1.15 / 3 / (1 + _FIT_ERROR) ** 2  # The mean square of one rounding is a third of its largest square.
_MOST_CONSTANTS, _MOST_INPUTS = 6, 3
_LARGEST_CHANGE = 1 / 4  # Of a constant. A term that is lost altogether may have been rounded away.
_STEP = 2.0**-20
_SMALL_CASE = 1 << 18  # Elements of all its tensors. Each constant costs a wide run.
_PIECES = 16  # Of a spline.


class Systematic(NamedTuple):
    gap: Tensor  # The part of the gap that the change explains. It is zero where an element is not `sampled`.
    sampled: Tensor
    words: str  # Completes "it is off by up to 1%, ".


def find_systematic(results: Results) -> Systematic | None:
    sample = _Sample(results)
    if not sample.is_worth_fitting():
        return None
    is_small = sum(x.numel() for x in results.output.reference.golden.inputs.values()) <= _SMALL_CASE
    found = (is_small and next(sample.other_constants(), None)) or next(sample.curves(), None)
    if not found:
        return None
    gap = torch.zeros_like(results.true).masked_scatter_(sample.chosen, found[0])
    return Systematic(gap, sample.chosen, found[1])


def with_goldens_constants(results: Results) -> tuple[Results, list[float]] | None:
    """The results of a kernel that rounds some constants to the case's narrow dtype, and those constants.

    torch does that to the 0.7 of `x + 0.7`. None unless the gap is just what such roundings make it.
    """
    sample, dtype = _Sample(results), results.output.coarsest
    if not results.output.lineage.hidden or dtype.itemsize > 2 or hidden_unit(results.output) < unit(dtype):
        return None
    if ((results.wide - results.true).abs_() > _LARGEST_GAP * results.scale).sum() > results.counted.sum() / 8:
        return None
    # A constant that rounds to a power of two, as 0.999 does to 1, is lost. No golden means that.
    rounded = {x: torch.tensor(x, dtype=torch.float64).to(dtype) for x in sample.constants}
    gains = {x: y.item() / x for x, y in rounded.items() if y.item() != x and y.frexp().mantissa != 0.5}
    moves = {x: move for x, gain in gains.items() if (move := sample.move(x, gain)) is not None and move.any()}
    if not moves:
        return None
    choices = torch.tensor(list(product((0.0, 1.0), repeat=len(moves))), dtype=torch.float64)
    changes = -choices @ torch.stack(list(moves.values()))
    best = int(((sample.gap - changes) / sample.scale).norm(dim=1).argmin())
    if not best or not sample.has_just(changes[best]):
        return None
    if not sample.explains(changes[best]) and find_systematic(results):  # That explains more.
        return None
    chosen = {x: gains[x] for x, is_chosen in zip(moves, choices[best], strict=True) if is_chosen}
    kernel = results.kernel.with_gains(chosen)
    if not (run := probe(kernel.run)):
        return None
    return replace(results, kernel=kernel, wide=results.of(run.outputs), _conditioning={}), list(chosen)


@dataclass
class _Sample:
    """Some whole rows of an output, flat."""

    results: Results

    @cached_property
    def chosen(self) -> Tensor:
        results = self.results
        chosen = torch.zeros(results.counted.shape, dtype=torch.bool)
        as_rows(chosen)[:: chosen.numel() // _SAMPLE | 1, :_SAMPLE] = True
        return chosen & results.counted & ((results.wide - results.true).abs_() <= _LARGEST_GAP * results.scale)

    @cached_property
    def wide(self) -> Tensor:
        return self.results.wide[self.chosen]

    @cached_property
    def gap(self) -> Tensor:
        return self.wide - self.results.true[self.chosen]

    @cached_property
    def scale(self) -> Tensor:
        return self.results.scale[self.chosen]

    @cached_property
    def allowed(self) -> Tensor:
        return (1 + _FIT_ERROR) * stored_error(self.results)[self.chosen] + 4 * FP32_WORK * self.scale

    @cached_property
    def keys(self) -> dict[str, Tensor]:
        """The first few inputs that have the output's shape, and the result, by the words for them."""
        keys = {repr(name): x.double()[self.chosen] for name, x in self.results.inputs_alike().items()}
        varying = [(name, x) for name, x in keys.items() if x.isfinite().all() and x.min() < x.max()]
        return dict(varying[:_MOST_INPUTS]) | {"the result": self.wide}

    @cached_property
    def constants(self) -> list[float]:
        """The sizes of the kernel's first few, without epsilons and masks."""
        sizes = dict.fromkeys(map(abs, self.results.kernel.constants))
        return [x for x in sizes if 1e-4 < x < 1e4 and x != 1][:_MOST_CONSTANTS]

    def move(self, constant: float, gain: float) -> Tensor | None:
        """What a gain on one constant does to the wide run."""
        run = probe(self.results.kernel.with_gains({constant: gain}).run)
        return self.results.moves([run.outputs], self.results.wide)[0][self.chosen] if run else None

    def is_worth_fitting(self) -> bool:
        """Not if the real run lacks the gap, as the golden then rounds as the kernel does.

        Nor if a gain for each row explains it, as the golden may have rounded one number for each.
        """
        off = self.gap.abs() > self.allowed
        wide, real = (
            (x / self.scale)[off] for x in (self.gap, (self.results.real - self.results.expected)[self.chosen])
        )
        if len(wide) < _FEWEST or wide @ real < wide @ wide / 3:
            return False
        rows, weighted = as_rows(self.chosen).nonzero()[:, 0], self.wide / self.allowed.square()
        gains = rows.bincount(weighted * self.gap) / rows.bincount(weighted * self.wide)
        return not self.explains(gains.nan_to_num_(0.0)[rows] * self.wide)

    def explains(self, change: Tensor, key: Tensor | None = None) -> bool:
        """Whether little but the last rounding is left. Elements with one `key` round alike, and count once."""
        _, groups, counts = torch.unique(self.wide if key is None else key, return_inverse=True, return_counts=True)
        allowed = self.allowed + _MODEL_ERROR * (change / self.scale).square().mean().sqrt() * self.scale
        before, after = ((x / allowed).abs_().nan_to_num_(2.0).clamp_(max=2) for x in (self.gap, self.gap - change))
        off, left, power = (float((x / counts[groups]).sum()) for x in (before > 1, after > 1, after.square()))
        return off >= _FEWEST and left <= _MOST_LEFT * off and power <= _MOST_POWER * len(counts)

    def has_just(self, change: Tensor) -> bool:
        """Whether the gap has this change in it at its full size and no more, as far as the noise lets us tell."""
        pattern, rest = change / self.scale, (self.gap - change) / self.scale
        energy = float(pattern.square().sum())
        return abs(float(pattern @ rest)) <= energy / 8 + 4 * float((pattern * rest).norm())

    def fit(self, patterns: Tensor, target: Tensor) -> Tensor:
        """The factor on each column of `patterns` that comes nearest to `target`, by weighted least squares."""
        weighted = patterns / self.allowed[:, None]
        sizes = weighted.norm(dim=0).clamp_(min=1e-300)
        weighted = (weighted / sizes).nan_to_num_(0.0)
        products = weighted.T @ weighted + 1e-9 * torch.eye(len(sizes))  # Patterns may repeat each other.
        factors: Tensor = torch.linalg.solve_ex(products, weighted.T @ (target / self.allowed)).result / sizes
        return factors

    def bends(self, change: Tensor, roundings: float) -> bool:
        """Whether some elements are that many last roundings from any sum of the `keys` and their products."""
        keys = self.keys.values()
        linear = torch.stack([torch.ones_like(change), *keys, *(a * b for a, b in combinations(keys, 2))], 1)
        rest = change - linear @ self.fit(linear, change)
        return int((rest.abs() > roundings * self.allowed).sum()) >= _FEWEST / 2

    def other_constants(self) -> Iterator[tuple[Tensor, str]]:
        for constant in self.constants:
            if (move := self.move(constant, 1 + _STEP)) is None:
                continue
            gain = float(self.fit(move[:, None], self.gap)) * _STEP
            if abs(gain) > _LARGEST_CHANGE or not self.explains(change := move * (gain / _STEP)):
                continue
            if abs(gain) > 4 * unit(self.results.output.coarsest) or self.bends(change, 1 / 2):
                yield change, f"and agrees if its constant {constant:.6g} is about {constant * (1 - gain):.4g}"

    def curves(self) -> Iterator[tuple[Tensor, str]]:
        """Functions of one key, as a term by itself or as a factor on the others.

        They can follow a few steps of a rounding, so they must bend by more than that.
        """
        for name, key in self.keys.items():
            splines = _splines(key)
            patterns = torch.cat([splines, *(splines * x[:, None] for x in self.keys.values() if x is not key)], 1)
            if 8 * patterns.shape[1] > len(key):
                continue
            change = patterns @ self.fit(patterns, self.gap)
            if self.explains(change, key) and self.bends(change, 3):
                yield change, f"and not by chance: the difference is a smooth function of {name}"


def _splines(key: Tensor) -> Tensor:
    """The cubic B-splines over the range of `key`, each as a column."""
    place = ((key - key.min()) / (key.max() - key.min())).nan_to_num_(0.0) * _PIECES
    distance = (place[:, None] - torch.arange(-1, _PIECES + 2)).abs_()
    return (2 - distance).clamp_(min=0) ** 3 - 4 * (1 - distance).clamp_(min=0) ** 3
