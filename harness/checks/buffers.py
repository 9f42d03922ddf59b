"""The on-chip memory that a kernel needs: a buffer for each tile, and those that the compiler adds."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from harness.card.sync import PIPE_SLOTS
from harness.checks.tiles import Placed, factors, is_load, is_product, is_tile, operands
from harness.ir.enums import ForKind, FunctionType, MemorySpace
from harness.ir.nodes import Apply, Copy, For, Lanes, Loc, Stmt, Var
from harness.ir.op import OperandRole, Trait
from harness.ir.placement import halving
from harness.ir.signals import Reservation, Transfer
from harness.ir.types import TileType
from harness.ir.walk import bodies, signals, uses, walk

Vec, Mat, Acc = MemorySpace.Vec, MemorySpace.Mat, MemorySpace.Acc

ADDRESS_BYTES = 32

_CARRIES = Trait.MOVES | Trait.CROSSES_LANES  # Between the cores, their result stays in its slot of the pipe.


@dataclass(eq=False)
class TileBuffer:
    space: MemorySpace
    size: int
    loc: Loc
    what: str
    slot: tuple[str, int] | None = None  # Of a declared allocation, which has the bytes.


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _page(type: TileType) -> int:
    """The bytes of one matrix. The compiler takes a batch through the cube unit one matrix at a time."""
    return type.nbytes // math.prod(type.shape[:-2])


def _only_computes(stmt: Stmt) -> bool:
    return isinstance(stmt, Apply) and bool(stmt.results) and not (stmt.effects.writes or stmt.effects.signal)


def _has_tiles(stmt: Apply) -> bool:
    return any(map(is_tile, (*stmt.results, *stmt.inputs)))


class Buffers:
    def __init__(self, placed: Placed) -> None:
        self.placed = placed
        self.of: dict[Var, TileBuffer] = {}  # By owner. A tile that needs none is left out.
        self.during: dict[Stmt, list[TileBuffer]] = defaultdict(list)  # Held only while the statement runs.
        self.temporaries: dict[Stmt, list[TileBuffer]] = {}  # Held beside the result, once the operands are read.
        self.loaded_first: dict[Var, None] = {}  # Whole tensors, which are loaded as the kernel starts.
        self.fixed: list[TileBuffer] = []  # Set aside for the whole kernel.
        self.crossings = self._find_crossings()
        self.mixed = bool(self.crossings)
        self._halved = self._find_halved()
        self._whole_tensors: dict[object, TileBuffer] = {}
        self.dead = self._find_dead() if self.mixed else set()
        for stmt in placed.applies:
            self._add_op(stmt)
        self._add_declared()
        self.fixed += self.pipe_rings()

    def set_aside(self, space: MemorySpace) -> list[TileBuffer]:
        return [each for each in self.fixed if each.space is space]

    def stays_in_pipe(self, stmt: Apply) -> bool:
        """Whether the op's result lies in a slot of the pipe that the compiler adds."""
        return stmt in self.crossings and stmt.op.has(_CARRIES) and stmt.results[0].type.space in (Vec, Mat)

    def is_replicated(self, pipeline: For) -> bool:
        """Whether the compiler makes a copy of the body for each stage. It does not for a round trip between cores."""
        arrivals = {self.crossings[stmt][0] for stmt in walk(pipeline.body) if stmt in self.crossings}
        return len(arrivals) < 2 and len({transfer.pushes for _, transfer in signals(pipeline.body, Transfer)}) < 2

    def _find_dead(self) -> set[Apply]:
        """The ops whose results nothing needs. The compiler drops them when it cuts a kernel in two."""
        acting = [stmt for stmt in self.placed.stmts if not isinstance(stmt, Copy) and not _only_computes(stmt)]
        needed = set(self.placed.flow.feeders((var for stmt in acting for var in uses(stmt)), lambda _: True))
        return {stmt for stmt in self.placed.applies if _only_computes(stmt) and stmt not in needed}

    def _find_crossings(self) -> dict[Apply, tuple[MemorySpace, int]]:
        """The ops that take a tile from the other kind of core: where it arrives, and its bytes."""
        space, found = self.placed.space, {}
        if all(space(tile) is Vec for tile in self.placed.made):
            return {}
        for stmt in self.placed.applies:
            if stmt.results and is_tile(stmt.results[0]):
                vector = space(stmt.results[0]) is Vec
                if sizes := [_page(tile.type) for tile in operands(stmt) if (space(tile) is Vec) != vector]:
                    found[stmt] = (
                        Vec if vector else Mat,
                        max(*sizes, _page(stmt.results[0].type) if stmt.op.has(_CARRIES) else 0),
                    )
        return found

    def _find_halved(self) -> set[Stmt]:
        """The statements whose vector tiles are shared out between two lanes."""
        if (self.mixed or self.placed.kernel.kind is FunctionType.AIV) and halving(self.placed.kernel) is not None:
            return set(self.placed.stmts)
        regions = [stmt for stmt in self.placed.stmts if isinstance(stmt, Lanes) and stmt.halved]
        return {stmt for region in regions for stmt in walk(region.body)}

    def _buffer(self, stmt: Stmt, space: MemorySpace, size: int, what: str) -> TileBuffer:
        if space is Vec and stmt in self._halved:
            size, what = size // 2, f"half of {what}"
        return TileBuffer(space, round_up(size, ADDRESS_BYTES), stmt.loc, what)

    def _add_tile(self, stmt: Stmt, tile: Var) -> None:
        type, space = tile.type, self.placed.space(tile)
        size = type.nbytes if space is Vec else _page(type)
        if (space is Acc and self._is_cut_up(tile)) or (space is Mat and self.placed.reloaded(tile)):
            return
        if space is Acc:
            rows = type.shape[-2] if len(type.shape) > 1 else 1
            size = size // rows * round_up(rows, self.placed.arch.accumulator_rows.get(type.dtype, 16))
        self.of[tile] = self._buffer(stmt, space, size, f"{tile.name!r}, a {type}" if tile.name else f"a {type}")

    def _is_cut_up(self, tile: Var) -> bool:
        """Whether the compiler may make the accumulator piece by piece: each piece must be able to leave at once."""
        consumers = list(self.placed.consumers(tile))
        makers = [stmt for stmt in map(self.placed.source, self.placed.sources(tile)) if is_product(stmt)]
        updates = [
            stmt
            for stmt in consumers
            if stmt.operand(OperandRole.ACCUMULATOR) and stmt.results[0].type.shape == tile.type.shape
        ]
        updated = [self.placed.owner(stmt.operand(OperandRole.ACCUMULATOR)) for stmt in updates]
        if self.placed.source(tile) and tile in updated:  # Not a loop over the depth.
            return False
        products = [stmt for stmt in (*makers, *updates) if stmt]
        others = [stmt for stmt in consumers if not is_product(stmt)]
        overflows = _page(tile.type) > self.placed.capacity(Acc)
        if overflows and not updates and not all(self._leaves_in_pieces(tile, stmt) for stmt in consumers):
            return False
        if overflows and not all(map(self._is_split_depth, updates)):
            return False
        return (
            bool(products)
            and all(self.placed.space(each) is Mat for stmt in products for each in factors(stmt))
            and bool(consumers)
            and len(others) <= 1
            and not any(
                self.crossings.get(stmt, (Mat,))[0] is Vec or isinstance(stmt.effects.signal, Transfer)
                for stmt in consumers
            )
        )

    def _is_split_depth(self, update: Apply) -> bool:
        """Whether its loop has the one form that the compiler can run once for each piece of the accumulator.

        That is a pl.pipeline of two loads, and a branch between a first product of those two and a further one.
        """
        loops = (each for each in self.placed.stmts if isinstance(each, For) and each.kind is ForKind.Pipeline)
        loop = next((each for each in loops if update in walk(each.body)), None)
        work = [stmt for stmt in walk(loop.body) if isinstance(stmt, Apply) and _has_tiles(stmt)] if loop else []
        return (
            loop is not None
            and len(work) == 4
            and all(is_load(stmt) and stmt in loop.body for stmt in work[:2])
            and all(is_product(stmt) and stmt not in loop.body for stmt in work[2:])
            and all({*factors(stmt)} == {load.results[0] for load in work[:2]} for stmt in work[2:])
        )

    def _leaves_in_pieces(self, tile: Var, consumer: Apply) -> bool:
        """Whether `consumer` can take an accumulator in pieces: a plain matrix, stored to a matrix in its own block."""
        kernel, maker = self.placed.kernel, self.placed.source(tile)
        blocks = [kernel.body, *(body for stmt in self.placed.stmts for body in bodies(stmt))]
        is_stored = bool(consumer.effects.writes)
        return (
            len(tile.type.shape) == 2
            and kernel.attr("keeps_whole") != "all"
            and not (is_stored and kernel.attr("keeps_whole") == "stored")
            and all(len(tensor.type.shape) == 2 for tensor in consumer.effects.writes)
            and not (is_stored and tile not in operands(consumer))
            and not (is_stored and not any(maker in block and consumer in block for block in blocks))
        )

    def _add_op(self, stmt: Apply) -> None:
        signal = stmt.effects.signal
        if isinstance(signal, Reservation):
            space = Mat if self.placed.kernel.kind is FunctionType.AIC else Vec
            self.fixed.append(TileBuffer(space, signal.size, stmt.loc, "the reserved buffer"))
        in_pipe = isinstance(signal, Transfer) or self.stays_in_pipe(stmt)
        for tile in stmt.results:
            if is_tile(tile) and self.placed.owner(tile) is tile and not in_pipe:
                self._add_tile(stmt, tile)
        if stmt.op.has(Trait.LOADS_WHOLE) and self.placed.space(tile := stmt.results[0]) is Vec:
            tensor = stmt.effects.reads[0]
            if isinstance(tensor, Var) and any(tensor is param.var for param in self.placed.kernel.params):
                self.of[tile] = self._whole_tensors.setdefault(tensor, self.of[tile])
                self.of[tile].what = f"all of {tensor.name!r}, a {tensor.type}, which is loaded as the kernel starts"
                self.loaded_first[tile] = None
        if scratch := stmt.effects.scratch:
            what, like = f"scratch for {stmt.op.name}", stmt.results[0].type.nbytes if stmt.op.in_place else scratch
            if scratch > like and stmt.op.dtypes:  # The compiler writes it as many ops, on tiles like the result.
                self.temporaries[stmt] = [self._buffer(stmt, Vec, like, what)] * (scratch // like)
            else:
                self.during[stmt].append(self._buffer(stmt, Vec, scratch, what))
        for tile in dict.fromkeys(operands(stmt)) if self.mixed and stmt.op.in_place and stmt.op.dtypes else ():
            if (
                self.placed.space(tile) is Vec
                and self.placed.flow.merges(tile)
                and self.placed.flow.has_product_layout(tile)
            ):
                what = f"a row-major copy of {tile.name!r}, which is carried in the layout of a product"
                self.during[stmt].append(self._buffer(stmt, Vec, tile.type.nbytes, what))
        if is_product(stmt) and not self.placed.tiled(stmt):
            for operand, space in zip(factors(stmt), (MemorySpace.Left, MemorySpace.Right), strict=True):
                if self.placed.space(operand) is not space:
                    what = f"a copy of {operand.type}, whole because the product's operands are not both in Mat"
                    self.during[stmt].append(self._buffer(stmt, space, _page(operand.type), what))

    def _add_declared(self) -> None:
        """An allocation that the kernel declares is shared with nothing. Each slot is as large as its largest tile."""
        declared: dict[str, TileBuffer] = {}
        for stmt in (each for each in self.placed.applies if OperandRole.SLOT in each.op.roles):
            tile, name, slots, slot = stmt.arguments
            if own := self.of.get(self.placed.owner(tile)):
                if name not in declared or declared[name].size < slots * own.size:
                    what = f"pl.MemRef {name!r}: {slots} slot(s) of {own.size} bytes"
                    declared[name] = TileBuffer(own.space, slots * own.size, stmt.loc, what)
                own.size, own.slot = 0, (name, slot) if slot >= 0 else None
        self.fixed += declared.values()

    def pipe_rings(self) -> list[TileBuffer]:
        """One for each direction in which tiles cross between the cube core and the vector cores."""
        slots = self.placed.kernel.attr("slot_num", PIPE_SLOTS)
        size = max((size for _, size in self.crossings.values()), default=0)
        first = {space: stmt for stmt, (space, _) in reversed(self.crossings.items())}
        what = f"the pipe between the cube and vector cores: {slots} slots (pl.cross_core_slot) of {size} bytes"
        return [TileBuffer(space, slots * size, stmt.loc, what) for space, stmt in first.items()]
