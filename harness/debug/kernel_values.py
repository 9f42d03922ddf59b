"""The values of a backward slice as the kernel's wide run gives them, each looked up among the reference's."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.card.graph import Agent
from harness.card.memory import View
from harness.card.values import Data
from harness.core.finding import CaseError
from harness.debug.backward_slice import BackwardSlice, Visit
from harness.debug.dependence import OperandPart, array_of
from harness.debug.lineup import Computed, Lineup, Match, is_informative, neighbour_ratios
from harness.debug.rerun import CutShort
from harness.debug.steps import Ref, StepEvent, Stepper
from harness.ir.nodes import Apply, Const
from harness.ir.op import Trait, Unit
from harness.sim.listeners import Listener

_EXECUTIONS = 16  # Of each op, the first and the last so many are looked up.
_ELEMENTS = 20_000  # For all look-ups together.
_RATIOS = 6


@dataclass(eq=False)
class Value:
    """Some elements of one result in the slice, with what the wide run gave for them."""

    visit: Visit
    data: Data
    operands: list[Value]
    second_operand: Value | None
    match: Match | None = None  # None if it was not looked up.
    is_open: bool = False  # No found value lies between it and the wrong element.
    is_cleared: bool = False  # A found value was computed from it.
    is_mended: bool = False  # It is cleared only by a value that is right up to a factor.
    odd_constant: float | None = None  # One that the reference does not have.
    misused: Value | None = None  # An operand to which the reference does nothing like this op.
    is_named: bool = False  # The reference gives a value under its name, so it is meant to be found.
    weight: float = 0.0

    @property
    def stmt(self) -> Apply:
        return self.visit.step.stmt

    @property
    def is_missing(self) -> bool:
        return self.match in (Match.MISSING, Match.SCALED)

    @cached_property
    def is_index(self) -> bool:
        """An offset, an extent, a condition or a view."""
        value = self.visit.step.values[self.visit.which]
        return isinstance(value, View | tuple) or (not self.data.ndim and self.data.dtype.kind in "iub")

    @cached_property
    def computes(self) -> bool:
        """Whether its op can make a number that it was not given."""
        step, op = self.visit.step, self.stmt.op
        if self.is_index or step.reads or step.writes or step.received:
            return step.added
        if op.has(Trait.CONVERTS):
            return not self.stmt.results[0].type.dtype.is_float()
        return op.unit not in (Unit.MEMORY, Unit.CONTROL) or op.has(Trait.FILLS)

    def sample(self, count: int) -> Data:
        values = self.data[self.visit.mask].astype(np.float64)
        return values[:: -(-len(values) // count) or 1]

    def ratios(self) -> Data:
        """A few ratios of neighbouring elements, beside the first element that is in the slice."""
        rows = neighbour_ratios(self.data.astype(np.float64))
        width = rows.shape[1] + 1
        row, column = divmod(int(self.visit.mask.argmax()), width)
        return rows[row, max(0, min(column, width - 1 - _RATIOS)) :][:_RATIOS]

    @cached_property
    def picks(self) -> bool:
        """Whether it only passed on elements of its operands, as a maximum does, or a product by 1."""
        sample = self.sample(2)
        given = [each.data[each.visit.mask] for each in self.operands if not each.is_index]
        return bool(given) and all(any((each == number).any() for each in given) for number in sample)

    @cached_property
    def origins(self) -> list[Value]:
        """The values that it was computed or loaded as, before any move."""
        moved = () if self.computes else (each for each in self.operands if not each.is_index)
        return list(dict.fromkeys(origin for each in moved for origin in each.origins)) or [self]

    @cached_property
    def makers(self) -> list[Value]:
        """The values that its operands were computed as."""
        return list(dict.fromkeys(x for each in self.operands for x in each.origins if x.computes))


class _WideValues(Stepper):
    """Listens to a wide run, and keeps the values of the steps that are in a slice of the real run."""

    def __init__(self, backward: BackwardSlice) -> None:
        self._steps = {visit.step.number: visit.step for visit in backward.visits}
        self.values: dict[Ref, Data] = {}

    def wants(self, stmt: Apply, agent: Agent) -> bool:
        return self._number in self._steps

    def stepped(self, event: StepEvent) -> None:
        step = self._steps.get(event.number)
        if step and step.stmt is event.stmt:
            changed = (event.inputs or ())[: event.stmt.effects.changes_a_tile]
            stored = [view.data for kind, view, _ in event.accesses if kind != "read"]
            for which, (wide, real) in enumerate(zip([*event.results, *changed, *stored], step.values, strict=False)):
                if (data := array_of(wide)).shape == array_of(real).shape:
                    self.values[Ref(step.number, which)] = np.array(data)


def wide_values(backward: BackwardSlice, run_wide: Callable[[Listener], object]) -> list[Value]:
    """The slice's values as the wide run gives them, oldest first. Raises `CutShort`."""
    listener, values = _WideValues(backward), dict[Ref | None, Value]()
    try:
        run_wide(listener)
    except CaseError:
        raise CutShort("the kernel does not run to its end in FP64") from None
    for visit in reversed(backward.visits):
        if (ref := Ref(visit.step.number, visit.which)) not in listener.values:
            raise CutShort("the kernel takes another path in FP64")
        parts = [part for part in visit.parts if isinstance(part, OperandPart) and part.source in values]
        second = next((values[part.source] for part in parts if part.position == 1), None)
        operands = list(dict.fromkeys(values[part.source] for part in parts))
        values[ref] = Value(visit, listener.values[ref], operands, second)
        values[ref].origins  # noqa: B018  Found oldest first, it needs no deep recursion.
    return list(values.values())


def look_up(values: list[Value], lineup: Lineup, error: float) -> None:
    by_op: dict[Apply, list[Value]] = defaultdict(list)
    for value in values:
        if value.computes:
            by_op[value.stmt].append(value)
    chosen = [value for each in by_op.values() for value in {*each[:_EXECUTIONS], *each[-_EXECUTIONS:]}]
    count = max(4, _ELEMENTS // (len(chosen) or 1))
    matches = lineup.look_up([each.sample(count) for each in chosen], [each.ratios() for each in chosen], error)
    for value, match in zip(chosen, matches, strict=True):
        value.match = match
    for value in values:
        if any(var.name in lineup.names for var in value.stmt.results):
            for maker in [value] if value.computes else value.makers:
                maker.is_named = True
    for stmt, executions in by_op.items():
        constants = (
            float(each.exact) for each in stmt.inputs if isinstance(each, Const) and each.type.dtype.is_float()
        )
        odd = next((each for each in constants if not lineup.knows_constant(each)), None)
        for value in executions:
            value.odd_constant = odd


_KIND_OF = {
    **dict.fromkeys(["mul", "div", "neg", "square", "pow", "matmul", "mm", "bmm", "addmm", "mv", "dot"], "product"),
    **dict.fromkeys(["add", "sum", "mean"], "sum"),
    **dict.fromkeys(["recip", "reciprocal"], "inverse"),
    **dict.fromkeys(["max", "amax", "maximum"], "maximum"),
    "rsqrt": "sqrt",
}
_ASSOCIATIVE = {"product", "sum"}
_SIMPLE = {*_KIND_OF.values(), "sub", "exp", "log", "abs"}  # Any other op may stand for any of these.


def _kind(op: str, is_second_operand: bool) -> str:
    """The kind of a kernel's or a golden's op. `row_expand_mul` is a `mul`, and so is `muls`, with its scalar."""
    name = re.sub(r"^(row|col)_(expand_)?|_acc$|(?<=mul|div|add|sub)s$", "", op)
    return "inverse" if name == "div" and is_second_operand else _KIND_OF.get(name, name)


class _Uses(NamedTuple):
    """What the reference does to a value."""

    by_kind: dict[str, list[Computed]]
    is_associative: bool = False  # It is a part of a sum or a product, and may go into any other.

    def allows(self, kind: str) -> bool:
        is_known = bool(self.by_kind) and _SIMPLE.issuperset([kind, *self.by_kind])
        return not is_known or kind in self.by_kind or (self.is_associative and kind in _ASSOCIATIVE)


class Arrangement:
    """Tells a value that is missing because the kernel is arranged otherwise from one that comes of the wrong op.

    A partial sum, a product in another order, or an exponential under a running maximum is not among the reference's
    values. Yet the kernel does to each operand the kind of thing that the reference does to it: it adds what the
    reference adds, and divides by what the reference divides by. An op that does something else is out of place.
    """

    def __init__(self, lineup: Lineup) -> None:
        self._lineup = lineup
        self._uses_by_key: dict[object, dict[str, list[Computed]]] = {}
        self._rearranged: dict[Value, _Uses] = {}

    def mark(self, values: Iterable[Value]) -> None:
        """Sets `misused` on each value whose op is out of place. `values` come oldest first."""
        for value in values:
            is_cleared = value.is_cleared and not value.is_mended
            if not (value.computes and value.is_open) or is_cleared or value.match is Match.FOUND:
                continue
            op = value.stmt.op.name
            taken = [
                (origin, _kind(op, operand is value.second_operand))
                for operand in value.operands
                for origin in (() if operand.is_index else operand.origins)
            ]
            known = [(origin, kind, uses) for origin, kind in taken if (uses := self._uses(origin))]
            if len(known) == len(taken):
                is_trivial = np.isin(value.sample(4), (0, 1)).all()  # Such as `x - x`, which is a way to make zeros.
                misused = [origin for origin, kind, uses in known if not (is_trivial or uses.allows(kind))]
                value.misused = min(misused, key=lambda each: each.is_missing, default=None)
                if not (value.misused or value.odd_constant):
                    # A root is not followed: one side may divide by it, and the other multiply by its inverse.
                    counterparts = [x for _, kind, uses in known if kind != "sqrt" for x in uses.by_kind.get(kind, ())]
                    self._rearranged[value] = _Uses(self._after(counterparts), _kind(op, False) in _ASSOCIATIVE)

    def only_goes_on_alone(self, value: Value) -> bool:
        """Whether the reference only applies elementwise functions to it alone, one of which may be left out."""
        uses = self._uses(value)
        users = [each for some in uses.by_kind.values() for each in some] if uses else []
        return bool(users) and all([x.size for x in op.operands if x.size > 1] == [op.result.size] for op in users)

    def _uses(self, value: Value) -> _Uses | None:
        """None for a value that neither is the reference's nor stands for one."""
        if value in self._rearranged:
            return self._rearranged[value]
        if value.computes and value.match not in (Match.FOUND, Match.PLAUSIBLE):
            return None
        return _Uses(self._of_numbers(value.stmt, value.sample(8)))

    def _after(self, counterparts: list[Computed]) -> dict[str, list[Computed]]:
        found: dict[str, dict[object, Computed]] = {}
        for each in counterparts:
            for kind, users in self._of_numbers(each.site, each.result.reshape(-1)[:64]).items():
                found.setdefault(kind, {}).update((user.site, user) for user in users)
        return {kind: list(users.values()) for kind, users in found.items()}

    def _of_numbers(self, key: object, numbers: Data) -> dict[str, list[Computed]]:
        numbers = numbers[is_informative(numbers) & (abs(numbers) != 1)]
        if key not in self._uses_by_key and numbers.size:
            found = self._uses_by_key[key] = {}
            for computed, position in self._lineup.users_of(float(numbers[0])):
                found.setdefault(_kind(computed.op, position == 1), []).append(computed)
        return self._uses_by_key.get(key, {})
