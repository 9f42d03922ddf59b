"""Rules for kernels that take several cores: split work, regions of the vector lanes, pipes and hard barriers."""

from collections.abc import Iterator
from typing import Any

from harness.core.finding import Finding
from harness.core.names import did_you_mean
from harness.ir import placement
from harness.ir.enums import FunctionType, MemorySpace
from harness.ir.nodes import Apply, Const, Function, Launch, Program, Stmt
from harness.ir.placement import applied
from harness.ir.types import TileType
from harness.ir.walk import kernels, launches, roots, uses, walk
from harness.ops.pipes import TO_CUBE, TO_VECTOR, slots_of
from harness.ops.sync import why_unfilled

_REDUCTIONS = ("sum", "prod", "max", "min", "argmax", "argmin")
_SIDES = {FunctionType.AIC: "aic", FunctionType.AIV: "aiv"}
_TRANSFERS = {  # The side that each is written on, and its direction.
    "tpush_to_aiv": ("aic", TO_VECTOR),
    "tpop_from_aic": ("aiv", TO_VECTOR),
    "tpush_to_aic": ("aiv", TO_CUBE),
    "tpop_from_aiv": ("aic", TO_CUBE),
}


def check(program: Program) -> Iterator[Finding]:
    for kernel in kernels(program):
        yield from _halving(kernel)
        yield from _regions(kernel)
        yield from _transfers(kernel)
    for launch in launches(program.entry.body):
        yield from _peers(launch)
        blocks = 1 if launch.blocks is None else launch.blocks.value if isinstance(launch.blocks, Const) else None
        for barrier in _in_launch(launch, "syncall") if blocks else ():
            hard = barrier.args["gm_workspace"] is None
            if hard and (reason := why_unfilled(launch, blocks or 0, barrier.args["core_type"], program.arch)):
                yield barrier.loc.finding("deadlock", reason)


def _in_launch(launch: Launch, *prefixes: str) -> list[Apply]:
    return [stmt for part in launch.parts for stmt in applied(part.kernel.body, *prefixes)]


def _spaces(values: Any) -> set[MemorySpace]:
    return {value.type.space for value in values if isinstance(value.type, TileType)}


def _partial_reductions(body: list[Stmt], axis: int | None) -> Iterator[Finding]:
    for stmt in applied(body, "col_" if axis == 0 else "row_") if axis is not None else ():
        if stmt.op.name[4:] in _REDUCTIONS:
            message = f"pl.{stmt.op.name} reduces along the axis that is split, so each lane would see only half"
            yield stmt.loc.finding("syntax", f"{message}: split the other way, or not at all")


def _halving(kernel: Function) -> Iterator[Finding]:
    axis = placement.halving(kernel)
    yield from _partial_reductions(kernel.body, axis)
    if axis is not None and kernel.kind is not FunctionType.AIV and not placement.regions(kernel.body):
        for stmt in applied(kernel.body, "get_subblock_idx"):
            yield stmt.loc.finding("unsupported", "under pl.split the lane is not simulated: use pl.split_aiv")


def _regions(kernel: Function) -> Iterator[Finding]:
    regions = placement.regions(kernel.body)
    if not regions:
        return
    if kernel.attrs.get("split"):
        yield regions[0].loc.finding("syntax", "a kernel is split either by pl.split or by pl.split_aiv, not by both")
    for region in regions:
        yield from _partial_reductions(region.body, placement.split_axis(region.mode))
    inside, kept = set(walk(regions)), placement.lane_values(kernel.body)
    for stmt in applied(kernel.body, ""):
        gives, takes = _spaces(stmt.results), _spaces(uses(stmt))
        on_cube = MemorySpace.Acc in gives and not stmt.plan.alias and bool(takes)
        fault = None
        if stmt in inside and on_cube:
            fault = "is cube work, which belongs outside the pl.split_aiv region"
        elif stmt in inside and MemorySpace.Acc in takes and gives == {MemorySpace.Vec} and stmt.op.name != "aiv_shard":
            fault = "reads the cube's result inside a pl.split_aiv region: bring it over with pl.aiv_shard"
        elif stmt not in inside and gives - {MemorySpace.Vec} and any(_spaces([v]) for v in kept & {*uses(stmt)}):
            fault = "reads on the cube what a pl.split_aiv region computed: send it with pl.aic_gather"
        elif stmt not in inside and gives == takes == {MemorySpace.Vec} and stmt.op.dtypes and not stmt.plan.alias:
            fault = "is vector work, and this kernel has pl.split_aiv regions: put it in one, with mode NONE if need be"
        if fault:
            yield stmt.loc.finding("syntax", f"pl.{stmt.op.name} {fault}")


def _transfers(kernel: Function) -> Iterator[Finding]:
    side = _SIDES.get(kernel.kind)
    freed = {root.source for stmt in applied(kernel.body, "tfree_") for root in roots(stmt.args["tile"])}
    pipes = {each.args["id"] or 0: each.args for each in applied(kernel.body, f"{side}_initialize_pipe")}
    for stmt in applied(kernel.body, *_TRANSFERS) if side else ():
        name, id = stmt.op.name, stmt.args["id"] or 0
        written_on, direction = _TRANSFERS[name]
        tile = (stmt.results or (stmt.args["tile"],))[0].type
        if written_on != side:
            yield stmt.loc.finding("syntax", f"pl.{name} belongs in an {written_on.upper()} function")
        elif id not in pipes or not pipes[id]["dir_mask"] & direction:
            needs = f"pl.{side}_initialize_pipe(dir_mask={direction} or 3, id={id}, ...)"
            yield stmt.loc.finding("syntax", f"pl.{name} needs {needs} in {kernel.name!r}")
        elif side == "aic" and tile.nbytes > pipes[id]["slot_size"]:
            message = f"{tile} takes {tile.nbytes} bytes, and a slot of pipe {id} has {pipes[id]['slot_size']}"
            yield stmt.loc.finding("capacity", message)
        elif stmt.results and stmt not in freed:
            cure = f"call pl.tfree_to_{name[-3:]} on the tile after its last use"
            yield stmt.loc.finding("deadlock", f"nothing frees this slot, so the ring of pipe {id} fills up: {cure}")


def _peers(launch: Launch) -> Iterator[Finding]:
    reserved = {
        part.kernel.name: [each.args["name"] for each in applied(part.kernel.body, "reserve_buffer")]
        for part in launch.parts
    }
    for stmt in _in_launch(launch, "import_peer_buffer"):
        name, peer = stmt.args["name"], stmt.args["peer_func"]
        if peer not in reserved:
            message = f"{peer!r} is not launched together with this kernel{did_you_mean(peer, reserved)}"
            yield stmt.loc.finding("signature", f"{message}; call both from one Group function")
        elif name not in reserved[peer]:
            yield stmt.loc.finding("signature", f"{peer!r} reserves no {name!r}{did_you_mean(name, reserved[peer])}")
    first: dict[int, tuple[Apply, str]] = {}
    for stmt in _in_launch(launch, "aic_initialize_pipe", "aiv_initialize_pipe"):
        mask, size, id = stmt.args["dir_mask"], stmt.args["slot_size"], stmt.args["id"] or 0
        ring = f"dir_mask={mask} and {slots_of(mask, stmt.args['slot_num'])} slots of {size} bytes"
        other, theirs = first.setdefault(id, (stmt, ring))
        if ring != theirs:
            yield stmt.loc.finding("signature", f"pipe {id} has {ring} here, but {theirs} at {other.loc}")
