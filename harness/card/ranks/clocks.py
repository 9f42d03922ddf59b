"""What every schedule of a run has in common, worked out from the one schedule that we ran.

A run is a graph of steps. Its edges are the order that the program fixes: one core's statements, and the edges
between tasks. Some steps change a signal cell, and some wait for one. A wait adds order, but not simply to the
signals that happened to end it here. Step X is before a wait only if the wait cannot end while X is held back, and
with X all that must follow X.

Each step has a vector clock, which says which steps are before it in every schedule. The clocks start from what our
own schedule shows, and are lowered until each wait allows for every signal that may reach it. They are then safe. Take
any schedule, and the first wait in it that ends before a step of its clock. Every signal that it saw kept to its own
clock, so `_needs` weighed that set of signals, and cannot have put that step in the clock.

For cells that only grow, and waits for "at least", the clocks are exact. With sets, subtractions or equalities they
may leave out order that exists, which can cause a false alarm and cannot hide a race.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Clock = NDArray[np.int32]  # For each chain of steps, how many of its steps are before this one, or are this one.


@dataclass(eq=False)
class Cell:
    """One signal word of one rank."""

    initial: int = 0


@dataclass(eq=False)
class SignalChange:
    cell: Cell
    value: int
    sets: bool  # Otherwise it adds.
    by: Any = None  # For whoever reports it.


@dataclass(eq=False)
class Await:
    cell: Cell
    wanted: int
    exact: bool  # Otherwise any greater value ends it too.
    by: Any = None

    def accepts(self, value: int) -> bool:
        return value == self.wanted if self.exact else value >= self.wanted


class Hang(NamedTuple):
    """In some schedule the cell may be left at `value`, which does not end `wait`, and `change` is a cause."""

    wait: Await
    value: int
    change: SignalChange


@dataclass
class _Sender:
    """The changes that the steps of one chain make to one cell, in order."""

    chain: int
    steps: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # Of those steps in their chain, from 1.
    changes: list[SignalChange] = field(default_factory=list)
    sets: list[int] = field(default_factory=list)  # Which of the changes are sets.
    # By direction: how far the first n changes push the cell up (1), and how far down (-1). Sets count as nothing.
    pushed: dict[int, list[int]] = field(default_factory=lambda: {1: [0], -1: [0]})

    def append(self, step: int, place: int, change: SignalChange) -> None:
        if change.sets:
            self.sets.append(len(self.steps))
        self.steps.append(step)
        self.places.append(place)
        self.changes.append(change)
        for direction, totals in self.pushed.items():
            totals.append(totals[-1] + (0 if change.sets else max(0, direction * change.value)))

    def total(self, direction: int, start: int, stop: int) -> int:
        totals = self.pushed[direction]
        return totals[stop] - totals[start] if start < stop else 0


class _Visible(NamedTuple):
    """A sender's changes as one wait sees them: the first `sure` have come, and those up to `possible` may have."""

    sender: _Sender
    sure: int
    possible: int


class _Base(NamedTuple):
    """A value that the adds start from: that of a set at `step`, or with no step the cell's first value."""

    value: int
    step: int | None = None
    change: SignalChange | None = None


class Clocks:
    """Add the steps in an order in which they ran, then `settle`, then ask."""

    def __init__(self) -> None:
        self._after: list[Sequence[int]] = []
        self._events: list[Sequence[SignalChange] | Await] = []
        self._chain: list[int] = []
        self._place: list[int] = []
        self._senders: dict[Cell, dict[int, _Sender]] = {}
        self._clocks: list[Clock] = []

    def add(self, after: Sequence[int], event: Sequence[SignalChange] | Await) -> int:
        """A step that follows the steps `after`, and makes some changes or ends a wait. Returns its number."""
        self._after.append(after)
        self._events.append(event)
        return len(self._after) - 1

    def before(self, first: int, second: int) -> bool:
        """Whether `first` is `second`, or comes before it in every schedule."""
        return bool(self._clocks[second][self._chain[first]] >= self._place[first])

    def which_follow(self, steps: Sequence[int | None]) -> Callable[[int], NDArray[np.bool_]]:
        """`before` for many steps at once: the result says which of `steps` follow a step. None follows nothing."""
        nothing = np.zeros_like(self._clocks[0])
        by_chain = np.array([nothing if step is None else self._clocks[step] for step in steps]).T.copy()
        return lambda first: by_chain[self._chain[first]] >= self._place[first]

    def most_at_once(self, steps: Iterable[int]) -> int:
        """No more than this many of `steps` are in no order with each other."""
        return len({self._chain[step] for step in steps})

    def settle(self, check_time: Callable[[], None]) -> None:
        chains = self._string_chains()
        lowered = True
        while lowered:
            check_time()
            lowered = False
            for step, event in enumerate(self._events):
                clock = self._joined(self._clocks, step, chains)
                if isinstance(event, Await):
                    clock = np.maximum(clock, self._needs(step, event, clock))
                clock[self._chain[step]] = self._place[step]
                if step == len(self._clocks):
                    self._clocks.append(clock)
                    lowered = True
                elif clock.tobytes() != self._clocks[step].tobytes():
                    self._clocks[step] = clock
                    lowered = True

    def _joined(self, clocks: list[Clock], step: int, width: int) -> Clock:
        clock = np.zeros(width, np.int32)
        for earlier in self._after[step]:
            known = clock[: len(clocks[earlier])]
            np.maximum(known, clocks[earlier], out=known)
        return clock

    def _string_chains(self) -> int:
        """Put each step at the end of a chain whose last step it follows. Clocks are as wide as there are chains."""
        lengths: Clock = np.zeros(0, np.int32)
        clocks: list[Clock] = []
        for step, event in enumerate(self._events):
            clock = self._joined(clocks, step, len(lengths) + 1)
            ends = (self._chain[each] for each in self._after[step] if self._place[each] == lengths[self._chain[each]])
            chain = next(ends, None)
            if chain is None:
                lengths = np.append(lengths, np.int32(0))
                chain = int((clock == lengths).argmax())
                lengths = lengths if chain == len(lengths) - 1 else lengths[:-1]
            lengths[chain] += 1
            clock[chain] = place = int(lengths[chain])
            clocks.append(clock)
            self._chain.append(chain)
            self._place.append(place)
            for change in () if isinstance(event, Await) else event:
                senders = self._senders.setdefault(change.cell, {})
                (senders.get(chain) or senders.setdefault(chain, _Sender(chain))).append(step, place, change)
        return len(lengths)

    def _not_after(self, sender: _Sender, step: int | None) -> int:
        """How many of the sender's changes need not follow `step`. One that has no clock yet follows everything."""
        if step is None:
            return 0
        clocks, chain, place = self._clocks, self._chain[step], self._place[step]
        return bisect_left(sender.steps, True, key=lambda each: each >= len(clocks) or clocks[each][chain] >= place)

    def _wiped(self, sender: _Sender, base: _Base) -> int:
        """How many of the sender's changes surely come before the set, and so are lost."""
        return 0 if base.step is None else bisect_right(sender.places, self._clocks[base.step][sender.chain])

    def _last_sets(self, cell: Cell, spans: list[_Visible]) -> list[_Base]:
        """The values that the adds may start from: each set that has surely come, and that may have come last."""
        latest = [
            _set_at(sender, sender.sets[count - 1])
            for sender, sure, _ in spans
            if (count := bisect_left(sender.sets, sure))
        ]
        steps = [base.step for base in latest if base.step is not None]
        overwritten = {step for step in steps for other in steps if other != step and self.before(step, other)}
        return [base for base in latest if base.step not in overwritten] or [_Base(cell.initial)]

    def _needs(self, step: int, wait: Await, clock: Clock) -> Clock:
        """What is before the end of a wait, however it ends. `clock` has what is before its start."""
        spans = [
            _Visible(sender, bisect_right(sender.places, clock[sender.chain]), self._not_after(sender, step))
            for sender in self._senders.get(wait.cell, {}).values()
        ]
        ways = [self._way(wait, base, spans, clock) for base in self._last_sets(wait.cell, spans)]
        for span in spans:
            for base in _open_sets(span):
                assert base.step is not None
                ways.append(self._way(wait, base, spans, self._clocks[base.step]))
                if ways[-1] is self._clocks[base.step]:  # It needs no add, so the sender's later sets only need more.
                    break
        possible = [way for way in ways if way is not None]
        if not possible:  # A store of another width ended it, which is not followed.
            return clock
        return possible[0] if len(possible) == 1 else np.minimum.reduce(possible)

    def _way(self, wait: Await, base: _Base, spans: list[_Visible], clock: Clock) -> Clock | None:
        """`clock`, with what the adds need that bring the cell from `base` to the wanted value. None if they cannot."""
        for direction in (1, -1) if wait.exact else (1,):
            missing = direction * (wait.wanted - base.value)
            starts = [self._wiped(span.sender, base) for span in spans]
            for (sender, sure, _), start in zip(spans, starts, strict=True):
                missing -= sender.total(direction, start, sure)
                missing += sender.total(-direction, self._not_after(sender, base.step), sure)
            if missing <= 0:
                continue
            steps, amounts = [], []
            for (sender, sure, possible), start in zip(spans, starts, strict=True):
                first, totals = max(sure, start), sender.pushed[direction]
                enough = bisect_left(totals, totals[first] + missing)
                steps += sender.steps[first : min(possible, enough)]
                amounts += [totals[each + 1] - totals[each] for each in range(first, min(possible, enough))]
            if sum(amounts) < missing:
                return None
            clock = np.maximum(clock, _earliest([self._clocks[each] for each in steps], amounts, missing))
        return clock

    def hangs(self) -> Iterator[Hang]:
        """The waits that ended here, and may not end in another schedule.

        In a schedule that hangs, take the stuck wait that came first in ours. All that we ran before it has happened,
        and perhaps some of what we ran later. So it is enough to ask what those changes can leave in its cell.
        """
        for step, wait in enumerate(self._events):
            if not isinstance(wait, Await):
                continue
            senders = self._senders.get(wait.cell, {}).values()
            if wait.exact or any(sender.sets or sender.pushed[-1][-1] for sender in senders):
                spans = [_Visible(each, bisect_left(each.steps, step), self._not_after(each, step)) for each in senders]
                if hang := self._hang(wait, spans):
                    yield hang

    def _hang(self, wait: Await, spans: list[_Visible]) -> Hang | None:
        for base in (*self._last_sets(wait.cell, spans), *(each for span in spans for each in _open_sets(span))):
            for direction in (-1, 1) if wait.exact else (-1,):
                value = base.value
                for sender, sure, possible in spans:
                    value += direction * sender.total(direction, self._wiped(sender, base), possible)
                    value -= direction * sender.total(-direction, self._not_after(sender, base.step), sure)
                if not wait.accepts(value):
                    late = [change for sender, sure, possible in spans for change in sender.changes[sure:possible]]
                    harmful = [change for change in late if not change.sets and direction * change.value > 0]
                    early = (sender.changes[sure - 1] for sender, sure, _ in spans if sure)
                    return Hang(wait, value, next(filter(None, (*harmful, base.change, *late, *early))))
        return None

    def unordered_sets(self, cell: Cell) -> tuple[SignalChange, SignalChange] | None:
        """A set, and another change of the cell that may come before or after it and then leave another value."""
        senders = self._senders.get(cell, {}).values()
        for base in (_set_at(sender, index) for sender in senders for index in sender.sets):
            for sender in senders:
                for change in sender.changes[self._wiped(sender, base) : self._not_after(sender, base.step)]:
                    if base.change and change.value != (base.value if change.sets else 0):
                        return base.change, change
        return None


def _set_at(sender: _Sender, index: int) -> _Base:
    return _Base(sender.changes[index].value, sender.steps[index], sender.changes[index])


def _open_sets(span: _Visible) -> Iterator[_Base]:
    sender, sure, possible = span
    for position in range(bisect_left(sender.sets, sure), bisect_left(sender.sets, possible)):
        yield _set_at(sender, sender.sets[position])


def _earliest(clocks: list[Clock], amounts: list[int], missing: int) -> Clock:
    """For each chain, how far it must have come before adds worth `missing` can have been sent."""
    if len(clocks) == 1:
        return clocks[0]
    table = np.array(clocks)
    order = table.argsort(axis=0)
    enough = (np.array(amounts)[order].cumsum(axis=0) >= missing).argmax(axis=0)
    chains = np.arange(table.shape[1])
    earliest: Clock = table[order[enough, chains], chains]
    return earliest
