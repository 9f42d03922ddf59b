"""Records the one run of a golden as a list of torch ops, which `replay` can run again without the user's code.

We record below autograd and `vmap`, so a backward pass, a module or an optimiser is a list of plain ops like any other.
An operand is noted as a window on a storage, which makes views and writes through them need no care. No computed value
is kept. A tensor that no recorded op made is a *constant*, and is copied: a weight of a module, a random draw, a result
of NumPy, or one that was computed beforehand.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.core.source import Place, caller_place
from harness.core.torch_private import copy_on_write, describe_operator, dispatch_mode, without_compiler
from harness.verdict.casting import cast

MOST_OPS = 300_000  # Each takes about a kilobyte.
COPY_ON_WRITE_BYTES = 1 << 24
_SHARES_MEMORY = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}


@dataclass(eq=False, slots=True)
class Storage:
    dtype: torch.dtype  # Complex numbers count as pairs of real ones.
    size: int
    start: Tensor | None = None  # The flat contents of an input or a constant. Never written.
    name: str | None = None  # Of an input.
    last_use: int = sys.maxsize  # The index of the last op that needs it.


class StorageView(NamedTuple):
    """A tensor, as a part of a storage."""

    storage: Storage
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    conjugated: bool

    @property
    def shows_bits(self) -> bool:
        """Whether it reads its storage as another type."""
        return self.dtype is not self.storage.dtype and _real_type(self.dtype) is not self.storage.dtype


@dataclass(eq=False, slots=True)
class TracedOp:
    function: Callable[..., Any]
    name: str  # Without the underscore of the in-place form.
    args: tuple[Any, ...]  # With a `StorageView` for each tensor.
    kwargs: dict[str, Any]
    place: Place
    results: tuple[StorageView, ...] = ()  # The new tensors.
    written: tuple[StorageView, ...] = ()
    # For an op that hands values to Python, such as `item`: those values. For one that shares memory with NumPy: None.
    escaped: Any = None

    @property
    def operands(self) -> list[StorageView]:
        lists = [value if type(value) is list else (value,) for value in (*self.args, *self.kwargs.values())]
        return [each for some in lists for each in some if type(each) is StorageView]

    @property
    def escapes(self) -> bool:
        return not (self.results or self.written)


@dataclass
class Trace:
    ops: list[TracedOp] = field(default_factory=list)
    inputs: dict[str, Storage] = field(default_factory=dict)
    outputs: dict[str, StorageView] = field(default_factory=dict)
    incomplete: str | None = None  # Why it cannot be replayed. It completes "the golden ...".
    numpy_nans: list[Place] = field(default_factory=list)  # The first line on which NumPy computed a NaN, if it did.


def tensors_in(*values: object) -> list[Tensor]:
    """The tensors among the arguments or results of a torch op."""
    lists = [value if isinstance(value, list | tuple) else (value,) for value in values]
    return [each for some in lists for each in some if isinstance(each, Tensor)]


def private_copy(tensor: Tensor) -> Tensor:
    """A huge tensor in memory that torch owns is copied only when one of the two is written."""
    lazy = tensor.nbytes >= COPY_ON_WRITE_BYTES and tensor.untyped_storage().resizable() and tensor.is_cpu
    return copy_on_write(tensor) if lazy else tensor.clone()


def whole_storage(x: Tensor) -> Tensor:
    flat = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
    return flat.view(_real_type(x.dtype)) if x.is_complex() else flat


def _real_type(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


class Tracer:
    """Makes a `Trace` of what is done to `copies`, which start out equal to `inputs`."""

    def __init__(self, inputs: Mapping[str, Tensor], copies: Mapping[str, Tensor]) -> None:
        self.trace, self.active = Trace(), False
        self._storages: WeakKeyDictionary[torch.UntypedStorage, Storage] = WeakKeyDictionary()
        self._lock = threading.Lock()
        for name, x in copies.items():
            storage = Storage(x.dtype, x.numel(), inputs[name].reshape(-1), name)
            self._storages[x.untyped_storage()] = self.trace.inputs[name] = storage

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Here, and in each thread that starts meanwhile. What older threads compute is a constant to us."""
        before = threading.getprofile()

        def on_first_call(*_: object) -> None:
            sys.setprofile(before)
            operators = _Operators(self).__enter__()
            _Functions(operators).__enter__()  # type: ignore[no-untyped-call]

        def note_nan(*_: object) -> None:
            self.trace.numpy_nans = self.trace.numpy_nans or [caller_place()]

        with ExitStack() as stack:
            stack.enter_context(without_compiler())
            if np.geterr()["invalid"] == "warn":
                stack.enter_context(np.errstate(invalid="call", call=note_nan))
            stack.enter_context(_Functions(stack.enter_context(_Operators(self))))
            threading.setprofile(on_first_call)
            self.active = True
            try:
                yield
            finally:
                self.active = False
                threading.setprofile(before)

    def finish(self, outputs: Mapping[str, Tensor]) -> Trace:
        trace = self.trace
        trace.outputs = {name: self._window(x) for name, x in outputs.items()}
        for index, op in enumerate(trace.ops):
            for window in (*op.operands, *op.results):
                window.storage.last_use = index
        for window in trace.outputs.values():
            window.storage.last_use = sys.maxsize
        return trace

    def give_up(self, why: str) -> None:
        self.active, self.trace.incomplete, self.trace.ops = False, why, []

    def begin(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> TracedOp | None:
        """Call it before the op, which may overwrite a constant."""
        try:
            with self._lock:
                noted = {key: self._noted(x) for key, x in kwargs.items()}
                return TracedOp(function, name, tuple(map(self._noted, args)), noted, caller_place())
        except (RuntimeError, NotImplementedError):
            self.give_up(f"gives {name} a tensor that is not dense")
            return None

    def end(self, op: TracedOp, results: list[Tensor], written: list[Tensor], drawn: bool = False) -> None:
        """`drawn` says that the op makes random numbers, which become constants."""
        try:
            with self._lock:
                if drawn:
                    for x in (*results, *written):
                        self._storages.pop(x.untyped_storage(), None)
                    return
                if "out" in op.kwargs:  # The op may have resized it.
                    op.kwargs["out"] = self._noted(written[0])
                op.written = tuple(map(self._window, written))
                if not any(x.untyped_storage() in self._storages for x in results):
                    op.results = tuple(self._window(x, made=True) for x in results)
                if op.results or op.written or not results:  # Or else it only gave a view.
                    self.trace.ops.append(op)
        except (RuntimeError, NotImplementedError):
            self.give_up(f"gets from {op.name} a tensor that is not dense")
        if len(self.trace.ops) > MOST_OPS:
            self.give_up(f"has more than {MOST_OPS:,} ops")

    def _noted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._window(value)
        return list(map(self._noted, value)) if isinstance(value, list | tuple) else value

    def _window(self, x: Tensor, made: bool = False) -> StorageView:
        memory = x.untyped_storage()
        storage = None if made else self._storages.get(memory)
        if storage is None:
            start = None if made else private_copy(whole_storage(x.detach().conj() if x.is_conj() else x.detach()))
            storage = self._storages[memory] = Storage(_real_type(x.dtype), 0, start)
        storage.size = memory.nbytes() // storage.dtype.itemsize
        return StorageView(storage, x.dtype, x.shape, x.stride(), int(x.storage_offset()), x.is_conj())


class _Operators(dispatch_mode()):  # type: ignore[misc]
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer, self.paused = tracer, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tracer = kwargs or {}, self.tracer
        if self.paused or not tracer.active:
            return func(*args, **kwargs)
        operator = describe_operator(func)
        if operator.composite:  # Under inference_mode torch does not take these apart for us.
            with self:
                return func.decompose(*args, **kwargs)
        op = None if operator.aliases else tracer.begin(func, operator.name, args, kwargs)
        result = func(*args, **kwargs)
        if op is None:
            return result
        named = dict(zip(operator.parameters, args, strict=False), **kwargs) if operator.written else {}
        results, written = tensors_in(result), tensors_in(*map(named.get, operator.written))
        if isinstance(result, int | float | complex):
            op.escaped = result
        if results or written or op.escaped is not None:
            tracer.end(op, results, written, operator.draws)
        return result


class _Functions(TorchFunctionMode):
    """Sees what is no op to torch: values that leave it, and our `cast`."""

    def __init__(self, operators: _Operators) -> None:
        super().__init__()
        self.operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self.operators.tracer, kwargs or {}
        if not (tracer.active and (func is cast or func is Tensor.tolist or func in _SHARES_MEMORY)):
            return func(*args, **kwargs)
        self.operators.paused = True
        try:
            op = tracer.begin(func, func.__name__, args if func is cast else args[:1], {})
            result = func(*args, **kwargs)
            if op and func is not cast:
                op.escaped = args[0].detach().clone() if func is Tensor.tolist else None
                tracer.end(op, [], [])
            elif op and result is not args[0]:
                tracer.end(op, [result], [])
            return result
        finally:
            self.operators.paused = False
