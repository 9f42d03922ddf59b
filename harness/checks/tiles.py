"""Where the compiler puts each tile of a kernel, which is not always where its type says."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeGuard

from harness.ir.enums import MemorySpace
from harness.ir.nodes import Apply, Copy, Expr, Function, Stmt, Var
from harness.ir.types import TileType
from harness.ir.walk import walk

Vec, Mat, Acc = MemorySpace.Vec, MemorySpace.Mat, MemorySpace.Acc

# What the compiler lets a kernel use, in KiB. It withholds the top 8 of Vec.
KIB = {
    "a2a3": {"Vec": 184, "Mat": 512, "Left": 64, "Right": 64, "Acc": 128, "Bias": 1},
    "a5": {"Vec": 240, "Mat": 512, "Left": 64, "Right": 64, "Acc": 256, "Bias": 4, "LeftScale": 4, "RightScale": 4},
}


def is_tile(value: object) -> TypeGuard[Var]:
    return isinstance(value, Var) and isinstance(value.type, TileType)


def operands(stmt: Apply) -> list[Var]:
    return [value for value in (*stmt.args.values(), *stmt.plan.inputs) if is_tile(value)]


def is_product(stmt: Stmt | None) -> bool:
    return (
        isinstance(stmt, Apply)
        and "rhs" in stmt.args
        and is_tile(next(iter(stmt.results), None))
        and (stmt.results[0].type.space is Acc)
    )


def is_load(stmt: Stmt | None) -> bool:
    return (
        isinstance(stmt, Apply)
        and bool(stmt.plan.reads and stmt.results)
        and not operands(stmt)
        and (is_tile(stmt.results[0]))
    )


def owner(tile: Var) -> Var:
    """The tile whose buffer this one is a view of, or updates in place; else itself."""
    while tile.source and is_tile(alias := tile.source.plan.alias):
        tile = alias
    return tile


class Placed:
    """One kernel on one architecture."""

    def __init__(self, kernel: Function, arch: str) -> None:
        self.kernel, self.arch = kernel, arch
        self.stmts = list(walk(kernel.body))
        self.applies = [stmt for stmt in self.stmts if isinstance(stmt, Apply)]
        self.products = [stmt for stmt in self.applies if is_product(stmt)]
        # The tiles that ops make, as opposed to views and merges.
        self.made = [tile for stmt in self.applies for tile in stmt.results if is_tile(tile) and owner(tile) is tile]
        self._spaces: dict[Var, MemorySpace] = {}
        self._users: dict[Var, list[Stmt]] = {}
        if self.products:
            self._follow_products()

    def space(self, tile: Expr[Any]) -> MemorySpace:
        assert isinstance(tile, Var)
        tile = owner(tile)
        return self._spaces.get(tile) or tile.type.space

    def capacity(self, space: MemorySpace) -> int:
        return KIB[self.arch].get(space.name, 0) << 10

    def sources(self, tile: Var) -> list[Var]:
        """The buffers that a value may have come from: its own first, then those that are merged into that."""
        found = [owner(tile)]
        for each in found:
            merged = dict.fromkeys(owner(value) for value in each.merges if is_tile(value))
            found += [value for value in merged if value not in found]
        return found

    def consumers(self, tile: Var) -> Iterator[Apply]:
        """The ops that take the value, wherever it is merged to, other than those that only view it."""
        flows = [owner(tile)]
        for each in flows:
            for stmt in self._users.get(each, ()):
                if isinstance(stmt, Copy):
                    pairs = zip(stmt.targets, stmt.values, strict=True)
                    flows += [
                        to for to, value in pairs if isinstance(value, Var) and owner(value) is each and to not in flows
                    ]
                elif isinstance(stmt, Apply) and (
                    is_product(stmt) or not stmt.results or owner(stmt.results[0]) is not each
                ):
                    yield stmt

    def tiled(self, product: Apply) -> bool:
        """Whether the compiler cuts the product into pieces that fit the cube unit's own buffers."""
        return self.space(product.args["rhs"]) is Mat and self.space(product.args["lhs"]) in (Mat, Vec)

    def reloaded(self, tile: Var) -> bool:
        """Whether it is loaded for a loop over the depth whose accumulator is too large for Acc.

        The compiler runs that loop once for each piece of the accumulator, and loads padded pieces of the tile instead.
        """
        users = list(self.consumers(tile)) if self.products and is_load(tile.source) else []
        return any("acc" in stmt.args for stmt in users) and all(
            is_product(stmt) and self.tiled(stmt) and stmt.results[0].type.nbytes > self.capacity(Acc) for stmt in users
        )

    def _follow_products(self) -> None:
        for stmt in self.stmts:
            taken = operands(stmt) if isinstance(stmt, Apply) else stmt.values if isinstance(stmt, Copy) else []
            for tile in dict.fromkeys(owner(value) for value in taken if isinstance(value, Var)):
                self._users.setdefault(tile, []).append(stmt)
        for product in self.products:
            for name, operand in product.args.items():
                if is_tile(operand) and name != "acc":
                    self._feed(self.sources(operand))
        for stmt in self.stmts:  # A tile that is created only to start a loop's accumulator is created in Acc.
            for merged in stmt.targets if isinstance(stmt, Copy) else ():
                if is_tile(merged) and merged.type.space is Acc:
                    blank = (each for each in self.sources(merged) if each.source and not each.source.plan.inputs)
                    self._spaces.update(dict.fromkeys(blank, Acc))

    def _feed(self, sources: list[Var]) -> None:
        """Tensor-level loads go straight to Mat. So does an accumulator narrowed, ties to even, for another product."""
        made = [(tile, tile.source) for tile in sources if tile.source and tile.type.space is Vec]
        moved = [tile for tile, stmt in made if (stmt.tensor_level and is_load(stmt)) or self._folds(tile, stmt)]
        merges = [tile for tile in sources if not tile.source] if len(moved) == len(made) else []
        self._spaces.update({tile: Mat for tile in (*moved, *merges) if tile.type.space is Vec})

    def _folds(self, tile: Var, stmt: Apply) -> bool:
        narrows = stmt.op.name == "cast" and stmt.plan.rounds is not None and stmt.plan.rounds[1] == "rint"
        return narrows and self.space(stmt.args["input"]) is Acc and all(map(is_product, self.consumers(tile)))
