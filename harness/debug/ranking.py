"""Ranks the lines of a wrong element's backward slice by how likely each is to be at fault.

There are two kinds of evidence. *Values*: one that is found among the reference's speaks for all that it came from, so
suspicion falls on the first value that is missing and has no found value after it. *Places*: a wrong offset, bound or
condition gives right values of the wrong elements, and shows as inputs that the golden's element depends on and the
kernel's does not. The weights below only order the lines. No line is ever said to be right.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice

import numpy as np

from harness.card.values import Data
from harness.debug.backward_slice import BackwardSlice
from harness.debug.dependence import Initial
from harness.debug.kernel_values import Arrangement, Value
from harness.debug.lineup import Lineup, Match, is_made_of
from harness.ir.flow import flow_of
from harness.ir.nodes import Apply, For, Function, If, Launch, Loc, Stmt, Var
from harness.ir.op import Unit
from harness.ir.types import ScalarType
from harness.ir.walk import bodies, defined_in, functions, statements, uses, walk

_FOLLOWED_BACK = 6

# The weight of the first missing value is 1.
_CLEARED, _CLEARED_ELSEWHERE = 0.1, 0.6  # A later value is found: from this execution of the op, or from another.
_BY_MATCH = {Match.MISSING: 1.0, Match.SCALED: 0.7, Match.PLAUSIBLE: 0.3, Match.FOUND: 0.0}
_ODD_CONSTANT = 3.0
_OUT_OF_PLACE = 1.2  # Of an op that the reference does not apply to that operand, whatever came before it.
_ALWAYS_TRIVIAL = 0.7  # An op that gives nothing but zeros and ones.
_OP_LEFT_OUT = 1.3  # The reference goes on from the value with a function or a constant that the kernel does not have.
_MISUSED = 0.9  # The line that made that operand.
_BESIDE_AN_UNUSED = 1.4
_AFTER_A_NAMED = 0.2  # It has no part in a value that is missing although the golden names it.
_JUST_BEFORE = 0.55  # The line that gave a suspect its operand. An op may be missing between the two.
_OTHER_ELEMENTS, _TOO_FEW_ELEMENTS = 2.5, 1.5  # What the kernel read of an input, beside what the golden depends on.


@dataclass
class InputsUsed:
    """How the elements that the kernel used differ from those that the golden's element depends on, by input."""

    missed: Mapping[str, Data]
    needless: set[str]  # The kernel used other elements of these, or the same ones again in place of the missed.
    used: Collection[str]
    is_known: bool


@dataclass
class Suspect:
    loc: Loc
    weight: float
    value: Value  # The line's own, or else the one that it steered.
    steers: bool = False  # It is suspected of choosing the wrong elements or iterations.
    unused: str = ""  # A variable that nothing reads, and that it may have been meant to take.


def _mark(values: list[Value]) -> None:
    """Goes back from the wrong element, and notes which values are open and which are cleared."""
    values[-1].is_open = True
    for value in reversed(values):
        is_found = value.match is Match.FOUND and not value.picks
        rows = [each for each in value.makers if each.data.shape[-1:] == value.data.shape[-1:]]
        # Rows that are right up to a factor speak for the rows that they came from, but not for any factor.
        is_row = value.data.shape[-1:] > (1,) and not value.picks
        is_mended = is_row and value.match is Match.SCALED and all(each.match is Match.MISSING for each in rows)
        for operand in value.operands:
            operand.is_open |= value.is_open and not is_found
            operand.is_cleared |= value.is_cleared or is_found
        for row in rows if is_mended else ():
            row.is_mended, row.is_cleared = not row.is_cleared, True


def _before(values: list[Value], value: Value) -> set[Value]:
    """The value, and all that it was computed from."""
    found = {value}
    for each in reversed(values):
        if each in found:
            found.update(each.operands)
    return found


def _weigh(values: list[Value]) -> None:
    """Each suspicious line before a value lowers that value's weight."""
    cleared_ops = {value.stmt for value in values if value.is_cleared}
    varying = {value.stmt for value in values if value.match and not np.isin(value.sample(4), (0, 1)).all()}
    varying |= {value.stmt for value in values if value.match is Match.MISSING}
    wrong = [value for value in values if value.is_named and value.is_missing]
    named = _before(values, wrong[0]) if wrong else set()
    before: dict[Value, frozenset[Loc]] = {}
    for value in values:
        lines = max((before[each] for each in value.operands), key=len, default=frozenset())
        if value.is_open and value.match is not None:
            match = Match.PLAUSIBLE if value.picks and value.match is Match.FOUND else value.match
            weight = _BY_MATCH[match] * (_ODD_CONSTANT if value.odd_constant else 1)
            if match is Match.PLAUSIBLE and not value.odd_constant:
                weight = weight / 3 if not value.operands else weight if value.stmt in varying else _ALWAYS_TRIVIAL
            weight *= _CLEARED if value.is_cleared else _CLEARED_ELSEWHERE if value.stmt in cleared_ops else 1
            value.weight = weight / (1 + len(lines - {value.stmt.loc}))
            if value.misused:
                value.weight = max(value.weight, _OUT_OF_PLACE * (0.75 if value.misused.is_missing else 1))
            if named and value not in named:
                value.weight *= _AFTER_A_NAMED
            if value.picks and value.match is Match.MISSING and not value.odd_constant:
                value.weight /= 2
            if weight >= _CLEARED_ELSEWHERE:
                lines |= {value.stmt.loc}
        before[value] = lines


class Ranking:
    """`is_partly_right` says whether other elements of the output are right, which points to an index or a branch."""

    def __init__(
        self, backward: BackwardSlice, values: list[Value], lineup: Lineup, reads: InputsUsed, is_partly_right: bool
    ) -> None:
        self._lineup = lineup
        self._values, self._reads, self._is_partly_right = values, reads, is_partly_right
        self._trace, self._function_of = backward.trace, backward.trace.function_of
        self._suspects: dict[Loc, Suspect] = {}
        _mark(values)
        self._arrangement = Arrangement(lineup)
        self._arrangement.mark(values)
        _weigh(values)
        self._by_values()
        self._by_unused()
        accesses = self._weighed_accesses()
        self._by_indices(accesses)
        self._by_last_store(accesses)
        self._by_control(accesses)

    def suspects(self) -> list[Suspect]:
        """The suspect lines, the likeliest first."""
        return sorted(self._suspects.values(), key=lambda each: (-each.weight, each.value.visit.step.number))

    def _suspect(self, loc: Loc, weight: float, value: Value, steers: bool = False) -> None:
        if weight > (self._suspects[loc].weight if loc in self._suspects else 0):
            self._suspects[loc] = Suspect(loc, weight, value, steers)

    @cached_property
    def first(self) -> Value:
        """The most suspicious value."""
        first = max(self._values, key=lambda value: value.weight)
        return first if first.weight else self._values[-1]

    def _by_values(self) -> None:
        for value in self._values:
            self._suspect(value.stmt.loc, value.weight, value)
        root = self._values[-1]
        last = [root] if root.computes else root.makers
        if all(each.match is Match.FOUND and not each.is_cleared for each in last):  # Is a last op missing?
            for value in [*last, root]:
                self._suspect(value.stmt.loc, 0.8 if value.computes else 0.6, value)
        strongest = sorted((each for each in self._values if each.weight), key=lambda each: -each.weight)
        for value in strongest[:_FOLLOWED_BACK]:
            loads = [each for each in value.operands if not (each.is_index or each.computes or each.makers)]
            for maker in [*value.makers, *loads]:
                self._suspect(maker.stmt.loc, min(value.weight, 1) * self._weight_before(maker, value), maker)

    def _weight_before(self, maker: Value, user: Value) -> float:
        """How likely an op is to be missing after `maker`, given that `user` is suspicious."""
        has_constant = any(isinstance(each, float | np.floating) for each in user.visit.step.inputs)
        if maker is user.misused:
            lacks_an_input = self._reads.missed.keys() - self._reads.used
            is_left_out = lacks_an_input or (not has_constant and self._arrangement.only_goes_on_alone(maker))
            return _OP_LEFT_OUT if is_left_out and not (maker.is_cleared or maker.is_missing) else _MISUSED
        if maker.is_missing:
            return 0.0
        if not has_constant:
            for other in islice(self._lineup.unreached(maker.sample(1), 0.0), 1):
                is_unary = sum(each.size > 1 for each in other.computed.operands) < 2
                if is_unary and not all(is_made_of(each, self._constants) for each in other.computed.constants):
                    return _OP_LEFT_OUT
        if user.match is Match.SCALED and maker.data.size < user.data.size:
            return 0.95  # The factor that is wrong may be this one.
        return _JUST_BEFORE * (0.5 if maker.is_cleared else 1) * maker.computes

    @cached_property
    def _unused(self) -> list[Apply]:
        """The ops whose result has a name that nothing reads."""
        stmts = list(statements(self._trace.program))
        read = {var for stmt in stmts for var in uses(stmt)}
        ops = (stmt for stmt in stmts if isinstance(stmt, Apply) and stmt.op.unit in (Unit.VECTOR, Unit.CUBE))
        return [x for x in ops if len(x.results) == 1 and x.results[0].name and x.results[0] not in read]

    def _by_unused(self) -> None:
        """A variable that is never read was perhaps meant for the next line that takes one like it and goes wrong."""
        for stmt in self._unused:
            (var,), function = stmt.results, self._function_of[stmt]
            later = set(dropwhile(lambda each: each is not stmt, walk(function.body)))  # noqa: B023
            for value in self._values:
                is_wrong = value.is_open and value.is_missing and not value.is_cleared
                if is_wrong and value.stmt in later and any(x.type == var.type for x in uses(value.stmt)):
                    self._suspect(value.stmt.loc, _BESIDE_AN_UNUSED, value)
                    self._suspects[value.stmt.loc].unused = var.name
                    break

    @cached_property
    def _constants(self) -> set[float]:
        """The kernel's, with its scalar arguments."""
        inputs = (each for value in self._values for each in value.visit.step.inputs)
        return {float(each) for each in inputs if isinstance(each, float | np.floating)}

    def _weighed_accesses(self) -> dict[Value, float]:
        """Each value that was taken from memory or from a tile by position, with how likely it is to be misplaced."""
        reads, inputs_of = self._reads, dict[Value, frozenset[str]]()
        near = _before(self._values, self.first)
        weights = {}
        for value in self._values:
            direct = frozenset(part.buffer.name for part in value.visit.parts if isinstance(part, Initial))
            carried = (inputs_of[each] for each in value.operands if not each.is_index)
            inputs = inputs_of[value] = direct.union(*carried)
            if value.is_index or value.computes:
                continue
            if not reads.is_known:
                weight = (1.2 if self._is_partly_right or not self.first.weight else 0.45) * (value in near)
            elif reads.missed and inputs & reads.needless:
                weight = _OTHER_ELEMENTS * (1 if inputs & reads.missed.keys() else 0.5)
            else:
                weight = _TOO_FEW_ELEMENTS / 2 if inputs & reads.missed.keys() else 0.15 * (value in near)
            is_placed = direct or any(each.is_index for each in value.operands) or value.visit.step.reads
            if is_placed and (not value.stmt.op.internal or value.stmt.effects.reads or value.stmt.effects.writes):
                weights[value] = weight * (1 if direct else 0.5 if value.visit.step.writes else 0.7)
        return weights

    def _by_indices(self, accesses: dict[Value, float]) -> None:
        """A line that computes an index answers for the accesses that use it: best if for all the misplaced, only."""
        steered: dict[Loc, dict[Apply, Value]] = defaultdict(dict)
        own: dict[Loc, Value] = {}
        weights = accesses | {self.first: min(self.first.weight, 1) * (1.1 if self._is_partly_right else 0.6)}
        for access in sorted(weights, key=weights.__getitem__):
            indices = [each for each in access.operands if each.is_index]
            for index in indices:
                indices += [each for each in index.operands if each.is_index and each not in indices]
                steered[index.stmt.loc][access.stmt], own[index.stmt.loc] = access, index
            if access in accesses:
                steered[access.stmt.loc][access.stmt], own[access.stmt.loc] = access, access
        most = max(weights.values())
        misplaced = {access.stmt for access, weight in weights.items() if weight == most}
        for loc, by_op in steered.items():
            weight = max(weights[each] for each in by_op.values())
            share = len(misplaced & by_op.keys()) / len(misplaced)
            sound = sum(weights[each] < weight / 2 or each is self._values[-1] for each in by_op.values())
            weight *= (
                (0.7 + 0.3 * share) * (0.5 if sound and len(by_op) > 1 else 1) * (1 if own[loc].is_index else 0.95)
            )
            self._suspect(loc, weight, own[loc], steers=True)

    def _by_last_store(self, accesses: dict[Value, float]) -> None:
        """The right result of other elements may just be stored in the wrong place.

        That is likelier than two loads that are wrong alike, and less likely than one load or one index that is wrong.
        """
        store = self._values[-1]
        is_right_elsewhere = bool(store.makers) and all(each.match is Match.FOUND for each in store.makers)
        if is_right_elsewhere and not store.computes and _OTHER_ELEMENTS in accesses.values():
            self._suspect(store.stmt.loc, 0.9 * _OTHER_ELEMENTS, store, steers=True)

    @cached_property
    def _around(self) -> dict[Stmt, list[For | If]]:
        """The loops and branches around each statement, innermost first, with those around its kernel's launch."""
        around: dict[Stmt, list[For | If]] = {}
        outside: dict[Function, list[For | If]] = {}
        for function in functions(self._trace.program.entry):
            around.update(dict.fromkeys(function.body, outside.get(function, [])))
            for stmt in walk(function.body):
                inside = [stmt, *around[stmt]] if isinstance(stmt, For | If) else around[stmt]
                around.update((inner, inside) for body in bodies(stmt) for inner in body)
                if isinstance(stmt, Launch):
                    outside.update((part.kernel, inside) for part in stmt.parts)
        return around

    def _by_control(self, accesses: dict[Value, float]) -> None:
        """Too few elements point to a loop's bounds. A branch answers for what its arms compute, or would have."""
        reads, around_store = self._reads, self._around[self._values[-1].stmt]
        too_few = bool(reads.missed.keys() & reads.used) and not reads.missed.keys() & reads.needless
        first, strength = self.first, min(self.first.weight, 1) or 1
        short = [each for each, weight in accesses.items() if weight >= _TOO_FEW_ELEMENTS / 4] if too_few else []
        for value in [*short, first]:
            for depth, control in enumerate(each for each in self._around[value.stmt] if each not in around_store):
                weight = _TOO_FEW_ELEMENTS if short else 0.3 if reads.is_known else 0.5
                self._suspect_control(control, weight * 0.9**depth, value)
        near = {each.stmt for each in [first, *first.makers, *first.operands]}
        for stmt, around in self._around.items():
            if isinstance(stmt, If):
                function = self._function_of[stmt]
                ran = near.intersection(walk([stmt]))
                feeds = any(self._is_assigned_in(stmt, each, function) for each in near)
                is_beside = function is self._function_of[first.stmt] and around[:1] == self._around[first.stmt][:1]
                weight = 1.2 if ran or feeds else 0.6 if is_beside else 0.15
                self._suspect_control(stmt, strength * weight * (1 if self._is_partly_right or too_few else 0.4), first)

    def _is_assigned_in(self, branch: If, user: Apply, function: Function) -> bool:
        """Whether the branch may assign an operand of `user`."""
        assigned = defined_in([branch])
        roots = (root for var in uses(user) for root in [var, *flow_of(function).roots(var, assigned)])
        return not assigned.isdisjoint(roots)

    def _suspect_control(self, stmt: For | If, weight: float, value: Value) -> None:
        self._suspect(stmt.loc, weight, value, steers=True)
        for loc in _deciding_lines(stmt, self._function_of[stmt]):
            self._suspect(loc, 0.6 * weight, value, steers=True)


def _deciding_lines(stmt: For | If, function: Function) -> Iterator[Loc]:
    """The lines that compute a loop's bounds or a branch's condition."""
    decided_by: Iterable[Var] = uses(stmt)
    feeders = flow_of(function).feeders(decided_by, lambda var: isinstance(var.type, ScalarType))
    return (feeder.loc for feeder in feeders)
