"""The kernels of an earlier git revision, loaded beside today's. The working tree and its index are only read."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.core.host import git
from harness.core.source import is_users
from harness.language.source import ProgramSource, Source

_MAX_DATA_BYTES = 1 << 20  # A larger file that is not Python is not checked out.


class NoKernel(Exception):
    """A revision does not have the kernel. The text says why."""


def find_commit(folder: Path, revision: str) -> tuple[Path, str]:
    """The top of the repository that holds `folder`, and the commit. Raises ValueError."""
    try:
        root = Path(os.fsdecode(git(folder, "rev-parse", "--show-toplevel").removesuffix(b"\n")))
    except ValueError as error:
        raise ValueError(f"{folder} is not in a git repository ({error})") from None
    with suppress(ValueError):
        return root, git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    raise ValueError(f"the repository at {root} has no revision {revision!r}")


def check_out(root: Path, commit: str, folder: Path) -> Tree:
    """Writes the commit's files under the empty `folder`, by way of an index of its own."""
    paths = []
    for entry in git(root, "ls-tree", "-r", "-l", "-z", commit).split(b"\0")[:-1]:
        facts, path = entry.split(b"\t", 1)
        _, kind, _, size = facts.split()
        paths += [path] if kind == b"blob" and (path.endswith(b".py") or int(size) <= _MAX_DATA_BYTES) else []
    copy, index = folder / root.name, str(folder / "index")
    variables = {"GIT_INDEX_FILE": index, "GIT_LFS_SKIP_SMUDGE": "1"}  # Else a small pointer would fetch a large file.
    git(root, "read-tree", commit, variables=variables)
    git(root, "checkout-index", f"--prefix={copy}/", "-z", "--stdin", given=b"\0".join(paths), variables=variables)
    return Tree(root, copy)


@dataclass
class Tree:
    """`copy` holds another version of the project at `root`."""

    root: Path
    copy: Path
    _modules: dict[str, ModuleType] = field(default_factory=dict)

    def path_of(self, file: str) -> Path | None:
        """Where the copy has a file or a folder of the project, if it does."""
        path = Path(file).resolve()
        other = self.copy / path.relative_to(self.root) if path.is_relative_to(self.root) else None
        return other if other and other.exists() and is_users(str(path)) else None

    @contextmanager
    def _importing(self) -> Iterator[None]:
        """In this block the project's modules come from the copy."""
        own, folders = {}, list(sys.path)
        for name, module in list(sys.modules.items()):
            attributes = getattr(module, "__dict__", {})
            file = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
            if isinstance(file, str) and is_users(file) and name != "__main__" and self.path_of(file):
                own[name] = module
                if "." not in name:  # An editable install may find it without `sys.path`.
                    folders.append(str(Path(file).parents[Path(file).name == "__init__.py"]))
        search_path, loaded = sys.path[:], set(sys.modules) - set(own)
        sys.path[:0] = [str(path) for path in map(self.path_of, dict.fromkeys(folders)) if path]
        for name in own:
            del sys.modules[name]
        sys.modules.update(self._modules)
        try:
            yield
        finally:
            sys.path[:] = search_path
            for name in set(sys.modules) - loaded:
                places = [getattr(sys.modules[name], "__file__", None), *vars(sys.modules[name]).get("__path__", ())]
                if any(each and Path(each).is_relative_to(self.copy) for each in places):
                    self._modules[name] = sys.modules[name]
            for name in self._modules:
                sys.modules.pop(name, None)
            sys.modules.update(own)

    def program(self, program: Source | ProgramSource) -> object:
        """The copy's version of a program: the one that is defined under the same name, in the same file."""
        source = program if isinstance(program, Source) else next(iter(program.functions.values()))
        names = source.function.__qualname__.split(".")
        names = names if source is program else names[:-1]
        if not (path := self.path_of(source.file)):
            raise NoKernel(f"it has no file {Path(source.file).name}")
        module_name = source.function.__module__ if source.function.__module__ != "__main__" else path.stem
        try:
            with self._importing():
                return _defined(self._module(module_name, path), source, names)
        except NoKernel:
            raise
        except (Exception, SystemExit) as error:
            raise NoKernel(f"its {path.name} raised {type(error).__name__}: {error}") from None

    def _module(self, name: str, path: Path) -> ModuleType:
        if getattr(sys.modules.get(name), "__file__", None) != str(path):
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    if context is ast.Store and isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if context is ast.Store and isinstance(node, ast.Import | ast.ImportFrom):
        return {(each.asname or each.name).partition(".")[0] for each in node.names}
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def _definitions(scope: ast.AST) -> Iterator[ast.FunctionDef | ast.ClassDef]:
    for node in ast.iter_child_nodes(scope):
        yield from [node] if isinstance(node, ast.FunctionDef | ast.ClassDef) else _definitions(node)


def _defined(module: ModuleType, present: Source, names: list[str]) -> object:
    """What `module` defines under a qualified name.

    A kernel that is defined inside a function is defined again. That function's arguments are those that `present` was
    made with, and of its statements only the ones that the kernel needs are run.
    """
    missing = NoKernel(f"its {Path(present.file).name} defines no {names[-1]!r}")
    if "<locals>" not in names:
        found: Any = module
        for name in names:
            if (found := getattr(found, name, None)) is None:
                raise missing
        return found
    file = str(module.__file__)
    node: Any = ast.parse(Path(file).read_bytes())
    before: list[ast.stmt] = []
    parameters: set[str] = set()
    for name in names:
        if name == "<locals>":
            parameters |= {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            before += node.body
            continue
        line = present.function.__code__.co_firstlineno  # It tells apart the arms of an `if` that both define one.
        if not (inner := [each for each in _definitions(node) if each.name == name]):
            raise missing
        node = min(inner, key=lambda each: abs(each.lineno - line))
    needed, statements = _names(node, ast.Load), [node]
    for stmt in reversed(before):
        assigned = _names(stmt, ast.Store)
        is_simple = not isinstance(stmt, ast.For | ast.While | ast.With)
        if stmt.end_lineno < node.lineno and is_simple and assigned & needed and not assigned & parameters:
            needed |= _names(stmt, ast.Load)
            statements.insert(0, stmt)
    today = present.outer_names()
    scope = {name: today[name] for name in needed if name in today} | vars(module)
    scope |= {name: present.defining_names[name] for name in needed & present.defining_names.keys()}
    for stmt in statements:
        with suppress(*[NameError] * (stmt is not node)):  # Then its result keeps today's value.
            exec(compile(ast.Module([stmt], []), file, "exec"), scope)
    return scope[node.name]
