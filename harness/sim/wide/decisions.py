"""Keeps a wide run on the decisions of the real one.

Near a tie, the least rounding flips a quantised value, a comparison or an order, and all that follows jumps. So each
decision of the wide run takes the operands that it had in the real run. How far those were from its own is measured.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from harness.card.values import Data, Partial, Poison
from harness.core.finding import Fault
from harness.core.wide import Decision, Line
from harness.ir.nodes import Apply, Loc
from harness.ir.op import Trait
from harness.ops.plan import Plan
from harness.sim.wide.lowering import Meaning, Wrap, decides, float_type, mapped, widened


def defined_part(value: Any) -> Data:
    """The valid region of a tile as FP64, with zero for what is undefined."""
    if isinstance(value, Partial):
        data, undef = value.corner()
        return np.where(undef, 0, data.astype(np.float64))
    return np.zeros(1) if isinstance(value, Poison) else np.asarray(value).astype(np.float64)


def _differences(first: Any, second: Any) -> Data:
    """Which elements differ. Those of several results are joined, flat."""
    if type(first) is tuple:
        return np.concatenate([each.ravel() for each in map(_differences, first, second)])
    a, b = defined_part(first), defined_part(second)
    return np.asarray((a != b) & ((a == a) | (b == b))) if a.shape == b.shape else np.ones(a.shape, bool)


def _sizes(wide: Data) -> Data:
    """Each element's own size or a typical one, as for an output."""
    sizes = np.where(np.isfinite(wide), np.abs(wide), 0)
    return np.asarray(np.maximum(sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1.0))


RealOperands = dict[Apply, list[tuple[Any, ...]]]  # For each decision, its operands each time that it was taken.


def keeping_operands(operands: RealOperands, stmt: Apply, plan: Plan, real: Meaning) -> Meaning:
    """With `operands` bound, a `Wrap` for the real run."""
    if not decides(stmt):
        return real
    operands[stmt] = []

    def call(*inputs: Any) -> Any:
        operands[stmt].append(inputs)
        return real(*inputs)

    return call


class SameDecisions:
    """Lower one wide run with `wrap`. With `measuring`, `decisions` then says how the two runs differed."""

    def __init__(self, operands: RealOperands, measuring: bool) -> None:
        self._operands = operands
        self._measuring = measuring
        self._decisions: dict[Loc, Decision] = {}
        self._squares: dict[Loc, list[float]] = defaultdict(lambda: [0.0, 0])  # Of the errors, and their count.

    def wrap(self, stmt: Apply, plan: Plan, wide: Meaning) -> Meaning:
        if not decides(stmt):
            return wide
        recorded = iter(self._operands.get(stmt, ()))
        decision = self._decisions.setdefault(stmt.loc, Decision((stmt.loc.file, stmt.loc.line)))

        def call(*inputs: Any) -> Any:
            if (real := next(recorded, None)) is None:
                raise Fault("unsupported.wide-run", "the wide run has left the path of the real one")
            decided = plan.run(*real)
            if self._measuring:
                self._measure(stmt, real, inputs, _differences(decided, wide(*inputs)))
                if plan.via and (twice := int(_differences(decided, wide(*widened(real))).sum())):
                    decision.rounded_twice, decision.via = decision.rounded_twice + twice, plan.via
            return widened(decided)

        return call

    def _measure(self, stmt: Apply, real: Sequence[Any], inputs: Sequence[Any], flipped: Data) -> None:
        decision = self._decisions[stmt.loc]
        decision.flips += int(flipped.sum())
        for operand, *values in zip(stmt.inputs, real, inputs, strict=True):
            if not float_type(operand):
                continue
            ours, wide = map(defined_part, values)
            if ours.shape != wide.shape or not (finite := np.isfinite(wide)).any():
                continue
            errors = np.where(finite, np.nan_to_num(np.abs(ours - wide), nan=np.inf), 0)
            shares = errors / _sizes(wide)
            self._squares[stmt.loc][0] += float(np.square(shares).sum())
            self._squares[stmt.loc][1] += int(finite.sum())
            # An order or a maximum may have flipped for any of its operands.
            among = flipped if flipped.shape == shares.shape else np.full(shares.shape, flipped.any())
            decision.worst = max(decision.worst, float(shares[among].max(initial=0)))
            if _makes_integers(stmt):
                decision.leap = max(decision.leap, float(errors[among].max(initial=0)))

    def decisions(self) -> list[Decision]:
        for loc, (squares, count) in self._squares.items():
            self._decisions[loc].error = (squares / count) ** 0.5
        return list(self._decisions.values())


def _makes_integers(stmt: Apply) -> bool:
    return stmt.op.has(Trait.CONVERTS) and not float_type(stmt.results[0])


def nudging(inexact: Collection[Line], size: float, seed: int) -> Wrap:
    """Moves an operand of each decision on the `inexact` lines, by once to twice `size`."""
    numbers: dict[Apply, int] = {}
    sign = (-1) ** seed

    def wrap(stmt: Apply, plan: Plan, wide: Meaning) -> Meaning:
        if not decides(stmt) or (stmt.loc.file, stmt.loc.line) not in inexact:
            return wide
        generator = np.random.default_rng([seed // 2, numbers.setdefault(stmt, len(numbers))])
        first = next(index for index, each in enumerate(stmt.inputs) if float_type(each))
        # No tie is further from a value than a fraction of the step between two integers.
        most = min(2.0**12 * size, 0.5) if _makes_integers(stmt) else np.inf

        def nudged(data: Data) -> Any:
            noise = generator.uniform(-1, 1, np.shape(data))
            return data + sign * (noise + np.sign(noise)) * np.minimum(size * _sizes(data), most) * (data != 0)

        return lambda *inputs: wide(*inputs[:first], mapped(inputs[first], nudged), *inputs[first + 1 :])

    return wrap
