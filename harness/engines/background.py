"""Runs a large case's kernel, and then its wide run, in another thread while this one runs the golden."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from contextvars import copy_context
from functools import partial
from typing import TypeVar

import torch

from harness.core.engine import Execution, Pending
from harness.core.host import share_of_cores, usable_cores, usable_memory
from harness.core.pool import ThreadPool
from harness.core.torch_private import copy_on_write
from harness.core.wide import WideRun
from harness.engines.widened import WideLaunch
from harness.sim.run import Control
from harness.sim.wide.lowering import Widening

T = TypeVar("T")

FEWEST_BYTES = 16 << 20  # Of a case's tensors. Smaller ops would only take turns for the interpreter's lock.
_GROWTH = 8  # The golden and the wide run together may take this many times the memory of the case's tensors.


def is_worth_a_thread(tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether the case is large, and this process's share of the cores and of the memory allows it."""
    cores, size = torch.get_num_threads(), sum(each.nbytes for each in tensors.values())
    return cores > 1 and FEWEST_BYTES <= size <= usable_memory() * cores // usable_cores() // _GROWTH


@contextmanager
def in_background(execute: Callable[..., Execution], tensors: Mapping[str, torch.Tensor]) -> Iterator[Pending]:
    """Starts `execute(tensors)`. Whatever still runs at the end of the block is stopped."""
    cores = torch.get_num_threads()
    control = Control(1)

    def wait_for(future: Future[T]) -> T:
        """The run may use torch's cores meanwhile."""
        control.threads.count = min(cores, share_of_cores())
        try:
            return future.result()
        finally:
            control.threads.count = 1

    # A thread that started during the golden would be recorded as a part of it.
    with closing(ThreadPool(1, "pto-harness kernel")) as pool:
        # The simulator reads a lazy copy in place. To read the tensor itself would force the golden's lazy copy.
        lazy = {name: copy_on_write(x) for name, x in tensors.items() if x.untyped_storage().resizable()}
        real = pool.submit(partial(copy_context().run, partial(execute, {**tensors, **lazy}, control=control)))

        def wide_launch() -> WideLaunch:
            wide = real.result().wide
            assert isinstance(wide, WideLaunch)
            return wide

        plain = pool.submit(partial(copy_context().run, lambda: wide_launch().plain_run(control)))

        def wide_run() -> tuple[Widening, WideRun]:
            try:
                return wait_for(plain)
            finally:
                torch.set_num_threads(cores)

        def execution(meanwhile: Callable[[], None]) -> Execution:
            if not plain.done():
                meanwhile()
            executed = wait_for(real)
            wide_launch().started = wide_run
            return executed

        # torch's threads spin as they wait for each other, so with one too many, every op would take a time slice.
        torch.set_num_threads(cores - 1)
        try:
            yield execution
        finally:
            torch.set_num_threads(cores)
            control.stop()
            plain.cancel()
            if real.done() and not real.exception():
                wide_launch().started = None
