"""Runs the real compiler, and keeps its output in a cache that xdist's workers and separate runs share."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import shutil
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from harness.core.config import RunConfig
from harness.core.files import locked
from harness.core.finding import CaseError, Finding
from harness.core.platforms import DEFAULT_RUNTIME
from harness.core.ranks import checked
from harness.engines.toolchain.installation import backend_type, find_ptoas, optional, target, toolchain_folder, used
from harness.engines.toolchain.jobs import toolchain_config

LAYOUT = "v1"  # The version of the cache's format, and the name of its folder.
KEPT_DAYS = 14
_COMPLETE = ".complete"  # Written last. Its time is that of the build's latest use.
_SUB_BUILDS = "next_levels"
_VARIABLES = ("PYPTO_", "PTOAS_", "PTO_ISA_")


def with_toolchain_enums(config: RunConfig) -> dict[str, Any]:
    """The fields of `config` that hold an enum of ours, with the toolchain's member of the same name."""
    strategies = import_module("pypto.ir.pass_manager").OptimizationStrategy
    planners = import_module("pypto.pypto_core.passes").MemoryPlanner
    planner = None if config.memory_planner is None else planners[config.memory_planner.name]
    backend = backend_type(config.platform)
    return {"strategy": strategies[config.strategy.name], "memory_planner": planner, "backend_type": backend}


def build(program: Any, config: RunConfig) -> Path:
    """The folder that holds the generated code of `program`."""
    try:
        return _build(program, config, _options(config))
    except PermissionError as error:
        cure = "Set XDG_CACHE_HOME, or --kernels-dir for saved kernels, to a folder of your own"
        raise CaseError(
            [Finding("device.build-folder", "error", f"no build can be kept: {error}", cure=cure)]
        ) from None


def _build(program: Any, config: RunConfig, options: dict[str, Any]) -> Path:
    if config.save_kernels or config.any_dfx_enabled() or any(options[name] for name in _DUMPS):
        parent = Path(config.save_kernels_dir or "build_output").resolve()
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{program.name}-", dir=parent))
        print(f"PyPTO's output for {program.name} is in {folder}")
        _compile(program, folder, options)
        return folder
    root = _cache(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"))
    folder = root / _key(program, options)
    # Built in place, not renamed into it: the generated files may name their own folder.
    with lock(folder):
        if not (folder / _COMPLETE).exists():
            shutil.rmtree(folder, ignore_errors=True)
            _compile(program, folder, options)
        (folder / _COMPLETE).touch()
    return folder


def folder_of_entry(folder: Path, entry: str) -> Path:
    """A program with several orchestrators gets a whole build for each, in a folder of its own."""
    own = folder / _SUB_BUILDS / entry
    return own if own.is_dir() else folder


_DUMPS = ("dump_passes", "dump_ptoas_passes", "profiling")


def _options(config: RunConfig) -> dict[str, Any]:
    """The keywords of `ir.compile`."""
    has_ptoas = find_ptoas() is not None
    if not (has_ptoas or config.codegen_only):
        message = (
            "the assembler ptoas is neither under $PTOAS_ROOT nor on PATH. "
            "Without it, use --codegen-only or --engine embedded"
        )
        raise CaseError([Finding("unsupported.no-assembler", "error", message)])
    distributed = None
    if config.distributed_config is not None:  # Which cards it gets is settled at the launch, and changes no code.
        asked = checked(config.distributed_config)
        distributed = toolchain_config(asked, range(len(asked.device_ids)))
    passes = import_module("pypto.pypto_core.passes")
    runtime, context = used("runtime kind")(config.runtime or DEFAULT_RUNTIME), passes.PassContext.current()
    return with_toolchain_enums(config) | {
        **target(config.platform),
        # Inside the user's PassContext the compiler refuses this keyword, which is right only if the two disagree.
        "runtime": None if context is not None and context.get_runtime() == runtime else runtime,
        "distributed_config": distributed,
        "skip_ptoas": not has_ptoas,
        "dump_passes": config.dump_passes,
        "dump_ptoas_passes": config.dump_ptoas_passes,
        "profiling": config.compile_profiling,
        "diagnostic_phase": config.diagnostic_phase,
        "disabled_diagnostics": config.disabled_diagnostics,
        "analyze_auto_scopes_for_deps": config.analyze_auto_scopes_for_deps,
        "enable_pypto_l0c_double_buffer": config.enable_pypto_l0c_double_buffer,
        "enable_software_pipeline": config.enable_software_pipeline or None,
        "enable_buffer_ir": config.enable_buffer_ir,
    }


_OF_CONTEXT = (
    *("enable_buffer_ir", "enable_software_pipeline", "enable_pypto_l0c_double_buffer"),
    *("memory_planner", "runtime", "diagnostic_phase", "disabled_diagnostics"),
)


def _pass_context(options: dict[str, Any]) -> AbstractContextManager[Any]:
    """Only a `PassContext` takes `enable_buffer_ir`. Inside one `compile` refuses its settings, so they move there."""
    kind, wanted = import_module("pypto.pypto_core.passes").PassContext, options["enable_buffer_ir"]
    if wanted is None or not hasattr(kind, "get_enable_buffer_ir"):
        return nullcontext()
    if (own := kind.current()) is not None:
        if own.get_enable_buffer_ir() != wanted:
            problem = f"the case asks for enable_buffer_ir={wanted}, and the PassContext around it does not"
            raise CaseError([Finding("unsupported.pass-context", "error", problem, cure="Set it in one place")])
        del options["enable_buffer_ir"]
        return nullcontext()
    settings = {name: options.pop(name) for name in _OF_CONTEXT}
    context: AbstractContextManager[Any] = kind([], **{key: each for key, each in settings.items() if each is not None})
    return context


def _compile(program: Any, folder: Path, options: dict[str, Any]) -> None:
    used("reset backend")()  # Or the process is bound to its first architecture.
    known, options = inspect.signature(used("compile")).parameters, dict(options)
    context = _pass_context(options)
    if dropped := [name for name, value in options.items() if name not in known and value]:
        problem = f"this version of PyPTO cannot be told {', '.join(dropped)}"
        raise CaseError([Finding("unsupported.toolchain-version", "error", problem)])
    with context:
        used("compile")(program, output_dir=str(folder), **{name: options[name] for name in options.keys() & known})
    # In August 2026 every launch would otherwise make this edit, while another worker may be compiling the file.
    if add_headers := optional("runtime.runner", "_patch_orchestration_headers"):
        for each in (folder, *folder.glob(f"{_SUB_BUILDS}/*")):
            add_headers(each)


def _key(program: Any, options: dict[str, Any]) -> str:
    """A digest of all that decides a build. If some of that is out of sight, a name that nothing else gets."""
    external = any("external_source" in function.attrs for function in program.functions.values())
    if external or import_module("pypto.pypto_core.passes").PassContext.current() is not None:
        return os.urandom(16).hex()
    ptoas = find_ptoas()
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    setting = _toolchain_version(), ptoas and _file_version(Path(ptoas)), variables, sorted(options.items())
    return hashlib.sha256(repr(setting).encode() + used("serialize")(program)).hexdigest()[:32]


@functools.cache
def _toolchain_version() -> str:
    """PyPTO's version number stays the same from commit to commit, so its files stand for it."""
    files = sorted(path for path in toolchain_folder().rglob("*") if path.is_file() and path.suffix != ".pyc")
    core = Path(str(import_module("pypto.pypto_core").__file__))  # An editable install keeps it elsewhere.
    return hashlib.sha256(repr([_file_version(path) for path in (core, *files)]).encode()).hexdigest()


def _file_version(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def lock(folder: Path) -> AbstractContextManager[None]:
    """Builds share 256 locks, so that lock files, which can never be safely removed, do not pile up."""
    return locked(folder.with_name(f"{folder.name[:2]}.lock"))


@functools.cache
def _cache(home: Path) -> Path:
    """The cache's folder, rid of the builds that nothing has used lately."""
    root = home.resolve() / "pto-harness" / "builds" / LAYOUT
    root.mkdir(parents=True, exist_ok=True)
    for folder in root.iterdir():
        if _is_stale(folder):
            with lock(folder):
                if _is_stale(folder):
                    shutil.rmtree(folder)
    return root


def _is_stale(folder: Path) -> bool:
    for dated in (folder / _COMPLETE, folder):
        try:
            return folder.is_dir() and time.time() - dated.stat().st_mtime > KEPT_DAYS * 86400
        except FileNotFoundError:
            continue
    return False
