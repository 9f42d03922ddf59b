"""Which cores of a cluster a kernel takes: its one cube core, and one or both of its vector cores, the lanes."""

from collections.abc import Iterable

from harness.ir.arch import ARCHITECTURES
from harness.ir.enums import FunctionType, MemorySpace, SplitMode
from harness.ir.nodes import Apply, Body, Call, Copy, Function, Lanes, Stmt, Var
from harness.ir.op import Gives
from harness.ir.signals import Transfer
from harness.ir.types import TileType
from harness.ir.walk import giving, signals, walk

CUBE = "the cube core"
LANES = ("vector lane 0", "vector lane 1")
VECTOR = "the vector side"  # Both lanes, where they are not told apart.


def regions(body: Iterable[Stmt]) -> list[Lanes]:
    return [stmt for stmt in walk(body) if isinstance(stmt, Lanes)]


def _is_placed_by_use(stmt: Apply) -> bool:
    return stmt.leaves_memory_open and (bool(stmt.effects.reads) or not stmt.tensor_level)


def core_kind(functions: Iterable[Function]) -> str:
    spaces = {
        result.type.space
        for function in functions
        for stmt in walk(function.body)
        if isinstance(stmt, Call) or (isinstance(stmt, Apply) and not _is_placed_by_use(stmt))
        for result in stmt.results
        if isinstance(result.type, TileType)
    }
    return "vector" if spaces <= {MemorySpace.Vec} else "mixed" if MemorySpace.Vec in spaces else "cube"


def split_axis(split: int) -> int | None:
    """The axis that a split mode or a pipe's `split` cuts: rows for 1 and 3, columns for 2 and 4, and none for 0."""
    return (split - 1) % 2 if split else None


def halving(kernel: Function) -> int | None:
    """The axis along which the compiler gives each lane half of the vector work, which is written at full width."""
    split = kernel.attr("split") or SplitMode.NONE
    if kernel.attr("split_aiv") or kernel.kind is FunctionType.AIC:
        return None
    if kernel.kind is FunctionType.AIV:
        return split_axis(split or max((each.split for _, each in signals(kernel.body, Transfer)), default=0))
    return split_axis(split) if split and core_kind([kernel]) == "mixed" else None


def lanes(kernel: Function, arch: str) -> int:
    """How many times an AIV function runs for one block. On a2a3 the second lane of an unsplit one does no work."""
    idles = ARCHITECTURES[arch].pipes_take_both_lanes
    dual = kernel.attr("split_aiv") or (kernel.attr("dual_aiv_dispatch") and not idles)
    return 2 if kernel.kind is FunctionType.AIV and (dual or halving(kernel) is not None) else 1


def core_names(kernel: Function, arch: str) -> tuple[str, ...]:
    """The name of the core for each run of the kernel in one block. It is empty if cores are not told apart."""
    if kernel.kind is not FunctionType.AIV:
        return (CUBE if kernel.kind is FunctionType.AIC else "",)
    count = lanes(kernel, arch)
    return LANES if count == 2 and halving(kernel) is None else (VECTOR,) * count


def cores_taken(kernel: Function, arch: str) -> tuple[int, int]:
    """Cube cores and vector cores, for one block."""
    both = ARCHITECTURES[arch].pipes_take_both_lanes
    if kernel.kind is FunctionType.AIC:
        return 1, 0
    if kernel.kind is FunctionType.AIV:
        piped = both and any(signals(kernel.body, Transfer))
        return 0, 2 if piped or kernel.attr("dual_aiv_dispatch") else lanes(kernel, arch)
    kind = core_kind([kernel])
    if regions(kernel.body):
        return int(kind != "vector"), 2
    if kind == "mixed":
        return 1, 2 if both or halving(kernel) is not None else 1
    return (1, 0) if kind == "cube" else (0, 1)


def lane_values(body: Body) -> set[Var]:
    """The variables that may hold what a region left, of which each lane has its own."""
    found = {stmt.results[0] for stmt in giving(body, Gives.BOTH_LANES)}
    copies = [
        pair for stmt in walk(body) if isinstance(stmt, Copy) for pair in zip(stmt.targets, stmt.values, strict=True)
    ]
    while more := {target for target, value in copies if value in found} - found:
        found |= more
    return found
