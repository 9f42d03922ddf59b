"""The front end: from the source of decorated functions to the IR. Their bodies are never run as Python."""

from harness.language.source import is_kernel_program

__all__ = ["is_kernel_program"]
