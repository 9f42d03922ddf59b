"""A case, as a subclass of `PTOTestCase` or as a `Case` value, and the `RunResult` that running one gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from harness.core.config import MemoryPlanner, OptimizationStrategy, RunConfig
from harness.core.finding import Finding
from harness.core.kernel_source import KernelSource, ProgramKernel
from harness.core.names import choose
from harness.core.platforms import ALL_PLATFORM_IDS, KNOWN_PLATFORM_IDS, BackendType, platform_to_backend
from harness.core.source import signature_of
from harness.core.specs import ScalarSpec, TensorSpec

if TYPE_CHECKING:
    import torch


class PTOTestCase(ABC):
    """A program, its arguments and its golden. Run one with the `test_runner` fixture, or list `CASES`."""

    __test__ = False  # pytest would otherwise warn of every subclass named Test*.

    CASES: ClassVar[Sequence[Mapping[str, Any]]]

    # Defaults on the class, so that a subclass need not call our constructor.
    _case_name: str | None = None
    _override_platform: str | None = None
    _override_backend: BackendType | None = None
    _override_strategy: OptimizationStrategy | None = None
    _override_memory_planner: MemoryPlanner | None = None
    _override_double_buffer: bool | None = None

    def __init__(
        self,
        config: RunConfig | None = None,
        *,
        platform: str | None = None,
        backend_type: BackendType | None = None,
        strategy: OptimizationStrategy | None = None,
        memory_planner: MemoryPlanner | None = None,
        enable_pypto_l0c_double_buffer: bool | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        if config is not None:
            self.config = config
        if params is not None:
            self.params = dict(params)
        self._override_platform = platform
        self._override_backend = backend_type
        self._override_strategy = strategy
        self._override_memory_planner = memory_planner
        self._override_double_buffer = enable_pypto_l0c_double_buffer

    @abstractmethod
    def define_tensors(self) -> Sequence[TensorSpec]:
        """The program's tensor arguments, in order."""

    @abstractmethod
    def get_program(self) -> Any:
        """A `@pl.program`, a `@pl.jit` function, or a native callable that takes the tensors in spec order."""

    @abstractmethod
    def compute_expected(self, tensors: dict[str, torch.Tensor], params: dict[str, Any] | None = None) -> None:
        """The golden. `tensors` are private copies: write each output in place, or rebind it."""

    def define_scalars(self) -> Sequence[ScalarSpec]:
        return []

    def get_name(self) -> str:
        return f"{type(self).__name__}[{self._case_name}]" if self._case_name else type(self).__name__

    def get_platform(self) -> str | None:
        """A platform that this case insists on. None leaves the choice to `--platform`."""
        return self._override_platform

    def get_backend_type(self) -> BackendType:
        if self._override_platform in ALL_PLATFORM_IDS:
            return platform_to_backend(str(self._override_platform))
        return self._override_backend or BackendType.Ascend910B

    def get_strategy(self) -> OptimizationStrategy:
        return self._override_strategy or OptimizationStrategy.Default

    def get_memory_planner(self) -> MemoryPlanner | None:
        return self._override_memory_planner

    def get_enable_buffer_ir(self) -> bool | None:
        return None

    def get_enable_pypto_l0c_double_buffer(self) -> bool | None:
        return self._override_double_buffer

    @cached_property
    def config(self) -> RunConfig:
        return RunConfig()

    @cached_property
    def params(self) -> dict[str, Any]:
        """The `params` of this case's entry in `CASES`, or of the constructor."""
        return {}

    @cached_property
    def tensor_specs(self) -> Sequence[TensorSpec]:
        return self.define_tensors()

    @cached_property
    def scalar_specs(self) -> Sequence[ScalarSpec]:
        return self.define_scalars()


@dataclass(frozen=True)
class JointComparison:
    """For `TensorSpec.compare`: a function of all the actual and all the expected outputs, which asserts."""

    function: Callable[[dict[str, torch.Tensor], dict[str, torch.Tensor]], object]


class Case(PTOTestCase):
    """A case as a value, which `harness.st.case` makes. It runs as any other `PTOTestCase` does."""

    def __init__(
        self,
        kernel: KernelSource,
        name: str,
        tensors: Sequence[TensorSpec] | None = None,
        golden: Callable[[dict[str, torch.Tensor]], Any] | None = None,
        scalars: Sequence[ScalarSpec] = (),
        platform: str | None = None,
        strategy: OptimizationStrategy = OptimizationStrategy.Default,
        memory_planner: MemoryPlanner | None = None,
        enable_pypto_l0c_double_buffer: bool | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        compare: Callable[[dict[str, torch.Tensor], dict[str, torch.Tensor]], object] | None = None,
        enable_buffer_ir: bool | None = None,
    ) -> None:
        if not isinstance(kernel, KernelSource):
            wanted = "a JitKernel, a ProgramKernel or an IRKernel"
            raise TypeError(f"case {name!r}: its kernel must be {wanted}, not a {type(kernel).__name__}")
        if compare is not None and not callable(compare):
            raise TypeError(f"case {name!r}: compare must be callable as compare(actual, expected), not {compare!r}")
        tensors = kernel.tensor_specs() if tensors is None else tensors
        if tensors is None:
            cure = "Give a jit function a sample for every tensor parameter, or pass tensors=[TensorSpec(...), ...]"
            raise ValueError(f"case {name!r} has no tensors. {cure}")
        if not any(spec.is_output for spec in tensors):
            cure = "Annotate a parameter with pl.Out or pl.InOut, or give a spec is_output=True"
            raise ValueError(f"case {name!r} has no output tensor. {cure}")
        tolerances: dict[str, Any] = {"rtol": rtol, "atol": atol}
        super().__init__(
            RunConfig(**{key: value for key, value in tolerances.items() if value is not None and compare is None}),
            strategy=strategy,
            memory_planner=memory_planner,
            enable_pypto_l0c_double_buffer=enable_pypto_l0c_double_buffer,
        )
        self.kernel, self.name, self.golden, self.compare = kernel, name, golden, compare
        self.tensors, self.scalars = list(tensors), kernel.scalar_specs(list(scalars))
        self.platform = platform and choose("platform", platform, KNOWN_PLATFORM_IDS)
        self.rtol, self.atol, self.enable_buffer_ir = rtol, atol, enable_buffer_ir
        self.strategy, self.memory_planner = strategy, memory_planner

    def __repr__(self) -> str:
        return f"Case({self.name!r}, {self.kernel!r})"

    def get_name(self) -> str:
        return self.name

    def get_platform(self) -> str | None:
        return self.platform

    def get_enable_buffer_ir(self) -> bool | None:
        return self.enable_buffer_ir

    def for_platform(self, platform: str) -> Case:
        """A copy that runs on `platform`, or this case if it names a platform already."""
        if self.platform:
            return self
        bound = copy(self)
        bound.platform = choose("platform", platform, KNOWN_PLATFORM_IDS)
        return bound

    def get_program(self) -> Any:
        return self.kernel.build_program()

    def define_tensors(self) -> Sequence[TensorSpec]:
        specs = [copy(spec) for spec in self.tensors]
        for spec in specs:
            if self.compare and spec.is_output:
                spec.compare = JointComparison(self.compare)
        return specs

    def define_scalars(self) -> Sequence[ScalarSpec]:
        return self.scalars

    def compute_expected(self, tensors: dict[str, torch.Tensor], params: dict[str, Any] | None = None) -> None:
        """Store what the golden returns: a tensor for the one output, a dict of all outputs, or None."""
        import torch

        if self.golden is None:
            raise ValueError(f"case {self.name!r} has no golden: pass golden=, or run it with --codegen-only")
        outputs, result = [spec.name for spec in self.tensors if spec.is_output], self.golden(tensors)
        if result is None:
            return
        if isinstance(result, torch.Tensor):
            if len(outputs) > 1:
                raise ValueError(f"the golden returned one tensor for the outputs {outputs}: return a dict of them")
            result = {outputs[0]: result}
        if not isinstance(result, Mapping):
            raise TypeError(f"the golden returned a {type(result).__name__}, not a tensor, a dict of them or None")
        if unknown := sorted(result.keys() - outputs):
            raise ValueError(f"the golden returned unknown outputs {unknown}; the kernel's are {outputs}")
        if missing := sorted(outputs - result.keys()):
            raise ValueError(f"the golden did not produce the outputs {missing}")
        # Rebound rather than written in place, as one result may be a view of another output.
        for name, value in result.items():
            tensors[name] = torch.empty_like(tensors[name]).copy_(value)


class _WrappedCase(Case):
    """Keeps all that a `PTOTestCase` says, its whole `config` included."""

    def __init__(self, inner: PTOTestCase) -> None:
        name = inner.get_name()
        super().__init__(
            ProgramKernel(inner.get_program, name=name),
            name,
            inner.tensor_specs,
            golden_of(inner),
            inner.scalar_specs,
            inner.get_platform(),
            inner.get_strategy(),
            inner.get_memory_planner(),
            inner.get_enable_pypto_l0c_double_buffer(),
            enable_buffer_ir=inner.get_enable_buffer_ir(),
        )
        self.config, self._override_backend = inner.config, inner.get_backend_type()

    def compute_expected(self, tensors: dict[str, torch.Tensor], params: dict[str, Any] | None = None) -> Any:
        assert self.golden
        return self.golden(tensors)


def from_legacy(test_case: PTOTestCase) -> Case:
    """A `PTOTestCase` as a `Case`, for `st.cases`."""
    return _WrappedCase(test_case)


def golden_of(case: PTOTestCase) -> Callable[[dict[str, Any]], object]:
    """The case's golden as a function of its tensors alone. Findings point to the user's function, which it wraps."""
    try:
        signature_of(case.compute_expected).bind({}, {})
    except TypeError:
        return case.compute_expected

    def golden(tensors: dict[str, Any]) -> object:
        return case.compute_expected(tensors, case.params)

    vars(golden)["__wrapped__"] = case.golden if isinstance(case, Case) else case.compute_expected
    return golden


@dataclass
class RunResult:
    """True if the case passed, so that `assert result` can fail."""

    __test__ = False

    passed: bool
    test_name: str | None = None
    error: str | None = None  # Every finding with its kind and source line. None on a pass.
    execution_time: float | None = None  # Seconds, all phases together.
    profile: dict[str, Any] | None = None  # Upstream's compile profile. Never filled.
    findings: list[Finding] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)  # Seconds for each phase that was begun, in order.
    left_out: dict[str, int] = field(default_factory=dict)  # By output: elements not compared, as the golden is NaN.
    sharpness: dict[str, float] = field(default_factory=dict)  # By output: the smallest gain that would have failed.
    notes: list[str] = field(default_factory=list)  # How an output was judged, if not in the usual way.
    work_dir: Path | None = None  # The real toolchain's build folder.
    # Only a failed case keeps its tensors, by spec name. Those that it did not get as far as are None.
    inputs: dict[str, torch.Tensor] | None = field(default=None, repr=False, compare=False)  # Before the launch.
    expected: dict[str, torch.Tensor] | None = field(default=None, repr=False, compare=False)
    actual: dict[str, torch.Tensor] | None = field(default=None, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        head = " ".join(filter(None, ["PASS" if self.passed else "FAIL", self.test_name]))
        return f"{head}\n{self.error}" if self.error else head
