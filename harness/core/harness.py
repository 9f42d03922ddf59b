"""The import path that tests written for upstream's harness use."""

from harness.core.case import PTOTestCase, RunResult
from harness.core.config import MemoryPlanner, OptimizationStrategy, RunConfig
from harness.core.dtypes import DataType
from harness.core.finding import Finding
from harness.core.platforms import (
    ALL_PLATFORM_IDS,
    ONBOARD_PLATFORM_IDS,
    SIM_PLATFORM_IDS,
    BackendType,
    platform_to_backend,
)
from harness.core.specs import ScalarSpec, TensorSpec
from harness.runner import TestRunner

# Their names until March 2026.
TestConfig = RunConfig
TestResult = RunResult

# For `@pytest.mark.parametrize("platform", PLATFORMS)`.
PLATFORMS = list(ALL_PLATFORM_IDS)
SIM_PLATFORMS = list(SIM_PLATFORM_IDS)
ONBOARD_PLATFORMS = list(ONBOARD_PLATFORM_IDS)

__all__ = [
    "ALL_PLATFORM_IDS",
    "ONBOARD_PLATFORMS",
    "ONBOARD_PLATFORM_IDS",
    "PLATFORMS",
    "SIM_PLATFORMS",
    "SIM_PLATFORM_IDS",
    "BackendType",
    "DataType",
    "Finding",
    "MemoryPlanner",
    "OptimizationStrategy",
    "PTOTestCase",
    "RunConfig",
    "RunResult",
    "ScalarSpec",
    "TensorSpec",
    "TestConfig",
    "TestResult",
    "TestRunner",
    "platform_to_backend",
]
