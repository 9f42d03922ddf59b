"""Pipes between the cube core and the vector lanes of a cluster: a kernel's own, and those that the compiler adds."""

from __future__ import annotations

import copy
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from harness.card.graph import Agent
from harness.card.machine import Machine
from harness.card.scheduler import Wait
from harness.card.sync import PIPE_SLOTS, Pipe, pipes_of
from harness.card.values import Partial, TileValue, corner, embed, settle, track
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import MemorySpace
from harness.ir.nodes import Const
from harness.ir.op import Unit
from harness.ir.placement import CUBE, LANES, VECTOR, split_axis
from harness.ir.signals import TO_CUBE, TO_VECTOR, PeerBuffer, PipeSetup, Release, Reservation, Transfer
from harness.ir.types import ScalarType, TileType
from harness.ops.builder import Site
from harness.ops.epilogues import epilogue_of, finished
from harness.ops.lanes import half, halved, joined
from harness.ops.operands import Fields, Index, Shape, Switch, Tile
from harness.ops.plan import Plan
from harness.ops.registry import Family

op = Family("Pipes")

_ADDRESS = ScalarType(DataType.INT32)


class Sent(NamedTuple):
    tile: TileValue
    site: Site
    type: TileType
    split: int
    by: Sequence[Agent]
    half: int | None  # Which half of the cube core's tile a lane fills, if not its own.


def _check_transfer(site: Site, split: int, shape: tuple[int, ...]) -> None:
    site.need_kernel()
    if site.builder.lanes is not None:
        site.fail("unsupported.pipe", "inside a pl.split_aiv region only pl.aiv_shard and pl.aic_gather are simulated")
    if split not in range(5):
        site.fail(
            "syntax.argument", f"`split` is 0 (none), 1 or 3 (up and down), or 2 or 4 (left and right), not {split}"
        )
    if len(shape) != 2:
        site.fail("syntax.shape", f"a pipe carries tiles of two axes, not {list(shape)}")


@op("pl.reserve_buffer system.reserve_buffer", unit=Unit.CONTROL)
def reserve_buffer(site: Site, *, name: str, size: int, base: int = -1) -> Plan:
    """Sets memory aside on this core for a pipe's slots.

    Its address only names the buffer to the pipe.
    """
    site.need_kernel()
    if size <= 0:
        site.fail("syntax.argument", f"`size` must be positive, not {size}")
    return Plan(_ADDRESS, lambda: max(base, 0), [], signal=Reservation(name, size))


@op("pl.import_peer_buffer system.import_peer_buffer", unit=Unit.CONTROL)
def import_peer_buffer(site: Site, *, name: str, peer_func: str) -> Plan:
    """Names the memory that the other core reserved for a pipe."""
    site.need_kernel()
    return Plan(_ADDRESS, lambda: 0, [], signal=PeerBuffer(name, peer_func))


def _initializer(side: str) -> None:
    @op(
        f"pl.{side}_initialize_pipe system.{side}_initialize_pipe",
        says="Sets up this core's end of a pipe.",
        unit=Unit.CONTROL,
    )
    def rule(
        site: Site,
        c2v_consumer_buf: Index = 0,  # type: ignore[assignment]
        v2c_consumer_buf: Index = 0,  # type: ignore[assignment]
        *,
        dir_mask: int,
        slot_size: int,
        slot_num: int | None = None,
        local_slot_num: int | None = None,
        id: int | None = None,
        c2v_dtype: DataType | None = None,
        pre_relu: Switch | None = None,
        acc_push_epilogue: Fields | None = None,
    ) -> Plan:
        site.need_kernel()
        epilogue = epilogue_of(site, acc_push_epilogue, c2v_dtype, pre_relu)
        if epilogue and dir_mask != TO_VECTOR:
            site.fail("syntax.argument", "a pipe that converts has `dir_mask=1`")
        if dir_mask not in (1, 2, 3):
            site.fail(
                "syntax.argument", f"`dir_mask` is 1 (cube to vector), 2 (vector to cube) or 3 (both), not {dir_mask}"
            )
        if any(each is not None and each <= 0 for each in (slot_size, slot_num, local_slot_num)):
            site.fail("syntax.argument", "`slot_size`, `slot_num` and `local_slot_num` must be positive")
        slots = slot_num or (4 if dir_mask == TO_VECTOR | TO_CUBE else 8)
        if local_slot_num is not None and site.builder.arch == "a5":
            site.fail("unsupported.architecture", "only a2a3 has `local_slot_num`")
        if (local_slot_num or 0) > slots:
            site.fail("syntax.argument", f"`local_slot_num` is {local_slot_num}, and the ring has only {slots} slots")

        setup = PipeSetup(id or 0, side, dir_mask, slots, slot_size, epilogue)
        site.builder.pipes[setup.pipe, side] = setup

        def run(machine: Machine) -> None:
            machine.shared[PipeSetup, setup.pipe, side] = setup

        return Plan(None, run, [], machine=True, signal=setup)


_initializer("aic")
_initializer("aiv")


def _check_lane(site: Site, lane: Index | None, split: int) -> None:
    if lane is not None and not split:
        site.fail("syntax.argument", "`aiv_subblockid` needs a `split` from 1 to 4")
    if isinstance(lane, Const) and lane.value not in (0, 1):
        site.fail("syntax.argument", f"`aiv_subblockid` is 0 or 1, not {lane.value}")
    if lane is not None and not isinstance(lane, Const) and lane.type.dtype is not DataType.INT64:
        site.fail("dtype.operand", f"`aiv_subblockid` must be INT64, not {lane.type.dtype}; use pl.cast")


def _half_named(lane: int | None) -> int | None:
    if lane not in (None, 0, 1):
        raise Fault("out-of-bounds.lane", f"`aiv_subblockid` is 0 or 1, not {lane}")
    return lane


def _push(site: Site, direction: int, tile: Tile, split: int, id: int | None, lane: Index | None = None) -> Plan:
    _check_transfer(site, split, tile.type.shape)
    _check_lane(site, lane, split)

    def run(machine: Machine, value: TileValue, named: int | None, wide: bool = False) -> Generator[Wait, None, None]:
        rings = pipes_of(machine, direction, id, on_cube=direction == TO_VECTOR)
        setup = machine.shared.get((PipeSetup, id or 0, "aic" if direction == TO_VECTOR else "aiv"))
        slots, type = setup.slots if setup else PIPE_SLOTS, tile.type
        if setup and setup.epilogue:
            if split:
                raise Fault("signature.pipe", f"a pipe that converts takes split=0, not {split}")
            value = finished(machine, id or 0, setup.epilogue, value, type, wide)
            type = replace(type, dtype=setup.carries(type.dtype))
        reason = f"a free slot in pipe {id or 0}: all {slots} are pushed and not freed"
        yield reason, lambda: all(ring.taken < slots for ring in rings)
        for ring in rings:
            ring.reuse_slot(machine, slots)
        by = machine.send()
        for ring in rings:
            ring.sent.append(Sent(copy.deepcopy(value), site, type, split, by, _half_named(named)))
            ring.taken += 1

    plan = Plan(None, run, [tile, lane], machine=True, waits=True, signal=Transfer(id or 0, direction, True, split))
    written = site.builder.pipes.get((id or 0, "aic")) if direction == TO_VECTOR else None
    if written and (arrives := written.carries(tile.type.dtype)) is not tile.type.dtype:
        plan.rounds = arrives, "rint"
    plan.wide = partial(run, wide=True)
    return plan


@op("pl.tpush_to_aiv tile.tpush_to_aiv system.tpush_to_aiv", unit=Unit.CONTROL)
def tpush_to_aiv(site: Site, tile: Tile, *, split: int, lane_stride: int | None = None, id: int | None = None) -> Plan:
    """Sends a tile from the cube core to the vector lanes."""
    return _push(site, TO_VECTOR, tile, split, id)


@op("pl.tpush_to_aic tile.tpush_to_aic system.tpush_to_aic", unit=Unit.CONTROL)
def tpush_to_aic(
    site: Site, tile: Tile, *, split: int, id: int | None = None, aiv_subblockid: Index | None = None
) -> Plan:
    """Sends a tile from a vector lane to the cube core. It fills the half `aiv_subblockid`, by default its own."""
    return _push(site, TO_CUBE, tile, split, id, aiv_subblockid)


def _in_order(tiles: list[TileValue], sent: list[Sent]) -> list[TileValue]:
    """The lanes' tiles, by the half that each fills."""
    halves = [lane if each.half is None else each.half for lane, each in enumerate(sent)]
    if len(set(halves)) < len(halves):
        raise Fault("race.pipe-lane", f"both lanes pushed to half {halves[0]} of this tile, at {sent[0].site.loc}")
    return tiles[::-1] if halves[0] else tiles


def _pop(
    site: Site,
    direction: int,
    shape: Shape | None,
    dtype: DataType | None,
    split: int,
    id: int | None,
    stride: int | None,
    chosen: Index | None = None,
) -> Plan:
    """A vector function that the compiler halves is written, and runs here, at full width: see `placement.halving`."""
    if isinstance(site.expected, TileType):
        shape, dtype = shape or site.expected.shape, dtype or site.expected.dtype
    if shape is None or dtype is None:
        site.fail(
            "syntax.argument", "needs `shape` and `dtype`, or a variable that is annotated `pl.Tile[shape, dtype]`"
        )
    _check_transfer(site, split, shape)
    _check_lane(site, chosen, split)
    type = site.tile(dtype, shape, MemorySpace.Vec if direction == TO_VECTOR else MemorySpace.Mat)
    axis, origin = split_axis(split), site.origin(f"{site.name} receives a tile that was only partly valid")

    def receive(machine: Machine, sent: list[Sent], named: int | None) -> TileValue:
        first, lane = sent[0], machine.lane
        on_cube, on_lane = (first.type, type) if direction == TO_VECTOR else (type, first.type)
        fits = on_lane.shape in (on_cube.shape, halved(on_cube.shape, axis))
        if not fits or first.type.dtype is not dtype or split_axis(first.split) != axis:
            pushed = f"{first.site.loc} pushed {first.type} with split={first.split}"
            raise Fault("signature.pipe", f"this pops {type} with split={split}, but {pushed}")
        tiles = [each.tile for each in sent]
        if named is not None and machine.core and machine.core.kernel.lanes > 1 and named != lane:
            raise Fault("unsupported.pipe", f"lane {lane} pops the other lane's half, which is not simulated")
        if direction == TO_VECTOR:
            return (
                tiles[0]
                if axis is None or on_lane.shape == on_cube.shape
                else half(tiles[0], axis, lane, origin, stride)
            )
        if axis is not None and on_lane.shape == on_cube.shape:
            tiles = [half(tile, axis, lane, origin) for lane, tile in enumerate((tiles[0], tiles[-1]))]
        tiles = _in_order(tiles, sent)
        whole, where = track(joined(tiles[0], tiles[-1], axis)), corner(type.shape)
        return settle(whole.data[where], tuple(map(min, whole.valid, type.shape)), whole.undef[where])

    def run(machine: Machine, named: int | None) -> Generator[Wait, None, TileValue]:
        rings = pipes_of(machine, direction, id, on_cube=direction == TO_CUBE)
        yield f"a tile from pipe {id or 0}, which is empty", lambda: all(ring.sent for ring in rings)
        sent = [ring.sent.popleft() for ring in rings]
        machine.receive([agent for each in sent for agent in each.by])
        tile = receive(machine, sent, _half_named(named))
        if isinstance(tile, Partial):  # The valid shape does not travel.
            padded = track(embed(*tile.corner(), type.shape, origin))
            return settle(padded.data, type.shape, padded.undef)
        return tile

    return Plan(type, run, [chosen], machine=True, waits=True, signal=Transfer(id or 0, direction, False, split))


@op("pl.tpop_from_aic tile.tpop_from_aic system.tpop_from_aic", unit=Unit.CONTROL)
def tpop_from_aic(
    site: Site,
    *,
    shape: Shape | None = None,
    dtype: DataType | None = None,
    split: int = 0,
    lane_stride: int | None = None,
    id: int | None = None,
    aiv_subblockid: Index | None = None,
) -> Plan:
    """Waits for a tile from the cube core."""
    return _pop(site, TO_VECTOR, shape, dtype, split, id, lane_stride, aiv_subblockid)


@op("pl.tpop_from_aiv tile.tpop_from_aiv system.tpop_from_aiv", unit=Unit.CONTROL)
def tpop_from_aiv(
    site: Site, *, shape: Shape | None = None, dtype: DataType | None = None, split: int = 0, id: int | None = None
) -> Plan:
    """Waits for a tile from the vector lanes."""
    return _pop(site, TO_CUBE, shape, dtype, split, id, None)


def _freer(producer: str, direction: int) -> None:
    @op(
        f"pl.tfree_to_{producer} system.tfree_to_{producer}", says="Frees the slot of a popped tile.", unit=Unit.CONTROL
    )
    def rule(site: Site, tile: Tile, *, split: int | None = None, id: int | None = None) -> Plan:
        sources = (site.flow.source(root) for root in site.flow.roots(tile))
        signals = (source.effects.signal for source in sources if source)
        pops = [each for each in signals if isinstance(each, Transfer) and each.direction == direction]
        if not pops:
            site.fail("syntax.argument", f"takes the tile that pl.tpop_from_{producer} gave")
        pipe = pops[0].pipe
        if id not in (None, pipe):
            site.fail("syntax.argument", f"`id` is {id}, but the tile came from pipe {pipe}")

        def run(machine: Machine) -> None:
            for ring in pipes_of(machine, direction, pipe, on_cube=direction == TO_CUBE):
                if ring.taken == len(ring.sent):
                    raise Fault(
                        "race.pipe-slot", f"this frees a slot of pipe {pipe} again, so a push may overwrite one in use"
                    )
                ring.taken -= 1
                ring.freed.append(machine.send())

        return Plan(None, run, [], machine=True, signal=Release(pipe))


_freer("aic", TO_VECTOR)
_freer("aiv", TO_CUBE)


# The marks that `passes.kernels` puts in a mixed kernel, by which a run tells its cube core from its vector cores.


def _name(machine: Machine, side: str, in_region: bool) -> str:
    return LANES[machine.lane] if in_region and side == VECTOR else side


def _cores(name: str) -> tuple[str, ...]:
    return LANES if name == VECTOR else (name,)


@op("ir.halves_begin", unit=Unit.CONTROL)
def halves_begin(site: Site) -> Plan:
    def run(machine: Machine) -> None:
        machine.cluster().halves_marked = True
        machine.become(CUBE)
        machine.become(VECTOR)

    return Plan(None, run, [], machine=True)


@op("ir.halves_on", unit=Unit.CONTROL)
def halves_on(site: Site, side: str, in_region: bool) -> Plan:
    """The accesses that follow are made by this side."""
    return Plan(None, lambda machine: machine.become(_name(machine, side, in_region)), [], machine=True)


@op("ir.halves_push", unit=Unit.CONTROL)
def halves_push(site: Site, side: str, in_region: bool, channel: int, slots: int) -> Plan:
    """A push to the pipe that the compiler adds. When its ring is full, it waits for the oldest slot to be freed."""

    def run(machine: Machine) -> None:
        cluster, cores = machine.cluster(), _cores(_name(machine, side, in_region))
        cluster.pipes.setdefault((side, machine.lane), Pipe()).reuse_slot(machine, slots, cores)
        cluster.pushed[channel] = machine.send(cores)

    return Plan(None, run, [], machine=True)


@op("ir.halves_pop", unit=Unit.CONTROL)
def halves_pop(site: Site, side: str, in_region: bool, channel: int) -> Plan:
    other = VECTOR if side == CUBE else CUBE

    def run(machine: Machine) -> None:
        cluster, cores = machine.cluster(), _cores(_name(machine, side, in_region))
        machine.receive(cluster.pushed.get(channel, ()), cores)
        cluster.pipes.setdefault((other, machine.lane), Pipe()).freed.append(machine.send(cores))

    return Plan(None, run, [], machine=True)
