"""Types as the real compiler's parser compares them: those of values, and those that annotations spell.

The parser also has rules of its own for the annotations of a signature, which are checked here.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from harness.core.dtypes import DataType
from harness.core.finding import Fault, Finding
from harness.core.versions import Version
from harness.ir.enums import FunctionType, MemorySpace, ParamDirection, TensorLayout
from harness.ir.nodes import Expr, Span
from harness.ir.types import ArrayType, ScalarType, TileType, show_shape
from harness.language.annotations import Annotation, MemRef, Symbol, TensorView, TileView
from harness.language.parameters import annotation_of
from harness.language.source import Source
from harness.language.syntax import nodes_in
from harness.ops.written import Knowledge

Extents = tuple[int | None, ...]


@dataclass(frozen=True)
class ParserType:
    kind: str  # As in an annotation: Scalar, Array, Tensor or Tile.
    dtype: DataType
    shape: Extents = ()
    valid: Extents | None = None  # This field and the next two are None if we cannot tell.
    space: MemorySpace | None = None
    padded: bool | None = False

    def __str__(self) -> str:
        parts = [show_shape(self.shape)] * bool(self.shape) + [str(self.dtype)]
        parts += [self.space.name] if self.space and self.space is not MemorySpace.Vec else []
        parts += [f"valid {show_shape(self.valid)}"] if self.valid and self.valid != self.shape else []
        return f"{self.kind}[{', '.join(parts + ['padded'] * bool(self.padded))}]"

    def differs_from(self, other: ParserType, *, in_detail: bool) -> bool:
        """Without `in_detail`, only the kind, the dtype and the shape count."""
        extents = zip(self.shape, other.shape, strict=False)
        if (self.kind, self.dtype, len(self.shape)) != (other.kind, other.dtype, len(other.shape)):
            return True
        if any(None not in pair and pair[0] != pair[1] for pair in extents):
            return True
        details = [(self.valid, other.valid)] * (self.shape == other.shape) + [(self.space, other.space)]
        both_known = None not in (self.valid, other.valid, self.padded, other.padded)
        differ = any(None not in pair and pair[0] != pair[1] for pair in details)
        return in_detail and (differ or (both_known and self.padded != other.padded))


def parser_type(known: Knowledge, value: Any) -> ParserType | None:
    if not isinstance(value, Expr):
        return None
    type = value.type
    if isinstance(type, ScalarType):
        return ParserType("Scalar", type.dtype)
    if isinstance(type, ArrayType):
        return ParserType("Array", type.dtype, (type.extent,))
    written = known.of(value)
    if isinstance(type, TileType) and not type.tensor_level:
        return ParserType("Tile", written.dtype, type.shape, written.valid, type.space, written.padded)
    return ParserType("Tensor", written.dtype, type.shape, written.valid)


def spelt_type(annotation: Any) -> ParserType | None:
    """None unless the annotation is that of a scalar, a tensor or a tile, and is well formed."""
    if not isinstance(annotation, Annotation) or annotation.kind not in _DETAILS or malformed(annotation):
        return None
    shape = tuple(extent if isinstance(extent, int) else None for extent in annotation.shape or ())
    return ParserType(annotation.kind, annotation.dtype, shape)


# What may follow the shape and the dtype.
_DETAILS: dict[str, tuple[type, ...]] = {
    "Scalar": (),
    "Tensor": (TensorLayout, TensorView, MemRef),
    "Tile": (MemorySpace, TileView, MemRef),
}


def malformed(annotation: Any) -> str:
    """What is wrong with the form of an annotation, if anything."""
    if annotation in (int, float, bool) or isinstance(annotation, DataType):
        return "an annotation of a number is written as in `pl.Scalar[pl.INT32]`"
    if not isinstance(annotation, Annotation) or annotation.kind not in _DETAILS:
        return ""
    kind, shape = annotation.kind, annotation.shape
    usage = f"`pl.{kind}[pl.FP32]`" if kind == "Scalar" else f"`pl.{kind}[[16, 32], pl.FP32]`"
    has_shape = isinstance(shape, list | tuple) and all(_is_extent(each) for each in shape)
    if not isinstance(annotation.dtype, DataType) or not (has_shape or kind == "Scalar"):
        return f"the annotation needs {'a dtype' if kind == 'Scalar' else 'integer extents and a dtype'}, as in {usage}"
    for detail in annotation.details:
        if not isinstance(detail, _DETAILS[kind]):
            return f"the annotation of a {kind} cannot have {detail!r} after its dtype"
    if (placement := annotation.detail(MemRef)) and placement.is_malformed:
        return 'pl.MemRef takes its number of slots by keyword, as in `pl.MemRef("stage", slots=2)`'
    if kind == "Tile" and placement and not annotation.detail(MemorySpace):
        return "the annotation of a tile that has a pl.MemRef needs its memory as well, such as pl.Mem.Vec"
    return ""


def _is_extent(extent: Any) -> bool:
    if isinstance(extent, Expr):
        return isinstance(extent.type, ScalarType) and extent.type.dtype.is_int()
    return isinstance(extent, int | Symbol)


def is_pasted(source: Source) -> bool:
    """The parser reads a `@pl.inline` function as part of its caller, and ignores its annotations."""
    return source.kind is FunctionType.Inline and not source.jit and source.program is None


def _returned(source: Source) -> tuple[Any, ...]:
    """The items of the return annotation. A jit function has none, as the compiler writes that annotation itself."""
    annotation = None if source.jit or is_pasted(source) else source.function.__annotations__.get("return")
    if isinstance(annotation, str):
        with suppress(Exception):
            annotation = eval(annotation, {}, source.outer_names())
    if isinstance(annotation, Annotation) and annotation.kind == "Tuple":
        return annotation.details
    return get_args(annotation) if get_origin(annotation) is tuple else () if annotation is None else (annotation,)


def returned_types(source: Source) -> list[ParserType | None]:
    return list(map(spelt_type, _returned(source)))


def _parameter_fault(source: Source, name: str, annotation: Any) -> str:
    if annotation is None:
        return f"the parameter {name!r} needs an annotation: a pl.Tensor or a pl.Scalar"
    if not isinstance(annotation, Annotation):
        return ""
    if source.jit and annotation.kind == "Tensor" and (annotation.shape is None or annotation.dtype is not None):
        return ""
    if annotation.kind == "Scalar" and annotation.direction is not ParamDirection.In:
        refused = source.jit or annotation.direction is ParamDirection.InOut
        return f"{name!r} is a scalar, which is passed by value and cannot be {annotation.direction.name}" * refused
    return malformed(annotation)


def signature_faults(source: Source, version: Version) -> Iterator[Finding]:
    if is_pasted(source):
        return
    may_be_bare = source.jit and source.kind is FunctionType.Orchestration and version.does("bare parameters")
    for node in nodes_in(source.node.args):
        if (
            isinstance(node, ast.arg)
            and node.arg in source.signature.parameters
            and (node.annotation or not may_be_bare)
        ):
            with suppress(Fault):  # The front end reports it.
                if why := _parameter_fault(source, node.arg, annotation_of(source, node.arg)):
                    yield Span.of(source.file, node).finding("syntax.annotation", why)
    for why in filter(None, map(malformed, _returned(source))):
        yield Span.of(source.file, (source.node.returns or source.node)).finding("syntax.annotation", why)
