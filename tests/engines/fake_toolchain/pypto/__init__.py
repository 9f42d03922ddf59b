"""A fake of what the pypto engine calls in PyPTO e2d0f78ae. test_pypto_engine.py holds its signatures to the real ones.

It compiles nothing, and its device computes `y = factor * x`. FAKE_COMPILER and FAKE_DEVICE make either one fail.
Each call is appended to the file FAKE_LOG. With FAKE_NEWER it has the names that PyPTO's later documents give.
"""

import contextlib
import dataclasses
import enum
import inspect
import json
import os
import sys
import time
import types
from pathlib import Path

NEWER = "FAKE_NEWER" in os.environ
BackendType = enum.Enum("BackendType", "Ascend910 Ascend950" if NEWER else "Ascend910B Ascend950")
ExecutionMode = enum.Enum("ExecutionMode", "SIM ONBOARD")
FunctionType = enum.Enum("FunctionType", "Opaque Orchestration InCore")
Level = enum.Enum("Level", "HOST")
Role = enum.Enum("Role", "Orchestrator")
MemoryPlanner = enum.Enum("MemoryPlanner", "PYPTO DSA_RP PTOAS")
OptimizationStrategy = enum.Enum("OptimizationStrategy", "Default")
ParamDirection = enum.Enum("ParamDirection", "In Out InOut")
RuntimeKind = enum.Enum("RuntimeKind", "TENSORMAP_AND_RINGBUFFER HOST_BUILD_GRAPH")
_architecture = []


def _log(call, **facts):
    with open(os.environ["FAKE_LOG"], "a") as log:
        print(json.dumps({"call": call, "pid": os.getpid(), **facts}), file=log)


class Function:
    def __init__(self, function, kind, types_by_name):
        self.name, self.func_type, self.attrs = function.__name__, kind, {}
        self.level = self.role = None
        code = function.__code__
        self.span = types.SimpleNamespace(filename=code.co_filename, begin_line=code.co_firstlineno)
        self.params = [types.SimpleNamespace(name_hint=name, type=kind) for name, kind in types_by_name.items()]
        self.param_directions = [getattr(kind, "direction", ParamDirection.In) for kind in types_by_name.values()]
        self.text = repr([inspect.getsource(function), types_by_name, inspect.getclosurevars(function).nonlocals])


class Program:
    def __init__(self, functions, name, span):
        self.functions, self.name, self.span = {function.name: function for function in functions}, name, span
        self.get_function = self.functions.get


class GlobalVar:
    pass


class Call:
    pass


class IRVisitor:
    def visit_program(self, program):
        pass


class JITFunction:
    def __init__(self, function):
        self._func, self._func_type, self._level, self._auto_scope = function, "orchestration", None, True

    def specialize(self, **given):
        """Only later versions have this. The tests on the real toolchain cover August's way."""
        from pypto.language import Tensor, constexpr

        declared = inspect.signature(self._func).parameters
        constants = {name: given.pop(name) for name, each in declared.items() if each.annotation is constexpr}
        kinds = {
            name: Tensor[value.shape, str(value.dtype).replace(".float", ".fp").removeprefix("torch.")]
            if hasattr(value, "shape")
            else declared[name].annotation
            for name, value in given.items()
        }
        _log("specialize", dtypes=[kind.dtype for kind in kinds.values()], constants=constants)
        entry = Function(self._func, FunctionType.Orchestration, kinds)
        return Program([entry], f"_jit_{entry.name}", entry.span)


def _is_number(value):
    return not hasattr(value, "shape")


class PassContext:
    active = None

    def __init__(self, instruments, **settings):
        self.settings = settings

    def __enter__(self):
        PassContext.active = self

    def __exit__(self, *_):
        PassContext.active = None

    @staticmethod
    def current():
        return PassContext.active

    if NEWER:

        def get_enable_buffer_ir(self):
            return self.settings["enable_buffer_ir"]


def _platform(platform, backend_type, execution_mode):
    if not NEWER:
        return platform
    assert platform is None, "`platform=` is deprecated"
    return {"Ascend910": "a2a3", "Ascend950": "a5"}[backend_type.name] + "sim" * (execution_mode is ExecutionMode.SIM)


@dataclasses.dataclass
class RunConfig:
    platform: str | None = None if NEWER else "a2a3sim"
    device_id: int = 0
    rtol: float = 1e-5
    atol: float = 1e-5
    backend_type: object = None
    enable_chip_swimlane: int = 0
    enable_dump_args: int = 0
    enable_pmu: int = 0
    enable_dep_gen: bool = False
    enable_scope_stats: bool = False
    aicpu_thread_num: int | None = None
    ring_task_window: object = None
    ring_heap: object = None
    ring_dep_pool: object = None
    execution_mode: object = None

    def __post_init__(self):
        self.platform = _platform(self.platform, self.backend_type, self.execution_mode)


class CompiledProgram:
    @classmethod
    def from_dir(cls, output_dir, *, platform=None, backend_type=None):
        assert (output_dir / "kernel_config.py").exists()
        compiled = cls()
        compiled.output_dir = output_dir
        return compiled

    def __call__(self, *args, config=None):
        _execute(self.output_dir, args, config)


@dataclasses.dataclass
class DistributedConfig:
    device_ids: list
    num_sub_workers: int = 0
    runtime: str = "tensormap_and_ringbuffer"
    aicpu_thread_num: int = 0


class DistributedCompiledProgram:
    @classmethod
    def from_dir(cls, output_dir, *, platform=None, backend_type=None, distributed_config=None):
        assert (output_dir / "distributed_meta.json").exists()
        compiled = cls()
        compiled.cards = distributed_config.device_ids
        return compiled

    def __call__(self, *args, config=None):
        x, y, factor = args
        assert x.is_shared() and y.is_shared()
        _log("execute", cards=self.cards, factor=str(factor.dtype))
        y.copy_(x * factor)


def runtime_kind_from_name(name):
    return RuntimeKind[name.upper()]


def serialize(node):
    return repr([function.text for function in getattr(node, "functions", {0: node}).values()]).encode()


def reset_for_testing():
    _architecture.clear()


def compile(
    program,
    output_dir=None,
    strategy=None,
    dump_passes=True,
    backend_type=None,
    skip_ptoas=False,
    verification_level=None,
    diagnostic_phase=None,
    disabled_diagnostics=None,
    memory_planner=None,
    enable_pypto_l0c_double_buffer=None,
    profiling=False,
    platform=None,
    distributed_config=None,
    analyze_auto_scopes_for_deps=False,
    emit_source_loc=None,
    dump_ptoas_passes=False,
    runtime=None,
    execution_mode=None,
):
    platform = _platform(platform, backend_type, execution_mode)
    _architecture.append(platform.removesuffix("sim"))
    assert len(set(_architecture)) == 1, "the backend is already set"
    assert isinstance(strategy, OptimizationStrategy) and isinstance(memory_planner, MemoryPlanner | None)
    if context := PassContext.current():
        assert runtime is None and memory_planner is None, "a PassContext is already active"
        runtime, memory_planner = context.settings["runtime"], context.settings.get("memory_planner")
        _log("context", buffer_ir=context.get_enable_buffer_ir())
    planner = memory_planner and memory_planner.name
    _log("compile", platform=platform, runtime=runtime.name, skip_ptoas=skip_ptoas, planner=planner, folder=output_dir)
    entries = [name for name, each in program.functions.items() if each.func_type is FunctionType.Orchestration]
    for folder in [Path(output_dir, "next_levels", name) for name in entries] if entries[1:] else [Path(output_dir)]:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "kernel_config.py").write_text('ORCHESTRATION = {\n\t"signature": [_D.IN, _D.OUT],\n}\n')
    if any(each.level is Level.HOST for each in program.functions.values()):
        Path(output_dir, "distributed_meta.json").touch()
        Path(output_dir, "next_levels", "on_card").mkdir(parents=True)
        Path(output_dir, "next_levels", "on_card", "kernel_config.py").touch()
    if message := os.environ.get("FAKE_COMPILER"):
        raise ValueError(message)


def _patch_orchestration_headers(work_dir):
    assert work_dir.is_dir()


def _clean_git_revision(repo_root):
    return True, None  # What the real one says of a checkout with a stray file.


def binary_context_path(work_dir):
    return Path(work_dir, "binary_context.json")


def binary_context_lock(work_dir):
    return contextlib.nullcontext()


def compile_and_assemble(work_dir, platform):
    """As the real one, it compiles unless it has done so for this very revision of the checkout FAKE_CHECKOUT."""
    if os.environ.get("FAKE_DEVICE") == "no runtime":
        raise ModuleNotFoundError("No module named 'simpler'")
    assert (work_dir / "kernel_config.py").exists()
    revision, stamp = "of a wheel", binary_context_path(work_dir)
    if checkout := os.environ.get("FAKE_CHECKOUT"):
        _, revision = sys.modules[f"{__name__}.runtime.device_runner"]._clean_git_revision(Path(checkout))
    if not (stamp.exists() and stamp.read_text() == revision):
        _log("assemble", folder=str(work_dir), platform=platform)
    stamp.unlink(missing_ok=True)
    if revision:
        stamp.write_text(revision)


_compile_and_assemble = compile_and_assemble


def _execute(work_dir, args, config):
    platform = config.platform
    compile_and_assemble(work_dir, platform)
    x, *_, y = [each for each in args if not _is_number(each)]
    scalars = [*filter(_is_number, args)]
    rings = {name: value for name, value in os.environ.items() if name.startswith("PTO2_RING_")}
    if NEWER:
        rings = {name: value for name, value in vars(config).items() if name.startswith("ring_") and value}
    facts = {"device_id": config.device_id, "threads": config.aicpu_thread_num, "pmu": config.enable_pmu}
    _log("execute", folder=str(work_dir), platform=platform, scalars=repr(scalars), rings=rings, **facts)
    match os.environ.get("FAKE_DEVICE", "").partition(":"):
        case "status", _, status:
            _fail(int(status))
        case "runtime", _, code:  # The runtime logs its own code. A card then masks it.
            orch, sched = (code, 0) if int(code) < 100 else (0, code)
            print(f"[ERROR] PTO2 runtime failed: orch_error_code={orch} sched_error_code={sched}", file=sys.stderr)
            print(*["[INFO] tearing down"] * 20, sep="\n", file=sys.stderr)
            _fail(-int(code) if platform.endswith("sim") else 507018)
        case "abort", _, message:
            print(message, file=sys.stderr)
            os.abort()
        case "hang", _, last_words:
            print(last_words, file=sys.stderr, flush=True)
            time.sleep(600)
    y.copy_(x * (scalars[0] if scalars else 2))
    x.zero_()  # The case's own tensors must not see this.


def _fail(status):
    raise RuntimeError(f"finalize_native_run failed with code {status} (run_id=1 slot=0 generation=1)")


def benchmark(
    compiled,
    args,
    *,
    rounds=100,
    warmup=3,
    platform=None,
    device_id=None,
    config=None,
    persistent=False,
    reset_persistent_windows=None,
):
    _log("benchmark", device_id=config.device_id, warmup=warmup)
    on_card = not config.platform.endswith("sim")
    return types.SimpleNamespace(device_wall_us=[40.0 * on_card] * rounds, host_wall_us=[900.0] * rounds)


MODULES = {
    "backend": ["BackendType", "reset_for_testing"],
    "ir": [
        "Call",
        "Function",
        "FunctionType",
        "GlobalVar",
        "IRVisitor",
        "Level",
        "Program",
        "Role",
        "compile",
        "serialize",
    ],
    "ir.compiled_program": ["CompiledProgram"],
    "ir.distributed_compiled_program": ["DistributedCompiledProgram", "DistributedConfig"],
    "ir.pass_manager": ["OptimizationStrategy"],
    "jit.decorator": ["JITFunction"],
    "pypto_core": [],
    "pypto_core.passes": ["MemoryPlanner", "PassContext", "RuntimeKind", "runtime_kind_from_name"],
    "runtime": ["RunConfig", "benchmark", *["ExecutionMode"] * NEWER],
    "runtime.runner": [] if NEWER else ["_patch_orchestration_headers"],
    "runtime._binary_cache": ["binary_context_lock", "binary_context_path"],
    "runtime.device_runner": ["_clean_git_revision", "_" * NEWER + "compile_and_assemble"],
}
RunConfig.__module__ = f"{__name__}.runtime.runner"
for _path, _names in MODULES.items():
    _module = sys.modules[f"{__name__}.{_path}"] = types.ModuleType(f"{__name__}.{_path}")
    vars(_module).update({name: globals()[name] for name in _names}, __file__=__file__)
