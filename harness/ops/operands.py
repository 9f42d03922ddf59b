"""What the annotation of a parameter accepts, and the binding of a call's arguments to parameters."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, IntEnum
from functools import cache
from typing import Annotated, Any, get_args, get_origin

from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.core.names import did_you_mean
from harness.core.versions import MAY_BE_NEWER
from harness.ir import enums
from harness.ir.nodes import Const, Expr
from harness.ir.op import OperandRole
from harness.ir.types import BOOL, FLOAT, INDEX, TASK_ID, ArrayType, ScalarType, TensorType, TileType

Tile = Expr[TileType]  # At tensor level, a tensor in global memory is loaded to make one.
Tensor = Expr[TensorType]
Array = Expr[ArrayType]
Scalar = Expr[ScalarType]
Index = Expr[ScalarType]
Indices = tuple[Expr[ScalarType], ...]
Shape = tuple[int, ...]
Fields = tuple[tuple[str, str], ...]  # A dict of strings, as its items.

# Each of these also tells checks and mutation what a parameter is for. The string names the `KINDS` that it accepts.
Left = Annotated[Tile, OperandRole.LEFT, "Tile"]
Right = Annotated[Tile, OperandRole.RIGHT, "Tile"]
Accumulator = Annotated[Tile, OperandRole.ACCUMULATOR, "Tile"]
Bias = Annotated[Tile, OperandRole.BIAS, "Tile"]
Mask = Annotated[Tile, OperandRole.MASK, "Tile"]
Scratch = Annotated[Tile, OperandRole.SCRATCH, "Tile"]
ShapeOnly = Annotated[Tile, OperandRole.SHAPE_ONLY, "Tile"]
Overwrite = Annotated[Scalar, OperandRole.OVERWRITE, "Scalar"]
Target = Annotated[Tensor | Tile, OperandRole.TARGET, "Tensor | Tile"]
TargetTensor = Annotated[Tensor, OperandRole.TARGET, "Tensor"]
Stored = Annotated[Tensor | Tile, OperandRole.STORED, "Tensor | Tile"]
StoredTile = Annotated[Tile, OperandRole.STORED, "Tile"]
StoredScalar = Annotated[Scalar, OperandRole.STORED, "Scalar"]
Unfolding = Annotated[Indices, OperandRole.UNFOLDING, "Indices"]
Offset = Annotated[Index, OperandRole.OFFSET, "Index"]
Offsets = Annotated[Indices, OperandRole.OFFSET, "Indices"]
SwappedAxis = Annotated[int, OperandRole.SWAPPED_AXIS, "int"]
Slot = Annotated[int, OperandRole.SLOT, "int"]
ValidExtent = Annotated[Index, OperandRole.VALID_EXTENT, "Index"]
ValidShape = Annotated[Indices, OperandRole.VALID_EXTENT, "Indices"]
StaticValidShape = Annotated[Shape, OperandRole.VALID_EXTENT, "Shape"]
Padding = Annotated[enums.PadValue | float, OperandRole.PADDING, "PadValue | float"]
FlatLayout = Annotated[bool, OperandRole.LAYOUT, "bool"]
Memory = Annotated[enums.MemorySpace | None, OperandRole.MEMORY, "MemorySpace | None"]
Phase = Annotated[enums.AccPhase | str, OperandRole.PHASE, "AccPhase | str"]
RoundingMode = Annotated[str | int, OperandRole.ROUNDING, "str | int"]
Comparison = Annotated[int, OperandRole.COMPARISON, "int"]
Switch = Annotated[bool, OperandRole.SWITCH, "bool"]

ROLES: dict[str, tuple[OperandRole, str]] = {
    **{name: get_args(alias)[1:] for name, alias in list(globals().items()) if get_origin(alias) is Annotated},
    "AtomicType": (OperandRole.ATOMIC, "AtomicType"),
    "TileLayout": (OperandRole.LAYOUT, "TileLayout"),
    "CachePolicy": (OperandRole.CACHE_POLICY, "CachePolicy"),
}

_REFUSED: Any = object()


def constant(value: Any) -> Any:
    """The Python value of a constant; anything else as it is."""
    return value.value if isinstance(value, Const) else value


def literal(value: Any) -> Any:
    """The IR constant for a Python number, or for None, the empty task id; anything else as it is."""
    if isinstance(value, bool):
        return Const(BOOL, value)
    if isinstance(value, numbers.Integral):
        return Const(INDEX, int(value))
    if isinstance(value, numbers.Real):
        return Const(FLOAT, float(value))
    return Const(TASK_ID, None) if value is None else value


def describe(value: object) -> str:
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(describe, value)) + "]"
    value = constant(value)
    if isinstance(value, Expr):
        return f"a run-time {value.type}" if isinstance(value.type, ScalarType) else str(value.type)
    return str(value) if isinstance(value, Enum) else repr(value)


def _typed(kind: type) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, Expr) and isinstance(value.type, kind) else _REFUSED


def _scalar(value: Any) -> Any:
    return _REFUSED if value is None else _typed(ScalarType)(literal(value))


def _index(value: Any) -> Any:
    scalar = _scalar(value)
    return scalar if scalar is not _REFUSED and scalar.type.dtype.is_int() else _REFUSED


def _static(*kinds: type) -> Callable[[Any], Any]:
    return lambda value: constant(value) if isinstance(constant(value), kinds) else _REFUSED


def _extent(value: Any) -> Any:
    extent = _static(numbers.Integral)(value)
    return int(extent) if extent is not _REFUSED and extent > 0 else _REFUSED


def _list_of(item: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        items = tuple(map(item, value)) if isinstance(value, list | tuple) else (_REFUSED,)
        return _REFUSED if any(each is _REFUSED for each in items) else items

    return convert


def _fields(value: Any) -> Any:
    is_taken = isinstance(value, dict) and all(isinstance(each, str) for each in (*value, *value.values()))
    return tuple(value.items()) if is_taken else _REFUSED


def _member(kind: type[Enum]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        value = constant(value)
        if issubclass(kind, IntEnum) and type(value) is int and value in list(kind):
            return kind(value)
        return value if isinstance(value, kind) else _REFUSED

    return convert


KINDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "Tile": ("a tile", _typed(TileType)),
    "Tensor": ("a tensor in global memory", _typed(TensorType)),
    "Array": ("an array", _typed(ArrayType)),
    "Scalar": ("a scalar", _scalar),
    "Index": ("an integer", _index),
    "Indices": ("a list of integers", _list_of(_index)),
    "Shape": ("a list of positive compile-time integers", _list_of(_extent)),
    "int": ("a compile-time integer", _static(numbers.Integral)),
    "float": ("a compile-time number", _static(numbers.Real)),
    "bool": ("True or False", _static(int)),
    "str": ("a string", _static(str)),
    "Fields": ("a dict of strings", _fields),
    "None": ("None", lambda value: None if value is None else _REFUSED),
    "Any": ("anything", lambda value: value),
    "DataType": ("a dtype", _member(DataType)),
    **{
        name: (f"a pl.{name}", _member(kind))
        for name, kind in vars(enums).items()
        if isinstance(kind, type) and issubclass(kind, Enum) and kind.__members__
    },
}


def role_of(annotation: str) -> OperandRole | None:
    return next((ROLES[name][0] for name in annotation.split(" | ") if name in ROLES), None)


@cache
def kinds_of(annotation: str) -> list[str]:
    """The `KINDS` that a parameter accepts."""
    return " | ".join(ROLES[name][1] if name in ROLES else name for name in annotation.split(" | ")).split(" | ")


class ParserFault(Fault):
    """One that the real parser finds wherever it stands, even in code that can never run."""


def bind(
    name: str,
    signature: inspect.Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    load: Callable[[Tensor], Tile] | None = None,
) -> dict[str, Any]:
    """Match a call to a signature whose annotations name `KINDS`, and convert each argument."""
    for keyword in kwargs:
        if keyword not in signature.parameters:
            suggestion = did_you_mean(keyword, signature.parameters)
            raise ParserFault("syntax.keyword", f"{name} has no keyword {keyword!r}. {MAY_BE_NEWER}{suggestion}")
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ParserFault("syntax.arguments", f"{name}({', '.join(signature.parameters)}): {error}") from None
    bound.apply_defaults()
    converted = {}
    for parameter, value in bound.arguments.items():
        kinds = kinds_of(signature.parameters[parameter].annotation)
        if load and "Tile" in kinds and "Tensor" not in kinds and KINDS["Tensor"][1](value) is not _REFUSED:
            value = load(value)
        for kind in kinds:
            converted[parameter] = KINDS[kind][1](value)
            if converted[parameter] is not _REFUSED:
                break
        else:
            wanted = " or ".join(KINDS[kind][0] for kind in kinds if kind != "None")
            raise Fault("syntax.argument", f"{name}: `{parameter}` must be {wanted}, not {describe(value)}")
    return converted
