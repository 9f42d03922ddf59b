"""A real program's entry function, and how the specs of a case meet it. The real runtime checks none of this."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from harness.core.blame import Place, definition_place
from harness.core.dtypes import DataType
from harness.core.finding import CaseError, Finding
from harness.core.specs import ScalarSpec, TensorSpec
from harness.engines.toolchain.diagnostics import diagnosing


class Scalar(NamedTuple):
    position: int  # Among all of the entry's parameters.
    dtype: DataType  # The parameter's, not the spec's.
    value: int | float


def to_program(source: Any, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec]) -> Any:
    """The `ir.Program` of whatever `get_program` gave. A jit function is specialised for the specs."""
    ir = import_module("pypto.ir")
    if isinstance(source, ir.Program):
        return source
    if isinstance(source, ir.Function):
        return ir.Program([source], source.name, source.span)
    if not isinstance(source, import_module("pypto.jit.decorator").JITFunction):
        message = f"get_program must return a @pl.program or a @pl.jit function, not a {type(source).__name__}"
        raise CaseError([Finding("signature", "error", message)])
    import torch

    with diagnosing(definition_place(source._func)):
        blanks = [torch.empty(list(spec.shape), dtype=spec.dtype.torch_dtype, device="meta") for spec in tensors]
        # Scalars come last, unless a parameter of the same name stands elsewhere.
        names = list(inspect.signature(source._func).parameters)
        arguments: list[object] = list(blanks)
        for spec in scalars:
            arguments.insert(names.index(spec.name) if spec.name in names else len(arguments), spec.value)
        # The public `compile` would build at once, and give a second case the first one's folder.
        _, _, *specialisation = source._bind_args(tuple(arguments), {})
        return source._compile_to_program(*specialisation, import_module("pypto.language"))


def place_of(node: Any) -> Place:
    span = node.span
    return (span.filename, span.begin_line) if span.begin_line > 0 else (None, None)


def find_entry(program: Any) -> Any | None:
    """None if the program has several candidates: the choice is then the compiler's."""
    functions = list(program.functions.values())
    for kind in ("Orchestration", "Opaque"):
        if found := [function for function in functions if function.func_type.name == kind]:
            return found[0] if len(found) == 1 else None
    return None


def match(entry: Any | None, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec]) -> list[Scalar]:
    """Check the specs against the entry, and say how each scalar must travel."""
    if entry is None:
        return [Scalar(index, spec.dtype, spec.value) for index, spec in enumerate(scalars, len(tensors))]
    parameters = list(entry.params)
    positions = [index for index, parameter in enumerate(parameters) if not hasattr(parameter.type, "shape")]
    wanted_tensors = [parameter for index, parameter in enumerate(parameters) if index not in positions]
    wanted_scalars = [parameters[index] for index in positions]
    for noun, wanted, given in (("tensor", wanted_tensors, tensors), ("scalar", wanted_scalars, scalars)):
        if len(wanted) != len(given):
            message = (
                f"{entry.name} takes {len(wanted)} {noun}(s) ({', '.join(p.name_hint for p in wanted)}), "
                f"and the case defines {len(given)} ({', '.join(spec.name for spec in given)})"
            )
            raise CaseError([Finding("signature", "error", message, *place_of(entry))])
    if findings := list(_disagreements(entry, [*wanted_tensors, *wanted_scalars], [*tensors, *scalars])):
        raise CaseError(findings)
    return [Scalar(i, _dtype(parameters[i]), spec.value) for i, spec in zip(positions, scalars, strict=True)]


def _dtype(parameter: Any) -> DataType:
    return DataType.adopt(parameter.type.dtype)


def _disagreements(
    entry: Any, parameters: Sequence[Any], specs: Sequence[TensorSpec | ScalarSpec]
) -> Iterator[Finding]:
    for parameter, spec in zip(parameters, specs, strict=True):
        dtype = _dtype(parameter)
        if isinstance(spec, ScalarSpec):
            fits = dtype.is_float() or float(spec.value).is_integer()
            given, wanted = repr(spec.value), str(dtype)
        else:
            shape = [getattr(size, "value", None) for size in parameter.type.shape]  # None where it is dynamic.
            if dtype.get_bit() < 8:
                shape[-1] = None  # Packed: the spec counts bytes.
            fits = dtype.torch_dtype == spec.dtype.torch_dtype and len(shape) == len(spec.shape)
            fits = fits and all(size in (None, own) for size, own in zip(shape, spec.shape, strict=True))
            given, wanted = f"{list(spec.shape)} {spec.dtype}", f"{shape} {dtype}".replace("None", "any")
        if not fits:
            message = f"spec {spec.name!r} is {given}, but {entry.name} takes {parameter.name_hint} as {wanted}"
            yield Finding("signature", "error", message, *spec.place)
