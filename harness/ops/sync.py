"""Events between the cores of one cluster, and barriers between the blocks of one launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from harness.card.machine import Machine
from harness.card.memory import View
from harness.card.scheduler import Steps
from harness.card.sync import (
    EVENTS,
    LANE_EVENTS,
    PARTIES,
    count_flag,
    pass_barrier,
    set_event,
    set_lane_event,
    wait_for_event,
    wait_for_lane_event,
)
from harness.card.values import Extents
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import KernelType, PipeType, SyncAllMode
from harness.ir.nodes import Const
from harness.ir.op import Trait, Unit
from harness.ir.placement import CUBE, LANES
from harness.ir.signals import Barrier
from harness.ops.builder import Site
from harness.ops.operands import Index, Indices, Offsets, Tensor
from harness.ops.plan import Plan
from harness.ops.registry import Family
from harness.ops.written import WrittenCall

op = Family("Events and barriers")


def _no_effect(site: Site) -> Plan:
    """The pipes inside one core are not simulated."""
    site.need_kernel()
    return Plan(None, lambda: None, [])


for _name in ("bar_v", "bar_m", "bar_all"):
    op(f"system.{_name}", unit=Unit.CONTROL)(_no_effect)


def _check_pipe(call: WrittenCall, pipe: PipeType, **_: Any) -> None:
    if pipe not in (PipeType.V, PipeType.M, PipeType.ALL):
        call.need("any pipe's barrier", "syntax.argument", "takes the pipe V, M or ALL")


@op("system.barrier", unit=Unit.CONTROL, traits=Trait.ORDERS_PIPES, checks=[_check_pipe])
def barrier(site: Site, *, pipe: PipeType, core_type: KernelType | None = None) -> Plan:
    """Waits for the work of one pipe of this core. Those pipes are not simulated, so it changes nothing."""
    _side(site, core_type)
    return _no_effect(site)


def _flag(name: str, change: int, says: str) -> None:
    @op(f"system.{name}", unit=Unit.CONTROL, traits=Trait.ORDERS_PIPES, says=says)
    def rule(
        site: Site,
        src_pipe: PipeType,
        dst_pipe: PipeType,
        event_id: Index = 0,  # type: ignore[assignment]
        *,
        core_type: KernelType | None = None,
    ) -> Plan:
        side = _side(site, core_type)
        if src_pipe is dst_pipe or PipeType.ALL in (src_pipe, dst_pipe):
            site.fail("syntax.argument", "takes two different pipes, of which neither is ALL")

        def run(machine: Machine, event: int) -> Steps:
            _check_id("a flag", event, 8)
            return count_flag(machine, site.loc, f"flag {event} from {src_pipe.name} to {dst_pipe.name}", side, change)

        return Plan(None, run, [event_id], machine=True, waits=True)


_flag("set_flag", 1, "Sets a flag from one pipe of this core to another.")
_flag("wait_flag", -1, "Waits for a flag. Each wait needs a set of its own, which may come later in the kernel.")


def _check_id(what: str, given: int, count: int) -> None:
    if not 0 <= given < count:
        raise Fault("out-of-bounds.event", f"{what} has an id from 0 to {count - 1}, not {given}")


def _buffer_lock(name: str, change: int, says: str) -> None:
    @op(f"system.{name}", unit=Unit.CONTROL, says=says)
    def rule(site: Site, buf_id: Index, *, pipe: PipeType, mode: int = 0) -> Plan:
        site.need_kernel()
        site.need_a5()
        if pipe is PipeType.ALL or mode:
            site.fail("syntax.argument", "takes one pipe, and only the `mode` 0")

        def run(machine: Machine, number: int) -> Steps:
            _check_id("a buffer", number, 32)
            return count_flag(machine, site.loc, f"the release of buffer {number}", None, change, at_first=1)

        return Plan(None, run, [buf_id], machine=True, waits=True)


_buffer_lock(
    "get_buf", -1, "Takes a buffer id for one pipe of this core. It must be released before it is taken again."
)
_buffer_lock("rls_buf", 1, "Releases a buffer id.")


@op("system.sync_src system.sync_dst", unit=Unit.CONTROL)
def sync_src(site: Site, *, set_pipe: PipeType, wait_pipe: PipeType, event_id: int) -> Plan:
    """Orders the pipes inside one core. The real compiler does not take it."""
    site.fail("unsupported.event", "the real compiler generates no code for this, and orders one core's pipes itself")


@op("system.cacheinvalid", unit=Unit.CONTROL)
def cacheinvalid(
    site: Site, tensor: Tensor | None = None, shapes: Indices | None = None, offsets: Offsets | None = None
) -> Plan:
    """Drops what this core's cache holds of a tensor, or of all memory."""
    if len({each is None for each in (tensor, shapes, offsets)}) > 1:
        site.fail("syntax.argument", "takes a tensor with `shapes` and `offsets`, or nothing")
    site.need_kernel()
    if tensor is not None:
        site.same_rank(tensor, shapes=shapes, offsets=offsets)
    in_region = site.builder.lanes is not None

    def run(machine: Machine, view: View | None, at: Extents | None) -> None:
        """Given a region, it covers only the cache line at which the region starts."""
        first = view and at and view.window(at, (0,) * len(at))
        machine.invalidate_cache(_running(machine, in_region), first or None)

    return Plan(None, run, [tensor, offsets], machine=True)


@op("system.fence", unit=Unit.CONTROL)
def fence(site: Site) -> Plan:
    """Waits until this core's earlier writes have reached global memory."""
    site.need_kernel()
    in_region = site.builder.lanes is not None
    return Plan(None, lambda machine: machine.fence(_running(machine, in_region)), [], machine=True)


def _running(machine: Machine, in_region: bool) -> tuple[str, ...]:
    """What has no core of its own is done by every core of the kernel, and in a region by the running lane."""
    return (LANES[machine.lane],) if in_region else (CUBE, *LANES)


@op("system.set_ffts", unit=Unit.CONTROL)
def set_ffts(site: Site, workspace: Tensor) -> Plan:
    """Gives the cores a workspace for their events."""
    shape = workspace.type.shape
    if workspace.type.dtype is not DataType.INT64 or len(shape) != 1 or (shape[0] or 0) < 256:
        site.fail(
            "syntax.argument", f"takes an INT64 tensor of one axis and 256 elements or more, not {workspace.type}"
        )
    return _no_effect(site)


def _side(site: Site, given: KernelType | str | None) -> str | None:
    """The side that acts, or None for both."""
    site.need_kernel()
    core_type = given.name.lower() if isinstance(given, KernelType) else given
    if core_type not in (None, "aic", "aiv"):
        site.fail("syntax.argument", f"`core_type` is 'aic' or 'aiv', not {core_type!r}")
    if core_type == "aic" and site.builder.lanes is not None:
        site.fail("syntax.placement", "is the cube's work, which belongs outside the pl.split_aiv region")
    return core_type


def _check_event(site: Site, event_id: Index, count: int = EVENTS) -> None:
    if isinstance(event_id, Const) and event_id.value not in range(count):
        site.fail("syntax.argument", f"`event_id` is from 0 to {count - 1}, not {event_id.value}")


@op("system.sync_set", unit=Unit.CONTROL)
def sync_set(
    site: Site,
    event_id: Index,
    *,
    pipe: PipeType,
    ffts_mode: int | None = None,
    core_type: KernelType | str | None = None,
) -> Plan:
    """Raises an event for the other cores of the cluster."""
    side = _side(site, core_type)
    _check_event(site, event_id)
    if ffts_mode == 0:
        site.fail(
            "unsupported.event", "`ffts_mode=0`, an event between blocks, is not simulated: use pl.system.syncall"
        )
    if ffts_mode not in (None, 1, 2):
        site.fail("syntax.argument", f"`ffts_mode` is 0, 1 or 2, not {ffts_mode}")
    in_region, arch = site.builder.lanes is not None, site.builder.arch

    def run(machine: Machine, event: int) -> Steps:
        set_event(machine, event, side, in_region, ffts_mode or 2, arch)
        yield from ()

    return Plan(None, run, [event_id], machine=True, waits=True)


@op("system.sync_wait", unit=Unit.CONTROL)
def sync_wait(site: Site, event_id: Index, *, pipe: PipeType, core_type: KernelType | str | None = None) -> Plan:
    """Waits for an event from the other cores of the cluster.

    The sides of a mixed kernel run as one, so when one must wait the other goes on, to see if it sets the event.
    """
    side = _side(site, core_type)
    _check_event(site, event_id)
    in_region = site.builder.lanes is not None

    def run(machine: Machine, event: int) -> Steps:
        return wait_for_event(machine, site.loc, event, side, in_region)

    return Plan(None, run, [event_id], machine=True, waits=True)


def _lane_event(name: str, on_a2a3: Callable[..., Plan], act: Callable[..., Steps], says: str) -> None:
    @op(f"system.{name}", unit=Unit.CONTROL, says=says)
    def rule(site: Site, event_id: Index, *, pipe: PipeType, core_type: KernelType | None = None) -> Plan:
        if pipe in (PipeType.M, PipeType.ALL) or (pipe, site.builder.arch) == (PipeType.S, "a2a3"):
            site.fail("syntax.argument", f"cannot use the pipe {pipe.name} on {site.builder.arch}")
        if site.builder.arch == "a2a3":
            return on_a2a3(site, event_id, pipe=pipe, core_type=core_type)
        side, in_region = _side(site, core_type), site.builder.lanes is not None
        _check_event(site, event_id, 2 * LANE_EVENTS)

        def run(machine: Machine, event: int) -> Steps:
            return act(machine, site.loc, event, side, in_region)

        return Plan(None, run, [event_id], machine=True, waits=True)


_lane_event(
    "set_intra_block",
    sync_set,
    set_lane_event,
    "As `sync_set`, but on a5 between the cube and one lane. Event `e` of lane 1 is `e + 16` to the cube.",
)
_lane_event("wait_intra_block", sync_wait, wait_for_lane_event, "Waits for an event of `set_intra_block`.")

_BARRIER_CORES = {KernelType.MIX: "mix", KernelType.AIC: "aic_only", KernelType.AIV: "aiv_only"}


@op("system.syncall", unit=Unit.CONTROL, traits=Trait.JOINS_BLOCKS)
def syncall(
    site: Site,
    *,
    core_type: KernelType | str = KernelType.MIX,
    mode: SyncAllMode | str = SyncAllMode.HARD,
    gm_workspace: Tensor | None = None,
    used_cores: Index | None = None,
) -> Plan:
    """Waits until the other blocks of the launch have come here too."""
    site.need_kernel()
    cores = site.choice(
        "core_type", _BARRIER_CORES[core_type] if isinstance(core_type, KernelType) else core_type, PARTIES
    )
    mode = mode.name.lower() if isinstance(mode, SyncAllMode) else mode
    soft, arch = site.choice("mode", mode, ("hard", "soft")) == "soft", site.builder.arch
    if (gm_workspace is not None, used_cores is not None) != (soft, soft):
        site.fail("syntax.argument", "mode='soft' takes `gm_workspace` and `used_cores`, and mode='hard' takes neither")
    if gm_workspace and gm_workspace.type.dtype is not DataType.INT32:
        site.fail("dtype.operand", f"`gm_workspace` is an INT32 tensor, not {gm_workspace.type}")
    if site.builder.lanes is not None:
        site.fail(
            "unsupported.barrier", "a barrier is simulated only outside pl.split_aiv regions, where both lanes reach it"
        )

    def run(machine: Machine, workspace: View | None, used: int) -> Steps:
        return pass_barrier(machine, site, cores, workspace, used, arch)

    reads = [gm_workspace] if gm_workspace else []
    signal = Barrier(cores, not soft)
    return Plan(None, run, [gm_workspace, used_cores], machine=True, waits=True, reads=reads, signal=signal)
