"""The threads of a run. NumPy releases the interpreter's lock in a product, so those of a batch run side by side."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from harness.core.pool import ThreadPool

T = TypeVar("T")

_SHARED_OUT = 32768  # Torch works on so many elements in one thread anyway.
_MOST = 8  # With more, they would mostly wait for the interpreter's lock.


class Threads:
    """`count` is how many threads the run may use, its own included. Another thread may change that at any time."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.multiplications = 0  # In the float products of the run's batches so far.
        self._pool: ThreadPool | None = None

    def map(self, work: Callable[[int], T], size: int) -> list[T]:
        """`work` of each number below `size`. This thread takes whatever the others have not started on."""
        if (others := min(self.count, size, _MOST) - 1) < 1:
            return list(map(work, range(size)))
        numbers, results = iter(range(size)), dict[int, T]()

        def take_turns() -> None:
            with np.errstate(all="ignore"):
                for number in numbers:
                    results[number] = work(number)

        if self._pool is None or self._pool.size < others:
            self.close()
            self._pool = ThreadPool(others, "pto-harness products")
        helpers = [self._pool.submit(take_turns) for _ in range(others)]
        try:
            take_turns()
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        return [results[number] for number in range(size)]

    def close(self) -> None:
        """No thread outlives its run, so the process may fork between two runs."""
        if self._pool:
            self._pool.close()
            self._pool = None


@cache
def libraries(api: str) -> Any:
    """They are looked for once, which must be after torch has loaded its own."""
    return libraries("").select(user_api=api) if api else ThreadpoolController()


def one_torch_thread(size: float = math.inf) -> AbstractContextManager[object]:
    """For this thread's torch calls on `size` elements. After each, OpenMP's threads would spin on a run's cores."""
    if size <= _SHARED_OUT:
        return nullcontext()
    limit: AbstractContextManager[object] = libraries("openmp").limit(limits=1)
    return limit


class _OneBlasThread:
    """A tile's product is too small for BLAS to share out. Its threads only spin, and stall when another process runs.

    The limit holds for the whole process, so it lasts until the last of several simultaneous runs has ended.
    """

    def __init__(self) -> None:
        self._lock, self._runs, self._limit = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._runs:
                self._limit.enter_context(libraries("blas").limit(limits=1))
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                if not self._runs:
                    self._limit.close()


one_blas_thread = _OneBlasThread()
