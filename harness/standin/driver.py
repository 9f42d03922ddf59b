"""PyPTO's driver functions: `ir.compile`, `runtime.run`, and running the program that a build folder holds."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

from harness.core.config import (
    DfxOptions,
    Inherited,
    MemoryPlanner,
    OptimizationStrategy,
    RunConfig,
    session_config,
    using_config,
)
from harness.core.dtypes import DataType
from harness.core.platforms import BackendType, ExecutionMode, retargeted
from harness.core.rings import RING_RULES
from harness.ir.enums import FunctionType
from harness.ir.nodes import Param
from harness.ir.types import TensorType
from harness.language.entry import uncalled
from harness.language.source import ProgramSource, Source
from harness.standin import build_folder
from harness.standin.boundary import BadCall, BadTensor, entry_point, refusal, require_in_version
from harness.standin.compiled import CompiledProgram, pinned, settings
from harness.standin.distributed import DistributedCompiledProgram, runs_on_host

Folder = str | PathLike[str]

_NO_TRACES = DfxOptions()
_TOOLCHAIN_FILES = ("kernels/**/*.cpp", "kernels/**/*.pto", "orchestration/*.cpp", "ptoas/*.pto")


@entry_point
def compile_program(program: object, work_dir: Folder, **options: Any) -> None:
    require_in_version("pypto.runtime.compile_program")
    compile(program, work_dir, **options)


@entry_point
def execute_compiled(
    work_dir: Folder,
    args: Sequence[Any],
    *,
    platform: str,
    device_id: int,
    dfx: DfxOptions = _NO_TRACES,
    level: int = 2,
    aicpu_thread_num: int | None = None,
    analyze_auto_scopes_for_deps: bool = False,
    config: RunConfig | None = None,
) -> None:
    """Launch the program in `work_dir`. Outputs are written in place. Of `config`, only the ring sizes count."""
    if level != 2:
        raise BadTensor(f"execute_compiled only supports level=2, which is one card, not level={level}")
    compiled = CompiledProgram._in_folder(Path(work_dir))
    rings: dict[str, Any] = {key: getattr(config, key, None) for key in RING_RULES}
    config = RunConfig(
        platform=platform, device_id=device_id, aicpu_thread_num=aicpu_thread_num, **rings, **asdict(dfx)
    )
    compiled(*_in_order_of_parameters(compiled, args), config=config)


def _in_order_of_parameters(compiled: CompiledProgram, args: Sequence[Any]) -> list[Any]:
    """The runtime passes all tensors and then all scalars, so only the order within each kind counts."""
    from harness.standin.launch import is_tensor

    for position, each in enumerate(args):
        if not is_tensor(each) and not isinstance(each, ctypes._SimpleCData):
            wanted = "a torch.Tensor, a DeviceTensor or a ctypes scalar such as ctypes.c_int32(3)"
            raise BadCall(f"argument {position} of execute_compiled must be {wanted}, not a {type(each).__name__}")
    tensors, scalars = [each for each in args if is_tensor(each)], [each for each in args if not is_tensor(each)]
    takes_tensor = [isinstance(param.var.type, TensorType) for param in compiled._params]
    if (len(tensors), len(args)) != (sum(takes_tensor), len(takes_tensor)):
        wanted = f"{sum(takes_tensor)} tensors and {takes_tensor.count(False)} scalars"
        signature = f"{compiled.name}({', '.join(compiled.param_names)})"
        raise BadCall(f"{signature} takes {wanted}, not {len(tensors)} and {len(scalars)}")
    return [
        tensors.pop(0) if tensor else _scalar(param, scalars.pop(0), compiled._saved.fixed)
        for param, tensor in zip(compiled._params, takes_tensor, strict=True)
    ]


def _scalar(param: Param, given: Any, fixed: Mapping[str, float]) -> Any:
    """The runtime passes a scalar's bits and converts nothing. So a 16-bit float travels as a `c_uint16`."""
    import torch

    name, dtype, value = param.var.name, param.var.type.dtype, given.value
    if dtype in (DataType.FP16, DataType.BF16) and isinstance(value, int) and ctypes.sizeof(given) == 2:
        return torch.frombuffer(bytearray(given), dtype=dtype.torch_dtype).item()
    is_float, same_width = isinstance(value, float), ctypes.sizeof(given) * 8 == dtype.get_bit()
    if (is_float and same_width) if dtype.is_float() else not is_float:
        return value
    if name in fixed:  # Its value is compiled in, and a card never reads these bits.
        return fixed[name]
    message = f"{name!r} is {dtype}, and a card would read the bits of this {type(given).__name__} as that"
    raise refusal("signature.scalar-bits", message)


@entry_point
def replay(
    work_dir: Folder,
    *tensors: Any,
    config: RunConfig | None = None,
    recompile: bool = True,
    rebuild_from_pto: bool = True,
    validate: bool = False,
) -> None:
    if validate:
        raise refusal(
            "unsupported.toolchain-files", "`validate` needs the golden.py that only the real PyPTO toolchain writes"
        )
    compiled = CompiledProgram._in_folder(Path(work_dir))
    compiled(*_in_order_of_parameters(compiled, tensors), config=config)


@entry_point
def rebuild_kernel_cpp_from_pto(work_dir: Folder) -> list[str]:
    """Our own folders have nothing to rebuild. To ignore somebody's edits of generated code would mislead."""
    for pattern in _TOOLCHAIN_FILES:
        for file in Path(work_dir).glob(pattern):
            raise refusal("unsupported.toolchain-build", f"only the real PyPTO toolchain can build and run {file}")
    return []


def invalidate_binary_cache(work_dir: Folder) -> None:
    """The simulator keeps no binaries."""


class SeveralOrchestrators(CompiledProgram):
    """`compiled["name"]`, or `compiled.name`, is the compiled program of one of them."""

    def __init__(
        self, program: ProgramSource, entries: Sequence[Source], config: RunConfig, folder: str | PathLike[str] | None
    ) -> None:
        self.program, self._config = program, config
        self._folder = build_folder.new_folder(program.name) if folder is None else Path(folder).resolve()
        self._parts = {
            entry.name: CompiledProgram(entry, {}, config, self._folder / "next_levels" / entry.name)
            for entry in entries
        }
        first = self._parts[entries[0].name]
        build_folder.reset(self._folder, [each for part in self._parts.values() for each in part._saved.findings])
        self.name, self.platform, self.backend_type = program.name, first.platform, first.backend_type

    @property
    def orchestration_names(self) -> list[str]:
        return sorted(self._parts)

    def __getitem__(self, name: str) -> CompiledProgram:
        if name not in self._parts:
            raise KeyError(f"{self.name} has no orchestrator {name!r}, only {', '.join(self.orchestration_names)}")
        return self._parts[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_parts", ()):
            raise AttributeError(f"a program with several orchestrators has no attribute {name!r}")
        return self._parts[name]

    def __call__(self, *args: Any, config: RunConfig | None = None) -> NoReturn:
        names = self.orchestration_names
        raise BadCall(f"{self.name} has several orchestrators: select one explicitly, as compiled[{names[0]!r}]")


class RuntimeKind(Enum):
    TENSORMAP_AND_RINGBUFFER = "tensormap_and_ringbuffer"
    HOST_BUILD_GRAPH = "host_build_graph"


@entry_point
def compile(
    program: object,
    output_dir: str | PathLike[str] | None = None,
    strategy: OptimizationStrategy = OptimizationStrategy.Default,
    dump_passes: object = True,
    backend_type: BackendType = BackendType.Ascend910B,
    skip_ptoas: bool = False,
    verification_level: object = None,
    diagnostic_phase: object = None,
    disabled_diagnostics: object = None,
    memory_planner: MemoryPlanner | None = None,
    enable_pypto_l0c_double_buffer: bool | None = None,
    profiling: bool = False,
    platform: str | None = None,
    distributed_config: Any = None,
    analyze_auto_scopes_for_deps: bool = False,
    emit_source_loc: bool | None = None,
    dump_ptoas_passes: bool = False,
    runtime: RuntimeKind | None = None,
    *,
    execution_mode: ExecutionMode | None = None,
    allow_reg_spill: bool = False,
    enable_software_pipeline: bool | None = None,
    enable_buffer_ir: bool | None = None,
) -> CompiledProgram:
    """Of these settings only the target, the runtime, the planner and buffer IR can change a verdict."""
    if execution_mode is not None:
        require_in_version("pypto.ir.compile", "execution_mode")
        if platform and retargeted(platform, None, execution_mode) != platform:
            raise BadTensor(f"the platform {platform!r} contradicts execution_mode={execution_mode}")
        platform = platform or retargeted(RunConfig.platform, backend_type, execution_mode)
    elif platform is None and backend_type is BackendType.Ascend950:  # The other is the default, and so no request.
        platform = session_config().platform.replace("a2a3", "a5")
    chosen = runtime or (PassContext.active[-1].runtime if PassContext.active else None)
    config = RunConfig(
        platform=platform or RunConfig.platform,
        runtime=chosen.value if chosen else None,
        distributed_config=distributed_config,
        memory_planner=memory_planner,
        enable_buffer_ir=enable_buffer_ir,
    )
    return _compile(program, config, output_dir)


def _compile(program: object, config: RunConfig, folder: str | PathLike[str] | None) -> CompiledProgram:
    if runs_on_host(program):
        return DistributedCompiledProgram(program, {}, config, folder)
    if isinstance(program, ProgramSource):
        entries = [each for each in uncalled(program) if each.kind is FunctionType.Orchestration]
        if len(entries) > 1:
            return SeveralOrchestrators(program, entries, config, folder)
    return CompiledProgram(program, {}, config, folder)


@entry_point
def run(program: object, *tensors: Any, config: RunConfig | None = None) -> CompiledProgram:
    """Compile, and launch if there are tensors. Like upstream's, it compares nothing."""
    require_in_version("pypto.runtime.run")
    resolved = settings(config)
    compiled = _compile(program, pinned(config), config.save_kernels_dir if config else None)
    if tensors and not resolved.codegen_only:
        compiled(*tensors, config=config)
    return compiled


class PassContext(ExitStack):
    """Of its settings only `memory_planner`, `runtime` and `enable_buffer_ir` can change a verdict."""

    active: list[PassContext] = []

    @entry_point
    def __init__(
        self,
        instruments: Sequence[object],
        verification_level: object = None,
        diagnostic_phase: object = None,
        disabled_diagnostics: object = None,
        memory_planner: MemoryPlanner | None = None,
        enable_pypto_l0c_double_buffer: bool = False,
        runtime: RuntimeKind | None = None,
        enable_buffer_ir: bool | None = None,
        enable_software_pipeline: bool = False,
    ) -> None:
        super().__init__()
        if instruments:
            raise refusal(
                "unsupported.pass-instruments",
                "instruments watch the passes of the real PyPTO toolchain, and none runs here",
            )
        self.memory_planner, self.runtime, self.enable_buffer_ir = memory_planner, runtime, enable_buffer_ir

    def __enter__(self) -> PassContext:
        self.active.append(self)
        self.callback(self.active.pop)
        given: dict[str, Any] = {
            "memory_planner": self.memory_planner,
            "runtime": self.runtime and self.runtime.value,
            "enable_buffer_ir": self.enable_buffer_ir,
        }
        if changes := {name: value for name, value in given.items() if value is not None}:
            outer = session_config()
            self.enter_context(using_config(replace(outer, platform=Inherited(outer.platform), **changes)))
        return self
