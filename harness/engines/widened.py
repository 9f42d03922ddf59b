"""One launch of the embedded engine, again in FP64. It is the `WideKernel` that the verdict asks for."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

from harness.card.host import Resident, to_tensor
from harness.card.memory import View
from harness.card.values import Data
from harness.core.dtypes import DataType
from harness.core.finding import CaseError
from harness.core.specs import TensorSpec
from harness.core.wide import Line, WideRun
from harness.engines.accepting import run_accepting
from harness.ir.nodes import Apply, Const, Param
from harness.ir.op import Trait
from harness.ir.types import TensorType
from harness.ir.walk import statements
from harness.ops.plan import Plan
from harness.sim.listeners import Listener
from harness.sim.run import Control, Executable, Finished, RunOptions
from harness.sim.wide.decisions import RealOperands, SameDecisions, keeping_operands, nudging
from harness.sim.wide.lowering import (
    FP64,
    Meaning,
    WideLowered,
    Widening,
    WrappedLowered,
    decides,
    float_type,
    mapped,
    may_round,
)
from harness.sim.wide.symptoms import Symptoms

# A loop that ends on a float may never end in FP64. A wide run gets this many times the real one's time, and more.
_TIME_FACTOR, _EXTRA_SECONDS = 50, 20.0
_FP32_INPUT = 2.0**-21  # FP32 inputs stand for a few roundings, as every kernel makes those before anything cancels.
_COARSEST_ARITHMETIC = 2.0**-8  # The unit of BF16. Nothing computes in 8 bits.
_NOISE_LENGTH = 1 << 16
_finfo: Any = ml_dtypes.finfo


@dataclass
class WideLaunch:
    executable: Executable
    arguments: Sequence[Any]  # Of the real run.
    scalars: dict[int, float]  # By position, as the case gave them.
    options: RunOptions  # Of the real run.
    seconds: float  # That the real run took.
    outputs: Callable[[Finished], list[tuple[TensorSpec, View]]]
    started: Callable[[], tuple[Widening, WideRun]] | None = None  # Waits for a `plain_run` in another thread.
    gains: Mapping[float, float] = field(default_factory=dict)

    @cached_property
    def _statements(self) -> list[Apply]:
        return [stmt for stmt in statements(self.executable.program) if isinstance(stmt, Apply)]

    @cached_property
    def rounding_lines(self) -> Sequence[Line]:
        return list(dict.fromkeys((stmt.loc.file, stmt.loc.line) for stmt in self._statements if may_round(stmt)))

    @property
    def constants(self) -> Collection[float]:
        written = (x.exact for stmt in self._statements for x in stmt.inputs if isinstance(x, Const) and float_type(x))
        return dict.fromkeys([*map(float, written), *self.scalars.values()])

    @cached_property
    def has_decisions(self) -> bool:
        return any(map(decides, self._statements))

    @cached_property
    def _plain(self) -> tuple[Widening, WideRun]:
        return self.started() if self.started else self.plain_run()

    def plain_run(self, control: Control | None = None) -> tuple[Widening, WideRun]:
        widening = Widening()
        return widening, self._run(widening, control=control)

    @property
    def sorts(self) -> bool:
        return any(stmt.op.has(Trait.SORTS) for stmt in self._statements)

    @property
    def kept_casts(self) -> Sequence[tuple[Line, str]]:
        return list(self._plain[0].kept_casts.items())

    @property
    def has_chained_casts(self) -> bool:
        return self._plain[0].chained

    def run(self, rounding_at: Collection[Line] = ()) -> WideRun:
        return self._run(Widening(set(rounding_at))) if rounding_at else self._plain[1]

    def run_with(self, listener: Listener) -> WideRun:
        """A plain wide run that `listener` hears."""
        return self._run(Widening(), (listener,))

    @cached_property
    def _real_operands(self) -> RealOperands:
        operands: RealOperands = {}
        precision = partial(WrappedLowered, wrap=partial(keeping_operands, operands))
        self._finished(self.arguments, self.options.for_rerun(precision=precision, races=False))
        return operands

    @cached_property
    def _on_same_decisions(self) -> WideRun:
        same = SameDecisions(self._real_operands, measuring=True)
        return replace(self._run(Widening(wrap=same.wrap)), decisions=same.decisions())

    def run_on_same_decisions(self) -> WideRun:
        return self._on_same_decisions if self.has_decisions else self.run()

    def run_with_perturbed_inputs(self, most: float, seed: int) -> WideRun:
        is_held = self.has_decisions and not self.run().on_bits
        wrap = SameDecisions(self._real_operands, measuring=False).wrap if is_held else None
        return self._run(Widening(wrap=wrap, load=partial(_rounded_again, most, seed)))

    def run_with_nudged_decisions(self, size: float, seed: int) -> WideRun:
        inexact = {each.line for each in self.run_on_same_decisions().decisions if each.error}
        return self._run(Widening(wrap=nudging(inexact, size, seed))) if inexact else self.run()

    def run_with_other_bits(self) -> WideRun:
        def wrap(stmt: Apply, plan: Plan, wide: Meaning) -> Meaning:
            if stmt.loc not in self._plain[0].on_bits or stmt.effects.machine:
                return wide
            if any(isinstance(each.type, TensorType) for each in stmt.results):
                raise CaseError(
                    [stmt.loc.finding("unsupported.wide-run", "anything may depend on a view of a tensor's bits")]
                )
            floats = [float_type(each) is not None for each in stmt.inputs]
            return lambda *inputs: wide(
                *(_other(x) if is_float else x for x, is_float in zip(inputs, floats, strict=True))
            )

        return self._run(Widening(wrap=wrap))

    def run_with_real_constants(self) -> WideRun:
        return self._run(Widening(real_constants=True))

    def with_gains(self, gains: Mapping[float, float]) -> WideLaunch:
        return replace(self, gains=gains, started=None)

    def narrow_ops(self, line: Line) -> Sequence[DataType]:
        here = (stmt for stmt in self._statements if stmt.loc == line)
        # By their place in the source: an unrolled loop repeats them.
        return [*{getattr(x.loc, "syntax", x): x.effects.rounds[0] for x in here if x.effects.rounds}.values()]

    def accumulates(self, line: Line) -> bool:
        return Symptoms(self.executable.program, [line]).has_narrow_accumulator()

    def symptoms(self, lines: Collection[Line]) -> dict[Line, str]:
        symptoms = Symptoms(self.executable.program, lines)
        self._run(Widening(wrap=symptoms.watching))
        return symptoms.words()

    def _run(self, widening: Widening, listeners: tuple[Listener, ...] = (), control: Control | None = None) -> WideRun:
        program, widening.gains = self.executable.program, self.gains
        arguments = [self._argument(index, param, widening) for index, param in enumerate(program.entry.params)]
        options = self.options.for_rerun(
            min(self.options.config.case_timeout, _TIME_FACTOR * self.seconds + _EXTRA_SECONDS),
            listeners=listeners,
            precision=partial(WideLowered, widening=widening),
            rounded_sums=widening.added_in,
            races=False,
            control=control,
        )
        finished = self._finished(arguments, options)
        outputs = {spec.name: _tensor(spec, view) for spec, view in self.outputs(finished)}
        return WideRun(outputs, sorted(widening.on_bits))

    def _finished(self, arguments: Sequence[Any], options: RunOptions) -> Finished:
        """A lack of memory says nothing of the kernel, so it must not pass for a run that has gone astray."""
        try:
            return run_accepting(self.executable, arguments, options)
        except CaseError as error:
            if any(each.code == "unsupported.out-of-memory" for each in error.findings):
                raise MemoryError from None
            raise

    def _argument(self, index: int, param: Param, widening: Widening) -> Any:
        """The run widens a written tensor as it copies it. Any other stays narrow, and each load widens its part."""
        given = self.arguments[index]
        if not param.var.type.dtype.is_float():
            return given
        if index in self.scalars:
            return widening.number(self.scalars[index])
        if not widening.load or param.var not in self.executable.program.written:
            return given
        with np.errstate(invalid="ignore"):  # An output from `torch.empty` may hold signalling NaNs.
            if isinstance(given, Resident):
                return replace(given, data=widening.load(given.data))
            return widening.load(given)


def _rounded_again(most: float, seed: int, data: Data) -> Data:
    """An input as FP64, with an error whose root mean square is that of one rounding.

    The error is a factor that depends on the value, since equal values round alike, times one that depends on the
    place, since a sum parts them. Two loads of one tile get the same errors.
    """
    unit = max(min(float(_finfo(data.dtype).eps) / 2, _COARSEST_ARITHMETIC, most), _FP32_INPUT)
    by_value, by_place = _noise(data.dtype, seed)
    keys = _keys(data)
    start = zlib.crc32(keys.flat[:8].tobytes()) % _NOISE_LENGTH
    places = by_place[start : start + data.size] if data.size <= _NOISE_LENGTH else np.resize(by_place, data.size)
    return np.asarray(data.astype(FP64) * (1 + unit * by_value[keys] * places.reshape(data.shape)))


def _keys(data: Data) -> Data:
    """16 bits that stand for each value."""
    bits = data.view(f"u{data.itemsize}")
    return bits if data.itemsize < 4 else (bits ^ (bits >> 16)).astype(np.uint16)


@lru_cache(maxsize=8)
def _noise(dtype: np.dtype[Any], seed: int) -> tuple[Data, Data]:
    """Two tables of random factors, whose products have the root mean square of a rounding, in units.

    Powers of two stay put, as those of a mask or a scale are exact.
    """
    generator = np.random.default_rng(seed)
    by_value = generator.uniform(-0.52, 0.52, 1 << 16)
    with np.errstate(all="ignore"):
        powers = 2.0 ** np.arange(-32, 33)
        by_value[_keys(np.concatenate([powers, -powers]).astype(dtype))] = 0
    return by_value, 1 + generator.uniform(-(3**0.5), 3**0.5, 2 * _NOISE_LENGTH)


def _other(value: Any) -> Any:
    """With another sign, exponent and fraction."""
    return mapped(value, lambda data: data * -3.7)


def _tensor(spec: TensorSpec, view: View) -> torch.Tensor:
    if spec.dtype.is_float():
        return torch.from_numpy(view.data.astype(FP64, copy=not view.data.flags.writeable))
    return to_tensor(view.data, spec.dtype.torch_dtype)
