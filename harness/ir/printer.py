"""A program as text, for people and for snapshots. Equal programs print alike, wherever their files lie."""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

from harness.ir import nodes
from harness.ir.enums import MemorySpace
from harness.ir.nodes import Body, Const, Function, Program, Stmt, Var
from harness.ir.types import TileType
from harness.ir.walk import functions


def show(program: Program) -> str:
    counts, names = Counter[str](), {}
    for function in functions(program.entry):
        name = function.name
        counts[name] += 1
        names[function] = name if counts[name] == 1 else f"{name}.{counts[name]}"
    texts = ["\n".join(_Printer(names).function(function)) for function in names]
    return "\n\n".join([f"program {program.name} for {program.arch}", *texts]) + "\n"


class _Printer:
    """Prints one function."""

    def __init__(self, functions: dict[Function, str]) -> None:
        self._functions = functions
        self._names: dict[Var, str] = {}
        self._counts = Counter[str]()

    def function(self, function: Function) -> Iterator[str]:
        attrs = "".join(f" {name}={self._value(value)}" for name, value in function.attrs)
        yield f"{function.kind.name} @{self._functions[function]}{attrs}:"
        for param in function.params:
            yield f"  {param.direction.name} {self._declared([param.var])}"
        yield from self._block(function.body, "  ")

    def _value(self, value: Any) -> str:
        if isinstance(value, Var):
            if value not in self._names:
                self._counts[value.name] += 1
                count = self._counts[value.name]
                self._names[value] = f"%{value.name}" + (f"{count}" if not value.name else f".{count}" * (count > 1))
            return self._names[value]
        if isinstance(value, Const):
            return str(value.value)
        if isinstance(value, tuple):
            return f"[{self._values(value)}]"
        return value.name if isinstance(value, Enum) else repr(value)

    def _values(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self._value, values))

    def _declared(self, variables: Iterable[Var]) -> str:
        def space(type: object) -> str:
            return f" in {type.space.name}" if isinstance(type, TileType) and type.space is not MemorySpace.Vec else ""

        return ", ".join(f"{self._value(var)}: {var.type}{space(var.type)}" for var in variables)

    def _assigned(self, results: tuple[Var, ...], text: str) -> str:
        return f"{self._declared(results)} = {text}" if results else text

    def _options(self, /, **options: Any) -> str:
        return "".join(f" {name}={self._value(value)}" for name, value in options.items() if value not in (None, ()))

    def _block(self, body: Body, indent: str) -> Iterator[str]:
        for stmt in body:
            if isinstance(stmt, nodes.Mark | nodes.Naming):
                continue
            if isinstance(stmt, nodes.Launch):
                yield from self._block((*stmt.outputs, *stmt.guard), indent)
            yield f"{indent}{self._head(stmt)}  # line {stmt.loc.line}"
            if isinstance(stmt, nodes.If):
                yield from self._block(stmt.then, indent + "  ")
                yield f"{indent}else:"
                yield from self._block(stmt.otherwise, indent + "  ")
            else:
                yield from self._block(getattr(stmt, "body", ()), indent + "  ")

    def _head(self, stmt: Stmt) -> str:
        match stmt:
            case nodes.Apply():
                given = (f"{name}={self._value(value)}" for name, value in stmt.args.items() if value is not None)
                return self._assigned(stmt.results, f"{stmt.op.name}({', '.join(given)})")
            case nodes.Call():
                return self._assigned(stmt.results, f"@{self._functions[stmt.function]}({self._values(stmt.args)})")
            case nodes.Copy():
                return f"{self._values(stmt.targets)} <- {self._values(stmt.values)}"
            case nodes.If():
                return f"if {self._value(stmt.condition)}:"
            case nodes.For():
                stages = self._options(stages=stmt.stages if stmt.stages > 1 else None)
                return f"for {self._value(stmt.index)} in {stmt.kind.name}({self._values(stmt.bounds)}){stages}:"
            case nodes.While():
                return "loop:"
            case nodes.Lanes():
                return f"for {self._value(stmt.index)} in lanes({stmt.mode.name}){' halved' * stmt.halved}:"
            case nodes.RuntimeScope():
                return "manual scope:" if stmt.manual else "scope:"
            case nodes.Allocate():
                options = self._options(fill=stmt.fill, manual_dep=stmt.manual_dep or None)
                return self._assigned((stmt.result,), f"allocate({self._values(stmt.shape)}){options}")
            case nodes.Launch():
                parts = (f"@{self._functions[part.kernel]}({self._values(part.args)})" for part in stmt.parts)
                options = self._options(
                    blocks=stmt.blocks,
                    sync_start=stmt.sync_start or None,
                    submitted=stmt.submitted or None,
                    predicate=stmt.predicate,
                    deps=stmt.deps,
                    holds=stmt.tags,
                )
                return f"{self._value(stmt.task_id)} = launch {' + '.join(parts)}{options}"
            case nodes.Dispatch():
                options = self._options(device=stmt.device, group=stmt.group)
                return f"dispatch @{self._functions[stmt.program.entry]}({self._values(stmt.args)}){options}"
            case nodes.PythonStatement():
                return f"python {stmt.code!r}{self._options(**dict(stmt.variables))}"
            case nodes.Rebinding():
                return f"rebind {stmt.name}, which was {self._value(stmt.tensor)}"
            case nodes.Return():
                return f"return {self._values(stmt.values)}".rstrip()
        return type(stmt).__name__.lower()
