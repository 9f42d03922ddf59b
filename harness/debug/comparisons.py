"""Finds the tensor that a script expects of a kernel, by seeing what the script compares the output with.

A torch function mode looks at each comparison and subtraction. An operand stands for an
output if it lies in that output's memory, or in a copy of the output or of a part of it. Memory is known by its
address, which may be reused or overwritten, so an operand counts only if it really holds what the kernel gave.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.core.source import Place, caller_place, is_ours, is_users
from harness.core.torch_private import function_modes, without_function_modes
from harness.debug.kept import exported
from harness.debug.torch_log import TorchLog, address_of, is_plain
from harness.verdict.trace import tensors_in

_MAX_ADDRESSES = 256  # Of the copies that are remembered.
_MAX_EXPECTATIONS = 4  # For one output.
_SAMPLED = 16


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT_TESTS = _names("equal eq ne not_equal array_equal")
_CLOSE_TESTS = _names("allclose isclose")
_DIFFERENCES = _names(
    """sub rsub isub subtract div truediv divide dist dot cosine_similarity pairwise_distance mse_loss l1_loss
    smooth_l1_loss huber_loss"""
)
_COMPARISONS = _EXACT_TESTS | _CLOSE_TESTS | _DIFFERENCES
# These leave each element in its place.
_CONVERSIONS = _names("to type type_as float double half bfloat16 int long clone contiguous nan_to_num")
# These give some elements of their first operand, in any order.
_SELECTIONS = _names("getitem reshape reshape_as flatten ravel index_select masked_select gather flip roll")
_JOINS = _names("cat concat concatenate stack")
_EXPORTS = _names("numpy array")
_READS = _names("max min amax amin sum mean norm abs lt le gt ge any all tolist item")
_WATCHED = _COMPARISONS | _READS | _CONVERSIONS | _SELECTIONS | _JOINS | _EXPORTS
_HANDS_OVER = _EXPORTS | _names("data_ptr dlpack storage untyped_storage")
# The calls that may write their first operand, now or later.
_WRITES = re.compile(
    rf"\w*[a-z0-9]_(\.\w+)?|__(setitem|i(add|sub|mul|\w*div|mod|pow|and|x?or|[lr]shift))__|_*({'|'.join(_HANDS_OVER)})_*"
)

Selection = Tensor | slice  # Of a flat tensor.
_ALL = slice(None)


@dataclass(eq=False)
class Expectation:
    """What some elements of an output were compared with."""

    values: Tensor  # Flat, and FP32 or FP64. NaN where nothing was compared.
    place: Place
    agreed: bool  # The script's own test found most of the elements equal, or close.
    measured: bool  # The script measured how far apart they are.
    is_output: bool  # The values are those of another call.


@dataclass(eq=False)
class WatchedOutput:
    values: Tensor  # Flat, as the kernel gave them.
    undefined: Tensor | None
    expectations: list[Expectation] = field(default_factory=list)
    was_read: bool = False  # The script has looked at its values.

    def is_held_by(self, tensor: Tensor, places: Selection) -> bool:
        """Whether the flat `tensor` has the output's elements at `places`, converted to its own dtype."""
        own = self.values[places].to(tensor.dtype)
        same = (own == tensor) | (own != own)
        return bool((same if self.undefined is None else same | self.undefined[places]).all())

    def expect(self, places: Selection, new: Expectation) -> None:
        """Parts that are compared one by one add up to one expectation, unless they contradict each other."""
        values = new.values
        for each in self.expectations:
            held = each.values[places]
            if each.is_output == new.is_output and ((held == values) | held.isnan() | values.isnan()).all():
                each.values = each.values.to(torch.promote_types(held.dtype, values.dtype))
                each.values[places] = held.where(values.isnan(), values).to(each.values.dtype)
                each.agreed, each.measured = each.agreed or new.agreed, each.measured or new.measured
                return
        with torch.inference_mode(False):  # It may be added to outside that mode.
            new.values = torch.full(self.values.shape, torch.nan, dtype=values.dtype, device="cpu")
        new.values[places] = values
        self.expectations[_MAX_EXPECTATIONS - 1 :] = [new]


@dataclass(frozen=True)
class _StridedView:
    """Where the elements of a view lie in its memory."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    is_contiguous: bool

    @classmethod
    def of(cls, tensor: Tensor) -> _StridedView:
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.is_contiguous())

    def positions(self) -> Tensor:
        found = torch.tensor(self.offset, device="cpu")
        for extent, stride in zip(self.shape, self.strides, strict=True):
            found = found.unsqueeze(-1) + torch.arange(extent, device="cpu") * stride
        return found


@dataclass(eq=False)
class _OutputCopy:
    """Memory that holds the whole of an output from `offset` on, or else the elements that `table` lists."""

    output: WatchedOutput
    offset: int = 0
    table: Callable[[], Tensor] | None = None  # For each position in this memory, a flat place in the output, or -1.

    def is_whole(self, view: _StridedView) -> bool:
        same_size = np.prod(view.shape) == len(self.output.values)
        return self.table is None and view.is_contiguous and view.offset == self.offset and bool(same_size)

    def places(self, view: _StridedView) -> Tensor:
        """For each element of a view of this memory, its flat place in the output, or -1."""
        positions = view.positions() - self.offset
        inside = (positions >= 0) & (positions < len(self.table() if self.table else self.output.values))
        return (self.table()[positions * inside] if self.table else positions).where(inside, -1)


def _repeat(func: Any, rest: Sequence[Any], kwargs: dict[str, Any], first: Any) -> Any:
    return func(first, *rest, **kwargs)


def _users_place() -> Place | None:
    """The line that makes the present call. None if the harness makes it, as the verdict on a case does."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if is_users(file) or file.startswith("<"):
            return file, line
        if is_ours(file) and file != __file__:
            return None
    return caller_place()


def _agreed(name: str, result: Any) -> bool:
    if name not in _EXACT_TESTS | _CLOSE_TESTS or result is NotImplemented:
        return False
    share = float(torch.as_tensor(result).float().mean())
    return share < 0.5 if name in ("ne", "not_equal") else share > 0.5


class Comparisons(TorchFunctionMode):
    """Notes on each output that it watches what that output is compared with. It changes no value."""

    def __init__(self, before_write: Callable[[Tensor], None]) -> None:
        """`before_write` is told of each tensor that a call is about to write, or to hand to something that may."""
        super().__init__()
        self._before_write = before_write
        self.log = TorchLog()
        self._is_stopped = False
        self._outputs: list[WatchedOutput] = []
        self._copies: OrderedDict[int, list[_OutputCopy]] = OrderedDict()  # By address.

    @property
    def is_on(self) -> bool:
        """In this thread."""
        return self in function_modes()

    def start(self) -> None:
        """Start watching this thread, unless the script is in a mode of its own, whose end would remove ours."""
        if all(type(mode).__name__ == "DeviceContext" for mode in function_modes()):
            self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        """Stop watching. In other threads the mode stays on torch's stack, and does nothing."""
        self._is_stopped, self._before_write = True, lambda _: None  # So that no cycle keeps the calls' tensors.
        if function_modes()[-1:] == [self]:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def watch(self, output: WatchedOutput, callers: Tensor) -> None:
        """`callers` is the tensor that the output was copied back to."""
        self._outputs.append(output)
        offset = int(callers.storage_offset())
        others = [
            copy for copy in self._copies.get(address_of(callers), ()) if not copy.table and copy.offset != offset
        ]
        self._remember(callers, [*others, _OutputCopy(output, offset)])

    def forget(self, output: WatchedOutput) -> None:
        self._outputs.remove(output)
        kept = ((key, [each for each in copies if each.output is not output]) for key, copies in self._copies.items())
        self._copies = OrderedDict((key, copies) for key, copies in kept if copies)

    def _remember(self, tensor: Tensor, copies: list[_OutputCopy]) -> None:
        self._copies[address_of(tensor)] = copies
        self._copies.move_to_end(address_of(tensor))
        if len(self._copies) > _MAX_ADDRESSES:
            self._copies.popitem(last=False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._is_stopped:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if kwargs or _WRITES.fullmatch(name):
            self._announce_writes(name, args, kwargs)
        name = name.strip("_")
        if not self.log.is_full and (place := _users_place()):
            call = partial(self.log.call, func, args, kwargs, place)
        else:
            call = partial(func, *args, **kwargs)
        if name in _COMPARISONS:
            return self.compare(name, call, [*args, *kwargs.values()][:2])
        result = call()
        if name not in _WATCHED:
            return result
        with suppress(RuntimeError, IndexError):  # Inside `vmap` or `torch.compile` a tensor has no memory.
            if name in _EXPORTS and is_plain(args[0]) and any(self._parts(args[0])):
                result = result.view(_WatchedArray)
                result.comparisons = self
            elif name in _READS:
                for copy in self._copies.get(address_of(args[0]), ()) if args and is_plain(args[0]) else ():
                    copy.output.was_read = True
            elif args and is_plain(result):
                self._follow(name, partial(_repeat, func, args[1:], kwargs), args[0], result)
        return result

    def _announce_writes(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        first = args[:1] if _WRITES.fullmatch(name) or kwargs.get("inplace") else ()
        for tensor in filter(is_plain, tensors_in(*first, kwargs.get("out"))):
            with suppress(RuntimeError):  # Inside `vmap` a tensor has no memory.
                self._before_write(tensor)
                if name.strip("_") in _HANDS_OVER:
                    exported(tensor)

    def compare(self, name: str, call: Callable[[], Any], operands: Sequence[Any]) -> Any:
        """Makes the call, which compares or subtracts the two `operands`."""
        __tracebackhide__ = True
        found = []
        if len(operands) == 2 and all(map(is_plain, operands)) and operands[0].shape == operands[1].shape:
            with suppress(RuntimeError, IndexError):  # As above; or an index has changed since it selected a copy.
                for own, other in (operands, operands[::-1]):
                    for output, places, taken in self._parts(
                        own.detach(), by_value=address_of(other) not in self._copies
                    ):
                        dtype = torch.float32 if other.is_floating_point() and other.itemsize <= 4 else torch.float64
                        values = other.detach().reshape(-1)[taken].to(dtype, copy=True)  # The call may work in place.
                        is_output = any(self._parts(other.detach(), by_value=False))
                        found.append((output, places, values, is_output))
        result = call()
        for output, places, values, is_output in found if found and _users_place() else ():
            measured = name not in _EXACT_TESTS
            output.expect(places, Expectation(values, caller_place(), _agreed(name, result), measured, is_output))
        return result

    def _parts(self, tensor: Tensor, by_value: bool = True) -> Iterator[tuple[WatchedOutput, Selection, Selection]]:
        """Each output of which the tensor has elements, their places in that output, and those in the tensor."""
        view, is_found = _StridedView.of(tensor), False
        for copies in (self._copies.get(address_of(tensor), ()), self._equal_outputs(tensor) if by_value else ()):
            for copy in () if is_found else copies:
                places: Selection = _ALL
                taken: Selection = _ALL
                if not copy.is_whole(view):
                    every = copy.places(view).reshape(-1)
                    taken = (every >= 0).nonzero().reshape(-1)
                    places = every[taken]
                held = tensor.reshape(-1)[taken]
                if len(held) and copy.output.is_held_by(held, places):
                    is_found = True
                    yield copy.output, places, taken

    def _equal_outputs(self, tensor: Tensor) -> Iterator[_OutputCopy]:
        """The newest output that equals the tensor's whole memory, which was then copied where we could not see."""
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        for output in reversed(self._outputs):
            if len(output.values) == size:
                memory, sample = tensor.detach().as_strided([size], [1], 0), slice(None, None, size // _SAMPLED + 1)
                if output.is_held_by(memory[sample], sample) and output.is_held_by(memory, _ALL):
                    yield _OutputCopy(output)
                    return

    def _follow(self, name: str, again: Callable[[Any], Tensor], first: Any, result: Tensor) -> None:
        """Notes which elements of outputs a new tensor was copied from. `again` repeats the call on another operand."""
        sources = list(first) if name in _JOINS else [first]
        if not all(map(is_plain, sources)) or address_of(result) in map(address_of, sources):
            return
        views, made = [_StridedView.of(each) for each in sources], _StridedView.of(result)
        size = result.untyped_storage().nbytes() // result.itemsize

        def table(position: int, copy: _OutputCopy, repeat: Callable[[Any], Tensor] | None) -> Tensor:
            places = [torch.full(tuple(view.shape), -1, device="cpu") for view in views]
            places[position] = copy.places(views[position])
            moved = repeat(places if name in _JOINS else places[0]) if repeat else places[0]
            return torch.full([size], -1, device="cpu").index_put_((made.positions(),), moved)

        copies = [
            _OutputCopy(copy.output)
            if name in _CONVERSIONS and copy.is_whole(views[0]) and made.is_contiguous
            else _OutputCopy(
                copy.output, 0, cache(partial(table, position, copy, None if name in _CONVERSIONS else again))
            )
            for position, source in enumerate(sources)
            for copy in self._copies.get(address_of(source), ())
        ]
        if copies:
            self._remember(result, copies)
        else:  # The address may be that of a copy which has been freed.
            self._copies.pop(address_of(result), None)


def _as_tensor(value: Any) -> Any:
    """A NumPy array as a view of its whole memory."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu" or not value.dtype.isnative:
        return value
    owner: Any = value
    while isinstance(owner.base, np.ndarray | Tensor) and not isinstance(owner := owner.base, Tensor):
        pass
    if min(value.strides, default=0) < 0 or owner.itemsize != value.itemsize or not value.flags.writeable:
        return torch.from_numpy(np.array(value))
    whole = owner.detach() if isinstance(owner, Tensor) else torch.from_numpy(np.asarray(owner))
    offset = (value.ctypes.data - address_of(whole)) // value.itemsize
    return whole.as_strided(value.shape, [stride // value.itemsize for stride in value.strides], offset)


def _unwatched(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_unwatched, value))
    return np.asarray(value) if isinstance(value, _WatchedArray) else value


class _WatchedArray(np.ndarray[Any, Any]):
    """What `.numpy()` gives of an output. NumPy has no modes, so the array itself reports its comparisons."""

    comparisons: Comparisons | None

    def __array_finalize__(self, source: Any) -> None:
        self.comparisons = getattr(source, "comparisons", None)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._call(ufunc.__name__ if method == "__call__" else "", getattr(ufunc, method), args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__ in _COMPARISONS:
            return self._call(func.__name__, func, args, kwargs)
        return super().__array_function__(func, types, args, kwargs)

    def _call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        call = partial(func, *map(_unwatched, args), **{key: _unwatched(each) for key, each in kwargs.items()})
        if not (self.comparisons and name in _COMPARISONS):
            return call()
        with without_function_modes():  # Our own torch calls are none of the script's.
            return self.comparisons.compare(name, call, [_as_tensor(each) for each in args[:2]])

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)
