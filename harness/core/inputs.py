"""Makes a case's tensors. Each depends on the seed, the case and its own name, and on nothing that ran before."""

from __future__ import annotations

import hashlib
import inspect
import math
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from numbers import Number
from typing import Any, Protocol

import numpy as np
import torch

from harness.core.dtypes import DataType, raw_bytes
from harness.core.finding import CaseError, Finding, blaming
from harness.core.pool import ThreadPool
from harness.core.source import Place, signature_of

# Large tensors get pages of 2 MiB, as NumPy's arrays do. Otherwise page faults take longer than filling them.
# torch reads this as it makes its first tensor.
if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_RANDOM = (torch.randn, torch.rand)
_LARGE = 1 << 22  # Elements. torch draws on one core, so tensors this large get a thread each.
_CONSTANT = {torch.zeros: None, torch.ones: 1}


class Described(Protocol):
    """The part of a `TensorSpec` that says what its tensor holds."""

    name: str
    shape: Sequence[int]
    dtype: DataType
    init_value: Any
    place: Place


def _seed(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest(), "little")


def seed_generators(*key: object) -> None:
    """Seed the global generators of torch, NumPy and Python from `key`."""
    seed = _seed(*key)
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would also wake every device backend.
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def preserving_generators() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def make_inputs(
    specs: Sequence[Described], *key: object, report: Callable[[Finding], None] | None = None
) -> dict[str, torch.Tensor]:
    """Contiguous CPU tensors by name. A tensor given as `init_value` is not copied if it already is one.

    `report` is told of each finding that still leaves a tensor to go on with.
    """
    tensors, findings = {}, []
    large = list(filter(_is_large_draw, specs))
    with closing(ThreadPool(min(len(large), torch.get_num_threads()), "pto-harness inputs")) as pool:
        drawing = {spec.name: pool.submit(partial(_draw, spec, *key)) for spec in large}
    for spec in specs:
        if callable(spec.init_value):
            seed_generators(*key, spec.name)
        try:
            with blaming("signature.init-value", f"making tensor {spec.name!r} from its init_value", spec.place):
                if spec.name in drawing:
                    tensors[spec.name], state = drawing[spec.name].result()
                    torch.set_rng_state(state)
                else:
                    tensors[spec.name] = make_tensor(spec, report)
        except CaseError as error:
            findings += error.findings
    if findings:
        raise CaseError(findings)
    return tensors


def _is_large_draw(spec: Described) -> bool:
    dtype, drawn = spec.dtype.torch_dtype, any(spec.init_value is factory for factory in _RANDOM)
    return drawn and dtype.is_floating_point and dtype.itemsize > 1 and math.prod(spec.shape) >= _LARGE


def _draw(spec: Described, *key: object) -> tuple[torch.Tensor, torch.Tensor]:
    """What `make_tensor` would draw, and the state that it would leave torch's generator in."""
    generator = torch.Generator().manual_seed(_seed(*key, spec.name))
    factory = torch.randn if spec.init_value is torch.randn else torch.rand
    tensor = factory(list(spec.shape), dtype=spec.dtype.torch_dtype, generator=generator)
    return tensor, generator.get_state()


def _refuse(spec: Described, why: str) -> CaseError:
    return CaseError([Finding("signature.init-value", "error", f"spec {spec.name!r}: {why}", *spec.place)])


def make_tensor(spec: Described, report: Callable[[Finding], None] | None = None) -> torch.Tensor:
    shape, dtype, init = list(spec.shape), spec.dtype.torch_dtype, spec.init_value
    if inspect.isbuiltin(init):
        init = _CONSTANT.get(init, init)
    if init is None:
        # Through bytes, as torch cannot fill its narrowest floating-point types.
        return torch.zeros(shape, dtype=torch.uint8 if dtype.itemsize == 1 else dtype).view(dtype)
    if isinstance(init, Number | np.generic):
        return _convert(init, spec, report).expand(shape).contiguous()
    if any(init is factory for factory in _RANDOM):
        if not dtype.is_floating_point:
            raise _refuse(spec, f"torch.{init.__name__} cannot fill {spec.dtype}; use torch.randint in a lambda")
        init = init(shape, dtype=dtype if dtype.itemsize > 1 else torch.float32)
    elif callable(init):
        init = _call(init, shape)
    if not isinstance(init, torch.Tensor | np.ndarray | np.generic | list | tuple | range | Number):
        raise _refuse(spec, f"its init_value gives a {type(init).__name__}, not a tensor, a list or a number")
    tensor = _convert(init, spec, report)
    if list(tensor.shape) != shape and not (tensor.ndim == 0 and all(size == 1 for size in shape)):
        raise _refuse(spec, f"its shape is {shape}, but its init_value has shape {list(tensor.shape)}")
    return tensor if tensor.ndim else tensor.reshape(shape)


def _convert(value: Any, spec: Described, report: Callable[[Finding], None] | None) -> torch.Tensor:
    dtype = spec.dtype.torch_dtype
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)  # Python's numbers arrive at full width, and are rounded once.
        if spec.dtype.is_int() and array.size and not isinstance(value, np.ndarray):
            bits = spec.dtype.get_bit()  # Either reading of the bits is let through: 0xFFFFFFFF is a fair INT32 mask.
            if not -(2 ** (bits - 1)) <= array.min().item() <= array.max().item() < 2**bits:
                raise _refuse(spec, f"its init_value does not fit in {spec.dtype}")
        value = torch.from_numpy(array.copy(order="C").view(array.dtype.name))  # torch knows no `ulonglong`.
    converted: torch.Tensor = value.detach().to("cpu", dtype).contiguous()
    if report and spec.dtype.is_int() and value.is_floating_point():
        given = value.detach().cpu().double()
        if (fractions := given[given != given.trunc()]).numel():
            problem = f"spec {spec.name!r} is {spec.dtype}, which cuts off the fraction of {fractions[0].item():.6g}"
            cure = "Draw whole numbers with torch.randint, or round them yourself"
            report(Finding("signature.fraction", "error", problem, *spec.place, cure=cure, recoverable=True))
    return converted


def _call(function: Callable[..., object], shape: list[int]) -> object:
    """Pass the shape to a callable that asks for it. `lambda n=n: ...` does not."""
    try:
        first = next(iter(signature_of(function).parameters.values()), None)
    except ValueError:  # Written in C, as behind `partial(torch.randint, 0, 9)`: only a call can tell.
        try:
            return function(shape)
        except TypeError:
            return function()
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return function()
    asks = first.default is first.empty or (first.name in ("shape", "size") and first.default is None)
    return function(shape) if asks else function()


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors hold the same elements in the same order. A NaN equals itself."""
    if a.dtype != b.dtype or a.numel() != b.numel():
        return False
    flat = [raw_bytes(a), raw_bytes(b)]
    if all(len(x) % 8 == 0 and x.storage_offset() % 8 == 0 for x in flat):  # Eight times fewer steps.
        flat = [x.view(torch.int64) for x in flat]
    return torch.equal(flat[0], flat[1])
