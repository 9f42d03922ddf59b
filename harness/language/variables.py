"""Which assignments share a variable in the real compiler, and where a variable may be read.

A variable keeps the type of its first value. In a `@pl.function`, a name is one variable for as long as it is visible.
A jit function starts a new one when a name is assigned again at the depth of its first assignment, so only there can a
name take another type. A variable may be read only where every path has assigned it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from harness.core.finding import Finding
from harness.core.versions import Version
from harness.ir.enums import FunctionType, Level, ParamDirection
from harness.ir.nodes import Span
from harness.language.annotations import is_constant
from harness.language.parameters import declared_as
from harness.language.source import Source
from harness.language.syntax import called, is_shape, name_of, names_in, nodes_in, own_names, stores

_ONE_PASS = ("unroll", "spmd", "split_aiv")  # What follows these loops may use what their bodies assign.
_GIVE_WHAT_EXISTS = ("store", "write", "mscatter", "dim")  # These give their target, or a dynamic extent's symbol.

Key = tuple[str, int]  # A name, and how many times a jit function has renewed it.


@dataclass(eq=False)
class Variable:
    line: int
    kind: Literal["assigned", "parameter", "index", "carried"] = "assigned"
    confined_to: str = ""  # The block that it does not leave, once that has ended.


def _targets(stmt: ast.stmt) -> list[ast.expr]:
    return stmt.targets if isinstance(stmt, ast.Assign) else [stmt.target] if isinstance(stmt, ast.AnnAssign) else []


def _is_read_first(name: str, body: list[ast.stmt]) -> bool:
    mentions = [node for stmt in body for node in nodes_in(stmt) if isinstance(node, ast.Name) and node.id == name]
    simple = (
        node
        for stmt in body
        for node in nodes_in(stmt)
        if isinstance(node, ast.stmt) and name in map(name_of, _targets(node))
    )
    assigned_by = min((stmt.end_lineno or 0 for stmt in simple), default=0)
    return any(isinstance(node.ctx, ast.Load) and node.lineno <= assigned_by for node in mentions)


def chosen_arm(source: Source, stmt: ast.If, version: Version) -> list[ast.stmt] | None:
    """The only arm that the parser sees, where a jit function tests nothing but constants from outside it."""
    if not (source.jit and version.does("folded branches")):
        return None
    nodes, names, outer = nodes_in(stmt.test), names_in(stmt.test), source.outer_names()
    if names & own_names(source.node) - source.constants.keys() or any(isinstance(node, ast.Call) for node in nodes):
        return None
    try:
        test = eval(compile(ast.Expression(stmt.test), source.file, "eval"), {name: outer[name] for name in names})
    except Exception:  # The front end reports it, at its place.
        return None
    return (stmt.body if test else stmt.orelse) if is_constant(test) else None


class Variables:
    def __init__(self, source: Source, version: Version) -> None:
        self._version = version
        self.assigned_by: dict[ast.Name, Variable] = {}
        self.values: dict[ast.expr, ast.expr | None] = {}  # What each target is assigned.
        self.findings: list[Finding] = []
        self._source, self._outer = source, source.outer_names()
        self._locals = set() if source.jit else {name.id for name in stores(source.node)} - self._outer.keys()
        self._scopes: list[dict[Key, Variable]] = [{}]
        self._ended: dict[Key, Variable] = {}  # Variables of blocks with a pl.yield_, which hides their other names.
        self._defined: set[Variable] = set()  # The variables that every path to here has assigned.
        self._aliases: set[Variable] = set()  # Other names for values from before a loop. These may leave it.
        self._before_loop: set[Variable] = set()  # The variables defined when the innermost loop began.
        self._passed_out: dict[Variable, ast.Name] = {}  # Arguments of pl.Out and pl.InOut parameters.
        self._yielded: list[ast.Name] = []
        self._depth = 0
        self._first_depth: dict[str, int] = {}
        self._renewed: dict[str, int] = {}
        for name in source.signature.parameters:
            self._first_depth[name] = 0
            self._define(name, Variable(source.node.lineno, "parameter"))
        self._block(source.node.body)

    def _report(self, node: ast.expr | ast.stmt, code: str, problem: str, cure: str = "") -> None:
        self.findings.append(Span.of(self._source.file, node).finding(code, problem, cure=cure))

    def _key(self, name: str) -> Key:
        return name, self._renewed.get(name, 0)

    def _visible(self, name: str) -> Variable | None:
        key = self._key(name)
        return next((scope[key] for scope in reversed(self._scopes) if key in scope), None)

    def _define(self, name: str, variable: Variable) -> None:
        self._scopes[-1][self._key(name)] = variable
        self._defined.add(variable)
        self._passed_out.pop(variable, None)

    def _assign(self, target: ast.Name) -> Variable:
        if self._source.options.get("strict_ssa") and self._key(target.id) in self._scopes[-1]:
            self._report(
                target,
                "syntax.strict-ssa",
                f"{target.id!r} is assigned twice, which `strict_ssa=True` forbids; use a new name",
            )
        variable = self._visible(target.id)
        if variable is None or variable.kind == "carried" or self._source.options.get("strict_ssa"):
            variable = Variable(target.lineno)
        self.assigned_by[target] = variable
        self._define(target.id, variable)
        return variable

    def _renew(self, target: ast.expr) -> None:
        """A jit function starts a new variable when a name is assigned again at the depth of its first assignment."""
        if not (self._source.jit and isinstance(target, ast.Name)):
            return
        if self._first_depth.get(target.id) == self._depth:
            self._renewed[target.id] = target.lineno * 1000 + target.col_offset
        self._first_depth.setdefault(target.id, self._depth)

    def _forget(self, name: str) -> None:
        del self._first_depth[name]
        self._renewed.pop(name, None)

    def _read(self, node: ast.AST | None) -> None:
        if node is None:
            return
        nodes = nodes_in(node)
        own = {name.id for each in nodes if isinstance(each, ast.comprehension) for name in stores(each.target)}
        for name in nodes:
            if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load) and name.id not in own:
                self._read_name(name)
        for call in nodes:
            for argument in self._outputs_of(call) if isinstance(call, ast.Call) else ():
                if isinstance(argument, ast.Name) and (variable := self._visible(argument.id)):
                    self._passed_out[variable] = argument

    def _read_name(self, name: ast.Name) -> None:
        visible = self._visible(name.id)
        variable = visible or (None if name.id in self._outer else self._ended.get(self._key(name.id)))
        if variable is None:
            if name.id in self._locals:
                self._report(
                    name,
                    "syntax.unassigned",
                    f"{name.id!r} is read before it is assigned",
                    cure="Give it a value first",
                )
            return  # Otherwise it is an outer name, or the front end says that it is not defined.
        if variable not in self._defined or not visible:
            if variable.kind == "assigned":
                cure = "Give it a value before that block, or use it inside"
                self._report(
                    name,
                    "syntax.out-of-scope",
                    f"{name.id!r} is assigned only inside {variable.confined_to}",
                    cure=cure,
                )
            else:
                cure = "; read the name that its pl.yield_ assigns" * (variable.kind == "carried")
                self._report(
                    name, "syntax.out-of-scope", f"{name.id!r} belongs to {variable.confined_to}, which has ended{cure}"
                )
        elif variable in self._passed_out:
            self._report_stale(name, self._passed_out.pop(variable))

    def _report_stale(self, name: ast.Name, passed: ast.Name) -> None:
        what = f"{name.id!r} is read after the call on line {passed.lineno} wrote it"
        self._report(
            name,
            "syntax.stale-argument",
            what,
            cure=f"Have that function return it, and assign the result: `{name.id} = ...`",
        )

    def _outputs_of(self, call: ast.Call) -> Iterator[ast.expr]:
        """The arguments that the called function declares as pl.Out or pl.InOut."""
        callee = self._source.function_named(call.func)
        if not callee or (callee.kind is FunctionType.Inline and not callee.program):
            return
        if self._source.kind in (FunctionType.Group, FunctionType.Spmd):  # Their kernels share their outputs.
            return
        if callee.jit and callee.options.get("level") is Level.CORE_GROUP:  # A Group function of the jit form.
            return
        for parameter, argument in callee.arguments_in(call).items():
            if (declared := declared_as(callee, parameter)) and declared.direction is not ParamDirection.In:
                yield argument.args[0] if called(argument) == "no_dep" and argument.args else argument  # type: ignore[attr-defined]

    def _block(self, body: list[ast.stmt]) -> None:
        for stmt in body:
            match stmt:
                case ast.Assign() | ast.AnnAssign():
                    self._assignment(stmt)
                case ast.If() if (arm := chosen_arm(self._source, stmt, self._version)) is not None:
                    self._block(arm)
                case ast.If():
                    self._branch(stmt)
                case ast.For() | ast.While():
                    self._loop(stmt)
                case ast.With():
                    self._read(stmt.items[0].context_expr)
                    for name in stores(stmt.items[0].optional_vars or ast.Pass()):
                        self._define(name.id, Variable(name.lineno))
                    self._nested(stmt.body)
                case _:
                    self._read(stmt)

    def _nested(self, body: list[ast.stmt]) -> None:
        self._depth += 1
        self._block(body)
        self._depth -= 1

    def _assignment(self, stmt: ast.Assign | ast.AnnAssign) -> None:
        self._read(stmt.value)
        for target in _targets(stmt):
            self._read(target)
            self._renew(target)
            if called(stmt.value) == "yield_":
                self._yielded += stores(target)
                if len(self._scopes) == 1:
                    self._report(stmt, "syntax.yield", "pl.yield_ belongs at the end of a loop or of an arm of an `if`")
                continue
            if isinstance(target, ast.Subscript) and (variable := self._visible(name_of(target.value))):
                self._passed_out.pop(variable, None)
            for name in stores(target):
                variable, self.values[name] = self._assign(name), stmt.value
                existed = self._visible(name_of(stmt.value)) if stmt.value else None
                is_alias = existed in self._before_loop or existed in self._aliases
                is_extent = self._source.jit and is_shape(stmt.value)
                if is_alias or is_extent or called(stmt.value) in _GIVE_WHAT_EXISTS:
                    self._aliases.add(variable)

    def _close(self, block: str, *, has_results: bool) -> None:
        scope = self._scopes.pop()
        for variable in scope.values():
            variable.confined_to = block
        (self._ended if has_results else self._scopes[-1]).update(scope)

    def _bind_results(self, outer_yields: list[ast.Name]) -> None:
        for name in self._yielded:
            self._define(name.id, Variable(name.lineno))
        self._yielded = outer_yields

    def _branch(self, stmt: ast.If) -> None:
        self._read(stmt.test)
        defined, passed_out, known = self._defined, self._passed_out, set(self._first_depth)
        outer_yields, self._yielded = self._yielded, []
        ends: list[set[Variable]] = []
        passed_in_either: dict[Variable, ast.Name] = {}
        for body in (stmt.body, stmt.orelse):
            self._defined, self._passed_out = set(defined), dict(passed_out)
            self._scopes.append({})
            self._nested(body)
            ends.append(self._defined)  # Even an arm that leaves counts.
            self._close(f"one arm of the `if` on line {stmt.lineno}", has_results=bool(self._yielded))
            passed_in_either |= self._passed_out
            for name in self._first_depth.keys() - known if body is stmt.body and stmt.orelse else ():
                self._forget(name)
        self._defined, self._passed_out = set.intersection(*ends), passed_in_either
        self._bind_results(outer_yields)

    def _loop(self, stmt: ast.For | ast.While) -> None:
        head = stmt.iter if isinstance(stmt, ast.For) else stmt.test
        self._read(head)
        if isinstance(stmt, ast.For):
            self._start_again(stmt.body)
        defined, passed_out = set(self._defined), set(self._passed_out)
        outer_yields, self._yielded = self._yielded, []
        self._scopes.append({})
        names = stores(stmt.target) if isinstance(stmt, ast.For) else []
        for position, name in enumerate(names):
            is_index = position == 0 and called(head) != "while_"
            self._define(name.id, Variable(name.lineno, "index" if is_index else "carried"))
        outer_loop, self._before_loop = self._before_loop, defined
        assignments = len(self.assigned_by)
        self._nested(stmt.body) if isinstance(stmt, ast.For) else self._block(stmt.body)
        renames = isinstance(stmt, ast.While) and self._source.jit
        why = ", as a jit function makes a new variable of what a `while` assigns, unless it is nested" * renames
        self._close(f"the loop on line {stmt.lineno}{why}", has_results=len(names) > 1 or bool(self._yielded))
        self._before_loop = outer_loop
        if called(head) == "unroll":
            self._defined -= {each for name in names if (each := self._visible(name.id))}
        if called(head) not in _ONE_PASS:
            self._defined = defined | (self._defined & self._aliases)
        if called(head) != "spmd":
            assigned = list(self.assigned_by.values())[assignments:]
            for variable, argument in list(self._passed_out.items()):
                if variable in defined and variable not in passed_out and variable not in assigned:
                    self._report_stale(argument, self._passed_out.pop(variable))  # The next round reads it.
        self._bind_results(outer_yields)

    def _start_again(self, body: list[ast.stmt]) -> None:
        """A jit function forgets the names of an earlier block that a loop assigns anew, and carries those it reads."""
        for name in {name.id for stmt in body for target in _targets(stmt) for name in stores(target)}:
            if self._first_depth.get(name) != self._depth + 1:
                continue
            if _is_read_first(name, body):
                self._first_depth[name] = self._depth
            else:
                self._forget(name)
