"""The known miscompiles and crashes of PyPTO that depend on how a block is written. The others are in `passes`."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from harness.ir.enums import FunctionType, ParamDirection
from harness.ir.nodes import Body, Expr, For, Function, If, Param, Var
from harness.ir.types import TileType
from harness.ir.walk import defined_in, walk
from harness.language.frame import Frame
from harness.language.parser_types import returned_types
from harness.language.syntax import assigned, called, names_in
from harness.passes.kernels import is_unrolled

_RETURN = "End the function, outside any block, with a `return` of the tensors that it writes"


def _directly_assigned(body: Sequence[ast.stmt]) -> set[str]:
    """The names that these statements assign, leaving out the blocks inside them."""
    targets = [getattr(each, "targets", None) or [getattr(each, "target", None)] for each in body]
    simple = [
        target for each, found in zip(body, targets, strict=True) if not hasattr(each, "body") for target in found
    ]
    return {target.id for target in simple if isinstance(target, ast.Name)}


def check_while(frame: Frame, loop: ast.While, earlier: Sequence[ast.stmt]) -> None:
    """pl.jit gives a variable a new name when its own block assigns it again, and takes a `while` for that block."""
    tested = names_in(loop.test)
    if frame.source.jit and (lost := sorted(tested & _directly_assigned(earlier) & _directly_assigned(loop.body))):
        problem = f"in a jit function PyPTO does not carry {lost[0]!r} round a `while`, so its test never changes"
        cure = "Use `for ... in pl.range(...)`, with an `if` around the body if the count is not known"
        frame.builder.findings.append(
            frame.loc(loop).finding("miscompile.jit-while", problem, cure=cure, recoverable=True)
        )


def check_unreached(frame: Frame, last: ast.stmt, rest: Sequence[ast.stmt]) -> None:
    """`rest` follows a statement that always leaves its block."""
    returns = any(isinstance(each, ast.Return) for each in ast.walk(last))
    acting = (stmt for stmt in rest if any(isinstance(each, ast.Call | ast.Subscript) for each in ast.walk(stmt)))
    if returns and not frame.inlined and (stmt := next(acting, None)):
        problem = f"PyPTO generates no code for a `return`, so this line runs although line {last.lineno} has returned"
        cure = "Delete it, or put it in an `else`"
        frame.builder.findings.append(
            frame.loc(stmt).finding("miscompile.after-return", problem, cure=cure, recoverable=True)
        )


def _is_empty_return(stmt: ast.stmt, block: ast.With) -> bool:
    """Whether it is a `return` that gives the block no results: one without a value, or one written inside it."""
    return isinstance(stmt, ast.Return) and (
        stmt.value is None or block.lineno < stmt.lineno <= (block.end_lineno or 0)
    )


def _ends(body: list[ast.stmt], block: ast.With, defined: frozenset[str]) -> bool:
    """Whether nothing follows `block` in `body`. `defined` has the names that exist before `body`."""
    *earlier, last = [each for each in body if not _is_empty_return(each, block)] or [ast.Pass()]
    defined |= assigned(earlier)
    match last:
        case ast.If():
            return _ends(last.body, block, defined) or _ends(last.orelse, block, defined)
        case ast.For():  # A loop ends by handing on what it carries.
            carries = called(last.iter) != "unroll" and not defined.isdisjoint(assigned(last.body))
            return not carries and _ends(last.body, block, defined)
        case ast.With() if called(last.items[0].context_expr) in ("scope", "manual_scope"):
            return _ends(last.body, block, defined)
    return isinstance(last, ast.With) and last.lineno == block.lineno


def check_last_block(frame: Frame, block: ast.With, kernel: Function) -> None:
    """If nothing follows a `pl.at` block, PyPTO makes a result of every variable in it, which many cannot be."""
    last = frame.source.node.body[-1]
    if frame.inlined and _is_empty_return(last, block) and last.lineno <= (block.end_lineno or 0):
        problem = "PyPTO stops with an internal error on a `return` inside a block of an inlined function"
        frame.refuse(last, "syntax.missing-return", problem, cure=_RETURN, recoverable=True)
    if frame.inlined or not _ends(frame.source.node.body, block, frozenset(frame.source.signature.parameters)):
        return

    def tiles(body: Body) -> list[TileType]:
        return [var.type for var in defined_in(body) if isinstance(var.type, TileType)]

    nested = (
        each for each in walk(kernel.body) if isinstance(each, If) or (isinstance(each, For) and not is_unrolled(each))
    )
    gathers = not frame.known.flattened.isdisjoint(defined_in(kernel.body))
    if gathers or not all(each.tensor_level for each in tiles(kernel.body)) or tiles(tuple(nested)):
        problem = "PyPTO stops with an internal error on a block with tiles, a loop or a branch, if nothing follows it"
        frame.refuse(block, "syntax.missing-return", problem, cure=_RETURN, recoverable=True)


def check_kernel_returns(frame: Frame, params: Sequence[Param]) -> None:
    """pl.jit takes a kernel's first pl.Out for its result. PyPTO looks for a `return` only outside every block."""
    node = frame.source.node
    declares = frame.source.jit and any(each.direction is ParamDirection.Out for each in params)
    is_annotated = frame.source.kind is FunctionType.InCore and returned_types(frame.source)
    why = "has a pl.Out parameter" if declares else "has a return annotation" if is_annotated else ""
    if why and not any(isinstance(each, ast.Return) for each in node.body):
        problem = f"PyPTO stops with an internal error on a kernel that {why}, and does not end with a `return`"
        frame.refuse(node, "syntax.missing-return", problem, cure=_RETURN, recoverable=True)


def check_test(frame: Frame, branch: ast.If, test: Expr[Any]) -> None:
    """PyPTO narrows the range of a compared variable by adding or subtracting the integer 1, even if it is a float."""
    flow = frame.builder.flow
    if not (isinstance(branch.test, ast.Compare) and (comparison := flow.source(test))):
        return
    operands = [each for each in comparison.inputs if isinstance(each, Var) and each.type.dtype.is_float()]
    variables = [each for each in operands if each.is_assigned or not ((made := flow.source(each)) and made.op.symbol)]
    if variables and comparison.op.symbol in ("<", "<=", ">", ">="):
        problem = "PyPTO stops with a TypeError on an `if` that compares a float variable with <, <=, > or >="
        cure = "Assign the comparison to a name, and test that name"
        frame.refuse(branch.test, "syntax.float-test", problem, cure=cure, recoverable=True)
