"""The parts of the `pypto` engine. All that they call of PyPTO is listed in docs/toolchain.md."""
