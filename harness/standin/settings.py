"""Upstream's settings that change no result here: of the backend, logs, caches and timing.

They are taken as upstream takes them, and nothing is made up for them.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from pathlib import Path
from typing import Any, NoReturn

from harness.core.finding import CaseError, Finding
from harness.core.platforms import BackendType
from harness.core.source import caller_place
from harness.ir.arch import ARCHITECTURES
from harness.language.missing import Missing, lacking

CoreType = IntEnum("CoreType", "VECTOR CUBE", start=0)


class _Hardware:
    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        lacking(f"pypto.backend.{type(self).__name__}", name)


@dataclass(eq=False)
class Core(_Hardware):
    core_type: CoreType


@dataclass(eq=False)
class CoreCluster(_Hardware):
    core_counts: dict[Core, int]


@dataclass(eq=False)
class Die(_Hardware):
    cluster_counts: dict[CoreCluster, int]


@dataclass(eq=False)
class SoC(_Hardware):
    die_counts: dict[Die, int]


class Backend(_Hardware):
    arch: str
    soc: SoC

    @classmethod
    def instance(cls) -> Backend:
        return cls()

    def get_core_count(self, core_type: CoreType) -> int:
        return ARCHITECTURES[self.arch].clusters * (1 if core_type == CoreType.CUBE else 2)


_CUBE, _VECTOR = Core(CoreType.CUBE), Core(CoreType.VECTOR)


class Backend910B(Backend):
    arch = "a2a3"  # Its description lists each core as a cluster of its own.
    _clusters = ARCHITECTURES[arch].clusters
    soc = SoC({Die({CoreCluster({_CUBE: 1}): _clusters, CoreCluster({_VECTOR: 1}): 2 * _clusters}): 1})


class Backend950(Backend):
    arch = "a5"
    _clusters = ARCHITECTURES[arch].clusters
    soc = SoC({Die({CoreCluster({_CUBE: 1, _VECTOR: 2}): _clusters // 2}): 2})


def get_backend_instance(backend_type: BackendType) -> Backend:
    return Backend950() if backend_type is BackendType.Ascend950 else Backend910B()


_chosen: list[BackendType] = []  # It only answers `get_backend_type`: each compile takes its own target.


def set_backend_type(backend_type: BackendType) -> None:
    _chosen[:] = [backend_type]


def get_backend_type() -> BackendType:
    if not _chosen:
        raise ValueError("no backend type is set: call pypto.backend.set_backend_type first")
    return _chosen[0]


def is_backend_configured() -> bool:
    return bool(_chosen)


def reset_for_testing() -> None:
    _chosen.clear()


LogLevel = IntEnum("LogLevel", "DEBUG INFO WARN ERROR FATAL EVENT NONE", start=0)
PassDumpLevel = Enum("PassDumpLevel", "NONE CONCISE EXPLICIT", start=0)
VerificationLevel = Enum("VerificationLevel", "NONE BASIC ROUNDTRIP")
DiagnosticPhase = Enum("DiagnosticPhase", "NONE PRE_PIPELINE POST_PASS POST_PIPELINE")
DiagnosticCheck = Enum(
    "DiagnosticCheck", "UnusedVariable UnusedControlFlowResult TileInnermostDimGranularity OutParamWriteDropped"
)

_RUNTIME_LEVELS = {"debug": 10, "info": 20, "timing": 25, "warn": 30, "warning": 30, "error": 40, "null": 60}
_compiler_level = [LogLevel.INFO]


class DiagnosticCheckSet(set[DiagnosticCheck]):
    """For `disabled_diagnostics`. It names checks of the real compiler, and turns none of ours off."""

    insert, contains = set.add, set.__contains__

    def empty(self) -> bool:
        return not self


def configure_log(level: int | str, *, sync_pypto: bool = False) -> None:
    """Sets the level of the runtime's logger, to which the simulator writes nothing. An unknown name is `timing`."""
    number = level if isinstance(level, int) else _RUNTIME_LEVELS.get(str(level).lower(), _RUNTIME_LEVELS["timing"])
    logging.getLogger("simpler").setLevel(number)


def current_level() -> int:
    return logging.getLogger("simpler").getEffectiveLevel()


log_level = current_level


def set_log_level(level: LogLevel) -> None:
    _compiler_level[0] = level


def get_log_level() -> LogLevel:
    return _compiler_level[0]


class NoDeviceClock(CaseError, RuntimeError):
    """Upstream raises a RuntimeError when its runtime gives no times, and runners go on without them."""


def benchmark(compiled: Any, args: Any, **options: Any) -> NoReturn:
    __tracebackhide__ = True
    message = "`benchmark` reads the clock of a card, and the simulator's own speed says nothing about that"
    raise NoDeviceClock([Finding("unsupported.device-clock", "error", message, *caller_place())])


# Runners that keep their own worker time it with these three. They get what a runtime without timing gives.
_STRACE_LOG_LEVEL = "timing"


@contextmanager
def _capture_fd_stderr(path: Path) -> Iterator[None]:
    path.touch()
    yield


@dataclass
class _NoTimes:
    host_wall_us: list[float] = field(default_factory=list)
    device_wall_us: list[float] = field(default_factory=list)
    all_zero_device: bool = True


def _parse_stats_from_strace(log_text: str, **options: Any) -> _NoTimes:
    return _NoTimes()


def ensure_pto_isa_root() -> Missing:
    """The simulator compiles no C++, so there is nothing to fetch. Using the path is `unsupported`."""
    return Missing("checkout of pto-isa")


pto_isa_include_dir = ensure_pto_isa_root


@dataclass(frozen=True)
class CacheConfig:
    """Settings of the real compiler's lasting cache. Our compiles are quick, and are not kept between processes."""

    enabled: bool = False
    root: Path | None = None
    readonly: bool = False
    extra_source_paths: tuple[Path, ...] = ()
    extra_fingerprint: str | None = None


def configure_cache(config: CacheConfig | None) -> None:
    """See `CacheConfig`."""


class RuntimePinStatus:
    """What upstream gives where it cannot tell which runtime is installed. The simulator uses none."""

    runtime_dir = expected = pinned = installed = extension_path = None
    stamp_missing = comparable = matches = off_pin = False
