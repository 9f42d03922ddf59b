"""Signals between ranks, and the collectives that are built on them.

A rank signals by changing a cell of a peer's window, and waits for a cell of its own. A collective is a call that every
rank of a group makes, and `card.ranks.collectives` has what each one does. In a kernel, a collective is a part of that
kernel. In a host orchestrator, it is a dispatch of its own to every rank.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from harness.card.memory import View
from harness.card.ranks.cards import Cards
from harness.card.ranks.collectives import Collective, CollectiveCall
from harness.card.scheduler import Steps
from harness.card.values import Extents
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.arch import ARCHITECTURES
from harness.ir.enums import NotifyOp, ReduceOp, WaitCmp
from harness.ir.nodes import Const
from harness.ir.op import Trait, Unit
from harness.ir.signals import Builtin
from harness.ops.builder import Site
from harness.ops.elementwise import arithmetic_in
from harness.ops.operands import Index, Offsets, Switch, Tensor
from harness.ops.plan import Plan
from harness.ops.registry import Family
from harness.ops.windows import need_windows
from harness.ops.written import WrittenCall

op = Family("Signals and collectives")

MAX_DEFERRED = 64  # Conditions that one task may register.
MAX_HOST_RANKS = 16  # With more, upstream's own kernels for the host return without doing anything.

_COLLECTIVE = Trait.COLLECTIVE | Trait.SIGNALS_RANKS
_AS_TASK = _COLLECTIVE | Trait.MAKES_A_TASK
_COMBINE = {ReduceOp.Sum: np.add, ReduceOp.Max: np.maximum, ReduceOp.Min: np.minimum, ReduceOp.Prod: np.multiply}
_FP32 = (DataType.FP32,)


def _need_cells(site: Site, **tensors: Tensor) -> None:
    need_windows(site, **tensors)
    for name, tensor in tensors.items():
        if tensor.type.dtype is not DataType.INT32:
            site.fail("dtype.operand", f"`{name}` must hold INT32, and is a {tensor.type}")


def _check_signal(site: Site, offsets: Offsets, **signal: Tensor) -> None:
    site.need_kernel()
    _need_cells(site, **signal)
    site.same_rank(*signal.values(), offsets=offsets)


@op("pld_system.notify", unit=Unit.CONTROL, traits=Trait.SIGNALS_RANKS)
def notify(site: Site, target: Tensor, peer: Index, offsets: Offsets, value: Index, *, op: NotifyOp) -> Plan:
    """Adds `value` to a cell of a peer's copy of a window, or sets the cell to it."""
    _check_signal(site, offsets, target=target)
    sets = op is NotifyOp.Set

    def run(machine: Cards, view: View, other: int, at: Extents, amount: int) -> None:
        machine.signals.notify(site, view, other, at, amount, sets)

    reads = [] if sets else [target]
    return Plan(None, run, [target, peer, offsets, value], machine=True, reads=reads, writes=[target])


@op("pld_system.wait", unit=Unit.CONTROL, traits=Trait.SIGNALS_RANKS)
def wait(site: Site, signal: Tensor, offsets: Offsets, expected: Index, *, cmp: WaitCmp) -> Plan:
    """Holds the core until a cell of this rank's copy of a window equals `expected`, or is at least that."""
    _check_signal(site, offsets, signal=signal)

    def run(machine: Cards, view: View, at: Extents, wanted: int) -> Steps:
        return machine.signals.wait(site, view, at, wanted, cmp is WaitCmp.Eq)

    return Plan(None, run, [signal, offsets, expected], machine=True, waits=True, reads=[signal])


@op("pld_system.defer_wait", unit=Unit.CONTROL, traits=Trait.SIGNALS_RANKS | Trait.DEFERS)
def defer_wait(site: Site, signal: Tensor, offsets: Offsets, expected: Index, *, cmp: WaitCmp) -> Plan:
    """Keeps this task from ending until a cell is at least `expected`. The kernel goes on, and gives up its core."""
    _check_signal(site, offsets, signal=signal)
    if cmp is not WaitCmp.Ge:
        site.fail("syntax.argument", "takes only `cmp=pld.WaitCmp.Ge`")

    def run(machine: Cards, view: View, at: Extents, wanted: int) -> None:
        if not 0 <= wanted < 2**31:
            raise Fault(
                "out-of-bounds.deferred-wait", f"a deferred wait is for a value from 0 to 2**31 - 1, not {wanted}"
            )
        steps = machine.signals.deferred_wait(site, view, at, wanted)
        assert machine.core
        machine.core.job.deferred.append(steps)
        if len(machine.core.job.deferred) > MAX_DEFERRED:
            raise Fault("capacity.deferred-wait", f"one task can defer at most {MAX_DEFERRED} waits")

    return Plan(None, run, [signal, offsets, expected], machine=True, reads=[signal])


def _plan(
    site: Site,
    signal: Tensor,
    operands: Mapping[str, Tensor],
    does: Callable[..., Steps],
    *,
    reads: tuple[Tensor, ...] = (),
    options: tuple[str, ...] = (),
    name: str = "",
    once: bool = False,
) -> Plan:
    """`does` takes a `Collective` and the views of `operands`. Those that are not in `reads` alone are written."""
    name, store_id, target = name or site.op.name, site.store_id(), operands.get("target")
    on_host = not site.builder.in_kernel
    _need_cells(site, signal=signal)
    need_windows(site, **{key: each for key, each in operands.items() if on_host or key in ("target", "recv_counts")})

    def steps(machine: Cards, cells: View, *views: View) -> Steps:
        given = dict(zip(operands, views, strict=True))
        call = Collective(machine, site, store_id, cells, CollectiveCall(name, options, given.get("target")))
        if on_host and call.count > MAX_HOST_RANKS:
            raise Fault(
                "unsupported.ranks", f"on the host a collective takes up to {MAX_HOST_RANKS} ranks, not {call.count}"
            )
        return does(call, *views)

    def order(machine: Cards, *windows: View) -> None:
        machine.dispatcher.collective(site.loc, lambda *copies: steps(machine, *copies), windows)

    writes = [signal, *(operands[key] for key in ("target", "recv_counts") if key in operands)]
    dtype = target.type.dtype if target else DataType.FP32
    builtin = Builtin("__".join([f"builtin.tensor.{name}", *options, dtype.name.lower()]), once) if on_host else None
    return Plan(
        None,
        order if on_host else steps,
        [signal, *operands.values()],
        machine=True,
        waits=not on_host,
        reads=[signal, *reads],
        writes=writes,
        gives=target or signal,
        signal=builtin,
    )


def _check_mesh(site: Site, signal: Tensor, lanes: int = 1, wider: bool = False, flat_on_host: bool = False) -> None:
    """It has a row for each rank. On the host it may also have one axis, or spare columns if `wider`."""
    shape, on_host = signal.type.shape, not site.builder.in_kernel
    if on_host and len(shape) == 1 and lanes == 1:
        return
    if on_host and flat_on_host:
        site.fail("syntax.shape", f"on the host, `signal` must have the shape [ranks], and is a {signal.type}")
    if len(shape) != 2 or (shape[1] is not None and (shape[1] < lanes or (shape[1] > lanes and not wider))):
        site.fail("syntax.shape", f"`signal` must have the shape [ranks, {lanes}], and is a {signal.type}")


def _check_cores(site: Site, core_num: int, mesh: bool = True) -> None:
    most = 2 * ARCHITECTURES[site.builder.arch].clusters if mesh and not site.builder.in_kernel else 1
    if not 1 <= core_num <= most:
        site.fail(
            "syntax.argument",
            f"`core_num` is from 1 to {most} here, not {core_num}",
            cure="Only a mesh on the host takes several cores",
        )


def _check_lanes(site: Site, signal: Tensor, core_num: int) -> None:
    _check_cores(site, core_num)
    _check_mesh(site, signal, core_num, wider=core_num > 1, flat_on_host=core_num == 1)


def _check_dtype(site: Site, target: Tensor, allowed: tuple[DataType, ...]) -> None:
    if target.type.dtype not in allowed:
        site.fail("dtype.operand", f"takes {' or '.join(each.name for each in allowed)} here, not {target.type.dtype}")


def _check_rows(
    site: Site, source: Tensor, target: Tensor, rows: int | None = None, on_host: tuple[DataType, ...] = _FP32
) -> None:
    """Both have two axes, and the same shape unless the source has `rows` rows."""
    site.same_dtype(source, target)
    if source is target:
        site.fail("syntax.argument", "the input and `target` must be different tensors")
    if not site.builder.in_kernel:
        _check_dtype(site, target, on_host)
    wanted = (rows or target.type.shape[0], target.type.shape[-1])
    pairs = zip(source.type.shape, wanted, strict=False)
    if {len(source.type.shape), len(target.type.shape)} != {2} or any(None not in (a, b) and a != b for a, b in pairs):
        shape = f"[{rows or 'rows'}, size]"
        site.fail(
            "syntax.shape",
            f"takes an input of {shape} and a `target` of [rows, size], not {source.type} and {target.type}",
        )


def _check_row_for_each_rank(site: Site, target: Tensor, signal: Tensor) -> None:
    if len({target.type.shape[0], signal.type.shape[0]} - {None}) > 1:
        site.fail(
            "syntax.shape",
            f"`target` and `signal` both need a row for each rank, and are a {target.type} and a {signal.type}",
        )


@op("pld_tensor.barrier", unit=Unit.CONTROL, traits=_COLLECTIVE)
def barrier(site: Site, signal: Tensor) -> Plan:
    """Waits until every rank has come to it. Like every collective, it leaves its signal as it found it."""
    _check_mesh(site, signal, flat_on_host=True)
    return _plan(site, signal, {}, Collective.barrier)


@op("pld_tensor.allreduce", unit=Unit.VECTOR, traits=_COLLECTIVE)
def allreduce(
    site: Site,
    target: Tensor,
    signal: Tensor | None = None,
    *,
    op: ReduceOp = ReduceOp.Sum,
    mode: str = "mesh",
    core_num: int = 1,
) -> Any:
    """Leaves in every rank's copy of `target` the sum, maximum, minimum or product over all copies."""
    ring, on_host = site.choice("mode", mode, ("mesh", "ring")) == "ring", not site.builder.in_kernel
    _check_cores(site, core_num, mesh=not ring)
    if signal is None:
        if ring or not on_host:
            site.fail("syntax.argument", "needs a `signal`", cure="Only a mesh in a host orchestrator makes its own")
        shape = [site.call("pld.world_size"), core_num]
        buffer = site.call("pld.alloc_window_buffer", shape, dtype=DataType.INT32)
        signal = site.call("pld.window", buffer, shape, dtype=DataType.INT32)
        return site.call("pld_tensor.allreduce", target, signal, op=op, core_num=core_num)
    _check_dtype(site, target, _FP32 if ring and on_host else (DataType.FP16, DataType.FP32))
    if not ring:
        _check_mesh(site, signal, core_num, wider=on_host)
    elif on_host and op is not ReduceOp.Sum:
        site.fail("syntax.argument", "on the host a ring can only sum")
    else:
        _check_ring(site, signal)
    reduction = partial(Collective.ring_allreduce, on_host=on_host) if ring else Collective.allreduce
    does = partial(reduction, combine=_COMBINE[op])
    name = "allreduce_ring" if ring else "allreduce"
    plan = _plan(site, signal, {"target": target}, does, reads=(target,), options=(op.name.lower(),), name=name)
    plan.rounds = arithmetic_in(target.type.dtype)
    return plan


def _check_ring(site: Site, signal: Tensor) -> None:
    shape, extra = signal.type.shape, int(not site.builder.in_kernel)
    rows, ranks = shape if len(shape) == 2 else (0, 0)
    if rows is not None and ranks is not None and rows != 2 * (ranks - 1) + extra:
        wanted = f"[2 * (ranks - 1){' + 1' * extra}, ranks]"
        site.fail("syntax.shape", f"the `signal` of a ring must have the shape {wanted}, and is a {signal.type}")


@op("pld_tensor.broadcast", unit=Unit.MEMORY, traits=_COLLECTIVE)
def broadcast(site: Site, target: Tensor, signal: Tensor, *, root: int, core_num: int = 1) -> Plan:
    """Copies the root's `target` to every rank. The root does not wait until they have read it."""
    _check_lanes(site, signal, core_num)
    if root < 0:
        site.fail("syntax.argument", f"`root` is a rank, 0 or more, not {root}")
    if not site.builder.in_kernel:
        _check_dtype(site, target, _FP32)
    does = partial(Collective.broadcast, root=root)
    return _plan(site, signal, {"target": target}, does, reads=(target,), options=(f"root{root}",))


@op("pld_tensor.reduce_scatter", unit=Unit.VECTOR, traits=_COLLECTIVE)
def reduce_scatter(
    site: Site, target: Tensor, signal: Tensor, *, op: ReduceOp = ReduceOp.Sum, core_num: int = 1
) -> Plan:
    """Leaves in row `r` of rank `r`'s `target` the reduction of that row over all ranks. The host only sums."""
    _check_lanes(site, signal, core_num)
    if len(target.type.shape) != 2:
        site.fail("syntax.argument", f"takes a `target` of [ranks, size], not a {target.type}")
    if op is not ReduceOp.Sum and not (site.builder.in_kernel and site.version.does("any scattered reduction")):
        site.fail("syntax.argument", "can only sum here", cure=site.version.note("any scattered reduction"))
    if not site.builder.in_kernel:
        _check_dtype(site, target, _FP32)
    does = partial(Collective.reduce_scatter, combine=_COMBINE[op])
    plan = _plan(site, signal, {"target": target}, does, reads=(target,), options=(op.name.lower(),))
    plan.rounds = arithmetic_in(target.type.dtype)
    return plan


def _not_in_a_kernel(parameter: str, usual: Any) -> Callable[..., None]:
    def check(call: WrittenCall, **_: Any) -> None:
        given = call.args.get(parameter, usual)
        if call.in_kernel and getattr(given, "value", given) != usual:
            call.fail("syntax.argument", f"in a kernel `{parameter}` is {usual!r}", cure="Call it in the orchestrator")

    return check


def _defers_in_a_kernel(call: WrittenCall, defer: Any = False, **_: Any) -> None:
    if getattr(defer, "value", defer) and not call.in_kernel:
        call.fail("syntax.placement", "with `defer` it belongs in a `with pl.at(level=pl.Level.CORE_GROUP)`")


@op(
    "pld_tensor.allgather",
    unit=Unit.MEMORY,
    traits=_AS_TASK,
    checks=[_not_in_a_kernel("engine", "aiv"), _defers_in_a_kernel],
)
def allgather(
    site: Site, local_data: Tensor, target: Tensor, signal: Tensor, *, engine: str = "aiv", defer: Switch = False
) -> Plan:
    """Puts rank `r`'s one row in row `r` of every rank's `target`. Only `engine="ccu"` waits for them to be ready.

    With `defer` the kernel goes on, and its task ends when the other ranks' rows have come.
    """
    if waits := site.choice("engine", engine, ("aiv", "ccu")) == "ccu":
        site.need_a5()
    _check_mesh(site, signal)
    _check_rows(site, local_data, target, rows=1)
    _check_row_for_each_rank(site, target, signal)
    operands = {"local_data": local_data, "target": target}
    return _plan(site, signal, operands, lambda call, *views: call.allgather(*views, waits, defer), reads=(local_data,))


@op("pld_tensor.all_to_all", unit=Unit.MEMORY, traits=_COLLECTIVE)
def all_to_all(site: Site, input: Tensor, target: Tensor, signal: Tensor) -> Plan:
    """Puts row `d` of rank `r`'s input in row `r` of rank `d`'s `target`. It does not wait for them to be ready."""
    _check_mesh(site, signal)
    _check_rows(site, input, target)
    _check_row_for_each_rank(site, target, signal)
    operands = {"input": input, "target": target}
    return _plan(site, signal, operands, Collective.all_to_all, reads=(input,))


@op("pld_tensor.all_to_all_v", unit=Unit.MEMORY, traits=_AS_TASK, checks=[_not_in_a_kernel("core_num", 1)])
def all_to_all_v(
    site: Site,
    input: Tensor,
    target: Tensor,
    signal: Tensor,
    send_counts: Tensor,
    recv_counts: Tensor,
    *,
    core_num: Index | None = None,
) -> Plan:
    """As `all_to_all`, with a block of rows for each rank. `send_counts` of them go, as `recv_counts` then says."""
    whole = not site.version.does("counted rows")
    if isinstance(core_num, Const) and core_num.value < 1:
        site.fail("syntax.argument", f"`core_num` is 1 or more, not {core_num.value}")
    _check_mesh(site, signal, wider=not whole)
    _check_rows(site, input, target, on_host=_FP32 if whole else (DataType.FP32, DataType.INT8))
    _need_cells(site, recv_counts=recv_counts)
    ranks, rows = signal.type.shape[0], target.type.shape[0]
    if not ranks or not rows or rows % ranks:
        site.fail(
            "syntax.shape",
            f"needs a `target` whose rows divide among the ranks of `signal`: {target.type}, {signal.type}",
        )
    if send_counts.type.shape not in ((ranks,), (ranks, 1)) or recv_counts.type.shape != (ranks, 1):
        site.fail(
            "syntax.shape", f"needs counts of the shape [{ranks}, 1], not {send_counts.type} and {recv_counts.type}"
        )
    site.same_dtype(recv_counts, send_counts)
    operands = {"input": input, "target": target, "send_counts": send_counts, "recv_counts": recv_counts}
    reads = (input, send_counts)
    plan = _plan(site, signal, operands, lambda call, *views: call.all_to_all_v(*views, whole), reads=reads, once=True)
    plan.behaviour = "counted rows"
    return plan


def _in_a_cards_orchestrator(call: WrittenCall, **_: Any) -> None:
    if call.in_kernel:
        call.fail("syntax.placement", "is a task of its own, so it belongs in a card's orchestrator")


@op("pld_tensor.indexed_all_to_all_v", unit=Unit.MEMORY, traits=_AS_TASK, checks=[_in_a_cards_orchestrator])
def indexed_all_to_all_v(
    site: Site,
    input: Tensor,
    target: Tensor,
    signal: Tensor,
    send_counts: Tensor,
    recv_counts: Tensor,
    index: Tensor,
    *,
    core_num: Index | None = None,
) -> Plan:
    """As `all_to_all_v`, on a5. Row `d` of `index` lists the rows of `input` that go to rank `d`."""
    site.need_a5()
    if not site.builder.in_kernel:
        site.fail("syntax.placement", "belongs in a card's orchestrator")
    cores = core_num.value if isinstance(core_num, Const) else 1
    if cores < 1:
        site.fail("syntax.argument", f"`core_num` is 1 or more, not {cores}")
    _check_mesh(site, signal, cores, wider=True)
    _need_cells(site, send_counts=send_counts)
    site.same_dtype(send_counts, recv_counts, index)
    site.same_dtype(input, target)
    _check_dtype(site, target, (DataType.FP32, DataType.INT8))
    if len({signal, send_counts, recv_counts}) < 3 or input is target:
        site.fail("syntax.argument", "the signal, the two counts, the input and `target` must be different tensors")
    if any(len(each.type.shape) != 2 for each in (input, target, index)):
        site.fail("syntax.shape", "`input`, `target` and `index` have two axes")
    operands = {"input": input, "target": target, "send_counts": send_counts, "received": recv_counts, "index": index}
    plan = _plan(site, signal, operands, Collective.indexed_all_to_all_v, reads=(input, send_counts, index))
    plan.writes = [*plan.writes, recv_counts]
    return plan
