"""`pypto.ir`, `pypto.runtime`, `pypto.backend` and their kin."""

from harness.core.config import BackendType, MemoryPlanner, OptimizationStrategy, RunConfig
from harness.core.dtypes import DataType
from harness.core.result import RunResult
from harness.core.specs import ScalarSpec, TensorSpec

NAMES = {
    each.__name__: each
    for each in (
        BackendType,
        DataType,
        MemoryPlanner,
        OptimizationStrategy,
        RunConfig,
        RunResult,
        ScalarSpec,
        TensorSpec,
    )
}
