"""The parts of the `pypto` engine."""
