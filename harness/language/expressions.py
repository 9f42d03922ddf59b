"""Expressions. What is known at compile time stays a Python value; the rest becomes IR."""

from __future__ import annotations

import ast
import builtins
import operator
import textwrap
from collections.abc import Callable, Sequence, Sized
from enum import EnumMeta
from functools import reduce
from typing import Any

from harness.core.finding import Fault
from harness.core.names import did_you_mean
from harness.core.versions import MAY_BE_NEWER
from harness.ir.nodes import Const, Expr
from harness.ir.op import Trait
from harness.ir.types import ScalarType, TensorType, TileType, Type
from harness.ir.walk import defined_in
from harness.language import calls, refusals, subscripts
from harness.language.annotations import Annotation, MemRef, Split, Symbol, TensorView, TileView
from harness.language.frame import Abandoned, Frame, Keyword, Unusable
from harness.language.missing import Missing
from harness.language.source import ProgramSource, Source
from harness.language.syntax import nodes_in
from harness.ops.operands import bind, constant, describe, literal
from harness.ops.registry import Spelling

# For each operator: its meaning on Python values, on scalars, and on tiles and tensors.
_OPERATORS: dict[type[ast.AST], tuple[Callable[..., Any], str | None, str | None]] = {
    ast.Add: (operator.add, "plus", "add"),
    ast.Sub: (operator.sub, "minus", "sub"),
    ast.Mult: (operator.mul, "times", "mul"),
    ast.Div: (operator.truediv, "over", "div"),
    ast.FloorDiv: (operator.floordiv, "quotient", None),
    ast.Mod: (operator.mod, "remainder", None),
    ast.Pow: (operator.pow, "power", None),
    ast.MatMult: (operator.matmul, None, "matmul"),
    ast.BitAnd: (operator.and_, "bit_and", "and_"),
    ast.BitOr: (operator.or_, "bit_or", "or_"),
    ast.BitXor: (operator.xor, "bit_xor", "xor"),
    ast.LShift: (operator.lshift, "shift_left", "shl"),
    ast.RShift: (operator.rshift, "shift_right", "shr"),
    ast.Eq: (operator.eq, "eq", "cmp"),
    ast.NotEq: (operator.ne, "ne", "cmp"),
    ast.Lt: (operator.lt, "lt", "cmp"),
    ast.LtE: (operator.le, "le", "cmp"),
    ast.Gt: (operator.gt, "gt", "cmp"),
    ast.GtE: (operator.ge, "ge", "cmp"),
    ast.Is: (operator.is_, None, None),
    ast.IsNot: (operator.is_not, None, None),
    ast.In: (lambda item, items: item in items, None, None),
    ast.NotIn: (lambda item, items: item not in items, None, None),
}
_COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
MAX_BITS = 4096  # Of an integer that is computed at compile time.
MAX_ITEMS = 1 << 20  # Of a list or a string that is computed at compile time.
MAX_UNROLLED = 16_384  # Items of a comprehension.
_PURE_BUILTINS = {abs, bool, float, int, len, list, max, min, pow, round, str, sum, tuple}
_HOLDERS = (MemRef, Split, TensorView, TileView)  # These may be given run-time values, which they only keep.


def refuse(node: ast.AST) -> Fault:
    text = textwrap.shorten(ast.unparse(node).splitlines()[0], 120, placeholder=" ...")
    return Fault(
        "syntax.python",
        f"a kernel is not run as Python, and cannot hold `{text}` ({type(node).__name__})",
        cure="Do this outside the kernel, and pass in the result",
    )


def evaluate(frame: Frame, node: ast.expr, expected: Type | None = None) -> Any:
    try:
        value = _evaluate(frame, node, expected)
        if isinstance(value, Missing):
            raise Fault("unsupported.unknown-name", str(value))
    except Fault as fault:
        fault.node = fault.node or node
        raise
    return frame.symbols.get(value.name or "", value) if isinstance(value, Symbol) else value


def _evaluate(frame: Frame, node: ast.expr, expected: Type | None) -> Any:
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            frame.note(node.id, value := look_up(frame, node.id), "read")
            return value
        case ast.Attribute():
            return _attribute(frame, node, evaluate(frame, node.value))
        case ast.Call():
            return _call(frame, node, expected)
        case ast.List():
            return _items(frame, node.elts)
        case ast.Tuple():
            return tuple(_items(frame, node.elts))
        case ast.Dict() if all(node.keys):
            keys = _items(frame, [*filter(None, node.keys)])
            return in_python(dict, zip(keys, _items(frame, node.values), strict=True))
        case ast.BinOp():
            return operate(frame, node, node.op, evaluate(frame, node.left), evaluate(frame, node.right))
        case ast.UnaryOp():
            return _unary(frame, node, evaluate(frame, node.operand))
        case ast.Compare():
            values = _items(frame, [node.left, *node.comparators])
            tests = (operate(frame, node, op, values[i], values[i + 1]) for i, op in enumerate(node.ops))
            return reduce(lambda a, b: frame.call(node, "ir.both", a, b), tests)
        case ast.BoolOp():
            return _logic(frame, node)
        case ast.IfExp():
            test = constant(evaluate(frame, node.test))
            if isinstance(test, Expr):
                raise Fault(
                    "syntax.run-time-choice", "`a if test else b` needs a compile-time test; use an `if` statement"
                )
            return evaluate(frame, node.body if test else node.orelse)
        case ast.Subscript():
            base = evaluate(frame, node.value)
            if isinstance(base, Expr):
                return subscripts.load(frame, node, base)
            return in_python(operator.getitem, base, _python(evaluate(frame, node.slice)))
        case ast.Slice():
            return slice(*(each and constant(evaluate(frame, each)) for each in (node.lower, node.upper, node.step)))
        case ast.JoinedStr():
            parts = _items(
                frame, [each.value if isinstance(each, ast.FormattedValue) else each for each in node.values]
            )
            return "".join(part if isinstance(part, str) else describe(part) for part in parts)
    raise refuse(node)


def look_up(frame: Frame, name: str) -> Any:
    if name in frame.names:
        value = frame.names[name]
        if isinstance(value, Unusable):
            raise Fault(value.code, f"{name!r} {value.reason}") if value.reason else Abandoned()
        return value
    if name == "self" and frame.source.program:
        return frame.source.program
    if name in frame.outer:
        return frame.outer[name]
    raise Fault(
        "syntax.undefined-name", f"{name!r} is not defined here{did_you_mean(name, [*frame.names, *frame.outer])}"
    )


def _too_large(function: Callable[..., Any], args: tuple[Any, ...]) -> str:
    """The limit that this call would pass, if any. Nothing could interrupt Python once it had begun."""
    if len(args) != 2:
        return ""
    integers, bits, items = [each for each in args if isinstance(each, int)], 0, 0
    if len(integers) == 2:
        lhs, rhs = integers
        if function is operator.pow or function is pow:
            bits = (abs(lhs).bit_length() - 1) * max(rhs, 0)
        elif function is operator.lshift:
            bits = rhs
        elif function is operator.mul:
            bits = lhs.bit_length() + rhs.bit_length()
    elif function is operator.mul or function is operator.add:
        items = sum(len(each) for each in args if isinstance(each, Sized)) * max([1, *integers])
    return f"{MAX_BITS} bits" if bits > MAX_BITS else f"{MAX_ITEMS:,} items" if items > MAX_ITEMS else ""


def in_python(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if limit := _too_large(function, args):
        raise Fault("unsupported.constant-size", f"this constant has more than {limit}, which is the simulator's limit")
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Fault("syntax.constant-raises", f"at compile time this raises {type(error).__name__}: {error}") from None


def _python(value: Any) -> Any:
    return type(value)(map(_python, value)) if type(value) in (list, tuple) else constant(value)


def holds_ir(value: Any) -> bool:
    return any(map(holds_ir, value)) if isinstance(value, list | tuple) else isinstance(value, Expr)


def _items(frame: Frame, nodes: list[ast.expr]) -> list[Any]:
    values: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            values += in_python(list, evaluate(frame, node.value))
        else:
            values.append(evaluate(frame, node))
    return values


def _attribute(frame: Frame, node: ast.Attribute, base: Any) -> Any:
    if isinstance(base, ProgramSource):
        if node.attr not in base.functions:
            raise Fault(
                "syntax.undefined-name",
                f"{base.name} has no function {node.attr!r}{did_you_mean(node.attr, base.functions)}",
            )
        return base.functions[node.attr]
    if isinstance(base, Expr):
        if node.attr == "dtype":
            return base.type.dtype
        if node.attr == "shape" and isinstance(base.type, TensorType | TileType):
            return tuple(constant(frame.call(node, "ir.dim", base, axis)) for axis in range(len(base.type.shape)))
        raise Fault(
            "syntax.attribute", f"{base.type} has no attribute {node.attr!r}; ops are functions, such as pl.add(a, b)"
        )
    try:
        return getattr(base, node.attr)
    except AttributeError:
        known = [name for name in (*dir(base), *getattr(base, "__members__", ())) if not name.startswith("_")]
        newer = f". {MAY_BE_NEWER}" if isinstance(base, EnumMeta) else ""
        problem = f"there is no `{ast.unparse(node)}`{newer}{did_you_mean(node.attr, known)}"
        raise Fault("syntax.attribute", problem) from None


def operate(frame: Frame, node: ast.expr | ast.stmt, op: ast.AST, lhs: Any, rhs: Any) -> Any:
    in_python_as, on_scalars, on_tiles = _OPERATORS[type(op)]
    refusals.operator(frame, node, op, lhs, rhs)
    types = [each.type for each in (lhs, rhs) if isinstance(each, Expr)]
    numbers = all(isinstance(literal(each), Expr) and each is not None for each in (lhs, rhs))
    if not types or isinstance(op, ast.Is | ast.IsNot):
        return in_python(in_python_as, lhs, rhs)
    if all(isinstance(each, Const) or not isinstance(each, Expr) for each in (lhs, rhs)) and not numbers:
        return in_python(in_python_as, constant(lhs), constant(rhs))
    if all(isinstance(each, ScalarType) for each in types) and on_scalars:
        return frame.call(node, f"ir.{on_scalars}", lhs, rhs)
    if on_tiles == "cmp":
        return frame.call(node, "pl.cmp", lhs, rhs, _COMPARISONS.index(on_scalars or ""))
    if on_tiles:
        return frame.call(node, f"pl.{on_tiles}", lhs, rhs)
    raise Fault(
        "syntax.operator",
        f"this operator does not take {describe(lhs)} and {describe(rhs)}",
        cure="Use an op, such as pl.div or pl.rem",
    )


def _unary(frame: Frame, node: ast.UnaryOp, value: Any) -> Any:
    op = type(node.op)
    if not isinstance(value, Expr):
        table = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Not: operator.not_, ast.Invert: operator.invert}
        return in_python(table[op], value)  # type: ignore[arg-type]
    refusals.operator(frame, node, node.op, value)
    scalar = isinstance(value.type, ScalarType)
    if op is ast.USub:
        return frame.call(node, "ir.negate" if scalar else "pl.neg", value)
    if op is ast.Invert:
        return frame.call(node, "ir.bit_xor", value, -1) if scalar else frame.call(node, "pl.not_", value)
    return frame.call(node, "ir.eq", value, 0) if op is ast.Not else value


def _logic(frame: Frame, node: ast.BoolOp) -> Any:
    both = isinstance(node.op, ast.And)
    result = evaluate(frame, node.values[0])
    for operand in node.values[1:]:
        if isinstance(constant(result), Expr):
            refusals.condition(frame, node.values[0], result)
            refusals.condition(frame, operand, other := evaluate(frame, operand))
            result = frame.call(node, "ir.both" if both else "ir.either", result, other)
        elif bool(constant(result)) == both:
            result = evaluate(frame, operand)
    return result


def arguments(frame: Frame, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
    """A `predicate` stays a syntax tree: the scheduler evaluates it, not the orchestrator."""
    args, kwargs = _items(frame, node.args), {}
    for each in node.keywords:
        if each.arg is None:
            kwargs.update(in_python(dict, evaluate(frame, each.value)))
        elif each.arg == "deps":
            kwargs[each.arg] = _dependencies(frame, each.value)
        else:
            kwargs[each.arg] = each.value if each.arg == "predicate" else evaluate(frame, each.value)
    return args, kwargs


def _dependencies(frame: Frame, node: ast.expr) -> Any:
    """`deps` is the one place where the language takes a comprehension. It is unrolled."""
    if isinstance(node, ast.List | ast.Tuple) and any(isinstance(each, ast.ListComp) for each in nodes_in(node)):
        return [_dependencies(frame, each.value if isinstance(each, ast.Starred) else each) for each in node.elts]
    if not isinstance(node, ast.ListComp):
        return evaluate(frame, node)
    clause, *others = node.generators
    if others or not isinstance(clause.target, ast.Name):
        raise Fault("syntax.comprehension", "a comprehension in `deps` has one `for`, with one name")
    ids = []
    for index in _known_indices(frame, clause.iter):
        with frame.within(names=dict(frame.names)):
            frame.bind(clause.target.id, index)
            tests = (_known(evaluate(frame, test), test) for test in clause.ifs)
            if all(tests):
                ids.append(evaluate(frame, node.elt))
    return ids


def _known(value: Any, node: ast.expr) -> Any:
    if holds_ir(value := _python(value)):
        text = ast.unparse(node)
        raise Fault("syntax.comprehension", f"a comprehension is unrolled, so `{text}` must be known at compile time")
    return value


def _known_indices(frame: Frame, node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and evaluate(frame, node.func) is range:
        indices = in_python(range, *_known(_items(frame, node.args), node))
    else:
        indices = _known(evaluate(frame, node), node)
    if not isinstance(indices, range | list | tuple):
        raise Fault(
            "syntax.comprehension",
            f"a comprehension in `deps` goes over a range, list or tuple, not {describe(indices)}",
        )
    if indices[MAX_UNROLLED:]:
        raise Fault(
            "unsupported.constant-size", f"this has more than {MAX_UNROLLED} items, which is the simulator's limit"
        )
    return indices


def construct(frame: Frame, node: ast.AST, head: ast.expr) -> Any:
    """Hand `node`, which is a call, a `for` or a `with`, to the construct that `head` names."""
    named = evaluate(frame, head.func) if isinstance(head, ast.Call) else None
    if not isinstance(named, Keyword) or not isinstance(head, ast.Call):
        instead = "pl.range, pl.parallel or pl.spmd" if isinstance(node, ast.For) else "pl.at, pl.spmd or pl.scope"
        raise Fault("syntax.python", f"a kernel is not run as Python: in place of `{ast.unparse(head)}`, use {instead}")
    if type(node) not in named.forms:
        written = " or ".join({ast.For: "in a `for`", ast.With: "in a `with`"}.get(f, "as a call") for f in named.forms)
        raise Fault("syntax.construct-form", f"{named.name} is written {written}")
    for parameter in (None, *(each.arg for each in head.keywords)):
        if fault := frame.unit.version.refusal(named.name, parameter):
            frame.report(head, fault)
    bound = bind(named.name, named.declared, *arguments(frame, head))
    spread = next((p.name for p in named.declared.parameters.values() if p.kind is p.VAR_POSITIONAL), None)
    positional = bound.pop(spread) if spread else ()
    return named.handler(frame, node, *positional, **bound)


def _is_local_tile(frame: Frame, args: Sequence[Any]) -> bool:
    """Whether the first argument is a tile of this block, so that no loop or branch must carry a change to it."""
    return bool(args) and isinstance(args[0].type, TileType) and args[0] in defined_in(frame.builder.body)


def _call(frame: Frame, node: ast.Call, expected: Type | None) -> Any:
    if isinstance(node.func, ast.Attribute) and node.func.attr == "bind_dynamic" and len(node.args) == 2:
        tensor, axis, symbol = _items(frame, [node.func.value, *node.args])
        if isinstance(symbol, Symbol) and symbol.name:
            frame.symbols[symbol.name] = frame.call(node, "pl.dim", tensor, axis)
        return None
    callee = evaluate(frame, node.func)
    if isinstance(callee, Keyword):
        return construct(frame, node, node)
    args, kwargs = arguments(frame, node)
    if isinstance(callee, Source):
        return calls.call(frame, node, callee, args, kwargs)
    if isinstance(callee, Spelling):
        with calls.as_task_if_needed(frame, node, callee):
            result = frame.builder.apply(frame.loc(node), callee, args, kwargs, expected)
        refusals.op(frame, node, callee, args, kwargs, result)
        if callee.op.updates or (callee.op.has(Trait.NARROWS) and _is_local_tile(frame, args)):
            first = callee.op.parameters[0]
            named = (each.value for each in node.keywords if callee.op.keywords.get(each.arg or "", each.arg) == first)
            operand = node.args[0] if node.args else next(named, None)
            if isinstance(operand, ast.Name) and isinstance(result, Expr):
                frame.bind(operand.id, result)
        return result
    args, kwargs = _python(args), {name: _python(value) for name, value in kwargs.items()}
    name = ast.unparse(node.func)
    if callee in (min, max) and len(args) > 1 and holds_ir(args):
        return reduce(lambda a, b: frame.call(node, f"pl.{callee.__name__}", a, b), args)
    if vars(builtins).get(name) is callee and callee not in _PURE_BUILTINS:
        raise refuse(node)
    if holds_ir([*args, *kwargs.values()]) and callee not in (*_HOLDERS, len):
        message = f"`{name}` is plain Python, which a kernel cannot call on run-time values"
        raise Fault("syntax.python-call", f"{message}; decorate it with @pl.inline, or use a pl op")
    return in_python(callee, *args, **kwargs)


def annotated_type(annotation: Any) -> Type | None:
    """The type that the annotation of an assignment spells out in full, if it does."""
    if not isinstance(annotation, Annotation) or not hasattr(annotation.dtype, "get_bit"):
        return None
    if annotation.kind == "Scalar":
        return ScalarType(annotation.dtype)
    if annotation.kind not in ("Tile", "Tensor") or not isinstance(annotation.shape, list | tuple):
        return None
    shape: Any = tuple(extent if isinstance(extent, int) else None for extent in annotation.shape)
    if annotation.kind == "Tensor" or None in shape:
        return TensorType(annotation.dtype, shape)
    return TileType(annotation.dtype, shape, annotation.space)
