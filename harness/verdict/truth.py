"""What the trace of a golden says of its outputs. Each replay is made when it is first needed, and then kept.

The *true* value of an output is that of the wide replay. It counts only if the trace has all that the golden did to
that output; otherwise the true value is what the golden gave.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from harness.core.inputs import same_bits
from harness.verdict.formats import is_real, spacing, unit
from harness.verdict.probes import (
    Dithering,
    FollowingDecisions,
    KeepingTables,
    NotingDecisions,
    Nudging,
    NudgingWide,
    PerturbingProducts,
    RoundingConstants,
    ScalingFactor,
    SteppingInputs,
    factor_of,
)
from harness.verdict.replay import REFUSALS, WideReplay, attempt, decides, only_moves
from harness.verdict.sizes import FP32_WORK, scale_of
from harness.verdict.trace import Storage, StorageView, Trace, TracedOp

_FP32_CONSTANT = 2.0**-23  # A constant that is written with eight digits is about this far from its true value.
_FP32_DRIFT = 2.0**-22
_DITHERED_SAMPLES = 6
_NUDGE_PAIRS = 4
_MOST_FACTORS = 3
LARGE_CASE = 1 << 23  # Elements of all its tensors.
# A gradient through a golden that loops over slices takes a pass over a whole input for each slice.
_MOST_GRADIENT_BYTES, _MOST_GRADIENT_OPS = 4 << 20, 5_000


@dataclass(frozen=True)
class Lineage:
    """What a value of the golden was made from."""

    inputs: frozenset[str] = frozenset()
    narrowed: frozenset[torch.dtype] = frozenset()  # The dtypes below FP32 that it was rounded to.
    decided: bool = False  # Some op on the way turns floats into a decision.
    has_table: bool = False  # It takes values from a constant whose elements differ.
    hidden: str | None = None  # Why some rounding on the way cannot be taken out. It completes "the golden ...".
    in_numpy: bool = False  # All the hidden work was done on arrays that the golden took from its tensors.
    shared_error: float = 0.0  # Of a single rounded number, which all the elements may share.

    @property
    def is_precomputed(self) -> bool:
        """Whether it uses values that may have been computed from the case's inputs before the golden ran."""
        return self.has_table or self.hidden == _BEFOREHAND.hidden

    def __or__(self, other: Lineage) -> Lineage:
        if other is self or other is _NOTHING or self is _NOTHING:
            return other if self is _NOTHING else self
        return Lineage(
            self.inputs | other.inputs,
            self.narrowed | other.narrowed,
            self.decided or other.decided,
            self.has_table or other.has_table,
            self.hidden or other.hidden,
            all(each.in_numpy for each in (self, other) if each.hidden),
            max(self.shared_error, other.shared_error),
        )


_NOTHING = Lineage()


@dataclass
class Truth:
    trace: Trace
    given: Mapping[str, Tensor]  # The outputs as the golden left them.
    may_replay_wide: bool = True
    _samples: dict[object, list[dict[str, Tensor]]] = field(default_factory=dict)  # Of probes, by what they disturb.
    _gaps: dict[str, str | None] = field(default_factory=dict)

    def of(self, name: str) -> Tensor:
        """The true value of an output."""
        return self.given[name] if self.untraced(name) else self._wide[0][name]

    @property
    def is_large(self) -> bool:
        return sum(x.size for x in self.trace.inputs.values()) >= LARGE_CASE

    @cached_property
    def without_wide_replay(self) -> Truth:
        """For a large case: what the golden gave stands for the true values."""
        return Truth(self.trace, self.given, may_replay_wide=False, _samples=self._samples)

    def lineage(self, name: str) -> Lineage:
        lineages, escaped, _ = self._lineages
        if why := self.untraced(name):
            return replace(escaped, hidden=why, in_numpy=escaped.in_numpy and self._shares_memory)
        found, drift = lineages[self.trace.outputs[name].storage], self._wide[1]
        if drift > _FP32_DRIFT:
            found |= escaped | Lineage(hidden="computes with rounded Python numbers", shared_error=min(drift, 2.0**-8))
        return found | _BEFOREHAND if found.has_table and not found.inputs - {name} else found

    def untraced(self, name: str) -> str | None:
        """Why no replay gives this output. It completes "the golden ..."."""
        if name not in self._gaps:
            self._gaps[name] = self._why_untraced(name)
        return self._gaps[name]

    def _why_untraced(self, name: str) -> str | None:
        if self.trace.incomplete:
            return self.trace.incomplete
        if not self.may_replay_wide:
            return "was not replayed"
        if not self._wide[0]:
            return "has an op that fails in FP64"
        if not self._shares_memory and _is_one_rounding_from(self._wide[0][name], self.given[name]):
            return None
        again = self._as_it_ran[0].get(name)
        if again is None or not _is_one_rounding_from(again, self.given[name]):
            return "writes its result outside torch, or in a thread that it did not start"
        return None

    def reads(self, name: str) -> bool:
        """Whether the golden uses this input at all."""
        if self.trace.incomplete:
            return True
        used = [*self.trace.outputs.values(), *(x for op in self.trace.ops for x in op.operands)]
        return any(window.storage is self.trace.inputs[name] for window in used)

    @cached_property
    def _shares_memory(self) -> bool:
        return any(op.escapes and op.escaped is None for op in self.trace.ops)

    @cached_property
    def _wide(self) -> tuple[dict[str, Tensor], float]:
        replay = WideReplay(self.trace)
        return attempt(replay), replay.drift

    @cached_property
    def _as_it_ran(self) -> tuple[dict[str, Tensor], dict[TracedOp, list[Tensor | None]]]:
        replay = NotingDecisions(self.trace)
        return attempt(replay), replay.decisions

    @cached_property
    def _lineages(self) -> tuple[dict[Storage, Lineage], Lineage, set[TracedOp]]:
        """That of each storage at the end, that of all that left torch, and the ops that depend on no input."""
        found = {storage: Lineage(frozenset([name])) for name, storage in self.trace.inputs.items()}
        escaped, tables = _NOTHING, set()
        stale: dict[Storage, Tensor] = {}  # Of a constant that serves as a buffer: the elements not yet overwritten.

        def of(window: StorageView) -> Lineage:
            if window.storage not in found:
                found[window.storage] = self._of_constant(window.storage, escaped)
            elif window.storage in stale and _part(stale[window.storage], window).any():
                del stale[window.storage]
                found[window.storage] |= self._of_constant(window.storage, escaped)
            floats = is_real(window.storage.dtype) and window.storage.start is None
            return found[window.storage] | (_BITS if window.shows_bits and floats else _NOTHING)

        for op in self.trace.ops:
            made = _NOTHING
            operands = op.operands
            if target := _overwritten(op):
                operands.remove(target)
                if target.storage not in found:
                    found[target.storage] = _NOTHING
                    stale[target.storage] = torch.ones(target.storage.size, dtype=torch.bool)
            for window in operands:
                made |= of(window)
            if target and target.shape.numel() < target.storage.size:
                made |= found[target.storage]
            if target and target.storage in stale:
                _part(stale[target.storage], target).fill_(False)
            if op.escapes:
                escaped |= made
                escaped = replace(escaped, in_numpy=self._shares_memory)
                continue
            if not made.inputs:
                tables.add(op)
            narrow = {x.dtype for x in op.results or op.written if is_real(x.dtype) and x.dtype.itemsize == 2}
            if narrow - made.narrowed and not only_moves(op):
                made |= Lineage(narrowed=frozenset(narrow))
            if not made.decided and made.inputs and decides(op):
                made |= Lineage(decided=True)
            found.update((window.storage, made) for window in (*op.results, *op.written))
        for window in self.trace.outputs.values():
            found[window.storage] = of(window)
        return found, escaped, tables

    def _of_constant(self, storage: Storage, escaped: Lineage) -> Lineage:
        values = storage.start
        assert values is not None
        if any(is_real(self.trace.inputs[name].dtype) for name in escaped.inputs) and values.numel() > 1:
            return replace(escaped, hidden="computes outside torch")
        if not is_real(values.dtype) or _has_few_digits(values):
            return escaped | Lineage(has_table=not same_bits(values[1:], values[:-1]))
        if values.numel() == 1:
            rounded = Lineage(hidden="uses a rounded constant", shared_error=unit(values.dtype))
            return escaped | (rounded if values.itemsize < 4 else _NOTHING)
        for name, given in self.trace.inputs.items():
            if given.start is not None and _has_the_values(given.start, values):
                return Lineage(frozenset([name]))
        return _BEFOREHAND

    def exact_constants(self) -> list[Tensor]:
        """The inputs, and the constants that hide no rounding."""
        lineages = self._lineages[0]
        return [x.start for x, lineage in lineages.items() if x.start is not None and (x.name or not lineage.hidden)]

    def constants(self) -> Iterator[float]:
        """The single floats that the golden's ops take."""
        for op in self.trace.ops:
            yield from (x for x in (*op.args, *op.kwargs.values()) if isinstance(x, float))
            singles = (x.storage.start for x in op.operands if x.storage.size == 1 and is_real(x.storage.dtype))
            yield from (float(x) for x in singles if x is not None)

    @property
    def hands_floats_to_python(self) -> bool:
        scalars = (x for op in self.trace.ops if op.escapes for x in op.operands)
        return any(is_real(x.dtype) and x.storage.start is None for x in scalars)

    def with_real_tables(self, name: str) -> dict[str, Tensor]:
        """Wide, but what depends on no input keeps its rounding, as it does if the kernel is given it."""
        return {} if self.untraced(name) else self._with_real_tables

    @cached_property
    def _with_real_tables(self) -> dict[str, Tensor]:
        tables = {op for op in self._lineages[2] if op.operands and is_real((op.results or op.written)[0].dtype)}
        return attempt(KeepingTables(self.trace, tables)) if tables else {}

    @cached_property
    def with_perturbed_products(self) -> list[dict[str, Tensor]]:
        """What constants of FP32 precision can do, and ties that a product leaves in doubt: one run for each side."""
        runs = (attempt(PerturbingProducts(self.trace, sign * _FP32_CONSTANT)) for sign in (1, -1))
        return list(filter(None, runs))

    def least_conditioning(self, name: str) -> Tensor | None:
        """A sample of what one more rounding of only the small inputs does to an output of a large case.

        That is a lower bound, and costs less than a wide run of the kernel. None if the case is not large, or if such a
        change could make the output jump.
        """
        if not self.is_large or self.trace.incomplete or self._shares_memory:
            return None
        lineage = self._lineages[0][self.trace.outputs[name].storage]
        if lineage.hidden or lineage.decided or not self._with_stepped_inputs:
            return None
        return (self._with_stepped_inputs[name].double() - self.given[name].double()) / SteppingInputs.STEP

    @property
    def _with_stepped_inputs(self) -> dict[str, Tensor]:
        if "inputs" not in self._samples:
            self._samples["inputs"] = [attempt(SteppingInputs(self.trace))]
        return self._samples["inputs"][0]

    @cached_property
    def on_real_decisions(self) -> dict[str, Tensor]:
        """Wide, but each decision is taken as in the real run."""
        return attempt(FollowingDecisions(self.trace, self._as_it_ran[1]))

    def near_ties(self, name: str, among: Tensor, size: float, *, wide: bool) -> Tensor:
        """Those `among` the elements of an output that change if the operands of decisions move by `size`."""
        plain = self.of(name) if wide else self._as_it_ran[0].get(name)
        moved = torch.zeros_like(among)
        for seed in range(2 * _NUDGE_PAIRS):
            if plain is None or not (among & ~moved).any():
                break
            replay = (NudgingWide if wide else Nudging)(self.trace, size * (-1) ** seed, seed // 2)
            if outputs := attempt(replay):
                moved |= outputs[name] != plain
        return moved & among

    def with_rounded_constants(self, dtype: torch.dtype) -> list[dict[str, Tensor]]:
        """Results of kernels that hold the golden's factors in `dtype`, and that divide or multiply by a reciprocal."""
        if (dtype, "constants") not in self._samples:
            divides = any(op.name == "div" and type(op.args[1]) in (int, float) for op in self.trace.ops)
            replays = [RoundingConstants(self.trace, dtype, inverted) for inverted in {False, divides}]
            self._samples[dtype, "constants"] = list(filter(None, map(attempt, replays)))
        return self._samples[dtype, "constants"]

    def moves_by_factors(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Words for each of the golden's first few constant factors, and an output's derivative by a gain on it."""
        for factor, outputs in self._with_scaled_factors.items():
            if outputs:
                yield factor, ((outputs[name] - self.of(name)) / ScalingFactor.GAIN).nan_to_num_(0.0, 0.0, 0.0)

    @cached_property
    def _with_scaled_factors(self) -> dict[str, dict[str, Tensor]]:
        factors = list(dict.fromkeys(filter(None, map(factor_of, self.trace.ops))))[:_MOST_FACTORS]
        return {factor: attempt(ScalingFactor(self.trace, factor)) for factor in factors}

    def with_random_roundings(self, dtype: torch.dtype) -> list[dict[str, Tensor]]:
        """Results of kernels that round every value to `dtype`, or worse."""
        if (dtype, "values") not in self._samples:
            replays = [Dithering(self.trace, 1.5 * unit(dtype), salt) for salt in range(_DITHERED_SAMPLES)]
            self._samples[dtype, "values"] = list(filter(None, map(attempt, replays)))
        return self._samples[dtype, "values"]

    def sensitivity(self, name: str, index: tuple[int, ...]) -> dict[str, Tensor]:
        """For each float input, the size of one element's gradient, flat. Empty if torch cannot say, or not soon."""
        floats = {key: x for key, x in self.trace.inputs.items() if is_real(x.dtype)}
        nbytes = sum(x.size * x.dtype.itemsize for x in self.trace.inputs.values())
        if nbytes > _MOST_GRADIENT_BYTES or len(self.trace.ops) > _MOST_GRADIENT_OPS or self.lineage(name).hidden:
            return {}
        replay = WideReplay(self.trace)
        leaves = {key: replay.memory(x).detach().requires_grad_() for key, x in floats.items()}
        try:
            with torch.enable_grad():
                replay.held.update({floats[key]: leaf.clone() for key, leaf in leaves.items()})
                gradients = torch.autograd.grad(replay.run()[name][index], list(leaves.values()), allow_unused=True)
        except REFUSALS:  # A golden is free to write in place what a gradient needs.
            return {}
        found = zip(leaves, gradients, strict=True)
        return {key: each.float().abs().nan_to_num(0.0, 0.0) for key, each in found if each is not None}

    def wide_ops(self) -> Iterator[tuple[TracedOp, list[Any], dict[str, Any], Any]]:
        """Each op of a fresh wide replay, with its arguments and result. Later ops may write to those tensors."""
        if not self.trace.incomplete and self._wide[0]:
            yield from WideReplay(self.trace).steps()


_BITS = Lineage(hidden="reads the bits of a float")
_BEFOREHAND = Lineage(hidden="uses values that were computed beforehand")


def _overwritten(op: TracedOp) -> StorageView | None:
    """The tensor that an op writes whatever it held."""
    target = op.args[0] if op.name in ("copy", "fill", "zero") and op.written else op.kwargs.get("out")
    return target if type(target) is StorageView and target.dtype is target.storage.dtype else None


def _part(flat: Tensor, window: StorageView) -> Tensor:
    """The window's elements, of one for each in its storage. All of them, if it reads that as another type."""
    return (
        flat.as_strided(window.shape, window.strides, window.offset) if window.dtype is window.storage.dtype else flat
    )


def _is_one_rounding_from(values: Tensor, given: Tensor) -> bool:
    if not is_real(given.dtype):
        return values.dtype == given.dtype and torch.equal(
            *(x.contiguous().view(-1).view(torch.uint8) for x in (values, given))
        )
    ours, theirs = values.double(), given.double()
    finite = theirs.isfinite()
    off = (
        ~((ours - theirs).abs_() <= spacing(theirs, given.dtype)) & (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    )
    if not off.any():
        return True
    scale = scale_of(theirs.masked_fill(~finite, 0), finite)
    return bool(((ours - theirs).abs_() <= FP32_WORK * scale)[off].all())


def _has_few_digits(constant: Tensor) -> bool:
    """As a mask has, or a small whole number. No rounding made such values."""
    values = constant.double().nan_to_num(0.0, 0.0, 0.0)
    is_whole = (values == values.round()) & (values.abs() <= 1 / unit(constant.dtype))
    is_mask = values.abs() >= (1e9 if constant.itemsize >= 4 else torch.inf)
    return bool((is_whole | (values.frexp().mantissa * 16 % 1 == 0) | (is_mask & (values == values.min()))).all())


def _has_the_values(given: Tensor, constant: Tensor) -> bool:
    """Whether an input has the values of a constant, in any order."""
    if not is_real(given.dtype) or given.numel() != constant.numel():
        return False
    first, second = (x.cpu().double().nan_to_num() for x in (given, constant))
    return torch.equal(first, second) or torch.equal(first.sort().values, second.sort().values)
