"""A digest of what a method can compute with: its code, and the values that it names, as they are in memory now.

Source alone would not do, as a constant may come from a random draw, a patch or a sweep. The walk follows globals,
closures and defaults. Of a module, of the method's own object and of pto-harness's objects it takes only the attributes
whose names occur in some code on the way, so a golden does not depend on the kernel beside it.
"""

from __future__ import annotations

import dis
import hashlib
import io
import pickle
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from harness.core.dtypes import raw_bytes
from harness.core.source import is_ours
from harness.fingerprints import digest, is_project_file, named_variables

_REFLECTIVE = {"getattr", "vars", "globals", "eval", "exec", "__dict__", "attrgetter", "methodcaller"}


class ValueWalk(pickle.Pickler):
    """Pickling describes plain data, and raises for what it cannot. `persistent_id` describes the rest."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=4)
        self.names: set[str] = set()  # All that the code on the way mentions.
        self.files: set[str] = set()  # Those of the project that have such code.
        self.imports_late = False  # Some function imports a module of the project, which may not be in memory yet.
        self._texts: set[str] = set()
        self._met: list[Any] = []  # Functions, classes and the objects whose attributes are taken by name.
        self._owner: object = None

    def of_method(self, owner: object, name: str, arguments: object, leave_out: str) -> str:
        """`leave_out` is an attribute of `owner` that the caller accounts for."""
        self._owner, self.names, done = owner, {name}, {(0, leave_out)}
        self.dump((owner, arguments))
        while new := [(key, part) for key, part in self._parts() if key not in done]:
            done.update(key for key, _ in new)
            self.dump(new)
        return digest(hashlib.sha256(self._file.getvalue()).digest(), named_variables(self._texts))

    def _parts(self) -> Iterator[tuple[tuple[int, str], object]]:
        for number, each in enumerate(list(self._met)):
            yield from (((number, name), value) for name, value in self._parts_of(each))

    def _parts_of(self, each: Any) -> Iterator[tuple[str, object]]:
        if isinstance(each, FunctionType):
            yield from self._parts_of_function(each)
            return
        kinds = each.__mro__ if isinstance(each, type) else type(each).__mro__
        known = [kind for kind in kinds if _is_projects(kind) or _is_harness(kind)]
        lineage = type(self._owner).__mro__
        takes_all = not self.names.isdisjoint(_REFLECTIVE) or (isinstance(each, type) and each not in lineage)
        for level, holder in enumerate([*([] if isinstance(each, type) else [each]), *known]):
            for name, value in sorted(getattr(holder, "__dict__", {}).items()):
                is_special = name.endswith("__") or name == "_abc_impl"
                is_taken = name in self.names or (takes_all and not _is_harness(holder))
                if is_taken and (isinstance(value, FunctionType) or not is_special):
                    yield f"{level}.{name}" if level else name, value

    def _parts_of_function(self, function: FunctionType) -> Iterator[tuple[str, object]]:
        code = function.__code__
        if is_project_file(code.co_filename) or is_ours(code.co_filename):
            self.names.update(_names_in(code))
        yield "(closure)", [cell.cell_contents for cell in function.__closure__ or ()]
        if is_project_file(code.co_filename):
            self.files.add(code.co_filename)
            yield "(code)", (code, function.__defaults__, function.__kwdefaults__, vars(function))
            own, outer = set(_names_in(code)), function.__globals__
            if own & {"globals", "eval", "exec"}:
                own = {name for name in outer if not name.startswith("__")}
            yield from ((name, outer[name]) for name in sorted(own & outer.keys()))
            yield from ((f"import {name}", sys.modules[name]) for name in sorted(own) if name in sys.modules)

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind is str:
            self._texts.add(value)
            return None
        if isinstance(value, torch.Tensor):
            return tensor_digest(value)
        if kind in (set, frozenset):
            return "set", *sorted(value, key=repr)
        if kind is CodeType:  # Without its lines, which move with every edit above it.
            imported = (each.argval for each in dis.get_instructions(value) if each.opname == "IMPORT_NAME")
            self.imports_late |= any(name not in sys.modules or _is_projects(sys.modules[name]) for name in imported)
            return value.co_code, value.co_consts, ascii((value.co_names, value.co_varnames, value.co_freevars))
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind in (staticmethod, classmethod, property, cached_property) or kind.__name__ == "_lru_cache_wrapper":
            return [getattr(value, name, None) for name in ("__wrapped__", "fget", "func")]
        if isinstance(value, type | ModuleType) and not _is_projects(value):
            return f"{getattr(value, '__module__', '')} {value.__name__}"
        is_by_name = value is self._owner or (_is_harness(kind) and not isinstance(value, Enum | tuple | dict | str))
        if is_by_name or isinstance(value, type | ModuleType | FunctionType):
            if not any(value is each for each in self._met):
                self._met.append(value)
            number = next(number for number, each in enumerate(self._met) if value is each)
            return f"{number} {value.__module__} {value.__qualname__}" if kind is FunctionType else f"{number}"
        return None


def tensor_digest(tensor: torch.Tensor) -> str:
    flat = raw_bytes(tensor.cpu())
    return digest(tensor.dtype, tensor.shape, tensor.stride(), hashlib.sha256(flat.numpy().data).digest())


def _is_projects(value: type | ModuleType) -> bool:
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    names = getattr(module, "__dict__", {})
    # A class whose module is unknown, and a package that is only a folder, may well be the project's.
    places = [names["__file__"]] if names.get("__file__") else list(names.get("__path__", ()))
    return module is None or any(map(is_project_file, places))


def _is_harness(value: object) -> bool:
    return isinstance(value, type) and value.__module__.startswith("harness.")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
