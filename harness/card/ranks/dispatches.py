"""What the host's orchestrator can command: dispatches to cards, collectives over windows, and calls of sub-workers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from harness.card.graph import Agent
from harness.card.memory import Access, View, Where
from harness.card.ranks.host import Command, Copying, Session, SubWorkerCalls, check_sendable, copy_back, copy_in, link
from harness.card.ranks.reports import ranks_in_words
from harness.card.ranks.windows import WindowBuffer, WindowMemory, lay_out, same_place, window_buffer
from harness.card.scheduler import Steps
from harness.card.values import NUMPY
from harness.core.finding import Fault, Finding
from harness.ir.enums import ParamDirection
from harness.ir.nodes import Dispatch, Loc, Param, PythonFunction
from harness.ir.types import TensorType


def _is_window(value: object) -> bool:
    return isinstance(value, View) and isinstance(value.buffer, WindowBuffer)


class Dispatcher:
    def __init__(self, machine: Any, session: Session) -> None:
        self._machine = machine
        self._session = session
        self._calls = SubWorkerCalls(session.calls)
        self._commands: list[Command | Callable[[], list[Command]]] = []  # A collective's are known only at the end.
        self._allocations: dict[Where, WindowMemory] = {}
        self._used: set[int] = set()  # The ranks that something is dispatched to.
        self._unpinned = 0
        self._is_sealed = False
        self._with_windows: Loc | None = None  # The first dispatch that passes one.
        self._in_short_loop: Loc | None = None  # The first in a loop over fewer ranks than the run has.

    def allocate(self, site: Where, size: int, alignment: int) -> WindowMemory:
        """The compiler makes each statement's buffer once, ahead of the run. A loop gets the same one every time."""
        if site not in self._allocations:
            self._allocations[site] = WindowMemory("a window buffer", site.loc, size, alignment)
        allocation = self._allocations[site]
        if allocation.size != size:
            sizes = f"{allocation.size} bytes and then {size}"
            raise Fault(
                "signature.window-buffer-size",
                f"a window buffer is made once, even in a loop, so it cannot have {sizes}",
            )
        return allocation

    def dispatch(
        self,
        node: Dispatch,
        run: Callable[..., Steps],
        origins: Sequence[int | None],
        device: int | None,
        group: tuple[int, int, int] | None,
        arguments: Sequence[Any],
    ) -> None:
        """`origins` has one for each parameter that is only an output. `group` is the range of the loop over ranks."""
        count, params = self._machine.world_size, node.program.entry.params
        rank = self._unpinned % count if device is None else device
        self._unpinned += device is None
        if not 0 <= rank < count:
            raise Fault("out-of-bounds.device", f"there is no device {rank}: the DistributedConfig has {count} ranks")
        self._used.add(rank)
        if group and len(range(*group)) < count:
            self._in_short_loop = self._in_short_loop or node.loc
        values = [self._argument(rank, param, value) for param, value in zip(params, arguments, strict=True)]
        for window in filter(_is_window, values):
            self._with_windows = self._with_windows or node.loc
            window_buffer(window).allocation.ranks.update(set(range(*group)) & set(range(count)) if group else [rank])
        steps = partial(self._run_on_card, node, run, origins, rank, values)
        self._add(node.loc, rank, steps, [param.direction for param in params], values)

    def _add(
        self, loc: Loc, rank: int | None, steps: Any, directions: Sequence[ParamDirection], values: Sequence[Any]
    ) -> None:
        pairs = [pair for pair in zip(directions, values, strict=True) if isinstance(pair[1], View)]
        reads, writes, updates = (
            [view for direction, view in pairs if direction is wanted and not _is_window(view)]
            for wanted in (ParamDirection.In, ParamDirection.Out, ParamDirection.InOut)
        )
        windows = [window_buffer(view).allocation for view in filter(_is_window, values)]
        self._commands.append(Command(loc, rank, steps, self._machine.host_moment(), reads, updates, writes, windows))

    def _argument(self, rank: int, param: Param, value: Any) -> Any:
        if not isinstance(value, View):
            return value
        check_sendable(value, param.var.name)
        if _is_window(value):
            return _as_declared(value, param.var.type)
        if shards := self._session.resident.get(value.buffer.name):
            size = value.buffer.data.nbytes // len(shards)
            held = set(shards[value.start // size : -(-(value.start + value.data.nbytes) // size)])
            if held != {rank}:
                where = f"lies on {ranks_in_words(held)}, and is passed to rank {rank}"
                raise Fault(
                    "signature.resident-on-other-rank",
                    f"this part of the resident tensor {value.buffer.name!r} {where}",
                )
        return value

    def _run_on_card(
        self, node: Dispatch, run: Callable[..., Steps], origins: Sequence[int | None], rank: int, values: Sequence[Any]
    ) -> Steps:
        machine, entry, written = self._machine, node.program.entry, node.program.written
        words = f"the dispatch of {entry.name!r} to rank {rank}"
        site, staged = Copying(node.loc, words), []
        for param, origin, value in zip(entry.params, origins, values, strict=True):
            if _is_window(value):
                value = self._on_rank(value, rank)
                if value.buffer.name == window_buffer(value).allocation.name:
                    value.buffer.name = param.var.name
            elif isinstance(value, View):
                origin = None if value.buffer.name in self._session.resident else origin
                value = copy_in(machine, site, value, param.var.name, param.var in written, origin)
            staged.append(value)
        pairs = combinations([each for each in staged if isinstance(each, View) and each.buffer.copy_of], 2)
        if any(a.buffer.history != b.buffer.history and np.may_share_memory(a.data, b.data) for a, b in pairs):
            machine.batches = False  # A batch would not see that it reads through one what it stores through the other.
        yield from run(machine, *staged)
        yield from machine.join_tasks()
        for param, value, inner in zip(entry.params, values, staged, strict=True):
            if param.var in written and not _is_window(value):
                copy_back(machine, Copying(node.loc, words, inner.buffer), value, inner)

    def _on_rank(self, window: View, rank: int) -> View:
        buffer = window_buffer(window).allocation.on_rank(rank)
        buffer.records = None  # Each dispatch starts with no writer on record.
        return same_place(window, buffer)

    def collective(self, loc: Loc, steps: Callable[..., Steps], windows: Sequence[View]) -> None:
        """A dispatch to each rank of the windows' group, which runs `steps` on that rank's copies of them."""
        allocations = [window_buffer(each).allocation for each in windows]
        if len(set(allocations)) < len(allocations):
            raise Fault(
                "syntax.collective-shares-buffer", "on the host, each window of a collective needs a buffer of its own"
            )
        host = self._machine.host_moment()

        def on_card(rank: int) -> Steps:
            self._machine.agent = Agent(self._machine.agent.task)
            yield from steps(*(self._on_rank(each, rank) for each in windows))
            yield from self._machine.join_tasks()

        def commands() -> list[Command]:
            group = set().union(*(each.ranks for each in allocations))
            if not group:
                message = (
                    "the compiler takes a collective's ranks from the dispatches that are given its windows, and "
                    f"none is given {allocations[-1].name!r}. Pass it to a function that runs on each rank"
                )
                self._machine.report(loc.finding("syntax.collective-without-ranks", message))
                group = set(range(self._machine.world_size))
            for allocation in allocations:
                allocation.ranks = set(group)
            return [Command(loc, rank, partial(on_card, rank), host, windows=allocations) for rank in sorted(group)]

        self._commands.append(commands)

    def sub_worker(self, loc: Loc, worker: PythonFunction, values: Sequence[Any]) -> None:
        machine, site = self._machine, Copying(loc, f"the sub-worker {worker.name!r}")
        pairs = [pair for pair in zip(worker.directions, values, strict=True) if isinstance(pair[1], View)]
        if any(_is_window(view) for _, view in pairs):
            raise Fault("signature.window-on-host", "a sub-worker runs on the host, and cannot reach a window")

        def steps() -> Steps:
            for direction, view in pairs:
                if direction is not ParamDirection.Out and view.buffer.history:
                    machine.races.read(Access("read", view, machine.agent, site, None), view.buffer.history)
                    if view.origins() is not None:
                        message = f"{site.words} is given {view.name}, of which some elements are undefined"
                        machine.report(loc.finding("uninitialized.sub-worker", message, "warning"))
            self._calls.make(worker, self._session.callbacks.get(worker.name), values)
            for direction, view in pairs:
                if direction is not ParamDirection.In:
                    copy_back(machine, site, view, None)
            yield from ()

        self._add(loc, None, steps, worker.directions, values)

    def seal(self) -> list[Command]:
        """When the host's orchestrator has ended: every command, with its edges, and memory for the windows."""
        commands = [command for each in self._commands for command in ([each] if isinstance(each, Command) else each())]
        self._used.update(command.rank for command in commands if command.rank is not None)
        for key, allocation in self._by_key():
            if allocation.ranks:
                allocation.make_copies(self._session.windows.get(key))
        lay_out(self._allocations.values())
        link(commands)
        self._is_sealed = True
        return commands

    def _by_key(self) -> Iterator[tuple[str, WindowMemory]]:
        return ((f"{number} {each.name}", each) for number, each in enumerate(self._allocations.values()))

    def keep_windows(self) -> None:
        self._session.left.update({key: [copy.data for copy in each.copies] for key, each in self._by_key()})

    def idle_ranks(self) -> list[int]:
        return [rank for rank in range(self._machine.world_size) if rank not in self._used]

    def findings(self, stopped: bool) -> Iterator[Finding]:
        """A rank with no work does harm if another needs it, which stops the run. And with windows, upstream calls a
        loop over too few ranks undefined.
        """
        loc, idle = self._in_short_loop or self._with_windows, self.idle_ranks()
        if loc and idle and self._is_sealed:
            message = (
                f"the DistributedConfig has {self._machine.world_size} ranks, and the host never dispatches anything "
                f"to {ranks_in_words(idle)}. Loop over `pl.range(pld.world_size())`, or name fewer devices"
            )
            is_error = self._with_windows and (stopped or self._in_short_loop)
            yield loc.finding("deadlock.idle-rank", message, "error" if is_error else "warning")


def _as_declared(window: View, declared: TensorType) -> View:
    """A card is told only where a window starts. It takes the shape from its parameter, where that has one."""
    shape: Any = declared.shape
    if len(shape) == len(window.shape):
        shape = tuple(given if extent is None else extent for extent, given in zip(shape, window.shape, strict=True))
    elif shape.count(None) == 1:
        rest = math.prod(extent for extent in shape if extent is not None)
        shape = tuple(window.data.size // rest if extent is None else extent for extent in shape)
    elif None in shape:
        raise Fault("signature.window-shape", f"a window of shape {list(window.shape)} cannot be passed as {declared}")
    if shape == window.shape:
        return window
    itemsize = NUMPY[declared.dtype].itemsize
    return window_buffer(window).allocation.window(shape, window.data.dtype, itemsize, window.start)
