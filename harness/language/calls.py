"""Calls of decorated functions. A kernel that an orchestrator calls becomes a task; anything else is inlined."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from harness.core.finding import Fault
from harness.core.versions import Version
from harness.ir.enums import FunctionType, Level, ParamDirection, SplitMode
from harness.ir.nodes import Allocate, Const, Expr, Function, Launch, Loc, Param, Part, Return, Var
from harness.ir.op import Trait
from harness.ir.types import TASK_ID, ScalarType, TensorType, TileType
from harness.ir.walk import free_variables, launches
from harness.language import graphs, inlining, miscompiles, parameters, refusals, statements
from harness.language.frame import Abandoned, CompileUnit, Frame, Unusable
from harness.language.source import Source
from harness.language.syntax import called
from harness.ops.builder import name_once
from harness.ops.operands import constant, describe, literal
from harness.ops.registry import Spelling

KERNELS = (FunctionType.InCore, FunctionType.AIC, FunctionType.AIV)
WRAPPERS = (FunctionType.Group, FunctionType.Spmd)
MAX_CALL_DEPTH = 32
_KIND_AT_LEVEL: dict[object, FunctionType] = {
    Level.AIC: FunctionType.AIC,
    Level.AIV: FunctionType.AIV,
    Level.CORE_GROUP: FunctionType.Group,
}

_THROUGH_A_TENSOR = "Write it to a tensor with pl.write, and read that after the launch"
STAYS_INSIDE = Unusable(
    f"is a scalar or an array that a kernel computed, and only tensors leave a kernel. {_THROUGH_A_TENSOR}"
)


class Untracked(NamedTuple):
    """`pl.no_dep(tensor)` as an argument."""

    tensor: Any


@dataclass
class Callee:
    """A kernel that has been read. `result` has the parameters that it returns; a tile gets a `hidden` parameter."""

    function: Function
    result: Any
    hidden: list[Param]


@contextmanager
def entering(unit: CompileUnit, source: Source) -> Iterator[None]:
    if source in unit.calling:
        raise Fault("syntax.recursion", f"{source.name!r} calls itself, which a kernel cannot", cure="Write a loop")
    if len(unit.calling) >= MAX_CALL_DEPTH:
        raise Fault(
            "unsupported.call-depth",
            f"calls are nested more than {MAX_CALL_DEPTH} deep, which is the simulator's limit",
        )
    if any(source.options.get(name) for name in ("external_source", "external")):
        raise Fault(
            "unsupported.external-kernel", f"{source.name!r} is written in C++, which only the real toolchain can build"
        )
    if not isinstance(source.kind, FunctionType):
        raise Fault("unsupported.function-type", f"{source.name!r} has the function type {source.kind}")
    unit.calling.append(source)
    try:
        yield
    finally:
        unit.calling.pop()


def call(frame: Frame, node: ast.expr, source: Source, args: list[Any], kwargs: dict[str, Any]) -> Any:
    source, args, kwargs = parameters.take_constants(frame, node, source, args, kwargs)
    if frame.unit.host and not frame.builder.in_kernel and source.kind is not FunctionType.Inline:
        return frame.unit.host.call(frame, node, source, args, kwargs)
    given = parameters.match(source, args, kwargs)
    if source.kind in KERNELS + WRAPPERS and not frame.builder.in_kernel:
        result, task = launch(frame, node, source, given)
        frame.emit(replace(task, discarded=node is frame.discarded))
        return result
    if source.kind is not FunctionType.Inline and frame.builder.in_kernel:
        what = f"a kernel can call only inline functions, and {source.name!r} is not one"
        frame.refuse(node, "syntax.call-in-kernel", what, cure="Call it from the orchestrator, or make it inline")
    for name, value in given.items():
        if isinstance(value, Var):
            name_once(value, name)
        refusals.layout(frame, node, source, name, value)
    if source.kind is FunctionType.Graph and frame.unit.version.has("pl.graph"):
        return graphs.record(frame, node, lambda: _inline(frame, node, source, given)[0])
    returned = getattr(source.node.body[-1], "value", None)
    if isinstance(returned, ast.Name) and returned.id not in given:
        frame.named_result = node
    return inlining.read_once(frame, frame.loc(node), source, given, lambda: _inline(frame, node, source, given)[0])


def _inline(caller: Frame, node: ast.expr, source: Source, given: dict[str, Any]) -> tuple[Any, Frame]:
    results = []

    def on_return(frame: Frame, _: ast.stmt, value: Any) -> None:
        if frame.conditional:
            raise Fault("unsupported.early-return", "a function that is inlined can return only at its end")
        results.append(value)

    with entering(caller.unit, source):
        frame, faults = Frame(caller.unit, source, on_return), caller.builder.faults
        frame.inlined, frame.prefix = True, f"{source.name}."
        for name, value in given.items():
            frame.bind(name, value)
            refusals.note_parameter(frame, name, value, parameters.annotation_of(source, name))
            parameters.bind_symbols(frame, node, value, parameters.annotation_of(source, name))
        frame.symbols = {**caller.symbols, **frame.symbols}
        statements.block(frame, source.node.body)
    if frame.last_naming and caller.builder.in_kernel:
        caller.builder.body.append(replace(frame.last_naming, name=frame.prefix, how="ended"))
    return results[0] if results else Unusable() if caller.builder.faults > faults else None, frame


def frozen(attrs: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    values = {name: constant(value) for name, value in attrs.items()}
    split, slots = values.get("split"), values.get("slot_num")
    if not (split is None or isinstance(split, SplitMode) or (type(split) is int and 0 <= split <= 4)):
        raise Fault("syntax.split-mode", f"a split takes a pl.SplitMode, not {describe(split)}")
    if not (slots is None or (type(slots) is int and slots > 0)):
        raise Fault("syntax.slot-count", f"`slot_num` must be a positive integer, not {describe(slots)}")
    return tuple(values.items())


def output_for(tile: TileType) -> TensorType:
    return TensorType(tile.nominal or tile.dtype, tile.shape, partial=True)


def _kernel(unit: CompileUnit, source: Source, given: dict[str, Any]) -> Callee:
    key = source, inlining.specialisation(parameters.specialising(source, given, unit.version))
    if key in unit.kernels:
        return unit.kernels[key]  # type: ignore[no-any-return]
    hidden: dict[int, Param] = {}
    shapes = []

    def leaving(frame: Frame, node: ast.stmt, value: Any, position: int) -> Any:
        if isinstance(value, Var) and isinstance(value.type, TensorType):
            found = unit.builder.flow.roots(value)
            if len(found) == 1:
                return found[0]
            return Unusable("is one of several tensors, which the kernel picks at run time")
        if isinstance(value, Var) and isinstance(value.type, TileType):
            param = Param(Var(output_for(value.type), value.name), frame.loc(node), ParamDirection.Out)
            refusals.published(frame, node, value)
            frame.call(node, "ir.publish", value, hidden.setdefault(position, param).var)
            return hidden[position].var
        is_scalar = value is not None and isinstance(getattr(literal(value), "type", None), ScalarType)
        if is_scalar and unit.version.does("no scalar results"):
            frame.refuse(node, "syntax.scalar-result", "a kernel cannot return a scalar", cure=_THROUGH_A_TENSOR)
        return STAYS_INSIDE if isinstance(value, Var) else value

    def on_return(frame: Frame, node: ast.stmt, value: Any) -> None:
        items = value if isinstance(value, tuple | list) else [value]
        results = tuple(leaving(frame, node, item, position) for position, item in enumerate(items))
        shapes.append(results if isinstance(value, tuple | list) else results[0])
        if shapes[0] != shapes[-1]:
            raise Fault("unsupported.differing-returns", "every `return` of a kernel must give the same tensors")
        frame.emit(Return(frame.loc(node), ()))

    with entering(unit, source), unit.builder.block(in_kernel=True) as body:
        frame, faults = Frame(unit, source, on_return), unit.builder.faults
        params = parameters.declare(frame, given)
        frame.unsure |= {name for name, value in frame.names.items() if isinstance(value, Const)}
        statements.block(frame, source.node.body)
        miscompiles.check_kernel_returns(frame, params)
    result = shapes[0] if shapes else Unusable() if unit.builder.faults > faults else None
    params += hidden.values()
    function = Function(source.name, source.loc, source.kind, tuple(params), tuple(body), frozen(frame.attrs))
    callee = unit.kernels[key] = Callee(function, result, list(hidden.values()))
    return callee


def argument_for(frame: Frame, node: ast.expr, kernel: Function, param: Param, value: Any) -> Expr[Any]:
    declared, what = param.var.type, f"the parameter {param.var.name!r} of {kernel.name!r} ({param.loc})"
    given = getattr(value, "type", None)
    if isinstance(declared, ScalarType) and isinstance(given, ScalarType):
        if (
            isinstance(value, Const)
            and given.dtype.is_float()
            and abs(round(value.value, 6) - value.value) > abs(value.value) / 1024
        ):
            message = f"the real compiler writes a constant argument with six decimals, so {value.value} becomes"
            message, cure = f"{message} {value.value:.6f} on a card", "Write the constant in the kernel"
            frame.report(node, Fault("dtype.six-decimals", message, cure=cure, recoverable=True))
        return value if given == TASK_ID else frame.call(node, "ir.slot", value, declared.dtype)  # type: ignore[no-any-return]
    if given is None or parameters.disagreement(declared, given):
        raise Fault(
            "signature.argument-type",
            f"{what} is declared {declared}, but is given {describe(value)}",
            cure="Make the two agree, or declare the extents that vary with pl.dynamic",
        )
    if any(want is not None and got is None for want, got in zip(declared.shape, given.shape, strict=True)):
        frame.call(node, "ir.conforms", value, declared.shape, None, what)
    # A kernel that does not declare a valid shape sees all of its argument.
    return frame.call(node, "ir.valid", value, None) if given.partial and not declared.partial else value  # type: ignore[no-any-return]


def allocation(loc: Loc, type: TensorType, name: str) -> Allocate:
    if None in type.shape:
        raise Fault("unsupported.dynamic-result", f"{name!r} has a dynamic shape, so pass a tensor for it")
    why = f"{repr(name) if name else 'a tensor'} is allocated for a kernel's result, and not cleared"
    return Allocate(loc, Var(type), tuple(map(literal, type.shape)), why)


def _typed_by_level(source: Source, node: ast.expr, version: Version) -> Source:
    """One function may be decorated for each core, so `peer_func` can also name a kernel as this call does."""
    kind = _KIND_AT_LEVEL.get(source.options.get("level"))
    if not (kind and source.jit and source.kind is FunctionType.InCore and version.does("typed jit kernels")):
        return source
    if (alias := called(node)) not in source.variants:
        typed = source.variants[alias] = copy.copy(source)
        typed.kind, typed.options, typed.variants = kind, {**source.options, "attrs": {"alias": alias}}, {}
    return source.variants[alias]


def launch(frame: Frame, node: ast.expr, source: Source, given: dict[str, Any]) -> tuple[Any, Launch]:
    """The value of a call of a kernel or a group, and its task, which the caller emits.

    The runtime allocates the pl.Out parameters that `given` leaves out.
    """
    source = _typed_by_level(source, node, frame.unit.version)
    untracked = tuple(value.tensor for value in given.values() if isinstance(value, Untracked))
    given = {name: literal(value.tensor if isinstance(value, Untracked) else value) for name, value in given.items()}
    for name, value in given.items():
        refusals.layout(frame, node, source, name, value)
    if source.kind in WRAPPERS:
        (result, inner), task = as_one_task(frame, lambda: _inline(frame, node, source, given))
        if "core_num" in inner.attrs:
            blocks, together = literal(inner.attrs["core_num"]), bool(constant(inner.attrs.get("sync_start")))
            task = replace(task, blocks=blocks, sync_start=together)
        return result, replace(task, no_dep=task.no_dep + untracked)
    callee, loc = _kernel(frame.unit, source, given), frame.loc(node)
    args, outputs = [], []
    passed: dict[Any, Any] = {}
    for param in callee.function.params:
        name = param.var.name
        argument: Expr[Any]
        if param in callee.hidden:
            frame.emit(output := allocation(loc, param.var.type, name))
            argument = passed[param.var] = output.result
        elif name in given:
            argument, passed[param.var] = argument_for(frame, node, callee.function, param, given[name]), given[name]
        elif param.direction is ParamDirection.Out and isinstance(param.var.type, TensorType):
            outputs.append(allocation(loc, param.var.type, name))
            argument = passed[param.var] = outputs[-1].result
        else:
            raise Fault("signature.missing-argument", f"the call of {source.name!r} gives nothing for {name!r}")
        args.append(argument)
    task = Launch(loc, (Part(callee.function, tuple(args)),), Var(TASK_ID), tuple(outputs), no_dep=untracked)
    results = callee.result if isinstance(callee.result, tuple) else (callee.result,)
    results = tuple(passed.get(each, each) if isinstance(each, Var) else each for each in results)
    return results if isinstance(callee.result, tuple) else results[0], task


def as_one_task(frame: Frame, read: Callable[[], Any]) -> tuple[Any, Launch]:
    """Read a body whose kernels share a cluster, and make its launches one task, which the caller emits."""
    faults, graphs_before = frame.builder.faults, len(frame.unit.graphs)
    with frame.builder.block() as body:
        result = read()
    found = list(launches(body))
    if len(frame.unit.graphs) > graphs_before:
        raise Fault(
            "syntax.graph-place",
            "this block is one task, so it cannot hold a graph of tasks",
            cure="Move the graph out of the block",
        )
    if not found and frame.builder.faults > faults:
        raise Abandoned
    if not found:
        raise Fault("syntax.no-kernel", "this launches no kernel", cure="Call a kernel in it, or open a `pl.at` block")
    if any(each not in body or (each.blocks and len(found) > 1) for each in found):
        raise Fault(
            "unsupported.nested-launch",
            "the kernels of one task must be called side by side, outside any loop or branch",
        )
    task = found[0]
    for other in found[1:]:
        joined = {name: getattr(task, name) + getattr(other, name) for name in ("parts", "outputs", "deps", "no_dep")}
        task = replace(task, **joined)
        frame.names.update({name: task.task_id for name, value in frame.names.items() if value is other.task_id})
    frame.builder.body += [stmt for stmt in body if stmt not in found]
    return result, task


@contextmanager
def as_task_if_needed(frame: Frame, node: ast.Call, spelling: Spelling) -> Iterator[None]:
    """Some collectives, where a card's orchestrator calls them, are tasks of their own."""
    on_card = spelling.op.has(Trait.MAKES_A_TASK) and not (frame.builder.in_kernel or frame.unit.host)
    if not (on_card and frame.unit.version.does("collectives as tasks")):
        yield
        return
    with frame.builder.block(in_kernel=True) as body:
        yield
    loc, captured = frame.loc(node), free_variables(body)
    params = tuple(Param(var, loc) for var in captured)
    kernel = Function(spelling.op.name, loc, FunctionType.InCore, params, tuple(body))
    frame.emit(Launch(loc, (Part(kernel, tuple(captured)),), Var(TASK_ID)))
