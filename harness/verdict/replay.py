"""Runs the trace of a golden again: as it ran, or wide, which means in FP64 with its narrowing casts taken out.

A subclass disturbs or watches the run by overriding `apply`. A replay never writes to the trace's inputs or constants.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness.core.dtypes import DataType
from harness.core.torch_private import describe_operator
from harness.verdict.casting import cast, is_directed, to_float
from harness.verdict.formats import is_real
from harness.verdict.memory import memory_errors
from harness.verdict.trace import Storage, StorageView, Trace, TracedOp, private_copy, tensors_in, whole_storage

# What an op raises when it cannot take FP64 operands, or when other decisions have changed a shape.
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError, ArithmeticError)

_LARGE = 1 << 22  # Elements. A larger input is widened only in the parts that an op computes with.
_PICKS = {"index", "_unsafe_index", "index_select", "gather", "embedding", "clone"}
CONVERSIONS = {"_to_copy", "copy", "cast"}
_TO_WHOLE = {"round", "floor", "ceil", "trunc"}
# Ops that jump, though they give floats.
_JUMPS = _TO_WHOLE | {"frac", "sign", "sgn", "copysign", "heaviside", "threshold", "hardshrink", "fmod", "remainder"}
_JUMPS |= {"floor_divide", "threshold_backward", "hardtanh_backward", "leaky_relu_backward"}


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype is torch.complex64 or (dtype is not torch.float64 and is_real(dtype))


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_complex or is_real(dtype)


def _widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def keeps_its_rounding(op: TracedOp) -> bool:
    """A cast to a float of 8 bits, or one that rounds in one direction, is logic, as a cast to an integer is."""
    if op.name not in CONVERSIONS or not is_real(dtype := (op.results or op.written)[0].dtype):
        return False
    return dtype.itemsize == 1 or (op.name == "cast" and is_directed(op.args[2], dtype))


def _only_widens(op: TracedOp) -> bool:
    """Whether it is a conversion, such as `float()` of BF16, that changes no value and does nothing else."""
    if op.name != "_to_copy" or op.kwargs.keys() != {"dtype"}:
        return False
    source, target = op.args[0].dtype, op.results[0].dtype
    return is_real(source) and is_real(target) and target.itemsize > max(source.itemsize, 2)


def jumps(op: TracedOp) -> bool:
    """Whether the least change of an operand can make a float result jump."""
    rounds = op.name in _JUMPS or op.name.startswith("fake_quantize") or op.kwargs.get("rounding_mode")
    return bool(rounds) or keeps_its_rounding(op)


def decides(op: TracedOp) -> bool:
    """Whether it turns floats into a decision, such as an integer, an order or a quantised value."""
    if op.name.endswith("_like") or op.name.startswith("new_") or not any(is_real(x.dtype) for x in op.operands):
        return False
    return jumps(op) or not all(is_float(x.dtype) for x in op.results or op.written)


def snapped(x: Tensor) -> Tensor:
    """FP64 rounded to 40 bits. Two ways to compute what is exactly a tie then give the same side of it."""
    if x.dtype != torch.float64:
        return x
    return ((x.detach().view(torch.int64) + (1 << 12)) & -(1 << 13)).view(torch.float64)


class Replay:
    """The golden as it ran."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.held: dict[Storage, Tensor] = {}  # For each storage, some tensor on the memory that stands for it.
        self._private: set[Storage] = set()  # The inputs and constants that have been copied, to be written.

    def run(self) -> dict[str, Tensor]:
        """The outputs. Raises one of `REFUSALS`."""
        for _ in self.steps():
            pass
        return {name: self.read(window) for name, window in self.trace.outputs.items()}

    def steps(self) -> Iterator[tuple[TracedOp, list[Any], dict[str, Any], Any]]:
        """Runs the ops in turn, and gives each with its arguments and its result."""
        for index, op in enumerate(self.trace.ops):
            for window in op.written:
                self.prepare_to_write(window)
            if op.escapes:
                self.escape(op)
            else:
                args, kwargs = self.arguments(op)
                result = self.apply(op, args, kwargs)
                for window, x in zip(op.results, tensors_in(result), strict=False):
                    self._keep(window, x)
                yield op, args, kwargs, result
            for window in (*op.operands, *op.results):
                if window.storage.last_use == index:
                    self.held.pop(window.storage, None)

    def apply(self, op: TracedOp, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = op.function(*args, **kwargs)
        return result.zero_() if "empty" in op.name else result

    def escape(self, op: TracedOp) -> None:
        """The golden hands values to Python or to NumPy here."""

    def arguments(self, op: TracedOp) -> tuple[list[Any], dict[str, Any]]:
        return [self.argument(op, x) for x in op.args], {key: self.argument(op, x) for key, x in op.kwargs.items()}

    def argument(self, op: TracedOp, value: Any) -> Any:
        if type(value) is StorageView:
            return self.read(value)
        return [self.argument(op, x) for x in value] if type(value) is list else value

    def read(self, window: StorageView) -> Tensor:
        memory = self.memory(window.storage)
        if window.shows_bits or window.dtype.is_complex != memory.is_complex():
            memory = self._viewed_as(whole_storage(memory), window)
        x = memory.as_strided(window.shape, window.strides, window.offset)
        return x.conj() if window.conjugated else x

    def _viewed_as(self, flat: Tensor, window: StorageView) -> Tensor:
        if window.shows_bits:
            flat, dtype = flat.to(window.storage.dtype), window.dtype
        else:
            flat = flat.to(window.storage.dtype) if flat.itemsize < window.storage.dtype.itemsize else flat
            dtype = flat.dtype.to_complex() if window.dtype.is_complex else flat.dtype
        spare = len(flat) % max(dtype.itemsize // flat.itemsize, 1)
        return flat[: len(flat) - spare].view(dtype)

    def memory(self, storage: Storage) -> Tensor:
        if storage not in self.held:
            assert storage.start is not None
            self.held[storage] = storage.start
        return self.held[storage]

    def prepare_to_write(self, window: StorageView) -> None:
        storage = window.storage
        if storage.start is not None and storage not in self._private:
            self._private.add(storage)
            if self.memory(storage) is storage.start:
                self.held[storage] = storage.start.clone()

    def _keep(self, window: StorageView, x: Tensor) -> None:
        """Later windows count on the layout that the result had in the real run."""
        if x.shape != window.shape:
            raise ValueError("the replay has left the path of the golden")
        size = window.storage.size // (1 + x.is_complex())
        if x.stride() != window.strides or x.storage_offset() or x.untyped_storage().nbytes() < size * x.itemsize:
            memory = x.new_zeros(size)
            memory.as_strided(window.shape, window.strides, window.offset).copy_(x)
            x = memory
        self.held[window.storage] = x


class WideReplay(Replay):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        # The largest relative difference between a value that Python was handed in the real run and its value here.
        self.drift = 0.0

    def run(self) -> dict[str, Tensor]:
        return {name: x.double() if is_real(x.dtype) else x for name, x in super().run().items()}

    def memory(self, storage: Storage) -> Tensor:
        memory = super().memory(storage)
        if memory is storage.start and storage.size <= _LARGE and is_narrow(memory.dtype):
            memory = self.held[storage] = memory.double()
        return memory

    def prepare_to_write(self, window: StorageView) -> None:
        super().prepare_to_write(window)
        storage, memory = window.storage, self.memory(window.storage)
        dtype = torch.float64 if is_real(storage.dtype) and not window.shows_bits else storage.dtype
        if memory.dtype != (dtype.to_complex() if memory.is_complex() else dtype):
            self.held[storage] = whole_storage(memory).to(dtype)

    def argument(self, op: TracedOp, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _widest(value) if is_narrow(value) and op.name != "cast" else value
        x = super().argument(op, value)
        if type(value) is not StorageView or not is_narrow(x.dtype) or op.name in _PICKS or value in op.written:
            return x
        return x if _only_widens(op) else x.to(_widest(x.dtype))

    def arguments(self, op: TracedOp) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = super().arguments(op)
        dtype = op.results[0].dtype if op.results else torch.bool
        if is_narrow(dtype) and op.name != "cast" and not any(is_float(x.dtype) for x in op.operands):
            # Torch would give the result its default dtype.
            if "dtype" in describe_operator(op.function).keywords:
                kwargs["dtype"] = _widest(dtype)
            else:
                args = [x.double() if isinstance(x, Tensor) else x for x in args]
        return args, kwargs

    def apply(self, op: TracedOp, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if op.name == "cast":
            return _wide_cast(op, *args[:3])
        if _only_widens(op) and is_narrow(args[0].dtype) and args[0].numel() > _LARGE:
            # It stays narrow as a large input does, and may share that input's memory: a write would widen it first.
            is_an_input = self.held[op.args[0].storage] is op.args[0].storage.start
            return args[0] if is_an_input else private_copy(args[0])
        target = (op.results or op.written)[0].dtype
        if op.name in CONVERSIONS and (not is_float(target) or keeps_its_rounding(op)):
            source = int(op.name == "copy")
            args[source] = snapped(args[source])
            if is_real(target):
                args[source] = to_float(args[source].double(), target, "rint").double()
        elif op.name in _TO_WHOLE:
            args[0] = args[0].copy_(snapped(args[0])) if op.args[0] in op.written else snapped(args[0])
        return super().apply(op, args, kwargs)

    def escape(self, op: TracedOp) -> None:
        if op.escaped is None:
            return
        args, kwargs = self.arguments(op)
        wide = args[0] if isinstance(op.escaped, Tensor) else op.function(*args, **kwargs)
        ours, theirs = (torch.as_tensor(x, dtype=torch.complex128).detach().cpu() for x in (wide, op.escaped))
        if ours.numel():
            size = torch.maximum(theirs.abs(), theirs.abs().median())
            self.drift = max(self.drift, float(((ours - theirs).abs() / size).nan_to_num(0.0, 1.0).max()))


def _wide_cast(op: TracedOp, x: Tensor, dtype: DataType | torch.dtype, mode: str | int) -> Tensor:
    if not is_real(op.results[0].dtype):
        return cast(snapped(x), dtype, mode)
    return cast(snapped(x), dtype, mode).double() if keeps_its_rounding(op) else x.to(torch.float64, copy=True)


def attempt(replay: Replay) -> dict[str, Tensor]:
    """The outputs, or none if the replay fails."""
    try:
        with torch.no_grad(), memory_errors():
            return replay.run()
    except REFUSALS:
        return {}


def only_moves(op: TracedOp) -> bool:
    if op.name in CONVERSIONS:
        return op.operands[-1].dtype is (op.results or op.written)[0].dtype
    moves = ("index", "index_select", "index_put", "gather", "embedding", "clone", "cat", "stack", "where", "flip")
    return op.name in moves or op.name.endswith("_like") or op.name.startswith("new_") or not op.operands
