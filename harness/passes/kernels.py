"""Passes for what the real compiler does inside kernels: it folds constants, and shares work among the cores."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from harness.card.sync import PIPE_SLOTS
from harness.checks.buffers import Buffers
from harness.checks.tiles import Placed, is_product, is_tile, operands
from harness.core.dtypes import DataType
from harness.ir import placement
from harness.ir.arch import ARCHITECTURES
from harness.ir.enums import ForKind, FunctionType, MemorySpace
from harness.ir.flow import Flow, flow_of
from harness.ir.nodes import (
    Allocate,
    Apply,
    Body,
    Call,
    Const,
    Copy,
    For,
    Function,
    Lanes,
    Launch,
    Loc,
    Program,
    Stmt,
    Var,
)
from harness.ir.op import OperandRole, Trait, Unit
from harness.ir.placement import CUBE, VECTOR, core_kind
from harness.ir.rewrite import inlined, map_functions, rewritten, with_body
from harness.ir.signals import Barrier, PipeSetup
from harness.ir.types import INDEX, ScalarType, TensorType, TileType
from harness.ir.walk import bodies, functions, launched_parts, signals, trip_count, uses, walk
from harness.ops import dialect
from harness.ops.builder import Builder
from harness.ops.lanes import halved


def storing_halves(builder: Builder, body: Body, axis: int, unhalved: Container[Var] = ()) -> Body:
    """Make each lane store only its own half. Halved work is written at full width, and each lane computes it all."""

    def change(stmt: Stmt) -> Sequence[Stmt]:
        if not (isinstance(stmt, Apply) and stmt.op.has(Trait.STORES) and stmt.effects.writes):
            return [stmt]
        tile = next(var for var in uses(stmt) if isinstance(var.type, TileType))
        shape, offsets = tile.type.shape, list(stmt.operand(OperandRole.OFFSET))
        has_halves = len(shape) == 2 and len(offsets) >= 2 and shape[axis] > 1
        if tile in unhalved or not has_halves or stmt.operand(OperandRole.UNFOLDING):
            return [stmt]  # Both lanes store all of it.
        loc, (target,) = Loc(*stmt.loc), stmt.effects.writes
        with builder.block(in_kernel=True) as replacement:
            shift = builder.call(loc, "ir.times", builder.call(loc, "pl.get_subblock_idx"), halved(shape, axis)[axis])
            offsets[axis - 2] = builder.call(loc, "ir.plus", offsets[axis - 2], shift)
            part = builder.call(loc, "ir.lanes_half", tile, axis)
            assemble = "tensor.assemble" if part.type.tensor_level else "tile.assemble"
            builder.call(stmt.loc, assemble, target, part, offsets, atomic=stmt.operand(OperandRole.ATOMIC))
        return replacement

    return rewritten(inlined(body), change)


def finish_lanes(program: Program, builder: Builder) -> Program:
    """Halve the stores of split AIV kernels, and check each use of a lane's own value outside its region."""

    def change(kernel: Function) -> Function:
        body = kernel.body
        if kernel.kind is FunctionType.AIV and (axis := placement.halving(kernel)) is not None:
            body = storing_halves(builder, body, axis)
        if kept := placement.lane_values(body):
            body = _guarding_uses(builder, body, kept)
        return with_body(kernel, body)

    return map_functions(program, change)


def _guarding_uses(builder: Builder, body: Body, kept: set[Var]) -> Body:
    in_regions = set(walk(placement.regions(body)))

    def change(stmt: Stmt) -> Sequence[Stmt]:
        if stmt in in_regions or isinstance(stmt, Copy):
            return [stmt]
        with builder.block(in_kernel=True) as guards:
            for var in dict.fromkeys(var for var in uses(stmt) if var in kept):
                builder.call(stmt.loc, "ir.lanes_agree", var)
        return [*guards, stmt]

    return rewritten(body, change)


def fold_unrolled(program: Program) -> Program:
    """Make `//` and `%` floor where the compiler would fold them. On the card they truncate.

    The compiler unrolls `pl.unroll` and any loop of one iteration, so to it their indices are constants. We keep those
    loops, which shows only in the division of a negative number.
    """
    # A block that is outlined into a kernel keeps the variables of its orchestrator, so one set serves both.
    known: set[Any] = set()

    def is_known(value: Any) -> bool:
        return value.folds if isinstance(value, Const) else value in known

    def change(stmt: Stmt) -> tuple[Stmt, ...]:
        if isinstance(stmt, For) and all(map(is_known, stmt.bounds)) and is_unrolled(stmt):
            known.add(stmt.index)
        elif isinstance(stmt, Apply) and stmt.op.folded and all(map(is_known, stmt.inputs)):
            known.update(stmt.results)
            if stmt.op.folded not in stmt.op.spellings:
                return (replace(stmt, op=dialect().op(stmt.op.folded)),)
        elif isinstance(stmt, Call) and not known.isdisjoint(stmt.args) and _divides(stmt.function):
            return rewritten(inlined((stmt,)), change)
        return (stmt,)

    return map_functions(program, lambda function: with_body(function, rewritten(function.body, change)))


def is_unrolled(loop: For) -> bool:
    return loop.kind is ForKind.Unroll or trip_count(loop) == 1


def _divides(function: Function) -> bool:
    ops = (stmt.op for stmt in walk(inlined(function.body)) if isinstance(stmt, Apply))
    return any(op.folded and op.folded not in op.spellings for op in ops)


Memories = dict[Var, set[Any]]  # For each parameter of a kernel, the tensors of its callers that it may be a part of.


def mark_halves(program: Program) -> Program:
    """Mark which half of a mixed kernel makes each access, so that a run can find races between the two.

    The compiler cuts such a kernel in two, for the cube core and the vector cores, and they run side by side. It orders
    them where a tile passes from one to the other, and in one case where data passes through memory (see `_fenced`).
    The simulator runs the kernel whole. Most kernels share no memory between their halves, and get no marks.
    """
    memories: dict[Function, Memories] = {}
    for caller in functions(program.entry):
        for part in launched_parts(caller.body):
            for param, argument in zip(part.kernel.params, part.args, strict=True):
                known = memories.setdefault(part.kernel, {}).setdefault(param.var, set())
                known.update(flow_of(caller).roots(argument))

    def change(kernel: Function) -> Function:
        if kernel.kind is not FunctionType.InCore or not _may_share(kernel, memories.get(kernel, {})):
            return kernel
        return _HalfMarker(with_body(kernel, inlined(kernel.body)), program.arch, memories[kernel]).marked() or kernel

    return map_functions(program, change)


def _touches(stmt: Apply | Call, flow: Flow, memories: Memories) -> Iterator[tuple[Any, bool]]:
    """Each memory that the statement touches, and whether it writes to it."""
    for tensors, writes in ((stmt.effects.reads, False), (stmt.effects.writes, True)):
        for root in (root for tensor in tensors for root in flow.roots(tensor)):
            yield from ((memory, writes) for memory in memories.get(root, [root]))


def _may_share(kernel: Function, memories: Memories) -> bool:
    """A quick first look: whether the kernel has several cores, and two statements meet in some memory."""
    stmts = [stmt for stmt in walk(kernel.body) if isinstance(stmt, Apply | Call)]
    has_cube = any(isinstance(stmt, Apply) and stmt.op.unit is Unit.CUBE for stmt in stmts)
    if not (has_cube or placement.regions(kernel.body)):
        return False
    flow, users, written = flow_of(kernel), dict[Any, set[Stmt]](), set()
    for stmt in stmts:
        for memory, writes in _touches(stmt, flow, memories):
            users.setdefault(memory, set()).add(stmt)
            written.update([memory] if writes else [])
    return any(len(users[memory]) > 1 for memory in written) or any(map(_between_ranks, stmts))


def _between_ranks(stmt: Stmt) -> bool:
    return isinstance(stmt, Apply) and stmt.op.has(Trait.SIGNALS_RANKS)


class _HalfMarker:
    def __init__(self, kernel: Function, arch: str, memories: Memories) -> None:
        self._kernel, self._arch, self._memories = kernel, arch, memories
        self._placed = placed = Placed(kernel, arch)
        regions = placement.regions(kernel.body)
        self._in_lanes = {stmt for region in regions if not region.halved for stmt in walk(region.body)}
        self._in_regions = set(walk(regions))
        accesses = [stmt for stmt in placed.applies if stmt.effects.reads or stmt.effects.writes]
        self._scalar_written = {memory for stmt in accesses if _is_scalar(stmt) for memory in self._written(stmt)}
        self._sides = {stmt: self._accessors(stmt) for stmt in accesses if not isinstance(stmt.effects.signal, Barrier)}
        self._pushes: dict[Stmt, int] = {}
        self._pops: dict[Stmt, list[int]] = {}

    def _written(self, stmt: Apply) -> set[Any]:
        return {memory for memory, writes in _touches(stmt, self._placed.flow, self._memories) if writes}

    def _side_of(self, tile: Var) -> str:
        return VECTOR if self._placed.space(tile) is MemorySpace.Vec else CUBE

    def _worker(self, stmt: Apply) -> str | None:
        """The side that does the statement's work on tiles. None if it has none."""
        tiles = [*filter(is_tile, stmt.results), *operands(stmt)]
        return CUBE if is_product(stmt) else self._side_of(tiles[0]) if tiles else None

    def _accessors(self, stmt: Apply) -> list[str]:
        """Scalar work is copied to each side that needs it, and a signal between ranks to both."""
        if side := self._worker(stmt):
            return [side]
        if stmt in self._in_regions or not self._placed.products:
            return [VECTOR]
        if _between_ranks(stmt) and not stmt.op.has(Trait.COLLECTIVE):
            return [CUBE, VECTOR] if placement.core_kind([self._kernel]) == "mixed" else [CUBE]
        touched = {memory for memory, _ in _touches(stmt, self._placed.flow, self._memories)}
        if stmt.results and touched.isdisjoint(self._scalar_written):
            return sorted(self._needing(stmt.results[0])) or [VECTOR]
        return [VECTOR]

    def _needing(self, scalar: Var) -> set[str]:
        """The sides whose work on tiles depends on this scalar."""
        users = self._placed.flow.dependents(scalar, lambda var: isinstance(var.type, ScalarType))
        return set(filter(None, (self._worker(stmt) for stmt in walk(users) if isinstance(stmt, Apply))))

    def _shares(self) -> bool:
        """Whether two cores meet in a memory that one of them writes. Each region counts as cores of its own."""
        region_of = {stmt: region for region in placement.regions(self._kernel.body) for stmt in walk(region.body)}
        cores: dict[Any, set[Any]] = {}
        for stmt, sides in self._sides.items():
            for memory, _ in _touches(stmt, self._placed.flow, self._memories):
                cores.setdefault(memory, set()).update((side, region_of.get(stmt)) for side in sides)
        return any(_between_ranks(stmt) or any(len(cores[m]) > 1 for m in self._written(stmt)) for stmt in self._sides)

    def _origin(self, tensor: Any) -> Any:
        """The tensor as the compiler names it. It looks through slices and earlier stores, but no other view."""
        flow = self._placed.flow
        while len(found := flow.roots(tensor, through_views=False)) == 1:
            source = flow.source(found[0])
            if not (source and source.op.has(Trait.WINDOW)):
                return found[0]
            tensor = source.effects.alias
        return tensor

    def _fenced(self, body: Body, unrolled: bool, stores: dict[Any, list[Apply]]) -> None:
        """The compiler orders the only store to a tensor, if it is the cube's, before the first vector load that
        follows it in the same block of code.
        """
        for position, stmt in enumerate(body):
            for inner in bodies(stmt):
                self._fenced(inner, unrolled or (isinstance(stmt, For) and stmt.kind is ForKind.Unroll), stores)
            if unrolled or not (isinstance(stmt, Apply) and stmt.effects.writes and self._worker(stmt) == CUBE):
                continue
            origin = self._origin(stmt.effects.writes[0])
            later = (each for each in body[position + 1 :] if any(self._loads(inner, origin) for inner in walk([each])))
            if stores.get(origin) == [stmt] and (load := next(later, None)):
                self._pushes[stmt] = len(self._pushes) + 1
                self._pops.setdefault(load, []).append(self._pushes[stmt])

    def _loads(self, stmt: Stmt, origin: Any) -> bool:
        if not (isinstance(stmt, Apply) and stmt.effects.reads and not stmt.effects.writes and not _is_scalar(stmt)):
            return False
        return self._worker(stmt) == VECTOR and self._origin(stmt.effects.reads[0]) is origin

    def marked(self) -> Function | None:
        if not self._shares():
            return None
        stores: dict[Any, list[Apply]] = {}
        for stmt in self._sides:
            if stmt.effects.writes and stmt.op.has(Trait.STORES):
                stores.setdefault(self._origin(stmt.effects.writes[0]), []).append(stmt)
        self._fenced(self._kernel.body, False, stores)
        builder = Builder(self._arch, dialect(), in_kernel=True)
        builder.call(self._kernel.loc, "ir.halves_begin")
        return with_body(self._kernel, (*builder.body, *rewritten(self._kernel.body, self._with_marks)))

    def _with_marks(self, stmt: Stmt) -> list[Stmt]:
        builder, loc, in_lane = Builder(self._arch, dialect(), in_kernel=True), Loc(*stmt.loc), stmt in self._in_lanes
        slots = self._kernel.attr("slot_num") or PIPE_SLOTS

        def cross(source: str) -> None:
            builder.call(loc, "ir.halves_push", source, in_lane, 0, slots)
            builder.call(loc, "ir.halves_pop", VECTOR if source == CUBE else CUBE, in_lane, 0)

        for channel in self._pops.get(stmt, ()):
            builder.call(loc, "ir.halves_pop", VECTOR, in_lane and not isinstance(stmt, Lanes), channel)
        if not isinstance(stmt, Apply):
            return [*builder.body, stmt]
        for source in dict.fromkeys(self._side_of(tile) for tile in operands(stmt)):
            if source != self._worker(stmt):
                cross(source)
        collective = stmt.op.has(Trait.COLLECTIVE) and bool(self._placed.products)  # Both halves make its waits.
        if collective:
            cross(CUBE)
        for number, side in enumerate(self._sides.get(stmt, ())):
            if number:  # The other side has made the same call.
                builder.body.append(replace(stmt, results=tuple(Var(each.type) for each in stmt.results)))
            builder.call(loc, "ir.halves_on", side, in_lane)
        builder.body.append(stmt)
        if collective:
            cross(VECTOR)
        if stmt in self._pushes:
            builder.call(loc, "ir.halves_push", CUBE, in_lane, self._pushes[stmt], slots)
        return builder.body


def _is_scalar(stmt: Apply) -> bool:
    return stmt.op.has(Trait.ONE_ELEMENT)


def add_pipe_buffers(program: Program) -> Program:
    """On a2a3 the pipes between the cores go through global memory, so allocate that before each launch that has one.

    Nothing reads the tensor: it only takes heap.
    """
    if not ARCHITECTURES[program.arch].pipes_in_global_memory:
        return program
    automatic = cache(lambda kernel: _automatic_bytes(kernel, program.arch))

    def change(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Launch):
            return [stmt]
        size = _declared_bytes(stmt) + sum(automatic(part.kernel) for part in stmt.parts)
        if not size:
            return [stmt]
        buffer = Var(TensorType(DataType.UINT8, (None, size)), "pipe_buffer")
        shape = stmt.blocks or Const(INDEX, 1), Const(INDEX, size)
        return [Allocate(stmt.loc, buffer, shape, "the compiler allocates a buffer for the pipes"), stmt]

    return map_functions(program, lambda function: with_body(function, rewritten(function.body, change)))


def _declared_bytes(launch: Launch) -> int:
    """The size of the pipes that the kernels set up by hand. Both ends share one, with a ring for each direction."""
    setups = {setup.pipe: setup for part in launch.parts for _, setup in signals(part.kernel.body, PipeSetup)}
    return sum(setup.directions.bit_count() * setup.slots * setup.slot_size for setup in setups.values())


def _automatic_bytes(kernel: Function, arch: str) -> int:
    """The size of the pipe that the compiler adds when it cuts a kernel into a cube half and a vector half."""
    if core_kind([kernel]) != "mixed":
        return 0
    return sum(ring.size for ring in Buffers(Placed(with_body(kernel, inlined(kernel.body)), arch)).pipe_rings())
