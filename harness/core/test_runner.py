"""Upstream's import path for the runner."""

from harness.runner import TestRunner

__all__ = ["TestRunner"]
