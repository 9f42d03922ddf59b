"""Which cores of a cluster a kernel takes: its one cube core, and one or both of its vector cores, the lanes."""

from collections.abc import Iterable, Iterator

from harness.ir.enums import FunctionType, MemorySpace, SplitMode
from harness.ir.nodes import Apply, Copy, Function, Lanes, Stmt, Var
from harness.ir.types import TileType
from harness.ir.walk import walk

CUBE = "the cube core"
LANES = ("vector lane 0", "vector lane 1")


def applied(body: Iterable[Stmt], *prefixes: str) -> Iterator[Apply]:
    """The calls of ops whose names start with one of `prefixes`."""
    return (stmt for stmt in walk(body) if isinstance(stmt, Apply) and stmt.op.name.startswith(prefixes))


def regions(body: Iterable[Stmt]) -> list[Lanes]:
    return [stmt for stmt in walk(body) if isinstance(stmt, Lanes)]


def core_kind(functions: Iterable[Function]) -> str:
    spaces = {
        result.type.space
        for function in functions
        for stmt in walk(function.body)
        if isinstance(stmt, Apply) and not (stmt.tensor_level and stmt.plan.reads)
        for result in stmt.results
        if isinstance(result.type, TileType)
    }
    return "vector" if spaces <= {MemorySpace.Vec} else "mixed" if MemorySpace.Vec in spaces else "cube"


def split_axis(split: int) -> int | None:
    """Of a split mode, or of a pipe's split code, in which 3 and 4 are the same two axes over an odd extent."""
    return (split - 1) % 2 if split else None


def halving(kernel: Function) -> int | None:
    """The axis along which the compiler gives each lane half of the vector work, which is written at full width."""
    split = kernel.attrs.get("split") or SplitMode.NONE
    if kernel.attrs.get("split_aiv") or kernel.kind is FunctionType.AIC:
        return None
    if kernel.kind is FunctionType.AIV:
        return split_axis(
            split or max((each.args["split"] for each in applied(kernel.body, "tpush", "tpop")), default=0)
        )
    return split_axis(split) if split and core_kind([kernel]) == "mixed" else None


def lanes(kernel: Function, arch: str) -> int:
    """How many times an AIV function runs for one block. On a2a3 the second lane of an unsplit one does no work."""
    dual = kernel.attrs.get("split_aiv") or (kernel.attrs.get("dual_aiv_dispatch") and arch == "a5")
    return 2 if kernel.kind is FunctionType.AIV and (dual or halving(kernel) is not None) else 1


def core_names(kernel: Function, arch: str) -> tuple[str, ...]:
    """For each run of the kernel in one block. No name means that its cores are not told apart."""
    if kernel.kind is not FunctionType.AIV:
        return (CUBE if kernel.kind is FunctionType.AIC else "",)
    count = lanes(kernel, arch)
    return LANES if count == 2 and halving(kernel) is None else ("the vector side",) * count


def cores_taken(kernel: Function, arch: str) -> tuple[int, int]:
    """Cube cores and vector cores, for one block."""
    if kernel.kind is FunctionType.AIC:
        return 1, 0
    if kernel.kind is FunctionType.AIV:
        piped = arch == "a2a3" and any(applied(kernel.body, "tpush", "tpop"))
        return 0, 2 if piped or kernel.attrs.get("dual_aiv_dispatch") else lanes(kernel, arch)
    kind = core_kind([kernel])
    if regions(kernel.body):
        return int(kind != "vector"), 2
    if kind == "mixed":
        return 1, 2 if arch == "a2a3" or halving(kernel) is not None else 1
    return (1, 0) if kind == "cube" else (0, 1)


def lane_values(body: list[Stmt]) -> set[Var]:
    """The variables that may hold what a region left, of which each lane has its own."""
    found = {stmt.results[0] for stmt in applied(body, "lanes_keep")}
    copies = [
        pair for stmt in walk(body) if isinstance(stmt, Copy) for pair in zip(stmt.targets, stmt.values, strict=True)
    ]
    while more := {target for target, value in copies if value in found} - found:
        found |= more
    return found
