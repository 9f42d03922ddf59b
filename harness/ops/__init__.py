"""The ops of the language. Each is defined once, in the file of its family: see `registry.op`."""

from harness.ops import arrays, cast, cores, elementwise, matmul, memory, padding, reductions, scalars, views

__all__ = ["arrays", "cast", "cores", "elementwise", "matmul", "memory", "padding", "reductions", "scalars", "views"]
