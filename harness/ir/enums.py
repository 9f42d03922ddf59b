"""The enumerations of the kernel language, under the names that kernels use."""

from enum import Enum, IntEnum

MemorySpace = Enum("MemorySpace", "DDR Vec Mat Left Right Acc Bias LeftScale RightScale ScalarLocal Scaling")
FunctionType = Enum("FunctionType", "Opaque Orchestration InCore AIC AIV Group Spmd Inline Graph")
ForKind = Enum("ForKind", "Sequential Parallel Unroll Pipeline")
ParamDirection = Enum("ParamDirection", "In Out InOut")
PadValue = Enum("PadValue", "null zero max min")
PipeType = Enum("PipeType", "MTE1 MTE2 MTE3 M V S FIX ALL")
Role = Enum("Role", "Orchestrator SubWorker")
ScopeMode = Enum("ScopeMode", "AUTO MANUAL")
TensorLayout = Enum("TensorLayout", "ND DN NZ MX_A_ZZ MX_B_NN MX_A_ND")
TileLayout = Enum("TileLayout", "none_box row_major col_major")
CompactMode = Enum("CompactMode", "null normal")
AccPhase = Enum("AccPhase", "Unspecified Partial Final")
STPhase = Enum("STPhase", "Unspecified Final")
KernelType = Enum("KernelType", "AIC AIV MIX")
SyncAllMode = Enum("SyncAllMode", "HARD SOFT")
Level = Enum(
    "Level",
    "AIV AIC CORE_GROUP CHIP_DIE CHIP HOST CLUSTER_0 CLUSTER_1 CLUSTER_2 GLOBAL "
    "L2CACHE PROCESSOR UMA NODE POD CLOS1 CLOS2",
)


class AtomicType(IntEnum):
    None_ = 0
    Add = 1


class CachePolicy(IntEnum):
    """Only a5 has those after BYPASS."""

    DEFAULT = 0
    BYPASS = 1
    NORMAL_FIRST_VICTIM = 2
    NORMAL_LAST_VICTIM = 3
    NORMAL_PERSISTENT = 4
    NOT_ALLOC_KEEP = 5
    NOT_ALLOC_CLEAN = 6
    NOT_ALLOC_DROP = 7

    @property
    def is_uncached(self) -> bool:
        return self.name.startswith(("BYPASS", "NOT_ALLOC"))


class NotifyOp(IntEnum):
    AtomicAdd = 0
    Set = 1


class WaitCmp(IntEnum):
    Eq = 0
    Ge = 1


class CommEngine(IntEnum):
    URMA = 1


class ReduceOp(IntEnum):
    Sum = 0
    Max = 1
    Min = 2
    Prod = 3


class SplitMode(IntEnum):
    NONE = 0
    UP_DOWN = 1
    LEFT_RIGHT = 2


class MaskPattern(IntEnum):
    P0101 = 1
    P1010 = 2
    P0001 = 3
    P0010 = 4
    P0100 = 5
    P1000 = 6
    P1111 = 7
