"""IR nodes.

Each `Var` is assigned by one statement, except a merge variable, which `Copy` statements assign where branches join
and loops go round. Nodes compare by identity. Only an orchestrator holds `Allocate`, `Launch` and `Scope`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from harness.core.dtypes import DataType
from harness.core.finding import Finding, Kind, Severity
from harness.ir.enums import ForKind, FunctionType, ParamDirection, SplitMode
from harness.ir.types import ScalarType, TensorType, Type

if TYPE_CHECKING:
    from harness.ops.registry import Op

T_co = TypeVar("T_co", bound=Type, covariant=True)


class Loc(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def finding(self, kind: Kind, message: str, severity: Severity = "error") -> Finding:
        return Finding(kind, severity, message, self.file, self.line)


@dataclass(eq=False)
class Expr(Generic[T_co]):
    type: T_co


@dataclass(eq=False)
class Const(Expr[ScalarType]):
    value: Any


@dataclass(eq=False)
class Var(Expr[Any]):
    name: str = ""  # The first name that the user gave it.
    source: Apply | None = field(default=None, repr=False)  # The op that computes it, if one does.
    merges: list[Expr[Any]] = field(default_factory=list, repr=False)  # What is copied into a merge variable.


Operand = Expr[Any] | Sequence[Expr[Any]] | None
ARITHMETIC = "arithmetic"


@dataclass
class Plan:
    """What an op's rule makes of one call: the type of the result, and the function that computes it."""

    type: Type | tuple[Type, ...] | None
    run: Callable[..., Any]
    inputs: Sequence[Operand]  # Passed to `run` in order; a sequence arrives as a tuple.
    machine: bool = False  # `run` takes the machine before its inputs.
    waits: bool = False  # `run` is a generator that yields, in words, what it waits for.
    reads: Sequence[Expr[TensorType]] = ()
    writes: Sequence[Expr[TensorType]] = ()
    alias: Expr[Any] | None = None  # The operand whose memory the result shares.
    scratch: int = 0  # Bytes of Vec that the compiler adds for the call's own use.
    gives: Expr[Any] | None = None  # The operand that stands for the call's value, as a store's target does.
    rounds: tuple[DataType, str] | None = (
        None  # The float dtype below FP32 that it rounds to: a cast mode, or ARITHMETIC.
    )


@dataclass(eq=False)
class Stmt:
    loc: Loc


@dataclass(eq=False)
class Apply(Stmt):
    op: Op
    args: dict[str, Any]  # By parameter name, as the rule received them.
    tensor_level: bool
    plan: Plan
    results: tuple[Var, ...] = ()


@dataclass(eq=False)
class Copy(Stmt):
    """Assigns all its targets at once."""

    targets: list[Var]
    values: list[Expr[Any]]


@dataclass(eq=False)
class If(Stmt):
    condition: Expr[ScalarType]
    then: list[Stmt]
    otherwise: list[Stmt]


@dataclass(eq=False)
class For(Stmt):
    index: Var
    bounds: tuple[Expr[ScalarType], ...]  # Start, stop and step.
    body: list[Stmt]
    kind: ForKind = ForKind.Sequential
    stages: int = 1


@dataclass(eq=False)
class While(Stmt):
    """Loops until a `Break`."""

    body: list[Stmt]


@dataclass(eq=False)
class Lanes(Stmt):
    """Runs its body once on each of the two vector lanes."""

    index: Var
    mode: SplitMode
    body: list[Stmt]
    halved: bool = False  # Its tiles are written at full width, and each lane holds half of them.


@dataclass(eq=False)
class Mark(Stmt):
    """Tells a follower (see `trail`) that the run has come this far. It has no other effect."""

    reached: Callable[[], None]


@dataclass(eq=False)
class Break(Stmt):
    pass


@dataclass(eq=False)
class Continue(Stmt):
    pass


@dataclass(eq=False)
class Return(Stmt):
    values: list[Expr[Any]]


@dataclass(eq=False)
class Scope(Stmt):
    """A scope of the task runtime."""

    manual: bool
    body: list[Stmt]


@dataclass(eq=False)
class Allocate(Stmt):
    result: Var
    shape: tuple[Expr[ScalarType], ...]
    origin: int
    fill: float | None = None
    manual_dep: bool = False


class Tag(Enum):
    """How a task holds a tensor, which is all that the runtime knows when it derives edges."""

    INPUT = "input"
    INOUT = "inout"
    OUTPUT_EXISTING = "output"
    NO_DEP = "no_dep"


@dataclass(eq=False)
class Part:
    kernel: Function
    args: list[Expr[Any]]


@dataclass(eq=False)
class Launch(Stmt):
    """One task. Its parts run side by side on one cluster, once for each block."""

    parts: list[Part]
    task_id: Var
    outputs: list[Allocate] = field(default_factory=list)  # Allocated by the runtime, as part of this task.
    deps: list[Expr[Any]] = field(default_factory=list)
    no_dep: list[Expr[Any]] = field(default_factory=list)
    blocks: Expr[ScalarType] | None = None
    sync_start: bool = False
    guard: list[Stmt] = field(default_factory=list)  # Computes `predicate` when the task is dispatched.
    predicate: Expr[ScalarType] | None = None
    tags: list[tuple[Expr[TensorType], Tag]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return "+".join(part.kernel.name for part in self.parts) or "task_dummy"


@dataclass(eq=False)
class Param:
    var: Var
    loc: Loc
    direction: ParamDirection = ParamDirection.In
    symbols: tuple[str | None, ...] = ()  # For each axis, the `pl.dynamic` name that stands alone there.


@dataclass(eq=False)
class Function:
    name: str
    loc: Loc
    kind: FunctionType
    params: list[Param]
    body: list[Stmt]
    attrs: dict[str, Any] = field(default_factory=dict)


class Origin(NamedTuple):
    """A place where undefined memory is born, or is stored."""

    loc: Loc
    what: str


@dataclass(eq=False)
class Program:
    name: str
    arch: str
    entry: Function
    origins: list[Origin]  # Origin number n is `origins[n - 1]`.
    written: set[Var] = field(default_factory=set)  # The entry's parameters that something may write.
