"""Shows the values of a run to the user: as text in an explanation, and as torch tensors in a probe or a `print`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.card.host import to_tensor
from harness.card.memory import Buffer, View
from harness.card.values import NUMPY, Data, Partial, Poison, corner
from harness.core.dtypes import DataType
from harness.core.ranges import RANGES_SHOWN, runs
from harness.debug.backward_slice import Element
from harness.debug.dependence import OperandPart
from harness.ir.nodes import Loc, Var


def number(value: Any) -> str:
    value = value.item() if isinstance(value, np.ndarray | np.generic) else value
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def place(loc: Loc) -> str:
    """A file and a line, in the form that `--probe` takes."""
    return f"{Path(loc.file).name}:{loc.line}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _runs(positions: Data) -> str:
    texts = [f"{run.start}:{run.stop}" if run[1:] else str(run.start) for run in runs(positions)]
    more = [f"and {len(texts) - RANGES_SHOWN} more ranges"] * (len(texts) > RANGES_SHOWN)
    return texts[0] if len(texts) == 1 else f"{{{', '.join(texts[:RANGES_SHOWN] + more)}}}"


def _distinct(numbers: Data) -> Data:
    """As `np.unique`, which in later versions hashes, and is far slower on a million places."""
    rising = np.sort(numbers)
    found: Data = rising[np.append(True, rising[1:] != rising[:-1])[: len(rising)]]
    return found


def region(name: str, shape: Sequence[int], places: Data) -> str:
    """Flat places as slices of their tensor, such as `k[64:128, 0:64]`."""
    places = _distinct(places)
    axes = [_distinct(each) for each in np.unravel_index(places, shape)] if shape else []
    text = f"{name}[{', '.join(map(_runs, axes))}]"
    return text if math.prod(map(len, axes)) == len(places) else f"{len(places)} elements within {text}"


def memory(buffer: Buffer, addresses: Data) -> str:
    return region(buffer.name, buffer.data.shape, addresses // buffer.data.itemsize)


def window(view: View) -> str:
    """A view as slices of its buffer, from its first element to its last."""
    view = view.on_host()
    whole, data = view.buffer.data, view.data
    if not data.size:
        return f"nothing of {view.buffer.name}"
    last = view.start + sum((extent - 1) * stride for extent, stride in zip(data.shape, data.strides, strict=True))
    ends = zip(*(np.unravel_index(end // whole.itemsize, whole.shape) for end in (view.start, last)), strict=True)
    return f"{view.buffer.name}[{', '.join(_runs(np.arange(min(pair), max(pair) + 1)) for pair in ends)}]"


def _operand(element: Element, part: OperandPart) -> str:
    if np.count_nonzero(part.mask) == 1:
        return number(part.data[part.mask][0])
    assert part.position is not None
    var = element.step.stmt.inputs[part.position]
    return region(var.name if isinstance(var, Var) and var.name else "tile", part.data.shape, np.flatnonzero(part.mask))


def call(element: Element, parts: Sequence[object]) -> str:
    """An op with its operands, such as `mul(8.31, 0.125)`. An operand with several elements is shown as a region."""
    taken = [part for part in parts if isinstance(part, OperandPart) and part.position is not None]
    shown = [part for part in taken if part.data.ndim or not part.steers]
    operands, op = [_operand(element, part) for part in shown], element.step.stmt.op
    return f" {op.symbol} ".join(operands) if op.symbol and len(operands) == 2 else f"{op.name}({', '.join(operands)})"


_NARROW = {NUMPY[each]: each for each in (DataType.BF16, DataType.FP8E4M3FN, DataType.FP8E5M2)}


class Snapshot(NamedTuple):
    """A copy of the valid region of a tile or a tensor, or of a scalar."""

    value: torch.Tensor  # An undefined float is NaN.
    undefined: torch.Tensor
    shape: tuple[int, ...]  # With what lies outside the valid region.


def has_elements(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | Partial | View | Poison | int | float)


def _tensor(data: Data) -> torch.Tensor:
    if data.dtype in _NARROW and data.size:
        return to_tensor(np.array(data), _NARROW[data.dtype].torch_dtype)
    if data.dtype.kind == "u" and data.itemsize > 1:  # torch can compute next to nothing with these.
        return torch.from_numpy(data.astype(np.int64))
    return torch.from_numpy(np.array(data) if data.dtype.isbuiltin == 1 else data.astype(np.float32))


def snapshot(value: Any) -> Snapshot:
    origins: Any = None
    if isinstance(value, View):
        shape, valid = value.shape, corner(value.valid or value.shape)
        data, origins = value.data[valid], value.origins()
        origins = None if origins is None else origins[valid]
    elif isinstance(value, Partial):
        shape, (data, origins) = value.data.shape, value.corner()
    elif isinstance(value, Poison):
        shape, data, origins = (), np.array(np.nan), np.array(1)
    else:
        shape, data = np.shape(value), np.asarray(value)
    undefined = np.zeros(data.shape, bool) if origins is None else np.array(origins != 0)
    if data.dtype.kind not in "iub" and undefined.any():
        data = np.where(undefined, np.array(np.nan).astype(data.dtype), data)
    return Snapshot(_tensor(data), torch.from_numpy(undefined), tuple(shape))


def in_python(value: Any) -> Any:
    """A tile or a tensor becomes a torch tensor, and a scalar a Python number."""
    if isinstance(value, tuple):
        return tuple(map(in_python, value))
    if isinstance(value, np.generic | Poison):
        return snapshot(value).value.item()
    return snapshot(value).value if isinstance(value, np.ndarray | Partial | View) else value
