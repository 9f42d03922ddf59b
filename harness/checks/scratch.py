"""On a2a3 an instruction may overwrite its scratch tile, so nothing should read that tile afterwards."""

from collections.abc import Iterator

from harness.checks.tiles import Placed, is_tile
from harness.core.finding import Finding
from harness.ir.nodes import Apply, Var

OVERWRITES = {"a2a3"}
_SCRATCH = ("tmp", "tmp_tile")
_SHAPE_ONLY = {("row_expand", "lhs"), ("col_expand", "lhs"), ("expands", "target")}


def check(placed: Placed) -> Iterator[Finding]:
    spoiled: dict[Var, Apply] = {}
    for stmt in placed.applies if placed.arch in OVERWRITES else ():
        for name, tile in stmt.args.items() if spoiled else ():
            reads = name not in _SCRATCH and (stmt.op.name, name) not in _SHAPE_ONLY and tile is not stmt.plan.alias
            if reads and is_tile(tile) and (user := spoiled.get(tile)):
                message = f"{tile.name!r} was the scratch tile of `{user.op.name}` at line {user.loc.line}"
                yield stmt.loc.finding("uninitialized", f"{message}, which may have overwritten it", "warning")
        for name in _SCRATCH:
            if is_tile(tile := stmt.args.get(name)):
                spoiled[tile] = stmt
