"""Type stubs for `pypto`, written from the names that the stand-in has, so that an editor resolves `pl.*`."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

from harness.language.annotations import Annotation, Directed
from harness.language.namespace import SubModule
from harness.ops.operands import kinds_of
from harness.ops.registry import KernelName, Spelling
from harness.standin import modules

HEADER = "# Written by `pto-harness stubs`. Run it again after an upgrade.\n"
_ANY_NAME = "from typing import Any\n\ndef __getattr__(name: str) -> Any: ...\n"
_IMPORTS = "from collections.abc import Sequence\nfrom enum import Enum\nfrom typing import Annotated, Any, TypeVar\n"
_PREAMBLE = '_T = TypeVar("_T")\n'

# What kernels compute has no Python type, so only arguments that are known at compile time are told apart.
_TYPES = {
    **dict.fromkeys(("Indices", "Shape"), "Sequence[Any]"),
    **{name: name for name in ("int", "float", "str", "None", "DataType")},
    "bool": "int",
}

# The checkers accept a subscript such as `pl.Tensor[[16, 32], pl.FP32]` on different terms. mypy takes the first of two
# definitions, which is of no type, and pyright the last.
_ANNOTATION = """from pypto import {name} as {name}  # type: ignore
class {name}(Any):  # type: ignore
    def __class_getitem__(cls, item: Any) -> Any: ...
"""


def stub_files() -> dict[str, str]:
    """The text of each, by its path under the folder of stubs."""
    files = {}
    for module in modules.NAME_SOURCES:
        described = module.startswith("pypto.language")
        text = _module(modules.names_of(module), module) if described else _ANY_NAME
        files[f"{module.replace('.', '/')}/__init__.pyi"] = HEADER + text
    return files


def _module(names: Mapping[str, Any], module: str) -> str:
    shared = "" if module == "pypto.language" else "from pypto.language import DataType\n"
    body = "".join(f"\n{text}" for name, value in names.items() for text in _definition(name, value, names))
    return _IMPORTS + shared + _PREAMBLE + body


def _definition(name: str, value: Any, names: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """`prefix` goes before a function: inside a class it is a decorator."""
    if isinstance(value, KernelName):
        yield f'{prefix}def {name}({_parameters(value, names)}) -> Any:\n    """{value.__doc__}"""\n'
    elif isinstance(value, SubModule):
        members = {key: each for key, each in vars(value).items() if not key.startswith("_")}
        inner = (text for key, each in members.items() for text in _definition(key, each, names, "@staticmethod\n"))
        yield f"class {name}:\n" + textwrap.indent("".join(inner), "    ")
    elif isinstance(value, type) and issubclass(value, Enum):
        if name != value.__name__ or prefix:
            yield f"{name} = _{value.__name__}\n"
        else:
            values = "".join(f"    {each} = {number}\n" for number, each in enumerate(value.__members__))
            methods = "    def __getattr__(self, name: str) -> Any: ...\n"
            yield f"class {name}(Enum):\n{values}{methods}\n_{name} = {name}\n"
    elif isinstance(value, Enum):
        yield f"{name}: {type(value).__name__}\n"
    elif isinstance(value, Annotation):
        yield _ANNOTATION.format(name=name)
    elif isinstance(value, Directed):
        yield f'{name} = Annotated[_T, "{name}"]\n'
    elif inspect.isfunction(value) and (inner_names := [key for key in vars(value) if not key.startswith("_")]):
        functions = {"__call__": value, **{key: vars(value)[key] for key in inner_names}}
        methods = "".join(f"    def {key}(self, {_untyped(each)}) -> Any: ...\n" for key, each in functions.items())
        yield f"class _{name}:\n{methods}\n{name}: _{name}\n"
    elif inspect.isfunction(value) or is_dataclass(value):
        yield f"{prefix}def {name}({_untyped(value)}) -> Any: ...\n"
    else:
        yield f"{name}: Any\n"


def _listed(parameters: list[inspect.Parameter], types: Mapping[str, str]) -> str:
    """As `str` of a signature, with `...` for each default."""
    texts, keywords_only = [], False
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and not keywords_only:
            texts.append("*")
        keywords_only |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        stars = "*" if each.kind is each.VAR_POSITIONAL else "**" * (each.kind is each.VAR_KEYWORD)
        texts.append(f"{stars}{each.name}: {types.get(each.name, 'Any')}{' = ...' * (each.default is not each.empty)}")
    return ", ".join(texts)


def _untyped(function: Any) -> str:
    return _listed(list(inspect.signature(function).parameters.values()), {})


def _type(annotation: str, names: Mapping[str, Any]) -> str:
    kinds = [
        _TYPES.get(kind) or (kind if isinstance(names.get(kind), type) else "Any") for kind in kinds_of(annotation)
    ]
    return "Any" if "Any" in kinds else " | ".join(dict.fromkeys(kinds))


def _parameters(function: KernelName, names: Mapping[str, Any]) -> str:
    """A parameter that has a second name may be given by that, so it and those after it are optional."""
    parameters = list(function.declared.parameters.values())
    types = {each.name: _type(each.annotation, names) for each in parameters}
    others = dict(function.op.keywords) if isinstance(function, Spelling) else {}
    first = next((place for place, each in enumerate(parameters) if each.name in others.values()), len(parameters))
    for place, each in enumerate(parameters[first:], first):
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            parameters[place] = each.replace(default=None)
    extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in others.keys() - types]
    return _listed([*parameters, *sorted(extra, key=lambda each: each.name)], types)
