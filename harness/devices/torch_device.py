"""The few things that are done to a torch device, alike for `cpu`, `cuda` and `npu`. They run in the worker."""

from __future__ import annotations

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from harness.devices.discovery import Device

if TYPE_CHECKING:
    import torch


def backend(device: Device) -> Any:
    """`torch.cuda` or `torch.npu`. None on the host."""
    import torch

    if device.family == "ascend":
        importlib.import_module("torch_npu")
    return None if device.family == "cpu" else getattr(torch, "npu" if device.family == "ascend" else "cuda")


def activate(device: Device) -> torch.device:
    """Make `device` the current one, which is where Triton and `.cuda()` go."""
    import torch

    if device.family == "cpu":
        return torch.device("cpu")
    backend(device).set_device(device.index)
    return torch.device("npu" if device.family == "ascend" else "cuda", device.index)


def synchronize(device: Device) -> None:
    if module := backend(device):
        module.synchronize(device.index)


def release_memory(device: Device) -> None:
    """Give torch's cached blocks back: the next holder of the device may be another process."""
    with contextlib.suppress(RuntimeError, ImportError):  # A spoiled context must not hide the error that spoiled it.
        if module := backend(device):
            module.empty_cache()


def probe(device: Device) -> None:
    """Raise unless the device can still take data, run a kernel and give the right answer."""
    import torch

    numbers = torch.arange(256, dtype=torch.float32)
    doubled = numbers.to(activate(device)) * 2
    synchronize(device)
    if not torch.equal(doubled.cpu(), numbers * 2):
        raise RuntimeError("the device doubled 256 numbers wrongly")
