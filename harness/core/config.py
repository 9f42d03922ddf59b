"""Settings of a run, and how those of the command line, the test and the case combine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, InitVar, dataclass, fields
from enum import Enum
from numbers import Real
from types import SimpleNamespace
from typing import Any

from harness.core.ambient import Ambient
from harness.core.names import choose
from harness.core.platforms import (
    ALL_PLATFORM_IDS,
    DEFAULT_PLATFORM,
    DEFAULT_RUNTIME,
    ENGINES,
    KNOWN_PLATFORM_IDS,
    RUNTIMES,
    BackendType,
    ExecutionMode,
    platform_to_backend,
    platform_to_mode,
    retargeted,
)
from harness.core.rings import RING_RULES, RingSetting, overlay_rings, per_ring
from harness.core.versions import VERSIONS, Version, version_of

FULL_SWIMLANE = 4  # The highest level of that trace.
NO_SHORTCUTS_VARIABLE = "PTO_HARNESS_NO_SHORTCUTS"


class OptimizationStrategy(Enum):
    Default = "Default"


class MemoryPlanner(Enum):
    PYPTO = 0
    DSA_RP = 1
    PTOAS = 2


class Inherited(str):
    """A platform that nobody chose for this config. It reads as a name, and yields to the platform of the test."""


@dataclass
class RunConfig:
    """Upstream's fields, in upstream's order, then ours. A field that nobody set inherits: see `overlay`."""

    __test__ = False

    platform: str = Inherited(DEFAULT_PLATFORM)
    device_id: int = 0
    rtol: float | None = None  # None: derived.
    atol: float | None = None
    strategy: OptimizationStrategy = OptimizationStrategy.Default
    backend_type: BackendType = BackendType.Ascend910B  # With `execution_mode`, another way to name the platform.
    dump_passes: object = False
    save_kernels: bool = False
    save_kernels_dir: str | None = None
    codegen_only: bool = False
    enable_chip_swimlane: int = 0
    enable_dump_args: int = 0
    enable_pmu: int = 0
    enable_dep_gen: bool = False
    enable_scope_stats: bool = False
    compile_profiling: bool = False
    diagnostic_phase: object = None
    disabled_diagnostics: object = None
    golden_data_dir: str | None = None
    aicpu_thread_num: int | None = None
    ring_task_window: RingSetting = None
    ring_heap: RingSetting = None
    ring_dep_pool: RingSetting = None
    distributed_config: object = None
    analyze_auto_scopes_for_deps: bool = False
    memory_planner: MemoryPlanner | None = None
    dump_ptoas_passes: bool = False
    _: KW_ONLY
    execution_mode: ExecutionMode = ExecutionMode.SIM
    arch: BackendType = BackendType.Ascend910B  # Another name for `backend_type`.
    allow_reg_spill: bool = False
    enable_software_pipeline: bool = False
    cache_config: object = None

    runtime: str | None = None
    engine: str = "auto"
    seed: int = 0
    case_timeout: float = 600.0  # Seconds.
    strict_findings: bool = False
    simulate: bool = True  # Whether a program that runs on the real toolchain is simulated too.
    deterministic: bool = False  # An output whose bits can vary from run to run is an error.
    no_shortcuts: bool = False  # The simulator takes none of its quicker ways to the same result.
    device_ids: tuple[int, ...] | None = None  # The devices that a case may lease. None: any.
    enable_pypto_l0c_double_buffer: bool | None = None
    enable_buffer_ir: bool | None = None
    pypto_version: str | None = None  # None: see `versions.version_of`.

    # The fields that somebody set. It is an argument only so that `dataclasses.replace` carries it to the copy.
    _chosen: InitVar[frozenset[str]] = frozenset()
    _copied_platform: InitVar[str | None] = None  # Likewise: that of the config which this one is a copy of.

    def __new__(cls, *args: Any, **kwargs: Any) -> RunConfig:
        if args and (version := version_of(_PRESENT_CONFIG.get().pypto_version)).does("keyword-config"):
            raise TypeError(f"write RunConfig(platform=...). {version.note('keyword-config')}")
        config, named = super().__new__(cls), dict(zip(_DEFAULTS, args, strict=False)) | kwargs
        if "_chosen" in named:  # A copy names every field, and for those that nobody set it hands on the default.
            changed = {name for name, default in _DEFAULTS.items() if named.get(name, default) is not default}
            vars(config)["_chosen"] = named["_chosen"] | changed
        else:
            vars(config)["_chosen"] = frozenset(named)
        return config

    def __setattr__(self, name: str, value: object) -> None:
        state = self.__dict__
        if name in state:  # Not the constructor's own assignment.
            state["_chosen"] |= {name}
        state[name] = value

    def __post_init__(self, _chosen: frozenset[str], _copied_platform: str | None) -> None:
        self._settle_target(_copied_platform)
        choose("engine", self.engine, ENGINES)
        if self.runtime is not None:
            choose("runtime", self.runtime, RUNTIMES)
        if self.pypto_version is not None:
            choose("PyPTO version", self.pypto_version, VERSIONS)
        for name, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
                raise ValueError(f"{name} must be a number, zero or more, not {tolerance!r}")
        if not 0 < self.case_timeout <= 1e6:
            raise ValueError(f"case_timeout must be above 0 and at most 1e6 seconds, not {self.case_timeout!r}")
        for key in RING_RULES:
            per_ring(key, getattr(self, key))

    def _settle_target(self, copied_platform: str | None) -> None:
        """A platform that is given wins. Otherwise the backend and the execution mode choose one, if they are given."""
        platform = choose("platform", self.platform or RunConfig.platform, KNOWN_PLATFORM_IDS)
        if platform in ALL_PLATFORM_IDS:
            if copied_platform is None:
                follows = platform is RunConfig.platform
                mode = self.execution_mode if "execution_mode" in vars(self)["_chosen"] else None
            else:
                follows = platform == copied_platform
                mode = None if self.execution_mode is platform_to_mode(platform) else self.execution_mode
            backends = (self.arch, self.backend_type)
            backend = next((each for each in backends if retargeted(platform, each, None) != platform), None)
            if follows and (mode or (backend and self._version().does("backend-is-target"))):
                platform = retargeted(platform, backend, mode)
            backend, mode = platform_to_backend(platform), platform_to_mode(platform)
            vars(self).update(backend_type=backend, arch=backend, execution_mode=mode)
        vars(self).update(platform=platform, _copied_platform=platform)

    def _version(self) -> Version:
        return version_of(self.pypto_version or _PRESENT_CONFIG.get().pypto_version)

    def compile_options(self) -> CompileOptions:
        renamed = {"profiling": "compile_profiling", "output_dir": "save_kernels_dir"}
        names = (each.name for each in fields(CompileOptions))
        return CompileOptions(**{name: getattr(self, renamed.get(name, name)) for name in names})

    def compile_kwargs(self) -> dict[str, Any]:
        """For `ir.compile(program, **config.compile_kwargs())`."""
        return self.compile_options().as_compile_kwargs()

    def dfx_options(self) -> DfxOptions:
        return DfxOptions.from_run_config(self)

    def run_options(self) -> SimpleNamespace:
        names = ("platform", "device_id", "aicpu_thread_num", *RING_RULES)
        return SimpleNamespace(**{name: getattr(self, name) for name in names}, dfx=self.dfx_options())

    def any_dfx_enabled(self) -> bool:
        """Whether one of the real runtime's traces is asked for."""
        return self.dfx_options().any()


@dataclass(frozen=True)
class DfxOptions:
    """The traces that the real runtime is asked for."""

    enable_chip_swimlane: int = 0
    enable_dump_args: int = 0
    enable_pmu: int = 0
    enable_dep_gen: bool = False
    enable_scope_stats: bool = False

    def __post_init__(self) -> None:
        level = self.enable_chip_swimlane
        if not isinstance(level, int):
            raise TypeError(f"enable_chip_swimlane must be an int or a bool, not {level!r}")
        if not 0 <= level <= FULL_SWIMLANE:
            raise ValueError(f"enable_chip_swimlane must be a level from 0 to {FULL_SWIMLANE}, not {level}")
        object.__setattr__(self, "enable_chip_swimlane", FULL_SWIMLANE if level is True else int(level))

    def any(self) -> bool:
        return any(vars(self).values())

    @classmethod
    def from_run_config(cls, cfg: RunConfig) -> DfxOptions:
        return cls(**{each.name: getattr(cfg, each.name) for each in fields(cls)})


@dataclass(frozen=True)
class CompileOptions:
    """The settings of a `RunConfig` that `ir.compile` reads, under that function's names for them."""

    platform: str = RunConfig.platform
    _: KW_ONLY
    backend_type: BackendType = BackendType.Ascend910B
    execution_mode: ExecutionMode | None = None
    strategy: OptimizationStrategy = OptimizationStrategy.Default
    dump_passes: object = False
    dump_ptoas_passes: bool = False
    profiling: bool = False
    diagnostic_phase: object = None
    disabled_diagnostics: object = None
    analyze_auto_scopes_for_deps: bool = False
    output_dir: str | None = None
    memory_planner: MemoryPlanner | None = None
    distributed_config: object = None
    allow_reg_spill: bool = False

    def as_compile_kwargs(self) -> dict[str, Any]:
        """The target goes as a platform, which every version of PyPTO takes."""
        keywords = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        target = retargeted(self.platform, keywords.pop("backend_type"), keywords.pop("execution_mode", None))
        moved = self.platform is RunConfig.platform and target != self.platform
        return keywords | {"platform": target if moved else self.platform, "dump_passes": self.dump_passes}


_FOLLOW_PLATFORM = ("backend_type", "arch", "execution_mode")
_DEFAULTS: dict[str, Any] = {each.name: each.default for each in fields(RunConfig)}
# For these the default means "no preference", so naming it chooses nothing. A tolerance of None does: it is derived.
_NO_PREFERENCE = {name for name, default in _DEFAULTS.items() if default is None} - {"rtol", "atol"}
_NO_PREFERENCE |= {"engine", "strategy"}


def adopt(config: object) -> object:
    """The real toolchain's `RunConfig` as one of ours. Anything else comes back as it is."""
    if not (type(config).__name__ == "RunConfig" and type(config).__module__.startswith("pypto.")):
        return config
    # It does not know which fields were set. Its default platform is ours too, and must not take a case off the card.
    values = {name: getattr(config, name, _DEFAULTS[name]) for name in _DEFAULTS if name not in _FOLLOW_PLATFORM}
    return RunConfig(**{name: value for name, value in values.items() if value != _DEFAULTS[name]})


def overlay(below: RunConfig, above: RunConfig) -> RunConfig:
    """A new config: `below`, with every setting of `above` that somebody set. Raises ValueError."""
    chosen = vars(above)["_chosen"] - _NO_PREFERENCE
    values = {name: getattr(above, name) for name in _DEFAULTS if name not in _FOLLOW_PLATFORM}
    changes = {name: value for name, value in values.items() if name in chosen or value != _DEFAULTS[name]}
    changes["platform"] = below.platform if isinstance(above.platform, Inherited) else above.platform
    for key in RING_RULES:
        changes[key] = overlay_rings(key, getattr(below, key), getattr(above, key))
    return _copy(below, changes, chosen)


def _copy(config: RunConfig, changes: dict[str, Any], chosen: Iterable[str] = ()) -> RunConfig:
    """As `dataclasses.replace`, in a third of its time. Each case makes ten such copies."""
    copy = object.__new__(type(config))
    (state := vars(copy)).update(vars(config), **changes)
    state["_chosen"] = state["_chosen"].union(chosen, (key for key in changes if changes[key] is not _DEFAULTS[key]))
    copy.__post_init__(state["_chosen"], state["_copied_platform"])
    return copy


_PRESENT_CONFIG = Ambient(RunConfig())


def using_config(config: RunConfig, *, all_threads: bool = False) -> AbstractContextManager[None]:
    """Make `config` the settings of this thread. Whoever runs a test or a script sets them for `all_threads`."""
    return _PRESENT_CONFIG.using(config, all_threads=all_threads)


def set_default_config(config: RunConfig) -> None:
    _PRESENT_CONFIG.set_default(config)


def session_config() -> RunConfig:
    """The settings of the present test or script, for a kernel that is called with none."""
    return resolve_config()


def is_on(text: str) -> bool:
    """Whether a flag that is given in the environment or in an ini file is set."""
    return text.strip().lower() not in ("", "0", "false", "no", "off")


def resolve_config(*configs: RunConfig | None) -> RunConfig:
    """The present settings, overlaid with each of `configs`. Platform, runtime and version are set."""
    resolved = _PRESENT_CONFIG.get()
    for config in configs:
        if config is not None and config is not resolved and vars(config)["_chosen"]:
            resolved = overlay(resolved, config)
    runtime, version = resolved.runtime or DEFAULT_RUNTIME, version_of(resolved.pypto_version).name
    plain = resolved.no_shortcuts or is_on(os.environ.get(NO_SHORTCUTS_VARIABLE, ""))
    settled = {"platform": str(resolved.platform), "runtime": runtime, "pypto_version": version, "no_shortcuts": plain}
    return _copy(resolved, settled)


@dataclass(frozen=True)
class PresentTest:
    module: str | None = None  # The test's module, whose import may register torch ops.
    archs: tuple[str, ...] = ()  # Of its `arch` marker: a leased device fits one of them.
    on_not_built: Callable[[str], None] | None = None  # Told when a launch finds no binary for the chip.
    while_waiting: Callable[[], None] = lambda: None  # Called now and then during a wait, which it may end by raising.
    skip: Callable[[str], None] = lambda reason: None  # Ends the test as skipped, by raising.


PRESENT_TEST = Ambient(PresentTest())
