"""The modules of `pypto`, and the names of each. Any other name can be imported, and is `unsupported` when used."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from harness.core.dtypes import DataType

# Those of any version that we know, or of February 2026. The stand-in answers for no others.
_SUBMODULES = {
    "pypto": "arith backend compile_profiling debug ir jit language passes pypto_core runtime tools torch",
    "pypto.backend": "pto_backend",
    "pypto.debug": "torch_codegen",
    "pypto.ir": "builder compile compiled_program directions distributed_compiled_program formatter instruments op "
    "op_conversion operators pass_manager printer type utils",
    "pypto.ir.op": "array_ops block_ops distributed prefetch_ops system_ops tensor_ops tile_ops",
    "pypto.ir.op.distributed": "system_ops tensor_ops tile_ops",
    "pypto.jit": "cache decorator specializer",
    "pypto.language": "arg_direction distributed dsl_api op optimizations parser scope typing",
    "pypto.language.distributed": "op typing",
    "pypto.language.distributed.op": "system_ops tensor_ops tile_ops unified_ops",
    "pypto.language.distributed.typing": "comm_ctx distributed_tensor",
    "pypto.language.op": "array_ops block_ops prefetch_ops system_ops tensor_ops tile_ops unified_ops",
    "pypto.language.parser": "ast_parser comment_extractor decorator diagnostics enum_utils expr_evaluator "
    "scope_manager source_lookup span_tracker text_parser type_resolver",
    "pypto.language.parser.diagnostics": "error_codes exceptions renderer",
    "pypto.language.typing": "array constexpr direction dynamic memref prefetch_handle ptr scalar tensor tile tuple",
    "pypto.pypto_core": "arith backend codegen ir passes testing",
    "pypto.pypto_core.ir": "comm_layout tensor_view_semantics",
    "pypto.pypto_core.passes": "l0_tile_chooser stmt_dependency_analysis",
    "pypto.runtime": "bench builtins debug device_runner device_tensor distributed_runner elf_parser execute_artifact "
    "golden_writer kernel_compiler log_config pto_isa runner runtime_base runtime_pin task_interface tensor_arg "
    "tensor_spec worker",
    "pypto.runtime.builtins": "collectives",
    "pypto.runtime.builtins.collectives": "all_to_all all_to_all_v allgather allreduce allreduce_ring barrier "
    "broadcast reduce_scatter",
    "pypto.runtime.debug": "pto_rebuild replay run_script_writer",
    "pypto.tools": "clean_sim_trace ir_trace memory_map",
    "pypto.tools.ir_trace": "cli diff discovery html model",
}
MODULES = {"pypto"} | {f"{parent}.{child}" for parent, children in _SUBMODULES.items() for child in children.split()}

# What `pypto` itself has beside those modules and its dtypes.
TOP_NAMES = {
    *("DataType", "Error", "InternalError", "LogLevel", "check", "internal_check", "internal_check_span"),
    *("get_log_level", "set_log_level", "log_debug", "log_info", "log_warn", "log_error", "log_fatal", "log_event"),
    *("codegen", "testing", "CacheStats", "cache_stats"),
}


def has_module(name: str) -> bool:
    """A private name counts too: `from pypto.x import _private` finds no such name, and asks for such a module."""
    parent, _, last = name.rpartition(".")
    return name in MODULES or (name.startswith("pypto.") and last.startswith("_") and has_module(parent))


_DTYPE = {"harness.core.dtypes": "DataType"}
_SPECS = {"harness.core.specs": "ScalarSpec TensorSpec"}
_CONFIG = "harness.core.config"
_IR = {
    "harness.ir.enums": "AtomicType ForKind FunctionType Level MemorySpace PadValue ParamDirection PipeType Role "
    "NotifyOp ReduceOp SplitMode TensorLayout TileLayout WaitCmp",
    ".settings": "CoreType",
    **_DTYPE,
    "harness.language.source": "Function=Source Program=ProgramSource",
}
_BACKEND = {
    ".settings": "Backend Backend910B Backend950 BackendType get_backend_instance get_backend_type "
    "is_backend_configured reset_for_testing set_backend_type"
}
_DIAGNOSTICS = "DiagnosticCheck DiagnosticCheckSet DiagnosticPhase VerificationLevel"
_PASSES = {_CONFIG: "MemoryPlanner", ".driver": "PassContext RuntimeKind", ".settings": _DIAGNOSTICS}
_TOP = {**_DTYPE, ".settings": "CacheConfig LogLevel configure_cache get_log_level set_log_level"}
_PIN = "RuntimePinStatus check_runtime_pin=RuntimePinStatus runtime_pin_status=RuntimePinStatus"
_DEVICE_TENSORS = {".device_tensor": "DeviceTensor StackedDeviceTensor"}
_DISTRIBUTED = {"harness.core.ranks": "DistributedConfig", ".distributed": "DistributedCompiledProgram"}
_RUNNER = {
    _CONFIG: "CompileOptions DfxOptions _DfxOpts=DfxOptions RunConfig",
    "harness.core.platforms": "ExecutionMode",
    "harness.core.case": "RunResult",
    ".driver": "run compile_program execute_compiled",
}

# For each module of upstream's, the modules of ours that give it names. `Theirs=Ours` renames one.
NAME_SOURCES: dict[str, dict[str, str]] = {
    "pypto": _TOP,
    "pypto.backend": _BACKEND,
    "pypto.ir": {
        **_IR,
        **_DISTRIBUTED,
        _CONFIG: "OptimizationStrategy",
        ".compiled": "CompiledProgram",
        ".driver": "compile",
        ".settings": f"CoreType {_DIAGNOSTICS} PassDumpLevel",
    },
    "pypto.ir.compiled_program": {".compiled": "CompiledProgram _to_torch_dtype"},
    "pypto.ir.distributed_compiled_program": _DISTRIBUTED,
    "pypto.ir.pass_manager": {_CONFIG: "OptimizationStrategy", ".settings": "PassDumpLevel"},
    "pypto.jit": {".jit": "JITFunction jit"},
    "pypto.jit.decorator": {".jit": "JITFunction jit"},
    "pypto.language": {".jit": "JITFunction jit"},
    "pypto.language.distributed": {},
    "pypto.passes": _PASSES,
    "pypto.pypto_core": _TOP,
    "pypto.pypto_core.backend": _BACKEND,
    "pypto.pypto_core.ir": _IR,
    "pypto.pypto_core.passes": _PASSES,
    "pypto.runtime": {
        **_RUNNER,
        **_SPECS,
        ".settings": f"benchmark configure_log ensure_pto_isa_root log_level pto_isa_include_dir {_PIN}",
        ".worker": "ChipWorker RegistrationHandle Worker",
        ".distributed": "execute_distributed_compiled",
        ".distributed_worker": "DistributedRunHandle DistributedWorker ReadOnlyHostTensor",
        **_DEVICE_TENSORS,
    },
    "pypto.runtime.bench": {".settings": "benchmark _STRACE_LOG_LEVEL _capture_fd_stderr _parse_stats_from_strace"},
    "pypto.runtime.debug": {".driver": "invalidate_binary_cache rebuild_kernel_cpp_from_pto"},
    "pypto.runtime.debug.pto_rebuild": {".driver": "rebuild_kernel_cpp_from_pto"},
    "pypto.runtime.debug.replay": {".driver": "invalidate_binary_cache replay"},
    "pypto.runtime.device_tensor": _DEVICE_TENSORS,
    "pypto.runtime.distributed_runner": {
        ".distributed": "execute_distributed execute_distributed_compiled",
        ".distributed_worker": "DistributedRunHandle DistributedWorker ReadOnlyHostTensor _tensor_from_continuous",
    },
    "pypto.runtime.log_config": {".settings": "configure_log current_level"},
    "pypto.runtime.pto_isa": {".settings": "ensure_pto_isa_root pto_isa_include_dir"},
    "pypto.runtime.runner": _RUNNER,
    "pypto.runtime.runtime_pin": {".settings": _PIN},
    "pypto.runtime.runtime_base": {".worker": "Worker"},
    "pypto.runtime.worker": {".worker": "ChipWorker RegistrationHandle"},
    "pypto.runtime.tensor_spec": _SPECS,
}


@cache
def names_of(module: str) -> dict[str, Any]:
    names = _generated_names(module)
    for home, listed in NAME_SOURCES.get(module, {}).items():
        ours = import_module(home, __package__)
        names.update({name.partition("=")[0]: getattr(ours, name.rpartition("=")[2]) for name in listed.split()})
    return names


def _generated_names(module: str) -> dict[str, Any]:
    if module.startswith("pypto.language"):
        from harness.language import namespace

        tables = {"pypto.language": namespace.names, "pypto.language.distributed": namespace.distributed_names}
        return dict(tables.get(module, dict)())
    return {f"DT_{dtype.name}": dtype for dtype in DataType} if module == "pypto" else {}


@cache
def _never_raised(name: str) -> type[Exception]:
    """An exception of the toolchain's, for `except` clauses. Faults here are raised as findings."""
    return type(name, (Exception,), {})


class Module(ModuleType):
    def __getattr__(self, wanted: str) -> Any:
        name = self.__name__
        if f"{name}.{wanted}" in NAME_SOURCES:
            return import_module(f"{name}.{wanted}")
        if wanted == "__all__":
            return list(names_of(name))
        is_listed = any(wanted in listed.replace("=", " ").split() for listed in NAME_SOURCES.get(name, {}).values())
        if (wanted.startswith("_") and not is_listed) or wanted == "pytestmark":  # Tools ask every module for these.
            raise AttributeError(wanted)
        names = names_of(name)
        vars(self).update(names)
        if wanted in names:
            return names[wanted]
        if name == "pypto" and not (wanted in TOP_NAMES or wanted.startswith("DT_") or has_module(f"pypto.{wanted}")):
            raise AttributeError(f"module 'pypto' has no attribute {wanted!r}")
        if wanted.endswith(("Error", "Exception")):
            return _never_raised(wanted)
        from harness.language.namespace import unknown

        return unknown(name.replace("pypto.language.distributed", "pld").replace("pypto.language", "pl"), wanted, names)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`from pypto.x import _private` finds no such name, and so imports a module of that name."""
        from harness.language.missing import Missing

        __tracebackhide__ = True
        return Missing(self.__name__)(*args, **kwargs)
