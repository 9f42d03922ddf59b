"""What the front end keeps for whoever debugs a kernel: `print`, `assert` and `breakpoint()`, and rebound tensors."""

from __future__ import annotations

import ast
import copy
from typing import Any

from harness.core.finding import Fault
from harness.ir.nodes import OuterNames, PythonStatement, Rebinding, Var
from harness.ir.types import TensorType
from harness.language import expressions
from harness.language.frame import Frame, Unusable
from harness.language.source import Source
from harness.language.syntax import names_in, own_names, root_name
from harness.ops.registry import Spelling

PYTHON_STATEMENT = "syntax.python-statement"


def python_word(node: ast.stmt) -> str | None:
    """Which of `print`, `assert` and `breakpoint` the statement is, if any."""
    match node:
        case ast.Assert():
            return "assert"
        case ast.Expr(value=ast.Call(func=ast.Name(id="print" | "breakpoint" as word))):
            return word
    return None


class _OpsFirst(ast.NodeTransformer):
    """Python cannot call an op, so the kernel computes each such call beforehand, and a name takes its place."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self.values: dict[str, Any] = {}

    def visit_Call(self, node: ast.Call) -> ast.AST:
        frame, root = self._frame, root_name(node.func)
        is_outer = root not in frame.names and root in {"self", *frame.outer}
        if not (is_outer and isinstance(expressions.evaluate(frame, node.func), Spelling | Source)):
            return self.generic_visit(node)
        name = f"_value{len(self.values)}"
        self.values[name] = expressions.evaluate(frame, node)
        return ast.copy_location(ast.Name(name, ast.Load()), node)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def read_python(frame: Frame, node: ast.stmt, word: str) -> None:
    ops = _OpsFirst(frame)
    message = f"`{word}` works only on the simulator, and the real compiler refuses it"
    frame.report(node, Fault(PYTHON_STATEMENT, message, cure="Take it out when you are done", recoverable=True))
    code = ops.visit(copy.deepcopy(node))
    free = names_in(code) - {*own_names(code), *ops.values, "torch"}
    values = {name: expressions.look_up(frame, name) for name in sorted(free)}
    if word == "breakpoint":
        values |= {name: value for name, value in frame.names.items() if not isinstance(value, Unusable)}
    values |= ops.values
    known = {name: value for name, value in values.items() if not expressions.holds_ir(value)}
    outer = OuterNames({**frame.outer, **known} if word == "breakpoint" else known)
    variables = tuple((name, _tuples(value)) for name, value in values.items() if expressions.holds_ir(value))
    frame.emit(PythonStatement(frame.loc(node), word, ast.unparse(code), frame.source.name, variables, outer))


def note_rebinding(frame: Frame, target: ast.Name, value: Any) -> None:
    """Call it before the assignment. If nothing then stores an output, this is the likely reason."""
    old, flow = frame.names.get(target.id), frame.builder.flow
    if not (target.id in frame.source.signature.parameters and isinstance(old, Var) and isinstance(value, Var)):
        return
    if isinstance(old.type, TensorType) and set(flow.roots(old)).isdisjoint(flow.roots(value)):
        frame.emit(Rebinding(frame.loc(target), target.id, old))
