"""One variant of a sweep, in its own process: gives names other values, and then runs the script or the tests.

A constant is changed as its module is compiled, so whatever the module derives from it follows. No file is written to.
"""

from __future__ import annotations

import ast
import builtins
import json
import keyword
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

from harness.core.files import replace_text
from harness.core.names import did_you_mean
from harness.core.source import is_users

if TYPE_CHECKING:
    import pytest

_ORDER, _RESULT = "variant.json", "result.json"


def split_values(text: str) -> list[str]:
    """Each value of `a,b,c` as Python text. Empty if they are not Python."""
    try:
        values = ast.parse(f"[{text}]", mode="eval").body
    except SyntaxError:
        return []
    return list(map(ast.unparse, values.elts)) if isinstance(values, ast.List) else []


def plain_value(text: str) -> object:
    """Fit for JSON."""
    try:
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    except (ValueError, TypeError):
        return text


def _evaluate(text: str, names: Mapping[str, Any], replaced: object = None) -> Any:
    """A bare word is a string if it replaces one, or if the module does not define it."""
    is_word = text.isidentifier() and not keyword.iskeyword(text)
    is_defined = text in names or hasattr(builtins, text)
    return text if is_word and (isinstance(replaced, str) or not is_defined) else eval(text, dict(names))


def is_script(path: str) -> bool:
    """Whether it has a main block and is not named like a test file."""
    file = Path(path.partition("::")[0])
    return not (file.match("test_*.py") or file.match("*_test.py") or "::" in path) and b"__main__" in file.read_bytes()


def script_for(folder: Path, path: str, settings: dict[str, str], arguments: Sequence[str]) -> str:
    """The file of a script that runs this variant."""
    (folder / _ORDER).write_text(json.dumps([path, settings, arguments]))
    (folder / "variant.py").write_text(f"from {__name__} import main\n\nmain(__file__)\n")
    return str(folder / "variant.py")


def read_result(folder: Path) -> dict[str, Any]:
    """`passed` counts its tests that did, `reason` says why others did not, and `unused` which names nothing took."""
    return dict(json.loads((folder / _RESULT).read_text())) if (folder / _RESULT).exists() else {}


class _Variant:
    """Gives names their swept values, and notes which were used. It is also a plugin of pytest."""

    def __init__(self, settings: dict[str, str], result: Path) -> None:
        self.settings, self.result = settings, result
        self.used: set[str] = set()
        self.known: set[str] = set()  # Every name that could have been set.
        self.reason = ""
        self.passed = 0

    def compile(self, path: str, source: bytes) -> CodeType:
        """`NAME` is set in every module that assigns it, and `module.NAME` in that module alone."""
        module = ast.parse(source, path)
        self._set_constants(module.body, Path(path))
        for node in ast.walk(module):
            if isinstance(node, ast.arg) and node.annotation and "constexpr" in ast.unparse(node.annotation):
                self.known.add(node.arg)
                self.used.add(node.arg)
        return compile(module, path, "exec", dont_inherit=True)

    def _set_constants(self, body: list[ast.stmt], path: Path) -> None:
        """Each assignment outside functions and classes is followed by one of the variant's value."""
        for index, statement in reversed(list(enumerate(body))):
            if isinstance(statement, ast.If | ast.Try | ast.With):
                for block in ("body", "orelse"):
                    self._set_constants(getattr(statement, block, []), path)
            if not isinstance(statement, ast.Assign | ast.AnnAssign):
                continue
            targets = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            for name in {node.id for node in targets if isinstance(node.ctx, ast.Store)}:
                self.known.add(name)
                qualified = f"{'.'.join(path.with_suffix('').parts)}.{name}"
                for setting in [each for each in self.settings if qualified.endswith(f".{each}")]:
                    self.used.add(setting)
                    evaluate = f"__import__('sys').modules[{__name__!r}]._evaluate"
                    value = f"{evaluate}({self.settings[setting]!r}, globals(), globals().get({name!r}))"
                    body.insert(index + 1, assignment := ast.parse(f"{name} = {value}").body[0])
                    for node in ast.walk(assignment):
                        ast.copy_location(node, statement)

    def tell(self) -> bool:
        """Whether every name was used."""
        what = "no constant of a module, no entry of params and no pl.constexpr"
        unused = [f"{name!r} is {what}{did_you_mean(name, self.known)}" for name in self.settings.keys() - self.used]
        told = {"passed": self.passed, "reason": self.reason, "unused": [] if self.reason else unused}
        replace_text(self.result, json.dumps(told))
        return not unused

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            if (entry := getattr(item, "entry", None)) is not None:
                self.known.update(entry.params)
                names = self.settings.keys() & entry.params.keys()
                self.used |= names
                module = vars(item.module)  # type: ignore[attr-defined]
                values = {name: _evaluate(self.settings[name], module, entry.params[name]) for name in names}
                item.entry = replace(entry, params={**entry.params, **values})  # type: ignore[attr-defined]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.reason = self.reason or report.longreprtext.strip().rpartition("\n")[2].removeprefix("E").strip()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        from harness.report.facts import Facts

        self.passed += report.when == "call" and report.passed
        if report.failed or hasattr(report, "wasxfail"):
            records = getattr(report, "harness", {}).get("cases", [])
            self.reason = self.reason or Facts(report.nodeid, records=records, fault=report).reason()


def main(driver: str) -> None:
    from harness.language.parameters import SWEPT_CONSTEXPRS
    from harness.sim.listeners import Listener, listening

    folder = Path(driver).parent
    path, settings, arguments = json.loads((folder / _ORDER).read_text())
    variant, get_code = _Variant(settings, folder / _RESULT), SourceFileLoader.get_code

    def get_changed_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        is_ours = not is_users(loader.path)
        return get_code(loader, name) if is_ours else variant.compile(loader.path, loader.get_data(loader.path))

    class StopIfUnused(Listener):
        def compiled(self, program: object) -> None:
            if not variant.tell():
                os._exit(2)

    SourceFileLoader.get_code = get_changed_code  # type: ignore[method-assign,assignment]
    swept = {name: partial(_evaluate, text) for name, text in settings.items()}
    with listening(StopIfUnused()), SWEPT_CONSTEXPRS.using(swept, all_threads=True):
        (_run_script if is_script(path) else _run_tests)(variant, path, arguments)


def _run_script(variant: _Variant, path: str, arguments: list[str]) -> None:
    file, names = os.path.abspath(path), vars(sys.modules["__main__"])
    sys.argv, sys.path[0], names["__file__"] = [path, *arguments], os.path.dirname(os.path.realpath(file)), file
    sys.path.append(os.getcwd())
    del names["main"]
    exec(variant.compile(file, Path(file).read_bytes()), names)
    variant.tell()


def _run_tests(variant: _Variant, path: str, arguments: list[str]) -> None:
    import pytest

    sys.path[0] = os.getcwd()
    # pytest's own loader, which rewrites assertions, would pass the changed constants by.
    own = ["--assert=plain", "-n0", "-x", "-q", "--pto-replay-cap=0"]
    status = pytest.main([path, *arguments, *own], plugins=[variant])
    if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED) and not variant.reason:
        sys.exit(status)
    if not (variant.reason or variant.passed):
        variant.reason = "every test was skipped"
    variant.tell()
    sys.exit(status)
