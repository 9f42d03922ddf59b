"""The state of the front end while it reads one function, and the table of the language's own constructs."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import Unpack

from harness.core.finding import Details, Fault, Severity
from harness.ir.nodes import Expr, Loc, Mark, NameUse, Naming, Point, Span, Stmt, Var
from harness.ir.types import TileType
from harness.language.source import Source
from harness.language.syntax import coverage_points, liveness, renamed
from harness.ops.builder import Builder, name_once
from harness.ops.operands import ParserFault, literal
from harness.ops.registry import KernelName, first_paragraph
from harness.ops.written import Knowledge


@dataclass(frozen=True)
class Unusable:
    """The value of a name that must not be used. With no reason, the fault has been reported already."""

    reason: str = ""
    code: str = "unsupported.value"


class Abandoned(Exception):
    """A statement depends on one that was wrong, so it is dropped without a second finding."""


@dataclass
class CompileUnit:
    """One compile."""

    builder: Builder
    strict: bool = True  # Whether to report what we can read but the real compiler refuses.
    negated: Point | None = None  # For a mutant: an `if` whose arms are to be read the wrong way round.
    points: set[Point] = field(default_factory=set)
    inlined: dict[Any, Any] = field(default_factory=dict)  # The first call of each inlined function, by its key.
    kernels: dict[Any, Any] = field(default_factory=dict)  # Each kernel that has been read, by its key.
    calling: list[Source] = field(default_factory=list)
    in_graph: bool = False
    quiet: bool = False  # It is a second reading, in which pl.static_print prints nothing.
    graphs: list[Loc] = field(default_factory=list)  # Where the program records one.
    manual: bool = False  # A manual scope is open.
    host: Any = None  # A `hosts.Host`, while the statements of a host orchestrator are being read.
    read: dict[Source, None] = field(default_factory=dict)  # The functions that have been read, in order.
    forms: dict[Source, Any] = field(default_factory=dict)  # What `refusals` found in each function's text.
    dead_arms: set[ast.If] = field(default_factory=set)  # Constant branches whose dead arm has been checked.

    def __post_init__(self) -> None:
        self.known, self.version = Knowledge(self.builder.flow), self.builder.dialect.version


@dataclass
class OpenLoop:
    carried: dict[str, Var]
    declared: list[str]  # The names that `init_values` seeds.
    escaping: dict[str, Var | None]  # Names that the body is the first to bind, and that are used after it.
    yielded: tuple[ast.expr | None, tuple[Any, ...]] | None = None
    retyped: dict[str, Any] = field(default_factory=dict)


class Frame:
    def __init__(self, unit: CompileUnit, source: Source, on_return: Callable[[Frame, ast.stmt, Any], None]) -> None:
        self.unit, self.source, self.builder = unit, source, unit.builder
        self.on_return: Callable[[Frame, ast.stmt, Any], None] | None = on_return
        self.outer = source.outer_names()
        self.live = liveness(source.node)
        self.names: dict[str, Any] = {}
        self.symbols: dict[str, Expr[Any]] = {}
        self.attrs: dict[str, Any] = dict(source.options.get("attrs") or {})
        self.loop: OpenLoop | None = None
        self.yields_to: OpenLoop | None = None
        self.prefix = ""  # Of its names in a `Naming`.
        self.last_naming: Naming | None = None
        self.named_result: ast.expr | None = None  # The latest inlined call that returned one of its own names.
        self.conditional = False  # Inside a branch or a loop that only the run decides.
        self.coverage = coverage_points(source.file, source.node)
        self.statement: Point | None = None  # The statement that is being read.
        self.discarded: ast.expr | None = None  # The latest expression that was a statement of its own.
        unit.points |= self.coverage.points
        unit.read[source] = None
        # For `refusals`:
        self.known = unit.known
        self.inlined = False
        self.rebound: dict[str, int] = {}  # Tensors in global memory that this kernel has assigned to, and where.
        self.slots: dict[str, int] = {}  # How many slots each pl.MemRef has, in the kernel that is being read.
        self.types: dict[Any, Any] = {}  # The type of each of the real compiler's variables.
        self.parser_faults: list[tuple[ast.stmt | ast.expr | ast.arg, ParserFault]] = []  # Reported so far.
        self.declared: dict[ast.expr, Any] = {}  # The type that an annotation gives an assignment's target.
        self.unsure: set[str] = set()  # Scalars that the real compiler may take for something else than we do.

    @contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    def loc(self, node: ast.expr | ast.stmt | ast.arg) -> Loc:
        return Span.of(self.source.file, node, self.statement)

    def emit(self, stmt: Stmt) -> None:
        self.builder.emit(stmt)

    def mark(self, node: ast.stmt, arm: bool | None = None) -> None:
        if arm is not None or node in self.coverage.starts:
            self.emit(Mark(self.loc(node), Point(self.source.file, node.lineno, arm)))

    def call(self, node: ast.expr | ast.stmt | ast.arg, spelling: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.builder.call(self.loc(node), spelling, *args, **kwargs)

    def note(self, name: str, value: Any, how: NameUse) -> None:
        """Keep the name of a tile in the IR, if that name has several values or shares one with another."""
        if self.statement and isinstance(value, Var) and isinstance(value.type, TileType):
            aliased, reused = renamed(self.source.node)
            if name in (aliased if how == "read" else reused) or how == "alias":
                self.last_naming = Naming(Loc(*self.statement[:2]), self.prefix + name, value, how)
                self.builder.body.append(self.last_naming)

    def bind(self, name: str, value: Any, *, is_alias: bool = False) -> None:
        if isinstance(value, Var):
            name_once(value, name)
            self.note(name, value, "alias" if is_alias else "assigned")
        self.names[name] = value if value is None else literal(value)

    def report(self, node: ast.stmt | ast.expr | ast.arg, fault: Fault, severity: Severity = "error") -> None:
        finding = self.loc(fault.node or node).finding(fault.code, fault.problem, severity, **fault.details)
        if isinstance(fault, ParserFault):
            self.parser_faults.append((node, fault))
        if finding not in self.builder.findings:
            self.builder.findings.append(finding)

    def refuse(self, node: Any, code: str, problem: str, **details: Unpack[Details]) -> None:
        """Report something that we can read but the real compiler refuses. Reading goes on."""
        if self.unit.strict:
            self.report(node, Fault(code, problem, **details))


class Keyword(KernelName):
    """A construct such as `pl.range` or `pl.at`, which the front end reads itself."""

    def __init__(
        self, spellings: list[str], forms: tuple[type[ast.AST], ...], handler: Callable[..., Any], says: str
    ) -> None:
        self.name = spellings[0] if spellings[0].startswith("pl.") else f"pl.{spellings[0]}"
        self.spellings, self.forms, self.handler = spellings, forms, handler
        parameters = list(inspect.signature(handler).parameters.values())[2:]
        super().__init__(self.name, inspect.Signature(parameters), says or first_paragraph(handler))


def keyword(spellings: str, *forms: type[ast.AST], says: str = "") -> Callable[[Callable[..., Any]], Keyword]:
    """Define a construct that is written as a call, or as the head of a `for` or a `with`.

    Its handler takes the frame, that node, and then the construct's parameters, annotated as those of an op are.
    """
    return lambda handler: Keyword(spellings.split(), forms, handler, says)
