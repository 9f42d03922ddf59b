"""A program that is compiled outside a case, and called directly on torch tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from harness import engines
from harness.core import accepted
from harness.core.config import Inherited, RunConfig, resolve_config, session_config
from harness.core.dtypes import DataType
from harness.core.finding import CaseError, Finding
from harness.core.platforms import (
    ALL_PLATFORM_IDS,
    BackendType,
    ExecutionMode,
    arch_of,
    platform_to_backend,
    platform_to_mode,
    retargeted,
)
from harness.core.torch_private import without_function_modes
from harness.core.versions import version_of
from harness.ir.enums import ParamDirection
from harness.ir.nodes import Const, Expr, Function, Param, Return
from harness.ir.types import TensorType
from harness.ir.walk import kernels, walk
from harness.language.debugging import PYTHON_STATEMENT
from harness.language.entry import Front
from harness.language.missing import Missing, lacking
from harness.language.parameters import annotation_of
from harness.language.source import ProgramSource, Source
from harness.standin import build_folder
from harness.standin.boundary import BadCall, BadTensor, deliver, entry_point, on_findings, refusal, warn
from harness.standin.build_folder import Build, host_shape
from harness.standin.device_tensor import worker_for

if TYPE_CHECKING:
    import torch

    from harness.card.ranks.host import Session
    from harness.sim.run import Executable

# By the id of its build, each program of this process that has a folder. To run the folder, it need not be read.
_LIVE: WeakValueDictionary[str, CompiledProgram] = WeakValueDictionary()


def settings(*configs: RunConfig | None) -> RunConfig:
    """The present test's or script's settings, overlaid with `configs`. A card is simulated only on request."""
    for given in configs:
        if not isinstance(given, RunConfig | None):
            raise BadCall(f"`config` must be a RunConfig, not a {type(given).__name__}")
    config = resolve_config(*configs)
    if config.platform not in ALL_PLATFORM_IDS:
        message = f"a PyPTO program runs on {', '.join(ALL_PLATFORM_IDS)}, not on {config.platform}"
        raise refusal("unsupported.platform", message)
    try:
        engines.choose_engine(config.engine, config.platform)
    except engines.NoEngine:
        message = (
            f"this call asks for platform {config.platform}, which is a card and needs the real PyPTO toolchain. "
            f"To simulate it, use --engine embedded, or have it ask for {config.platform}sim. "
            "A script takes that as an argument of its own, which pytest reads from `script_args`"
        )
        raise refusal("device.no-engine", message) from None
    return config


def pinned(config: RunConfig | None) -> RunConfig:
    """What `config` says of a compile. The rest belongs to one call."""
    config = config or RunConfig()
    platform = RunConfig.platform if isinstance(config.platform, Inherited) else config.platform
    return RunConfig(
        platform=platform,
        distributed_config=config.distributed_config,
        memory_planner=config.memory_planner,
        runtime=config.runtime,
        pypto_version=config.pypto_version,
    )


def number(value: Any) -> Any:
    return value.value if isinstance(value, ctypes._SimpleCData) else value


@dataclass
class CheckedProgram:
    """What `kernel.lower` gives: the entry and the kernels that our front end made of it, by name."""

    name: str
    functions: dict[str, Function] = field(repr=False)
    _source: Any = field(repr=False)
    _given: Mapping[str, Expr[Any]] = field(repr=False)

    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        lacking("Program", name)


class ParamInfo(NamedTuple):
    """A parameter as upstream describes it."""

    name: str
    direction: ParamDirection
    shape: list[int] | None  # None for a scalar, and -1 for a dynamic extent.
    dtype: DataType


def _to_torch_dtype(dtype: DataType) -> torch.dtype:
    """Upstream's private name, by which runners check their specs against the parameters."""
    return dtype.torch_dtype


class CompiledProgram:
    """Call it with every parameter, or leave out the `pl.Out` tensors and have them returned."""

    __test__ = False

    def __init__(
        self,
        program: object,
        given: Mapping[str, Expr[Any]],
        config: RunConfig,
        folder: str | PathLike[str] | None = None,
    ) -> None:
        """`given` is what a jit function is specialised on. `config` has only what the compile itself was told."""
        if isinstance(program, CheckedProgram):
            given, program = program._given, program._source
        if not isinstance(program, Source | ProgramSource):
            foreign = f"only a @pl.program or a @pl.function can be compiled, not {program!r}"
            raise refusal("unsupported.name", str(program)) if isinstance(program, Missing) else BadCall(foreign)
        self.program: Source | ProgramSource | None = program
        self._front: Front | None = Front(program)
        self._given, self._config = given, config
        self._builds: dict[str, tuple[Executable, Iterable[Finding]]] = {}  # By architecture.
        resolved = settings(config)
        try:
            built = self._build(resolved).program
        except CaseError as error:
            if folder is not None:
                build_folder.reset(Path(folder), error.findings)
            raise
        declared = (annotation_of(self._front.entry, param.var.name) for param in built.entry.params)
        outputs = [index for index, each in enumerate(declared) if each and each.direction is ParamDirection.Out]
        fixed = {name: value.value for name, value in given.items() if isinstance(value, Const)}
        fixed = {} if version_of(built.version).does("run-time scalars") else fixed
        findings = list(self._builds[built.arch][1])
        self._describe(Build(built, findings, resolved.platform, config.runtime, fixed, outputs), resolved.platform)
        self._folder: Path | None = None
        if folder is not None:
            self._write(Path(folder).resolve())

    def _describe(self, saved: Build, platform: str) -> None:
        self._saved, self._params = saved, saved.program.entry.params
        self.name, self.platform, self.backend_type = saved.program.name, platform, platform_to_backend(platform)
        self.execution_mode = platform_to_mode(platform)
        self.param_names = [param.var.name for param in self._params]
        self.output_indices = list(saved.output_indices)
        returns = (each for each in walk(saved.program.entry.body) if isinstance(each, Return))
        self._returned = max((len(each.values) for each in returns), default=0)
        self.has_return = self._returned > 0
        self._last_found: list[Finding] = []  # By the latest launch.

    @classmethod
    @entry_point
    def from_dir(
        cls,
        output_dir: str | PathLike[str],
        *,
        platform: str | None = None,
        backend_type: BackendType | None = None,
        execution_mode: ExecutionMode | None = None,
    ) -> CompiledProgram:
        """The program as it was compiled, whatever has become of its source."""
        from harness.sim.run import Executable

        loaded, folder = cls.__new__(cls), Path(output_dir).resolve()
        saved = build_folder.read(folder)
        loaded.program, loaded._front, loaded._folder = None, None, folder
        platform = platform or retargeted(saved.platform, backend_type, execution_mode)
        loaded._config = RunConfig(platform=platform, runtime=saved.runtime)
        loaded._builds = {saved.program.arch: (Executable(saved.program), saved.findings)}
        loaded._describe(saved, platform)
        deliver(_before_the_run(saved.findings), session_config())
        return loaded

    @classmethod
    def _in_folder(cls, folder: Path) -> CompiledProgram:
        build_id = build_folder.read_id(folder)
        return _LIVE.get(build_id) or _read_once(folder.resolve(), build_id)

    @property
    def output_dir(self) -> Path:
        """Unless the compile named one, the folder is made when it is first asked for."""
        return self._folder or self._write(build_folder.new_folder(self.name))

    def _write(self, folder: Path) -> Path:
        build_folder.write(folder, self._saved)
        self._folder, _LIVE[self._saved.id] = folder, self
        self._write_findings()
        return folder

    def _write_findings(self) -> None:
        if self._folder:
            with suppress(OSError):  # The folder may be gone, which is no reason to lose a launch's result.
                build_folder.write_findings(self._folder, [*self._last_found, *accepted.sift(self._saved.findings)])

    def __fspath__(self) -> str:
        return str(self.output_dir)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"<CompiledProgram {self.name}, simulated {self.platform}>"

    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        lacking("CompiledProgram", name)

    @property
    def runtime_name(self) -> str | None:
        return resolve_config(self._config).runtime

    @property
    def runtime_config(self) -> dict[str, Any]:
        return {"runtime": self.runtime_name}

    @property
    def orchestration_names(self) -> list[str]:
        return []

    def load(self) -> None:
        """Upstream builds the binaries now. The simulator's code is ready as soon as it is compiled."""

    def _get_metadata(self) -> tuple[list[ParamInfo], list[int], list[None]]:
        """Upstream's private name, by which runners put their arguments in order."""
        infos = []
        for param in self._params:
            declared = param.var.type
            shape = [extent or -1 for extent in host_shape(declared)] if isinstance(declared, TensorType) else None
            infos.append(ParamInfo(param.var.name, param.direction, shape, declared.dtype))
        return infos, self.output_indices, [None] * self._returned

    def _build(self, config: RunConfig) -> Executable:
        """Warnings are shown once, but fail every call that is strict. A kernel's `print` fails it after each run."""
        from harness.engines.embedded import build
        from harness.ops.deadline import Deadline, uncollected
        from harness.sim.run import Executable

        arch = arch_of(config.platform)
        if arch in self._builds:
            if config.strict_findings:
                deliver(_before_the_run(self._builds[arch][1]), config)
        elif self._front is None:
            raise BadTensor(f"{self._folder} is compiled for {self._saved.platform}, not for {config.platform}")
        else:
            deadline = Deadline(config.case_timeout)
            with uncollected():
                built, findings = build(self._front, config, self._given, deadline)
                deliver(_before_the_run(findings), config)
                self._builds[arch] = Executable(built, deadline), findings
        return self._builds[arch][0]

    def _checked(self) -> CheckedProgram:
        built = self._saved.program
        functions = {each.name: each for each in (*kernels(built), built.entry)}
        return CheckedProgram(built.name, functions, self.program, self._given)

    @entry_point
    def __call__(self, *args: Any, config: RunConfig | None = None) -> Any:
        return self._call(args, config)

    def _call(self, args: Sequence[Any], config: RunConfig | None, session: Session | None = None) -> Any:
        inputs = len(self._params) - len(self.output_indices)
        returns = self.has_return and len(args) == inputs
        if not returns and len(args) != len(self._params):
            fewer = f", or {inputs} without its pl.Out tensors" * (self.has_return and inputs < len(self._params))
            wanted = f"{self.name}({', '.join(self.param_names)}) takes {len(self._params)} arguments{fewer}"
            raise BadCall(f"{wanted}, not {len(args)}")
        values = [number(each) for each in args]
        for index in self.output_indices if returns else ():
            values.insert(index, _allocated(self._params[index]))
        resolved = settings(self._config, config)
        if resolved.any_dfx_enabled() and not session_config().any_dfx_enabled():
            # The results are the same without a trace, so this warning does not fail under --strict-findings.
            problem = "no trace is recorded: only the real PyPTO toolchain writes such files"
            warn(Finding("unsupported.toolchain-files", "warning", problem))
        if worker := worker_for(resolved):
            worker._load(self)
        found: dict[Finding, None] = {}  # Once each, in order.
        with on_findings(lambda findings: found.update(dict.fromkeys(findings))):
            try:
                self._launch(values, resolved, self.output_indices if returns else [], session)
                deliver((each for each in self._saved.findings if each.code == PYTHON_STATEMENT), resolved)
            except CaseError as error:
                found |= dict.fromkeys(error.findings)
                raise
            finally:
                if list(found) != self._last_found:
                    self._last_found = list(found)
                    self._write_findings()
        outputs = tuple(values[index] for index in self.output_indices)
        return None if not returns else outputs[0] if len(outputs) == 1 else outputs

    def _launch(self, values: list[Any], config: RunConfig, allocated: list[int], session: Session | None) -> None:
        from harness.standin.launch import launch

        executable = self._build(config)
        with nullcontext() if executable.program.on_host else without_function_modes():  # A host runs the user's code.
            launch(executable, values, self._saved.fixed, config, allocated, session)


def _before_the_run(findings: Iterable[Finding]) -> list[Finding]:
    """A statement that was written to debug a kernel must get to run, so at first it is only a warning."""
    return [replace(each, severity="warning") if each.code == PYTHON_STATEMENT else each for each in findings]


@lru_cache(maxsize=8)
def _read_once(folder: Path, build_id: str) -> CompiledProgram:
    """The folder's program, kept so that a folder which is launched in a loop is not read and lowered each time."""
    return CompiledProgram.from_dir(folder)


def _allocated(param: Param) -> torch.Tensor:
    """Zeros, as upstream gives. They are made through bytes, as torch cannot fill its narrowest floats."""
    import torch

    shape: Any = host_shape(param.var.type)
    if None in shape:
        raise BadTensor(f"{param.var.name!r} has a dynamic shape, so it cannot be allocated: pass every tensor")
    dtype = param.var.type.dtype.torch_dtype
    return torch.zeros(shape, dtype=torch.uint8 if dtype.itemsize == 1 else dtype).view(dtype)
