"""Reads that would not get their value, as the real compiler orders a kernel and lays out its tiles.

In the language a tile is a value. The compiler gives it a buffer (`allocation`), and may write another tile there while
it is still needed, or leave out the copy that was to put it there. In a pipeline it also moves accesses to global
memory past each other (`expansion`). This module finds those lines, and writes the kernel that would run.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import combinations, product
from typing import Any

from harness.checks.tiles import Placed, is_tile
from harness.core.dtypes import DataType
from harness.core.finding import Finding, Related, Severity
from harness.ir.enums import ForKind, FunctionType, MemorySpace
from harness.ir.nodes import (
    Apply,
    Body,
    Break,
    Call,
    Const,
    Continue,
    Copy,
    For,
    Function,
    If,
    Lanes,
    Loc,
    Program,
    Stmt,
    Var,
    While,
)
from harness.ir.op import OperandRole, Trait
from harness.ir.rewrite import map_functions, substituted, with_body
from harness.ir.walk import BODIES, functions, kernels, trip_count, uses, walk
from harness.ops import dialect
from harness.ops.builder import Builder
from harness.passes.allocation import Allocation
from harness.passes.expansion import ExpandedStep, Expansion, Slot, TileKind, nested, reordered

_WRITTEN = TileKind.COMPUTED, TileKind.ASSEMBLED
_VIEWS = TileKind.VIEW, TileKind.WINDOW
_State = dict[Any, frozenset[Finding]]  # For each tile, what may have kept its value from being in its buffer.
_INTACT: frozenset[Finding] = frozenset()


def _may_be_affected(stmt: Stmt) -> bool:
    if isinstance(stmt, Apply):
        return is_tile(stmt.operand(OperandRole.TARGET))
    return any(map(is_tile, stmt.targets)) if isinstance(stmt, Copy) else getattr(stmt, "kind", 0) is ForKind.Pipeline


@lru_cache(maxsize=16)
def _findings(program: Program) -> dict[Function, list[Finding]]:
    found = dict.fromkeys(each for kernel in kernels(program) for each in functions(kernel))
    affected = (each for each in found if any(map(_may_be_affected, walk(each.body))))
    return {each: _CompiledKernel(each, program.arch, sampled=True).findings() for each in affected}


def buffer_findings(program: Program) -> list[Finding]:
    """The suspects, and what the compiler fails on."""
    return [each for findings in _findings(program).values() for each in findings]


def with_buffers(program: Program, lines: Collection[Loc]) -> Program:
    """A program in which the suspects on these lines have their effect."""

    def change(kernel: Function) -> Function:
        if not any((each.file, each.line) in lines for each in _findings(program).get(kernel, ())):
            return kernel
        return with_body(kernel, _CompiledKernel(kernel, program.arch).body(lines))

    return map_functions(program, change)


def _is_foreseeable(placed: Placed) -> bool:
    """Whether we see all the kernel's buffers. The compiler adds others for products and composite ops."""

    def is_plain(stmt: Stmt) -> bool:
        if not isinstance(stmt, Apply):
            return not isinstance(stmt, Call | Lanes | While | Break | Continue)
        has_temporaries = stmt.effects.scratch and not stmt.op.has(Trait.REDUCES_ROWS)
        is_placed_apart = stmt.effects.signal or stmt.op.has(Trait.LOADS_WHOLE) or OperandRole.SLOT in stmt.op.roles
        is_flat = all(len(each.type.shape) == 2 for each in stmt.results if is_tile(each))
        return is_flat and not (has_temporaries or is_placed_apart)

    return not placed.products and placed.kernel.kind is not FunctionType.Inline and all(map(is_plain, placed.stmts))


def _quoted(tile: Any, otherwise: str) -> str:
    return repr(tile.name) if tile.name else otherwise


class _CompiledKernel:
    def __init__(self, kernel: Function, arch: str, *, sampled: bool = False) -> None:
        self._builder, placed = Builder(arch, dialect(), in_kernel=True), Placed(kernel, arch)
        self._code = code = Expansion(kernel, self._builder, sampled=sampled)
        self._severity: Severity = "error" if _is_foreseeable(placed) else "warning"
        self._swaps: dict[
            ExpandedStep, list[tuple[ExpandedStep, ExpandedStep, Finding]]
        ] = {}  # By the first step of their block.
        self._as_written: dict[ExpandedStep, list[ExpandedStep]] = {}
        self._reorder(code.steps, False)
        elsewhere = {placed.made[tile].loc for tile in placed.made if placed.space(tile) is not MemorySpace.Vec}
        self._allocation = Allocation(code, lambda tile: self._is_in_vec(tile, elsewhere))
        self._moves = set(self._allocation.moves)
        self._addresses = {tile: self._allocation.address(tile) for tile in code.tiles}
        self._misread: dict[tuple[ExpandedStep, Var], frozenset[Finding]] = {}
        self._ahead: set[ExpandedStep] = set()  # Windows that miss what their loop does to their source.
        self._trace(code.steps, {})

    def _is_in_vec(self, tile: Var, elsewhere: set[Loc]) -> bool:
        step = self._code.tiles[tile].step
        return tile.type.space is MemorySpace.Vec and step is not None and step.stmt.loc not in elsewhere

    def findings(self) -> list[Finding]:
        found = [each for causes in self._misread.values() for each in sorted(causes, key=lambda x: x.problem)]
        found += [finding for swaps in self._swaps.values() for *_, finding in swaps]
        by_line: dict[tuple[Any, Any], Finding] = {}
        for each in sorted(found, key=lambda each: (each.line, each.severity != "error")):
            by_line.setdefault((each.file, each.line), each)
        return [*self._refusals(), *by_line.values()]

    def _refusals(self) -> Iterator[Finding]:
        for move in [each for each in self._allocation.moves if self._allocation.is_onto_itself(each)][:1]:
            name = move.targets[0].name
            problem = f"PyPTO ends this block with a copy of {name!r} onto itself, which its code generator refuses"
            yield move.loc.finding("syntax.self-copy", problem, self._severity, cure=_COPY, recoverable=True)

    def _reorder(self, block: list[ExpandedStep], in_pipeline: bool) -> None:
        for step in block:
            for inner in step.blocks:
                self._reorder(inner, in_pipeline or getattr(step.stmt, "kind", None) is ForKind.Pipeline)
        if not (in_pipeline and block):
            return
        written, block[:] = list(block), reordered(block)
        accesses = {step: found for step in written if (found := [x for x in step.nested() if x.reads or x.writes])}
        positions = {step: position for position, step in enumerate(block)}
        self._as_written[block[0]] = written
        self._swaps[block[0]] = [
            (earlier, later, _swapped(passed, moved, tensor))
            for earlier, later in combinations(accesses, 2)
            if positions[later] < positions[earlier]
            for passed, moved in product(accesses[earlier], accesses[later])
            for tensor in (*passed.writes, *moved.writes)
            if tensor in (*passed.reads, *passed.writes) and tensor in (*moved.reads, *moved.writes)
        ]

    def _trace(self, block: list[ExpandedStep], state: _State) -> None:
        """Follow which tiles are in their buffers, and note each read of one that may not be."""
        for step in block:
            if isinstance(step.stmt, If):
                ends = [self._through(step, number, dict(state)) for number in (0, 1)]
                state.update(_joined(*ends))
            elif isinstance(step.stmt, Lanes):  # Each lane runs it once, in its own memory.
                self._trace(step.blocks[0], state)
            elif step.blocks:
                self._trace_loop(step, state)
            else:
                self._trace_step(step, state)

    def _through(self, step: ExpandedStep, number: int, state: _State) -> _State:
        self._trace(step.blocks[number], state)
        handed = {
            slot.carried or slot.result: self._handed(step, slot.carried or slot.result, slot.values[number], state)
            for slot in step.tile_slots()
        }
        return state | handed

    def _trace_loop(self, loop: ExpandedStep, state: _State) -> None:
        slots = loop.tile_slots()
        state.update({slot.carried: state.get(slot.first, _INTACT) for slot in slots})
        taken = {each for step in loop.nested() for each in step.taken()} & state.keys()
        start, trips, ahead = state, trip_count(loop.stmt), dict(self._windows_ahead(loop))
        self._ahead = self._ahead - ahead.keys() | {step for step, source in ahead.items() if not state.get(source)}
        while True:
            end = self._through(loop, 0, dict(start))
            if all(end[each] <= start[each] for each in taken):
                break
            start = _joined(start, end)
        state.update(end if trips else _joined(state, end))
        for slot in slots:
            state[slot.result] = state[slot.values[0] if trips == 1 else slot.carried]

    def _windows_ahead(self, loop: ExpandedStep) -> Iterator[tuple[ExpandedStep, Var]]:
        """The windows on row `index` of a tile from before the loop, if the loop later overwrites only its row 0.

        Each iteration but the first then reads past the damage. An online softmax over the rows of a tile does that.
        """
        head, tiles = loop.stmt, self._code.tiles
        if not (isinstance(head, For) and _is_at_least(head.bounds[0], 0) and _is_at_least(head.bounds[2], 1)):
            return
        inside = list(nested(loop.blocks[0]))
        repeated = {each for step in inside if isinstance(step.stmt, For | While) for each in step.nested()}
        made = [(position, tile) for position, step in enumerate(inside) for tile in step.given() if is_tile(tile)]
        for position, window in made:
            step, source = inside[position], tiles[window].source
            if tiles[window].kind is not TileKind.WINDOW or step in repeated or not isinstance(step.stmt, Apply):
                continue
            is_by_index = (step.stmt.operand(OperandRole.OFFSET) or [None])[0] is head.index
            if is_by_index and tiles[source].kind not in _VIEWS and all(tile is not source for _, tile in made):
                row, address = source.type.nbytes // source.type.shape[0], self._addresses[source]
                others = (each for each in made if self._addresses[each[1]] == address)
                if all(
                    tiles[tile].kind in _VIEWS
                    or (tiles[tile].kind is TileKind.COMPUTED and at > position and tile.type.nbytes <= row)
                    for at, tile in others
                ):
                    yield step, source

    def _trace_step(self, step: ExpandedStep, state: _State) -> None:
        origins = {tile: self._code.tiles[tile] for tile in step.given() if is_tile(tile)}
        handed = {tile: origin.source for tile, origin in origins.items() if origin.kind not in _WRITTEN}
        if any(origin.kind is TileKind.CARRIED for origin in origins.values()):  # A jump.
            return
        for tile in uses(step.stmt):
            if (causes := state.get(tile)) and tile not in handed.values():
                self._misread[step, tile] = causes | self._misread.get((step, tile), _INTACT)
        for tile in origins:
            if tile in handed:
                state[tile] = _INTACT if step in self._ahead else self._handed(step, tile, handed[tile], state)
                continue
            address = self._addresses[tile]
            for other in [each for each in state if not state[each] and self._addresses[each] == address]:
                state[other] = frozenset([self._overwriting(step, tile, other)])
            state[tile] = _INTACT

    def _handed(self, step: ExpandedStep, tile: Var, value: Any, state: _State) -> frozenset[Finding]:
        """For a tile that is to be `value` with no copy made."""
        if self._addresses[tile] == self._addresses.get(value):
            return state.get(value, _INTACT)
        problem = f"here PyPTO leaves out the copy that was to put {_quoted(tile, 'a tile')} in its buffer"
        return frozenset(
            [step.stmt.loc.finding("miscompile.lost-copy", problem, self._severity, cure=_COPY, recoverable=True)]
        )

    def _first(self, tile: Var) -> tuple[Var, bool]:
        """The tile whose buffer this one is meant to lie in, and whether it is a part of that."""
        origin = self._code.tiles[tile]
        slot: Slot | None = self._allocation.carriers.get(tile, (None, origin.slot))[1]
        source = origin.source or (slot and (slot.first or slot.values[0]))
        if source is None or source is tile or source not in self._code.tiles:
            return tile, False
        first, is_part = self._first(source)
        return first, is_part or origin.kind is TileKind.WINDOW

    def _overwriting(self, step: ExpandedStep, tile: Var, spoilt: Var) -> Finding:
        (first, is_part), name = self._first(tile), _quoted(tile, "this result")
        if first is not self._first(spoilt)[0]:
            needed = _quoted(spoilt, "a tile")
            problem = f"PyPTO counts the buffer of {needed} as free, though it is still needed, and writes {name} there"
            cure = f"Copy it straight after the loop or the branch that changes it, with `pl.mul({spoilt.name}, 1.0)`"
            return step.stmt.loc.finding(
                "miscompile.freed-buffer", problem, self._severity, cure=cure, recoverable=True
            )
        problem = f"here PyPTO writes {name} into the buffer of a tile that is still needed"
        problem += f", the earlier value of {spoilt.name!r}" if spoilt.name else ""
        loc, _ = self._allocation.carriers.get(tile, (step.stmt.loc, None))
        values = {"memory": spoilt.type.space and spoilt.type.space.name}
        return loc.finding(
            "miscompile.shared-buffer",
            problem,
            "warning" if is_part else "error",
            cure=_COPY,
            recoverable=True,
            values=values,
        )

    def body(self, lines: Collection[Loc]) -> Body:
        """Each buffer that is misread through one of `lines` is a variable, which holds its bytes."""
        self._lines, sizes = lines, dict[int, int]()
        self._misread = {key: each for key, each in self._misread.items() if any(map(self._is_on, each))}
        wanted = {self._addresses[tile] for _, tile in self._misread}
        for tile, address in self._addresses.items():
            sizes[address] = max(sizes.get(address, 0), tile.type.nbytes, math.prod(tile.type.shape))
        loc, self._bytes = self._code.steps[0].stmt.loc, dict[int, Var]()
        with self._builder.block() as body:
            for address in wanted:
                blank = self._builder.call(loc, "tile.create", [1, sizes[address]], DataType.UINT8)
                self._bytes[address] = Var(blank.type)
                body.append(Copy(loc, (self._bytes[address],), (blank,)))
            self._write(self._code.steps)
        return tuple(body)

    def _is_on(self, finding: Finding) -> bool:
        return (finding.file, finding.line) in self._lines

    def _write(self, block: list[ExpandedStep]) -> None:
        if block and (kept := [(a, b) for a, b, finding in self._swaps.get(block[0], ()) if not self._is_on(finding)]):
            block = reordered(self._as_written[block[0]], kept) + [each for each in block if each.stmt in self._moves]
        for step in block:
            if step.blocks:
                self._write_control(step)
                continue
            misread = [tile for tile in uses(step.stmt) if (step, tile) in self._misread]
            reread = {tile: self._reread(step.stmt.loc, tile, self._addresses[tile]) for tile in misread}
            self._builder.body.append(substituted(step.stmt, reread))
            for tile in filter(is_tile, step.given()):
                is_written = self._code.tiles[tile].kind in (*_WRITTEN, TileKind.UPDATED)
                if is_written and (held := self._bytes.get(self._addresses[tile])):
                    written = self._builder.call(step.stmt.loc, "ir.overwritten", held, tile)
                    self._builder.body.append(Copy(step.stmt.loc, (held,), (written,)))

    def _reread(self, loc: Loc, tile: Var, address: int) -> Any:
        origin = self._code.tiles[tile]
        if origin.kind in (*_VIEWS, TileKind.ALIAS) and origin.step:
            values = {origin.source: self._reread(loc, origin.source, address), tile: replace(tile)}
            self._builder.body.append(substituted(origin.step.stmt, values))
            return values[tile]
        return self._builder.call(loc, "ir.reread", self._bytes[address], tile)

    def _write_control(self, step: ExpandedStep) -> None:
        def copy(pairs: list[tuple[Any, Any]]) -> None:
            self._builder.body.append(Copy(Loc("", 0), tuple(a for a, _ in pairs), tuple(b for _, b in pairs)))

        carried = [slot for slot in step.slots if slot.carried]
        copy([(slot.carried, slot.first) for slot in carried])
        blocks: dict[str, Any] = {}
        for number, name in enumerate(BODIES[type(step.stmt)]):
            with self._builder.block() as body:
                self._write(step.blocks[number])
                copy([(slot.carried or slot.result, slot.values[number]) for slot in step.slots])
            blocks[name] = tuple(body)
        self._builder.body.append(replace(step.stmt, **blocks))
        copy([(slot.result, slot.carried) for slot in carried])


_COPY = "Where one tile is to have two names, give the second a copy, such as `pl.mul(tile, 1.0)`"


def _is_at_least(bound: Any, least: int) -> bool:
    return isinstance(bound, Const) and bound.value >= least


def _joined(a: _State, b: _State) -> _State:
    return a | b | {tile: a[tile] | b[tile] for tile in a.keys() & b.keys() if a[tile] is not b[tile]}


def _swapped(passed: ExpandedStep, moved: ExpandedStep, tensor: Var) -> Finding:
    other, loc = passed.stmt.loc, moved.stmt.loc
    this, that = ("store to" if moved.writes else "read of"), ("store" if passed.writes else "read")
    problem = f"inside a pl.pipeline PyPTO moves this {this} {tensor.name!r} above the {that} on line {other.line}"
    code = "miscompile.pipelined-store" if moved.writes else "miscompile.pipelined-read"
    problem += "" if moved.writes else ", so it gets the old value"
    related = (Related(f"the {that}", *other),)
    return loc.finding(code, problem, cure="Use pl.range for this loop", related=related, recoverable=True)
