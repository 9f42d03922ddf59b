"""Whether the card has each op for its dtype. The lists stand with the ops."""

from collections.abc import Iterator

from harness.core.finding import Finding
from harness.ir.nodes import Apply, Program, Var
from harness.ir.types import TileType
from harness.ir.walk import kernels, walk


def check(program: Program) -> Iterator[Finding]:
    for stmt in (stmt for kernel in kernels(program) for stmt in walk(kernel.body)):
        if not isinstance(stmt, Apply) or stmt.op.dtypes is None:
            continue
        values = [*(value for name, value in stmt.args.items() if name not in ("acc", "mask", "idx")), *stmt.results]
        dtype = next((v.type.dtype for v in values if isinstance(v, Var) and isinstance(v.type, TileType)), None)
        allowed = stmt.op.dtypes[program.arch]
        if dtype and dtype not in allowed:
            others = [arch for arch, dtypes in stmt.op.dtypes.items() if dtype in dtypes]
            yield stmt.loc.finding(
                "dtype",
                f"{program.arch} has no `{stmt.op.name}` for {dtype}{f' ({others[0]} has)' if others else ''}. "
                f"It takes {', '.join(sorted(map(str, allowed)))}: convert with pl.cast",
            )
