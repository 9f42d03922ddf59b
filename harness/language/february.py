"""Rewrites the dialect of February 2026 to today's. Nothing after this module knows that there was one."""

from __future__ import annotations

import ast
import copy
import inspect
import pickle
from collections import ChainMap
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from harness.core.finding import Fault, Finding
from harness.ir.enums import FunctionType, Level, MemorySpace, ParamDirection
from harness.language.annotations import Annotation
from harness.language.parameters import annotation_of
from harness.language.source import Source
from harness.ops import dialect

Node = TypeVar("Node", bound=ast.AST)

_SPACES = {"UB": "Vec", "L1": "Mat", "L0A": "Left", "L0B": "Right", "L0C": "Acc"}
_NUMBERED = dict(enumerate(_SPACES.values(), 1))
_RENAMED = {"l0c_store": "store", "adds": "add", "subs": "sub", "muls": "mul", "divs": "div"}
_LATER = {"at", "spmd", "tile", "Mem", *_SPACES.values()}  # Names that the language did not have yet.
_MEMORY_ARGUMENT = {"load": 3, "move": 1, "create_tile": 2}

# For `pl.MemorySpace.UB` outside a kernel's body, where Python evaluates it.
for _old, _new in _SPACES.items():
    setattr(MemorySpace, _old, MemorySpace[_new])


def _path(node: ast.expr) -> list[str]:
    if isinstance(node, ast.Attribute):
        return [*_path(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else "?"]


def _dotted(like: ast.AST, *path: str) -> ast.expr:
    return _placed(ast.parse(".".join(path), mode="eval").body, like)


def _placed(node: Node, like: ast.AST) -> Node:
    for each in ast.walk(node):
        ast.copy_location(each, like)
    return node


def _copied(function: ast.FunctionDef) -> ast.FunctionDef:
    """Every function is copied to look for old spellings, and `copy.deepcopy` takes several times as long as this."""
    clone: ast.FunctionDef = pickle.loads(pickle.dumps(function))
    return clone


class _Spellings(ast.NodeTransformer):
    """`pl` has the names under which the function knows the language, and `lists` its outer lists and tuples."""

    def __init__(self, pl: frozenset[str], lists: frozenset[str]) -> None:
        self.pl, self.lists, self.changed = pl, lists, False

    def _is_list(self, node: ast.expr) -> bool:
        return isinstance(node, ast.List | ast.Tuple) or getattr(node, "id", None) in self.lists

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.changed |= node.attr in _SPACES and _path(node)[0] in self.pl
        self.generic_visit(node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        pl, *old = _path(node.func)
        if pl not in self.pl or not old:
            return node
        before = ast.dump(node)
        *space, name = ["tile" if part == "block" else part for part in old if part != "op"]
        if name in _RENAMED and (not space or name == "l0c_store"):
            name = _RENAMED[name]
        if name == "view" and (space != ["tensor"] or self._has_offset(node, old)):
            name = "slice"
        if ".".join([*(space or ["pl"]), name]) in dialect().spellings:
            node.func = _dotted(node.func, pl, *space, name)
        result = self._arguments(node, pl, name)
        self.changed |= ast.dump(result) != before
        return result

    @staticmethod
    def _has_offset(node: ast.Call, old: list[str]) -> bool:
        """Today's `tensor.view` has a valid shape where the old one had an offset, which may hold zeros or names."""
        third = node.args[2] if len(node.args) > 2 else None
        zero = any(getattr(each, "value", None) == 0 for each in getattr(third, "elts", ()))
        return "op" in old or zero or any(each.arg == "offset" for each in node.keywords)

    def _arguments(self, node: ast.Call, pl: str, name: str) -> ast.expr:
        args, numbers = node.args, node.args[1:5]
        if name in ("load", "store") and len(numbers) == 4 and not any(map(self._is_list, numbers)):
            args[1:5] = [ast.copy_location(ast.List(pair, ast.Load()), node) for pair in (numbers[:2], numbers[2:])]
        if name == "store" and len(args) == 4 and self._is_list(args[2]):
            del args[2]
        position = _MEMORY_ARGUMENT.get(name, len(args))
        if position < len(args) and type(getattr(args[position], "value", None)) is int:
            node.keywords.append(ast.keyword("target_memory", args.pop(position)))
        transposed = False
        for keyword in list(node.keywords):
            value = getattr(keyword.value, "value", None)
            if keyword.arg in ("target_memory", "target_space") and type(value) is int and value in _NUMBERED:
                keyword.arg, keyword.value = "target_memory", _dotted(node, pl, "MemorySpace", _NUMBERED[value])
            elif keyword.arg == "transpose" and name in ("move", "load") and isinstance(value, bool):
                node.keywords.remove(keyword)
                transposed = value
        if not transposed:
            return node
        view = _dotted(node, pl, "tile", "transpose_view")
        if name == "load":
            return ast.copy_location(ast.Call(view, [node], []), node)
        args[0] = ast.copy_location(ast.Call(view, [args[0]], []), node)
        return node


@lru_cache(maxsize=512)
def _respelt(node: ast.FunctionDef, pl: frozenset[str], lists: frozenset[str]) -> ast.FunctionDef | None:
    """The function with today's names and arguments, or None if it has those already."""
    rewriter, rewritten = _Spellings(pl, lists), _copied(node)
    rewritten.body = [rewriter.visit(stmt) for stmt in rewritten.body]
    return rewritten if rewriter.changed else None


def _outer_values(source: Source) -> dict[str, Any]:
    outer, code = source.outer_names(), source.function.__code__
    return {name: outer[name] for name in (*code.co_names, *code.co_freevars) if name in outer}


def _language_names(source: Source) -> frozenset[str]:
    values = _outer_values(source)
    return frozenset(name for name, value in values.items() if getattr(value, "__name__", None) == "pypto.language")


def _list_names(source: Source) -> frozenset[str]:
    return frozenset(name for name, value in _outer_values(source).items() if isinstance(value, list | tuple))


def _annotations(source: Source) -> dict[str, Any]:
    try:
        return {name: annotation_of(source, name) for name in source.signature.parameters}
    except Fault:  # The front end reports it.
        return dict.fromkeys(source.signature.parameters)


def _callee(entry: Source, node: ast.AST) -> Source | None:
    call = getattr(node, "value", None) if isinstance(node, ast.Assign | ast.AnnAssign) else None
    if isinstance(call, ast.Call) and _path(call.func)[0] == "self" and entry.program:
        return entry.program.functions.get(_path(call.func)[-1])
    return None


def _is_newer(source: Source) -> bool:
    """Whether the function has something that February's language lacked, such as `pl.Out` or a store with no shape."""
    directions = {getattr(each, "direction", ParamDirection.In) for each in _annotations(source).values()}
    pl = _language_names(source)

    def is_later(node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and _path(node.func)[0] in pl and _path(node.func)[-1] == "store":
            return len(node.args) == 3 and not node.keywords
        return isinstance(node, ast.Attribute) and node.attr in _LATER and _path(node)[0] in pl

    return source.jit or bool(directions - {ParamDirection.In}) or any(map(is_later, ast.walk(source.node)))


class Translated(NamedTuple):
    entry: Source  # In today's spellings, as are the other functions of its program.
    is_february: bool = False
    findings: tuple[Finding, ...] = ()  # About old spellings in a program that is otherwise of today.


def translate(entry: Source) -> Translated:
    """A program is February's if it has a spelling that today's language lacks, and none that February's lacked."""
    sources = list(entry.program.functions.values()) if entry.program else [entry]
    if entry.options.get("level") is Level.HOST:  # February had one card, and a sub-worker's body is plain Python.
        return Translated(entry)
    nodes = {source: _respelt(source.node, _language_names(source), _list_names(source)) for source in sources}
    if not any(nodes.values()):
        return Translated(entry)
    old = not any(map(_is_newer, sources))
    program = entry.program and copy.copy(entry.program)
    clones = {source: copy.copy(source) for source in sources}
    for source, clone in clones.items():
        node = nodes[source] or source.node
        clone.program, clone.node = program, _Unannotated().visit(_copied(node)) if old else node
    if program:
        program.functions = {name: clones[source] for name, source in program.functions.items()}
    if not old:
        return Translated(clones[entry], False, tuple(_out_of_date(each, node) for each, node in nodes.items() if node))
    if entry.kind is not FunctionType.InCore:
        _pass_outputs(clones[entry])
    return Translated(clones[entry], True)


def _out_of_date(source: Source, respelt: ast.FunctionDef) -> Finding:
    """The finding for an old spelling in a program that is newer than February."""
    before, after = ([node for node in ast.walk(each) if isinstance(node, ast.stmt)] for each in (source.node, respelt))
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if not hasattr(old, "body")]
    changed = [(old, new) for old, new in pairs if ast.dump(old) != ast.dump(new)]
    line = (changed or pairs)[0][0].lineno
    cure = (
        f"; write `{ast.unparse(changed[0][1])}`"
        if changed and ast.unparse(changed[0][0]) != ast.unparse(changed[0][1])
        else ""
    )
    message = f"today's compiler no longer takes this spelling of February 2026{cure}"
    return source.loc._replace(line=line).finding("syntax.old-spelling", message, recoverable=True)


class _Unannotated(ast.NodeTransformer):
    """The annotation of an assignment had no effect."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.copy_location(ast.Assign([node.target], node.value), node) if node.value else node


def _pass_outputs(entry: Source) -> None:
    """The targets of a call stood for the outputs that it left out, and what the entry returned took further slots."""
    node, annotations = entry.node, _annotations(entry)
    language: dict[str, Any] = {}
    returns = [each.value for each in ast.walk(node) if isinstance(each, ast.Return) and each.value]
    returned = [name for value in returns[-1:] for name in map(ast.unparse, getattr(value, "elts", [value]))]
    outputs: dict[str, Any] = {}
    for stmt in list(ast.walk(node)):
        callee = _callee(entry, stmt)
        if callee is None or not isinstance(stmt, ast.Assign) or not isinstance(stmt.value, ast.Call):
            continue
        call, target = stmt.value, stmt.targets[0]
        passed = list(map(ast.unparse, call.args))
        targets = [name for name in map(ast.unparse, getattr(target, "elts", [target])) if name not in passed]
        for name, declared in zip(targets, list(_annotations(callee).values())[len(passed) :], strict=False):
            if not isinstance(declared, Annotation):
                break
            if name in returned and name not in annotations:
                outputs.setdefault(name, replace(declared, direction=ParamDirection.Out))
            if name in annotations or name in outputs:
                call.args.append(_dotted(call, name))
            else:
                key = f"__output{len(language)}"
                language[key] = declared
                create = ast.parse(f"__create({key}.shape, {key}.dtype)", mode="eval").body
                call.args.append(_placed(create, call))
    added = [name for name in returned if name in outputs]
    node.args.args += [_placed(ast.arg(name), returns[-1]) for name in added]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    slots = {name: _staged(entry, name, annotation) for name, annotation in annotations.items()}
    slots.update({name: outputs[name] for name in added})
    entry.signature = inspect.Signature([inspect.Parameter(name, kind, annotation=a) for name, a in slots.items()])
    outer = ChainMap({**language, "__create": dialect().spellings["pl.create_tensor"]}, entry.outer_names())  # type: ignore[arg-type]
    entry.outer_names = lambda: outer  # type: ignore[method-assign]


def _staged(entry: Source, name: str, annotation: Any) -> Any:
    """Every parameter was copied to the card. One that the entry only reads scalars from was not held to its dtype."""
    if not isinstance(annotation, Annotation) or annotation.kind != "Tensor":
        return annotation
    mentions = sum(getattr(node, "id", None) == name for node in ast.walk(entry.node))
    calls = (node for node in ast.walk(entry.node) if isinstance(node, ast.Call) and _path(node.func)[-1] == "read")
    if mentions == sum(bool(call.args) and getattr(call.args[0], "id", None) == name for call in calls):
        return replace(annotation, dtype=None)
    return replace(annotation, direction=ParamDirection.InOut)
