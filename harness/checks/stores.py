"""A kernel may not write one tensor both in bulk and scalar by scalar: the two paths are not coherent."""

from collections.abc import Iterator

from harness.checks.tiles import Placed
from harness.core.finding import Finding
from harness.ir.nodes import Apply, Const, For, Stmt, Var
from harness.ir.types import ScalarType
from harness.ir.walk import roots


def _fills(stmt: Stmt) -> bool:
    """A loop that only writes constants, which the compiler makes one bulk store."""
    return isinstance(stmt, For) and all(
        isinstance(inner, Apply)
        and (
            isinstance(inner.args["value"], Const)
            if inner.op.name == "write"
            else inner.results and isinstance(inner.results[0].type, ScalarType)
        )
        for inner in stmt.body
        if isinstance(inner, Apply | For)
    )


def _initialises(store: Apply) -> bool:
    """A store of `pl.full` over a whole tensor. The compiler makes the later writes in that tile."""
    source = store.args.get("source")
    made = source.source if isinstance(source, Var) and store.tensor_level else None
    return bool(made and made.op.name == "full" and made.results[0].type.shape == store.plan.writes[0].type.shape)


def check(placed: Placed) -> Iterator[Finding]:
    writes = [stmt for stmt in placed.applies if stmt.plan.writes and stmt.op.name == "write"]
    if not writes:
        return
    params = {param.var for param in placed.kernel.params}
    filling = {inner for stmt in placed.stmts if isinstance(stmt, For) and _fills(stmt) for inner in stmt.body}
    stores = [stmt for stmt in placed.applies if stmt.plan.writes and stmt.op.name in ("store", "assemble")]
    for write in (stmt for stmt in writes if stmt not in filling):
        for tensor in roots(write.plan.writes[0], params):
            bulk = [store for store in stores if tensor in roots(store.plan.writes[0], params)]
            if len(bulk) > 1 or (bulk and not _initialises(bulk[0])):
                yield write.loc.finding(
                    "syntax",
                    f"this kernel writes a scalar to {tensor.name!r} here, and stores a tile to it at line "
                    f"{bulk[0].loc.line}. Either could be lost: write the scalar into the tile, then store that",
                )
