"""Rules of the card's instructions: their dtypes, memories, alignment and extents, and which may be combined."""

import math
from collections.abc import Iterator

from harness.checks.tiles import Placed, factors, is_load, is_product, is_tile, operands
from harness.core.config import MemoryPlanner
from harness.core.dtypes import DataType
from harness.core.finding import Finding, Related
from harness.ir.arch import GLOBAL
from harness.ir.enums import AtomicType, ForKind, FunctionType, MemorySpace, TensorLayout
from harness.ir.flow import accessed
from harness.ir.nodes import Apply, Const, For, Stmt, Var
from harness.ir.op import Dtypes, OperandRole, Trait, Unit
from harness.ir.types import ScalarType
from harness.ir.walk import applied, taking
from harness.ops.memory import ATOMIC


def _typed_parts(stmt: Apply) -> Iterator[tuple[str, DataType, Dtypes]]:
    if stmt.op.dtypes:
        values = (*stmt.operands_except(OperandRole.ACCUMULATOR, OperandRole.MASK), *stmt.results)
        if first := next((each for each in values if is_tile(each) or each in stmt.effects.reads), None):
            name = "load" if stmt.op.has(Trait.LOADS_WHOLE) else stmt.op.name
            yield f"`{name}`", first.type.dtype, stmt.op.dtypes
    if stmt.operand(OperandRole.ATOMIC) is AtomicType.Add and stmt.effects.writes:
        yield "atomic add", stmt.effects.writes[0].type.dtype, ATOMIC


def check_dtypes(placed: Placed) -> Iterator[Finding]:
    """Whether the card has each op for its dtype. The lists stand with the ops."""
    for stmt in placed.applies:
        for what, dtype, allowed in _typed_parts(stmt):
            if dtype not in allowed[placed.arch.name]:
                other = "".join(f" ({arch} has)" for arch, dtypes in allowed.items() if dtype in dtypes)
                yield stmt.loc.finding(
                    "dtype.not-on-architecture",
                    f"{placed.arch.name} has no {what} for {dtype}{other}",
                    cure=f"It takes {', '.join(sorted(map(str, allowed[placed.arch.name])))}: convert with pl.cast",
                )


# Where the cube unit reads each operand of a product.
READS = {OperandRole.LEFT: "Left", OperandRole.RIGHT: "Right", OperandRole.ACCUMULATOR: "Acc", OperandRole.BIAS: "Bias"}


def _read_from(placed: Placed, tile: Var, target: str) -> str:
    """An accumulator that is too large for Acc is made piece by piece, and reaches the next product through Mat."""
    space = placed.space(tile).name
    return "Mat" if space == "Acc" != target and tile.type.nbytes > placed.capacity(MemorySpace.Acc) else space


def _transfers(placed: Placed, stmt: Apply) -> Iterator[tuple[str, str]]:
    if is_product(stmt):
        for role, target in READS.items():
            if is_tile(operand := stmt.operand(role)):
                spaces = (_read_from(placed, tile, target) for tile in placed.sources(operand))
                yield from ((space, target) for space in spaces if space != target)
        return
    is_shard = stmt.op.has(Trait.CROSSES_LANES) and not stmt.tensor_level
    if is_shard and any(tile.type.space is MemorySpace.Mat for tile in operands(stmt)):
        return  # The op's own rule says where and in which version the lanes can share a tile in Mat.
    made = next((placed.space(tile).name for tile in stmt.results if is_tile(tile)), None)
    to = made or (GLOBAL if stmt.effects.writes else None)
    if made and stmt.effects.reads and not stmt.effects.alias:
        yield GLOBAL, made
    elif to:
        spaces = (placed.space(tile).name for tile in operands(stmt) if tile is not stmt.effects.alias)
        yield from ((space, to) for space in spaces if space != to or stmt.op.has(Trait.MOVES))


def _assembles_accumulator(placed: Placed, stmt: Apply) -> bool:
    """Whether tensor-level code assembles an accumulator into a Vec tile that no other product reads through Mat."""
    if not (stmt.tensor_level and stmt.op.has(Trait.STORES) and is_tile(target := stmt.operand(OperandRole.TARGET))):
        return False
    stored = stmt.operand(OperandRole.STORED)
    if not is_tile(stored) or (placed.space(stored), placed.space(target)) != (MemorySpace.Acc, MemorySpace.Vec):
        return False
    users = [user for tile in stmt.results for user in placed.consumers(tile) if user is not stmt]
    # If a loop fills the tile only for it to leave the kernel, the compiler stores each part straight away.
    only_leaves = len(users) == 1 and users[0].op.internal and users[0].effects.writes
    return not (any(map(is_product, users)) or (placed.flow.merges(target) and only_leaves))


def _other_route(stmt: Apply, source: str, target: str) -> str:
    if target == "Acc" and stmt.operand(OperandRole.OVERWRITE) is None:
        return "Only a product fills Acc: start with pl.matmul, or use `init_cond`"
    if target == "Acc":
        return "Give each part of the result an accumulator of its own, and store it when its sum is complete"
    if source == "Acc":
        return "Narrow the first product's result with pl.cast, or store it and load it again"
    if source == GLOBAL:
        return f"Load it with `target_memory=pl.Mem.Mat`, and bring it to {target} with pl.move"
    if source == "Mat":
        return "Only a product reads Mat: load or slice the tensor a second time for any other use"
    if source == "Vec":
        return "Load it with `target_memory=pl.Mem.Mat`"
    return f"Use the tile that was moved to {source}" + f", and move that to {target}" * is_product(stmt)


def check_memories(placed: Placed) -> Iterator[Finding]:
    """Whether each operand is in a memory that its op can read, given the moves that the compiler adds."""
    arch, routes, kind = placed.arch.name, placed.arch.routes, placed.kernel.kind
    if (
        kind is not FunctionType.AIC
        and not placed.products
        and all(tile.type.space is MemorySpace.Vec for tile in placed.made)
    ):
        return
    for stmt in placed.applies:
        for source, target in _transfers(placed, stmt):
            if target not in routes.get(source, ()):
                onward = (
                    f"it goes only to {', '.join(routes[source])}" if source in routes else "only a product reads it"
                )
                message = f"`{stmt.op.name}` needs data to go from {source} to {target}, but on {arch} {onward}"
                yield stmt.loc.finding("syntax.memory-route", message, cure=_other_route(stmt, source, target))
        if _assembles_accumulator(placed, stmt):
            message = "a product's result has another layout than the tile that it is assembled into"
            yield stmt.loc.finding(
                "syntax.assembled-accumulator", message, cure="Create that tensor outside the kernel"
            )
    for tile, made_by in placed.made.items() if kind in (FunctionType.AIC, FunctionType.AIV) else ():
        if (placed.space(tile) is MemorySpace.Vec) != (kind is FunctionType.AIV):
            message = f"{placed.kernel.name!r} is an {kind.name} kernel, whose core has no {placed.space(tile).name}"
            yield made_by.loc.finding(
                "syntax.memory-of-core", message, cure="An InCore kernel may use both kinds of core"
            )
            return


def check_layouts(placed: Placed) -> Iterator[Finding]:
    for stmt in placed.applies:
        reads_nz = any(each.type.layout is TensorLayout.NZ for each in stmt.effects.reads)
        if reads_nz and (space := placed.space(stmt.results[0])) is not MemorySpace.Mat:
            message = f"a pl.NZ tensor can be loaded only into Mat, for a product, and this goes to {space.name}"
            yield stmt.loc.finding(
                "syntax.layout",
                message,
                cure="Pass a copy of the tensor in the ND layout for this use",
                recoverable=True,
            )


def check_cache_policies(placed: Placed) -> Iterator[Finding]:
    """The compiler's rules for pl.set_cache_policy. `sim.bypass` holds a kernel to its promise as it runs."""
    for stmt in (each for each in taking(placed.kernel.body, OperandRole.CACHE_POLICY) if each.op.unit is Unit.CONTROL):
        tensor, policy = stmt.arguments
        (read, written), roots = accessed(placed.kernel), placed.flow.roots(tensor)
        if stmt not in placed.kernel.body:
            message = "must stand directly in the body of its pl.at or pl.spmd, not in a branch or a loop"
        elif policy.is_uncached and written.intersection(roots):
            message = f"cannot give {policy.name} to {tensor.name!r}, which this kernel writes"
        elif (read | written).isdisjoint(roots):
            message = f"names {tensor.name!r}, which this kernel does not use"
        else:
            continue
        yield stmt.loc.finding("syntax.cache-policy", f"{stmt.spelling} {message}", recoverable=True)


def check_pipelines(placed: Placed) -> Iterator[Finding]:
    """The compiler reorders the body of a pl.pipeline by its data flow, in which a barrier or a flag has no place."""
    loops = (stmt for stmt in placed.stmts if isinstance(stmt, For) and stmt.kind is ForKind.Pipeline)
    for stmt in applied(loops, Trait.ORDERS_PIPES):
        message = f"{stmt.spelling} cannot stand inside a pl.pipeline loop"
        yield stmt.loc.finding("syntax.placement", message, cure="Use pl.range", recoverable=True)


BLOCK = 0  # As many elements as make 32 bytes.

# The multiples of the rows and of the columns. Both architectures have the same.
MULTIPLES = {
    "Vec": (1, BLOCK),
    "Mat": (16, BLOCK),
    "Left": (16, BLOCK),
    "Right": (BLOCK, 16),
    "Acc": (16, 16),
    "Bias": (1, 16),
}


def _has_own_layout(tile: Var, source: Apply) -> bool:
    asked = (value for value, role in zip(source.arguments, source.op.roles, strict=True) if role is OperandRole.LAYOUT)
    return tile.type.dtype is DataType.FP8E8M0 or any(asked)


def check_alignment(placed: Placed) -> Iterator[Finding]:
    """Whether each tile's physical shape is made of whole blocks of its memory. The valid shape may be anything."""
    reported = set()
    for tile, source in placed.made.items():
        type, space = tile.type, placed.space(tile).name
        if space not in MULTIPLES or not type.shape:
            continue
        *leading, columns = type.shape
        rows = math.prod(leading if space == "Vec" else leading[-1:])
        down, across = (each or 256 // type.dtype.get_bit() for each in MULTIPLES[space])
        if (space == "Vec" and columns == 1) or (space == "Mat" and type.transposed):  # It is column-major.
            down, across = across, down
        if rows == 1 and space != "Vec":
            down = 1
        if (rows % down or columns % across) and not (
            (rows, columns) in reported or _has_own_layout(tile, source) or placed.reloaded(tile)
        ):
            reported.add((rows, columns))
            axis, extent, unit = ("columns", columns, across) if columns % across else ("rows", rows, down)
            yield source.loc.finding(
                "alignment.tile-shape",
                f"in {space} the {axis} of {type} must be a multiple of {unit}",
                values={"memory": space, "extent": extent, "multiple": unit},
                cure=f"Widen the {extent} to {extent + -extent % unit}, and narrow the tile with `valid_shape`",
            )


def check_extents(placed: Placed) -> Iterator[Finding]:
    """Whether an extent fits the field that an instruction has for it."""
    limit = placed.arch.product_extent
    for stmt in placed.products:
        left, right = factors(stmt)
        extents = (*left.type.shape[-2:], right.type.shape[-1])
        if max(extents) > limit and not placed.tiled(stmt):
            message = f"the cube unit multiplies with m, k and n of at most {limit}, not {list(extents)}"
            yield stmt.loc.finding(
                "capacity.product-extent", message, cure="Leave both operands in Mat, and the compiler cuts them up"
            )
    rows = placed.arch.loaded_rows
    for tile, source in placed.made.items() if rows else ():
        if tile.type.shape[-2:-1] > (rows,) and placed.space(tile) is MemorySpace.Vec and is_load(source):
            yield source.loc.finding(
                "capacity.load-rows",
                f"{placed.arch.name} loads at most {rows} rows, not {tile.type}",
                cure="Load it in parts",
            )


def _fills(stmt: Stmt) -> bool:
    """Whether it is a loop that only writes constants, which the compiler makes one bulk store."""
    return isinstance(stmt, For) and all(
        isinstance(inner, Apply)
        and (
            isinstance(inner.operand(OperandRole.STORED), Const)
            if OperandRole.STORED in inner.op.roles
            else inner.results and isinstance(inner.results[0].type, ScalarType)
        )
        for inner in stmt.body
        if isinstance(inner, Apply | For)
    )


def _initialises(placed: Placed, store: Apply) -> bool:
    """Whether it stores `pl.full` over a whole tensor. The compiler then makes the later writes in that tile."""
    made = placed.source(store.operand(OperandRole.STORED)) if store.tensor_level else None
    whole = store.effects.writes[0].type.shape
    return bool(made and made.op.has(Trait.FILLS) and made.results[0].type.shape == whole)


def check_stores(placed: Placed) -> Iterator[Finding]:
    """A kernel may not write one tensor both in bulk and scalar by scalar: the two paths are not coherent."""
    writes = [stmt for stmt in placed.applies if stmt.effects.writes and stmt.op.has(Trait.ONE_ELEMENT)]
    if not writes:
        return
    roots = placed.flow.roots
    filling = {inner for stmt in placed.stmts if isinstance(stmt, For) and _fills(stmt) for inner in stmt.body}
    stores = [stmt for stmt in placed.applies if stmt.effects.writes and stmt.op.has(Trait.STORES)]
    for write in (stmt for stmt in writes if stmt not in filling):
        for tensor in roots(write.effects.writes[0]):
            bulk = [store for store in stores if tensor in roots(store.effects.writes[0])]
            if len(bulk) > 1 or (bulk and not _initialises(placed, bulk[0])):
                yield write.loc.finding(
                    "syntax.mixed-stores",
                    f"this kernel writes a scalar to {tensor.name!r} here, and stores a tile to it at line "
                    f"{bulk[0].loc.line}",
                    cure="Either could be lost: write the scalar into the tile, then store that",
                    related=(Related("the tile's store", *bulk[0].loc),),
                )


def check_copies(placed: Placed) -> Iterator[Finding]:
    """Tensor-level code loads a whole tensor only to compute with it, so it cannot just copy one."""
    params = {param.var for param in placed.kernel.params}
    loads = [stmt for stmt in placed.applies if stmt.op.has(Trait.LOADS_WHOLE) and stmt.effects.reads[0] in params]
    tensor_of = {stmt.results[0]: stmt.effects.reads[0] for stmt in loads}
    copies: dict[Var, Apply] = {}
    for stmt in placed.applies if loads else ():
        if stmt.op.has(Trait.STORES) and stmt.effects.writes:
            copies |= {tile: stmt for tile in operands(stmt) if tile in tensor_of}
    computed_with = {tensor for tile, tensor in tensor_of.items() if tile not in copies}
    for tile, stmt in copies.items():
        if isinstance(tensor := tensor_of[tile], Var) and tensor not in computed_with:
            whole = f"{tensor.name}[{', '.join(':' * len(tensor.type.shape))}]"
            message = f"the real compiler cannot copy the whole tensor {tensor.name!r}"
            yield stmt.loc.finding("syntax.whole-tensor-copy", message, cure=f"Load it first, as `{whole}`")


def check_narrowing(placed: Placed) -> Iterator[Finding]:
    """A slice of a tile carries its valid shape in its type, so `set_validshape` cannot change it."""
    for stmt in placed.applies:
        only_narrows = set(stmt.op.roles) == {None, OperandRole.VALID_EXTENT} and not stmt.op.internal
        if only_narrows and is_tile(operand := stmt.arguments[0]):
            view = placed.source(operand)
            if view and view.op.has(Trait.WINDOW) and view.effects.alias:
                message = (
                    f"set_validshape cannot narrow the slice made at line {view.loc.line}: give that a `valid_shape`"
                )
                yield stmt.loc.finding("syntax.narrowed-slice", message)
            elif view and placed.planner is MemoryPlanner.PTOAS and _stays_a_view(placed, view):
                yield stmt.loc.finding(
                    "syntax.narrowed-slice",
                    f"under MemoryPlanner.PTOAS, set_validshape cannot narrow the view made at line {view.loc.line}",
                    cure="Narrow the tile before it is reshaped, or use the default memory planner",
                    recoverable=True,
                )


def _stays_a_view(placed: Placed, stmt: Apply) -> bool:
    """Whether it reshapes a tile. An elementwise op on a column is done on a row, so that reshape is no op."""
    viewed = stmt.effects.alias
    if not is_tile(viewed) or viewed.type.shape == stmt.results[0].type.shape:
        return False
    maker = placed.source(viewed)
    return not (maker and maker.op.in_place and viewed.type.shape[-1] == 1)
