"""Values that hold for the present test or script, and that code deep inside a call reads without being handed them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class Ambient(Generic[T]):
    """A `ContextVar` that can also reach other threads.

    A new thread starts with an empty context, so a kernel called in one would forget the test's `--platform`. But two
    threads that each run a case must not see each other's settings.
    """

    def __init__(self, default: T) -> None:
        self._shared = default
        self._own: ContextVar[T] = ContextVar("ambient")

    def get(self) -> T:
        return self._own.get(self._shared)

    def set_default(self, value: T) -> None:
        """Set the value for the rest of the process, wherever `using` gives no other."""
        self._shared = value

    @contextmanager
    def using(self, value: T, *, all_threads: bool = False) -> Iterator[None]:
        """`all_threads` is for whoever runs the test or script: threads that set no value of their own see this one."""
        token, shared_before = self._own.set(value), self._shared
        if all_threads:
            self._shared = value
        try:
            yield
        finally:
            self._own.reset(token)
            if all_threads:
                self._shared = shared_before
