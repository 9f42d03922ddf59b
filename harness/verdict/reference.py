"""What a case expects, and how close each element must be to it. One reference serves any number of executions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from harness.core.specs import TensorSpec
from harness.core.torch_private import writes_so_far
from harness.verdict.bound import derive_bounds, least_bound
from harness.verdict.bound.aggregate import Bound, Bulk
from harness.verdict.formats import is_real, unit
from harness.verdict.golden import Golden, plain_tensor
from harness.verdict.trace import Trace
from harness.verdict.truth import Lineage, Truth


@dataclass
class Reference:
    golden: Golden
    specs: dict[str, TensorSpec]  # Of the outputs.
    truth: Truth
    expected: dict[str, Tensor]  # In the dtype of the spec.
    compared: dict[str, Tensor]  # False where the golden is NaN.
    changed: set[str] = field(default_factory=set)  # The tensors other than outputs that the golden writes.
    rebound: set[str] = field(default_factory=set)  # The tensors whose names it binds to other memory.
    intermediates: dict[str, Tensor] = field(default_factory=dict)  # What it gives under other names than the case's.
    derived: dict[torch.dtype | None, dict[str, Bound]] = field(default_factory=dict)

    def replay_ahead(self) -> None:
        """Makes now the replay that a large case usually needs, if it has narrow inputs and an FP32 output."""
        if any(is_real(x.dtype) and x.itemsize == 2 for x in self.golden.inputs.values()):
            for name in (name for name, x in self.expected.items() if x.dtype is torch.float32):
                self.truth.least_conditioning(name)

    def bounds(self, narrow: torch.dtype | None) -> dict[str, Bound]:
        """The derived bounds, for a kernel that may round any value to `narrow`, or else computes in FP32."""
        if narrow not in self.derived:
            self.derived[narrow] = derive_bounds(self.truth, self.expected, narrow)
        return self.derived[narrow]


def run_golden(
    function: Callable[[dict[str, Tensor]], object], tensors: Mapping[str, Tensor], specs: Sequence[TensorSpec]
) -> Reference:
    """Raises `CaseError` if the golden does, or leaves what no kernel could. `tensors` are kept, unchanged."""
    outputs = {spec.name: spec for spec in specs if spec.is_output}
    golden = Golden(function, tensors, tuple(outputs))
    run = golden.run()
    reference, copies = Reference(golden, outputs, Truth(run.trace, run.outputs), {}, {}), run.left
    given = {name: x for name, x in run.given.items() if name not in outputs}
    # To clear a tensor that held zeros changes nothing, and is a write all the same.
    written = {name for name, x in given.items() if writes_so_far(x)}
    reference.changed = golden.changed(copies) | written
    reference.rebound = {name for name, x in given.items() if _is_other_memory(copies.get(name), x)}
    others = {name: plain_tensor(x) for name, x in copies.items() if name not in tensors and isinstance(name, str)}
    reference.intermediates = {name: x for name, x in others.items() if x is not None}
    for name, values in run.outputs.items():
        _expect(reference, name, values)
    return reference


def given_reference(
    tensors: Mapping[str, Tensor], specs: Sequence[TensorSpec], expected: Mapping[str, Tensor]
) -> Reference:
    """For expected values that come with no golden, such as those of a script."""
    outputs = {spec.name: spec for spec in specs if spec.name in expected}
    given = {name: x.detach() for name, x in expected.items()}
    truth = Truth(Trace(incomplete="is known only by its result"), given)
    reference = Reference(Golden(lambda _: None, tensors, tuple(outputs)), outputs, truth, {}, {})
    for name, values in given.items():
        _expect(reference, name, values)
    return reference


def _expect(reference: Reference, name: str, values: Tensor) -> None:
    golden = reference.golden
    dtype = golden.inputs[name].dtype
    compared = ~values.isnan() if is_real(values.dtype) else torch.ones(values.shape, dtype=torch.bool)
    if values.dtype != dtype and not is_real(dtype):
        values = _as_integers(golden, reference.specs[name], values, compared)
    elif values.dtype != dtype and (lost := values.to(dtype).isnan() & compared).any():
        raise golden.fault(f"the golden gave {name!r} the value {values[lost][0].item()}, too large for its dtype")
    reference.expected[name], reference.compared[name] = values.to(dtype).contiguous(), compared


def _is_other_memory(after: object, before: Tensor) -> bool:
    """Of the same dtype: a golden may well convert every tensor that it is given."""
    if not isinstance(after, Tensor) or (after.dtype, after.layout) != (before.dtype, before.layout):
        return False
    return after.untyped_storage() is not before.untyped_storage()


def _as_integers(golden: Golden, spec: TensorSpec, values: Tensor, compared: Tensor) -> Tensor:
    """A golden may rebind an integer output to another dtype, if no value is lost."""
    numbers, bits = values.double().masked_fill(~compared, 0), spec.dtype.get_bit()
    low, high = -(2.0 ** (bits - 1)), 2.0 ** (bits - spec.dtype.is_signed_int()) - 1
    if not spec.dtype.is_int():
        low, high = 0, 1
    elif spec.dtype.is_unsigned_int() and bits == 8:  # Wider unsigned types travel as signed, so may look negative.
        low = 0
    if (lost := (numbers != numbers.round()) | (numbers < low) | (numbers > high)).any():
        value = values[lost][0].item()
        raise golden.fault(f"the golden gave {spec.name!r} the value {value}, which {spec.dtype} cannot hold")
    return numbers.long() if values.is_floating_point() else values


@dataclass
class Output:
    reference: Reference
    spec: TensorSpec
    rtol: float | None
    atol: float | None
    # What a simulated kernel is seen to do: whether it rounds this output only as it stores it. None if it is opaque.
    seen_in_fp32: bool | None = None

    @property
    def expected(self) -> Tensor:
        return self.reference.expected[self.spec.name]

    def expecting(self, values: Tensor) -> Output:
        """The same output with other expected values, which may be a part of its own."""
        return replace(self, reference=replace(self.reference, expected={self.spec.name: values}))

    @property
    def initial(self) -> Tensor:
        return self.reference.golden.inputs[self.spec.name]

    @property
    def is_real(self) -> bool:
        return is_real(self.expected.dtype)

    @cached_property
    def wanted(self) -> Tensor:
        return self.numbers(self.expected)

    def numbers(self, x: Tensor) -> Tensor:
        """FP64 for floats and INT64 for the rest, with unsigned types below 64 bits at their true value."""
        if self.is_real:
            return x.double()
        whole, bits = (x.view(torch.uint8) if x.is_floating_point() else x).long(), self.spec.dtype.get_bit()
        return whole & (2**bits - 1) if self.spec.dtype.is_unsigned_int() and bits < 64 else whole

    def error(self, got: Tensor) -> Tensor:
        """|got - expected| in FP64: zero for equal infinities, and infinite for any other infinity and for NaN."""
        numbers = self.numbers(got)
        gap = (numbers.double() - self.wanted.double()).abs_()
        if not self.is_real:  # FP64 cannot tell large neighbours apart.
            return torch.where(gap < 2.0**62, (numbers - self.wanted).abs().double(), gap)
        return gap.masked_fill_(numbers == self.wanted, 0).nan_to_num_(torch.inf, torch.inf)

    @cached_property
    def set_tolerance(self) -> Tensor:
        """The part of the tolerance that the user set. An integer obeys only whole units of `atol`."""
        if not self.is_real:
            return torch.tensor(float(int(min(self.atol or 0, 2.0**64))), dtype=torch.float64)
        return self.wanted.abs().nan_to_num_(0.0, 0.0).mul_(self.rtol or 0.0).add_(self.atol or 0.0)

    @property
    def is_derived(self) -> bool:
        """The derived bound stands in for whichever of `rtol` and `atol` is not set."""
        return self.is_real and (self.rtol is None or self.atol is None)

    @cached_property
    def least_tolerance(self) -> Tensor:
        """No more than `tolerance`, and free."""
        if not self.is_derived:
            return self.set_tolerance
        return least_bound(self.wanted, self.expected.dtype).add_(self.set_tolerance)

    @cached_property
    def tolerance(self) -> Tensor:
        if not self.is_derived:
            return self.set_tolerance
        allowed, name = self._bound.allowed, self.spec.name
        if self._follows_goldens_casts and self.narrow and not self.lineage.hidden:
            # The kernel may round only the values that the golden does, as the bound for FP32 lets it.
            own = (self.reference.truth.of(name) - self.wanted).abs_().nan_to_num_(0.0, 0.0)
            allowed = torch.minimum(allowed, self.reference.bounds(None)[name].allowed + own)
        return torch.maximum(self.least_tolerance, self.set_tolerance + allowed)

    @cached_property
    def lineage(self) -> Lineage:
        return self.reference.truth.lineage(self.spec.name)

    @cached_property
    def input_dtypes(self) -> set[torch.dtype]:
        """Of the float inputs that this output is made from. Of all of them, where the golden's work is hidden."""
        inputs, specs = self.reference.golden.inputs, self.reference.specs
        names = self.lineage.inputs if not self.lineage.hidden or self.lineage.in_numpy else inputs
        blank = {name for name, spec in specs.items() if spec.init_value is None}
        return {inputs[name].dtype for name in set(names) - blank if is_real(inputs[name].dtype)}

    @property
    def coarsest(self) -> torch.dtype:
        """Of this output and its inputs. Nothing computes in 8 bits, so such a dtype stands for BF16."""
        dtypes = [x for x in (torch.float32, self.expected.dtype, *self.input_dtypes) if is_real(x)]
        return max((x if x.itemsize > 1 else torch.bfloat16 for x in dtypes), key=unit)

    @property
    def narrow(self) -> torch.dtype | None:
        """The dtype below FP32 to which the error bound lets a kernel round any value, if there is one."""
        if self.spec.computed_in is not None:
            dtype = self.spec.computed_in.torch_dtype
        elif self.seen_in_fp32 or not self.is_real:
            return None
        elif self._follows_goldens_casts:
            dtype = max(self.lineage.narrowed & self.input_dtypes, key=unit, default=torch.float32)
        else:
            dtype = self.coarsest
        return dtype if dtype.itemsize < 4 else None

    @property
    def _follows_goldens_casts(self) -> bool:
        """An opaque kernel's FP32 output is granted narrow intermediates only on request, or if the golden has them."""
        return self.spec.computed_in is None and self.seen_in_fp32 is None and self.expected.itemsize >= 4

    @property
    def _bound(self) -> Bound:
        return self.reference.bounds(self.narrow)[self.spec.name]

    @property
    def rule(self) -> str:
        """Completes "N elements ..."."""
        if not self.is_real:
            return f"differ by more than {int(self.set_tolerance)}" if self.set_tolerance else "differ"
        parts = [f"{name}={value:g}" for name, value in (("rtol", self.rtol), ("atol", self.atol)) if value is not None]
        return "are outside " + " plus ".join(parts + ["the derived tolerance"] * self.is_derived)

    def share(self, got: Tensor, compared: Tensor, *, derive: bool) -> tuple[Tensor, Tensor]:
        """Each compared element's error as a share of its tolerance, and that tolerance.

        The bound is derived only if `derive` allows it and some element needs it.
        """
        error = self.error(got).masked_fill_(~compared, 0)
        if not self.is_bounded:
            share = share_of(error, self.least_tolerance)
            if not (self.is_derived and derive and (share > 1).any()):
                return share, self.least_tolerance
        return share_of(error, self.tolerance), self.tolerance

    @property
    def is_bounded(self) -> bool:
        """Whether the bound counts, and has been derived."""
        return self.is_derived and bool(self.reference.derived) and self.narrow in self.reference.derived

    @property
    def bulk(self) -> Bulk | None:
        """For judging all the elements together, once `share` has passed each."""
        return self._bound.bulk if self.is_bounded else None


def share_of(error: Tensor, allowed: Tensor | float) -> Tensor:
    """An infinite error is wrong under any tolerance."""
    return (error / allowed).nan_to_num_(torch.inf, torch.inf).masked_fill_(error == 0, 0)
