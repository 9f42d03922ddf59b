"""Kernels that PyPTO's own checks let through, and on which its code generator or the assembler then fails.

Each has a clear meaning, so the kernel still runs here. What holds for one op only is in its `limits=`.
"""

from collections.abc import Iterator
from typing import Any

from harness.checks.tiles import Placed, is_tile, operands
from harness.core.config import MemoryPlanner
from harness.core.dtypes import DataType
from harness.core.finding import Finding, Related
from harness.core.versions import Version
from harness.ir.enums import ForKind, MemorySpace
from harness.ir.nodes import Apply, Copy, Expr, For, If, Var
from harness.ir.op import Op, OperandRole, Trait, Unit
from harness.ir.types import INDEX, ScalarType
from harness.ir.walk import bodies, taking, uses, walk
from harness.ops import dialect
from harness.ops.limits import NO_LIMITS, AssembledCall, Limits, Refusal


def check(placed: Placed) -> Iterator[Finding]:
    if placed.arch.name == "a2a3":
        yield from _transposed_products(placed)
        yield from _events(placed)
    if placed.planner is MemoryPlanner.PTOAS:
        yield from _merged_products(placed)
        yield from _pipelined_products(placed)
    for stmt in placed.applies:
        if [len(tensor.type.shape) for tensor in stmt.effects.writes] == [2] and stmt.op.has(Trait.STORES):
            yield from _stored_extents(placed, stmt)
        if Version(stmt.version).does("later assembler"):
            continue
        for code, rule in ("dtype.assembler", _lacking), ("syntax.assembler", _refused_shape):
            if lack := rule(placed, stmt):
                what, cure = lack
                yield stmt.loc.finding(code, f"PyPTO with ptoas 0.57 takes no {what}", cure=cure, recoverable=True)


def _transposed_products(placed: Placed) -> Iterator[Finding]:
    for stmt in taking(placed.applies, OperandRole.SWAPPED_AXIS):
        if not stmt.effects.alias and any(placed.space(tile) is MemorySpace.Acc for tile in operands(stmt)):
            yield stmt.loc.finding(
                "syntax.layout",
                "a2a3 transposes only row-major tiles, and the result of a product is not one",
                cure="Bring it to the vector core first, as `pl.add(result, 0.0)` does",
                recoverable=True,
            )


def _merged_products(placed: Placed) -> Iterator[Finding]:
    """With that planner, an op writes straight into the tile that a branch merges, whatever that tile's layout."""
    arms = (arm for stmt in placed.stmts if isinstance(stmt, If) for arm in bodies(stmt) if arm)
    for arm in arms:
        for merged, value in zip(last.targets, last.values, strict=True) if isinstance(last := arm[-1], Copy) else ():
            stmt = placed.source(value) if is_tile(value) else None
            if stmt and stmt in arm and stmt.op.in_place and placed.flow.has_product_layout(merged):
                yield stmt.loc.finding(
                    "syntax.layout",
                    "under MemoryPlanner.PTOAS, ptoas 0.57 refuses a branch's update of a tile that was computed from "
                    "the result of a product, as it has that result's layout",
                    "warning" if Version(stmt.version).does("later assembler") else "error",
                    cure="Use the default memory planner",
                    recoverable=True,
                )


def _pipelined_products(placed: Placed) -> Iterator[Finding]:
    """We do not model how that planner changes their buffers, so this says only what has been seen of such kernels."""
    transposed = dialect().op("ir.transposed")
    loops = (each for each in placed.stmts if isinstance(each, For) and each.kind is ForKind.Pipeline)
    for loop, stmt in ((loop, each) for loop in loops for each in placed.products if each in walk(loop.body)):
        in_a_branch = any(isinstance(each, If) and stmt in walk([each]) for each in loop.body)
        if in_a_branch or any((view := placed.source(x)) and view.op is transposed for x in operands(stmt)):
            yield stmt.loc.finding(
                "capacity.planner",
                "under MemoryPlanner.PTOAS, PyPTO 2026-08 fails to compile most kernels whose pl.pipeline has a "
                "product in a branch or of a transposed operand, and we cannot tell which",
                "warning",
                cure="Compile it with the real toolchain, or use the default memory planner",
            )
            return


def _events(placed: Placed) -> Iterator[Finding]:
    workspace, *events = (dialect().op(f"system.{name}") for name in ("set_ffts", "sync_set", "sync_wait"))
    first = next((stmt for stmt in placed.applies if stmt.op in events), None)
    if first and not Version(first.version).does("later assembler") and all(s.op != workspace for s in placed.applies):
        yield first.loc.finding(
            "syntax.event-workspace",
            f"on a2a3 the assembler takes {first.spelling} only in a kernel that gives the cores a workspace",
            cure="Call pl.system.set_ffts first",
            recoverable=True,
        )


def _lacking(placed: Placed, stmt: Apply) -> Refusal | None:
    """What the instruction set has for this call and the assembler does not, and the cure."""
    op, values = stmt.op, [*dict.fromkeys(uses(stmt)), *stmt.results]
    if op.unit is Unit.SCALAR and stmt.results and not any(placed.flow.dependents(stmt.results[0], lambda _: False)):
        return None  # The compiler drops it.
    if op.symbol == "+" and stmt.results[0].type.dtype.is_float():
        return "sum of two float scalars", "Write `a - (-b)`, or add them in the orchestrator"
    if instead := _limits(op).instead:
        return f"`{op.name}`", instead
    if op.has(Trait.FILLS) and stmt.results[0].type.dtype.is_unsigned_int():
        return "unsigned fill value", "Fill a signed tile, and view it with pl.reinterpret_view"
    in_memory = stmt.effects.reads or stmt.effects.writes
    computed = values if (op.unit is Unit.SCALAR or op.has(Trait.ONE_ELEMENT)) and not in_memory else []
    if len(computed) == 2 and not op.symbol and any(each.type == INDEX for each in computed):
        computed = []  # A cast to or from an INDEX is the one that it has.
    offsets = stmt.operand(OperandRole.OFFSET)
    scalars = [each for each in (*computed, *(offsets if isinstance(offsets, tuple) else ())) if isinstance(each, Var)]
    if any(isinstance(each.type, ScalarType) and each.type.dtype.is_unsigned_int() for each in scalars):
        return "unsigned scalar here", "Use a signed dtype, or pl.cast it to pl.INDEX first"
    return _refused_dtype(placed, stmt)


def _refused_dtype(placed: Placed, stmt: Apply) -> Refusal | None:
    if not (tiles := operands(stmt)):
        return None
    op, call = stmt.op, _assembled(placed, stmt)
    dtype, limits = call.tile.dtype, _limits(call.instruction)
    is_wide = any(tile.type.dtype.get_bit() == 64 for tile in tiles) and not limits.takes_64_bits
    if is_wide and op.in_place and op.dtypes and dtype in op.dtypes[call.arch]:
        return f"`{op.name}` of 64-bit tiles", "Compute in 32 bits"
    is_unsigned_target = any(each.type.dtype.is_unsigned_int() for each in stmt.effects.writes)
    if is_unsigned_target and dtype is DataType.INT32 and placed.space(tiles[0]) is MemorySpace.Acc:
        return "store of a product into an unsigned tensor", "Store it as INT32"
    if dtype.name in getattr(limits, call.arch).split():
        cure = limits.cure or f"Compute in {'FP32' if dtype.is_float() else 'INT32'}"
        return f"`{call.instruction.name}` of {dtype} tiles on {call.arch}", cure
    rule = _limits(op).dtype_rule
    return rule(call) if rule else None


def _refused_shape(placed: Placed, stmt: Apply) -> Refusal | None:
    rule = _limits(stmt.op).shape_rule
    if rule and (tiles := operands(stmt)) and placed.space(tiles[0]) is MemorySpace.Vec:
        return rule(_assembled(placed, stmt))
    return None


def _limits(op: Op) -> Limits:
    """An op that only a check has made, in the place of a helper, has no definition."""
    definition = dialect().definitions.get(op)
    return definition.limits if definition else NO_LIMITS


def _assembled(placed: Placed, stmt: Apply) -> AssembledCall:
    result = next((each.type for each in stmt.results if is_tile(each)), None)
    return AssembledCall(stmt.op, _instruction(stmt), placed.arch.name, operands(stmt)[0].type, result)


def _instruction(stmt: Apply) -> Op:
    """Upstream names the form of an op for a scalar with an `s`, and that for a column with `row_expand_`."""
    op, types = stmt.op, [each.type for each in stmt.arguments[:2] if isinstance(each, Expr)]
    if "rhs" not in op.parameters[:2] or len(types) < 2:
        return op
    if any(isinstance(each, ScalarType) for each in types):
        name = f"{op.name.rstrip('_')}s"
    elif types[0].shape != types[1].shape:
        name = f"row_expand_{op.name}"
    else:
        return op
    form = dialect().spellings.get(f"tile.{name}")
    return form.op if form else op


def _valid_extents(placed: Placed, tile: Any) -> Iterator[tuple[Apply, Any]]:
    """Each with the op that gave it to the tile. Later ops hand the valid shape on from their first operand."""
    while is_tile(tile) and (source := placed.source(tile)):
        pairs = zip(source.arguments, source.op.roles, strict=True)
        if given := [value for value, role in pairs if value and role is OperandRole.VALID_EXTENT]:
            yield from ((source, extent) for extent in (given[0] if isinstance(given[0], tuple) else given))
            return
        first = None if OperandRole.PADDING in source.op.roles else next(iter(operands(source)), None)
        tile = first if first and first.type.shape == tile.type.shape else None


def _stored_extents(placed: Placed, store: Apply) -> Iterator[Finding]:
    """The code for a store into a matrix uses the valid extents as they are, and the assembler takes only an INDEX."""
    for source, extent in _valid_extents(placed, store.operand(OperandRole.STORED)):
        if isinstance(extent, Var) and extent.type.dtype is not DataType.INDEX:
            yield source.loc.finding(
                "dtype.stored-extent",
                f"the assembler cannot store a tile whose valid extent is an {extent.type.dtype}, as line "
                f"{store.loc.line} does",
                cure=f"Write `pl.cast({extent.name or 'extent'}, pl.INDEX)`",
                related=(Related("stored", *store.loc),),
                recoverable=True,
            )
