"""The mutants of a case that has passed: finding them, trying each on its inputs and golden, and keeping the score."""

from __future__ import annotations

import ast
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

from harness import checks
from harness.case_run import CaseRun
from harness.core.config import using_config
from harness.core.finding import CaseError, Fault, Finding
from harness.core.inputs import preserving_generators
from harness.engines.embedded import EmbeddedEngine, Simulation
from harness.ir.flow import Flow, flow_of
from harness.ir.nodes import Apply, Copy, Expr, Function, Launch, Mark, Operand, Point, Program, Span, Stmt
from harness.ir.op import OperandRole, Trait
from harness.ir.rewrite import inlined, map_functions, rewritten, with_body
from harness.ir.types import ScalarType
from harness.ir.walk import definitions, functions, statements, uses, walk
from harness.ops import dialect
from harness.ops.builder import Builder
from harness.sim.run import Executable
from harness.strength.coverage import Coverage, PointCounter, Rename, Row, Share
from harness.strength.faults import NEGATED, Mutation, changes, code, node_at
from harness.verdict import judge

Findings = tuple[list[Row], list[Row]]  # Mutants with their fates, and the statements that mutants were sought in.


class Mutant(NamedTuple):
    """One change at one place of the source. Nothing in it depends on the shapes that the source is compiled for."""

    file: str
    line: int
    column: int
    end: int
    code: str
    change: str
    nth: int  # Among those that are otherwise the same, as the two `<` of `a < b < c` are.


class Fate(IntEnum):
    """What became of a mutant. The highest of its trials counts, so the order of cases and workers does not matter."""

    UNTRIED = 0
    INVALID = 1
    CRASHED = 2  # pto-harness itself failed on it.
    UNREACHED = 3
    SURVIVED = 4
    KILLED = 5


class Score:
    def __init__(self) -> None:
        self._fates: dict[Mutant, tuple[Fate, str]] = {}  # With the kind of finding, or why it did not compile.
        self._searched: set[Point] = set()

    def fate(self, mutant: Mutant) -> Fate:
        return self._fates.get(mutant, (Fate.UNTRIED, ""))[0]

    def add(self, found: Findings) -> None:
        for *fields, fate, reason in found[0]:
            if fate > self.fate(mutant := Mutant(*fields)):
                self._fates[mutant] = Fate(fate), reason
        self._searched.update(Point(*row) for row in found[1])

    def drain(self) -> Findings:
        fates = [(*mutant, int(fate), reason) for mutant, (fate, reason) in self._fates.items()]
        searched = [tuple(point) for point in self._searched]
        self._fates, self._searched = {}, set()
        return fates, searched

    def _with(self, *fates: Fate) -> list[Mutant]:
        return sorted(mutant for mutant, (fate, _) in self._fates.items() if fate in fates)

    def share(self) -> Share:
        return Share(len(self._with(Fate.KILLED)), len(self._with(Fate.KILLED, Fate.SURVIVED, Fate.UNREACHED)))

    def _list(self, title: str, mutants: list[Mutant], show: Rename) -> Iterator[str]:
        if mutants:
            yield title
        for mutant in mutants:
            reason = self._fates[mutant][1].partition("\n")[0]
            change = mutant.change + f" #{mutant.nth + 1}" * bool(mutant.nth) + f" ({reason})" * bool(reason)
            yield f"  {show(mutant.file)}:{mutant.line}: {mutant.code}: {change}"

    def summary(self, coverage: Coverage, show: Rename, *, verbose: bool) -> Iterator[str]:
        killed, invalid, share = self._with(Fate.KILLED), self._with(Fate.INVALID, Fate.CRASHED), self.share()
        if verbose:
            yield from self._list("Mutants killed:", killed, show)
        yield from self._list("Mutants that did not compile:", invalid if verbose else self._with(Fate.CRASHED), show)
        yield from self._list("Mutants that survived:", self._with(Fate.SURVIVED, Fate.UNREACHED), show)
        if unsearched := coverage.lines.keys() - self._searched:
            yield "Lines without mutants, as no case that passed compiled them:"
            yield from (f"  {text}" for text in coverage.ranges(unsearched, show))
        yield f"mutants: {share.part} killed, {share.whole - share.part} survived"
        kinds = Counter(self._fates[mutant][1] for mutant in killed)
        by = ", ".join(f"{kind} {count}" for kind, count in sorted(kinds.items(), key=lambda row: (-row[1], row[0])))
        parts = [f"{share} killed" + f" ({by})" * bool(by)] if share.whole else []
        if invalid:
            parts.append(f"{len(invalid)} more did not compile")
        if parts:
            yield "; ".join(parts)


class Edit(NamedTuple):
    function: Function
    stmt: Stmt
    change: Mutation
    statement: Point  # In the source.


def _inputs(stmt: Apply, flow: Flow) -> Sequence[Operand]:
    """The inputs whose values matter: not a scratch tile, nor a filled tile that gives a broadcast only its shape."""
    target = stmt.operand(OperandRole.SHAPE_ONLY)
    source = flow.source(target)
    return (
        [each for each in stmt.inputs if each is not target] if source and source.op.has(Trait.FILLS) else stmt.inputs
    )


def _only_computes(stmt: Stmt) -> bool:
    """Whether it has no effect but its results. An op may write through an accumulator that is a window of a tile."""
    if not isinstance(stmt, Apply):
        return isinstance(stmt, Copy)
    accumulates = OperandRole.ACCUMULATOR in stmt.op.roles
    return bool(stmt.results) and not (stmt.effects.writes or stmt.effects.waits or accumulates)


def _needed(program: Program) -> set[Expr[Any]]:
    """The values on which a store, a branch, a task or a result depends. A change in any other is no change."""
    sources: dict[Expr[Any], list[Any]] = defaultdict(list)
    pending: list[Any] = []
    for function, stmt in ((each, stmt) for each in functions(program.entry) for stmt in walk(each.body)):
        if isinstance(stmt, Copy):
            for target, value in zip(stmt.targets, stmt.values, strict=True):
                sources[target].append(value)
        elif isinstance(stmt, Apply) and _only_computes(stmt):
            for result in stmt.results:
                sources[result] += _inputs(stmt, flow_of(function))
        elif isinstance(stmt, Launch):
            pending += [stmt.blocks, stmt.predicate, *stmt.deps]
            for param, argument in (pair for p in stmt.parts for pair in zip(p.kernel.params, p.args, strict=True)):
                (sources[param.var] if isinstance(argument.type, ScalarType) else pending).append(argument)
        else:
            pending += stmt.inputs if isinstance(stmt, Apply) else uses(stmt)
    needed: set[Expr[Any]] = set()
    while pending:
        value = pending.pop()
        if isinstance(value, tuple):
            pending += value
        elif value is not None and value not in needed:
            needed.add(value)
            pending += sources[value]
    return needed


def _mutant(file: str, node: ast.expr | ast.stmt | ast.arg, words: str, nth: int = 0) -> Mutant:
    return Mutant(file, node.lineno, node.col_offset, node.end_col_offset or 0, code(node), words, nth)


def without_calls(program: Program) -> Program:
    """The form that mutants are made from."""
    return map_functions(program, lambda function: with_body(function, inlined(function.body)))


def compiled_statements(program: Program) -> dict[Point, Any]:
    """The syntax of each statement that the front end did not fold away."""
    marks = (stmt for stmt in statements(program) if isinstance(stmt, Mark))
    return {mark.point: node_at(mark.loc) for mark in marks if mark.point.arm is None}


def negations(program: Program, rename: Rename) -> dict[Mutant, Point]:
    """One for each `if`. It takes a new compile, as the IR has no trace of an `if` on a compile-time value."""
    branches = ((point, node) for point, node in compiled_statements(program).items() if isinstance(node, ast.If))
    return {_mutant(rename(point.file), node, NEGATED): point for point, node in branches}


def mutants(program: Program, rename: Rename) -> dict[Mutant, list[Edit]]:
    """Each mutant with its edits: one for every copy of its source, as when a helper is inlined twice."""
    needed = _needed(program)
    found: dict[Mutant, list[Edit]] = defaultdict(list)
    for function in functions(program.entry):
        earlier: dict[Point, Counter[Mutant]] = defaultdict(Counter)  # In the present copy of each statement.
        for stmt in walk(function.body):
            span = stmt.loc
            if isinstance(stmt, Mark) and stmt.point.arm is None:
                earlier[stmt.point].clear()
            if not (isinstance(span, Span) and span.statement and (node := node_at(span))):
                continue
            for change in changes(stmt, flow_of(function)):
                mutant = _mutant(rename(span.file), node, change.words, change.nth)
                repeats = earlier[span.statement][mutant]
                earlier[span.statement][mutant] += 1
                if not _only_computes(stmt) or needed.intersection(definitions(stmt)):
                    edit = Edit(function, stmt, change, span.statement)
                    found[mutant._replace(nth=change.nth + repeats)].append(edit)
    return found


def mutated(program: Program, edits: list[Edit]) -> Program:
    """Raises `Fault` if an op's rule refuses the change."""
    made: dict[Function, dict[Stmt, list[Stmt]]] = defaultdict(dict)
    for function, stmt, change, _ in edits:
        builder = Builder(program.arch, dialect(program.version), Flow(function.body))
        change.make(builder)
        made[function][stmt] = builder.body

    def edited(function: Function) -> Function:
        return with_body(function, rewritten(function.body, lambda stmt: made[function].get(stmt, [stmt])))

    return map_functions(program, edited)


# A mutant hangs if it runs this many times the statements of the original, and this many more. Counting, and not the
# clock, makes the verdict the same on a busy machine.
MAX_SLOWDOWN, EXTRA_STATEMENTS = 10, 10_000


class _StatementLimit(PointCounter):
    left: float = math.inf

    def reached(self, mark: Mark) -> None:
        super().reached(mark)
        self.left -= 1
        if self.left < 0:
            raise Fault("timeout.mutant", "the mutant does not end")


class _Trial:
    def __init__(self, run: CaseRun) -> None:
        assert isinstance(run.compiled, Simulation)
        self.run, self.meter = run, _StatementLimit()
        self.original = replace(run.compiled, options=replace(run.compiled.options, listeners=(self.meter,)))
        self.program = without_calls(self.original.program)

    def _made(self, how: list[Edit] | Point) -> Simulation:
        """Raises `Fault` or `CaseError` if the mutant does not compile."""
        run = self.run
        if isinstance(how, Point):
            mutant = EmbeddedEngine().compile(run.program, run.tensors, run.scalars, run.config, how, "mutant")
            return replace(mutant, options=self.original.options)
        program = mutated(self.program, how)
        if errors := [finding for finding in checks.check(program) if finding.severity == "error"]:
            raise CaseError(errors)
        return replace(self.original, executable=Executable(program))

    def run_original(self) -> bool:
        """Learn what the case reaches. If the original does not pass again, a failure would say nothing of a mutant."""
        passed = not self._failures(self.original)
        self.reached = +self.meter.drain()
        return passed

    def _failures(self, simulation: Simulation) -> Sequence[Finding]:
        run = self.run
        assert run.inputs is not None and run.reference and run.compiled
        try:
            execution = simulation.execute(run.inputs, "mutant")
            verdict = judge(run.reference, execution, rtol=run.config.rtol, atol=run.config.atol, explain=False)
            findings = [*execution.findings, *verdict.findings]
        except CaseError as error:
            findings = error.findings
        return list(filter(run.is_failed_by, findings))

    def fate(self, how: list[Edit] | Point, so_far: Fate) -> tuple[Fate, str]:
        reached = (how if isinstance(how, Point) else how[0].statement) in self.reached
        if not reached and so_far >= Fate.UNREACHED:
            return Fate.UNTRIED, ""
        try:
            mutant = self._made(how)
            if not reached:
                return Fate.UNREACHED, "no case reaches it"
            self.meter.left = MAX_SLOWDOWN * self.reached.total() + EXTRA_STATEMENTS
            failures = self._failures(mutant)
        except Fault as fault:
            return Fate.INVALID, fault.message
        except CaseError as error:
            return Fate.INVALID, error.findings[0].message
        except Exception as error:  # The case did not notice it, so it is no kill, and the test must not suffer.
            return Fate.CRASHED, f"pto-harness itself failed; please report this: {error!r}"
        if not failures:
            return Fate.SURVIVED, ""
        first = failures[0]
        return (Fate.INVALID, first.message) if first.kind == "unsupported" else (Fate.KILLED, first.kind)


def try_mutants(run: CaseRun, known: Score, rename: Rename, progress: Callable[[str], None]) -> Findings:
    """Mutants that `known` has as killed are not tried again."""
    # The golden may run again, to derive the tolerance.
    with using_config(run.config), preserving_generators():
        trial = _Trial(run)
        searched = [(rename(point.file), point.line) for point in compiled_statements(trial.program)]
        found = mutants(trial.program, rename) | negations(trial.program, rename)
        alive = {mutant: how for mutant, how in found.items() if known.fate(mutant) < Fate.KILLED}
        if alive and not trial.run_original():
            return [], []
        fates: list[Row] = []
        for number, (mutant, how) in enumerate(alive.items(), 1):
            progress(f"mutant {number} of {len(alive)}")
            fates.append((*mutant, *trial.fate(how, known.fate(mutant))))
    return fates, searched
