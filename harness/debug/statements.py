"""Runs the `print`, `assert` and `breakpoint()` statements of a kernel, as Python, on copies of its values."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from harness.core.finding import Fault
from harness.debug import display
from harness.debug.display import in_python
from harness.debug.postmortem import quits_debugger
from harness.ir.nodes import Const, Program, PythonStatement, Var
from harness.ir.walk import statements
from harness.sim.listeners import Listener, RunView
from harness.sim.lower import values_of

_HAS_PYTHON: WeakKeyDictionary[Program, bool] = WeakKeyDictionary()


def python_runners(program: Program) -> list[Listener]:
    """A listener for the program's Python statements, if it has any. Reruns get none, and so stay silent."""
    if program not in _HAS_PYTHON:
        _HAS_PYTHON[program] = any(isinstance(stmt, PythonStatement) for stmt in statements(program))
    return [_Interpreter()] if _HAS_PYTHON[program] else []


def _variables(value: Any) -> Iterator[Var]:
    if isinstance(value, Var):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from _variables(each)


def _filled(value: Any, held: dict[Var, Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_filled(each, held) for each in value)
    return in_python(held[value]) if isinstance(value, Var) else value.value if isinstance(value, Const) else value


def _evaluate(node: ast.expr, stmt: PythonStatement, names: dict[str, Any]) -> Any:
    return eval(compile(ast.Expression(node), stmt.loc.file, "eval"), names)


class _Interpreter(Listener):
    def __init__(self) -> None:
        self._parsed, self._compiled = cache(_parsed), cache(_compiled)

    def started(self, run: RunView, program: Program) -> None:
        self._run = run

    def python(self, stmt: PythonStatement) -> None:
        held = values_of(_variables(stmt.variables))
        own = {name: _filled(value, held) for name, value in stmt.variables if held.keys() >= set(_variables(value))}
        names = {"torch": torch, **stmt.outer.values, **own}
        try:
            if isinstance(node := self._parsed(stmt), ast.Assert):
                _check(node, stmt, names, own)
            else:
                with self._run.untimed() if stmt.word == "breakpoint" else nullcontext():
                    exec(self._compiled(stmt), names, own)  # A debugger lists the second as the local variables.
        except Exception as error:
            if isinstance(error, Fault) or quits_debugger(error):
                raise
            problem = f"this `{stmt.word}` raised {type(error).__name__}: {error}"
            raise Fault("crash.python-statement", problem) from None


def _parsed(stmt: PythonStatement) -> ast.stmt:
    return ast.increment_lineno(ast.parse(stmt.code), stmt.loc.line - 1).body[0]


def _compiled(stmt: PythonStatement) -> CodeType:
    """The code has the kernel's file, lines and name, so that a debugger shows the kernel."""
    following = ast.Pass(lineno=stmt.loc.line + 1, col_offset=0)  # Where the debugger stops.
    return compile(ast.Module([_parsed(stmt), following], []), stmt.loc.file, "exec").replace(co_name=stmt.function)


def _check(node: ast.Assert, stmt: PythonStatement, names: dict[str, Any], own: dict[str, Any]) -> None:
    """A tensor holds if all its elements do."""
    holds, where = _evaluate(node.test, stmt, names), ""
    if isinstance(holds, torch.Tensor) and holds.numel() != 1:
        false = (~holds.bool()).nonzero()
        where = f" for {len(false)} of {holds.numel()} elements, first at {false[0].tolist()}" if len(false) else ""
        holds = not len(false)
    if not holds:
        numbers = [f"{k}={display.number(v)}" for k, v in own.items() if isinstance(v, int | float) and k[0] != "_"]
        given = f", with {display.listed(numbers)}" if numbers else ""
        said = f": {_evaluate(node.msg, stmt, names)}" if node.msg else ""
        raise Fault("crash.assertion", f"the assertion failed{where}{given}{said}")
