"""What the decorators keep: a function's syntax tree, and the outer names as they stood. They never raise."""

from __future__ import annotations

import ast
import builtins
import hashlib
import inspect
import linecache
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from harness.core.finding import CaseError
from harness.ir.enums import FunctionType
from harness.ir.nodes import Loc
from harness.language.missing import Missing


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """The functions of a file, by name and first line."""
    return {
        (node.name, (node.decorator_list[0] if node.decorator_list else node).lineno): node
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef)
    }


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    return values


def _defining_locals(function: Any) -> dict[str, Any]:
    """The local names of the function that is defining this one. Annotations may use them without a closure."""
    frame: Any = sys._getframe(1)
    while frame and not (frame.f_globals is function.__globals__ and frame.f_code.co_flags & inspect.CO_OPTIMIZED):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


class _Printable:
    def as_python(self: Any, prefix: str = "pl", concise: bool = False, format: bool = True) -> str:
        from harness.language.text import as_python

        return as_python(self, prefix)


class Source(_Printable):
    """One decorated function. A jit function sees outer names as they are when it is compiled."""

    jit = False

    def __init__(self, function: Any, kind: FunctionType, **options: Any) -> None:
        self.function, self.kind, self.options = function, kind, options
        self.name = self.__name__ = function.__name__
        self.__doc__ = function.__doc__
        self.program: ProgramSource | None = None
        self.file: str = function.__code__.co_filename
        self._locals = _defining_locals(function)
        self._then = {} if self.jit else {**function.__globals__, **_closure(function)}

    def __repr__(self) -> str:
        return f"<PyPTO function {self.name}>"

    @property
    def loc(self) -> Loc:
        return Loc(self.file, self.node.lineno)

    @cached_property
    def node(self) -> ast.FunctionDef:
        first = self.function.__code__.co_firstlineno
        linecache.checkcache(self.file)
        text = "".join(linecache.getlines(self.file, self.function.__globals__))
        node = _definitions(text).get((self.function.__code__.co_name, first))
        if node is None:
            message = f"the source of {self.name!r} cannot be read: define it with `def` in a file, or use pl.parse"
            raise CaseError([Loc(self.file, first).finding("unsupported", message)])
        return node

    def outer_names(self) -> Mapping[str, Any]:
        return ChainMap(self._then, _closure(self.function), self.function.__globals__, self._locals, vars(builtins))

    @cached_property
    def signature(self) -> inspect.Signature:
        """Without `self`. An annotation that is a string is left for the front end to evaluate."""
        parameters = list(inspect.signature(self.function).parameters.values())
        return inspect.Signature(parameters[1:] if parameters and parameters[0].name == "self" else parameters)


@dataclass(eq=False, repr=False)
class ProgramSource(_Printable):
    name: str
    loc: Loc
    functions: dict[str, Source] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.__name__ = self.name

    def __repr__(self) -> str:
        return f"<PyPTO program {self.name}>"

    def get_function(self, name: str) -> Source | None:
        return self.functions.get(name)


def function(func: Callable[..., Any] | None = None, *, type: Any = FunctionType.Opaque, **options: Any) -> Any:
    return partial(function, type=type, **options) if func is None else Source(func, type, **options)


def inline(func: Callable[..., Any]) -> Source:
    return Source(func, FunctionType.Inline)


def program(cls: type | None = None, *, strict_ssa: bool = False) -> Any:
    if cls is None:
        return program
    caller = sys._getframe(1)
    made = ProgramSource(cls.__name__, Loc(caller.f_code.co_filename, caller.f_lineno))
    for name, member in vars(cls).items():
        if isinstance(member, Source):
            made.functions[name], member.program = member, made
    return made


def is_kernel_program(program: object) -> bool:
    return isinstance(program, Source | ProgramSource | Missing)


def parse(code: str, filename: str = "<string>", source_map: object = None) -> Source | ProgramSource:
    """Run `code` with `pl` defined, and return the one program, or else the one function, that it makes."""
    if not Path(filename).is_file():
        filename = f"{filename.rstrip('>')} {hashlib.sha256(code.encode()).hexdigest()[:8]}>"
        linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    names = {"pl": import_module("pypto.language"), "__name__": "<pl.parse>"}
    exec(compile(code, filename, "exec", dont_inherit=True), names)
    made: list[Any] = [each for each in names.values() if isinstance(each, ProgramSource)]
    made = list(dict.fromkeys(made or [each for each in names.values() if isinstance(each, Source)]))
    if len(made) != 1:
        raise ValueError(f"{filename} must define one @pl.program or one @pl.function, not {len(made)}")
    return made[0]  # type: ignore[no-any-return]


def loads(filepath: str | Path) -> Source | ProgramSource:
    return parse(Path(filepath).read_text(encoding="utf-8-sig"), str(filepath))
