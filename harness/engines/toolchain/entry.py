"""A real program's entry function, the arguments that a case gives it, and which way its tensors travel."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from harness.core import engine
from harness.core.dtypes import DataType
from harness.core.finding import CaseError, Finding
from harness.core.source import Place, definition_place
from harness.core.specs import ScalarSpec, TensorSpec
from harness.core.versions import installed_version, version_of
from harness.engines.binding import Binding, Entry, EntryParameter, bind
from harness.engines.toolchain.counterparts import SPECIALISING
from harness.engines.toolchain.diagnostics import diagnosing
from harness.engines.toolchain.installation import optional, used


def calls_in(program: Any) -> list[Any]:
    """Every call in the program, of an op or of another function."""
    ir, calls = import_module("pypto.ir"), []

    def visit_call(visitor: object, call: Any) -> None:
        calls.append(call)
        for argument in call.args:  # The binding does not call an override again from inside it.
            if isinstance(argument, ir.Call):
                visit_call(visitor, argument)

    type("Collector", (ir.IRVisitor,), {"visit_call": visit_call})().visit_program(program)
    return calls


class ScalarArgument(NamedTuple):
    position: int  # Among all of the entry's parameters.
    dtype: DataType  # The parameter's, not the spec's.
    value: int | float


@dataclass(frozen=True)
class BoundProgram:
    """What to compile, and how to launch it."""

    program: Any  # An `ir.Program`.
    entry: Entry
    scalars: list[ScalarArgument]
    warnings: list[Finding]


def prepare(source: Any, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec]) -> BoundProgram:
    """`source` is whatever `get_program` gave. Raises `CaseError`."""
    ir, version = import_module("pypto.ir"), version_of(installed_version())
    if isinstance(source, ir.Program | ir.Function):
        program = source if isinstance(source, ir.Program) else ir.Program([source], source.name, source.span)
        entry = _entry_of_program(program)
        binding = bind(entry, tensors, scalars, version)
    elif isinstance(source, import_module("pypto.jit.decorator").JITFunction):
        entry = _entry_of_jit(source._func, source._func_type == "host")
        constants = {spec.name: spec.value for spec in scalars if spec.name in _constexprs(source._func)}
        binding = bind(entry, tensors, [spec for spec in scalars if spec.name not in constants], version)
        with diagnosing(entry.place), SPECIALISING.using(True):
            program = _specialise(source, entry, binding, constants)
    else:
        message = f"get_program must return a @pl.program or a @pl.jit function, not a {type(source).__name__}"
        raise CaseError([Finding("signature.not-a-program", "error", message)])
    # The compiled program has the last word on dtypes: it alone can read every annotation of a jit function.
    compiled, specs = _entry_of_program(program).parameters, binding.specs.values()
    values = [
        ScalarArgument(position, parameter.dtype or spec.dtype, spec.value)
        for position, (parameter, spec) in enumerate(zip(compiled, specs, strict=True))
        if isinstance(spec, ScalarSpec)
    ]
    return BoundProgram(program, entry, values, binding.warnings)


def _entry_of_program(program: Any) -> Entry:
    """The first function that no other one calls, and an orchestrator if there is one: the embedded engine's choice."""
    ir = import_module("pypto.ir")
    called = {call.op.name for call in calls_in(program) if isinstance(call.op, ir.GlobalVar)}
    free = [function for function in program.functions.values() if function.name not in called]
    free.sort(key=lambda function: function.span.begin_line)
    entries = [each for each in free if (each.level, each.role) == (ir.Level.HOST, ir.Role.Orchestrator)]
    entries += [each for kind in ("Orchestration", "Opaque") for each in free if each.func_type.name == kind]
    if not entries and len(free) != 1:
        message = f"{program.name} has no entry: give it a function with `type=pl.FunctionType.Orchestration`"
        raise CaseError([Finding("syntax.no-entry", "error", message, *place_of(program))])
    function = (entries or free)[0]
    parameters = [_typed(each.name_hint, each.type) for each in function.params]
    return Entry(function.name, place_of(function), parameters, function.level == ir.Level.HOST)


def place_of(program: Any) -> Place:
    """Of a jit function, or of a node of the IR."""
    if hasattr(program, "_func"):
        return definition_place(program._func)
    span = getattr(program, "span", None)
    return (span.filename, span.begin_line) if span and span.begin_line > 0 else (None, None)


def _typed(name: str, declared: Any) -> EntryParameter:
    """`declared` is a type of the IR, or an annotation such as `pl.Tensor[[16, 32], pl.FP32]`."""
    dtype = declared.dtype and DataType.adopt(declared.dtype)
    if not hasattr(declared, "shape"):
        return EntryParameter(name, True, dtype)
    return EntryParameter(name, False, dtype, declared.shape and [_extent(each) for each in declared.shape])


def _extent(extent: Any) -> int | str:
    """A number, or the name of a dynamic extent. One that is an expression has an empty name."""
    value = getattr(extent, "value", extent)
    return value if isinstance(value, int) else getattr(extent, "name_hint", getattr(extent, "name", ""))


def _constexprs(function: Any) -> set[str]:
    """The names of its pl.constexpr parameters, which the compiled program does not take."""
    marker, parameters = optional("language", "constexpr"), inspect.signature(function).parameters.values()
    return {
        each.name
        for each in parameters
        if marker is not None and (each.annotation is marker or str(each.annotation).endswith("constexpr"))
    }


def _entry_of_jit(function: Any, on_host: bool) -> Entry:
    parameters, constants = [], _constexprs(function)
    for name, declared in inspect.signature(function).parameters.items():
        if name in constants:
            continue
        default = declared.default if isinstance(declared.default, int | float) else None
        parameters.append(_annotated(name, declared.annotation, function)._replace(default=default))
    return Entry(function.__name__, definition_place(function), parameters, on_host)


def _annotated(name: str, annotation: Any, function: Any) -> EntryParameter:
    if isinstance(annotation, str):
        with suppress(Exception):  # It names a local of an outer function. The compiler reads only its text.
            annotation = eval(annotation, function.__globals__)
    if isinstance(annotation, str | type):  # The class is a bare `pl.Tensor`, or the mark of no annotation.
        return EntryParameter(
            name, False if "Tensor" in str(annotation) else True if "Scalar" in str(annotation) else None
        )
    if hasattr(annotation, "dtype"):
        return _typed(name, annotation)
    with suppress(ValueError):
        return EntryParameter(name, True, DataType.adopt(annotation))  # `n: pl.INT32`
    return EntryParameter(name)


def _specialise(source: Any, entry: Entry, binding: Binding, constants: Mapping[str, Any]) -> Any:
    """The public `compile` would build at once, and give a second case the first one's folder."""
    import torch

    is_public = hasattr(source, "specialize")  # It came after August 2026.

    def sample(parameter: EntryParameter) -> Any:
        if isinstance(spec := binding.specs[parameter.name], ScalarSpec):
            return spec.value
        dtype = parameter.dtype or spec.dtype
        held = getattr(torch, dtype.name.lower()) if is_public and dtype.is_unsigned_int() else spec.dtype.torch_dtype
        return torch.empty(list(spec.shape), dtype=held, device="meta")

    samples = {parameter.name: sample(parameter) for parameter in entry.parameters}
    if is_public:
        return source.specialize(**samples, **constants)
    pl = import_module("pypto.language")
    _, _, tensor_types, *rest = source._bind_args(tuple(samples.values()), {})
    for parameter in entry.parameters:  # PyPTO went by the torch dtypes, in which wide unsigned types travel as signed.
        dtype = parameter.dtype or binding.specs[parameter.name].dtype
        if parameter.name in tensor_types and dtype.is_unsigned_int():
            tensor_types[parameter.name] = replace(tensor_types[parameter.name], dtype=getattr(pl, dtype.name))
    return used("specialize")(source, tensor_types, *rest, pl)


# The file is read and not run, as it imports the runtime.
_SIGNATURE = re.compile(r'^ORCHESTRATION = \{[^}]*"signature": \[([^]]*)\]', re.MULTILINE)
_NAMES = {"IN": "In", "OUT": "Out", "INOUT": "InOut"}


def parameters_of(program: Any, entry: Entry, folder: Path, specs: Sequence[TensorSpec]) -> dict[str, engine.Parameter]:
    """Which way each tensor travels, by spec name: as the entry declares it, and as the build in `folder` has it."""
    config = folder / "kernel_config.py"
    found = _SIGNATURE.search(config.read_text(encoding="utf-8")) if config.exists() else None
    function = next(each for each in program.functions.values() if each.name == entry.name)
    pairs = zip(function.params, function.param_directions, strict=True)
    declared = [direction.name for param, direction in pairs if hasattr(param.type, "shape")]
    # With no signature, the runtime copies every tensor both ways.
    settled = [_NAMES[each] for each in re.findall(r"\.(\w+)", found[1])] if found else ["InOut"] * len(declared)
    return {
        spec.name: engine.Parameter(*directions, entry.place)
        for spec, directions in zip(specs, zip(declared, settled, strict=False), strict=False)
    }
