"""The findings about several ranks, and for a race between them, why the signals do not prevent it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from harness.card.graph import Agent
from harness.card.memory import Access
from harness.card.races import VERBS, Races, hazard, race, show_window
from harness.card.ranks.clocks import Await, Cell, Hang, SignalChange
from harness.card.ranks.host import Copying
from harness.card.ranks.order import HappensBefore, UnorderedPair
from harness.card.ranks.signals import Signals, Word
from harness.card.ranks.windows import WindowBuffer, describe_window
from harness.core.finding import Finding, Severity
from harness.ir.nodes import Loc

_OVERWRITTEN = (
    "before a window is written again, the writer must wait for a notify that follows the read, "
    "or use another buffer for each round"
)
_LISTED = 4
_OVERSHOT = "A cell can pass the value before the wait looks: wait with pld.WaitCmp.Ge"
_WIPED = "A set wipes out what others have sent: use pld.NotifyOp.AtomicAdd, or a cache line for each sender"


def wanted(wait: Await) -> str:
    return f"{wait.wanted}" if wait.exact else f"at least {wait.wanted}"


def ranks_in_words(ranks: Iterable[int | None]) -> str:
    numbers = sorted({rank for rank in ranks if rank is not None})
    return f"rank{'s' * (len(numbers) != 1)} {', '.join(map(str, numbers))}"


def _rank(event: SignalChange | Await) -> int | None:
    rank: int | None = event.by.agent.task.rank
    return rank


def races(order: HappensBefore, suspects: Sequence[UnorderedPair], finder: Races) -> Iterator[Finding]:
    """The suspects that signals leave unordered. Races within one rank go to `finder`, as on one card."""
    reported = set()
    for suspect in sorted(order.races(suspects), key=lambda each: each.severity):
        earlier, later, severity = suspect
        buffer = later.view.buffer
        key = frozenset([earlier.site.loc, later.site.loc]), buffer.name
        is_copy = isinstance(earlier.site, Copying) or isinstance(later.site, Copying)
        if not (is_copy or (isinstance(buffer, WindowBuffer) and earlier.agent.task.rank != later.agent.task.rank)):
            Races.unordered(finder, *suspect)
        elif key not in reported:
            reported.add(key)
            if isinstance(buffer, WindowBuffer) and not is_copy:
                yield race(earlier, later, severity, describe_window(buffer), _cure_of_race(order, suspect))
            else:
                yield _between_dispatches(*suspect)


def _between_dispatches(earlier: Access, later: Access, severity: Severity) -> Finding:
    who = [getattr(access.site, "words", "the host") for access in (later, earlier)]
    advice = "Give each rank its own slice, such as `y[r]`"
    if "read" in (earlier.kind, later.kind) or earlier.agent.task.rank == later.agent.task.rank:
        advice = (
            "A dispatch starts when its inputs are ready, even ahead of an earlier one to the same card, and nothing "
            "orders a write after a read or after a pl.Out. Use a fresh tensor, or declare both parameters pl.InOut"
        )
    problem = (
        f"{who[0]} {VERBS[later.kind]} {show_window(later.view)} of {later.view.buffer.name!r}, and {who[1]} "
        f"{VERBS[earlier.kind]} some of the same bytes at {earlier.site.loc}, in no fixed order. A dispatch copies the "
        "whole of each argument to its card and back, and the host waits for none"
    )
    return hazard("race.between-dispatches", earlier, later, problem, advice, severity)


def possible_hangs(order: HappensBefore) -> Iterator[Finding]:
    reported = set()
    for hang in order.clocks.hangs():
        if hang.wait.by.loc not in reported:
            reported.add(hang.wait.by.loc)
            yield hang.wait.by.loc.finding("deadlock.possible-hang", _hang(hang), cure=_cure_of_hang(hang))


def _cure_of_hang(hang: Hang) -> str:
    wait, value, change = hang
    if wait.exact and value > wait.wanted:
        return _OVERSHOT
    if change.sets and _rank(change) == _rank(wait) and change.value == 0:
        return "Clearing a cell can wipe out the next signal: clear it before you answer its sender, or subtract"
    return _WIPED if change.sets else "Subtract only on the waiting rank, after its wait"


def _hang(hang: Hang) -> str:
    wait, value, change = hang
    how = f"sets it to {change.value}" if change.sets else f"adds {change.value}"
    return (
        f"this wait ended here, but may hang on a card: {wait.by.agent.describe()} wants {wanted(wait)} in "
        f"{wait.cell}, and another schedule leaves {value} there, as rank {_rank(change)} {how} at {change.by.loc}"
    )


def unordered_sets(order: HappensBefore, signals: Signals) -> Iterator[Finding]:
    """Cells that a kernel reads as data, and whose value depends on which notify lands last."""
    reported = set()
    for buffer, words in signals.words.items():
        reads = buffer.history.log("read") if buffer.history else ()
        for word in words.values() if reads else ():
            pair = order.clocks.unordered_sets(word)
            read = pair and next(
                (each.site for each in reads if np.shares_memory(each.view.data, word.view.data)), None
            )
            if pair and read and read.loc not in reported:
                reported.add(read.loc)
                changes = " and ".join(f"rank {_rank(each)} at {each.by.loc}" for each in pair)
                message = f"{word} is changed by {changes}, in no fixed order, and is read at {read.loc}"
                yield pair[0].by.loc.finding("race.signal-sets", message, cure=_WIPED)


def negative_counters(signals: Signals) -> Iterator[Finding]:
    words = (word for words in signals.words.values() for word in words.values())
    for loc, word in {word.deferred_at: word for word in words if word.made_negative}.items():
        if loc and (use := word.made_negative):
            yield loc.finding(
                "out-of-bounds.negative-counter",
                f"rank {use.agent.task.rank} leaves {word} below 0 at {use.loc}. A deferred wait reads its cell as "
                "unsigned, so any negative value ends it at once",
                cure="Keep the counter at 0 or more",
            )


def deadlock(signals: Signals, states: Mapping[int, str], notifies: Sequence[Loc]) -> Iterator[Finding]:
    """One for each line that waits. `states` says what has become of each rank, and `notifies` are the program's."""
    by_line: dict[Loc, dict[int | None, Await]] = {}
    for wait in sorted(signals.unanswered, key=lambda each: _rank(each) or 0):
        by_line.setdefault(wait.by.loc, {}).setdefault(_rank(wait), wait)
    changes = [entry for entry in signals.log if isinstance(entry, SignalChange)]
    for loc, waits in by_line.items():
        lines = ["no rank can go on:"]
        for wait in waits.values():
            assert isinstance(wait.cell, Word)
            inside = f", in {wait.by.inside}," if wait.by.inside else ""
            lines.append(
                f"{wait.by.agent.describe()} waits at line {loc.line}{inside} for {wanted(wait)} in {wait.cell}, "
                f"which holds {wait.cell.view.data.item()}. {_senders(wait.cell, wait, changes, notifies)}"
            )
        others: dict[str, list[int]] = {}
        for rank, state in states.items():
            if rank not in waits or "core" in state:
                others.setdefault(state, []).append(rank)
        lines += [f"{ranks_in_words(ranks)}: {state}." for state, ranks in others.items()]
        yield loc.finding("deadlock.ranks", "\n".join(lines))


def _senders(word: Word, wait: Await, changes: Sequence[SignalChange], notifies: Sequence[Loc]) -> str:
    own = [change for change in changes if change.cell is word]
    if own and not wait.by.inside:
        told = dict.fromkeys(
            f"rank {_rank(each)} {'set' if each.sets else 'added to'} it at {each.by.loc}" for each in own
        )
        had = f"It has had {len(own)} signal{'s' * (len(own) > 1)}: {'; '.join(list(told)[:_LISTED])}."
        if word.view.data.item() > wait.wanted:
            return f"{had} {_OVERSHOT}."
        return f"{had} {_WIPED}." if len(own) > 1 and any(each.sets for each in own[1:]) else had
    if wait.by.inside:
        peer = word.view.buffer.allocation.copies[word.index[-1 if "ring" in wait.by.inside else 0]].rank
        return f"Rank {peer} has not come to this collective."
    allocation = word.view.buffer.allocation
    near = [each for each in changes if isinstance(each.cell, Word) and each.cell.view.buffer.allocation is allocation]
    places = ", ".join(map(str, list(dict.fromkeys(notifies))[:_LISTED]))
    peers = ranks_in_words(allocation.ranks - {word.view.buffer.rank} or allocation.ranks)
    if near:
        astray = list(dict.fromkeys(f"rank {_rank(each)} to {each.cell} at {each.by.loc}" for each in near))
        return f"Nobody has signalled it; {peers} could have. Signals went from {'; from '.join(astray[:_LISTED])}."
    return f"Nobody has signalled it; {peers} could have" + (f", at {places}." if places else ", but nothing notifies.")


def _cure_of_race(order: HappensBefore, race: UnorderedPair) -> str:
    kinds = race.earlier.kind, race.later.kind
    if "line" in kinds:
        return (
            "A scalar write, and a notify that sets, send their whole cache line back, and with "
            "--pypto-version=2026-08 small window buffers share a line. Give each its own 64 bytes, or write with a "
            "store, or notify with pld.NotifyOp.AtomicAdd"
        )
    first, second = race.earlier.agent, race.later.agent
    pairs = [(second, first), (first, second)] if kinds[0] == "read" else [(first, second), (second, first)]
    causes = [
        _cause(order, sender, receiver, changes, waits)
        for sender, receiver in pairs  # The writer first, as it is most often the one that should signal.
        for changes, waits in _handshakes(order, sender, receiver)
    ]
    if cause := next(filter(None, causes), None):
        return cause
    if "read" not in kinds:
        return "Give each rank its own part of the window, or let the second wait for a notify that follows the first"
    return f"A reader must wait for a notify that follows the write. And {_OVERWRITTEN}"


def _handshakes(order: HappensBefore, sender: Agent, receiver: Agent) -> list[tuple[list[SignalChange], list[Await]]]:
    """For each cell that the sender's rank signals and the receiver's rank waits for, those signals and waits."""
    cells: dict[Cell, tuple[list[SignalChange], list[Await]]] = {}
    for change in order.changes:
        if change.by.agent.task.rank == sender.task.rank and not change.by.inside:
            cells.setdefault(change.cell, ([], []))[0].append(change)
    for wait in order.waits:
        if wait.by.agent.task.rank == receiver.task.rank and wait.cell in cells:
            cells[wait.cell][1].append(wait)
    return [pair for pair in cells.values() if pair[1]]


def _by_another_core(signal: SignalChange, changes: Sequence[SignalChange]) -> SignalChange | None:
    """The same notify, as made by the other half or the other lane of its block."""
    agent = signal.by.agent
    for change in changes:
        other = change.by.agent
        same_place = (change.by.loc, other.task, other.block) == (signal.by.loc, agent.task, agent.block)
        if same_place and agent.core and other.core not in ("", agent.core):
            return change
    return None


def _cause(
    order: HappensBefore, sender: Agent, receiver: Agent, changes: Sequence[SignalChange], waits: Sequence[Await]
) -> str:
    """What is wrong with the handshake on one cell, if it looks meant to put these two accesses in order."""
    sent = [each for each in changes if order.before(each.by.agent, sender)]
    signal = next((each for each in changes if order.before(sender, each.by.agent)), None)
    passed = [each for each in waits if order.before(each.by.agent, receiver)]
    if signal is None:
        unordered = next((each for each in changes[len(sent) :] if each not in sent), None)
        if unordered and passed:
            return (
                f"The notify at {unordered.by.loc} is made by {unordered.by.agent.describe()}, which need not follow "
                "the access. Notify after it on the same core, or in a task that has that one in its `deps`"
            )
    if not passed or len(sent) < len(passed):
        weak = passed[-1:]
    elif signal is None:
        return f"The notify at {sent[-1].by.loc} is sent before the access. Send it after"
    else:  # The receiver is still in an earlier round. Its wait for this round may be wrong too.
        weak = [each for each in waits[: len(sent) + 1][-1:] if not order.before(signal.by.agent, each.by.agent)]
    if signal is None:
        return ""
    if weak and (other := _by_another_core(signal, changes)):
        cores = " and by ".join(sorted(each.by.agent.core for each in (signal, other)))
        return (
            f"The notify at {signal.by.loc} is made twice, by {cores}, and the wait at {weak[0].by.loc} can end before "
            "both have. Notify in a later task, or in a pl.split_aiv region and wait for the count of both lanes"
        )
    if weak:
        return (
            f"The wait at {weak[0].by.loc} wants {wanted(weak[0])} in {weak[0].cell}, which it can have without the "
            f"signal at {signal.by.loc}: an earlier round or another sender is enough. Wait for the count of all "
            "signals up to this round, or give each sender a cell of its own"
        )
    if passed:
        return (
            f"The wait at {passed[-1].by.loc} can end before that access. If the notify at {sent[-1].by.loc} should "
            f"announce it, notify after it. If the two accesses belong to different rounds: {_OVERWRITTEN}"
        )
    heard = next((each for each in waits if order.before(signal.by.agent, each.by.agent)), None)
    if heard and not order.before(receiver, heard.by.agent):
        return (
            f"The wait at {heard.by.loc} would put them in order, but it holds only {heard.by.agent.describe()}. "
            "Wait on the same core as the access, or list the waiting task in the `deps` of the other"
        )
    return ""
