"""Declares the options to pytest, and decides what `import pypto` gives.

Names such as `--device` and `--seed` are common in conftests, and argparse refuses a name twice. So ours are declared
after the project's: a name that the project took stays the project's, and ours is always there as `--pto-NAME`.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Generator, Iterable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from typing import Any

import pytest

from harness import engines, standin
from harness.plugin.private import declared_flags
from harness.session.options import OPTIONS, Options

GIVEN = pytest.StashKey[bool]()  # Whether any of our options is on the command line.
_OPTIONS = pytest.StashKey[Options]()


def _dest(name: str) -> str:
    return f"pto_{name.replace('-', '_')}"


def options(config: pytest.Config) -> Options:
    if _OPTIONS not in config.stash:
        parsed = {name: config.getoption(_dest(name), None) for name in OPTIONS}
        ini = {each.ini: config.getini(each.ini) for each in OPTIONS.values() if each.ini}
        config.stash[_OPTIONS] = Options.read(parsed, ini, config.invocation_params.dir, config.rootpath)
    return config.stash[_OPTIONS]


def option(config: pytest.Config, name: str) -> Any:
    return options(config)[name]


def set_option(config: pytest.Config, name: str, value: object) -> None:
    config.stash[_OPTIONS] = options(config).changed({name: value})


def turn_off(config: pytest.Config, names: Iterable[str]) -> None:
    """Forget these options, and turn annotations off. Call it before any option is read."""
    vars(config.option).update(dict.fromkeys(map(_dest, names)), pto_no_annotations=True)


def pytest_addoption(parser: pytest.Parser) -> None:
    for each in OPTIONS.values():
        if each.ini:
            parser.addini(each.ini, each.help)


def _preview(args: list[str], taken: set[str]) -> tuple[dict[str, str | None], list[str]]:
    """Our options among `args`, unchecked, and the arguments that remain."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, each in OPTIONS.items():
        arity: dict[str, Any] = {"action": "store_true"} if each.is_flag else {"nargs": "?"}
        parser.add_argument(*_spellings(name, taken), dest=name, **arity)
    ours, rest = parser.parse_known_args([str(arg) for arg in args])
    return vars(ours), rest


def _spellings(name: str, taken: set[str]) -> list[str]:
    return [flag for flag in (f"--{name}", f"--pto-{name}") if flag not in taken]


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    ours, rest = _preview(args, declared_flags(parser))
    # Not knowing our options yet, pytest took their values for paths, which would hide the conftests of `testpaths`.
    known = early_config.known_args_namespace
    known.file_or_dir = [path for path in known.file_or_dir if path in rest or path not in map(str, args)]
    # Now, as a conftest may import kernels.
    _prepare_imports(ours.get("engine") or "auto", simulate=not ours.get("no-simulate"))
    if not ours and (shared_name := early_config.pluginmanager.get_plugin("pto-harness-name")):
        shared_name.hold_back()  # The project may have a `harness` of its own: see pto_harness_entry.py.
    try:
        return (yield)
    finally:
        taken, group = declared_flags(parser), parser.getgroup("pto-harness")
        for name, each in OPTIONS.items():
            group.addoption(*_spellings(name, taken), dest=_dest(name), **each.declaration())
        early_config.stash[GIVEN] = bool(_preview(args, taken)[0])


def pytest_exception_interact(call: pytest.CallInfo[object], report: pytest.CollectReport | pytest.TestReport) -> None:
    """A conftest deep in the tree loads after our options are declared, too late for a name to stay the project's."""
    if call.when != "collect" or call.excinfo is None or not call.excinfo.errisinstance(argparse.ArgumentError):
        return
    clashes = [word for word in re.findall(r"--([\w-]+)", str(call.excinfo.value)) if word in OPTIONS]
    if clashes:
        report.longrepr = (
            f"pto-harness has --{clashes[0]}, and a conftest in {report.nodeid} declares it too. Declare it in the top "
            "conftest.py, where the name stays yours, or turn pto-harness off with `-p no:pto-harness`"
        )


class _OnFirstKernel:
    """Installs the stand-in when `pypto.language` is first asked for."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "pypto.language":
            return None
        sys.meta_path.remove(self)
        standin.install()
        import_module("pypto")
        return find_spec(name)


def _prepare_imports(engine: str, simulate: bool) -> None:
    """The `pypto` on PyPI is another project. Its users keep it, unless they ask for what only ours has."""
    if engine == "auto" and engines.uses_standin(engine) and PathFinder.find_spec("pypto"):
        sys.meta_path.insert(0, _OnFirstKernel())
    elif engines.uses_standin(engine) or engines.real_toolchain_present():
        standin.provide(engine, simulate=simulate)
