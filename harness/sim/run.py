"""One run of a lowered program, from arrays to arrays and findings."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from harness.card.graph import Graph
from harness.card.host import Resident, resident_buffers
from harness.card.machine import Machine, UncheckedMachine
from harness.card.memory import Buffer, View, zeros
from harness.card.races import order_of_adds
from harness.card.ranks.cards import Cards
from harness.card.ranks.host import Session
from harness.card.rings import Rings
from harness.card.scheduler import Deadlock
from harness.card.threads import Threads, libraries, one_blas_thread
from harness.card.undefined import Origins, UndefinedSource
from harness.card.values import Data
from harness.core.config import RunConfig
from harness.core.dtypes import DataType
from harness.core.engine import Purpose
from harness.core.finding import CaseError, Fault, Finding, Related
from harness.core.host import keep_freed_memory, share_of_cores
from harness.core.rings import resolve_rings
from harness.ir.enums import FunctionType
from harness.ir.nodes import Loc, Param, Program, Var
from harness.ir.types import TensorType
from harness.ops.deadline import NEVER, Deadline, uncollected
from harness.sim.listeners import Listener, RunView, dispatcher_of, taking_turns
from harness.sim.lower import Lowered, Lowering, positions

libraries("blas")  # With the imports, so that the processes that are forked from this one need not look again.


class Control:
    """Lets another thread change how many threads a series of runs may use, and stop them."""

    def __init__(self, threads: int) -> None:
        self.threads = Threads(threads)
        self._running: Machine | None = None
        self._is_stopped = False

    @contextmanager
    def of(self, machine: Machine) -> Iterator[None]:
        self._running, machine.threads = machine, self.threads
        if self._is_stopped:
            self.stop()
        try:
            yield
        finally:
            self._running = None
            self.threads.close()

    def stop(self) -> None:
        """The present run and every later one end as at their timeout."""
        self._is_stopped = True
        if machine := self._running:
            machine.deadline = -math.inf


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Everything that says how a program runs, apart from its arguments."""

    config: RunConfig  # The runtime, its rings, the ranks, the timeout and the switch for shortcuts.
    purpose: Purpose = "test"
    listeners: tuple[Listener, ...] = ()
    precision: Callable[[Program, Lowering], Lowered] = Lowered  # Lowers the program: as a card computes, or wide.
    rounded_sums: Mapping[Loc, DataType] = field(default_factory=dict)  # Atomic adds that first round what they find.
    races: bool = True  # Whether to look for races. Without that, the task graph of one card is not built either.
    cleared: frozenset[UndefinedSource] = frozenset()  # Memory from these sources holds zeros, and is not undefined.
    session: Session = field(default_factory=Session)  # What the host keeps between runs.
    control: Control | None = None  # If None, the run may use as many threads as torch, which has a worker's share.

    @property
    def shortcuts(self) -> bool:
        """Whether quicker ways to the same result may be taken."""
        return not self.config.no_shortcuts

    def for_rerun(self, timeout: float | None = None, **changes: Any) -> RunOptions:
        """The options of a run of our own. It has no listeners but those given, and leaves the session's windows."""
        silent = replace(
            self,
            config=replace(self.config, case_timeout=timeout) if timeout else self.config,
            purpose="rerun" if self.purpose == "test" else self.purpose,
            listeners=(),
            session=replace(self.session, left={}),
        )
        return replace(silent, **changes)


@dataclass
class Finished:
    arguments: list[Any]  # A view for each tensor that the entry takes.
    returned: tuple[Any, ...]
    findings: list[Finding]
    tasks: int
    origins: Origins
    notes: list[Finding]  # True of the run, and faults only on request: the outputs whose bits depend on an order.


class Executable:
    """A program that has passed its checks, and the Python code that it has been lowered to."""

    def __init__(self, program: Program, deadline: Deadline = NEVER) -> None:
        self.program = program
        first = Lowering()
        self._lowered = {first: Lowered(program, first, deadline)}  # Lowering's limits belong to the compile.

    def lowered(self, options: RunOptions) -> Lowered:
        lowering = Lowering(dispatcher_of(options.listeners).wanted, options.cleared, options.shortcuts)
        if options.precision is not Lowered:
            return options.precision(self.program, lowering)
        if lowering not in self._lowered:
            self._lowered[lowering] = Lowered(self.program, lowering)
        return self._lowered[lowering]


class UndefinedUse(CaseError):
    """The run stopped where undefined memory was to decide an address or a branch."""

    use: Finding
    source: UndefinedSource


def run(executable: Executable, arguments: Sequence[Data | Resident | int | float], options: RunOptions) -> Finished:
    """The arrays are left as they are. Raises `CaseError` if the program cannot run to its end."""
    with taking_turns(options.listeners):
        return run_lowered(executable.lowered(options), arguments, options)


def run_lowered(lowered: Lowered, arguments: Sequence[Any], options: RunOptions) -> Finished:
    program = lowered.program
    machine = _machine(program, options)
    machine.rounded_sums = options.rounded_sums
    on_card = resident_buffers(program, arguments, lowered.origins, lowered.element)
    values = [_staged(lowered, on_card, *pair) for pair in zip(program.entry.params, arguments, strict=True)]
    for listener in options.listeners:
        listener.started(RunView(machine), program)
    returned = None
    keep_freed_memory()
    control = options.control or Control(min(torch.get_num_threads(), share_of_cores()))
    with uncollected(), control.of(machine):
        try:
            returned, stopped, origin = _to_its_end(lowered, machine, values)
            findings = [*stopped, *machine.findings(program.entry.loc, bool(stopped))]
            notes = [] if stopped else _unsteady_outputs(machine, [*values, *(returned or ())])
        finally:
            machine.release([each.buffer for each in (*values, *(returned or ())) if isinstance(each, View)])
    if origin:
        stop = UndefinedUse(findings)
        stop.use, stop.source = stopped[-1], lowered.origins.source(origin)
        raise stop
    if stopped:
        raise CaseError(findings)
    for listener in options.listeners:
        listener.ended(RunView(machine))
    if options.config.deterministic:
        findings, notes = [*findings, *notes], []
    return Finished(values, returned or (), findings, machine.tasks, lowered.origins, notes)


def _unsteady_outputs(machine: Machine, values: Sequence[Any]) -> list[Finding]:
    histories = {each.buffer: each.buffer.history for each in values if isinstance(each, View)}
    pairs = {buffer.name: machine.still_unordered(history.unsteady) for buffer, history in histories.items() if history}
    return [order_of_adds(name, unordered) for name, unordered in pairs.items() if unordered]


def _machine(program: Program, options: RunOptions) -> Machine:
    config, events = options.config, dispatcher_of(options.listeners)
    if program.on_host:
        return Cards(program, config, events, options.races, options.session)
    rings = Rings(config.runtime or "", resolve_rings(config))
    return (Machine if options.races else UncheckedMachine)(rings, config.case_timeout, events, program.arch, Graph())


def _to_its_end(lowered: Lowered, machine: Machine, values: Sequence[Any]) -> tuple[Any, list[Finding], int]:
    """What the entry returns. Or else why the run stopped, and the origin of the undefined memory that stopped it."""
    try:
        with np.errstate(all="ignore"), one_blas_thread() if lowered.multiplies else nullcontext():
            returned = lowered.entry(machine, *values)
            machine.finish()
    except Fault as fault:
        return None, [*filter(None, [fault.cause]), _explain(lowered, machine, fault)], fault.origin
    except UnboundLocalError as error:
        unset = Fault(
            "uninitialized.variable", "this uses a variable that only a branch or a loop which did not run assigns"
        )
        return None, [_explain(lowered, machine, unset.with_traceback(error.__traceback__))], 0
    except MemoryError as error:
        too_large = Fault(
            "unsupported.out-of-memory", f"this machine has too little memory to simulate this line. {error}".strip()
        )
        return None, [_explain(lowered, machine, too_large.with_traceback(error.__traceback__))], 0
    except Deadlock as deadlock:
        if machine.stuck:  # The kernel ran on past that wait, so what was found since then cannot happen.
            raise CaseError(machine.stuck[:1]) from None
        return None, machine.explain(deadlock) or [_explain_deadlock(lowered, deadlock)], 0
    return returned, [], 0


def _staged(lowered: Lowered, on_card: Mapping[Var, Buffer], param: Param, argument: Any) -> Any:
    if not isinstance(param.var.type, TensorType):
        return argument
    name, dtype = param.var.name, lowered.element(param.var.type.dtype)
    if param.var in on_card:
        buffer = on_card[param.var]
    elif param.var in lowered.outputs:
        buffer = Buffer(name, zeros(argument.shape, dtype), lowered.outputs[param.var])
    elif param.var in lowered.program.written:
        buffer = Buffer(name, zeros(argument.shape, dtype), None)
        with np.errstate(invalid="ignore"):  # A tensor from `torch.empty` may hold signalling NaNs.
            buffer.data[...] = argument
    else:
        buffer = Buffer(name, argument.view(), None, writable=False)
        buffer.data.flags.writeable = False
    return View(buffer, buffer.data)


def _explain(lowered: Lowered, machine: Machine, fault: Fault) -> Finding:
    stack = positions(traceback.walk_tb(fault.__traceback__))
    kernel = next((each.function for each in stack if each.function.kind is not FunctionType.Orchestration), None)
    current = machine.scheduler.current  # With no stack, the fault is in what the runtime does for it.
    loc = stack[-1].stmt.loc if stack else current.loc if current else lowered.program.entry.loc
    context = [f"{name}={value}" for _, _, loops in stack for name, value in loops.items()]
    launch = machine.agent.task.launch
    if kernel and launch:
        block = f", block {machine.agent.block}" if launch.blocks else ""
        context.insert(0, f"in {kernel.name!r}, launched at line {launch.loc.line}{block}")
    if machine.agent.task.rank is not None:
        context.insert(0, f"on rank {machine.agent.task.rank}")
    message, details = fault.problem, fault.details.copy()
    if fault.origin:
        source = lowered.origins.source(fault.origin)
        message += f". It was born at {source.loc}, where {source.what}"
        details["related"] = (*details.get("related", ()), Related("where the undefined memory was born", *source.loc))
    return loc.finding(fault.code, message + (f" ({', '.join(context)})" if context else ""), **details)


def _explain_deadlock(lowered: Lowered, deadlock: Deadlock) -> Finding:
    waiting: dict[Loc, str] = {}
    for core in (process for process in deadlock.waiting if process.kernel):
        frame = core.steps.gi_frame  # type: ignore[attr-defined]
        found = lowered.locate(frame, frame.f_lineno)
        assert found and core.wait
        stmt, function, _ = found
        waiting.setdefault(stmt.loc, f"{function.name!r} (block {core.agent.block}) waits for {core.wait[0]}")
    reasons = "; ".join(f"at line {loc.line}, {reason}" for loc, reason in waiting.items())
    return next(iter(waiting)).finding("deadlock.cores", f"no core can go on: {reasons}")
