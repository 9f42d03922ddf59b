"""The integer expressions that the real compiler may give another value.

`watch` goes through a program as PyPTO's simplifier does (see `simplifier`). After each expression that the compiler
changes on a doubtful assumption it adds an `ir.as_compiled`, which compares the two values in a run.
`engines.miscompiles` then finds out whether a difference reaches the results.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from harness.core.dtypes import DataType
from harness.core.finding import Finding
from harness.core.source import line_of
from harness.ir.enums import ForKind
from harness.ir.flow import Flow, flow_of
from harness.ir.nodes import (
    Apply,
    Body,
    Call,
    Const,
    Copy,
    Effects,
    Expr,
    For,
    Function,
    If,
    Launch,
    Loc,
    Part,
    Program,
    Span,
    Stmt,
    Var,
    While,
)
from harness.ir.op import Unit
from harness.ir.rewrite import inlined, map_functions, rewritten, with_body
from harness.ir.terms import FLOORING, Term, leaves, with_leaves
from harness.ir.types import ScalarType, TensorType
from harness.ir.walk import bodies, chips, trip_count, uses, walk
from harness.ops import dialect
from harness.passes.kernels import is_unrolled
from harness.passes.lost_statements import lost_statements
from harness.passes.shared_buffers import with_buffers
from harness.passes.simplifier import NOT_NEGATIVE, Range, Simplifier

_SAFE = ("+", "-", "*", "negate", "convert")  # With these operators alone, no assumption is used.
_MAX_COPIES = 256  # Of nested pl.unroll loops that are followed one by one. Past that, they are taken as plain loops.

Indices = tuple[tuple[Var, int], ...]  # The present value of each pl.unroll index around a statement.


class _Doubt(NamedTuple):
    written: Term
    forms: dict[Indices, Term]  # What the compiler makes of it.


class _Context(NamedTuple):
    flow: Flow
    known: Simplifier
    nested: bool = False  # In a loop, a branch or a pl.spmd. There the compiler does not substitute named constants.
    indices: Indices = ()
    copies: int = 1
    in_kernel: bool = False


def _operator(stmt: Stmt | None) -> str | None:
    """The operator of a statement that is a part of an integer expression."""
    if not (isinstance(stmt, Apply) and stmt.op.unit is Unit.SCALAR and stmt.results) or stmt.effects.machine:
        return None
    name = "negate" if stmt.op.symbol == "-" and len(stmt.inputs) == 1 else stmt.op.symbol or stmt.op.name
    types = [getattr(each, "type", None) for each in (*stmt.inputs, *stmt.results)]
    is_integer = all(isinstance(each, ScalarType) and not each.dtype.is_float() for each in types)
    return name if is_integer and name in FLOORING else None


def _may_be_doubtful(body: Body) -> bool:
    def is_doubtful(stmt: Stmt) -> bool:
        return _may_be_doubtful(stmt.function.body) if isinstance(stmt, Call) else _operator(stmt) not in (None, *_SAFE)

    return any(map(is_doubtful, walk(body)))


class _Analysis:
    def __init__(self) -> None:
        self.doubts: dict[Stmt, _Doubt] = {}  # By the statement that computes the value, or by the branch on it.
        self.decided: dict[Stmt, dict[Indices, bool]] = {}  # The branches that the compiler decides.
        self.refusals: list[Finding] = []
        self._visited: set[object] = set()

    def block(self, body: Body, context: _Context) -> None:
        for stmt in body:
            if isinstance(stmt, If):
                self._branch(stmt, context)
            elif _operator(stmt):
                assert isinstance(stmt, Apply)
                if stmt.results[0].is_assigned:
                    self._assign(stmt.results[0], context)
            else:
                terms = {var: self._value(var, context) for var in uses(stmt) if isinstance(var.type, ScalarType)}
                self._enter(stmt, terms, context)

    def _term(self, value: Expr[Any], context: _Context, *, expand: bool = False) -> Term:
        """The expression that the compiler sees here: a variable is a leaf, unless it is the one to `expand`."""
        if isinstance(value, Const) and value.folds and isinstance(value.value, int):
            return value.value
        source, is_named = context.flow.source(value), isinstance(value, Var) and value.is_assigned
        if (name := _operator(source)) and (expand or not is_named):
            assert source
            inputs: Any = source.inputs
            operands = [self._term(each, context) for each in inputs]
            is_negation = name == "==" and inputs[0].type.dtype is DataType.BOOL and operands[1] == 0
            return ("not", operands[0]) if is_negation else (name, *operands)
        is_computed = source is not None and source.op.unit is Unit.SCALAR and not source.effects.machine
        if value.type.dtype is DataType.INDEX and (is_named or not is_computed):
            context.known.believed.setdefault(value, NOT_NEGATIVE)
            if isinstance(value, Const):
                context.known.true.setdefault(value, Range(value.value, value.value))
            elif source and not is_computed and not source.effects.reads:  # Such as an extent, or a block's index.
                context.known.true.setdefault(value, NOT_NEGATIVE)
        return value

    def _value(self, var: Var, context: _Context, *, expand: bool = False) -> Term:
        """Simplify the whole expression that gives `var`, and note it if that is doubtful."""
        written, context.known.doubtful = self._term(var, context, expand=expand), False
        compiled, source = context.known.simplified(written), context.flow.source(var)
        if source and isinstance(written, tuple):
            self._note(source, written, compiled, context)
        return compiled

    def _note(self, stmt: Stmt, written: Term, compiled: Term, context: _Context) -> None:
        if context.known.doubtful or (context.indices and _divides(compiled)):
            self.doubts.setdefault(stmt, _Doubt(written, {})).forms[context.indices] = compiled

    def _assign(self, var: Var, context: _Context) -> None:
        known, compiled = context.known, self._value(var, context, expand=True)
        known.true[var] = known.range_of(self._term(var, context, expand=True), believed=False)
        known.constants.pop(var, None)  # From an earlier iteration of a pl.unroll.
        if isinstance(compiled, int) and not context.nested:
            known.constants[var] = compiled
        known.believed[var] = _as_variable(var, known.range_of(compiled, believed=True))

    def _branch(self, stmt: If, context: _Context) -> None:
        known, written = context.known, self._term(stmt.condition, context)
        known.doubtful = False
        test, opposite = known.simplified(written), known.simplified(("not", written))
        compiled = True if known.proves(test) else False if known.proves(opposite) else test
        known.doubtful |= isinstance(compiled, bool) and not context.in_kernel  # `lost_statements` asks for this.
        if isinstance(compiled, bool):
            self.decided.setdefault(stmt, {})[context.indices] = compiled
        self._note(stmt, written, compiled, context)
        if not context.in_kernel and _joins_tests(compiled) and not _joins_tests(written):
            problem = "PyPTO turns this test of a min or a max into two tests, which an orchestrator cannot join"
            cure = "Assign the pl.min or pl.max to a name first"
            self.refusals.append(stmt.loc.finding("syntax.orchestrator-min-test", problem, cure=cure, recoverable=True))
        for condition, body in (test, stmt.then), (opposite, stmt.otherwise):
            # A branch that the compiler decides is gone when it simplifies the program for the next time.
            inner = context._replace(known=known.inner(), nested=context.nested or not isinstance(compiled, bool))
            inner.known.assume(condition)
            self.block(body, inner)

    def _enter(self, stmt: Stmt, terms: dict[Var, Term], context: _Context) -> None:
        """Go through what the statement holds. `terms` has its simplified operands."""
        if isinstance(stmt, For):
            bounds = [terms[each] if isinstance(each, Var) else self._term(each, context) for each in stmt.bounds]
            self._loop(stmt, bounds, context)
        elif isinstance(stmt, Launch):
            for part in stmt.parts:
                self._kernel(part, context._replace(nested=context.nested or stmt.blocks is not None))
        elif isinstance(stmt, While):
            inner = context._replace(known=context.known.inner(), nested=True)
            # The compiler folds the condition of a branch, but not that of a loop.
            self.block(tuple(each for each in stmt.body if not (isinstance(each, If) and each.loc == stmt.loc)), inner)
        else:
            for body in bodies(stmt):
                self.block(body, context)

    def _loop(self, loop: For, bounds: list[Term], context: _Context) -> None:
        start, stop, step = bounds
        rounds = range(*bounds) if all(isinstance(each, int) for each in bounds) and step else None
        # A pipeline that runs its stages once is written out, like a loop of one iteration.
        is_copied = rounds is not None and (loop.kind is ForKind.Unroll or len(rounds) < 2 * loop.stages)
        if rounds and is_copied and (copies := context.copies * len(rounds)) <= _MAX_COPIES:
            for value in rounds:
                context.known.constants[loop.index] = value
                context.known.true[loop.index] = Range(value, value)
                self.block(loop.body, context._replace(indices=(*context.indices, (loop.index, value)), copies=copies))
            return
        known = context.known.inner()
        is_counted = isinstance(start, int) and isinstance(stop, int) and start < stop
        known.believed[loop.index] = Range(start, stop - 1) if is_counted else NOT_NEGATIVE
        first, last, stride = (known.range_of(each, believed=False) for each in bounds)
        known.true[loop.index] = Range(first.low, last.high - 1) if stride.low > 0 else Range()
        self.block(loop.body, context._replace(known=known, nested=True))

    def _kernel(self, part: Part, context: _Context) -> None:
        """The compiler simplifies a block before it makes a kernel of it, and the kernel again afterwards."""
        kernel = part.kernel
        pairs = [pair for pair in zip(kernel.params, part.args, strict=True) if isinstance(pair[1].type, ScalarType)]
        known, outer = Simplifier(), context.known
        for param, arg in pairs:
            term = self._term(arg, context)
            known.true[param.var] = outer.range_of(term, believed=False)
            believed = outer.range_of(term, believed=True) if param.var is arg else Range()
            known.believed[param.var] = _as_variable(param.var, believed)
            if param.var is arg and arg in outer.constants:
                known.constants[arg] = outer.constants[arg]
        indices = tuple(each for each in context.indices if each[0] in known.constants)
        key = kernel, *(tuple(each.values()) for each in (known.true, known.believed, known.constants))
        if key not in self._visited and _may_be_doubtful(kernel.body):
            self._visited.add(key)
            self.block(
                kernel.body,
                _Context(flow_of(kernel), known, context.nested and part.is_outlined, indices, context.copies, True),
            )

    def single_iterations(self, body: Body, flow: Flow, carried: frozenset[Var]) -> None:
        """As the compiler writes out a loop of one iteration, it loses the variables that the loops around it carry."""
        for position, stmt in enumerate(body):
            is_single = isinstance(stmt, For) and stmt.kind is ForKind.Sequential and trip_count(stmt) == 1
            if is_single and (lost := [var for var in carried if self._reads(stmt, var, flow)]):
                name = min(var.name for var in lost)
                problem = f"PyPTO fails on a loop of one iteration that reads {name!r}, which an outer loop changes"
                finding = stmt.loc.finding("syntax.single-iteration", problem, cure="Use pl.unroll", recoverable=True)
                self.refusals.append(finding)
            is_rolled = isinstance(stmt, While) or (isinstance(stmt, For) and not is_unrolled(stmt))
            before = body[position - 1] if position else None
            own = before.targets if is_rolled and isinstance(before, Copy) and before.loc == stmt.loc else ()
            for inner in (each for each in bodies(stmt) if each is not self._dropped_arm(stmt)):
                self.single_iterations(
                    inner, flow, carried | {var for var in own if not isinstance(var.type, TensorType)}
                )
            for part in stmt.parts if isinstance(stmt, Launch) else ():
                self.single_iterations(part.kernel.body, flow_of(part.kernel), carried)

    def _dropped_arm(self, stmt: Stmt) -> Body | None:
        if isinstance(stmt, If) and len(taken := set(self.decided.get(stmt, {}).values())) == 1:
            return stmt.otherwise if True in taken else stmt.then
        return None

    def _reads(self, loop: Stmt, var: Var, flow: Flow) -> bool:
        """Whether it reads the variable by its own name, in code that the compiler keeps."""
        dropped: set[Stmt] = set()
        for stmt in walk([loop]):
            if (arm := self._dropped_arm(stmt)) is not None:
                dropped.update([stmt], walk(arm))
        inside = set(walk([loop])) - dropped
        users = flow.dependents(var, lambda each: _operator(source := flow.source(each)) and source in inside)
        lines = range(loop.loc.line, loop.loc.syntax.end_line + 1) if isinstance(loop.loc, Span) else ()
        is_named = any(var.name in re.findall(r"\w+", line_of(loop.loc.file, line)) for line in lines)
        return is_named and any(each in inside and not _operator(each) for each in users)


def _joins_tests(term: Term) -> bool:
    return isinstance(term, tuple) and term[0] in ("and", "or")


def _divides(term: Term) -> bool:
    """We fold a division of unrolled indices as Python does, even where the compiler leaves it to the card."""
    return isinstance(term, tuple) and (term[0] in ("//", "%") or any(map(_divides, term[1:])))


def _as_variable(var: Var, of_value: Range) -> Range:
    """The range that the compiler gives a variable, whose value has the range `of_value`."""
    if var.type.dtype is not DataType.INDEX:
        return of_value
    return of_value.within(NOT_NEGATIVE) if of_value.high >= 0 else NOT_NEGATIVE


def _watched(stmt: Stmt, doubt: _Doubt) -> Iterator[Stmt]:
    unrolled = [index for index, _ in next(iter(doubt.forms))]
    operands = tuple(dict.fromkeys([*leaves(doubt.written), *unrolled]))
    names: dict[Expr[Any], str] = {}
    for operand in operands:
        name = getattr(operand, "name", "") or "value"
        names[operand] = f"{name}_{len(names)}" if name in names.values() else name
    forms = tuple(
        (tuple((names[index], value) for index, value in indices), with_leaves(term, names))
        for indices, term in doubt.forms.items()
    )

    def check(value: Expr[Any], result: Var) -> Apply:
        arguments = value, operands, tuple(names.values()), with_leaves(doubt.written, names), forms, False
        op, in_kernel = dialect().op("ir.as_compiled"), getattr(stmt, "in_kernel", True)
        return Apply(
            stmt.loc,
            op,
            arguments,
            (value, operands),
            (result,),
            Effects(machine=True),
            op.name,
            False,
            in_kernel,
            None,
        )

    if isinstance(stmt, If):
        condition = Var(stmt.condition.type)
        yield from (check(stmt.condition, condition), replace(stmt, condition=condition))
    elif isinstance(stmt, Apply):
        value = Var(stmt.results[0].type)
        yield from (replace(stmt, results=(value,)), check(value, stmt.results[0]))


def watch(program: Program, findings: list[Finding]) -> Program:
    """`findings` gets the expressions that the compiler simplifies into something that it then fails on."""

    def opened(function: Function) -> Function:
        return with_body(function, inlined(function.body, lambda call: _may_be_doubtful(call.function.body)))

    whole, analysis = map_functions(program, opened), _Analysis()
    for chip in chips(whole):
        analysis.block(chip.entry.body, _Context(flow_of(chip.entry), Simplifier()))
        analysis.single_iterations(chip.entry.body, flow_of(chip.entry), frozenset())
    findings += dict.fromkeys(analysis.refusals)
    if not (analysis.doubts or analysis.decided):
        return program

    def change(stmt: Stmt) -> list[Stmt]:
        doubt = analysis.doubts.get(stmt)
        if isinstance(stmt, If) and stmt in analysis.decided:
            stmt = replace(stmt, decided=tuple(analysis.decided[stmt].items()))
        return list(_watched(stmt, doubt)) if doubt else [stmt]

    return map_functions(whole, lambda function: with_body(function, rewritten(function.body, change)))


def as_compiled(program: Program, lines: Collection[Loc]) -> Program:
    """A watched program that does on these lines what the compiler makes of them."""
    program = with_buffers(program, lines)
    watching, lost = dialect().op("ir.as_compiled"), lost_statements(program)

    def change(stmt: Stmt) -> Body:
        if stmt.loc in lines and isinstance(stmt, Apply) and stmt.op is watching:
            return (replace(stmt, arguments=(*stmt.arguments[:-1], True)),)
        return lost[stmt].compiled if stmt.loc in lines and stmt in lost else (stmt,)

    return map_functions(program, lambda function: with_body(function, rewritten(function.body, change)))
