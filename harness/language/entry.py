"""From a decorated program, and the arguments that it will be given, to its IR."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from harness import passes
from harness.core.finding import CaseError, Fault, Finding
from harness.core.versions import VERSIONS, Version, version_of
from harness.ir.enums import FunctionType, Level
from harness.ir.nodes import Expr, Function, Param, Point, Program, Return
from harness.ir.walk import launched_parts
from harness.language import calls, february, graphs, parameters, refusals, statements
from harness.language.frame import Abandoned, CompileUnit, Frame
from harness.language.hosts import Host, is_host, is_sub_worker
from harness.language.source import ProgramSource, Source
from harness.language.syntax import nodes_in
from harness.ops import dialect
from harness.ops.builder import Builder
from harness.ops.deadline import NEVER, Deadline


def uncalled(program: ProgramSource) -> list[Source]:
    """The functions that no other one calls."""
    functions = list(program.functions.values())
    called = {
        node.attr
        for source in functions
        for node in nodes_in(source.node)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self" and node.attr != source.name
    }
    return [source for name, source in program.functions.items() if name not in called]


def find_entry(program: ProgramSource | Source) -> Source:
    """The function that no other one calls: an orchestrator if there is one."""
    if isinstance(program, Source):
        return program
    free = [source for source in uncalled(program) if not is_sub_worker(source)]
    if hosts := [source for source in free if is_host(source)]:
        return hosts[0]
    for kind in (FunctionType.Orchestration, FunctionType.Opaque):
        if found := [source for source in free if source.kind is kind]:
            return found[0]
    if len(free) != 1:
        message = f"{program.name} has no entry: give it a function with `type=pl.FunctionType.Orchestration`"
        raise CaseError([program.loc.finding("syntax.no-entry", message)])
    return free[0]


class Front:
    """`entry` is the function to call, in today's dialect; `build` reads it for one architecture."""

    def __init__(self, program: ProgramSource | Source) -> None:
        self.name = program.name
        self._translated = february.translate(find_entry(program))
        self.entry = self._translated.entry
        self.returns_outputs = self._translated.is_february  # Specs beyond the parameters take what the entry returns.

    def build(
        self,
        arch: str,
        given: Mapping[str, Expr[Any]],
        negated: Point | None = None,
        version: str | None = None,
        runtime: str | None = None,
        deadline: Deadline = NEVER,
    ) -> tuple[Program, list[Finding]]:
        """`given` has the type, or for a scalar the value, of each argument. `negated` is for mutants.

        If a finding is an error, the program has only what could be read, and is fit only to be checked.
        """
        chosen = version_of(version)
        program, unit = self._read(Builder(arch, dialect(chosen.name), deadline=deadline), given, negated)
        findings = unit.builder.findings
        if any(map(_may_depend_on_version, findings)):
            for other in (name for name in VERSIONS if name != chosen.name):
                with suppress(CaseError):
                    _, there = self._read(Builder(arch, dialect(other), deadline=deadline), given, negated, quiet=True)
                    findings = [_with_note(each, there, chosen) for each in findings]
        if runtime not in (None, graphs.RUNTIME):
            findings += [graphs.wrong_runtime(loc, runtime) for loc in dict.fromkeys(unit.graphs)]
        return program, findings

    def _read(
        self, builder: Builder, given: Mapping[str, Expr[Any]], negated: Point | None, *, quiet: bool = False
    ) -> tuple[Program, CompileUnit]:
        source = self.entry

        def on_return(frame: Frame, node: ast.stmt, value: Any) -> None:
            values = value if isinstance(value, tuple | list) else [value]
            frame.emit(Return(frame.loc(node), tuple(each for each in values if isinstance(each, Expr))))

        frame = Frame(CompileUnit(builder, not self._translated.is_february, negated, quiet=quiet), source, on_return)
        host = frame.unit.host = Host(frame.unit) if is_host(source) else None
        params: list[Param] = []
        try:
            with suppress(Abandoned):
                _check_level(source)
                params = parameters.declare(frame, dict(given))
                _read_body(frame)
        except Fault as fault:
            frame.report(source.node, fault)
        members = filterfalse(is_sub_worker, source.program.functions.values() if source.program else ())
        builder.findings += refusals.of_text(
            frame.unit, dict.fromkeys([*frame.unit.read, *members]), self._translated.findings
        )
        entry = Function(source.name, source.loc, FunctionType.Orchestration, tuple(params), tuple(builder.body))
        program = Program(
            self.name,
            builder.arch,
            entry,
            points=frozenset(frame.unit.points),
            on_host=bool(host),
            version=builder.dialect.version.name,
        )
        if not builder.faults:
            program = passes.finish(program, builder, source.options.get("auto_scope", True))
        return program, frame.unit


def _may_depend_on_version(finding: Finding) -> bool:
    """Whether it is an error that does not name the version already."""
    return finding.severity == "error" and "pypto_version" not in finding.values


def _with_note(finding: Finding, there: CompileUnit, chosen: Version) -> Finding:
    """If the line has no error in the version that `there` was read for, say so."""
    refused = {(each.file, each.line) for each in there.builder.findings if each.severity == "error"}
    stopped = any(each.stops for each in there.builder.findings)  # Then that line may not have been read.
    if stopped or (finding.file, finding.line) in refused or not _may_depend_on_version(finding):
        return finding
    functions = (source for source in there.read if source.jit)
    declared = (parameters.declared_as(source, name) for source in functions for name in source.signature.parameters)
    if any(each and each.kind == "Scalar" for each in declared) and chosen.does("run-time scalars"):
        note = chosen.note("run-time scalars")
    else:
        note = f"PyPTO {there.version.name} takes this. {chosen.setting(there.version.name)}"
    cure = ". ".join(filter(None, [finding.cure, note]))
    return replace(finding, cure=cure, values={**finding.values, "pypto_version": chosen.name})


def _check_level(source: Source) -> None:
    if source.options.get("level") not in (None, Level.HOST, Level.CHIP, Level.CORE_GROUP, Level.AIC, Level.AIV):
        raise Fault("unsupported.level", f"{source.name!r} runs above one host, which is all that is simulated")


def _read_body(frame: Frame) -> None:
    source = frame.source
    if source.kind in calls.KERNELS:  # A lone kernel is launched once.
        node: Any = source.node
        result, task = calls.launch(
            frame, node, source, {name: frame.names[name] for name in source.signature.parameters}
        )
        frame.emit(task)
        frame.on_return(frame, node, result)  # type: ignore[misc]
    else:
        frame.unit.calling.append(source)
        statements.block(frame, source.node.body)
        _check_opaque(frame)


def _check_opaque(frame: Frame) -> None:
    """PyPTO makes an orchestrator of an opaque function only if it makes a kernel of a block in it."""
    source, parts = frame.source, launched_parts(frame.builder.body)
    has_block = any(part.is_outlined for part in parts)
    if source.kind is FunctionType.Opaque and parts and not (has_block or frame.unit.host):
        problem = f"{source.name!r} only calls kernels, so PyPTO generates no orchestrator, and cannot launch it"
        cure = "Give it `type=pl.FunctionType.Orchestration`"
        frame.refuse(source.node, "syntax.opaque-entry", problem, cure=cure, recoverable=True)
