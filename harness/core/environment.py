"""Upstream's import path for asking whether there is a card."""

from pathlib import Path


def is_hardware_available() -> bool:
    """Whether this machine has the device node of an Ascend card."""
    return any(Path("/dev").glob("davinci[0-9]*"))
