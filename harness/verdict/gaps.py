"""Findings about what the comparison of the outputs does not cover: NaNs, infinities and tensors nobody compares.

To tell a NaN that the golden computed, as by 0 / 0, from one that it assigned on purpose, the golden is replayed, and
each NaN that an op makes from ordinary numbers is replaced by 1. An output element that is then a number was computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core.engine import Execution
from harness.core.finding import CaseError, Finding, Severity
from harness.core.inputs import same_bits
from harness.core.source import Place
from harness.core.specs import TensorSpec
from harness.verdict.formats import is_real, name_of
from harness.verdict.reference import Reference
from harness.verdict.replay import Replay, attempt, is_float
from harness.verdict.trace import Trace, TracedOp, tensors_in
from harness.verdict.truth import Truth


def is_not_finite(x: Tensor) -> Tensor:
    return ~(x if x.itemsize > 1 else x.float()).isfinite()


class _Repairing(Replay):
    """Replaces each special value that an op makes from ordinary numbers by 1."""

    def __init__(self, trace: Trace, is_special: Callable[[Tensor], Tensor]) -> None:
        super().__init__(trace)
        self.is_special = is_special
        self.places: list[Place] = []  # The lines that computed one, in order.

    def apply(self, op: TracedOp, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not op.operands or op.name in _COMPUTE_NOTHING or "empty" in op.name:
            return super().apply(op, args, kwargs)
        # What the op is given is not its doing. It is tried on ordinary numbers first, as it may write in place.
        trial = None
        if self._has_special([*args, *kwargs.values()]):
            trial = op.function(*self._ordinary(args), **{key: self._ordinary(x) for key, x in kwargs.items()})
        result = super().apply(op, args, kwargs)
        for x, tried in zip(tensors_in(result), tensors_in(result if trial is None else trial), strict=False):
            if (
                is_float(x.dtype)
                and x.shape == tried.shape
                and (made := self.is_special(x) & self.is_special(tried)).any()
            ):
                self.places.append(op.place)
                x.copy_(_with_ones(x, made))
        return result

    def _has_special(self, value: Any) -> bool:
        if type(value) in (list, tuple):
            return any(map(self._has_special, value))
        if isinstance(value, float | np.floating) and not math.isfinite(value):
            value = torch.tensor(float(value))
        return isinstance(value, Tensor) and is_float(value.dtype) and bool(self.is_special(value).any())

    def _ordinary(self, value: Any) -> Any:
        """A copy with 1 for each special value."""
        if type(value) in (list, tuple):
            return type(value)(map(self._ordinary, value))
        if not isinstance(value, Tensor):
            return 1.0 if self._has_special(value) else value
        return _with_ones(value, self.is_special(value)) if is_float(value.dtype) else value.clone()


def _repaired(truth: Truth, is_special: Callable[[Tensor], Tensor]) -> tuple[dict[str, Tensor], list[Place]]:
    """The outputs that can be replayed, with no computed special value, and the lines that computed one."""
    replay = _Repairing(truth.trace, is_special)
    outputs = {} if truth.trace.incomplete else attempt(replay)
    return {name: x for name, x in outputs.items() if not truth.untraced(name)}, replay.places


def _with_ones(x: Tensor, where: Tensor) -> Tensor:
    return (x.float() if x.itemsize == 1 else x).masked_fill(where, 1).to(x.dtype)


# Indexing is left alone because to search a whole tensor for each of its rows would take too long.
_COMPUTE_NOTHING = {"index", "index_put", "index_select", "new_full"}


# Garbage is of three kinds, as a comparison or a maximum may be blind to any one: NaN, huge, and hugely negative.
_GARBAGE_BYTES = (0xFF, 0x77, 0xF7)
_FEW_BYTES = 1 << 22  # With inputs this small, every element gets each kind in turn, in a launch for each.


def gaps_in_golden(reference: Reference, regions: Mapping[str, Tensor]) -> Iterator[Finding]:
    """`regions` are the elements that each output's comparator selects."""
    nans = {name: ~mask & regions[name] for name, mask in reference.compared.items() if not mask.all()}
    nans = {name: mask for name, mask in nans.items() if mask.any()}
    repaired, places = _repaired(reference.truth, Tensor.isnan) if nans else ({}, [])
    in_numpy = reference.truth.trace.numpy_nans  # We are told of those, but cannot tell where they went.
    for name, spec in reference.specs.items():
        if name in nans:
            computed = nans[name] & (bool(in_numpy) or (name in repaired and ~repaired[name].isnan()))
            is_whole = torch.equal(nans[name], regions[name])
            if count := int(computed.sum()):
                problem = (
                    f"the golden computed NaN from ordinary numbers for {count} of the {nans[name].numel()} elements of"
                    f" {name!r}, so they were not compared"
                )
                place = next((each for each in (*places, *in_numpy) if each[0]), spec.place)
                cure = "Use inputs on which it is defined, or assign NaN there"
                severity: Severity = "error" if is_whole else "warning"
                yield Finding("vacuous.computed-nan", severity, problem, *place, cure=cure, recoverable=is_whole)
            elif is_whole:
                message = f"the golden is NaN for all of {name!r}, so that output was not compared"
                yield Finding("vacuous.all-nan", "warning", message, *spec.place)
        yield from _infinities(reference, spec, regions[name] & reference.compared[name])


def _infinities(reference: Reference, spec: TensorSpec, compared: Tensor) -> Iterator[Finding]:
    """An infinity is matched by any result that overflows. One that was assigned, as a mask or padding, is a value."""
    expected = reference.expected[spec.name]
    if not is_real(expected.dtype):
        return
    infinite = is_not_finite(expected) & compared
    count, total = int(infinite.count_nonzero()), int(compared.count_nonzero())
    if 2 * count <= total:
        return
    if count < total:
        # That is finite too if only the conversion to the spec's dtype overflows.
        again = _repaired(reference.truth, is_not_finite)[0].get(spec.name, reference.truth.given[spec.name])
        if 2 * int((infinite & ~is_not_finite(again)).sum()) <= total:
            return
    message = (
        f"the golden is infinite for {count} of the {total} compared elements of {spec.name!r}, so any result that"
        f" overflows {name_of(expected.dtype)} passes there; use inputs that keep it finite"
    )
    yield Finding("vacuous.infinite", "warning", message, *spec.place)


def lost_result(name: str, execution: Execution) -> Iterator[Finding]:
    """For a tensor that is compared."""
    if (parameter := execution.parameters.get(name)) and parameter.is_lost:
        problem = f"{name!r} is compared, but is declared an input, so the real runtime leaves it as it was"
        cure = "Declare it pl.Out or pl.InOut"
        yield Finding("signature.lost-result", "error", problem, *parameter.place, cure=cure, recoverable=True)


def uncompared_writes(specs: Sequence[TensorSpec], reference: Reference, execution: Execution) -> Iterator[Finding]:
    """Tensors that the kernel or the golden changes, and that are not compared, or on a card could not be."""
    for spec in specs:
        if spec.is_output:
            yield from lost_result(spec.name, execution)
            continue
        parameter, by_kernel = execution.parameters.get(spec.name), spec.name in execution.changed
        declared = parameter.declared if parameter else "In"
        # A golden has no use for what such a tensor held, so whatever it binds to that name is a result.
        is_blank = declared == "Out" or spec.init_value is None
        written = spec.name in reference.changed or (is_blank and spec.name in reference.rebound)
        if written and (by_kernel or declared == "Out"):
            message = f"the golden writes {spec.name!r}, but it is not compared: its spec lacks is_output=True"
            yield Finding("vacuous.uncompared-result", "error", message, *spec.place, recoverable=True)
        elif by_kernel and declared == "In" and spec.init_value is not None:
            cure = "declare the parameter pl.InOut" if parameter else "write it in the golden too, and compare it"
            message = (
                f"the kernel overwrites its input {spec.name!r}, which the golden leaves alone. If that is meant,"
                f" {cure}; if it is a workspace, give it no init_value"
            )
            yield Finding("signature.input-overwritten", "error", message, *spec.place, recoverable=True)


def stale_outputs(
    specs: Sequence[TensorSpec],
    inputs: Mapping[str, Tensor],
    compared: Mapping[str, Tensor],
    execution: Execution,
    execute: Callable[[Mapping[str, Tensor]], Execution],
) -> Iterator[Finding]:
    """A `pl.Out` that the compiler made an InOut starts as zeros here only by default. Try it with garbage.

    `compared` has the elements that count, of each output in which not all do.
    """

    def is_suspect(spec: TensorSpec) -> bool:
        parameter = execution.parameters.get(spec.name)
        promoted = parameter is not None and (parameter.declared, parameter.settled) == ("Out", "InOut")
        return promoted and spec.init_value is None

    def changes_result(some: Sequence[TensorSpec], turn: int) -> bool:
        try:
            again = execute({**inputs, **{spec.name: _garbage_like(inputs[spec.name], turn) for spec in some}}).outputs
        except CaseError:
            return True
        return any(_differs(x, again[name], compared.get(name)) for name, x in execution.outputs.items())

    def matter(some: Sequence[TensorSpec]) -> bool:
        turns = len(_GARBAGE_BYTES) if sum(x.nbytes for x in inputs.values()) <= _FEW_BYTES else 1
        return any(changes_result(some, turn) for turn in range(turns))

    suspects = list(filter(is_suspect, specs))
    if len(suspects) > 1 and not matter(suspects):  # One launch clears them all.
        return
    for spec in (spec for spec in suspects if matter([spec])):
        parameter = execution.parameters[spec.name]
        message = (
            f"the result depends on what the pl.Out tensor {spec.name!r} held before the launch. The compiler makes it"
            " an InOut, so a caller who passes torch.empty gets garbage. Clear it in the kernel, or declare it"
            " pl.InOut and pass it cleared (in a case, by an init_value)"
        )
        place = parameter.place if parameter.place[0] else spec.place
        yield Finding("uninitialized.uncleared-out", "error", message, *place, recoverable=True)


def _garbage_like(x: Tensor, turn: int) -> Tensor:
    """The kinds alternate from one element to the next. An integer stays small enough to count a loop."""
    if x.is_floating_point():
        kinds = torch.tensor(_GARBAGE_BYTES, dtype=torch.uint8).repeat_interleave(x.itemsize)
    else:
        large = 127 if x.itemsize == 1 else 30_000
        kinds = torch.tensor([101, large, -large]).to(x.dtype).view(torch.uint8)
    pattern = kinds.roll(turn * x.itemsize).repeat(x.numel() // 3 + 1)
    return pattern[: x.nbytes].view(x.dtype).view(x.shape)


def _differs(first: Tensor, second: Tensor, where: Tensor | None) -> bool:
    """By more than another order of atomic adds explains."""
    if same_bits(first, second):
        return False
    where = torch.ones(first.shape, dtype=torch.bool) if where is None else where
    if not is_real(first.dtype):
        a, b = (x.view(torch.uint8) if x.is_floating_point() else x for x in (first, second))
        return bool((a != b)[where].any())
    a, b = first.double()[where], second.double()[where]
    slack = 0.05 * float(a.nan_to_num(0.0, 0.0, 0.0).abs().mean()) if a.numel() else 0.0
    return not torch.allclose(a, b, rtol=0.05, atol=slack, equal_nan=True)
