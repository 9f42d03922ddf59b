"""Gives a script a golden, so that its kernel can be lined up: the torch calls that made the tensor that it expected.

While the script runs, each of its torch calls is only noted. After a failure they are run again: first to find the
expected tensor among their results, and then as the golden of a case, with just the calls that lead to that tensor.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from harness.core.finding import CaseError
from harness.core.inputs import preserving_generators, same_bits
from harness.core.source import Place
from harness.core.specs import TensorSpec
from harness.core.torch_private import viewed_tensor
from harness.debug.rerun import CutShort
from harness.verdict import Reference, run_golden
from harness.verdict.trace import tensors_in

MAX_CALLS = 20_000
MAX_COPIED_BYTES = 256 << 20  # Of the constants, which a script that passes pays for too.
MAX_BYTES = 2 << 30  # Of all the tensors, which are in memory together when the calls are run again.

_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|i(add|sub|mul|div|truediv|and|or|xor))__")
_DRAWS = re.compile(r"rand|normal_?$|uniform|bernoulli|multinomial|poisson|exponential|dropout")


class _Numbered(NamedTuple):
    """Stands for a tensor among the arguments of a call."""

    number: int


class _LoggedCall(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place
    operands: list[int]
    results: list[int]  # With the tensor that it writes to.

    def run(self, values: MutableMapping[int, Tensor]) -> None:
        """Repeat the call from a frame that has the script's line, as a golden's trace reads places from the stack."""
        file, line = self.place
        code = _INVOKE.__code__.replace(co_filename=file or "<unknown>", co_firstlineno=line or 1)
        args, kwargs = _mapped((self.args, self.kwargs), _Numbered, lambda each: values[each.number])
        result = FunctionType(code, {})(self.function, args, kwargs)
        values.update(zip(self.results, tensors_in(result), strict=False))


_INVOKE = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731  Its code must have one line.


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, with each instance of `kind` changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: _mapped(each, kind, change) for key, each in value.items()}
    return type(value)(_mapped(each, kind, change) for each in value) if type(value) in (list, tuple) else value


def _is_dense(tensor: Tensor) -> bool:
    is_special = type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout is torch.strided and not is_special


def is_plain(value: object) -> bool:
    """A dense tensor of real numbers on the CPU."""
    return isinstance(value, Tensor) and _is_dense(value) and not value.is_complex() and value.numel() > 0


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _holds(tensor: Tensor, expected: Tensor) -> bool:
    if is_plain(tensor) and tensor.numel() == len(expected):
        with suppress(RuntimeError):  # Torch cannot convert a packed dtype.
            return bool(((tensor.reshape(-1).to(expected.dtype) == expected) | expected.isnan()).all())
    return False


class TorchLog:
    """A tensor that no noted call made, such as a random one, is a constant. It is copied when it is first used."""

    def __init__(self) -> None:
        self._calls: list[_LoggedCall] = []
        self._constants: dict[int, Tensor] = {}
        self._numbers: Any = WeakTensorKeyDictionary()
        self._count = self._bytes = self._copied_bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self._calls) > MAX_CALLS or self._bytes > MAX_BYTES or self._copied_bytes > MAX_COPIED_BYTES

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
        """Makes one of the script's calls, and notes it if it gives tensors or writes to one."""
        __tracebackhide__ = True
        name = getattr(function, "__name__", "")
        is_in_place = bool(args and _IN_PLACE.fullmatch(name))
        if is_in_place and isinstance(args[0], Tensor):
            self._number_of(args[0])  # A constant is copied before it is written.
        result = function(*args, **kwargs)
        results = tensors_in(args[0] if is_in_place else result)
        if _DRAWS.search(name) or not all(map(_is_dense, results)):
            self.forget(results)
        elif results:
            operands: list[int] = []

            def numbered(tensor: Tensor) -> _Numbered:
                operands.append(self._number_of(tensor))
                return _Numbered(operands[-1])

            args, kwargs = _mapped((args, kwargs), Tensor, numbered)
            numbers = [self._numbers[x] if x in self._numbers else self._add(x) for x in results]
            self._calls.append(_LoggedCall(function, args, kwargs, place, operands, numbers))
        return result

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Treat these tensors as new constants, since something that is not noted has written them."""
        for tensor in tensors:
            self._numbers.pop(tensor, None)

    def mark(self, tensors: Iterable[Tensor]) -> tuple[int, list[int]]:
        """For `golden`: how many calls there have been, and the numbers of a kernel's arguments."""
        return len(self._calls), [*filter(None, map(self._numbers.get, tensors))]

    def _add(self, tensor: Tensor) -> int:
        self._count += 1
        self._numbers[tensor] = self._count
        self._bytes += tensor.numel() * tensor.itemsize * (viewed_tensor(tensor) is tensor)
        return self._count

    def _number_of(self, tensor: Tensor) -> int:
        if tensor not in self._numbers:
            number = self._add(tensor)
            self._copied_bytes += tensor.numel() * tensor.itemsize
            with suppress(RuntimeError):  # Inside `vmap` a tensor has no memory.
                if _is_dense(tensor) and address_of(tensor) and not self.is_full:
                    self._constants[number] = tensor.detach().clone()
        return int(self._numbers[tensor])

    def golden(
        self, spec: TensorSpec, expected: Tensor, inputs: Mapping[str, Tensor], mark: tuple[int, list[int]]
    ) -> Reference:
        """The golden of one output. `expected` is flat, with NaN where nothing was compared. Raises `CutShort`."""
        values = self._replayed(self._calls)
        wanted = next((number for number in sorted(values) if _holds(values[number], expected)), None)
        if wanted is None:
            limits = f"{MAX_CALLS:,} calls, {MAX_COPIED_BYTES >> 20} MiB of constants or {MAX_BYTES >> 30} GiB in all"
            too_much = f"the script's torch calls are noted only up to {limits}"
            raise CutShort(too_much if self.is_full else "no torch call was seen to make the whole expected tensor")
        # The calls that made the kernel's arguments keep their rounding, as the kernel got the rounded values.
        before = self._leading_to(mark[1], mark[0], values)
        own = sorted(self._leading_to([wanted], len(self._calls), values) - before)
        values = self._replayed(self._calls[position] for position in sorted(before))
        used = {number for position in own for number in self._calls[position].operands} & values.keys()
        names = {number: name for number in used for name, x in inputs.items() if same_bits(x, values[number])}

        def golden(tensors: dict[str, Tensor]) -> None:
            values.update((n, tensors[name].reshape(values[n].shape).clone()) for n, name in names.items())
            for position in own:
                self._calls[position].run(values)
            tensors[spec.name] = values[wanted].reshape(tensors[spec.name].shape)

        try:
            return run_golden(golden, inputs, [spec])
        except CaseError:
            raise CutShort("the torch calls that made the expected tensor cannot be run again") from None

    def _replayed(self, calls: Iterable[_LoggedCall]) -> dict[int, Tensor]:
        """A call that fails is passed over, with those that need its results."""
        values = {number: x.clone() for number, x in self._constants.items()}
        with preserving_generators(), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The script has had them.
            for call in calls:
                with suppress(Exception):
                    call.run(values)
        return values

    def _leading_to(self, numbers: list[int], end: int, values: Mapping[int, Tensor]) -> set[int]:
        """The positions of the calls before `end` that these tensors depend on. Views share their memory's calls."""

        def storages(numbers: list[int]) -> set[int]:
            return {address_of(values[each]) for each in numbers if each in values}

        needed, positions = storages(numbers), set()
        for position in reversed(range(end)):
            call = self._calls[position]
            if not needed.isdisjoint(storages(call.results)):
                positions.add(position)
                needed |= storages(call.operands)
        return positions
