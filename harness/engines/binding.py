"""Which spec goes to which parameter of a PyPTO program, and whether it fits there.

Both PyPTO engines bind through `bind`, so a case that one of them takes is taken by the other. The real runtime checks
almost none of this: it reads whatever bytes it is given as the parameter's type.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from copy import copy
from numbers import Integral, Real
from typing import NamedTuple

from harness.card import host
from harness.core.dtypes import DataType
from harness.core.finding import CaseError, Fault, Finding
from harness.core.platforms import MAX_AXES
from harness.core.source import Place
from harness.core.specs import ScalarSpec, TensorSpec
from harness.core.versions import Version
from harness.ir.nodes import Param, Program
from harness.ir.types import TensorType
from harness.language.annotations import Symbol
from harness.language.hosts import is_host
from harness.language.parameters import declared_as, with_constants
from harness.language.source import Source

Spec = TensorSpec | ScalarSpec

REFUSED_DTYPES = {DataType.BOOL: "UINT8 or INT8", DataType.FP64: "FP32"}


class EntryParameter(NamedTuple):
    """One parameter of an entry function. A field is None where the program does not say."""

    name: str
    is_scalar: bool | None = None
    dtype: DataType | None = None
    shape: Sequence[int | str] | None = None  # A dynamic extent is given by its name.
    default: int | float | None = None


class Entry(NamedTuple):
    """The function that a case calls."""

    name: str
    place: Place
    parameters: Sequence[EntryParameter]
    on_host: bool = False  # Then the runtime gets only the parts of its tensors that it dispatches.

    def __str__(self) -> str:
        return f"{self.name}({', '.join(parameter.name for parameter in self.parameters)})"


class Binding(NamedTuple):
    specs: dict[str, Spec]  # By parameter, in the parameters' order. A scalar's value is of its parameter's kind.
    warnings: list[Finding]


def bind(
    entry: Entry, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec], version: Version, noun: str = "spec"
) -> Binding:
    """Tensors meet the tensor parameters by position, and scalars the scalar ones. Raises `CaseError`.

    `noun` is what the messages call a spec.
    """
    specs = _pair(entry, tensors, scalars)
    findings = [*names_out_of_order(entry, specs), *_unequal_extents(entry, specs, noun)]
    for parameter in entry.parameters:
        spec = specs[parameter.name]
        if isinstance(spec, TensorSpec) and (dtype := spec.dtype.passed_as(parameter.dtype)) is not spec.dtype:
            spec = specs[parameter.name] = copy(spec)
            spec.dtype = dtype
        if entry.on_host and (other_length := _other_length(parameter, spec, noun)):
            findings.append(other_length)
        elif fault := _misfit(parameter, spec) or _refusal_of_the_runtime(spec, entry.on_host, version):
            findings.append(
                Finding("signature.argument-type", "error", f"the {noun} {spec.name!r} {fault}", *spec.place)
            )
        elif isinstance(spec, ScalarSpec):
            specs[parameter.name] = _converted(spec, parameter.dtype or spec.dtype)
    if any(finding.stops for finding in findings):
        raise CaseError(findings)
    return Binding(specs, findings)


def _pair(entry: Entry, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec]) -> dict[str, Spec]:
    tensors_left, scalars_left = list(tensors), list(scalars)
    names = [parameter.name for parameter in entry.parameters]
    given_scalars = [spec.name for spec in scalars]
    specs: dict[str, Spec] = {}
    lacking: list[EntryParameter] = []
    for position, parameter in enumerate(entry.parameters):
        is_scalar = parameter.is_scalar
        if is_scalar is None:
            is_scalar = not tensors_left or parameter.name in given_scalars
        left: list[TensorSpec] | list[ScalarSpec] = scalars_left if is_scalar else tensors_left
        # As in a Python call, naming a later parameter leaves this one to its default.
        passed_over = not left or (left[0].name in names[position + 1 :] and parameter.name not in given_scalars)
        if is_scalar and parameter.default is not None and passed_over:
            specs[parameter.name] = _default(entry, parameter.name, parameter.default)
        elif left:
            specs[parameter.name] = left.pop(0)
        else:
            lacking.append(parameter)
    if lacking:
        raise CaseError([_too_few(entry, lacking[0], tensors, scalars)])
    if tensors_left or scalars_left:
        raise CaseError([_too_many(entry, tensors if tensors_left else scalars, len(tensors_left or scalars_left))])
    return specs


def _default(entry: Entry, name: str, value: int | float) -> ScalarSpec:
    spec = ScalarSpec(name, value, "float" if isinstance(value, float) else "int64")
    spec.place = entry.place
    return spec


def _too_few(
    entry: Entry, last: EntryParameter, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec]
) -> Finding:
    """By position it is always the last parameter that goes without. The names may show which is really missing."""
    source, given = ("define_scalars", scalars) if last.is_scalar else ("define_tensors", tensors)
    names = [spec.name for spec in given]
    wanted = [each for each in entry.parameters if bool(each.is_scalar) == bool(last.is_scalar)]
    unnamed = [each.name for each in wanted if each.name not in names and each.default is None]
    missing = unnamed if set(names) <= {each.name for each in wanted} else [last.name]
    message = f"{entry} gets nothing for {_listed(missing)} from {source}, which gives {_listed(names) or 'nothing'}"
    return Finding("signature.too-few-specs", "error", message, *entry.place)


def _too_many(entry: Entry, given: Sequence[Spec], surplus: int) -> Finding:
    names = {parameter.name for parameter in entry.parameters}
    strangers = [spec for spec in given if spec.name not in names]
    extra = strangers if len(strangers) == surplus else given[-surplus:]
    kind = "tensor" if isinstance(extra[0], TensorSpec) else "scalar"
    message = f"{entry} has no {kind} parameter left for the spec {_listed([spec.name for spec in extra])}"
    if any(isinstance(spec, TensorSpec) and spec.is_output for spec in extra):
        message += ". A tensor that the entry creates and returns never leaves the card: make it a pl.Out parameter"
    return Finding("signature.too-many-specs", "error", message, *extra[0].place)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def names_out_of_order(entry: Entry | str, specs: dict[str, Spec]) -> Iterator[Finding]:
    """Specs need not have the parameters' names. Those that do are surely meant for those parameters."""
    for kind in (TensorSpec, ScalarSpec):
        pairs = {name: spec for name, spec in specs.items() if isinstance(spec, kind)}
        shared = [spec.name for spec in pairs.values() if spec.name in pairs]
        if shared != [name for name in pairs if name in shared]:
            crossed = {name: spec for name, spec in pairs.items() if spec.name in shared and spec.name != name}
            routes = ", ".join(f"{spec.name!r} goes to the parameter {name!r}" for name, spec in crossed.items())
            message = f"the specs have the names of {entry} in another order. They are passed by position, so {routes}"
            yield Finding("signature.spec-order", "warning", message, *next(iter(crossed.values())).place)


def _unequal_extents(entry: Entry, specs: dict[str, Spec], noun: str) -> Iterator[Finding]:
    """A warning only: the real toolchain lets this through, and takes the first."""
    seen: dict[str, tuple[int, str]] = {}
    for parameter in entry.parameters:
        spec = specs[parameter.name]
        given = logical_shape(spec) if isinstance(spec, TensorSpec) else ()
        for symbol, extent in zip(parameter.shape or (), given, strict=False):
            if isinstance(symbol, str) and symbol:
                first, owner = seen.setdefault(symbol, (extent, spec.name))
                if first != extent:
                    fault = f"has {extent} for the dynamic extent {symbol!r}, which is {first} in {owner!r}"
                    yield Finding(
                        "signature.dynamic-extent", "warning", f"the {noun} {spec.name!r} {fault}", *spec.place
                    )


def logical_shape(spec: TensorSpec) -> tuple[int, ...]:
    """In elements. The last extent of an FP4 spec counts bytes, which hold two each."""
    return host.logical_shape(tuple(map(int, spec.shape)), spec.dtype)


def _other_length(parameter: EntryParameter, spec: Spec, noun: str) -> Finding | None:
    """A host's arguments are never checked, and a vector has no stride to get wrong. So its code can run as it is."""
    if not (isinstance(spec, TensorSpec) and _carries(spec.dtype, parameter.dtype or spec.dtype)):
        return None
    match parameter.shape, logical_shape(spec):
        case [int(compiled)], [given] if given not in (compiled, 0):
            problem = f"the {noun} {spec.name!r} has {given} elements, but a card runs code compiled for {compiled}"
            cure = "Compile it for this length, or make the extent dynamic"
            return Finding("signature.vector-length", "error", problem, *spec.place, cure=cure, recoverable=True)
    return None


def _misfit(parameter: EntryParameter, spec: Spec) -> str | None:
    dtype = parameter.dtype or spec.dtype
    if isinstance(spec, ScalarSpec):
        why = _why_not_held(spec.value, dtype)
        return why and f"is {spec.value!r}, but the parameter {parameter.name!r} is {dtype}, which {why}"
    given = logical_shape(spec)
    shape = given if parameter.shape is None else parameter.shape
    fits = len(shape) == len(given) and all(isinstance(n, str) or n == m for n, m in zip(shape, given, strict=True))
    if fits and _carries(spec.dtype, dtype):
        return None
    return f"is {_shown(given, spec.dtype)}, but the parameter {parameter.name!r} is {_shown(shape, dtype)}"


def _shown(shape: Sequence[int | str], dtype: DataType) -> str:
    return f"Tensor[[{', '.join(str(extent) or '?' for extent in shape)}], {dtype}]"


def _carries(given: DataType, declared: DataType) -> bool:
    if given.is_int() and declared.is_int() and given.get_bit() > 8:  # The host has one type for both signs.
        return given.get_bit() == declared.get_bit()
    return given is declared or (given is DataType.UINT8 and declared.is_pair())


def _why_not_held(value: int | float, dtype: DataType) -> str | None:
    """A float may round to its neighbour. Any other change makes it a different number."""
    if not isinstance(value, Real):
        return "holds only numbers"
    if dtype.is_float():
        return _why_not_a_float(value, dtype)
    if not isinstance(value, Integral) and not float(value).is_integer():
        return "holds whole numbers only"
    bits = 1 if dtype is DataType.BOOL else dtype.get_bit()
    lowest = -(2 ** (bits - 1)) if dtype.is_signed_int() else 0
    highest = lowest + 2**bits - 1
    return None if lowest <= int(value) <= highest else f"holds {lowest} to {highest}"


def _why_not_a_float(value: int | float, dtype: DataType) -> str | None:
    import torch

    if abs(value) == math.inf or value != value:
        return None
    try:
        rounded = torch.tensor(float(value), dtype=torch.float64).to(dtype.torch_dtype).item()
    except OverflowError:
        rounded = math.inf
    return f"rounds it to {rounded}" if not math.isfinite(rounded) or (value and not rounded) else None


def _converted(spec: ScalarSpec, dtype: DataType) -> ScalarSpec:
    """A jit function is specialised on the value as Python spells it, so 3 must become 3.0 for a float."""
    converted = copy(spec)
    converted.value = (float if dtype.is_float() else bool if dtype is DataType.BOOL else int)(spec.value)
    return converted


def _refusal_of_the_runtime(spec: Spec, on_host: bool, version: Version) -> str | None:
    if isinstance(spec, ScalarSpec):
        return None
    if spec.dtype in REFUSED_DTYPES:
        return f"is {spec.dtype}, and the runtime takes no tensor of that dtype. Use {REFUSED_DTYPES[spec.dtype]}"
    if spec.dtype is DataType.FP8E5M2 and not version.does("FP8E5M2 tensors"):
        return f"is FP8E5M2, which the runtime does not take. Use FP8E4M3FN. {version.note('FP8E5M2 tensors')}"
    if 0 in spec.shape:
        return f"has the shape {list(spec.shape)}, and the runtime takes no empty tensor. Pad it to one element or more"
    if not spec.shape or (len(spec.shape) > MAX_AXES and not on_host):
        return f"has {len(spec.shape)} axes, and the runtime takes tensors of 1 to {MAX_AXES}"
    return None


def bind_constants(source: Source, scalars: Sequence[ScalarSpec]) -> tuple[Source, list[ScalarSpec]]:
    """A jit function with its pl.constexpr parameters taken from the specs of those names, and the other specs."""
    try:
        function = with_constants(source, {spec.name: spec.value for spec in scalars})
    except Fault as fault:
        finding = source.loc.finding(fault.code, fault.problem, cure="Give it in a ScalarSpec of that name")
        raise CaseError([finding]) from None
    return function, [spec for spec in scalars if spec.name not in function.constants]


def declared_entry(source: Source) -> Entry:
    """What the annotations say, before the function is compiled for its arguments."""
    parameters = [
        _annotated(source, name)._replace(default=each.default if isinstance(each.default, int | float) else None)
        for name, each in source.signature.parameters.items()
    ]
    return Entry(source.name, source.loc, parameters, is_host(source))


def _annotated(source: Source, name: str) -> EntryParameter:
    """What is malformed in an annotation is left out here. The front end reports it."""
    if (annotation := declared_as(source, name)) is None:
        return EntryParameter(name)
    dtype = annotation.dtype if isinstance(annotation.dtype, DataType) else None
    extents = annotation.shape if isinstance(annotation.shape, list | tuple) else ()
    shape = [(extent.name or "") if isinstance(extent, Symbol) else extent for extent in extents]
    well_formed = shape and all(isinstance(extent, int | str) for extent in shape)
    return EntryParameter(name, annotation.kind == "Scalar", dtype, shape if well_formed else None)


def compiled_entry(program: Program) -> Entry:
    entry = program.entry
    return Entry(entry.name, entry.loc, [_typed(param) for param in entry.params], program.on_host)


def _typed(param: Param) -> EntryParameter:
    name, declared = param.var.name, param.var.type
    if not isinstance(declared, TensorType):
        return EntryParameter(name, True, declared.dtype)
    symbols = dict(enumerate(param.symbols))
    shape = [(symbols.get(axis) or "") if extent is None else extent for axis, extent in enumerate(declared.shape)]
    return EntryParameter(name, False, declared.dtype, shape)
