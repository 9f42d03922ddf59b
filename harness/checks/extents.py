"""Whether an extent fits the field that an instruction has for it."""

from collections.abc import Iterator

from harness.checks.tiles import Placed, is_load
from harness.core.finding import Finding
from harness.ir.enums import MemorySpace

PRODUCT = {"a2a3": 4095, "a5": 4095}  # Each of m, k and n.
LOADED_ROWS = {"a2a3": 4095}  # Of a tile that is loaded to Vec.


def check(placed: Placed) -> Iterator[Finding]:
    limit = PRODUCT[placed.arch]
    for stmt in placed.products:
        extents = (*stmt.args["lhs"].type.shape[-2:], stmt.args["rhs"].type.shape[-1])
        if max(extents) > limit and not placed.tiled(stmt):
            message = f"the cube unit multiplies with m, k and n of at most {limit}, not {list(extents)}"
            yield stmt.loc.finding("capacity", f"{message}. Leave both operands in Mat, and the compiler cuts them up")
    rows = LOADED_ROWS.get(placed.arch)
    for tile in placed.made if rows else ():
        if tile.type.shape[-2:-1] > (rows,) and placed.space(tile) is MemorySpace.Vec and is_load(tile.source):
            assert tile.source
            yield tile.source.loc.finding("capacity", f"{placed.arch} loads at most {rows} rows, not {tile.type}")
