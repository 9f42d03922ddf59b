"""`program.as_python()`: the source as it was written, with what it takes from outside written in, so that it parses.

It is not the real toolchain's text, which prints the IR.
"""

from __future__ import annotations

import ast
import builtins
import copy
import math
import textwrap
from enum import Enum
from types import ModuleType
from typing import Any

from harness.core.dtypes import DataType
from harness.core.finding import CaseError
from harness.ir import enums
from harness.ir.enums import FunctionType, ParamDirection
from harness.language.annotations import Annotation, Symbol
from harness.language.source import ProgramSource, Source


class _Writer(ast.NodeTransformer):
    def __init__(self, source: Source, prefix: str, hoisted: dict[str, str]) -> None:
        self.source, self.prefix, self.hoisted = source, prefix, hoisted
        self.outer = source.outer_names()
        nodes = list(ast.walk(source.node))
        self.own = {each.arg for each in nodes if isinstance(each, ast.arg)}
        self.own |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}

    def text(self) -> str:
        node = copy.deepcopy(self.source.node)
        node.decorator_list = []
        options = "".join(f", {name}={self._spelt(node, value)}" for name, value in self.source.options.items())
        decorator = f"function(type={self._spelt(node, self.source.kind)}{options})"
        if self.source.kind is FunctionType.Inline and not options and self.source.program is None:
            decorator = "inline"
        return f"@{self.prefix}.{decorator}\n{ast.unparse(self.visit(node))}\n"

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        root, *path = ast.unparse(node).split(".")
        if root in self.own or root not in self.outer or self.outer[root] is vars(builtins).get(root, ...):
            return self.generic_visit(node)
        value = self.outer[root]
        while path and not _is_language(value):
            value = getattr(value, path.pop(0))
        return ast.parse(".".join([self._spelt(node, value), *path]), mode="eval").body

    visit_Attribute = visit_Name

    def _spelt(self, node: ast.expr | ast.stmt, value: Any) -> str:
        if _is_language(value):
            return self.prefix
        if isinstance(value, DataType):
            return f"{self.prefix}.{value.name}"
        if isinstance(value, Enum) and type(value).__name__ in vars(enums):
            return f"{self.prefix}.{type(value).__name__}.{value.name}"
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        if type(value) in (list, tuple):
            items = "".join(f"{self._spelt(node, each)}, " for each in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        if type(value) is dict:
            return "{" + ", ".join(f"{self._spelt(node, k)}: {self._spelt(node, v)}" for k, v in value.items()) + "}"
        if isinstance(value, Symbol) and value.name:
            return f"{self.prefix}.dynamic({value.name!r})"
        if isinstance(value, Annotation) and value.dtype is not None:
            parts = [value.dtype] if value.kind == "Scalar" else [value.shape, value.dtype, *value.details]
            text = f"{self.prefix}.{value.kind}[{', '.join(self._spelt(node, each) for each in parts)}]"
            return text if value.direction is ParamDirection.In else f"{self.prefix}.{value.direction.name}[{text}]"
        if isinstance(value, Source) and not value.jit and self.source.program:
            text = _Writer(value, self.prefix, self.hoisted).text()
            if self.hoisted.setdefault(value.name, text) == text and value.name not in self.own:
                return str(value.name)
        message = f"as_python() cannot write {value!r} as text here: that needs the real PyPTO toolchain"
        raise CaseError([self.source.loc._replace(line=node.lineno).finding("unsupported", message)])


def _is_language(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__ == "pypto.language"


def as_python(program: ProgramSource | Source, prefix: str) -> str:
    hoisted: dict[str, str] = {}
    if isinstance(program, Source) and program.jit:
        raise AttributeError("a jit function has no as_python(): its shapes are known only when it is called")
    if isinstance(program, Source):
        text = _Writer(program, prefix, hoisted).text()
    else:
        methods = "\n".join(_Writer(each, prefix, hoisted).text() for each in program.functions.values())
        text = f"@{prefix}.program\nclass {program.name}:\n{textwrap.indent(methods, '    ')}"
    return "\n\n".join([f"import pypto.language as {prefix}\n", *hoisted.values(), text])
