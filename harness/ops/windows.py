"""`pypto.language.distributed`: windows, ranks, and moving data between ranks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from harness.card.graph import Agent
from harness.card.memory import CACHE_LINE, View
from harness.card.ranks.cards import Cards
from harness.card.ranks.windows import on_peer
from harness.card.scheduler import Steps
from harness.card.values import NUMPY, Extents, track
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import AtomicType, CommEngine
from harness.ir.nodes import Const, Expr, PythonFunction
from harness.ir.op import Gives, Trait, Unit
from harness.ir.types import ScalarType, TensorType, TileType, show_shape
from harness.ops.builder import Site
from harness.ops.elementwise import arithmetic_in
from harness.ops.indexing import matrices
from harness.ops.memory import ATOMIC, MOVED, extents_of, fetch, static_shape, store
from harness.ops.operands import Index, Indices, Offsets, Scalar, Scratch, Stored, Tensor, Tile, ValidShape, describe
from harness.ops.plan import Plan
from harness.ops.registry import Family

op = Family("Windows and ranks")

_HANDLE = ScalarType(DataType.INT64)  # Of a window buffer or a context: a pointer, on a card.
_RANK = ScalarType(DataType.INT32)


def need_windows(site: Site, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.type.distributed:
            site.fail(
                "syntax.argument",
                f"`{name}` must be a window, which is annotated pld.DistributedTensor, and is a {tensor.type}",
            )


def _need_handle(site: Site, handle: Scalar, wanted: Gives, what: str) -> None:
    sources = [site.flow.source(root) for root in site.flow.roots(handle)]
    if handle.type != _HANDLE or not sources or any(source and source.op.gives is not wanted for source in sources):
        site.fail("syntax.argument", f"takes what {what} gives, not {describe(handle)}")


@op("pld.world_size pld_system.world_size", unit=Unit.SCALAR, traits=Trait.ON_HOST, gives=Gives.WORLD_SIZE)
def world_size(site: Site) -> Plan:
    """The number of ranks in the run. Only a host orchestrator can ask."""
    return Plan(ScalarType(DataType.INT64), lambda machine: machine.world_size, [], machine=True)


@op("pld.num_workers pld_system.num_workers", unit=Unit.SCALAR, traits=Trait.ON_HOST)
def num_workers(site: Site) -> Any:
    """The number of cards that this host has, which is `world_size`."""
    return site.call("pld.world_size")


@op(
    "pld.alloc_window_buffer pld_tensor.alloc_window_buffer",
    unit=Unit.MEMORY,
    traits=Trait.ON_HOST,
    gives=Gives.BUFFER,
)
def alloc_window_buffer(
    site: Site, size: Index | Indices, *, dtype: DataType | None = None, memory_source: str = "device"
) -> Any:
    """Zeroed memory on each rank, for windows: `size` bytes, or with `dtype` enough for the shape `size`.

    In a loop it gives the same memory every time.
    """
    if site.choice("memory_source", memory_source, ("device", "host")) == "host":
        site.need_a5()
    if isinstance(size, tuple) != (dtype is not None):
        site.fail("syntax.argument", "takes a number of bytes, or a shape together with `dtype`")
    if isinstance(size, tuple) and dtype:
        return site.call("pld.alloc_window_buffer", reduce(partial(site.call, "ir.times"), size, dtype.get_byte()))
    alignment = CACHE_LINE if site.version.does("whole-line windows") else 32

    def run(machine: Cards, count: int) -> Any:
        return machine.dispatcher.allocate(site, int(count), alignment)

    return Plan(_HANDLE, run, [size], machine=True)


@op("pld.window pld_tensor.window", unit=Unit.MEMORY, traits=Trait.ON_HOST)
def window(site: Site, buf: Scalar, shape: Indices, *, dtype: DataType) -> Plan:
    """A window buffer seen as a tensor. A dispatch gives each rank its own copy, which the other ranks can reach."""
    _need_handle(site, buf, Gives.BUFFER, "pld.alloc_window_buffer")
    if not shape:
        site.fail("syntax.shape", "needs a shape of one axis or more")

    def run(element: np.dtype[Any], allocation: Any, extents: Extents) -> Any:
        allocation.name = getattr(buf, "name", "") or allocation.name
        return allocation.window(tuple(map(int, extents)), element, NUMPY[dtype].itemsize)

    plan = Plan(TensorType(dtype, extents_of(shape), distributed=True), partial(run, NUMPY[dtype]), [buf, shape])
    plan.wide = partial(run, NUMPY[DataType.FP64]) if dtype.is_float() else None
    return plan


@op("ir.sub_worker", unit=Unit.CONTROL, traits=Trait.ON_HOST)
def sub_worker(site: Site, worker: Any, arguments: Any) -> Plan:
    assert isinstance(worker, PythonFunction)
    pairs = [pair for pair in zip(worker.directions, arguments, strict=True) if isinstance(pair[1].type, TensorType)]
    writes = [tensor for direction, tensor in pairs if direction.name != "In"]

    def run(machine: Cards, values: tuple[Any, ...]) -> None:
        machine.dispatcher.sub_worker(site.loc, worker, values)

    return Plan(None, run, [arguments], machine=True, writes=writes)


@op("pld.get_comm_ctx pld_system.get_comm_ctx", unit=Unit.SCALAR, gives=Gives.CONTEXT)
def get_comm_ctx(site: Site, dist_tensor: Tensor) -> Plan:
    """The group of ranks that a window was given to, for `rank` and `nranks`."""
    need_windows(site, dist_tensor=dist_tensor)
    return Plan(_HANDLE, lambda view: view.buffer, [dist_tensor])


def _of_context(site: Site, ctx: Scalar, ask: Callable[[Any], int]) -> Plan:
    site.need_kernel()
    _need_handle(site, ctx, Gives.CONTEXT, "pld.get_comm_ctx")

    def run(buffer: Any) -> int:
        if not buffer.is_window or buffer.rank is None:
            raise Fault(
                "signature.context", f"{site.name} needs a window that a host orchestrator has dispatched to this card"
            )
        return ask(buffer)

    return Plan(_RANK, run, [ctx])


@op("pld.rank pld_system.rank", unit=Unit.SCALAR)
def rank(site: Site, ctx: Scalar) -> Plan:
    """This rank's number within the group, from 0."""
    return _of_context(site, ctx, lambda buffer: buffer.member)


@op("pld.nranks pld_system.nranks", unit=Unit.SCALAR)
def nranks(site: Site, ctx: Scalar) -> Plan:
    """How many ranks the group has."""
    return _of_context(site, ctx, lambda buffer: len(buffer.allocation.copies))


@op("pld.remote_load pld_tile.remote_load", MOVED, unit=Unit.MEMORY)
def remote_load(
    site: Site, target: Tensor, peer: Index, offsets: Offsets, shape: Indices, valid_shape: ValidShape | None = None
) -> Plan:
    """Reads a tile from a peer's copy of a window."""
    need_windows(site, target=target)
    plan = fetch(site, target, offsets, static_shape(site, shape), valid_shape)
    load = plan.run

    def run(machine: Cards, view: View, at: Extents, wanted: Extents | None, other: int) -> Any:
        return load(machine, on_peer(view, other), at, wanted)

    return replace(plan, run=run, inputs=[*plan.inputs, peer])


def _check_atomic(site: Site, atomic: AtomicType, dtype: DataType) -> None:
    if atomic is AtomicType.Add and dtype not in ATOMIC[site.builder.arch]:
        site.fail("dtype.architecture", f"{site.builder.arch} cannot add {dtype} atomically")


@op(
    "pld.remote_store pld_tile.remote_store pld_tensor.remote_store",
    MOVED,
    unit=Unit.MEMORY,
    keywords={"src_tile": "src"},
)
def remote_store(
    site: Site, src: Stored, target: Tensor, peer: Index, offsets: Offsets, *, atomic: AtomicType = AtomicType.None_
) -> Any:
    """Writes a tile, or a tensor-level value, into a peer's copy of a window."""
    need_windows(site, target=target)
    is_tile = isinstance(src.type, TileType) and not src.type.tensor_level
    if site.name.startswith(f"pld.{'tensor' if is_tile else 'tile'}."):
        site.fail("syntax.level", f"`src` is a {src.type}, so use pld.{'tile' if is_tile else 'tensor'}.remote_store")
    given: Any = src
    if isinstance(src.type, TensorType):
        return site.call("pld.remote_store", site.load(given), target, peer, offsets, atomic=atomic)
    if len(target.type.shape) < 2:
        site.fail("syntax.shape", f"`target` needs two axes or more, and is a {target.type}")
    if any(extent != 1 for extent in src.type.shape[:-2]):
        site.fail("syntax.shape", f"sends one matrix, and a {src.type} has several")
    _check_atomic(site, atomic, site.same_dtype(src, target))
    plan = store(site, given, offsets, target, atomic=atomic)
    write = plan.run

    def run(machine: Cards, value: Any, at: Extents, view: View, other: int) -> None:
        write(machine, value, at, on_peer(view, other))

    return replace(plan, run=run, inputs=[*plan.inputs, peer], gives=None)


def _staging_bytes(
    site: Site, dtype: DataType, shape: tuple[int | None, ...], rows: int, columns: int, twice: bool
) -> int:
    """The data goes through a tile: all of it at once, unless `chunk_rows` and `chunk_cols` cut it up."""
    if min(rows, columns) < 0 or (twice and not (rows and columns)):
        site.fail(
            "syntax.argument",
            "`chunk_rows` and `chunk_cols` are 0 (no cutting) or more, and `pipeline=True` needs both",
        )
    height = None if None in shape[:-1] else math.prod(extent or 0 for extent in shape[:-1])
    extents = []
    for name, extent, chunk in (("chunk_rows", height, rows), ("chunk_cols", shape[-1], columns)):
        if extent is None and not chunk:
            site.fail("syntax.argument", f"the size of this transfer is known only at run time, so it needs `{name}`")
        extents.append(min(filter(None, (extent, chunk)), default=0))
    if (row := extents[1] * NUMPY[dtype].itemsize) % 32:
        problem = f"the compiler's staging tile gets rows of {row} bytes, and those of a tile are multiples of 32"
        site.fail("alignment.staging", problem, cure="Pad the rows, or give a `chunk_cols` that makes such a multiple")
    return math.prod(extents) * NUMPY[dtype].itemsize * (2 if twice else 1)


def _transfer(
    site: Site,
    sends: bool,
    dst: Tensor,
    peer: Index,
    src: Tensor,
    region: tuple[Indices | None, Indices | None, Indices | None],
    atomic: AtomicType = AtomicType.None_,
) -> Plan:
    """From memory to memory. `region` has the offsets in `dst`, those in `src`, and the shape, or none of them."""
    site.need_kernel()
    need_windows(site, **({"dst": dst} if sends else {"src": src}))
    dtype, (dst_offsets, src_offsets, shape) = site.same_dtype(dst, src), region
    _check_atomic(site, atomic, dtype)
    if len({each is None for each in region}) > 1:
        site.fail("syntax.argument", "takes `dst_offsets`, `src_offsets` and `shape` together, or none of them")
    site.same_rank(dst, src=src.type.shape, dst_offsets=dst_offsets, src_offsets=src_offsets, shape=shape)
    if shape is None and dst.type.shape != src.type.shape:
        site.fail("syntax.shape", f"{src.type} does not fill {dst.type}: give `dst_offsets`, `src_offsets` and `shape`")
    if any(isinstance(extent, Const) and extent.value <= 0 for extent in shape or ()):
        site.fail("syntax.shape", f"`shape` must be positive, not {describe(shape)}")
    store_id, adds = site.store_id(), atomic is AtomicType.Add

    def run(machine: Cards, to: View, other: int, source: View, at: Any, start: Any, extents: Any) -> None:
        if extents is None:
            at = start = (0,) * len(source.shape)
            extents = source.shape
        to, source = (on_peer(to, other), source) if sends else (to, on_peer(source, other))
        tile, part = track(source.window(start, extents).read(machine, site)), to.window(at, extents)
        (part.add if adds else part.write)(machine, site, tile.data, tile.undef, store_id)

    reads, rounds = [src, dst] if adds else [src], arithmetic_in(dtype) if adds else None
    return Plan(None, run, [dst, peer, src, *region], machine=True, reads=reads, writes=[dst], rounds=rounds)


@op("pld_tensor.put", MOVED, unit=Unit.MEMORY)
def put(
    site: Site,
    dst: Tensor,
    peer: Index,
    src: Tensor,
    dst_offsets: Offsets | None = None,
    src_offsets: Offsets | None = None,
    shape: Indices | None = None,
    *,
    atomic: AtomicType = AtomicType.None_,
    chunk_rows: int = 0,
    chunk_cols: int = 0,
    pipeline: bool = False,
) -> Plan:
    """Copies `src`, or a region of it, into a peer's copy of the window `dst`."""
    plan = _transfer(site, True, dst, peer, src, (dst_offsets, src_offsets, shape), atomic)
    extents = extents_of(shape) if shape else src.type.shape
    return replace(plan, scratch=_staging_bytes(site, src.type.dtype, extents, chunk_rows, chunk_cols, pipeline))


@op("pld_tensor.get", MOVED, unit=Unit.MEMORY)
def get(
    site: Site,
    dst: Tensor,
    peer: Index,
    src: Tensor,
    dst_offsets: Offsets | None = None,
    src_offsets: Offsets | None = None,
    shape: Indices | None = None,
    *,
    chunk_rows: int = 0,
    chunk_cols: int = 0,
    pipeline: bool = False,
) -> Plan:
    """Copies a peer's copy of the window `src`, or a region of it, into `dst`."""
    plan = _transfer(site, False, dst, peer, src, (dst_offsets, src_offsets, shape))
    extents = extents_of(shape) if shape else src.type.shape
    return replace(plan, scratch=_staging_bytes(site, src.type.dtype, extents, chunk_rows, chunk_cols, pipeline))


def _asynchronous(name: str, sends: bool, says: str) -> None:
    @op(f"pld_tensor.{name}", MOVED, unit=Unit.MEMORY, says=says)
    def rule(
        site: Site,
        dst: Tensor,
        peer: Index,
        src: Tensor,
        dst_offsets: Offsets | None = None,
        src_offsets: Offsets | None = None,
        shape: Indices | None = None,
        *,
        engine: CommEngine = CommEngine.URMA,
    ) -> Plan:
        site.need_a5()
        plan = _transfer(site, sends, dst, peer, src, (dst_offsets, src_offsets, shape))

        def later(machine: Cards, issued: list[Agent], *inputs: Any) -> Steps:
            machine.receive(issued)
            plan.run(machine, *inputs)
            yield from ()

        def run(machine: Cards, *inputs: Any) -> None:
            assert machine.core
            machine.core.job.deferred.append(later(machine, machine.send(), *inputs))

        return replace(plan, run=run, waits=False, gives=dst)


_asynchronous("put_async", True, "As `put`, on a5. The data moves only after the kernel, before its task ends.")
_asynchronous("get_async", False, "As `get`, on a5. The data moves only after the kernel, before its task ends.")


def _staged(site: Site, src: Tensor, stage: Tile, stage2: Any, *region: Indices | None) -> Any:
    """Checks the staging tiles, and gives the region. With one staging tile, the region may follow it directly."""
    region = (stage2, *region[:2]) if isinstance(stage2, tuple) else region
    *rows, columns = extents_of(region[2]) if region[2] else src.type.shape
    limits = None if None in rows else math.prod(extent or 0 for extent in rows), columns
    for tile in [stage, stage2] if isinstance(stage2, Expr) else [stage]:
        site.same_dtype(src, tile)
        matrices(site, stage=tile)
        if any(limit is not None and extent > limit for extent, limit in zip(tile.type.shape, limits, strict=True)):
            site.fail(
                "syntax.shape", f"the staging tile, a {tile.type}, is larger than the transfer, {show_shape(limits)}"
            )
    return region


@op("pld_tile.put", MOVED, unit=Unit.MEMORY)
def put_through(
    site: Site,
    dst: Tensor,
    peer: Index,
    src: Tensor,
    stage: Scratch,
    stage2: Scratch | Indices | None = None,
    dst_offsets: Indices | None = None,
    src_offsets: Indices | None = None,
    shape: Indices | None = None,
    *,
    atomic: AtomicType = AtomicType.None_,
) -> Plan:
    """As `pld.tensor.put`, through a staging tile of your own."""
    region = _staged(site, src, stage, stage2, dst_offsets, src_offsets, shape)
    plan = _transfer(site, True, dst, peer, src, region, atomic)
    return replace(plan, spoils=stage2 if isinstance(stage2, Expr) else None)


@op("pld_tile.get", MOVED, unit=Unit.MEMORY)
def get_through(
    site: Site,
    dst: Tensor,
    peer: Index,
    src: Tensor,
    stage: Scratch,
    stage2: Scratch | Indices | None = None,
    dst_offsets: Indices | None = None,
    src_offsets: Indices | None = None,
    shape: Indices | None = None,
) -> Plan:
    """As `pld.tensor.get`, through a staging tile of your own."""
    plan = _transfer(site, False, dst, peer, src, _staged(site, src, stage, stage2, dst_offsets, src_offsets, shape))
    return replace(plan, spoils=stage2 if isinstance(stage2, Expr) else None)
