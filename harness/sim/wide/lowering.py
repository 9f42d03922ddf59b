"""The second way of lowering: FP64 for every float, except on the lines that are asked to round."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from harness.card.batch import Lazy, Padded, Varying
from harness.card.partials import Partials
from harness.card.patches import Patched
from harness.card.values import NUMPY, Data, Partial, Shortcut
from harness.core.dtypes import DataType
from harness.ir.nodes import Apply, Const, Expr, Loc, Program
from harness.ir.op import Trait, Unit
from harness.ir.types import ScalarType, TensorType, TileType
from harness.ops.plan import Plan
from harness.sim.lower import Lowered, Lowering

Meaning = Callable[..., Any]
Wrap = Callable[[Apply, Plan, Meaning], Meaning]  # Takes a statement, its plan and its function. Gives the one to use.
FP64 = np.dtype(np.float64)
_NARROW = {NUMPY[dtype] for dtype in NUMPY if dtype.is_float() and dtype is not DataType.FP64}


def float_type(operand: object) -> DataType | None:
    """The dtype of a float tile or scalar."""
    if isinstance(operand, Expr) and isinstance(operand.type, TileType | ScalarType) and operand.type.dtype.is_float():
        return operand.type.dtype
    return None


def may_round(stmt: Apply) -> bool:
    if stmt.effects.rounds or stmt.op.has(Trait.FILLS):
        return True
    if stmt.op.has(Trait.CONVERTS):
        return decides(stmt)
    return stmt.op.unit not in (Unit.MEMORY, Unit.CONTROL) and any(map(float_type, stmt.results))


def decides(stmt: Apply) -> bool:
    """Whether the least change of a float operand can make a result jump."""
    if stmt.effects.machine or not any(map(float_type, stmt.inputs)):
        return False
    return stmt.op.has(Trait.DECIDES) or _quantises(stmt) or not all(map(float_type, stmt.results))


def _quantises(stmt: Apply) -> bool:
    """A cast to a float of 8 bits or fewer is what the kernel is for, and no accident of its arithmetic."""
    return stmt.op.has(Trait.CONVERTS) and any(float_type(x) and x.type.dtype.get_bit() <= 8 for x in stmt.results)


def data_of(value: Any) -> Data:
    """The elements of a tile or a scalar, valid or not."""
    return value.data if isinstance(value, Partial) else np.asarray(value)


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A tile or a scalar with other data. Anything else, such as an undefined scalar, stays as it is."""
    if isinstance(value, Partial):
        return Partial(convert(value.data), value.valid, value.undef)
    if isinstance(value, float):
        return convert(np.float64(value))
    return convert(value) if isinstance(value, np.ndarray | np.generic) else value


def widened(value: Any, convert: Callable[[Data], Data] | None = None) -> Any:
    if type(value) is tuple:
        return tuple(widened(each, convert) for each in value)
    # A subclass is a patch on a tile that is wide already, and to ask for its data would put it together too soon.
    data = value.data if type(value) is Partial else value
    return mapped(value, convert or _to_fp64) if getattr(data, "dtype", FP64) in _NARROW else value


def _to_fp64(data: Data) -> Data:
    if data.ndim and not any(data.strides):  # A tile that was never written is one element, repeated.
        return np.broadcast_to(np.float64(data.flat[0]), data.shape)
    return data.astype(FP64)


def narrowed(value: Any, dtype: DataType | None) -> Any:
    return value if dtype is None else mapped(value, lambda data: data.astype(NUMPY[dtype]))


def rounded(value: Any, dtype: DataType | None) -> Any:
    return value if dtype is None else mapped(value, lambda data: data.astype(NUMPY[dtype]).astype(FP64))


@dataclass
class Widening:
    """How to lower, and what the lowering and its runs find out."""

    rounding_at: Collection[tuple[str, int]] = ()
    real_constants: bool = False  # As their dtypes hold them, and not as they were written.
    gains: Mapping[float, float] = field(default_factory=dict)  # On constants, by their absolute values.
    wrap: Wrap | None = None
    load: Callable[[Data], Data] | None = None  # Widens what is loaded from a narrow input, if not just by a cast.
    on_bits: set[Loc] = field(default_factory=set)  # Where a value had to be narrowed after all.
    kept_casts: dict[Loc, str] = field(default_factory=dict)
    chained: bool = False
    added_in: dict[Loc, DataType] = field(default_factory=dict)  # The atomic adds that are to round.

    def number(self, value: float) -> np.float64:
        return np.float64(value * self.gains.get(abs(value), 1))


class WrappedLowered(Lowered):
    """As a card computes, but for the ops that `wrap` changes. What has none of those may still run in batches."""

    def __init__(self, program: Program, lowering: Lowering, wrap: Wrap | None) -> None:
        self._wrap, self.has_state = wrap, wrap is not None
        super().__init__(program, lowering)

    def meaning(self, stmt: Apply, plan: Plan) -> Meaning:
        return self._wrapped(stmt, plan, plan.run)

    def _wrapped(self, stmt: Apply, plan: Plan, run: Meaning) -> Meaning:
        wrapped = self._wrap(stmt, plan, run) if self._wrap else run
        if wrapped is not run:
            self.stateful.add(stmt)
        return wrapped


class WideLowered(WrappedLowered):
    def __init__(self, program: Program, lowering: Lowering, widening: Widening) -> None:
        self.widening = widening
        super().__init__(program, lowering, widening.wrap)

    def _may_share(self) -> bool:
        return self.widening.load is None and super()._may_share()

    def number(self, constant: Const) -> object:
        dtype = constant.type.dtype
        if not dtype.is_float():
            return constant.value
        return rounded(self.widening.number(constant.exact), dtype if self.widening.real_constants else None)

    def element(self, dtype: DataType) -> np.dtype[Any]:
        return FP64 if dtype.is_float() else NUMPY[dtype]

    def meaning(self, stmt: Apply, plan: Plan) -> Meaning:
        widening = self.widening
        if plan.directed:
            widening.kept_casts[stmt.loc] = f"rounds in the mode {plan.directed!r}"
        elif _quantises(stmt):
            widening.kept_casts[stmt.loc] = f"rounds to {stmt.results[0].type.dtype}"
        widening.chained |= plan.via is not None
        if stmt.effects.waits:  # It only passes a tile on.
            return plan.wide or plan.run
        if plan.wide:
            run = plan.wide
        elif plan.uses_bits:
            run = self._on_real_dtypes(stmt, plan.run)
        elif any(float_type(each) and isinstance(each.type, TileType) for each in stmt.results):
            run = self._widening_results(stmt, plan.run)
        else:
            run = plan.run
        if stmt.loc in widening.rounding_at and may_round(stmt):
            run = self._rounding(stmt, plan, run)
        return self._wrapped(stmt, plan, run)

    def _widening_results(self, stmt: Apply, run: Meaning) -> Meaning:
        """An input that nothing writes stays narrow in memory, and so does a new tile until here.

        An op that computes a narrow result from wide operands has rounded them, and that is noted.
        """
        on_bits, computes = self.widening.on_bits, not stmt.effects.machine
        load = self.widening.load if stmt.effects.reads else None
        general = run.general if isinstance(run, Shortcut) else run

        def widen(result: Any, inputs: tuple[Any, ...]) -> Any:
            wide = widened(result, load)
            if computes and wide is not result and type(result) is not tuple and any(map(_is_wide, inputs)):
                on_bits.add(stmt.loc)
            return wide

        def call(*inputs: Any) -> Any:
            result = general(*inputs)
            return result if type(result) is np.ndarray and result.dtype is FP64 else widen(result, inputs)

        if not isinstance(run, Shortcut):
            return call
        given = "".join(f"{{{position}}}, " for position in range(len(stmt.inputs)))
        source = f"w if type(w := {run.source}) is Array and w.dtype is {{FP64}} else {{widen}}(w, ({given}))"
        form = run.batched and partial(_widening_batch, run.batched, computes)
        return Shortcut(call, run.plain, source, {**run.constants, "FP64": FP64, "widen": widen}, form)

    def _on_real_dtypes(self, stmt: Apply, run: Meaning) -> Meaning:
        """What FP32 rounding does to the values that a sort passes on is too little to matter."""
        on_bits, dtypes = self.widening.on_bits, [float_type(each) for each in stmt.inputs]
        harmless = DataType.FP32 if stmt.op.has(Trait.DECIDES) else None
        memory = next((each.type.dtype for each in stmt.results if isinstance(each.type, TensorType)), None)

        def call(*inputs: Any) -> Any:
            real = list(map(narrowed, inputs, dtypes))
            for wide, narrow, dtype in zip(inputs, real, dtypes, strict=True):
                if dtype not in (None, harmless) and not _is_same(data_of(wide), data_of(narrow)):
                    on_bits.add(stmt.loc)
            result = run(*real)
            if memory and memory.is_float() and result.data.flags.writeable:  # Stores through this view will round.
                on_bits.add(stmt.loc)
            return result if memory else widened(result)

        return call

    def _rounding(self, stmt: Apply, plan: Plan, run: Meaning) -> Meaning:
        """The statement rounds what it makes, and its constants, as the real one does. Its operands stay wide."""
        types = [float_type(each) for each in stmt.inputs]
        if plan.via or plan.stepwise:
            return lambda *inputs: widened(plan.run(*map(narrowed, inputs, types)))
        if stmt.effects.machine:
            dtype = stmt.effects.rounds[0] if stmt.effects.rounds else None
            if dtype and stmt.effects.reads:
                self.widening.added_in[stmt.loc] = dtype
            return lambda machine, *inputs: run(machine, *(rounded(each, dtype) for each in inputs))
        constants = [dtype if isinstance(each, Const) else None for each, dtype in zip(stmt.inputs, types, strict=True)]
        result = float_type(stmt.results[0]) if len(stmt.results) == 1 else None
        return lambda *inputs: rounded(run(*map(rounded, inputs, constants)), result)


def _widening_batch(form: Meaning, computes: bool, *inputs: Any) -> Any:
    """An op that `computes` a narrow result is run again for each iteration, which notes that."""
    return _widened_batch(form(*inputs), computes)


def _widened_batch(result: Any, computes: bool) -> Any:
    if type(result) is Padded:
        corners = _widened_batch(result.corners, computes)
        return corners if corners is NotImplemented else Padded(corners, result.shape, result.origin, result.undef)
    if type(result) is Lazy:
        return Lazy(result.source, FP64) if result.dtype in _NARROW else result
    if type(result) is Patched:
        return NotImplemented if result.dtype in _NARROW else result
    if type(result) is Partials:
        return NotImplemented if result.stack.dtype in _NARROW else result
    if type(result) is not Varying:
        return result
    if computes:
        tiles = [result.array] if result.is_stacked else result
        return result if all(map(_is_wide, tiles)) else NotImplemented
    return Varying(widened(result.array) if result.is_stacked else list(map(widened, result)))


def _is_wide(value: Any) -> bool:
    return isinstance(value, np.ndarray | Partial) and data_of(value).dtype == FP64


def _is_same(wide: Data, narrow: Data) -> bool:
    return wide.dtype != FP64 or bool(np.array_equal(wide, narrow.astype(FP64), equal_nan=True))
