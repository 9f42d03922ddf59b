"""A call as the real compiler types it, which is not always how the card computes it.

Its types carry a valid shape, it promotes dtypes at tensor level, and it tells a literal from a variable that holds a
constant. None of that changes a result, so it stays out of the IR. It decides only what the compiler refuses, which
each op's `checks` say. Where we cannot tell what the compiler sees, nothing is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from typing_extensions import Unpack

from harness.core.dtypes import DataType
from harness.core.finding import Details, Fault
from harness.core.versions import Version
from harness.ir.flow import Flow, linear
from harness.ir.nodes import Const, Expr, Var
from harness.ir.types import TensorType, TileType
from harness.ops.registry import Spelling

Valid = tuple[int | None, ...]  # An extent of None is known only at run time.


@dataclass(frozen=True)
class Written:
    """What the compiler's type of a tile or a tensor has, beside the shape."""

    dtype: DataType
    valid: Valid | None  # None if we cannot tell.
    padded: bool | None = False  # Likewise.
    lowered: Valid | None = ()  # The valid shape of the tile that a tensor becomes; empty if that is `valid`.


class Number(NamedTuple):
    """A scalar argument."""

    expr: Expr[Any]
    literal: bool  # The parser sees a number, and not a variable.
    sure: bool = True  # Otherwise it depends on how the function was called.

    @property
    def value(self) -> Any:
        return self.expr.value if isinstance(self.expr, Const) else None

    @property
    def variable(self) -> bool:
        return self.sure and not self.literal

    @property
    def dtype(self) -> DataType | None:
        return self.expr.type.dtype if self.sure else None


@dataclass
class Knowledge:
    """What the compiler can prove of the values of one program."""

    flow: Flow
    types: dict[Expr[Any], Written] = field(default_factory=dict)
    symbolic: set[Expr[Any]] = field(default_factory=set)  # Those whose shape it has as variables, not as numbers.
    starts: dict[Var, int] = field(default_factory=dict)  # The least value of each loop index that counts upward.
    unrolled: dict[Var, range] = field(default_factory=dict)  # Unrolled indices, while no branch is in between.
    windows: set[Expr[Any]] = field(default_factory=set)  # Slices of a pld.DistributedTensor, which stay one.
    loaded: set[Expr[Any]] = field(default_factory=set)  # Tensors that a kernel has computed with, whole.
    flattened: set[Expr[Any]] = field(default_factory=set)  # Of three axes or more, but lowered to tiles of two.
    copied: set[Var] = field(default_factory=set)  # All unrolled indices.

    def of(self, value: Expr[Any]) -> Written:
        while value not in self.types and (merged := self.flow.merges(value)):
            value = merged[0]  # All that a loop or a branch merges have one type.
        if value in self.types:
            return self.types[value]
        type = value.type
        whole = isinstance(type, TensorType) and not type.partial
        return Written(getattr(type, "nominal", None) or type.dtype, type.shape if whole else None)

    def is_symbolic(self, value: Expr[Any]) -> bool:
        while value not in self.symbolic and (merged := self.flow.merges(value)):
            value = merged[0]
        return value in self.symbolic

    def is_window(self, value: Expr[Any]) -> bool:
        return value in self.windows or getattr(value.type, "distributed", False)

    def may_fold(self, scalar: Expr[Any]) -> bool:
        """Whether it is computed from an unrolled index, so that the compiler may come to know its value."""
        pending, seen = [scalar], set()
        while pending and self.copied:
            if (value := pending.pop()) in self.copied:
                return True
            if value not in seen and (source := self.flow.source(value)):
                seen.add(value)
                pending += [each for each in source.arguments if isinstance(each, Var)]
        return False

    def copy(self, first: Expr[Any], again: Expr[Any]) -> None:
        """`again` is made by the same statements as `first`."""
        if isinstance(first.type, TensorType | TileType):
            self.types[again] = self.of(first)
        if self.is_symbolic(first):
            self.symbolic.add(again)

    def reaches(self, offset: Expr[Any], sign: int = 1) -> int:
        """A value that `sign * offset` provably reaches, wherever this code runs; 0 if nothing can be proved."""
        form = linear(self.flow, offset)
        total: int = sign * form.pop(None, 0)
        for term, factor in form.items():
            if taken := self.unrolled.get(term):
                total += max(sign * factor * taken[0], sign * factor * taken[-1])
            elif term in self.starts and sign * factor > 0:
                total += sign * factor * self.starts[term]
            else:
                return 0
        return total


@dataclass
class WrittenCall:
    """One call that a kernel writes, as the op's `checks` see it."""

    spelling: Spelling
    version: Version
    tensor_level: bool
    in_kernel: bool
    args: Mapping[str, Any]  # By parameter, without defaults. A scalar is a `Number`.
    result: Any
    known: Knowledge
    rebound: Mapping[Expr[Any], tuple[str, int]]  # Operands that the kernel has assigned to: their names, and the line.
    warnings: list[Fault] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.spelling)

    def fail(self, code: str, problem: str, **details: Unpack[Details]) -> NoReturn:
        raise Fault(code, f"{self.name}: {problem}", **details)

    def need(self, behaviour: str, code: str, problem: str) -> None:
        """Refuse the call in the versions of PyPTO that lack this behaviour."""
        if not self.version.does(behaviour):
            self.fail(code, problem, cure=self.version.note(behaviour), recoverable=True)
        self.warnings += filter(None, [self.version.doubt(behaviour)])

    @property
    def operands(self) -> list[Expr[Any]]:
        return [each for each in self.args.values() if isinstance(getattr(each, "type", 0), TensorType | TileType)]

    def valid(self, value: Expr[Any]) -> Valid | None:
        return self.known.of(value).valid

    def lowered(self, value: Expr[Any]) -> Valid | None:
        """The valid shape that the compiler checks once it has made tiles of all tensors."""
        written = self.known.of(value)
        return written.valid if written.lowered == () else written.lowered

    def is_whole(self, value: Expr[Any]) -> bool:
        return bool(self.valid(value) == value.type.shape)

    def gives(self, **changes: Any) -> None:
        """Correct the type that `infer` gave the result."""
        self.known.types[self.result] = replace(self.known.of(self.result), **changes)

    def infer(self) -> None:
        """Unless a check says otherwise, a result is valid where its first operand is, and has its dtype."""
        result, operands = self.result, self.operands
        if not isinstance(getattr(result, "type", 0), TensorType | TileType) or result in operands:
            return
        shape = self.args.get("shape", self.args.get("shapes"))
        if isinstance(shape, list):
            is_symbolic = not all(getattr(each, "literal", True) for each in shape)
        else:
            is_symbolic = any(map(self.known.is_symbolic, operands[:1]))
        if is_symbolic:
            self.known.symbolic.add(result)
        written = Written(getattr(result.type, "nominal", None) or result.type.dtype, None)
        if operands and operands[0].type.dtype is result.type.dtype is written.dtype:
            written = replace(written, dtype=self.known.of(operands[0]).dtype)
        if operands and (operands[0].type.shape, operands[0].type.dtype) == (result.type.shape, result.type.dtype):
            keeps = not self.tensor_level or all(map(self.is_whole, operands))
            written = replace(written, valid=self.valid(operands[0]) if keeps else None)
        if any(self.known.of(each).padded is not False for each in operands):
            written = replace(written, padded=None)
        if self.tensor_level and any(self.lowered(each) != each.type.shape for each in operands):
            written = replace(written, lowered=None)
        self.known.types[result] = written
