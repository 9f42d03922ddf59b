"""Collects a subclass of PTOTestCase: each entry of its `CASES`, its test methods, or a complaint that it has none."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from harness.core.platforms import several_fit
from harness.plugin.options import option
from harness.plugin.session import settings

if TYPE_CHECKING:
    from harness.core.case import PTOTestCase
    from harness.plugin.case_list import CaseEntry
    from harness.runner import TestRunner

_MENTIONS = pytest.StashKey[set[str]]()


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> list[pytest.Collector] | None:
    base = getattr(sys.modules.get("harness.core.case"), "PTOTestCase", None)  # Not imported: nothing derives from it.
    if base is None or not issubclass(type(obj), type):
        return None
    cls: Any = obj
    if not issubclass(cls, base) or vars(cls).get("__test__") is False or _only_lends(cls, collector):
        return None
    found: list[pytest.Collector] = []
    if hasattr(cls, "CASES"):
        found.append(CaseList.from_parent(collector, name=name, case_class=cls))
    if (found or collector.classnamefilter(name)) and _has_test_methods(cls, collector):
        found.append(CaseMethods.from_parent(collector, name=name, case_class=cls))
    if not found and cls.__module__ == collector.module.__name__ and not cls.__subclasses__():
        found += _complain_if_unused(collector, name, cls)
    return found or None


def _only_lends(cls: type[object], collector: pytest.Module | pytest.Class) -> bool:
    """Whether it is an abstract base, or this module imports it only to derive from it."""
    if inspect.isabstract(cls) and cls.__subclasses__():
        return True
    here = collector.module.__name__
    return cls.__module__ != here and any(derived.__module__ == here for derived in cls.__subclasses__())


def _members(cls: type) -> dict[str, object]:
    return {name: value for base in reversed(cls.__mro__[:-1]) for name, value in vars(base).items()}


def _has_test_methods(cls: type, collector: pytest.Module | pytest.Class) -> bool:
    """Whether the class has a test method of its own, or a test class nested in it."""
    return any(
        collector.istestclass(value, name) if inspect.isclass(value) else collector.istestfunction(value, name)
        for name, value in _members(cls).items()
    )


class CaseList(pytest.Collector):
    def __init__(self, *, case_class: type[PTOTestCase], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case_class = case_class
        for base in reversed(case_class.__mro__):
            marks = vars(base).get("pytestmark", [])
            for mark in marks if isinstance(marks, list) else [marks]:
                self.own_markers.append(mark.mark if isinstance(mark, pytest.MarkDecorator) else mark)
                self.keywords[mark.name] = mark

    @cached_property
    def line(self) -> int:
        """Counted from 0. That of its first method, as finding the class itself means parsing the whole file."""
        codes = [value.__code__ for value in vars(self.case_class).values() if inspect.isfunction(value)]
        return min((code.co_firstlineno for code in codes if Path(code.co_filename) == self.path), default=1) - 1

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.line, self.name

    def collect(self) -> Iterator[CaseItem]:
        from harness.plugin.case_list import read_entries

        try:
            entries = read_entries(self.case_class.CASES)
        except ValueError as error:
            raise self.CollectError(f"{self.path}: {self.name}.{error}") from None
        asked = settings(self.config).platforms
        for entry in entries:
            for platform in asked if several_fit(asked) else [None]:
                # No brackets: pytest reads them as parameters, and `--lf` would not find the test again.
                name = entry.name.replace("[", "(").replace("]", ")") + (f"-{platform}" if platform else "")
                yield CaseItem.from_parent(self, name=name, entry=entry, platform=platform)


class CaseItem(pytest.Function):
    """A `Function`, so that autouse fixtures and other plugins treat it as any test."""

    parent: CaseList

    def __init__(self, *, entry: CaseEntry, platform: str | None, **kwargs: Any) -> None:
        self.entry, self.platform = entry, platform
        self.drawn: Mapping[str, str] = {}  # The example of a search that failed, or that a replay asks for.

        def run_case(test_runner: TestRunner) -> None:
            self._run(test_runner)

        run_case.__doc__ = kwargs["parent"].case_class.__doc__
        super().__init__(callobj=run_case, **kwargs)
        if entry.platforms is not None:
            self.add_marker(pytest.mark.platforms(entry.platforms))
        if entry.manual:
            self.add_marker(pytest.mark.manual if entry.manual is True else pytest.mark.manual(entry.manual))
        if entry.config.runtime:
            self.add_marker(pytest.mark.runtime(entry.config.runtime))
        for mark in entry.marks:
            if not isinstance(mark, pytest.MarkDecorator):
                raise self.parent.CollectError(f"{self.nodeid}: `marks` takes pytest marks, not {mark!r}")
            self.add_marker(mark)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.parent.line, f"{self.parent.name}.{self.name}"

    def _run(self, runner: TestRunner) -> None:
        failure = self._failure_of(self.entry, runner) if self.entry.search is None else self._search(runner)
        if failure:
            pytest.fail(failure, pytrace=False)

    def _failure_of(self, entry: CaseEntry, runner: TestRunner) -> str | None:
        from harness.core.finding import CaseError, blaming
        from harness.plugin.case_list import build_case

        try:
            with blaming("signature.constructor", f"making {self.parent.name}", (str(self.path), self.parent.line + 1)):
                case = build_case(self.parent.case_class, entry)
        except CaseError as error:
            return str(error)
        return runner.run(case).error

    def _search(self, runner: TestRunner) -> str | None:
        """The failure of the smallest example that fails, with an entry to paste."""
        from harness.plugin import case_list

        if self.drawn and option(self.config, "replay-from"):
            if example := case_list.draw_again(self.entry, self.drawn):
                return self._failure_of(example, runner)
            return f"the strategies did not give the bundle's params again: {dict(self.drawn)}"
        message = None

        def fails(example: CaseEntry) -> bool:
            nonlocal message
            if failure := self._failure_of(example, runner):
                self.drawn = example.drawn
                advice = "This is the smallest example that failed. To keep it, add this entry to CASES:"
                message = f"{failure}\n\n{advice}\n    {case_list.to_paste(example)}"
            return bool(failure)

        case_list.shrink_to_failure(self.entry, fails, settings(self.config).config.seed)
        return message


class CaseMethods(pytest.Class):
    """The test methods of a case class. In them, `self` is the first of its `CASES`."""

    def __init__(self, *, case_class: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case_class = case_class
        # pytest passes over a class that has a constructor, so it is shown a subclass that has none.
        body = {"__test__": True, "__init__": object.__init__, "__module__": case_class.__module__}
        self.obj = type(case_class.__name__, (case_class,), body | {"__qualname__": case_class.__qualname__})

    def newinstance(self) -> object:
        from harness.plugin.case_list import build_case, read_entries

        entries = read_entries(self.case_class.CASES) if hasattr(self.case_class, "CASES") else []
        first = next((entry for entry in entries if entry.search is None), None)
        return build_case(self.case_class, first) if first else self.case_class()


class Refusal(pytest.Collector):
    """An error of collection that spares the rest of its file."""

    def __init__(self, *, message: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.message = message

    def collect(self) -> NoReturn:
        raise self.CollectError(f"{self.path}: {self.message}")


def _complain_if_unused(collector: pytest.Module | pytest.Class, name: str, cls: type) -> Iterator[Refusal]:
    """A class without `CASES` is left to test functions. If its file never mentions it again, nothing runs it."""
    misspelt = next((key for key, value in _members(cls).items() if _looks_like_cases(key, value)), None)
    if not (misspelt or collector.classnamefilter(name)) or _is_mentioned(collector, name):
        return
    lack = f"it has `{misspelt}`, but cases are listed under `CASES`" if misspelt else "it lists no `CASES`"
    message = (
        f"the case class {name} runs nothing: {lack}, and no test in its file uses it. "
        "If another file does, set `__test__ = False` in the class"
    )
    if misspelt or settings(collector.config).config.strict_findings:
        yield Refusal.from_parent(collector, name=name, message=message)
    else:
        collector.warn(pytest.PytestCollectionWarning(message))


def _looks_like_cases(name: str, value: object) -> bool:
    entries = value if isinstance(value, list | tuple) else ()
    named = bool(entries) and all(isinstance(entry, Mapping) and "name" in entry for entry in entries)
    return name.strip("_").lower() == "cases" or (named and "cas" in name.lower())


def _is_mentioned(collector: pytest.Module | pytest.Class, name: str) -> bool:
    """Whether the file has `name`, as a variable, an attribute or a string, outside the class of that name."""
    if _MENTIONS not in collector.stash:
        collector.stash[_MENTIONS] = set(_mentions(ast.parse(collector.path.read_bytes())))
    return name in collector.stash[_MENTIONS]


def _mentions(tree: ast.Module) -> Iterator[str]:
    for statement in tree.body:
        own = statement.name if isinstance(statement, ast.ClassDef) else None
        for node in ast.walk(statement):
            word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
            if isinstance(word, str) and word != own:
                yield word
