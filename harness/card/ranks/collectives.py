"""The collectives, each as the loads, stores and signals that one rank makes for it.

They keep upstream's barriers, because those decide what a collective orders. A broadcast, for one, has a barrier before
the ranks read the root's window and none after, so the root must not overwrite it at once. Upstream also cuts large
data into chunks, which changes no result and no order, and is left out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from harness.card.memory import View, Where
from harness.card.ranks.windows import describe_window, on_peer, window_buffer
from harness.card.scheduler import Steps
from harness.card.values import Data, Extents, Partial, track
from harness.core.finding import Fault
from harness.ir.nodes import Loc

Combine = Callable[[Data, Data], Data]


def _row(view: View, row: int, rows: int = 1) -> View:
    return view.window((row, 0), (rows, view.shape[1]))


def _entry(counts: View, rank: int) -> View:
    axes = len(counts.shape)
    return counts.window((rank, 0)[:axes], (1,) * axes)


def _place(view: View) -> str:
    return f"{describe_window(window_buffer(view))} from byte {view.start}"


class CollectiveCall(NamedTuple):
    """All that the ranks must agree on in one collective."""

    name: str
    options: tuple[str, ...]
    target: View | None

    def __str__(self) -> str:
        target = self.target
        shown = [f"{target.buffer.name}{list(target.valid or target.shape)}"] if target else []
        return f"{self.name}({', '.join([*shown, *self.options])})"

    @property
    def memory(self) -> tuple[object, ...] | None:
        """Where the target lies. Its name does not count, as each rank may run a function of its own."""
        target = self.target
        return (window_buffer(target).allocation, target.start, target.data.dtype) if target else None

    @property
    def form(self) -> tuple[object, ...]:
        return self.name, self.options, self.target and (self.target.shape, self.target.valid or self.target.shape)


class _FirstCaller(NamedTuple):
    """The first rank to come to a collective."""

    call: CollectiveCall
    rank: int | None
    loc: Loc


class Collective:
    """One rank's part in one call. Its methods are the collectives."""

    def __init__(self, machine: Any, site: Where, store_id: int, signal: View, call: CollectiveCall) -> None:
        self._machine, self._site, self._store_id, self._signal = machine, site, store_id, signal
        self._words = str(call)
        buffer = window_buffer(signal)
        self._me, self.count = buffer.member, len(buffer.allocation.copies)
        self._others = [peer for peer in range(self.count) if peer != self._me]
        self._barriers: Counter[int | None] = Counter()  # How many there have been on each row of the signal.
        self._check_turn(call)

    def _check_turn(self, call: CollectiveCall) -> None:
        """The ranks' nth collectives on one signal meet each other, whatever they are."""
        buffer, start = window_buffer(self._signal), self._signal.start
        calls = self._machine.collective_calls.setdefault((buffer.allocation, start), [])
        number = self._machine.collectives_begun[buffer, start]
        self._machine.collectives_begun[buffer, start] += 1
        if number == len(calls):
            calls.append(_FirstCaller(call, buffer.rank, self._site.loc))
        theirs, rank, loc = calls[number]
        if (call.form, call.memory) == (theirs.form, theirs.memory):
            return
        places = ""
        if call.form == theirs.form and call.target and theirs.target:
            places = f" One is on {_place(call.target)}, and the other on {_place(theirs.target)}."
        raise Fault(
            "deadlock.collectives-differ",
            f"as collective number {number + 1} on the signal {buffer.name!r}, rank {buffer.rank} calls {call}, but "
            f"rank {rank} calls {theirs} at {loc}.{places} They would hang, or mix their data: every rank must call "
            "the same collectives in the same order, on the same windows, with the same shapes",
        )

    def _cell(self, row: int | None, rank: int) -> Extents:
        """A ring has a row of cells for each round. Any other collective has a row for each rank."""
        return (row, rank) if row is not None else (rank, 0)[: len(self._signal.shape)]

    def _announce(self, row: int | None) -> None:
        self._barriers[row] += 1
        cell = self._cell(row, self._me)
        for peer in self._others:
            self._machine.signals.notify(self._site, self._signal, peer, cell, 1, False, self._words)

    def _deferred_barrier(self) -> Steps:
        """The rest of a barrier that has been announced."""
        for peer in self._others:
            cell = self._cell(None, peer)
            yield from self._machine.signals.deferred_wait(self._site, self._signal, cell, self._barriers[None])
        self._clear()

    def _barrier(self, row: int | None = None) -> Steps:
        signals, site, name = self._machine.signals, self._site, self._words
        self._announce(row)
        for peer in self._others:
            yield from signals.wait(site, self._signal, self._cell(row, peer), self._barriers[row], False, name)

    def _clear(self) -> None:
        """Take this call's counts off the cells again, so that the next call can use the same signal."""
        for row, count in self._barriers.items():
            for peer in self._others:
                cell = self._cell(row, peer)
                self._machine.signals.notify(self._site, self._signal, self._me, cell, -count, False, self._words)

    def _read(self, view: View) -> Partial:
        return track(view.read(self._machine, self._site))

    def _write(self, view: View, tile: Partial) -> None:
        view.write(self._machine, self._site, tile.data, tile.undef, self._store_id)

    def _reduced(self, view: View, peers: list[int], combine: Combine) -> Partial:
        """This rank's own part first, and then its peers' in order. Each step rounds to the window's dtype."""
        total = self._read(view)
        for peer in peers:
            part = self._read(on_peer(view, peer))
            total = Partial(combine(total.data, part.data), total.valid, np.maximum(total.undef, part.undef))
        return total

    def barrier(self) -> Steps:
        yield from self._barrier()
        self._clear()

    def allreduce(self, target: View, combine: Combine) -> Steps:
        valid = target.window((0,) * len(target.shape), target.valid or target.shape)
        yield from self._barrier()
        total = self._reduced(valid, self._others, combine)
        yield from self._barrier()
        self._write(valid, total)
        self._clear()

    def ring_allreduce(self, target: View, combine: Combine, on_host: bool) -> Steps:
        """Each rank pulls a segment a round from the rank behind it: first to reduce them, and then to spread them."""
        count, size = self.count, int(np.prod(target.valid or target.shape))
        if on_host and size % count:
            raise Fault("signature.ring-size", f"on the host a ring needs a multiple of {count} elements, not {size}")
        flat = target.reinterpreted((target.data.size,), target.data.dtype)
        unit = 16 if target.data.itemsize == 2 else 1  # Segments of FP16 start at whole blocks of 32 bytes.
        edges = [min(size, -(-(index * size // count) // unit) * unit) for index in range(count)] + [size]
        segments = [flat.window((start,), (stop - start,)) for start, stop in pairwise(edges)]
        behind, rounds = (self._me - 1) % count, 2 * (count - 1)
        for row in range(rounds):
            segment = segments[(self._me - row - 2) % count]
            yield from self._barrier(row)
            if row < count - 1:
                tile = self._reduced(segment, [behind], combine)
            else:
                tile = self._read(on_peer(segment, behind))
            if not on_host:
                yield from self._barrier(row)
            self._write(segment, tile)
        if on_host and rounds:
            yield from self._barrier(rounds)
        self._clear()

    def broadcast(self, target: View, root: int) -> Steps:
        source = on_peer(target, root)
        yield from self._barrier()
        if root != self._me:
            self._write(target, self._read(source))
        self._clear()

    def reduce_scatter(self, target: View, combine: Combine) -> Steps:
        yield from self.allreduce(_row(target, self._me), combine)

    def allgather(self, source: View, target: View, waits_for_peers: bool, defers: bool) -> Steps:
        if waits_for_peers:
            yield from self._barrier()
        for peer in range(self.count):
            self._write(on_peer(_row(target, self._me), peer), self._read(source))
        if defers:
            self._announce(None)
            self._machine.core.job.deferred.append(self._deferred_barrier())
        else:
            yield from self.barrier()

    def all_to_all(self, source: View, target: View) -> Steps:
        for peer in range(self.count):
            self._write(on_peer(_row(target, self._me), peer), self._read(_row(source, peer)))
        yield from self.barrier()

    def all_to_all_v(self, source: View, target: View, send_counts: View, recv_counts: View, whole: bool) -> Steps:
        """With `whole`, a block is sent whatever its count is, and whether or not its receiver is ready."""
        if not whole:
            yield from self._barrier()
        rows = target.shape[0] // self.count
        for peer in range(self.count):
            count = self._read(_entry(send_counts, peer)).defined("a count of rows").item()
            count = min(count if whole else max(count, 0), rows)
            self._machine.signals.notify(self._site, recv_counts, peer, (self._me, 0), count, True, self._words)
            if sent := rows if whole else count:
                self._write(
                    on_peer(_row(target, self._me * rows, sent), peer), self._read(_row(source, peer * rows, sent))
                )
        yield from self.barrier()

    def indexed_all_to_all_v(
        self, source: View, target: View, send_counts: View, recv_counts: View, index: View
    ) -> Steps:
        """Each rank reads its peers' counts, so those must be ready before the call and kept until its end."""
        capacity, counts = index.shape[1], ((self.count,), (self.count, 1))
        fits = index.shape[0] == self.count and target.shape == (self.count * capacity, source.shape[1])
        if not (fits and send_counts.shape in counts and recv_counts.shape in counts):
            raise Fault(
                "signature.collective",
                f"{self.count} ranks need an `index` of [{self.count}, C], a `target` of [{self.count} * C, "
                f"{source.shape[1]}], and one count for each rank",
            )
        yield from self._barrier()
        for peer in range(self.count):
            count = self._read(_entry(send_counts, peer)).defined("a count of rows").item()
            if not 0 <= count <= capacity:
                raise Fault("out-of-bounds.row-count", f"a count of rows is from 0 to {capacity}, not {count}")
            rows = self._read(index.window((peer, 0), (1, count))).defined("an index")[0].tolist() if count else []
            for slot, row in enumerate(rows, self._me * capacity):
                self._write(on_peer(_row(target, slot), peer), self._read(_row(source, row)))
            self._write(_entry(recv_counts, peer), self._read(on_peer(_entry(send_counts, self._me), peer)))
        yield from self.barrier()
