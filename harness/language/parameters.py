"""The parameters of a kernel or an entry: their types, from annotations and from what is passed."""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from harness.card.values import NUMPY
from harness.core.ambient import Ambient
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.core.versions import Version
from harness.ir.enums import ParamDirection
from harness.ir.nodes import Const, Expr, Param, Var
from harness.ir.types import ScalarType, TensorType, Type
from harness.language.annotations import CONSTEXPR, Annotation, Symbol, as_annotation, is_constant
from harness.language.frame import Abandoned, Frame
from harness.language.inlining import specialisation
from harness.language.missing import Missing
from harness.language.source import Source
from harness.language.syntax import nodes_in
from harness.ops.operands import constant, describe
from harness.ops.scalars import unfolded


def annotation_of(source: Source, name: str) -> Any:
    annotation = source.signature.parameters[name].annotation
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, {}, source.outer_names())
        except Exception as error:
            raise Fault(
                "syntax.annotation", f"the annotation of {name!r} raises {type(error).__name__}: {error}"
            ) from None
    return None if annotation in (inspect.Parameter.empty, int, float, bool) else as_annotation(annotation)


def declared_as(source: Source, name: str) -> Annotation | None:
    """The parameter's annotation, if it is one of the language's. Reading the function reports a faulty one."""
    with suppress(Fault):
        if isinstance(annotation := annotation_of(source, name), Annotation):
            return annotation
    return None


# A sweep's values for pl.constexpr parameters, as functions of the names that the kernel sees. They beat the caller's.
SWEPT_CONSTEXPRS = Ambient[Mapping[str, Callable[[Mapping[str, Any]], Any]]]({})


def constexpr_names(source: Source) -> list[str]:
    return [name for name in source.signature.parameters if source.jit and declared_as(source, name) is CONSTEXPR]


def with_constants(source: Source, given: Mapping[str, Any]) -> Source:
    """The function without its pl.constexpr parameters, which become outer names with the values in `given`."""
    values = {name: given.get(name, source.signature.parameters[name].default) for name in constexpr_names(source)}
    values |= {
        name: swept(source.function.__globals__) for name, swept in SWEPT_CONSTEXPRS.get().items() if name in values
    }
    for name, value in values.items():
        what = f"the pl.constexpr parameter {name!r} of {source.name!r}"
        if value is inspect.Parameter.empty:
            raise Fault("signature.constexpr", f"{what} is given no value")
        if not is_constant(value):
            takes = "a number, a string, a dtype, a member of one of the language's enumerations, or a list of those"
            shown = describe(value) if isinstance(value, Expr) else f"a {type(value).__name__}"
            raise Fault("signature.constexpr", f"{what} takes {takes}, not {shown}")
    key = specialisation([*values.values()])
    if values and key not in source.variants:
        variant = source.variants[key] = copy.copy(source)
        kept = [each for each in source.signature.parameters.values() if each.name not in values]
        variant.signature, variant.constants = source.signature.replace(parameters=kept), copy.deepcopy(values)
    return source.variants[key] if values else source


def take_constants(
    frame: Frame, node: ast.expr, source: Source, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Source, list[Any], dict[str, Any]]:
    """For a call in a kernel's text: the callee with its constants, and the arguments that are left."""
    if not (names := constexpr_names(source)):
        return source, args, kwargs
    own = {name: value for name, value in kwargs.items() if name in source.signature.parameters}
    given = match(source, args, own, partial=True)
    passed = [*list(source.signature.parameters)[: len(args)], *own]
    for name in names:
        if name not in passed:
            frame.refuse(node, "signature.constexpr", f"this call must pass {name!r}, even if it has a default")
        elif isinstance(given[name], Const):
            problem = f"the pl.constexpr {name!r} is given a variable, which the compiler does not look through"
            frame.refuse(node, "signature.constexpr", problem, cure="Pass a literal, an outer name or a pl.constexpr")
    variant = with_constants(source, {name: constant(value) for name, value in given.items()})
    return variant, [], {name: value for name, value in (kwargs | given).items() if name not in names}


def specialising(source: Source, given: dict[str, Any], version: Version) -> list[tuple[str, Any]]:
    """The arguments that a function is compiled for: those of a jit function, and any whose annotation is open."""

    def is_fixed(annotation: Annotation | None) -> bool:
        if annotation and annotation.kind == "Scalar" and annotation.dtype:
            return not source.jit or version.does("run-time scalars")
        return bool(not source.jit and annotation and annotation.dtype and annotation.shape)

    return [(name, value) for name, value in given.items() if not is_fixed(declared_as(source, name))]


def _type(name: str, annotation: Any, given: Type | None) -> Type:
    """What the annotation leaves open is taken from the argument."""
    if isinstance(annotation, Missing):
        raise Fault("unsupported.unknown-name", str(annotation))
    if annotation is CONSTEXPR:
        raise Fault("syntax.annotation", f"{name!r} is a pl.constexpr, which only a jit function can have")
    if annotation is None and given:
        return given
    if not isinstance(annotation, Annotation) or annotation.kind not in ("Tensor", "Scalar"):
        raise Fault("syntax.annotation", f"the parameter {name!r} must be annotated as a pl.Tensor or a pl.Scalar")
    if annotation.kind == "Tensor" and isinstance(given, ScalarType):
        raise Fault("signature.argument-type", f"the parameter {name!r} is a pl.Tensor, but is given a scalar")
    dtype = annotation.dtype or (given and given.dtype)
    if not isinstance(dtype, DataType):
        raise Fault("syntax.annotation", f"the annotation of {name!r} needs a dtype such as pl.FP32, not {dtype!r}")
    if dtype not in NUMPY and dtype is not DataType.TASK_ID:
        raise Fault("unsupported.dtype", f"{dtype} is not simulated")
    if annotation.kind == "Scalar":
        return ScalarType(dtype)
    if annotation.shape is None and isinstance(given, TensorType):
        return TensorType(dtype, given.shape, given.layout, given.partial, annotation.distributed)
    shape = annotation.shape
    if not (isinstance(shape, list | tuple) and shape and all(isinstance(n, int | Symbol) for n in shape)):
        raise Fault(
            "syntax.annotation", f"the annotation of {name!r} needs a shape of integers and pl.dynamic, not {shape!r}"
        )
    extents = tuple(None if isinstance(extent, Symbol) else extent for extent in shape)
    return TensorType(dtype, extents, annotation.layout, bool(annotation.view.valid_shape), annotation.distributed)


def _is_overridden(declared: Type, given: TensorType) -> bool:
    """Torch carries some unsigned dtypes as signed ones, so a difference of sign alone is none."""
    if not isinstance(declared, TensorType):
        return False
    ours, theirs = declared.dtype, given.dtype
    is_carried = ours.is_unsigned_int() and theirs.is_int() and ours.get_bit() == theirs.get_bit()
    return disagreement(replace(declared, dtype=theirs) if is_carried else declared, given)


def declare(frame: Frame, given: dict[str, Any]) -> list[Param]:
    """Bind the function's parameters. `given` has the IR value of each argument that there is."""
    nodes = {node.arg: node for node in nodes_in(frame.source.node.args) if isinstance(node, ast.arg)}
    params: list[tuple[Param, Any]] = []
    compiles_scalars_in = frame.source.jit and not frame.unit.version.does("run-time scalars")
    for name in frame.source.signature.parameters:
        node, argument = nodes[name], given.get(name)
        try:
            annotation = annotation_of(frame.source, name)
            var = Var(_type(name, annotation, passed := getattr(argument, "type", None)), name)
            if frame.source.jit and isinstance(passed, TensorType) and _is_overridden(var.type, passed):
                message = f"{name!r} is annotated as {var.type}, but a jit function is compiled for its argument"
                frame.report(node, Fault("signature.annotation-overridden", f"{message}, a {passed}"), "warning")
                var, annotation = Var(passed, name), replace(annotation, shape=None, dtype=None)
        except Fault as fault:
            frame.report(node, fault)
            continue
        shape = getattr(annotation, "shape", None) or ()
        symbols = tuple(extent.name if isinstance(extent, Symbol) else None for extent in shape)
        params.append(
            (Param(var, frame.loc(node), getattr(annotation, "direction", ParamDirection.In), symbols), annotation)
        )
        specialised = compiles_scalars_in and isinstance(argument, Const) and isinstance(var.type, ScalarType)
        value = frame.call(node, "ir.convert", argument, var.type.dtype) if specialised else var
        frame.bind(name, unfolded(value) if frame.builder.in_kernel else value)  # A kernel gets it at run time.
        if specialised and not frame.builder.in_kernel:  # The real compiler writes the value in, as a literal.
            frame.names[name] = constant(argument)
        bind_symbols(frame, node, var, annotation)
    if len(params) < len(frame.source.signature.parameters):
        raise Abandoned
    for param, annotation in params:
        if annotation and isinstance(param.var.type, TensorType):
            _apply_view(frame, nodes[param.var.name], param.var, annotation)
    return [param for param, _ in params]


def bind_symbols(frame: Frame, node: ast.arg | ast.expr, tensor: Any, annotation: Any) -> None:
    if isinstance(getattr(tensor, "type", None), TensorType) and isinstance(annotation, Annotation):
        for axis, extent in enumerate(annotation.shape or ()):
            if isinstance(extent, Symbol) and extent.name and extent.name not in frame.symbols:
                frame.symbols[extent.name] = frame.call(node, "pl.dim", tensor, axis)


def _apply_view(frame: Frame, node: ast.arg, var: Var, annotation: Annotation) -> None:
    view = annotation.view
    if view.stride:
        strides = tuple(each if isinstance(each, int) else None for each in view.stride)
        frame.call(node, "ir.conforms", var, var.type.shape, strides, f"the parameter {var.name!r}")
    valid = [
        frame.symbols.get(each.name or "", frame.names.get(each.name or "")) if isinstance(each, Symbol) else each
        for each in view.valid_shape
    ]
    if valid and None not in valid:  # Otherwise it comes with the argument.
        frame.bind(var.name, frame.call(node, "ir.valid", var, valid))


def match(source: Source, args: list[Any], kwargs: dict[str, Any], *, partial: bool = False) -> dict[str, Any]:
    try:
        bound = (source.signature.bind_partial if partial else source.signature.bind)(*args, **kwargs)
    except TypeError as error:
        raise Fault(
            "signature.arguments", f"{source.name}({', '.join(source.signature.parameters)}): {error}"
        ) from None
    bound.apply_defaults()
    return dict(bound.arguments)


def disagreement(declared: Type, given: Type) -> bool:
    """Whether a tensor of type `given` certainly cannot be passed as `declared`."""
    if not (isinstance(declared, TensorType) and isinstance(given, TensorType)):
        return True
    extents = zip(declared.shape, given.shape, strict=False)
    if len(declared.shape) != len(given.shape) or any(None not in pair and pair[0] != pair[1] for pair in extents):
        return True
    return NUMPY[declared.dtype] != NUMPY[given.dtype]
