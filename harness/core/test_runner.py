"""Upstream's import path for the runner."""

from harness.core.runner import TestRunner

__all__ = ["TestRunner"]
