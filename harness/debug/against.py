"""Compares a kernel with an earlier version of itself, and names the first changed line whose values part.

A changed line has not parted if the earlier version had an op that gave the same values in the same order. The others
are ranked as suspects are, with the earlier version's values in the place of the golden's. So a line that was only
rearranged, and leads to a value that both versions have, comes after one that does not.
"""

from __future__ import annotations

import ast
import difflib
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from harness.card.memory import Access, View
from harness.card.values import Data, Partial, corner
from harness.core.finding import Finding
from harness.core.source import known_lines
from harness.debug.dependence import array_of
from harness.debug.explainer import LaunchExplainer
from harness.debug.lineup import Computed, Lineup, is_informative
from harness.debug.ranking import Suspect
from harness.debug.rerun import CutShort
from harness.debug.suspects import MAX_SUSPECTS, Inquiry, WideOutputs
from harness.ir.nodes import Apply, Loc, Program
from harness.ir.op import Unit
from harness.ir.walk import statements
from harness.sim.listeners import Listener

CHANGED_LINE = "mismatch.changed-line"
_WEIGHTS = np.random.default_rng(0).uniform(1, 2, 1021)
_DECAY = 0.9999
_NEW = "it is new"
_DIGESTS_KEPT = 64


class _Digest(NamedTuple):
    """Sums up the executions of one op so far, in a number that depends on their order too."""

    total: float
    size: float  # Of the terms of that sum.
    time: int  # How many ops had run by then.


class _Digests(Listener):
    """Keeps a digest after each of the first executions of each op, and one after the last."""

    def __init__(self, lineup: Lineup | None = None) -> None:
        self.lineup = lineup
        self.of: dict[Apply, list[_Digest]] = defaultdict(list)
        self._time = self._stored_at = 0

    def accessed(self, access: Access) -> None:
        if access.kind != "read":
            self._stored_at = 1 + access.view.start // access.view.data.itemsize

    def applied(self, stmt: Apply, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        self._time += 1
        digests = self.of[stmt]
        total, size, _ = digests[-1] if digests else (0.0, 0.0, 0)
        values = [*results, *inputs[: stmt.effects.changes_a_tile]] or [self._stored_at, *inputs]
        numbers = np.concatenate([_numbers(value) for value in values])
        if not numbers.any():  # Zeros agree only with the zeros of the same op, as many values start out as zeros.
            numbers = np.array([zlib.crc32(stmt.op.name.encode()) / 2**32])
        terms = numbers * np.resize(_WEIGHTS, numbers.size)
        digests[_DIGESTS_KEPT:] = [_Digest(_DECAY * total + terms.sum(), size + np.abs(terms).sum(), self._time)]
        if self.lineup is not None and (stmt.op.unit is not Unit.MEMORY or stmt.effects.reads):
            operands = [array_of(each) for each in inputs if not isinstance(each, View | tuple)]
            try:
                for which, result in enumerate(results):
                    self.lineup.add(Computed(stmt.loc, stmt.op.name, operands, array_of(result), which))
            except CutShort:
                self.lineup = None

    def parted_from(self, earlier: _Digests) -> list[Apply]:
        """The ops that no op of the earlier run agrees with, in the order in which they stopped agreeing.

        A variable that both versions have must agree with itself, or an op that was left out would not show.
        """
        totals_of: dict[str, list[float]] = defaultdict(list)  # By the name of the result, and under "" of all ops.
        for stmt, digests in earlier.of.items():
            for name in {"", _name(stmt)}:
                totals_of[name] += [digest.total for digest in digests]
        ordered, times = {name: np.sort([-np.inf, *each]) for name, each in totals_of.items()}, {}
        for stmt, digests in self.of.items():
            known = ordered.get(_name(stmt), ordered[""])
            totals, sizes, when = np.array(digests).T
            above = np.searchsorted(known, totals).clip(1, len(known) - 1)
            gaps = np.minimum(abs(known[above] - totals), abs(known[above - 1] - totals))
            if (parted := when[gaps > 1e-11 * sizes]).size:
                times[stmt] = parted[0]
        return sorted(times, key=times.__getitem__)


def _name(stmt: Apply) -> str:
    """The name of the tensor that the op stores to, or else of its result."""
    return next((getattr(each, "name", "") for each in (*stmt.effects.writes, *stmt.results)), "")


def _numbers(value: Any) -> Data:
    """What a value holds, flat. Zeros stand in for masks and NaNs, and a view holds its place."""
    if isinstance(value, View):
        value = np.array([1 + value.start // value.data.itemsize, *value.shape])
    data = value.data[corner(value.valid)] if isinstance(value, Partial) else array_of(value)
    numbers = data.astype(np.float64).reshape(-1)
    return np.where(is_informative(numbers), numbers, 0)


@dataclass(frozen=True)
class _SourceStatement:
    """A simple statement, or the head of a compound one."""

    file: str
    lines: range
    text: str
    node: ast.stmt

    def holds(self, loc: Loc) -> bool:
        return loc.file == self.file and loc.line in self.lines


def _source_statements(file: str) -> list[_SourceStatement]:
    """Comments, docstrings and layout make no difference to these."""
    found = []
    for node in ast.walk(ast.parse("".join(known_lines(file)))):
        if isinstance(node, ast.stmt) and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            body = getattr(node, "body", None)
            end = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
            head = ast.unparse(node).partition("\n")[0]
            found.append(_SourceStatement(file, range(node.lineno, end + 1), head, node))
    return sorted(found, key=lambda each: each.lines.start)


def _assigned(source: list[_SourceStatement]) -> set[str]:
    names = (node for each in source for node in ast.walk(each.node) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


def _changes(file: str, earlier: str) -> Iterator[tuple[_SourceStatement, str]]:
    """Each changed statement, with what it was. A deletion counts as a change of the statement after it."""
    old, new = _source_statements(earlier), _source_statements(file)
    # A variable that only one version has may just have been renamed.
    renamed = _assigned(old) ^ _assigned(new)
    before, after = (
        [re.sub(r"\w+", lambda x: "_" if x[0] in renamed else x[0], each.text) for each in side] for side in (old, new)
    )
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    for tag, old_start, old_end, start, end in matcher.get_opcodes():
        gone = [each.text for each in old[old_start:old_end]] if tag != "equal" else []
        for statement in new[start:end] if tag != "equal" else ():
            if nearest := difflib.get_close_matches(statement.text, gone, 1):
                gone.remove(nearest[0])
            yield statement, f"it was `{nearest[0]}`" if nearest else _NEW
        if gone and new:
            yield new[min(end, len(new) - 1)], f"`{gone[-1]}` was deleted before it"


def _identifiers(node: ast.AST) -> set[str]:
    names = (getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node))
    return set(filter(None, names))


def _relevant_changes(program: Program, earlier_file: Callable[[str], object]) -> list[tuple[_SourceStatement, str]]:
    """The changes in the program's own statements, and in the assignments that those use, however indirectly."""
    locs = {stmt.loc for stmt in statements(program)}
    locs |= {Loc(point.file, point.line) for point in program.points}
    found = []
    for file in sorted({loc.file for loc in locs}):
        if earlier := earlier_file(file):
            source = _source_statements(file)
            lines = {loc.line for loc in locs if loc.file == file}
            used = {each.lines for each in source if not lines.isdisjoint(each.lines)}
            names = {name for each in source if each.lines in used for name in _identifiers(each.node)}
            for each in reversed(source):
                targets = getattr(each.node, "targets", None) or [getattr(each.node, "target", ast.Pass())]
                if isinstance(each.node, ast.Assign | ast.AnnAssign) and names & _identifiers(ast.Tuple(targets)):
                    used.add(each.lines)
                    names |= _identifiers(each.node)
            found += [change for change in _changes(file, str(earlier)) if change[0].lines in used]
    return found


def _without_idle(
    changes: list[tuple[_SourceStatement, str]], ran: list[Apply], idle: list[Apply]
) -> list[tuple[_SourceStatement, str]]:
    """A statement none of whose ops ran changed no value. Nor did a new `if` that holds only such new statements."""
    skipped = {
        each.node
        for each, _ in changes
        if any(each.holds(stmt.loc) for stmt in idle) and not any(each.holds(stmt.loc) for stmt in ran)
    }
    new = {each.node for each, was in changes if was == _NEW}
    skipped |= {node for node in new if isinstance(node, ast.If) and {*node.body, *node.orelse} <= new & skipped}
    return [(each, was) for each, was in changes if each.node not in skipped]


@dataclass
class Versions:
    """Two executions of one case. `revision` names the earlier in words."""

    present: LaunchExplainer
    earlier: LaunchExplainer
    revision: str
    earlier_file: Callable[[str], object]  # The earlier version of a source file, or None.

    def differing(self, *, wide: bool) -> Iterator[WideOutputs]:
        """The outputs that the two versions do not agree on: with no rounding, or else as they really ran."""
        for name in self.present.outputs:
            got, wanted = (
                each.wide_output(name) if wide else each.outputs[name].data.astype(np.float64)
                for each in (self.present, self.earlier)
            )
            if (outputs := WideOutputs(name, got, wanted)).errors.any():
                yield outputs

    def changed_lines(self, outputs: WideOutputs, *, wide: bool) -> list[Finding]:
        """A finding for each changed line, the likeliest first. Raises `CaseError` or `CutShort` if a rerun fails."""
        before, after = _Digests(Lineup() if wide else None), _Digests()
        for explainer, digests in ((self.earlier, before), (self.present, after)):
            explainer.wide.run_with(digests) if wide else explainer.reruns.run(digests)
        index = tuple(map(int, np.unravel_index(outputs.errors.argmax(), outputs.errors.shape)))
        inquiry, suspects = None, list[Suspect]()
        with suppress(CutShort):
            if before.lineup and (backward := self.present.backward_slice(outputs.name, index)):
                golden = self.present.golden
                gradients = self.present.gradients(golden(), outputs.name, index) if golden else {}
                run_wide = self.present.wide.run_with
                inquiry = Inquiry(backward, outputs, index, before.lineup, self.revision, gradients, run_wide)
                suspects = inquiry.suspects()
        parted = after.parted_from(before)
        idle = [stmt for stmt in statements(self.present.program) if isinstance(stmt, Apply) and stmt not in after.of]
        changes = _without_idle(_relevant_changes(self.present.program, self.earlier_file), list(after.of), idle)
        ranked = _rank(changes, list(after.of), parted, suspects)[:MAX_SUSPECTS]
        if not ranked:  # What changed is in another file.
            loc = suspects[0].loc if suspects else parted[0].loc if parted else self.present.program.entry.loc
            ranked = [(loc, next(iter(suspects), None), "it has not changed itself, but something that it uses has")]
        found = []
        for rank, (loc, suspect, was) in enumerate(ranked):
            head = f"{outputs.difference(index, self.revision, wide=wide)}. Their values first part at this line"
            title = f"{head}, and {was}" if not rank else f"or else at this line, and {was}"
            finding = loc.finding(CHANGED_LINE, title, values={"output": outputs.name, "rank": rank + 1})
            found.append(inquiry.with_evidence(finding, suspect) if inquiry and suspect else finding)
        return found


def _rank(
    changes: list[tuple[_SourceStatement, str]], ran: list[Apply], parted: list[Apply], suspects: list[Suspect]
) -> list[tuple[Loc, Suspect | None, str]]:
    """The changed lines, the likeliest first. Lines of the same weight come in the order in which they parted."""
    # A statement has parted if its last op has. Those before it may be steps of another way to the same value.
    last_ops = {each: [stmt for stmt in ran if each.holds(stmt.loc)][-1:] for each, _ in changes}
    # If an unchanged line parts first, then a constant, a loop or a branch has led it astray.
    is_led_astray = not any(each.holds(stmt.loc) for each in last_ops for stmt in parted[:1])
    weighed = []
    for statement, was in changes:
        suspect = next((each for each in suspects if statement.holds(each.loc)), None)
        time = next((position for position, stmt in enumerate(parted) if statement.holds(stmt.loc)), len(parted))
        if not last_ops[statement] or hasattr(statement.node, "body"):
            weight = 3 if is_led_astray or not time else 1
        elif last_ops[statement][0] in parted:
            is_mended = suspects and (not suspect or not suspect.value.is_open)
            weight = 0 if is_mended and not (suspect and suspect.steers) else 2
        else:
            continue
        loc = suspect.loc if suspect else Loc(statement.file, statement.lines.start)
        weighed.append(((-weight, time, -suspect.weight if suspect else 0), (loc, suspect, was)))
    return [found for _, found in sorted(weighed, key=lambda each: each[0])]
