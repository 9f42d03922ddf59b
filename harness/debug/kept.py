"""The tensors of a direct call as they were before it, so that the call can be run again when its caller is judged.

Most large inputs are weights, which nothing writes. So such an input is only *borrowed*, and is copied when the caller
is about to write it (see `comparisons`). A write that is not seen coming is noticed afterwards, by torch's count of
writes or by a checksum. In a large call that only samples, so such a call is run again before it is blamed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from harness.card.threads import one_torch_thread
from harness.core.dtypes import raw_bytes
from harness.core.torch_private import writes_so_far
from harness.debug.torch_log import address_of

MAX_BYTES = 1 << 30  # Of the tensors of all the calls that are kept.
MAX_COPIED_BYTES = 64 << 20  # Of the tensors that are copied for one call.
_LEAST_BORROWED = 128 << 10  # In bytes.
_PAGE = 4096
_SAMPLED = 256  # In a call that is too large to copy, one page in this many has a checksum.

# Torch marks memory that NumPy shares as not resizable. These have that mark only from the simulator's own view.
_VIEWED_BY_US: WeakSet[torch.UntypedStorage] = WeakSet()


class _Loan(NamedTuple):
    address: int
    writes: int
    checksums: bytes

    @classmethod
    def of(cls, tensor: Tensor, step: int) -> _Loan:
        """`step` is the distance between the pages that get a checksum."""
        data = raw_bytes(tensor).numpy()
        pages, rest = data[: len(data) // _PAGE * _PAGE], data[len(data) // _PAGE * _PAGE :]
        sums = pages.view(np.uint64).reshape(-1, _PAGE // 8)[::step].sum(1)
        return cls(address_of(tensor), writes_so_far(tensor), sums.tobytes() + rest.tobytes())


class KeptTensors(dict[str, Tensor]):
    """By parameter. Empty if the call is too large to keep."""

    def __init__(
        self, tensors: Mapping[str, Tensor], read: Collection[str], written: Collection[str], is_watched: bool
    ) -> None:
        """`read` are those whose contents count. `is_watched` says that `before_write` will hear of torch calls."""
        overwritten = {address_of(tensors[name]) for name in written}
        copied = [name for name in read if address_of(tensors[name]) in overwritten]
        size = sum(each.nbytes for each in tensors.values())
        self._loans: dict[str, _Loan] = {}
        self._step = 1 if size <= MAX_COPIED_BYTES else _SAMPLED
        if size <= MAX_COPIED_BYTES:
            counted = read if is_watched else tensors
            copied = [name for name in counted if name in copied or not (is_watched and _may_borrow(tensors[name]))]
        self._room = MAX_COPIED_BYTES - sum(tensors[name].nbytes for name in copied)
        if size > MAX_BYTES or self._room < 0:
            return
        self.update((name, x.detach()) for name, x in tensors.items())
        with one_torch_thread(max((self[name].numel() for name in copied), default=0)):
            self.update((name, self[name].clone()) for name in copied)
        _VIEWED_BY_US.update(
            x.untyped_storage() for name, x in tensors.items() if name not in copied and _may_borrow(x)
        )
        self._loans = {name: _Loan.of(self[name], self._step) for name in read if name not in copied}

    @property
    def are_sampled(self) -> bool:
        """Whether a small write to them may have gone unnoticed."""
        return self._step > 1

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.values())

    @property
    def borrowed_addresses(self) -> set[int]:
        return {loan.address for loan in self._loans.values()}

    @property
    def are_unchanged(self) -> bool:
        return all(_Loan.of(self[name], self._step) == loan for name, loan in self._loans.items())

    def before_write(self, address: int) -> list[str]:
        """Copies the inputs that it borrows from this memory, as far as there is room. Gives their names."""
        copied = []
        for name, loan in list(self._loans.items()):
            if loan.address == address and self[name].nbytes <= self._room and _Loan.of(self[name], self._step) == loan:
                self[name], self._room = self[name].clone(), self._room - self[name].nbytes
                del self._loans[name]
                copied.append(name)
        return copied


def exported(tensor: Tensor) -> None:
    """The caller has handed its memory to something that may write it unseen, so no later call may borrow it."""
    _VIEWED_BY_US.discard(tensor.untyped_storage())


def _may_borrow(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return tensor.nbytes >= _LEAST_BORROWED and (storage.resizable() or storage in _VIEWED_BY_US)


def too_large() -> str:
    most, copied = MAX_BYTES >> 20, MAX_COPIED_BYTES >> 20
    return f"the call's tensors take more than {most} MiB, or it overwrote more than {copied} MiB that it had read"
