"""A pool of threads that also takes work after the main thread has ended, which `ThreadPoolExecutor` refuses.

A script may launch from a thread that it never joins, or from an exit handler, and its logic is checked after both.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadPool:
    """Its threads start at once, and take the work in order."""

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads = [Thread(target=self._serve, name=name, daemon=True) for _ in range(size)]
        for thread in self._threads:
            thread.start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._queue.put((future := Future[T](), work))
        return future

    def close(self) -> None:
        """Wait for the work that was not cancelled, and end the threads."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        for future, work in iter(self._queue.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            del future, work  # They may hold large tensors.
