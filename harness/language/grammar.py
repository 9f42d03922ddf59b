"""The Python that the real compiler's parser takes. It is less than our front end can read.

That parser evaluates Python only in a few places: annotations, arithmetic on outer constants, and keyword arguments of
ops. Everywhere else an expression becomes IR, and only some forms have any.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import pairwise
from keyword import iskeyword

from typing_extensions import Unpack

from harness.core.finding import Details, Finding
from harness.core.versions import Version
from harness.ir.enums import FunctionType
from harness.ir.nodes import Span
from harness.language.annotations import Symbol, is_constant
from harness.language.parameters import constexpr_names
from harness.language.parser_types import is_pasted
from harness.language.source import Source
from harness.language.syntax import called, is_shape, nodes_in, root_name, stores
from harness.language.variables import chosen_arm

_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.LShift, ast.RShift)
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_LOOPS = ("range", "parallel", "unroll", "pipeline")
_BLOCKS = ("at", "spmd", "split_aiv", "cluster", "graph", "scope", "split", "cross_core_slot")
_SUBMITS = ("submit", "spmd_submit")
_DIRECTIVES = (
    "static_assert",
    "static_print",
    "func_attr",
    "bind_dynamic",
    "dynamic",
)  # They read their own arguments.

# Keywords of the constructs in `_BLOCKS` and `_SUBMITS`, and how each must be written.
_WRITTEN_OUT: dict[str, tuple[tuple[type[ast.expr], ...], str]] = {
    **dict.fromkeys(("level", "role", "mode"), ((ast.Attribute,), "in full, as in `pl.Level.CORE_GROUP`")),
    **dict.fromkeys(("sync_start", "allow_early_resolve", "windowize"), ((ast.Constant,), "as True or False")),
    **dict.fromkeys(("no_dep_args", "dumps"), ((ast.List, ast.Tuple), "as a list of tensors' names")),
    "deps": ((ast.List, ast.Tuple, ast.ListComp), "as a list"),
    "optimizations": ((ast.List,), "as a list"),
    "timing_slot": ((ast.Constant,), "as a number"),
    "name_hint": ((ast.Constant,), "as a string"),
    "slot_num": ((ast.Constant,), "as a number"),
}

# Parameters that must reach their op as Python values, which only a keyword with a literal or an outer name does. Each
# has its position, if the op's signature gives it one.
_PIPES = "aic_initialize_pipe aiv_initialize_pipe " + " ".join(
    f"{verb}_{core}" for verb in ("tpush_to", "tpop_from", "tfree_to") for core in ("aic", "aiv")
)
_PLAIN_KEYWORDS: dict[str, dict[str, int | None]] = {
    **{name: {"dir_mask": None, "split": None, "id": None} for name in _PIPES.split()},
    "cmp": {"cmp_type": 2},
    "cmps": {"cmp_type": 2},
    "full": {"value": 2},
    "log": {"high_precision": 1},
    "recip": {"high_precision": 1},
    "div": {"high_precision": 2},
    "paged_gather": {"block_size": None},
    "reserve_buffer": {"base": None},
    "scatter": {"dim": 1},
    "sync_set": {"ffts_mode": None},
}


def _text(node: ast.AST) -> str:
    text = ast.unparse(node).partition("\n")[0]
    return f"`{text}`" if len(text) < 80 else f"`{text[:76]}...`"


def _is_a_name(hint: object) -> bool:
    return isinstance(hint, str) and (not hint or (hint.isidentifier() and not iskeyword(hint)))


class Grammar:
    def __init__(self, source: Source, version: Version) -> None:
        self.findings: list[Finding] = []
        self._source, self._outer, self._version = source, source.outer_names(), version
        nodes = [node for stmt in source.node.body for node in nodes_in(stmt)]
        self._constants = {node for call in nodes for node in self._constexpr_arguments(call)}  # Plain Python.
        nodes = [node for node in nodes if node not in self._constants]
        self._parameters = set(source.signature.parameters)
        stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        self._local = self._parameters | stored
        self._variables = set(self._local)  # The local names that the parser does not see as numbers.
        self.extents: set[ast.AST] = set()  # The targets of `rows, columns = x.shape`.
        if source.jit:  # The compiler writes in the values of extents, and August's those of scalar parameters.
            targets = (node.targets[0] for node in nodes if isinstance(node, ast.Assign) and is_shape(node.value))
            self.extents = {each for target in targets for each in nodes_in(target)}
            self._variables -= {getattr(each, "id", "") for each in self.extents}
            self._variables -= set() if version.does("run-time scalars") else self._parameters
            self._outer_names_of_jit(nodes, takes_constants=version.does("jit constants"))
        elif is_pasted(source):  # A parameter stands for its argument, which may be a number.
            self._variables = stored
        self._block(source.node.body)
        for node in nodes_in(source.node):
            if isinstance(node, ast.Call) and called(node) in ("TileView", "TensorView") and node.args:
                self._refuse(node, "pass its arguments by keyword")
        self._prologue(source.node.body, nodes)

    def _report(self, node: ast.expr | ast.stmt, code: str, problem: str, **details: Unpack[Details]) -> None:
        self.findings.append(Span.of(self._source.file, node).finding(code, problem, **details))

    def _refuse(self, node: ast.expr | ast.stmt, cure: str) -> None:
        self._report(node, "syntax.parser", f"PyPTO's parser does not take {_text(node)}; {cure}")

    def _constexpr_arguments(self, call: ast.AST) -> Iterator[ast.AST]:
        if isinstance(call, ast.Call) and isinstance(callee := self._outer.get(root_name(call.func)), Source):
            given = callee.arguments_in(call)
            yield from (node for name in constexpr_names(callee) if name in given for node in nodes_in(given[name]))

    def _outer_names_of_jit(self, nodes: list[ast.AST], *, takes_constants: bool) -> None:
        """A jit function gets only the outer values that the compiler can write into its text."""
        seen, constants = self._local | {"pl", "pld", *self._source.constants}, self._source.constants
        in_globals = self._source.function.__globals__
        functions = {node.func for node in nodes if isinstance(node, ast.Call)}
        gets = "only constants from outside it" if takes_constants else "only the numbers among its module's globals"
        for node in (each for each in nodes if isinstance(each, ast.Name)):
            if node.id in constants and isinstance(node.ctx, ast.Store):
                self._report(node, "syntax.constexpr", f"{node.id!r} is a pl.constexpr, so it cannot be assigned to")
            if node.id in seen or node.id not in self._outer:
                continue
            seen.add(node.id)
            value = self._outer[node.id]
            is_number = isinstance(value, int | float)
            is_written_in = is_constant(value) if takes_constants else is_number and node.id in in_globals
            if node in functions or isinstance(value, Symbol) or is_written_in:
                continue
            why = "belongs to an enclosing function" if is_number else f"is a {type(value).__name__}"
            problem = f"{node.id!r} {why}, and the real compiler gives a jit function {gets}"
            cure = "Write the value here, or give it a name of its own among the module's globals"
            self._report(node, "syntax.jit-outer-name", problem, cure=cure, recoverable=True)

    def _prologue(self, body: list[ast.stmt], nodes: list[ast.AST]) -> None:
        first = (getattr(stmt, "value", None) for stmt in body[bool(ast.get_docstring(self._source.node)) :])
        in_place = set()
        for value in first:
            if called(value) != "func_attr":
                break
            in_place.add(value)
        for node in nodes:
            if isinstance(node, ast.Call) and called(node) == "func_attr" and node not in in_place:
                self._report(
                    node, "syntax.func-attr", "pl.func_attr must come before every other statement of its function"
                )

    def is_constant(self, node: ast.expr) -> bool:
        """Whether the parser sees a number here: a literal, an outer name, or arithmetic on those."""
        match node:
            case ast.BinOp():
                return self.is_constant(node.left) and self.is_constant(node.right)
            case ast.UnaryOp():
                return self.is_constant(node.operand)
            case ast.Name():
                return node.id not in self._variables
        return isinstance(node, ast.Constant) or (self._source.jit and is_shape(node))

    def _block(self, body: list[ast.stmt]) -> None:
        for stmt, following in pairwise(body):
            if called(getattr(stmt, "value", None)) == "yield_":
                self._report(following, "syntax.yield", "nothing may follow pl.yield_ in its block")
        for stmt in body:
            self._statement(stmt)

    def _statement(self, stmt: ast.stmt) -> None:
        for node in nodes_in(stmt.annotation) if isinstance(stmt, ast.AnnAssign) else ():
            if isinstance(node, ast.Subscript) and called(node.value) == "MemRef":
                self._expression(node.slice)
        match stmt:
            case ast.AugAssign():
                self._refuse(
                    stmt,
                    f"write {_text(ast.Assign([stmt.target], ast.BinOp(stmt.target, stmt.op, stmt.value), lineno=0))}",
                )
            case ast.Assign(targets=[_, _, *_] | [ast.List()]):
                self._refuse(stmt, "assign to one name, or to one tuple of names")
            case ast.AnnAssign(value=None):
                self._refuse(stmt, "give the name a value")
            case ast.Assign(targets=[ast.Subscript() as target]):
                self._expression(target)
                self._expression(stmt.value)
            case ast.Assign(value=ast.Call() as call) | ast.AnnAssign(value=ast.Call() as call):
                self._call(call)
            case ast.Expr(value=ast.Constant(value=str()) | ast.Call(func=ast.Name(id="print" | "breakpoint"))):
                pass  # The front end says what it thinks of those two calls.
            case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.Expr(value=value) | ast.Return(value=value):
                self._expression(value)
            case ast.If() if (arm := chosen_arm(self._source, stmt, self._version)) is not None:
                has_string = any(isinstance(getattr(node, "value", None), str) for node in nodes_in(stmt.test))
                if has_string and (doubt := self._version.doubt("compared strings")):
                    self.findings.append(doubt.at(self._source.file, stmt.lineno, "warning"))
                self._block(arm)
            case ast.If() | ast.While():
                self._expression(stmt.test)
                self._branches(stmt)
            case ast.For():
                self._loop(stmt)
            case ast.With():
                head, name = stmt.items[0].context_expr, stmt.items[0].optional_vars
                if name and (called(head) not in ("at", "spmd") or not isinstance(name, ast.Name)):
                    self._report(
                        stmt, "syntax.as-name", "only pl.at and pl.spmd take `as`, with one name for the task's id"
                    )
                self._expression(head)
                self._block(stmt.body)
                if called(head) == "spmd":
                    self._spmd_block(stmt)

    def _spmd_block(self, stmt: ast.With) -> None:
        calls = [node for each in stmt.body for node in nodes_in(each) if isinstance(node, ast.Call)]
        only = (
            stmt.body[0].items[0].context_expr if len(stmt.body) == 1 and isinstance(stmt.body[0], ast.With) else None
        )
        if called(only) == "at" or any(called(each) == "get_block_idx" for each in calls):
            return
        if (count := sum(map(self._calls_a_function, calls))) != 1:
            what = f"`with pl.spmd(...)` must read pl.get_block_idx() or call one kernel, and this calls {count}"
            self._report(stmt, "syntax.spmd-body", what, cure="`for i in pl.spmd(...)` gives each block its index")

    def _calls_a_function(self, call: ast.Call) -> bool:
        root = root_name(call.func)
        return root == "self" or isinstance(self._outer.get(root), Source)

    def _branches(self, stmt: ast.If | ast.While) -> None:
        names = [[name.id for each in _yields(body) for name in stores(each)] for body in (stmt.body, stmt.orelse)]
        if isinstance(stmt, ast.If) and sorted(names[0]) != sorted(names[1]):
            self._report(
                stmt, "syntax.yield", "both arms of this `if` must end with a pl.yield_ to the same names, or neither"
            )
        self._block(stmt.body)
        self._block(stmt.orelse)

    def _loop(self, stmt: ast.For) -> None:
        self._block(stmt.body)
        if not isinstance(head := stmt.iter, ast.Call):
            return
        self._call(head)
        keywords = {each.arg: each.value for each in head.keywords}
        for bound in [*(head.args if called(head) in ("unroll", "split_aiv") else ()), keywords.get("stage")]:
            if bound and not self.is_constant(bound):
                what = f"pl.{called(head)} needs a constant, and {_text(bound)} is a variable to PyPTO's parser"
                self._report(
                    bound, "syntax.needs-constant", f"{what}; write the number, or a name from outside the function"
                )
        for name in keywords.keys() & {"start", "stop", "step"}:
            self._report(head, "syntax.by-position", f"pl.{called(head)} takes `{name}` by position only")
        if "init_values" not in keywords:
            return
        if not isinstance(keywords["init_values"], ast.Tuple | ast.List):
            self._refuse(keywords["init_values"], "write `init_values` out as a tuple")
        bare = [each for each in _yields(stmt.body) if isinstance(each, ast.Expr)]
        if bare or not any(_yields(stmt.body)):
            where = bare[0] if bare else stmt
            self._report(
                where,
                "syntax.yield",
                "a loop with `init_values` ends by naming its results: `total = pl.yield_(value)`",
            )

    def _expression(self, node: ast.expr | None) -> None:
        match node:
            case None:
                pass
            case ast.Name():
                value = 0 if node.id in self._local else self._outer.get(node.id, 0)
                if isinstance(value, str | dict | None) and not self._source.jit:
                    self._refuse(node, f"an outer {type(value).__name__} can only be a keyword argument of an op")
            case ast.Constant():
                if not isinstance(node.value, int | float | None):
                    self._refuse(node, "pass a string by keyword" if isinstance(node.value, str) else "write each axis")
            case ast.BinOp() | ast.UnaryOp() if self.is_constant(node):
                pass
            case ast.BinOp():
                if not isinstance(node.op, _OPERATORS):
                    self._refuse(node, "its operators are + - * / // % << and >>, except between outer constants")
                self._expressions([node.left, node.right])
            case ast.UnaryOp():
                if isinstance(node.op, ast.UAdd):
                    self._refuse(node, "drop the `+`")
                self._expression(node.operand)
            case ast.Compare():
                if len(node.ops) > 1 or not isinstance(node.ops[0], _COMPARISONS):
                    self._refuse(node, "compare two values at a time with == != < <= > or >=, and join with `and`")
                self._expressions([node.left, *node.comparators])
            case ast.BoolOp():
                self._expressions(node.values)
            case ast.List() | ast.Tuple():
                self._expressions(node.elts)
            case ast.Slice():
                self._expressions([node.lower, node.upper])
            case ast.Subscript():
                self._expressions([node.value, node.slice])
            case ast.Attribute():
                self._attribute(node)
            case ast.Call():
                if called(node) in _SUBMITS:
                    self._refuse(node, f"assign what it gives: `result, task = pl.{called(node)}(...)`")
                self._call(node)
            case ast.IfExp():
                self._refuse(node, "use an `if` statement, or choose outside the function")
            case _:
                self._refuse(node, "compute it outside the function")

    def _expressions(self, nodes: list[ast.expr] | list[ast.expr | None]) -> None:
        for node in nodes:
            self._expression(node)

    def _attribute(self, node: ast.Attribute) -> None:
        if root_name(node) not in self._local:
            self._refuse(node, "give it a plain name outside the function, and use that")
        elif not (self._source.jit and getattr(node.value, "id", "") in self._parameters):
            self._refuse(node, "only a jit function's parameters have `shape` and `dtype`. Use pl.tensor.dim")

    def _call(self, call: ast.Call) -> None:
        name, root = called(call), root_name(call.func)
        if name in _DIRECTIVES:
            return
        if name == "dump_tag" and self._source.kind not in (FunctionType.Orchestration, FunctionType.Inline):
            self._report(call, "syntax.dump-tag", "pl.dump_tag belongs in an Orchestration or an Inline function")
        if self._calls_a_function(call):
            self._expressions([each for each in call.args if each not in self._constants])
            for each in call.keywords:
                if each.arg not in ("attrs", "device") and not self._source.jit:
                    self._report(
                        each.value,
                        "syntax.by-position",
                        f"pass the arguments of {name!r} by position, and not as `{each.arg}=`",
                    )
        elif name in _LOOPS:
            self._expressions([*call.args, *(each.value for each in call.keywords if each.arg != "attrs")])
        elif root not in ("pl", "pld") and name not in ("yield_", "cond", "no_dep", "while_", "spmd", "split_aiv"):
            self._refuse(
                call,
                "it calls only decorated functions and `pl.` ops. Compute constants outside the function",
            )
        elif name in (*_BLOCKS, *_SUBMITS, "task_dummy"):
            self._construct(call)
        elif name == "const":
            value = call.args[0] if call.args else call
            value = value.operand if isinstance(value, ast.UnaryOp) else value
            if not (
                isinstance(value, ast.Constant)
                or (self._source.jit and self.is_constant(value) and not isinstance(value, ast.BinOp))
            ):
                self._refuse(call, "the first argument of pl.const must be a literal number")
        else:
            self._plain_keywords(call)
            self._arguments_of_op(call)

    def _plain_keywords(self, call: ast.Call) -> None:
        name = ast.unparse(call.func)
        for keyword, position in _PLAIN_KEYWORDS.get(called(call), {}).items():
            fills = name == "pl.tile.full"
            is_taken = name == "pl.tile.scatter" or (fills and self._version.does("positional fill value"))
            if position is not None and call.args[position:] and not is_taken:
                self._report(
                    call,
                    "syntax.by-keyword",
                    f"the real compiler takes `{keyword}` of {name} only by keyword",
                    cure=self._version.note("positional fill value") if fills else "",
                    recoverable=True,
                )
            for value in (each.value for each in call.keywords if each.arg == keyword):
                is_negated_name = isinstance(value, ast.UnaryOp) and isinstance(value.operand, ast.Name)
                if (
                    isinstance(value, ast.BinOp)
                    or called(value) == "const"
                    or (is_negated_name and not self._source.jit)
                ):
                    self._refuse(value, f"`{keyword}` of {name} is a literal, or an outer name that holds the result")

    def _construct(self, call: ast.Call) -> None:
        if called(call) != "graph":
            self._expressions([each for each in call.args if not isinstance(each, ast.Attribute)])
        if called(call) in ("at", "split") and not all(isinstance(each, ast.Attribute) for each in call.args):
            self._refuse(call, "write its arguments out in full, as in `pl.SplitMode.UP_DOWN`")
        elif (called(call), len(call.args)) in (("split", 0), ("scope", 1)):
            self._refuse(call, "pl.split takes its mode by position, and pl.scope by keyword")
        for each in call.keywords:
            forms, how = _WRITTEN_OUT.get(each.arg or "", ((ast.expr,), ""))
            is_written_in = self._source.jit and ast.Constant in forms and self.is_constant(each.value)
            if not (isinstance(each.value, forms) or is_written_in):
                self._report(
                    each.value, "syntax.written-out", f"PyPTO's parser needs `{each.arg}` written out here, {how}"
                )
            elif each.arg in ("core_num", "predicate"):
                self._expression(each.value)
            elif each.arg == "optimizations" and isinstance(each.value, ast.List):
                self._expressions(each.value.elts)
                kinds = list(map(called, each.value.elts))
                if "" in kinds or len(set(kinds)) < len(kinds):
                    self._refuse(each.value, "write out at most one pl.split(...) and one pl.cross_core_slot(...)")
            elif each.arg == "name_hint" and not _is_a_name(hint := getattr(each.value, "value", "")):
                self._report(
                    each.value,
                    "syntax.name-hint",
                    f"`name_hint` names a function, so it must be an identifier, not {hint!r}",
                )

    def _arguments_of_op(self, call: ast.Call) -> None:
        """Outer names and their attributes are evaluated as Python, and so is a list of those that is a keyword."""
        for argument in call.args:
            inner = argument.operand if isinstance(argument, ast.UnaryOp) else argument
            if not (isinstance(inner, ast.Attribute) and root_name(inner) not in self._local):
                self._expression(argument)
        for each in call.keywords:
            value = each.value
            local = any(getattr(node, "id", "") in self._local for node in nodes_in(value))
            is_python = not local and (
                each.arg == "dtype" or isinstance(value, ast.Constant | ast.Name | ast.Attribute | ast.List)
            )
            of_buffer = isinstance(value, ast.Attribute) and value.attr not in ("shape", "dtype")
            if each.arg is None:
                self._refuse(call, "write its keywords out")
            elif not (is_python or of_buffer or each.arg in ("attrs", "acc_push_epilogue")):
                self._expression(value)


def _yields(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that yield the results of this block."""
    for stmt in body:
        if isinstance(stmt, ast.With) and called(stmt.items[0].context_expr) in ("scope", "manual_scope"):
            yield from _yields(stmt.body)
        elif called(getattr(stmt, "value", None)) == "yield_":
            yield stmt
