"""A kernel is compiled for the strides of each tensor, and is told none at run time. This pass checks what it is given.

The compiler takes a parameter to be packed, with two exceptions. An input gets the strides of the tensor that it is a
slice of, and an output those of the tensor that it is assembled into. That tensor must have a constant shape, and the
launch must be a plain call of one kernel, whose result is assigned.
"""

from typing import Any

from harness.ir.enums import ParamDirection, TensorLayout
from harness.ir.flow import Flow, flow_of
from harness.ir.nodes import Apply, Expr, Function, Launch, Param, Part, Program, Stmt
from harness.ir.op import OperandRole, Trait
from harness.ir.rewrite import map_functions, rewritten, with_body
from harness.ir.types import TensorType
from harness.ir.walk import applied, launched_parts, launches, walk
from harness.ops import dialect
from harness.ops.builder import Builder

Shape = tuple[int | None, ...]


def check_slices(program: Program) -> Program:
    def change(caller: Function) -> Function:
        if not any(launches(caller.body)):
            return caller
        flow, wholes = flow_of(caller), _Wholes(caller)

        def checked(stmt: Stmt) -> list[Stmt]:
            if not isinstance(stmt, Launch):
                return [stmt]
            builder = Builder(program.arch, dialect(program.version))
            for part in stmt.parts:
                for param, tensor in zip(part.kernel.params, part.args, strict=True):
                    whole = wholes.of(part, param)
                    if _may_differ(flow, tensor, whole) and not _declares_strides(part.kernel, param):
                        what = f"the parameter {param.var.name!r} of {part.kernel.name!r}"
                        builder.call(stmt.loc, "ir.strided", tensor, whole, what)
            return [*builder.body, stmt]

        return with_body(caller, rewritten(caller.body, checked))

    return map_functions(program, change)


class _Wholes:
    """For each parameter of the kernels that one orchestrator launches, the shape that gives it its strides."""

    def __init__(self, caller: Function) -> None:
        flow = flow_of(caller)
        self._outlined = {part.kernel for part in launched_parts(caller.body) if part.is_outlined}
        self._shapes: dict[object, set[Shape]] = {}
        assembled: dict[Expr[Any], Expr[Any]] = {
            root: stmt.operand(OperandRole.TARGET)
            for stmt in applied(caller.body, Trait.STORES)
            for root in flow.roots(stmt.operand(OperandRole.STORED), through_views=False)
        }
        for launch in launches(caller.body):
            if len(launch.parts) != 1 or launch.blocks or launch.submitted or launch.discarded:
                continue
            (part,) = launch.parts
            for param, tensor in zip(part.kernel.params, part.args, strict=True):
                whole = _parent(flow, tensor) if param.direction is ParamDirection.In else assembled.get(tensor)
                if whole and isinstance(whole.type, TensorType):
                    self._shapes.setdefault(self._key(part, param), set()).add(whole.type.shape)

    def _key(self, part: Part, param: Param) -> object:
        """The compiler outlines a block once for each place where it is inlined, though we share one kernel."""
        return part if part.kernel in self._outlined else part.kernel, param.var

    def of(self, part: Part, param: Param) -> Shape | None:
        """None if the parameter is packed, as it also is when two calls disagree."""
        shape, *others = self._shapes.get(self._key(part, param), [(None,)])
        return None if others or None in shape else shape


def _parent(flow: Flow, tensor: Expr[Any]) -> Expr[Any] | None:
    """The tensor that this one is a slice of, if it is one."""
    source = flow.source(tensor)
    if not (source and source.effects.alias):
        return None
    if source.op.has(Trait.WINDOW):
        return source.effects.alias
    return _parent(flow, source.effects.alias) if source.op.internal else None


def _may_differ(flow: Flow, tensor: Expr[Any], whole: Shape | None) -> bool:
    """Whether the tensor may lack the strides of a packed one of the shape `whole`, or else of its own shape."""
    if not isinstance(tensor.type, TensorType) or tensor.type.dtype.get_bit() < 8:
        return False
    parent = _parent(flow, tensor)
    if not (parent or whole) or all(extent == 1 for extent in tensor.type.shape[:-1]):
        return False
    actual, assumed = (parent or tensor).type.shape, whole or tensor.type.shape
    return bool(parent and _parent(flow, parent)) or None in actual[1:] or actual[1:] != assumed[1:]


def _declares_strides(kernel: Function, param: Param) -> bool:
    conforms = dialect().op("ir.conforms")
    checks = (stmt.args for stmt in walk(kernel.body) if isinstance(stmt, Apply) and stmt.op == conforms)
    declared = (args["tensor"] for args in checks if args["strides"])
    return param.var.type.layout is not TensorLayout.ND or param.var in declared
