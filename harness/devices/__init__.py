"""Finding devices, leasing them, and the worker process that runs whatever touches one. Importing this is cheap."""

from harness.devices.discovery import Device, DeviceError, find_devices, parse_device_ids
from harness.devices.pool import Lease, lease, pack, start_worker
from harness.devices.serve import phase

__all__ = [
    "Device",
    "DeviceError",
    "Lease",
    "find_devices",
    "lease",
    "pack",
    "parse_device_ids",
    "phase",
    "start_worker",
]
