"""The movement of data between global memory and the memories on chip."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.card.batch import Padded, on_stack
from harness.card.machine import Machine
from harness.card.memory import View
from harness.card.patches import pasting
from harness.card.speculation import Speculation
from harness.card.values import (
    Data,
    Extents,
    Partial,
    Shortcut,
    TileValue,
    batched,
    check_valid,
    copied,
    corner,
    either,
    embed,
    inline,
    paste,
    settle,
    settled,
    track,
)
from harness.core import accepted
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import AccPhase, AtomicType, CachePolicy, MemorySpace, STPhase, TensorLayout, TileLayout
from harness.ir.nodes import Const, Expr
from harness.ir.op import Gives, OperandRole, Trait, Unit
from harness.ir.types import INDEX, TensorType, TileType
from harness.ops.builder import Site
from harness.ops.caches import check_policy
from harness.ops.compiler_rules import check_64_bits, check_inside, check_window_read, lacks, stays_flattened
from harness.ops.elementwise import arithmetic_in
from harness.ops.operands import (
    Indices,
    Memory,
    Offsets,
    Scalar,
    Shape,
    Stored,
    StoredTile,
    Switch,
    Target,
    TargetTensor,
    Tensor,
    Tile,
    Unfolding,
    ValidShape,
    constant,
    describe,
    literal,
)
from harness.ops.packed import PACKED_LAYOUTS, fetch_packed, store_packed
from harness.ops.plan import Plan
from harness.ops.quantise import drain, narrowing
from harness.ops.registry import Family, dtypes
from harness.ops.written import WrittenCall

op = Family("Loads and stores")

# BOOL and INDEX travel as the integers of their width.
MOVED = dtypes(
    "BOOL INDEX INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 FP16 BF16 FP32",
    a5="FP8E4M3FN FP8E5M2 FP8E8M0 FP4 FP4E2M1X2 FP4E1M2X2",
)
_ADDED = dtypes("FP32 FP16 INT32 INT16 INT8")
ATOMIC = {**_ADDED, "a2a3": _ADDED["a2a3"] | {DataType.BF16}}


def static_shape(site: Site, shape: Any) -> Shape:
    extents = tuple(constant(extent) for extent in shape)
    if not all(isinstance(extent, int) and extent > 0 for extent in extents):
        shown = describe(["?" if extent is None else extent for extent in shape]).replace("'", "")
        site.fail(
            "syntax.dynamic-shape",
            f"what is on chip needs a positive compile-time shape, not {shown}; narrow it with `valid_shape`",
        )
    return extents


def extents_of(shape: Indices) -> tuple[int | None, ...]:
    return tuple(extent.value if isinstance(extent, Const) else None for extent in shape)


def _may_be_whole(tensor: Tensor, offsets: Offsets, shape: Extents) -> bool:
    same_rank = len(tensor.type.shape) == len(shape)
    fits = same_rank and all(extent in (None, wanted) for extent, wanted in zip(tensor.type.shape, shape, strict=True))
    return fits and all(constant(offset) == 0 for offset in offsets)


def _is_whole(position: int, shape: Extents) -> str:
    """Source that tests whether a tile of `shape` is all of the view which is this input."""
    view = f"{{{position}}}"
    return f"{view}.shape == {shape} and {view}.valid is None and {view}.excess is None"


def _read_past_end(
    fault: Fault, machine: Machine, site: Site, view: View, at: Extents, extents: Extents, origin: int
) -> Partial:
    """The window of a load that overreaches, with what lies outside `view` undefined, with this `origin`.

    Raises `fault` unless it is accepted, either on the load's line or on that of a slice which overhangs.
    """
    findings = [*filter(None, [fault.cause]), site.loc.finding(fault.code, fault.problem, **fault.details)]
    if fault.kind != "out-of-bounds" or min(at) < 0 or accepted.sift(findings) == findings:
        raise fault
    inside = tuple(
        max(0, min(extent, limit - offset)) for extent, limit, offset in zip(extents, view.data.shape, at, strict=True)
    )
    data, undef = np.zeros(extents, view.data.dtype), np.full(extents, origin, np.int32)
    if 0 not in inside:
        part = track(view.window(at, inside).read(machine, site))
        data[corner(inside)], undef[corner(inside)] = part.data, part.undef
    return Partial(data, extents, undef)


def fetch(
    site: Site,
    tensor: Tensor,
    offsets: Offsets,
    shape: Shape,
    valid_shape: ValidShape | None = None,
    space: Memory = None,
    clamp: bool = False,
) -> Plan:
    """Read a window of `tensor` into a tile of `shape`. Only the valid region is read, or must exist."""
    site.same_rank(tensor, offsets=offsets, shape=shape, valid_shape=valid_shape)
    if tensor.type.layout in PACKED_LAYOUTS:
        return fetch_packed(site, tensor, offsets, shape, valid_shape, space, clamp)
    if tensor.type.layout is TensorLayout.MX_A_ND:  # The scales of a row, in their order.
        space = space or MemorySpace.Mat
    origin = site.origin(f"{site.name} does not fill what is outside its valid region")
    beyond = site.origin(f"{site.name} reads past the end of its tensor")

    def of_matrix(machine: Machine, view: View, at: Extents, wanted: None) -> TileValue:
        """Most loads are of an input, and need no view of their own."""
        if view.buffer.history is None and view.valid is None and not machine.on_access:
            (row, column), (height, width) = at, view.data.shape
            if 0 <= row <= height - shape[0] and 0 <= column <= width - shape[1]:
                return view.data[row : row + shape[0], column : column + shape[1]]
        return run(machine, view, at, wanted)

    def run(machine: Machine, view: View, at: Extents, wanted: Extents | None) -> TileValue:
        valid = shape if wanted is None or wanted == shape else check_valid(wanted, shape)
        try:
            if clamp or view.valid is not None:
                valid = view.cut(at, valid, clamp)
            if valid is shape or valid == shape:
                return view.window(at, shape).read(machine, site)
            if 0 in valid:
                return embed(np.zeros(valid, view.data.dtype), 0, shape, origin)
            part = track(view.window(at, valid).read(machine, site))
        except Fault as fault:
            part = _read_past_end(fault, machine, site, view, at, valid, beyond)
        return embed(part.data, part.undef, shape, origin)

    def for_batch(batch: Speculation, view: Any, at: Any, wanted: Any) -> Any:
        if wanted in (None, shape):
            return batch.load(site, view, at, shape)
        if not isinstance(wanted, tuple):
            return NotImplemented
        corners = batch.load(site, view, at, check_valid(wanted, shape))
        return corners if corners is NotImplemented else Padded(corners, shape, origin)

    type = site.tile(tensor.type.dtype, shape, space)
    is_matrix = len(shape) == 2 and valid_shape is None
    plan = Plan(type, of_matrix if is_matrix else run, [tensor, offsets, valid_shape], machine=True, reads=[tensor])
    if _may_be_whole(tensor, offsets, shape):
        is_whole = _is_whole(0, shape) + f" and {{2}} == {shape}" * (valid_shape is not None)
        plan.run = inline(plan.run, f"{{0}}.read(m, {{site}}) if {is_whole} else {{call}}", site=site)
    plan.run = batched(plan.run, for_batch)
    return plan


def _check_load(
    call: WrittenCall, tensor: Any, offsets: Any, shapes: Any, valid_shape: Any = None, clamp: Any = False, **_: Any
) -> None:
    call.gives(valid=check_window_read(call, tensor, offsets, shapes, valid_shape, clamp))


@op("pl.load tile.load", MOVED, unit=Unit.MEMORY, checks=[_check_load])
def load(
    site: Site,
    tensor: Tensor,
    offsets: Offsets,
    shapes: Indices,
    valid_shape: ValidShape | None = None,
    target_memory: Memory = None,
    clamp: bool = False,
    cache: CachePolicy | None = None,
) -> Plan:
    """Reads the window of `tensor` that starts at `offsets` into a tile."""
    check_policy(site, cache)
    return fetch(site, tensor, offsets, static_shape(site, shapes), valid_shape, site.memory(target_memory), clamp)


@op("ir.on_chip", MOVED, unit=Unit.MEMORY, traits=Trait.LOADS_WHOLE)
def on_chip(site: Site, tensor: Tensor) -> Plan:
    """The load that the compiler writes when tensor-level code computes with a whole tensor."""
    site.name, site.tensor_level = "the use of a whole tensor", True
    shape = static_shape(site, tensor.type.shape)
    return fetch(site, tensor, (literal(0),) * len(shape), shape)


def _lead(site: Site, source: Tile, target: Expr[Any], offsets: Offsets) -> Any:
    """A function that gives a region of `source` the rank of `target`, by leading axes of 1."""
    site.same_rank(target, offsets=offsets)
    extra = len(source.type.shape) - len(offsets)
    if math.prod(source.type.shape[: max(extra, 0)]) != 1:
        site.fail("syntax.shape", f"{source.type} has more axes than {target.type}")
    return lambda extents: (1,) * -extra + extents[max(extra, 0) :]


def _check_store(call: WrittenCall, tile: Any, offsets: Any, output_tensor: Any, shapes: Any = None, **_: Any) -> None:
    if not shapes and len(tile.type.shape) == len(offsets):
        check_inside(call, output_tensor, offsets, call.valid(tile))
    if not call.is_whole(output_tensor):
        call.gives(valid=None)


def _check_phase(call: WrittenCall, tile: Any, st_phase: STPhase = STPhase.Unspecified, **_: Any) -> None:
    """A final product sets a flag that only a final store clears, and such a store waits for the flag."""
    sources = [call.known.flow.source(root) for root in call.known.flow.roots(tile, through_views=False)]
    is_final = [bool(source and source.operand(OperandRole.PHASE) is AccPhase.Final) for source in sources]
    if all(is_final) and sources and st_phase is not STPhase.Final:
        call.fail("syntax.phase", "a result of `AccPhase.Final` must be stored with `st_phase=pl.STPhase.Final`")
    if not any(is_final) and st_phase is STPhase.Final:
        call.fail("syntax.phase", "`STPhase.Final` waits for a result of `AccPhase.Final`, and this is none")


@op("pl.store tile.store", MOVED, unit=Unit.MEMORY, traits=Trait.STORES, checks=[_check_store, _check_phase])
def store(
    site: Site,
    tile: StoredTile,
    offsets: Offsets,
    output_tensor: TargetTensor,
    shapes: Unfolding | None = None,
    *,
    atomic: AtomicType = AtomicType.None_,
    st_phase: STPhase | None = None,
    pre_quant: Scalar | None = None,
    pre_relu: Switch | None = None,
    cache: CachePolicy | None = None,
) -> Plan:
    """Writes the valid region of a tile into a tensor at `offsets`, and gives that tensor."""
    site.need_kernel()
    check_policy(site, cache, of_store=True)
    if output_tensor.type.layout is TensorLayout.NZ:
        is_plain = atomic is AtomicType.None_ and pre_quant is None and not pre_relu
        return store_packed(site, tile, offsets, output_tensor, is_plain)
    tile = drain(site, tile, output_tensor.type.dtype, pre_quant, pre_relu)
    rounds = narrowing(site, tile.type, output_tensor.type)
    lead, same_rank = _lead(site, tile, output_tensor, offsets), len(tile.type.shape) == len(offsets)
    # `shapes` says how the rows of a flat tile unfold into a tensor of more axes. Otherwise the tile decides.
    unfolded = static_shape(site, shapes) if shapes and not same_rank else None
    if unfolded and (len(unfolded) != len(offsets) or math.prod(unfolded) != math.prod(tile.type.shape)):
        site.fail(
            "syntax.shape", f"`shapes` {list(unfolded)} is not {tile.type} spread over the axes of {output_tensor.type}"
        )
    store_id, add = site.store_id(), atomic is AtomicType.Add
    method = View.add if add else View.write

    def run(machine: Machine, value: TileValue, at: Extents, view: View) -> None:
        data, undef = value.corner() if isinstance(value, Partial) else (value, None)
        if undef is not None and not data.size:
            return
        if not same_rank:
            extents = lead(data.shape)
            if unfolded and extents != lead(tile.type.shape) and unfolded != lead(tile.type.shape):
                raise Fault(
                    "unsupported.store", "a store that unfolds a partly valid tile by `shapes` is not simulated"
                )
            data = data.reshape(unfolded if unfolded and data.size == math.prod(unfolded) else extents)
            undef = None if undef is None else undef.reshape(data.shape)
        method(view.window(at, data.shape), machine, site, data, undef, store_id)

    target = [output_tensor]
    plan = Plan(None, run, [tile, offsets, output_tensor], machine=True, writes=target, rounds=rounds)
    plan.gives = output_tensor
    if add:
        plan.reads, plan.rounds = target, arithmetic_in(output_tensor.type.dtype)
    elif same_rank and _may_be_whole(output_tensor, offsets, shape := tile.type.shape):
        source = f"{{2}}.write(m, {{site}}, {{0}}, None, {store_id}) if {_is_whole(2, shape)} else {{call}}"
        plan.run = inline(run, source, site=site)
    if not unfolded:
        plan.run = batched(plan.run, partial(Speculation.store, site=site, store=method, store_id=store_id))
    return plan


@op("ir.publish", unit=Unit.MEMORY)
def publish(site: Site, tile: Tile, tensor: Tensor) -> Plan:
    """The store that the compiler writes for a computed value that leaves its kernel. Its valid region goes along."""
    plan = store(site, tile, (literal(0),) * len(tile.type.shape), tensor)
    stored = plan.run

    def run(machine: Machine, value: TileValue, at: Extents, view: View) -> None:
        stored(machine, value, at, view)
        view.valid = value.valid if isinstance(value, Partial) and value.valid != view.shape else None

    plan.run = replace(stored, general=run, plain=run) if isinstance(stored, Shortcut) else run
    return plan


def _place(target: View, source: View, at: Extents) -> None:
    window = target.window(at, (1,) * (len(at) - len(source.shape)) + source.shape)
    if window.buffer is not source.buffer or window.start != source.start:
        raise Fault(
            "unsupported.assemble-in-orchestrator",
            "an orchestrator moves no data: it can assemble only a tensor that it allocated for that one purpose",
            cure="Assemble inside a kernel instead",
        )


def _check_tiles_assembled(call: WrittenCall, target: Any, source: Any, **_: Any) -> None:
    if not call.tensor_level and not (isinstance(source.type, TileType) and isinstance(target.type, TileType)):
        call.fail("syntax.operand-kind", f"takes two tiles, not {target.type} and {source.type}")
    if not call.tensor_level and (source.type.space, target.type.space) == (MemorySpace.Acc, MemorySpace.Vec):
        call.fail(
            "syntax.memory-space",
            "cannot put the result of a matmul into a part of a tile in Vec, whose layout differs",
        )


def _check_assemble(call: WrittenCall, target: Any, source: Any, offset: Any, **_: Any) -> None:
    on_chip = isinstance(target.type, TileType)
    if on_chip:
        check_64_bits(call, offset)
        if call.args.get("pre_quant") is not None:
            call.need("scales into Mat", "syntax.argument", "takes no `pre_quant`")
    if len(source.type.shape) == len(offset):
        is_moved_whole = on_chip or not call.in_kernel  # An orchestrator makes the source a slice of the target.
        check_inside(call, target, offset, source.type.shape if is_moved_whole else call.valid(source))
    elif len(source.type.shape) == 1 and call.in_kernel and not on_chip:
        call.fail("syntax.shape", f"cannot store {source.type} into {target.type}; reshape it to one row first")
    call.gives(valid=target.type.shape if call.is_whole(target) else None, padded=call.known.of(target).padded)


@op(
    "*.assemble",
    MOVED,
    updates=True,
    unit=Unit.MEMORY,
    traits=Trait.STORES,
    checks=[_check_tiles_assembled, _check_assemble, stays_flattened, lacks("tile", "atomic")],
)
def assemble(
    site: Site,
    target: Target,
    source: Stored,
    offset: Offsets,
    *,
    atomic: AtomicType = AtomicType.None_,
    pre_quant: Scalar | None = None,
    pre_relu: Switch | None = None,
) -> Plan:
    """Writes `source` into `target` at `offset`, and gives `target`."""
    into: Any = target
    given: Any = source
    if atomic is AtomicType.Add and not (site.builder.in_kernel and isinstance(target.type, TensorType)):
        site.fail("syntax.placement", "an atomic add goes from a kernel into a tensor in global memory")
    if not site.builder.in_kernel and pre_quant is None and not pre_relu:
        site.same_dtype(target, source)
        site.same_rank(target, offset=offset)
        return Plan(None, _place, [target, source, offset], gives=target)
    tile = site.load(given) if isinstance(source.type, TensorType) else given
    if isinstance(target.type, TensorType):
        return store(site, tile, offset, into, atomic=atomic, pre_quant=pre_quant, pre_relu=pre_relu)
    tile = drain(site, tile, target.type.dtype, pre_quant, pre_relu)
    rounds, lead = narrowing(site, tile.type, target.type), _lead(site, tile, target, offset)

    shape, accumulates = target.type.shape, MemorySpace.Acc in (tile.type.space, target.type.space)
    same_rank = len(tile.type.shape) == len(shape)

    def run(whole: TileValue, part: TileValue, at: Extents) -> TileValue:
        if not same_rank:
            part = track(part)
            led = lead(part.data.shape)
            part = Partial(part.data.reshape(led), lead(part.valid), part.undef.reshape(led))
        pasted = paste(whole, shape, part, at)
        # An accumulator may yet be changed in place, so the patch cannot wait.
        return settled(pasted) if accumulates else pasted

    meaning = batched(run, pasting) if same_rank else run
    return Plan(target.type, meaning, [target, tile, offset], alias=target, rounds=rounds)


@op("pl.move tile.move", unit=Unit.MEMORY, traits=Trait.MOVES)
def move(
    site: Site,
    tile: Tile,
    target_memory: MemorySpace,
    blayout: TileLayout | None = None,
    slayout: TileLayout | None = None,
) -> Plan:
    """Copies a tile to another memory on chip."""
    run = copied if tile.type.space is MemorySpace.Acc else inline(unchanged, "{0}")
    return Plan(replace(tile.type, space=target_memory), batched(run, on_stack(unchanged)), [tile])


def unchanged(value: Any) -> Any:
    return value


@op("ir.bypass", unit=Unit.MEMORY)
def bypass(site: Site, value: Any, shared: Any) -> Plan:
    """What a mutant has in the place of an op that it leaves out. `shared` is the operand that the op updated."""
    return Plan(site.expected, unchanged, [value], alias=shared)


@op("pl.dim tensor.dim", unit=Unit.SCALAR, gives=Gives.EXTENT)
def dim(site: Site, tensor: Tensor | Tile, axis: int) -> Plan | Const:
    """The extent of one axis."""
    if not -len(tensor.type.shape) <= axis < len(tensor.type.shape):
        site.fail("syntax.shape", f"{tensor.type} has no axis {axis}")
    extent = tensor.type.shape[axis]
    if extent is None:
        return Plan(INDEX, lambda view: view.data.shape[axis], [tensor])
    return Const(INDEX, extent, folds=site.op.internal)  # The compiler knows `x.shape`, but reads `pl.dim` at run time.


op("ir.dim", unit=Unit.SCALAR, gives=Gives.EXTENT)(dim)  # Of no level, for `x[:, 0:8]` and `x.shape`.


@op("pl.dump_tag tensor.dump_tag", unit=Unit.MEMORY)
def dump_tag(site: Site, tensor: Tensor) -> Tensor:
    """It marks a tensor for the real runtime's dumps, and changes no result."""
    return tensor


def rearranged(move: Any, valid: Any) -> Any:
    """The meaning of an op that only moves elements: `move` on data and origins alike, `valid` on the valid shapes."""

    def tracked(*tiles: Partial) -> TileValue:
        data: Data = move(*(tile.data for tile in tiles))
        return settle(data, tuple(valid(*(tile.valid for tile in tiles))), move(*(tile.undef for tile in tiles)))

    return either(move, tracked)
