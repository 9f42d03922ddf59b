"""What differs between the two architectures, other than the dtypes of each op, which stand with the op."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.core.dtypes import DataType

GLOBAL = "global memory"


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """What the model of time knows of a card. Times are in microseconds, and bandwidths in bytes a microsecond."""

    clock: float  # Cycles a microsecond.
    cube_start: float  # Cycles of a product, beside one for each block.
    cube_feed: tuple[float, float]  # Bytes a cycle into Left and into Right.
    vector_start: float  # Cycles of a vector instruction, beside its repeats.
    vector_repeat: float
    scalar_op: float  # Cycles.
    element_access: float  # Cycles of a scalar read or write of global memory.
    peak_core_bandwidth: float
    transfer_start: float  # Of a load or a store, beside its bytes.
    task_gap: float  # Between two blocks on one core.
    core_bandwidth: float  # Between one core and global memory.
    card_bandwidth: float  # Of all cores together.
    load_latency: float
    submission: float  # The orchestrator's time for one task.
    dependency: float  # From the end of a task's last producer to its own start.
    dispatch: float  # The scheduler's time for one block.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    clusters: int  # Each has one cube core and two vector cores.
    kib: Mapping[str, int]  # What the compiler lets a kernel use of each memory. It withholds the top 8 KiB of Vec.
    routes: Mapping[str, tuple[str, ...]]  # Where data can go from each memory, by one move or through a pipe.
    product_extent: int  # The largest m, k and n of one product.
    loaded_rows: int | None  # The most rows of a tile that is loaded to Vec.
    accumulator_rows: Mapping[DataType, int]  # An accumulator's rows are rounded up to a multiple of this.
    overwrites_scratch: bool  # Whether instructions really work in their scratch tiles.
    pipes_take_both_lanes: bool  # Whether a kernel with a pipe holds both vector cores, even if one does no work.
    pipes_in_global_memory: bool  # Whether each launch of such a kernel takes a buffer from the runtime's heap.
    speeds: Speeds | None = None  # None where no times from a card are public.


_ROUTES = {
    GLOBAL: ("Vec", "Mat"),
    "Vec": ("Vec", "Mat", "Left", "Right", GLOBAL),
    "Mat": ("Left", "Right", "Bias"),
    "Acc": ("Mat", "Vec", GLOBAL),
}

ARCHITECTURES = {
    "a2a3": Architecture(
        name="a2a3",
        clusters=24,
        kib={"Vec": 184, "Mat": 512, "Left": 64, "Right": 64, "Acc": 128, "Bias": 1},
        routes=_ROUTES,
        product_extent=4095,
        loaded_rows=4095,
        accumulator_rows={DataType.FP32: 16, DataType.INT32: 32},
        overwrites_scratch=True,
        pipes_take_both_lanes=True,
        pipes_in_global_memory=True,
        speeds=Speeds(
            # pto-isa 3186c381, include/pto/costmodel. Its vector figures were measured on a 910B3.
            clock=1850.0,
            cube_start=6,
            vector_start=24,
            vector_repeat=2.11,
            peak_core_bandwidth=265e3,
            transfer_start=0.06,  # The median of its three fits for transfers to Vec, to Mat and from Vec.
            cube_feed=(129.7, 85.4),  # PyPTO e2d0f78ae, backend_handler.h, fitted on cards.
            task_gap=0.8,  # simpler 6ebaf771, docs/investigations, measured with profiling on.
            # Assumed: no figure is public.
            scalar_op=1,
            element_access=20,
            # Fitted to times on cards by `benchmarks.card_time --fit`. After a change, raise `costs.counts.MODEL`.
            core_bandwidth=153e3,
            card_bandwidth=1.08e6,
            load_latency=0.42,
            submission=1.3,
            dependency=3.6,
            dispatch=0.38,
        ),
    ),
    "a5": Architecture(
        name="a5",
        clusters=36,
        kib={"Vec": 240, "Mat": 512, "Left": 64, "Right": 64, "Acc": 256}
        | dict.fromkeys(("Bias", "LeftScale", "RightScale", "Scaling"), 4),
        routes={**_ROUTES, "Mat": (*_ROUTES["Mat"], "LeftScale", "RightScale", "Scaling")},
        product_extent=4095,
        loaded_rows=None,
        accumulator_rows={DataType.FP32: 16, DataType.INT32: 16},
        overwrites_scratch=False,
        pipes_take_both_lanes=False,
        pipes_in_global_memory=False,
    ),
}
