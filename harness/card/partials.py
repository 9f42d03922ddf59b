"""Tiles of a batch that are partly valid or partly undefined, all in the same way.

The valid region and the origins of most results do not depend on any data. So the op's own meaning gives those for the
first iteration, and only the data is computed for the whole stack.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from harness.card.batch import Form, Padded, Varying
from harness.card.values import Data, Extents, Partial, Poison, corner, unbroadcast


class Partials(Varying):
    """`stack` has their data, and `first` is the first of them."""

    __slots__ = ("first", "stack")

    def __init__(self, stack: Data, first: Partial) -> None:
        self._each, self._array, self.stack, self.first = None, False, stack, first

    def __iter__(self) -> Iterator[Any]:
        valid, undef, padding = self.first.valid, self.first.undef, self.first.padding
        return iter(self._each or (Partial(data, valid, undef, padding) for data in self.stack))

    def __len__(self) -> int:
        return len(self.stack)

    def defined_corners(self) -> Varying:
        """Their valid regions, if those are defined and not empty. Otherwise the tiles themselves."""
        data, undef = self.first.corner()
        is_plain = data.size and not np.count_nonzero(unbroadcast(undef))
        return Varying(self.stack[corner((len(self), *data.shape))]) if is_plain else self


def _in_corners(stack: Data, shape: Extents) -> Data:
    """As `values.embed` lays out the data."""
    if stack.shape[1:] == shape:
        return stack
    whole = np.zeros((len(stack), *shape), stack.dtype)
    whole[corner(stack.shape)] = stack
    return whole


def _first_and_data(value: Any) -> tuple[Any, Any] | None:
    """The data of a varying value is a stack."""
    if type(value) is Partials:
        return value.first, Varying(value.stack)
    if type(value) is Padded:
        corners = None if value.made else value.corners.array
        return None if corners is None else (next(iter(value)), Varying(_in_corners(corners, value.shape)))
    if isinstance(value, Varying):  # Integers that differ, such as extents, could change the origins.
        return None if value.array is None or value.is_index else (next(iter(value)), value)
    return None if type(value) is Poison else (value, value.data if isinstance(value, Partial) else value)


def or_partials(form: Form | None, meaning: Callable[..., Any], data_of: Callable[..., Any]) -> Form:
    """`form`, and where that declines, the same for tiles that are alike in their valid regions and origins.

    `data_of` takes the first iteration's result and inputs, and then the inputs of the batch with only their data. It
    gives the stack of the results' data, or of the corner of that around which there are zeros.
    """

    def both(batch: object, *inputs: Any) -> Any:
        if form and (result := form(batch, *inputs)) is not NotImplemented:
            return result
        pairs: list[Any] = [*map(_first_and_data, inputs)]
        if None in pairs:
            return NotImplemented
        firsts, datas = zip(*pairs, strict=True)
        first = meaning(*firsts)
        stack = data_of(first, firsts, *datas)
        if isinstance(first, Partial):
            return Partials(_in_corners(stack, first.data.shape), first)
        return Varying(stack)

    return both
