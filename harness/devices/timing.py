"""Repeated launches, timed by the device's own clock where it has one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from harness.devices import torch_device
from harness.devices.discovery import Device
from harness.devices.serve import phase

_FLUSH_BYTES = 256 << 20  # Larger than the L2 cache of any supported device.
_HEAD_START_CYCLES = 1_000_000


@dataclass(frozen=True)
class LaunchTimes:
    seconds: list[float]
    device: Device
    clock: Literal["device", "host"]


def time_launches(
    launch: Callable[[], object], restore: Callable[[], None], device: Device, *, rounds: int, warmup: int
) -> LaunchTimes:
    """In the worker: time `rounds` launches after `warmup` more. `restore` runs, untimed, before each."""
    import torch

    backend = torch_device.backend(device)
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=torch_device.activate(device)) if backend else None
    seconds = []
    for number in range(warmup + rounds):
        phase("warm-up" if number < warmup else "timed launch", clock="restart")
        restore()
        if flush is None:
            began = time.perf_counter()
            launch()
            seconds.append(time.perf_counter() - began)
            continue
        start, end = backend.Event(enable_timing=True), backend.Event(enable_timing=True)
        flush.zero_()
        if device.family == "cuda":
            # Keep the GPU busy while the host queues the launch, or Python's overhead would fall between the events.
            backend._sleep(_HEAD_START_CYCLES)
        start.record()
        launch()
        end.record()
        torch_device.synchronize(device)
        seconds.append(start.elapsed_time(end) / 1000)
    return LaunchTimes(seconds[warmup:], device, "device" if backend else "host")
