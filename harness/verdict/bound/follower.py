"""Follows a golden op by op and keeps its budget. The golden computes exactly what it would without us."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.core.torch_private import Operator, describe_operator, dispatch_mode
from harness.verdict.bound.budget import ErrorBudget, GoldenOp, is_plain
from harness.verdict.bound.rules import rule_for
from harness.verdict.casting import cast
from harness.verdict.formats import is_real
from harness.verdict.memory import memory_errors
from harness.verdict.replay import REFUSALS, Replay
from harness.verdict.trace import Trace, TracedOp, tensors_in

MOST_TINY_OPS = 20_000  # Each costs us about 0.1 ms, however few elements it has.

# Ops that only move data. The same op moves the errors, if its arguments of the names in _DATA are replaced.
_MOVES = """cat stack index _unsafe_index index_select gather take embedding index_put _index_put_impl index_copy
    index_fill scatter masked_fill masked_scatter masked_select where repeat flip roll tril triu constant_pad_nd fill
    zero slice_scatter select_scatter diagonal_scatter diag_embed im2col reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d""".split()  # noqa: SIM905
_DATA = {"self", "tensors", "src", "source", "values", "value", "other", "weight"}
_CONVERSIONS = ("clone", "_to_copy", "copy")
_CONSTANTS = """empty empty_like empty_strided new_empty zeros zeros_like new_zeros ones ones_like new_ones eye
    full full_like new_full scalar_tensor arange""".split()  # noqa: SIM905


class TooLong(Exception):
    """Ends a replay early."""


class _Ops(dispatch_mode()):  # type: ignore[misc]
    def __init__(self, budget: ErrorBudget) -> None:
        super().__init__()
        self.budget = budget
        self.paused = False
        self._tiny_ops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = describe_operator(func), kwargs or {}
        if op.composite and not self.paused:  # The steps of a rule come whole.
            with self:
                return func.decompose(*args, **kwargs)
        if self.paused or op.aliases:
            return func(*args, **kwargs)
        arguments = dict(zip(op.parameters, args, strict=False), **kwargs)
        accumulates = arguments.get("accumulate") or arguments.get("reduce")
        if op.name in _CONVERSIONS or op.name in _CONSTANTS or (op.name in _MOVES and not accumulates):
            result = func(*args, **kwargs)
            self._record(op, result, lambda first: self._moved(func, op, arguments, first))
            return result
        if op.written == ("self",):
            arguments = self._before_write(arguments)
        result = func(*args, **kwargs)
        self._record(op, result, lambda first: self._computed(op, func, arguments, first))
        return result

    def _record(self, op: Operator, result: Any, rule: Callable[[Tensor], Tensor | None]) -> None:
        for position, x in enumerate(tensors_in(result)):
            try:
                with memory_errors():
                    squares = rule(x) if position == 0 else _unseen(x)
                if not op.written:
                    self.budget.create(x, squares)
                elif squares is not _IN_PLACE:
                    self.budget.write(x, squares)
            except REFUSALS:
                (self.budget.write if op.written else self.budget.create)(x, _unseen(x))

    def _before_write(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Copy the operand that an in-place op is about to destroy."""
        target = arguments["self"]
        if not isinstance(target, Tensor):
            return arguments
        copy, squares = target.clone(), self.budget.read(target)
        self.budget.create(copy, None if squares is None else squares.clone())
        return {name: copy if x is target else x for name, x in arguments.items()}

    def _stored(self, value: Any, like: Tensor) -> Tensor | None:
        """The entry of a Python number that is put in a tensor. Unless it is plain, Python may have computed it."""
        exact = not is_real(like.dtype) or value == 0 or not math.isfinite(value) or is_plain(value)
        return None if exact else _unseen(like)

    def _moved(self, func: Any, op: Operator, arguments: dict[str, Any], result: Tensor) -> Tensor | None:
        budget = self.budget
        if op.name in _CONSTANTS:
            numbers = [arguments[name] for name in ("fill_value", "s", "start", "step") if name in arguments]
            return next((e for x in numbers if (e := self._stored(x, result)) is not None), None)
        if op.name in _CONVERSIONS:
            squares = budget.converted(arguments.get("src", arguments["self"]), result.dtype)
            return None if squares is None else squares.clone()

        def entry(x: Any) -> Tensor | None:
            return budget.converted(x, result.dtype) if isinstance(x, Tensor) else self._stored(x, result)

        data = {name: x if name == "tensors" else [x] for name, x in arguments.items() if name in _DATA}
        entries = {name: [entry(x) for x in xs] for name, xs in data.items()}
        doubt = budget.carried(arguments["condition"]) if op.name == "where" else None
        if doubt is None and all(e is None for es in entries.values() for e in es):
            return _IN_PLACE if op.written == ("self",) and budget.is_exact(result) else None
        replaced = {name: x for name, x in arguments.items() if name == "self" or name not in op.written}
        for name, xs in data.items():
            errors = [_errors_of(x, e) for x, e in zip(xs, entries[name], strict=True)]
            replaced[name] = errors if name == "tensors" else errors[0]
        if op.written == ("self",):
            replaced["self"] = budget.writable(result)
            _call(func, op, replaced)
            return _IN_PLACE
        squares = _functional(op, func, replaced)
        if doubt is not None:  # The kernel may take the other side.
            gap = (arguments["self"].double() - arguments["other"].double()).square().nan_to_num(0.0, 0.0)
            squares = torch.where(doubt > 0, squares.abs() + doubt * gap, squares)
        return squares

    def _computed(self, op: Operator, func: Any, arguments: dict[str, Any], result: Tensor) -> Tensor | None:
        operands = [x for x in arguments.values() if isinstance(x, Tensor)]
        if not is_real(result.dtype) and all(self.budget.read(x) is None for x in operands):
            return None
        if not operands:
            return _unseen(result)
        self._tiny_ops += max(x.numel() for x in operands) < 256
        if self._tiny_ops > MOST_TINY_OPS:
            raise TooLong
        arguments = {name: x for name, x in arguments.items() if name == "self" or name not in op.written}

        def again(**changed: Tensor) -> Tensor:
            return _functional(op, func, {**arguments, **changed})

        squares = rule_for(op.name, op.pointwise)(
            GoldenOp(self.budget, op.name, arguments, result, again, self._follow)
        )
        # An infinity has no error, and a zero that multiplies one passes none on.
        return None if squares is None else squares.nan_to_num(0.0, 0.0, 0.0)

    def _follow(self, steps: Callable[[], Tensor]) -> Tensor | None:
        with self:
            result = steps()
        return self.budget.carried(result)


_IN_PLACE = torch.empty(0)  # A rule's answer when it has updated the budget itself.


def _unseen(x: Tensor) -> Tensor | None:
    return torch.tensor(math.nan, dtype=torch.float64) if is_real(x.dtype) else None


def _errors_of(x: Any, squares: Tensor | None) -> Any:
    """An argument like `x` that holds its errors."""
    if not isinstance(x, Tensor):
        return 0.0 if squares is None else math.nan
    return (torch.zeros((), dtype=torch.float64) if squares is None else squares).expand(x.shape)


def _call(func: Any, op: Operator, arguments: dict[str, Any]) -> Any:
    positional = [x for name, x in arguments.items() if name not in op.keywords]
    return func(*positional, **{name: x for name, x in arguments.items() if name in op.keywords and name != "dtype"})


def _functional(op: Operator, func: Any, arguments: dict[str, Any]) -> Tensor:
    """The first result of the form of the op that writes to none of its arguments."""
    return tensors_in(_call(getattr(torch.ops.aten, op.name) if op.written else func, op, arguments))[0]


class _Followed(Replay):
    """Shows our `cast` to the budget as one rounding, and not as the ops that make it."""

    def __init__(self, trace: Trace, ops: _Ops) -> None:
        super().__init__(trace)
        self.ops = ops

    def apply(self, op: TracedOp, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if op.function is not cast:
            return super().apply(op, args, kwargs)
        budget, self.ops.paused = self.ops.budget, True
        try:
            result = cast(*args)
            squares = budget.converted(args[0], result.dtype, lambda values: cast(values, *args[1:]))
            budget.create(result, None if squares is None else squares.clone())
            return result
        finally:
            self.ops.paused = False


def follow(trace: Trace, budget: ErrorBudget) -> dict[str, Tensor]:
    """Replays the golden, and gives the outputs, whose errors are then in `budget`. Empty if it cannot be followed."""
    try:
        with torch.no_grad(), memory_errors(), _Ops(budget) as ops:
            return _Followed(trace, ops).run()
    except (TooLong, *REFUSALS):
        return {}
