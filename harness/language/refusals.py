"""Where the front end asks whether the real compiler would take what it has just read.

Each function here reports a finding and lets the reading go on.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from harness.core.dtypes import DataType
from harness.core.finding import Fault, Finding
from harness.ir.enums import FunctionType, MemorySpace, TensorLayout
from harness.ir.nodes import Apply, Const, Expr
from harness.ir.op import Gives, OperandRole, Trait
from harness.ir.types import ScalarType, TensorType, TileType
from harness.language.annotations import Annotation, TensorView, TileView
from harness.language.frame import CompileUnit, Frame
from harness.language.grammar import Grammar
from harness.language.jit_calls import unknown_arguments
from harness.language.parameters import declared_as
from harness.language.parser_types import (
    ParserType,
    is_pasted,
    malformed,
    parser_type,
    returned_types,
    signature_faults,
    spelt_type,
)
from harness.language.source import Source
from harness.language.syntax import called, names_in, nodes_in
from harness.language.variables import Variables
from harness.ops.builder import is_tensor_level
from harness.ops.compiler_rules import check_call, check_scalars, takes_variables
from harness.ops.operands import ParserFault, literal
from harness.ops.registry import Spelling
from harness.ops.written import Number, WrittenCall

_FLATTENED = ("load", "create", "create_tile")  # An annotation may give their results fewer axes.


def _form(unit: CompileUnit, source: Source) -> tuple[Grammar, Variables]:
    """The checks of a function that need only its text."""
    if source not in unit.forms:
        unit.forms[source] = Grammar(source, unit.version), Variables(source, unit.version)
    form: tuple[Grammar, Variables] = unit.forms[source]
    return form


def of_text(unit: CompileUnit, sources: Iterable[Source], earlier: Iterable[Finding]) -> list[Finding]:
    """The `earlier` findings and the faults in the text of these functions, on lines where reading them found none."""
    taken = {(each.file, each.line) for each in unit.builder.findings if each.stops}
    findings, met = [*earlier], set[Source]()
    for source in sources if unit.strict else ():
        grammar, variables = _form(unit, source)
        findings += [*grammar.findings, *variables.findings, *signature_faults(source, unit.version)]
        uses = {"pl.constexpr": source.constants, "pl.jit.graph": source.jit and source.kind is FunctionType.Graph}
        faults = (unit.version.refusal(name) for name, is_used in uses.items() if is_used)
        findings += [fault.at(*source.loc) for fault in faults if fault]
        if source not in met:
            findings += unknown_arguments(source, met, unit.version)
    return [each for each in dict.fromkeys(findings) if (each.file, each.line) not in taken]


def is_literal(frame: Frame, node: ast.expr) -> bool:
    """Whether the parser sees a number here, and not a variable that holds one."""
    grammar, _ = _form(frame.unit, frame.source)
    return grammar.is_constant(node)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or isinstance(getattr(value, "type", None), ScalarType)


def _is_global(value: Any) -> bool:
    return isinstance(getattr(value, "type", None), TensorType)


def note_rebound(frame: Frame, target: ast.Name, value: Any) -> None:
    if frame.builder.in_kernel and _is_global(value):
        frame.rebound[target.id] = target.lineno


def _is_sure(frame: Frame, node: ast.AST | None) -> bool:
    """Whether we know what the parser takes this scalar for."""
    return not (frame.unsure and node) or frame.unsure.isdisjoint(names_in(node))


def note_parameter(frame: Frame, name: str, value: Any, annotation: Any) -> None:
    """Mark a scalar as unsure: the parser types it by its annotation, or sometimes writes a constant argument in."""
    declared = annotation.dtype if isinstance(annotation, Annotation) else None
    if _is_scalar(value) and (isinstance(literal(value), Const) or declared not in (None, value.type.dtype)):
        frame.unsure.add(name)


def _as_written(frame: Frame, node: ast.AST | None, value: Any, is_operand: bool) -> Any:
    """`value`, with each scalar in it as a `Number`. A flag or an enum's member is one only as an operand."""
    if isinstance(value, list | tuple):
        items: Sequence[Any] = getattr(node, "elts", ())
        items = items if len(items) == len(value) else [node] * len(value)
        return [_as_written(frame, each, item, is_operand) for each, item in zip(items, value, strict=True)]
    if not _is_scalar(value) or (isinstance(value, int) and type(value) is not int and not is_operand):
        return value
    is_number = not isinstance(value, Expr) or called(node) == "const"
    return Number(literal(value), is_number, not isinstance(value, Expr) or _is_sure(frame, node))


def _is_read(source: Apply) -> bool:
    """Whether the op gets a scalar from memory or from its core. To the real compiler, other scalars are formulas."""
    return source.op.has(Trait.ONE_ELEMENT) or source.op.gives in (Gives.BLOCK, Gives.LANE)


def _is_unnamed_read(frame: Frame, value: Any) -> bool:
    source = frame.builder.flow.source(value)
    is_here = source and getattr(source.loc, "statement", None) == frame.statement
    return bool(source and is_here and not value.is_assigned and _is_read(source))


def _needs_a_name(frame: Frame, result: Any, arguments: dict[str, Any]) -> bool:
    """Whether the code for the call that gave `result` writes to the variable that it is assigned to."""
    source = frame.builder.flow.source(result)
    if not (source and frame.builder.in_kernel) or any(result is each for each in arguments.values()):
        return False
    if isinstance(result.type, ScalarType):
        return _is_read(source)
    only_narrows = set(source.op.roles) == {None, OperandRole.VALID_EXTENT}
    is_in_place = source.op.updates and not source.op.has(Trait.STORES)
    return bool(source.inputs or source.op.has(Trait.FILLS)) and not (only_narrows or is_in_place)


def _is_deep_store(frame: Frame, result: Any, arguments: dict[str, Any]) -> bool:
    return frame.builder.in_kernel and _is_global(result) and len(result.type.shape) > 2 and "shapes" not in arguments


def op(frame: Frame, node: ast.expr, spelling: Spelling, args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
    if not frame.unit.strict:
        return
    parameters = spelling.declared.parameters
    nodes: dict[str, ast.expr] = {}
    if isinstance(node, ast.Call):
        nodes = dict(zip(parameters, node.args, strict=False))
        nodes |= {spelling.op.keywords.get(each.arg or "", each.arg or ""): each.value for each in node.keywords}
    values = dict(zip(parameters, args, strict=False))
    values |= {spelling.op.keywords.get(name, name): value for name, value in kwargs.items()}
    for name, value in values.items():
        if isinstance(value, list | tuple) and getattr(nodes.get(name), "id", "") in frame.names:
            frame.refuse(
                node,
                "syntax.list-variable",
                f"{spelling}: write the list `{name}` out in the call, or outside the function",
            )
        if isinstance(value, list | tuple) and any(_is_unnamed_read(frame, each) for each in value):
            problem = f"{spelling}: the real compiler fails on a call that is, by itself, an item of the list `{name}`"
            frame.refuse(node, "syntax.call-in-list", problem, cure="Assign it to a name first", recoverable=True)
    if node is frame.discarded and _needs_a_name(frame, result, values):
        problem = f"{spelling} gives a new value, which is dropped here, and the real toolchain fails on that"
        frame.refuse(node, "syntax.dropped-result", problem, cure="Assign the result", recoverable=True)
    if node is frame.discarded and spelling.op.has(Trait.STORES) and _is_deep_store(frame, result, values):
        problem = (
            f"the real toolchain fails on {spelling} into a tensor of three axes or more, if its result is dropped"
        )
        frame.refuse(node, "syntax.dropped-result", problem, cure="Assign it to that tensor's name", recoverable=True)
    given = {
        name: _as_written(frame, nodes.get(name, node), values[name], takes_variables(parameter))
        for name, parameter in parameters.items()
        if name in values
    }
    level, builder = is_tensor_level(spelling, [*args, *kwargs.values()]), frame.builder
    named = [
        (values[name], each.id)
        for name, each in nodes.items()
        if isinstance(each, ast.Name) and _is_global(values.get(name))
    ]
    as_given = {tensor for tensor, name in named if name not in frame.rebound}  # A tensor is loaded once.
    rebound = {tensor: (name, frame.rebound[name]) for tensor, name in named if tensor not in as_given}
    written = WrittenCall(
        spelling, builder.dialect.version, level, builder.in_kernel, given, result, frame.known, rebound
    )
    try:
        check_call(written)
    except Fault as fault:
        frame.report(node, fault)
    for warning in written.warnings:
        frame.report(node, warning, "warning")


def call(frame: Frame, node: ast.expr, name: str, *args: Any) -> Any:
    """As `frame.call`, for an op that the kernel wrote as a subscript."""
    result = frame.call(node, name, *args)
    op(frame, node, frame.builder.dialect.spellings[name], list(args), {}, result)
    return result


def operator(frame: Frame, node: ast.expr | ast.stmt, op: ast.AST, *operands: Any) -> None:
    if not all(_is_scalar(each) for each in operands):
        if any(isinstance(getattr(each, "type", None), TensorType | TileType) for each in operands):
            message = "the real compiler takes operators on scalars only, so write this as an op, such as pl.add(a, b)"
            frame.refuse(node, "syntax.tile-operator", message, recoverable=True)
        return
    is_folded = not isinstance(op, ast.cmpop) and not any(isinstance(each, Expr) for each in operands)
    if len(operands) != 2 or is_folded or not _is_sure(frame, node):
        return
    lhs, rhs = (Number(literal(each), False) for each in operands)
    if why := check_scalars(f"`{ast.unparse(node)}`" if lhs.dtype is not rhs.dtype else "an operator", lhs, rhs):
        frame.refuse(node, "dtype.scalar-operands", why)
    elif isinstance(op, ast.Div) and not frame.builder.in_kernel and {type(lhs.value), type(rhs.value)} != {int}:
        frame.refuse(
            node,
            "syntax.orchestrator-division",
            "an orchestrator has no `/`; use `//` for integers, or divide in the kernel",
        )


def condition(frame: Frame, node: ast.expr, value: Any) -> None:
    is_number = _is_scalar(value) and literal(value).type.dtype is not DataType.BOOL
    if is_number and _is_sure(frame, node):
        frame.refuse(node, "dtype.condition", f"a condition must be a BOOL, so write `{ast.unparse(node)} != 0`")


def type_of(frame: Frame, value: Any, node: ast.AST | None = None) -> ParserType | None:
    """The type that the parser gives `value`, or None if we cannot tell. `node` is the expression that gave it."""
    if _is_scalar(value) and not _is_sure(frame, node):
        return None
    return parser_type(frame.known, literal(value))


def results(frame: Frame, targets: list[ast.expr], node: ast.expr) -> None:
    """The parser takes the types of a call's results from the callee's return annotation."""
    if isinstance(node, ast.Tuple) and frame.builder.in_kernel and isinstance(targets[0], ast.Tuple):
        frame.refuse(
            node, "syntax.unpacking", "the real compiler cannot unpack a tuple in a kernel; assign one name at a time"
        )
    if isinstance(node, ast.Call) and node.args and called(node) in ("submit", "spmd_submit"):
        kernel, count = frame.source.function_named(node.args[0]), len(getattr(targets[0], "elts", targets)) - 1
        if kernel and count and not kernel.jit and not returned_types(kernel):
            frame.refuse(
                node,
                "syntax.return-annotation",
                f"{kernel.name!r} needs a return annotation before a submit can give its results",
            )
        if kernel and isinstance(targets[0], ast.Tuple) and count == 1:
            names = getattr(targets[0].elts[0], "elts", targets[0].elts[:1])
            frame.declared.update(zip(names, returned_types(kernel), strict=False))
    if (callee := frame.source.function_named(getattr(node, "func", None))) and (types := returned_types(callee)):
        names = getattr(targets[0], "elts", targets[:1])
        if len(names) == len(types):
            frame.declared.update(zip(names, types, strict=True))
        elif isinstance(targets[0], ast.Tuple) and len(names) > len(types):
            frame.refuse(
                node,
                "syntax.return-annotation",
                f"the annotation of {callee.name!r} has {len(types)} result(s), not {len(names)}",
            )


def annotated(frame: Frame, node: ast.AnnAssign, annotation: Any, value: Any) -> None:
    if why := malformed(annotation):
        return frame.refuse(node, "syntax.annotation", why)
    results(frame, [node.target], node.value or node.target)
    spelt, given = spelt_type(annotation), frame.declared.get(node.target) or type_of(frame, value, node.value)
    if not (spelt and given):
        return None
    both = spelt.dtype, given.dtype
    if spelt.kind == "Scalar" and DataType.INDEX in both and all(each.is_int() for each in both):
        given = frame.declared[node.target] = spelt if given.dtype is DataType.INDEX else given
        spelt = given
    if spelt.kind == "Tile" and len(spelt.shape) <= 2 < len(given.shape) and called(node.value) in _FLATTENED:
        given = frame.declared[node.target] = replace(given, shape=spelt.shape, valid=None)
    is_alias = isinstance(node.value, ast.Name) and frame.source.kind is FunctionType.AIC  # Other kernels get a move.
    if spelt.differs_from(given, in_detail=False):
        frame.refuse(
            node,
            "dtype.annotation",
            f"the annotation says {spelt}, but the value is {replace(given, valid=None)}",
            cure="Correct the annotation, or drop it",
        )
    elif is_alias and given.space and annotation.detail(MemorySpace) not in (None, given.space):
        problem = f"the annotation names {annotation.space.name}, but the value is in {given.space.name}"
        frame.refuse(node, "syntax.memory-space", problem, cure="An annotation moves nothing: use pl.move")
    if spelt.kind != "Scalar" and (view := annotation.detail((TensorView, TileView))):  # It replaces the value's view.
        is_static = view.valid_shape and all(type(each) is int for each in view.valid_shape)
        frame.known.types[value] = replace(frame.known.of(value), valid=tuple(view.valid_shape) if is_static else None)
    return None


def assignment(frame: Frame, target: ast.Name, value: Any) -> bool:
    """Check that a variable keeps its type. Returns whether the name is to stand for a literal."""
    if not frame.unit.strict:
        return False
    grammar, variables = _form(frame.unit, frame.source)
    note_rebound(frame, target, value)
    if target in grammar.extents:
        return True
    found, node = type_of(frame, value), variables.values.get(target) or target
    new = frame.declared.pop(target, None) or found
    if _is_scalar(value):
        of_callee = any(frame.source.function_named(each.func) for each in nodes_in(node) if isinstance(each, ast.Call))
        if new != found or of_callee or not _is_sure(frame, node):
            frame.unsure.add(target.id)
            new = new if new != found else None
    if variable := variables.assigned_by.get(target):
        if variable not in frame.types and variable.kind != "assigned":
            is_index = variable.kind == "index"
            frame.types[variable] = (
                ParserType("Scalar", DataType.INDEX) if is_index else type_of(frame, frame.names.get(target.id), target)
            )
        old = frame.types.setdefault(variable, new)
        if old and new and old.differs_from(new, in_detail=not frame.inlined):
            first = f"{target.id!r} is a {old} since line {variable.line}"
            message = f"{first}, and cannot become a {new}. Give this value a new name"
            frame.report(target, ParserFault("dtype.retyped-variable", message))
    return False


def merged(frame: Frame, node: ast.AST, what: str, first: Any, second: Any) -> None:
    """Check two values that pl.yield_ gives one name."""
    types = type_of(frame, first, node), type_of(frame, second, node)
    if types[0] and types[1] and replace(types[0], space=None).differs_from(types[1], in_detail=not frame.inlined):
        frame.refuse(
            node,
            "dtype.yield",
            f"{what} must have one type, not {types[0]} and {types[1]}",
            cure="Convert one with pl.cast or pl.reshape",
        )


def layout(frame: Frame, node: ast.expr, callee: Source, name: str, value: Any) -> None:
    """Check that an argument's bytes lie as its parameter says. A jit function that does not say takes any."""
    declared, given = declared_as(callee, name), getattr(value, "type", None)
    if not (declared and isinstance(given, TensorType) and frame.unit.version.does("layouts agree")):
        return
    is_open = is_pasted(callee) or (callee.jit and declared.layout is TensorLayout.ND)
    if not is_open and (declared.layout is TensorLayout.NZ) != (given.layout is TensorLayout.NZ):
        problem = f"{callee.name!r} takes {name!r} as {declared.layout.name}, and is given it as {given.layout.name}"
        frame.refuse(node, "signature.layout", problem, cure="Annotate both ends of the call with the same layout")


def published(frame: Frame, node: ast.stmt, value: Any) -> None:
    """Check a computed value that leaves its kernel."""
    if value in frame.known.flattened:
        cure = "store it into a tensor inside the kernel"
        frame.refuse(
            node,
            "syntax.gathered-result",
            f"the real compiler cannot pass on what a gather gives with three axes or more; {cure}",
        )
