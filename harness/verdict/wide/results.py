"""The four results of one float output, side by side, and what a question about them gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from harness.core.finding import CaseError, Severity
from harness.core.wide import Line, WideKernel, WideRun
from harness.verdict.formats import is_real, unit
from harness.verdict.reference import Output
from harness.verdict.sizes import as_rows, scale_of, shrunk, spread

_CAP = 1 / 16  # Of the scale.
_CANCELLED = 2.0**-11  # Of the size of the inputs: what FP32 may leave of a result that cancels altogether.
_FINEST_VISIBLE = 2.0**-16  # The unit that counts for FP32, whose own arithmetic blurs anything finer.
_SAMPLE = 4096
_LARGE_OUTPUT = 1 << 16  # Elements.


def visible_unit(dtype: torch.dtype) -> float:
    """The relative error that shows in one element of this dtype. A float of 8 bits is judged as sharply as BF16."""
    return min(max(unit(dtype), _FINEST_VISIBLE), unit(torch.bfloat16))


def probe(run: Callable[[], WideRun]) -> WideRun | None:
    """None if the disturbance leads the kernel astray."""
    try:
        return run()
    except CaseError:
        return None


@dataclass(frozen=True)
class Rows:
    """The rows of an output that are judged. A large cache is cut down to those that either side has changed."""

    shape: torch.Size
    kept: Tensor | None = None  # None for the whole output.

    @classmethod
    def changed(cls, output: Output, got: Tensor, compared: Tensor) -> Rows:
        if got.numel() < _LARGE_OUTPUT:
            return cls(got.shape)
        before, *after = (as_rows(x).view(torch.uint8) for x in (output.initial.contiguous(), got, output.expected))
        changed = torch.stack([(x ^ before).amax(1) for x in after]).any(0).bool()
        kept = (changed & as_rows(compared).view(torch.uint8).amax(1).bool()).nonzero()[:, 0]
        return cls(got.shape, kept if 0 < len(kept) <= len(changed) / 2 else None)

    def of(self, x: Tensor) -> Tensor:
        return x if self.kept is None else as_rows(x)[self.kept]

    def whole(self, x: Tensor) -> Tensor:
        """The reverse of `of`, with zeros in the other rows."""
        if self.kept is None:
            return x
        whole = x.new_zeros(self.shape)
        as_rows(whole)[self.kept] = x
        return whole

    def placed(self, fault: Difference) -> Difference:
        """A fault that was found in these rows, as one of the whole output."""
        tensors: dict[str, Any] = {key: self.whole(x) for key, x in vars(fault).items() if isinstance(x, Tensor)}
        return replace(fault, **tensors)


@dataclass
class Results:
    """Each tensor has only the `rows`. The last four are in FP64, and zero wherever an element is not `counted`."""

    output: Output
    rows: Rows
    kernel: WideKernel
    got: Tensor  # The real result as it came.
    counted: Tensor  # Compared, and finite in all four.
    real: Tensor
    expected: Tensor
    wide: Tensor
    true: Tensor
    agree: bool = False  # The wide run is already known to be what the golden gave, as nearly as that can show.
    _conditioning: dict[tuple[float, bool], Tensor] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.output.spec.name

    @cached_property
    def scale(self) -> Tensor:
        return scale_of(self.true, self.counted)

    @cached_property
    def cap(self) -> Tensor:
        """The most that a probe, or the golden's own error, adds to an allowance."""
        inputs = [x.reshape(-1) for x in self.output.reference.golden.inputs.values() if is_real(x.dtype) and x.numel()]
        samples = [x[:: len(x) // _SAMPLE | 1].double().abs().nan_to_num(0.0, 0.0) for x in inputs]
        # Not from the largest input, which may be a mask.
        size = min((float(x.median()) for x in samples if x.median()), default=0.0)
        return (self.scale * _CAP).clamp_(min=size * _CANCELLED)

    def inputs_alike(self) -> dict[str, Tensor]:
        """These rows of the float inputs that have the output's shape."""
        inputs = self.output.reference.golden.inputs.items()
        return {name: self.rows.of(x) for name, x in inputs if is_real(x.dtype) and x.shape == self.rows.shape}

    def of(self, outputs: dict[str, Tensor]) -> Tensor:
        """This output of another run."""
        return self.rows.of(outputs[self.name]).double().masked_fill(~self.counted, 0)

    def moves(self, runs: Iterable[dict[str, Tensor]], start: Tensor) -> list[Tensor]:
        """How far each element is from `start` in each run. What is not finite there has not moved."""
        return [(self.of(outputs) - start).nan_to_num_(0.0, 0.0, 0.0) for outputs in runs]

    def beyond_users(self, error: Tensor) -> Tensor:
        """What is left of an error after the `rtol` or `atol` that the user set."""
        if self.output.rtol is None and self.output.atol is None:
            return error
        return shrunk(error, self.output.set_tolerance)

    def allowance_for(self, errors: Iterable[Tensor]) -> Tensor:
        """The root mean square of each element's error, from these samples of it, up to the cap."""
        samples = [spread(error, self.scale, self.counted) for error in errors]
        return torch.stack(samples).amax(0).minimum(self.cap) if samples else torch.zeros_like(self.scale)

    @cached_property
    def on_same_decisions(self) -> WideRun | None:
        return probe(self.kernel.run_on_same_decisions)

    @cached_property
    def wide_on_same_decisions(self) -> Tensor:
        run = self.on_same_decisions if self.kernel.has_decisions else None
        return self.wide if run is None else self.wide + self.moves([run.outputs], self.wide)[0]

    def conditioning(self, most: float = 1.0, *, thorough: bool = False) -> Tensor:
        """What one more rounding of the inputs does: of each to its own dtype, or by the unit `most` if that is less.

        It is measured on the wide kernel, whose result is a function of the inputs alone. One sample may be small by
        luck, so an output of few elements gets several, as any does if `thorough`.
        """
        if (most, thorough) not in self._conditioning:
            count = int(self.counted.count_nonzero())
            seeds = range(6 if thorough or count < 64 else 2 if count < 1 << 16 else 1)
            runs = (probe(partial(self.kernel.run_with_perturbed_inputs, most, seed)) for seed in seeds)
            start = self.wide if self.kernel.run().on_bits else self.wide_on_same_decisions
            moves = self.moves((run.outputs for run in runs if run), start)
            self._conditioning[most, thorough] = self.allowance_for(moves)
        return self._conditioning[most, thorough]


@dataclass
class Difference:
    """What is wrong with one output. It becomes a finding."""

    code: str
    severity: Severity
    headline: str  # Completes "output 'y': ".
    details: list[str] = field(default_factory=list)
    line: Line | None = None  # The kernel's line that is most to blame.
    # For a fault that single elements show: the two sides, and each element's error as a share of what is allowed.
    got: Tensor | None = None
    expected: Tensor | None = None
    share: Tensor | None = None
    allowed: Tensor | None = None
    brief: str = ""  # The headline for a test with a tolerance of its own, if that is another.
    size: Tensor | None = None  # For a fault of logic: each element's part of it, as a share of its scale.


@dataclass
class Assessment:
    used: float  # The share of its limit that the worst measure takes.
    faults: list[Difference] = field(default_factory=list)
    sharpness: float = 0.0  # The smallest gain that is an error. Zero if this question does not judge gains.
    blurred_by: str = ""  # Why the logic could be compared only through some rounding, if so.

    def __or__(self, other: Assessment) -> Assessment:
        sharpness = max(self.sharpness, other.sharpness)
        return Assessment(max(self.used, other.used), self.faults + other.faults, sharpness, self.blurred_by)


class CannotTell(Exception):
    """The wide runs do not settle this output. The message says why, unless the plain comparison will."""


def show(line: Line) -> str:
    return f"{line[0]}:{line[1]}"
