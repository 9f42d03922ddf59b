"""Probes show what one line of a kernel computes each time that it runs: in Python, as text, or in a file."""

from __future__ import annotations

import ast
import builtins
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from harness.card.memory import Access, View
from harness.core.files import replacing, stem_for
from harness.core.names import did_you_mean
from harness.core.ranges import show_ranges
from harness.core.source import known_lines
from harness.debug import display
from harness.debug.display import has_elements, in_python, snapshot
from harness.debug.steps import Moment, now
from harness.ir.nodes import Apply, Call, Function, Program, Span, Syntax, Var
from harness.ir.types import BOOL
from harness.ir.walk import definitions, functions, statements, uses, walk
from harness.sim.listeners import Listener, RunView, listening
from harness.sim.lower import values_of

_FORM = re.compile(r"(?P<file>.+?):(?P<target>\d+|[^\W\d]\w*)(?:\s+if\s+(?P<condition>.+))?", re.DOTALL)
_ALWAYS = ("task", "block", "lane", "rank", "value", "undefined", "torch")


@dataclass
class Probed:
    """One value that a probed line computed."""

    name: str  # Of its variable, or of the part of a tensor that the line stored to.
    value: torch.Tensor  # A copy of the valid region. An undefined float is NaN.
    undefined: torch.Tensor
    shape: tuple[int, ...]  # With what lies outside the valid region.
    dtype: str
    file: str
    line: int
    task: str | None  # None in the orchestrator.
    block: int
    loops: dict[str, int]
    rank: int
    where: str = field(repr=False)  # The last four, in words.


@dataclass(eq=False)
class ProbeRequest:
    text: str
    file: Path
    target: int | str  # A line, or the name of a variable.
    condition: str | None
    code: CodeType
    matched: bool = False  # Some program has an op for its target.
    was_shown: bool = False
    offered: set[Any] = field(default_factory=set)  # Its file's lines that have ops, or the names that they assign.
    files_seen: set[str] = field(default_factory=set)
    error: str | None = None

    @classmethod
    def parse(cls, text: str) -> ProbeRequest:
        if not (form := _FORM.fullmatch(text.strip())):
            raise ValueError(f"a probe is FILE:LINE or FILE:NAME, with ' if CONDITION' or without, not {text!r}")
        try:
            code = compile(form["condition"] or "True", "<condition>", "eval")
        except SyntaxError as error:
            raise ValueError(f"the condition of the probe {text!r} is no Python expression: {error.msg}") from None
        target = int(form["target"]) if form["target"].isdecimal() else form["target"]
        return cls(text.strip(), Path(form["file"]), target, form["condition"], code)

    def is_in(self, file: str) -> bool:
        """`kernel.py` names every file of that name, and a longer path those that end with it."""
        path = Path(file)
        return path.parts[-len(self.file.parts) :] == self.file.parts or path.resolve() == self.file.resolve()

    @property
    def names(self) -> set[str]:
        """The names that the condition takes from outside."""
        names = [node for node in ast.walk(ast.parse(self.condition or "0")) if isinstance(node, ast.Name)]
        return {node.id for node in names} - {node.id for node in names if isinstance(node.ctx, ast.Store)}

    def fault(self) -> str | None:
        """Ask when all the programs have run."""
        if self.error or self.matched:
            return self.error and f"the probe {self.text!r} {self.error}"
        if self.offered and isinstance(self.target, str):
            hint = did_you_mean(self.target, self.offered) or f". There are {', '.join(sorted(self.offered))}"
            return f"the probe {self.text!r} names no variable that an op of that file assigns{hint}"
        if self.offered:
            nearest = min(sorted(self.offered), key=lambda line: abs(line - self.target))
            return (
                f"the probe {self.text!r} is on a line with no op. The nearest line with one is {self.file}:{nearest}"
            )
        hint = did_you_mean(self.file.name, {Path(file).name for file in self.files_seen})
        return f"the probe {self.text!r} names no file of a kernel that ran on the simulator{hint}"


def _shows_something(stmt: Apply) -> bool:
    """Whether an op is worth showing: not one that the front end adds, nor the arithmetic of an offset."""
    is_test = bool(stmt.op.symbol) and [var.type for var in stmt.results] == [BOOL]
    own_work = not stmt.op.internal or is_test or stmt.effects.reads or any(var.name for var in stmt.results)
    return bool(own_work and (stmt.results or stmt.effects.writes))


def _outermost(stmts: list[Apply]) -> list[Apply]:
    """The ops of one line whose results no other op of it takes: what the line as a whole computes."""
    taken = {var for stmt in stmts for var in uses(stmt)}
    shown = [stmt for stmt in stmts if _shows_something(stmt)]
    return [stmt for stmt in shown if taken.isdisjoint(stmt.results)] or shown[-1:]


def _by_line(ops: list[Apply], files: set[str]) -> dict[int | str, list[Apply]]:
    line_of = attrgetter("loc.line")
    lines = groupby(sorted((stmt for stmt in ops if stmt.loc.file in files), key=line_of), line_of)
    return {line: shown for line, stmts in lines if (shown := _outermost(list(stmts)))}


def _by_name(ops: list[Apply], files: set[str]) -> dict[int | str, list[Apply]]:
    """The ops that give each variable its values, in a helper too, and those that store to a part of it."""
    found: dict[int | str, dict[Apply, None]] = defaultdict(dict)
    for file in sorted(files):
        by_line, names = _by_line(ops, {file}), set()
        for node in ast.walk(ast.parse("".join(known_lines(file)))):
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                names |= {each.id for each in ast.walk(target) if isinstance(each, ast.Name)}
                target = target.value if isinstance(target, ast.Subscript) else target
                if isinstance(target, ast.Name) and node.lineno in by_line and not _calls_helper(node, ops, file):
                    found[target.id] |= dict.fromkeys(by_line[node.lineno])
        for stmt in ops:
            for name in names.intersection(var.name for var in stmt.results):
                found[name][stmt] = None
    return {name: list(stmts) for name, stmts in found.items()}


def _calls_helper(assignment: ast.Assign | ast.AnnAssign | ast.AugAssign, ops: list[Apply], file: str) -> bool:
    """Whether the assignment calls a helper. The ops on its line then only compute the helper's arguments."""
    value = assignment.value
    own = (stmt.loc for stmt in ops if stmt.loc == (file, assignment.lineno) and isinstance(stmt.loc, Span))
    is_call = isinstance(value, ast.Call) and all(loc.syntax != Syntax.of(value) for loc in own)
    return is_call and isinstance(getattr(assignment, "targets", [None])[0], ast.Name)


def _scopes(program: Program, wanted: Iterable[Apply]) -> dict[Apply, dict[str, list[Var]]]:
    """For each of these ops, the variables of each name that have been assigned by then, the latest last."""
    scopes: dict[Any, dict[str, list[Var]]] = {stmt: {} for stmt in wanted}
    at_entry: dict[Function, list[Var]] = {}
    for function in functions(program.entry):
        known = [*at_entry.get(function, ()), *(param.var for param in function.params)]
        for stmt in walk(function.body):
            known += definitions(stmt)
            for callee in [stmt.function] if isinstance(stmt, Call) else [p.kernel for p in getattr(stmt, "parts", ())]:
                at_entry.setdefault(callee, []).extend(known)
            if stmt in scopes:
                for var in filter(lambda var: var.name, known):
                    scopes[stmt].setdefault(var.name, []).append(var)
    return scopes


class Prober(Listener):
    """Calls `keep` with the first `limit` values of each probe, and only counts the rest."""

    def __init__(
        self, probes: list[ProbeRequest], keep: Callable[[ProbeRequest, Probed], None], limit: int | None
    ) -> None:
        self.probes, self._keep, self._limit = probes, keep, limit
        self.counts = Counter[ProbeRequest]()
        self._by_program: WeakKeyDictionary[Program, dict[Apply, Any]] = WeakKeyDictionary()
        self._written: list[View] = []

    def started(self, run: RunView, program: Program) -> None:
        self._run = run
        if program not in self._by_program:
            self._by_program[program] = self._place(program)
        self._watched = self._by_program[program]

    def compiled(self, program: Program) -> None:
        self._by_program[program] = self._place(program)

    def _place(self, program: Program) -> dict[Apply, list[tuple[ProbeRequest, dict[str, list[Var]]]]]:
        watched: dict[Apply, list[tuple[ProbeRequest, dict[str, list[Var]]]]] = {}
        ops = [stmt for stmt in statements(program) if isinstance(stmt, Apply)]
        files = {stmt.loc.file for stmt in ops}
        for probe in self.probes:
            probe.files_seen |= files
            own = set(filter(probe.is_in, files))
            targets = _by_name(ops, own) if isinstance(probe.target, str) else _by_line(ops, own)
            probe.offered |= targets.keys()
            chosen = targets.get(probe.target, [])
            probe.matched |= bool(chosen)
            for stmt, scope in _scopes(program, chosen).items() if chosen else ():
                known = [*scope, *_ALWAYS]
                for name in sorted(probe.names - {*known, *vars(builtins)}):
                    hint = did_you_mean(name, known) or f". It has {', '.join(known)}"
                    probe.error = f"uses {name!r}, which is no variable at that line{hint}"
                watched.setdefault(stmt, []).append((probe, {name: scope[name] for name in probe.names & scope.keys()}))
        return watched

    def accessed(self, access: Access) -> None:
        if access.kind != "read":
            self._written.append(access.view)

    def applied(self, stmt: Apply, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        written, self._written = self._written, []
        for probe, scope in self._watched.get(stmt, ()):
            named = [
                (var.name or stmt.op.name, var.type, value) for var, value in zip(stmt.results, results, strict=True)
            ]
            for name, type, value in named or [
                (display.window(view), stmt.effects.writes[0].type, view) for view in written
            ]:
                is_another = len(named) > 1 and isinstance(probe.target, str) and name != probe.target
                if probe.error or is_another or not has_elements(value):
                    continue
                is_wanted = self._limit is None or self.counts[probe] < self._limit
                probed = self._probed(stmt, name, str(type.dtype), value) if is_wanted or probe.condition else None
                if probed is None or self._holds(probe, probed, scope):
                    self.counts[probe] += 1
                    probe.was_shown = True
                    if probed and is_wanted:
                        self._keep(probe, probed)

    def _probed(self, stmt: Apply, name: str, dtype: str, value: Any) -> Probed:
        moment: Moment = now(self._run, stmt.in_kernel)
        launch = moment.agent and moment.agent.task.launch
        task, block = launch.name if launch else None, moment.agent.block if moment.agent else 0
        return Probed(
            name, *snapshot(value), dtype, *stmt.loc, task, block, moment.loops, moment.rank or 0, str(moment)
        )

    def _holds(self, probe: ProbeRequest, probed: Probed, scope: dict[str, list[Var]]) -> bool:
        if not probe.condition:
            return True
        names = {name: getattr(probed, name) for name in ("task", "block", "rank", "value", "undefined")}
        held = values_of(var for variables in scope.values() for var in variables)
        own = {name: in_python(held[var]) for name, variables in scope.items() for var in variables if var in held}
        try:
            holds = eval(probe.code, {"torch": torch, "lane": self._run.lane, **names, **own, **probed.loops})
            return bool(holds.any() if isinstance(holds, torch.Tensor) else holds)
        except Exception as error:
            probe.error = f"has a condition that raised {type(error).__name__}: {error}"
            return False


@contextmanager
def probe(where: str, when: str | None = None, *, limit: int | None = 1000) -> Iterator[list[Probed]]:
    """Collects what `where`, such as "kernel.py:36" or "kernel.py:scores", gives in each run inside the block.

    `when` is a Python expression on the kernel's variables. Only the first `limit` values are kept; None keeps all.
    Raises ValueError if no kernel had an op on that line, or if the condition is wrong.
    """
    found: list[Probed] = []
    wanted = ProbeRequest.parse(f"{where} if {when}" if when else where)
    with listening(Prober([wanted], lambda _, probed: found.append(probed), limit)):
        yield found
    if fault := wanted.fault():
        raise ValueError(fault)


FILE_VERSION = 1
_EDGE = 4  # Rows and columns that are shown at each end.


def _ends(count: int) -> list[int | None]:
    """None stands for those that are left out."""
    return [*range(count)] if count <= 2 * _EDGE else [*range(_EDGE), None, *range(count - _EDGE, count)]


def _table(probed: Probed) -> Iterator[str]:
    width = probed.value.shape[-1]
    value, undefined = probed.value.reshape(-1, width), probed.undefined.reshape(-1, width)
    if width == 1:  # A column reads better lying down.
        value, undefined = value.T, undefined.T

    def cell(row: int | None, column: int | None) -> str:
        if row is None or column is None:
            return "..."
        number = value[row, column].item()
        return "?" if undefined[row, column] else f"{number:.5g}" if isinstance(number, float) else str(number)

    rows = [[cell(row, column) for column in _ends(value.shape[1])] for row in _ends(value.shape[0])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(text.rjust(size) for text, size in zip(row, widths, strict=True))


def _summary(probed: Probed) -> Iterator[str]:
    defined = probed.value[~probed.undefined]
    defined = defined.double() if defined.is_floating_point() else defined
    if len(finite := defined[defined.isfinite()]):
        yield f"from {display.number(finite.min().item())} to {display.number(finite.max().item())}"
    for what, found in (("NaN", defined.isnan()), ("infinite", defined.isinf())):
        if found.any():
            yield f"{int(found.sum())} {what}"
    if probed.undefined.any():
        yield f"{int(probed.undefined.sum())} undefined (?): {show_ranges(probed.undefined.numpy())}"


def show(probed: Probed) -> list[str]:
    head = f"{Path(probed.file).name}:{probed.line}, in {probed.where}"
    if not probed.shape:
        return [head, f"  {probed.name} = {'undefined' if probed.undefined else display.number(probed.value.item())}"]
    valid = f"valid {list(probed.value.shape)}" if probed.value.shape != probed.shape else ""
    facts = ", ".join(filter(None, [f"{probed.dtype} {list(probed.shape)}", valid, *_summary(probed)]))
    return [
        head,
        f"  {probed.name}: {facts}",
        *(f"    {row}" for row in (_table(probed) if probed.value.numel() else ())),
    ]


def save_probed(folder: Path, name: str, kept: list[Probed]) -> Path:
    from safetensors.torch import save_file

    tensors: dict[str, torch.Tensor] = {}
    metadata = {"version": str(FILE_VERSION)}
    for number, probed in enumerate(kept):
        key = f"{number}/{probed.name}"
        tensors[key] = probed.value.contiguous()
        if probed.undefined.any():
            tensors[f"{key}/undefined"] = probed.undefined.contiguous()
        facts = ("file", "line", "task", "block", "loops", "rank", "shape", "dtype")
        metadata[key] = json.dumps({fact: getattr(probed, fact) for fact in facts})
    path = folder / f"{stem_for(name)}.safetensors"
    with replacing(path) as partial:
        save_file(tensors, partial, metadata)
    return path
