"""Kernels that PyPTO's own checks let through, and on which its code generator or the assembler then fails.

Each has a clear meaning, so the kernel still runs here.
"""

from collections.abc import Iterator
from typing import Any

from harness.checks.tiles import Placed, is_tile, operands
from harness.core.dtypes import DataType
from harness.core.finding import Finding, Related
from harness.core.versions import Version
from harness.ir.enums import MemorySpace
from harness.ir.nodes import Apply, Expr, Var
from harness.ir.op import OperandRole, Trait, Unit
from harness.ir.types import INDEX, ScalarType
from harness.ir.walk import taking, uses
from harness.ops import dialect

_ARITHMETIC = "add", "sub", "mul", "div"
_EXPANSIONS = " ".join(f"{axis}_expand_{name}" for axis in ("row", "col") for name in (*_ARITHMETIC, "max", "min"))
_UNSIGNED, _WIDE = "UINT8 UINT16 UINT32", "INT64 UINT64"
# For each architecture: instructions, and dtypes that a card has for them and August's toolchain refuses.
_REFUSED_DTYPES = {
    "a2a3": [("ands ors xors", "INT32 UINT32"), ("cmps", _UNSIGNED), ("shrs", "INT8 UINT8"), ("fillpad", _WIDE)],
    "a5": [
        (f"sub mul maximum cmps row_argmax row_argmin {_EXPANSIONS}", "BF16"),
        ("adds subs muls maximums minimums fmods rems cmps div row_expand_add", _UNSIGNED),
        ("abs", "INT8 INT16 INT32"),
        ("row_max row_min", "INT8 UINT8"),
        ("row_sum row_max row_min transpose concat fillpad", _WIDE),
    ],
}


def check(placed: Placed) -> Iterator[Finding]:
    if placed.arch.name == "a2a3":
        yield from _transposed_products(placed)
        yield from _events(placed)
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


def _lacking(placed: Placed, stmt: Apply) -> tuple[str, str] | None:
    """What the instruction set has for this call and the assembler does not, and the cure."""
    op, values = stmt.op, [*dict.fromkeys(uses(stmt)), *stmt.results]
    if op.unit is Unit.SCALAR and stmt.results and not any(placed.flow.dependents(stmt.results[0], lambda _: False)):
        return None  # The compiler drops it.
    if op.symbol == "+" and stmt.results[0].type.dtype.is_float():
        return "sum of two float scalars", "Write `a - (-b)`, or add them in the orchestrator"
    if op.name == "expands":
        return "`expands`", "Use pl.full"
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
    is_wide = any(tile.type.dtype.get_bit() == 64 for tile in operands(stmt)) and _instruction(stmt) != "shls"
    if is_wide and op.in_place and op.dtypes and operands(stmt)[0].type.dtype in op.dtypes[placed.arch.name]:
        return f"`{op.name}` of 64-bit tiles", "Compute in 32 bits"
    return _refused_dtype(placed, stmt)


def _refused_dtype(placed: Placed, stmt: Apply) -> tuple[str, str] | None:
    if not (tiles := operands(stmt)):
        return None
    name, dtype = _instruction(stmt), tiles[0].type.dtype
    if (stmt.op.name, name) == ("div", "row_expand_div") and dtype.is_int():
        return "`div` of integers by a column", "Use pl.row_expand_div"
    is_unsigned_target = any(each.type.dtype.is_unsigned_int() for each in stmt.effects.writes)
    if is_unsigned_target and dtype is DataType.INT32 and placed.space(tiles[0]) is MemorySpace.Acc:
        return "store of a product into an unsigned tensor", "Store it as INT32"
    for names, dtypes in _REFUSED_DTYPES[placed.arch.name]:
        if name in names.split() and dtype.name in dtypes.split():
            cure = f"Compute in {'FP32' if dtype.is_float() or name == 'abs' else 'INT32'}"
            cure = "Give it a tile that is filled with the scalar" if name in ("ands", "ors", "xors") else cure
            return f"`{name}` of {dtype} tiles on {placed.arch.name}", cure
    return None


def _refused_shape(placed: Placed, stmt: Apply) -> tuple[str, str] | None:
    """The compiler lays a tile of one column out by columns, and most instructions take only rows."""
    tiles, results = operands(stmt), list(filter(is_tile, stmt.results))
    if not (tiles and results and placed.space(tiles[0]) is MemorySpace.Vec):
        return None
    name, shape, is_column = stmt.op.name, tiles[0].type.shape, _is_column(tiles[0])
    if name == "transpose" and _is_column(results[0]) and not is_column:
        return "`transpose` of one row", "Use pl.reshape"
    if name == "transpose" and is_column and not _is_column(results[0]) and placed.arch.name == "a2a3":
        return "`transpose` of one column on a2a3", "Use pl.reshape"
    if is_column and (stmt.op.has(Trait.REDUCES_ROWS) or name.startswith("row_expand") or name == "rems"):
        return f"`{name}` of a tile with one column", "Reshape it to one row, or use the op for two tiles of one shape"
    is_moved = placed.arch.name == "a2a3" and _instruction(stmt) == "cmps" and shape[0] != 32
    if is_column and name in ("cmp", "cmps") and (shape[0] % 32 or is_moved):
        return f"comparison of one column of {shape[0]} rows", "Reshape it to one row"
    if placed.arch.name == "a5" and _instruction(stmt) == "cmp" and shape[-1] != 32:
        return "`cmp` of two tiles on a5, unless they have 32 columns", "Compare their difference with 0"
    return None


def _is_column(tile: Var) -> bool:
    return bool(len(tile.type.shape) == 2 and tile.type.shape[0] > 1 == tile.type.shape[1])


def _instruction(stmt: Apply) -> str:
    """The op that the compiler makes of a call: `mul` is `muls` with a scalar, and `row_expand_mul` with a column."""
    name, types = stmt.op.name, [each.type for each in stmt.arguments[:2] if isinstance(each, Expr)]
    if "rhs" not in stmt.op.parameters[:2] or len(types) < 2:
        return name
    if any(isinstance(each, ScalarType) for each in types):
        return name if name.endswith("s") else f"{name.rstrip('_')}s"
    return f"row_expand_{name}" if types[0].shape != types[1].shape and name in _ARITHMETIC else name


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
