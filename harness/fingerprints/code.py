"""Which of the project's code a test can reach, found by reading the source and never by running it.

The unit is a top-level statement. A function, a class, an import or a plain assignment is reached when code that is
reached mentions a name that it binds. Names are not resolved to their modules: to mention `scale` reaches every `scale`
in the modules that the test imports, directly or not. Any other statement may have an effect when its module is
imported, and so is always reached. Unlike a trace of what ran, this is not misled by caches or by shared fixtures.
"""

from __future__ import annotations

import ast
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from harness.fingerprints import digest, file_digest, is_project_file, named_variables

# Decorators that only wrap. Any other may register its function somewhere.
_WRAPPING = re.compile(
    r"(pld?|st|pytest|hypothesis|triton|functools|dataclasses|contextlib)\.|torch\.(no_grad|inference_mode)\b"
    r"|(cache|lru_cache|dataclass|contextmanager|fixture|given|settings|example|overload)\b"
)
# Names that Python or pytest calls by themselves.
_IMPLICIT = re.compile(r"__\w+__|pytest_\w+|pytestmark|(setup|teardown)(_\w+)?|(setUp|tearDown)Module")
# Code that mentions one of these can come to any definition without naming it.
_REFLECTIVE_BUILTINS = {"globals", "eval", "exec", "__import__"}
_REFLECTIVE = {"import_module", "modules", "__dict__", "__subclasses__", "__init_subclass__", "__globals__"}
# These read or load files behind Python's back, so we cannot know which.
UNSEEN_READS = {"safe_open", "load_file", "from_file", "load_library", "h5py", "extern", "external_source"}
UNSEEN_READS |= {"exec_module", "run_path", "run_module"}
_TOOLCHAIN = {"pypto", "simpler", "harness"}  # Part of the installation, even where it is a checkout.


@dataclass(eq=False)
class TopLevel:
    """One top-level statement of a module."""

    file: str
    lines: range
    text: str  # What decides its meaning.
    binds: set[str]
    is_always_reached: bool
    is_main_block: bool = False
    mentions: set[str] = field(default_factory=set)
    values: set[str] = field(default_factory=set)  # The mentions that are not just followed by an attribute.
    texts: set[str] = field(default_factory=set)  # The strings that look like names.
    is_reflective: bool = False


@dataclass
class SourceFile:
    read_statements: Callable[[], Iterable[TopLevel]]
    modules: dict[str, set[str]]  # By each name under which it may know one of the project's modules: the files.
    packages: set[str]  # The first names of all that it imports.

    @cached_property
    def statements(self) -> list[TopLevel]:
        return list(self.read_statements())


@dataclass
class Reach:
    files: Sequence[str]  # The project's modules that are imported on the way.
    statements: list[TopLevel]
    mentions: set[str]
    is_reflective: bool  # It may also reach modules that no import statement names.

    @cached_property
    def digest(self) -> str:
        """Includes the environment variables that the code names."""
        variables = named_variables({text for each in self.statements for text in each.texts})
        return digest([(each.file, each.text) for each in self.statements], variables)

    @property
    def has_unseen_reads(self) -> bool:
        return not self.mentions.isdisjoint(UNSEEN_READS)

    def covers(self, file: str, line: int) -> bool:
        """Whether code at that place may run for the test. Of a module that it does not import, we cannot say."""
        return file not in self.files or any(each.file == file and line in each.lines for each in self.statements)


class CodeIndex:
    """Reads each file once, and keeps it as it was then."""

    def __init__(self, search_path: Iterable[str]) -> None:
        folders = dict.fromkeys(map(os.path.abspath, search_path))
        self._folders = [Path(folder) for folder in folders if is_project_file(folder + os.sep)]
        self._files: dict[str, SourceFile] = {}

    def imported_by(self, files: Iterable[str]) -> list[str]:
        """`files`, and all of the project's modules that they import, also inside functions."""
        found, waiting = set(), list(files)
        while waiting:
            if (file := waiting.pop()) not in found:
                found.add(file)
                waiting += (each for known in self._read(file).modules.values() for each in known)
        return sorted(found)

    def may_import(self, files: Iterable[str], packages: set[str]) -> bool:
        return any(self._read(file).packages & packages for file in self.imported_by(files))

    def reach(self, files: Iterable[str], names: Iterable[str], whole: Iterable[str] = ()) -> Reach:
        """The code that is reached from `names` in what `files` import, and from all of the files `whole`."""
        whole = list(whole)
        imported = self.imported_by([*files, *whole])
        everything = [each for file in imported for each in self._read(file).statements]
        binding, modules = defaultdict(list), defaultdict[str, set[str]](set)
        for statement in everything:
            for name in statement.binds:
                binding[name].append(statement)
        for file in imported:
            for name, known in self._read(file).modules.items():
                modules[name] |= known
        mentions, reached = set(names), set[TopLevel]()
        waiting = [each for each in everything if each.is_always_reached or each.file in whole or each.binds & mentions]
        while waiting:
            if (statement := waiting.pop()) in reached:
                continue
            reached.add(statement)
            waiting += (each for name in statement.mentions - mentions for each in binding[name])
            mentions |= statement.mentions
            # A module that is handed on as a value, to `getattr` for one, may be asked for any of its names.
            handed_on = imported if statement.is_reflective else [f for name in statement.values for f in modules[name]]
            waiting += (each for file in handed_on for each in self._read(file).statements if not each.is_main_block)
        statements = [each for each in everything if each in reached]
        return Reach(imported, statements, mentions, any(each.is_reflective for each in statements))

    def _read(self, file: str) -> SourceFile:
        if file not in self._files:
            try:
                text = Path(file).read_bytes()
                tree = ast.parse(text)
            except (OSError, SyntaxError, ValueError):  # Such as an extension module. All of it counts.
                whole = TopLevel(file, range(sys.maxsize), file_digest(file), set(), is_always_reached=True)
                self._files[file] = SourceFile(lambda: [whole], {}, _TOOLCHAIN)
            else:
                statements = partial(_statements, file, tree, text.splitlines())
                self._files[file] = SourceFile(statements, *self._imports(Path(file), tree))
        return self._files[file]

    def _imports(self, file: Path, tree: ast.Module) -> tuple[dict[str, set[str]], set[str]]:
        modules, packages = defaultdict[str, set[str]](set), set()
        if (package := file.parent.parent if file.stem == "__init__" else file.parent).joinpath("__init__.py").exists():
            modules["__package__"].add(str(package / "__init__.py"))
        for node in ast.walk(tree):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, start = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
            for alias in node.names:
                parts = f"{start}.{alias.name}".strip(".").split(".")
                packages |= set() if level else {parts[0]}
                for count in range(1, len(parts) + 1):
                    name = alias.asname if alias.asname and count == len(parts) else parts[count - 1]
                    modules[name] |= set(self._find(parts[:count], file, level))
        return modules, packages

    def _find(self, parts: list[str], importer: Path, level: int) -> Iterator[str]:
        """Every file that may be this module, whichever of them Python would take."""
        if not level and parts[0] in _TOOLCHAIN:
            return
        loaded = None if level else getattr(sys.modules.get(".".join(parts)), "__dict__", {}).get("__file__")
        if isinstance(loaded, str) and is_project_file(loaded):
            yield loaded
        for folder in importer.parents[level - 1 : level] if level else [importer.parent, *self._folders]:
            stem = str(folder.joinpath(*parts))
            yield from filter(os.path.isfile, (stem + end for end in (".py", "/__init__.py", *EXTENSION_SUFFIXES)))


def _statements(file: str, tree: ast.Module, lines: list[bytes]) -> Iterator[TopLevel]:
    done = 0  # The lines above a statement go with it, as a comment there may accept a finding.
    for node in tree.body:
        span, done = range(min(done + 1, node.lineno), (node.end_lineno or 0) + 1), node.end_lineno or 0
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                text = ascii((getattr(node, "level", 0), getattr(node, "module", ""), alias.name, alias.asname))
                binds = {alias.asname or alias.name.partition(".")[0]}
                always = alias.name in ("*", "annotations")
                yield TopLevel(file, span, text, binds, always, mentions=set(alias.name.split(".")))
        elif not _is_docstring(node):
            written = b"\n".join(lines[span.start - 1 : done])
            binds, is_main = _bound_by(node), isinstance(node, ast.If) and is_main_test(node.test) and not node.orelse
            always = not is_main and (not binds or _has_effect(node) or any(map(_IMPLICIT.fullmatch, binds)))
            text = digest(written if b"pto-harness" in written else ast.dump(node))
            yield _with_mentions(TopLevel(file, span, text, binds, always, is_main), node)


def is_main_test(condition: ast.expr) -> bool:
    """Whether it is the condition of a script's main block."""
    return any(
        isinstance(node, ast.Compare)
        and isinstance(node.ops[0], ast.Eq | ast.In)
        and all(word in ast.unparse(node) for word in ("__name__", "'__main__'"))
        for node in ast.walk(condition)
    )


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _bound_by(node: ast.stmt) -> set[str]:
    """Empty unless all that the statement does is to bind names."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            keywords = (each for decorator in node.decorator_list for each in getattr(decorator, "keywords", ()))
            # `@pytest.fixture(name=...)` gives it a second name.
            return {node.name, *(ast.unparse(each.value).strip("'") for each in keywords if each.arg == "name")}
        case ast.Assign() | ast.AnnAssign():
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = [part for target in targets for part in ast.walk(target)]
            if not any(isinstance(part, ast.Attribute | ast.Subscript) for part in parts):
                return {part.id for part in parts if isinstance(part, ast.Name)}
    return set()


def _has_effect(node: ast.stmt) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        has_metaclass = bool(getattr(node, "keywords", ()))
        return has_metaclass or not all(_WRAPPING.match(ast.unparse(each)) for each in node.decorator_list)
    return any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(node))


def _with_mentions(statement: TopLevel, top: ast.stmt) -> TopLevel:
    mentions, nodes = statement.mentions, list(ast.walk(top))
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute) or _is_docstring(node)}  # type: ignore[attr-defined]
    for node in nodes:
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                mentions.add(name)
                statement.values |= set() if id(node) in inner else {name}
                statement.is_reflective |= isinstance(node, ast.Name) and name in _REFLECTIVE_BUILTINS
            case ast.alias(name=name) | ast.arg(arg=name) | ast.FunctionDef(name=name):  # An argument may be a fixture.
                mentions.update(name.split("."))
            case ast.Constant(value=str(text)) if id(node) not in inner and re.fullmatch(r"[\w.:]+", text):
                statement.texts.add(text)
                mentions.update(re.split(r"[.:]", text))
    statement.is_reflective |= not mentions.isdisjoint(_REFLECTIVE)
    return statement
