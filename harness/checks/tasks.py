"""Whether each task's arguments fit the runtime's record of a task. Both architectures have the same."""

from collections.abc import Iterator
from typing import Any

from harness.core.dtypes import DataType
from harness.core.finding import Finding
from harness.ir.nodes import Expr, Program, Var
from harness.ir.types import ScalarType, TensorType
from harness.ir.walk import launches

TENSORS, SCALARS, RANK = 32, 16, 5


def _takes_a_slot(value: Expr[Any]) -> bool:
    """An extent travels with its tensor."""
    extent = isinstance(value, Var) and value.source is not None and value.source.op.name == "dim"
    return isinstance(value.type, ScalarType) and value.type.dtype is not DataType.TASK_ID and not extent


def check(program: Program) -> Iterator[Finding]:
    for launch in launches(program.entry.body):
        for part in launch.parts:
            tensors = [value for value in part.args if isinstance(value.type, TensorType)]
            counts = (
                (len(tensors), TENSORS, "tensors"),
                (sum(map(_takes_a_slot, part.args)), SCALARS, "scalars"),
                (max((len(tensor.type.shape) for tensor in tensors), default=0), RANK, "axes in one tensor"),
            )
            for count, limit, what in counts:
                if count > limit:
                    message = f"the task {part.kernel.name!r} takes {count} {what}, and the runtime allows {limit}"
                    yield launch.loc.finding("capacity", message)
