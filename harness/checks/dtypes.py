"""Whether the card has each op for its dtype. The lists stand with the ops."""

from collections.abc import Iterator

from harness.checks.tiles import Placed, is_tile
from harness.core.dtypes import DataType
from harness.core.finding import Finding
from harness.ir.enums import AtomicType
from harness.ir.nodes import Apply
from harness.ops.memory import ATOMIC
from harness.ops.registry import Dtypes


def _demands(stmt: Apply) -> Iterator[tuple[str, DataType, Dtypes]]:
    if stmt.op.dtypes:
        values = (*(value for name, value in stmt.args.items() if name not in ("acc", "mask")), *stmt.results)
        if first := next((each for each in values if is_tile(each) or each in stmt.plan.reads), None):
            name = "load" if stmt.op.name == "on_chip" else stmt.op.name
            yield f"`{name}`", first.type.dtype, stmt.op.dtypes
    if stmt.args.get("atomic") is AtomicType.Add and stmt.plan.writes:
        yield "atomic add", stmt.plan.writes[0].type.dtype, ATOMIC


def check(placed: Placed) -> Iterator[Finding]:
    for stmt in placed.applies:
        for what, dtype, allowed in _demands(stmt):
            if dtype not in allowed[placed.arch]:
                other = "".join(f" ({arch} has)" for arch, dtypes in allowed.items() if dtype in dtypes)
                yield stmt.loc.finding(
                    "dtype",
                    f"{placed.arch} has no {what} for {dtype}{other}. "
                    f"It takes {', '.join(sorted(map(str, allowed[placed.arch])))}: convert with pl.cast",
                )
