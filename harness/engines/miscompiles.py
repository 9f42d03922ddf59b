"""Reports a known miscompile only if it changes the results of the run at hand.

The suspects are the statements that the compiler loses (`passes.lost_statements`), and the lines on which the run has
seen that the compiled code would get another value (`passes.miscompiles`). Many are harmless, such as a `break` that
is not taken, or a negative count of iterations. So the program runs again as it would be compiled.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from harness.card.graph import indices
from harness.card.memory import Access, Buffer, View
from harness.card.values import Data
from harness.core.finding import CaseError, Finding, Related
from harness.core.source import line_of
from harness.core.versions import Version
from harness.engines.accepting import run_accepting
from harness.ir.flow import flow_of
from harness.ir.nodes import Apply, Body, Const, For, Function, If, Loc, Program, Span, Stmt, While
from harness.ir.op import Trait
from harness.ir.walk import bodies, kernels, walk
from harness.passes.kernels import is_unrolled
from harness.passes.lost_statements import kept_arm, lost_statements
from harness.passes.miscompiles import as_compiled
from harness.passes.shared_buffers import with_tile_loops_unrolled
from harness.sim.listeners import Listener
from harness.sim.run import Executable, Finished, RunOptions

_MAX_TRIED = 8  # Lines that are tried one by one, at the cost of a run each.
_SLOWDOWN, _GRACE = 20, 5.0  # A compiled loop may never end. It gets this many times the run's seconds, and more.


def run_confirming(executable: Executable, arguments: Sequence[Any], options: RunOptions) -> Finished:
    """As `run_accepting`, with a finding for each miscompile that does harm."""
    program, started = executable.program, time.monotonic()
    try:
        finished = run_accepting(executable, arguments, options)
    except CaseError as error:
        error.findings = [each for each in error.findings if each.kind != "miscompile"]
        raise
    others = [each for each in finished.findings if each.kind != "miscompile"]
    if options.purpose != "test":
        return replace(finished, findings=others)
    unrolled = with_tile_loops_unrolled(program)
    limit = _SLOWDOWN * (time.monotonic() - started) + _GRACE

    def do_harm(findings: Sequence[Finding]) -> bool:
        changed = as_compiled(unrolled, {Loc(each.file or "", each.line or 0) for each in findings})
        try:
            compiled = run_accepting(Executable(changed), arguments, options.for_rerun(limit, purpose="mutant"))
        except CaseError:
            return True
        known = {(each.code, each.line) for each in finished.findings}
        faults = (each for each in compiled.findings if each.stops and (each.code, each.line) not in known)
        return any(faults) or not all(map(_same, _results(finished), _results(compiled)))

    suspects = [each for each in finished.findings if each.kind == "miscompile"]
    suspects += dict.fromkeys(each.finding for each in lost_statements(unrolled).values())
    guilty = []
    if suspects and do_harm(suspects):
        guilty = [each for each in suspects[:_MAX_TRIED] if suspects[1:] and do_harm([each])] or suspects
    if hoisted := _hoisted_reads(program):
        watcher = _StaleReads(hoisted)
        run_accepting(executable, arguments, options.for_rerun(purpose="mutant", listeners=(watcher,)))
        guilty += watcher.findings.values()
    if options.config.enable_buffer_ir and program.arch == "a2a3":
        guilty = [_with_buffer_ir(each, Version(program.version)) for each in guilty]
    return replace(finished, findings=[*guilty, *others])


def _with_buffer_ir(finding: Finding, version: Version) -> Finding:
    """The newer lowering mends the fault, but hands some kernels back to the older one. So a warning remains."""
    if finding.code != "miscompile.shared-buffer":
        return finding
    if not version.does("buffer IR"):
        return replace(finding, cure=f"{finding.cure}. {version.note('buffer IR')}")
    problem = f"{finding.problem}. That happens only if `enable_buffer_ir` does not cover this kernel"
    return replace(finding, severity="warning", problem=problem)


def _results(finished: Finished) -> list[View]:
    return [each for each in (*finished.arguments, *finished.returned) if isinstance(each, View)]


def _same(a: View, b: View) -> bool:
    undefined = [0 if (origins := each.origins()) is None else np.count_nonzero(origins) for each in (a, b)]
    return a.data.tobytes() == b.data.tobytes() and undefined[0] == undefined[1]


class _Hoisted(NamedTuple):
    """A read that the compiler moves to the top of its block, because that is inside a `pl.pipeline`."""

    passed: frozenset[Loc]  # The stores of the block that nothing keeps it after.
    loops: tuple[str, ...]  # The indices of the loops around it.
    stride: int  # Of the innermost. Directly in a pipeline, the iterations of all stages make one block.


@lru_cache(maxsize=16)
def _hoisted_reads(program: Program) -> dict[Loc, _Hoisted]:
    return {loc: read for kernel in kernels(program) for loc, read in _reads_in(kernel, kernel.body, (), False, 0)}


def _reads_in(
    kernel: Function, body: Body, loops: tuple[str, ...], in_pipeline: bool, stride: int
) -> Iterator[tuple[Loc, _Hoisted]]:
    """The compiler orders statements only by their variables, so a store orders nothing unless its result is used."""
    roots = flow_of(kernel).roots
    stores = [each for each in walk(body) if isinstance(each, Apply) and _is_dropped(each)] if in_pipeline else []
    for stmt in _in_one_block(kernel, body):
        if stores and isinstance(stmt, Apply) and stmt.effects.reads and not stmt.effects.writes:
            read = {root for tensor in stmt.effects.reads for root in roots(tensor)}
            if passed := [each.loc for each in stores if not read.isdisjoint(roots(each.effects.writes[0]))]:
                yield stmt.loc, _Hoisted(frozenset(passed), loops, stride)
        inner, staged = loops, 0
        if isinstance(stmt, For):
            inner, step = (*loops, stmt.index.name), stmt.bounds[2]
            staged = stmt.stages * step.value if stmt.stages > 1 and isinstance(step, Const) else 0
        for block in () if isinstance(stmt, While) else bodies(stmt):
            yield from _reads_in(kernel, block, inner, in_pipeline or bool(staged), staged)


def _in_one_block(kernel: Function, body: Body) -> Iterator[Stmt]:
    """The statements of a block, once the compiler has unrolled its loops and dropped the branches that it decides."""
    for stmt in body:
        inner = stmt.body if isinstance(stmt, For) and is_unrolled(stmt) else None
        inner = kept_arm(flow_of(kernel), stmt) if isinstance(stmt, If) else inner
        yield from [stmt] if inner is None else _in_one_block(kernel, inner)


def _is_dropped(stmt: Apply) -> bool:
    """Whether it stores to a tensor by a call that is a statement by itself."""
    loc = stmt.loc
    if not (stmt.effects.writes and stmt.op.has(Trait.STORES | Trait.ONE_ELEMENT) and isinstance(loc, Span)):
        return False
    return loc.syntax.kind == "Call" and not line_of(*loc).encode()[: loc.syntax.offset].strip()


class _Overwritten(NamedTuple):
    loc: Loc
    loops: dict[str, int]
    addresses: Data
    before: Data


class _StaleReads(Listener):
    """Finds the hoisted reads that would miss a new value."""

    def __init__(self, hoisted: dict[Loc, _Hoisted]) -> None:
        self.findings: dict[Loc, Finding] = {}
        self._hoisted, self._stores = hoisted, {loc for each in hoisted.values() for loc in each.passed}
        self._agent: object = None
        self._log: dict[Buffer, list[_Overwritten]] = {}  # Of the running block.
        self._starts: dict[tuple[Any, ...], int] = {}  # The first index of a pipeline, by a read and the outer indices.

    def accessed(self, access: Access) -> None:
        if access.agent is not self._agent:
            self._agent, self._log, self._starts = access.agent, {}, {}
        loc, view, loops = access.site.loc, access.view, indices(access.loops)
        if access.kind != "read":
            if loc in self._stores:
                record = _Overwritten(loc, loops, view.addresses().ravel(), view.data.flatten())
                self._log.setdefault(view.buffer, []).append(record)
        elif (read := self._hoisted.get(loc)) and loc not in self.findings:
            block = self._block(loc, read, loops)
            for store in reversed(self._log.get(view.buffer, [])):
                if store.loc in read.passed:
                    if self._block(loc, read, store.loops) != block:
                        break
                    self._compare(loc, view, store)

    def _block(self, loc: Loc, read: _Hoisted, loops: dict[str, int]) -> tuple[Any, ...]:
        """Tells apart the executions of the read's block."""
        *outer, last = (loops.get(name, 0) for name in read.loops)
        if not read.stride:
            return *outer, last
        return *outer, (last - self._starts.setdefault((loc, *outer), last)) // read.stride

    def _compare(self, loc: Loc, view: View, store: _Overwritten) -> None:
        _, here, there = np.intersect1d(view.addresses(), store.addresses, return_indices=True)
        if view.data.ravel()[here].tobytes() != store.before[there].tobytes():
            problem = (
                f"inside a pl.pipeline PyPTO moves this read of {view.buffer.name!r} above the store on line "
                f"{store.loc.line}, so it gets the old value"
            )
            cure, related = "Use pl.range for this loop", (Related("the store", *store.loc),)
            finding = loc.finding("miscompile.pipelined-read", problem, cure=cure, related=related, recoverable=True)
            self.findings[loc] = finding
