"""From a decorated program, and the arguments that it will be given, to its IR."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from harness.core.finding import CaseError
from harness.ir.enums import FunctionType, Level
from harness.ir.nodes import Expr, Function, Program, Return
from harness.language import calls, february, lanes, orchestration, parameters, statements, tasks  # noqa: F401
from harness.language.frame import Abandoned, Frame, Unit
from harness.language.source import ProgramSource, Source
from harness.ops.builder import Builder
from harness.ops.values import Fault


def find_entry(program: ProgramSource | Source) -> Source:
    """The function that no other one calls: an orchestrator if there is one."""
    if isinstance(program, Source):
        return program
    functions = list(program.functions.values())
    called = {
        node.attr
        for source in functions
        for node in ast.walk(source.node)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self" and node.attr != source.name
    }
    free = [source for name, source in program.functions.items() if name not in called]
    for kind in (FunctionType.Orchestration, FunctionType.Opaque):
        if found := [source for source in free if source.kind is kind]:
            return found[0]
    if len(free) != 1:
        message = f"{program.name} has no entry: give it a function with `type=pl.FunctionType.Orchestration`"
        raise CaseError([program.loc.finding("syntax", message)])
    return free[0]


class Front:
    """`entry` is the function to call, in today's dialect; `build` reads it for one architecture."""

    def __init__(self, program: ProgramSource | Source) -> None:
        self.name = program.name
        entry = find_entry(program)
        self._rewritten = february.rewrite(entry)
        self.entry = self._rewritten.get(entry, entry)

    def build(self, arch: str, given: Mapping[str, Expr[Any]]) -> tuple[Program, Builder]:
        """`given` has the type, or for a scalar the value, of each argument. Faults are left in the builder."""
        source, builder = self.entry, Builder(arch)
        entry = Function(source.name, source.loc, FunctionType.Orchestration, [], builder.body)
        program = Program(self.name, arch, entry, builder.origins)

        def on_return(frame: Frame, node: ast.stmt, value: Any) -> None:
            values = value if isinstance(value, tuple | list) else [value]
            frame.emit(Return(frame.loc(node), [each for each in values if isinstance(each, Expr)]))

        frame = Frame(Unit(builder, self._rewritten), source, on_return)
        for name in source.signature.parameters:  # The first origins are the parameters, in order.
            builder.origin(source.loc, f"{name!r} is a pl.Out tensor, whose contents are not copied to the card")
        try:
            with suppress(Abandoned):
                self._read(frame, entry, dict(given))
        except Fault as fault:
            frame.report(source.node, fault)
        for index, param in enumerate(entry.params):
            builder.origins[index] = builder.origins[index]._replace(loc=param.loc)
        if not builder.faults:
            lanes.finish(builder, program)
            orchestration.fuse_assembles(builder, entry)
            builder.findings += orchestration.derive_directions(program)
            orchestration.derive_tags(program)
            if source.options.get("auto_scope", True):
                entry.body = orchestration.scoped(entry.body)
        return program, builder

    def _read(self, frame: Frame, entry: Function, given: dict[str, Any]) -> None:
        source = self.entry
        if source.options.get("level") not in (None, Level.CHIP, Level.CORE_GROUP, Level.AIC, Level.AIV):
            raise Fault("unsupported", f"{source.name!r} runs above one card, which is all that is simulated")
        entry.params = parameters.declare(frame, given)
        if source.kind in calls.KERNELS:  # A lone kernel is launched once.
            arguments = {name: frame.names[name] for name in source.signature.parameters}
            node: Any = source.node
            frame.on_return(frame, node, calls.launch(frame, node, source, arguments)[0])  # type: ignore[misc]
        else:
            frame.unit.calling.append(source)
            statements.block(frame, source.node.body)
