"""pytest and the host's devices and memory: the size of `-n auto`, and what a lease needs to know of the test."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from harness import engines
from harness.core.config import PRESENT_TEST, PresentTest
from harness.core.files import locked
from harness.core.host import usable_cores, usable_memory
from harness.core.platforms import SIM_PLATFORM_IDS, parse_platforms
from harness.core.specs import TensorSpec
from harness.plugin.options import option
from harness.plugin.placement import closest
from harness.plugin.private import allow_one_more_restart, channel_to_controller
from harness.plugin.session import settings, uses_harness
from harness.session import pool_in_use

_WORKERS_A_DEVICE = 4
_FOOTPRINT = 4  # A case's tensors, the golden's copies of them, and those again in a dtype twice as wide.


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """At least one worker a device. With cores to spare, more: they compile and compute goldens while one launches."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ or option(config, "codegen-only"):
        return None
    count = _count_devices(config)
    return max(count, min(usable_cores(), _WORKERS_A_DEVICE * count)) or None


def _count_devices(config: pytest.Config) -> int:
    """xdist asks before the settings are read. Bad options count as no device here, and are refused there."""
    text, engine, device = option(config, "platform"), option(config, "engine"), option(config, "device")
    if text in SIM_PLATFORM_IDS and engine != "native":
        return 0
    from harness.devices.discovery import DeviceError, find_devices, parse_device_ids

    try:
        platforms = ["cpu"] if text in SIM_PLATFORM_IDS else parse_platforms(text)
        ids = None if device is None else parse_device_ids(device)
        real = [platform for platform in platforms if engines.choose_engine(engine, platform) != "embedded"]
        return len({found.lock_name for platform in real for found in find_devices(platform, ids)} - {None})
    except (ValueError, DeviceError):
        return 0


def memory_turn(config: pytest.Config, tensors: Sequence[TensorSpec]) -> AbstractContextManager[object]:
    """Cases that need more than a worker's share of memory take turns, so that `-n` cannot exhaust it."""
    worker = getattr(config, "workerinput", None)
    needed = _FOOTPRINT * sum(math.prod(spec.shape) * spec.dtype.get_bit() // 8 for spec in tensors)
    # Half of the share, so that one large case still has room beside the smaller ones of all the other workers.
    if worker is None or needed <= usable_memory() // (2 * worker["workercount"]):
        return nullcontext()
    return locked(Path(tempfile.gettempdir(), f"pto-harness-memory-{worker['testrunuid']}.lock"))


def _stop_if_controller_is_gone(config: pytest.Config) -> None:
    """Left to itself, an xdist worker holds on to its device for several seconds after its controller has died."""
    if (channel := channel_to_controller(config)) is None:
        return
    try:
        channel.waitclose(timeout=0)
    except channel.TimeoutError:
        return
    except EOFError:
        pass
    raise KeyboardInterrupt


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    if not (settings(item.config).active and uses_harness(item)):
        return (yield)
    ops, archs = closest(item, "requires_op"), tuple(closest(item, "arch") or ())

    def skip(reason: str) -> None:
        pytest.skip(f"op {', '.join(ops or ())}: {reason}")

    module = item.getparent(pytest.Module)
    watch = partial(_stop_if_controller_is_gone, item.config)
    present = PresentTest(module.obj.__name__ if module else None, archs, skip if ops else None, watch, pytest.skip)
    with PRESENT_TEST.using(present, all_threads=True):
        return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(sched: Any) -> None:
    """xdist stops after a few dead workers, and leaves the other tests unrun.

    A death that is reported as the failure of one test should not count towards that limit. That holds only in the
    modes that do not send the test again: in the others, a test that always kills its worker would never end.
    """
    config = sched.config
    by_default = config.getoption("maxworkerrestart") is None
    if settings(config).active and by_default and config.getoption("dist") in ("load", "worksteal"):
        allow_one_more_restart(config)


def pytest_sessionfinish() -> None:
    if pool := pool_in_use():
        pool.end_run()
