"""What a jit function is compiled for: shapes, dtypes and constants, and up to August the values of its scalars."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import Any

import torch

from harness.card.host import logical_shape
from harness.core.config import RunConfig
from harness.core.finding import Fault
from harness.core.versions import version_of
from harness.ir.nodes import Const, Expr, Var
from harness.ir.types import ScalarType, TensorType
from harness.language import parameters
from harness.language.annotations import RUNTIME, Symbol, is_constant
from harness.language.inlining import specialisation
from harness.language.parameters import declared_as
from harness.language.source import ProgramSource, Source
from harness.ops.operands import literal
from harness.standin.boundary import BadCall
from harness.standin.compiled import CompiledProgram, number, pinned, settings
from harness.standin.distributed import DistributedCompiledProgram, runs_on_host
from harness.standin.launch import dtype_of

Given = dict[str, Expr[Any]]


@lru_cache(maxsize=256)
def _dynamic_axes(source: Source, callers: tuple[Source, ...] = ()) -> frozenset[tuple[str, int]]:
    """The dynamic axes that the function declares, or that a callee declares for a parameter which is passed on."""
    found = set()
    for name in source.signature.parameters:
        shape = getattr(declared_as(source, name), "shape", None)
        extents = shape if isinstance(shape, list | tuple) else ()
        found |= {(name, axis) for axis, extent in enumerate(extents) if isinstance(extent, Symbol)}
    outer = source.outer_names()
    for node in ast.walk(source.node):
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "bind_dynamic"), [ast.Constant(int(axis)), *_]):
                found.add((name, axis))
            case ast.Call(ast.Name(name)) if isinstance(callee := outer.get(name), Source) and callee not in callers:
                passed = callee.arguments_in(node)
                for parameter, axis in _dynamic_axes(callee, (*callers, source)):
                    if isinstance(argument := passed.get(parameter), ast.Name):
                        found.add((argument.id, axis))
    return frozenset(found)


def _tensor(source: Source, name: str, dtype: Any, shape: Sequence[Any]) -> Var:
    dynamic = _dynamic_axes(source)
    return Var(TensorType(dtype, tuple(None if (name, axis) in dynamic else n for axis, n in enumerate(shape))))


def _scalar(source: Source, name: str, value: Any) -> Const:
    if value is RUNTIME:
        usage = f"{source.name}.compile({name}=pl.RUNTIME)"
        raise BadCall(f"{name!r} needs a value here: pl.RUNTIME is only for {usage}, with no tensors")
    if not isinstance(number(value), Real):
        raise BadCall(f"{source.name}: {name!r} must be a torch tensor or a number, not a {type(value).__name__}")
    constant: Const = literal(number(value))
    return constant


def bound(
    source: Source, args: Sequence[Any], kwargs: Mapping[str, Any], *, partial: bool = False
) -> tuple[Source, dict[str, Any]]:
    """The function with the constants of this call, and the call's other arguments by name."""
    try:
        arguments = parameters.match(source, list(args), dict(kwargs), partial=partial)
        function = parameters.with_constants(source, arguments)
    except Fault as fault:
        raise BadCall(fault.message) from None
    return function, {name: value for name, value in arguments.items() if name not in function.constants}


def from_values(source: Source, arguments: Mapping[str, Any]) -> Given:
    given: Given = {}
    for name, value in arguments.items():
        annotation, is_tensor = declared_as(source, name), isinstance(value, torch.Tensor)
        if annotation and annotation.kind == ("Scalar" if is_tensor else "Tensor"):
            raise BadCall(f"the parameter {name!r} is a pl.{annotation.kind}, and is given a {type(value).__name__}")
        if is_tensor:
            dtype = dtype_of(name, value).passed_as(annotation and annotation.dtype)
            given[name] = _tensor(source, name, dtype, logical_shape(tuple(value.shape), dtype))
        else:
            given[name] = _scalar(source, name, value)
    return given


def from_samples(
    source: Source, args: Sequence[Any], kwargs: Mapping[str, Any], config: RunConfig | None
) -> tuple[Source, Given]:
    has_tensors = args or any(isinstance(value, torch.Tensor) for value in kwargs.values())
    source, arguments = bound(source, args, kwargs, partial=not has_tensors)
    at_run_time = version_of(settings(config).pypto_version).does("run-time scalars")
    given: Given = {}
    for name in source.signature.parameters:
        annotation, value = declared_as(source, name), arguments.get(name, RUNTIME if at_run_time else None)
        is_scalar = annotation and annotation.kind == "Scalar"
        if annotation and is_scalar and value is RUNTIME and (at_run_time or not has_tensors):
            given[name] = Var(ScalarType(annotation.dtype))
        elif has_tensors or (is_scalar and name in arguments):
            given |= from_values(source, {name: value})
        elif annotation is None or annotation.dtype is None:
            raise BadCall(f"{source.name}: the annotation of {name!r} gives no shape and dtype, so pass sample tensors")
        elif is_scalar:
            raise BadCall(f"{source.name}: give the scalar {name!r} a value by keyword, or pl.RUNTIME")
        else:
            given[name] = _tensor(source, name, annotation.dtype, annotation.shape)
    return source, given


def as_program(source: Source, given: Given) -> ProgramSource:
    """A program whose entry is the function, with the types of `given` in its annotations."""
    annotated = []
    for name, parameter in source.signature.parameters.items():
        annotation, type = declared_as(source, name), given[name].type
        if annotation and isinstance(type, TensorType):
            symbols = {axis: each for axis, each in enumerate(annotation.shape or ()) if isinstance(each, Symbol)}
            shape = [symbols.get(axis, Symbol(None)) if n is None else n for axis, n in enumerate(type.shape)]
            parameter = parameter.replace(annotation=replace(annotation, shape=shape, dtype=type.dtype))
        annotated.append(parameter)
    entry = source.fixed(source.signature.replace(parameters=annotated))
    return ProgramSource(source.name, source.loc, {source.name: entry})


def _outer_constants(source: Source, seen: set[Source]) -> list[Any]:
    """The outer values that a jit function and its callees mention, those callees included."""
    outer, code, found = source.outer_names(), source.function.__code__, list[Any]()
    for value in (outer.get(name) for name in (*code.co_names, *code.co_freevars)):
        if isinstance(value, Source) and value not in seen:
            seen.add(value)
            found += [value, *_outer_constants(value, seen)]
        elif is_constant(value):
            found.append(value)
    return found


def compiled(source: Source, given: Given, config: RunConfig | None, cache: dict[Any, Any]) -> CompiledProgram:
    resolved = settings(config)
    version = version_of(resolved.pypto_version)
    folder = config.save_kernels_dir if config else None
    key = (
        resolved.platform,
        resolved.strategy,
        resolved.memory_planner,
        folder,
        resolved.runtime,
        version,
        specialisation([source, *parameters.specialising(source, given, version)]),
        specialisation(_outer_constants(source, set())) if version.does("jit constants") else None,
        repr(resolved.distributed_config),
    )
    if key not in cache:
        kind = DistributedCompiledProgram if runs_on_host(source) else CompiledProgram
        cache[key] = kind(source, given, pinned(config), folder)
    program: CompiledProgram = cache[key]
    return program
