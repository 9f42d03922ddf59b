"""Rules for kernels that take several cores: split work, regions of the vector lanes, pipes and hard barriers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness.card.sync import why_unfilled
from harness.checks.tiles import Placed, is_tile, operands
from harness.core.finding import Finding
from harness.core.names import did_you_mean
from harness.ir import placement
from harness.ir.enums import FunctionType, MemorySpace
from harness.ir.flow import flow_of
from harness.ir.nodes import Apply, Body, Const, Function, Lanes, Program
from harness.ir.op import Gives, OperandRole, Trait, Unit
from harness.ir.signals import Barrier, PeerBuffer, PipeSetup, Release, Reservation, Transfer
from harness.ir.types import ScalarType, TileType
from harness.ir.walk import applied, giving, launches, signals, taking, uses, walk

_SIDES = {FunctionType.AIC: "aic", FunctionType.AIV: "aiv"}


def check(placed: Placed) -> Iterator[Finding]:
    for rule in (_halving, _regions, _transfers):
        yield from rule(placed.kernel)
    yield from _collectives(placed)
    for region in placement.regions(placed.kernel.body):
        if not region.halved and placement.split_axis(region.mode) is not None:
            yield from _full_width_work(placed, region)


def _collectives(placed: Placed) -> Iterator[Finding]:
    """The compiler turns a collective into signals before it cuts a kernel in two, and gives them to both cores."""
    for stmt in applied(placed.stmts, Trait.COLLECTIVE) if placed.products else ():
        has_vector_work = stmt.op.unit is not Unit.CONTROL or placement.core_kind([placed.kernel]) == "mixed"
        if has_vector_work and stmt.lanes is None:
            yield stmt.loc.finding(
                "race.collective-on-both-cores",
                f"this kernel also multiplies, so the cube core sends the signals of {stmt.spelling} too. A peer may "
                "take those for the vector core's, and go on before the data is there",
                cure="Call it in a kernel of its own",
                recoverable=True,
            )


def _full_width_work(placed: Placed, region: Lanes) -> Iterator[Finding]:
    """In a region that has pl.aiv_shard or pl.aic_gather, the compiler must see that each tile is one lane's half.

    A half comes from a shard of this region, or from a read whose address depends on the lane. It loses track of one
    that a loop or a branch hands on.
    """
    of_lane: set[object] = {region.index}
    for stmt in (each for each in walk(region.body) if isinstance(each, Apply) and each.results):
        follows = [var for var in uses(stmt) if var in of_lane]
        if not is_tile(tile := stmt.results[0]):
            if isinstance(tile.type, ScalarType) and (follows or stmt.op.gives is Gives.LANE):
                of_lane.add(tile)
            continue
        has_address = bool(stmt.effects.reads) or OperandRole.OFFSET in stmt.op.roles
        crosses = stmt.op.has(Trait.CROSSES_LANES) or any(
            placed.space(each) is MemorySpace.Acc for each in operands(stmt)
        )
        if crosses or any(has_address or is_tile(var) for var in follows):
            of_lane.update(stmt.results)
        elif placed.space(tile) is MemorySpace.Vec and not stmt.op.internal and (operands(stmt) or stmt.effects.reads):
            yield stmt.loc.finding(
                "syntax.full-width-in-region",
                f"this region works on halves, and the compiler takes what {stmt.spelling} gives for a whole tile",
                cure="Compute it from a pl.aiv_shard of this region, or load it at an offset that depends on the lane. "
                "A half cannot come from an earlier region or round",
            )
            return


def check_launches(program: Program) -> Iterator[Finding]:
    found = list(launches(program.entry.body))
    kernels = {part.kernel for launch in found for part in launch.parts}
    signalling = {kernel: [stmt for stmt, _ in signals(kernel.body, tuple)] for kernel in kernels}
    for launch in found:
        names = ((name, part.kernel) for part in launch.parts for name in (part.kernel.name, part.kernel.attr("alias")))
        parts = {name: signalling[kernel] for name, kernel in names if name}
        stmts = [stmt for part in launch.parts for stmt in signalling[part.kernel]]
        yield from _peers(parts, stmts)
        blocks = 1 if launch.blocks is None else launch.blocks.value if isinstance(launch.blocks, Const) else 0
        for stmt, barrier in signals(stmts, Barrier) if blocks else ():
            if barrier.hard and (reason := why_unfilled(launch, blocks, barrier.core_type, program.arch)):
                yield stmt.loc.finding("deadlock.barrier-unfilled", reason)


def _spaces(values: Any) -> set[MemorySpace]:
    return {value.type.space for value in values if isinstance(value.type, TileType)}


def _partial_reductions(body: Body, axis: int | None) -> Iterator[Finding]:
    for stmt in applied(body, Trait.REDUCES_COLUMNS if axis == 0 else Trait.REDUCES_ROWS) if axis is not None else ():
        message = f"pl.{stmt.op.name} reduces along the axis that is split, so each lane would see only half"
        yield stmt.loc.finding("syntax.split-reduction", f"{message}: split the other way, or not at all")


def _transposes(body: Body, axis: int | None) -> Iterator[Finding]:
    for stmt in taking(body, OperandRole.SWAPPED_AXIS) if axis is not None else ():
        source, *axes = stmt.arguments[:3]
        shape = source.type.shape
        if axis in [each % len(shape) for each in axes] and shape[axis] != 1 and _spaces(stmt.results):
            message = f"pl.{stmt.op.name} swaps the axis that is split, of which each lane has only half"
            yield stmt.loc.finding(
                "syntax.split-transpose", f"{message}: transpose where nothing is split, or use SplitMode.NONE"
            )


def _ramps(body: Body, axis: int | None) -> Iterator[Finding]:
    for stmt in applied(body, Trait.BY_POSITION) if axis is not None else ():
        if stmt.results[0].type.shape[axis:][:1] not in ((), (1,)):
            message = f"the values of pl.{stmt.op.name} depend on their position, so the compiler cannot halve it"
            yield stmt.loc.finding(
                "syntax.split-position", f"{message}: split the other way, or make it where nothing is split"
            )


def _halving(kernel: Function) -> Iterator[Finding]:
    axis = placement.halving(kernel)
    yield from _partial_reductions(kernel.body, axis)
    yield from _ramps(kernel.body, axis)
    yield from _transposes(kernel.body, axis if kernel.kind is FunctionType.InCore else None)
    if axis is not None and kernel.kind is not FunctionType.AIV and not placement.regions(kernel.body):
        for stmt in giving(kernel.body, Gives.LANE):
            yield stmt.loc.finding(
                "unsupported.split-lane", "under pl.split the lane is not simulated: use pl.split_aiv"
            )


def _regions(kernel: Function) -> Iterator[Finding]:
    regions = placement.regions(kernel.body)
    if not regions:
        return
    if kernel.attr("split"):
        yield regions[0].loc.finding(
            "syntax.split-twice",
            "a kernel is split either by pl.split or by pl.split_aiv, not by both",
            cure="Take pl.split out of its `optimizations`",
        )
    for region in regions:
        axis = placement.split_axis(region.mode)
        yield from _partial_reductions(region.body, axis)
        yield from _transposes(region.body, axis)
        yield from _ramps(region.body, axis if region.halved else None)
    inside, kept = set(walk(regions)), placement.lane_values(kernel.body)
    for stmt in (each for each in walk(kernel.body) if isinstance(each, Apply)):
        gives, takes = _spaces(stmt.results), _spaces(uses(stmt))
        on_cube = MemorySpace.Acc in gives and not stmt.effects.alias and bool(takes)
        to_vector = MemorySpace.Acc in takes and gives == {MemorySpace.Vec}
        fault = None
        if stmt in inside and on_cube:
            fault = "is cube work, which belongs outside the pl.split_aiv region"
        elif stmt in inside and to_vector and not stmt.op.has(Trait.CROSSES_LANES):
            fault = "reads the cube's result inside a pl.split_aiv region: bring it over with pl.aiv_shard"
        elif stmt not in inside and gives - {MemorySpace.Vec} and any(_spaces([v]) for v in kept & {*uses(stmt)}):
            fault = "reads on the cube what a pl.split_aiv region computed: send it with pl.aic_gather"
        elif stmt not in inside and gives == takes == {MemorySpace.Vec} and stmt.op.dtypes and not stmt.effects.alias:
            fault = "is vector work, and this kernel has pl.split_aiv regions: put it in one, with mode NONE if need be"
        if fault:
            yield stmt.loc.finding("syntax.lane-region", f"pl.{stmt.op.name} {fault}")


def _bytes_in_slot(tile: TileType, setup: PipeSetup) -> int:
    return replace(tile, dtype=setup.carries(tile.dtype)).nbytes


def _transfers(kernel: Function) -> Iterator[Finding]:
    side, flow = _SIDES.get(kernel.kind), flow_of(kernel)
    if side is None:
        return
    freed = {root for stmt, _ in signals(kernel.body, Release) for root in flow.roots(stmt.arguments[0])}
    pipes = {setup.pipe: setup for _, setup in signals(kernel.body, PipeSetup) if setup.side == side}
    set_up: set[tuple[int, int]] = set()
    for stmt, setup in signals(kernel.body, PipeSetup):
        if (setup.pipe, setup.directions) in set_up:
            yield stmt.loc.finding(
                "syntax.pipe-set-up-twice", f"pipe {setup.pipe} is set up twice; a kernel does that once"
            )
        set_up.add((setup.pipe, setup.directions))
    for stmt, transfer in signals(kernel.body, Transfer):
        name, id, direction = stmt.op.name, transfer.pipe, transfer.direction
        tile = (stmt.results or stmt.arguments)[0]
        if transfer.side != side:
            yield stmt.loc.finding("syntax.pipe-side", f"pl.{name} belongs in an {transfer.side.upper()} function")
        elif id not in pipes or not pipes[id].directions & direction:
            needs = f"pl.{side}_initialize_pipe(dir_mask={direction} or 3, id={id}, ...)"
            yield stmt.loc.finding("syntax.pipe-not-set-up", f"pl.{name} needs {needs} in {kernel.name!r}")
        elif side == "aic" and (size := _bytes_in_slot(tile.type, pipes[id])) > pipes[id].slot_size:
            message = f"{tile.type} takes {size} bytes, and a slot of pipe {id} has {pipes[id].slot_size}"
            yield stmt.loc.finding(
                "capacity.pipe-slot", message, cure="Raise `slot_size` at both ends, or send a smaller tile"
            )
        elif not transfer.pushes and tile not in freed:
            cure = f"call pl.tfree_to_{'aiv' if side == 'aic' else 'aic'} on the tile after its last use"
            yield stmt.loc.finding(
                "deadlock.slot-never-freed", f"nothing frees this slot, so the ring of pipe {id} fills up: {cure}"
            )


def _peers(parts: dict[str, list[Apply]], stmts: list[Apply]) -> Iterator[Finding]:
    """`stmts` are those of one launch that have a signal, and `parts` has them by the name of their kernel."""
    reserved = {kernel: [each.name for _, each in signals(own, Reservation)] for kernel, own in parts.items()}
    for stmt, (name, peer) in signals(stmts, PeerBuffer):
        if peer not in reserved:
            message = f"{peer!r} is not launched together with this kernel{did_you_mean(peer, reserved)}"
            yield stmt.loc.finding("signature.pipe-peer", f"{message}; call both from one Group function")
        elif name not in reserved[peer]:
            yield stmt.loc.finding(
                "signature.pipe-peer",
                f"{peer!r} reserves no {name!r}{did_you_mean(name, reserved[peer])}",
                cure="Use the name that the peer gives to pl.reserve_buffer",
            )
    first: dict[int, tuple[Apply, str]] = {}
    for stmt, setup in signals(stmts, PipeSetup):
        ring = f"dir_mask={setup.directions} and {setup.slots} slots of {setup.slot_size} bytes"
        ring += f", with {setup.epilogue.written}" if setup.epilogue else ""
        other, theirs = first.setdefault(setup.pipe, (stmt, ring))
        if ring != theirs:
            yield stmt.loc.finding(
                "signature.pipe-ends-differ",
                f"pipe {setup.pipe} has {ring} here, but {theirs} at {other.loc}",
                cure="Give both ends the same `dir_mask`, `slot_size` and `slot_num`",
            )
