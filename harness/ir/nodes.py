"""IR nodes, which are frozen data. A pass makes a new program (see `rewrite`).

Within a function each `Var` is assigned by one statement, except a merge variable, which `Copy` statements assign where
branches join and loops go round. `Flow` says where a variable comes from. Nodes compare by identity; to compare two
programs, print them. Only an orchestrator holds `Allocate`, `Launch` and `RuntimeScope`, and only a kernel `Call`.
Only a host orchestrator holds `Dispatch` and `PythonFunction`. That and `OuterNames` are the two places for the user's
own Python objects.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from typing_extensions import Self, Unpack

from harness.core.dtypes import DataType
from harness.core.finding import Details, Finding, Severity
from harness.core.source import line_of
from harness.core.versions import NEWEST
from harness.ir.enums import ForKind, FunctionType, ParamDirection, SplitMode
from harness.ir.op import Op, OperandRole
from harness.ir.signals import Signal
from harness.ir.types import ScalarType, TensorType, Type

T_co = TypeVar("T_co", bound=Type, covariant=True)


class Loc(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def finding(self, code: str, problem: str, severity: Severity = "error", **details: Unpack[Details]) -> Finding:
        return Finding(code, severity, problem, self.file, self.line, **details)


class Point(NamedTuple):
    """A statement of the source, or with `arm` the way that an `if` goes."""

    file: str
    line: int
    arm: bool | None = None


class Syntax(NamedTuple):
    """Which node of a syntax tree something on a given line is. Offsets count bytes from 0, as those of `ast` do."""

    kind: str  # The name of its class in `ast`.
    offset: int
    end_line: int
    end_offset: int

    @classmethod
    def of(cls, node: ast.expr | ast.stmt | ast.arg) -> Syntax:
        return cls(type(node).__name__, node.col_offset, node.end_lineno or node.lineno, node.end_col_offset or 0)


class Span(Loc):
    """The `Loc` of an expression or a statement of the source. It still equals any other `Loc` of its first line.

    What the compiler adds of its own accord has a plain `Loc`.
    """

    syntax: Syntax
    statement: Point | None  # The one that it is a part of. None for what is written on behalf of a parameter.

    @classmethod
    def of(cls, file: str, node: ast.expr | ast.stmt | ast.arg, statement: Point | None = None) -> Self:
        span = cls(file, node.lineno)
        span.syntax, span.statement = Syntax.of(node), statement
        return span

    def finding(self, code: str, problem: str, severity: Severity = "error", **details: Unpack[Details]) -> Finding:
        _, start, end_line, end = self.syntax
        return replace(
            super().finding(code, problem, severity, **details),
            column=self._column(self.line, start),
            end_line=end_line,
            end_column=self._column(end_line, end),
        )

    def _column(self, line: int, offset: int) -> int:
        text = line_of(self.file, line)
        return 1 + (offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore")))


@dataclass(frozen=True, eq=False)
class Expr(Generic[T_co]):
    type: T_co


@dataclass(frozen=True, eq=False)
class Const(Expr[ScalarType]):
    value: Any
    unrounded: float | None = None  # What a folded float would be if nothing had rounded it.
    folds: bool = True  # Whether the real compiler, too, knows it as a constant. It does not fold `pl.dim` or a cast.

    @property
    def exact(self) -> Any:
        return self.value if self.unrounded is None else self.unrounded


@dataclass(frozen=True, eq=False)
class Var(Expr[Any]):
    name: str = ""  # The first name that the user gave it.
    is_assigned: bool = False  # A statement assigns it to a name. To the real compiler, only then is it a variable.


Operand = Expr[Any] | Sequence[Expr[Any]] | None
ARITHMETIC = "arithmetic"


@dataclass(frozen=True)
class Effects:
    """What one call does besides giving its results."""

    reads: tuple[Expr[TensorType], ...] = ()
    writes: tuple[Expr[TensorType], ...] = ()
    alias: Expr[Any] | None = None  # The operand whose memory the result shares.
    scratch: int = 0  # Bytes of Vec that the compiler adds for the call's own use.
    rounds: tuple[DataType, str] | None = None  # The dtype below FP32 that it rounds to, and a cast mode or ARITHMETIC.
    machine: bool = False  # It depends on more than its inputs: on memory, or on which core runs it.
    waits: bool = False  # It may have to wait for another core.
    signal: Signal | None = None  # What it does to a pipe or a barrier.
    spoils: Expr[Any] | None = None  # An operand, other than its scratch tile, that the instruction overwrites.
    changes_a_tile: bool = False  # It accumulates in place into its first input, at the offsets that are its second.


@dataclass(frozen=True, eq=False)
class Stmt:
    loc: Loc


Body = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Apply(Stmt):
    """One call of an op. It has all that the op's rule was given, so lowering can ask the rule what the call means."""

    op: Op
    arguments: tuple[Any, ...]  # One for each of the op's parameters.
    inputs: tuple[Operand, ...]  # The values that it takes at run time.
    results: tuple[Var, ...]
    effects: Effects
    spelling: str
    tensor_level: bool
    in_kernel: bool
    lanes: SplitMode | None  # The mode of the `pl.split_aiv` region that it was written in.
    version: str = NEWEST  # Of PyPTO.
    behaviour: str | None = None  # The `Behaviour` by which another version would compute something else here.

    @property
    def args(self) -> dict[str, Any]:
        return dict(zip(self.op.parameters, self.arguments, strict=True))

    @property
    def leaves_memory_open(self) -> bool:
        """Whether the compiler chooses the memory of the tile that this loads or creates."""
        return self.tensor_level or (OperandRole.MEMORY in self.op.roles and self.operand(OperandRole.MEMORY) is None)

    def operand(self, role: OperandRole) -> Any:
        """The argument that has this role, or None."""
        return self.arguments[self.op.roles.index(role)] if role in self.op.roles else None

    def operands_except(self, *roles: OperandRole) -> list[Any]:
        return [value for value, role in zip(self.arguments, self.op.roles, strict=True) if role not in roles]


@dataclass(frozen=True, eq=False)
class Call(Stmt):
    """Runs a helper that several places of a kernel share. It does only vector work: see `language.inlining`."""

    function: Function
    args: tuple[Expr[Any], ...]
    results: tuple[Var, ...]
    effects: Effects  # Which of `args` it reads and writes.


@dataclass(frozen=True, eq=False)
class Copy(Stmt):
    """Assigns all its targets at once."""

    targets: tuple[Var, ...]
    values: tuple[Expr[Any], ...]


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr[ScalarType]
    then: Body
    otherwise: Body
    # If the real compiler keeps only one arm: the indices of `pl.unroll` for which it does, and which arm that is.
    decided: tuple[tuple[tuple[tuple[Var, int], ...], bool], ...] = ()


@dataclass(frozen=True, eq=False)
class For(Stmt):
    index: Var
    bounds: tuple[Expr[ScalarType], ...]  # Start, stop and step.
    body: Body
    kind: ForKind = ForKind.Sequential
    stages: int = 1


@dataclass(frozen=True, eq=False)
class While(Stmt):
    """Loops until a `Break`."""

    body: Body


@dataclass(frozen=True, eq=False)
class Lanes(Stmt):
    """Runs its body once on each of the two vector lanes."""

    index: Var
    mode: SplitMode
    body: Body
    halved: bool = False  # Its tiles are written at full width, and each lane holds half of them.


@dataclass(frozen=True, eq=False)
class Mark(Stmt):
    """Where a statement of the source begins, or an arm of an `if`. It is there for listeners, and does nothing."""

    point: Point


@dataclass(frozen=True, eq=False)
class Rebinding(Stmt):
    """Where the name of a tensor parameter is given to another value. It does nothing, but may explain a lost store."""

    name: str
    tensor: Var


NameUse = Literal["assigned", "alias", "read", "merged", "ended"]


@dataclass(frozen=True, eq=False)
class Naming(Stmt):
    """How the source names a tile. It does nothing, but the real compiler's buffers depend on names.

    An "alias" is `name = other`. A tile is "read" by this name in the next op, and "merged" by the next `Copy`.
    The names of an inlined function start with its own, and are "ended" together when it returns.
    """

    name: str
    tile: Var
    how: NameUse


class OuterNames:
    """The user's Python values that a `PythonStatement` can see. A build folder keeps only numbers and texts."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def __getstate__(self) -> dict[str, Any]:
        return {"values": {name: each for name, each in self.values.items() if isinstance(each, int | float | str)}}


@dataclass(frozen=True, eq=False)
class PythonStatement(Stmt):
    """A `print`, an `assert` or a `breakpoint()`, which a listener runs.

    Its variables do not count as uses, so that looking at a value changes no check, parameter or dependency.
    """

    word: str  # Which of the three it is.
    code: str  # With a name in the place of each call of an op.
    function: str
    variables: tuple[tuple[str, Any], ...]  # By name: a value of the IR, or tuples of them.
    outer: OuterNames


@dataclass(frozen=True, eq=False)
class Break(Stmt):
    pass


@dataclass(frozen=True, eq=False)
class Continue(Stmt):
    pass


@dataclass(frozen=True, eq=False)
class Return(Stmt):
    values: tuple[Expr[Any], ...]


@dataclass(frozen=True, eq=False)
class RuntimeScope(Stmt):
    """A scope of the task runtime."""

    manual: bool
    body: Body


@dataclass(frozen=True, eq=False)
class Allocate(Stmt):
    result: Var
    shape: tuple[Expr[ScalarType], ...]
    why_undefined: str
    fill: float | None = None
    manual_dep: bool = False


class Tag(Enum):
    """How a task holds a tensor, which is all that the runtime knows when it derives edges."""

    INPUT = "input"
    INOUT = "inout"
    OUTPUT_EXISTING = "output"
    NO_DEP = "no_dep"


@dataclass(frozen=True, eq=False)
class Part:
    kernel: Function
    args: tuple[Expr[Any], ...]

    @property
    def is_outlined(self) -> bool:
        """Whether the kernel was made of a block, whose parameters are the orchestrator's own variables."""
        return self.args == tuple(param.var for param in self.kernel.params)


@dataclass(frozen=True, eq=False)
class Launch(Stmt):
    """One task. Its parts run side by side on one cluster, once for each block."""

    parts: tuple[Part, ...]
    task_id: Var
    outputs: tuple[Allocate, ...] = ()  # Allocated by the runtime, as part of this task.
    deps: tuple[Expr[Any], ...] = ()
    no_dep: tuple[Expr[Any], ...] = ()
    blocks: Expr[ScalarType] | None = None
    sync_start: bool = False
    submitted: bool = False  # The compiler makes it a submit and not a call, as it does whenever the task needs an id.
    discarded: bool = False  # Nothing takes what its kernel returns.
    guard: Body = ()  # Computes `predicate` when the task is dispatched.
    predicate: Expr[ScalarType] | None = None
    tags: tuple[tuple[Expr[TensorType], Tag], ...] = ()
    version: str = NEWEST  # Of PyPTO, which decides what a launch of no `blocks` does.

    @property
    def name(self) -> str:
        return "+".join(part.kernel.name for part in self.parts) or "task_dummy"


@dataclass(frozen=True, eq=False)
class Dispatch(Stmt):
    """Has one card run a program of its own. With no `device`, the cards take turns."""

    program: Program
    args: tuple[Expr[Any], ...]
    device: Expr[ScalarType] | None
    group: tuple[Expr[ScalarType], ...] | None = None  # The bounds of the loop whose index `device` is.


@dataclass(frozen=True, eq=False, repr=False)
class PythonFunction:
    """A sub-worker. With no `function`, a worker must be given one for it."""

    name: str
    directions: tuple[ParamDirection, ...]
    function: Callable[..., Any] | None

    def __repr__(self) -> str:
        return f"@{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonFunction, (self.name, self.directions, None)


@dataclass(frozen=True, eq=False)
class Param:
    var: Var
    loc: Loc
    direction: ParamDirection = ParamDirection.In
    symbols: tuple[str | None, ...] = ()  # For each axis, the `pl.dynamic` name that stands alone there.
    declared: ParamDirection | None = None  # Of the entry's: what the source says, where `direction` is derived.
    is_lost: bool = False  # Of the entry's: it is written, but the real runtime does not copy it back.


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    loc: Loc
    kind: FunctionType
    params: tuple[Param, ...]
    body: Body
    attrs: tuple[tuple[str, Any], ...] = ()

    @property
    def func_type(self) -> FunctionType:
        """Upstream's name for `kind`, which scripts print."""
        return self.kind

    def attr(self, name: str, default: Any = None) -> Any:
        return dict(self.attrs).get(name, default)


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    arch: str
    entry: Function
    written: frozenset[Var] = frozenset()  # The entry's parameters that something may write.
    points: frozenset[Point] = frozenset()  # Of every function that was read, those that were folded away included.
    on_host: bool = False  # Its entry is a host orchestrator.
    version: str = NEWEST  # Of PyPTO.
    foreseen: tuple[Finding, ...] = ()  # Of the real compiler. A run shows which of the miscompiles do harm.
