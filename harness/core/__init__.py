"""Cases, their configuration and their results. Only upstream's paths to `TestRunner` import a layer above."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Upstream's `from harness.core import PTOTestCase`, and its like."""
    if name[0].isupper() or name == "platform_to_backend":
        return getattr(import_module("harness.core.harness"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
