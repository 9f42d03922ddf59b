"""What a simulator offers the verdict beside its outputs: the same launch again, with its floats widened to FP64."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from harness.core.dtypes import DataType

if TYPE_CHECKING:
    import torch

Line = tuple[str, int]  # A file, and a line in it.


@dataclass
class Decision:
    """A line that turns floats into a decision, such as a cast to an integer, a comparison or a sort."""

    line: Line
    flips: int = 0  # Elements that the real run decided otherwise than the wide one.
    error: float = 0.0  # The relative error of its operands in the real run, as a root mean square.
    worst: float = 0.0  # The largest such error among the elements that flipped.
    leap: float = 0.0  # For a cast to an integer: the largest absolute error among them.
    rounded_twice: int = 0  # Elements that a chain of casts put elsewhere than a single rounding does.
    via: DataType | None = None  # The type on that chain.


@dataclass
class WideRun:
    outputs: dict[str, torch.Tensor]  # By spec name. Floats are FP64.
    on_bits: Sequence[Line] = ()  # The lines that had to round a float after all, to get at its bits.
    decisions: list[Decision] = field(default_factory=list)  # Only of a run on the same decisions.


class WideKernel(Protocol):
    """One launch. Each method that runs it raises `CaseError` if it cannot be widened, or `MemoryError`."""

    @property
    def rounding_lines(self) -> Sequence[Line]:
        """The lines that may round a float, in the order of the program."""

    @property
    def kept_casts(self) -> Sequence[tuple[Line, str]]:
        """The casts to a float that are logic, and so stay in a wide run, each with words for what it does."""

    @property
    def constants(self) -> Collection[float]:
        """The floats that are written in the program, in its order, and its scalar arguments."""

    @property
    def has_decisions(self) -> bool: ...

    @property
    def sorts(self) -> bool: ...

    @property
    def has_chained_casts(self) -> bool: ...

    def run(self, rounding_at: Collection[Line] = ()) -> WideRun:
        """With no rounding, except on these lines."""

    def run_with(self, listener: Any) -> WideRun:
        """With no rounding, and heard by a `sim.listeners.Listener`."""

    def run_on_same_decisions(self) -> WideRun:
        """With no rounding, but each decision is taken as in the real run."""

    def run_with_perturbed_inputs(self, most: float, seed: int) -> WideRun:
        """With each float input rounded once more: by its dtype's unit, or by `most` if that is less.

        It takes the same decisions, unless the kernel uses a float's bits: no change would get past such a decision.
        """

    def run_with_nudged_decisions(self, size: float, seed: int) -> WideRun:
        """With no rounding, but each inexact operand of a decision moves by about `size` of its scale.

        An odd `seed` mirrors the even one before it.
        """

    def run_with_other_bits(self) -> WideRun:
        """With quite other operands on the lines that use bits. What stays the same does not depend on them."""

    def run_with_real_constants(self) -> WideRun:
        """With no rounding but that of each constant to the dtype of its op."""

    def with_gains(self, gains: Mapping[float, float]) -> WideKernel:
        """One whose wide runs have a gain on some of the `constants`, which are named by their absolute values."""

    def narrow_ops(self, line: Line) -> Sequence[DataType]:
        """For each op of the line that rounds to a type below FP32, that type."""

    def accumulates(self, line: Line) -> bool:
        """Whether the line rounds a running value to a type below FP32, again and again."""

    def symptoms(self, lines: Collection[Line]) -> dict[Line, str]:
        """In words, how each of `lines` loses accuracy; and then the other lines that magnify what was lost."""
