"""Simple statements, and the reading of a block, which goes on after a fault so that one compile lists them all."""

from __future__ import annotations

import ast
from typing import Any

from harness.core.finding import CaseError, Fault
from harness.ir.nodes import Const, Expr, Point, Var
from harness.ir.types import INDEX, ScalarType, TensorType, TileType, Type
from harness.language import control, debugging, expressions, miscompiles, refusals, subscripts
from harness.language.annotations import Annotation, MemRef, as_annotation
from harness.language.frame import Abandoned, Frame, Unusable, keyword
from harness.language.syntax import TOO_DEEP, assigned
from harness.ops.operands import constant, describe, literal


def block(frame: Frame, body: list[ast.stmt]) -> bool:
    """Read the statements. Returns whether they end by leaving: with `return`, `break` or `continue`."""
    outer = frame.statement
    for position, node in enumerate(body):
        frame.statement = Point(frame.source.file, node.lineno)
        frame.mark(node)
        try:
            if isinstance(node, ast.While):
                miscompiles.check_while(frame, node, body[:position])
            if _statement(frame, node):
                miscompiles.check_unreached(frame, node, body[position + 1 :])
                return True
        except (Fault, Abandoned) as error:
            if isinstance(error, Fault):
                frame.report(node, error)
            for name in assigned([node]):
                if not isinstance(getattr(frame.names.get(name), "type", None), TensorType):
                    frame.names[name] = Unusable()
        except RecursionError:  # Each function is within the limit, but not all those that call each other together.
            raise CaseError([frame.loc(node).finding("unsupported.nesting", TOO_DEEP)]) from None
        finally:
            frame.statement = outer
    return False


def _statement(frame: Frame, node: ast.stmt) -> bool:
    match node:
        case ast.Assert() | ast.Expr() if word := debugging.python_word(node):
            debugging.read_python(frame, node, word)
        case ast.Assign() | ast.Expr():
            frame.discarded = node.value if isinstance(node, ast.Expr) else None
            value = expressions.evaluate(frame, node.value)
            if isinstance(node, ast.Assign):
                refusals.results(frame, node.targets, node.value)
            _assign_all(frame, getattr(node, "targets", []), value, node.value)
        case ast.AnnAssign(value=ast.expr() as given):
            annotation = as_annotation(spelt := expressions.evaluate(frame, node.annotation))
            expected = expressions.annotated_type(annotation)
            value = expressions.evaluate(frame, given, expected)
            source = frame.builder.flow.source(value)
            popped = source and source.effects.waits  # A pipe sends no valid shape.
            if expected and popped and annotation.view.valid_shape:
                value = frame.call(node, "ir.valid", value, list(annotation.view.valid_shape))
            refusals.annotated(frame, node, spelt, value)
            if isinstance(annotation, Annotation):
                _place(frame, node, annotation.detail(MemRef), value)
            _assign_all(frame, [node.target], _as_annotated(frame, node, value, expected), given)
        case ast.AugAssign():
            operands = expressions.evaluate(frame, node.target), expressions.evaluate(frame, node.value)
            assign(frame, node.target, expressions.operate(frame, node, node.op, *operands))
        case ast.Return():
            if frame.on_return is None:
                raise Fault(
                    "syntax.jump", "`return` cannot leave the body of pl.at or pl.spmd", cure="Return after the block"
                )
            frame.on_return(frame, node, expressions.evaluate(frame, node.value) if node.value else None)
            return True
        case ast.If():
            return control.branch(frame, node)
        case ast.While() if not node.orelse:
            control.while_statement(frame, node)
        case ast.For() if not node.orelse:
            expressions.construct(frame, node, node.iter)
        case ast.With(items=[item]):
            return bool(expressions.construct(frame, node, item.context_expr))
        case ast.With():
            raise Fault("syntax.parser", "PyPTO's parser takes one block to a `with`; nest one `with` in the other")
        case ast.Break() | ast.Continue():
            control.jump(frame, node)
            return True
        case ast.Pass() | ast.AnnAssign():
            pass
        case _:
            raise expressions.refuse(node)
    return False


def _assign_all(frame: Frame, targets: list[ast.expr], value: Any, written: ast.expr) -> None:
    for target in targets:
        assign(frame, target, value, is_alias=isinstance(written, ast.Name) or written is frame.named_result)
    loop = frame.yields_to
    if loop and loop.yielded and loop.yielded[0] is None and targets:
        loop.yielded = targets[0], loop.yielded[1]


def assign(frame: Frame, target: ast.expr, value: Any, *, is_alias: bool = False) -> None:
    if isinstance(target, ast.Name):
        debugging.note_rebinding(frame, target, value)
        is_literal = refusals.assignment(frame, target, value)
        frame.bind(target.id, value, is_alias=is_alias)
        if isinstance(value, Var):
            object.__setattr__(value, "is_assigned", True)  # As its name, this is known only after it is made.
        if is_literal:
            frame.names[target.id] = constant(value)
    elif isinstance(target, ast.Subscript):
        subscripts.store(frame, target, value)
    elif isinstance(target, ast.Tuple | ast.List):
        values = value if isinstance(value, tuple | list) else (value,)
        if isinstance(value, Unusable):
            values = (value,) * len(target.elts)
        # A submit gives its results and then its task id, and the results may be unpacked as a group.
        if (
            len(target.elts) == 2
            and isinstance(target.elts[0], ast.Tuple | ast.List)
            and not isinstance(values[0], tuple)
        ):
            values = (tuple(values[:-1]), values[-1])
        if len(values) != len(target.elts):
            raise Fault(
                "syntax.unpacking", f"{len(target.elts)} names are assigned {len(values)} value(s): {describe(value)}"
            )
        for each, item in zip(target.elts, values, strict=True):
            assign(frame, each, item)
    else:
        raise expressions.refuse(target)


def _as_annotated(frame: Frame, node: ast.stmt, value: Any, expected: Type | None) -> Any:
    """A constant takes the dtype of its annotation, and in later versions so does any INDEX."""
    given = literal(value)
    is_narrowed = isinstance(given, Var) and given.type == INDEX != expected and isinstance(expected, ScalarType)
    if is_narrowed and expected and expected.dtype.is_int() and frame.unit.version.does("annotations cast"):
        return frame.call(node, "ir.annotated", given, expected.dtype)
    if not (isinstance(given, Const) and given.value is not None and isinstance(expected, ScalarType)):
        return value
    fits = expected.dtype.is_float() or given.value % 1 == 0
    return frame.call(node, "ir.convert", given, expected.dtype) if fits else value


@keyword("pl.static_assert", ast.Call)
def static_assert(frame: Frame, node: ast.Call, condition: Any, msg: str = "") -> None:
    """Refuses the kernel unless a compile-time condition holds."""
    if isinstance(constant(condition), Expr):
        raise Fault("syntax.static-assert", "pl.static_assert needs a condition that is known at compile time")
    if not constant(condition):
        raise Fault(
            "syntax.static-assert",
            f"pl.static_assert failed: {msg or ast.unparse(node.args[0] if node.args else node)}",
        )


@keyword("pl.static_print", ast.Call)
def static_print(frame: Frame, node: ast.Call, *values: Any) -> None:
    """Prints its arguments while the kernel is compiled."""
    if not frame.unit.quiet:
        texts = (each if isinstance(each, str) else describe(each) for each in values)
        print(f"static_print [{frame.loc(node)}]:", *texts)


@keyword("pl.func_attr", ast.Call)
def func_attr(frame: Frame, node: ast.Call, attrs: Any) -> None:
    """Gives the function attributes."""
    if not isinstance(attrs, dict):
        raise Fault("syntax.func-attr", f"pl.func_attr takes a dict, not {describe(attrs)}")
    frame.attrs.update(attrs)


def _place(frame: Frame, node: ast.AnnAssign, placement: MemRef | None, tile: Any) -> None:
    """Bind a tile to the allocation that its annotation declares, as in `pl.MemRef(slots=2)[i]`."""
    if not (placement and placement.declares and isinstance(getattr(tile, "type", None), TileType)):
        return
    name, slots, slot = (
        placement.name or _memref_name(frame, node.annotation),
        placement.slots,
        constant(placement.slot),
    )
    source = frame.builder.flow.source(tile)
    if not isinstance(name, str) or not name:
        fault = 'a pl.MemRef needs a name: write `pl.MemRef("stage")`, or assign it to one outside the function'
    elif type(slots) is not int or slots < 1:
        fault = f"`slots` must be a positive integer, not {slots!r}"
    elif slot is not None and slots == 1:
        fault = f"{name!r} has one slot, so it takes no subscript. Declare it as pl.MemRef(slots=N)"
    elif not (slot is None or isinstance(slot, Expr) or (type(slot) is int and 0 <= slot < slots)):
        fault = f"{name!r} has the slots 0 to {slots - 1}, and not {slot!r}"
    elif isinstance(slot, Expr) and frame.known.may_fold(slot):
        fault = "the real compiler fails on a slot that depends on the index of a pl.unroll. Use pl.range"
    elif (first := frame.slots.setdefault(name, slots)) != slots:
        fault = f"{name!r} is declared with {first} slot(s) above, and with {slots} here"
    elif source and source.effects.alias is not None and frame.builder.flow.owner(tile) is not tile:
        fault = "this result shares the memory of its operand, so it cannot take a pl.MemRef. Bind the operand"
    else:
        frame.call(node, "ir.placed", tile, name, slots, -1 if isinstance(slot, Expr) else slot or 0)
        return
    frame.refuse(node, "syntax.memref", fault)


def _memref_name(frame: Frame, annotation: ast.expr) -> str:
    """A declaration with no name of its own takes that of its variable."""
    names = (each.id for each in ast.walk(annotation) if isinstance(each, ast.Name))
    return next((name for name in names if isinstance(frame.names.get(name, frame.outer.get(name)), MemRef)), "")
