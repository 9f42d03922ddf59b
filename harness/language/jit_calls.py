"""Which tensors a jit function may pass to another.

The real compiler fixes a callee's shapes and dtypes before it parses anything. It takes them from one call, the first
in the first caller that it meets, and from the text alone, in which August's follows only a few ops.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from harness.core.finding import Finding
from harness.core.versions import Version
from harness.ir.enums import ParamDirection
from harness.ir.nodes import Span
from harness.ir.op import Trait
from harness.language.annotations import Annotation, Symbol
from harness.language.parameters import declared_as
from harness.language.source import Source
from harness.language.syntax import called, nodes_in
from harness.ops import dialect

_CURE = (
    "Pass a parameter, or a name that is assigned a slice or pl.reshape of one, or "
    "`pl.create_tensor([...], dtype=pl.FP32)` whose extents are literals, outer names, scalar parameters or "
    "names that are assigned pl.tensor.dim"
)

_PROMISED = (
    "Though PyPTO's manual shows this form, take the window again with `pld.window`, in a shape of literals or of "
    "outer names of numbers"
)


def _annotations(source: Source) -> dict[str, Annotation]:
    return {name: each for name in source.signature.parameters if (each := declared_as(source, name))}


def _simple_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for stmt in body:
        if hasattr(stmt, "body"):
            yield from _simple_statements([*stmt.body, *getattr(stmt, "orelse", ())])
        else:
            yield stmt


class _ShapeInference:
    """Follows a jit function's assignments as the real compiler does, to learn which names it has types for."""

    def __init__(self, source: Source, version: Version) -> None:
        self._follows_all = version.does("jit shape inference")
        self._source, self._outer = source, source.outer_names()
        self.known = set(source.signature.parameters)  # Scalars, and the tensors whose types the compiler has.
        self.promised: set[str] = set()  # Windows that the compiler loses, though its manual passes them on.
        self._extents: set[str] = set()  # Names of `pl.tensor.dim(known, axis)`.

    def callee(self, node: ast.AST) -> Source | None:
        callee = self._outer.get(called(node)) if isinstance(getattr(node, "func", None), ast.Name) else None
        return callee if isinstance(callee, Source) and callee.jit else None

    def is_known(self, node: ast.expr) -> bool:
        """Whether the compiler has the type of an argument, which may also be one row of a tensor."""
        if isinstance(node, ast.Subscript):
            drops = any(not isinstance(each, ast.Slice) for each in getattr(node.slice, "elts", [node.slice]))
            return drops and self.is_known(node.value)
        return isinstance(node, ast.Name) and (self._follows_all or node.id in self.known)

    def _is_shape(self, node: ast.expr | None) -> bool:
        def is_extent(each: ast.AST) -> bool:
            if isinstance(each, ast.Name):
                outer = isinstance(self._outer.get(each.id), int | Symbol)
                return outer or each.id in self._extents or each.id in self._source.signature.parameters
            return not isinstance(each, ast.Call | ast.Subscript | ast.Attribute)

        return isinstance(node, ast.List) and all(map(is_extent, nodes_in(node)))

    def _makes_known(self, call: ast.Call) -> bool | None:
        """Whether the compiler can type this call. None for an op that it ignores, which leaves a name as it was."""
        keywords = {each.arg: each.value for each in call.keywords}
        first, second = [*call.args, None, None][:2]
        of_known = getattr(first or keywords.get("input"), "id", "") in self.known
        dtype = keywords.get("dtype")
        has_dtype = isinstance(dtype, ast.Attribute) and dtype.attr.isupper()
        match called(call):
            case "create_tensor":
                return has_dtype and self._is_shape(first)
            case "window":
                return has_dtype and self._is_shape(second)
            case "slice":
                return of_known and isinstance(second or keywords.get("shape"), ast.List)
            case "reshape":
                return of_known and self._is_shape(second or keywords.get("shape"))
        return None

    def _is_promised(self, value: ast.expr) -> bool:
        """A window with a row for each rank, or what a collective gives back."""
        if called(value) == "window":
            return any(called(each) == "world_size" for each in nodes_in(value))
        spelling = dialect().spellings.get(f"pld_tensor.{called(value)}")
        return bool(spelling and spelling.op.has(Trait.COLLECTIVE))

    def assign(self, target: ast.expr, value: ast.expr) -> None:
        names = [getattr(each, "id", "") for each in getattr(target, "elts", [target])]
        if isinstance(value, ast.Call) and (callee := self.callee(value)):
            outputs = [name for name, each in _annotations(callee).items() if each.direction is not ParamDirection.In]
            given = [callee.arguments_in(value).get(name) for name in outputs]
            if len(names) == len(outputs):
                self.known |= {
                    name for name, arg in zip(names, given, strict=True) if getattr(arg, "id", "") in self.known
                }
        elif isinstance(target, ast.Name):
            known: bool | None = getattr(getattr(value, "value", value), "id", "") in self.known
            if isinstance(value, ast.Call):
                is_short = isinstance(value.func, ast.Attribute) and isinstance(value.func.value, ast.Name)
                known = self._makes_known(value) if is_short else False
            if known is not None:
                (self.known.add if known else self.known.discard)(target.id)
            (self.promised.add if self._is_promised(value) else self.promised.discard)(target.id)
            is_extent = called(value) == "dynamic" or ast.unparse(value).startswith("pl.tensor.dim(")
            (self._extents.add if is_extent else self._extents.discard)(target.id)


def unknown_arguments(source: Source, met: set[Source], version: Version) -> Iterator[Finding]:
    """Check `source` and its callees, depth first. `met` has the callees whose types are settled, and grows."""
    if not source.jit:
        return
    inference, own = _ShapeInference(source, version), set()
    for callee in map(inference.callee, nodes_in(source.node)):
        if callee and callee not in met:
            met.add(callee)
            own.add(callee)
            yield from unknown_arguments(callee, met, version)
    for stmt in _simple_statements(source.node.body):
        if not own:
            return
        value = getattr(stmt, "value", None)
        for call in nodes_in(value) if value else ():
            if isinstance(call, ast.Call) and (callee := inference.callee(call)) and callee in own:
                own.remove(callee)
                kinds = {name: each.kind for name, each in _annotations(callee).items()}
                for name, argument in callee.arguments_in(call).items():
                    if kinds.get(name) == "Tensor" and not inference.is_known(argument):
                        what = f"the real compiler cannot work out the shape and dtype of `{ast.unparse(argument)}`"
                        loc, what = Span.of(source.file, call), f"{what} for {callee.name!r}"
                        if getattr(argument, "id", "") in inference.promised:
                            yield loc.finding("signature.jit-window", what, cure=_PROMISED, recoverable=True)
                        else:
                            yield loc.finding("signature.jit-argument", what, cure=_CURE)
        for target in getattr(stmt, "targets", None) or [getattr(stmt, "target", None)]:
            if target and value:
                inference.assign(target, value)
