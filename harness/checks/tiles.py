"""Where the compiler puts each tile of a kernel, which is not always where its type says."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeGuard

from harness.core.config import MemoryPlanner
from harness.ir.arch import ARCHITECTURES
from harness.ir.enums import MemorySpace
from harness.ir.flow import flow_of
from harness.ir.nodes import Apply, Copy, Expr, Function, Stmt, Var
from harness.ir.op import OperandRole, Trait, Unit
from harness.ir.types import TileType
from harness.ir.walk import applied, walk

Vec, Mat, Acc = MemorySpace.Vec, MemorySpace.Mat, MemorySpace.Acc


def is_tile(value: object) -> TypeGuard[Var]:
    return isinstance(value, Var) and isinstance(value.type, TileType)


def operands(stmt: Apply) -> list[Var]:
    return [value for value in (*stmt.arguments, *stmt.inputs) if is_tile(value)]


def is_product(stmt: Stmt | None) -> bool:
    return isinstance(stmt, Apply) and stmt.op.unit is Unit.CUBE


def factors(product: Apply) -> tuple[Var, Var]:
    return product.operand(OperandRole.LEFT), product.operand(OperandRole.RIGHT)


def is_load(stmt: Stmt | None) -> bool:
    return (
        isinstance(stmt, Apply)
        and bool(stmt.effects.reads and stmt.results)
        and not operands(stmt)
        and (is_tile(stmt.results[0]))
    )


class Placed:
    """One kernel on one architecture, under one memory planner."""

    def __init__(self, kernel: Function, arch: str, planner: MemoryPlanner | None = None) -> None:
        self.planner = planner or MemoryPlanner.PYPTO
        self.kernel, self.arch, self.flow = kernel, ARCHITECTURES[arch], flow_of(kernel)
        self.owner, self.source = self.flow.owner, self.flow.source
        self.stmts = list(walk(kernel.body))
        self.applies = [stmt for stmt in self.stmts if isinstance(stmt, Apply)]
        self.products = [stmt for stmt in self.applies if is_product(stmt)]
        # The tiles that ops make, as opposed to views and merges, each with its op.
        self.made = {
            tile: stmt for stmt in self.applies for tile in stmt.results if is_tile(tile) and self.owner(tile) is tile
        }
        self._spaces: dict[Var, MemorySpace] = {}
        self._users: dict[Var, list[Stmt]] = {}
        if self.products:
            self._follow_products()

    def space(self, tile: Expr[Any]) -> MemorySpace:
        assert isinstance(tile, Var)
        tile = self.owner(tile)
        return self._spaces.get(tile) or tile.type.space

    def capacity(self, space: MemorySpace) -> int:
        return self.arch.kib.get(space.name, 0) << 10

    def sources(self, tile: Var) -> list[Var]:
        """The buffers that a value may have come from: its own first, then those that are merged into that."""
        found = [self.owner(tile)]
        for each in found:
            merged = dict.fromkeys(self.owner(value) for value in self.flow.merges(each) if is_tile(value))
            found += [value for value in merged if value not in found]
        return found

    def consumers(self, tile: Var) -> Iterator[Apply]:
        """The ops that take the value, wherever it is merged to, other than those that only view it."""
        flows = [self.owner(tile)]
        for each in flows:
            for stmt in self._users.get(each, ()):
                if isinstance(stmt, Copy):
                    pairs = zip(stmt.targets, stmt.values, strict=True)
                    flows += [
                        to
                        for to, value in pairs
                        if isinstance(value, Var) and self.owner(value) is each and to not in flows
                    ]
                elif isinstance(stmt, Apply) and (
                    is_product(stmt) or not stmt.results or self.owner(stmt.results[0]) is not each
                ):
                    yield stmt

    def tiled(self, product: Apply) -> bool:
        """Whether the compiler cuts the product into pieces that fit the cube unit's own buffers."""
        left, right = factors(product)
        return self.space(right) is Mat and self.space(left) in (Mat, Vec)

    def reloaded(self, tile: Var) -> bool:
        """Whether it is loaded for a loop over the depth whose accumulator is too large for Acc.

        The compiler runs that loop once for each piece of the accumulator, and loads padded pieces of the tile instead.
        """
        users = list(self.consumers(tile)) if self.products and is_load(self.source(tile)) else []
        return any(stmt.operand(OperandRole.ACCUMULATOR) for stmt in users) and all(
            is_product(stmt) and self.tiled(stmt) and stmt.results[0].type.nbytes > self.capacity(Acc) for stmt in users
        )

    def _follow_products(self) -> None:
        for stmt in self.stmts:
            if isinstance(stmt, Apply) and OperandRole.SLOT in stmt.op.roles:
                continue
            taken = operands(stmt) if isinstance(stmt, Apply) else stmt.values if isinstance(stmt, Copy) else ()
            for tile in dict.fromkeys(self.owner(value) for value in taken if isinstance(value, Var)):
                self._users.setdefault(tile, []).append(stmt)
        for product in self.products:
            for operand in product.operands_except(OperandRole.ACCUMULATOR):
                if is_tile(operand):
                    self._feed(self.sources(operand))
            if is_tile(accumulator := product.operand(OperandRole.ACCUMULATOR)):
                self._spaces.update(dict.fromkeys(filter(self._is_open_blank, self.sources(accumulator)), Acc))
        for move in applied(self.kernel.body, Trait.MOVES):
            if move.results[0].type.space not in (Vec, Mat, Acc):
                self._feed(self.sources(move.arguments[0]))
        for stmt in self.stmts:  # A tile that is created only to start a loop's accumulator is created in Acc.
            for merged in stmt.targets if isinstance(stmt, Copy) else ():
                if is_tile(merged) and merged.type.space is Acc:
                    blank = (each for each in self.sources(merged) if (by := self.source(each)) and not by.inputs)
                    self._spaces.update(dict.fromkeys(blank, Acc))

    def _feed(self, sources: list[Var]) -> None:
        """What names no memory goes straight to Mat. So does an accumulator narrowed, ties to even, for a product."""
        made = [(tile, stmt) for tile in sources if (stmt := self.source(tile)) and tile.type.space is Vec]
        moved = [
            tile
            for tile, stmt in made
            if (stmt.leaves_memory_open and is_load(stmt)) or self._is_open_blank(tile) or self._folds(tile, stmt)
        ]
        merges = [tile for tile in sources if not self.source(tile)] if len(moved) == len(made) else []
        self._spaces.update({tile: Mat for tile in (*moved, *merges) if tile.type.space is Vec})

    def _is_open_blank(self, tile: Var) -> bool:
        """Whether tile-level code creates it, and names no memory."""
        stmt = self.source(tile)
        return bool(stmt and stmt.leaves_memory_open and not (stmt.tensor_level or stmt.inputs))

    def _folds(self, tile: Var, stmt: Apply) -> bool:
        rounds = stmt.effects.rounds
        narrows = stmt.op.has(Trait.CONVERTS) and rounds is not None and rounds[1] == "rint"
        return narrows and self.space(stmt.arguments[0]) is Acc and all(map(is_product, self.consumers(tile)))
