"""Turns calls of ops into IR statements, by their rules."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from typing_extensions import Unpack

from harness.card.undefined import Origins
from harness.card.values import NUMPY
from harness.core.dtypes import DataType
from harness.core.finding import CaseError, Details, Fault, Finding
from harness.core.names import did_you_mean
from harness.core.versions import Version
from harness.ir.enums import MemorySpace, SplitMode, TensorLayout
from harness.ir.flow import Flow
from harness.ir.nodes import Apply, Expr, Loc, Stmt, Var
from harness.ir.op import Op, Trait
from harness.ir.signals import PipeSetup
from harness.ir.types import TensorType, TileType, Type
from harness.ops.deadline import NEVER, Deadline
from harness.ops.operands import Tensor, Tile, bind
from harness.ops.plan import Plan
from harness.ops.registry import Dialect, Spelling

MAX_SIZE = 500_000  # Of a program: its ops and its statements of source together, counted once for each call.

_OUTSIDE = "works on chip, so it belongs in a kernel: inside `with pl.at(level=pl.Level.CORE_GROUP):` or an InCore one"


@dataclass
class Builder:
    arch: str
    dialect: Dialect
    flow: Flow = field(default_factory=Flow)
    findings: list[Finding] = field(default_factory=list)
    body: list[Stmt] = field(default_factory=list)
    in_kernel: bool = False
    lanes: SplitMode | None = None  # The mode of the `pl.split_aiv` region that is being built.
    origins: Origins | None = None  # Only lowering numbers them.
    size: int = 0
    deadline: Deadline = NEVER
    pipes: dict[tuple[int, str], PipeSetup] = field(default_factory=dict)  # The last setup, by id and side.

    @property
    def faults(self) -> int:
        return sum(finding.stops for finding in self.findings)

    @contextmanager
    def block(self, *, in_kernel: bool | None = None, into: list[Stmt] | None = None) -> Iterator[list[Stmt]]:
        outer = self.body, self.in_kernel
        self.body = [] if into is None else into
        self.in_kernel = self.in_kernel if in_kernel is None else in_kernel
        try:
            yield self.body
        finally:
            self.body, self.in_kernel = outer

    def emit(self, stmt: Stmt) -> None:
        """Add a statement to the block. Those inside it have been emitted already, each to its own block."""
        self.grow(stmt.loc, 1)
        self.body.append(stmt)
        self.flow.add(stmt)

    def grow(self, loc: Loc, statements: int) -> None:
        self.deadline.check(loc)
        self.size += statements
        if self.size > MAX_SIZE:
            message = f"with its calls written out, the program has more than {MAX_SIZE:,} ops and statements"
            raise CaseError([loc.finding("unsupported.simulator-limit", f"{message}, which is the simulator's limit")])

    def call(self, loc: Loc, spelling: str, *args: Any, **kwargs: Any) -> Any:
        return self.apply(loc, self.dialect.spellings[spelling], args, kwargs)

    def apply(
        self, loc: Loc, spelling: Spelling, args: Sequence[Any], kwargs: Mapping[str, Any], expected: Type | None = None
    ) -> Any:
        """Check one call, add its statements to the block, and return its value."""
        op = spelling.op
        kwargs = {op.keywords.get(keyword, keyword): value for keyword, value in kwargs.items()}
        tensor_level = is_tensor_level(spelling, [*args, *kwargs.values()])
        site = Site(self, op, str(spelling), loc, tensor_level, expected)
        bound = bind(
            site.name, self.dialect.definitions[op].signature, args, kwargs, site.load if tensor_level else None
        )
        for name, value in bound.items():
            on_chip = isinstance(value, Expr) and isinstance(value.type, TileType)
            if on_chip and op.levels and not op.has(Trait.MIXES_LEVELS) and value.type.tensor_level != tensor_level:
                level, cure = ("tensors", "pl.store") if tensor_level else ("tiles", "pl.load")
                site.fail(
                    "syntax.level",
                    f"works on {level} here, but `{name}` is a {value.type}; {cure} crosses between the two",
                )
        return site.build(bound)


class ReplayBuilder(Builder):
    """For a rule that is asked again. The other ops that it calls are in the program already."""

    def emit(self, stmt: Stmt) -> None:
        pass


def site_of(stmt: Apply, builder: Builder) -> Site:
    """The site that a statement was built at. It sets the builder as it was then."""
    builder.in_kernel, builder.lanes = stmt.in_kernel, stmt.lanes
    expected = stmt.results[0].type if stmt.results else None
    return Site(builder, stmt.op, stmt.spelling, stmt.loc, stmt.tensor_level, expected)


def name_once(var: Var, name: str) -> None:
    """An op's result is made before the assignment that names it is read, so this one field of the IR is set late."""
    if not var.name:
        object.__setattr__(var, "name", name)


def is_tensor_level(spelling: Spelling, args: Sequence[Any]) -> bool:
    if spelling.namespace in ("tile", "tensor"):
        return spelling.namespace == "tensor"
    if len(spelling.op.levels) < 2:
        return "tensor" in spelling.op.levels
    types = (arg.type for arg in args if isinstance(arg, Expr) and isinstance(arg.type, TileType | TensorType))
    first = next(types, None)
    return not isinstance(first, TileType) or first.tensor_level


@dataclass(eq=False)
class Site:
    """One call of an op, as its rule sees it."""

    builder: Builder
    op: Op
    name: str
    loc: Loc
    tensor_level: bool
    expected: Type | None = None  # The annotation of the variable that takes the result.

    def build(self, args: dict[str, Any]) -> Any:
        for value in args.values():
            if isinstance(value, DataType) and value not in NUMPY and value is not DataType.TASK_ID:
                self.fail("unsupported.dtype", f"{value} is not simulated")
        plan = self.builder.dialect.definitions[self.op].rule(self, **args)
        if not isinstance(plan, Plan):
            return plan
        touched = (each.type for each in (*plan.reads, *plan.writes, plan.alias) if each)
        if not plan.knows_nz and any(getattr(each, "layout", None) is TensorLayout.NZ for each in touched):
            self.fail("unsupported.layout", "a pl.NZ tensor can only be loaded, stored to, or sliced into matrices")
        types = plan.type if isinstance(plan.type, tuple) else (plan.type,) if plan.type else ()
        if any(isinstance(each, TileType) for each in types):
            self.need_kernel()
        builder, results = self.builder, tuple(map(Var, types))
        stmt = Apply(
            self.loc,
            self.op,
            tuple(args.values()),
            tuple(plan.inputs),
            results,
            plan.effects(),
            self.name,
            self.tensor_level,
            builder.in_kernel,
            builder.lanes,
            self.version.name,
            plan.behaviour,
        )
        builder.emit(stmt)
        return results if isinstance(plan.type, tuple) else results[0] if types else plan.gives

    @property
    def flow(self) -> Flow:
        return self.builder.flow

    @property
    def version(self) -> Version:
        return self.builder.dialect.version

    def fail(self, code: str, problem: str, **details: Unpack[Details]) -> NoReturn:
        raise Fault(code, f"{self.name}: {problem}", **details)

    def need_kernel(self) -> None:
        if not self.builder.in_kernel:
            raise Fault("syntax.placement", f"{self.name} {_OUTSIDE}")

    def need_a5(self) -> None:
        if self.builder.arch != "a5":
            self.fail("unsupported.architecture", f"only a5 has this, and the platform is {self.builder.arch}")

    def choice(self, keyword: str, given: str | int, names: Collection[str]) -> str:
        """One of `names`, given by itself or by its position."""
        name = dict(enumerate(names)).get(given, "") if isinstance(given, int) else given
        if name not in names:
            options = ", ".join(f"{code} {each!r}" for code, each in enumerate(names))
            self.fail(
                "syntax.argument", f"`{keyword}` cannot be {given!r}{did_you_mean(name, names)}; it takes {options}"
            )
        return name

    def call(self, spelling: str, *args: Any, **kwargs: Any) -> Any:
        """Use another op. "*.add" is `add` at this call's level."""
        level = "tensor" if self.tensor_level else "tile"
        return self.builder.call(self.loc, spelling.replace("*", level), *args, **kwargs)

    def load(self, tensor: Tensor) -> Tile:
        self.need_kernel()
        tile: Tile = self.call("ir.on_chip", tensor)
        return tile

    def origin(self, what: str | None = None) -> int:
        """A number for the undefined memory that this call leaves."""
        origins = self.builder.origins
        what = what or f"{self.name} leaves what is outside its valid region undefined"
        return origins.number(self.loc, what) if origins else 0

    def store_id(self) -> int:
        """A number by which undefined memory remembers that this call stored it."""
        return self.builder.origins.store_id(self.loc) if self.builder.origins else 0

    def tile(self, dtype: DataType, shape: Sequence[int], space: MemorySpace | None = None) -> TileType:
        return TileType(dtype, tuple(shape), space or MemorySpace.Vec, self.tensor_level)

    def memory(self, given: MemorySpace | None) -> MemorySpace | None:
        """The memory that a call names, or else that which the annotation of its result names."""
        named = self.expected.space if isinstance(self.expected, TileType) else None
        return given or (None if named is MemorySpace.Vec else named)

    def same_dtype(self, first: Expr[Any], *others: Expr[Any]) -> DataType:
        dtype: DataType = first.type.dtype
        for other in others:
            if other.type.dtype is not dtype:
                self.fail(
                    "dtype.mixed", f"{dtype} and {other.type.dtype} do not mix; nothing is promoted, so use pl.cast"
                )
        return dtype

    def same_rank(self, of: Expr[Any], **lists: Sequence[Any] | None) -> None:
        for name, items in lists.items():
            if items is not None and len(items) != len(of.type.shape):
                self.fail(
                    "syntax.shape", f"`{name}` has {len(items)} entries, but {of.type} has {len(of.type.shape)} axes"
                )

    def scratch(self, tmp: Tile | None, *, optional: bool = False) -> None:
        """At tile level the caller brings the scratch tile; at tensor level the compiler does."""
        if tmp is not None and self.tensor_level:
            self.fail("syntax.scratch", "takes no scratch tile at tensor level")
        if tmp is None and not self.tensor_level and not optional:
            self.fail("syntax.scratch", "needs a scratch tile at tile level; make one with pl.create_tile")
