"""What the runner asks of an engine. The runner, the verdict and the reports know no engine by name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from harness.core.finding import Finding
from harness.core.source import Place
from harness.core.wide import WideKernel

if TYPE_CHECKING:
    import torch

    from harness.core.config import RunConfig
    from harness.core.specs import ScalarSpec, TensorSpec


# Why a program runs. Only the run that the test asked for prints, and is seen by probes, coverage and costs. A "rerun"
# is one of our own. A "mutant" is a rerun of an altered kernel, which says nothing of the real one's accepted findings.
Purpose = Literal["test", "rerun", "mutant"]


@dataclass(frozen=True)
class Undefined:
    """Elements of one output that hold no defined value.

    They are a fault only where they are compared, which the verdict alone knows: it calls `explain` with the part of
    `mask` that it compares, if there is any, and leaves those elements out of the mismatch.
    """

    mask: torch.Tensor
    explain: Callable[[torch.Tensor], list[Finding]]


class Parameter(NamedTuple):
    """How a PyPTO program takes one of the case's tensors."""

    declared: str  # "In", "Out" or "InOut", as its annotation says.
    settled: str  # The same, as the compiler made it. It says which way the tensor is copied.
    place: Place
    is_lost: bool = False  # It is written, but the real runtime does not copy it back.


class Explainer(Protocol):
    """Looks inside a launch. It may run the program again, so it is asked only after a failure."""

    golden: Callable[[], Any] | None  # Gives the `verdict.Reference` to compare with. Whoever has a golden sets it.

    def was_stored(self, name: str, index: tuple[int, ...]) -> bool: ...

    def with_suspect(self, warning: Finding) -> Finding:
        """Adds the likeliest line to a warning of a difference of logic. Any other finding is given back as it is."""


@dataclass
class Execution:
    """The outcome of one launch."""

    outputs: dict[str, torch.Tensor]  # On the CPU, by spec name: one for each spec with `is_output`.
    device: str  # What it ran on, in words fit for a report.
    findings: list[Finding] = field(default_factory=list)
    undefined: dict[str, Undefined] = field(default_factory=dict)
    # Gives the causes and the history of one element of an output. It may rerun the case: only after a failure.
    trace: Callable[[str, tuple[int, ...]], list[Finding]] | None = None
    explainer: Explainer | None = None  # None if the engine cannot see inside the program.
    changed: Collection[str] = ()  # The tensors other than outputs that the kernel left with other contents.
    parameters: Mapping[str, Parameter] = field(default_factory=dict)  # By spec name. A native callable has none.
    notes: list[str] = field(default_factory=list)  # What the user should know of the launch, and is no fault.
    wide: WideKernel | None = None  # None if the engine cannot see inside the program.
    # Gives the later runs of `wide` and `explainer` a copy of an input, as the original is about to be written.
    replace_input: Callable[[str, torch.Tensor], None] | None = None
    repeats: Callable[[], bool] | None = None  # Runs it again, and says whether the outputs get the same bits.
    # For a launch on a card: the same launch in the simulator, or None if that cannot run the program.
    simulate: Callable[[], Execution | None] | None = None


class Compiled(Protocol):
    """A program that is ready to run."""

    @property
    def findings(self) -> Sequence[Finding]:
        """Warnings of the compile."""

    def execute(self, tensors: Mapping[str, torch.Tensor], purpose: Purpose = "test") -> Execution:
        """Run on contiguous CPU `tensors`, by spec name, and leave them unchanged.

        Raises `CaseError` for a fault that leaves no outputs worth comparing.
        """


# Waits for a run that has been started. It takes work that is worth doing only if there is time to wait.
Pending = Callable[[Callable[[], None]], Execution]


@runtime_checkable
class Startable(Protocol):
    """A compiled program that may run while the golden does."""

    def start(self, tensors: Mapping[str, torch.Tensor], purpose: Purpose) -> AbstractContextManager[Pending] | None:
        """Starts `execute` in another thread, if that pays. Whatever still runs at the end of the block is stopped."""


class Engine(Protocol):
    def compile(
        self, program: object, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec], config: RunConfig
    ) -> Compiled:
        """`config` has its platform, runtime, ring sizes and timeout resolved. Raises `CaseError` with every fault."""
